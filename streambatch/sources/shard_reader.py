"""Reads the whole blocks of shards that hold some records, and picks those records out."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streambatch.core.columns import Ints, Table, join_tables, take
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes, edges_of, runs_of
from streambatch.formats.base import SEEKABLE
from streambatch.formats.chains import Copying
from streambatch.formats.reader import BlockReader, Fetch
from streambatch.formats.targets import Targets
from streambatch.sources import shard_pages
from streambatch.sources.base import BlockMap, FetchingReader, Request
from streambatch.sources.shard_pages import LoadedPage


class _Wanted(NamedTuple):
    """Some blocks of one page, by their numbers there, and the id at which each starts."""

    reader: BlockReader
    numbers: Ints
    first_ids: Ints


class ShardReader(FetchingReader):
    """`edges` has each page's first id, and `page` loads one. An index that is held whole counts as one page."""

    def __init__(
        self, edges: Ints, page: Callable[[int], LoadedPage], reader_of: Callable[[LoadedPage], BlockReader]
    ) -> None:
        self._edges, self._page, self._reader_of = edges, page, reader_of
        self._open: dict[int, tuple[BlockMap, BlockReader]] = {}
        self._lock = threading.RLock()
        self._copying: Copying | None = None

    def request(self, ids: Ints) -> Request:
        return self.request_into(ids, None)

    def request_into(self, ids: Ints, targets: Targets | None) -> Request:
        pages = runs_of(self._edges, ids)
        runs = pairwise(changes(pages).tolist())
        wanted = [self._wanted(pages.item(start), ids[start:stop]) for start, stop in runs]
        if any((reader.blocks.chain[numbers] != SEEKABLE).any() for reader, numbers, _ in wanted):
            return Request(partial(_read_in_turn, wanted, ids))
        fetch = Fetch([(reader, numbers) for reader, numbers, _ in wanted])
        return Request(lambda: _pick(fetch.table(targets), wanted, ids), fetch.cancel)

    def _wanted(self, page: int, ids: Ints) -> _Wanted:
        blocks, reader = self._opened(page)
        first_id = self._edges.item(page)
        numbers = runs_of(blocks.edges, ids - first_id)
        numbers = numbers[changes(numbers)[:-1]]
        return _Wanted(reader, numbers, blocks.edges[numbers] + first_id)

    def _opened(self, number: int) -> tuple[BlockMap, BlockReader]:
        with self._lock:
            if not (found := self._open.pop(number, None)):
                page = self._page(number)
                found = page.map, self._reader_of(page)
                found[1].copies.copying = self._copying
            self._open[number] = found
            if len(self._open) > shard_pages.PAGES_KEPT:
                self._open.pop(next(iter(self._open)))[1].close()
        return found

    def use_copies(self, copying: Copying | None) -> None:
        with self._lock:
            self._copying = copying
            for _, reader in self._open.values():
                reader.copies.copying = copying

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][1].close()


def _read_in_turn(wanted: list[_Wanted], ids: Ints) -> Table:
    """Blocks in chains cannot be fetched together."""
    tables = []
    for reader, numbers, first_ids in wanted:
        for n, number in enumerate(numbers.tolist()):
            start, stop = ids.searchsorted([first_ids[n], first_ids[n] + reader.blocks.records[number]])
            one = _Wanted(reader, numbers[n : n + 1], first_ids[n : n + 1])
            tables.append(_pick(reader.read(number), [one], ids[start:stop]))
    return join_tables(tables)


def _pick(table: Table, wanted: list[_Wanted], ids: Ints) -> Table:
    """The rows for `ids`, of a table that has all the records of the wanted blocks."""
    first_rows = edges_of(np.concatenate([reader.blocks.records[numbers] for reader, numbers, _ in wanted]))
    if any(len(column) != first_rows[-1] for column in table.values()):
        reader, numbers, _ = wanted[0]
        shard = reader.shard(reader.blocks.shard.item(numbers.item(0)))
        raise DataError(f"shard {shard.location} does not hold the records that its index lists; index it again")
    if len(ids) == first_rows[-1]:
        return table
    first_ids = np.concatenate([one.first_ids for one in wanted])
    rows_per_block = np.diff(ids.searchsorted(first_ids), append=len(ids))
    return take(table, ids - np.repeat(first_ids - first_rows[:-1], rows_per_block))
