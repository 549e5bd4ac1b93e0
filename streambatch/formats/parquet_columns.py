"""Arrow arrays as columns, without Python per record wherever the type and the absence of nulls allow it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.core.columns import Array, Arrays, Column, Encoded, Ints, Objects, Scalars
from streambatch.core.schema import Field

_types = pa.types


def to_column(array: Any, field: Field | None) -> Column:
    """Convert an array to what `field` says, or without a field to the closest column that its values fit."""
    kind = field.kind if field else None
    if not array.null_count and not (field and field.optional):
        column = _plain_column(array, field)
        return Objects.of(array.to_pylist()) if column is None else column
    present = _plain_column(array.drop_null(), field) if kind in (None, "array", "number") else None
    if not isinstance(present, Arrays | Scalars):
        return Objects.of(array.to_pylist())
    values = iter(present.values())
    return Objects.of([next(values) if valid else None for valid in array.is_valid().to_pylist()])


def _plain_column(array: Any, field: Field | None) -> Column | None:
    kind, dtype = (field.kind, field.dtype) if field else (None, None)
    if kind in (None, "number") and _is_number(array.type):
        return Scalars(_numbers(array, dtype))
    if kind in (None, "text") and array.type in (pa.string(), pa.large_string(), pa.string_view()):
        return Encoded(_byte_strings(array), bytes.decode)
    if kind in (None, "bytes") and array.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return Encoded(_byte_strings(array), bytes)
    return _arrays(array, field) if kind in (None, "array") else None


def _is_number(kind: Any) -> bool:
    return bool(_types.is_integer(kind) or _types.is_floating(kind) or _types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    return bool(_types.is_list(kind) or _types.is_large_list(kind) or _types.is_fixed_size_list(kind))


def _numbers(array: Any, dtype: str | None) -> Array:
    """View the values as numpy. `to_numpy` would import pandas, if installed, into every worker."""
    if _types.is_boolean(array.type):
        data = _numbers(array.cast(pa.uint8()), None).view(np.bool_)
    else:
        letter = "f" if _types.is_floating(array.type) else "i" if _types.is_signed_integer(array.type) else "u"
        data = np.frombuffer(array.buffers()[1] or b"", f"{letter}{array.type.byte_width}", array.offset + len(array))
        data = data[array.offset :]
    return data.astype(dtype or data.dtype, copy=False)


def _byte_strings(array: Any) -> Arrays:
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    return Arrays(np.frombuffer(data or b"", np.uint8), edges[:-1], np.diff(edges)[:, None])


def _arrays(array: Any, field: Field | None) -> Arrays | None:
    """Convert nested lists of numbers, unless some row is ragged or holds a null."""
    tensor = _tensor_shape(array.type)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if not _is_list(array.type):
        return None
    sizes, axes = np.ones(len(array), np.int64), []
    while _is_list(array.type):
        axis = _axis(array, sizes)
        array = array.flatten()
        if axis is None or array.null_count:
            return None
        axes.append(axis)
        sizes = sizes * axis
    if _is_number(array.type):
        data = _numbers(array, field.dtype if field else None)
    elif _types.is_null(array.type) and field:
        data = np.empty(0, field.dtype)
    else:
        return None
    shapes = np.tile(np.array(tensor, np.int64), (len(sizes), 1)) if tensor else np.stack(axes, axis=1)
    if field and field.shape:
        shapes = _with_fixed_axes(shapes, field.shape)
    return Arrays(data, sizes.cumsum() - sizes, shapes)


def _tensor_shape(kind: Any) -> list[int] | None:
    """The shape of Arrow's tensors. Those whose axes are permuted stay flat, as pyarrow's `to_pylist` gives them."""
    if not isinstance(kind, pa.FixedShapeTensorType):
        return None
    order = kind.permutation or []
    return list(kind.shape) if order == sorted(order) else None


def _axis(lists: Any, counts: Ints) -> Ints | None:
    """Each row owns `counts` consecutive lists. Return their common length per row, if they have one."""
    if _types.is_fixed_size_list(lists.type):
        return np.full(len(counts), lists.type.list_size, np.int64)
    axis = np.zeros(len(counts), np.int64)
    if not len(lists):
        return axis
    lengths = np.diff(_numbers(lists.offsets, "int64"))
    axis[counts > 0] = lengths[(counts.cumsum() - counts)[counts > 0]]
    return axis if np.array_equal(axis.repeat(counts), lengths) else None


def _with_fixed_axes(shapes: Ints, shape: tuple[int | None, ...]) -> Ints:
    """An empty list says nothing about its inner axes, so give it those that the other records share."""
    if len(shape) > 1:
        shapes = np.pad(shapes, ((0, 0), (0, len(shape) - shapes.shape[1])))
        shapes[shapes[:, 0] == 0, 1:] = [size or 0 for size in shape[1:]]
    return shapes


def join(columns: Sequence[Column]) -> Column:
    """One column with the rows of several that `to_column` made for the same field."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if scalars := [column.data for column in columns if isinstance(column, Scalars)]:
        if len(scalars) == len(columns):
            return Scalars(np.concatenate(scalars))
    elif isinstance(first, Arrays) and all(isinstance(column, Arrays) for column in columns):
        return _join_arrays(columns)
    elif isinstance(first, Encoded) and all(isinstance(column, Encoded) for column in columns):
        return Encoded(_join_arrays([column.raw for column in columns if isinstance(column, Encoded)]), first.decode)
    return Objects.of([value for column in columns for value in column.values()])


def _join_arrays(parts: Sequence[Any]) -> Arrays:
    bases = itertools.accumulate((len(part.data) for part in parts), initial=0)
    return Arrays(
        np.concatenate([part.data for part in parts]),
        np.concatenate([part.starts + base for part, base in zip(parts, bases, strict=False)]),
        np.concatenate([part.shapes for part in parts]),
    )
