"""Reads a feed's records ahead of the consumer, a load at a time."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from streambatch.core.columns import Ints, Table
from streambatch.core.ranges import changes, edges_of
from streambatch.core.stats import Meter
from streambatch.plan.lanes import Feed
from streambatch.read.jobs import Crew, Job
from streambatch.read.loads import Load, LoadPlanner, Stock
from streambatch.read.shelf import Shelf


class Portion(NamedTuple):
    """The readable records that one source gives to a delivery, and `where` in it they belong."""

    source: int
    where: Ints
    ids: Ints
    table: Table


class Delivery(NamedTuple):
    """Consecutive batches, as `spans` of `places`, and their records."""

    places: Ints
    spans: list[slice]
    portions: list[Portion]

    def singly(self) -> Iterator["Delivery"]:
        edges = [span.start for span in self.spans] + [len(self.places)]
        cuts = [np.searchsorted(portion.where, edges).tolist() for portion in self.portions]
        for number, span in enumerate(self.spans):
            portions = []
            for (source, where, ids, table), cut in zip(self.portions, cuts, strict=True):
                if (rows := slice(cut[number], cut[number + 1])).start < rows.stop:
                    part = {name: column.take(rows) for name, column in table.items()}
                    portions.append(Portion(source, where[rows] - span.start, ids[rows], part))
            yield Delivery(self.places[span], [slice(0, span.stop - span.start)], portions)


class _Resident:
    """A load with a shelf for each of its stocks, and the jobs that fill them."""

    def __init__(self, load: Load, loose: bool) -> None:
        self.load = load
        self.shelves = {source: Shelf(len(stock.ids), stock.size, loose) for source, stock in load.stocks.items()}
        self.jobs: list[Job] = []

    def take_over(self, previous: "_Resident") -> None:
        for source in self.shelves.keys() & previous.shelves.keys():
            stock, shelf, old = self.load.stocks[source], self.shelves[source], previous.shelves[source]
            rows = stock.inherited
            old_rows = np.searchsorted(previous.load.stocks[source].ids, stock.ids[rows])
            lost = old.lost[old_rows]
            shelf.lost[rows[lost]] = True
            if not lost.all():
                shelf.add(rows[~lost], old.take(old_rows[~lost]), borrow=old.loose)

    def delivery(self) -> Delivery:
        load, portions = self.load, []
        for source, shelf in self.shelves.items():
            where = np.flatnonzero(load.sources == source)
            where = where[~shelf.lost[load.rows[where]]] if shelf.lost.any() else where
            if len(rows := load.rows if len(where) == len(load.rows) else load.rows[where]):
                portions.append(Portion(source, where, load.stocks[source].ids[rows], shelf.take(rows)))
        spans = [slice(*span) for span in pairwise(accumulate(map(len, load.batches), initial=0))]
        return Delivery(load.places, spans, portions)


class Prefetcher:
    """Delivers a load at a time, and reads the next while this one is used. Drop a delivery before asking for more."""

    def __init__(self, planner: LoadPlanner, crew: Crew, meter: Meter) -> None:
        self.planner, self.crew = planner, crew
        self.meter = meter
        self._brief = planner.on_demand and planner.is_local
        self._job_size = crew.kept_job_size if self._brief else crew.job_size
        self.readers = [part.source.open(meter) for part in planner.subsets.parts]

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def read(self, feed: Feed) -> Iterator[Delivery]:
        loads = self.planner.loads(feed)
        queue: deque[_Resident] = deque()
        while True:
            while self.planner.has_room([one.load.size for one in queue]) and (load := next(loads, None)):
                queue.append(self._start(load))
            if not queue:
                return
            # Work on a later load could hold up this one, so it is taken on only where it is brief.
            later = [job for one in queue for job in one.jobs if self._brief and job.seekable]
            self.crew.finish(queue[0].jobs, later)
            del later
            yield queue[0].delivery()
            if len(queue) > 1:
                queue[1].take_over(queue[0])
            queue.popleft()

    def _start(self, load: Load) -> _Resident:
        resident = _Resident(load, self.planner.on_demand)
        for source, stock in load.stocks.items():
            resident.jobs += self._jobs(source, stock, resident.shelves[source])
        for job in resident.jobs:
            self.crew.submit(job)
        self.crew.request_ahead()
        return resident

    def _jobs(self, source: int, stock: Stock, shelf: Shelf) -> Iterator[Job]:
        """A job for each chain, and for each few megabytes of seekable blocks."""
        blocks, edges = self.planner.subsets.parts[source].source.blocks, changes(stock.blocks)
        numbers, ids = stock.blocks[edges[:-1]], stock.ids[stock.fetched]
        chains, before = blocks.chains[numbers], edges_of(blocks.sizes[numbers])
        by_size = before[:-1] * -(-before.item(-1) // self._job_size) // max(1, before.item(-1))
        for first, last in pairwise(changes(chains, np.where(chains < 0, by_size, 0))):
            mine = slice(edges[first], edges[last])
            yield Job(
                self.readers[source], blocks, self.meter, shelf, numbers[first:last], ids[mine], stock.fetched[mine]
            )
