"""Puts records of like length side by side, with enough noise to give them new batch-mates in every epoch."""

import math

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.plan import draw
from streambatch.plan.draw import Seed

FEWEST_SHUFFLED = 12
"""However small the batches, noise mixes at least about this many neighbours."""


def histogram(lengths: Array) -> tuple[Array, Ints]:
    """The distinct lengths in increasing order, and how often each occurs."""
    if lengths.itemsize > 2:
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    distinct = np.flatnonzero(counts)
    return distinct, counts[distinct]


def mean_length(lengths: Array) -> float:
    """The sum is of whole numbers or exactly rounded, so that all processors agree on it."""
    total = math.fsum(lengths.tolist()) if lengths.dtype.kind == "f" else int(lengths.sum(dtype=np.int64))
    return total / len(lengths)


def sort(keys: Array, seed: Seed | None, purpose: str = "ties") -> Ints:
    """An argsort. Ties are broken at random if there is a seed."""
    return draw.stable_order(keys) if seed is None else draw.random_order(keys, (*seed, purpose))


def by_length(lengths: list[Array], batch_sizes: int | Ints, seed: Seed | None) -> Ints:
    """An order in which neighbours are alike, in one length or two. `batch_sizes` is the size of each one's batch.

    With a seed, every record strays by up to two batches. That gives it other batch-mates in each epoch, even when
    the buffer is the same and no two lengths are.
    """
    count = len(lengths[0])
    sizes = np.minimum(np.broadcast_to(batch_sizes, count), count)
    order = sort(lengths[0], seed)
    if len(lengths) == 1:
        return _stray(order, sizes * 2, seed, "noise")

    # The records are divided into strips by the first length, and each strip is sorted by the second. Padding is
    # least when a strip's number of records times its range of lengths is the same for all strips.
    distinct, counts = histogram(lengths[0])
    gaps = np.diff(distinct.astype(np.float64), prepend=distinct[0])
    extent = np.cumsum(np.repeat(np.sqrt(gaps / counts), counts))
    batches = int(((1 << 30) // sizes).sum()) >> 30  # the sum of 1 / size, in integers so that all processors agree
    strips = 1.25 * math.sqrt(batches)
    strip, second = np.empty(count, np.int64), np.empty(count, np.int64)
    strip[_stray(order, sizes, seed, "noise")] = extent * (strips / (extent[-1] or 1))
    second[sort(lengths[1], seed, "second ties")] = np.arange(count)
    # Strips run up and down in turn, so that a batch that spans two of them is still alike in the second length.
    order = draw.stable_order(strip * count + np.where(strip % 2, count - 1 - second, second))
    return _stray(order, sizes // 4, seed, "second noise")


def _stray(order: Ints, reach: Ints, seed: Seed | None, purpose: str) -> Ints:
    """Move each record back in the order by a random distance of up to its `reach`."""
    if seed is None:
        return order
    distances = draw.below(np.maximum(reach[order], FEWEST_SHUFFLED // 2), len(order), (*seed, purpose))
    return order[draw.stable_order(np.arange(len(order)) + distances)]
