"""The threads that read records into tables, and the requests that run ahead of them."""

import logging
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import pairwise

from streambatch.core.columns import Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes
from streambatch.core.stats import Meter
from streambatch.formats.targets import Targets
from streambatch.read.load_planner import LoadPlanner
from streambatch.read.table_builder import TableBuilder
from streambatch.sources.base import BlockMap, Reader, Request
from streambatch.storage import system

logger = logging.getLogger("streambatch")

_BLOCKS_AHEAD = 128


def log_skipped(count: int, error: DataError) -> None:
    logger.warning("skipping %d record(s): %s", count, error)


@dataclass(eq=False)
class ReadTask:
    """Read the records `ids`, which lie in the blocks `numbers`, into these `rows` of a table."""

    reader: Reader
    blocks: BlockMap
    numbers: Ints
    ids: Ints
    table: TableBuilder
    rows: Ints
    meter: Meter
    targets: Targets | None = None
    request: Request | None = None
    earlier_in_chain: Future[None] | None = None
    begun: threading.Lock = field(default_factory=threading.Lock)
    done: Future[None] = field(default_factory=Future)

    @property
    def chain(self) -> int:
        return self.blocks.chains.item(self.numbers.item(0))

    @property
    def stored_size(self) -> int:
        return int(self.blocks.fetched_sizes[self.numbers].sum())

    def requested(self) -> Request:
        return self.reader.request_into(self.ids, self.targets) if self.targets else self.reader.request(self.ids)

    def keep(self, records: Table, part: slice) -> None:
        """Records that share a block are copied out of it, or they would keep the whole block in memory."""
        copy = not self.table.loose or bool((self.blocks.counts[self.numbers] > 1).any())
        with self.meter.timing("decode"):
            self.table.add(self.rows[part], records, copy)


class ReadingThreads:
    """Runs tasks in order on a few threads, with the requests for the next ones already under way."""

    def __init__(self, planner: LoadPlanner, workers: int, skip: bool) -> None:
        cores = system.usable_cores() // workers
        # The consumer reads too if it has a core for that. Remote reads mostly wait, so they get two threads at least.
        self._count = min(max(cores - 1, 2 if planner.subsets.is_remote else 1), 4)
        self._consumer_helps = cores > 1 or planner.on_demand
        self._buffer_size, self.skip = planner.buffer_size, skip
        # Asking a local disk takes none of our memory, and it would idle if only the next task were asked for.
        self._requests_all = planner.is_large_and_local
        self._pool = ThreadPoolExecutor(self._count, "streambatch_reader")
        # The garbage collector may close a forgotten pass on any thread, even on one that holds this lock.
        self._lock, self._consumer = threading.RLock(), threading.current_thread()
        self._unrequested: deque[ReadTask] = deque()
        self._requested: set[ReadTask] = set()
        self._bytes_ahead = self._blocks_ahead = 0
        self._last_in_chain: dict[tuple[Reader, int], Future[None]] = {}
        self._closed = False

    def task_size(self, kept: int, copies: bool) -> int:
        """Threads trade the GIL at every step of a task, so tasks are as large as a fraction of a buffer allows.

        A task whose records are not copied needs no memory besides theirs, and can be larger. Otherwise its blocks take
        no more than the bytes that are `kept` of the whole load, which are few when many consumers share a buffer.
        """
        if copies:
            return min(max(self._buffer_size // (5 * (self._count + 1)), 250_000), max(kept, 2_000_000), 26_000_000)
        return min(max(self._buffer_size // (5 * self._count), 250_000), 50_000_000)

    def submit(self, tasks: list[ReadTask]) -> None:
        self._last_in_chain = {chain: done for chain, done in self._last_in_chain.items() if not done.done()}
        for task in tasks:
            if task.chain < 0:
                with self._lock:
                    self._unrequested.append(task)
            else:
                task.earlier_in_chain = self._last_in_chain.get((task.reader, task.chain))
                self._last_in_chain[task.reader, task.chain] = task.done
            self._pool.submit(self._run, task)
        self._request_ahead()

    def finish(self, tasks: list[ReadTask], spare_tasks: list[ReadTask]) -> None:
        """Wait for `tasks`. Rather than idle, the consumer does those that are not begun, and then spare ones."""
        for task in tasks if self._consumer_helps else ():
            self._run(task)
            if task.done.done():
                task.done.result()
        for task in spare_tasks:
            if all(one.done.done() for one in tasks):
                break
            self._run(task)
        for task in tasks:
            task.done.result()

    def close(self) -> None:
        """Drop what is waiting. On the consumer's own thread, return when no thread or request is left."""
        with self._lock:
            self._closed = True
            requests = [task.request for task in self._requested if task.request]
        for request in requests:
            request.cancel()
        for reader in {reader for reader, _ in self._last_in_chain}:
            reader.use_copies(None)  # or a copy that is under way could keep its thread for minutes
        self._pool.shutdown(wait=threading.current_thread() is self._consumer, cancel_futures=True)

    def _run(self, task: ReadTask) -> None:
        if not task.begun.acquire(blocking=False):
            return
        try:
            if task.chain < 0:
                self._read_at_once(task)
            else:
                wait([task.earlier_in_chain] if task.earlier_in_chain else [])
                self._read_block_by_block(task)
        except BaseException as error:
            task.done.set_exception(error)
            if not isinstance(error, Exception):  # such as Ctrl-C on the consumer's own thread
                raise
        else:
            task.done.set_result(None)

    def _request_ahead(self, needed: ReadTask | None = None) -> None:
        """Ask for the next tasks' records as far as the limits allow, and at least up to the task that is `needed`."""
        most_bytes = max(self._buffer_size // 4, min(self._buffer_size, 32_000_000))
        with self._lock:
            while self._unrequested and not self._closed:
                has_room = self._bytes_ahead < most_bytes and self._blocks_ahead < _BLOCKS_AHEAD
                if not (has_room or self._requests_all) and (needed is None or needed.request):
                    return
                task = self._unrequested[0]
                task.request = task.requested()
                self._requested.add(self._unrequested.popleft())
                self._bytes_ahead += task.stored_size
                self._blocks_ahead += len(task.numbers)

    def _read_at_once(self, task: ReadTask) -> None:
        self._request_ahead(task)
        if task.request is None:  # closed meanwhile
            return
        try:
            task.keep(task.request.result(), slice(None))
        except DataError:
            if not self.skip:
                raise
            self._read_block_by_block(task)  # to lose only the damaged ones
        finally:
            with self._lock:
                task.request = None
                self._requested.remove(task)
                self._bytes_ahead -= task.stored_size
                self._blocks_ahead -= len(task.numbers)

    def _read_block_by_block(self, task: ReadTask) -> None:
        for start, stop in pairwise(changes(task.blocks.holding(task.ids)).tolist()):
            if self._closed:
                return
            try:
                task.keep(task.reader.read(task.ids[start:stop]), slice(start, stop))
            except DataError as error:
                if not self.skip:
                    raise
                task.table.lost[task.rows[start:stop]] = True
                log_skipped(stop - start, error)
