"""The plan of a stream with `steps=`: one round after another, each planned when it is reached.

A round ends where a source's cycle does, so that no record is repeated before all have come, and where the recipe does,
so that its weights hold exactly. Its size is limited, so that planning it takes no longer for more data.
"""

import math
from bisect import bisect_right, insort
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from streambatch.core.columns import Ints
from streambatch.plan import draw
from streambatch.plan.batches_by_buffer import UnevenError
from streambatch.plan.dealer import Dealer
from streambatch.plan.known_steps import KnownSteps, StepsOfRecords, StepsOfTokens
from streambatch.plan.length_sums import DrawnSums
from streambatch.plan.mixing import divide, record_weights
from streambatch.plan.orders import Orders
from streambatch.plan.paged import PagedOrder, make_room_for_appends
from streambatch.plan.phase_plan import PhasePlan, PhaseStart, Round, advanced
from streambatch.plan.pieces import Pieces
from streambatch.plan.position import Leg, Legs, Phase, RoundStart, divided, steps_of
from streambatch.plan.queues import SourceQueue
from streambatch.plan.recipe import Recipe
from streambatch.plan.round_limits import RoundLimits

MOST_RECORDS = 1 << 23
"""In a round, unless one step needs more."""

_TRIES_TO_FIT = 12
_TRIES_TO_EVEN = 32
_ROUNDS_KEPT = 3


class RoundWithBounds(NamedTuple):
    """A round, with where it starts and where the next does."""

    round: Round
    start: RoundStart
    end: RoundStart


class StepsPlan(PhasePlan):
    """Rounds are planned for a number of ranks. With `lanes` that is 1, so a step here is one batch."""

    def __init__(self, orders: Orders, recipe: Recipe, phase_start: PhaseStart, ranks: int) -> None:
        super().__init__(orders, recipe, phase_start)
        assert recipe.mixture is not None
        assert recipe.until is not None
        self._ranks = 1 if self.settings.lanes else ranks
        self._steps = math.inf if self.settings.lanes else recipe.until - phase_start.step
        weights = record_weights(recipe.mixture, self.records.mean_length)
        self._weights = [max(1, int(weight / max(weights) * 2**53)) for weight in weights]
        self._batches_per_split = 1000 if self.settings.size.fills_batches else 50
        self._starts = [RoundStart()]
        self._kept: dict[RoundStart, RoundWithBounds] = {}

    def legs_in(self, legs: Legs, rank: int = 0) -> Legs:
        """The phase's legs as its rounds count them, up to a rank's next batch."""
        return (Leg(1, 1, rank + sum(leg.ranks * leg.steps for leg in legs)),) if self.settings.lanes else legs

    def start_at(self, step: int, hint: RoundStart | None = None) -> RoundStart:
        """The start of the round that has this step. It is found by going on from the nearest that is known."""
        if hint:
            self._note(hint)
        if known := self._known:
            if self._start_before(step).step < (skipped := step - step % known.most):
                self._note(RoundStart(skipped, known.records_in(skipped)))
        elif whole := self._whole_cycle:
            cycles = int(min(step, self._steps)) // whole.end.step
            self._note(RoundStart(cycles * whole.end.step, cycles * whole.end.drawn))
        start = self._start_before(step)
        while start.step < step and (end := self._known_end(start) or self.round(start).end).step <= step:
            self._note(start := end)
        return start

    def _start_before(self, step: int) -> RoundStart:
        return self._starts[bisect_right(self._starts, step, key=lambda start: start.step) - 1]

    def _note(self, start: RoundStart) -> None:
        if self._start_before(start.step).step != start.step:
            insort(self._starts, start)

    def round(self, start: RoundStart) -> RoundWithBounds:
        if start not in self._kept:
            if end := self._known_end(start):
                batches = (end.step - start.step) * self._ranks
                found = RoundWithBounds(self._round_of(start, end.drawn - start.drawn, batches), start, end)
            elif self._known:  # the last steps of the recipe, which are fewer than are known together
                found = self._counted(start._replace(shortened=True))._replace(start=start)
            else:
                found = self._as_epoch(start) or self._counted(start)
            self._kept = {**dict(list(self._kept.items())[1 - _ROUNDS_KEPT :]), start: found}
        return self._kept[start]

    def first_cycles(self, start: RoundStart) -> Ints:
        """The cycle that each source is in at the start of a round."""
        queues = self._queues_at(start.drawn)
        return np.array([queues[index].cycle if index in queues else 0 for index in range(len(self.recipe.sources))])

    def end(self, phase: Phase) -> PhaseStart:
        legs = self.legs_in(phase.legs)
        start = self.start_at(steps_of(legs), phase.round_start)
        queues = self._queues_at(start.drawn)
        if start.step == steps_of(legs):
            return self._next_phase_start(phase, queues, {}, start)
        current, _, end = self.round(start)
        counts = self._counts(start.drawn, end.drawn)
        left = current.rest(divided(legs, start.step)[1], queues, counts)
        return self._next_phase_start(phase, advanced(queues, counts), left, start)

    # Which records a round takes

    def _counts(self, start: int, stop: int) -> dict[int, int]:
        """How many of the phase's records from `start` to `stop` come from each source."""
        pairs = zip(self.queues, divide(start, self._weights), divide(stop, self._weights), strict=True)
        return {index: after - before for index, before, after in pairs}

    @cached_property
    def _limits(self) -> RoundLimits:
        return RoundLimits(self.records, list(self.queues.values()), self._weights, self._ranks, MOST_RECORDS)

    def _queues_at(self, drawn: int) -> dict[int, SourceQueue]:
        return advanced(self.queues, self._counts(0, drawn))

    def _round_of(self, start: RoundStart, records: int, batches: int | None = None) -> Round:
        number = draw.derive((self.phase_start.epoch, self.phase_start.step, start.step))
        queues, counts = self._queues_at(start.drawn), self._counts(start.drawn, start.drawn + records)
        make_room_for_appends(queues.values(), self.records.length_columns)
        return self._single_round(queues, counts, number, self.phase_start.step + start.step, batches=batches)

    # Steps whose records are known without counting batches

    @cached_property
    def _known(self) -> KnownSteps | None:
        size = self.settings.size
        if sizes := size.from_step(self.phase_start.step).step_sizes(self.settings):
            return StepsOfRecords(sizes, self._ranks, MOST_RECORDS)
        pack, added = size.packing, size.added_length
        if pack is None or not pack.cut or pack.rows * pack.length == 1:  # one token cannot be split to fill a step
            return None
        sums = DrawnSums(self.records, self.queues.values(), partial(divide, weights=self._weights), added=added)
        longest = max(1, int(self.settings.length_fields[0].longest)) + added
        positions = self._ranks * pack.rows * pack.length
        known = StepsOfTokens(sums, positions, longest, min(4 * self._limits.most_records, MOST_RECORDS))
        # A cycle may end anywhere in the steps that go together. That is worth it only where counting would be slow.
        is_huge = any(isinstance(queue.order, PagedOrder) for queue in self.queues.values())
        is_open_at_once = known.records_together <= min(self._limits.records_in_memory, MOST_RECORDS)
        return known if known.together == 1 or (is_huge and is_open_at_once) else None

    def _known_end(self, start: RoundStart) -> RoundStart | None:
        """Where a round ends, if that needs no counting.

        A round has whole steps. If a cycle ends within a step, that step is a round by itself, along with the steps
        that `KnownSteps.together` ties to it.
        """
        known, steps = self._known, max(self._steps, start.step + 1)  # a state at the very end names one more step
        if known is None or start.step + known.together > steps:
            return None
        most, step = start.drawn + self._limits.records_after(start.drawn), (start.step // known.most + 1) * known.most
        if known.records_in(step) > most:
            step = max(known.steps_within(most), start.step + known.together)
        if shortened := step > steps:
            step = int(steps) // known.together * known.together
        return RoundStart(step, known.records_in(step), start.shortened or shortened)

    # A lone small source goes round in plain epochs. All have as many steps, so thousands can be passed over at once.

    @cached_property
    def _whole_cycle(self) -> RoundWithBounds | None:
        """The phase's first round as a plain epoch, if it can be one."""
        queue, settings, ranks = next(iter(self.queues.values())), self.settings, self._ranks
        size = queue.order.records
        if len(self.recipe.sources) > 1 or queue.begun or settings.drop_last or size > MOST_RECORDS // 32:
            return None
        records = self._orders.selected(replace(self.recipe, mixture=None, until=None), Pieces())
        dealer = settings.size.dealer(records)
        assert isinstance(dealer, Dealer)
        try:
            batches, steps = dealer.count(0, ranks), dealer(0, ranks).steps(0)
        except UnevenError:
            return None
        splits_too_many = (steps * ranks - batches) * self._batches_per_split > batches
        if batches <= ranks or (settings.size.fills_batches and splits_too_many):
            return None
        return RoundWithBounds(Round(records, dealer, queue.cycle), RoundStart(), RoundStart(steps, size))

    def _as_epoch(self, start: RoundStart) -> RoundWithBounds | None:
        if self._whole_cycle is None:
            return None
        first, _, whole = self._whole_cycle
        if start.step + whole.step > self._steps:
            last = self._counted(start)
            return last._replace(end=last.end._replace(shortened=True))
        current = Round(first.records, first.dealer, first.number + start.drawn // whole.drawn)
        return RoundWithBounds(current, start, RoundStart(start.step + whole.step, start.drawn + whole.drawn))

    # Sizes whose batches must be counted

    def _counted(self, start: RoundStart) -> RoundWithBounds:
        """A round whose batches are counted.

        Its last step is filled by splitting batches. If that would split too many, the round takes fewer records and
        leaves that step to the next.
        """
        ranks, steps_left = self._ranks, self._steps - start.step
        records = self._limits.records_after(start.drawn)
        current, batches = self._count(start, records)
        if self.settings.drop_last:  # its batches must stay whole, so those of an incomplete step are dropped
            while batches < ranks:
                records = self._more(records)
                current, batches = self._count(start, records)
            return RoundWithBounds(
                current, start, RoundStart(start.step + batches // ranks, start.drawn + records, start.shortened)
            )

        shortened = batches > steps_left * ranks
        if shortened or batches <= ranks or -batches % ranks * self._batches_per_split > batches:
            steps = int(min(steps_left, max(1, batches // ranks)))
            records = self._records_for(steps * ranks, start, records, batches)
            current, batches = self._count(start, records)
        tried: list[int] = []
        while not self._can_fill_last_step(current, records, batches):
            tried.append(batches)
            self._refuse_if_never_even(tried)
            records += 1
            current, batches = self._count(start, records)
        end = RoundStart(start.step - (-batches // ranks), start.drawn + records, start.shortened or shortened)
        return RoundWithBounds(current, start, end)

    def _count(self, start: RoundStart, records: int) -> tuple[Round, int]:
        current = self._round_of(start, records)
        assert isinstance(current.dealer, Dealer)
        return current, current.dealer.count(current.number, self._ranks)

    def _more(self, records: int) -> int:
        if records >= MOST_RECORDS:
            raise ValueError(
                f"with drop_last=True, {records:,} records do not fill a batch on each of {self._ranks} rank(s); use "
                "a larger buffer_size, wider buckets or drop_last=False"
            )
        return 2 * records

    def _records_for(self, wanted: int, start: RoundStart, records: int, batches: int) -> int:
        """About the most records that make at most `wanted` batches, given that `records` make `batches`."""
        low, high = 0 if self.settings.splits else wanted, MOST_RECORDS + wanted  # `low` fits, and `high` does not
        for _ in range(_TRIES_TO_FIT):
            low, high = (max(low, records), high) if batches <= wanted else (low, records)
            # A round of one step goes on until its batches are full, as nothing else may ever fill them.
            is_near = wanted > self._ranks and 0 <= (wanted - batches) * self._batches_per_split * 2 <= wanted
            if is_near or high - low <= 1 + low // 1000:
                break
            guess = records * (2 * wanted - 1) // max(1, 2 * batches - 1)
            records = guess if low < guess < high else min((low + high) // 2, 2 * low + 1)
            batches = self._count(start, records)[1]
        return max(low, records if batches <= wanted else 1)

    def _refuse_if_never_even(self, batches: list[int]) -> None:
        """End the search for a number of records that fills the last step, where it would go on for ever.

        `batches` are the counts so far, each with one more record. The case is rows of one token, which cannot be
        halved, and records that all add whole steps.
        """
        added = np.diff(batches).tolist()
        if len(added) >= _TRIES_TO_EVEN and all(added) and batches[-1] % math.gcd(self._ranks, *added):
            raise ValueError(
                f"what is left cannot be split into the same number of batches on {self._ranks} ranks, as every batch "
                "is one full row of one record; pass rows=2 or more to Pack, with which the state loads too"
            )

    def _can_fill_last_step(self, current: Round, records: int, batches: int) -> bool:
        missing = -batches % self._ranks
        if not missing or records >= batches + missing:
            return True
        try:
            current.deal((Leg(self._ranks, 1, 0),))
        except UnevenError:
            return False
        return True
