"""Cuts one buffer's records into batches of similar length."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import changes, edges_of, expand, pieces
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.draw import Seed
from streambatch.plan.rules import Rules
from streambatch.plan.sizes import TokenBudget

Batches: TypeAlias = list[Ints]

_FEWEST_IN_WINDOW = 12


def histogram(lengths: Array) -> tuple[Array, Ints]:
    """The distinct lengths in increasing order, and how often each occurs."""
    if lengths.itemsize > 2:
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    distinct = np.flatnonzero(counts)
    return distinct, counts[distinct]


def by_length(lengths: list[Array], batch: int | Ints, seed: Seed | None) -> Ints:
    """Order records so that neighbours are alike, in one length or two. `batch` is the size of each one's batch.

    With a seed, every record strays by up to two batches. That gives it other batch-mates in each epoch, even when
    the buffer is the same and no two lengths are.
    """
    count = len(lengths[0])
    sizes = np.minimum(np.broadcast_to(batch, count), count)

    def sort(keys: Array, purpose: str) -> Ints:
        return draw.stable_order(keys) if seed is None else draw.random_order(keys, (*seed, purpose))

    def stray(order: Ints, batches: float, purpose: str) -> Ints:
        if seed is None:
            return order
        reach = np.maximum((sizes[order] * batches).astype(np.int64), _FEWEST_IN_WINDOW // 2)
        return order[draw.stable_order(np.arange(count) + draw.below(reach, count, (*seed, purpose)))]

    if len(lengths) == 1:
        return stray(sort(lengths[0], "ties"), 2, "noise")
    # Strips by the first length, each sorted by the second, up and down in turn so that the ends meet. Padding is
    # least when records x width is the same for every strip.
    distinct, counts = histogram(lengths[0])
    gaps = np.diff(distinct.astype(np.float64), prepend=distinct[0])
    extent = np.cumsum(np.repeat(np.sqrt(gaps / counts), counts))
    strip, second = np.empty(count, np.int64), np.empty(count, np.int64)
    strips = 1.25 * math.sqrt(int(((1 << 30) // sizes).sum()) >> 30)
    strip[stray(sort(lengths[0], "ties"), 1, "noise")] = extent * (strips / (extent[-1] or 1))
    second[sort(lengths[1], "second ties")] = np.arange(count)
    snake = draw.stable_order(strip * count + np.where(strip % 2, count - 1 - second, second))
    return stray(snake, 0.25, "second noise")


def hops(reach: Ints) -> Ints:
    """The sizes of consecutive groups, where one that starts at record i stops at `reach[i]` but is never empty."""
    edges = [0]
    while edges[-1] < len(reach):
        edges.append(max(reach.item(edges[-1]), edges[-1] + 1))
    return np.diff(edges)


def reach_of_sums(costs: Array, limit: float) -> Ints:
    sums = np.concatenate([[0], np.cumsum(costs)])
    reach: Ints = np.searchsorted(sums, sums[:-1] + limit, "right") - 1
    return reach


class Cutter(ABC):
    """Cuts buffers that have nothing to do with one another. `seed` is `None` in stored order."""

    def __init__(self, rules: Rules, catalog: Catalog) -> None:
        self.rules, self.catalog = rules, catalog

    @abstractmethod
    def cut(self, places: Ints, seed: Seed | None) -> Batches: ...

    def count(self, places: Ints, seed: Seed | None) -> int:
        return len(self.cut(places, seed))


class BudgetCutter(Cutter):
    """As many records as fit a `TokenBudget`."""

    def cut(self, places: Ints, seed: Seed | None) -> Batches:
        return [batch for bucket in self._buckets(places) for batch in pieces(*self._arrange(bucket, seed))]

    def count(self, places: Ints, seed: Seed | None) -> int:
        if self._in_windows(seed):
            return sum(int(self._runs(self.catalog.lengths(bucket)[0])[1].sum()) for bucket in self._buckets(places))
        return sum(len(self._arrange(bucket, seed)[1]) for bucket in self._buckets(places))

    def _buckets(self, places: Ints) -> list[Ints]:
        if not isinstance(self.rules.buckets, tuple):
            return [places]
        keys = [np.searchsorted(self.rules.buckets, lengths) for lengths in self.catalog.lengths(places)]
        order = np.lexsort(keys[::-1])
        return [places[order[start:stop]] for start, stop in pairwise(changes(*(key[order] for key in keys)))]

    def _in_windows(self, seed: Seed | None) -> bool:
        measures = self.rules.measures
        return seed is not None and self.rules.sorts and len(measures) == 1 and not measures[0].concat

    def _arrange(self, places: Ints, seed: Seed | None) -> tuple[Ints, Ints]:
        """The records in the order of their batches, and the sizes of those."""
        lengths = self.catalog.lengths(places)
        if seed is not None and self._in_windows(seed):
            order, sizes = self._windows(lengths[0], seed)
            return places[order], sizes
        if self.rules.sorts:
            order = by_length(lengths, self.rules.capacity(lengths), seed)
        else:
            order = np.arange(len(places)) if seed is None else draw.permutation(len(places), seed)
        return places[order], self._greedy([length[order] for length in lengths])

    def _runs(self, lengths: Array) -> tuple[Ints, Ints]:
        """From the longest record down: batch sizes, and how many batches of each. Only a histogram is needed.

        Batches come in pairs that fit the pair's longest record, so that shuffling within a pair keeps the budget
        and the count. That is what makes counting a hundred million records as quick as sorting them.
        """
        distinct, counts = histogram(lengths)
        capacity = self.rules.capacity([distinct[::-1]])
        steps = changes(capacity)
        capacities, edges = capacity[steps[:-1]].tolist(), edges_of(counts[::-1])[steps].tolist()
        sizes, repeats, done = [], [], 0
        while done < len(lengths):
            step = bisect_right(edges, done) - 1
            size = capacities[step]
            batches = -((done - edges[step + 1]) // size)
            batches = min(batches + (batches % 2 if size > 1 else 0), -((done - len(lengths)) // size))
            sizes.append(size)
            repeats.append(batches)
            done += size * batches
        return np.array(sizes), np.array(repeats)

    def _windows(self, lengths: Array, seed: Seed) -> tuple[Ints, Ints]:
        size, repeats = self._runs(lengths)
        sizes = np.repeat(size, repeats)
        per_window = -(-_FEWEST_IN_WINDOW // (2 * sizes)) * 2
        window = np.cumsum(expand(np.zeros_like(repeats), repeats) % per_window == 0)
        sizes[-1] -= sizes.sum() - len(lengths)
        longest_first = draw.random_order(lengths, (*seed, "ties"))[::-1]
        return longest_first[draw.random_order(np.repeat(window, sizes), (*seed, "windows"))], sizes

    def _greedy(self, lengths: list[Array]) -> Ints:
        """Fill each batch from the front, in the order given."""
        budget, count = self.rules.size, len(lengths[0])
        assert isinstance(budget, TokenBudget)
        reach = np.minimum(np.arange(count) + (budget.max_records or count), count)
        for measure, length in zip(self.rules.measures, lengths, strict=True):
            if measure.concat:
                sums = reach_of_sums(self.rules.cost(measure, length), budget.limit(measure.field))
                np.minimum(reach, sums, out=reach)
        capacity = self.rules.capacity(lengths, stacked_only=True)
        rows, edges = np.arange(1, count + 1), [0]
        while (start := edges[-1]) < count:
            ahead = capacity[start : min(reach.item(start), start + capacity.item(start))]
            edges.append(start + max(1, int(np.count_nonzero(np.minimum.accumulate(ahead) >= rows[: len(ahead)]))))
        return np.diff(edges)
