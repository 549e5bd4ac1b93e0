"""The planner: for any position, how many steps are left, and which records each consumer gets at them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import Lengths
from streambatch.plan import draw
from streambatch.plan.deal import Deal
from streambatch.plan.epochs import EpochsPlan
from streambatch.plan.orders import Orders
from streambatch.plan.phase_plan import PhasePlan, PhaseStart
from streambatch.plan.pieces import Pieces
from streambatch.plan.position import VERSION, Legs, Phase, Position, divided, steps_of, taken
from streambatch.plan.recipe import Recipe, SourceInfo
from streambatch.plan.rounds import StepsPlan
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.shares import NextBatches
from streambatch.plan.timeline import Timeline

_PHASES_KEPT = 4


@dataclass(frozen=True, eq=False)
class PlannedBatches:
    """A consumer's next batches, all from one buffer. The first four have an entry per record, batch by batch.

    Attributes:
        places: Which record it is.
        pieces: Which piece of the record it is, as `BatchSize.piece_spans` takes it: 0 unless `Pack` split it.
        repeats: How often the record's source has started again: in this epoch, or with `steps=` altogether.
        lengths: The whole record's, for each length field. They come along since a huge source does not keep them.
        sizes: The number of records in each batch.
        waiting: Places that were drawn by the end of this buffer, and that the consumer's later batches may need.
    """

    places: Ints
    pieces: Ints
    repeats: Ints
    lengths: list[Array]
    sizes: Ints
    waiting: Ints


class Planner:
    """Plans a stream.

    For `steps`, `steps_left` and `batch_iterators`, a position's last leg must be the present topology.
    `recipes` has one recipe, or one for each stretch of steps in which no schedule changes. `settings` and `mixture`
    are those of the first.
    """

    def __init__(self, source_info: SourceInfo, recipes: Sequence[Recipe]) -> None:
        self.timeline, self._orders = Timeline(recipes), Orders(source_info)
        self.settings, self.mixture = recipes[0].settings, recipes[0].mixture
        self._phase_plans: dict[tuple[object, ...], PhasePlan] = {}
        self._phase_starts: dict[tuple[Phase, ...], PhaseStart] = {}
        self._latest_fingerprint: tuple[object, str] | None = None
        self._records = self._phase_plan(Position(), 1).records  # which also refuses a mixture that cannot be planned
        for recipe in recipes[1:]:  # so that `on_demand` is known before the first batch
            self._orders.selected(recipe, Pieces())

    @property
    def drawn_sources(self) -> list[int]:
        """The sources that some recipe takes records from."""
        return sorted({source for recipe in self.timeline.recipes for source in recipe.drawn_sources})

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
        """About how many records and batches the epoch has on all ranks, estimated from the present round."""
        found = self._deal(self.timeline.in_phases(position))
        batches = self.steps(position, 0) * position.legs[-1].ranks
        if found is None or not self.timeline.steps:
            return self._records.epoch_size, batches
        return found[1].epoch_size * batches // (found[0].steps(0) * found[0].ranks), batches

    def batch_iterators(
        self, position: Position, rank: int, worker: int, stop: int | None = None
    ) -> list[Iterator[PlannedBatches]]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others.

        The iterators take turns, a batch at a time. There is one, or with `lanes` several, or none if no step is left.
        With `steps=`, they end before the step `stop`.
        """
        ranks, workers, _ = position.legs[-1]
        steps = range(position.steps + worker, stop or self.steps(position, rank), workers)
        lanes = self.settings.lanes if self.settings.shuffle and self.settings.lanes else 1
        count = lanes // math.gcd(lanes, ranks * workers)
        return [self._batch_iterator(position, rank, steps[first::count]) for first in range(min(count, len(steps)))]

    def _batch_iterator(self, position: Position, rank: int, steps: range) -> Iterator[PlannedBatches]:
        """The batches of these steps, from as many rounds as they lie in."""
        while steps:
            position = self.timeline.in_phases(position.advanced(steps.start - position.steps))
            (ranks, workers, _), recipe = position.legs[-1], self.timeline.recipe(position)
            found = self._deal(position, rank)
            assert found is not None
            deal, records, step, cycles = found
            consumer = (0, workers * ranks) if recipe.until and recipe.settings.lanes else (rank, workers)
            left = len(range(steps.start, min(steps.stop, recipe.until or steps.stop), steps.step))
            for some in deal.batch_iterators(*consumer, step)[0]:
                some = some._replace(batches=some.batches[:left])
                steps, left = steps[len(some.batches) :], left - len(some.batches)
                yield _plain(records, some, cycles)
                if not left:
                    break

    def _deal(
        self, position: Position, rank: int = 0, recipe: Recipe | None = None
    ) -> tuple[Deal, SelectedRecords, int, Ints | None] | None:
        """The deal with a rank's next batch, its records, the batch's step in it, and what to add to repeats."""
        phase_plan = self._phase_plan(position, position.legs[0].ranks, recipe)
        if isinstance(phase_plan, EpochsPlan):
            found = phase_plan.deal(position.epoch, position.legs, position.round_start)
            return found and (*found, position.legs[-1].steps, None)
        assert isinstance(phase_plan, StepsPlan)
        legs = phase_plan.legs_in(position.legs, rank)
        start = phase_plan.start_at(steps_of(legs), position.round_start)
        current, legs = phase_plan.round(start).round, divided(legs, start.step)[1]
        return current.deal(legs), current.records, legs[-1].steps, phase_plan.first_cycles(start)

    def _phase_plan(self, position: Position, ranks: int, recipe: Recipe | None = None) -> PhasePlan:
        """The plan of the position's present phase."""
        recipe = recipe or self.timeline.recipe(position)
        key = position.phases, recipe, recipe.until and (position.epoch, recipe.settings.lanes or ranks)
        if key not in self._phase_plans:
            phase_plan = self._new_phase_plan(recipe, self._phase_start(position.phases), position.epoch, ranks)
            self._phase_plans = {**dict(list(self._phase_plans.items())[1 - _PHASES_KEPT :]), key: phase_plan}
        return self._phase_plans[key]

    def _new_phase_plan(self, recipe: Recipe, phase_start: PhaseStart, epoch: int, ranks: int) -> PhasePlan:
        if recipe.until is None:
            return EpochsPlan(self._orders, recipe, phase_start)
        if epoch != phase_start.epoch:
            phase_start = PhaseStart(phase_start.undelivered, epoch, round_starts=phase_start.round_starts)
        return StepsPlan(self._orders, recipe, phase_start, ranks)

    def _phase_start(self, phases: tuple[Phase, ...]) -> PhaseStart:
        """Where these phases leave the stream. Each is followed from the last that is known."""
        known = next((count for count in range(len(phases), 0, -1) if phases[:count] in self._phase_starts), 0)
        phase_start = self._phase_starts[phases[:known]] if known else PhaseStart()
        for count, phase in enumerate(phases[known:], known):
            ranks = phase.legs[0].ranks if phase.legs else 1
            phase_start = self._phase_plan(Position(phase.epoch, phases=phases[:count]), ranks, phase.recipe).end(phase)
            self._phase_starts = {
                **dict(list(self._phase_starts.items())[1 - _PHASES_KEPT :]),
                phases[: count + 1]: phase_start,
            }
        return phase_start

    def settled(self, position: Position) -> Position:
        """The position with all its phases and their `RoundStart`s filled in, so that resuming need not count them."""
        position = self.timeline.in_phases(replace(position, legs=taken(position.legs)))
        phases, legs, round_start = (
            position.phases,
            taken(position.legs),
            None if self.timeline.steps else position.round_start,
        )
        if any(phase.recipe.until and phase.round_start is None for phase in phases):
            round_starts = self._phase_start(phases).round_starts
            phases = tuple(replace(phase, round_start=found) for phase, found in zip(phases, round_starts, strict=True))
        phase_plan = self._phase_plan(position, legs[0].ranks) if legs else None
        if isinstance(phase_plan, StepsPlan):
            round_start = phase_plan.start_at(steps_of(phase_plan.legs_in(legs)), position.round_start)
        elif isinstance(phase_plan, EpochsPlan):
            round_start = phase_plan.round_start(position.epoch, legs[0].ranks, position.round_start)
        return replace(position, phases=phases, legs=legs, round_start=round_start)

    def resumed(self, position: Position, recipe: Recipe, finished: bool = False) -> Position:
        """Like `Timeline.resumed`, but a phase goes on if only its end has moved, and no round was fitted to either."""
        wanted = self.timeline.recipe(position)
        if position.legs and recipe.until and wanted.until and replace(wanted, until=recipe.until) == recipe:
            reached = position.steps < min(recipe.until, wanted.until)
            if reached and not any(self._is_fitted(position, one) for one in {recipe, wanted}):
                return position
        return self.timeline.resumed(position, recipe, finished)

    def _is_fitted(self, position: Position, recipe: Recipe) -> bool:
        phase_plan = self._phase_plan(position, position.legs[0].ranks, recipe)
        assert isinstance(phase_plan, StepsPlan)
        return phase_plan.round(
            phase_plan.start_at(steps_of(phase_plan.legs_in(position.legs)), position.round_start)
        ).end.shortened

    def at_epoch(self, position: Position, epoch: int, ranks: Callable[[], int]) -> Position:
        """Like `Timeline.at_epoch`. A later epoch of a mixture goes on where the position's own will stop."""
        if position.legs and epoch > position.epoch and position.version == VERSION:
            first = position.legs[0].ranks
            if not self.timeline.steps and isinstance(phase_plan := self._phase_plan(position, first), EpochsPlan):
                position = replace(
                    position, round_start=phase_plan.next_round_start(position.epoch, first, position.round_start)
                )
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
            arrays, last = [deal.batch_lists.counts], deal.ranks - 1
            for rank, step in ((0, 0), (last, max(0, deal.steps(last) - 1))):
                if step < deal.steps(rank):
                    first = _plain(records, next(deal.batch_iterators(rank, workers, step)[0]))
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
