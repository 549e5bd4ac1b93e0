"""`DataLoader`: delivers a stream's batches, and knows exactly how far it has got."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from streambatch.core.stats import Stats
from streambatch.run.delivery import Delivery
from streambatch.run.device import OnDevice
from streambatch.run.runners import Inline, Runner
from streambatch.run.workers import Workers
from streambatch.stream import BatchStream

_THE_STREAMS_JOB = {
    "batch_size": None,
    "shuffle": False,
    "sampler": None,
    "batch_sampler": None,
    "collate_fn": None,
    "drop_last": False,
    "in_order": True,
}


class DataLoader:
    """Runs a `BatchStream` in torch's workers. Each pass over it is the next epoch; a peek changes nothing.

    It is not a subclass of torch's loader, so that frameworks do not rebuild it or shard it a second time.

    Args:
        device: Where to deliver batches. On CUDA, pinned copies overlap with compute.
        torch_options: `num_workers`, `persistent_workers`, `pin_memory`, `prefetch_factor` and the like.
    """

    def __init__(self, stream: BatchStream, *, device: torch.device | str | int | None = None, **torch_options: Any):
        if not isinstance(stream, BatchStream):
            raise TypeError(f"sb.DataLoader takes a BatchStream, not {type(stream).__name__}")
        for name, neutral in _THE_STREAMS_JOB.items():
            if (value := torch_options.pop(name, neutral)) not in (neutral, None):
                raise ValueError(
                    f"{name}={value!r} is not for the loader: the BatchStream sizes, orders and collates the batches"
                )
        self.dataset = stream
        self.device = None if device is None else torch.device(device)
        self.pin_memory = bool(torch_options.pop("pin_memory", False))
        workers = Workers(stream.pipeline, torch_options)  # which checks the options, also if there are no workers
        self.num_workers = workers.workers
        runner: Runner = workers if self.num_workers else Inline(stream.pipeline)
        if self.device is not None or (self.pin_memory and torch.cuda.is_available()):
            runner = OnDevice(runner, self.device)
        self._delivery = Delivery(stream.progress, runner)
        self.sampler = LightningSampler(stream)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        return self._delivery.batches()

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self.dataset.epoch

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON. Every rank has the same."""
        return self.dataset.progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks and workers."""
        progress = self.dataset.progress
        progress.load(loaded := progress.read(state))
        self.sampler.counted_on = {leg.ranks for leg in loaded.position.legs}

    def stats(self) -> Stats:
        """Figures for the pass under way, or else the last one. Printing them tells whether the loader keeps up."""
        return self._delivery.stats()


class LightningSampler:
    """It samples nothing, but Lightning announces an epoch only through `loader.sampler.set_epoch`."""

    def __init__(self, stream: BatchStream) -> None:
        self._stream = stream
        # The numbers of ranks on which Lightning counted a loaded epoch's steps. `ExactResume` corrects the count.
        self.counted_on: set[int] = set()

    def set_epoch(self, epoch: int) -> None:
        _, ranks = self._stream.progress.ranks.get()
        if others := self.counted_on - {ranks}:
            raise RuntimeError(
                f"this checkpoint has steps taken on {min(others)} rank(s), so on {ranks} Lightning would cut epochs "
                "short; add streambatch.trainers.lightning.ExactResume() to the trainer's callbacks"
            )
        self._stream.set_epoch(epoch)
