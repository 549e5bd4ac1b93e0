"""What scanning shards and measuring lengths share: a progress bar, an executor and a size limit."""

import multiprocessing
import os
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from streambatch.storage import Location

FIRST_USE_LIMIT = 10 * 10**9
"""The most stored bytes that opening a source will read. More than that takes the `index` command."""

_CALLS_AHEAD = 1024

T = TypeVar("T")
U = TypeVar("U")
Advance = Callable[[int], object]


@dataclass(frozen=True)
class Indexing:
    """How to read through a dataset in order to index it.

    Attributes:
        names: The source, if this happens because it is being opened. `FIRST_USE_LIMIT` then applies.
        force: Whether to read even what an earlier index has.
        flags: The options of the `index` command that would read the same data, for advice.
    """

    names: Sequence[Location] | None = None
    executor: Executor | None = None
    force: bool = False
    flags: str = ""

    def check_limit(self, size: int, options: str = "") -> None:
        if self.names is not None and size > FIRST_USE_LIMIT:
            source = shlex.join(map(str, self.names)) if len(self.names) <= 8 else "SOURCE"
            raise ValueError(
                f"indexing would read {size / 1e9:,.1f} GB, above the {FIRST_USE_LIMIT / 1e9:g} GB that are indexed "
                f"on first use; run `streambatch index {source}{self.flags}{options} --jobs {os.cpu_count()}` "
                "once, adding --output URL to share the result between machines"
            )

    def map(
        self, function: Callable[[T, Advance], U], items: Sequence[T], sizes: Sequence[int], title: str
    ) -> Generator[U, None, None]:
        """Results in order. Without an executor, the function can advance the progress bar by the bytes it reads."""
        with _bar(title, sum(sizes)) as bar:
            if self.executor is None:
                for item, size in zip(items, sizes, strict=True):
                    goal = bar.n + size
                    yield function(item, bar.update)
                    bar.update(goal - bar.n)
                return
            waiting: deque[Future[U]] = deque()
            try:
                for number, size in enumerate(sizes):
                    ahead = items[number + len(waiting) : number + _CALLS_AHEAD]
                    waiting.extend(self.executor.submit(function, item, _ignore) for item in ahead)
                    result = waiting.popleft().result()
                    bar.update(size)
                    yield result
            finally:
                for future in waiting:
                    future.cancel()


def processes(jobs: int, start: Callable[[], object] | None = None) -> AbstractContextManager[Executor | None]:
    """A command's workers, each of which first calls `start`. For `--jobs 1` there are none."""
    return nullcontext() if jobs == 1 else process_pool(jobs, "spawn", start)


def process_pool(count: int, method: str, start: Callable[[], object] | None) -> ProcessPoolExecutor:
    """Processes that first call `start`, and that end when this one does."""
    return ProcessPoolExecutor(count, multiprocessing.get_context(method), _start_worker, (start,))


def _start_worker(start: Callable[[], object] | None) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if start:
        start()


def _end_with_parent() -> None:
    """A pool's workers would outlive a command that is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _ignore(size: int) -> None:
    pass


def _bar(title: str, total: int) -> Any:
    from tqdm import tqdm

    # A plain tqdm leaves a thread and a semaphore behind, in a process that is about to fork.
    quiet = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    interval = 0.1 if sys.stderr.isatty() else 10
    return quiet(desc=title, total=total, unit="B", unit_scale=True, delay=0.5, mininterval=interval)
