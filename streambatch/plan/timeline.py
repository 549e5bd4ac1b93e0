"""Moves a position: to another epoch or step, across the changes of a schedule, or on from a saved recipe."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from streambatch.plan.position import VERSION, Phase, Position, divided, steps_of, taken
from streambatch.plan.recipe import Recipe


class Timeline:
    """The recipes that the stream's arguments ask for, one after another. No method counts batches."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self.recipes, self.steps = recipes, recipes[-1].until
        self._ends = [recipe.until or 0 for recipe in recipes[:-1]]
        self._adapted: dict[tuple[int, tuple[int, ...], int], Recipe] = {}

    def recipe(self, position: Position) -> Recipe:
        """The recipe of the position's present phase."""
        return self._recipe_at(position.steps - steps_of(position.legs), position)

    def _recipe_at(self, step: int, position: Position) -> Recipe:
        key = index, numbers, version = bisect_right(self._ends, step), position.numbers, position.version
        if key not in self._adapted:
            recipe = self.recipes[index]
            self._adapted[key] = Recipe(
                replace(recipe.settings, version=version),
                tuple(one._replace(number=numbers[one.in_stream]) if numbers else one for one in recipe.sources),
                recipe.mixture.rounded() if recipe.mixture and version > 1 else recipe.mixture,
                recipe.until,
            )
        return self._adapted[key]

    def in_phases(self, position: Position) -> Position:
        """With `steps=`, a phase also ends where a schedule changes, or the number of ranks does."""
        if self.steps is None:
            return position
        phases, legs, round_start = list(position.phases), position.legs, position.round_start
        first = position.steps - steps_of(legs)
        while legs:
            recipe = self._recipe_at(first, position)
            alike = tuple(takewhile(lambda leg: recipe.settings.lanes or leg.ranks == legs[0].ranks, legs))  # noqa: B023
            ends = [steps_of(alike)] if alike != legs else []
            if recipe.until and recipe.until < self.steps and recipe.until - first <= steps_of(legs):
                ends.append(recipe.until - first)
            if not ends:
                break
            before, legs = divided(legs, min(ends))
            phases.append(Phase(recipe, position.epoch, before, round_start=round_start))
            first, round_start = first + min(ends), None
        return replace(position, phases=tuple(phases), legs=legs, round_start=round_start)

    def resumed(self, position: Position, recipe: Recipe, finished: bool = False) -> Position:
        """Go on from a position whose last phase had `recipe`. That phase ends here unless the stream asks for it."""
        position = replace(position, version=recipe.settings.version)
        if recipe == self.recipe(position):
            return position
        epoch, phases = position.epoch, position.phases
        if self.recipes[0].mixture is None and not position.steps:  # a plain epoch does not depend on earlier ones
            return Position(epoch)
        began_earlier = recipe.until is None and epoch > (phases[-1].epoch if phases else 0)
        if taken(position.legs) or began_earlier:
            phases += (Phase(recipe, epoch, taken(position.legs), finished, position.round_start),)
        return Position(epoch, (), VERSION, phases, position.numbers)

    def at_epoch(self, position: Position, epoch: int, ranks: Callable[[], int]) -> Position:
        """The start of an epoch. In a mixture, or with `steps=`, each source goes on where earlier epochs left it."""
        if self.recipes[0].mixture is None:
            return Position(epoch)
        phases, numbers = position.phases, position.numbers
        if epoch <= position.epoch:
            earlier = tuple(takewhile(lambda phase: phase.epoch < epoch, phases))
            then = (
                phases[len(earlier)]
                if earlier != phases
                else Phase(self.recipe(position), epoch, (), round_start=position.round_start)
            )
            round_start = None if then.recipe.until else then.round_start
            return self.resumed(Position(epoch, phases=earlier, numbers=numbers, round_start=round_start), then.recipe)
        if self.steps is None:
            if position.version != VERSION:
                phases += (Phase(self.recipe(position), position.epoch + 1, ()),)
            return Position(epoch, phases=phases, numbers=numbers, round_start=position.round_start)
        while position.epoch < epoch:
            # A run that was begun goes on from where it stopped, and one that was passed over counts as done.
            position = self.in_phases(position if position.steps else position.on(ranks(), 1).advanced(self.steps))
            last = Phase(self.recipe(position), position.epoch, taken(position.legs), True, position.round_start)
            position = Position(position.epoch + 1, phases=(*position.phases, last), numbers=numbers)
        return position

    def at_step(self, position: Position, step: int) -> tuple[Position, Recipe]:
        """An earlier step of the position's epoch, and the recipe that was in force there."""
        position = self.in_phases(position)
        phases, first = list(position.phases), position.steps - steps_of(position.legs)
        last = Phase(self.recipe(position), position.epoch, position.legs, round_start=position.round_start)
        while first > step:
            last = phases.pop()
            first -= last.steps
        legs, _ = divided(last.legs, step - first)
        round_start = last.round_start if legs or not last.recipe.until else None
        return replace(position, phases=tuple(phases), legs=legs, round_start=round_start), last.recipe
