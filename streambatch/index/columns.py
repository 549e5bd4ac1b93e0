"""The columns of an index: one length or value per record, of which only those that exist take up room."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints

SHORT_TEXT = 64
"""A field's text is kept in the index if no value has more bytes than this."""
NO_TEXT = b"\xff"
"""Stands for a missing value in a column of text, as NaN does among numbers. It is not UTF-8."""
ROWS_AT_ONCE = 1 << 16

KeyPath: TypeAlias = tuple[str, ...]
"""A field's name, followed by keys for something inside a JSON value."""


class ColumnName(NamedTuple):
    """What a column says about which field.

    `of` is an axis (0 for text, bytes and lists), "value" for a number, bool or short text itself, or "given" for the
    result of a length function. "inside" has no data: it says that nothing below `path` is indexed.
    """

    path: KeyPath
    of: int | Literal["value", "given", "inside"]


class Entries(NamedTuple):
    """Some of a column's values, with their rows, which increase."""

    rows: range | Ints
    values: Array

    def row_array(self) -> Ints:
        return np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows

    def moved(self, by: int) -> "Entries":
        rows = self.rows
        return Entries(range(rows.start + by, rows.stop + by) if isinstance(rows, range) else rows + by, self.values)


IndexColumn: TypeAlias = Array | Iterable[Entries]
"""An array with a value for every row, or entries in the order of their rows, which can be gone through again."""

Columns: TypeAlias = Mapping[ColumnName, IndexColumn | None]
"""None is a column that could not be kept. One that is left out has no value in these records."""


def entries_of(column: IndexColumn) -> Iterable[Entries]:
    return [Entries(range(len(column)), column)] if isinstance(column, np.ndarray) else column


def filled(column: IndexColumn, dtype: np.dtype[Any], records: int) -> Iterator[Array]:
    """A value for every row, a few at a time. A missing one is `NO_TEXT`, NaN, or 0 for a later axis of an array."""
    missing: Any = NO_TEXT if dtype.kind == "S" else np.nan if dtype.kind == "f" else 0
    done = 0
    for rows, values in entries_of(column):
        if isinstance(rows, range) and rows.start == done:
            yield values.astype(dtype, copy=False)
        else:
            rows = Entries(rows, values).row_array()
            for start in range(done, rows[-1] + 1, ROWS_AT_ONCE):
                part = np.full(min(ROWS_AT_ONCE, rows[-1] + 1 - start), missing, dtype)
                inside = slice(*rows.searchsorted([start, start + len(part)]))
                part[rows[inside] - start] = values[inside]
                yield part
        done = int(rows[-1]) + 1
    for start in range(done, records, ROWS_AT_ONCE):
        yield np.full(min(ROWS_AT_ONCE, records - start), missing, dtype)


def as_array(column: IndexColumn, dtype: np.dtype[Any], records: int) -> Array:
    whole, start = np.empty(records, dtype), 0
    for part in filled(column, dtype, records):
        whole[start : start + len(part)] = part
        start += len(part)
    return whole


def without_missing(name: ColumnName, entries: Entries) -> Entries:
    """Undo `filled`."""
    values = entries.values
    if values.dtype.kind in "Sf":
        present = values != NO_TEXT if values.dtype.kind == "S" else ~np.isnan(values)
    elif is_later_axis(name):
        present = values != 0
    else:
        return entries
    return entries if present.all() else Entries(entries.row_array()[present], values[present])


def is_later_axis(name: ColumnName) -> bool:
    """Whether a column has the sizes of an array's second or later axis.

    There a missing value is 0, not NaN, because an empty list has no such axis either. Axis 0 tells the two apart.
    """
    return isinstance(name.of, int) and name.of > 0


def narrowest(low: int, high: int) -> np.dtype[Any] | None:
    for name in ("u1", "u2", "u4", "u8") if low >= 0 else ("i1", "i2", "i4", "i8"):
        if low >= -(1 << 8 * int(name[1]) - 1) and high < 1 << 8 * int(name[1]) - (low < 0):
            return np.dtype(f"<{name}")
    return None


def narrowed(lengths: Array) -> Array:
    """Whole numbers in the smallest dtype that holds them, others as float64."""
    if lengths.dtype.kind == "f" and (lengths % 1 != 0).any():
        return lengths.astype(np.float64)
    return lengths.astype(narrowest(0, int(lengths.max(initial=0))) or np.float64)


class Spill:
    """A temporary file for entries, which keeps them out of memory. It is deleted with the last reference."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def write(self, entries: Entries) -> int:
        offset = self._file.seek(0, 2)
        pickle.dump(tuple(entries), self._file, pickle.HIGHEST_PROTOCOL)
        return offset

    def read(self, offset: int) -> Entries:
        self._file.seek(offset)
        return Entries(*pickle.load(self._file))


class SpilledColumn(Iterable[Entries]):
    """A column that lies in a `Spill`. Another process gets it as a list of its entries."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self.offsets = array("q")

    def __iter__(self) -> Iterator[Entries]:
        return map(self._spill.read, self.offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)
