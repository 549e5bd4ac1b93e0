"""`BatchStream`: the iterable dataset of batches."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info

from streambatch.collate.batch import BATCHED_AGAIN
from streambatch.core.stats import Meter
from streambatch.plan.position import Position
from streambatch.plan.sizes import BatchSize
from streambatch.run.prepare import prepare
from streambatch.run.progress import Pass, Progress
from streambatch.run.topology import (
    Noticeboard,
    Ranks,
    is_batched_again,
    leave_inherited_objects_alone,
    refuse_second_sharding,
)

_EPOCH, _LOADED, _IN_WORKERS = range(3)
_BURST = 16


class BatchStream(IterableDataset[Any]):
    """This rank's batches of an epoch. Over all ranks and workers, every record comes once, in equally many steps.

    Args:
        source: `Records`, a `mix`, or what `Records` takes.
        batch_size: Records per batch on each rank; a list with a size per step; a dict with a size per bucket, keyed
            by upper bound; a `TokenBudget`; or a `Pack`.
        length: What to bucket and budget by: a field, `(field, axis)`, or a list of two.
        buckets: `"auto"` (as fine as the buffer allows), `"exact"`, inclusive upper bounds, or `None`.
        pad_to_bucket: Pad to the bucket's upper bound, so that batches have few shapes.
        shuffle, seed: Without shuffling, ranks take turns through the stored order.
        buffer_size: Uncompressed bytes that one worker shuffles and buckets together.
        drop_last: Drop batches that are short of their size, and a last step that cannot reach every rank.
        transform: A function from record to record. If it takes `rng`, it gets a seeded numpy `Generator`.
        collate: A `Collate`, or any function of a list of records.
        rank, world_size: Detected unless given. Under tensor or pipeline parallelism, give the data-parallel values.
        even_steps: `False` lets ranks differ by one step.
        lanes: Fixes one global order of batches for any number of ranks and workers.
        on_error: `"skip"` leaves out, logs and counts records that cannot be read or decoded.
    """

    def __init__(
        self,
        source: Any,
        batch_size: BatchSize,
        *,
        length: str | tuple[str, int] | Sequence[str | tuple[str, int]] | None = None,
        buckets: Literal["auto", "exact"] | Sequence[float] | None = "auto",
        pad_to_bucket: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        buffer_size: int | str = "256MB",
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        collate: Callable[[list[dict[str, Any]]], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_steps: bool = True,
        lanes: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        self._ranks = Ranks(rank, world_size)
        self.pipeline = prepare(
            source,
            batch_size,
            length=length,
            buckets=buckets,
            pad_to_bucket=pad_to_bucket,
            shuffle=shuffle,
            seed=seed,
            buffer_size=buffer_size,
            drop_last=drop_last,
            transform=transform,
            collate=collate,
            even_steps=even_steps,
            lanes=lanes,
            on_error=on_error,
        )
        self._pipeline = self.pipeline
        self._progress = Progress(self.pipeline.identity)
        self._board = Noticeboard(3)
        self._loaded_by = 0
        self._passes_in_worker = 0
        self._first_worker = 0

    @property
    def epoch(self) -> int:
        """The epoch of the next pass, or of the one under way."""
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        refuse_second_sharding()
        self._progress.set_epoch(epoch)
        self._announce()

    def __len__(self) -> int:
        """This rank's number of batches. In an epoch resumed on other ranks: the steps taken plus the steps left."""
        refuse_second_sharding()
        rank, ranks = self._ranks.get()
        position = self._progress.latest()
        position = position.on(ranks, position.legs[-1].workers if position.legs else 1)
        return position.steps - position.legs[-1].steps + self.pipeline.planner.deal(position).steps(rank)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: torchdata takes a state between this call and the first batch.
        refuse_second_sharding()
        if is_batched_again():  # a Batch would refuse by itself, but not what a collate function makes
            return _refuse(TypeError(BATCHED_AGAIN))
        worker, (rank, ranks) = get_worker_info(), self._ranks.get()
        if worker is None:
            current = self._progress.begin(ranks, 1)
            self._board.numbers[_IN_WORKERS] = False
            self._announce()
            return self._deliver(current, rank, 0, 1)
        leave_inherited_objects_alone()
        notices = self._board.numbers
        notices[_IN_WORKERS] = True
        if self._passes_in_worker:  # a persistent worker's copy of the stream is out of date
            self._progress.epoch, self._first_worker = int(notices[_EPOCH]), 0
        self._passes_in_worker += 1
        if notices[_LOADED] and self._loaded_by != os.getpid():
            return _refuse(RuntimeError(_NO_CHECKPOINTS))
        turn = (worker.id - self._first_worker) % worker.num_workers
        return self._deliver(self._progress.begin(ranks, worker.num_workers), rank, turn, worker.num_workers)

    def _deliver(self, current: Pass, rank: int, worker: int, workers: int) -> Iterator[Any]:
        left = self.pipeline.steps_left(current.start, rank)
        batches = self.pipeline.batches(current.start, rank, worker, Meter())
        # Several batches in a row are made in less time than with torch's messages between them.
        burst = min(self.pipeline.bundle_size(current.start), _BURST) if get_worker_info() else 1
        for batch in chain.from_iterable(iter(lambda: list(islice(batches, burst)), [])):
            current.taken += workers
            if workers == 1 and current.taken == left:
                self._finish(current)
            yield batch

    def _finish(self, current: Pass) -> None:
        """Record the steps of rank 0, which has the most, so that every rank's state is the same."""
        current.taken, current.finished = self.pipeline.steps_left(current.start, 0), True

    def state_dict(self) -> dict[str, Any]:
        """The position in this process, for torchdata's `StatefulDataLoader`. With `sb.DataLoader`, ask the loader."""
        if get_worker_info() is None and self._board.numbers[_IN_WORKERS]:
            raise RuntimeError(_NO_CHECKPOINTS)
        return self._progress.state() | ({"first_worker": self._first_worker} if self._first_worker else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded, worker = self._progress.load(state), get_worker_info()
        if worker and worker.num_workers > 1:
            self._first_worker = state.get("first_worker", 0)
            self._resume_worker(loaded.start, worker.id, worker.num_workers)
        if not self._progress.chosen:
            self._progress.epoch = loaded.start.epoch
        self._loaded_by = os.getpid()
        self._announce()

    def _resume_worker(self, start: Position, worker: int, workers: int) -> None:
        """One of torchdata's workers knows only its own share: it goes on with that, or with a later epoch if done."""
        rank, ranks = self._ranks.get()
        if start.legs and (saved := start.legs[-1][:2]) != (ranks, workers):
            raise ValueError(
                f"this worker's state is for (ranks, workers) = {saved}, but now they are {(ranks, workers)}; "
                "only sb.DataLoader can resume on another topology"
            )
        if not self._progress.chosen or self.epoch <= start.epoch:
            return
        if (worker - self._first_worker) % workers < self.pipeline.steps_left(start.on(ranks, workers), rank):
            raise ValueError(
                f"this state is from within epoch {start.epoch}, but the stream is set to epoch {self.epoch}; "
                f"call set_epoch({start.epoch}) to finish it, or do not load the state"
            )
        # torchdata goes on with the worker after the one that gave the last batch.
        steps = self.pipeline.steps_left(Position(start.epoch).on(ranks, workers), rank)
        self._progress.loaded, self._first_worker = None, (self._first_worker + steps) % workers

    def _announce(self) -> None:
        if get_worker_info() is None:
            self._board.numbers[[_EPOCH, _LOADED]] = self._progress.epoch, bool(self._progress.upcoming().legs)


_NO_CHECKPOINTS = (
    "torch's DataLoader does not tell a stream which of its workers' batches were delivered, so it can neither save "
    "nor resume a position; use sb.DataLoader or torchdata's StatefulDataLoader, and that loader's state_dict()"
)


def _refuse(error: Exception) -> Iterator[Any]:
    """Raise at the first batch: an error in `iter()` itself would kill a persistent worker."""
    yield from ()
    raise error
