"""Keeps apart the copies of a record that a buffer holds more than once, as it does when a small source is repeated.

Copies have one length, so sorting would fill a batch with them.
"""

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import changes, ramps
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.sorting import by_length, mean_length

_LEAST_SPACING = 5
"""Whatever the padding, one record makes up at most about a fifth of a batch, unless it is more of the whole buffer."""

_SPARE_LENGTH = 0.035
"""Copies are spread further among records whose lengths differ by up to this fraction."""


def has_copies(records: SelectedRecords, items: Ints) -> bool:
    if records.settings.version == 1 or records.mixture is None or not records.pieces_and_repeats(items)[1].any():
        return False
    places = np.sort(records.places(items))
    return bool((places[1:] == places[:-1]).any())


def shuffled(records: SelectedRecords, items: Ints, seed: Seed) -> Ints:
    """A random order of these items, with each record's copies spread evenly over it."""
    if not has_copies(records, items):
        return draw.permutation(len(items), seed)
    return _spread(records.places(items), np.zeros_like(items), seed)


def sorted_by_length(records: SelectedRecords, items: Ints, batch_sizes: int | Ints, seed: Seed | None) -> Ints:
    """The order of `by_length`, with each record's copies spread over a stretch of it."""
    lengths = records.lengths(items)
    order = by_length(lengths, batch_sizes, seed)
    if not has_copies(records, items):
        return order
    order = order[::-1]  # Padding matters most among the longest records, so the stretches start there.
    places, sizes = records.places(items)[order], np.broadcast_to(batch_sizes, len(items))[order]
    _, record, copies = np.unique(places, return_inverse=True, return_counts=True)
    cheap_until = _cheap_until(lengths[0]) if len(lengths) == 1 else np.zeros_like(order)
    stretches = _stretches(copies[record], sizes, cheap_until)
    return order[_spread(places, stretches, seed or ())][::-1]


def _cheap_until(lengths: Array) -> Ints:
    """For each position from the longest record down, how far a stretch that starts there can go with little padding.

    The mean length has a part in that, because padding a short record costs little even if its length doubles.
    """
    ascending = np.sort(lengths).astype(np.float64)
    shortest = ascending - _SPARE_LENGTH * (ascending + mean_length(lengths)) / 2
    return len(lengths) - np.searchsorted(ascending, shortest)[::-1]


def _stretches(copies: Ints, sizes: Ints, cheap_until: Ints) -> Ints:
    """Divide an order into stretches that are long enough for their copies. Returns each position's stretch."""
    count, starts, stop = len(copies), np.zeros(len(copies), np.int64), 0
    repeated = np.flatnonzero(copies > 1)
    following = repeated[np.minimum(np.searchsorted(repeated, np.arange(count)), len(repeated) - 1)]
    starts[copies == 1] = 1  # a record outside the stretches is one by itself, and so stays where it is
    while stop < count and (start := following.item(stop)) >= stop:
        most, before, stop, size = 1, stop, start + 1, sizes.item(start)
        while (found := int(copies[start:stop].max())) > most:
            most = found
            # Once the copies are a batch apart, more room gains nothing.
            stop = max(start + most * min(_LEAST_SPACING, size), min(start + most * size, cheap_until.item(start)))
        # The last stretch may have to begin earlier, and then joins any stretch that it reaches into.
        start = max(0, min(start, count - most * min(_LEAST_SPACING, size)))
        starts[start], starts[start + 1 : stop] = starts[start] or start >= before, 0
    return np.cumsum(starts)


def _spread(places: Ints, stretches: Ints, seed: Seed) -> Ints:
    """Shuffle each stretch. If it has n copies of a record, each n-th of it gets one."""
    order = np.lexsort((places, stretches))
    copies = np.diff(changes(stretches[order], places[order]))
    whole = 1 << 30
    progress = (ramps(copies) * whole + draw.below(whole, len(order), (*seed, "copies"))) // np.repeat(copies, copies)
    return order[np.argsort(stretches[order] * whole + progress, kind="stable")]
