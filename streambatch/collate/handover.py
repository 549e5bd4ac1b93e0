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
import tempfile
import weakref
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from streambatch.core.columns import Array, as_tensor

_SMALL = 512 * 1024
"""Up to this size, copying a parcel's bytes is quicker than sharing them."""

_TINY = 8192
"""Up to this size a tensor is always copied. Ids and labels are often kept, and must not hold on to a whole slot."""

_HEADER = 64
_MOST_LENT = 4

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def as_array(tensor: torch.Tensor) -> tuple[Array, str | None]:
    """A tensor's data as numpy, and its dtype's name if numpy lacks it and holds the bits as unsigned integers."""
    plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
    try:
        return tensor.numpy(force=not plain), None  # forcing is slow
    except TypeError:
        bits = tensor.detach().view(_UNSIGNED[tensor.element_size()])
        return bits.numpy(force=True), str(tensor.dtype).removeprefix("torch.")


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
        array, exotic = as_array(tensor)
    data = pickle.PickleBuffer(cast(Any, np.ascontiguousarray(array))) if array.size else None
    return _tensor, (data, array.dtype.char, array.shape, exotic)


def _dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5, buffer_callback=None if buffers is None else buffers.append)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(value)
    return file.getvalue()


class _Slot:
    """Shared memory without a name. Its first byte says whether the main process may still be using it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.memory = mmap.mmap(descriptor, 0)

    @classmethod
    def of_size(cls, size: int) -> "_Slot":
        if hasattr(os, "memfd_create"):  # unlike /dev/shm, this is not limited to 64 MB in a default container
            descriptor = os.memfd_create("streambatch")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, size)
        return cls(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self.descriptor),)


def _attach(handle: Any) -> _Slot:
    return _Slot(handle.detach())


@dataclass
class Parcel:
    """A pickle whose buffers lie at `spans` in a slot. The slot itself comes along only the first time."""

    pickled: bytes
    spans: list[tuple[int, int]]
    number: int
    slot: _Slot | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.pickled, self.spans, self.number, self.slot)


class Outbox:
    """A worker's end."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []

    def pack(self, value: Any) -> Parcel:
        buffers: list[pickle.PickleBuffer] = []
        pickled = _dumps(value, buffers)
        if not hasattr(reduction, "DupFd"):  # Windows
            return Parcel(_dumps(value), [], 0, None)
        views, spans, size = [buffer.raw() for buffer in buffers], [], _HEADER
        for view in views:
            spans.append((size, size + len(view)))
            size += -(-len(view) // 64) * 64

        number = next((n for n, slot in enumerate(self._slots) if not slot.memory[0]), len(self._slots))
        fresh = number == len(self._slots) or len(self._slots[number].memory) < size
        if fresh:
            self._slots[number : number + 1] = [_Slot.of_size(2 * size)]
        slot = self._slots[number]
        slot.memory[0] = 1
        for view, (start, stop) in zip(views, spans, strict=True):
            if stop - start > _SMALL:  # numpy lets other threads run meanwhile
                np.frombuffer(slot.memory, np.uint8)[start:stop] = view
            else:
                slot.memory[start:stop] = view
        return Parcel(pickled, spans, number, slot if fresh else None)


class Inbox:
    """The main process's end, for one worker."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._lent: set[int] = set()

    def unpack(self, parcel: Parcel) -> Any:
        """A small parcel is copied out. A large one stays in its slot, unless the user is keeping many batches."""
        if parcel.slot:
            self._slots[parcel.number] = parcel.slot
        if parcel.number not in self._slots:
            return pickle.loads(parcel.pickled)
        memory = self._slots[parcel.number].memory
        if len(self._lent) < _MOST_LENT and sum(b - a for a, b in parcel.spans if b - a > _TINY) > _SMALL:
            whole = np.frombuffer(memory, np.uint8)
            self._lent.add(parcel.number)
            weakref.finalize(whole, _give_back, memory, self._lent, parcel.number, os.getpid())
            buffers: list[Any] = [whole[a:b] if b - a > _TINY else whole[a:b].copy() for a, b in parcel.spans]
        else:
            view = memoryview(memory)
            buffers, memory[0] = [bytearray(view[a:b]) for a, b in parcel.spans], 0
        return pickle.loads(parcel.pickled, buffers=buffers)


def _give_back(memory: mmap.mmap, lent: set[int], number: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that drops its copy of a batch must not free the parent's
        lent.discard(number)
        memory[0] = 0


_outboxes: dict[int, Outbox] = {}
_inboxes: dict[int, Inbox] = {}


def reduce_for_queue(batch: Any) -> Any:
    """How a `Batch` leaves a worker of torch's own loader: as a parcel of its own."""
    if get_worker_info() is None:
        return batch.__reduce__()
    worker = os.getpid()
    if worker not in _outboxes:
        _outboxes[worker] = Outbox()
    return _received, (worker, _outboxes[worker].pack(batch))


def _received(worker: int, parcel: Parcel) -> Any:
    inbox = _inboxes.get(worker)
    if inbox is None:
        inbox = Inbox()
        for process in multiprocessing.active_children():
            if process.pid == worker:  # the slots are kept for as long as torch keeps the worker
                _inboxes[worker] = inbox
                weakref.finalize(process, _inboxes.pop, worker, None)
    return inbox.unpack(parcel)
