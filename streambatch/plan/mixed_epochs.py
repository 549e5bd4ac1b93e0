"""Where the epochs of a weighted mixture start and stop, so that all have the same number of batches."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from streambatch.core.shared_array import SharedArray
from streambatch.plan.deal import Deal, evened
from streambatch.plan.dealer import Dealer
from streambatch.plan.drawn_amount import DrawnAmount
from streambatch.plan.mixing import ByLength, divide, quotas_of, record_weights
from streambatch.plan.phase_plan import Round, advanced
from streambatch.plan.queues import QueuePart, SourceQueue
from streambatch.plan.rest import LeftPieces
from streambatch.plan.selected import OrderRanges, SelectedRecords
from streambatch.plan.settings import Settings

logger = logging.getLogger("streambatch")

_QUICK_EPOCHS, _QUICK_RECORDS = 100, 100_000_000
"""The batches of up to so many epochs and records can be counted within seconds."""

_MOST_TIMES_QUICK = 1000
"""Counting more than so many times those would take hours or days, and is refused."""

_RangesOf: TypeAlias = Callable[[Mapping[int, SourceQueue], Mapping[int, int]], OrderRanges]


class MixedEpochs(ABC):
    """A phase's whole epochs are numbered from 0. Starts and stops are the `DrawnAmount` since the phase began.

    Args:
        rest: How many records the phase takes before its first whole epoch.
        ranges_of: Gives the orders and offsets for taking so many records from some queues.
    """

    def __init__(
        self, records: SelectedRecords, queues: Mapping[int, SourceQueue], rest: int, ranges_of: _RangesOf
    ) -> None:
        assert records.mixture is not None
        self._queues, self._rest, self._ranges_of = queues, rest, ranges_of
        self._settings, self._epoch_size = records.settings, records.mixture.epoch_size
        self._weights = record_weights(records.mixture, records.mean_length)
        if records.mixture.by_length and not any(queue.parts or queue.offset for queue in queues.values()):
            lengths = records.length_columns[0]
            assert isinstance(lengths, SharedArray)
            self._divide = ByLength(records.mixture, [queue.order for queue in queues.values()], lengths).offsets
        else:
            quotas = quotas_of(self._weights, self._epoch_size)
            self._divide, self._weights = partial(divide, weights=quotas), list(quotas)
        self._drawn = DrawnAmount(records, queues, self._divide)
        self.records = records.with_epochs(self._usual_ranges)
        self._latest: tuple[object, Round] | None = None

    # Which records lie between two points

    def _between(self, first: int, stop: int) -> tuple[dict[int, SourceQueue], dict[int, int]]:
        """The queues after the phase's `first` records, and how many come from each until it has drawn `stop`."""
        before, after = (dict(zip(self._queues, self._divide(drawn), strict=True)) for drawn in (first, stop))
        return advanced(self._queues, before), {index: after[index] - before[index] for index in before}

    def _usual_ranges(self, number: int) -> OrderRanges:
        first = self._rest + number * self._epoch_size
        return self._ranges_of(*self._between(first, first + self._epoch_size))

    def _record(self, number: int) -> tuple[int, QueuePart]:
        """The source that the phase's `number`-th record comes from, and that record."""
        queues, counts = self._between(number, number + 1)
        index = max(counts, key=counts.__getitem__)
        return index, queues[index].head(1)[0]

    def draw(self, start: int, stop: int) -> tuple[dict[int, SourceQueue], dict[int, int]]:
        """The queues at `start`, and how many records of each lie before `stop`, in whole or in part."""
        last, tokens = self._drawn.find(stop)
        return self._between(self._drawn.find(start)[0], last + bool(tokens))

    def left_at(self, point: int) -> tuple[dict[int, SourceQueue], dict[int, list[QueuePart]]]:
        """The queues after all records that were begun before a point, and the rest of one that was not finished."""
        number, tokens = self._drawn.find(point)
        queues, _ = self._between(number + bool(tokens), number + bool(tokens))
        if not tokens:
            return queues, {}
        index, part = self._record(number)
        room = part.room_before(np.array([1])).item()
        rest = LeftPieces(self.records.tokens_of(part.places(), tokens), self._settings.length_fields[0], room)
        return queues, {index: [QueuePart(rest, 0, 1, part.cycle)]}

    def _round(self, number: int, start: int, stop: int, batches: int) -> Round:
        """The round between two points. The latest is kept, since its batches were counted to see whether it fits."""
        if self._latest is None or self._latest[0] != (number, start, stop, batches):
            queues, counts = self.draw(start, stop)
            records = self.records.with_only(self._ranges_of(queues, counts), batches)
            for point in (stop, start):  # in this order, since both may lie in one record
                drawn, tokens = self._drawn.find(point)
                if tokens:
                    index, part = self._record(drawn)
                    item = part.places().item() + (part.cycle - queues[index].cycle) * records.repeat_stride
                    records = records.trimmed(item, 0, tokens) if point == stop else records.trimmed(item, tokens)
            self._latest = (number, start, stop, batches), Round(records, self._settings.size.dealer(records), number)
        return self._latest[1]

    @cached_property
    def _usual_amount(self) -> int:
        """The amount in an average epoch."""
        if not (means := self._drawn.amount_per_record):
            return self._epoch_size
        amount = math.fsum(weight * mean for weight, mean in zip(self._weights, means, strict=True))
        return round(self._epoch_size * amount / math.fsum(self._weights))

    # Where an epoch starts and stops

    def usual_start(self, number: int) -> int:
        """Where an epoch starts if all before it had the usual size."""
        return self._drawn.amount_of(self._rest + number * self._epoch_size)

    def start(self, number: int, ranks_in: Callable[[int], int], known: tuple[int, int] | None) -> int:
        """Where an epoch starts, given the ranks that began the earlier ones. `known` is an epoch and its start."""
        return self.usual_start(number)

    def stop(self, number: int, start: int, ranks: int) -> int:
        return self.usual_start(number + 1)

    @abstractmethod
    def round(self, number: int, start: int, ranks: int) -> Round: ...


class _EpochsOfRecords(MixedEpochs):
    """Each has `epoch_size` records: where batches have a set number of records, and in version 1."""

    @cached_property
    def _dealer(self) -> Callable[[int, int], Deal]:
        return self._settings.size.dealer(self.records)

    def round(self, number: int, start: int, ranks: int) -> Round:
        return Round(self.records, self._dealer, number)


class _EpochsOfTokens(MixedEpochs):
    """Where all batches are full, each is the tokens of a whole number of batches."""

    @cached_property
    def _tokens_per_batch(self) -> int:
        assert self._settings.size.packed_shape
        return math.prod(self._settings.size.packed_shape)

    @cached_property
    def _batches(self) -> int:
        return max(1, round(self._usual_amount / self._tokens_per_batch))

    def usual_start(self, number: int) -> int:
        return self._drawn.amount_of(self._rest) + number * self._batches * self._tokens_per_batch

    def round(self, number: int, start: int, ranks: int) -> Round:
        return self._round(number, start, self.stop(number, start, ranks), self._batches)


class _CountedEpochs(MixedEpochs):
    """Each usually has `epoch_size` records, and is brought to its number of batches by splitting some.

    If its records make too many, it stops early, and what does not fit stays at the head of its source's queue for the
    next. So an epoch's start is found by counting the batches of the epochs before it.
    """

    def __init__(
        self, records: SelectedRecords, queues: Mapping[int, SourceQueue], rest: int, ranges_of: _RangesOf
    ) -> None:
        super().__init__(records, queues, rest, ranges_of)
        self._dealer = self._settings.size.dealer(self.records)
        self._quick_to_count = min(_QUICK_EPOCHS, math.ceil(_QUICK_RECORDS / self._epoch_size))
        self._stops: dict[tuple[int, int, int], int] = {}

    def _batches(self, ranks: int) -> int:
        assert isinstance(self._dealer, Dealer)
        return min(self._dealer.target(ranks), self._usual_amount)

    def start(self, number: int, ranks_in: Callable[[int], int], known: tuple[int, int] | None) -> int:
        first, start = known if known and 0 < known[0] <= number else (0, self.usual_start(0))
        if number - first > (most := _MOST_TIMES_QUICK * self._quick_to_count):
            raise ValueError(
                f"finding where this epoch of the mixture starts means counting {number - first:,} earlier epochs, "
                f"above the limit of {most:,}; for another order pass BatchStream(seed=), and to resume, load a state"
            )
        if number - first > self._quick_to_count:
            logger.warning(
                "counting the batches of %s earlier epochs to find where this epoch of the mixture starts, which can "
                "take long; load_state_dict() resumes without that, and BatchStream(seed=) gives another order",
                f"{number - first:,}",
            )
        for earlier in range(first, number):
            start = self.stop(earlier, start, ranks_in(earlier))
        return start

    def stop(self, number: int, start: int, ranks: int) -> int:
        if (number, start, ranks) not in self._stops:
            self._stops[number, start, ranks] = start + self._amount_that_fits(number, start, ranks)
        return self._stops[number, start, ranks]

    def _amount_that_fits(self, number: int, start: int, ranks: int) -> int:
        """How much an epoch can take from `start` on without making too many batches.

        An amount equal to the number of batches always fits: it cannot make more, and can be split into that many.
        """
        batches = self._batches(ranks)

        def count(amount: int) -> int:
            dealer = self._round(number, start, start + amount, batches).dealer
            assert isinstance(dealer, Dealer)
            return dealer.count(number, ranks)

        fewest = max(1, batches, evened(self._settings, batches, ranks))
        amount = max(fewest, min(self.usual_start(number + 1) - start, 4 * self._usual_amount))
        if self._settings.drops_short_batches:  # then batches cannot be split, and those that are spare are dropped
            while count(amount) < batches:
                amount += amount // 32 + 1
            return amount
        while amount > fewest and (found := count(amount)) > batches:
            amount = max(fewest, amount * batches // found)
        return amount

    def round(self, number: int, start: int, ranks: int) -> Round:
        return self._round(number, start, self.stop(number, start, ranks), self._batches(ranks))


def mixed_epochs_class(settings: Settings) -> type[MixedEpochs]:
    if settings.version == 1 or settings.size.step_sizes(settings) is not None:
        return _EpochsOfRecords
    return _EpochsOfTokens if settings.size.fills_batches else _CountedEpochs
