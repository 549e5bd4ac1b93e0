"""Fills an epoch's buffers: which records are shuffled and bucketed together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, expand, run_of
from streambatch.plan import draw
from streambatch.plan.draw import Seed

ON_DEMAND_RECORDS = 8192
"""How many records a buffer spans when they are so large that each is fetched only when its batch is due."""

_RUN_BYTES = 1_000_000
_RUNS_REMEMBERED = 10_000
_BYTES_PER_OPEN_CHAIN = 8_000_000
_FEWEST_RECORDS_BETWEEN_REPEATS = 512


@dataclass(frozen=True, eq=False)
class Runs:
    """The units that a shuffle draws: runs of consecutive places, normally one per block.

    `weights` is what each takes of a buffer. `chains` numbers the runs that must be read in order, and is negative
    for the others.
    """

    edges: Ints
    weights: Ints
    chains: Ints
    on_demand: bool

    @classmethod
    def of(cls, first: int, counts: Ints, sizes: Ints, chains: Ints, alone: Ints, buffer: int, may_wait: bool) -> Self:
        """Make runs from each block's selected records and bytes.

        `alone` marks blocks of one large record, and `may_wait` allows fetching those only when their batch is due.
        """
        counts, sizes, chains, alone = (values[counts > 0] for values in (counts, sizes, chains, alone))
        edges, alone, total = first + edges_of(counts), alone.astype(bool), int(sizes.sum())
        too_few_to_bucket = buffer * len(sizes) < total * ON_DEMAND_RECORDS // 4
        if may_wait and too_few_to_bucket and int(sizes[alone].sum()) * 10 >= total * 9:
            weights = np.where(alone, np.minimum(sizes, max(1, buffer // ON_DEMAND_RECORDS)), sizes)
            return cls(edges, weights, chains, True)
        # Neighbouring large records are drawn together, so that one request fetches them.
        before = edges_of(sizes)
        run = np.where(alone, before[:-1] // max(1, min(_RUN_BYTES, buffer // 256)), -1 - np.arange(len(sizes)))
        cuts = changes(run)
        return cls(edges[cuts], np.diff(before[cuts]), chains[cuts[:-1]], False)

    @property
    def records(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    def shuffled(self, seed: Seed, buffer: int) -> Ints:
        """An order in which every buffer draws evenly from all over the storage, and chains run front to back."""
        buffers = min(len(self.weights), max(1, -(-int(self.weights.sum()) // buffer)))
        moments = draw.stratified(0, len(self.weights), buffers, seed)
        chained = np.flatnonzero(self.chains >= 0)
        if len(chained):
            # Chains queue on a few tracks, so that few are open at once, and each track lasts the whole epoch.
            chain = np.unique(self.chains[chained], return_inverse=True)[1]
            turn = draw.permutation(int(chain.max()) + 1, (*seed, "chains"))[chain]
            track = turn % min(max(buffer // _BYTES_PER_OPEN_CHAIN, 4), 32)
            queue = np.lexsort((turn, track))
            sizes = np.diff(changes(track[queue]))
            progress = (expand(np.zeros_like(sizes), sizes) + 0.5) / np.repeat(sizes, sizes)
            moments[chained[queue]] = (progress * (buffers << 20)).astype(np.int64)
        return draw.stable_order(moments)


class Cycle:
    """One pass over a source: its records as a sequence, shuffled by run."""

    def __init__(self, runs: Runs, seed: Seed | None, buffer: int) -> None:
        order = np.arange(len(runs.weights)) if seed is None else runs.shuffled(seed, buffer)
        self.seed = seed
        self.starts = runs.edges[order]
        self.edges = edges_of(np.diff(runs.edges)[order])
        self.weight_before = edges_of(runs.weights[order])

    def places(self, start: int, stop: int) -> Ints:
        first, last = run_of(self.edges, start), run_of(self.edges, stop - 1)
        edges = self.edges[first : last + 2] - self.edges[first]
        places = expand(self.starts[first : last + 1], np.diff(edges))
        if start > self.edges[first]:
            places[: edges[1]] = self.divided(first)
        if stop < self.edges[last + 1]:
            places[edges[-2] :] = self.divided(last)
        return places[start - self.edges[first] : stop - self.edges[first]]

    def divided(self, run: int) -> Ints:
        """A run's order if two stretches share it: shuffled, so that neither gets just its head or its tail."""
        count = self.edges.item(run + 1) - self.edges.item(run)
        order = np.arange(count) if self.seed is None else draw.permutation(count, (*self.seed, "run", run))
        return self.starts.item(run) + order


class Supply:
    """A source's records without end: one cycle after another, each in an order of its own."""

    def __init__(self, runs: Runs, seed: Seed | None, buffer: int) -> None:
        self.runs, self.seed, self.buffer = runs, seed, buffer
        self._cycles: dict[int, Cycle] = {}

    def cycle(self, number: int) -> Cycle:
        if number not in self._cycles:
            if len(self._cycles) * len(self.runs.weights) > _RUNS_REMEMBERED and len(self._cycles) > 1:
                self._cycles.clear()
            seed = None if self.seed is None else (*self.seed, number)
            self._cycles[number] = Cycle(self.runs, seed, self.buffer)
        return self._cycles[number]

    def places(self, start: int, stop: int) -> Ints:
        size = self.runs.records
        parts = [
            self.cycle(number).places(max(start - number * size, 0), min(stop - number * size, size))
            for number in range(start // size, -(-stop // size) if start < stop else 0)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([NOTHING, *parts])

    def weight_before(self, moments: Ints) -> Ints:
        numbers, within = np.divmod(moments, self.runs.records)
        weights = numbers * int(self.runs.weights.sum())
        for number in np.unique(numbers[within > 0]).tolist():
            cycle, here = self.cycle(number), numbers == number
            run = np.searchsorted(cycle.edges, within[here], "right") - 1
            share = (within[here] - cycle.edges[run]) / np.diff(cycle.edges)[run]
            weights[here] += cycle.weight_before[run] + (share * np.diff(cycle.weight_before)[run]).astype(np.int64)
        return weights


class Buffers:
    """An epoch's records in buffers of about equal weight, each with the epoch's mix of sources.

    The epoch takes the stretch `spans[i]` of supply i. All buffers but the last hold a multiple of `multiple` records.
    """

    def __init__(self, supplies: Sequence[Supply], spans: Sequence[tuple[int, int]], multiple: int) -> None:
        self.supplies, self.spans = supplies, spans
        self.records = sum(stop - start for start, stop in spans)
        cuts = np.concatenate([self._cuts_by_weight(), self._cuts_before_repeats()]) // multiple * multiple
        edges = np.unique(np.concatenate([[0], cuts, [self.records]]))
        self.sizes: Ints = np.diff(edges)
        self._moments = self._progress(edges)

    def __len__(self) -> int:
        return len(self.sizes)

    def places(self, buffer: int) -> Ints:
        spans = self._moments[:, buffer : buffer + 2].tolist()
        parts = [supply.places(*span) for supply, span in zip(self.supplies, spans, strict=True)]
        if len(parts) == 1:
            return parts[0]
        progress = np.concatenate([(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in parts])
        return np.concatenate(parts)[draw.stable_order(progress)]

    def _progress(self, taken: Ints) -> Ints:
        """How far into each supply the epoch is after so many records. No row ever decreases."""
        left, total, rows = taken.astype(object), self.records, []
        for start, stop in self.spans:
            share = left * (stop - start) // max(total, 1) if total > stop - start else left
            rows.append(share + start)
            left, total = left - share, total - (stop - start)
        return np.array(rows, np.int64)

    def _weight(self, taken: Ints) -> Ints:
        rows = zip(self.supplies, self._progress(np.concatenate([[0], taken])), strict=True)
        weights: Ints = np.sum([supply.weight_before(moments) for supply, moments in rows], axis=0)
        return weights[1:] - weights[:1]

    def _cuts_by_weight(self) -> Ints:
        supply = self.supplies[0]
        if list(self.spans) == [(0, supply.runs.records)]:
            taken, weights = supply.cycle(0).edges, supply.cycle(0).weight_before
        else:
            steps = min(32 * (int(self._weight(np.array([self.records]))[0]) // supply.buffer + 1), self.records)
            taken = np.array([self.records * step // steps for step in range(steps + 1)])
            weights = self._weight(taken)
        total = int(weights[-1])
        count = min(-(-total // supply.buffer), 2 * len(taken))
        return taken[np.searchsorted(weights, np.array([total * cut // count for cut in range(1, count)], np.int64))]

    def _cuts_before_repeats(self) -> Ints:
        """Keep a small source's cycles in different buffers, or bucketing would put a record beside itself."""
        gap = _FEWEST_RECORDS_BETWEEN_REPEATS
        wanted = set()
        for supply, (start, stop) in zip(self.supplies, self.spans, strict=True):
            size = supply.runs.records
            if stop - start > size:
                stride = size * max(1, gap * (stop - start) // (size * self.records))
                ends = range(start // size * size + size, stop, stride)
                wanted |= {-(-(end - start) * self.records // (stop - start)) for end in ends}
        cuts = [0]
        for cut in sorted(wanted):
            if cuts[-1] + gap <= cut <= self.records - gap:
                cuts.append(cut)
        return np.array(cuts[1:], np.int64)
