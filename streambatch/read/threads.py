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
from streambatch.read.needs import LoadPlanner
from streambatch.read.table_builder import TableBuilder
from streambatch.sources.base import BlockMap, Reader, Request
from streambatch.storage import system

logger = logging.getLogger("streambatch")

_BLOCKS_AHEAD = 128


def log_skipped(count: int, error: DataError) -> None:
    logger.warning("skipping %d record(s): %s", count, error)


@dataclass(eq=False)
class Job:
    """Read the records `ids`, which lie in the blocks `numbers`, into these `rows` of a table."""

    reader: Reader
    blocks: BlockMap
    numbers: Ints
    ids: Ints
    table: TableBuilder
    rows: Ints
    meter: Meter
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

    def keep(self, records: Table, part: slice) -> None:
        """Records that share a block are copied out of it, or they would keep the whole block in memory."""
        copy = not self.table.loose or bool((self.blocks.counts[self.numbers] > 1).any())
        with self.meter.timing("decode"):
            self.table.add(self.rows[part], records, copy)


class ReadingThreads:
    """Runs jobs in order on a few threads, with the requests for the next ones already under way."""

    def __init__(self, planner: LoadPlanner, workers: int, skip: bool) -> None:
        cores = system.usable_cores() // workers
        # The consumer reads too if it has a core for that. Remote reads mostly wait, so they get two threads at least.
        self._count = min(max(cores - 1, 2 if planner.subsets.is_remote else 1), 4)
        self._consumer_helps = cores > 1 or planner.on_demand
        self._buffer_size, self.skip = planner.buffer_size, skip
        self._pool = ThreadPoolExecutor(self._count, "streambatch_reader")
        # The garbage collector may close a forgotten pass on any thread, even on one that holds this lock.
        self._lock, self._consumer = threading.RLock(), threading.current_thread()
        self._unrequested: deque[Job] = deque()
        self._requested: set[Job] = set()
        self._bytes_ahead = self._blocks_ahead = 0
        self._last_in_chain: dict[tuple[Reader, int], Future[None]] = {}
        self._closed = False

    def job_size(self, kept: int, copies: bool) -> int:
        """Threads trade the GIL at every step of a job, so jobs are as large as a fraction of a buffer allows.

        A job whose records are not copied needs no memory besides theirs, and can be larger. Otherwise its blocks take
        no more than the bytes that are `kept` of the whole load, which are few when many consumers share a buffer.
        """
        if copies:
            return min(max(self._buffer_size // (5 * (self._count + 1)), 250_000), max(kept, 2_000_000), 26_000_000)
        return min(max(self._buffer_size // (5 * self._count), 250_000), 50_000_000)

    def submit(self, jobs: list[Job]) -> None:
        self._last_in_chain = {chain: done for chain, done in self._last_in_chain.items() if not done.done()}
        for job in jobs:
            if job.chain < 0:
                with self._lock:
                    self._unrequested.append(job)
            else:
                job.earlier_in_chain = self._last_in_chain.get((job.reader, job.chain))
                self._last_in_chain[job.reader, job.chain] = job.done
            self._pool.submit(self._run, job)
        self._request_ahead()

    def finish(self, jobs: list[Job], spare_jobs: list[Job]) -> None:
        """Wait for `jobs`. Rather than idle, the consumer does those that are not begun, and then spare ones."""
        for job in jobs if self._consumer_helps else ():
            self._run(job)
            if job.done.done():
                job.done.result()
        for job in spare_jobs:
            if all(one.done.done() for one in jobs):
                break
            self._run(job)
        for job in jobs:
            job.done.result()

    def close(self) -> None:
        """Drop what is waiting. On the consumer's own thread, return when no thread or request is left."""
        with self._lock:
            self._closed = True
            requests = [job.request for job in self._requested if job.request]
        for request in requests:
            request.cancel()
        for reader in {reader for reader, _ in self._last_in_chain}:
            reader.use_copies(None)  # or a copy that is under way could keep its thread for minutes
        self._pool.shutdown(wait=threading.current_thread() is self._consumer, cancel_futures=True)

    def _run(self, job: Job) -> None:
        if not job.begun.acquire(blocking=False):
            return
        try:
            if job.chain < 0:
                self._read_at_once(job)
            else:
                wait([job.earlier_in_chain] if job.earlier_in_chain else [])
                self._read_block_by_block(job)
        except BaseException as error:
            job.done.set_exception(error)
            if not isinstance(error, Exception):  # such as Ctrl-C on the consumer's own thread
                raise
        else:
            job.done.set_result(None)

    def _request_ahead(self, needed: Job | None = None) -> None:
        """Ask for the next jobs' records as far as the limits allow, and in any case up to the job that is `needed`."""
        most_bytes = max(self._buffer_size // 4, min(self._buffer_size, 32_000_000))
        with self._lock:
            while self._unrequested and not self._closed:
                has_room = self._bytes_ahead < most_bytes and self._blocks_ahead < _BLOCKS_AHEAD
                if not has_room and (needed is None or needed.request):
                    return
                job = self._unrequested[0]
                job.request = job.reader.request(job.ids)
                self._requested.add(self._unrequested.popleft())
                self._bytes_ahead += job.stored_size
                self._blocks_ahead += len(job.numbers)

    def _read_at_once(self, job: Job) -> None:
        self._request_ahead(job)
        if job.request is None:  # closed meanwhile
            return
        try:
            job.keep(job.request.result(), slice(None))
        except DataError:
            if not self.skip:
                raise
            self._read_block_by_block(job)  # to lose only the damaged ones
        finally:
            with self._lock:
                job.request = None
                self._requested.remove(job)
                self._bytes_ahead -= job.stored_size
                self._blocks_ahead -= len(job.numbers)

    def _read_block_by_block(self, job: Job) -> None:
        for start, stop in pairwise(changes(job.blocks.holding(job.ids)).tolist()):
            if self._closed:
                return
            try:
                job.keep(job.reader.read(job.ids[start:stop]), slice(start, stop))
            except DataError as error:
                if not self.skip:
                    raise
                job.table.lost[job.rows[start:stop]] = True
                log_skipped(stop - start, error)
