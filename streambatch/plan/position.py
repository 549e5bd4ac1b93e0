"""How far a stream has got, and under which recipes it got there."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

if TYPE_CHECKING:
    from streambatch.plan.recipe import Recipe

VERSION = 2
"""Of states and of the plans that they stand for. Version 1 is planned only to finish an epoch that it began."""


class Leg(NamedTuple):
    """Steps taken on one topology. A rank without workers counts as having one."""

    ranks: int
    workers: int
    steps: int


Legs: TypeAlias = tuple[Leg, ...]


EpochRanks: TypeAlias = tuple[tuple[int, int], ...]
"""For each run of epochs that were begun on one number of ranks: the epoch after it, and that number."""


class RoundStart(NamedTuple):
    """Where a round starts in its phase, which saves counting all the rounds before.

    Attributes:
        step: The steps of the earlier rounds, or with `lanes` their batches. Without `steps=`, the round's epoch.
        drawn: The records of the earlier rounds. Without `steps=`, their `DrawnAmount`.
        shortened: Whether one of them was made shorter so as to end with its recipe.
        epoch_ranks: Without `steps=`, what it takes to find the start of an earlier epoch again.
    """

    step: int = 0
    drawn: int = 0
    shortened: bool = False
    epoch_ranks: EpochRanks = ()


@dataclass(frozen=True)
class Phase:
    """The time under one recipe. It starts where the phase before ended, and ends in `epoch` after these `legs`.

    `finished` says that nothing more was to come in that epoch.
    """

    recipe: "Recipe"
    epoch: int
    legs: Legs
    finished: bool = False
    round_start: RoundStart | None = field(default=None, compare=False)

    @property
    def steps(self) -> int:
        return steps_of(self.legs)


@dataclass(frozen=True)
class Position:
    """With the index and the stream's arguments, this decides which records remain.

    Attributes:
        legs, round_start, version: Those of the present phase, in this epoch.
        phases: The earlier phases that still make a difference.
        numbers: Each source's number in the order in which they joined the stream, if that is not their own order.
    """

    epoch: int = 0
    legs: Legs = ()
    version: int = VERSION
    phases: tuple[Phase, ...] = ()
    numbers: tuple[int, ...] = ()
    round_start: RoundStart | None = field(default=None, compare=False)

    @property
    def all_legs(self) -> Legs:
        """The legs of all phases in this epoch."""
        return (*(leg for phase in self.phases if phase.epoch == self.epoch for leg in phase.legs), *self.legs)

    @property
    def steps(self) -> int:
        return steps_of(self.all_legs)

    def on(self, ranks: int, workers: int) -> Self:
        """The same position with a last leg, perhaps an empty one, on this topology."""
        legs = taken(self.legs)
        if not legs or legs[-1][:2] != (ranks, workers):
            legs += (Leg(ranks, workers, 0),)
        return replace(self, legs=legs)

    def advanced(self, steps: int) -> Self:
        *earlier, last = self.legs
        return replace(self, legs=(*earlier, last._replace(steps=last.steps + steps)))


def ranks_in(epoch_ranks: EpochRanks, epoch: int, otherwise: int) -> int:
    return next((ranks for end, ranks in epoch_ranks if epoch < end), otherwise)


def ranks_before(epoch_ranks: EpochRanks, epoch: int, otherwise: int) -> EpochRanks:
    """Cut short or extended, so as to cover just the epochs before this one."""
    earlier, last = [run for run in epoch_ranks if run[0] < epoch], ranks_in(epoch_ranks, epoch - 1, otherwise)
    if earlier and earlier[-1][1] == last:
        earlier.pop()
    return (*earlier, (epoch, last))


def steps_of(legs: Legs) -> int:
    return sum(leg.steps for leg in legs)


def taken(legs: Legs) -> Legs:
    """The legs that have steps."""
    return tuple(leg for leg in legs if leg.steps)


def divided(legs: Legs, steps: int) -> tuple[Legs, Legs]:
    """The first so many steps, and the others. Those end with the last leg, even if it has no step left."""
    before, after = [], []
    for leg in legs:
        early = min(leg.steps, steps)
        before.append(leg._replace(steps=early))
        after.append(leg._replace(steps=leg.steps - early))
        steps -= early
    return taken(tuple(before)), (*taken(tuple(after[:-1])), *after[-1:])
