"""Moves batches to a device, ahead of the step that needs them."""

from collections.abc import Callable, Generator, Iterator, MutableMapping
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map

from streambatch.collate.batch import Batch


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], batch: Any, device: torch.device | None = None
) -> Any:
    """Apply a function to the tensors of a `Batch`, or of whatever a user's collate function makes.

    Other things that know how to move themselves, such as a `PackedSequence`, go to `device` if there is one.
    """

    def leaf(value: Any) -> Any:
        if isinstance(value, Batch):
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


def on_device(batches: Iterator[Any], device: torch.device | None, pin: bool) -> Iterator[Any]:
    if device is not None and device.type == "cuda":
        return _overlapped(
            batches, device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
        )
    if device is not None:
        return (map_tensors(lambda tensor: tensor.to(device), batch, device) for batch in batches)
    if pin and torch.cuda.is_available():
        return (map_tensors(torch.Tensor.pin_memory, batch) for batch in batches)
    return batches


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
