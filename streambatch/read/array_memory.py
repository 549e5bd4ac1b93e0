"""Memory in which many arrays lie one after another."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from streambatch.core import memory
from streambatch.core.columns import Array, Arrays, Ints
from streambatch.core.ranges import edges_of, expand

_COPY_SINGLY = 8192


class Copy:
    """Work that is done once, by the first thread that needs it finished."""

    def __init__(self, work: Callable[[], object] | None = None) -> None:
        self.work, self._lock = work, threading.Lock()

    def finish(self) -> None:
        with self._lock:
            if self.work:
                self.work()
                self.work = None


class ArrayMemory:
    """`size` can be generous, since only the pages in use take memory. One thread at a time may call its methods."""

    def __init__(self, size: int) -> None:
        self._bytes, self._used = _reserve(size), 0
        self._copies = [Copy()]

    @property
    def latest_copy(self) -> Copy:
        return self._copies[-1]

    def view(self, dtype: np.dtype[np.generic]) -> Array:
        return self._bytes.view(dtype)

    def finish_copies(self) -> None:
        for copy in self._copies:
            copy.finish()

    def append(self, column: Arrays) -> Ints:
        """Make room for the arrays, and return the element at which each will start once `latest_copy` is done."""
        item, source = column.data.itemsize, column.data.view(np.uint8)
        starts, sizes = column.starts * item, column.sizes() * item
        low, high, total, longest = int(starts.min()), int((starts + sizes).max()), int(sizes.sum()), int(sizes.max())
        if high - low <= total + total // 8:  # with so little between them, one copy of it all is quickest
            start = self._claim(high - low, longest, partial(np.concatenate, [source[low:high]]))
            return (starts + (start - low)) // item
        if total >= _COPY_SINGLY * len(sizes):
            parts = [source[a : a + n] for a, n in zip(starts.tolist(), sizes.tolist(), strict=True)]
            return (self._claim(total, longest, partial(np.concatenate, parts)) + edges_of(sizes)[:-1]) // item
        # One gather of the aligned units that cover the arrays: whole cache lines where the arrays are long enough.
        unit = next((unit for unit in (128, 64) if total >= 4 * unit * len(sizes)), max(8, item))
        if -(-high // unit) * unit > len(source):
            source, starts = np.concatenate([source[low:high], np.zeros(unit, np.uint8)]), starts - low
        first = starts // unit
        counts = -(-(starts + sizes) // unit) - first
        units, edges = source[: len(source) // unit * unit].view(f"V{unit}"), edges_of(counts)

        def gather(out: Array) -> None:
            units.take(expand(first, counts), out=out.view(units.dtype), mode="clip")

        return (self._claim(edges.item(-1) * unit, longest, gather) + edges[:-1] * unit + starts % unit) // item

    def _claim(self, size: int, spare: int, fill: Callable[..., object]) -> int:
        """The start of `size` bytes for `fill`. Spare bytes after them let a batch read all rows at its full width."""
        start, self._used = self._used, -(-(self._used + size) // 64) * 64
        if self._used + spare > len(self._bytes):
            self.finish_copies()
            old, self._bytes = self._bytes, _reserve(2 * (self._used + spare))
            self._bytes[:start] = old[:start]
        self._copies = [copy for copy in self._copies if copy.work]
        self._copies.append(Copy(partial(fill, out=self._bytes[start : start + size])))
        return start


def _reserve(size: int) -> Array:
    return memory.reserve(-(-size // 64) * 64 + 64)
