"""Fields as they are found out: value by value, then shard by shard.

Until a whole dataset has been seen its fields are *drafts*, whose dtype may be one that numpy lacks: "null" (only
nulls so far), "empty" (only empty lists), "int" (Python ints that a float holds exactly) or "bigint" (Python ints
that it may not). `settle` turns a draft into the field that readers get.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from streambatch.core.columns import Array


@dataclass(frozen=True)
class Field:
    """What all records' values of one field have in common.

    `dtype` is a numpy name such as "int32" (arrays and numbers). In `shape`, `None` is an axis that varies.
    `tensor` is the torch dtype of arrays that were written as tensors. `optional` means absent or null somewhere.
    """

    kind: Literal["array", "number", "text", "bytes", "json", "other"]
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    tensor: str | None = None
    optional: bool = False


NULL = Field("json", "null", optional=True)
EMPTY = Field("array", "empty", (0,))
TEXT, BYTES, JSON, OTHER = Field("text"), Field("bytes"), Field("json"), Field("other")
BOOL, INT, BIGINT, FLOAT = (Field("number", dtype) for dtype in ("bool", "int", "bigint", "float64"))

EXACT = 2**53
"""Every int up to this size is also a float."""

_MOST_LIST_AXES = 8
_WIDER = {("int", "bigint"): "bigint", ("int", "float64"): "float64", ("int", "int64"): "int64"}
_WIDER |= {("bigint", "int64"): "int64"}
_SETTLED = {"null": None, "empty": "int64", "int": "int64", "bigint": "int64"}


def settle(draft: Field) -> Field:
    return replace(draft, dtype=_SETTLED.get(draft.dtype or "", draft.dtype))


def agree(a: Field, b: Field) -> Field | None:
    """The draft that holds the values of both unchanged (ints may become equal floats), if there is one."""
    if a == b:
        return a
    optional = a.optional or b.optional
    for one, other in ((a, b), (b, a)):
        if one.dtype == "null":
            return replace(other, optional=True)
    for one, other in ((a, b), (b, a)):
        if one.dtype == "empty" and other.kind == "json":
            return replace(other, optional=optional)
        if one.dtype == "empty" and other.shape:
            return replace(other, shape=(0 if other.shape[0] == 0 else None, *other.shape[1:]), optional=optional)
    if (a.kind, a.tensor, len(a.shape or ())) != (b.kind, b.tensor, len(b.shape or ())):
        return None
    dtype, pair = a.dtype, (a.dtype or "", b.dtype or "")
    if a.dtype != b.dtype and not (dtype := _WIDER.get(pair) or _WIDER.get((pair[1], pair[0]))):
        return None
    shape = a.shape and tuple(x if x == y else None for x, y in zip(a.shape, b.shape or (), strict=True))
    return Field(a.kind, dtype, shape, a.tensor, optional)


def merge(a: Field, b: Field) -> Field:
    """Like `agree`, but always with an answer: a wider dtype, else "json" if both are JSON values, else "other"."""
    if agreed := agree(a, b):
        return agreed
    if a.kind == b.kind and a.dtype and b.dtype and not (a.tensor or b.tensor):
        dtypes = np.dtype(settle(a).dtype), np.dtype(settle(b).dtype)
        wider = np.promote_types(*dtypes)
        lossless = dtypes[0].kind == dtypes[1].kind or (wider.kind == "i" and "b" not in {d.kind for d in dtypes})
        if lossless and (agreed := agree(replace(a, dtype=wider.name), replace(b, dtype=wider.name))):
            return agreed
    plain = all(f.kind not in ("bytes", "other") and not f.tensor for f in (a, b))
    return Field("json" if plain else "other", optional=a.optional or b.optional)


def merge_schemas(a: Mapping[str, Field], b: Mapping[str, Field]) -> dict[str, Field]:
    """The fields of two runs of records together, in order of first appearance."""
    return {name: merge(a.get(name, NULL), b.get(name, NULL)) for name in {**a, **b}}


def as_array(value: list[Any] | tuple[Any, ...]) -> tuple[Array, str] | None:
    """A rectangular list of numbers as an array and its draft dtype. None for any other list."""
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
            array = np.array(items, np.int64).reshape(shape)
        except OverflowError:
            return None
        return array, int_dtype(array) if value else "empty"
    if types <= {int, float, np.float64}:
        if int in types and any(type(item) is int and abs(item) > EXACT for item in items):
            return None
    elif len(types) > 1 or not issubclass(types.pop(), bool | np.bool_ | np.integer | np.floating):
        return None
    array = np.array(items).reshape(shape)
    return array, array.dtype.name


def int_dtype(ints: Array) -> str:
    return "int" if not ints.size or (int(ints.min()) >= -EXACT and int(ints.max()) <= EXACT) else "bigint"


def describe(field: Field) -> str:
    """A field in a few words, such as "int32 array [*, 80]"."""
    field = settle(field)
    words = field.dtype or field.kind
    if field.kind == "array":
        axes = ", ".join("*" if size is None else str(size) for size in field.shape or ())
        words = f"{field.tensor} tensor [{axes}]" if field.tensor else f"{field.dtype} array [{axes}]"
    return words + (", optional" if field.optional else "")
