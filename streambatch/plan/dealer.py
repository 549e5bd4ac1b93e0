"""Makes the first deal of each epoch, with the same number of batches every time.

The number that a shuffle gives varies a little, but `len()` must not. So a target is taken from the first few epochs,
and every epoch is brought to it by splitting batches or, where they must stay whole, by dropping some.
"""

import math
from collections.abc import Callable

import numpy as np

from streambatch.core.ranges import round_robin_counts
from streambatch.plan.batches_by_buffer import AllBuffers, UnevenError
from streambatch.plan.buffer_cutter import BufferCutter
from streambatch.plan.deal import ContiguousDeal, Deal, OrderedDeal, evened
from streambatch.plan.draw import Seed
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.shares import DealContext, Shares
from streambatch.plan.sharing import BufferSharing

_ATTEMPTS = 16


class Dealer:
    """Call it with an epoch and a number of ranks. `new_cutter` is the batch size's method of that name."""

    def __init__(
        self, records: SelectedRecords, new_cutter: Callable[[SelectedRecords, int, Seed, int], BufferCutter]
    ) -> None:
        self.records, self.settings, self._new_cutter = records, records.settings, new_cutter
        self._epochs_differ = self.settings.shuffle or records.mixture is not None
        self._stay_whole = self.settings.drops_short_batches
        self._cutters: dict[tuple[int, int, int], BufferCutter] = {}
        self._records_for: dict[int, SelectedRecords] = {}
        self._targets: dict[int, int] = {}

    def __call__(self, epoch: int, ranks: int) -> Deal:
        cutter, total = self._cutter_and_total(epoch, ranks)
        context = DealContext(self.records, epoch, cutter.waiting)
        batch_lists = AllBuffers(cutter.counts, cutter.batches, cutter.fewest_items)
        if self.settings.has_own_buffers and not self.settings.lanes:
            return ContiguousDeal(context, batch_lists, total, ranks)
        count = self.settings.lanes if self.settings.shuffle and self.settings.lanes else 1
        resized = batch_lists.resized(total, (*context.seed, "margin"), self.records)
        lanes = Shares(context, resized, round_robin_counts(total, count), np.zeros(count, np.int64))
        return OrderedDeal(lanes, range(total), [], ranks)

    def target(self, ranks: int) -> int:
        if ranks not in self._targets:
            self._targets[ranks] = self._target(ranks)
        return self._targets[ranks]

    def count(self, epoch: int, ranks: int) -> int:
        """The batches of the epoch's first shuffle, before any are split or dropped."""
        return self._cutter(epoch, 0, ranks).total

    def _cutter_and_total(self, epoch: int, ranks: int) -> tuple[BufferCutter, int]:
        """A shuffle of the epoch that can be brought to the target, and the number of batches to bring it to."""
        if self.records.is_one_round:
            cutter = self._cutter(epoch, 0, ranks)
            wanted = cutter.total if self.records.batches is None else self.records.batches
            return cutter, min(cutter.total, wanted) if self._stay_whole else max(cutter.total, wanted)
        target = self.target(ranks)
        for attempt in range(_ATTEMPTS):
            cutter = self._cutter(epoch, attempt, ranks)
            if cutter.total >= target if self._stay_whole else cutter.total <= target:
                return cutter, target
        if self.records.mixture is None:  # epoch 0 has the same records, and is known to fit
            return self._cutter(0, 0, ranks), target
        return cutter, cutter.total  # only in version 1, since `MixedEpochs` makes each epoch fit

    def _cutter(self, epoch: int, attempt: int, ranks: int) -> BufferCutter:
        """Only the latest cutter is kept, and that of epoch 0, which the target and the fallback both use."""
        first = 0, 0, ranks
        key = (epoch, attempt, ranks) if self._epochs_differ else first
        if key not in self._cutters:
            self._cutters = {first: self._cutters[first]} if first in self._cutters else {}
            self._cutters[key] = self._new_cutter(
                self._shared(ranks), epoch, (self.settings.seed, epoch, attempt), ranks
            )
        return self._cutters[key]

    def _shared(self, ranks: int) -> SelectedRecords:
        """The records with buffers that suit so many ranks. One buffer is counted to learn how large batches are."""
        if ranks not in self._records_for:
            records = self.records.shared_by(BufferSharing.of(self.settings, ranks, batch_size=1))
            if records.fewest_buffers(0) > 1:
                whole = self._new_cutter(self.records, 0, (self.settings.seed, 0, 0), ranks)
                batch_size = whole.buffers.sizes.item(0) // max(1, whole.count(0))
                records = self.records.shared_by(BufferSharing.of(self.settings, ranks, batch_size))
            self._records_for[ranks] = records
        return self._records_for[ranks]

    def _target(self, ranks: int) -> int:
        """The number of batches for every epoch: the most that the first few need, and a margin."""
        settings, first = self.settings, self._cutter(0, 0, ranks)
        most = self._items_per_epoch()  # a batch cannot be split further than into single items
        if not (settings.drop_last or settings.may_halve) and evened(settings, first.total, ranks) > most:
            raise UnevenError
        if first.count_is_constant or not self._epochs_differ:
            return first.total
        totals = [self._cutter(epoch, 0, ranks).total for epoch in range(self._epochs_to_count())]
        margin = self._margin(totals, len(first.counts))
        if self._stay_whole:  # then it is the fewest less the margin, but no less than one step
            return max(min(totals) - margin, min(*totals, ranks))
        if settings.even_steps and not settings.drop_last:
            most -= most % ranks
        if self.records.mixture and settings.may_halve:  # one very long record must not make all epochs sparse
            return min(max(totals) + margin, sum(totals) * 3 // (2 * len(totals)) + 1)
        return max(first.total, min(max(totals) + margin, most))

    def _epochs_to_count(self) -> int:
        """Counting takes time in proportion to the records, so the larger an epoch, the fewer are counted."""
        records = self.records.epoch_size
        if self.records.mixture:
            return min(max(2_000_000 // records, 2), 32)
        return 8 if records <= 20_000 else 3 if records <= 2_000_000 else 1

    def _margin(self, totals: list[int], buffers: int) -> int:
        """By how many batches a later epoch may differ from those that were counted."""
        if self.records.mixture:
            # Its epochs hold different records, so shuffling again is no way out and the margin must be generous.
            half_the_spread = (max(totals) - min(totals) + 2) // 2
            return half_the_spread + (math.isqrt(totals[0]) if len(totals) < 8 else 0)
        return math.isqrt(totals[0]) // 4 + math.isqrt(buffers) if len(totals) == 1 else 0

    def _items_per_epoch(self) -> int:
        """How many items an epoch has: one per record, or per piece of a record. For a mixture it is an upper bound."""
        records = self.records
        if records.mixture or not self.settings.splits:
            return records.epoch_size * self.settings.piece_number_limit
        lengths = records.length_columns[0].array
        assert isinstance(lengths, np.ndarray)
        starts = range(0, len(lengths), 1 << 20)  # a few at a time, since the counts are wider than the lengths
        return sum(
            int(self.settings.size.piece_number_limits(lengths[start : start + (1 << 20)]).sum()) for start in starts
        )
