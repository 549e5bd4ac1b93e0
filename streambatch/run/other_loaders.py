"""A stream that is iterated directly: in a plain loop, or by torch's or torchdata's loader, with or without workers."""

import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from streambatch.collate.batch import BATCHED_AGAIN
from streambatch.run.delivery import Delivery
from streambatch.run.progress import Progress
from streambatch.run.runners import Inline, InTorchWorker
from streambatch.run.watcher import Watcher


class OtherLoaders:
    """Each of torch's workers has a copy of this and of the `Progress`, which then counts that worker's share."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._watcher = progress, Watcher(progress)
        # The rest is used only in a worker.
        self._fetcher: weakref.ref[Any] | None = None
        self._resuming = self._epoch_set_here = False
        self._first_worker = 0  # the one that torchdata asks first, which after a resume need not be worker 0

    def batches(self, stream: object) -> Iterator[Any]:
        progress, worker, fetching = self._progress, get_worker_info(), _variables_of_torchs_fetcher()
        stacks = fetching.get("collate_fn") is default_collate and fetching.get("auto_collation")
        if stacks and fetching["dataset"] is stream:
            return _refuse(TypeError(BATCHED_AGAIN))  # a Batch would refuse by itself, but not what a function makes
        if worker is None:
            return Delivery(progress, Inline(progress.pipeline)).batches()

        # Torch makes a fetcher for each pass. With the same one as before, a dataset around this one is repeating it.
        fetcher = fetching.get("self")
        is_new_pass = fetcher is None or self._fetcher is None or self._fetcher() is not fetcher
        if is_new_pass and not self._resuming:
            self._first_worker = 0
            if not self._epoch_set_here:
                self._watcher.start_in_worker()
        self._resuming = self._epoch_set_here = False
        self._fetcher = fetcher and weakref.ref(fetcher)
        nth_asked = (worker.id - self._first_worker) % worker.num_workers
        return Delivery(progress, InTorchWorker(progress.pipeline, nth_asked, worker.num_workers)).batches()

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)
        self._epoch_set_here = get_worker_info() is not None  # by a dataset around this one, or by worker_init_fn

    def state_dict(self) -> dict[str, Any]:
        # From a state taken after its loop, torchdata starts a whole pass. A worker cannot know that the loop is over.
        state = self._progress.state_dict(skip_ended_pass=get_worker_info() is None)
        return state | ({"first_worker": self._first_worker} if self._first_worker else {})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """torchdata loads in `iter(loader)`, so a `set_epoch` that the user wrote after loading has come before."""
        progress, worker = self._progress, get_worker_info()
        state, chosen = progress.read(saved, may_change=worker is None), progress.chosen
        is_later = chosen and not chosen.position.steps and chosen.position.epoch > state.position.epoch
        later = progress.start_of(chosen.position.epoch, state) if chosen and is_later else None
        if worker is None:
            progress.move_to(later if later and not state.is_within_epoch else state)
            return
        self._first_worker, self._resuming = saved.get("first_worker", 0), True
        rank, ranks = progress.ranks.get()
        workers, epoch, legs = worker.num_workers, state.position.epoch, state.position.legs
        if workers > 1 and legs and legs[-1][:2] != (ranks, workers):
            raise ValueError(
                f"this worker's state is for (ranks, workers) = {legs[-1][:2]}, but now they are {(ranks, workers)}; "
                "only sb.DataLoader can resume on another topology"
            )
        left = 0 if state.finished else progress.pipeline.planner.steps_left(state.position.on(ranks, workers), rank)
        has_batches = (worker.id - self._first_worker) % workers < left
        if later and has_batches and (workers > 1 or state.position.steps):
            raise ValueError(
                f"this state is from within epoch {epoch}, but the stream is set to epoch {later.position.epoch}; "
                f"call set_epoch({epoch}) to finish it, or do not load the state"
            )
        if later:  # torchdata goes on with the worker after the one that gave the last batch
            steps = progress.pipeline.planner.steps_left(
                progress.start_of(epoch, state).position.on(ranks, workers), rank
            )
            self._first_worker = (self._first_worker + steps) % workers
        self._watcher.resume_in_worker(later or state, has_batches or later is not None, worker.id == 0)


def refuse_second_sharding() -> None:
    """Accelerate's loaders shard a dataset again or read only rank 0's. Only the call stack gives them away."""
    loaders = "accelerate.data_loader"
    if loaders in sys.modules and any(f.f_globals.get("__name__") == loaders for f, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "a BatchStream is already batched and divided among the ranks, and a loader that Accelerate prepared would "
            "do that again and lose records; use sb.DataLoader(stream, device=accelerator.device), or in place of "
            "transformers' Trainer, streambatch.trainers.transformers.Trainer"
        )


def _variables_of_torchs_fetcher() -> dict[str, Any]:
    """Torch tells a dataset nothing about its loader, so look at the function of torch that is calling, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            return dict(frame.f_locals)
    return {}


def _refuse(error: Exception) -> Iterator[Any]:
    """Raise at the first batch: an error in `iter()` itself would kill a persistent worker."""
    yield from ()
    raise error
