"""Reads a consumer's records ahead of it, a load at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from streambatch.core import memory
from streambatch.core.columns import Ints, Table, join_tables
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes, edges_of
from streambatch.core.stats import Meter
from streambatch.formats.chains import Copying
from streambatch.plan.planner import PlannedBatches
from streambatch.read.batch_memory import BatchMemory
from streambatch.read.load import Load
from streambatch.read.load_planner import LoadPlanner, WantedBySource, WantedRecords, size_of
from streambatch.read.once import ReadOnce
from streambatch.read.table_builder import TableBuilder
from streambatch.read.threads import ReadingThreads, ReadTask, log_skipped
from streambatch.sources.base import BlockMap, Reader

_BYTES_AT_ONCE = 2_000_000


@dataclass
class _LoadUnderWay:
    load: Load
    by_source: WantedBySource
    tables: dict[int, TableBuilder]
    tasks: list[ReadTask]
    batch_memory: BatchMemory | None

    def take_over(self, previous: "_LoadUnderWay") -> None:
        """Fill in the records that the previous load has read for this one."""
        for source in self.tables.keys() & previous.tables.keys():
            wanted, table, old = self.by_source[source], self.tables[source], previous.tables[source]
            old_rows = np.searchsorted(previous.by_source[source].ids, wanted.ids[wanted.inherited])
            lost = old.lost[old_rows]
            table.lost[wanted.inherited[lost]] = True
            if not lost.all():
                table.add(wanted.inherited[~lost], old.take(old_rows[~lost]), copy=not old.loose)

    def finished(self) -> Load:
        tables = []
        for source, table in self.tables.items():
            where, rows = self.by_source[source].where, self.by_source[source].rows
            if table.lost.any():
                where, rows = where[~table.lost[rows]], rows[~table.lost[rows]]
            if len(rows):
                records = table.take(rows)
                tables.append((where, self.batch_memory.noted_in(records) if self.batch_memory else records))
        return replace(self.load, tables=tables)


class ReadAhead:
    """Hands over one load while it reads the next. Drop a load before asking for another, or three are in memory."""

    def __init__(self, planner: LoadPlanner, threads: ReadingThreads, meter: Meter) -> None:
        self._planner, self._threads, self._meter = planner, threads, meter
        self._sources = planner.subsets.sources
        self._readers = [source.open(meter) for source in self._sources]
        self._once = {n: ReadOnce() for n, one in enumerate(self._sources) if one.random_access and one.runs_user_code}
        for source in planner.copied:
            self._readers[source].use_copies(Copying(only_costly=False, room=planner.room_for_copies))
        self._large_and_local = planner.is_large_and_local

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def read(self, batch_iterator: Iterator[PlannedBatches], complete: bool = True) -> Iterator[Load]:
        """Without `complete`, the caller passes each load to `completed`, which it may do on any thread."""
        loads = self._read_ahead(batch_iterator)
        if not any(source.random_access for source in self._sources):
            return loads
        parts = (part for load in loads for part in load.divided(self._batches_at_once(load)))
        return map(self.completed, parts) if complete else parts

    def _read_ahead(self, batch_iterator: Iterator[PlannedBatches]) -> Iterator[Load]:
        planned = self._planner.loads(batch_iterator)
        under_way: deque[_LoadUnderWay] = deque()
        while True:
            while self._planner.has_room([size_of(one.by_source) for one in under_way]) and (
                following := next(planned, None)
            ):
                under_way.append(self._start(*following))
            if not under_way:
                return
            # While it waits, the consumer takes on tasks of later loads only if those are too quick to hold it up.
            spare_tasks = [task for one in under_way for task in one.tasks if self._large_and_local and task.chain < 0]
            self._threads.finish(under_way[0].tasks, spare_tasks)
            del spare_tasks
            yield under_way[0].finished()
            if len(under_way) > 1:
                under_way[1].take_over(under_way[0])
            under_way.popleft()

    def _start(self, load: Load, by_source: WantedBySource) -> _LoadUnderWay:
        loose = self._planner.on_demand
        if loose:  # Batches of very different sizes cannot use each other's memory, which would then pile up.
            memory.trim_spare(self._planner.buffer_size)
        tables = {source: TableBuilder(len(wanted.ids), wanted.size, loose) for source, wanted in by_source.items()}
        tasks = [task for source, wanted in by_source.items() for task in self._tasks(source, wanted, tables[source])]
        if batch_memory := self._planner.batch_memory(load, by_source):
            positions = load.ids.argsort()  # for each row of the table, its record's position in the load
            for task in tasks:
                task.targets = batch_memory.targets(positions[task.rows])
        self._threads.submit(tasks)
        return _LoadUnderWay(load, by_source, tables, tasks, batch_memory)

    def _tasks(self, source: int, wanted: WantedRecords, table: TableBuilder) -> Iterator[ReadTask]:
        """A task for each chain, and for each few megabytes of other blocks."""
        blocks, edges = wanted.block_map, changes(wanted.blocks)
        numbers, ids = wanted.blocks[edges[:-1]], wanted.ids[wanted.fetched]
        chains, bytes_before = blocks.chains[numbers], edges_of(blocks.sizes[numbers])
        if source not in self._planner.copied and _chains_left_open(blocks, numbers) > 1:
            self._readers[source].use_copies(Copying(only_costly=True, room=self._planner.room_for_copies))
        total = bytes_before.item(-1)
        count = -(-total // self._threads.task_size(wanted.size, copies=not self._large_and_local))
        task_of_block = np.where(chains < 0, bytes_before[:-1] * count // max(1, total), 0)
        for first, end in pairwise(changes(chains, task_of_block).tolist()):
            mine = slice(edges[first], edges[end])
            yield ReadTask(
                self._readers[source], blocks, numbers[first:end], ids[mine], table, wanted.fetched[mine], self._meter
            )

    def _batches_at_once(self, load: Load) -> int:
        """Small batches are made more quickly together. A user's code runs for one at a time, when that is due."""
        sources = [source for source in self._sources if source.random_access]
        if any(source.runs_user_code for source in sources):
            return 1
        record_size = max(source.mean_record_size() for source in sources)
        return max(1, int(_BYTES_AT_ONCE * len(load.batch_slices) // max(1, record_size * len(load.places))))

    def completed(self, load: Load) -> Load:
        """Add the records of sources with random access."""
        tables = list(load.tables)
        for source, where, ids in self._planner.subsets.by_source(load.sources, load.ids):
            if source in self._once and self._once[source].is_needed(load):
                tables += self._once[source].tables(load, where, partial(self._read_now, self._readers[source]))
            elif self._sources[source].random_access:
                tables += self._read_now(self._readers[source], where, ids)
        return replace(load, tables=tables)

    def _read_now(self, reader: Reader, where: Ints, ids: Ints) -> list[tuple[Ints, Table]]:
        try:
            return [(where, reader.read(ids))]
        except DataError:
            if not self._threads.skip:
                raise
        readable = {}
        for row in range(len(ids)):
            try:
                readable[row] = reader.read(ids[row : row + 1])
            except DataError as error:
                log_skipped(1, error)
        return [(where[list(readable)], join_tables(list(readable.values())))] if readable else []


def _chains_left_open(blocks: BlockMap, numbers: Ints) -> int:
    """How many chains go on after the last of these increasing blocks that lies in them."""
    lasts = numbers[changes(blocks.chains[numbers])[1:] - 1]
    lasts = lasts[(blocks.chains[lasts] >= 0) & (lasts + 1 < len(blocks.chains))]
    return int(np.count_nonzero(blocks.chains[lasts] == blocks.chains[lasts + 1]))
