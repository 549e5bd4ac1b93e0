"""Arrow's IPC files (Feather) and streams, which is also what Hugging Face datasets saves.

A run of small record batches is a seekable block. A large batch is cut into blocks whose offset is their first row:
one chain if it is compressed, and else a chain for each, since any can then be read without the others.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import pyarrow as pa

from streambatch.core.checksum import checksum
from streambatch.core.columns import Table, join_tables
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, FieldPath
from streambatch.formats import arrow_messages
from streambatch.formats.arrow_file import ArrowFile, FileNotes
from streambatch.formats.arrow_messages import BATCH, DICTIONARY, FILE_MAGIC, SCHEMA, Message, Read
from streambatch.formats.arrow_slices import LargeBatch, can_slice
from streambatch.formats.arrow_tables import (
    ArrowTables,
    explained,
    leaves,
    media_codecs,
    range_columns,
    size_of,
    without_dictionaries,
)
from streambatch.formats.base import MAX_BLOCK, Block, Cursor, FetchedBlocks, Shard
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


class Arrow(ArrowTables):
    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        open_arrow = pa.ipc.open_file if location.read(0, 6) == b"ARROW1" else pa.ipc.open_stream
        with location.open() as file:
            return list(open_arrow(file).schema.names)

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._files: dict[Shard, ArrowFile] = {}
        self._paths: dict[str, FieldPath | None] = {}

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        if shard.compression:
            raise DataError(
                f"{shard.location} is an Arrow file inside {shard.compression}, which cannot seek; unpack it"
            )
        with explained(shard, "Arrow"), shard.location.open() as stream:
            read = _reading(stream)
            notes, batches = _survey(read, shard.size)
            file, row = ArrowFile(shard, notes), 0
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
        """Opening a stream takes as long as the rest, so blocks that need the same messages before them share one."""
        blocks, edges, tables = fetched.blocks, fetched.edges.tolist(), []
        files = [self._file(fetched.shard(number)) for number in range(len(blocks))]
        offsets, counts = blocks.offset.tolist(), blocks.records.tolist()
        for _, group in groupby(range(len(blocks)), lambda number: files[number].messages_before(offsets[number])):
            numbers = list(group)
            first, end, row = numbers[0], numbers[-1] + 1, 0
            with explained(files[first].shard, "Arrow"):
                rows = files[first].rows(offsets[first], fetched.data.data[edges[first] : edges[end]])
                if len(rows) != sum(counts[first:end]):
                    raise changed(files[first].shard, offsets[first])
                for number in numbers:
                    file, mine, row = files[number], rows.slice(row, counts[number]), row + counts[number]
                    tables.append(self._table(file, mine, file.first_row(offsets[number])))
        return join_tables(tables, within=fetched.data)

    def open(self, shard: Shard, chain: int) -> Cursor:
        with explained(shard, "Arrow"):
            return _Slices(self, self._file(shard), chain)

    def decode_copy(self, shard: Shard, block: Block, data: Bytes) -> Table:
        with explained(shard, "Arrow"):
            file = self._file(shard)
            offset = file.offset_of(block.chain)
            return self._table(file, file.rows(offset, data.data), file.first_row(offset) + block.offset)

    def _table(self, file: ArrowFile, rows: Any, first: int) -> Table:
        arrays = {name: array for name, _, array in leaves(rows)}
        return self.table(arrays | range_columns(file.ranges, first, len(rows), file.notes.rows), len(rows))

    def _file(self, shard: Shard) -> ArrowFile:
        """This takes no lock, which a fork could leave held; at worst two threads fetch the same schema."""
        file = self._files.get(shard)
        if file is None:
            with explained(shard, "Arrow"):
                file = ArrowFile(shard, FileNotes(**json.loads(shard.notes)))
            self._files = dict([*list(self._files.items())[-_FILES_REMEMBERED:], (shard, file)])
        return file


class _Slices(Cursor):
    def __init__(self, arrow: Arrow, file: ArrowFile, chain: int) -> None:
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


def _survey(read: Read, size: int) -> tuple[FileNotes, list[int]]:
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

    notes, batches = FileNotes(part(start, end), is_stream), []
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


def _blocks(file: ArrowFile, read: Read, batches: list[int], block_size: int) -> Iterator[tuple[int, Block, Any]]:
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


def _seekable(file: ArrowFile, read: Read, start: int, end: int) -> tuple[int, Block, Any]:
    data = read(start, end)
    rows = file.rows(start, data)
    rows.validate(full=True)
    return start, Block(start, len(data), size_of(without_dictionaries(rows)), len(rows), checksum(data)), rows


def _slices(file: ArrowFile, message: Message, step: int, block_size: int) -> Iterator[tuple[Block, Any]]:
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
