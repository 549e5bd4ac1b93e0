"""Passes batches from a worker to the main process.

Torch gives every tensor a shared-memory file of its own, which costs more than a small batch takes to make. Here
many batches travel in one stretch of anonymous shared memory, which is used again once they have been dropped.
"""

import copyreg
import io
import mmap
import multiprocessing
import os
import pickle
import weakref
from collections import ChainMap
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import cloudpickle
import numpy as np
import torch
from torch.utils.data import get_worker_info

from streambatch.core.columns import as_tensor
from streambatch.core.values import to_numpy
from streambatch.storage import system

_SMALL = 512 * 1024
"""Up to this size, copying a message's bytes is quicker than sharing them."""

_TINY = 8192
"""Up to this size a tensor is always copied. Ids and labels are often kept, and must not hold on to a whole slot."""

_HEADER = 64
_MOST_LENT = 4


def _tensor(data: Any, dtype: str, shape: tuple[int, ...], exotic: str | None) -> torch.Tensor:
    array = np.ndarray(shape, dtype, data)
    return as_tensor(array, exotic) if exotic else torch.from_numpy(array)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Pickle a plain CPU tensor as a bare buffer."""
    if tensor.requires_grad:
        return tensor.__reduce_ex__(5)
    try:
        array, exotic = tensor.numpy(), None
    except (TypeError, RuntimeError):
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return tensor.__reduce_ex__(5)
        array, exotic = to_numpy(tensor), str(tensor.dtype).removeprefix("torch.")
    data = pickle.PickleBuffer(cast(Any, np.ascontiguousarray(array))) if array.size else None
    return _tensor, (data, array.dtype.char, array.shape, exotic)


def _by_name(file: io.BytesIO, protocol: int, **options: Any) -> pickle.Pickler:
    pickler = pickle.Pickler(file, protocol, **options)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    return pickler


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar = ChainMap({torch.Tensor: _reduce_tensor}, cloudpickle.Pickler.dispatch_table)


def _dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    try:
        return _dump_with(_by_name, value, buffers)
    except (pickle.PicklingError, AttributeError):  # a class or function that has no name to import it by
        if buffers:
            buffers.clear()
        return dumps_by_value(value, buffers)


def dumps_by_value(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """A pickle for a process that lacks the main script. A tensor takes only its own part of the memory it views."""
    return _dump_with(_ByValue, value, buffers)


def _dump_with(kind: Any, value: Any, buffers: list[pickle.PickleBuffer] | None) -> bytes:
    file = io.BytesIO()
    kind(file, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return file.getvalue()


class _Slot:
    """Shared memory without a name. Its first byte says whether the main process may still be using it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.memory = mmap.mmap(descriptor, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (system.for_other_process(self.descriptor),)


def _attach(handle: Any) -> _Slot:
    return _Slot(handle.detach())


@dataclass
class WorkerMessage:
    """A pickle whose buffers lie at `byte_ranges` in a slot. The slot itself comes along only the first time."""

    pickled: bytes
    byte_ranges: list[tuple[int, int]]
    number: int
    slot: _Slot | None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerMessage, (self.pickled, self.byte_ranges, self.number, self.slot)


class Outbox:
    """A worker's end."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []

    def pack(self, value: Any) -> WorkerMessage:
        if not system.can_pass_descriptors():
            return WorkerMessage(_dumps(value), [], 0, None)
        buffers: list[pickle.PickleBuffer] = []
        pickled = _dumps(value, buffers)
        views, byte_ranges, size = [buffer.raw() for buffer in buffers], [], _HEADER
        for view in views:
            byte_ranges.append((size, size + len(view)))
            size += -(-len(view) // 64) * 64

        number = next((n for n, slot in enumerate(self._slots) if not slot.memory[0]), len(self._slots))
        fresh = number == len(self._slots) or len(self._slots[number].memory) < size
        if fresh:
            self._slots[number : number + 1] = [_Slot(system.memory_file(2 * size))]
        slot = self._slots[number]
        slot.memory[0] = 1
        for view, (start, stop) in zip(views, byte_ranges, strict=True):
            if stop - start > _SMALL:  # numpy lets other threads run meanwhile
                np.frombuffer(slot.memory, np.uint8)[start:stop] = view
            else:
                slot.memory[start:stop] = view
        return WorkerMessage(pickled, byte_ranges, number, slot if fresh else None)


class Inbox:
    """The main process's end, for one worker."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._lent: set[int] = set()

    def unpack(self, message: WorkerMessage) -> Any:
        """A small message is copied out. A large one stays in its slot, unless the user is keeping many batches."""
        if message.slot:
            self._slots[message.number] = message.slot
        if message.number not in self._slots:
            return pickle.loads(message.pickled)
        memory = self._slots[message.number].memory
        if len(self._lent) < _MOST_LENT and sum(b - a for a, b in message.byte_ranges if b - a > _TINY) > _SMALL:
            whole = np.frombuffer(memory, np.uint8)
            self._lent.add(message.number)
            weakref.finalize(whole, _give_back, memory, self._lent, message.number, os.getpid())
            buffers: list[Any] = [whole[a:b] if b - a > _TINY else whole[a:b].copy() for a, b in message.byte_ranges]
        else:
            view = memoryview(memory)
            buffers, memory[0] = [bytearray(view[a:b]) for a, b in message.byte_ranges], 0
        return pickle.loads(message.pickled, buffers=buffers)


def _give_back(memory: mmap.mmap, lent: set[int], number: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that drops its copy of a batch must not free the parent's
        lent.discard(number)
        memory[0] = 0


_outboxes: dict[int, Outbox] = {}
_inboxes: dict[int, Inbox] = {}


def reduce_for_queue(batch: Any) -> Any:
    """How a `Batch` leaves a worker of torch's own loader: as a message of its own."""
    if get_worker_info() is None:
        return batch.__reduce__()
    worker = os.getpid()
    if worker not in _outboxes:
        _outboxes[worker] = Outbox()
    return _received, (worker, _outboxes[worker].pack(batch))


def _received(worker: int, message: WorkerMessage) -> Any:
    inbox = _inboxes.get(worker)
    if inbox is None:
        inbox = Inbox()
        for process in multiprocessing.active_children():
            if process.pid == worker:  # the slots are kept for as long as torch keeps the worker
                _inboxes[worker] = inbox
                weakref.finalize(process, _inboxes.pop, worker, None)
    return inbox.unpack(message)
