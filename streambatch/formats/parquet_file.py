"""A Parquet file as pyarrow gets to see it: no byte reaches the decoder before it has passed a checksum.

A block has one checksum, which cannot vouch for a few columns of a large row group. So every column chunk is cut
into spans, and the checksums of the spans and of the footer are kept in the shard's notes.
"""

import io
import itertools
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streambatch.core.checksum import checksum
from streambatch.core.errors import DataError
from streambatch.formats.arrow_tables import named_ranges
from streambatch.formats.base import Shard

SPAN = 1 << 20
MAX_FOOTER = 1 << 30
CACHED_FOOTERS = 2048
CACHED_FOOTER_BYTES = 32 << 20
_MAGIC = b"PAR1"
_TAIL = 8
_NOTE = np.dtype([("start", "<u8"), ("checksum", "<u8")])


def changed(shard: Shard) -> DataError:
    return DataError(
        f"{shard.location} is damaged or has changed since it was indexed (a checksum differs); "
        "restore it, or run `streambatch index` on the source again"
    )


def note(shard: Shard, start: int, data: bytes) -> None:
    shard.notes.extend(np.array((start, checksum(data)), _NOTE).tobytes())


def digest(notes: bytearray) -> int:
    """One checksum for several spans, whatever the order in which pyarrow asked for them."""
    return checksum(np.unique(np.frombuffer(notes, _NOTE)).tobytes())


class Footer:
    """A file's metadata, with the byte range of each row group and the edges of the spans."""

    def __init__(self, data: bytes, start: int) -> None:
        self.size, self.checksum = len(data), checksum(data)
        self.metadata = pq.read_metadata(pa.BufferReader(data))
        self.schema = self.metadata.schema.to_arrow_schema()
        self.ranges = named_ranges(self.schema)
        groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
        self.rows: list[int] = [group.num_rows for group in groups]
        columns = range(self.metadata.num_columns)
        chunks = [[_extent(group.column(number)) for number in columns if group.num_rows] for group in groups]
        flat = [extent for extents in chunks for extent in extents]
        if any(not 0 <= low <= high <= start for low, high in flat) or min(self.rows, default=0) < 0:
            raise pa.ArrowInvalid("its footer points outside the file")
        self.starts = np.array([min((low for low, _ in extents), default=-1) for extents in chunks], np.int64)
        self.ends = np.array([max((high for _, high in extents), default=-1) for extents in chunks], np.int64)
        self.chunk_edges = {0, start, start + self.size, *(edge for extent in flat for edge in extent)}
        edges = sorted(self.chunk_edges)
        steps = [edge for low, high in itertools.pairwise(edges) for edge in range(low, high, SPAN)]
        self.edges = np.array([*steps, edges[-1]], np.int64)

    @classmethod
    def scan(cls, shard: Shard) -> "Footer":
        """Read the footer for the first time, and start the shard's notes with it."""
        tail = shard.location.read(max(shard.size - _TAIL, 0), shard.size)
        size = int.from_bytes(tail[:4], "little") + _TAIL
        if tail[4:] != _MAGIC or size > min(shard.size, MAX_FOOTER):
            raise pa.ArrowInvalid("it does not end in a footer, so it is cut short, encrypted or of another format")
        start = shard.size - size
        data = shard.location.read(start, shard.size)
        _try_column_metadata(data, shard.size)
        shard.notes.clear()
        note(shard, start, data)
        return cls(data, start)


class _Unreadable(io.RawIOBase):
    """A file that has a size but no content."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise EOFError


def _try_column_metadata(footer: bytes, size: int) -> None:
    """Have pyarrow's reader look at every column chunk's metadata, up to the point where it wants data.

    It raises an error for damage that would abort the process if `RowGroupMetaData.column` met it first.
    """
    metadata = pq.read_metadata(pa.BufferReader(footer))
    file = pq.ParquetFile(_Unreadable(size), metadata=metadata, buffer_size=1, pre_buffer=False)
    for group in range(metadata.num_row_groups):
        with suppress(EOFError):
            next(file.iter_batches(1, [group], use_threads=False), None)


def _extent(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


class Footers:
    """The footers read last, so that a shard's blocks share one request and one parse.

    It takes no lock, which a fork could leave held; at worst two threads fetch the same footer.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Footer] = {}

    def of(self, shard: Shard) -> Footer:
        first = np.frombuffer(shard.notes, _NOTE, 1)[0]
        start, expected = key = int(first["start"]), int(first["checksum"])
        if footer := self._known.get(key):
            return footer
        data = shard.location.read(start, shard.size)
        if checksum(data) != expected:
            raise changed(shard)
        footer, known = Footer(data, start), self._known.copy()
        total = sum(other.size for other in known.values())
        while known and (total > CACHED_FOOTER_BYTES or len(known) >= CACHED_FOOTERS):
            total -= known.pop(next(iter(known))).size
        self._known = known | {key: footer}
        return footer


class CheckedFile(io.RawIOBase):
    """Serves reads from `held`, bytes at an offset that were checked already, or else from checked spans.

    While `scanning`, checksums are noted instead of compared. One span per column that is being read stays in
    memory, and for a remote file the one after it.
    """

    def __init__(
        self, shard: Shard, footer: Footer, held: tuple[int, Any] = (0, b""), *, scanning: bool = False
    ) -> None:
        self._shard, self._footer, self._scanning = shard, footer, scanning
        self._held_start, self._held = held[0], memoryview(held[1])
        self._position = 0
        self._spans: dict[int, bytes] = {}
        self._ahead: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, min(self._position + size, self._shard.size)
        self._position = end
        if self._held_start <= start and end <= self._held_start + len(self._held):
            return bytes(self._held[start - self._held_start : end - self._held_start])
        edges, parts = self._footer.edges, []
        for number in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(end)):
            low, high = edges[number : number + 2].tolist()
            data = self._spans.pop(number, None) or self._load(number)
            if end < high:
                self._spans[number] = data
            parts.append(data if start <= low and high <= end else memoryview(data)[max(start - low, 0) : end - low])
        return b"".join(parts)

    def close(self) -> None:
        for future in self._ahead.values():
            future.cancel()
        self._ahead.clear()
        self._spans.clear()
        super().close()

    def _load(self, number: int) -> bytes:
        location = self._shard.location
        start, end, *after = self._footer.edges[number : number + 3].tolist()
        if not location.is_local and end not in self._footer.chunk_edges:
            self._ahead[number + 1] = location.fetch(end, after[0])
        data = self._ahead.pop(number).result() if number in self._ahead else location.read(start, end)
        if self._scanning:
            note(self._shard, start, data)
        else:
            notes = np.frombuffer(self._shard.notes, _NOTE)
            if checksum(data) not in notes["checksum"][notes["start"] == start].tolist():
                raise changed(self._shard)
        return data
