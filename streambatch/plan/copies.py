"""Keeps apart the copies of a record that a buffer holds more than once, as it does when a small source is repeated.

Copies have one length, so sorting would fill a batch with them. Instead, the sorted records are divided into stretches
that hold several times as many records as any of theirs has copies, and each stretch is shuffled.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, ramps
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.sorting import by_length, histogram, mean_length

_LEAST_SPACING = 5
"""Whatever the padding, one record makes up at most about a fifth of a batch, unless it is more of the whole buffer."""

_SPARE_LENGTH = 0.025
"""Copies are spread further among records whose lengths differ by up to this fraction."""


class Copies:
    """The records that are among `items` more than once. With none, the methods are plain shuffles and sorts."""

    def __init__(self, records: SelectedRecords, items: Ints) -> None:
        self.records, self.items = records, items
        self._repeated, self._counts = NOTHING, NOTHING
        if records.settings.version > 1 and records.mixture and records.pieces_and_repeats(items)[1].any():
            places, counts = np.unique(records.places(items[~records.are_pieces(items)]), return_counts=True)
            self._repeated, self._counts = places[counts > 1], counts[counts > 1]

    def shuffled(self, seed: Seed) -> Ints:
        """A random order of the items, with each record's copies spread evenly over it."""
        if not len(self._repeated):
            return draw.permutation(len(self.items), seed)
        return self.shuffled_within(np.arange(len(self.items)), np.zeros_like(self.items), seed)

    def shuffled_within(self, order: Ints, keys: Array, seed: Seed) -> Ints:
        """Sort an order of the items by these keys, with ties at random and copies spread evenly among them."""
        if not len(self._repeated):
            return order[draw.random_order(keys, seed)]
        places = self.records.places(self.items[order])
        by_record = np.lexsort((places, keys))
        counts = np.diff(changes(keys[by_record], places[by_record]))
        whole = 1 << 30  # Of n copies, each goes to a random point in another n-th of the whole.
        progress = (ramps(counts) * whole + draw.below(whole, len(order), seed)) // np.repeat(counts, counts)
        at_random = by_record[draw.stable_order(progress)]
        return order[at_random[draw.stable_order(keys[at_random])]]

    def by_length(self, batch_sizes: int | Ints, seed: Seed | None) -> Ints:
        """The order of `sorting.by_length`, with each record's copies spread over a stretch of it."""
        lengths = self.records.lengths(self.items)
        order = by_length(lengths, batch_sizes, seed)
        if not len(self._repeated):
            return order
        order, ones = order[::-1], np.ones_like(order)
        places = self.records.places(self.items[order])
        found = np.searchsorted(self._repeated, places).clip(max=len(self._repeated) - 1)
        copies = np.where(self._repeated[found] == places, self._counts[found], 1)
        cheap_until = _cheap_until(np.sort(lengths[0]), mean_length(lengths[0])) if len(lengths) == 1 else ones
        firsts = _stretches(ones, copies, np.broadcast_to(batch_sizes, len(order))[order], cheap_until)
        return self.shuffled_within(order, firsts, (*(seed or ()), "copies"))[::-1]

    def raised_lengths(self, batch_sizes: Callable[[list[Array]], Ints]) -> Array:
        """Each item's length, raised to the longest in its stretch. It works on a histogram, which is far quicker."""
        lengths = self.records.lengths(self.items)[0]
        if not len(self._repeated):
            return lengths
        distinct, counts = histogram(lengths)
        copies = np.ones_like(counts)
        np.maximum.at(copies, np.searchsorted(distinct, self.records.lengths(self._repeated)[0]), self._counts)
        cheap_until = _cheap_until(distinct, mean_length(lengths))
        firsts = _stretches(counts[::-1], copies[::-1], batch_sizes([distinct[::-1]]), cheap_until)
        raised: Array = np.empty_like(lengths)
        raised[draw.stable_order(lengths)[::-1]] = np.repeat(distinct[::-1][firsts], counts[::-1])
        return raised


def _cheap_until(ascending: Array, mean: float) -> Ints:
    """For each length from the longest down, where a stretch that starts there must stop to have little padding.

    The mean length has a part in that, because padding a short record costs little even if its length doubles.
    """
    lengths = ascending.astype(np.float64)
    return len(lengths) - np.searchsorted(lengths, lengths - _SPARE_LENGTH * (lengths + mean) / 2)[::-1]


def _stretches(counts: Ints, copies: Ints, batch_sizes: Ints, cheap_until: Ints) -> Ints:
    """For each entry, the first entry of its stretch. An entry that needs no stretch is one by itself.

    Entry i stands for `counts[i]` items, of which one record has up to `copies[i]`. The longest come first, because
    padding costs most there.
    """
    firsts, edges = np.arange(len(counts)), edges_of(counts).tolist()
    repeated, stop = np.flatnonzero(copies > 1).tolist(), 0
    while (following := bisect_left(repeated, stop)) < len(repeated):
        start = repeated[following]
        most, stop, size = 1, start + 1, batch_sizes.item(start)
        while (found := int(copies[start:stop].max())) > most:
            most, least = found, found * min(_LEAST_SPACING, size)
            a_batch_apart = bisect_left(edges, edges[start] + most * size)  # more room than that gains nothing
            stop = max(bisect_left(edges, edges[start] + least), min(a_batch_apart, cheap_until.item(start)))
        if stop > len(counts):  # The last stretch must begin earlier, and joins any stretch that it reaches into.
            start = firsts.item(max(0, bisect_left(edges, edges[-1] - least + 1) - 1))
        firsts[start:stop] = start
    return firsts
