"""Turning one value into the bytes of a tar member. Every error here completes "field 'x' ..."."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from streambatch.core import schema
from streambatch.core.columns import Array
from streambatch.core.schema import EXACT, Field
from streambatch.core.values import MAX_NESTING, array_field, classify, number_field, to_numpy

Member: TypeAlias = tuple[bytes, bytes, Any, Field]
"""A member's extension and payload, then the value to measure and its provisional field."""

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class AsJson:
    """A value to store as JSON even though it looks like text, a number or an array."""

    value: Any


@dataclass(slots=True)
class AsFile:
    """The bytes of a file, such as an image, to store as they are and decode when they are read."""

    data: bytes
    codec: str


@lru_cache(256)
def _file_field(codec: str) -> Field:
    return Field("bytes", codec=codec)


def encode(value: Any, earlier: Field) -> Member:
    """Encode a value for a field whose values so far have had the provisional field `earlier`."""
    if type(value) is np.ndarray:  # The most common values go first, for speed.
        return _array(value)
    if type(value) is int and earlier.kind == "number" and -EXACT <= value <= EXACT:
        return b"json", b"%d" % value, value, schema.INT
    if type(value) is str and earlier.kind == "text":
        data = utf8(value)
        return b"txt", data, data, schema.TEXT
    if earlier.kind == "json" and earlier.dtype is None and isinstance(value, (str, int, float, list, tuple)):
        return _json(value)
    if type(value) is int or type(value) is float:
        return _number(value, earlier)
    field, plain = classify(value)
    if field is schema.TEXT:
        data = utf8(value)
        return b"txt", data, data, field
    if field is schema.BYTES:
        data = bytes(value)
        return b"bin", data, data, field
    if field.tensor:
        return b"npy", _tensor_bytes(value), value, field
    if plain is not value:  # a list of numbers
        cast = _exactly(plain, earlier) if field.dtype == "int" else None
        return (b"npy", _array(plain)[1], plain, field) if cast is None else _array(cast)
    if field.kind == "json" and not isinstance(value, int):
        return _json(value)
    if isinstance(value, AsJson):
        return _json(value.value)
    if isinstance(value, AsFile):
        return b"bin", value.data, value.data, _file_field(value.codec)
    if isinstance(value, np.generic) and earlier.kind == "number" and value.dtype.kind in "biuf":
        return _number(value.item(), earlier)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("is a masked array, whose mask would be lost; write its .data and .mask as two fields")
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
    if isinstance(value, int | float):  # A subclass, such as an enum, is stored as its number.
        return _number(
            value if field is schema.BOOL else float(value) if field is schema.FLOAT else int(value), earlier
        )
    raise TypeError(
        f"is a {type(value).__name__}, which cannot be stored; "
        "convert it to an array, a tensor, a number, text, bytes or a JSON value"
    )


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"has the lone surrogate {text[error.start]!r} at character {error.start}, which UTF-8 cannot hold; "
            'clean it with text.encode(errors="replace").decode()'
        ) from None


def _number(value: int | float, earlier: Field) -> Member:
    if earlier.shape == () and (scalar := _exactly(np.array(value), earlier)) is not None:
        return _array(scalar)
    field = number_field(value)
    if field is schema.INT or field is schema.BIGINT:
        return b"json", b"%d" % value, value, field
    if field is schema.JSON:
        raise ValueError(f"is an int of {int(value).bit_length()} bits, beyond int64; write it as text")
    text = repr(value) if field is schema.FLOAT and math.isfinite(value) else _to_json(value)
    return b"json", text.encode(), value, field


def _exactly(array: Array, earlier: Field) -> Array | None:
    """Python's numbers in the dtype of the earlier values (for a list, floats only), if that changes none of them."""
    fitting = ("float", "int", "uint") if array.dtype.kind == "i" and not array.ndim else ("float",)
    if array.dtype.kind not in "if" or earlier.tensor or not (earlier.dtype or "").startswith(fitting):
        return None
    with np.errstate(over="ignore"):
        cast = array.astype(earlier.dtype)
    return cast if cast.tolist() == array.tolist() or np.isnan(array).all() else None


def _array(array: Array) -> Member:
    header, stored_dtype, field = _npy_form(array.dtype, array.shape)
    values: Any = np.ascontiguousarray(array, stored_dtype)  # `join` reads its memory, so that is the only copy.
    return b"npy", b"".join((header, values)), array, field


@lru_cache(8192)
def _npy_form(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, np.dtype[Any], Field]:
    """The header of such an array's .npy file, the dtype of the bytes that follow it, and the array's field."""
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"is an array of dtype {dtype}; use a dtype of plain numbers, or .tolist() to store it as JSON")
    stored = np.dtype(dtype.newbyteorder("<").str)
    text = f"{{'descr': '{stored.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    header = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
    return header, stored, array_field(dtype, len(shape))


def _tensor_bytes(tensor: Any) -> bytes:
    import torch

    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise TypeError("is a sparse, quantized, nested or meta tensor; write a dense tensor")
    return _array(to_numpy(tensor))[1]


def _json(value: Any) -> Member:
    if value is None:
        return b"json", b"null", None, schema.NULL
    _check_json(value, 0)
    return b"json", _to_json(value).encode(), value, schema.JSON


def _check_json(value: Any, depth: int) -> None:
    """Refuse what `json` would fail on or change without a word."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"has the key {key!r}, but JSON's keys are text; convert it with str()")
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        if value is not None and not isinstance(value, str | int | float):
            raise TypeError(
                f"holds a {type(value).__name__} inside a list or dict, where only JSON values can go; "
                "give it a key outside any list, stack a list of arrays into one, or convert it with .tolist()"
            )
        return
    if depth == MAX_NESTING:
        raise ValueError(f"is nested more than {MAX_NESTING} deep, or contains itself; flatten it")
    for item in value:
        if type(item) not in (str, int, float):
            _check_json(item, depth + 1)
