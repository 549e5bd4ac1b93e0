"""The batches that are still to be dealt, and the changes that make their number come out even."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import product

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, apportion, changes, edges_of
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.pieces import halved, most_parts
from streambatch.plan.selected import Batches, SelectedRecords


class UnevenError(Exception):
    """There are too few records to split the batches any further."""


class BatchesByBuffer(ABC):
    """Many batches, as one list after another. List i has `counts[i]` batches, all from the buffer `buffers[i]`.

    Only the counts are known up front. A list is made when it is asked for, from its buffer or from the lists of a
    `parent`, and only the latest are kept.
    """

    def __init__(self, buffers: Ints, counts: Ints, parent: "BatchesByBuffer | None") -> None:
        self.buffers, self.counts, self.edges = buffers, counts, edges_of(counts)
        self.total = int(self.edges[-1])
        self.fewest_items = counts  # how many items each list is known to hold, without making it
        self._parent = parent
        self._kept: dict[int, Batches] = {}

    @abstractmethod
    def _make(self, list_index: int) -> Batches: ...

    def _parent_lists(self, list_index: int) -> Iterable[int]:
        """The parent's lists that `_make` will ask for."""
        return (list_index,)

    def batches(self, list_index: int) -> Batches:
        # Every resume on another topology adds ancestors. To avoid deep recursion, find what each ancestor must make,
        # and have the oldest make it first.
        todo: list[tuple[BatchesByBuffer, set[int]]] = []
        maker: BatchesByBuffer | None = self
        wanted = {list_index}
        while maker is not None and (missing := wanted - maker._kept.keys()):
            todo.append((maker, wanted))
            wanted = {index for one in missing for index in maker._parent_lists(one)}
            maker = maker._parent
        for maker, wanted in reversed(todo):
            maker._kept = {one: maker._kept[one] if one in maker._kept else maker._make(one) for one in wanted}
        return self._kept[list_index]

    def resized(self, total: int, seed: Seed, records: SelectedRecords) -> "BatchesByBuffer":
        """Split batches, or drop some at random, until there are `total`."""
        if total == self.total:
            return self
        if total < self.total:
            return _Resized(self, self.counts - apportion(self.total - total, self.counts), seed, records)
        return _Resized(self, self.counts + self._splits_per_list(total - self.total, seed, records), seed, records)

    def _splits_per_list(self, wanted: int, seed: Seed, records: SelectedRecords) -> Ints:
        """Spread the splits thinly, yet over few lists, since a list must be made to learn how many it can take."""
        splits = np.zeros_like(self.counts)
        thinly = np.maximum(-(-wanted // max(1, int(np.count_nonzero(self.counts)))), self.counts // 32)
        for halving, limits in product((False, True), (thinly, np.full_like(thinly, wanted))):
            for list_index in draw.evenly_mixed(len(splits), seed).tolist():
                more, taken = (
                    min(limits.item(list_index), wanted),
                    self.counts.item(list_index) + splits.item(list_index),
                )
                if taken + more > self.fewest_items[list_index]:
                    more = min(more, most_batches(self.batches(list_index), records, halving) - taken)
                splits[list_index] += more
                wanted -= more
                if not wanted:
                    return splits
        raise UnevenError


class AllBuffers(BatchesByBuffer):
    """A list for each buffer, which `cut` makes."""

    def __init__(self, counts: Ints, cut: Callable[[int], Batches], fewest_items: Ints | None = None) -> None:
        super().__init__(np.arange(len(counts)), counts, None)
        self._cut, self.fewest_items = cut, counts if fewest_items is None else fewest_items

    def _make(self, list_index: int) -> Batches:
        return self._cut(list_index)


class _Resized(BatchesByBuffer):
    def __init__(self, parent: BatchesByBuffer, counts: Ints, seed: Seed, records: SelectedRecords) -> None:
        super().__init__(parent.buffers, counts, parent)
        self.parent, self.seed, self.records = parent, seed, records

    def _make(self, list_index: int) -> Batches:
        batches, count = self.parent.batches(list_index), self.counts.item(list_index)
        if count >= len(batches):
            return split(batches, count - len(batches), self.seed, self.records)
        kept = np.sort(draw.permutation(len(batches), (*self.seed, list_index))[:count])
        return [batches[number] for number in kept.tolist()]


class UndeliveredBatches(BatchesByBuffer):
    """What a leg left of its `parent`, given as parts that each belong to one consumer and one buffer.

    Neighbouring parts with the same buffer and the same owner become one list.
    """

    def __init__(self, parent: BatchesByBuffer, buffers: Ints, owners: Ints, counts: Ints) -> None:
        self._first_parts = changes(buffers, owners) if len(counts) else np.zeros(1, np.int64)
        super().__init__(buffers[self._first_parts[:-1]], np.diff(edges_of(counts)[self._first_parts]), parent)

    @abstractmethod
    def _make_part(self, part: int) -> Batches: ...

    @abstractmethod
    def _parent_lists_of_part(self, part: int) -> Iterable[int]: ...

    def _parts(self, list_index: int) -> range:
        return range(self._first_parts[list_index], self._first_parts[list_index + 1])

    def _make(self, list_index: int) -> Batches:
        return [batch for part in self._parts(list_index) for batch in self._make_part(part)]

    def _parent_lists(self, list_index: int) -> Iterable[int]:
        return (index for part in self._parts(list_index) for index in self._parent_lists_of_part(part))


def most_batches(batches: Batches, records: SelectedRecords, halving: bool) -> int:
    """How many batches these can be split into, with or without halving their pieces."""
    if halving and records.settings.may_halve:
        items = np.concatenate([NOTHING, *batches])
        return int(most_parts(items, records.piece_spans(items)[1]).sum())
    return sum(map(len, batches))


def split(batches: Batches, extra: int, seed: Seed, records: SelectedRecords) -> Batches:
    """Make `extra` more batches by dividing those with the most records. The records keep their order.

    If a batch for each record is not enough, the longest pieces are halved.
    """
    if not extra:
        return batches
    if (total := len(batches) + extra) > sum(map(len, batches)):
        if total > most_batches(batches, records, halving=True):
            raise UnevenError
        items = np.concatenate(batches)
        while len(items) < total:
            sizes = records.piece_spans(items)[1]
            sizes = sizes * (most_parts(items, sizes) > 1)
            longest = draw.stable_order(sizes.max() - sizes)[: total - len(items)]
            items = halved(items, longest[sizes[longest] * 2 > sizes.max()])
        return list(items[:, None])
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
