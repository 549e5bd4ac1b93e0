"""The plan of a stream without `steps=`: a round for each epoch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from streambatch.plan.batches_by_buffer import UnevenError
from streambatch.plan.deal import Deal
from streambatch.plan.mixed_epochs import MixedEpochs, mixed_epochs_class
from streambatch.plan.orders import Orders
from streambatch.plan.phase_plan import PhasePlan, PhaseStart, Round, advanced
from streambatch.plan.position import Legs, Phase, RoundStart, ranks_before, ranks_in
from streambatch.plan.queues import JoinedParts, SourceQueue
from streambatch.plan.recipe import Recipe
from streambatch.plan.selected import OrderRanges, SelectedRecords


class EpochsPlan(PhasePlan):
    """If the phase starts within an epoch, its first round is the rest of that, and whole epochs follow.

    Where an epoch of a weighted mixture stops may depend on the ranks that began it. So the position stores where its
    epoch starts and the ranks of the earlier epochs, as a `RoundStart`.
    """

    def __init__(self, orders: Orders, recipe: Recipe, phase_start: PhaseStart) -> None:
        super().__init__(orders, recipe, phase_start)
        self._first_whole = phase_start.epoch + (phase_start.step > 0 or phase_start.finished)
        self._latest: tuple[object, Round] | None = None
        self._starts: dict[tuple[int, int, RoundStart | None], int] = {}
        self._mixed: MixedEpochs | None = None
        if mixture := recipe.mixture:
            rest = (
                max(0, mixture.epoch_size - phase_start.delivered)
                if phase_start.step and not phase_start.finished
                else 0
            )
            self._mixed = mixed_epochs_class(self.settings)(self.records, self.queues, rest, self._ranges)
            self.records = self._mixed.records

    @cached_property
    def _dealer(self) -> Callable[[int, int], Deal]:
        return self.settings.size.dealer(self.records)

    def _start(self, epoch: int, ranks: int, round_start: RoundStart | None) -> int:
        """Where this phase's round in an epoch of a mixture starts."""
        assert self._mixed is not None
        if epoch < (first := self._first_whole):
            return 0
        if (key := (epoch, ranks, round_start)) not in self._starts:
            known = round_start and (round_start.step - first, round_start.drawn)
            earlier = round_start.epoch_ranks if round_start else ()
            self._starts[key] = self._mixed.start(epoch - first, lambda n: ranks_in(earlier, first + n, ranks), known)
        return self._starts[key]

    def _stop(self, epoch: int, ranks: int, round_start: RoundStart | None) -> int:
        assert self._mixed is not None
        if epoch < self._first_whole:
            return self._mixed.usual_start(0)
        return self._mixed.stop(epoch - self._first_whole, self._start(epoch, ranks, round_start), ranks)

    def round_start(self, epoch: int, ranks: int, known: RoundStart | None) -> RoundStart | None:
        """Where an epoch starts that was begun on so many ranks. Only a mixture needs to know."""
        if not self._mixed:
            return None
        epoch_ranks = ranks_before(known.epoch_ranks if known else (), epoch, ranks)
        return RoundStart(epoch, self._start(epoch, ranks, known), epoch_ranks=epoch_ranks)

    def next_round_start(self, epoch: int, ranks: int, known: RoundStart | None) -> RoundStart | None:
        """Where the epoch after it starts."""
        if not (start := self.round_start(epoch, ranks, known)):
            return None
        epoch_ranks = ranks_before(start.epoch_ranks, epoch + 1, ranks)
        return RoundStart(epoch + 1, self._stop(epoch, ranks, start), epoch_ranks=epoch_ranks)

    def _draw(
        self, epoch: int, ranks: int, round_start: RoundStart | None
    ) -> tuple[dict[int, SourceQueue], dict[int, int]]:
        """The queues at the start of this phase's round in an epoch, and how many records it takes from each."""
        if self._mixed:
            return self._mixed.draw(self._start(epoch, ranks, round_start), self._stop(epoch, ranks, round_start))
        if epoch >= self._first_whole:  # a plain epoch is the cycle of that number, whatever came before
            queues = {index: SourceQueue.of((), queue.order, epoch) for index, queue in self.queues.items()}
            return queues, {index: queue.order.records for index, queue in queues.items()}
        # A source that has not started yet is delivered whole.
        counts = {i: q.begun or (0 if q.offset else q.order.records) for i, q in self.queues.items()}
        return self.queues, dict.fromkeys(counts, 0) if self.phase_start.finished else counts

    def _round(self, epoch: int, ranks: int, round_start: RoundStart | None) -> Round | None:
        """This phase's round in an epoch, or None if an earlier phase has left nothing of that epoch."""
        key = epoch, self._mixed and (ranks, self._start(epoch, ranks, round_start))
        if self._latest is None or self._latest[0] != key:
            if epoch < self._first_whole:
                queues, counts = self._draw(epoch, ranks, round_start)
                if not any(counts.values()):
                    return None
                ranges = None if self._mixed or self.settings.shuffle else self._one_after_another(counts)
                current = self._single_round(queues, counts, epoch, self.phase_start.step, ranges)
            elif self._mixed:
                current = self._mixed.round(epoch - self._first_whole, self._start(epoch, ranks, round_start), ranks)
            else:
                current = Round(self.records, self._dealer, epoch)
            self._latest = key, current
        return self._latest[1]

    def _one_after_another(self, counts: Mapping[int, int]) -> OrderRanges:
        """In stored order, the sources of a plain epoch are not interleaved."""
        queues = self.queues.items()
        parts = [part._replace(cycle=part.cycle - q.cycle) for index, q in queues for part in q.head(counts[index])]
        joined = JoinedParts(parts, max((queue.order for _, queue in queues), key=lambda order: order.records), 0)
        return [(joined, joined.offset_range)]

    def deal(self, epoch: int, legs: Legs, round_start: RoundStart | None) -> tuple[Deal, SelectedRecords] | None:
        """The deal for the last of the phase's legs in an epoch, and its records."""
        is_fresh, ranks, records = (
            epoch >= self._first_whole and len(legs) == 1,
            legs[-1].ranks,
            self.records.epoch_size,
        )
        try:
            if (current := self._round(epoch, legs[0].ranks, round_start)) is None:
                return None
            deal = current.deal(legs)
        except UnevenError:
            what = f"{records:,} records" if is_fresh else f"what is left of epoch {epoch}"
            raise ValueError(
                f"{what} cannot be split into the same number of batches on {ranks} ranks; pass drop_last=True to "
                "leave out the last step, or even_steps=False to let ranks differ"
                + ("" if is_fresh else ". The state loads with either")
            ) from None
        if is_fresh and self.settings.drop_last and not deal.steps(0):
            raise ValueError(
                f"the epoch is empty: with drop_last=True, {records:,} records do not fill a batch on each of {ranks} "
                "rank(s); use a smaller batch_size or drop_last=False"
            )
        return deal, current.records

    def end(self, phase: Phase) -> PhaseStart:
        when = phase.epoch, phase.legs[0].ranks if phase.legs else 1, phase.round_start
        delivered = self.phase_start.delivered if phase.epoch == self.phase_start.epoch and not phase.finished else 0
        current = self._round(*when) if phase.steps and not phase.finished else None
        is_drawn = phase.finished or current is not None
        if self._mixed:
            after, left = self._mixed.left_at(self._stop(*when) if is_drawn else self._start(*when))
        else:
            queues, counts = self._draw(*when)
            after, left = advanced(queues, counts) if is_drawn else queues, {}
        if current:
            queues, counts = self._draw(*when)
            rest = current.rest(phase.legs, queues, counts)
            delivered += max(0, sum(counts.values()) - sum(part.records for parts in rest.values() for part in parts))
            left = {index: parts + left.get(index, []) for index, parts in rest.items()}
        return replace(self._next_phase_start(phase, after, left, phase.round_start), delivered=delivered)
