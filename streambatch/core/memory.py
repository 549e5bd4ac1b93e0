"""Large buffers, straight from the system, so that the C allocator neither hoards them nor keeps handing them back."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_LARGE = 1 << 20
_PAGE = 1 << 21
_HUGE = 1 << 23
_LARGEST_SPARE = 1 << 26

MOST_SPARE = 16
"""How many borrowed buffers are kept for use again."""

_spare: deque[mmap.mmap] = deque(maxlen=MOST_SPARE)


def reserve(size: int) -> NDArray[np.uint8]:
    """Bytes of which only the pages in use take memory, and which all go back when the array is dropped."""
    return np.empty(size, np.uint8) if size < _LARGE else np.frombuffer(_mapped(size), np.uint8, size)


def sparse(size: int) -> NDArray[np.uint8]:
    """Zeros of which only a few, far apart, will be written. Huge pages would make all of them take memory."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def borrow(size: int) -> NDArray[np.uint8]:
    """Bytes that are used again once the array and its views are dropped: fresh pages cost as much as a copy."""
    if not _LARGE <= size <= _LARGEST_SPARE:
        return reserve(size)
    array = np.frombuffer(memory := _spare_of(size) or _mapped(size + size // 4), np.uint8, size)
    weakref.finalize(array, _spare.append, memory).atexit = False
    return array


def trim_spare(most: int) -> None:
    """Let go of the spare memory that has been unused longest, until it has no more than so many bytes."""
    with suppress(IndexError):  # another thread was quicker
        while sum(map(len, _spare.copy())) > most:
            _spare.popleft()


def release_spare() -> None:
    """Let go of the spare memory, and of what is still borrowed once all of that has been dropped."""
    global _spare
    _spare.clear()
    _spare = deque(maxlen=MOST_SPARE)


def _spare_of(size: int) -> mmap.mmap | None:
    """The smallest that fits, unless it is far too large. If all are too small, one is let go."""
    for memory in sorted(_spare.copy(), key=lambda memory: (len(memory) < size, abs(len(memory) - size))):
        if len(memory) > 2 * size + _PAGE:
            return None
        with suppress(ValueError, IndexError):  # another thread was quicker
            _spare.remove(memory)
            return memory if size <= len(memory) else None
    return None


def _mapped(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, -(-size // _PAGE) * _PAGE, access=mmap.ACCESS_COPY)  # whole huge pages get aligned
    if size >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
