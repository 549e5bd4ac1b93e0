"""What all remote stores share: requests run on fsspec's event loop, each with a deadline and retries."""

import asyncio
import io
import logging
import os
import random
import time
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, BinaryIO, TypeVar

from fsspec.asyn import get_loop

from streambatch.core.errors import DataError, StorageError
from streambatch.storage import failures, open_files, patterns, system
from streambatch.storage.address import Address
from streambatch.storage.reader import RangeReader
from streambatch.storage.store import Listing, Stat, Store

T = TypeVar("T")

ATTEMPTS = 12
_WARN_AT_ATTEMPT = 7
_BYTES_PER_TIMEOUT = 1_000_000
_LONGEST_ASKED_PAUSE = 600

_log = logging.getLogger("streambatch")
_jitter = random.SystemRandom()  # Forked workers must not pause in step, nor disturb the user's seeded generator.
_attempt: ContextVar[tuple[int, asyncio.Timeout]] = ContextVar("attempt")
"""The deadline is held weakly: it refers to its task, and that cycle would keep each block until a collection."""


class RemoteStore(Store):
    """One process's connection to a store. A subclass says how to make single requests."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        self.driver = driver
        self.options = options
        self.timeout = timeout
        self._loop = get_loop()
        self._paused_until = 0.0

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
    async def put(self, file: Address, path: str, size: int) -> None:
        """One attempt at uploading a local file, which appears whole or not at all."""

    @abstractmethod
    async def listing(self, folder: Address, pattern: str) -> Listing:
        """At least the files that match, passing each request through `retried`."""

    async def has_new_credentials(self, since: float) -> bool:
        """Whether a request that began at `since` (by `time.monotonic`) and was refused would be signed otherwise."""
        return False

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
        # The file waits on disk until it is complete, because a driver's own file object publishes what it has got
        # when it is left by an exception. A blocking upload cannot be cancelled, so its path must never be reused.
        with system.scratch_file(in_folder=not self.driver.async_impl) as (content, path):
            yield content
            size = content.seek(0, io.SEEK_END)
            content.flush()

            async def request() -> None:
                self.expect(size)
                await self.put(file, path, size)

            try:
                self.wait_for(self.retried(file, request))
            except FileNotFoundError:
                raise FileNotFoundError(f"cannot write {file}: its bucket does not exist; create it first") from None

    def stat(self, file: Address) -> Stat:
        return self.wait_for(self.retried(file, lambda: self.head(file)))

    def files(self, folder: Address, pattern: str) -> Listing:
        matches = patterns.matcher(pattern)
        try:
            found = self.wait_for(self.listing(folder, pattern))
        except FileNotFoundError:
            return []
        # Consoles mark folders with empty objects whose names end in a slash.
        return [(name, stat) for name, stat in found if name and not name.endswith("/") and matches(name)]

    def remove(self, file: Address) -> None:
        with suppress(FileNotFoundError):
            self.wait_for(self.retried(file, lambda: self.delete(file)))

    async def retried(self, file: Address, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request until it succeeds or fails for good. A driver's error may quote secrets, so none escapes."""
        for attempt in range(1, ATTEMPTS + 1):
            slots = await self._take_slot()
            try:
                async with asyncio.timeout(self.timeout) as deadline:
                    began = time.monotonic()
                    _attempt.set((attempt, weakref.proxy(deadline)))
                    return await request()
            except (DataError, StorageError):
                raise
            except Exception as error:
                failure = error
            finally:
                slots.release()
            self._pause_all(failures.asked_pause(failure), file)
            if not await self._may_pass(failure, file, attempt, began):
                raise failures.final_error(failure, file, self.options)
            if attempt == _WARN_AT_ATTEMPT:
                _log.warning("%s keeps failing (%s); still trying", file, self._describe(failure, file))
            if attempt < ATTEMPTS:
                await asyncio.sleep(self._pause(attempt))
        raise StorageError(
            f"a request for {file} failed {ATTEMPTS} times (last: {self._describe(failure, file)}); check the server "
            f"and the network, or raise STREAMBATCH_TIMEOUT (now {self.timeout:g} seconds)"
        )

    def expect(self, size: int) -> None:
        """Give this attempt the time to move `size` bytes, from now. Later ones get more: the link may be slow."""
        attempt, deadline = _attempt.get()
        if not deadline.expired():
            deadline.reschedule(self._loop.time() + self.timeout * (1 + attempt * size / _BYTES_PER_TIMEOUT))

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return _result(self._start(work))

    async def _take_slot(self) -> asyncio.Semaphore:
        """Wait until the process may have another request in flight, and this store is not paused. Release it after."""
        slots = _slots(os.getpid(), open_files.at_once())
        while await slots.acquire() and (pause := self._paused_until - time.monotonic()) > 0:
            slots.release()
            await asyncio.sleep(pause)
        return slots

    def _pause_all(self, seconds: int, file: Address) -> None:
        """A rate limit is the user's, not one request's, and requests that it refuses may count against it too."""
        seconds, now = min(seconds, _LONGEST_ASKED_PAUSE), time.monotonic()
        if seconds > self.timeout and self._paused_until <= now:
            _log.warning("the server of %s limits the rate of requests; waiting %d seconds, as it asks", file, seconds)
        self._paused_until = max(self._paused_until, now + seconds)

    async def _may_pass(self, failure: Exception, file: Address, attempt: int, began: float) -> bool:
        if failures.is_out_of_descriptors(failure):
            if attempt >= _WARN_AT_ATTEMPT:
                raise open_files.out_of_descriptors(file)
            open_files.close_idle()
            return True
        if failures.status_of(failure) in (400, 401, 403) and await self.has_new_credentials(began):
            return True
        return failures.may_pass(failure)

    def _pause(self, attempt: int) -> float:
        """Doubles with each attempt until it reaches the time-out."""
        return self.timeout * min(2.0 ** (attempt - 10), 1) * _jitter.uniform(0.5, 1)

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
