"""The planner: for any position, how many steps are left, and which records each consumer gets at them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import Lengths
from streambatch.plan import draw
from streambatch.plan.course import Course, Standing
from streambatch.plan.deal import Deal
from streambatch.plan.epochs import Epochs
from streambatch.plan.orders import Orders
from streambatch.plan.pieces import Pieces
from streambatch.plan.position import VERSION, Legs, Phase, Position, divided, steps_of, taken
from streambatch.plan.recipe import Catalog, Recipe
from streambatch.plan.rounds import Rounds
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.shares import NextBatches
from streambatch.plan.timeline import Timeline

_COURSES_KEPT = 4


@dataclass(frozen=True, eq=False)
class PlannedBatches:
    """A consumer's next batches, all from one buffer. The first four have an entry per record, batch by batch.

    Attributes:
        places: Which record it is.
        pieces: Which piece of the record it is, as `BatchSize.piece_spans` takes it: 0 unless `Pack` split it.
        repeats: How often the record's source has started again: in this epoch, or with `steps=` altogether.
        lengths: The whole record's, for each length field. A huge source has let go of them by the time they are due.
        sizes: The number of records in each batch.
        waiting: Places that were drawn by the end of this buffer, and that the consumer's later batches may need.
    """

    places: Ints
    pieces: Ints
    repeats: Ints
    lengths: list[Array]
    sizes: Ints
    waiting: Ints


Feed: TypeAlias = Iterator[PlannedBatches]


class Planner:
    """Plans a stream. For `steps`, `steps_left` and `feeds`, a position's last leg must be the present topology.

    `recipes` has one recipe, or one for each stretch of steps in which no schedule changes. `settings` and `mixture`
    are those of the first.
    """

    def __init__(self, catalog: Catalog, recipes: Sequence[Recipe]) -> None:
        self.timeline, self._orders = Timeline(recipes), Orders(catalog)
        self.settings, self.mixture = recipes[0].settings, recipes[0].mixture
        self._courses: dict[tuple[object, ...], Course] = {}
        self._cursors: dict[tuple[Phase, ...], Standing] = {}
        self._latest_fingerprint: tuple[object, str] | None = None
        self._records = self._course(Position(), 1).records  # which also refuses a mixture that cannot be planned
        for recipe in recipes[1:]:  # so that `on_demand` is known before the first batch
            self._orders.selected(recipe, Pieces())

    @property
    def drawn_sources(self) -> list[int]:
        """The sources that some recipe takes records from."""
        return sorted({source for recipe in self.timeline.recipes for source in recipe.drawn})

    @property
    def on_demand(self) -> bool:
        """Whether buffers span more large records than fit in memory, so each must be fetched when its batch is due."""
        return self._orders.on_demand

    @property
    def lengths(self) -> list[Lengths]:
        """For each length field, every record's length by place."""
        return [column.array for column in self._records.length_columns]

    def steps(self, position: Position, rank: int) -> int:
        """A rank's steps in the whole epoch: those of the earlier legs, and all that the last leg has for it."""
        if self.timeline.steps:
            return self.timeline.steps
        found = self._deal(position)
        return position.steps - position.legs[-1].steps + (found[0].steps(rank) if found else 0)

    def steps_left(self, position: Position, rank: int) -> int:
        return max(0, self.steps(position, rank) - position.steps)

    def records_and_batches(self, position: Position) -> tuple[int, int]:
        """About how many of each all ranks have in the position's epoch, to judge by its round."""
        found = self._deal(self.timeline.in_phases(position))
        batches = self.steps(position, 0) * position.legs[-1].ranks
        if found is None or not self.timeline.steps:
            return self._records.epoch_size, batches
        return found[1].epoch_size * batches // (found[0].steps(0) * found[0].ranks), batches

    def feeds(self, position: Position, rank: int, worker: int, stop: int | None = None) -> list[Feed]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others.

        The feeds take turns, a batch at a time. There is one feed, or with `lanes` several, or none if no step is left.
        With `steps=`, they end before the step `stop`.
        """
        ranks, workers, _ = position.legs[-1]
        steps = range(position.steps + worker, stop or self.steps(position, rank), workers)
        lanes = self.settings.lanes if self.settings.shuffle and self.settings.lanes else 1
        count = lanes // math.gcd(lanes, ranks * workers)
        return [self._feed(position, rank, steps[first::count]) for first in range(min(count, len(steps)))]

    def _feed(self, position: Position, rank: int, steps: range) -> Feed:
        """The batches of these steps, from as many rounds as they lie in."""
        while steps:
            position = self.timeline.in_phases(position.advanced(steps.start - position.steps))
            (ranks, workers, _), recipe = position.legs[-1], self.timeline.recipe(position)
            found = self._deal(position, rank)
            assert found is not None
            deal, records, step, cycles = found
            consumer = (0, workers * ranks) if recipe.until and recipe.settings.lanes else (rank, workers)
            left = len(range(steps.start, min(steps.stop, recipe.until or steps.stop), steps.step))
            for some in deal.feeds(*consumer, step)[0]:
                some = some._replace(batches=some.batches[:left])
                steps, left = steps[len(some.batches) :], left - len(some.batches)
                yield _plain(records, some, cycles)
                if not left:
                    break

    def _deal(
        self, position: Position, rank: int = 0, recipe: Recipe | None = None
    ) -> tuple[Deal, SelectedRecords, int, Ints | None] | None:
        """The deal with a rank's next batch, its records, the batch's step in it, and what to add to repeats."""
        course = self._course(position, position.legs[0].ranks, recipe)
        if isinstance(course, Epochs):
            found = course.deal(position.epoch, position.legs, position.mark)
            return found and (*found, position.legs[-1].steps, None)
        assert isinstance(course, Rounds)
        legs = course.legs_in(position.legs, rank)
        start = course.start_at(steps_of(legs), position.mark)
        current, legs = course.round(start).round, divided(legs, start.turn)[1]
        return current.deal(legs), current.records, legs[-1].steps, course.first_cycles(start)

    def _course(self, position: Position, ranks: int, recipe: Recipe | None = None) -> Course:
        """The course of the position's present phase."""
        recipe = recipe or self.timeline.recipe(position)
        key = position.phases, recipe, recipe.until and (position.epoch, recipe.settings.lanes or ranks)
        if key not in self._courses:
            course = self._new_course(recipe, self._cursor(position.phases), position.epoch, ranks)
            self._courses = {**dict(list(self._courses.items())[1 - _COURSES_KEPT :]), key: course}
        return self._courses[key]

    def _new_course(self, recipe: Recipe, cursor: Standing, epoch: int, ranks: int) -> Course:
        if recipe.until is None:
            return Epochs(self._orders, recipe, cursor)
        if epoch != cursor.epoch:
            cursor = Standing(cursor.backlogs, epoch, marks=cursor.marks)
        return Rounds(self._orders, recipe, cursor, ranks)

    def _cursor(self, phases: tuple[Phase, ...]) -> Standing:
        """Where these phases leave the stream. Each is followed from the last that is known."""
        known = next((count for count in range(len(phases), 0, -1) if phases[:count] in self._cursors), 0)
        cursor = self._cursors[phases[:known]] if known else Standing()
        for count, phase in enumerate(phases[known:], known):
            ranks = phase.legs[0].ranks if phase.legs else 1
            cursor = self._course(Position(phase.epoch, phases=phases[:count]), ranks, phase.recipe).end(phase)
            self._cursors = {**dict(list(self._cursors.items())[1 - _COURSES_KEPT :]), phases[: count + 1]: cursor}
        return cursor

    def settled(self, position: Position) -> Position:
        """The position with all its phases and marks, from which it is quick to go on."""
        position = self.timeline.in_phases(replace(position, legs=taken(position.legs)))
        phases, legs, mark = position.phases, taken(position.legs), None if self.timeline.steps else position.mark
        if any(phase.recipe.until and phase.mark is None for phase in phases):
            marks = self._cursor(phases).marks
            phases = tuple(replace(phase, mark=found) for phase, found in zip(phases, marks, strict=True))
        if legs and isinstance(course := self._course(position, legs[0].ranks), Rounds):
            mark = course.start_at(steps_of(course.legs_in(legs)), position.mark)
        return replace(position, phases=phases, legs=legs, mark=mark)

    def resumed(self, position: Position, recipe: Recipe, finished: bool = False) -> Position:
        """Like `Timeline.resumed`, but a phase goes on if only its end has moved, and no round was fitted to either."""
        wanted = self.timeline.recipe(position)
        if position.legs and recipe.until and wanted.until and replace(wanted, until=recipe.until) == recipe:
            reached = position.steps < min(recipe.until, wanted.until)
            if reached and not any(self._is_fitted(position, one) for one in {recipe, wanted}):
                return position
        return self.timeline.resumed(position, recipe, finished)

    def _is_fitted(self, position: Position, recipe: Recipe) -> bool:
        course = self._course(position, position.legs[0].ranks, recipe)
        assert isinstance(course, Rounds)
        return course.round(course.start_at(steps_of(course.legs_in(position.legs)), position.mark)).end.shortened

    def at_epoch(self, position: Position, epoch: int, ranks: Callable[[], int]) -> Position:
        """Like `Timeline.at_epoch`. A later epoch of a mixture goes on where the position's own will stop."""
        if position.legs and epoch > position.epoch and position.version == VERSION:
            first = position.legs[0].ranks
            if not self.timeline.steps and isinstance(course := self._course(position, first), Epochs):
                position = replace(position, mark=course.next_mark(position.epoch, first, position.mark))
        return self.timeline.at_epoch(position, epoch, ranks)

    def at_step(self, position: Position, step: int) -> Position:
        """Another step of the position's epoch. Steps that are passed over count as taken on its last topology."""
        if step >= position.steps:
            return position.advanced(step - position.steps)
        return self.resumed(*self.timeline.at_step(position, step))

    def sample(self, epoch: int, about: int) -> Ints:
        """The places of about so many of an epoch's records, in a plain random order that pays no heed to lengths."""
        found = self._deal(Position(epoch).on(1, 1)) if self.timeline.steps else None
        seed, records = ("unbucketed",), found[1] if found else self._records
        buffers = records.buffers(epoch, seed)
        drawn = draw.permutation(len(buffers), seed)[: max(1, about * len(buffers) // buffers.records)]
        items = np.concatenate([buffers.items(buffer) for buffer in drawn.tolist()])
        return records.places(items[draw.permutation(len(items), seed)])

    def fingerprint(self, position: Position, recipe: Recipe | None = None) -> str:
        """A digest of the plan that a position was reached in, by which a state can tell that the plan has changed.

        It covers the number of batches from every buffer of the round, and the batches themselves from the two buffers
        in which the latest leg starts and ends. It stays the same while that leg and round go on. Before the first step
        of a phase it is empty. `recipe` is the phase's, if that is not the one which the stream asks for.
        """
        legs: Legs = taken(position.legs)
        found = self._deal(replace(position, legs=legs), recipe=recipe) if legs else None
        if found is None:
            return ""
        deal, records, _, _ = found
        workers = 1 if (recipe or self.timeline.recipe(position)).until and self.settings.lanes else legs[-1].workers
        if self._latest_fingerprint is None or self._latest_fingerprint[0] != (deal, workers):
            arrays, last = [deal.groups.counts], deal.ranks - 1
            for rank, step in ((0, 0), (last, max(0, deal.steps(last) - 1))):
                if step < deal.steps(rank):
                    first = _plain(records, next(deal.feeds(rank, workers, step)[0]))
                    arrays += [first.places, first.pieces, first.sizes]
            digests = [checksum(np.ascontiguousarray(array, "<i8").data) for array in arrays]
            self._latest_fingerprint = (deal, workers), f"{checksum(repr([deal.steps(0), *digests]).encode()):016x}"
        return self._latest_fingerprint[1]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest_fingerprint": None}


def _plain(records: SelectedRecords, some: NextBatches, first_cycles: Ints | None = None) -> PlannedBatches:
    items = np.concatenate(some.batches)
    places, (_, repeats) = records.places(items), records.pieces_and_repeats(items)
    if first_cycles is not None:
        repeats = repeats + first_cycles[np.searchsorted(records.edges, places, "right") - 1]
    sizes = np.fromiter(map(len, some.batches), np.int64, len(some.batches))
    pieces, lengths = records.pieces_of_records(items), [column.array.take(places) for column in records.length_columns]
    return PlannedBatches(places, pieces, repeats, lengths, sizes, records.places(some.waiting))
