"""Running sums of lengths in the order in which records are drawn: of one source, and of all that a recipe takes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import LengthColumn, Lengths, PagedLengths
from streambatch.core.ranges import NOTHING, changes, edges_of, run_of
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.paged import PagedOrder
from streambatch.plan.queues import QueuePart, SourceQueue

if TYPE_CHECKING:
    from streambatch.plan.selected import SelectedRecords

_AT_ONCE = 1 << 18
_SETS_KEPT = 2

Count: TypeAlias = Callable[[Array], Ints]
"""Turns lengths into the whole numbers that are added up."""


def whole_lengths(lengths: Array) -> Ints:
    """Lengths as integers, which add up alike on every processor. Each counts at least 1, so that the sum grows."""
    return np.maximum((lengths * 1000 if lengths.dtype.kind == "f" else lengths).astype(np.int64), 1)


def total_length(lengths: Lengths) -> int:
    """The sum of `whole_lengths`."""
    if isinstance(lengths, PagedLengths):
        return lengths.total()
    starts = range(0, len(lengths), _AT_ONCE)
    return sum(int(whole_lengths(lengths[start : start + _AT_ONCE]).sum()) for start in starts)


def _totals(lengths: Lengths, starts: Ints, counts: Ints, count: Count = whole_lengths) -> Ints:
    """The sum over each of some runs of places, which are in increasing order."""
    lengths.take(starts)  # which fetches their pages together
    edges, totals = edges_of(counts), []
    for first, end in pairwise(changes(starts - edges[:-1], edges[:-1] // _AT_ONCE).tolist()):
        neighbours = lengths[starts[first] : starts[first] + edges[end] - edges[first]]
        totals.append(np.add.reduceat(count(neighbours), edges[first:end] - edges[first]))
    return np.concatenate([NOTHING, *totals])


class LengthSums:
    """The running sum of the lengths in a source's endless order. It remembers its latest cycle and block.

    Adding `shift` to the order's places gives those of `lengths`.
    """

    def __init__(self, order: EndlessOrder, lengths: LengthColumn, shift: int = 0, count: Count = whole_lengths):
        self.order, self._lengths, self._shift, self._count = order, lengths, shift, count
        self._per_block = _totals(lengths.array, order.blocks.starts + shift, order.blocks.counts, count)
        self.per_cycle = int(self._per_block.sum())
        self._latest_cycle = -1, NOTHING
        self._latest_block = (-1, -1), NOTHING

    def before(self, offset: int) -> int:
        """The length of all the records before an offset."""
        cycle, within = divmod(offset, self.order.records)
        edges = self.order.cycle(cycle).edges
        nth_block = run_of(edges, within)
        return int(self._before_records(cycle, nth_block)[within - edges[nth_block]])

    def records_within(self, length: float) -> int:
        """How many of the first records fit into this length."""
        cycle = int(length) // self.per_cycle
        nth_block = run_of(self._before_blocks(cycle), int(length))
        first = cycle * self.order.records + int(self.order.cycle(cycle).edges[nth_block])
        return first + run_of(self._before_records(cycle, nth_block), int(length))

    def _before_blocks(self, cycle: int) -> Ints:
        if self._latest_cycle[0] != cycle:
            sums = edges_of(self._per_block[self.order.cycle(cycle).order])
            self._latest_cycle = cycle, cycle * self.per_cycle + sums
        return self._latest_cycle[1]

    def _before_records(self, cycle: int, nth_block: int) -> Ints:
        if self._latest_block[0] != (cycle, nth_block):
            lengths = self._lengths.array.take(self.order.shuffled_block(cycle, nth_block) + self._shift)
            self._latest_block = (
                (cycle, nth_block),
                self._before_blocks(cycle).item(nth_block) + edges_of(self._count(lengths)),
            )
        return self._latest_block[1]


class _PagedSums:
    """`whole_lengths` in a `PagedOrder`. The index has each page's total, so only the set at an offset is fetched."""

    def __init__(self, order: PagedOrder, lengths: LengthColumn, shift: int) -> None:
        self._order, self._lengths, self._shift = order, lengths, shift
        edges, array = order.page_edges + shift, lengths.array
        self._per_page = array.known_totals(edges) if isinstance(array, PagedLengths) else np.zeros_like(edges[1:])
        unknown = np.flatnonzero(self._per_page == 0)
        self._per_page[unknown] = _totals(array, edges[unknown], np.diff(edges)[unknown])
        self.per_cycle = int(self._per_page.sum())
        self._of_sets: dict[int, tuple[int, LengthSums]] = {}

    def before(self, offset: int) -> int:
        order, number = self._order, self._order.set_at(offset)
        if number not in self._of_sets:
            earlier = offset // order.records * self.per_cycle + int(self._per_page[order.pages_before(number)].sum())
            sums = LengthSums(order.order_of(number), self._lengths, self._shift)
            self._of_sets = {**dict(list(self._of_sets.items())[1 - _SETS_KEPT :]), number: (earlier, sums)}
        earlier, sums = self._of_sets[number]
        return earlier + sums.before(offset - order.start_of(number))


class _PartSums:
    """The running sum in a part of a queue."""

    def __init__(self, part: QueuePart, records: "SelectedRecords", count: Count) -> None:
        self.part, self._records, self._count = part, records, count

    @cached_property
    def total(self) -> int:
        return self.of_first(self.part.records)

    def of_first(self, records: int) -> int:
        if not records:
            return 0
        if isinstance(self.part.order, EndlessOrder):
            return self.of_order.before(self.part.start + records) - self._before_start
        left_by_a_change = self.part.between(0, records).places()
        return int(self._count(self._records.lengths(left_by_a_change)[0]).sum())

    @cached_property
    def of_order(self) -> LengthSums | _PagedSums:
        order, shift, lengths = self.part.order, self.part.shift, self._records.length_columns[0]
        assert isinstance(order, EndlessOrder)
        if isinstance(order, PagedOrder):
            assert self._count is whole_lengths
            return _PagedSums(order, lengths, shift)
        return LengthSums(order, lengths, shift, self._count)

    @cached_property
    def _before_start(self) -> int:
        return self.of_order.before(self.part.start) if self.part.start else 0


class DrawnSums:
    """The running sum over all that a phase draws.

    Args:
        divide: Says how many of the first so many records come from each of the `queues`.
        added: What each record adds besides.
    """

    def __init__(
        self,
        records: "SelectedRecords",
        queues: Collection[SourceQueue],
        divide: Callable[[int], list[int]],
        count: Count = whole_lengths,
        added: int = 0,
    ) -> None:
        self._divide, self._added = divide, added
        endless = ([*queue.parts, QueuePart(queue.order, queue.offset, 1 << 62, queue.cycle)] for queue in queues)
        self._queues = [[_PartSums(part, records, count) for part in parts] for parts in endless]
        self._orders = [queue.order for queue in queues]

    def of_first(self, records: int) -> int:
        total = records * self._added
        for parts, left in zip(self._queues, self._divide(records), strict=True):
            for sums in parts:
                if left < sums.part.records:
                    total += sums.of_first(left)
                    break
                total, left = total + sums.total, left - sums.part.records
        return total

    @cached_property
    def means(self) -> list[float]:
        """What a record of each source adds on average."""
        pairs = zip(self._queues, self._orders, strict=True)
        return [parts[-1].of_order.per_cycle / order.records + self._added for parts, order in pairs]

    @cached_property
    def mean(self) -> float:
        many = 1 << 30
        return math.fsum(mean * count for mean, count in zip(self.means, self._divide(many), strict=True)) / many

    def records_within(self, total: int) -> int:
        """The most records that add up to no more than this.

        The search stays near its guess, since each cycle or set of pages that it looks into has to be shuffled.
        """
        guess, reach = int(total / self.mean), 16
        guess = max(0, guess + int((total - self.of_first(guess)) / self.mean))
        while not self.of_first(max(0, guess - reach)) <= total < self.of_first(guess + reach):
            reach *= 4
        near = range(max(0, guess - reach), guess + reach)
        return near[bisect_right(near, total, key=self.of_first) - 1]
