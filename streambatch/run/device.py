"""Moves batches to a device, ahead of the step that needs them."""

from collections.abc import Callable, Generator, Iterator, MutableMapping
from contextlib import closing
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map

from streambatch.collate.batch import BatchBase
from streambatch.core.stats import Meter
from streambatch.plan.position import Position
from streambatch.run.runners import Runner


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], batch: Any, device: torch.device | None = None
) -> Any:
    """Apply a function to the tensors of a `Batch`, or of whatever a user's collate function makes.

    Other things that know how to move themselves, such as a `PackedSequence`, go to `device` if there is one.
    """

    def leaf(value: Any) -> Any:
        if isinstance(value, BatchBase):
            return value.map_tensors(function)
        if isinstance(value, torch.Tensor):
            return function(value)
        if isinstance(value, MutableMapping):  # such as a tokenizer's output
            value.update(map_tensors(function, dict(value), device))
        elif device is not None and _moves_itself(value):
            return value.to(device)
        return value

    return tree_map(leaf, batch, is_leaf=_moves_itself)


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


class OnDevice(Runner):
    """Another runner's batches on `device`, or without one, in pinned memory."""

    def __init__(self, runner: Runner, device: torch.device | None) -> None:
        self._runner, self._device, self.workers = runner, device, runner.workers

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        device = self._device
        with closing(self._runner.batches(start, rank, meter)) as batches:
            if device is None:
                yield from (map_tensors(torch.Tensor.pin_memory, batch) for batch in batches)
            elif device.type != "cuda":
                yield from (map_tensors(lambda tensor: tensor.to(device), batch, device) for batch in batches)
            else:
                index = torch.cuda.current_device() if device.index is None else device.index
                yield from _overlapped(batches, torch.device("cuda", index))


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, because torch keeps the memory that each stream has freed for that stream alone."""
    return torch.cuda.Stream(device)


def _overlapped(batches: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    """Copy each batch from pinned memory on a stream of its own, while the GPU computes on the one before.

    Torch's allocator keeps pinned memory until its copy is done; `record_stream` does the same for the GPU's side.
    """
    copying = _copy_stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def hand_over(batch: Any, copied: torch.cuda.Event) -> Any:
        computing = torch.cuda.current_stream(device)
        computing.wait_event(copied)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(computing)
            return tensor

        return map_tensors(claim, batch, device)

    under_way = None
    for batch in batches:
        with torch.cuda.stream(copying):
            sent = map_tensors(send, batch), copying.record_event()
        if under_way:
            yield hand_over(*under_way)
        under_way = sent
    if under_way:
        yield hand_over(*under_way)
