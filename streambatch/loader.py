"""`DataLoader`: delivers a stream's batches, and knows exactly how far it has got."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from streambatch.core.stats import Meter, Stats
from streambatch.run.device import on_device
from streambatch.run.progress import Pass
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
    """Runs a `BatchStream` in torch's workers. A finished pass moves on to the next epoch by itself.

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
        self._workers = Workers(stream.pipeline, torch_options)
        self.num_workers = self._workers.loader.num_workers
        self._stats, self._meter = Stats(), Meter()
        self._newest: Pass | None = None
        self._saved_on: set[int] = set()

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass, or of the one under way."""
        return self.dataset.epoch

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    @property
    def sampler(self) -> SimpleNamespace:
        """Lightning announces an epoch only through `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._set_lightning_epoch)

    def _set_lightning_epoch(self, epoch: int) -> None:
        ranks = self.dataset._ranks.get()[1]
        if others := self._saved_on - {ranks}:
            raise RuntimeError(
                f"this checkpoint has steps taken on {min(others)} rank(s), so on {ranks} Lightning would cut epochs "
                "short; add streambatch.trainers.lightning.ExactResume() to the trainer's callbacks"
            )
        self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON. Every rank has the same."""
        return self.dataset._progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks and workers."""
        loaded = self.dataset._progress.load(state)
        self._saved_on = {leg.ranks for leg in loaded.start.legs}
        self._move_to(loaded.start.epoch + loaded.finished)

    def stats(self) -> Stats:
        """Figures for the pass under way, or else the last one. Printing them tells whether the loader keeps up."""
        self._stats.add(self._meter.take())
        return replace(self._stats)

    def __iter__(self) -> Iterator[Any]:
        rank, ranks = self.dataset._ranks.get()
        progress, workers = self.dataset._progress, max(1, self.num_workers)
        # Planned before the pass begins: an error keeps a loaded position, and workers inherit the plan.
        steps = self.dataset.pipeline.steps_left(progress.upcoming().on(ranks, workers), rank)
        self._newest = current = progress.begin(ranks, workers)
        self._move_to(current.start.epoch)
        self._stats, self._meter = Stats(), Meter()
        if not steps:
            self._finish(current)
        return self._deliver(current, rank, steps, self._stats, self._meter)

    def _deliver(self, current: Pass, rank: int, steps: int, stats: Stats, meter: Meter) -> Generator[Any, None, None]:
        if self._newest is current and self.dataset._progress.current is None:
            yield from self  # it was moved before the first batch: Lightning calls iter() and then set_epoch()
            return
        if self.num_workers:
            source = self._workers.batches(current.start, rank, stats)
        else:
            source = self.dataset.pipeline.batches(current.start, rank, 0, meter)
        with closing(source):
            batches = on_device(source, self.device, self.pin_memory)
            started = time.perf_counter()
            for step in range(1, steps + 1):
                if self._newest is not current and self._workers.loader.persistent_workers:
                    raise RuntimeError("a newer iter(loader) has taken over the persistent workers; use that one")
                asked = time.perf_counter()
                batch = next(batches)
                stats.elapsed = time.perf_counter() - started
                stats.waited += stats.elapsed + started - asked
                stats.batches = current.taken = step
                if step == steps:
                    source.close()  # some trainers never ask for more
                    self._finish(current)
                yield batch

    def _finish(self, current: Pass) -> None:
        self.dataset._finish(current)
        if self.dataset._progress.current is current:
            self._move_to(current.start.epoch + 1)

    def _move_to(self, epoch: int) -> None:
        self.dataset._progress.epoch = epoch
        self.dataset._announce()
