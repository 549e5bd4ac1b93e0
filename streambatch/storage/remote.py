"""What all remote stores share: requests run on fsspec's event loop, each with a deadline and retries."""

import asyncio
import io
import logging
import os
import random
import tempfile
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, BinaryIO, TypeVar

from fsspec.asyn import get_loop

from streambatch.core.errors import DataError, StorageError
from streambatch.storage import failures, open_files, patterns
from streambatch.storage.address import Address
from streambatch.storage.reader import RangeReader
from streambatch.storage.store import Listing, Stat, Store

T = TypeVar("T")

ATTEMPTS = 12
_WARN_AT_ATTEMPT = 7
_BYTES_PER_TIMEOUT = 1_000_000

_log = logging.getLogger("streambatch")
_jitter = random.SystemRandom()  # Forked workers must not pause in step, nor disturb the user's seeded generator.
_attempt: ContextVar[tuple[int, asyncio.Timeout]] = ContextVar("attempt")


class RemoteStore(Store):
    """One process's connection to a store. A subclass says how to make single requests."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        self.driver = driver
        self.options = options
        self.timeout = timeout
        self._loop = get_loop()

    @abstractmethod
    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        """One attempt at reading exactly these bytes."""

    @abstractmethod
    async def head(self, file: Address) -> Stat:
        """One attempt at `stat`."""

    @abstractmethod
    async def delete(self, file: Address) -> None:
        """One attempt at `remove`."""

    @abstractmethod
    async def upload(self, file: Address, content: BinaryIO, size: int) -> None:
        """Publish a temporary file all at once, passing each request through `retried`."""

    @abstractmethod
    async def listing(self, folder: Address, pattern: str) -> Listing:
        """At least the files that match, passing each request through `retried`."""

    def spool(self) -> Any:
        """Where a file waits until it is complete, so that any request can be sent again. A kill leaves no trace."""
        return tempfile.TemporaryFile()

    def read(self, file: Address, start: int, end: int | None) -> bytes:
        return _result(self.fetch(file, start, end))

    def fetch(self, file: Address, start: int, end: int | None) -> Future[bytes]:
        if start == end:
            nothing: Future[bytes] = Future()
            nothing.set_result(b"")
            return nothing
        return self._start(self.retried(file, lambda: self.get(file, start, end)))

    def read_into(self, file: Address, out: memoryview, start: int) -> None:
        out[:] = self.read(file, start, start + len(out))

    def open(self, file: Address) -> BinaryIO:
        return io.BufferedReader(RangeReader(lambda start, end: self.read(file, start, end), self.stat(file).size))

    @contextmanager
    def create(self, file: Address) -> Iterator[BinaryIO]:
        with self.spool() as content:
            yield content
            size = content.seek(0, io.SEEK_END)
            content.flush()
            _result(self._start(self.upload(file, content, size)))

    def stat(self, file: Address) -> Stat:
        return _result(self._start(self.retried(file, lambda: self.head(file))))

    def files(self, folder: Address, pattern: str) -> Listing:
        matches = patterns.matcher(pattern)
        try:
            found = _result(self._start(self.listing(folder, pattern)))
        except FileNotFoundError:
            return []
        # Consoles mark folders with empty objects whose names end in a slash.
        return [(name, stat) for name, stat in found if name and not name.endswith("/") and matches(name)]

    def remove(self, file: Address) -> None:
        with suppress(FileNotFoundError):
            _result(self._start(self.retried(file, lambda: self.delete(file))))

    async def retried(self, file: Address, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request until it succeeds or fails for good. A driver's error may quote secrets, so none escapes."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                async with _slots(os.getpid(), open_files.share()), asyncio.timeout(self.timeout) as deadline:
                    _attempt.set((attempt, deadline))
                    return await request()
            except (DataError, StorageError):
                raise
            except Exception as error:
                failure = error
            if not failures.may_pass(failure):
                raise failures.final_error(failure, file, self.options)
            if attempt == _WARN_AT_ATTEMPT:
                _log.warning("%s keeps failing (%s); still trying", file, self._describe(failure, file))
            if attempt < ATTEMPTS:
                await asyncio.sleep(self._pause(attempt, failure))
        raise StorageError(
            f"a request for {file} failed {ATTEMPTS} times (last: {self._describe(failure, file)}); check the server "
            f"and the network, or raise STREAMBATCH_TIMEOUT (now {self.timeout:g} seconds)"
        )

    def expect(self, size: int) -> None:
        """Give this attempt the time to move `size` bytes, from now. Later ones get more: the link may be slow."""
        attempt, deadline = _attempt.get()
        if not deadline.expired():
            deadline.reschedule(self._loop.time() + self.timeout * (1 + attempt * size / _BYTES_PER_TIMEOUT))

    def _pause(self, attempt: int, failure: Exception) -> float:
        """Doubles with each attempt until it reaches the time-out, unless the server asks for more."""
        pause = self.timeout * min(2.0 ** (attempt - 10), 1) * _jitter.uniform(0.5, 1)
        asked = failure.retry_after if isinstance(failure, failures.BadReply) else 0
        return pause + min(asked, self.timeout)

    def _describe(self, failure: Exception, file: Address) -> str:
        return failures.describe(failure, file, self.options)

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


@cache
def _slots(process: int, count: int) -> asyncio.Semaphore:
    """The requests that a process may have in flight, to all stores together."""
    return asyncio.Semaphore(count)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.
