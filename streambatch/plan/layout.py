"""An epoch's batches, buffer by buffer: all are counted up front, and a buffer is laid out when it is reached."""

import math
from abc import ABC, abstractmethod

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, apportion, changes, expand, pieces
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.cut import Batches, BudgetCutter, Cutter, by_length
from streambatch.plan.draw import Seed
from streambatch.plan.packing import PackCutter
from streambatch.plan.rules import Rules
from streambatch.plan.sizes import Pack, TokenBudget


class Layout(ABC):
    counts: Ints
    """The number of batches in each buffer."""

    steady: bool
    """Whether every other draw of the same records is known, or all but certain, to give as many batches."""

    def __init__(self, rules: Rules, catalog: Catalog, epoch: int, seed: Seed, multiple: int = 1) -> None:
        self.rules, self.catalog, self._seed = rules, catalog, seed
        self.buffers = catalog.buffers(epoch, seed, multiple)

    def seed(self, buffer: int) -> Seed | None:
        return (*self._seed, "buffer", buffer) if self.rules.shuffle else None

    @abstractmethod
    def batches(self, buffer: int) -> Batches: ...

    def waiting(self, buffer: int) -> Ints:
        """Records drawn by the end of this buffer whose batches come later."""
        return NOTHING


def lay_out(rules: Rules, catalog: Catalog, epoch: int, seed: Seed, ranks: int) -> Layout:
    if isinstance(rules.size, Pack):
        return CutLayout(PackCutter(rules, catalog, rules.size), epoch, seed)
    if rules.buckets == "exact" or (isinstance(rules.buckets, tuple) and rules.has_set_sizes):
        return BucketLayout(rules, catalog, epoch, seed)
    if isinstance(rules.size, TokenBudget):
        return CutLayout(BudgetCutter(rules, catalog), epoch, seed)
    assert isinstance(rules.size, int)
    return FixedLayout(rules, catalog, epoch, seed, rules.size, ranks)


class FixedLayout(Layout):
    """One batch size, with buffers cut at multiples of it. Counting needs no lengths."""

    def __init__(self, rules: Rules, catalog: Catalog, epoch: int, seed: Seed, size: int, ranks: int) -> None:
        super().__init__(rules, catalog, epoch, seed, size)
        self.size, self.steady = size, True
        self.counts = self.buffers.sizes // size if rules.drop_last else -(-self.buffers.sizes // size)
        if rules.drop_last and rules.shuffle and not rules.lanes and (spare := int(self.counts.sum()) % ranks):
            # Dropped here, before sorting, the records of the incomplete step are a random sample.
            self.counts = self.counts - apportion(spare, self.counts)

    def batches(self, buffer: int) -> Batches:
        places, seed = self.buffers.places(buffer), self.seed(buffer)
        if seed is not None:
            places = places[draw.permutation(len(places), seed)]
        places = places[: self.counts[buffer] * self.size]
        if self.rules.sorts and len(places):
            places = places[by_length(self.catalog.lengths(places), self.size, seed)]
        return [places[start : start + self.size] for start in range(0, len(places), self.size)]


class CutLayout(Layout):
    """Batches whose sizes follow from the lengths in their own buffer."""

    def __init__(self, cutter: Cutter, epoch: int, seed: Seed) -> None:
        super().__init__(cutter.rules, cutter.catalog, epoch, seed)
        self.cutter, self.steady = cutter, False
        self.counts = np.array([cutter.count(self.buffers.places(b), self.seed(b)) for b in range(len(self.buffers))])

    def batches(self, buffer: int) -> Batches:
        return self.cutter.cut(self.buffers.places(buffer), self.seed(buffer))


class BucketLayout(Layout):
    """Exact or explicit buckets with a set size each. What does not fill a batch waits for the next buffer."""

    def __init__(self, rules: Rules, catalog: Catalog, epoch: int, seed: Seed) -> None:
        super().__init__(rules, catalog, epoch, seed)
        self.overflowed = False
        # Leftovers are remembered at every so many buffers, and recomputed in between.
        self._stride = math.isqrt(len(self.buffers))
        self._marks: list[Ints] = []
        counts, waiting = [], NOTHING
        for buffer in range(len(self.buffers)):
            if buffer % self._stride == 0:
                self._marks.append(waiting)
            _, sizes, waiting = self._advance(buffer, waiting)
            counts.append(len(sizes))
        self.counts = np.array(counts)
        self.steady = not self.overflowed and catalog.recipe is None
        self._latest = 0, NOTHING

    def batches(self, buffer: int) -> Batches:
        places, sizes, waiting = self._advance(buffer, self.waiting(buffer - 1))
        self._latest = buffer + 1, waiting
        return pieces(places, sizes)

    def waiting(self, buffer: int) -> Ints:
        if buffer + 1 == len(self.buffers):
            return NOTHING
        mark = (buffer + 1) // self._stride
        reached, waiting = self._latest
        if not mark * self._stride <= reached <= buffer + 1:
            reached, waiting = mark * self._stride, self._marks[mark]
        for earlier in range(reached, buffer + 1):
            waiting = self._advance(earlier, waiting)[2]
        return waiting

    def _advance(self, buffer: int, waiting: Ints) -> tuple[Ints, Ints, Ints]:
        """Add a buffer to the queue. Returns the records that leave, their batches' sizes, and the new queue."""
        rules, seed, last = self.rules, self.seed(buffer), buffer + 1 == len(self.buffers)
        queue = np.concatenate([waiting, self.buffers.places(buffer)])
        if last and seed is not None:
            queue = queue[draw.permutation(len(queue), (*seed, "last"))]
        lengths = self.catalog.lengths(queue)
        keys = [np.searchsorted(rules.buckets, v) for v in lengths] if isinstance(rules.buckets, tuple) else lengths
        order = np.lexsort(keys[::-1]) if len(keys) > 1 else draw.stable_order(keys[0])
        edges = changes(*(key[order] for key in keys))
        size = rules.capacity([length[order[edges[:-1]]] for length in lengths])
        full, spare = np.divmod(np.diff(edges), size)

        # The newest records stay. They lie in few blocks, which keeps it cheap for a consumer to start here.
        flushed = spare > 0 if last else self._evicted(queue, order, edges[1:] - spare, spare)
        staying = np.where(flushed, 0, spare)
        short = flushed & (not (rules.drop_last and rules.has_set_sizes))
        leaving = full * size + np.where(short, spare, 0)
        places = queue[order[expand(edges[:-1], leaving)]]
        if seed is not None:
            places = places[draw.random_order(np.repeat(np.arange(len(size)), leaving), seed)]
        sizes = np.repeat(size, full + short)
        sizes[np.cumsum(full + short)[short] - 1] = spare[short]
        return places, sizes, queue[np.sort(order[expand(edges[1:] - staying, staying)])]

    def _evicted(self, queue: Ints, order: Ints, starts: Ints, spare: Ints) -> np.typing.NDArray[np.bool_]:
        """The buckets that have waited longest, as many as it takes for the others' leftovers to fit one buffer."""
        evicted, buckets = np.zeros(len(spare), bool), np.flatnonzero(spare)
        weights = self.catalog.weights(queue[order[expand(starts, spare)]])
        if weights.sum() > self.rules.buffer_size:
            newest_first = draw.stable_order(order[starts[buckets]])[::-1]
            per_bucket = np.add.reduceat(weights, np.cumsum(spare[buckets]) - spare[buckets])
            evicted[buckets[newest_first[np.cumsum(per_bucket[newest_first]) > self.rules.buffer_size]]] = True
            self.overflowed = True
        return evicted
