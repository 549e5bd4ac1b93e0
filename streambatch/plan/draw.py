"""Random draws and sorts that give the same result on every processor and numpy version."""

import hashlib
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from streambatch.core.columns import Array, Ints

Seed: TypeAlias = tuple[int | str, ...]
"""The user's seed, and then words and numbers that say what a draw is for. Changing a word changes the draw."""

FRACTION_BITS = 20

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(seed: Seed) -> int:
    """Hash a seed and its purposes to 64 bits, so that neighbouring seeds and epochs share nothing."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, seed)).encode(), digest_size=8).digest(), "little")


def bits(count: int, seed: Seed, first: int = 0) -> NDArray[np.uint64]:
    """Words `first` to `first + count` of a SplitMix64 sequence."""
    words = np.arange(first, first + count, dtype=np.uint64)
    words *= _GOLDEN
    words += np.uint64(derive(seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def below(limit: int | Ints, count: int, seed: Seed) -> Ints:
    """Whole numbers from 0 up to a limit of at most 2^31."""
    return (bits(count, seed) >> np.uint64(32)).view(np.int64) * limit >> 32


def _sort_with_positions(words: NDArray[np.uint64]) -> np.uint64:
    """Put each word's position into its low bits and sort them, in place. Returns the mask of those bits."""
    low = np.uint64((1 << len(words).bit_length()) - 1)
    words &= ~low
    words |= np.arange(len(words), dtype=np.uint64)
    words.sort()
    return low


def _order_of_high_bits(words: NDArray[np.uint64]) -> Ints:
    """Argsort, in place, by a plain sort of unique keys, which is fast and leaves no tie for the processor to break."""
    words &= _sort_with_positions(words)
    return words.view(np.int64)


def permutation(count: int, seed: Seed) -> Ints:
    return _order_of_high_bits(bits(count, seed))


def evenly_mixed(count: int, seed: Seed) -> Ints:
    """A permutation of which every run is spread evenly over the whole range (the golden-ratio sequence)."""
    return _order_of_high_bits(np.arange(count, dtype=np.uint64) * _GOLDEN + np.uint64(derive(seed)))


def stable_order(keys: Array) -> Ints:
    """A stable argsort of keys that are not negative."""
    if keys.dtype.kind in "iu" and keys.itemsize > 2 and len(keys) < 1 << 32 and keys.max(initial=0) < 1 << 31:
        return _order_of_high_bits(keys.astype(np.uint64) << np.uint64(32))
    return np.argsort(keys, kind="stable")


def random_order(keys: Array, seed: Seed) -> Ints:
    """An argsort of keys that are not negative, which breaks ties at random."""
    width = max(1, int(keys.max(initial=0)).bit_length()) if keys.dtype.kind in "iu" else 64
    if width + len(keys).bit_length() <= 32:
        # A short cut: sort once, by the key and then by random bits. That gives the same order as shuffling and then
        # sorting, as is done below, unless two equal keys also drew equal bits.
        words = bits(len(keys), seed)
        words >>= np.uint64(width)
        words |= keys.astype(np.uint64) << np.uint64(64 - width)
        low = _sort_with_positions(words)
        if not (words[1:] ^ words[:-1] <= low).any():
            return (words & low).view(np.int64)
    mixed = permutation(len(keys), seed)
    return mixed[stable_order(keys[mixed])]


def stratified(first: int, count: int, width: int, seed: Seed) -> Ints:
    """Random numbers below `width << FRACTION_BITS`, of which each aligned `width` cover that range evenly."""
    start, stop = first // width * width, -(-(first + count) // width) * width
    words = bits(stop - start, seed, start)
    slots = np.argsort(words.reshape(-1, width), axis=1, kind="stable").ravel()
    numbers: Ints = slots << FRACTION_BITS | (words & np.uint64((1 << FRACTION_BITS) - 1)).view(np.int64)
    return numbers[first - start : first - start + count]
