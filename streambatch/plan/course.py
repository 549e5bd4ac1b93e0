"""One recipe's way through the sources, a round at a time, and where it leaves them for the next recipe.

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
from streambatch.plan.position import Legs, Mark, Phase, taken
from streambatch.plan.queues import Backlog, Joined, Queue, QueuePart
from streambatch.plan.recipe import Recipe
from streambatch.plan.rest import Delivered, LeftPieces, carried_over
from streambatch.plan.selected import Batches, SelectedRecords, Spans

_ITEMS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Standing:
    """Where some phases have left the stream.

    Attributes:
        backlogs: What each source has yet to deliver, by its `Member.number`.
        delivered: About how many records this epoch has had.
        marks: The mark of each of the phases.
    """

    backlogs: Mapping[int, Backlog] = field(default_factory=dict)
    epoch: int = 0
    step: int = 0
    delivered: int = 0
    finished: bool = False
    marks: tuple[Mark | None, ...] = ()


class Round:
    """`dealer` makes its first deal from `number`, which also seeds it."""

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

    def rest(self, legs: Legs, queues: Mapping[int, Queue], counts: Mapping[int, int]) -> dict[int, list[QueuePart]]:
        """What these legs have left of the records that it took from each queue, with any that were to be dropped."""
        delivered = Delivered(self.records, self._items(taken(legs)))
        return {member: delivered.rest(queue.head(counts[member])) for member, queue in queues.items()}

    def _items(self, legs: Legs) -> Iterator[Ints]:
        """The items of the steps taken. Those of many consumers come together, as each may have only a few."""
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


class Course(ABC):
    """Plans the phase that starts at `cursor`. Its queues and counts are kept by a member's index in the recipe."""

    def __init__(self, orders: Orders, recipe: Recipe, cursor: Standing) -> None:
        self.recipe, self.settings, self.cursor = recipe, recipe.settings, cursor
        self._orders, self._firsts = orders, recipe.firsts
        carried: list[Pieces] = []
        self._backlogs = [self._taken_over(index, carried) for index in range(len(recipe.members))]
        self.records = orders.selected(recipe, Pieces.joined(carried))

    def _taken_over(self, index: int, carried: list[Pieces]) -> Backlog:
        """A member's backlog in this recipe's places. Appended records join the cycle that is under way."""
        member, first = self.recipe.members[index], self._firsts[index]
        before = self.cursor.backlogs.get(member.number)
        if before is None:
            return Backlog((), 0, member.records, first)
        free = self._firsts[-1] + sum(len(pieces.places) for pieces in carried)
        is_drawn = index in self.recipe.drawn
        parts = list(carried_over(before.parts, first - before.first, self.settings, is_drawn, free))
        carried += [part.order.pieces for part in parts if is_drawn and isinstance(part.order, LeftPieces)]
        if member.records > before.records and before.cycle:
            appended = self._orders.of(self.recipe, index, before.records)
            parts.append(QueuePart(appended, 0, appended.records, before.cycle - 1))
        return Backlog(tuple(parts), before.cycle, member.records, first)

    @cached_property
    def queues(self) -> dict[int, Queue]:
        """The queues of the members that are drawn on, as they are at the start."""
        recipe, backlogs = self.recipe, self._backlogs
        return {i: Queue.of(backlogs[i].parts, self._orders.of(recipe, i), backlogs[i].cycle) for i in recipe.drawn}

    @abstractmethod
    def end(self, phase: Phase) -> Standing:
        """Where this course leaves the stream if it stops as `phase` says."""

    def _spans(self, queues: Mapping[int, Queue], counts: Mapping[int, int]) -> Spans:
        """Each member's order and offsets for taking so many records from its queue."""
        spans: Spans = []
        for index, queue in queues.items():
            if queue.parts and counts[index]:
                parts = [part._replace(cycle=part.cycle - queue.cycle) for part in queue.head(counts[index])]
                joined = Joined(parts, queue.order, queue.rest_of_cycle)
                spans.append((joined, joined.span))
            else:
                spans.append((queue.order, (queue.offset, queue.offset + counts[index])))
        return spans

    def _single_round(
        self,
        queues: Mapping[int, Queue],
        counts: Mapping[int, int],
        number: int,
        step: int,
        spans: Spans | None = None,
        batches: int | None = None,
    ) -> Round:
        """A round that starts at `step`. Unless `batches` says more, it has as many as its records happen to make."""
        spans = spans or [(order, span) for order, span in self._spans(queues, counts) if span[0] < span[1]]
        records = self.records.with_only(spans, batches)
        return Round(records, self.settings.size.from_step(step).dealer(records), number)

    def _cursor_after(
        self,
        phase: Phase,
        queues: Mapping[int, Queue],
        left: Mapping[int, Sequence[QueuePart]],
        mark: Mark | None = None,
    ) -> Standing:
        """`queues` are those after the last round, of which `left` was not delivered."""
        backlogs = {
            member.number: queues[i].backlog(left.get(i, ()), self._firsts[i]) if i in queues else self._backlogs[i]
            for i, member in enumerate(self.recipe.members)
        }
        step = phase.steps + (self.cursor.step if phase.epoch == self.cursor.epoch else 0)
        finished = phase.finished or (self.cursor.finished and phase.epoch == self.cursor.epoch)
        return Standing(backlogs, phase.epoch, step, 0, finished, (*self.cursor.marks, mark))


def advanced(queues: Mapping[int, Queue], counts: Mapping[int, int]) -> dict[int, Queue]:
    return {index: queue.after(counts[index]) for index, queue in queues.items()}
