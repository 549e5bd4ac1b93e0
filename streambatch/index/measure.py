"""Finding out a shard's fields and per-record columns from its records, whatever its format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core import schema
from streambatch.core.columns import ABSENT, KEY, WHOLE, Array, Arrays, Coded, Column, Scalars, Table, to_records
from streambatch.core.schema import Field
from streambatch.core.values import array_field, classify, int_dtype
from streambatch.formats import codecs
from streambatch.index.merge import NO_TEXT, Columns, Keys, Measure, Merger, Path, check_field_count

SHORT_TEXT = 64
"""A field's text is kept in the index if no value has more bytes than this."""
MAX_DEPTH = 3
"""How many keys deep JSON values are indexed."""

_RUN = 4096
_Pairs = Iterator[tuple[Measure, Array | None]]


class Measurer:
    """Fed the records of one shard in order, gives the `fields` and `columns` of its `ShardIndex`.

    It measures values as it gets them and keeps no reference to them. Arrays, tensors and rectangular lists of
    numbers are arrays (give JSON's lists as lists, so that ints among floats and empty lists find their dtype);
    other lists and dicts are JSON; a field may be null or absent, or of mixed kinds.
    """

    def __init__(self) -> None:
        self._merger = Merger()
        self._nodes: dict[str, _Node] = {}
        self._rows = 0

    def add(self, record: Mapping[str, Any]) -> None:
        nodes, row = self._nodes, self._rows
        for name, value in record.items():
            (nodes.get(name) or self._node(name)).add(row, value)
        self._next_row()

    def add_classified(self, values: Iterable[tuple[str, Any, Field]]) -> None:
        """Add a record whose kinds the caller has decided, as `(name, value, draft)` for each field."""
        nodes, row = self._nodes, self._rows
        for name, value, draft in values:
            (nodes.get(name) or self._node(name)).add(row, value, draft)
        self._next_row()

    def _next_row(self) -> None:
        self._rows += 1
        if self._rows == _RUN:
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
                self._node(name).add_column(column)
        self._flush()

    def finish(self) -> tuple[dict[str, Field], Columns]:
        """The draft fields (see `schema`) and the columns of everything added. Call it once."""
        self._flush()
        merger = self._merger
        try:
            return merger.fields, {
                measure: None if dtype is None else np.concatenate(list(merger.pieces(measure, dtype)))
                for measure, dtype in merger.dtypes().items()
            }
        finally:
            self.close()

    def close(self) -> None:
        """Give up without finishing."""
        self._merger.close()

    def _node(self, name: str) -> "_Node":
        check_field_count(len(self._nodes) + 1)
        node = self._nodes[name] = _Node((name,), self._merger.keys)
        return node

    def _flush(self) -> None:
        rows, nodes = self._rows, self._nodes
        self._rows, self._nodes = 0, {}
        fields = {name: node.field(rows) for name, node in nodes.items()}
        self._merger.add(rows, fields, dict(pair for node in nodes.values() for pair in node.columns(rows)))


class _Node:
    """What one field, or one key inside a field, holds in a run of records."""

    def __init__(self, path: Path, keys: Keys) -> None:
        self._path, self._keys = path, keys
        self._draft: Field | None = None
        self._last: Field | None = None
        self._seen = 0
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._values: dict[int, Any] = {}
        self._long = False
        self._children: dict[str, _Node] = {}
        self._whole: Column | None = None

    def add(self, row: int, value: Any, decided: Field | None = None) -> None:
        found = self._measure(row, value)
        draft = decided or found
        if draft.codec:
            self._measure_object(row, codecs.headers(draft.codec, value))
        if draft is not self._last:
            self._draft, self._last = schema.merge(self._draft or draft, draft), draft
        self._seen += 1

    def add_column(self, column: Column) -> None:
        if isinstance(column, Arrays) and column.shapes.shape[1]:
            self._draft = array_field(column.data.dtype, column.shapes.shape[1], column.tensor)
        elif isinstance(column, Scalars):
            dtype = column.data.dtype
            self._draft = Field("number", int_dtype(column.data) if dtype == np.int64 else dtype.name)
        else:
            for row, value in enumerate(column.values()):
                if value is not ABSENT:
                    self.add(row, value.decode(value.raw) if type(value) is Coded else value)
            return
        self._whole, self._seen = column, len(column)

    def _measure(self, row: int, value: Any) -> Field:
        if len(self._path) > 1 and isinstance(value, list | tuple):
            self._shapes[row] = (len(value),)
            return schema.JSON
        field, value = classify(value)
        if field.kind == "array":
            self._measure_array(row, value)
        elif field is schema.TEXT:
            self._measure_text(row, value)
        elif isinstance(value, int | float):
            self._values[row] = value
        elif isinstance(value, dict):
            self._measure_object(row, value)
        elif field is schema.BYTES or field is schema.JSON:
            self._shapes[row] = (len(value),)
        return field

    def _measure_text(self, row: int, text: str) -> None:
        raw = text.encode("utf-8", "surrogatepass")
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
                self._children[key] = _Node((*self._path, key), self._keys)
            self._children[key]._measure(row, item)

    def field(self, rows: int) -> Field:
        draft = self._draft or schema.NULL
        if draft.shape and draft.dtype != "empty":
            if isinstance(self._whole, Arrays):
                shapes = self._whole.shapes
                axes = [{low, high} for low, high in zip(shapes.min(0).tolist(), shapes.max(0).tolist(), strict=True)]
            else:
                distinct = set(self._shapes.values())
                axes = [{shape[axis] for shape in distinct if axis < len(shape)} for axis in range(len(draft.shape))]
            draft = replace(draft, shape=tuple(sizes.pop() if len(sizes) == 1 else None for sizes in axes))
        return draft if self._seen == rows else replace(draft, optional=True)

    def columns(self, rows: int) -> _Pairs:
        if isinstance(self._whole, Arrays):
            yield from ((Measure(self._path, axis), sizes) for axis, sizes in enumerate(self._whole.shapes.T))
        elif isinstance(self._whole, Scalars):
            yield Measure(self._path, "value"), self._whole.data
        if self._shapes:
            yield from self._lengths(rows)
        if self._values or self._long:
            yield Measure(self._path, "value"), None if self._long else _values(self._values, rows)
        for child in self._children.values():
            yield from child.columns(rows)

    def _lengths(self, rows: int) -> _Pairs:
        yield Measure(self._path, 0), _values({row: shape[0] for row, shape in self._shapes.items()}, rows)
        for axis in range(1, len(self._draft.shape or ()) if self._draft else 0):
            shapes = (self._shapes.get(row, ()) for row in range(rows))
            yield Measure(self._path, axis), np.array([shape[axis] if axis < len(shape) else 0 for shape in shapes])


def _values(found: dict[int, Any], rows: int) -> Array | None:
    """One array of the values by row, or None if none holds them all exactly."""
    values = list(found.values())
    types = set(map(type, values))
    if types == {bytes}:
        return np.array(values if len(values) == rows else [found.get(row, NO_TEXT) for row in range(rows)], "S")
    if not all(issubclass(kind, int | float) for kind in types):
        return None
    if len(values) == rows and all(issubclass(kind, int) for kind in types):
        whole = np.array(values)
        return whole if whole.dtype.kind in "biu" else None
    if any(isinstance(value, int) and abs(value) > schema.EXACT for value in values):
        return None
    column = np.full(rows, np.nan)
    column[list(found)] = values
    return column
