"""Records in memory, one column per field. Formats produce these; everything after them knows no format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Array: TypeAlias = NDArray[Any]

KEY = "__key__"
WHOLE = "__record__"
"""The name of an `Encoded` column whose values decode to whole records, as lines of JSON do."""


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT
"""Stands in an `Objects` column for a field that a record does not have. A null is `None`."""


class Column(ABC):
    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Ints | slice) -> Self:
        """Select rows without copying payloads."""

    @abstractmethod
    def detached(self) -> Self:
        """The same rows, which no longer keep the rest of the column that they were taken from in memory."""

    @abstractmethod
    def values(self) -> list[Any]:
        """One value per row. Arrays may be views of the column's memory, and `Encoded` values stay `Coded`."""


Table: TypeAlias = dict[str, Column]


@dataclass(slots=True)
class Scalars(Column):
    """Plain Python ints, floats or bools, as an array."""

    data: Array

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: Ints | slice) -> Self:
        return type(self)(self.data[rows])

    def detached(self) -> Self:
        return type(self)(self.data.copy())

    def values(self) -> list[Any]:
        values: list[Any] = self.data.tolist()
        return values


@dataclass(slots=True)
class Arrays(Column):
    """Arrays of one dtype and number of dimensions, each lying in C order somewhere in one flat array.

    `starts` counts elements of `data`, which is contiguous and in native byte order. `shapes` is `[rows, ndim]`.
    `tensor` names the torch dtype of values that were written as tensors; for a dtype that numpy lacks, `data`
    holds unsigned integers of the same width.
    """

    data: Array
    starts: Ints
    shapes: Ints
    tensor: str | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    def sizes(self) -> Ints:
        sizes: Ints = self.shapes[:, 0] if self.shapes.shape[1] == 1 else self.shapes.prod(axis=1)
        return sizes

    def take(self, rows: Ints | slice) -> Self:
        shapes = self.shapes[rows] if isinstance(rows, slice) else self.shapes.take(rows, 0)  # many times quicker
        return type(self)(self.data, self.starts[rows], shapes, self.tensor)

    def detached(self) -> Self:
        sizes = self.sizes()
        return type(self)(self.flatten(), sizes.cumsum() - sizes, self.shapes.copy(), self.tensor)

    def flatten(self) -> Array:
        """All elements, one array after another, in new memory."""
        data, sizes = self.data, self.sizes()
        total = int(sizes.sum())
        if total and (np.diff(self.starts) == sizes[:-1]).all():
            return data[self.starts.item(0) :][:total].copy()
        if total <= 64 * len(sizes):
            elements: Ints = np.repeat(self.starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(total)
            return data.take(elements)
        raw, starts = data.view(np.uint8).data, self.starts * data.itemsize
        spans = zip(starts.tolist(), (starts + sizes * data.itemsize).tolist(), strict=True)
        return np.frombuffer(bytearray().join([raw[start:stop] for start, stop in spans]), data.dtype)

    def flat_views(self) -> list[Array]:
        data, starts, stops = self.data, self.starts.tolist(), (self.starts + self.sizes()).tolist()
        return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def views(self) -> list[Array]:
        flat = self.flat_views()
        return flat if self.shapes.shape[1] == 1 else list(map(np.ndarray.reshape, flat, self.shapes.tolist()))

    def values(self) -> list[Any]:
        return [as_tensor(view, self.tensor) for view in self.views()] if self.tensor else self.views()


@dataclass(slots=True)
class Loose(Column):
    """Like `Arrays`, but each array lies in memory of its own, and may have yet to be cast to `dtype`.

    If the arrays were read into the rows of their batches, `batches` has each one's. Their padding is not filled yet.
    """

    arrays: list[Array]
    shapes: Ints
    dtype: np.dtype[Any]
    tensor: str | None = None
    batches: list[Array] | None = None

    @classmethod
    def of(cls, arrays: list[Array], dtype: np.dtype[Any], tensor: str | None = None) -> Self:
        return cls(arrays, np.array([array.shape for array in arrays], np.int64), dtype, tensor)

    def __len__(self) -> int:
        return len(self.arrays)

    def take(self, rows: Ints | slice) -> Self:
        if isinstance(rows, slice):
            batches = self.batches and self.batches[rows]
            return type(self)(self.arrays[rows], self.shapes[rows], self.dtype, self.tensor, batches)
        return type(self)([self.arrays[row] for row in rows.tolist()], self.shapes[rows], self.dtype, self.tensor)

    def detached(self) -> Self:
        return replace(self, shapes=self.shapes.copy(), batches=None)

    def flat_views(self) -> list[Array]:
        return [array.ravel() for array in self.arrays]

    def views(self) -> list[Array]:
        return self.arrays

    def values(self) -> list[Any]:
        return [as_tensor(array, self.tensor) for array in self.arrays] if self.tensor else self.arrays


Ragged: TypeAlias = Arrays | Loose


@dataclass(slots=True)
class Coded:
    """One value that has not been decoded yet."""

    raw: bytes
    decode: Callable[[bytes], Any]


@dataclass(slots=True)
class Encoded(Column):
    """Byte strings that are decoded only when their batch is due: text, JSON, images, audio."""

    raw: Arrays
    decode: Callable[[bytes], Any]

    def __len__(self) -> int:
        return len(self.raw)

    def take(self, rows: Ints | slice) -> Self:
        return replace(self, raw=self.raw.take(rows))

    def detached(self) -> Self:
        return replace(self, raw=self.raw.detached())

    def values(self) -> list[Any]:
        return [Coded(raw, self.decode) for raw in self._strings()]

    def decoded(self) -> list[Any]:
        return list(map(self.decode, self._strings()))

    def _strings(self) -> list[bytes]:
        data, places = self.raw.data.data, zip(self.raw.starts.tolist(), self.raw.sizes().tolist(), strict=True)
        return [data[start : start + size].tobytes() for start, size in places]


@dataclass(slots=True)
class Objects(Column):
    """Any Python values, among them `Coded` and `ABSENT`: the slow path for whatever the others cannot hold."""

    items: NDArray[np.object_]

    @classmethod
    def of(cls, values: Sequence[Any]) -> Self:
        return cls(np.fromiter(values, object, len(values)))

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Ints | slice) -> Self:
        return type(self)(self.items[rows])

    def detached(self) -> Self:
        return type(self)(self.items.copy())

    def values(self) -> list[Any]:
        return list(self.items)


def take(table: Table, rows: Ints | slice) -> Table:
    return {name: column.take(rows) for name, column in table.items()}


def join(columns: Sequence[Column], within: Array | None = None) -> Column:
    """The rows of several columns, one after another. Columns that differ in kind or dtype give `Objects`.

    Arrays that all lie in the bytes `within` stay there. Others are copied.
    """
    if len(columns) == 1:
        return columns[0]
    scalars = [column.data for column in columns if isinstance(column, Scalars)]
    if len(scalars) == len(columns) and len({data.dtype for data in scalars}) == 1:
        return Scalars(np.concatenate(scalars))
    encoded = [column for column in columns if isinstance(column, Encoded)]
    if len(encoded) == len(columns) and all(column.decode == encoded[0].decode for column in encoded):
        return replace(encoded[0], raw=_join_arrays([column.raw for column in encoded], within))
    ragged = [column for column in columns if isinstance(column, Ragged)]
    if len(ragged) == len(columns) and len({(c.dtype, c.shapes.shape[1], c.tensor) for c in ragged}) == 1:
        arrays = [column for column in ragged if isinstance(column, Arrays)]
        if len(arrays) == len(ragged):
            return _join_arrays(arrays, within)
        shapes = np.concatenate([column.shapes for column in ragged])
        return Loose([view for column in ragged for view in column.views()], shapes, ragged[0].dtype, ragged[0].tensor)
    return Objects.of([value for column in columns for value in column.values()])


def _join_arrays(columns: Sequence[Arrays], within: Array | None) -> Arrays:
    dtype, tensor, shapes = columns[0].dtype, columns[0].tensor, np.concatenate([column.shapes for column in columns])
    if within is not None:
        data = within[: len(within) // dtype.itemsize * dtype.itemsize].view(dtype)
        shifts = [divmod(column.data.ctypes.data - data.ctypes.data, dtype.itemsize) for column in columns]
        pairs = list(zip(columns, shifts, strict=True))
        if all(not odd and 0 <= shift <= len(data) - len(column.data) for column, (shift, odd) in pairs):
            return Arrays(data, np.concatenate([column.starts + shift for column, (shift, _) in pairs]), shapes, tensor)
    sizes = shapes.prod(axis=1)
    # Spare room at the end lets collating read every row at the width of the longest, in one gather.
    spare = np.empty(sizes.max(initial=0), dtype)
    data = np.concatenate([*(column.flatten() for column in columns), spare])
    return Arrays(data, sizes.cumsum() - sizes, shapes, tensor)


def join_tables(tables: Sequence[Table], within: Array | None = None) -> Table:
    """The rows of several tables. A field that a table lacks is `ABSENT` in its rows."""
    if len(tables) == 1:
        return tables[0]

    def column(table: Table, name: str) -> Column:
        rows = max(map(len, table.values()), default=0)
        return table[name] if name in table else Objects(np.full(rows, ABSENT, object))

    names = dict.fromkeys(name for table in tables for name in table)
    return {name: join([column(table, name) for table in tables], within) for name in names}


def as_tensor(array: Array, dtype: str) -> Any:
    import torch

    return torch.from_numpy(array).view(getattr(torch, dtype))


def to_record(fields: Iterable[tuple[str, Any]], copy: bool = True) -> dict[str, Any]:
    """Decode one row's `(name, value)` pairs into a record that, with `copy`, shares no memory with its columns."""
    record: dict[str, Any] = {}
    for name, value in fields:
        if name == WHOLE:
            record.update(value.decode(value.raw))
        elif type(value) is Coded:
            record[name] = value.decode(value.raw)
        elif value is not ABSENT:
            record[name] = owned(value) if copy else value
    return record


def owned(value: Any) -> Any:
    """Copy whatever could be changed in place, or is a view of memory that will be freed."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list | dict):
        return deepcopy(value)
    return value.clone() if hasattr(value, "clone") else value


def to_records(table: Table) -> list[dict[str, Any]]:
    rows = zip(*(column.values() for column in table.values()), strict=True)
    return [to_record(zip(table, row, strict=True)) for row in rows]
