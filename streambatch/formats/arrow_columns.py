"""Arrow arrays as columns, without Python per record wherever the type and the absence of nulls allow it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.core.columns import Array, Arrays, Column, Encoded, Ints, Objects, Scalars
from streambatch.core.schema import Field

_types = pa.types
_SAMPLE = 1000


def to_column(array: Any, field: Field | None) -> Column:
    """Convert an array to what `field` says, or without a field to the closest column that its values fit."""
    array, kind = plain_array(array), field.kind if field else None
    if not array.null_count and not (field and field.optional):
        column = _plain_column(array, field)
        return Objects.of(array.to_pylist()) if column is None else column
    present = (
        _plain_column(array.drop_null(), field)
        if kind in (None, "array", "number") and _is_numeric(array.type)
        else None
    )
    if not isinstance(present, Arrays | Scalars):
        return Objects.of(array.to_pylist())
    values = iter(present.values())
    return Objects.of([next(values) if valid else None for valid in array.is_valid().to_pylist()])


def plain_array(array: Any) -> Any:
    """One contiguous array, without a dictionary or a type whose meaning depends on which libraries are imported."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if _types.is_dictionary(array.type):
        # pyarrow cannot take rows from text of a view type, which is what Polars writes.
        values = array.dictionary
        array = (values.cast(pa.large_string()) if values.type == pa.string_view() else values).take(array.indices)
    return array.storage if isinstance(array.type, pa.ExtensionType) else array


def field_of(array: Any) -> Field:
    """The field of a whole column, which is taken to be as regular as its first rows are."""
    sample = plain_array(array[:_SAMPLE])
    column = _plain_column(sample.drop_null() if _is_numeric(sample.type) else sample, None)
    if isinstance(column, Arrays):
        field = Field("array", column.dtype.name, _fixed_axes(array.type))
    elif isinstance(column, Scalars):
        field = Field("number", column.data.dtype.name)
    elif isinstance(column, Encoded):
        field = Field("bytes" if column.decode is bytes else "text")
    else:
        field = Field("json" if _types.is_nested(sample.type) or _types.is_null(sample.type) else "other")
    return replace(field, optional=array.null_count > 0)


def _fixed_axes(kind: Any) -> tuple[int | None, ...]:
    if tensor := _tensor_shape(kind):
        return tuple(tensor)
    kind = getattr(kind, "storage_type", kind)
    return (getattr(kind, "list_size", None), *_fixed_axes(kind.value_type)) if _is_list(kind) else ()


def holds_arrays(kind: Any) -> bool:
    """Whether this is a list of numbers, or a struct with such a member."""
    kind = getattr(kind, "storage_type", kind)
    if _types.is_struct(kind):
        return any(holds_arrays(member.type) for member in kind)
    return _is_list(kind) and _is_numeric(kind)


def _is_numeric(kind: Any) -> bool:
    """Whether this is a number or a list of numbers, however deep. Lists that are all empty have the type null."""
    kind = getattr(kind, "storage_type", kind)
    return _is_numeric(kind.value_type) if _is_list(kind) else _is_number(kind) or _types.is_null(kind)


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
    starts, sizes = _spans(array)
    axes, array = [sizes], array.flatten()
    while _is_list(array.type) and not array.null_count:
        if (axis := _inner_axis(array, starts, sizes)) is None:
            return None
        axes.append(axis)
        sizes, array = sizes * axis, array.flatten()
        starts = sizes.cumsum() - sizes
    if array.null_count:
        return None
    if _is_number(array.type):
        data = _numbers(array, field.dtype if field else None)
    elif _types.is_null(array.type) and field:
        data = np.empty(0, field.dtype)
    else:
        return None
    shapes = np.tile(np.array(tensor, np.int64), (len(sizes), 1)) if tensor else np.stack(axes, axis=1)
    if field and field.shape:
        shapes = _with_fixed_axes(shapes, field.shape)
    return Arrays(data, starts, shapes)


def _tensor_shape(kind: Any) -> list[int] | None:
    """The shape of Arrow's tensors. Those whose axes are permuted stay flat, as pyarrow's `to_pylist` gives them."""
    if not isinstance(kind, pa.FixedShapeTensorType):
        return None
    order = kind.permutation or []
    return list(kind.shape) if order == sorted(order) else None


def _spans(lists: Any) -> tuple[Ints, Ints]:
    """Where each list starts among the values of them all, and its length."""
    if _types.is_fixed_size_list(lists.type) or not len(lists):
        edges = np.arange(len(lists) + 1) * getattr(lists.type, "list_size", 0)
    else:
        edges = _numbers(lists.offsets, "int64")
    return edges[:-1] - edges[0] if edges[0] else edges[:-1], edges[1:] - edges[:-1]


def _inner_axis(lists: Any, starts: Ints, counts: Ints) -> Ints | None:
    """Each row owns `counts` lists from `starts` on. Give their common length per row, if they have one."""
    if _types.is_fixed_size_list(lists.type):
        return np.full(len(counts), lists.type.list_size, np.int64)
    axis, (_, lengths) = np.zeros(len(counts), np.int64), _spans(lists)
    axis[counts > 0] = lengths[starts[counts > 0]]
    return axis if np.array_equal(axis.repeat(counts), lengths) else None


def _with_fixed_axes(shapes: Ints, shape: tuple[int | None, ...]) -> Ints:
    """An empty list says nothing about its inner axes, so give it those that the other records share."""
    if len(shape) > 1:
        shapes = np.pad(shapes, ((0, 0), (0, len(shape) - shapes.shape[1])))
        shapes[shapes[:, 0] == 0, 1:] = [size or 0 for size in shape[1:]]
    return shapes
