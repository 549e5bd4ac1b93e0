"""The source for indexed shards, in any format and on any store."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.columns import KEY, Array, Ints
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.ranges import run_of
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.decoding import Decoding
from streambatch.formats.reader import BlockReader
from streambatch.index import appended
from streambatch.index.base import Index
from streambatch.index.manifest import records_identity
from streambatch.index.stored import StoredIndex
from streambatch.sources.base import BlockMap, Reader, Source
from streambatch.sources.shard_pages import LoadedPage, LoadedPages
from streambatch.sources.shard_reader import ShardReader
from streambatch.storage import BlockCache


class ShardSource(Source):
    def __init__(self, index: Index, decoding: Decoding, cache: BlockCache | None = None) -> None:
        self.index, self.decoding, self.cache = index, decoding, cache
        known = {KEY: Field("text"), **index.fields}
        self.fields = {name: known[name] for name in decoding.fields or [name for name in index.fields if name != KEY]}
        if formats.is_own(index.format) and not decoding.decode:
            as_bytes = {
                n: Field("bytes", optional=f.optional, path=f.path, codec=f.codec) for n, f in self.fields.items()
            }
            self.fields = {name: field if name == KEY else as_bytes[name] for name, field in self.fields.items()}
        self.pages, self.fingerprint = index.pages, index.fingerprint
        self._loaded_pages = LoadedPages(index)
        self.is_remote = not self._page_of(0)[0].shards[0].location.is_local
        # This imports the format's module here, or every forked worker would import it anew in every epoch.
        formats.get(index.format, index.fields, decoding)

    def __len__(self) -> int:
        return self.index.records

    @cached_property
    def _whole(self) -> LoadedPage:
        return LoadedPage.of(self.index.shards, self.index.blocks)

    @property
    def blocks(self) -> BlockMap:  # type: ignore[override]
        return self._whole.map

    def blocks_near(self, ids: Ints) -> BlockMap:
        return (None if self.index.has_all_blocks else self._loaded_pages.blocks_near(ids)) or self.blocks

    def open(self, meter: Meter) -> Reader:
        format = formats.get(self.index.format, self.index.fields, self.decoding)

        def reader_of(page: LoadedPage) -> BlockReader:
            return BlockReader(format, page.shards, page.blocks, self.cache, meter)

        if self.index.has_all_blocks:
            return ShardReader(np.array([0, len(self)]), lambda _: self._whole, reader_of)
        return ShardReader(self.index.pages, lambda number: self._loaded_pages.get([number])[0], reader_of)

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.index.lengths(name, axis)

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        return self.index.paged_lengths(name, axis)

    def values(self, name: str) -> Array:
        return self.index.values(name)

    def describe(self, record_id: int) -> str:
        return f"record {record_id} ({self.file_and_row(record_id)[0]})"

    def file_and_row(self, record_id: int) -> tuple[str, int]:
        page, first_id = self._page_of(record_id)
        shard = page.blocks.shard.item(run_of(page.map.edges, record_id - first_id))
        first_id += page.map.edges.item(page.blocks.shard.searchsorted(shard))
        return str(page.shards[shard].location), record_id - first_id

    def _page_of(self, record_id: int) -> tuple[LoadedPage, int]:
        """The page that holds a record, and the id of its first one."""
        if self.index.has_all_blocks:
            return self._whole, 0
        number = run_of(self.index.pages, record_id)
        return self._loaded_pages.get([number])[0], self.index.pages.item(number)

    def earlier_fingerprints(self, records: int) -> Iterator[str]:
        if isinstance(self.index, StoredIndex):
            yield from appended.earlier_versions(self.index)
            yield from appended.fingerprints_of_first_files(self.index, records)

    def named_ranges(self) -> list[tuple[str, range]]:
        """A range for each shard, named after its fields and the checksums of its blocks."""
        index = self.index
        schema = records_identity(index.format, index.fields)
        if self.decoding != Decoding():
            schema += repr(self.decoding).encode()
        first_blocks = index.first_blocks().tolist()
        return [
            (
                xxhash.xxh3_128_hexdigest(schema + index.blocks.checksum[first:end].tobytes()),
                range(self.blocks.edges[first], self.blocks.edges[end]),
            )
            for first, end in pairwise(first_blocks)
        ]
