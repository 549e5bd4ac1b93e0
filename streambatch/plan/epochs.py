"""The course of a stream without `steps=`: a round for each epoch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from streambatch.core.shared_array import SharedArray
from streambatch.plan.course import Course, Round, Standing, advanced
from streambatch.plan.deal import Deal
from streambatch.plan.dealer import Dealer
from streambatch.plan.equal_tokens import EqualTokens
from streambatch.plan.groups import UnevenError
from streambatch.plan.mixing import ByLength, divide, quotas_of, shares_of_records
from streambatch.plan.orders import Orders
from streambatch.plan.position import Legs, Phase
from streambatch.plan.queues import Joined, Queue
from streambatch.plan.recipe import Recipe
from streambatch.plan.selected import Spans

_RECORDS_COUNTED_BACK = 1 << 25
_EPOCHS_COUNTED_BACK = 1024


class Epochs(Course):
    """If the phase starts within an epoch, its first round is the rest of that, and whole epochs follow."""

    def __init__(self, orders: Orders, recipe: Recipe, cursor: Standing) -> None:
        super().__init__(orders, recipe, cursor)
        self._first_whole = cursor.epoch + (cursor.step > 0 or cursor.finished)
        self._latest: tuple[int, Round] | None = None
        self._rest_size, self._settle_every = 0, 1
        self._starts: dict[int, int] = {}
        self._by_tokens: EqualTokens | None = None
        if mixture := recipe.mixture:
            if cursor.step and not cursor.finished:
                self._rest_size = max(0, mixture.epoch_size - cursor.delivered)
            if self.settings.version > 1 and self.settings.size.step_sizes(self.settings) is None:
                self._settle_every = min(max(_RECORDS_COUNTED_BACK // mixture.epoch_size, 1), _EPOCHS_COUNTED_BACK)
            self._divide = self._divider()
            self._by_tokens = EqualTokens.of(self.records, self.queues, self._divide, self._rest_size)
            self.records = self.records.with_epochs(self._spans_of_whole)

    def _divider(self) -> Callable[[int], list[int]]:
        """A function that says how many of the phase's first so many records come from each source."""
        mixture, queues = self.recipe.mixture, self.queues.values()
        assert mixture is not None
        if mixture.by_length and not any(queue.parts or queue.offset for queue in queues):
            lengths = self.records.length_columns[0]
            assert isinstance(lengths, SharedArray)
            return ByLength(mixture, [queue.order for queue in queues], lengths).offsets
        self._quotas = quotas_of(shares_of_records(mixture, self.records.mean_length), mixture.epoch_size)
        return self._by_quotas

    def _by_quotas(self, records: int) -> list[int]:
        return divide(records, self._quotas)

    @cached_property
    def _dealer(self) -> Callable[[int, int], Deal]:
        return self.settings.size.dealer(self.records)

    def _draw(self, epoch: int) -> tuple[dict[int, Queue], dict[int, int]]:
        """The queues at the start of this phase's round in an epoch, and how many records it takes from each."""
        if self.recipe.mixture:
            number = epoch - self._first_whole
            return self._between(self._start_of(number) if number >= 0 else 0, self._start_of(number + 1))
        if epoch >= self._first_whole:  # a plain epoch is the cycle of that number, whatever came before
            queues = {index: Queue.of((), queue.order, epoch) for index, queue in self.queues.items()}
            return queues, {index: queue.order.records for index, queue in queues.items()}
        # A source that has not started yet is delivered whole.
        counts = {i: q.begun or (0 if q.offset else q.order.records) for i, q in self.queues.items()}
        return self.queues, dict.fromkeys(counts, 0) if self.cursor.finished else counts

    def _between(self, start: int, stop: int) -> tuple[dict[int, Queue], dict[int, int]]:
        """Like `_draw`, for a mixture's records from `start` to `stop` in this phase."""
        before, after = (dict(zip(self.queues, self._divide(drawn), strict=True)) for drawn in (start, stop))
        return advanced(self.queues, before), {index: after[index] - before[index] for index in before}

    def _usual_start(self, number: int) -> int:
        assert self.recipe.mixture is not None
        return self._rest_size + number * self.recipe.mixture.epoch_size

    def _spans_of_whole(self, number: int) -> Spans:
        return self._spans(*self._between(self._usual_start(number), self._usual_start(number + 1)))

    def _start_of(self, number: int) -> int:
        """Where the phase's `number`-th whole epoch of a mixture starts.

        An epoch whose records do not make as many batches as the others' ends a little early or late, and the next
        makes up for it. To learn that, the epochs before must be counted, so every so many start in the usual place.
        """
        if self._by_tokens:
            return self._by_tokens.start_of(number)
        settled = number - number % self._settle_every
        self._starts[settled] = self._usual_start(settled)
        known = next(earlier for earlier in range(number, settled - 1, -1) if earlier in self._starts)
        for earlier in range(known, number):
            self._starts[earlier + 1] = self._stop_of(earlier, self._starts[earlier])
        return self._starts[number]

    def _stop_of(self, number: int, start: int) -> int:
        dealer, stop = self._dealer, self._usual_start(number + 1)
        assert isinstance(dealer, Dealer)
        target, latest = dealer.target(1), self._usual_start(number + 2) - 1
        while start + 1 < stop < latest:
            batches = self._fitted(start, stop, None).count(number, 1)
            if batches >= target if dealer.batches_stay_whole else batches <= target:
                break
            fitting = (stop - start) * target // batches if batches > target else (stop - start) * 33 // 32 + 1
            stop = min(start + max(fitting, 1), latest)
        return stop

    def _fitted(self, start: int, stop: int, batches: int | None) -> Dealer:
        records = self.records.with_only(self._spans(*self._between(start, stop)), batches)
        dealer = self.settings.size.dealer(records)
        assert isinstance(dealer, Dealer)
        return dealer

    def _fitted_deal(self, number: int, ranks: int) -> Deal:
        assert isinstance(self._dealer, Dealer)
        start, stop = self._start_of(number), self._start_of(number + 1)
        target = self._by_tokens.batches if self._by_tokens else self._dealer.target(ranks)
        try:
            return self._fitted(start, stop, target)(number, ranks)
        except UnevenError:  # a batch that is one row of a long record cannot be split
            return self._fitted(start, stop, None)(number, ranks)

    def round(self, epoch: int) -> Round | None:
        """None if an earlier phase has left nothing of the epoch."""
        if self._latest is None or self._latest[0] != epoch:
            if epoch >= self._first_whole:
                number = epoch - self._first_whole if self.recipe.mixture else epoch
                dealer = self._fitted_deal if self._by_tokens or self._settle_every > 1 else self._dealer
                self._latest = epoch, Round(self.records, dealer, number)
            else:
                queues, counts = self._draw(epoch)
                if not any(counts.values()):
                    return None
                spans = None if self.recipe.mixture or self.settings.shuffle else self._one_after_another(counts)
                self._latest = epoch, self._single_round(queues, counts, epoch, self.cursor.step, spans)
        return self._latest[1]

    def _one_after_another(self, counts: Mapping[int, int]) -> Spans:
        """In stored order, the sources of a plain epoch are not interleaved."""
        queues = self.queues.items()
        parts = [part._replace(cycle=part.cycle - q.cycle) for index, q in queues for part in q.head(counts[index])]
        joined = Joined(parts, max((queue.order for _, queue in queues), key=lambda order: order.records), 0)
        return [(joined, joined.span)]

    def deal(self, epoch: int, legs: Legs) -> Deal | None:
        """The deal for the last of the phase's legs in an epoch."""
        current, ranks = self.round(epoch), legs[-1].ranks
        if current is None:
            return None
        is_fresh, records = epoch >= self._first_whole and len(legs) == 1, current.records.epoch_size
        try:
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
        return deal

    def end(self, phase: Phase) -> Standing:
        queues, counts = self._draw(phase.epoch)
        before = self.cursor.delivered if phase.epoch == self.cursor.epoch else 0
        if phase.finished:
            return self._cursor_after(phase, advanced(queues, counts), {})
        current = self.round(phase.epoch) if phase.steps else None
        if current is None:
            return replace(self._cursor_after(phase, queues, {}), delivered=before)
        left = current.rest(phase.legs, queues, counts)
        delivered = sum(counts.values()) - sum(part.records for parts in left.values() for part in parts)
        return replace(self._cursor_after(phase, advanced(queues, counts), left), delivered=before + max(0, delivered))
