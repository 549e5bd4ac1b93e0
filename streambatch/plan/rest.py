"""Works out what a round had not delivered when the recipe changed: its records, less those of the steps taken."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, expand, run_of
from streambatch.plan.pieces import Pieces, undivided
from streambatch.plan.queues import QueuePart
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import LengthField, Settings

_AT_ONCE = 1 << 17


class _Runs(NamedTuple):
    """Numbers as runs of consecutive ones, so that a whole block takes no more memory than one record."""

    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, numbers: Ints) -> Self:
        if not len(numbers):
            return cls(NOTHING, NOTHING)
        edges = changes(numbers - np.arange(len(numbers)))
        return cls(numbers[edges[:-1]], np.diff(edges))


class LeftPlaces:
    """An order of some places, each of which takes the same share of `room`."""

    def __init__(self, places: Ints, room: int) -> None:
        self._starts, counts = _Runs.of(places)
        self._edges, self._room = edges_of(counts), room

    def places(self, start: int, stop: int) -> dict[int, Ints]:
        first, last = run_of(self._edges, start), run_of(self._edges, stop - 1)
        edges = self._edges[first : last + 2]
        within = edges.clip(start, stop)
        return {0: expand(self._starts[first : last + 1] + (within - edges)[:-1], np.diff(within))}

    def room_before(self, offsets: Ints) -> Ints:
        return offsets * self._room // self._edges.item(-1)


class LeftPieces(LeftPlaces):
    """An order of pieces of `field`. Its places are their numbers, which its `QueuePart`'s shift turns into places."""

    def __init__(self, pieces: Pieces, field: LengthField, room: int) -> None:
        super().__init__(np.arange(len(pieces.places)), room)
        self.pieces, self.field = pieces, field


def carried_over(
    parts: Iterable[QueuePart], shift: int, settings: Settings, is_drawn: bool, first_place: int
) -> Iterator[QueuePart]:
    """Parts as a recipe with these settings takes them, in which their source's places are higher by `shift`.

    Pieces get the places from `first_place` on. `is_drawn` says whether the recipe draws on their source.
    """
    for part in parts:
        if not isinstance(part.order, LeftPieces):
            yield part._replace(shift=part.shift + shift)
            continue
        _check_is_measured(part.order.field, settings)  # even if it is not drawn on, as a schedule may change that
        room = part.room_before(np.array([part.records])).item()
        pieces = part.order.pieces.only(slice(part.start, part.stop))
        if is_drawn:  # a piece may be just the separator, which these settings may not have
            pieces = pieces.only(pieces.stops - pieces.starts + settings.size.added_length > 0)
        if count := len(pieces.places):
            order = LeftPieces(pieces._replace(places=pieces.places + shift), part.order.field, room)
            yield QueuePart(order, 0, count, part.cycle, first_place)
            first_place += count


def _check_is_measured(field: LengthField, settings: Settings) -> None:
    if [(field.name, field.axis)] != [(one.name, one.axis) for one in settings.length_fields[:1]]:
        length = (field.name, field.axis) if field.axis else field.name
        raise ValueError(
            f"this state has delivered only part of some records' {field.name!r}, and the rest can come only from a "
            f"stream that measures it; pass length={length!r}, and buckets=None if batches are not to be sorted by it"
        )


class Delivered:
    """The items of a round that have been delivered, in whole or in part. They are given a few batches at a time."""

    def __init__(self, records: SelectedRecords, items: Iterable[Ints]) -> None:
        self._records = records
        runs, spans = [_Runs(NOTHING, NOTHING)], [np.zeros((3, 0), np.int64)]
        for some in items:
            whole, partial = self._sorted_out(self._spans(some)) if records.settings.splits else (np.sort(some), None)
            runs.append(_Runs.of(whole))
            spans += [] if partial is None else [partial]
        whole, self._partial = self._sorted_out(np.concatenate(spans, axis=1))
        starts, counts = map(np.concatenate, zip(*runs, _Runs.of(whole), strict=True))
        order = np.argsort(starts)
        self._starts, self._stops = starts[order], np.concatenate([[-1], (starts + counts)[order]])

    def _spans(self, items: Ints) -> Ints:
        """Three rows: the items without their piece numbers, and where their pieces start and stop."""
        records = self._records
        pieces, _ = records.pieces_and_repeats(items)
        starts, sizes = records.piece_spans(items)
        return np.array([undivided(items)[0] - pieces * records.piece_stride, starts, starts + sizes], np.int64)

    def _full(self, items: Ints) -> Ints:
        return self._records.lengths(items)[0].astype(np.int64) + self._records.settings.size.added_length

    def _sorted_out(self, spans: Ints) -> tuple[Ints, Ints]:
        """The items whose pieces are all here, and the spans of the others. Both are in increasing order."""
        if not spans.size:
            return NOTHING, spans
        items, starts, stops = spans = spans[:, np.lexsort((spans[1], spans[0]))]
        edges = changes(items)
        whole = np.add.reduceat(stops - starts, edges[:-1]) >= self._full(items[edges[:-1]])
        return items[edges[:-1]][whole], spans[:, np.repeat(~whole, np.diff(edges))]

    def rest(self, parts: Sequence[QueuePart]) -> list[QueuePart]:
        """What is left of the parts that the round took from one source."""
        left: list[QueuePart] = []
        for whole_part in parts:
            # In two halves at least, since a source's order shuffles a block only when it is asked for some of it.
            # What an earlier change left is shuffled already, and halving that would double the parts with each change.
            fewest = 1 if isinstance(whole_part.order, LeftPlaces) else 2
            size = min(_AT_ONCE, -(-whole_part.records // fewest))
            for part in (whole_part.between(start, start + size) for start in range(0, whole_part.records, size)):
                left += self._rest_of(part, (part.cycle - parts[0].cycle) * self._records.repeat_stride)
        return left

    def _rest_of(self, part: QueuePart, repeat: int) -> Iterator[QueuePart]:
        items = part.places() + repeat
        room = part.room_before(np.array([part.records])).item()
        items = items[items >= self._stops[np.searchsorted(self._starts, items, "right")]]
        first, stop = (np.searchsorted(self._partial[0], items, side) for side in ("left", "right"))
        in_pieces = (first < stop) | self._records.are_pieces(items)
        if count := int(np.count_nonzero(in_pieces)):
            pieces = self._gaps(items[in_pieces], first[in_pieces], (stop - first)[in_pieces])
            order = LeftPieces(pieces, self._records.settings.length_fields[0], room * count // part.records)
            yield QueuePart(order, 0, len(pieces.places), part.cycle)
        if count := len(items) - count:
            yield QueuePart(LeftPlaces(items[~in_pieces] - repeat, room * count // part.records), 0, count, part.cycle)

    def _gaps(self, items: Ints, first: Ints, counts: Ints) -> Pieces:
        """The tokens before, between and after the delivered spans, of which item i has `counts[i]` from `first[i]`."""
        _, starts, stops = self._partial[:, expand(first, counts)]
        edges, full = edges_of(counts), self._full(items)
        starts, stops = np.insert(stops, edges[:-1], 0), np.insert(starts, edges[1:], full)
        gaps = self._records.tokens_of(np.repeat(items, counts + 1), starts, stops)
        return gaps.only((starts < stops) | np.repeat(counts == 0, counts + 1))
