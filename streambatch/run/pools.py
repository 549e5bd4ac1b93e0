"""Has a consumer's tasks done several at a time, and gives their batches back in order."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from streambatch.core.stats import Meter, Stats
from streambatch.read.load import Load
from streambatch.run.batch_maker import BatchMaker, BatchTask
from streambatch.run.consumer_only import NeedsConsumer, away_from_consumer
from streambatch.run.skips import SkipLimit

logger = logging.getLogger("streambatch")


class TaskResult(NamedTuple):
    batches: deque[Any]
    skipped: int
    stats: Stats
    warnings: Sequence[str] = ()


def make(maker: BatchMaker, task: BatchTask, together: bool) -> TaskResult:
    meter = Meter()
    if together:
        return TaskResult(deque(maker.make_together(task, meter)), 0, meter.take())
    batch, skipped = maker.make(task, meter)
    return TaskResult(deque([batch]), skipped, meter.take())


class Retry(Enum):
    """The result of a task that could not be done where it ran, though nothing is wrong with it."""

    ON_CONSUMER = auto()
    WITH_MAKER = auto()


def attempt(maker: BatchMaker, read: Callable[[], BatchTask], together: bool) -> TaskResult | Retry:
    """Like `make`, but on another thread or machine than the consumer's."""
    try:
        with away_from_consumer() as warnings:
            return make(maker, read(), together)._replace(warnings=warnings)
    except NeedsConsumer:
        return Retry.ON_CONSUMER


@dataclass(eq=False)
class PendingTask:
    """A task on its way to becoming batches.

    Attributes:
        together: Whether it is for `BatchMaker.make_together`.
        complete: Adds the records of a user's dataset, if they have yet to be read.
        later: How many more tasks come from the same load.
    """

    task: BatchTask
    together: bool
    complete: Callable[[Load], Load] | None
    later: int
    future: Future[Any] | None = None
    made: TaskResult | None = None

    def read(self) -> BatchTask:
        if self.complete is not None:
            self.task, self.complete = replace(self.task, load=self.complete(self.task.load)), None
        return self.task


class Pool(ABC):
    """Keeps `width` threads or cores busy during one pass, with at most twice as many tasks in memory."""

    reads_datasets: bool
    """Whether it calls `PendingTask.read`. If not, it takes only tasks whose records have all been read."""

    def __init__(self, maker: BatchMaker, width: int) -> None:
        self._maker, self._most = maker, 2 * width
        self._started: list[PendingTask] = []

    @abstractmethod
    def _submit(self, pending: PendingTask) -> Future[Any]:
        """Start a task."""

    @abstractmethod
    def _received(self, pending: PendingTask, result: Any) -> TaskResult:
        """The batches of a future's result. All other tasks have stopped if that is a `Retry`."""

    def in_order(self, steps: Iterator[PendingTask], meter: Meter, skips: SkipLimit) -> Generator[Any, None, None]:
        """A batch for each step. A task of several batches comes once for each of them."""
        upcoming: deque[PendingTask | Exception] = deque()
        consumer = threading.current_thread()
        try:
            while True:
                self._look_ahead(steps, upcoming)
                if not upcoming:
                    return
                yield self._next_batch(upcoming.popleft(), meter, skips)
        finally:
            # The garbage collector may close a forgotten pass on one of the very threads that would be waited for.
            self._close(block=threading.current_thread() is consumer)

    def _close(self, block: bool) -> None:
        running = [pending.future for pending in self._started if pending.future and not pending.future.cancel()]
        self._started.clear()
        wait(running if block else [])

    def _look_ahead(self, steps: Iterator[PendingTask], upcoming: deque[PendingTask | Exception]) -> None:
        while not upcoming or (len(self._started) < self._most and not isinstance(upcoming[-1], Exception)):
            try:
                if (pending := next(steps, None)) is None:
                    return
                if pending.future is None:
                    # The last tasks of a load are still under way when a later load needs its memory.
                    if pending.later < self._most:
                        pending.task = replace(pending.task, load=detached(pending.task.load))
                    pending.future = self._submit(pending)
                    self._started.append(pending)
                upcoming.append(pending)
            except Exception as error:  # it is raised when its step is due, after the batches before it
                upcoming.append(error)

    def _next_batch(self, pending: PendingTask | Exception, meter: Meter, skips: SkipLimit) -> Any:
        if isinstance(pending, Exception):
            raise pending
        if pending.made is None:
            pending.made = self._result(pending)
            meter.own.add(pending.made.stats)
            for warning in pending.made.warnings:
                logger.warning("%s", warning)
            skips.count(pending.made.skipped)
        if len(pending.made.batches) == 1:
            self._started.remove(pending)
        return pending.made.batches.popleft()

    def _result(self, pending: PendingTask) -> TaskResult:
        assert pending.future is not None
        if not isinstance(result := pending.future.result(), Retry):
            return self._received(pending, result)
        others = {other.future: other for other in self._started if other.future and other is not pending}
        wait(others)
        made = self._received(pending, result)
        for future, other in others.items():  # what held up this task has probably held them up too
            if not future.exception() and isinstance(future.result(), Retry):
                other.future = self._submit(other)
        return made


class ThreadPool(Pool):
    """Threads of this process: those of `executor`, or without one, its own."""

    reads_datasets = True

    def __init__(self, maker: BatchMaker, width: int, executor: Executor | None = None) -> None:
        super().__init__(maker, width)
        self._is_own = executor is None
        self._executor = executor or ThreadPoolExecutor(width, "streambatch_maker")
        # Decoded arrays need the sample, which only the consumer may read. The first tasks would find that out only
        # after decoding their records, and would then be done again.
        if maker.function is None and any(field.kind == "other" for field in maker.decoder.fields.values()):
            with suppress(Exception):  # It is raised by the batch that it concerns.
                _ = maker.sample.shapes

    def _submit(self, pending: PendingTask) -> Future[Any]:
        return self._executor.submit(attempt, self._maker, pending.read, pending.together)

    def _received(self, pending: PendingTask, result: TaskResult | Retry) -> TaskResult:
        return result if isinstance(result, TaskResult) else make(self._maker, pending.read(), pending.together)

    def _close(self, block: bool) -> None:
        super()._close(block)
        if self._is_own:
            self._executor.shutdown(block)


Parallel: TypeAlias = Callable[[BatchMaker], Pool]
"""How a loader wants its batches made: it gives the pool for one pass."""


def on_threads(threads: int, executor: Executor | None = None) -> Parallel:
    return partial(ThreadPool, width=threads, executor=executor)


def detached(load: Load) -> Load:
    """A copy that holds just its own records, and so keeps no larger load in memory."""
    tables = [(where, {name: column.detached() for name, column in table.items()}) for where, table in load.tables]
    return replace(load, tables=tables)
