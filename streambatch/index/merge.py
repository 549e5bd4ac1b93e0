"""Joining the per-record columns of many runs of records, each in its narrowest dtype, in bounded memory."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.schema import EXACT, Field, merge_schemas

MAX_FIELDS = 4096
MAX_KEYS = 64
"""An object inside a field is not indexed once it has shown more keys than this."""
MAX_NESTED = 256
"""The most names inside fields that are indexed."""
NO_TEXT = b"\xff"
"""Stands for a missing value in a column of text, as NaN does among numbers. It is not UTF-8."""

Path = tuple[str, ...]


class Measure(NamedTuple):
    """Names one per-record column. `path` is a field, followed by keys for something inside a JSON value.

    `of` is an axis (0 for text, bytes and lists), "value" for a number, bool or short text itself, or "given" for a
    length that was worked out elsewhere. "inside" has no data: it says that nothing below `path` is indexed.
    """

    path: Path
    of: int | Literal["value", "given", "inside"]


Columns = Mapping[Measure, Array | None]
"""None is a column that could not be kept. One that is left out has no value in these records."""


class Keys:
    """Keeps the number of nested names bounded, for data that uses ids or words as keys."""

    def __init__(self) -> None:
        self.closed: set[Path] = set()
        self._children: dict[Path, set[str]] = {}

    def is_open(self, path: Path) -> bool:
        return not self.closed or not any(path[:depth] in self.closed for depth in range(1, len(path)))

    def admit(self, path: Path) -> bool:
        if len(path) > 1 and self.is_open(path) and path[-1] not in self._children.get(path[:-1], ()):
            siblings = self._children.setdefault(path[:-1], set())
            siblings.add(path[-1])
            if len(siblings) > MAX_KEYS:
                self.close(path[:-1])
            elif sum(map(len, self._children.values())) > MAX_NESTED:
                self.close(path[:1])
        return self.is_open(path)

    def close(self, path: Path) -> None:
        self.closed.add(path)
        self._children = {parent: keys for parent, keys in self._children.items() if parent[: len(path)] != path}


@dataclass
class _Spilled:
    """Where a column's pieces are, and enough about their values to choose one dtype for all."""

    pieces: dict[int, tuple[int, np.dtype[Any]]] = field(default_factory=dict)
    ints: tuple[int, ...] = ()
    lost: bool = False


class Merger:
    """Takes runs of records in order and gives their draft `fields` and whole `columns`. Close it after use."""

    def __init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self.keys = Keys()
        self._counts: list[int] = []
        self._columns: dict[Measure, _Spilled] = {}
        self._spill = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115

    @property
    def records(self) -> int:
        return sum(self._counts)

    def add(self, records: int, fields: Mapping[str, Field], columns: Columns) -> None:
        if not records:
            return
        self.fields = merge_schemas(self.fields, fields) if self._counts else dict(fields)
        check_field_count(len(self.fields))
        for measure, data in columns.items():
            if data is not None and data.shape != (records,):
                raise ValueError(f"{measure} has shape {data.shape}, but there are {records} records")
            if measure.of == "inside":
                self.keys.close(measure.path)
            elif self.keys.admit(measure.path):
                self._keep(self._columns.setdefault(measure, _Spilled()), data)
        self._counts.append(records)

    def _keep(self, column: _Spilled, data: Array | None) -> None:
        if data is None or column.lost:
            column.lost = True
            return
        if data.dtype.kind in "iu":
            low, high = int(data.min()), int(data.max())
            column.ints = min(low, *column.ints, high), max(low, *column.ints, high)
            data = data.astype(narrowest(low, high) or data.dtype, copy=False)
        column.pieces[len(self._counts)] = self._spill.seek(0, 2), data.dtype
        self._spill.write(np.ascontiguousarray(data).view(np.uint8).data)

    def dtypes(self) -> dict[Measure, np.dtype[Any] | None]:
        """Every column, with None for those that cannot be kept."""
        dtypes = {m: self._dtype(m, column) for m, column in self._columns.items() if self.keys.is_open(m.path)}
        return dtypes | {Measure(path, "inside"): None for path in sorted(self.keys.closed)}

    def _dtype(self, measure: Measure, column: _Spilled) -> np.dtype[Any] | None:
        dtypes = {dtype for _, dtype in column.pieces.values()}
        kinds = {dtype.kind for dtype in dtypes}
        gaps = len(column.pieces) < len(self._counts)
        if column.lost or ("S" in kinds and len(kinds) > 1):
            return None
        if "S" in kinds:
            return max(dtypes, key=lambda dtype: dtype.itemsize)
        if gaps and isinstance(measure.of, int) and measure.of > 0:  # an empty list has no later axes
            return narrowest(0, column.ints[1])
        if gaps or "f" in kinds:
            return np.dtype("<f8") if all(abs(end) <= EXACT for end in column.ints) else None
        return narrowest(*column.ints) if column.ints else np.dtype(bool)

    def pieces(self, measure: Measure, dtype: np.dtype[Any]) -> Iterator[Array]:
        """A column, one run of records at a time."""
        missing: Any = NO_TEXT if dtype.kind == "S" else np.nan if dtype.kind == "f" else 0
        pieces = self._columns[measure].pieces
        for run, count in enumerate(self._counts):
            if run in pieces:
                offset, stored = pieces[run]
                self._spill.seek(offset)
                yield np.frombuffer(self._spill.read(count * stored.itemsize), stored).astype(dtype, copy=False)
            else:
                yield np.full(count, missing, dtype)

    def close(self) -> None:
        self._spill.close()


def narrowest(low: int, high: int) -> np.dtype[Any] | None:
    for name in ("u1", "u2", "u4", "u8") if low >= 0 else ("i1", "i2", "i4", "i8"):
        if low >= -(1 << 8 * int(name[1]) - 1) and high < 1 << 8 * int(name[1]) - (low < 0):
            return np.dtype(f"<{name}")
    return None


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise DataError(f"the records have more than {MAX_FIELDS} different fields; nest them inside one field")
