"""Dividing an index into pages, and writing them.

A page is a run of whole shards. Where it ends follows from the shards before it alone, so an append changes only the
last page. A large index stores each page's shards and blocks a second time, after everything that a small one has.
"""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import IO

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.paged_lengths import SUMMARY, summary_of
from streambatch.core.ranges import changes, edges_of
from streambatch.formats.base import Blocks, Shard
from streambatch.index.base import Page, ShardIndex
from streambatch.index.manifest import Section, StoredColumn
from streambatch.index.sections import append_section
from streambatch.index.shard_list import BLOCK_ROWS, ShardList, block_rows
from streambatch.storage import Location

PAGE_RECORDS = 250_000
"""A page ends with the shard that brings it to this many records. Plans depend on it."""

FEWEST_PAGES = 8
"""An index with fewer pages is always read whole."""

PAGE = np.dtype(
    [
        ("records", "<i8"),
        ("shards", "<i8"),
        ("offset", "<i8"),
        ("shards_size", "<i8"),
        ("blocks_size", "<i8"),
        ("shards_checksum", "<u8"),
        ("blocks_checksum", "<u8"),
    ]
)
"""An entry in the list of pages. The page's list of shards lies at `offset`, and its blocks right after that."""

COLUMN_PAGE = np.dtype([("offset", "<i8"), ("summary", SUMMARY)])
"""Where a page's part of a column lies, and what it holds."""


def page_edges(blocks: Blocks) -> Ints:
    """The pages of an index that has not stored them."""
    shard_edges = edges_of(blocks.records)[changes(blocks.shard)]
    edges = [0]
    while edges[-1] < shard_edges[-1]:
        full = int(shard_edges.searchsorted(edges[-1] + PAGE_RECORDS))
        edges.append(shard_edges.item(min(full, len(shard_edges) - 1)))
    return np.array(edges, np.int64)


def page_of(shards: Sequence[Shard], blocks: Blocks, start: int, stop: int) -> Page:
    """The page of the records from `start` to `stop`, out of longer lists."""
    return Page(shards, blocks.take(np.arange(*edges_of(blocks.records).searchsorted([start, stop]))))


class PageWriter:
    """Keeps finished pages in a temporary file, so that only the last one's blocks are in memory."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self._finished: list[tuple[int, int, Section, Section]] = []
        self._start_page()

    def _start_page(self) -> None:
        self._shards, self._records = ShardList(self._folder), 0
        self._blocks: list[Ints] = []

    def add(self, one: ShardIndex) -> None:
        self._blocks.append(block_rows(len(self._shards), one.blocks))
        self._shards.add(one)
        self._records += one.records
        if self._records >= PAGE_RECORDS:
            self.finish_page()

    def finish_page(self) -> None:
        if self._records:
            shards = append_section(self._file, [self._shards.to_bytes(extended=True)])
            blocks = append_section(self._file, [np.concatenate(self._blocks, axis=1)])
            self._finished.append((self._records, len(self._shards), shards, blocks))
            self._start_page()

    @property
    def are_needed(self) -> bool:
        return len(self._finished) >= FEWEST_PAGES

    def all_blocks(self) -> Iterator[Ints]:
        """The whole list of blocks in parts: one row after another, with shards numbered throughout."""
        for row, name in enumerate(BLOCK_ROWS):
            shards_before = 0
            for _, shards, _, blocks in self._finished:
                size = blocks.size // len(BLOCK_ROWS)
                self._file.seek(blocks.offset + row * size)
                yield np.frombuffer(self._file.read(size), "<i8") + (shards_before if name == "shard" else 0)
                shards_before += shards

    def append_pages(self, spool: IO[bytes]) -> Section:
        """Add the pages to an index file, and then the list of them."""
        self._file.seek(0)
        start = append_section(spool, iter(lambda: self._file.read(1 << 20), b"")).offset
        entries = [
            (records, count, start + shards.offset, shards.size, blocks.size, shards.checksum, blocks.checksum)
            for records, count, shards, blocks in self._finished
        ]
        return append_section(spool, [np.array(entries, PAGE)])

    def append_summaries(self, spool: IO[bytes], column: StoredColumn) -> Section:
        """Add a `COLUMN_PAGE` for each page of a column that is in the index file."""
        offsets = (
            column.section.offset + edges_of(np.array([page[0] for page in self._finished])) * column.dtype.itemsize
        )
        spool.seek(column.section.offset)
        entries = [
            (start, summary_of(np.frombuffer(spool.read(stop - start), column.dtype)))
            for start, stop in pairwise(offsets.tolist())
        ]
        return append_section(spool, [np.array(entries, COLUMN_PAGE)])

    def close(self) -> None:
        self._file.close()
