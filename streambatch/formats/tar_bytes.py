"""Reading the same small thing at many places of one buffer, in a few numpy calls."""

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.formats.compression import Bytes

_POWERS = 10 ** np.arange(19)


def load(raw: Bytes, starts: Ints, dtype: str) -> Array:
    """One value of `dtype` from each start, which need not be aligned. Bytes past the end read as zeros."""
    width = np.dtype(dtype).itemsize
    try:
        return np.ndarray((max(len(raw) - width + 1, 0),), dtype, raw, 0, (1,))[starts]
    except IndexError:
        padded = np.concatenate([raw, np.zeros(width, np.uint8)])
        return np.ndarray((len(raw) + 1,), dtype, padded, 0, (1,))[np.minimum(starts, len(raw))]


def words_at(raw: Bytes, starts: Ints) -> Ints:
    """The eight bytes at each start, a multiple of 8, as a little-endian integer. It is far quicker than `load`."""
    words: Ints = raw.view("<i8").take(starts >> 3, mode="clip")
    return words


def joined_digits(digits: Ints, base: int) -> Ints:
    """The number whose eight digits are a word's bytes. Three steps join them into pairs, then fours, then all."""
    digits = digits * (base << 8 | 1) >> 8 & 0x00FF00FF00FF00FF
    digits = digits * (base**2 << 16 | 1) >> 16 & 0x0000FFFF0000FFFF
    return digits * (base**4 << 32 | 1) >> 32


def as_matrix(texts: Array) -> Bytes:
    """View fixed-width byte strings as one row of bytes each."""
    return texts.view(np.uint8).reshape(len(texts), texts.itemsize)


def texts_at(raw: Bytes, starts: Ints, sizes: Ints) -> Array:
    """Copy out ranges of bytes as fixed-width strings."""
    width = int(sizes.max(initial=1))
    texts = load(raw, starts, f"S{width}")
    if sizes.min(initial=width) < width:
        as_matrix(texts)[...] *= np.arange(width, dtype=np.int16) < sizes.astype(np.int16)[:, None]
    return texts


def cut_at_nul(texts: Array) -> Array:
    """Clear whatever follows each string's first NUL, in place."""
    matrix = as_matrix(texts)
    if np.count_nonzero(matrix) != np.char.str_len(texts).sum():
        matrix *= np.logical_and.accumulate(matrix != 0, axis=1)
    return texts


def leading_decimals(raw: Bytes, starts: Ints, most: int = 18) -> tuple[Ints, Ints]:
    """The value and number of the decimal digits at each start, reading at most `most` of them."""
    digits = (as_matrix(load(raw, starts, f"S{most}")) - np.uint8(ord("0"))).T.copy()
    live = digits < 10
    counts = live.sum(axis=0) if (live[1:] <= live[:-1]).all() else np.logical_and.accumulate(live).sum(axis=0)
    longest = int(counts.max(initial=0))
    # Read every number as if it were as long as the longest, and then divide away the digits that are not its own.
    values = _POWERS[:longest][::-1] @ np.minimum(digits[:longest], 9).astype(np.int64)
    return values // _POWERS[longest - counts], counts


def word(text: bytes) -> int:
    """What `load` gives for these bytes as a little-endian integer."""
    return int.from_bytes(text, "little")
