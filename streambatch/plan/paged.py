"""The order of a source that is too large for any process to know all its blocks.

A cycle shuffles the source's pages and takes them in sets. Within a set, blocks are shuffled as those of a small source
are. Where a set starts follows from the sizes of the pages alone, so a round needs only the pages that it draws on.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.paged_lengths import LengthColumn, PagedLengths
from streambatch.core.ranges import edges_of, run_of
from streambatch.plan import draw
from streambatch.plan.blocks import DrawnBlocks, SourceBlocks
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.draw import Seed
from streambatch.plan.queues import SourceQueue
from streambatch.plan.settings import Settings

PAGES_PER_SET = 16
RECORDS_PER_SET = 4_000_000
"""A set has about so many pages, or more if it takes more to reach so many records.

Every worker holds one set's lengths. A round takes about two sets, and each step of many ranks draws on all of it.
"""

_SETS_KEPT = 4


def _count_sets(pages: Ints) -> int:
    return min(-(-(len(pages) - 1) // PAGES_PER_SET), -((pages.item(0) - pages.item(-1)) // RECORDS_PER_SET))


def is_huge(pages: Ints) -> bool:
    """Whether the records between these edges of pages are so many that a round would not draw on them all."""
    return _count_sets(pages) > 4


class _Sets(NamedTuple):
    """A cycle's pages in order, and for each set the number of pages and of records before it."""

    pages: Ints
    pages_before: Ints
    edges: Ints


class PagedOrder(EndlessOrder):
    """An endless order that loads a set of pages at a time. `blocks` has only the first page's, for estimates.

    Args:
        fetch: Gives the blocks of some pages, from where each starts and stops.
        pages: The edges of the pages, among the source's records. `page_edges` has them as places.
        first: The place of the first record.
    """

    def __init__(
        self,
        fetch: Callable[[Ints, Ints], list[SourceBlocks]],
        pages: Ints,
        first: int,
        seed: Seed | None,
        settings: Settings,
    ) -> None:
        self._fetch, self._pages, self._settings = fetch, pages, settings
        self.page_edges = pages - pages[0] + first
        super().__init__(self._blocks_of(np.array([0]), None), seed, settings.buffer_size)
        self._counts, self._count = np.diff(pages), _count_sets(pages)
        self.records = int(self._counts.sum())
        self._sets_of: dict[int, _Sets] = {}
        self._orders: dict[int, EndlessOrder] = {}

    def _blocks_of(self, pages: Ints, on_demand: bool | None) -> DrawnBlocks:
        starts, stops = self._pages[pages], self._pages[pages + 1]
        firsts = self.page_edges[pages].tolist()
        return DrawnBlocks.of(list(zip(firsts, self._fetch(starts, stops), strict=True)), self._settings, on_demand)

    def _sets(self, cycle: int) -> _Sets:
        if cycle not in self._sets_of:
            count, pages = len(self._counts), np.arange(len(self._counts))
            if self.seed is not None:  # Each set draws evenly from all over the storage.
                pages = draw.stable_order(draw.stratified(0, count, self._count, (*self.seed, cycle, "pages")))
            before = np.arange(self._count + 1) * count // self._count
            sets = _Sets(pages, before, edges_of(self._counts[pages])[before])
            self._sets_of = {**dict(list(self._sets_of.items())[-1:]), cycle: sets}
        return self._sets_of[cycle]

    def set_at(self, offset: int) -> int:
        """The set that holds an offset. Sets are numbered through all cycles."""
        cycle, within = divmod(offset, self.records)
        return cycle * self._count + run_of(self._sets(cycle).edges, within)

    def start_of(self, number: int) -> int:
        cycle, within = divmod(number, self._count)
        return cycle * self.records + (self._sets(cycle).edges.item(within) if within else 0)

    def pages_before(self, number: int) -> Ints:
        """The pages that come before a set in its cycle."""
        cycle, within = divmod(number, self._count)
        pages, before, _ = self._sets(cycle)
        return pages[: before[within]]

    def order_of(self, number: int) -> EndlessOrder:
        """A set's records are the first cycle of this order."""
        order = self._orders.pop(number, None)
        if order is None:
            cycle, within = divmod(number, self._count)
            pages, before, _ = self._sets(cycle)
            blocks = self._blocks_of(np.sort(pages[before[within] : before[within + 1]]), self.blocks.on_demand)
            order = EndlessOrder(blocks, self.seed and (*self.seed, "set", number), self.buffer_size)
        self._orders = {**dict(list(self._orders.items())[1 - _SETS_KEPT :]), number: order}
        return order

    def places(self, start: int, stop: int) -> dict[int, Ints]:
        found: dict[int, list[Ints]] = {}
        for number in range(self.set_at(start), self.set_at(stop - 1) + 1) if start < stop else ():
            order, first = self.order_of(number), self.start_of(number)
            places = order.places(max(start - first, 0), min(stop - first, order.records))[0]
            found.setdefault(number // self._count, []).append(places)
        return {cycle: np.concatenate(parts) for cycle, parts in found.items()}

    def room_before(self, offsets: Ints) -> Ints:
        """The room before the first offset's set is estimated, so only the differences between results are exact."""
        first, last = self.set_at(offsets.item(0)), self.set_at(offsets.item(-1))
        before = self.start_of(first) * int(self.blocks.room.sum()) // int(self.blocks.counts.sum())
        room = np.full(len(offsets), before)
        for number in range(first, last + 1):
            if offsets[-1] > (start := self.start_of(number)):
                order = self.order_of(number)
                room += order.room_before((offsets - start).clip(0, order.records))
        return room


def make_room_for_appends(queues: Iterable[SourceQueue], columns: Iterable[LengthColumn]) -> None:
    """Keep more pages of lengths in memory where an append has left records too few to be taken in sets."""
    orders = {part.order for queue in queues if isinstance(queue.order, PagedOrder) for part in queue.parts}
    for column in columns:
        if isinstance(column, PagedLengths):
            column.make_room(sum(order.records for order in orders if type(order) is EndlessOrder))
