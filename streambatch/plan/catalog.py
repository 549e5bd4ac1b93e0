"""What planning knows about the data, and how much of each source an epoch takes."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from streambatch.columns import Array, Ints
from streambatch.plan.draw import Seed
from streambatch.plan.order import Buffers, Runs, Supply
from streambatch.plan.ranges import edges_of, run_of
from streambatch.plan.rules import Rules
from streambatch.shared_array import SharedArray


@dataclass(frozen=True)
class Recipe:
    """A weighted mixture: `size` records per epoch, in these shares of records or of length."""

    weights: tuple[float, ...]
    size: int
    by_length: bool


@dataclass(frozen=True, eq=False)
class Catalog:
    """One set of runs, or one for each source of a `recipe`, and an array of lengths per measure, by place."""

    sources: tuple[Runs, ...]
    shared_lengths: tuple[SharedArray, ...] = ()
    recipe: Recipe | None = None

    @property
    def epoch_size(self) -> int:
        return self.recipe.size if self.recipe else self.sources[0].records

    def lengths(self, places: Ints) -> list[Array]:
        return [shared.array.take(places) for shared in self.shared_lengths]

    def weights(self, places: Ints) -> Ints:
        """About how much of a buffer each of these records takes."""
        weights = np.zeros(len(places), np.int64)
        for runs in self.sources:
            here = (runs.edges[0] <= places) & (places < runs.edges[-1])
            run = np.searchsorted(runs.edges, places[here], "right") - 1
            weights[here] = runs.weights[run] // (runs.edges[run + 1] - runs.edges[run])
        return weights

    def buffers(self, rules: Rules, epoch: int, seed: Seed, multiple: int = 1) -> Buffers:
        def supply(runs: Runs, seed: Seed) -> Supply:
            return Supply(runs, seed if rules.shuffle else None, rules.buffer_size)

        if self.recipe is None:
            return Buffers([supply(self.sources[0], (*seed, "runs"))], [(0, self.epoch_size)], multiple)
        # A mixture's sources go on where the last epoch left them, so their order cannot depend on the epoch.
        supplies = [supply(runs, (rules.seed, "source", number)) for number, runs in enumerate(self.sources)]
        if self.recipe.by_length:
            tallies = [_Tally(supply, self.shared_lengths[0].array) for supply in supplies]
            ends = [_taken_by_length(tallies, self.recipe.weights, e * self.recipe.size) for e in (epoch, epoch + 1)]
        else:
            quotas = quotas_of(self.recipe.weights, self.recipe.size)
            ends = [[quota * e for quota in quotas] for e in (epoch, epoch + 1)]
        return Buffers(supplies, list(zip(*ends, strict=True)), multiple)


def quotas_of(weights: Sequence[float], size: int) -> list[int]:
    """Divide `size` records by the largest remainders."""
    exact = [weight * size / sum(weights) for weight in weights]
    quotas = [int(share) for share in exact]
    for source in sorted(range(len(exact)), key=lambda source: quotas[source] - exact[source])[: size - sum(quotas)]:
        quotas[source] += 1
    return quotas


class _Tally:
    """The running total of the lengths in a supply."""

    def __init__(self, supply: Supply, lengths: Array) -> None:
        edges = supply.runs.edges
        self.supply, self.lengths = supply, lengths
        self.scale = 1000 if lengths.dtype.kind == "f" else 1
        self.per_run = np.array([self._whole(lengths[a:b]).sum() for a, b in pairwise(edges)])
        self.total = int(self.per_run.sum())
        self._sums: dict[int, Ints] = {}

    def _whole(self, lengths: Array) -> Ints:
        """Integers add up alike on every processor, and counting at least 1 keeps the total moving."""
        return np.maximum((lengths * self.scale).astype(np.int64), 1)

    def before(self, moment: int) -> int:
        number, within = divmod(moment, self.supply.runs.records)
        cycle = self.supply.cycle(number)
        if number not in self._sums:
            self._sums = {number: edges_of(self.per_run[np.searchsorted(self.supply.runs.edges, cycle.starts)])}
        run = run_of(cycle.edges, within)
        start = int(cycle.edges[run])
        part = self._whole(self.lengths[cycle.places(start, within)]).sum() if within > start else 0
        return number * self.total + int(self._sums[number][run]) + int(part)

    def records_within(self, length: float) -> int:
        size = self.supply.runs.records
        first = int(length) // self.total * size
        return first + bisect_right(range(first + 1, first + size), length, key=self.before)


def _taken_by_length(tallies: Sequence[_Tally], weights: Sequence[float], records: int) -> list[int]:
    """How many of the first `records` come from each source, if the source furthest behind always goes next."""
    pairs = list(zip(tallies, weights, strict=True))
    pace = sum(weight * tally.supply.runs.records / tally.total for tally, weight in pairs)
    # Within a cycle a source strays from its mean pace by less than the cycle's length, which brackets the answer.
    slack = sum(tally.supply.runs.records for tally in tallies)
    low, high = max(0, records - slack - 1) / pace, (records + slack + 1) / pace
    taken = [tally.records_within(low * weight) for tally, weight in pairs]
    while records - sum(taken) > 2 * len(pairs) and low < (middle := (low + high) / 2) < high:
        trial = [tally.records_within(middle * weight) for tally, weight in pairs]
        if sum(trial) <= records:
            low, taken = middle, trial
        else:
            high = middle
    for _ in range(records - sum(taken)):
        due = [tally.before(count + 1) / weight for (tally, weight), count in zip(pairs, taken, strict=True)]
        taken[due.index(min(due))] += 1
    return taken
