"""Arrow's IPC files (Feather) and streams, which is also what Hugging Face datasets saves.

A run of small record batches is a seekable block. A large batch is cut into blocks whose offset is their first row:
one chain if it is compressed, and else a chain for each, since any can then be read without the others.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import pyarrow as pa

from streambatch.core.checksum import checksum
from streambatch.core.columns import Table, join_tables
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, FieldPath
from streambatch.formats import arrow_messages
from streambatch.formats.arrow_messages import BATCH, DICTIONARY, FILE_MAGIC, SCHEMA, Message, Read
from streambatch.formats.arrow_slices import LargeBatch, can_slice
from streambatch.formats.arrow_tables import (
    NO_THREADS,
    ArrowTables,
    check_names,
    explained,
    leaves,
    media_codecs,
    named_ranges,
    range_columns,
    size_of,
    without_dictionaries,
)
from streambatch.formats.base import MAX_BLOCK, Block, Cursor, FetchedBlock, FetchedBlocks, Shard
from streambatch.formats.compression import Bytes
from streambatch.formats.decoding import Decoding
from streambatch.formats.streams import changed
from streambatch.storage import Location

if TYPE_CHECKING:
    from streambatch.index.columns import Columns

SEEKABLE_BLOCKS = 4
"""A record batch up to this many times the block size is read whole."""

_FILES_REMEMBERED = 256
_MOST_ROWS = 1 << 40


@dataclass
class _Notes:
    """What reading needs besides a block. A part of the file is given as its offset, size and checksum.

    Attributes:
        schema: The part that holds the schema: a stream's first message, or a file's footer.
        dictionaries: For each such message, the offset from which it holds, its id, whether it only adds, and its part.
        large: For each large batch, its first chain and its offset.
        rows: The number of rows in the file.
        first_rows: The number of a batch's first row by its offset, only if the file has `named_ranges`.
    """

    schema: list[int]
    is_stream: bool
    dictionaries: list[list[int]] = field(default_factory=list)
    large: list[list[int]] = field(default_factory=list)
    rows: int = 0
    first_rows: dict[str, int] = field(default_factory=dict)


class _InTurn:
    """A file of some runs of whole messages. pyarrow keeps what `read` gives it, so the bytes are never copied."""

    closed = False

    def __init__(self, parts: list[Any]) -> None:
        self._parts = [memoryview(part) for part in parts]

    def read(self, size: int) -> memoryview:
        while len(self._parts) > 1 and not self._parts[0]:
            del self._parts[0]
        found, self._parts[0] = self._parts[0][:size], self._parts[0][size:]
        return found


class _File:
    """Has pyarrow read any batch of a file, by putting the schema and the batch's dictionaries in front of it."""

    def __init__(self, shard: Shard, notes: _Notes) -> None:
        self.shard, self.notes = shard, notes
        self._part = lru_cache(64)(self._read_part)
        self._schema_message = data = self._part(*notes.schema)
        if not notes.is_stream:
            self._schema_message = pa.ipc.open_file(FILE_MAGIC + bytes(2) + data).schema.serialize().to_pybytes()
        self.schema = pa.ipc.open_stream(self._schema_message).schema
        self.ranges = named_ranges(self.schema)
        check_names(self.schema.names)

    def _read_part(self, offset: int, size: int, expected: int) -> bytes:
        data = self.shard.location.read(offset, offset + size)
        if checksum(data) != expected:
            raise changed(self.shard, offset)
        return data

    def offset_of(self, chain: int) -> int:
        """Where the large batch starts that a chain lies in."""
        return self.notes.large[bisect_right(self.notes.large, chain, key=lambda entry: entry[0]) - 1][1]

    def rows(self, offset: int, messages: Any) -> Any:
        """The rows in the bytes of some batches, the first of which lies at `offset`."""
        stream = _InTurn([self._schema_message, *self._dictionaries(offset), messages])
        return pa.ipc.open_stream(pa.PythonFile(stream, "r"), options=NO_THREADS).read_all()

    def _dictionaries(self, offset: int) -> list[bytes]:
        parts: dict[int, list[list[int]]] = {}
        for start, number, adds, *part in self.notes.dictionaries:
            if start <= offset:
                parts[number] = [*parts.get(number, []), part] if adds else [part]
        return [self._part(*part) for group in parts.values() for part in group]


class Arrow(ArrowTables):
    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        open_arrow = pa.ipc.open_file if location.read(0, 6) == b"ARROW1" else pa.ipc.open_stream
        with location.open() as file:
            return list(open_arrow(file).schema.names)

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._files: dict[Shard, _File] = {}
        self._paths: dict[str, FieldPath | None] = {}

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        if shard.compression:
            raise DataError(
                f"{shard.location} is an Arrow file inside {shard.compression}, which cannot seek; unpack it"
            )
        with explained(shard, "Arrow"), shard.location.open() as stream:
            read = _reading(stream)
            notes, batches = _survey(read, shard.size)
            file, row = _File(shard, notes), 0
            self.scanned_media = media_codecs(file.schema)
            for offset, block, rows in _blocks(file, read, batches, block_size):
                if file.ranges:
                    notes.first_rows.setdefault(str(offset), row)
                self._paths |= {name: path for name, path, _ in leaves(rows)}
                yield block, self._table(file, rows, row)
                row += block.records
        shard.notes[:] = json.dumps(vars(notes), separators=(",", ":")).encode()

    def indexed(self, fields: dict[str, Field], columns: "Columns") -> tuple[dict[str, Field], "Columns"]:
        return super().indexed({name: replace(f, path=self._paths.get(name)) for name, f in fields.items()}, columns)

    def decode(self, fetched: FetchedBlocks) -> Table:
        return join_tables([self._decode(one) for one in fetched], within=fetched.data)

    def open(self, shard: Shard, chain: int) -> Cursor:
        with explained(shard, "Arrow"):
            return _Slices(self, self._file(shard), chain)

    def decode_copy(self, shard: Shard, block: Block, data: Bytes) -> Table:
        with explained(shard, "Arrow"):
            file = self._file(shard)
            return self.read(file, file.offset_of(block.chain), data.data, block.offset)

    def _decode(self, one: FetchedBlock) -> Table:
        with explained(one.shard, "Arrow"):
            return self.read(self._file(one.shard), one.block.offset, one.data.data)

    def read(self, file: _File, offset: int, messages: Any, skipped: int = 0) -> Table:
        """The table of checked messages that start `skipped` rows into the batch at `offset`."""
        return self._table(file, file.rows(offset, messages), file.notes.first_rows.get(str(offset), 0) + skipped)

    def _table(self, file: _File, rows: Any, first: int) -> Table:
        arrays = {name: array for name, _, array in leaves(rows)}
        return self.table(arrays | range_columns(file.ranges, first, len(rows), file.notes.rows), len(rows))

    def _file(self, shard: Shard) -> _File:
        """This takes no lock, which a fork could leave held; at worst two threads fetch the same schema."""
        file = self._files.get(shard)
        if file is None:
            file = _File(shard, _Notes(**json.loads(shard.notes)))
            self._files = dict([*list(self._files.items())[-_FILES_REMEMBERED:], (shard, file)])
        return file


class _Slices(Cursor):
    def __init__(self, arrow: Arrow, file: _File, chain: int) -> None:
        self._arrow, self._file, self._offset = arrow, file, file.offset_of(chain)
        self._batch: LargeBatch | None = None

    def read(self, block: Block) -> Table:
        return self._arrow.decode_copy(self._file.shard, block, np.asarray(self.copy(block)))

    def copy(self, block: Block) -> memoryview:
        shard = self._file.shard
        with explained(shard, "Arrow"):
            if self._batch is None:
                message = arrow_messages.read_message(shard.location.read, self._offset, shard.size)
                if message is None:
                    raise changed(shard, self._offset)
                self._batch = LargeBatch(shard.location.read, message, self._file.schema)
            data = self._batch.slice(block.offset, block.records)
            if checksum(data) != block.checksum:
                raise changed(shard, self._offset)
            return memoryview(data).cast("B")

    def close(self) -> None:
        self._batch = None


def _survey(read: Read, size: int) -> tuple[_Notes, list[int]]:
    """Go through the headers, and give the notes with the offset of each batch that has rows."""
    head = read(0, min(size, len(FILE_MAGIC)))
    if head.startswith(b"FEA1"):
        raise pa.ArrowInvalid("it has the first version of Feather, and only the second is Arrow")
    if is_stream := head != FILE_MAGIC:
        messages = arrow_messages.in_stream(read, size)
        first = next(messages, None)
        if first is None or first.kind != SCHEMA:
            raise pa.ArrowInvalid("it does not start with a schema")
        start, end = 0, first.end
    else:
        start, end = arrow_messages.footer_start(read, size), size
        messages = arrow_messages.in_file(read, size, read(start, end))

    def part(start: int, end: int) -> list[int]:
        return [start, end - start, checksum(read(start, end))]

    notes, batches = _Notes(part(start, end), is_stream), []
    for message in messages:
        if message.kind == DICTIONARY:
            holds_from = message.offset if is_stream else 0
            notes.dictionaries.append([holds_from, *message.dictionary, *part(message.offset, message.end)])
        elif message.kind != BATCH or not 0 <= message.rows <= _MOST_ROWS:
            raise pa.ArrowInvalid(f"the message at byte {message.offset:,} is no record batch")
        elif message.rows:
            batches.append(message.offset)
            notes.rows += message.rows
    return notes, batches


def _blocks(file: _File, read: Read, batches: list[int], block_size: int) -> Iterator[tuple[int, Block, Any]]:
    """Each block and its rows, after the offset of the batch that it starts in."""
    start = end = size = chains = 0
    is_sliceable = all(map(can_slice, file.schema.types))
    for offset in batches:
        message = arrow_messages.read_message(read, offset, file.shard.size)
        assert message is not None
        more = max(LargeBatch(read, message, file.schema).raw_size, message.body_size, 8 * message.rows)
        if size and (offset != end or size + more > block_size):
            yield _seekable(file, read, start, end)
            size = 0
        if more > SEEKABLE_BLOCKS * block_size and is_sliceable:
            file.notes.large.append([chains, offset])
            for block, rows in _slices(file, message, max(message.rows * block_size // more, 1), block_size):
                yield offset, block._replace(chain=chains), rows
                chains += not message.codec
            chains += 1
        elif more > MAX_BLOCK:
            raise pa.ArrowInvalid(f"a record batch has {more:,} bytes, above the limit of {MAX_BLOCK:,} for its types")
        else:
            start, end, size = start if size else offset, message.end, size + more
    if size:
        yield _seekable(file, read, start, end)


def _seekable(file: _File, read: Read, start: int, end: int) -> tuple[int, Block, Any]:
    data = read(start, end)
    rows = file.rows(start, data)
    rows.validate(full=True)
    return start, Block(start, len(data), size_of(without_dictionaries(rows)), len(rows), checksum(data)), rows


def _slices(file: _File, message: Message, step: int, block_size: int) -> Iterator[tuple[Block, Any]]:
    """Cut a large batch into blocks of `step` rows, and of fewer where its rows are much larger than the average."""
    batch, row = LargeBatch(file.shard.location.read, message, file.schema), 0
    while row < message.rows:
        count = min(step, message.rows - row)
        while len(data := batch.slice(row, count)) > SEEKABLE_BLOCKS * block_size and count > 1:
            count = max(count * block_size // len(data), 1)
        rows = file.rows(message.offset, data)
        rows.validate(full=True)
        share = max(message.body_size * len(data) // max(batch.raw_size, len(data)), 1)
        yield Block(row, share, size_of(without_dictionaries(rows)), count, checksum(data)), rows
        row += count


def _reading(stream: BinaryIO) -> Read:
    """Headers and small batches come through a stream, which reads ahead."""

    def read(start: int, end: int) -> bytes:
        stream.seek(start)
        return stream.read(end - start)

    return read
