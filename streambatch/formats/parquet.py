"""Parquet files. A run of small row groups is a seekable block, and a large row group is a chain.

A chain has the number of its first row group, and a chain's block has the number of its first row as its offset.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streambatch.core.checksum import checksum
from streambatch.core.columns import Table, join_tables
from streambatch.core.schema import Field
from streambatch.formats.arrow_tables import (
    NO_THREADS,
    ArrowTables,
    check_names,
    explained,
    media_codecs,
    range_columns,
    size_of,
    without_dictionaries,
)
from streambatch.formats.base import Block, Cursor, FetchedBlock, FetchedBlocks, Shard
from streambatch.formats.compression import Bytes
from streambatch.formats.decoding import Decoding
from streambatch.formats.parquet_file import SPAN, CheckedFile, Footer, Footers, digest
from streambatch.storage import Location

if TYPE_CHECKING:
    from streambatch.index.stored import StoredIndex

SEEKABLE_BLOCKS = 4
"""A row group up to this many times the block size is read whole."""

_FIRST_ROWS = 16
_MOST_ROWS = 1 << 16
_ROWS_PER_PAGE = 1024
"""Writers put so many rows in a page however large they are."""


class Parquet(ArrowTables):
    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        with location.open() as file:
            return list(pq.read_schema(file).names)

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._footers = Footers()

    @classmethod
    def upgraded(cls, index: "StoredIndex") -> Mapping[str, Field]:
        """Version 0.1 did not mark images and audio. One footer says which they are, so no new scan is needed."""
        holding_bytes = {measure.path[0] for measure in index.manifest.columns if measure.path[1:] == ("bytes",)}
        if all(field.codec for name, field in index.fields.items() if name in holding_bytes):
            return index.fields
        shard = index.shards[index.blocks.shard.item(0)]
        with explained(shard, "Parquet"):
            media = media_codecs(Footers().of(shard).schema)
        return {name: replace(field, codec=field.codec or media.get(name)) for name, field in index.fields.items()}

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        with explained(shard, "Parquet"):
            footer = Footer.scan(shard)
            self.scanned_media = media_codecs(footer.schema)
            for groups in _runs(footer, block_size):
                small = _scan_seekable(shard, footer, groups, block_size)
                for block, rows in [small] if small else _scan_chain(shard, footer, groups, block_size):
                    rows.validate(full=True)
                    yield block, self._table(rows, footer, groups[0], 0 if small else block.offset)

    def decode(self, fetched: FetchedBlocks) -> Table:
        return join_tables([self._decode(one) for one in fetched])

    def open(self, shard: Shard, chain: int) -> Cursor:
        with explained(shard, "Parquet"):
            footer = self._footers.of(shard)
            groups = range(chain, len(footer.rows))
            rows = _Rows(CheckedFile(shard, footer), footer, groups, self.wanted)
            return _Chain(shard, rows, partial(self._table, footer=footer, group=chain))

    def decode_copy(self, shard: Shard, block: Block, data: Bytes) -> Table:
        with explained(shard, "Parquet"):
            rows = pa.ipc.open_stream(pa.py_buffer(data), options=NO_THREADS).read_next_batch()
            return self._table(rows, self._footers.of(shard), block.chain, block.offset)

    def copied_fields(self) -> list[str] | None:
        return self.wanted

    def held_by_cursor(self, raw_size: int, records: int) -> int:
        """A page of each column, both stored and decoded."""
        return 2 * raw_size * min(records, _ROWS_PER_PAGE) // records

    def _decode(self, one: FetchedBlock) -> Table:
        shard, block, data = one
        with explained(shard, "Parquet"):
            footer = self._footers.of(shard)
            groups = np.flatnonzero((block.offset <= footer.starts) & (footer.starts < block.offset + block.size))
            file = CheckedFile(shard, footer, (block.offset, data))
            with closing(_Rows(file, footer, groups.tolist(), self.wanted)) as rows:
                return self._table(rows.take(block.records), footer, groups.item(0))

    def _table(self, rows: Any, footer: Footer, group: int, offset: int = 0) -> Table:
        """The table of rows that start `offset` rows into a row group."""
        arrays = dict(zip(rows.schema.names, rows.columns, strict=True))
        if footer.ranges:
            arrays |= range_columns(footer.ranges, sum(footer.rows[:group]) + offset, len(rows), sum(footer.rows))
        return self.table(arrays, len(rows))


class _Rows:
    """The rows of some row groups, front to back, in batches of any size. It starts no thread."""

    def __init__(self, file: CheckedFile, footer: Footer, groups: Sequence[int], names: list[str] | None) -> None:
        self._file = file
        self._reader = pq.ParquetFile(
            file, metadata=footer.metadata, buffer_size=SPAN, pre_buffer=False, page_checksum_verification=True
        ).reader
        schema = self._reader.schema_arrow
        check_names(schema.names)
        wanted = set(schema.names if names is None else names)
        columns = [number for number, path in enumerate(self._reader.column_paths) if path[0] in wanted]
        groups = [group for group in groups if footer.rows[group]]
        # With no column to read pyarrow ignores changes of batch size, so read one that nobody looks at.
        self._batches = self._reader.iter_batches(1, groups, column_indices=columns or [0], use_threads=False)

    def take(self, count: int) -> Any:
        parts = []
        while count > 0:
            self._reader.set_batch_size(count)
            batch = next(self._batches, None)
            if batch is None or len(batch) > count:
                raise pa.ArrowInvalid("a row group does not have the rows that the footer promises")
            parts.append(without_dictionaries(batch))
            count -= len(batch)
        return _joined(parts)

    def sized(self, count: int, block_size: int) -> Iterator[Any]:
        """Take `count` rows in batches of about `block_size` bytes. The footer knows only encoded sizes."""
        step, parts, size = _FIRST_ROWS, [], 0
        while count:
            parts.append(self.take(min(step, count)))
            count, size = count - len(parts[-1]), size + size_of(parts[-1])
            step = min(max(step * block_size // (4 * size_of(parts[-1])), 1), 4 * step, _MOST_ROWS)
            if size >= block_size or not count:
                yield _joined(parts)
                parts, size = [], 0

    def close(self) -> None:
        self._batches.close()
        self._file.close()


class _Chain(Cursor):
    def __init__(self, shard: Shard, rows: _Rows, to_table: Callable[..., Table]) -> None:
        self._shard, self._rows, self._to_table = shard, rows, to_table
        self._position = 0

    def read(self, block: Block) -> Table:
        rows = self._rows_of(block)
        with explained(self._shard, "Parquet"):
            return self._to_table(rows, offset=block.offset)

    def copy(self, block: Block) -> memoryview:
        rows, sink = self._rows_of(block).replace_schema_metadata(), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_batch(rows)
        return memoryview(sink.getvalue())

    def _rows_of(self, block: Block) -> Any:
        if block.offset < self._position:
            raise ValueError(f"row {block.offset:,} of a row group of {self._shard.location} lies behind the cursor")
        with explained(self._shard, "Parquet"):
            while self._position < block.offset:
                self._position += len(self._rows.take(min(block.offset - self._position, max(block.records, 64))))
            self._position += block.records
            return self._rows.take(block.records)

    def close(self) -> None:
        self._rows.close()


def _joined(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def _runs(footer: Footer, block_size: int) -> Iterator[list[int]]:
    """Gather tiny row groups that follow one another in the file. Empty ones are left out."""
    run: list[int] = []
    size = 0
    for group in np.flatnonzero(footer.rows).tolist():
        more = max(footer.metadata.row_group(group).total_byte_size, footer.ends[group] - footer.starts[group])
        if run and size + more > block_size:
            yield run
            run, size = [], 0
        run.append(group)
        size += more
    if run:
        yield run


def _scan_seekable(shard: Shard, footer: Footer, groups: list[int], block_size: int) -> tuple[Block, Any] | None:
    """Make one block of row groups, unless they are too large or other row groups lie among their bytes."""
    start, end, limit = int(footer.starts[groups].min()), int(footer.ends[groups].max()), SEEKABLE_BLOCKS * block_size
    if end - start > limit or np.count_nonzero((start <= footer.starts) & (footer.starts < end)) != len(groups):
        return None
    data, count = shard.location.read(start, end), sum(footer.rows[group] for group in groups)
    with closing(_Rows(CheckedFile(shard, footer, (start, data), scanning=True), footer, groups, None)) as reader:
        rows = next(reader.sized(count, limit))
    return (Block(start, end - start, size_of(rows), count, checksum(data)), rows) if len(rows) == count else None


def _scan_chain(shard: Shard, footer: Footer, groups: list[int], block_size: int) -> Iterator[tuple[Block, Any]]:
    count, stored = sum(footer.rows[group] for group in groups), int((footer.ends - footer.starts)[groups].sum())
    row, noted = 0, len(shard.notes)
    with closing(_Rows(CheckedFile(shard, footer, scanning=True), footer, groups, None)) as reader:
        for rows in reader.sized(count, block_size):
            end = row + len(rows)
            # The spans do the checking. This only makes the dataset's fingerprint follow the content.
            content = digest(shard.notes[noted:]) if end == count else footer.checksum
            share = stored * end // count - stored * row // count
            yield Block(row, max(share, 1), size_of(rows), len(rows), content, groups[0]), rows
            row = end
