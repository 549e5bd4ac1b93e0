"""Which kind of field a Python value belongs to. Indexing, writing and collating all decide that here."""

import sys
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from streambatch.core import schema
from streambatch.core.columns import Array
from streambatch.core.schema import EXACT, Field

MAX_NESTING = 100
"""How deep the dicts and lists of a record may go."""

_MOST_LIST_AXES = 8


def classify(value: Any) -> tuple[Field, Any]:
    """A value's provisional field (see `schema`), with its axes left open, and the value in that field's form.

    Arrays, tensors, numpy's scalars and rectangular lists of numbers are arrays; a list comes back as a numpy array,
    and any other value as it is. Other lists and dicts are "json", and the rest, such as images, is "other".
    Values of one kind give the very same `Field` object, so `is` is a quick test for a change.
    """
    if type(value) is int or type(value) is float:  # The most common values go first, for speed.
        return number_field(value), value
    if isinstance(value, str):
        return schema.TEXT, value
    if isinstance(value, np.ndarray):
        return array_field(value.dtype, value.ndim), value
    if isinstance(value, dict):
        return schema.JSON, value
    if isinstance(value, (list, tuple)):
        return _list_as_array(value) or (schema.JSON, value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return schema.BYTES, value
    if isinstance(value, np.generic):
        return array_field(value.dtype, 0), value
    if isinstance(value, (int, float)):
        return number_field(value), value
    if is_tensor(value):
        return _tensor_field(value.dtype, value.ndim), value
    return schema.NULL if value is None else schema.OTHER, value


def sized_field_of(value: Any) -> Field:
    """Like `classify`, but an array's axes have this value's sizes."""
    field, value = classify(value)
    return replace(field, shape=tuple(value.shape)) if field.shape else field


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # If nobody has imported torch, there are no tensors.
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    """Whether this is a numpy array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def to_numpy(value: Any) -> Array:
    """A value that `classify` gave as an array, in its field's `dtype`. It shares the value's memory if it can."""
    if not is_tensor(value):
        return np.asarray(value)
    field = _tensor_field(value.dtype, value.ndim)
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if field.dtype != field.tensor:
        tensor = tensor.view(getattr(sys.modules["torch"], str(field.dtype)))
    array: Array = tensor.numpy()
    return array


def number_field(value: int | float) -> Field:
    if isinstance(value, float):
        return schema.FLOAT
    if isinstance(value, bool):
        return schema.BOOL
    if -EXACT <= value <= EXACT:
        return schema.INT
    return schema.BIGINT if -(2**63) <= value < 2**63 else schema.JSON


def int_dtype(ints: Array) -> str:
    """The provisional dtype of Python ints that have been put into an array."""
    return "int" if not ints.size or (int(ints.min()) >= -EXACT and int(ints.max()) <= EXACT) else "bigint"


@lru_cache(1024)
def array_field(dtype: np.dtype[Any] | str, ndim: int, tensor: str | None = None) -> Field:
    """The field of one array, with its axes left open. Arrays of anything but numbers are "other"."""
    if isinstance(dtype, str):
        return Field("array", dtype, (None,) * ndim, tensor)
    return array_field(dtype.name, ndim, tensor) if dtype.kind in "biufc" else schema.OTHER


@lru_cache(1024)
def _tensor_field(dtype: Any, ndim: int) -> Field:
    name = str(dtype).removeprefix("torch.")
    in_numpy = name != "bfloat16" and name in np.sctypeDict
    return array_field(name if in_numpy else f"uint{8 * dtype.itemsize}", ndim, name)


def _list_as_array(value: list[Any] | tuple[Any, ...]) -> tuple[Field, Array] | None:
    """None unless the list is rectangular and one dtype holds all its numbers exactly."""
    items, shape, types = value, [len(value)], set(map(type, value))
    while types and types <= {list, tuple}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == _MOST_LIST_AXES:
            return None
        shape += lengths
        items = list(chain.from_iterable(items))
        types = set(map(type, items))
    if types <= {int}:
        try:
            array = np.fromiter(items, np.int64, len(items)).reshape(shape)
        except OverflowError:
            return None
        return array_field(int_dtype(array), array.ndim) if value else schema.EMPTY, array
    if types <= {int, float, np.float64}:
        if int in types and any(type(item) is int and abs(item) > EXACT for item in items):
            return None
    elif len(types) > 1 or not issubclass(types.pop(), bool | np.bool_ | np.integer | np.floating):
        return None
    array = np.array(items).reshape(shape)
    return array_field(array.dtype.name, array.ndim), array
