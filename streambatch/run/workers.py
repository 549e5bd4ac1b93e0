"""The runner that makes batches in worker processes, with many small batches to a message."""

import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch.utils import data

from streambatch.collate.handover import Inbox, Outbox, WorkerMessage
from streambatch.core.default_device import on_cpu
from streambatch.core.spawning import holds_user_code
from streambatch.core.stats import Meter
from streambatch.plan import draw
from streambatch.plan.position import Position
from streambatch.run.lightning_hooks import seed_for_workers
from streambatch.run.pipeline import Pipeline
from streambatch.run.pools import Parallel
from streambatch.run.runners import PassRunner
from streambatch.run.worker_process import lists_of_batches


class _PassInfo(NamedTuple):
    """A pass, as the workers hear of it."""

    start: Position
    rank: int
    steps: int
    batches_per_message: int
    user_seed: int | None


class _Requests:
    """The sampler of torch's loader, which sends these to the workers in turn. Each asks for one message.

    A worker's first request describes the pass, so persistent workers learn of each. The others are `None`.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.pass_info: _PassInfo | None = None

    def __iter__(self) -> Iterator[_PassInfo | None]:
        pass_info, workers = self.pass_info, self.workers
        assert pass_info is not None
        messages = sum(
            len(range(worker, pass_info.steps, workers * pass_info.batches_per_message)) for worker in range(workers)
        )
        return chain(repeat(pass_info, min(workers, messages)), repeat(None, messages - workers))


class _MessageMaker(data.Dataset[WorkerMessage]):
    """The dataset of torch's loader: in a worker, it answers each request."""

    def __init__(self, pipeline: Pipeline, parallel: Parallel | None) -> None:
        self._pipeline, self._parallel = pipeline, parallel
        self._messages: Iterator[WorkerMessage] = iter(())

    def __getitem__(self, request: _PassInfo | None) -> WorkerMessage:
        if request is not None:
            self._messages = self._make(request)
        return next(self._messages)

    def _make(self, pass_info: _PassInfo) -> Iterator[WorkerMessage]:
        worker, meter, outbox = data.get_worker_info(), Meter(), Outbox()
        assert worker is not None
        left = len(range(worker.id, pass_info.steps, worker.num_workers))
        lists = lists_of_batches(
            self._pipeline,
            pass_info.start,
            pass_info.rank,
            worker.id,
            pass_info.batches_per_message,
            meter,
            pass_info.user_seed,
            self._parallel,
        )
        with closing(lists):
            for some in lists:
                left -= len(some)
                if not left:  # no further request comes, and an idle worker should hold no records
                    lists.close()
                message = outbox.pack((some, meter.take()))
                del some
                yield message


@dataclass
class _Start:
    """The user's `worker_init_fn`, which may be a lambda."""

    function: Callable[[int], object]

    def __call__(self, worker: int) -> None:
        self.function(worker)


holds_user_code(_Start)


class Workers(PassRunner):
    """`options` are those of torch's loader, which starts the processes and watches over them."""

    def __init__(self, pipeline: Pipeline, options: dict[str, Any], parallel: Parallel | None) -> None:
        self._pipeline, self._options, self._parallel = pipeline, options, parallel
        if options.get("worker_init_fn"):
            self._options = options | {"worker_init_fn": _Start(options["worker_init_fn"])}
        self.workers = self._new_loader().num_workers
        self._idle: data.DataLoader[WorkerMessage] | None = None  # persistent workers that no iterator is using
        self._in_use = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None, "_in_use": 0}

    def _new_loader(self) -> data.DataLoader[WorkerMessage]:
        # Without a generator, torch would draw the workers' seeds from the global one of the training process.
        options = dict(self._options)
        options["generator"] = options.get("generator") or torch.Generator()
        requests = _Requests(options.get("num_workers", 0))
        return data.DataLoader(
            _MessageMaker(self._pipeline, self._parallel), batch_size=None, sampler=requests, **options
        )

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        """Torch takes turns between the workers' messages; taking turns between their batches restores the order."""
        pipeline, workers, generator = self._pipeline, self.workers, self._options.get("generator")
        steps = pipeline.planner.steps_left(start, rank)
        loader: Any = self._new_loader() if self._idle is None else self._idle
        self._idle = None
        loader.sampler.pass_info = _PassInfo(
            start,
            rank,
            steps,
            pipeline.batches_per_message(start),
            generator.initial_seed() if generator else seed_for_workers(),
        )
        if generator is None:
            loader.generator.manual_seed(draw.derive((pipeline.planner.settings.seed, start.epoch, "workers", rank)))
        inboxes = [Inbox() for _ in range(workers)]
        ready_by_worker: list[deque[Any]] = [deque() for _ in range(workers)]
        with on_cpu():  # for torch's own draw of a seed, and for workers that are forked
            messages, step = iter(loader), 0
        self._in_use += 1
        try:
            for step in range(steps):
                ready = ready_by_worker[step % workers]
                if not ready:
                    some, spent = inboxes[step % workers].unpack(next(messages))
                    ready.extend(some)
                    meter.own.add(spent)
                    del some
                yield ready.popleft()
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # a worker may have died, so the next pass starts new ones
                traceback.clear_frames(error.__traceback__)
                loader = None
            raise
        finally:
            self._in_use -= 1
            # The extra workers that a peek started during a pass are not kept.
            if loader is not None and loader.persistent_workers and (step == steps - 1 or not self._in_use):
                self._idle = loader
            del messages, loader  # the last references, so the other workers end now
