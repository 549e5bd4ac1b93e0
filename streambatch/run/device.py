"""Moves batches to a device, ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, MutableMapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from itertools import starmap
from typing import Any

import torch
from torch.utils._pytree import tree_map

from streambatch.collate.batch import BatchBase
from streambatch.core.stats import Meter
from streambatch.plan.position import Position
from streambatch.run.runners import PassRunner


def map_tensors(function: Callable[[Any], Any], batch: Any, method: str = "to") -> Any:
    """Apply a function to the tensors of a `Batch`, or of whatever a user's collate function makes.

    It also gets other things that have this `method` of tensors, such as a `PackedSequence`, and so know best.
    """

    def has_method(value: Any) -> bool:
        return callable(getattr(type(value), method, None))

    def leaf(value: Any) -> Any:
        if isinstance(value, BatchBase):
            return value.map_tensors(function)
        if isinstance(value, MutableMapping):  # such as a tokenizer's output
            value.update(map_tensors(function, dict(value), method))
        elif has_method(value):
            return function(value)
        elif is_dataclass(value) and not isinstance(value, type):
            value = copy(value)
            for field in fields(value):
                object.__setattr__(value, field.name, map_tensors(function, getattr(value, field.name), method))
        return value

    return tree_map(leaf, batch, is_leaf=has_method)


def _pinned(batch: Any) -> Any:
    return map_tensors(
        lambda value: value.pin_memory() if getattr(value, "is_cpu", True) else value, batch, "pin_memory"
    )


class OnDevice(PassRunner):
    """Another runner's batches on `device`, or without one, in pinned memory."""

    def __init__(self, runner: PassRunner, device: torch.device | None) -> None:
        self._runner, self._device, self.workers = runner, device, runner.workers

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        device = self._device
        with closing(self._runner.batches(start, rank, meter)) as batches:
            if device is not None and device.type != "cuda":
                yield from (map_tensors(lambda value: value.to(device), batch) for batch in batches)
                return
            index = torch.cuda.current_device() if device is None or device.index is None else device.index
            # A new thread would start on the first GPU, and take memory there in every rank.
            with ThreadPoolExecutor(1, "streambatch_pinner", torch.cuda.set_device, (index,)) as thread:
                if device is None:
                    yield from _one_ahead(batches, thread, _pinned)
                else:
                    copier = _Copier(torch.device("cuda", index))
                    yield from starmap(copier.hand_over, _one_ahead(batches, thread, copier.send))


def _one_ahead(batches: Iterator[Any], thread: Executor, prepare: Callable[[Any], Any]) -> Iterator[Any]:
    """The prepared batches. The thread works on each while the loop uses the one before."""
    under_way: deque[Future[Any]] = deque()
    while True:
        try:
            under_way.append(thread.submit(prepare, next(batches)))
        except Exception as error:  # the end, or an error that is due only after the batch before it
            yield from (future.result() for future in under_way)
            if isinstance(error, StopIteration):
                return
            raise
        if len(under_way) > 1:
            yield under_way.popleft().result()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, because torch keeps the memory that each stream has freed for that stream alone."""
    return torch.cuda.Stream(device)


@dataclass
class _Copier:
    """Copies batches from pinned memory on a stream of its own, while the GPU computes on the one before.

    Torch's allocator keeps pinned memory until its copy is done; `record_stream` does the same for the GPU's side.
    """

    device: torch.device

    def send(self, batch: Any) -> tuple[Any, torch.cuda.Event]:
        def send(value: Any) -> Any:
            return value.to(self.device, non_blocking=True) if isinstance(value, torch.Tensor) else value

        with torch.cuda.stream(copying := _copy_stream(self.device)):
            return map_tensors(send, _pinned(batch)), copying.record_event()

    def hand_over(self, batch: Any, copied: torch.cuda.Event) -> Any:
        """Objects that move themselves do so here, on the stream that will use them."""
        computing = torch.cuda.current_stream(self.device)
        computing.wait_event(copied)

        def claim(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value.to(self.device)
            value.record_stream(computing)
            return value

        return map_tensors(claim, batch)
