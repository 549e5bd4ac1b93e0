"""The runner that makes batches in worker processes, with many small batches to a parcel."""

import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch.utils import data

from streambatch.collate.handover import Inbox, Outbox, Parcel
from streambatch.core.default_device import on_cpu
from streambatch.core.spawning import holds_user_code
from streambatch.core.stats import Meter
from streambatch.plan import draw
from streambatch.plan.position import Position
from streambatch.run.lightning_hooks import seed_for_workers
from streambatch.run.pipeline import Pipeline
from streambatch.run.pools import Parallel
from streambatch.run.runners import Runner
from streambatch.run.worker_process import groups_of_batches


class _Job(NamedTuple):
    """A pass, as the workers hear of it."""

    start: Position
    rank: int
    steps: int
    parcel_size: int
    user_seed: int | None


class _Requests:
    """The sampler of torch's loader, which sends these to the workers in turn. Each asks for one parcel.

    A worker's first request is the job, so persistent workers learn of each pass. The others are `None`.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.job: _Job | None = None

    def __iter__(self) -> Iterator[_Job | None]:
        job, workers = self.job, self.workers
        assert job is not None
        parcels = sum(len(range(worker, job.steps, workers * job.parcel_size)) for worker in range(workers))
        return chain(repeat(job, min(workers, parcels)), repeat(None, parcels - workers))


class _ParcelMaker(data.Dataset[Parcel]):
    """The dataset of torch's loader: in a worker, it answers each request."""

    def __init__(self, pipeline: Pipeline, parallel: Parallel | None) -> None:
        self._pipeline, self._parallel = pipeline, parallel
        self._parcels: Iterator[Parcel] = iter(())

    def __getitem__(self, request: _Job | None) -> Parcel:
        if request is not None:
            self._parcels = self._make(request)
        return next(self._parcels)

    def _make(self, job: _Job) -> Iterator[Parcel]:
        worker, meter, outbox = data.get_worker_info(), Meter(), Outbox()
        assert worker is not None
        left = len(range(worker.id, job.steps, worker.num_workers))
        groups = groups_of_batches(
            self._pipeline, job.start, job.rank, worker.id, job.parcel_size, meter, job.user_seed, self._parallel
        )
        with closing(groups):
            for group in groups:
                left -= len(group)
                if not left:  # no further request comes, and an idle worker should hold no records
                    groups.close()
                parcel = outbox.pack((group, meter.take()))
                del group
                yield parcel


@dataclass
class _Start:
    """The user's `worker_init_fn`, which may be a lambda."""

    function: Callable[[int], object]

    def __call__(self, worker: int) -> None:
        self.function(worker)


holds_user_code(_Start)


class Workers(Runner):
    """`options` are those of torch's loader, which starts the processes and watches over them."""

    def __init__(self, pipeline: Pipeline, options: dict[str, Any], parallel: Parallel | None) -> None:
        self._pipeline, self._options, self._parallel = pipeline, options, parallel
        if options.get("worker_init_fn"):
            self._options = options | {"worker_init_fn": _Start(options["worker_init_fn"])}
        self.workers = self._new_loader().num_workers
        self._idle: data.DataLoader[Parcel] | None = None  # persistent workers that no iterator is using
        self._in_use = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None, "_in_use": 0}

    def _new_loader(self) -> data.DataLoader[Parcel]:
        # Without a generator, torch would draw the workers' seeds from the global one of the training process.
        options = dict(self._options)
        options["generator"] = options.get("generator") or torch.Generator()
        requests = _Requests(options.get("num_workers", 0))
        return data.DataLoader(
            _ParcelMaker(self._pipeline, self._parallel), batch_size=None, sampler=requests, **options
        )

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        """Torch takes turns between the workers' parcels; taking turns between their batches restores the order."""
        pipeline, workers, generator = self._pipeline, self.workers, self._options.get("generator")
        steps = pipeline.planner.steps_left(start, rank)
        loader: Any = self._new_loader() if self._idle is None else self._idle
        self._idle = None
        loader.sampler.job = _Job(
            start,
            rank,
            steps,
            pipeline.parcel_size(start),
            generator.initial_seed() if generator else seed_for_workers(),
        )
        if generator is None:
            loader.generator.manual_seed(draw.derive((pipeline.planner.settings.seed, start.epoch, "workers", rank)))
        inboxes = [Inbox() for _ in range(workers)]
        queues: list[deque[Any]] = [deque() for _ in range(workers)]
        with on_cpu():  # for torch's own draw of a seed, and for workers that are forked
            parcels, step = iter(loader), 0
        self._in_use += 1
        try:
            for step in range(steps):
                queue = queues[step % workers]
                if not queue:
                    group, spent = inboxes[step % workers].unpack(next(parcels))
                    queue.extend(group)
                    meter.own.add(spent)
                    del group
                yield queue.popleft()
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
            del parcels, loader  # the last references, so the other workers end now
