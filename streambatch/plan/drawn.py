"""Measures what a weighted mixture draws, so that an epoch can end within a record that `Pack` splits."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, edges_of
from streambatch.core.shared_array import SharedArray
from streambatch.plan.mixing import LengthSums
from streambatch.plan.queues import Queue
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import Settings


class Drawn:
    """Counts in *units*, the least that a batch can hold: whole records, or pieces of split ones, or cut tokens.

    `divide` says how many of the phase's first so many records come from each of the `queues`.
    """

    def __init__(self, records: SelectedRecords, queues: Mapping[int, Queue], divide: Callable[[int], list[int]]):
        self._divide, pack = divide, records.settings.size.packing
        self._sources = [_QueueSums(queue, records) for queue in queues.values()] if records.settings.splits else []
        self._tokens_per_unit = pack.length if pack and not pack.cut else 1
        self._found: dict[int, tuple[int, int]] = {}

    def units_in(self, records: int) -> int:
        """The units of the first so many records."""
        if not self._sources:
            return records
        return sum(source.before(count) for source, count in zip(self._sources, self._divide(records), strict=True))

    @property
    def units_per_record(self) -> list[float]:
        """The mean of each source whose records may be split."""
        return [source.mean for source in self._sources]

    def find(self, units: int) -> tuple[int, int]:
        """How many whole records the first so many units hold, and how many tokens of the next record."""
        if not self._sources or not units:
            return units, 0
        if units not in self._found:
            # The search starts from a close guess, since each cycle that it looks into has to be shuffled.
            guess = units
            for _ in range(3):
                guess = max(1, guess * units // self.units_in(guess))
            reach = 16
            while not self.units_in(max(0, guess - reach)) <= units < self.units_in(guess + reach):
                reach *= 4
            near = range(max(0, guess - reach), guess + reach)
            records = near[bisect_right(near, units, key=self.units_in) - 1]
            self._found[units] = records, (units - self.units_in(records)) * self._tokens_per_unit
        return self._found[units]


def _units_of(settings: Settings, lengths: Array) -> Ints:
    """Each record counts at least 1, so that the sum grows."""
    if settings.size.fills_batches:
        return np.maximum(lengths.astype(np.int64) + settings.size.added_length, 1)
    return settings.size.piece_number_limits(lengths)


class _QueueSums:
    """The running sum of the units in a queue."""

    def __init__(self, queue: Queue, records: SelectedRecords) -> None:
        lengths, units_of = records.length_columns[0], partial(_units_of, records.settings)
        assert isinstance(lengths, SharedArray)
        places = np.concatenate([NOTHING, *(part.places() for part in queue.parts)])
        self._in_parts = edges_of(units_of(records.lengths(places)[0]))
        self._in_order, self._offset = LengthSums(queue.order, lengths, units_of), queue.offset
        self._before_offset = self._in_order.before(queue.offset)
        self.mean = self._in_order.per_cycle / queue.order.records

    def before(self, count: int) -> int:
        in_parts = min(count, len(self._in_parts) - 1)
        in_order = self._in_order.before(self._offset + count - in_parts) - self._before_offset
        return self._in_parts.item(in_parts) + in_order
