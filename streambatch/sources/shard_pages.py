"""Reading shards whose index is too large to hold, through the few pages of it that are in use."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from streambatch.core.columns import Ints, Table, join_tables
from streambatch.core.ranges import changes, runs_of
from streambatch.formats.base import SEEKABLE, Blocks, Shard
from streambatch.formats.chains import Copying
from streambatch.index.listing import map_requests
from streambatch.index.model import Index
from streambatch.sources.base import BlockMap, Reader, Request

_PAGES_KEPT = 68
"""Room for two sets of the pages that are shuffled together."""


@dataclass(frozen=True, eq=False)
class LoadedPage:
    """The tables of one page, or of a whole index. `map` numbers its records from 0."""

    shards: Sequence[Shard]
    blocks: Blocks
    map: BlockMap

    @classmethod
    def of(cls, shards: Sequence[Shard], blocks: Blocks) -> Self:
        # The index numbers chains within each shard, and a map numbers them throughout.
        chains, chained = blocks.chain.copy(), blocks.chain != SEEKABLE
        chains[chained] = np.unique(blocks.shard[chained] << 32 | chains[chained], return_inverse=True)[1]
        return cls(shards, blocks, BlockMap(blocks.records, blocks.raw_size, chains, blocks.size))


class LoadedPages:
    """The pages that were used last. Threads may share it."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._kept: dict[int, LoadedPage] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedPages, (self.index,)

    def get(self, numbers: list[int]) -> list[LoadedPage]:
        kept = self._kept  # It is replaced and never changed, so no lock is needed that a fork could inherit.
        if missing := [number for number in numbers if number not in kept]:
            is_local = any(page.shards[0].location.is_local for page in islice(kept.values(), 1))
            fetched = map_requests(self.index.page, missing, remote=not is_local)
            wanted = {number: kept[number] for number in numbers if number in kept}
            wanted |= {number: LoadedPage.of(*page) for number, page in zip(missing, fetched, strict=True)}
            others = [pair for pair in self._kept.items() if pair[0] not in wanted]
            kept = self._kept = wanted | dict(others[: max(0, _PAGES_KEPT - len(wanted))])
        return [kept[number] for number in numbers]

    def blocks_near(self, ids: Ints) -> BlockMap | None:
        """The blocks of the pages that hold these records, and a block of no bytes for each gap between those.

        None if they lie in so many pages that it is better to fetch the whole table.
        """
        edges, ids = self.index.pages, np.sort(ids)
        numbers = np.unique(runs_of(edges, ids)).tolist()
        if len(numbers) > 2 * _PAGES_KEPT:
            return None
        columns: list[Ints] = []
        reached = 0
        for number, page in zip(numbers, self.get(numbers), strict=True):
            first_id, blocks = edges.item(number), page.map
            # A page has fewer chains than records, so no two pages' chains get the same number.
            chains = np.where(blocks.chains == SEEKABLE, SEEKABLE, blocks.chains + first_id)
            columns += [_gap(first_id - reached), np.array([blocks.counts, blocks.sizes, chains, blocks.fetched_sizes])]
            reached = edges.item(number + 1)
        table = np.concatenate([*columns, _gap(self.index.records - reached)], axis=1)
        return BlockMap(*table[:, table[0] > 0])


def _gap(records: int) -> Ints:
    return np.array([[records], [0], [SEEKABLE], [0]])


def _detached(table: Table) -> Table:
    return {name: column.detached() for name, column in table.items()}


class PagedReader(Reader):
    """Has each page's records read by a reader for that page, which `reader_of` makes."""

    def __init__(self, pages: LoadedPages, reader_of: Callable[[LoadedPage], Reader]) -> None:
        self._pages, self._reader_of = pages, reader_of
        self._readers: dict[int, Reader] = {}
        self._lock = threading.RLock()
        self._copying: Copying | None = None

    def read(self, ids: Ints) -> Table:
        return self.request(ids).result()

    def request(self, ids: Ints) -> Request:
        edges = self._pages.index.pages
        numbers = runs_of(edges, ids)
        requests = [
            self._reader(numbers.item(start)).request(ids[start:stop] - edges[numbers[start]])
            for start, stop in pairwise(changes(numbers).tolist())
        ]
        # A few records of many blocks are copied out, or all those blocks would be in memory until the last is read.
        is_sparse = len(requests) > 1 and np.count_nonzero(np.diff(ids) > 1) * 2 > len(ids)

        def result() -> Table:
            tables = (request.result() for request in requests)
            return join_tables(list(map(_detached, tables) if is_sparse else tables))

        return Request(result, lambda: [request.cancel() for request in requests])

    def use_copies(self, copying: Copying | None) -> None:
        with self._lock:
            self._copying = copying
            for reader in self._readers.values():
                reader.use_copies(copying)

    def _reader(self, number: int) -> Reader:
        with self._lock:
            reader = self._readers.pop(number, None) or self._reader_of(*self._pages.get([number]))
            self._readers[number] = reader
            reader.use_copies(self._copying)
            if len(self._readers) > _PAGES_KEPT:
                self._readers.pop(next(iter(self._readers))).close()
        return reader

    def close(self) -> None:
        with self._lock:
            while self._readers:
                self._readers.popitem()[1].close()
