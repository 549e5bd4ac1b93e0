"""Makes buffers smaller where an epoch has so few that its consumers would all read the same ones.

A batch draws on all of its buffer, so a consumer reads every block of each buffer that its share touches. Ranks may
differ in their workers, and `len()` is asked without them. So their number cannot be used, and each rank gets enough
buffers for eight, as far as those still mix and bucket well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streambatch.plan import chain_order
from streambatch.plan.blocks import DrawnBlocks
from streambatch.plan.settings import Settings

_BUFFERS_PER_RANK = 16
_BLOCKS_PER_BUFFER = 8
_BATCHES = 8
_BATCHES_TO_BUCKET = 64
_BATCHES_TO_BUCKET_WELL = 256
"""A buffer of so many batches of text has about 1% of padding, and one of a quarter as many has 3%."""

_MOST_BUFFERS = 1024
_MOST_PACKED_BUFFERS = 128
"""Every consumer counts every buffer. However small one is, that takes about half a millisecond, or 15 for packing."""


@dataclass(frozen=True)
class BufferSharing:
    """How an epoch will be divided.

    Attributes:
        shares: Into how many contiguous shares, not counting workers.
        ranks: How many of those are sure to meet in each step.
        batch_size: About how many records a batch has.
    """

    settings: Settings
    shares: int
    ranks: int
    batch_size: int

    @classmethod
    def of(cls, settings: Settings, ranks: int, batch_size: int) -> Self | None:
        """Returns None if the buffers must keep their size. With `lanes`, the ranks must make no difference."""
        if settings.version == 1 or not settings.has_own_buffers:
            return None
        return cls(settings, settings.lanes or ranks, 1 if settings.lanes else ranks, batch_size)

    def buffers(self, buffer_size: int, sources: Sequence[DrawnBlocks], taken: Sequence[int]) -> int:
        """The fewest buffers for an epoch that takes so many records of each source, or 1 if it has enough."""
        settings = self.settings
        if any(blocks.on_demand for blocks in sources):  # such records are fetched one by one
            return 1
        if settings.size.needs_length and len(sources) > 1:  # smaller buffers keep the weights less well in each step
            return 1
        total = mixes_well = 0
        for blocks, records in zip(sources, taken, strict=True):
            total += int(blocks.room.sum()) * records // int(blocks.counts.sum())
            if blocks.room.any():
                mixes_well += self._room_to_mix(blocks, buffer_size) * records // max(1, sum(taken))
        batches = sum(taken) // max(1, self.batch_size)
        possible = min(
            total // max(1, mixes_well),
            batches // (_BATCHES_TO_BUCKET if settings.length_fields else _BATCHES),
            _MOST_PACKED_BUFFERS if settings.size.packed_shape else _MOST_BUFFERS,
        )
        buffers = _BUFFERS_PER_RANK * self.shares
        if any(2 * np.count_nonzero(blocks.chains >= 0) > len(blocks.chains) for blocks in sources):
            buffers = max(buffers, chain_order.FEWEST_BUFFERS)
        elif settings.sorts:  # Padding costs more than reading does, so it is traded only for the first few buffers.
            possible = min(possible, max(batches // _BATCHES_TO_BUCKET_WELL, 2 * self.shares, _BUFFERS_PER_RANK))
        if possible < buffers:
            buffers = self._evenly_divided(possible)
        return buffers if (buffers - 1) * buffer_size >= total > 0 else 1

    def _evenly_divided(self, buffers: int) -> int:
        """The ranks' lengths match best if they go on to their next buffers together, so each gets as many.

        That number is the nearest power of two, which also suits the usual numbers of workers.
        """
        if 1 < self.shares < buffers:
            return self.shares << (buffers * 7 // (5 * self.shares)).bit_length() - 1
        return buffers

    def _room_to_mix(self, blocks: DrawnBlocks, buffer_size: int) -> int:
        """The least room for a buffer of these blocks.

        The buffers of one step hold a part of `buffer_size` and a number of blocks. Chains get by with the least, since
        more blocks of the same few chains hardly mix better. A copy lies in between: it mixes far better than the
        chains that it stands for, and eight workers should still read it less than one and a half times.
        """
        size, chained = int(blocks.room.sum()) // len(blocks.room), int(np.count_nonzero(blocks.chains >= 0))
        per_step = max(buffer_size // 5, 48 * size) if blocks.copied else max(buffer_size // 2, 128 * size)
        for_seekable = max(per_step // self.ranks, _BLOCKS_PER_BUFFER * size)
        for_chained = max(max(buffer_size // 12, 16 * size) // self.ranks, size)
        return (for_chained * chained + for_seekable * (len(blocks.room) - chained)) // len(blocks.room)
