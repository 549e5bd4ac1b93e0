"""Measures what a weighted mixture draws, so that an epoch can end within a record that `Pack` splits."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.plan.length_sums import DrawnSums
from streambatch.plan.queues import Queue
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import Settings


class Drawn:
    """Counts in *units*, the least that a batch can hold: whole records, or pieces of split ones, or cut tokens.

    `divide` says how many of the phase's first so many records come from each of the `queues`.
    """

    def __init__(self, records: SelectedRecords, queues: Mapping[int, Queue], divide: Callable[[int], list[int]]):
        pack, units_of = records.settings.size.packing, partial(_units_of, records.settings)
        self._sums = DrawnSums(records, queues.values(), divide, units_of) if records.settings.splits else None
        self._tokens_per_unit = pack.length if pack and not pack.cut else 1
        self._found: dict[int, tuple[int, int]] = {}

    def units_in(self, records: int) -> int:
        """The units of the first so many records."""
        return self._sums.of_first(records) if self._sums else records

    @property
    def units_per_record(self) -> list[float]:
        """The mean of each source whose records may be split."""
        return self._sums.means if self._sums else []

    def find(self, units: int) -> tuple[int, int]:
        """How many whole records the first so many units hold, and how many tokens of the next record."""
        if not self._sums or not units:
            return units, 0
        if units not in self._found:
            records = self._sums.records_within(units)
            self._found[units] = records, (units - self.units_in(records)) * self._tokens_per_unit
        return self._found[units]


def _units_of(settings: Settings, lengths: Array) -> Ints:
    """Each record counts at least 1, so that the sum grows."""
    if settings.size.fills_batches:
        return np.maximum(lengths.astype(np.int64) + settings.size.added_length, 1)
    return settings.size.piece_number_limits(lengths)
