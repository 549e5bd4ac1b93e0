"""Where in which epoch a run is."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

VERSION = 2
"""Of states and of the plans that they stand for. Version 1 is planned only to finish an epoch that it began."""


class Leg(NamedTuple):
    """Steps taken on one topology. A rank without workers counts as having one."""

    ranks: int
    workers: int
    steps: int


@dataclass(frozen=True)
class Position:
    """With the index and the settings, this decides which records remain. It holds one leg per topology."""

    epoch: int = 0
    legs: tuple[Leg, ...] = ()
    version: int = VERSION

    @property
    def steps(self) -> int:
        return sum(leg.steps for leg in self.legs)

    def on(self, ranks: int, workers: int) -> Self:
        """The same position with a last leg, perhaps an empty one, on this topology."""
        legs = tuple(leg for leg in self.legs if leg.steps)
        if not legs or legs[-1][:2] != (ranks, workers):
            legs += (Leg(ranks, workers, 0),)
        return replace(self, legs=legs)

    def advanced(self, steps: int) -> Self:
        *earlier, last = self.legs
        return replace(self, legs=(*earlier, last._replace(steps=last.steps + steps)))
