"""`DataLoader`: delivers a stream's batches, and knows exactly how far it has got."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import torch

from streambatch.core.arguments import whole_number
from streambatch.core.stats import Stats
from streambatch.run.delivery import Delivery
from streambatch.run.device import OnDevice
from streambatch.run.lightning_hooks import AcceptedByFabric, LightningSampler
from streambatch.run.pools import on_threads
from streambatch.run.remote import on_executor
from streambatch.run.runners import Inline, PassRunner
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


class DataLoader(AcceptedByFabric):
    """Runs a `BatchStream` in torch's workers. Each pass over it is the next epoch; a peek changes nothing.

    It is not a subclass of torch's loader, so that frameworks do not rebuild it or shard it a second time.

    Args:
        device: Where to deliver batches. On CUDA, pinned copies overlap with compute.
        threads: How many threads decode, transform and collate: in each worker, or without workers, in this process.
        executor: Does that work in place of workers, for example on a cluster. `threads` then says how many of its
            threads or processes to keep busy.
        torch_options: `num_workers`, `persistent_workers`, `pin_memory`, `prefetch_factor` and the like.
    """

    def __init__(
        self,
        stream: BatchStream,
        *,
        device: torch.device | str | int | None = None,
        threads: int = 0,
        executor: Executor | None = None,
        **torch_options: Any,
    ):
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
        threads = whole_number("threads", threads, least=0)
        parallel = on_threads(threads) if threads else None
        if executor is not None:
            _check_executor(executor, torch_options.get("num_workers"))
            parallel = on_executor(executor, threads)
        workers = Workers(stream.pipeline, torch_options, parallel)  # it checks the options, even without workers
        self.num_workers = workers.workers
        runner: PassRunner = workers if self.num_workers else Inline(stream.pipeline, parallel)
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

    def seek(self, step: int) -> None:
        """The next batch is that of this step of the run or epoch, counted from 0, also in a loop that is running."""
        self.dataset.progress.seek(step, self.num_workers or 1)

    def records_at(self, step: int) -> list[list[dict[str, Any]]]:
        """Each rank's records at a step of the run or epoch, by source, id, file and row. It reads none of them."""
        return self.dataset.progress.records_at(step, self.num_workers or 1)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON. Every rank has the same."""
        return self.dataset.progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks and workers."""
        progress = self.dataset.progress
        progress.load(loaded := progress.read(state))
        self.sampler.counted_on = {leg.ranks for leg in loaded.position.all_legs}

    def stats(self) -> Stats:
        """Figures for the pass under way, or else the last one. Printing them tells whether the loader keeps up."""
        return self._delivery.stats()


def _check_executor(executor: object, workers: int | None) -> None:
    if hasattr(executor, "get_executor"):
        raise TypeError(f"executor must be an Executor, not {type(executor).__name__}; pass client.get_executor()")
    if not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    if workers:
        raise ValueError(
            f"num_workers={workers} cannot go with executor=, because an executor cannot be used from other "
            "processes; leave out num_workers, or use threads= in place of executor="
        )
