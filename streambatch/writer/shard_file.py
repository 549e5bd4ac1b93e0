"""One shard on its way to the store.

A background thread compresses blocks. It does nothing else, because each further step would wait for the GIL.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import xxhash
import zstandard

from streambatch.core.checksum import checksum
from streambatch.formats import raw_frames
from streambatch.formats.base import LARGE_RECORD, Block, Shard
from streambatch.index.base import ShardIndex
from streambatch.index.measure import Measurer
from streambatch.storage import Location
from streambatch.writer.members import Classified

_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_DFAST, window_log=19, hash_log=14, chain_log=6, search_log=1, min_match=7
)
"""About level 1's speed, but with hardly a table for short matches. In arrays those slow reading and save nothing."""

_WORTH_COMPRESSING = 0.85
_BACKLOG = 4 << 20
_END_OF_TAR = bytes(1024)


class ShardFile:
    def __init__(self, location: Location, block_size: int, compress: bool) -> None:
        self.raw_size = 0
        self._location, self._block_size = location, block_size
        self._compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS) if compress else None
        self._measurer = Measurer()
        self._records: list[bytes] = []
        self._held = 0
        self._pending: deque[tuple[Future[bytes], int, int]] = deque()
        self._backlog = 0
        self._blocks: list[Block] = []
        self._size, self._digest = 0, xxhash.xxh3_64()
        self._stack = ExitStack()
        self._file = self._stack.enter_context(location.create())
        self._thread = ThreadPoolExecutor(1, "streambatch-writer")

    def add(self, record: bytes, classified: Classified) -> None:
        size = len(record)
        if size >= LARGE_RECORD or self._held + size > self._block_size:
            self._end_block()
        self._measurer.add_classified(classified)
        self._records.append(record)
        self._held += size
        self.raw_size += size
        if size >= LARGE_RECORD:
            self._end_block()

    def finish(self) -> ShardIndex:
        """Publish the file."""
        self._end_block()
        self._write_blocks(0)
        self._thread.shutdown()
        self._write(self._stored(_END_OF_TAR))
        self._stack.close()
        shard = Shard(self._location, self._size, "zstd" if self._compressor else None)
        return ShardIndex(shard, self._digest.hexdigest(), self._blocks, *self._measurer.finish())

    def discard(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        reason = InterruptedError("the shard was discarded")
        with suppress(OSError):
            self._stack.__exit__(type(reason), reason, None)

    def _end_block(self) -> None:
        if self._records:
            raw = b"".join(self._records)
            self._pending.append((self._thread.submit(self._stored, raw), len(raw), len(self._records)))
            self._backlog += len(raw)
            self._records, self._held = [], 0
            self._write_blocks(_BACKLOG)

    def _write_blocks(self, backlog: int) -> None:
        """Write the blocks that are ready, waiting for them while more than `backlog` bytes are not."""
        while self._pending and (self._backlog > backlog or self._pending[0][0].done()):
            future, raw_size, records = self._pending.popleft()
            stored = future.result()
            self._blocks.append(Block(self._size, len(stored), raw_size, records, checksum(stored)))
            self._write(stored)
            self._backlog -= raw_size

    def _stored(self, raw: bytes) -> bytes:
        if self._compressor is None:
            return raw
        frame = self._compressor.compress(raw)
        return frame if len(frame) <= _WORTH_COMPRESSING * len(raw) else raw_frames.frame(raw)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
        self._size += len(data)
