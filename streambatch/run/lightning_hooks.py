"""What Lightning and its Fabric expect of a loader. Nothing here imports them."""

import os
import sys
import traceback
from typing import Any

from torch.utils import data

from streambatch.stream import BatchStream


class AcceptedByFabric:
    """`Fabric.setup_dataloaders` takes only torch's loader, although it merely wraps what it gets.

    A real subclass would be rebuilt and sharded again by Accelerate, so this passes `isinstance` for Fabric alone.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        asker = sys._getframe(1).f_code.co_qualname
        return data.DataLoader if asker.startswith("Fabric._validate_setup_dataloaders") else type(self)


class LightningSampler:
    """It samples nothing, but Lightning announces an epoch only through `loader.sampler.set_epoch`."""

    def __init__(self, stream: BatchStream) -> None:
        self._stream = stream
        # The numbers of ranks on which Lightning counted a loaded epoch's steps. `ExactResume` corrects the count.
        self.counted_on: set[int] = set()

    def set_epoch(self, epoch: int) -> None:
        callers = {frame.f_code.co_qualname: frame for frame, _ in traceback.walk_stack(None)}
        if "_FabricDataLoader.__iter__" in callers:
            return  # Fabric counts epochs from 0 even after a resume, and the stream moves on by itself
        if self.counted_on and (change := self._change_of_length()):
            raise RuntimeError(
                f"this checkpoint has steps taken {change} Lightning would cut epochs short; "
                "add streambatch.trainers.lightning.ExactResume() to the trainer's callbacks"
            )
        if fitting := callers.get("_FitLoop.on_advance_start"):
            _mark_epoch_as_begun(fitting.f_locals["self"])
        self.counted_on = set()
        self._stream.set_epoch(epoch)

    def _change_of_length(self) -> str | None:
        """Why the loaded epoch may not have the steps that Lightning counts to. With `steps=`, it always has."""
        progress = self._stream.progress
        if progress.pipeline.planner.timeline.steps:
            return None
        (_, ranks), state = progress.ranks.get(), progress.state_dict()
        if others := self.counted_on - {ranks}:
            return f"on {min(others)} rank(s), so on {ranks}"
        since_change = sum(steps for *_, steps in state["legs"])
        return "with other data or settings, so" if since_change < state["steps"] else None


def _mark_epoch_as_begun(loop: Any) -> None:
    """Lightning leaves this out after resuming from an epoch's last batch, and checkpoints would repeat the epoch."""
    if loop.restarted_mid_epoch or loop.restarted_on_epoch_end:
        for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
            epochs.ready = epochs.started = epochs.processed + 1


def seed_for_workers() -> int | None:
    """The seed of `seed_everything(workers=True)`.

    Lightning's own `worker_init_fn` would give other draws after a resume, and to the processes of one replica.
    """
    seed = os.environ.get("PL_GLOBAL_SEED")
    return int(seed) if seed and os.environ.get("PL_SEED_WORKERS") == "1" else None
