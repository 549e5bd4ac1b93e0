"""Spreads a long computation over this machine's cores, from inside a user's script."""

import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from streambatch.core.default_device import on_cpu
from streambatch.index.indexing import Indexing, process_pool
from streambatch.storage.system import usable_cores

T = TypeVar("T")
U = TypeVar("U")

WORTH_PROCESSES = {"fork": 1.0, "spawn": 20.0}
"""The seconds of work that make it worth starting processes. Spawned ones must first import everything again."""

_TIMED_FOR = 0.25

_function: Callable[[Any], Any]


def map_on_cores(function: Callable[[T], U], items: Sequence[T], sizes: Sequence[int], title: str) -> list[U]:
    """The results in order, with a progress bar that counts `sizes`. The function may be a lambda."""
    with on_cpu(), closing(_results(function, items)) as results:
        return list(Indexing().map(lambda item, advance: next(results), items, sizes, title))


def _results(function: Callable[[T], U], items: Sequence[T]) -> Generator[U, None, None]:
    """The first items are done here and timed. The rest go to other processes only if that is worth it."""
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method, done, start = "fork" if default == "fork" else "spawn", 0, time.perf_counter()
    threshold = WORTH_PROCESSES[method]
    while done < len(items):
        yield function(items[done])
        done += 1
        spent = time.perf_counter() - start
        if spent > min(_TIMED_FOR, threshold) and spent * (len(items) / done - 1) > threshold:
            break
    if (count := min(usable_cores(), len(items) - done)) > 1:
        # Some functions work only in this process, such as those that use a GPU. A real error comes again below.
        with suppress(Exception), closing(_in_processes(function, items[done:], method, count)) as results:
            for result in results:
                yield result
                done += 1
    yield from map(function, items[done:])


def _in_processes(function: Callable[[T], U], items: Sequence[T], method: str, count: int) -> Generator[U, None, None]:
    import cloudpickle

    start = partial(_set_function, function if method == "fork" else cloudpickle.dumps(function))
    pool = process_pool(count, method, start)
    try:
        with _script_hidden(method):  # Submitting starts the processes.
            results = pool.map(_call, items)
        yield from results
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


def _set_function(function: Any) -> None:
    global _function
    _function = pickle.loads(function) if isinstance(function, bytes) else function
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Every core is busy already, and torch's threads do not survive a fork.


def _call(item: Any) -> Any:
    return _function(item)
