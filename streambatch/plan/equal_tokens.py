"""Where the epochs of a weighted mixture start under `Pack(cut=True)`.

Epochs of equally many records would differ in their tokens, and so need padding to have equally many batches. These
have equally many tokens, to within a record, and `epoch_size` records on average.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from streambatch.core.ranges import NOTHING, edges_of
from streambatch.core.shared_array import SharedArray
from streambatch.plan.mixing import LengthSums, shares_of_records, whole_lengths
from streambatch.plan.queues import Queue
from streambatch.plan.selected import SelectedRecords

_FEWEST_LONG_RECORDS = 4
"""How many of the longest records an epoch must have room for. Smaller epochs differ too much to gain anything."""


class EqualTokens:
    """Every epoch fits in so many `batches`.

    Args:
        divide: Says how many of the phase's first so many records come from each of the `queues`.
        first: How many records the phase takes before its first whole epoch.
    """

    def __init__(
        self, records: SelectedRecords, queues: Mapping[int, Queue], divide: Callable[[int], list[int]], first: int
    ) -> None:
        settings, lengths, mixture = records.settings, records.length_columns[0], records.mixture
        assert isinstance(lengths, SharedArray)
        assert mixture is not None
        assert settings.size.packed_shape
        self._divide, self._added, self._epoch_size = divide, settings.size.added_length, mixture.epoch_size
        self._sources = [_QueueSums(queue, records, lengths) for queue in queues.values()]
        self._starts, self._tokens_before = {0: first}, self._tokens_in(first)

        shares = shares_of_records(mixture, records.mean_length)
        counts = shares if mixture.by_length else divide(mixture.epoch_size)
        tokens = math.fsum(count * records.mean_length(index) for count, index in zip(counts, queues, strict=True))
        self._tokens = round(mixture.epoch_size * (tokens / math.fsum(counts) + self._added))
        self._longest = max(1, int(settings.length_fields[0].longest)) + self._added
        self.batches = -(-(self._tokens + self._longest - 1) // math.prod(settings.size.packed_shape))

    @classmethod
    def of(
        cls, records: SelectedRecords, queues: Mapping[int, Queue], divide: Callable[[int], list[int]], first: int
    ) -> Self | None:
        """None if epochs should rather go by records."""
        found = cls(records, queues, divide, first) if records.settings.size.fills_batches else None
        return found if found and found._tokens >= _FEWEST_LONG_RECORDS * found._longest else None

    def start_of(self, number: int) -> int:
        """How many of the phase's records come before its `number`-th whole epoch."""
        if number not in self._starts:
            wanted = self._tokens_before + number * self._tokens
            # The search stays near the usual start, since each cycle that it looks into has to be shuffled.
            usual, reach = self._starts[0] + number * self._epoch_size, 16
            while not self._tokens_in(max(0, usual - reach)) < wanted <= self._tokens_in(usual + reach):
                reach *= 4
            near = range(max(0, usual - reach), usual + reach + 1)
            self._starts[number] = near[bisect_left(near, wanted, key=self._tokens_in)]
        return self._starts[number]

    def _tokens_in(self, drawn: int) -> int:
        pairs = zip(self._sources, self._divide(drawn), strict=True)
        return sum(source.before(count) for source, count in pairs) + drawn * self._added


class _QueueSums:
    """The running sum of the lengths in a queue."""

    def __init__(self, queue: Queue, records: SelectedRecords, lengths: SharedArray) -> None:
        places = np.concatenate([NOTHING, *(part.places() for part in queue.parts)])
        self._in_parts = edges_of(whole_lengths(records.lengths(places)[0]))
        self._in_order, self._offset = LengthSums(queue.order, lengths), queue.offset
        self._before_offset = self._in_order.before(queue.offset)

    def before(self, count: int) -> int:
        in_parts = min(count, len(self._in_parts) - 1)
        in_order = self._in_order.before(self._offset + count - in_parts) - self._before_offset
        return self._in_parts.item(in_parts) + in_order
