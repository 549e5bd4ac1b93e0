"""Has tasks done by an executor in other processes or on other machines.

A task travels with its encoded records alone. The sources stay here, and with them the index and the credentials.
"""

import io
import os
import pickle
import re
import uuid
from collections.abc import Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from traceback import format_exc
from typing import Any

import cloudpickle

from streambatch.collate.handover import dumps_by_value
from streambatch.core.schema import Field
from streambatch.plan import draw
from streambatch.records import Records
from streambatch.run.batch_maker import BatchMaker
from streambatch.run.consumer_only import NeedsConsumer
from streambatch.run.generators import SEEDERS
from streambatch.run.pools import Parallel, PendingTask, Pool, Retry, TaskResult, attempt, detached, make, on_threads
from streambatch.sources.base import Source

_USUAL_WIDTH = 8
_ALWAYS_SENT = 64_000
"""A maker of up to this many bytes goes with every task. A larger one goes only until every process has it."""

_MAKERS_KEPT = 4
_RECORD = re.compile(r"<record (\d+) of source (\d+)>")
_IMPORT = uuid.uuid4().hex


def on_executor(executor: Executor, threads: int) -> Parallel:
    """`threads` is how many of the executor's threads or processes to keep busy, or 0 for all."""
    if isinstance(executor, ThreadPoolExecutor):
        return on_threads(threads or _width(executor), executor)
    return partial(RemotePool, executor=executor, threads=threads)


def _width(executor: Any) -> int:
    """The interface has no way to ask this. A Dask cluster may have yet to grow."""
    if hasattr(getattr(executor, "_client", None), "nthreads"):
        return max(sum(executor._client.nthreads().values()), _USUAL_WIDTH)
    return getattr(executor, "_max_workers", None) or _USUAL_WIDTH


@dataclass
class _Message:
    """`maker` is None if the process should have it already. `name` is new each time, or Dask would reuse results."""

    task: bytes
    maker: bytes | None
    maker_name: str
    name: str
    sender: tuple[str, int]


class RemotePool(Pool):
    reads_datasets = False

    def __init__(self, maker: BatchMaker, executor: Executor, threads: int) -> None:
        super().__init__(maker, threads or _width(executor))
        self._executor = executor
        self._pack_maker()

    def _pack_maker(self) -> None:
        file = io.BytesIO()
        pickler = _WithoutSources(file, 5)
        try:
            pickler.dump(self._maker)
        except Exception as error:  # objects raise what they like when they cannot be pickled
            raise TypeError(
                f"the transform or the collate function cannot be sent to the executor ({error}); "
                "have it open files and make locks when it is first called, or use threads= in place of executor="
            ) from error
        self._packed, self._name, self._sources = file.getvalue(), uuid.uuid4().hex, pickler.sources
        self._maker_goes_with = self._most  # so many more tasks

    def _submit(self, pending: PendingTask) -> Future[Any]:
        self._maker_goes_with -= 1
        maker = self._packed if self._maker_goes_with >= 0 or len(self._packed) <= _ALWAYS_SENT else None
        task = dumps_by_value((replace(pending.task, load=detached(pending.task.load)), pending.together))
        return self._executor.submit(_do, _Message(task, maker, self._name, uuid.uuid4().hex, _this_process()))

    def _received(self, pending: PendingTask, result: bytes | str | Retry) -> TaskResult:
        if result is Retry.WITH_MAKER:  # a process that has not had the maker, such as one that replaces a lost one
            self._maker_goes_with = 2 * self._most
            pending.future = self._submit(pending)
            return self._received(pending, pending.future.result())
        if isinstance(result, bytes):
            made: TaskResult = pickle.loads(result)
            return made._replace(warnings=list(map(self._with_names, made.warnings)))
        # An error in the data or the code comes again here, with its own class and traceback.
        made = make(self._maker, pending.task, pending.together)
        if isinstance(result, str):
            raise RuntimeError(
                "a batch that can be made in this process failed on the executor; see that its machines have the same "
                f"packages and files. The error there was:\n{self._with_names(result)}"
            )
        self._pack_maker()  # with what it has just learnt from the sources
        return made

    def _with_names(self, text: str) -> str:
        return _RECORD.sub(lambda found: self._sources[int(found[2])].describe(int(found[1])), text)


@dataclass
class _AbsentSource:
    """Stands in for a source. It names records in a way that the consumer can complete."""

    number: int
    fields: Mapping[str, Field]

    def describe(self, record_id: int) -> str:
        return f"<record {record_id} of source {self.number}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else NeedsConsumer


class _WithoutSources(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self.sources: list[Source] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Records):  # the user's own code holds these in order to read them
            return pickle.loads, (cloudpickle.dumps(value),)
        if not isinstance(value, Source):
            return super().reducer_override(value)
        self.sources.append(value)
        return _AbsentSource, (len(self.sources) - 1, dict(value.fields))


def _this_process() -> tuple[str, int]:
    return _IMPORT, os.getpid()


# What follows runs in the executor's processes.

_makers: dict[str, BatchMaker] = {}


def _do(message: _Message) -> bytes | str | Retry:
    """The pickled `TaskResult`, or the traceback of an error: the error itself may be unfit to pickle."""
    try:
        if (maker := _maker_for(message)) is None:
            return Retry.WITH_MAKER
        task, together = pickle.loads(message.task)
        if message.sender != _this_process():  # forked processes would otherwise all draw the same numbers
            first = task.load.places.item(0), task.load.pieces.item(0), task.load.repeats.item(0)
            for name, seed_with in SEEDERS.items():
                seed_with(draw.derive((maker.decoder.seed, task.epoch, name, *first)))
        made = attempt(maker, lambda: task, together)
        return made if isinstance(made, Retry) else dumps_by_value(made)
    except Exception:
        return format_exc()


def _maker_for(message: _Message) -> BatchMaker | None:
    maker = _makers.get(message.maker_name)
    if maker is None and message.maker is not None:
        maker = _makers.setdefault(message.maker_name, pickle.loads(message.maker))
        for name in list(_makers)[:-_MAKERS_KEPT]:
            with suppress(KeyError):  # another thread was quicker
                del _makers[name]
    return maker
