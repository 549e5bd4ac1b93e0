"""An epoch's batches, buffer by buffer: all are counted up front, and a buffer is cut when it is reached."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, changes, expand, split_by
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords

_MANY_BUCKETS = 64
_EMPTYINGS_PER_EPOCH = 16
"""How often a bucket that cannot fill a batch is emptied, where waiting until the end would make a trend."""


class BufferCutter(ABC):
    """Cuts an epoch's buffers into batches. Each kind of batch size has a subclass.

    All buffers but the last hold a multiple of `multiple` records.
    """

    count_is_constant = False
    """Whether every other shuffle of the same records is known, or all but certain, to give as many batches."""

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, multiple: int = 1) -> None:
        self.records, self.settings, self._seed = records, records.settings, seed
        self.buffers = records.buffers(epoch, seed, multiple)

    @abstractmethod
    def batches(self, buffer: int) -> Batches: ...

    def count(self, buffer: int) -> int:
        """The number of batches in a buffer. Every process counts all buffers, so a quicker way is worth having."""
        return len(self.batches(buffer))

    @cached_property
    def counts(self) -> Ints:
        return np.array([self.count(buffer) for buffer in range(len(self.buffers))])

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def fewest_items(self) -> Ints:
        """How many items the batches of each buffer are known to hold without cutting it."""
        return self.counts

    def waiting(self, buffer: int) -> Ints:
        """The items that were drawn by the end of this buffer, but whose batches come later."""
        return NOTHING

    def seed(self, buffer: int) -> Seed | None:
        """The seed for cutting a buffer, or `None` in stored order."""
        return (*self._seed, "buffer", buffer) if self.settings.shuffle else None


class BucketCutter(BufferCutter):
    """Exact or explicit buckets with a set size each. What does not fill a batch waits for the next buffer.

    `sizes_for` gives the batch size of the bucket that each of some records is in, from their lengths.
    """

    def __init__(
        self, records: SelectedRecords, epoch: int, seed: Seed, sizes_for: Callable[[list[Array]], Ints]
    ) -> None:
        super().__init__(records, epoch, seed)
        self._sizes_for = sizes_for
        self.count_is_constant = records.mixture is None
        self._drops_short_batches = self.settings.drop_last and self.settings.has_set_sizes
        # To save memory, what waits is kept only for every so many buffers, and worked out again for the others.
        self._stride = math.isqrt(len(self.buffers))
        self._latest = 0, NOTHING
        self._most_buffers_waited: int | None = None
        if self._count_batches() and self.settings.version > 1:
            self._most_buffers_waited = -(-len(self.buffers) // _EMPTYINGS_PER_EPOCH)
            self.count_is_constant = False
            self._count_batches()

    def _count_batches(self) -> bool:
        """Go through the buffers. Returns whether so many rare lengths wait until the end that they make a trend."""
        self._kept: list[Ints] = []
        lengths, waiting, waited = [], NOTHING, NOTHING
        for buffer in range(len(self.buffers)):
            if buffer % self._stride == 0:
                self._kept.append(waiting)
            waited = waiting
            items, sizes, waiting = self._advance(buffer, waited)
            lengths.append(self.records.lengths(items[np.cumsum(sizes) - sizes])[0])
        self.counts = np.array([len(some) for some in lengths])
        if self._drops_short_batches or not self.settings.shuffle or not len(waited):
            return False
        buckets = len(into_buckets(self.records.lengths(waited), self.settings.bounds)[1]) - 1
        return buckets >= _MANY_BUCKETS and _has_trend(lengths)

    def batches(self, buffer: int) -> Batches:
        items, sizes, waiting = self._advance(buffer, self.waiting(buffer - 1))
        self._latest = buffer + 1, waiting
        return split_by(items, sizes)

    def waiting(self, buffer: int) -> Ints:
        if buffer + 1 == len(self.buffers):
            return NOTHING
        kept = (buffer + 1) // self._stride
        reached, waiting = self._latest
        if not kept * self._stride <= reached <= buffer + 1:
            reached, waiting = kept * self._stride, self._kept[kept]
        for earlier in range(reached, buffer + 1):
            waiting = self._advance(earlier, waiting)[2]
        return waiting

    def _advance(self, buffer: int, waiting: Ints) -> tuple[Ints, Ints, Ints]:
        """Add a buffer to what waits. Returns the items that leave, the sizes of their batches, and what waits on."""
        settings, seed, last = self.settings, self.seed(buffer), buffer + 1 == len(self.buffers)
        candidates = np.concatenate([waiting, self.buffers.items(buffer)])
        if last and seed is not None:
            candidates = candidates[draw.permutation(len(candidates), (*seed, "last"))]
        lengths = self.records.lengths(candidates)
        order, edges = into_buckets(lengths, settings.bounds)
        size = self._sizes_for([length[order[edges[:-1]]] for length in lengths])
        full, spare = np.divmod(np.diff(edges), size)

        # The newest records stay. They lie in few blocks, which keeps it cheap for a consumer to start here.
        emptied = spare > 0 if last else self._overdue(candidates, order, edges[1:] - spare, spare)
        if self._most_buffers_waited:  # The buckets take turns, so that each buffer has as many short batches.
            first_lengths = lengths[0][order[edges[:-1]]].astype(np.int64)
            rare = (spare > 0) & ((full == 0) | (self._most_buffers_waited == 1))
            emptied |= rare & ((first_lengths + buffer) % self._most_buffers_waited == 0)
        staying = np.where(emptied, 0, spare)
        has_short_batch = emptied & (not self._drops_short_batches)
        leaving = full * size + np.where(has_short_batch, spare, 0)
        items = candidates[order[expand(edges[:-1], leaving)]]
        if seed is not None:
            items = items[draw.random_order(np.repeat(np.arange(len(size)), leaving), seed)]
        sizes = np.repeat(size, full + has_short_batch)
        sizes[np.cumsum(full + has_short_batch)[has_short_batch] - 1] = spare[has_short_batch]
        return items, sizes, candidates[np.sort(order[expand(edges[1:] - staying, staying)])]

    def _overdue(self, candidates: Ints, order: Ints, starts: Ints, spare: Ints) -> np.typing.NDArray[np.bool_]:
        """The buckets that have waited longest, as many as must leave for the others' spare records to fit a buffer."""
        overdue, buckets = np.zeros(len(spare), bool), np.flatnonzero(spare)
        room = self.records.room(candidates[order[expand(starts, spare)]])
        if room.sum() > self.settings.buffer_size:
            newest_first = draw.stable_order(order[starts[buckets]])[::-1]
            per_bucket = np.add.reduceat(room, np.cumsum(spare[buckets]) - spare[buckets])
            overdue[buckets[newest_first[np.cumsum(per_bucket[newest_first]) > self.settings.buffer_size]]] = True
            self.count_is_constant = False
        return overdue


def _has_trend(lengths: list[Array]) -> bool:
    """Whether length correlates with time by more than 0.04. For each buffer, there are the lengths of its batches."""
    counts = np.array([len(some) for some in lengths])
    total, times = int(counts.sum()), (np.cumsum(counts) - counts / 2) / counts.sum() - 0.5
    # The sums are exactly rounded, so that all processors agree.
    sums = np.array([math.fsum(some.tolist()) for some in lengths])
    squares = math.fsum(math.fsum((some.astype(np.float64) ** 2).tolist()) for some in lengths)
    spreads = (squares - math.fsum(sums) * math.fsum(sums) / total) * math.fsum(counts * times * times)
    return spreads > 0 and abs(math.fsum(sums * times)) > 0.04 * math.sqrt(spreads)


def into_buckets(lengths: list[Array], bounds: tuple[float, ...] | None) -> tuple[Ints, Ints]:
    """A stable order by bucket, and the edges of the buckets in it. Without bounds, each length is a bucket."""
    keys = lengths if bounds is None else [np.searchsorted(bounds, length) for length in lengths]
    order = np.lexsort(keys[::-1]) if len(keys) > 1 else draw.stable_order(keys[0])
    return order, changes(*(key[order] for key in keys))
