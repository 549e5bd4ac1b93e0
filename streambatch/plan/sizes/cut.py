"""The batches of `Pack(cut=True)`: an epoch's records end to end, cut into rows."""

from bisect import bisect_left
from typing import TYPE_CHECKING

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, edges_of, expand, split_by
from streambatch.plan import draw
from streambatch.plan.buffer_cutter import BufferCutter
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords

if TYPE_CHECKING:
    from streambatch.plan.sizes.pack import Pack


class FullRowCutter(BufferCutter):
    """Positions count tokens from the start of the epoch. A batch belongs to the buffer in which it ends.

    So what does not fill a batch waits for the next buffer, and only the epoch's last batch has padding.
    """

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, pack: "Pack") -> None:
        super().__init__(records, epoch, seed)
        self.pack, self.count_is_constant = pack, records.mixture is None
        self._batch_size = pack.rows * pack.length
        self._tokens_before = [0]
        self._latest_rest = -1, (NOTHING, NOTHING, NOTHING)

    def count(self, buffer: int) -> int:
        return self._batches_before(buffer + 1) - self._batches_before(buffer)

    @property
    def fewest_items(self) -> Ints:
        """Every row has an item, except in the very last batch."""
        full: Ints = np.append(self.counts[:-1], max(self.counts[-1] - 1, 0))
        return full * self.pack.rows

    def _start_of(self, buffer: int) -> int:
        """The position of a buffer's first token."""
        while (known := len(self._tokens_before) - 1) < buffer:
            lengths = self.records.lengths(self.buffers.items(known, interleaved=False))[0]
            tokens = int(lengths.sum(dtype=np.int64)) + len(lengths) * self.pack.added_length
            self._tokens_before.append(self._tokens_before[-1] + tokens)
        return self._tokens_before[buffer]

    def _batches_before(self, buffer: int) -> int:
        tokens = self._start_of(buffer)
        return tokens // self._batch_size if buffer < len(self.buffers) else max(-(-tokens // self._batch_size), 1)

    def batches(self, buffer: int) -> Batches:
        width, first, count = self.pack.length, self._batches_before(buffer), self.count(buffer)
        items, starts, last_positions = self._undelivered(buffer)
        first_rows = np.maximum(starts // width, first * self.pack.rows)
        end_rows = np.minimum(last_positions // width + 1, (first + count) * self.pack.rows)
        pieces = np.maximum(end_rows - first_rows, 0)
        rows = expand(first_rows, pieces)
        numbers = (rows + 1) * width - 1 - np.repeat(starts, pieces)
        items = np.repeat(items, pieces) + numbers * self.records.piece_stride
        return split_by(items, np.bincount(rows // self.pack.rows - first, minlength=count))

    def waiting(self, buffer: int) -> Ints:
        if buffer + 1 == len(self.buffers):
            return NOTHING
        if self._latest_rest[0] != buffer:
            self._undelivered(buffer)
        return self._latest_rest[1][0]

    def _undelivered(self, buffer: int) -> tuple[Ints, Ints, Ints]:
        """Like `_end_to_end`, after the items that earlier buffers have left unfinished."""
        before, rest = self._latest_rest
        if before == buffer - 1:
            parts = [rest, self._end_to_end(buffer)]
        else:
            start = self._batches_before(buffer) * self._batch_size
            first = bisect_left(range(1, buffer + 1), start, key=self._start_of)
            parts = list(map(self._end_to_end, range(first, buffer + 1)))
        items, starts, lasts = map(np.concatenate, zip(*parts, strict=True))
        unfinished = slice(np.count_nonzero(lasts < self._batches_before(buffer + 1) * self._batch_size), None)
        self._latest_rest = buffer, (items[unfinished].copy(), starts[unfinished].copy(), lasts[unfinished].copy())
        return items, starts, lasts

    def _end_to_end(self, buffer: int) -> tuple[Ints, Ints, Ints]:
        """A buffer's items in their order, and the first and the last position of each."""
        items, seed = self.buffers.items(buffer), self.seed(buffer)
        lengths = self.records.lengths(items)[0].astype(np.int64) + self.pack.added_length
        if seed is not None:
            order = draw.permutation(len(items), seed)
            items, lengths = items[order], lengths[order]
        starts = self._start_of(buffer) + edges_of(lengths)[:-1]
        # An empty record at the very end must not start a batch of its own.
        starts = np.minimum(starts, self._batches_before(len(self.buffers)) * self._batch_size - 1)
        return items, starts, starts + np.maximum(lengths - 1, 0)
