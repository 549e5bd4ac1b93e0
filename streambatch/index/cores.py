"""Spreads a long job over this machine's cores, from inside a user's script."""

import multiprocessing
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar

from streambatch.core.default_device import on_cpu
from streambatch.index.work import Work, process_pool
from streambatch.storage.system import usable_cores

T = TypeVar("T")
U = TypeVar("U")

WORTH_PROCESSES = {"fork": 1.0, "spawn": 20.0}
"""The seconds of work that make it worth starting processes. Spawned ones must first import everything again."""

_TIMED_FOR = 0.25

_task: Callable[[Any], Any]


def map_on_cores(task: Callable[[T], U], items: Sequence[T], sizes: Sequence[int], title: str) -> list[U]:
    """The results in order, with a progress bar that counts `sizes`. The task may be a lambda."""
    with on_cpu(), closing(_results(task, items)) as results:
        return list(Work().map(lambda item, advance: next(results), items, sizes, title))


def _results(task: Callable[[T], U], items: Sequence[T]) -> Generator[U, None, None]:
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method, done, start = "fork" if default == "fork" else "spawn", 0, time.perf_counter()
    worth = WORTH_PROCESSES[method]
    while done < len(items):
        yield task(items[done])
        done += 1
        spent = time.perf_counter() - start
        if spent > min(_TIMED_FOR, worth) and spent * (len(items) / done - 1) > worth:
            break
    if (jobs := min(usable_cores(), len(items) - done)) > 1:
        # Some tasks work only in this process, such as those that use a GPU. A real error comes again below.
        with suppress(Exception), closing(_in_processes(task, items[done:], method, jobs)) as results:
            for result in results:
                yield result
                done += 1
    yield from map(task, items[done:])


def _in_processes(task: Callable[[T], U], items: Sequence[T], method: str, jobs: int) -> Generator[U, None, None]:
    import cloudpickle

    start = partial(_keep, task if method == "fork" else cloudpickle.dumps(task))
    pool = process_pool(jobs, method, start)
    try:
        futures = (pool.submit(_do, item) for item in items)
        with _script_hidden(method):  # the first submissions start the processes
            waiting = deque(islice(futures, 4 * jobs))
        while waiting:
            result = waiting.popleft().result()
            with _script_hidden(method):
                waiting.extend(islice(futures, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _script_hidden(method: str) -> Iterator[None]:
    """A spawned process would run the user's script again, which may have no `__main__` guard."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = script if method == "fork" else ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _keep(task: Any) -> None:
    global _task
    _task = pickle.loads(task) if isinstance(task, bytes) else task
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Every core is busy already, and torch's threads do not survive a fork.


def _do(item: Any) -> Any:
    return _task(item)
