"""What the plans of all phases have in common: taking over the sources, planning rounds, and handing the rest on.

A *round* is some records from the head of each source's queue, which are put into buffers, cut into batches and dealt
as a whole. An epoch is one round, and so is what a change leaves of it. A stream with `steps=` has many.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Ints
from streambatch.plan.deal import Deal
from streambatch.plan.orders import Orders
from streambatch.plan.pieces import Pieces
from streambatch.plan.position import Legs, Phase, RoundStart, taken
from streambatch.plan.queues import JoinedParts, QueuePart, SourceQueue, UndeliveredRecords
from streambatch.plan.recipe import Recipe
from streambatch.plan.rest import Delivered, LeftPieces, carried_over
from streambatch.plan.selected import Batches, OrderRanges, SelectedRecords

_ITEMS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class PhaseStart:
    """Where the earlier phases have left the stream, and so where the next starts.

    Attributes:
        undelivered: What each source has yet to deliver, by its `RecipeSource.number`.
        delivered: About how many records this epoch has had.
        round_starts: For each earlier phase, where its last round started.
    """

    undelivered: Mapping[int, UndeliveredRecords] = field(default_factory=dict)
    epoch: int = 0
    step: int = 0
    delivered: int = 0
    finished: bool = False
    round_starts: tuple[RoundStart | None, ...] = ()


class Round:
    """Some records, and how to deal them. `dealer` is given `number` in place of an epoch, and seeds with it."""

    def __init__(self, records: SelectedRecords, dealer: Callable[[int, int], Deal], number: int) -> None:
        self.records, self.dealer, self.number = records, dealer, number
        self._latest: tuple[object, Deal] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None}

    def deal(self, legs: Legs) -> Deal:
        """The deal for the last of the legs that were taken in this round."""
        key = legs[:-1], legs[-1].ranks
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._deals(legs)[-1]
        return self._latest[1]

    def _deals(self, legs: Legs) -> list[Deal]:
        deals = [self.dealer(self.number, legs[0].ranks)]
        for leg, following in pairwise(legs):
            deals.append(deals[-1].after(leg.workers, leg.steps, following.ranks))
        return deals

    def rest(
        self, legs: Legs, queues: Mapping[int, SourceQueue], counts: Mapping[int, int]
    ) -> dict[int, list[QueuePart]]:
        """What these legs have left of the records that it took from each queue, with any that were to be dropped."""
        delivered = Delivered(self.records, self._items(taken(legs)))
        return {index: delivered.rest(queue.head(counts[index])) for index, queue in queues.items()}

    def _items(self, legs: Legs) -> Iterator[Ints]:
        """The items of the steps taken, in large arrays: there may be many consumers with only a few each."""
        waiting: Batches = []
        count = 0
        for leg, deal in zip(legs, self._deals(legs) if legs else [], strict=True):
            for batches in deal.delivered(leg.workers, leg.steps):
                waiting += batches
                if (count := count + sum(map(len, batches))) >= _ITEMS_AT_ONCE:
                    yield np.concatenate(waiting)
                    waiting, count = [], 0
        if waiting:
            yield np.concatenate(waiting)


class PhasePlan(ABC):
    """Plans the phase that starts at `phase_start`. Queues and counts are keyed by a source's index in the recipe."""

    def __init__(self, orders: Orders, recipe: Recipe, phase_start: PhaseStart) -> None:
        self.recipe, self.settings, self.phase_start = recipe, recipe.settings, phase_start
        self._orders, self._firsts = orders, recipe.firsts
        carried: list[Pieces] = []
        self._undelivered = [self._taken_over(index, carried) for index in range(len(recipe.sources))]
        self.records = orders.selected(recipe, Pieces.joined(carried))

    def _taken_over(self, index: int, carried: list[Pieces]) -> UndeliveredRecords:
        """What a source has yet to deliver, in this recipe's places. Appended records join the cycle under way."""
        source, first = self.recipe.sources[index], self._firsts[index]
        before = self.phase_start.undelivered.get(source.number)
        if before is None:
            return UndeliveredRecords((), 0, source.records, first)
        free = self._firsts[-1] + sum(len(pieces.places) for pieces in carried)
        is_drawn = index in self.recipe.drawn_sources
        parts = list(carried_over(before.parts, first - before.first, self.settings, is_drawn, free))
        carried += [part.order.pieces for part in parts if is_drawn and isinstance(part.order, LeftPieces)]
        if source.records > before.records and before.cycle:
            appended = self._orders.of(self.recipe, index, before.records)
            parts.append(QueuePart(appended, 0, appended.records, before.cycle - 1))
        return UndeliveredRecords(tuple(parts), before.cycle, source.records, first)

    @cached_property
    def queues(self) -> dict[int, SourceQueue]:
        """The queues of the sources that are drawn on, as they are at the start."""
        recipe, undelivered = self.recipe, self._undelivered
        return {
            i: SourceQueue.of(undelivered[i].parts, self._orders.of(recipe, i), undelivered[i].cycle)
            for i in recipe.drawn_sources
        }

    @abstractmethod
    def end(self, phase: Phase) -> PhaseStart:
        """Where the next phase starts if this one stops as `phase` says."""

    def _ranges(self, queues: Mapping[int, SourceQueue], counts: Mapping[int, int]) -> OrderRanges:
        """Each source's order and offsets for taking so many records from its queue."""
        ranges: OrderRanges = []
        for index, queue in queues.items():
            if queue.parts and counts[index]:
                parts = [part._replace(cycle=part.cycle - queue.cycle) for part in queue.head(counts[index])]
                joined = JoinedParts(parts, queue.order, queue.rest_of_cycle)
                ranges.append((joined, joined.offset_range))
            else:
                ranges.append((queue.order, (queue.offset, queue.offset + counts[index])))
        return ranges

    def _single_round(
        self,
        queues: Mapping[int, SourceQueue],
        counts: Mapping[int, int],
        number: int,
        step: int,
        ranges: OrderRanges | None = None,
        batches: int | None = None,
    ) -> Round:
        """A round that starts at `step`. Unless `batches` says more, it has as many as its records happen to make."""
        ranges = ranges or [
            (order, offset_range)
            for order, offset_range in self._ranges(queues, counts)
            if offset_range[0] < offset_range[1]
        ]
        records = self.records.with_only(ranges, batches)
        return Round(records, self.settings.size.from_step(step).dealer(records), number)

    def _next_phase_start(
        self,
        phase: Phase,
        queues: Mapping[int, SourceQueue],
        left: Mapping[int, Sequence[QueuePart]],
        round_start: RoundStart | None = None,
    ) -> PhaseStart:
        """`queues` are those after the last round, of which `left` was not delivered."""
        undelivered = {
            source.number: queues[i].undelivered(left.get(i, ()), self._firsts[i])
            if i in queues
            else self._undelivered[i]
            for i, source in enumerate(self.recipe.sources)
        }
        step = phase.steps + (self.phase_start.step if phase.epoch == self.phase_start.epoch else 0)
        finished = phase.finished or (self.phase_start.finished and phase.epoch == self.phase_start.epoch)
        return PhaseStart(undelivered, phase.epoch, step, 0, finished, (*self.phase_start.round_starts, round_start))


def advanced(queues: Mapping[int, SourceQueue], counts: Mapping[int, int]) -> dict[int, SourceQueue]:
    return {index: queue.after(counts[index]) for index, queue in queues.items()}
