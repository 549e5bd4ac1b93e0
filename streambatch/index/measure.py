"""Finding out a shard's fields and per-record columns from its records, whatever its format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core import schema
from streambatch.core.columns import ABSENT, KEY, WHOLE, Arrays, Coded, Column, Scalars, Table, to_records
from streambatch.core.schema import Field
from streambatch.core.values import array_field, classify, int_dtype
from streambatch.formats import codecs
from streambatch.index.columns import SHORT_TEXT, ColumnName, Columns, Entries, IndexColumn, KeyPath
from streambatch.index.merge import Merger, NestedKeys, check_field_count

MAX_DEPTH = 3
"""How many keys deep JSON values are indexed."""

_ROWS_HELD = 4096
"""How many records' lengths are held as Python objects before they become arrays."""

_NamedColumns = Iterator[tuple[ColumnName, IndexColumn | None]]


class Measurer:
    """Fed the records of one shard in order, gives the `fields` and `columns` of its `ShardIndex`.

    It measures values as it gets them and keeps no reference to them. Arrays, tensors and rectangular lists of
    numbers are arrays (give JSON's lists as lists, so that ints among floats and empty lists find their dtype);
    other lists and dicts are JSON; a field may be null or absent, or of mixed kinds.
    """

    def __init__(self) -> None:
        self._merger = Merger()
        self._fields: dict[str, _FieldMeasurer] = {}
        self._rows = 0

    def add(self, record: Mapping[str, Any]) -> None:
        measurers, row = self._fields, self._rows
        for name, value in record.items():
            (measurers.get(name) or self._new_field(name)).add(row, value)
        self._rows = row + 1
        if self._rows == _ROWS_HELD:
            self._flush()

    def add_classified(self, values: Iterable[tuple[str, Any, Field]]) -> None:
        """Add a record whose kinds the caller has decided, as `(name, value, field)` for each field.

        An array has a `shape`, and the value of a text field is its UTF-8.
        """
        measurers, row = self._fields, self._rows
        for name, value, field in values:
            (measurers.get(name) or self._new_field(name)).add_classified(row, value, field)
        self._rows = row + 1
        if self._rows == _ROWS_HELD:
            self._flush()

    def add_table(self, table: Table) -> None:
        """Measure a table, but not its keys. Coded values are decoded, so give images as bytes."""
        if WHOLE in table:
            for record in to_records(table):
                self.add(record)
            return
        self._flush()
        for name, column in table.items():
            self._rows = len(column)
            if name != KEY and self._rows:
                self._new_field(name).add_column(column)
        self._flush()

    def finish(self) -> tuple[dict[str, Field], Columns]:
        """The provisional fields (see `schema`) and the columns of everything added."""
        merger = self.merged()
        return merger.fields(), {name: kept[1] if kept else None for name, kept in merger.columns().items()}

    def merged(self) -> Merger:
        self._flush()
        return self._merger

    def _new_field(self, name: str) -> "_FieldMeasurer":
        check_field_count(len(self._fields) + 1)
        measurer = self._fields[name] = _FieldMeasurer((name,), self._merger.keys)
        return measurer

    def _flush(self) -> None:
        rows, measurers = self._rows, self._fields
        self._rows, self._fields = 0, {}
        fields = {name: measurer.field(rows) for name, measurer in measurers.items()}
        self._merger.add(rows, fields, dict(pair for measurer in measurers.values() for pair in measurer.columns()))


class _FieldMeasurer:
    """What one field, or one key inside a field, holds in the latest records."""

    def __init__(self, path: KeyPath, keys: NestedKeys) -> None:
        self._path, self._keys = path, keys
        self._field: Field | None = None
        self._last: Field | None = None
        self._seen = 0
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._values: dict[int, Any] = {}
        self._long = False
        self._children: dict[str, _FieldMeasurer] = {}
        self._column: Column | None = None

    def add(self, row: int, value: Any) -> None:
        if (field := self._measure(row, value)) is not self._last:
            self._merge(field)
        self._seen += 1

    def add_classified(self, row: int, value: Any, field: Field) -> None:
        if field.shape:
            self._shapes[row] = value.shape
        elif field.kind == "number":
            self._values[row] = value
        elif field.kind == "text":
            self._measure_text(row, value)
        else:
            self._measure(row, value)
            if field.codec:
                self._measure_object(row, codecs.headers(field.codec, value))
        if field is not self._last:
            self._merge(field)
        self._seen += 1

    def _merge(self, field: Field) -> None:
        self._field, self._last = schema.merge(self._field or field, field), field

    def add_column(self, column: Column) -> None:
        if isinstance(column, Arrays) and column.shapes.shape[1]:
            self._field = array_field(column.data.dtype, column.shapes.shape[1], column.tensor)
        elif isinstance(column, Scalars):
            dtype = column.data.dtype
            self._field = Field("number", int_dtype(column.data) if dtype == np.int64 else dtype.name)
        else:
            for row, value in enumerate(column.values()):
                if value is not ABSENT:
                    self.add(row, value.decode(value.raw) if type(value) is Coded else value)
            return
        self._column, self._seen = column, len(column)

    def _measure(self, row: int, value: Any) -> Field:
        if len(self._path) > 1 and isinstance(value, (list, tuple)):
            self._shapes[row] = (len(value),)
            return schema.JSON
        field, value = classify(value)
        if field.kind == "array":
            self._measure_array(row, value)
        elif field is schema.TEXT:
            self._measure_text(row, value.encode("utf-8", "surrogatepass"))
        elif field.kind == "number" or isinstance(value, int):  # An int beyond int64 is JSON.
            self._values[row] = value
        elif isinstance(value, dict):
            self._measure_object(row, value)
        elif field is schema.BYTES or field is schema.JSON:
            self._shapes[row] = (len(value),)
        return field

    def _measure_text(self, row: int, raw: bytes) -> None:
        self._shapes[row] = (len(raw),)
        if len(raw) > SHORT_TEXT or raw.endswith(b"\0"):
            self._long = True
        elif not self._long:
            self._values[row] = raw

    def _measure_array(self, row: int, array: Any) -> None:
        if array.ndim:
            self._shapes[row] = array.shape
        else:
            self._values[row] = array.item()

    def _measure_object(self, row: int, value: dict[Any, Any]) -> None:
        if len(self._path) > MAX_DEPTH or self._path in self._keys.closed:
            return
        for key, item in value.items():
            if key not in self._children:
                if not isinstance(key, str) or not self._keys.admit((*self._path, key)):
                    continue
                self._children[key] = _FieldMeasurer((*self._path, key), self._keys)
            self._children[key]._measure(row, item)

    def field(self, rows: int) -> Field:
        field = self._field or schema.NULL
        if field.shape and field.dtype != "empty":
            if isinstance(self._column, Arrays):
                shapes = self._column.shapes
                axes = [{low, high} for low, high in zip(shapes.min(0).tolist(), shapes.max(0).tolist(), strict=True)]
            else:
                distinct = set(self._shapes.values())
                axes = [{shape[axis] for shape in distinct if axis < len(shape)} for axis in range(len(field.shape))]
            field = replace(field, shape=tuple(sizes.pop() if len(sizes) == 1 else None for sizes in axes))
        return field if self._seen == rows else replace(field, optional=True)

    def columns(self) -> _NamedColumns:
        if isinstance(self._column, Arrays):
            yield from ((ColumnName(self._path, axis), sizes) for axis, sizes in enumerate(self._column.shapes.T))
        elif isinstance(self._column, Scalars):
            yield ColumnName(self._path, "value"), self._column.data
        if self._shapes:
            for axis in range(len(self._field.shape) if self._field and self._field.shape else 1):
                sizes = {row: shape[axis] for row, shape in self._shapes.items() if axis < len(shape)}
                yield ColumnName(self._path, axis), _column(sizes)
        if self._values or self._long:
            yield ColumnName(self._path, "value"), None if self._long else _column(self._values)
        for child in self._children.values():
            yield from child.columns()


def _column(found: dict[int, Any]) -> list[Entries] | None:
    """The values by row, or None if no one dtype holds them all exactly."""
    if not found:
        return []
    first, last, values = next(iter(found)), next(reversed(found)), list(found.values())
    rows = range(first, last + 1) if last + 1 - first == len(found) else np.array(list(found))
    types = set(map(type, values))
    if types == {bytes}:
        return [Entries(rows, np.array(values, "S"))]
    if all(issubclass(kind, int) for kind in types):
        whole = np.array(values)
        return [Entries(rows, whole)] if whole.dtype.kind in "biu" else None
    if not all(issubclass(kind, int | float) for kind in types):
        return None
    if any(isinstance(value, int) and abs(value) > schema.EXACT for value in values):
        return None
    return [Entries(rows, np.array(values, np.float64))]
