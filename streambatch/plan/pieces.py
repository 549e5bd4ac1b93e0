"""The two kinds of piece that `Pack` does not number itself: what a change leaves of a record, and halves.

If only some pieces of a record were delivered when the recipe changed, each range of tokens that is left gets a place
of its own, after those of all records, and the next recipe plans it as if it were a whole record of that length.

If the ranks cannot take equal steps otherwise, a piece is halved, perhaps several times. A half's item is negative, and
holds the piece's item and a number: 2 or 3 for its halves, 4 to 7 for the halves of those, and so on.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING

_SIZE_BITS = 31
_HALF_BITS = 10


class Pieces(NamedTuple):
    """Ranges of tokens. `last` is 1 for one that ends its record, and so is followed by the separator if any."""

    places: Ints = NOTHING
    starts: Ints = NOTHING
    stops: Ints = NOTHING
    last: Ints = NOTHING

    @classmethod
    def joined(cls, many: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(cls(), *many, strict=True)))

    def only(self, chosen: Array | slice) -> Self:
        return type(self)(*(column[chosen] for column in self))

    def between(self, starts: Ints | int, stops: Ints | int, added: int) -> Self:
        """Some positions of each, counted from its start, under a size that puts `added` positions after a record."""
        last = self.last * (stops >= self.lengths(added) + added)
        return type(self)(self.places, self.starts + starts, np.minimum(self.starts + stops, self.stops), last)

    def lengths(self, added: int) -> Ints:
        """Their lengths as records, under a size that adds so much to each. Only a last piece really gets that."""
        lengths: Ints = self.stops - self.starts - added * (1 - self.last)
        return lengths


def undivided(items: Ints) -> tuple[Ints, Ints]:
    """The items of the pieces that these are halves of, and the numbers of the halves. That of a whole piece is 1."""
    is_half = items < 0
    return np.where(is_half, ~items >> _HALF_BITS, items), np.where(is_half, ~items & ((1 << _HALF_BITS) - 1), 1)


def halved(items: Ints, chosen: Ints) -> Ints:
    """The items with two halves in the place of each of the chosen ones."""
    whole, numbers = undivided(items[chosen])
    firsts, items = ~(whole << _HALF_BITS | 2 * numbers), items.copy()
    items[chosen] = firsts - 1
    return np.insert(items, chosen, firsts)


def _equal_parts(numbers: Ints) -> Ints:
    """Into how many parts a piece was divided to give halves of these numbers."""
    parts: Ints = 1 << np.frexp(numbers)[1].astype(np.int64) - 1
    return parts


def spans_of_halves(numbers: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """The starts and sizes of halves, given those of their whole pieces."""
    parts = _equal_parts(numbers)
    first, stop = sizes * (numbers - parts) // parts, sizes * (numbers - parts + 1) // parts
    return starts + first, stop - first


def most_parts(items: Ints, sizes: Ints) -> Ints:
    """How many parts halving can make of each item, if those have these sizes."""
    whole, numbers = undivided(items)
    most = np.where(whole >> (63 - _HALF_BITS), 1, (1 << _HALF_BITS - 1) // _equal_parts(numbers))
    return np.clip(sizes, 1, most)


def numbered(starts: Ints, sizes: Array) -> Ints:
    """Piece numbers that mean the same under every size. They are negative, unlike those that a size gives."""
    numbers: Ints = -1 - (starts << _SIZE_BITS | sizes.astype(np.int64))
    return numbers


def spans_of(numbers: Ints) -> tuple[Ints, Ints]:
    """The starts and sizes that `numbered` was given."""
    return (-1 - numbers) >> _SIZE_BITS, (-1 - numbers) & ((1 << _SIZE_BITS) - 1)
