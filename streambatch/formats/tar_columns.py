"""Columns from the payloads of one field's members, without Python per member and without copying them."""

import io
import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np

from streambatch.core.columns import Array, Arrays, Column, Encoded, Ints, Objects
from streambatch.formats.tar_bytes import joined_digits, leading_decimals, load, texts_at, word, words_at
from streambatch.formats.tar_headers import Members

_NPY_MAGIC = b"\x93NUMPY\x01\x00"
_NPY_TEXT = 10
_NPY_LAYOUT = re.compile(rb"\{'descr': '([<>|][biufc]\d{1,2})', 'fortran_order': False, 'shape': \(([\d, ]*)\)")
_MAX_NUMBER = 64
_FEW = 200
"""Up to this many numbers, numpy's cast from text is quicker than the arithmetic on digits, with its many calls."""


class ArrayLayout(NamedTuple):
    """The arrays that a column is to hold. `shape`, with `None` for an axis that varies, is given only if certain."""

    dtype: np.dtype[Any]
    ndim: int
    shape: tuple[int | None, ...] | None = None


def encoded(members: Members, decode: Callable[[bytes], Any]) -> Encoded:
    return Encoded(Arrays(members.raw, members.starts, members.sizes[:, None]), decode)


def scattered(column: Column, rows: Array, count: int, missing: Any) -> Objects:
    """Spread a column over `rows` of a longer one."""
    items = np.full(count, missing, object)
    items[rows] = Objects.of(column.values()).items
    return Objects(items)


def numbers(members: Members, dtype: np.dtype[Any]) -> Array | None:
    """Parse decimal text as Python's `int` or `float` would, or give None if some of it is no such number."""
    raw, starts, sizes = members.raw, members.starts, members.sizes
    longest = int(sizes.max(initial=1))
    if sizes.min(initial=1) < 1 or longest > _MAX_NUMBER:
        return None
    if dtype == np.int64 and len(members) > _FEW and longest <= 8:
        # Each number is one word of eight bytes. A byte is a digit if neither it nor it plus 6 is above 15.
        digits = (words_at(raw, starts) ^ word(b"0" * 8)) << (64 - 8 * sizes)
        if not ((digits | digits + word(b"\6" * 8)) & ~word(b"\x0f" * 8)).any():
            return joined_digits(digits, 10)
    elif dtype == np.int64 and len(members) > _FEW:
        values, counts = leading_decimals(raw, starts, min(longest, 18))
        if (counts == sizes).all():
            return values
    try:
        return texts_at(raw, starts, sizes).astype(dtype)
    except (ValueError, OverflowError):
        return None


def npy_layout(members: Members) -> ArrayLayout | None:
    """The first member's dtype and number of dimensions, if it is an array that can be viewed where it lies."""
    start = members.starts.item(0)
    match = _NPY_LAYOUT.match(members.raw[start : start + 512].tobytes(), _NPY_TEXT)
    if not match:
        return None
    try:
        dtype = np.dtype(match[1].decode())
    except TypeError:
        return None
    ndim = len(re.findall(rb"\d+", match[2]))
    return ArrayLayout(dtype, ndim) if dtype.isnative and ndim <= 32 else None


def npy_arrays(members: Members, layout: ArrayLayout) -> tuple[Arrays, Array]:
    """View npy members as arrays, and say which rows do have this layout; the others' entries mean nothing."""
    raw, starts, itemsize = members.raw, members.starts, layout.dtype.itemsize
    opening = _npy_opening(layout.dtype)
    header_sizes, fits = _npy_header_sizes(members, opening)
    data_sizes = members.sizes - header_sizes
    fits &= (data_sizes >= 0) & (header_sizes & (itemsize - 1) == 0)
    if layout.shape is not None and layout.shape.count(None) <= 1 and 0 not in layout.shape:
        shapes = _shapes_from_sizes(data_sizes, layout.shape, itemsize, fits)
    else:
        shapes = _shapes_from_text(members, starts + (_NPY_TEXT + len(opening)), layout.ndim, fits)
        fits &= shapes.prod(axis=1, dtype=np.float64) * itemsize == data_sizes
    return Arrays(raw.view(layout.dtype), (starts + header_sizes) // itemsize, shapes), fits


def with_rows(arrays: Arrays, rows: Sequence[int], values: Sequence[Array]) -> Arrays:
    """Replace the arrays in some rows, by adding the new ones after the data."""
    sizes = np.array([value.size for value in values])
    arrays.starts[rows] = len(arrays.data) + np.cumsum(sizes) - sizes if sizes.any() else 0
    arrays.shapes[rows] = [value.shape for value in values]
    if sizes.any():
        arrays.data = np.concatenate([arrays.data, *(value.ravel() for value in values)])
    return arrays


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of an npy file, which is left at its first element."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


def read_npy(data: bytes) -> Array:
    """Read any one npy file into a writable array in C order and native byte order."""
    file = io.BytesIO(data)
    shape, dtype = npy_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded from npy")
    # numpy allocates what the header claims before it reads.
    if not 0 <= math.prod(shape) * dtype.itemsize <= len(data) - file.tell():
        raise ValueError(f"{len(data) - file.tell():,} bytes are too few for its shape {shape} of {dtype}")
    array: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


@lru_cache
def _npy_opening(dtype: np.dtype[Any]) -> bytes:
    return f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': (".encode()


def _npy_header_sizes(members: Members, opening: bytes) -> tuple[Ints, Array]:
    """Each member's header size, and whether it is version 1.0 of npy and its text starts with `opening`."""
    # Compare the first 64 bytes of all members at once, with the size and whatever follows `opening` cleared.
    lines = members.raw.view("V64").take(members.starts >> 6, mode="clip").view(np.uint8).reshape(-1, 64)
    expected = (_NPY_MAGIC + bytes(2) + opening).ljust(64, b"\0")
    sizes = lines.view("<u2")[:, len(_NPY_MAGIC) // 2].astype(np.int64) + _NPY_TEXT
    lines.view("<u2")[:, len(_NPY_MAGIC) // 2] = 0
    lines.view("<u8")[:, -1] &= np.uint64(word(b"\xff" * (_NPY_TEXT + len(opening) - 56)))
    if lines.tobytes() == expected * len(lines):
        return sizes, np.ones(len(lines), bool)
    return sizes, lines.view("S64")[:, 0] == expected


def _shapes_from_sizes(data_sizes: Ints, shape: tuple[int | None, ...], itemsize: int, fits: Array) -> Ints:
    """With at most one axis that varies, the schema and a member's size tell its shape."""
    unit = itemsize * math.prod(size for size in shape if size is not None)
    counts = data_sizes // unit
    fits &= data_sizes == (counts * unit if None in shape else unit)
    shapes = np.empty((len(counts), len(shape)), np.int64)
    for axis, size in enumerate(shape):
        shapes[:, axis] = counts if size is None else size
    return shapes


def _shapes_from_text(members: Members, places: Ints, ndim: int, fits: Array) -> Ints:
    """Read "3, 4), }" or "3,), }", as numpy writes them."""
    shapes = np.empty((len(members), ndim), np.int64)
    if not ndim:
        fits &= load(members.raw, places, "u1") == ord(")")
    for axis in range(ndim):
        shapes[:, axis], digits = leading_decimals(members.raw, places, 10)
        after = b", " if axis < ndim - 1 else b",)" if ndim == 1 else b"),"
        places = places + digits + 2
        fits &= (digits > 0) & (load(members.raw, places - 2, "<u2") == word(after))
    # An empty array can claim other axes that no array could have.
    fits &= np.maximum(shapes, 1).prod(axis=1, dtype=np.float64) < 2**56
    return shapes
