"""Arithmetic on runs of consecutive integers."""

from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array, Ints

NOTHING: Ints = np.empty(0, np.int64)


def edges_of(counts: Array) -> Ints:
    """Where runs of these lengths start when laid end to end, and where the last one stops."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges


def expand(starts: Ints, counts: Ints) -> Ints:
    """Concatenate `arange(start, start + count)` for every run."""
    edges = edges_of(counts)
    numbers = np.repeat(starts - edges[:-1], counts)
    numbers += np.arange(edges[-1])
    return numbers


def ramps(counts: Ints) -> Ints:
    """Concatenate `arange(count)` for every count."""
    return expand(np.zeros_like(counts), counts)


def changes(*keys: Array) -> Ints:
    """The edges of the runs in which all `keys` stay the same."""
    differs = np.zeros(len(keys[0]) + 1, bool)
    differs[[0, -1]] = True
    for key in keys:
        differs[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(differs)


def run_of(edges: Ints, number: int) -> int:
    """Which of the runs between these edges holds a number."""
    return int(np.searchsorted(edges, number, "right")) - 1


def runs_of(edges: Ints, ascending: Ints) -> Ints:
    """`run_of` for many numbers in increasing order. The shorter array is looked up in the longer."""
    if len(edges) * 4 > len(ascending):
        return np.searchsorted(edges, ascending, "right") - 1
    counts = np.diff(np.searchsorted(ascending, edges), prepend=0, append=len(ascending))
    return np.repeat(np.arange(-1, len(edges)), counts)


def reach_of_sums(costs: Array, limit: float) -> Ints:
    """For each start, where the longest run stops whose costs add up to at most `limit`."""
    sums = np.concatenate([[0], np.cumsum(costs)])
    reach: Ints = np.searchsorted(sums, sums[:-1] + limit, "right") - 1
    return reach


def split_by(values: Ints, sizes: Ints) -> list[Ints]:
    """Consecutive runs of `values` with these sizes."""
    return [values[start:stop] for start, stop in pairwise(edges_of(sizes).tolist())]


def round_robin_counts(total: int, takers: int) -> Ints:
    """How many of `total` things each taker gets when they take turns."""
    return (total - np.arange(takers) + takers - 1) // takers


def apportion(total: int, counts: Ints) -> Ints:
    """Divide `total` in proportion to `counts`; no share exceeds its count unless the total exceeds their sum."""
    edges = edges_of(counts).tolist()
    return np.diff([edge * total // edges[-1] for edge in edges])
