"""Measures what a weighted mixture draws, so that an epoch can end within a record that `Pack` splits."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.plan.length_sums import DrawnSums
from streambatch.plan.queues import SourceQueue
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import Settings


class DrawnAmount:
    """An amount counts the least that a batch can hold: whole records, or pieces of split ones, or cut tokens.

    `divide` says how many of the phase's first so many records come from each of the `queues`.
    """

    def __init__(self, records: SelectedRecords, queues: Mapping[int, SourceQueue], divide: Callable[[int], list[int]]):
        pack, amounts = records.settings.size.packing, partial(_amounts, records.settings)
        self._sums = DrawnSums(records, queues.values(), divide, amounts) if records.settings.splits else None
        self._tokens_per_count = pack.length if pack and not pack.cut else 1
        self._found: dict[int, tuple[int, int]] = {}

    def amount_of(self, records: int) -> int:
        """The amount in the first so many records."""
        return self._sums.of_first(records) if self._sums else records

    @property
    def amount_per_record(self) -> list[float]:
        """For each source, the mean amount in a record. It is empty if no record is split."""
        return self._sums.means if self._sums else []

    def find(self, amount: int) -> tuple[int, int]:
        """How many whole records fit into this amount, and how many tokens of the next record."""
        if not self._sums or not amount:
            return amount, 0
        if amount not in self._found:
            records = self._sums.records_within(amount)
            self._found[amount] = records, (amount - self.amount_of(records)) * self._tokens_per_count
        return self._found[amount]


def _amounts(settings: Settings, lengths: Array) -> Ints:
    """The amount in each record. It is at least 1, so that every sum belongs to one number of records."""
    if settings.size.fills_batches:
        return np.maximum(lengths.astype(np.int64) + settings.size.added_length, 1)
    return settings.size.piece_number_limits(lengths)
