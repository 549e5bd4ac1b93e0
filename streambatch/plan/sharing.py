"""Makes buffers smaller where an epoch has so few that its consumers would all read the same ones.

A batch draws on all of its buffer, so a consumer reads every block of each buffer that its share touches. Workers must
make no difference to a rank's batches, so their number cannot be used, and each rank gets enough buffers for eight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streambatch.plan.blocks import DrawnBlocks
from streambatch.plan.settings import Settings

_BUFFERS_PER_RANK = 16
_BLOCKS_PER_STEP = 128
_BLOCKS_PER_BUFFER = 8
_CHAINED_BLOCKS_PER_STEP = 16
_BATCHES = 8
_BATCHES_TO_BUCKET = 64
_MOST_BUFFERS = 1024
_MOST_PACKED_BUFFERS = 128
"""Every consumer counts every buffer. However small one is, that takes about half a millisecond, or 15 for packing."""


@dataclass(frozen=True)
class Sharing:
    """How an epoch will be divided.

    Attributes:
        shares: Into how many contiguous shares, not counting workers.
        ranks: How many of those are sure to meet in each step.
        fewest_records: How many records a buffer needs to make good batches.
        has_budget: Whether the number of records in a batch follows from their lengths.
        most_buffers: Into how many buffers the epoch may be divided for the sake of sharing.
    """

    shares: int
    ranks: int
    fewest_records: int
    has_budget: bool
    most_buffers: int

    @classmethod
    def of(cls, settings: Settings, ranks: int, batch_size: int) -> Self | None:
        """None where the buffers stay as they are. With `lanes`, the ranks must make no difference."""
        if settings.version == 1 or not settings.has_shares:
            return None
        most = _MOST_PACKED_BUFFERS if settings.size.packed_shape else _MOST_BUFFERS
        fewest = batch_size * (_BATCHES_TO_BUCKET if settings.length_fields else _BATCHES)
        return cls(settings.lanes or ranks, 1 if settings.lanes else ranks, fewest, settings.size.needs_length, most)

    def buffers(self, buffer_size: int, sources: Sequence[DrawnBlocks], taken: Sequence[int]) -> int:
        """The fewest buffers for an epoch that takes so many records of each source, or 1 if it has enough."""
        if any(blocks.on_demand for blocks in sources):  # such records are fetched one by one
            return 1
        if self.has_budget and len(sources) > 1:  # the weights hold less well in each step with smaller buffers
            return 1
        total = mixes_well = 0
        for blocks, records in zip(sources, taken, strict=True):
            total += int(blocks.room.sum()) * records // int(blocks.counts.sum())
            if blocks.room.any():
                mixes_well += self._room_to_mix(blocks, buffer_size) * records // max(1, sum(taken))
        least = max(mixes_well, total * self.fewest_records // max(1, sum(taken)))
        buffers = min(_BUFFERS_PER_RANK * self.shares, total // max(1, least), self.most_buffers)
        if 1 < self.shares < buffers:
            # The ranks' lengths match best if they go on to their next buffers together, so each gets as many. That
            # number is the nearest power of two, which also suits the usual numbers of workers.
            buffers = self.shares * 2 ** ((buffers * 7 // (5 * self.shares)).bit_length() - 1)
        return buffers if (buffers - 1) * buffer_size >= total > 0 else 1

    def _room_to_mix(self, blocks: DrawnBlocks, buffer_size: int) -> int:
        """The least room for a buffer of these blocks.

        The buffers of one step hold at least half of `buffer_size`, as the buffers of a small epoch do on one rank, and
        many blocks. Chains get by with less, since more blocks of the same few chains hardly mix better.
        """
        size, chained = int(blocks.room.sum()) // len(blocks.room), int(np.count_nonzero(blocks.chains >= 0))
        for_seekable = max(max(buffer_size // 2, _BLOCKS_PER_STEP * size) // self.ranks, _BLOCKS_PER_BUFFER * size)
        for_chained = max(max(buffer_size // 4, _CHAINED_BLOCKS_PER_STEP * size) // self.ranks, size)
        return (for_chained * chained + for_seekable * (len(blocks.room) - chained)) // len(blocks.room)
