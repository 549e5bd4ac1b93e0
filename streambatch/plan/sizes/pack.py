"""`Pack`: batches of one shape, in which records share rows."""

from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import ramps, reach_of_sums, split_by
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.layout import Layout
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import LengthField, Settings
from streambatch.plan.sizes.base import SameAtEveryStep
from streambatch.plan.sorting import histogram, sort


@dataclass(frozen=True)
class Pack(SameAtEveryStep):
    """Batches of shape `[rows, length]` in which whole records share rows.

    `oversize="split"` cuts a record that is longer than a row into pieces, each of which is seen once.
    """

    length: int
    _: KW_ONLY
    rows: int = 1
    oversize: Literal["error", "split"] = "error"

    needs_length = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("a Pack's length", self.length))
        object.__setattr__(self, "rows", whole_number("rows", self.rows))
        one_of("oversize", self.oversize, ("error", "split"))

    def check(self, settings: Settings) -> None:
        if settings.has_set_buckets or len(settings.length_fields) > 1:
            raise ValueError("Pack fills rows by one length and needs no buckets; drop buckets= and name one length")
        for field in settings.length_fields:
            if field.concat:
                raise ValueError('Pack gives rows of one length; for one long row use a TokenBudget with mode="concat"')
            if isinstance(field.longest, float):
                raise ValueError(f"Pack needs an array field to fill its rows, and {field.name!r} is a number")

    def too_long(self, settings: Settings, field: LengthField) -> str | None:
        if self.oversize == "split" or field.longest <= self.length:
            return None
        return f', above a row of {self.length:,}; use longer rows, filter it out, or pass oversize="split"'

    def lay_out(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> Layout:
        return _PackLayout(records, epoch, seed, self)

    def piece_counts(self, lengths: Array) -> Ints:
        return np.maximum(-(-lengths.astype(np.int64) // self.length), 1)

    @property
    def packed_shape(self) -> tuple[int, int]:
        return self.rows, self.length

    def piece_spans(self, lengths: Array, pieces: Ints) -> tuple[Ints, Array]:
        starts = pieces * self.length
        return starts, np.minimum(np.maximum(lengths.astype(np.int64) - starts, 0), self.length)

    def positions(self, settings: Settings, field: LengthField, records: Ints, longest: Array, real: Array) -> Array:
        return np.full(len(records), self.rows * self.length)


class _PackLayout(Layout):
    """A batch lists its records row by row, so collating finds the rows again, also in a batch that was divided."""

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, pack: Pack) -> None:
        super().__init__(records, epoch, seed)
        self.pack = pack

    def count(self, buffer: int) -> int:
        if self.settings.buckets is None:
            return super().count(buffer)
        rows, _ = _fill_rows(self._pieces(buffer)[1], self.pack.length, self.seed(buffer))
        return -(-rows // self.pack.rows)

    def batches(self, buffer: int) -> Batches:
        items, lengths = self._pieces(buffer)
        pack = _pack_in_order if self.settings.buckets is None else _pack_tightly
        order, rows = pack(lengths, self.pack.length, self.seed(buffer))
        return split_by(items[order], np.bincount(rows // self.pack.rows))

    def _pieces(self, buffer: int) -> tuple[Ints, Array]:
        """The buffer's items, with one for each piece of a long record, and their lengths."""
        items = self.buffers.items(buffer)
        lengths = self.records.lengths(items)[0]
        if lengths.max() <= self.pack.length:
            return items, lengths
        counts = self.pack.piece_counts(lengths)
        pieces = ramps(counts)
        _, lengths = self.pack.piece_spans(np.repeat(lengths, counts), pieces)
        return np.repeat(items, counts) + pieces * self.records.piece_unit, lengths


def _pack_in_order(lengths: Array, width: int, seed: Seed | None) -> tuple[Ints, Ints]:
    """Start a new row whenever the next record does not fit. Returns the order of the records, and their rows."""
    order = np.arange(len(lengths)) if seed is None else draw.permutation(len(lengths), seed)
    reach, edges = reach_of_sums(lengths[order], width), [0]
    while edges[-1] < len(reach):
        edges.append(max(reach.item(edges[-1]), edges[-1] + 1))
    return order, np.repeat(np.arange(len(edges) - 1), np.diff(edges))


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
        pattern, space, pick = [], width, len(distinct) - 1
        while pick >= 0:
            length = distinct[pick]
            per_row = min(space // length, left[length])
            pattern.append((pick, length, per_row))
            space -= length * per_row
            pick = bisect_right(distinct, space, 0, pick) - 1
            if luck and len(pattern) == 1 and pick > 0:
                pick -= (pick + 2) * luck[rows] // 512
        alike = min(left[length] // per_row for _, length, per_row in pattern)
        for pick, length, per_row in pattern:
            fills.append((length, rows, alike, per_row))
            left[length] -= alike * per_row
            if not left[length]:
                del distinct[pick]
        rows += alike
    return max(rows, 1), np.array(fills, np.int64)
