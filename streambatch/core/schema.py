"""What a field holds, and the one way to merge the fields of several records, shards or datasets.

Until all of a dataset has been seen its fields are *provisional*, and may have a dtype that numpy lacks: "null" (only
nulls so far), "empty" (only empty lists), "int" (Python ints that a float holds exactly) or "bigint" (Python ints
that it may not). `settle` turns a provisional field into the one that readers get.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from streambatch.core.arguments import listed

FieldPath: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Field:
    """What all records' values of one field have in common.

    `dtype` is a numpy name such as "int32" (arrays and numbers). In `shape`, `None` is an axis that varies.
    `tensor` is the torch dtype of arrays that were written as tensors. `optional` means absent or null somewhere.
    `path` has the keys that lead to a field inside a nested record, such as `("obs", "image")` for "obs.image".
    `codec` says that the values are the bytes of files, and of what type: an extension, or a kind such as "image/*".
    """

    kind: Literal["array", "number", "text", "bytes", "json", "other"]
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    tensor: str | None = None
    optional: bool = False
    path: FieldPath | None = None
    codec: str | None = None


NULL = Field("json", "null", optional=True)
EMPTY = Field("array", "empty", (0,))
TEXT, BYTES, JSON, OTHER = Field("text"), Field("bytes"), Field("json"), Field("other")
BOOL, INT, BIGINT, FLOAT = (Field("number", dtype) for dtype in ("bool", "int", "bigint", "float64"))

EXACT = 2**53
"""Every int up to this size is also a float."""

_WIDER = {("int", "bigint"): "bigint", ("int", "float64"): "float64", ("int", "int64"): "int64"}
_WIDER |= {("bigint", "int64"): "int64"}
_SETTLED = {"null": None, "empty": "int64", "int": "int64", "bigint": "int64"}


def settle(field: Field) -> Field:
    return replace(field, dtype=_SETTLED.get(field.dtype or "", field.dtype))


def agree(a: Field, b: Field) -> Field | None:
    """The field that holds the values of both unchanged (ints may become equal floats), if there is one."""
    if a == b:
        return a
    optional, path = a.optional or b.optional, b.path if a.path is None else a.path
    for one, other in ((a, b), (b, a)):
        if one.dtype == "null":
            return replace(other, optional=True, path=path)
    for one, other in ((a, b), (b, a)):
        if one.dtype == "empty" and (other.kind == "json" or other.shape):
            shape = other.shape and (0 if other.shape[0] == 0 else None, *other.shape[1:])
            return replace(other, shape=shape, optional=optional, path=path)
    if (a.kind, a.tensor, a.codec, len(a.shape or ())) != (b.kind, b.tensor, b.codec, len(b.shape or ())):
        return None
    dtype, pair = a.dtype, (a.dtype or "", b.dtype or "")
    if a.dtype != b.dtype and not (dtype := _WIDER.get(pair) or _WIDER.get((pair[1], pair[0]))):
        return None
    shape = a.shape and tuple(x if x == y else None for x, y in zip(a.shape, b.shape or (), strict=True))
    return replace(a, dtype=dtype, shape=shape, optional=optional, path=path)


def merge(a: Field, b: Field) -> Field:
    """Like `agree`, but always with an answer: a wider dtype, else "json" if both are JSON values, else "other"."""
    if merged := agree(a, b):
        return merged
    if a.codec != b.codec:
        return merge(replace(a, codec="*/*"), replace(b, codec="*/*"))
    if merged := _widened(a, b):
        return merged
    plain = all(field.kind not in ("bytes", "other") and not field.tensor for field in (a, b))
    return Field("json" if plain else "other", optional=a.optional or b.optional, path=a.path, codec=a.codec)


def _widened(a: Field, b: Field) -> Field | None:
    """The field with a dtype that holds the numbers of both, if they differ only in the width of ints or floats."""
    if a.kind != b.kind or not (a.dtype and b.dtype) or a.tensor or b.tensor:
        return None
    dtypes = np.dtype(settle(a).dtype), np.dtype(settle(b).dtype)
    wider, kinds = np.promote_types(*dtypes), {dtype.kind for dtype in dtypes}
    lossless = len(kinds) == 1 or (wider.kind == "i" and "b" not in kinds)
    return agree(replace(a, dtype=wider.name), replace(b, dtype=wider.name)) if lossless else None


class MergedFields:
    """Merges the fields of many records or shards, in time that does not depend on the fields that each one lacks."""

    def __init__(self, schemas: Iterable[Mapping[str, Field]] = ()) -> None:
        self._fields: dict[str, Field] = {}
        self._times_seen: Counter[str] = Counter()
        self._added = 0
        for fields in schemas:
            self.add(fields)

    def __len__(self) -> int:
        return len(self._fields)

    def add(self, fields: Mapping[str, Field]) -> None:
        for name, field in fields.items():
            self._fields[name] = merge(self._fields.get(name, field), field)
        self._times_seen.update(fields.keys())
        self._added += 1

    def fields(self) -> dict[str, Field]:
        """In order of first appearance. A field that was ever missing is optional."""
        return {
            name: field if self._times_seen[name] == self._added else replace(field, optional=True)
            for name, field in self._fields.items()
        }


def merge_alike(a: Mapping[str, Field], b: Mapping[str, Field], *, stored: bool = False) -> dict[str, Field]:
    """The fields of two datasets whose records can share a batch.

    They may differ in sizes and in the width of their ints or floats. With `stored` they are to be read as one dataset
    of own shards, whose members are told apart by position and read in one dtype, so only sizes may differ.
    Raises a `ValueError` that says how "the first" and "the second" differ, to which the caller adds the remedy.
    """
    if (list(a) != list(b)) if stored else (a.keys() != b.keys()):
        raise ValueError(f"the first has the fields {listed(a)} and the second {listed(b)}")
    merged = {}
    for name, first in a.items():
        second = b[name]
        if first.path != second.path:
            raise ValueError(f"{name!r} lies inside a dict or tuple in one of them only")
        field = agree(first, second) or (None if stored else _batched_together(first, second))
        if field is None:
            raise ValueError(f"{name!r} is {describe(first)} in the first and {describe(second)} in the second")
        merged[name] = field
    return merged


def _batched_together(a: Field, b: Field) -> Field | None:
    """A batch does not tell tensors from arrays, numbers from arrays without axes, or one codec from another."""
    if a.codec != b.codec:
        a, b = replace(a, codec=None), replace(b, codec=None)
    a, b = (replace(field, tensor=None) if field.tensor == field.dtype else field for field in (a, b))
    if {(a.kind, a.shape), (b.kind, b.shape)} == {("number", None), ("array", ())}:
        b = replace(b, kind=a.kind, shape=a.shape)
    return agree(a, b) or _widened(a, b)


def describe(field: Field) -> str:
    """A field in a few words, such as "int32 array [*, 80]"."""
    field = settle(field)
    words = field.dtype or (f"{field.kind} ({field.codec})" if field.codec else field.kind)
    if field.kind == "array":
        axes = ", ".join("*" if size is None else str(size) for size in field.shape or ())
        words = f"{field.tensor} tensor [{axes}]" if field.tensor else f"{field.dtype} array [{axes}]"
    return words + (", optional" if field.optional else "")
