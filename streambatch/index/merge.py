"""Joining the columns of many shards, each in its narrowest dtype. Values that are missing cost no time or memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.core.errors import DataError
from streambatch.core.schema import EXACT, Field, MergedFields
from streambatch.index.columns import (
    ColumnName,
    Columns,
    Entries,
    KeyPath,
    Spill,
    SpilledColumn,
    entries_of,
    is_later_axis,
    narrowest,
)

MAX_FIELDS = 4096
MAX_KEYS = 64
"""An object inside a field is not indexed once it has shown more keys than this."""
MAX_NESTED = 256
"""The most names inside fields that are indexed."""


class NestedKeys:
    """Keeps the number of nested names bounded, for data that uses ids or words as keys."""

    def __init__(self) -> None:
        self.closed: set[KeyPath] = set()
        self._children: dict[KeyPath, set[str]] = {}

    def is_open(self, path: KeyPath) -> bool:
        return not self.closed or not any(path[:depth] in self.closed for depth in range(1, len(path)))

    def admit(self, path: KeyPath) -> bool:
        if len(path) > 1 and self.is_open(path) and path[-1] not in self._children.get(path[:-1], ()):
            siblings = self._children.setdefault(path[:-1], set())
            siblings.add(path[-1])
            if len(siblings) > MAX_KEYS:
                self.close(path[:-1])
            elif sum(map(len, self._children.values())) > MAX_NESTED:
                self.close(path[:1])
        return self.is_open(path)

    def close(self, path: KeyPath) -> None:
        self.closed.add(path)
        self._children = {parent: keys for parent, keys in self._children.items() if parent[: len(path)] != path}


class MergedColumn(SpilledColumn):
    """A column's entries so far, and enough about their values to choose one dtype for all."""

    def __init__(self, spill: Spill) -> None:
        super().__init__(spill)
        self.count = 0
        self.lost = False
        self._dtypes: set[np.dtype[Any]] = set()
        self._int_range: tuple[int, ...] = ()

    def add(self, entries: Entries) -> None:
        rows, values = entries
        if not len(values) or self.lost:
            return
        if values.dtype.kind in "iu":
            low, high = int(values.min()), int(values.max())
            self._int_range = min(low, *self._int_range, high), max(low, *self._int_range, high)
            values = values.astype(narrowest(low, high) or values.dtype, copy=False)
        self.count += len(values)
        self._dtypes.add(values.dtype)
        self.offsets.append(self._spill.write(Entries(rows, values)))

    def dtype(self, name: ColumnName, records: int) -> np.dtype[Any] | None:
        """The narrowest that holds every value exactly, and can mark the missing ones. None if there is none."""
        kinds = {dtype.kind for dtype in self._dtypes}
        if self.lost or ("S" in kinds and len(kinds) > 1):
            return None
        if "S" in kinds:
            return max(self._dtypes, key=lambda dtype: dtype.itemsize)
        if is_later_axis(name) and "f" not in kinds:
            return narrowest(0, max(self._int_range, default=0))
        if self.count < records or "f" in kinds:
            return np.dtype("<f8") if all(abs(end) <= EXACT for end in self._int_range) else None
        return narrowest(*self._int_range) if self._int_range else np.dtype(bool)


class Merger:
    """Takes the provisional fields and the columns of consecutive records, and gives those of all together."""

    def __init__(self) -> None:
        self.records = 0
        self.keys = NestedKeys()
        self._fields = MergedFields()
        self._columns: dict[ColumnName, MergedColumn] = {}
        self._spill = Spill()

    def add(self, records: int, fields: Mapping[str, Field], columns: Columns) -> None:
        if not records:
            return
        self._fields.add(fields)
        check_field_count(len(self._fields))
        for name, column in columns.items():
            if isinstance(column, np.ndarray) and column.shape != (records,):
                raise ValueError(f"{name} has shape {column.shape}, but there are {records} records")
            if name.of == "inside":
                self.keys.close(name.path)
            elif self.keys.admit(name.path):
                if name not in self._columns:
                    self._columns[name] = MergedColumn(self._spill)
                self._columns[name].lost |= column is None
                for entries in () if column is None else entries_of(column):
                    self._columns[name].add(entries.moved(self.records))
        self.records += records

    def fields(self) -> dict[str, Field]:
        return self._fields.fields()

    def columns(self) -> dict[ColumnName, tuple[np.dtype[Any], MergedColumn] | None]:
        """Every column with its dtype, or None if it cannot be kept."""
        found: dict[ColumnName, tuple[np.dtype[Any], MergedColumn] | None] = {}
        for name, column in self._columns.items():
            if self.keys.is_open(name.path):
                dtype = column.dtype(name, self.records)
                found[name] = None if dtype is None else (dtype, column)
        return found | {ColumnName(path, "inside"): None for path in sorted(self.keys.closed)}

    def close(self) -> None:
        self._spill.close()


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise DataError(f"the records have more than {MAX_FIELDS} different fields; nest them inside one field")
