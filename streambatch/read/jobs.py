"""The threads that fill shelves, and the requests that run ahead of them."""

import logging
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import pairwise, starmap

from streambatch.core.columns import Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes
from streambatch.core.stats import Meter
from streambatch.read.shelf import Shelf
from streambatch.sources.base import BlockMap, Reader, Request

logger = logging.getLogger("streambatch")

_REQUESTS_AHEAD = 128


@dataclass(eq=False)
class Job:
    """Read the records `ids`, which lie in the blocks `blocks`, into these `rows` of a shelf."""

    reader: Reader
    map: BlockMap
    meter: Meter
    shelf: Shelf
    blocks: Ints
    ids: Ints
    rows: Ints
    request: Request | None = None
    after: Future[None] | None = None
    claim: threading.Lock = field(default_factory=threading.Lock)
    done: Future[None] = field(default_factory=Future)

    @property
    def seekable(self) -> bool:
        return bool(self.map.chains[self.blocks[0]] < 0)

    @property
    def stored_size(self) -> int:
        return int((self.map.sizes if self.map.stored_sizes is None else self.map.stored_sizes)[self.blocks].sum())

    def shelve(self, table: Table, mine: slice) -> None:
        with self.meter.timing("decode"):
            self.shelf.add(
                self.rows[mine], table, borrow=self.shelf.loose and bool((self.map.counts[self.blocks] == 1).all())
            )


class Crew:
    """Runs jobs in order on a few threads, with the requests for the next ones already under way.

    Jobs are large, because every step in one hands the GIL over, yet all under way take a fraction of a buffer.
    Those whose memory the shelf keeps, instead of copying from it, can be larger still: `kept_job_size`.
    """

    def __init__(self, threads: int, buffer_size: int, skip: bool, helps: bool = True) -> None:
        self.job_size = min(max(buffer_size // (8 * (threads + 1)), 250_000), 16_000_000)
        self.kept_job_size = min(max(buffer_size // (5 * threads), 250_000), 50_000_000)
        self._ahead, self._skip = max(buffer_size // 4, min(buffer_size, 32_000_000)), skip
        self._helps = helps
        self._pool = ThreadPoolExecutor(threads, "streambatch_reader")
        # The collector may close a forgotten iterator on any thread: one that holds this lock, or that jobs wait for.
        self._lock, self._owner = threading.RLock(), threading.current_thread()
        self._unrequested: deque[Job] = deque()
        self._requested: set[Job] = set()
        self._bytes = self._blocks = 0
        self._chains: dict[tuple[Reader, int], Future[None]] = {}
        self._closed = False

    def submit(self, job: Job) -> None:
        if job.seekable:
            with self._lock:
                self._unrequested.append(job)
        else:
            key = job.reader, job.map.chains.item(job.blocks.item(0))
            self._chains = {chain: done for chain, done in self._chains.items() if not done.done()}
            job.after, self._chains[key] = self._chains.get(key), job.done
        self._pool.submit(self._run, job)

    def finish(self, jobs: list[Job], later: list[Job]) -> None:
        """Wait for jobs. If it `helps`, this thread does any not yet begun: one more would only fight over the GIL."""
        for job in jobs if self._helps else ():
            self._run(job)
            if job.done.done():
                job.done.result()
        for job in later:
            if all(one.done.done() for one in jobs):
                break
            self._run(job)
        for job in jobs:
            job.done.result()

    def _run(self, job: Job) -> None:
        if not job.claim.acquire(blocking=False):
            return
        try:
            if job.seekable:
                self._fetch(job)
            else:
                wait([job.after] if job.after else [])  # the chain's job in the load before
                self._follow(job)
        except BaseException as error:
            job.done.set_exception(error)
            if not isinstance(error, Exception):  # such as Ctrl-C on the consumer's own thread
                raise
        else:
            job.done.set_result(None)

    def close(self) -> None:
        """Drop what is waiting. On the consumer's own thread, return when no thread or request is left."""
        with self._lock:
            self._closed = True
            requests = [job.request for job in self._requested if job.request]
        for request in requests:
            request.cancel()
        self._pool.shutdown(wait=threading.current_thread() is self._owner, cancel_futures=True)

    def request_ahead(self, until: Job | None = None) -> None:
        with self._lock:
            while self._unrequested and not self._closed:
                room = self._bytes < self._ahead and self._blocks < _REQUESTS_AHEAD
                if not room and (until is None or until.request):
                    return
                job = self._unrequested[0]
                job.request = job.reader.request(job.ids)
                self._requested.add(self._unrequested.popleft())
                self._bytes, self._blocks = self._bytes + job.stored_size, self._blocks + len(job.blocks)

    def _fetch(self, job: Job) -> None:
        self.request_ahead(until=job)
        if job.request is None:
            return
        try:
            job.shelve(job.request.result(), slice(None))
        except DataError:
            if not self._skip:
                raise
            self._follow(job)
        finally:
            with self._lock:
                self._requested.remove(job)
                self._bytes, self._blocks = self._bytes - job.stored_size, self._blocks - len(job.blocks)

    def _follow(self, job: Job) -> None:
        """Read the job's blocks one by one."""
        for mine in starmap(slice, pairwise(changes(job.map.holding(job.ids)).tolist())):
            if self._closed:
                return
            try:
                job.shelve(job.reader.read(job.ids[mine]), mine)
            except DataError as error:
                if not self._skip:
                    raise
                lost = job.rows[mine]
                job.shelf.lost[lost] = True
                logger.warning("skipping %d record(s): %s", len(lost), error)
