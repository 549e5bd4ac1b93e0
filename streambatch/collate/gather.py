"""Copies many arrays into one: padded side by side, or joined end to end."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from streambatch.columns import Array, Arrays, Ints

_COPY_SINGLY = 16_384
_STEPS = np.arange(_COPY_SINGLY)


@dataclass(slots=True)
class Loose:
    """Arrays that each have their own memory, with the attributes that collating needs from `Arrays`."""

    arrays: list[Array]
    shapes: Ints
    dtype: np.dtype[Any]
    tensor: str | None = None

    @classmethod
    def of(cls, arrays: list[Array], dtype: np.dtype[Any], tensor: str | None = None) -> "Loose":
        return cls(arrays, np.array([array.shape for array in arrays], np.int64), dtype, tensor)

    def __len__(self) -> int:
        return len(self.arrays)

    def take(self, rows: slice) -> "Loose":
        return Loose(self.arrays[rows], self.shapes[rows], self.dtype, self.tensor)

    def views(self) -> list[Array]:
        return self.arrays


Ragged: TypeAlias = Arrays | Loose
Shape: TypeAlias = tuple[int, ...]


def dtype_of(column: Ragged) -> np.dtype[Any]:
    return column.data.dtype if isinstance(column, Arrays) else column.dtype


def stack(column: Ragged, low: Shape, high: Shape, shape: Shape, fill: Any, left: bool) -> Array:
    """`[len(column), *shape]` in the dtype of `fill`. `low` and `high` are the least and greatest size on each axis."""
    by_first_axis = low[1:] == shape[1:]
    if by_first_axis and isinstance(column, Arrays):
        out = _stack_at_once(column, low[0], high[0], shape, fill, left)
        if out is not None:
            return out
    out = np.empty((len(column), *shape), fill.dtype)
    if not by_first_axis:
        out.fill(fill)
    elif low[0] < shape[0]:  # one fill for all rows, as wide as the shortest needs
        out[:, slice(shape[0] - low[0]) if left else slice(low[0], None)] = fill
    for row, array in zip(out, column.views(), strict=True):
        if by_first_axis:
            row[slice(shape[0] - len(array), None) if left else slice(len(array))] = array
        else:
            row[tuple(slice(n - k, n) if left else slice(k) for k, n in zip(array.shape, shape, strict=True))] = array
    return out


def _stack_at_once(column: Arrays, low: int, high: int, shape: Shape, fill: Any, left: bool) -> Array | None:
    """One gather that reads every row at the longest row's width, then overwrites what it read beyond each record."""
    data, lengths, inner = column.data, column.shapes[:, 0], math.prod(shape[1:])
    width, item = high * inner, data.itemsize
    if not 0 < width * item <= _COPY_SINGLY or width > len(data):
        return None
    starts = column.starts - (high - lengths) * inner if left else column.starts
    if left and starts.min() < 0:
        return None
    windows = np.ndarray((len(data) - width + 1,), _bytes(width * item), data, 0, (item,))
    try:
        rows = windows[starts].view(data.dtype).reshape(len(starts), high, *shape[1:])
    except IndexError:  # a short record at the very end of the memory
        return None
    rows = rows.astype(fill.dtype, copy=False)
    if low < high and left:
        rows[:, : high - low][_STEPS[: high - low] < (high - lengths)[:, None]] = fill
    elif low < high:
        rows[:, low:][_STEPS[low:high] >= lengths[:, None]] = fill
    if high == shape[0]:
        return rows
    out = np.full((len(starts), *shape), fill)
    out[:, slice(shape[0] - high, None) if left else slice(high)] = rows
    return out


@cache
def _bytes(count: int) -> np.dtype[Any]:
    return np.dtype(f"V{count}")


def concat(column: Ragged, axis: int, dtype: np.dtype[Any]) -> Array:
    """Join arrays along `axis`, on which alone they differ."""
    if not (isinstance(column, Arrays) and axis == 0):
        return np.concatenate(column.views(), axis, dtype=dtype, casting="unsafe")
    return column.flatten().astype(dtype, copy=False).reshape(column.shapes[:, 0].sum(), *column.shapes[0, 1:])
