"""An index as it is read from its manifest and index file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Self

import numpy as np

from streambatch import formats
from streambatch.core.columns import Array, Ints
from streambatch.core.errors import DataError
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.schema import Field, MergedFields
from streambatch.formats.base import Blocks
from streambatch.index.base import Index, Page
from streambatch.index.columns import ROWS_AT_ONCE, ColumnName, Entries, as_array, narrowest, without_missing
from streambatch.index.lookup import ColumnLookup
from streambatch.index.manifest import Manifest, Section, StoredColumn, reporting_damage, require, sparse_dtype
from streambatch.index.page_reader import PageReader
from streambatch.index.pages import page_edges, page_of
from streambatch.index.sections import read_sections, streamed
from streambatch.index.shard_list import StoredShards, parse_blocks, parse_shards
from streambatch.storage import Location


@dataclass(frozen=True)
class _AllAtOnce:
    """What stands in for a `PageReader` in a small index."""

    shards: StoredShards
    blocks: Blocks
    has_all_blocks = True


@dataclass(frozen=True, eq=False)
class StoredIndex(Index):
    """`file` is the index file. `manifest.index` has its size and checksum, and `manifest.notes` what `save` got.

    `locations` says where the shards were found, if not by the names that the index has for them.
    """

    file: Location
    manifest: Manifest
    contents: _AllAtOnce | PageReader
    locations: Sequence[Location] | None = None

    @classmethod
    def open(cls, folder: Location, manifest: Manifest, content: IO[bytes] | None = None) -> Self:
        """Read the list of pages, or else all shards and blocks. `content` is the index file, if it is at hand."""
        file, format = folder / manifest.index_name, manifest.format

        def read(*sections: Section) -> Sequence[Array]:
            return [_part_of(content, section) for section in sections] if content else read_sections(file, *sections)

        contents: _AllAtOnce | PageReader
        if manifest.paging:
            contents = PageReader(file, manifest, *read(manifest.paging.pages))
        else:
            shard_data, block_data = read(manifest.shards, manifest.blocks)
            shards = parse_shards(file, shard_data, format)
            contents = _AllAtOnce(shards, parse_blocks(file, block_data, shards, format, manifest.records))
        fields = formats.class_of(format).delivered(manifest.fields)
        return cls(format, fields, manifest.fingerprint, manifest.records, file, manifest, contents)

    @cached_property
    def shards(self) -> StoredShards:
        return replace(self.contents.shards, locations=self.locations)

    @property
    def blocks(self) -> Blocks:
        return self.contents.blocks

    @property
    def has_all_blocks(self) -> bool:
        return self.contents.has_all_blocks

    @cached_property
    def pages(self) -> Ints:
        return self.contents.edges if isinstance(self.contents, PageReader) else page_edges(self.blocks)

    def page(self, number: int) -> Page:
        if isinstance(self.contents, _AllAtOnce):
            return page_of(self.shards, self.blocks, *self.pages[number : number + 2].tolist())
        return self.contents.page(number, self.locations)

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.lookup().lengths(name, axis)

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        if not isinstance(self.contents, PageReader):
            return None
        column = self.lookup().plain_lengths(name, axis)
        if isinstance(column, int):
            return PagedLengths.constant(column, narrowest(0, column) or np.dtype("u8"), np.diff(self.pages))
        return self.contents.lengths(column) if column else None

    def values(self, name: str) -> Array:
        return self.lookup().values(name)

    def lookup(self) -> ColumnLookup:
        dtypes = {name: stored.dtype if stored else None for name, stored in self.manifest.columns.items()}
        return ColumnLookup(self.fields, self.records, dtypes, self.column)

    def provisional_fields(self) -> dict[str, Field]:
        """The fields before they were settled, for merging with those of more records."""
        if self.manifest.paging:
            return dict(self.manifest.paging.provisional_fields)
        with_records = (self.shards.fields[shard] for shard in np.unique(self.blocks.shard).tolist())
        return MergedFields({id(fields): fields for fields in with_records}.values()).fields()

    def column(self, name: ColumnName) -> Array:
        """Fetch one column, with a value for every record."""
        stored, records = self._stored(name), self.records
        try:
            if stored.sparse:
                return as_array(self.entries(name), stored.dtype, records)
            data = read_sections(self.file, stored.section)[0].view(stored.dtype)
        except DataError:
            from streambatch.index.appended import column_after_append  # It imports this module.

            if (later := column_after_append(self, name)) is None:
                raise
            return later
        return data if len(data) == records else data.repeat(records)

    def entries(self, name: ColumnName) -> Iterator[Entries]:
        """Go through the values that a column has, in bounded memory. Damage may be reported only at the end."""
        stored, records, done = self._stored(name), self.records, 0
        dtype = sparse_dtype(stored.dtype, records) if stored.sparse else stored.dtype
        parts = streamed(self.file, stored.section, dtype)
        if not stored.sparse and stored.section.size == dtype.itemsize:
            (value,) = parts
            parts = (value.repeat(min(ROWS_AT_ONCE, records - start)) for start in range(0, records, ROWS_AT_ONCE))
        for part in parts:
            if stored.sparse:
                rows = part["row"].astype(np.int64)
                with reporting_damage(self.file):
                    require((np.diff(rows, prepend=done - 1, append=records) > 0).all(), "a column is out of order")
                entries = Entries(rows, part["value"])
            else:
                entries = Entries(range(done, done + len(part)), part)
            done = int(entries.rows[-1]) + 1
            if len((present := without_missing(name, entries)).values):
                yield present

    def _stored(self, name: ColumnName) -> StoredColumn:
        stored = self.manifest.columns[name]
        assert stored is not None
        return stored


def _part_of(content: IO[bytes], section: Section) -> Array:
    content.seek(section.offset)
    return np.frombuffer(content.read(section.size), np.uint8)
