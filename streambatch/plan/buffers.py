"""Fills an epoch's buffers: which records are shuffled and bucketed together."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, edges_of, expand, run_of
from streambatch.plan import draw
from streambatch.plan.blocks import DrawnBlocks
from streambatch.plan.draw import Seed

_BLOCKS_REMEMBERED = 10_000
_FEWEST_RECORDS_BETWEEN_REPEATS = 512
_POSSIBLE_CUTS_PER_BUFFER = 32
_ENOUGH_TO_VARY = 4
"""With so many buffers, and blocks in each, most of the records in one are in others after another shuffle."""

OffsetRange: TypeAlias = tuple[int, int]
"""Two offsets in an endless order."""


class Cycle(NamedTuple):
    """The order of the blocks for one cycle through them, and the records and room that come before each."""

    order: Ints
    edges: Ints
    room_before: Ints


class RecordOrder(Protocol):
    """What filling buffers asks of an order of records. `EndlessOrder` says what the members mean."""

    records: int
    blocks: DrawnBlocks
    buffer_size: int

    def places(self, start: int, stop: int) -> dict[int, Ints]: ...

    def room_before(self, offsets: Ints) -> Ints: ...


class EndlessOrder:
    """Records without end: one cycle through the blocks after another, each in an order of its own.

    An *offset* counts records from the start of cycle 0. Without a `seed`, every cycle is in stored order.
    """

    def __init__(
        self, blocks: DrawnBlocks, seed: Seed | None, buffer_size: int, ranks: int = 1, fewest_buffers: int = 1
    ) -> None:
        self.blocks, self.seed, self.buffer_size = blocks, seed, buffer_size
        self.ranks, self.fewest_buffers = ranks, fewest_buffers
        self.records = int(blocks.counts.sum())
        self._cycles: dict[int, Cycle] = {}
        self._latest_block = (-1, -1), NOTHING

    def cycle(self, number: int) -> Cycle:
        number = number if len(self.blocks.counts) > 1 else 0  # a tiny source may go round thousands of times
        if number not in self._cycles:
            blocks = self.blocks
            if len(self._cycles) * len(blocks.counts) > _BLOCKS_REMEMBERED and len(self._cycles) > 1:
                self._cycles.clear()
            if self.seed is None:
                order = np.arange(len(blocks.counts))
            else:
                order = blocks.shuffled((*self.seed, number), self.buffer_size, self.ranks, self.fewest_buffers)
            self._cycles[number] = Cycle(order, edges_of(blocks.counts[order]), edges_of(blocks.room[order]))
        return self._cycles[number]

    def shuffled_block(self, number: int, nth_block: int) -> Ints:
        """The places of the `nth_block`-th block of a cycle, in the order in which buffers that share it divide it.

        The order is random, so that no buffer gets just the head or the tail. It is remembered, because a source with
        random access is one block that every buffer asks for.
        """
        if self._latest_block[0] != (number, nth_block):
            block = self.cycle(number).order[nth_block]
            count = self.blocks.counts.item(block)
            order = (
                np.arange(count)
                if self.seed is None
                else draw.permutation(count, (*self.seed, number, "run", nth_block))
            )
            self._latest_block = (number, nth_block), self.blocks.starts.item(block) + order
        return self._latest_block[1]

    def places(self, start: int, stop: int) -> dict[int, Ints]:
        """The places from one offset to another, by the number of their cycle."""
        size = self.records
        return {
            number: self._places_in_cycle(number, max(start - number * size, 0), min(stop - number * size, size))
            for number in range(start // size, -(-stop // size) if start < stop else 0)
        }

    def _places_in_cycle(self, number: int, start: int, stop: int) -> Ints:
        order, edges, _ = self.cycle(number)
        first, last = run_of(edges, start), run_of(edges, stop - 1)
        counts = np.diff(edges[first : last + 2].clip(start, stop))
        places = expand(self.blocks.starts[order[first : last + 1]], counts)
        if start > edges[first]:
            places[: counts[0]] = self.shuffled_block(number, first)[start - edges[first] :][: counts[0]]
        if stop < edges[last + 1] and start <= edges[last]:
            places[-counts[-1] :] = self.shuffled_block(number, last)[: counts[-1]]
        return places

    def room_before(self, offsets: Ints) -> Ints:
        """The room that the records before each of these offsets take. The offsets never decrease."""
        numbers, within = np.divmod(offsets, self.records)
        room: Ints = numbers * int(self.blocks.room.sum())
        for number in np.unique(numbers[within > 0]).tolist():
            _, edges, before = self.cycle(number)
            here = slice(*numbers.searchsorted([number, number + 1]))
            nth_block = np.searchsorted(edges, within[here], "right") - 1
            fraction = (within[here] - edges[nth_block]) / (edges[nth_block + 1] - edges[nth_block])
            room[here] += before[nth_block] + (fraction * (before[nth_block + 1] - before[nth_block])).astype(np.int64)
        return room


class Buffers:
    """An epoch's records in buffers that take about equal room, each with the epoch's mix of sources.

    Args:
        orders, ranges: The epoch takes the records of `orders[i]` between the two offsets in `ranges[i]`.
        fewest: The least number of buffers.
        multiple: All buffers but the last hold a multiple of this many records.
        repeat_stride: What to add to a place for each cycle that its source has finished in this epoch.
        version: The plan's version.

    Attributes:
        vary: Whether each shuffle puts quite other records together, so that batch-mates change without any noise.
    """

    def __init__(
        self,
        orders: Sequence[RecordOrder],
        ranges: Sequence[OffsetRange],
        fewest: int,
        multiple: int,
        repeat_stride: int,
        version: int,
    ) -> None:
        self.orders, self.ranges, self.repeat_stride = orders, ranges, repeat_stride
        self.records = sum(stop - start for start, stop in ranges)
        cuts = np.concatenate([self._cuts_by_room(fewest), self._cuts_before_repeats(version)]) // multiple * multiple
        edges = np.unique(np.concatenate([[0], cuts, [self.records]]))
        self.sizes: Ints = np.diff(edges)
        self._offsets = self._offsets_after(edges)
        blocks = sum(len(order.blocks.counts) for order in orders)
        self.vary = version > 1 and min(len(self), blocks // len(self)) >= _ENOUGH_TO_VARY

    def __len__(self) -> int:
        return len(self.sizes)

    def items(self, buffer: int, interleaved: bool = True) -> Ints:
        """A buffer's records, by default with the sources evenly interleaved. `SelectedRecords` explains items."""
        parts = [self._items_of(source, buffer) for source in range(len(self.orders))]
        if len(parts) == 1:
            return parts[0]
        if not interleaved:
            return np.concatenate(parts)
        progress = np.concatenate([(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in parts])
        return np.concatenate(parts)[draw.stable_order(progress)]

    def _items_of(self, source: int, buffer: int) -> Ints:
        order = self.orders[source]
        first_cycle = self.ranges[source][0] // order.records
        by_cycle = order.places(*self._offsets[source, buffer : buffer + 2].tolist())
        if list(by_cycle) == [first_cycle]:
            return by_cycle[first_cycle]
        items = [places + (number - first_cycle) * self.repeat_stride for number, places in by_cycle.items()]
        return np.concatenate([NOTHING, *items])

    def _offsets_after(self, taken: Ints) -> Ints:
        """Each source's offsets once the epoch has taken so many records, as `[sources, len(taken)]`.

        Each source gets its part of what the earlier ones left, so that the parts add up and never shrink.
        """
        left, total, rows = taken.astype(object), self.records, []  # Python's integers cannot overflow
        for start, stop in self.ranges:
            part = left * (stop - start) // max(total, 1) if total > stop - start else left
            rows.append(part + start)
            left, total = left - part, total - (stop - start)
        return np.array(rows, np.int64)

    def _room_after(self, taken: Ints) -> Ints:
        """The room that the epoch's first so many records take."""
        rows = zip(self.orders, self._offsets_after(np.concatenate([[0], taken])), strict=True)
        room: Ints = np.sum([order.room_before(offsets) for order, offsets in rows], axis=0)
        return room[1:] - room[:1]

    def _cuts_by_room(self, fewest: int) -> Ints:
        order = self.orders[0]
        if fewest > 1:  # Buffers with equally many records end about where the consumers' shares do.
            edges = np.array([self.records * cut // fewest for cut in range(fewest + 1)])
            if np.diff(self._room_after(edges)).max() <= order.buffer_size:
                return edges[1:-1]
        # One whole cycle can be cut between blocks.
        if isinstance(order, EndlessOrder) and list(self.ranges) == [(0, order.records)]:
            _, possible, room = order.cycle(0)
        else:
            buffers = self._room_after(np.array([self.records])).item() // order.buffer_size + 1
            steps = min(_POSSIBLE_CUTS_PER_BUFFER * buffers, self.records)
            possible = np.array([self.records * step // steps for step in range(steps + 1)])
            room = self._room_after(possible)
        total = int(room[-1])
        count = min(max(-(-total // order.buffer_size), fewest), 2 * len(possible))
        return possible[np.searchsorted(room, np.array([total * cut // count for cut in range(1, count)], np.int64))]

    def _cuts_before_repeats(self, version: int) -> Ints:
        """Keep the largest source's cycles in different buffers, so that all its records come before any is repeated.

        Version 1 does so for the smaller sources too, which leaves the buffers too small to bucket or mix well.
        """
        gap, largest = _FEWEST_RECORDS_BETWEEN_REPEATS, max(order.records for order in self.orders)
        wanted = set()
        for order, (start, stop) in zip(self.orders, self.ranges, strict=True):
            size = order.records
            if stop - start > size and (size == largest or version == 1):
                cycles_per_cut = max(1, gap * (stop - start) // (size * self.records))
                ends = range(start // size * size + size, stop, size * cycles_per_cut)
                wanted |= {-(-(end - start) * self.records // (stop - start)) for end in ends}
        cuts = [0]
        for cut in sorted(wanted):
            if cuts[-1] + gap <= cut <= self.records - gap:
                cuts.append(cut)
        return np.array(cuts[1:], np.int64)
