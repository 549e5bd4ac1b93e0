"""The source for arrays with a row per record: a `TensorDataset`, a DataFrame, or arrays and tensors themselves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core.columns import Array, Arrays, Column, Ints, Objects, Scalars, Table
from streambatch.core.paths import fields_of, flatten
from streambatch.core.schema import Field
from streambatch.core.values import classify, is_array, is_tensor, to_numpy
from streambatch.sources.in_memory import InMemory, sample_ids


class ArraySource(InMemory):
    """`arrays` has the form of a record, with all records' values in the place of each value."""

    def __init__(self, arrays: Any, rows: Ints | None = None) -> None:
        """`rows` picks some of the rows, as torch's `Subset` does."""
        self._rows = rows
        self._arrays, paths = flatten(arrays)
        counts = {name: len(array) if getattr(array, "ndim", 1) else None for name, array in self._arrays.items()}
        if len(set(counts.values())) != 1 or None in counts.values():
            raise ValueError(f"the arrays must each have a row for every record, but their lengths are {counts}")
        for name, array in self._arrays.items():
            if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
                raise ValueError(f"{name!r} has masked values, which would be read as data; pass array.filled(value)")
        count = len(rows if rows is not None else next(iter(self._arrays.values())))
        fields = {name: replace(self._field(name, count), path=paths.get(name)) for name in self._arrays}
        super().__init__(count, fields)

    def _field(self, name: str, count: int) -> Field:
        array = self._arrays[name]
        if not _is_numeric(array):
            sample = self._column(array, sample_ids(count)).values()
            field = fields_of({"value": [value] if isinstance(value, dict) else value} for value in sample)["value"]
            return replace(field, optional=field.optional or bool(hasattr(array, "isna") and array.isna().any()))
        if array.ndim == 1 and not is_tensor(array):
            return Field("number", array.dtype.name)
        return replace(classify(array)[0], shape=tuple(array.shape[1:]))

    def read(self, ids: Ints, fields: Mapping[str, Field]) -> Table:
        return {name: self._column(self._arrays[name], ids) for name in fields}

    def _column(self, array: Any, ids: Ints) -> Column:
        rows = ids if self._rows is None else self._rows[ids]
        if isinstance(array, list):
            return Objects.of([array[row] for row in rows.tolist()])
        if hasattr(array, "isna"):  # one of pandas' own arrays, whose missing values are of several kinds
            return Objects.of(_without_pandas_nulls(array.take(rows)))
        if not _is_numeric(array):
            return Objects.of(array[rows].tolist() if array.dtype.kind in "US" else list(array[rows]))
        data, tensor = to_numpy(array), classify(array)[0].tensor
        if not (data.flags.c_contiguous and data.dtype.isnative):
            data, rows = np.ascontiguousarray(data[rows], data.dtype.newbyteorder("=")), np.arange(len(rows))
        if data.ndim == 1 and not tensor:
            return Scalars(data[rows])
        shapes = np.tile(np.array(data.shape[1:], np.int64), (len(rows), 1))
        return Arrays(data.reshape(-1), rows * (data.size // len(data)), shapes, tensor)

    def lengths(self, name: str, axis: int = 0) -> Array:
        shape = self.fields[name].shape if _is_numeric(self._arrays.get(name)) else None
        return (
            np.full(len(self), shape[axis])
            if shape and -len(shape) <= axis < len(shape)
            else super().lengths(name, axis)
        )


def _is_numeric(array: Any) -> bool:
    return is_array(array) and classify(array)[0].kind == "array"


def _without_pandas_nulls(array: Any) -> list[Any]:
    return [None if missing else value for value, missing in zip(array.tolist(), array.isna().tolist(), strict=True)]


def columns_of_frame(frame: Any) -> dict[str, Any]:
    """A DataFrame's columns, and the levels of its index that have names, without a copy."""
    levels = [(name, frame.index.get_level_values(name)) for name in frame.index.names if name is not None]
    pairs = [*((name, level) for name, level in levels if name not in frame.columns), *frame.items()]
    columns = {str(name): column_of_series(series) for name, series in pairs}
    if len(columns) < len(pairs):
        raise ValueError("the DataFrame has several columns of one name; give each its own")
    return columns


def column_of_series(series: Any) -> Any:
    """Numbers as numpy holds them, and anything else as pandas does."""
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    return series.to_numpy(dtype) if is_numeric and (dtype is series.dtype or not series.hasnans) else series.array
