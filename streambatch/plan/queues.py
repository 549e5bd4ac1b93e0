"""What each source has yet to deliver, in the order in which it will: first what changes have left, then new cycles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import edges_of, run_of
from streambatch.plan.buffers import EndlessOrder


class Order(Protocol):
    """Records in some order. `EndlessOrder` says what the methods mean."""

    def places(self, start: int, stop: int) -> dict[int, Ints]: ...

    def room_before(self, offsets: Ints) -> Ints: ...


class QueuePart(NamedTuple):
    """The records between two offsets of an order, which all belong to one cycle of their source.

    Adding `shift` to the order's places gives those of the recipe at hand, which may have other sources before this.
    """

    order: Order
    start: int
    stop: int
    cycle: int
    shift: int = 0

    @property
    def records(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Self:
        """Some of its records, counted from its own start."""
        return self._replace(start=self.start + start, stop=min(self.stop, self.start + stop))

    def places(self) -> Ints:
        (places,) = self.order.places(self.start, self.stop).values()
        return places + self.shift

    def room_before(self, offsets: Ints) -> Ints:
        room = self.order.room_before(np.concatenate([[0], offsets]) + self.start)
        return room[1:] - room[:1]


class UndeliveredRecords(NamedTuple):
    """A source between two recipes: these parts, and then whole cycles from the one numbered `cycle`.

    In the recipe that left it, the source had so many `records`, from the place `first` on.
    """

    parts: tuple[QueuePart, ...]
    cycle: int
    records: int
    first: int


@dataclass(frozen=True)
class SourceQueue:
    """A source under one recipe: `parts`, and then its `order` from `offset` on."""

    parts: tuple[QueuePart, ...]
    order: EndlessOrder
    offset: int

    @classmethod
    def of(cls, parts: Sequence[QueuePart], order: EndlessOrder, cycle: int) -> Self:
        offset = cycle * order.records
        if parts and parts[-1].order is order and parts[-1].stop == offset:
            return cls(tuple(parts[:-1]), order, parts[-1].start)
        return cls(tuple(parts), order, offset)

    def after(self, records: int) -> Self:
        for number, part in enumerate(self.parts):
            if records < part.records:
                return replace(self, parts=(part.between(records, part.records), *self.parts[number + 1 :]))
            records -= part.records
        return type(self)((), self.order, self.offset + records)

    def head(self, records: int) -> list[QueuePart]:
        """The first so many records."""
        parts = []
        for part in self.parts:
            if records > 0:
                parts.append(part.between(0, records))
            records -= part.records
        size, start, stop = self.order.records, self.offset, self.offset + records
        for cycle in range(start // size, -(-stop // size)) if records > 0 else ():
            parts.append(QueuePart(self.order, max(start, cycle * size), min(stop, (cycle + 1) * size), cycle))
        return parts

    @property
    def cycle(self) -> int:
        """The cycle of the next record."""
        return self.parts[0].cycle if self.parts else self.offset // self.order.records

    @property
    def rest_of_cycle(self) -> int:
        """How many records come before the next cycle starts."""
        cycle, size = self.cycle, self.order.records
        carried = sum(part.records for part in self.parts if part.cycle == cycle)
        return carried + (size - self.offset % size if self.offset // size == cycle else 0)

    @property
    def begun(self) -> int:
        """How many records come before the first cycle of which none has been drawn."""
        return sum(part.records for part in self.parts) + -self.offset % self.order.records

    def undelivered(self, left: Sequence[QueuePart], first: int) -> UndeliveredRecords:
        """What the next recipe takes over. `left` was drawn before all that is in this queue."""
        size = self.order.records
        return UndeliveredRecords((*left, *self.head(self.begun)), -(-self.offset // size), size, first)


class JoinedParts:
    """A `RecordOrder` of parts that stand in for their source's `order`, between the two offsets in `offset_range`.

    That range is so placed that a cycle ends after `rest_of_cycle` records. The parts' cycles count from 0.
    """

    def __init__(self, parts: Sequence[QueuePart], order: EndlessOrder, rest_of_cycle: int) -> None:
        self.parts, self.records, self.blocks, self.buffer_size = parts, order.records, order.blocks, order.buffer_size
        start = order.records + -rest_of_cycle % order.records
        self._edges = start + edges_of(np.array([part.records for part in parts]))
        self._room = edges_of(np.array([part.room_before(np.array([part.records])).item() for part in parts]))
        self.offset_range = self._edges.item(0), self._edges.item(-1)

    def places(self, start: int, stop: int) -> dict[int, Ints]:
        found: dict[int, list[Ints]] = {}
        for number in range(run_of(self._edges, start), run_of(self._edges, stop - 1) + 1 if start < stop else 0):
            edge, part = self._edges.item(number), self.parts[number]
            places = part.between(max(0, start - edge), stop - edge).places()
            found.setdefault(self.offset_range[0] // self.records + part.cycle, []).append(places)
        return {cycle: np.concatenate(places) for cycle, places in found.items()}

    def room_before(self, offsets: Ints) -> Ints:
        offsets = offsets.clip(*self.offset_range)
        numbers = np.searchsorted(self._edges, offsets, "right") - 1
        room, within = self._room[numbers], offsets - self._edges[numbers]
        for number in np.unique(numbers[within > 0]).tolist():
            here = slice(*numbers.searchsorted([number, number + 1]))
            room[here] += self.parts[number].room_before(within[here])
        return room
