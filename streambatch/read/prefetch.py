"""Reads a feed's records ahead of the consumer, a load at a time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from streambatch.columns import Ints, Table
from streambatch.formats.base import SEEKABLE
from streambatch.plan.lanes import Feed
from streambatch.plan.ranges import changes, edges_of
from streambatch.read.blocks import BlockReader
from streambatch.read.jobs import Crew, Job
from streambatch.read.loads import Load, LoadPlanner, Stock, among
from streambatch.read.shelf import Shelf
from streambatch.stats import Meter

_JOB_BYTES = 250_000, 4_000_000


class Portion(NamedTuple):
    """The readable records that one source gives to a batch, and `where` in the batch they belong."""

    source: int
    where: Ints
    ids: Ints
    table: Table


class _Resident:
    """A load with a shelf for each of its stocks, and the jobs that fill them."""

    def __init__(self, load: Load, loose: bool) -> None:
        self.load = load
        self.shelves = {source: Shelf(len(stock.ids), stock.size, loose) for source, stock in load.stocks.items()}
        self.jobs: list[Future[None]] = []

    def take_over(self, previous: "_Resident") -> None:
        for source in self.shelves.keys() & previous.shelves.keys():
            ids, old_ids = self.load.stocks[source].ids, previous.load.stocks[source].ids
            shelf, old = self.shelves[source], previous.shelves[source]
            rows = np.flatnonzero(among(ids, old_ids))
            old_rows = np.searchsorted(old_ids, ids[rows])
            lost = old.lost[old_rows]
            shelf.lost[rows[lost]] = True
            if not lost.all():
                shelf.add(rows[~lost], old.take(old_rows[~lost]), borrow=old.loose)

    def __iter__(self) -> Iterator[tuple[Ints, list[Portion]]]:
        for job in self.jobs:
            job.result()
        load, (source, shelf) = self.load, next(iter(self.shelves.items()))
        spans = [slice(*span) for span in pairwise(accumulate(map(len, load.batches), initial=0))]
        if len(self.shelves) > 1 or shelf.lost.any():
            for batch, span in zip(load.batches, spans, strict=True):
                yield batch, list(self._portions(load.sources[span], load.rows[span]))
            return
        # Put in the order of delivery once, a batch is only a slice.
        ids, columns = load.stocks[source].ids[load.rows], shelf.take(load.rows).items()
        counting = np.arange(max(map(len, load.batches)))
        for batch, span in zip(load.batches, spans, strict=True):
            table = {name: column.take(span) for name, column in columns}
            yield batch, [Portion(source, counting[: len(batch)], ids[span], table)]

    def _portions(self, sources: Ints, rows: Ints) -> Iterator[Portion]:
        for source in np.unique(sources).tolist():
            shelf, where = self.shelves[source], np.flatnonzero(sources == source)
            where = where[~shelf.lost[rows[where]]]
            if len(where):
                yield Portion(source, where, self.load.stocks[source].ids[rows[where]], shelf.take(rows[where]))


class Prefetcher:
    """Yields each batch's places and records. The next load is read while this one is used."""

    def __init__(self, planner: LoadPlanner, crew: Crew, meter: Meter) -> None:
        self.planner, self.crew = planner, crew
        self.readers = [BlockReader(part.index, part.decoding, part.cache, meter) for part in planner.subsets.parts]

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def read(self, feed: Feed) -> Iterator[tuple[Ints, list[Portion]]]:
        loads, depth = self.planner.loads(feed), self.planner.depth
        queue: deque[_Resident] = deque()
        while True:
            while len(queue) < depth and (load := next(loads, None)):
                queue.append(self._start(load))
            if not queue:
                return
            yield from queue[0]
            if len(queue) > 1:
                queue[1].take_over(queue[0])
            queue.popleft()

    def _start(self, load: Load) -> _Resident:
        resident = _Resident(load, self.planner.on_demand)
        for source, stock in load.stocks.items():
            resident.jobs += map(self.crew.submit, self._jobs(source, stock, resident.shelves[source]))
        self.crew.request_ahead()
        return resident

    def _jobs(self, source: int, stock: Stock, shelf: Shelf) -> Iterator[Job]:
        """A job for each chain, and for each few megabytes of seekable blocks."""
        part, reader, edges = self.planner.subsets.parts[source], self.readers[source], changes(stock.blocks)
        blocks, numbers = part.index.blocks, stock.blocks[edges[:-1]]
        within = stock.ids[stock.fetched] - part.block_edges[stock.blocks]
        position, chains = np.repeat(np.arange(len(numbers)), np.diff(edges)), blocks.chain[numbers]
        by_size = edges_of(blocks.raw_size[numbers])[:-1] // np.clip(self.planner.buffer_size // 32, *_JOB_BYTES)
        for first, last in pairwise(changes(chains, np.where(chains == SEEKABLE, by_size, blocks.shard[numbers]))):
            mine = slice(edges[first], edges[last])
            yield Job(reader, shelf, numbers[first:last], position[mine] - first, within[mine], stock.fetched[mine])
