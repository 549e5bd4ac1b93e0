"""The batches that are still to be dealt, and the changes that make their number come out even."""

import heapq
from collections.abc import Callable, Iterable

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import apportion, changes, edges_of
from streambatch.plan import draw
from streambatch.plan.cut import Batches
from streambatch.plan.draw import Seed


class UnevenError(Exception):
    """There are too few records to split the batches any further."""


class Pool:
    """A list of batches in groups, each from one buffer. Groups are counted up front but made only when asked for.

    A pool may be derived from a `parent`, in which case `needs` names the parent's groups that `make` will use.
    """

    def __init__(
        self,
        buffers: Ints,
        counts: Ints,
        make: Callable[[int], Batches],
        parent: "Pool | None" = None,
        needs: Callable[[int], Iterable[int]] = lambda group: (group,),
    ) -> None:
        self.buffers, self.counts, self.edges = buffers, counts, edges_of(counts)
        self.total = int(self.edges[-1])
        self._make, self._parent, self._needs = make, parent, needs
        self._held: dict[int, Batches] = {}

    def batches(self, group: int) -> Batches:
        # Every resume on another topology adds ancestors, so they are worked through in a loop, not by recursion.
        todo: list[tuple[Pool, set[int]]] = []
        pool: Pool | None = self
        wanted = {group}
        while pool is not None and (missing := wanted - pool._held.keys()):
            todo.append((pool, wanted))
            wanted = {need for one in missing for need in pool._needs(one)}
            pool = pool._parent
        for pool, wanted in reversed(todo):
            pool._held = {one: pool._held[one] if one in pool._held else pool._make(one) for one in wanted}
        return self._held[group]

    def changed(self, counts: Ints, change: Callable[[int, Batches], Batches]) -> "Pool":
        return Pool(self.buffers, counts, lambda group: change(group, self.batches(group)), self)

    def resized(self, total: int, seed: Seed) -> "Pool":
        """Split batches, or drop some at random, until there are `total`."""
        if total == self.total:
            return self
        if total < self.total:
            kept = self.counts - apportion(self.total - total, self.counts)
            return self.changed(kept, lambda group, batches: _sample(batches, kept.item(group), (*seed, group)))
        extra = self._room_to_split(total - self.total, seed)
        return self.changed(self.counts + extra, lambda group, batches: split(batches, extra.item(group), seed))

    def _room_to_split(self, wanted: int, seed: Seed) -> Ints:
        """Spread the splits thinly, yet over few groups, since a group must be laid out to learn what it can take."""
        extra = np.zeros_like(self.counts)
        fair = np.maximum(-(-wanted // max(1, int(np.count_nonzero(self.counts)))), self.counts // 32)
        for shares in (fair, np.full_like(fair, wanted)):
            for group in draw.evenly_mixed(len(extra), seed).tolist():
                room = sum(map(len, self.batches(group))) - self.counts.item(group) - extra.item(group)
                more = min(room, shares.item(group), wanted)
                extra[group] += more
                wanted -= more
                if not wanted:
                    return extra
        raise UnevenError


def leftovers(
    parent: Pool,
    buffers: Ints,
    owners: Ints,
    counts: Ints,
    make: Callable[[int], Batches],
    needs: Callable[[int], Iterable[int]],
) -> Pool:
    """Join parts that were not delivered into a pool, with a group for each run of parts of one buffer and owner."""
    edges = changes(buffers, owners) if len(counts) else np.zeros(1, np.int64)

    def parts(group: int) -> range:
        return range(edges[group], edges[group + 1])

    return Pool(
        buffers[edges[:-1]],
        np.diff(edges_of(counts)[edges]),
        lambda group: [batch for part in parts(group) for batch in make(part)],
        parent,
        lambda group: (need for part in parts(group) for need in needs(part)),
    )


def split(batches: Batches, extra: int, seed: Seed) -> Batches:
    """Make `extra` more batches by dividing those with the most records. The records keep their order."""
    if not extra:
        return batches
    parts = [1] * len(batches)
    mixed = draw.evenly_mixed(len(batches), seed).tolist()
    heap = [(-len(batches[number]) / 2, tie, number) for tie, number in enumerate(mixed)]
    heapq.heapify(heap)
    for _ in range(extra):
        _, tie, number = heap[0]
        parts[number] += 1
        heapq.heapreplace(heap, (-len(batches[number]) / (parts[number] + 1), tie, number))
    divided = (np.array_split(batch, n) if n > 1 else [batch] for batch, n in zip(batches, parts, strict=True))
    return [part for batch in divided for part in batch]


def _sample(batches: Batches, count: int, seed: Seed) -> Batches:
    return [batches[number] for number in np.sort(draw.permutation(len(batches), seed)[:count]).tolist()]
