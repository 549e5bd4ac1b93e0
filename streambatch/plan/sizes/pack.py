"""`Pack`: batches of one shape, in which records share rows."""

from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import ramps, reach_of_sums, split_by
from streambatch.plan import draw
from streambatch.plan.buffer_cutter import BufferCutter
from streambatch.plan.draw import Seed
from streambatch.plan.pieces import spans_of
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import LengthField, Settings
from streambatch.plan.sizes.base import SameAtEveryStep
from streambatch.plan.sizes.cut import FullRowCutter
from streambatch.plan.sorting import histogram, sort


@dataclass(frozen=True)
class Pack(SameAtEveryStep):
    """Batches of shape `[rows, length]` in which records share rows.

    Args:
        oversize: `"split"` cuts a record that is longer than a row into pieces, each of which is seen once.
        cut: Join the records end to end and cut full rows, so that any record may be split. Otherwise a record that
            fits in a row stays whole.
        eos: With `cut`, the token to put after each record that does not end with it.
    """

    length: int
    _: KW_ONLY
    rows: int = 1
    oversize: Literal["error", "split"] = "error"
    cut: bool = False
    eos: int | None = None

    needs_length = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("a Pack's length", self.length))
        object.__setattr__(self, "rows", whole_number("rows", self.rows))
        object.__setattr__(self, "oversize", one_of("oversize", self.oversize, ("error", "split")))
        one_of("cut", self.cut, (True, False))
        if self.eos is not None:
            object.__setattr__(self, "eos", whole_number("eos", self.eos, least=0))
            if not self.cut:
                raise ValueError(f"eos={self.eos} goes between records that are joined and cut; add cut=True")

    def __repr__(self) -> str:
        how = f"cut=True, eos={self.eos}" if self.cut else f"oversize={self.oversize!r}"
        return f"Pack(length={self.length}, rows={self.rows}, {how})"

    def check(self, settings: Settings) -> None:
        if settings.has_set_buckets or len(settings.length_fields) > 1:
            raise ValueError("Pack fills rows by one length and needs no buckets; drop buckets= and name one length")
        for field in settings.length_fields:
            if field.concat:
                raise ValueError('Pack gives rows of one length; for one long row use a TokenBudget with mode="concat"')
            if isinstance(field.longest, float):
                raise ValueError(f"Pack needs an array field to fill its rows, and {field.name!r} is a number")

    def too_long(self, settings: Settings, field: LengthField) -> str | None:
        if self.may_split or field.longest <= self.length:
            return None
        return f', above a row of {self.length:,}; use longer rows, filter it out, or pass oversize="split"'

    def new_cutter(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> BufferCutter:
        return (FullRowCutter if self.cut else _PackCutter)(records, epoch, seed, self)

    @property
    def may_split(self) -> bool:
        return self.cut or self.oversize == "split"

    @property
    def added_length(self) -> int:
        return int(self.eos is not None)

    @property
    def fills_batches(self) -> bool:
        return self.cut

    def piece_number_limits(self, lengths: Array) -> Ints:
        if self.cut:
            return lengths.astype(np.int64) + self.added_length + self.length
        return np.maximum(-(-lengths.astype(np.int64) // self.length), 1)

    @property
    def packing(self) -> "Pack":
        return self

    def piece_spans(self, lengths: Array, pieces: Ints) -> tuple[Ints, Array]:
        """Split pieces count from 0. A cut piece's number is where its row ends, counted from the record's start."""
        stops = pieces + 1 if self.cut else (pieces + 1) * self.length
        starts = np.maximum(stops - self.length, 0)
        if pieces.min(initial=0) < 0:  # left by an earlier recipe
            left_starts, left_sizes = spans_of(pieces)
            starts, stops = np.where(pieces < 0, (left_starts, left_starts + left_sizes), (starts, stops))
        return starts, np.maximum(np.minimum(lengths.astype(np.int64) + self.added_length, stops) - starts, 0)

    def positions(self, settings: Settings, field: LengthField, records: Ints, longest: Array, real: Array) -> Array:
        return np.full(len(records), self.rows * self.length)


class _PackCutter(BufferCutter):
    """A batch lists its records row by row, so collating finds the rows again, also in a batch that was divided.

    The pieces of a record lie in neighbouring rows, so that it need be transformed only once.
    """

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, pack: Pack) -> None:
        super().__init__(records, epoch, seed)
        self.pack = pack

    def count(self, buffer: int) -> int:
        if self.settings.buckets is None:
            return super().count(buffer)
        _, lengths, full = self._last_pieces(self.buffers.items(buffer, interleaved=False))
        rows, _ = _fill_rows(lengths, self.pack.length, self.seed(buffer))
        return -(-(rows + int(full.sum())) // self.pack.rows)

    @property
    def fewest_items(self) -> Ints:
        return self.buffers.sizes

    def batches(self, buffer: int) -> Batches:
        width, seed = self.pack.length, self.seed(buffer)
        items, lengths, full = self._last_pieces(self.buffers.items(buffer))
        if self.settings.buckets is None:
            order = np.arange(len(items)) if seed is None else draw.permutation(len(items), seed)
            items, is_last = self._all_pieces(items[order], full[order])
            rows = _pack_in_order(np.where(is_last, lengths[order].repeat(full[order] + 1), np.int64(width)), width)
            return split_by(items, np.bincount(rows // self.pack.rows))
        order, rows = _pack_tightly(lengths, width, seed)
        items = items[order]
        if full.any():  # A record's full rows go just before the row that has its last piece.
            items, is_last = self._all_pieces(items, full[order])
            keys = 2 * np.sort(rows).repeat(full[order] + 1) + is_last
            order = draw.stable_order(keys)
            items, rows = items[order], np.cumsum(~is_last[order] | (np.diff(keys[order], prepend=-1) > 0)) - 1
        return split_by(items, np.bincount(rows // self.pack.rows))

    def _last_pieces(self, items: Ints) -> tuple[Ints, Array, Ints]:
        """The items, the length of each one's last piece, and the number of full rows that come before it."""
        lengths = self.records.lengths(items)[0]
        if lengths.max() <= self.pack.length:
            return items, lengths, np.zeros_like(items)
        full = self.pack.piece_number_limits(lengths) - 1
        lengths = self.pack.piece_spans(lengths, full)[1]
        if self.settings.version > 1:
            return items, lengths, full
        items, is_last = self._all_pieces(items, full)  # Version 1 packs each piece as if it were a record.
        return items, np.where(is_last, lengths.repeat(full + 1), self.pack.length), np.zeros_like(items)

    def _all_pieces(self, items: Ints, full: Ints) -> tuple[Ints, Array]:
        """An item for each piece, and whether it is its record's last."""
        pieces = ramps(full + 1)
        return items.repeat(full + 1) + pieces * self.records.piece_stride, pieces == full.repeat(full + 1)


def _pack_in_order(lengths: Array, width: int) -> Ints:
    """Start a new row whenever the next record does not fit. Returns each record's row."""
    reach, edges = reach_of_sums(lengths, width), [0]
    while edges[-1] < len(reach):
        edges.append(max(reach.item(edges[-1]), edges[-1] + 1))
    return np.repeat(np.arange(len(edges) - 1), np.diff(edges))


def _pack_tightly(lengths: Array, width: int, seed: Seed | None) -> tuple[Ints, Ints]:
    """Leave little room in any row. Returns the order of the records, and their rows in any order."""
    count, fills = _fill_rows(lengths, width, seed)
    _, first_row, rows, per_row = fills[np.argsort(fills[:, 0], kind="stable")].T
    # The fills are now sorted by length, so this is the row of each record, from the shortest to the longest.
    records = rows * per_row
    row = np.repeat(first_row, records) + ramps(records) // np.repeat(per_row, records)
    if seed is not None:
        row = draw.permutation(count, (*seed, "rows"))[row]
    return sort(lengths, seed)[draw.stable_order(row)], row


def _fill_rows(lengths: Array, width: int, seed: Seed | None) -> tuple[int, Ints]:
    """First-fit decreasing on the histogram, so that the work depends on the distinct lengths, not on the records.

    Returns the number of rows and the fills. A fill `(length, first row, rows, per row)` puts so many records of one
    length into each of some consecutive rows.
    """
    distinct, counts = (values.tolist() for values in histogram(lengths))
    left = dict(zip(distinct, counts, strict=True))
    fills = [(distinct.pop(0), 0, 1, left[0])] if distinct[0] == 0 else []
    # Where few lengths repeat, ties cannot give new row-mates, so each row's second length is picked at random from
    # the longer half of those that fit.
    few_ties = seed is not None and len(lengths) < 4 * len(distinct)
    luck = draw.below(256, len(lengths), (*(seed or ()), "picks")).tolist() if few_ties else None
    rows = 0
    while distinct:
        # Fill one row with the longest records that fit, and then as many more rows like it as there are records for.
        pattern, space, pick, alike = [], width, len(distinct) - 1, len(lengths)
        while pick >= 0:
            length = distinct[pick]
            per_row = min(space // length, left[length])
            pattern.append((pick, length, per_row))
            space -= length * per_row
            alike = min(alike, left[length] // per_row)
            pick = bisect_right(distinct, space, 0, pick) - 1
            if luck and len(pattern) == 1 and pick > 0:
                pick -= (pick + 2) * luck[rows] // 512
        for pick, length, per_row in pattern:
            fills.append((length, rows, alike, per_row))
            left[length] -= alike * per_row
            if not left[length]:
                del distinct[pick]
        rows += alike
    return max(rows, 1), np.array(fills, np.int64)
