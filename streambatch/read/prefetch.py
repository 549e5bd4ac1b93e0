"""Reads a feed's records ahead of the consumer, a load at a time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from streambatch.columns import Ints, Table
from streambatch.formats.base import SEEKABLE
from streambatch.plan.cut import Batches
from streambatch.plan.draw import stable_order
from streambatch.plan.lanes import Feed, Segment
from streambatch.plan.packing import PLACE_MASK
from streambatch.plan.ranges import NOTHING, changes, edges_of
from streambatch.read.blocks import BlockReader
from streambatch.read.jobs import Crew, Job
from streambatch.read.shelf import Shelf
from streambatch.read.subset import Subset, Subsets
from streambatch.stats import Meter

_JOB_BYTES = 4_000_000
_LOADS_PER_BUFFER = 16


class Portion(NamedTuple):
    """The readable records that one source gives to a batch, and `where` in the batch they belong."""

    source: int
    where: Ints
    ids: Ints
    table: Table


class _Stock:
    """One source's records in a load: sorted `ids`, row for row with the shelf."""

    def __init__(self, ids: Ints, shelf: Shelf) -> None:
        self.ids, self.shelf = ids, shelf


class _Load:
    """Consecutive batches whose records are in memory together."""

    def __init__(self, batches: Batches, sources: int) -> None:
        self.batches = batches
        self.edges = edges_of(np.fromiter(map(len, batches), np.int64, len(batches)))
        self.places = np.concatenate(batches)
        self.source, self.ids, self.rows = (np.zeros(len(self.places), np.int64) for _ in range(3))
        self.stocks: dict[int, _Stock] = {}
        self.jobs: list[Future[None]] = []
        self.mixed = sources > 1

    def take_over(self, previous: "_Load") -> None:
        for source in self.stocks.keys() & previous.stocks.keys():
            old, new = previous.stocks[source], self.stocks[source]
            rows = np.flatnonzero(_among(new.ids, old.ids))
            old_rows = np.searchsorted(old.ids, new.ids[rows])
            lost = old.shelf.lost[old_rows]
            new.shelf.lost[rows[lost]] = True
            if not lost.all():
                table = {name: column.take(old_rows[~lost]) for name, column in old.shelf.table.items()}
                new.shelf.add(rows[~lost], table, borrow=new.shelf.loose and old.shelf.loose)

    def __iter__(self) -> Iterator[tuple[Ints, list[Portion]]]:
        for job in self.jobs:
            job.result()
        whole = not self.mixed and not self.stocks[0].shelf.lost.any()
        counting = np.arange(np.diff(self.edges).max())
        for batch, (start, stop) in zip(self.batches, pairwise(self.edges.tolist()), strict=True):
            ids, rows = self.ids[start:stop], self.rows[start:stop]
            if whole:
                yield batch, [Portion(0, counting[: stop - start], ids, self._take(0, rows))]
                continue
            portions = []
            for source in np.unique(self.source[start:stop]).tolist():
                where = np.flatnonzero(self.source[start:stop] == source)
                where = where[~self.stocks[source].shelf.lost[rows[where]]]
                if len(where):
                    portions.append(Portion(source, where, ids[where], self._take(source, rows[where])))
            yield batch, portions

    def _take(self, source: int, rows: Ints) -> Table:
        return {name: column.take(rows) for name, column in self.stocks[source].shelf.table.items()}


class Prefetcher:
    """Yields each batch's places and records. The next load is read while this one is used.

    A load is a segment, or with `on_demand`, a few batches of one. Records that later batches need are kept from
    load to load if they come at no cost, so that no block is read twice.
    """

    def __init__(self, subsets: Subsets, crew: Crew, meter: Meter, buffer_size: int, on_demand: bool) -> None:
        self.subsets, self.crew, self.buffer_size, self.on_demand = subsets, crew, buffer_size, on_demand
        self.readers = [BlockReader(part.index, part.decoding, part.cache, meter) for part in subsets.parts]
        local = all(part.index.shards[0].location.is_local for part in subsets.parts)
        self._depth = 2 if not on_demand else 4 if local else _LOADS_PER_BUFFER

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def read(self, feed: Feed) -> Iterator[tuple[Ints, list[Portion]]]:
        planned = self._loads(feed)
        loads: deque[_Load] = deque()
        while True:
            while len(loads) < self._depth and (plan := next(planned, None)):
                loads.append(self._start(*plan, loads[-1] if loads else None))
            if not loads:
                return
            yield from loads[0]
            if len(loads) > 1:
                loads[1].take_over(loads[0])
            loads.popleft()

    def _loads(self, feed: Feed) -> Iterator[tuple[Batches, Ints]]:
        """Each load's batches, and the places that may be needed after it."""
        for segment, following in pairwise(chain(feed, [Segment([])])):
            later = np.concatenate([segment.waiting, *following.batches])
            if not self.on_demand:
                yield segment.batches, later
                continue
            places = np.concatenate([*segment.batches, later])
            sizes, shares_block = np.zeros(len(places), np.int64), np.zeros(len(places), bool)
            for source, where, ids in self.subsets.locate(places):
                part = self.subsets.parts[source]
                blocks, numbers = part.index.blocks, part.blocks_of(ids)
                sizes[where] = blocks.raw_size[numbers] // blocks.records[numbers]
                shares_block[where] = (blocks.records[numbers] > 1) | (blocks.chain[numbers] != SEEKABLE)
            edges = edges_of(np.array([len(batch) for batch in segment.batches]))
            load = edges_of(sizes)[edges[:-1]] // max(1, self.buffer_size // _LOADS_PER_BUFFER)
            for first, last in pairwise(changes(load).tolist()):
                yield segment.batches[first:last], places[edges[last] :][shares_block[edges[last] :]]

    def _start(self, batches: Batches, later: Ints, previous: _Load | None) -> _Load:
        load = _Load(batches, len(self.readers))
        due = {source: (where, ids) for source, where, ids in self.subsets.locate(load.places)}
        upcoming = {source: ids for source, _, ids in self.subsets.locate(np.sort(later & PLACE_MASK))}
        for source in due.keys() | upcoming.keys():
            part, (where, ids) = self.subsets.parts[source], due.get(source, (NOTHING, NOTHING))
            held = previous.stocks[source].ids if previous and source in previous.stocks else NOTHING
            order = stable_order(ids)
            stock = self._stock(part, _distinct(ids[order]), _distinct(upcoming.get(source, NOTHING)), held)
            load.stocks[source], load.source[where], load.ids[where] = stock, source, ids
            load.rows[where[order]] = np.searchsorted(stock.ids, ids[order])
            load.jobs += map(self.crew.submit, self._jobs(source, stock, np.flatnonzero(~_among(stock.ids, held))))
        self.crew.request_ahead()
        return load

    def _stock(self, part: Subset, needed: Ints, upcoming: Ints, held: Ints) -> _Stock:
        fetched = _distinct(part.blocks_of(needed[~_among(needed, held)]))
        kept = upcoming[_among(upcoming, held) | _among(part.blocks_of(upcoming), fetched)]
        ids = _distinct(np.sort(np.concatenate([needed, kept]))) if len(kept) else needed
        blocks, counts = part.index.blocks, np.diff(np.searchsorted(ids, part.block_edges))
        expected = int((counts * blocks.raw_size // blocks.records).sum())
        return _Stock(ids, Shelf(len(ids), expected, self.on_demand))

    def _jobs(self, source: int, stock: _Stock, rows: Ints) -> Iterator[Job]:
        """A job for each chain, and for each few megabytes of seekable blocks."""
        if not len(rows):
            return
        part, blocks = self.subsets.parts[source], self.subsets.parts[source].index.blocks
        of_record = part.blocks_of(stock.ids[rows])
        within, edges = stock.ids[rows] - part.block_edges[of_record], changes(of_record)
        numbers = of_record[edges[:-1]]
        position = np.repeat(np.arange(len(numbers)), np.diff(edges))
        chains = blocks.chain[numbers]
        by_size = edges_of(blocks.raw_size[numbers])[:-1] // min(max(self.buffer_size // 32, 250_000), _JOB_BYTES)
        for first, last in pairwise(changes(chains, np.where(chains == SEEKABLE, by_size, blocks.shard[numbers]))):
            mine = slice(edges[first], edges[last])
            reader = self.readers[source]
            yield Job(reader, stock.shelf, numbers[first:last], position[mine] - first, within[mine], rows[mine])


def _distinct(ascending: Ints) -> Ints:
    return ascending[changes(ascending)[:-1]]


def _among(values: Ints, ascending: Ints) -> np.typing.NDArray[np.bool_]:
    if not len(ascending):
        return np.zeros(len(values), bool)
    found: np.typing.NDArray[np.bool_] = ascending.take(np.searchsorted(ascending, values), mode="clip") == values
    return found
