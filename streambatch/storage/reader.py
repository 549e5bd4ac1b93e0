"""A seekable file on top of ranged reads."""

import io
from collections.abc import Callable
from typing import Any

_FIRST_AHEAD = 64 << 10
_MOST_AHEAD = 4 << 20


class RangeReader(io.RawIOBase):
    """Reads further ahead the longer reading goes on in order, so scans take few requests and seeks waste little."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0
        self._held = b""
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"cannot seek to byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        if self._position >= self._size:
            return 0
        skip = self._position - self._held_from
        if not 0 <= skip < len(self._held):
            ahead = min(4 * len(self._held), _MOST_AHEAD) if skip == len(self._held) else 0
            end = min(self._position + max(len(out), ahead, _FIRST_AHEAD), self._size)
            self._held, self._held_from, skip = self._read(self._position, end), self._position, 0
        count = min(len(out), len(self._held) - skip)
        out[:count] = memoryview(self._held)[skip : skip + count]
        self._position += count
        if len(self._held) > _MOST_AHEAD:
            self._held, self._held_from = b"", 0
        return count

    def readall(self) -> bytes:
        start, self._position = self._position, max(self._position, self._size)
        return self._read(start, self._position)
