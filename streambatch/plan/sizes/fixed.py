"""Batches with a set number of records: one number for all, or one for each bucket."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.core.arguments import whole_number
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import apportion
from streambatch.plan.buffer_cutter import BucketCutter, BufferCutter
from streambatch.plan.copies import Copies
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import LengthField, Settings, upper_bound
from streambatch.plan.sizes.base import SameAtEveryStep


class Fixed(SameAtEveryStep):
    """`batch_size=64`"""

    def __init__(self, size: Any) -> None:
        self.size = whole_number("batch_size", size)

    def __repr__(self) -> str:
        return repr(self.size)

    @property
    def has_single_records(self) -> bool:
        return self.size == 1

    def step_sizes(self, settings: Settings) -> tuple[int, ...] | None:
        return None if settings.has_set_buckets else (self.size,)

    def new_cutter(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> BufferCutter:
        if records.settings.has_set_buckets:
            return BucketCutter(records, epoch, seed, self._sizes_for)
        return _FixedCutter(records, epoch, seed, self.size, ranks)

    def _sizes_for(self, lengths: list[Array]) -> Ints:
        return np.full(len(lengths[0]), self.size)


class PerBucket(SameAtEveryStep):
    """`batch_size={128: 64, 512: 16}`: a size for each bucket of the first length, keyed by its upper bound."""

    def __init__(self, sizes: Mapping[Any, Any]) -> None:
        checked = {upper_bound(bound): whole_number("a bucket's batch size", size) for bound, size in sizes.items()}
        if not checked:
            raise ValueError("batch_size={} is empty; give a size for each bucket's upper bound")
        self.sizes = dict(sorted(checked.items()))

    def __repr__(self) -> str:
        return repr(self.sizes)

    @property
    def bounds(self) -> tuple[float, ...]:
        return tuple(self.sizes)

    def too_long(self, settings: Settings, field: LengthField) -> str | None:
        if field == settings.length_fields[0] and field.longest > self.bounds[-1]:
            return f", above the last bucket in batch_size={self}; add a size for math.inf, or filter it out"
        return None

    def new_cutter(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> BufferCutter:
        return BucketCutter(records, epoch, seed, self._sizes_for)

    def _sizes_for(self, lengths: list[Array]) -> Ints:
        sizes: Ints = np.array(list(self.sizes.values()))[np.searchsorted(self.bounds, lengths[0])]
        return sizes


class _FixedCutter(BufferCutter):
    """Buffers end at multiples of the size, so only the very last batch is short, and counting needs no lengths."""

    count_is_constant = True

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, size: int, ranks: int) -> None:
        super().__init__(records, epoch, seed, multiple=size)
        self.size, settings = size, self.settings
        self.counts = self.buffers.sizes // size if settings.drop_last else -(-self.buffers.sizes // size)
        if settings.drop_last and settings.shuffle and not settings.lanes and (spare := self.total % ranks):
            # The records of an incomplete last step are dropped before sorting, so that they are a random sample.
            self.counts = self.counts - apportion(spare, self.counts)

    def batches(self, buffer: int) -> Batches:
        items, seed = self.buffers.items(buffer), self.seed(buffer)
        if seed is not None:
            items = items[Copies(self.records, items).shuffled(seed)]
        items = items[: self.counts[buffer] * self.size]
        if self.settings.sorts and len(items):
            items = items[Copies(self.records, items).by_length(self.size, seed)]
        return [items[start : start + self.size] for start in range(0, len(items), self.size)]
