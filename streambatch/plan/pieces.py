"""Records of which `Pack` had delivered only some pieces when the recipe changed.

Each range of tokens that is left gets a place of its own, after those of all records, and the next recipe plans it as
if it were a whole record of that length.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING

_SIZE_BITS = 31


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

    def lengths(self, added: int) -> Ints:
        """Their lengths as records, under a size that adds so much to each. Only a last piece really gets that."""
        lengths: Ints = self.stops - self.starts - added * (1 - self.last)
        return lengths


def numbered(starts: Ints, sizes: Array) -> Ints:
    """Piece numbers that mean the same under every size. They are negative, unlike those that a size gives."""
    numbers: Ints = -1 - (starts << _SIZE_BITS | sizes.astype(np.int64))
    return numbers


def spans_of(numbers: Ints) -> tuple[Ints, Ints]:
    """The starts and sizes that `numbered` was given."""
    return (-1 - numbers) >> _SIZE_BITS, (-1 - numbers) & ((1 << _SIZE_BITS) - 1)
