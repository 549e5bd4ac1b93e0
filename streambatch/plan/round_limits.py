"""How many records one round of a stream with `steps=` may take."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streambatch.plan.mixing import divide
from streambatch.plan.queues import SourceQueue
from streambatch.plan.selected import SelectedRecords

_RECORDS_TO_BUCKET = 4096
_MOST_ENDS = 4
"""How many cycles may end, on average, among as many records as are enough for a round."""

_MANY_FILTERS = 4


class RoundLimits:
    """For a phase that draws on `queues` by these `weights`. No round takes more than `at_most` records."""

    def __init__(
        self, records: SelectedRecords, queues: Sequence[SourceQueue], weights: Sequence[int], ranks: int, at_most: int
    ) -> None:
        self._records, self._queues, self._weights = records, queues, weights
        self._ranks, self._at_most = ranks, at_most

    @property
    def most_records(self) -> int:
        """The most that a round takes if no cycle ends it sooner."""
        return self._ending_and_most[1]

    @cached_property
    def _periods(self) -> list[int]:
        """For each queue, how many records the phase takes while that one goes round once."""
        pairs, total = zip(self._queues, self._weights, strict=True), sum(self._weights)
        return [queue.order.records * total // weight for queue, weight in pairs]

    @cached_property
    def records_in_memory(self) -> float:
        """How many records fit into the buffers that are open at once."""
        rooms = [queue.order.room_before(np.array([queue.order.records])).item() for queue in self._queues]
        room_per_record = math.fsum(room / period for room, period in zip(rooms, self._periods, strict=True))
        return (
            max(1, int(self._ranks * self._records.settings.buffer_size / room_per_record))
            if room_per_record
            else math.inf
        )

    @cached_property
    def _ending_and_most(self) -> tuple[set[int], int]:
        """The indexes of the queues whose cycle's end also ends a round, and a round's most records.

        They are those that take longest to go round, as long as rounds stay large enough to mix and to bucket well.
        The cycles of the others end within a round, which then fits into the buffers that are open at once.
        """
        records, periods, held = (
            sum(queue.order.records for queue in self._queues),
            self._periods,
            self.records_in_memory,
        )
        enough = min(
            max(records // 8, _RECORDS_TO_BUCKET if self._records.settings.length_fields else 0), held, self._at_most
        )

        ending: set[int] = set()
        ends_per_record, most = 0.0, min(max(records, 4 * enough), self._at_most)
        for number in sorted(range(len(periods)), key=lambda number: -periods[number]):
            ends_per_record += 1 / periods[number]
            if not ending or ends_per_record * enough <= _MOST_ENDS:
                ending.add(number)
            elif periods[number] > held:
                most = min(most, held)
        return ending, int(most)

    def records_after(self, drawn: int) -> int:
        """How many records a round may take after the phase's first `drawn`."""
        if self._records.shares_blocks and len(self._queues) >= _MANY_FILTERS:  # each round reads all their blocks
            return min(sum(queue.order.records for queue in self._queues), self._at_most)
        (ending, most), before = self._ending_and_most, divide(drawn, self._weights)
        queues = enumerate(self._queues)
        limits = [(n, before[n] + queue.after(before[n]).rest_of_cycle) for n, queue in queues if n in ending]

        def overruns(records: int) -> bool:
            after = divide(drawn + records, self._weights)
            return any(after[n] > limit for n, limit in limits)

        return bisect_left(range(1, most + 1), True, key=overruns)
