"""Deals listed batch sizes. A batch's size depends on its step, so records are dealt first and cut afterwards."""

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, apportion, changes, edges_of, pieces, run_of, turns
from streambatch.plan import draw
from streambatch.plan.cut import Batches, by_length
from streambatch.plan.deal import Deal, next_context
from streambatch.plan.lanes import Context, Feed, Segment
from streambatch.plan.pool import Pool, UnevenError, leftovers


class ListedDeal(Deal):
    """`pool` counts records rather than batches. `sizes` starts at this deal's first step."""

    def __init__(self, context: Context, pool: Pool, sizes: tuple[int, ...], ranks: int) -> None:
        self.context, self.sizes, self.ranks = context, sizes, ranks
        rules = context.rules
        listed = np.array(sizes, np.int64)[: np.searchsorted(np.cumsum(sizes), pool.total // ranks, "right")]
        left = pool.total - int(listed.sum()) * ranks
        repeats = left // (sizes[-1] * ranks) if len(listed) == len(sizes) else 0
        self._full = np.concatenate([listed, np.full(repeats, sizes[-1])])
        left -= repeats * sizes[-1] * ranks

        last = [] if rules.drop_last or not left else [left]
        if last and left < ranks and rules.even_steps:
            if not len(self._full) or self._full[-1] == 1:
                raise UnevenError
            last, self._full = [(self._full.item(-1) - 1) * ranks + left, ranks], self._full[:-1]
        self._last = np.array([turns(records, ranks) for records in last], np.int64).reshape(-1, ranks)
        self._starts = edges_of(self._full.sum() + self._last.sum(axis=0))

        kept = pool.counts - apportion(left, pool.counts) if rules.drop_last and left else pool.counts
        self.pool = pool.changed(kept, self._shuffled) if rules.shuffle else pool

    def _shuffled(self, group: int, parts: Batches) -> Batches:
        places = np.concatenate([NOTHING, *parts])
        return [places[draw.permutation(len(places), (*self.context.seed, group))[: self.pool.counts[group]]]]

    def _sizes(self, rank: int) -> Ints:
        return np.concatenate([self._full, self._last[:, rank][self._last[:, rank] > 0]])

    def steps(self, rank: int) -> int:
        return len(self._full) + int(np.count_nonzero(self._last[:, rank]))

    def _track(self, rank: int, workers: int, worker: int) -> "_Track":
        sizes = self._sizes(rank)
        start = self._starts.item(rank) + sum(int(sizes[earlier::workers].sum()) for earlier in range(worker))
        return _Track(self.context, self.pool, start, sizes[worker::workers], worker)

    def _stored_track(self) -> "_Track":
        sizes = np.concatenate([np.repeat(self._full, self.ranks), self._last[self._last > 0]])
        return _Track(self.context, self.pool, 0, sizes, 0)

    def feeds(self, rank: int, workers: int, step: int) -> list[Feed]:
        if self.context.rules.shuffle:
            return [self._track(rank, workers, step % workers).feed(step // workers, 1)]
        return [self._stored_track().feed(step * self.ranks + rank, workers * self.ranks)]

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        if self.context.rules.shuffle:
            taken = turns(steps, workers).tolist()
            tracks = [(self._track(r, workers, w), taken[w], r) for r in range(self.ranks) for w in range(workers)]
        else:
            tracks = [(self._stored_track(), steps * self.ranks, 0)]
        parts = [
            (track, window, max(turn, track.windows.item(window)), rank * (ranks == self.ranks))
            for track, turn, rank in tracks
            for window in range(run_of(track.windows, turn), len(track.windows) - 1)
        ]

        def undelivered(part: int) -> Batches:
            track, window, turn, _ = parts[part]
            return track.batches(window)[turn - track.windows.item(window) :]

        rest = leftovers(
            self.pool,
            np.array([self.pool.buffers[track.groups(window)[-1]] for track, window, *_ in parts], np.int64),
            np.array([owner for *_, owner in parts], np.int64),
            np.array([t.edges[t.windows[window + 1]] - t.edges[turn] for t, window, turn, _ in parts], np.int64),
            undelivered,
            lambda part: parts[part][0].groups(parts[part][1]),
        )
        return ListedDeal(next_context(self.context), rest, self.sizes[steps:] or self.sizes[-1:], ranks)


class _Track:
    """Batches of given sizes cut from a run of the pool's records. Those that end in one group form a window."""

    def __init__(self, context: Context, pool: Pool, start: int, sizes: Ints, worker: int) -> None:
        self.context, self.pool, self.sizes, self.worker = context, pool, sizes, worker
        self.edges = start + edges_of(sizes)
        self.windows = changes(np.searchsorted(pool.edges, self.edges[1:]))

    def groups(self, window: int) -> range:
        start, stop = self.edges[self.windows[window : window + 2]].tolist()
        return range(run_of(self.pool.edges, start), run_of(self.pool.edges, stop - 1) + 1)

    def batches(self, window: int) -> Batches:
        first, last = self.windows[window : window + 2].tolist()
        groups, sizes, context = self.groups(window), self.sizes[first:last], self.context
        places = np.concatenate([part for group in groups for part in self.pool.batches(group)])
        offset = self.pool.edges[groups[0]]
        places = places[self.edges[first] - offset : self.edges[last] - offset]
        if context.rules.sorts:
            seed = (*context.seed, "window", self.edges.item(first)) if context.rules.shuffle else None
            places = places[by_length(context.catalog.lengths(places), len(places) // len(sizes), seed)]
        order = context.shortest_first(self.worker, first, len(sizes)) if context.matches else np.arange(len(sizes))
        batches = pieces(places, sizes[order])
        return [batches[number] for number in draw.stable_order(order).tolist()]

    def feed(self, turn: int, stride: int) -> Feed:
        while turn < len(self.sizes):
            window = run_of(self.windows, turn)
            batches = self.batches(window)[turn - self.windows.item(window) :: stride]
            turn += len(batches) * stride
            yield Segment(batches)
