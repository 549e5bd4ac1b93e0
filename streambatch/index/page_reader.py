"""Reading a large index a page at a time.

A run may go on for weeks, and an append removes the index file that it has opened. So whatever cannot be read from that
file is taken from the index that has replaced it, and must then have the checksum that was expected.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.paged_lengths import PagedLengths, summary_of
from streambatch.core.ranges import edges_of
from streambatch.formats.base import Blocks
from streambatch.index.base import Page
from streambatch.index.columns import ColumnName
from streambatch.index.listing import map_requests
from streambatch.index.manifest import Manifest, Section, reporting_damage, require
from streambatch.index.pages import COLUMN_PAGE, PAGE, page_of
from streambatch.index.sections import read_sections
from streambatch.index.shard_list import StoredShards, parse_blocks, parse_shards
from streambatch.storage import Location

if TYPE_CHECKING:
    from streambatch.index.stored import StoredIndex

T = TypeVar("T")


class PageReader:
    """`entries` is the stored list of pages. `shards` and `blocks` are those of all pages, fetched when asked for."""

    def __init__(self, file: Location, manifest: Manifest, entries: Array) -> None:
        self._file, self._manifest = file, manifest
        self._successor: StoredIndex | None = None
        with reporting_damage(file):
            self._pages = pages = entries.view(PAGE)
            sizes = np.array([pages[name] for name in ("records", "shards", "shards_size", "blocks_size")])
            require(((sizes > 0) & (sizes < 2**40)).all() and (pages["offset"] >= 0).all(), "a page has no size")
            require((pages["offset"] <= manifest.index.size - sizes[2] - sizes[3]).all(), "a page lies outside it")
            self.edges, self._first_shards = edges_of(pages["records"]), edges_of(pages["shards"])
            require(self.edges[-1] == manifest.records, f"its pages do not hold {manifest.records} records")

    @cached_property
    def shards(self) -> StoredShards:
        def own() -> StoredShards:
            (data,) = read_sections(self._file, self._manifest.shards)
            return parse_shards(self._file, data, self._manifest.format)

        def of_later(later: "StoredIndex") -> StoredShards | None:
            return later.shards.between(0, self._first_shards.item(-1)) if self._blocks_of(later) else None

        return self._either(own, of_later)

    @cached_property
    def blocks(self) -> Blocks:
        manifest = self._manifest

        def own() -> Blocks:
            (data,) = read_sections(self._file, manifest.blocks)
            return parse_blocks(self._file, data, self.shards, manifest.format, manifest.records)

        return self._either(own, self._blocks_of)

    def _blocks_of(self, later: "StoredIndex") -> Blocks | None:
        return _if_same(page_of([], later.blocks, 0, self._manifest.records).blocks, self._manifest.blocks.checksum)

    @property
    def has_all_blocks(self) -> bool:
        return "blocks" in vars(self)

    def page(self, number: int, locations: Sequence[Location] | None) -> Page:
        records, count, offset, shards_size, blocks_size, shards_checksum, blocks_checksum = self._pages[number].item()
        file, format, first_shard = self._file, self._manifest.format, self._first_shards.item(number)

        def own() -> Page:
            blocks_at = Section(offset + shards_size, blocks_size, blocks_checksum)
            shard_data, block_data = read_sections(file, Section(offset, shards_size, shards_checksum), blocks_at)
            shards = parse_shards(file, shard_data, format)
            return Page(shards, parse_blocks(file, block_data, shards, format, records))

        def of_later(later: "StoredIndex") -> Page | None:
            if number >= len(later.pages) - 1:
                return None
            page = page_of(*later.page(number), 0, records)
            if not later.manifest.paging:  # Its pages are parts of its whole lists of shards and blocks.
                shards = later.shards.between(first_shard, first_shard + count)
                page = Page(shards, replace(page.blocks, shard=page.blocks.shard - first_shard))
            return page if _if_same(page.blocks, blocks_checksum) else None

        shards, blocks = self._either(own, of_later)
        if locations is not None:
            assert isinstance(shards, StoredShards)
            shards = replace(shards, locations=locations[first_shard : first_shard + count])
        return Page(shards, blocks)

    def lengths(self, name: ColumnName) -> PagedLengths | None:
        """A column of whole numbers. None if it is sparse, and so has no pages."""
        stored, counts = self._manifest.columns[name], np.diff(self.edges)
        assert stored is not None
        if stored.pages is None and (stored.sparse or stored.section.size > stored.dtype.itemsize):
            return None
        try:
            (data,) = read_sections(self._file, stored.pages or stored.section)
        except DataError:
            return None  # Reading the whole column reports the damage, or finds the index that has replaced this one.
        if stored.pages is None:
            return PagedLengths.constant(data.view(stored.dtype).item(), stored.dtype, counts)
        with reporting_damage(self._file):
            entries = data.view(COLUMN_PAGE)
            offsets, end = entries["offset"], self._manifest.index.size - counts * stored.dtype.itemsize
            require(len(entries) == len(counts) and ((offsets >= 0) & (offsets <= end)).all(), "a column's pages")
        one = partial(self._lengths_in, name, stored.dtype, entries)
        fetch = partial(map_requests, one, remote=not self._file.is_local)
        return PagedLengths(counts, entries["summary"].copy(), stored.dtype, [(fetch, range(len(counts)))])

    def _lengths_in(self, name: ColumnName, dtype: np.dtype[np.generic], entries: Array, number: int) -> Array:
        offset, summary = entries[number].item()
        shortest, longest, _, expected = summary
        start, stop = self.edges[number : number + 2].tolist()
        if shortest == longest:
            return np.full(stop - start, longest, dtype)

        def own() -> Array:
            return read_sections(self._file, Section(offset, (stop - start) * dtype.itemsize, expected))[0].view(dtype)

        def of_later(later: "StoredIndex") -> Array | None:
            if later.records < stop or not later.manifest.columns.get(name):
                return None
            paged = later.contents.lengths(name) if isinstance(later.contents, PageReader) else None
            column = later.column(name) if paged is None else paged
            lengths = column.take(np.arange(start, stop)).astype(dtype)
            return lengths if summary_of(lengths) == summary else None

        return self._either(own, of_later)

    def _either(self, own: Callable[[], T], of_later: Callable[["StoredIndex"], T | None]) -> T:
        """Something from the index's own file or, if that has gone, from the index that has taken its place."""
        from streambatch.index import appended  # It imports this module.

        if self._successor is None:
            try:
                return own()
            except DataError:
                later = appended.present_index(self._file.parent)
                if later is None or later.file == self._file:
                    raise
                self._successor = later
        if (found := of_later(self._successor)) is None:
            raise appended.overwritten(self._file.parent)
        return found


def _if_same(blocks: Blocks, expected: int) -> Blocks | None:
    stored = np.array([column.view(np.int64) for column in vars(blocks).values()], "<i8")
    return blocks if checksum(stored.tobytes()) == expected else None
