"""Plain, gzip and zstd containers: telling them apart, and getting all of their bytes or an error."""

import gzip
import io
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Literal, TypeAlias

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from streambatch.core.errors import DataError
from streambatch.formats.base import FetchedBlock, Shard

Bytes: TypeAlias = NDArray[np.uint8]

MAX_ZSTD_HISTORY = 1 << 31
"""How far back a zstd frame may refer, which is what `zstd --long=31` writes."""

_CHUNK = 1 << 20
_MOST_AHEAD = 6
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_RUN_BLOCK = 1
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError)
_threads = threading.local()


def sniff(head: bytes) -> Literal["gzip", "zstd"] | None:
    """Name a file's compression from its first four bytes or more."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    return "zstd" if head.startswith(_ZSTD_MAGIC) or _is_skippable(head) else None


def inflate_into(out: Bytes, block: FetchedBlock) -> None:
    """Fill `out` with the first raw bytes of a block, without holding the GIL for the work."""
    shard, filled = block.shard, 0
    if shard.compression is None:
        out[:] = block.data
        return
    reader = (
        gzip.GzipFile(fileobj=io.BytesIO(block.data.data))
        if shard.compression == "gzip"
        else _decompressor().stream_reader(block.data.data, read_across_frames=True)
    )
    try:
        while filled < len(out) and (count := reader.readinto(out.data[filled:])):
            filled += count
    except _DAMAGE as error:
        raise _damaged(shard, error) from error
    if filled < len(out):
        raise _damaged(shard, f"a block has {filled:,} bytes where the index expects {len(out):,}")


class RawStream:
    """A shard's uncompressed bytes, front to back. It ends only where the container really and rightly ends."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.stored = _Stored(shard)
        self._reader: io.RawIOBase | gzip.GzipFile | zstandard.ZstdDecompressionReader = self.stored
        if shard.compression == "gzip":
            self._reader = gzip.GzipFile(fileobj=io.BufferedReader(self.stored, _CHUNK))
        elif shard.compression == "zstd":
            frames = _WholeFrames(io.BufferedReader(self.stored, _CHUNK))
            decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_HISTORY)
            self._reader = decompressor.stream_reader(frames, read_across_frames=True)  # type: ignore[arg-type]

    def fill(self, out: Bytes) -> int:
        """Read into `out` and return the count, which is short only at the end."""
        filled = 0
        try:
            while filled < len(out) and (count := self._reader.readinto(out.data[filled : filled + 8 * _CHUNK])):
                filled += count
        except _DAMAGE as error:
            raise _damaged(self.shard, error) from error
        return filled

    def close(self) -> None:
        self.stored.close()


class _Stored(io.RawIOBase):
    """A shard's stored bytes, counted and hashed as they pass."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.position = 0
        self.hash = xxhash.xxh3_64()
        self._starts = iter(range(0, shard.size, _CHUNK))
        self._ahead: deque[Future[bytes]] = deque()
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        out = buffer[: self._shard.size - self.position]
        if not len(out):
            return 0
        if self._shard.location.is_local:
            self._shard.location.read_into(out, self.position)
        else:
            self._held = self._held or self._next_chunk()
            out = out[: len(self._held)]
            out[:], self._held = self._held[: len(out)], self._held[len(out) :]
        self.hash.update(out)
        self.position += len(out)
        return len(out)

    def close(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
        super().close()

    def _next_chunk(self) -> memoryview:
        """Keep more requests in flight the longer reading goes on, so that a short read wastes little."""
        wanted = min(2 + self.position // _CHUNK, _MOST_AHEAD)
        for start in islice(self._starts, wanted - len(self._ahead)):
            self._ahead.append(self._shard.location.fetch(start, min(start + _CHUNK, self._shard.size)))
        chunk = self._ahead[0].result()
        self._ahead.popleft()
        return memoryview(chunk)


class _WholeFrames:
    """Feeds zstd frames to a decompressor while following their structure.

    The library's bounded reader takes a file that stops inside a frame for a short one, and its other interface,
    which does notice, has no limit on how much it returns at once.
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._parts = self._follow()

    def read(self, size: int) -> bytes:
        parts, total = [], 0
        while total < size and (part := next(self._parts, b"")):
            parts.append(part)
            total += len(part)
        return b"".join(parts)

    def _follow(self) -> Iterator[bytes]:
        while magic := self._file.read(4):
            if magic == _ZSTD_MAGIC:
                yield from self._frame()
            elif _is_skippable(magic):
                size = int.from_bytes(self._take(4), "little")
                for start in range(0, size, _CHUNK):
                    self._take(min(_CHUNK, size - start))
            else:
                raise zstandard.ZstdError(f"{magic!r} does not start a frame")

    def _frame(self) -> Iterator[bytes]:
        head = _ZSTD_MAGIC + self._take(1)
        head += self._take(zstandard.frame_header_size(head) - len(head))
        yield head
        last = False
        while not last:
            header = self._take(3)
            bits = int.from_bytes(header, "little")
            last, kind, size = bool(bits & 1), bits >> 1 & 3, bits >> 3
            yield header + self._take(1 if kind == _RUN_BLOCK else size)
        if zstandard.get_frame_parameters(head).has_checksum:
            yield self._take(4)

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError("it ends inside a frame")
        return data


def _is_skippable(head: bytes) -> bool:
    return head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5


def _decompressor() -> zstandard.ZstdDecompressor:
    if not hasattr(_threads, "zstd"):
        _threads.zstd = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_HISTORY)
    decompressor: zstandard.ZstdDecompressor = _threads.zstd
    return decompressor


def _damaged(shard: Shard, cause: object) -> DataError:
    return DataError(
        f"the {shard.compression} stream in {shard.location} is damaged or cut short ({cause}); "
        "restore the file from a good copy"
    )
