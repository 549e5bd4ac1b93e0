"""Finding the messages in an Arrow file, and reading the few numbers in their headers that say where the data lies.

pyarrow reads a message only together with its body, which may be larger than memory. The headers are FlatBuffers,
and the slots named here are those of `Message.fbs` and `File.fbs` in Arrow's specification.
"""

import struct
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from streambatch.core.columns import Ints

Read: TypeAlias = Callable[[int, int], bytes]
"""Gives the bytes of a file from one offset to another."""

FILE_MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
MAX_HEADER = 1 << 30

_MARK = b"\xff\xff\xff\xff"
_PLACE = np.dtype([("offset", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])


class _Struct:
    """A FlatBuffers table. Its numbers are views, so that they can be changed in place."""

    def __init__(self, data: bytearray, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._read("<I", pointer)
        self._slots = self._start - self._read("<i", self._start)

    def _read(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise pa.ArrowInvalid("a message's header is damaged")
        value: int = struct.unpack_from(code, self._data, at)[0]
        return value

    def _find(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        offset = entry < self._read("<H", self._slots) and self._read("<H", self._slots + entry)
        return self._start + offset if offset else None

    def number(self, slot: int, code: str = "<q") -> int:
        at = self._find(slot)
        return 0 if at is None else self._read(code, at)

    def set_number(self, slot: int, value: int) -> None:
        """A zero may be left out of the header, and must then stay zero."""
        if (at := self._find(slot)) is not None:
            struct.pack_into("<q", self._data, at, value)

    def child(self, slot: int) -> "_Struct | None":
        at = self._find(slot)
        return None if at is None else _Struct(self._data, at)

    def vector(self, slot: int, dtype: np.dtype[np.generic] | str) -> Ints:
        at = self._find(slot)
        if at is None:
            return np.empty(0, dtype)
        start = at + self._read("<I", at)
        return np.frombuffer(self._data, dtype, self._read("<I", start), start + 4)


class Message:
    """The header of a message that starts at `offset`. Its body follows the header."""

    def __init__(self, header: bytes | bytearray, offset: int) -> None:
        self.header, self.offset = bytearray(header), offset
        self._message = _Struct(self.header, 8 if header.startswith(_MARK) else 4)
        self.kind = self._message.number(1, "<B")
        self.body_size = self._message.number(3)
        content = self._message.child(2)
        if content is None or self.body_size < 0:
            raise pa.ArrowInvalid("a message's header is damaged")
        self._content = content
        self.body_start = offset + len(header)
        self.end = self.body_start + self.body_size

    @property
    def dictionary(self) -> tuple[int, bool]:
        """A dictionary's id, and whether this message adds to it instead of replacing it."""
        return self._content.number(0), bool(self._content.number(2, "<B"))

    @property
    def rows(self) -> int:
        return self._content.number(0)

    @property
    def nodes(self) -> Ints:
        """The length and the number of nulls of each array in a batch, parents before their children."""
        return self._content.vector(1, "(2,)<i8")

    @property
    def buffers(self) -> Ints:
        """The offset in the body and the size of each buffer in a batch."""
        return self._content.vector(2, "(2,)<i8")

    @property
    def codec(self) -> str | None:
        compression = self._content.child(3)
        if compression is None:
            return None
        return "zstd" if compression.number(0, "<b") else "lz4"

    @property
    def text_buffers(self) -> Ints:
        """How many buffers of text each array of a view type has."""
        return self._content.vector(4, "<i8")

    def resize(self, rows: int, body_size: int) -> None:
        self._content.set_number(0, rows)
        self._message.set_number(3, body_size)


def read_message(read: Read, offset: int, size: int) -> Message | None:
    """The message at an offset of a file of `size` bytes, or None for the mark that ends a stream."""
    prefix = read(offset, min(offset + 8, size))
    prefix = prefix if prefix.startswith(_MARK) else prefix[:4]  # Arrow before 0.15 wrote no mark.
    length = int.from_bytes(prefix[-4:], "little")
    if len(prefix) not in (4, 8) or length > min(size - offset - len(prefix), MAX_HEADER):
        raise pa.ArrowInvalid("it is cut short, its writer was not closed, or it is of another format")
    if not length:
        return None
    message = Message(read(offset, offset + len(prefix) + length), offset)
    if message.end > size:
        raise pa.ArrowInvalid("it is cut short")
    return message


def in_stream(read: Read, size: int) -> Iterator[Message]:
    offset = 0
    while message := read_message(read, offset, size):
        yield message
        offset = message.end
    if size - offset > 8:
        raise pa.ArrowInvalid("data follows the end of the stream, so it is damaged or is several files joined by cat")


def footer_start(read: Read, size: int) -> int:
    tail = read(max(size - 10, 0), size)
    length = int.from_bytes(tail[:4], "little") + len(tail)
    if tail[4:] != FILE_MAGIC or length > min(size, MAX_HEADER):
        raise pa.ArrowInvalid("it does not end in a footer, so it is cut short or its writer was not closed")
    return size - length


def in_file(read: Read, size: int, footer: bytes) -> Iterator[Message]:
    """The messages that a footer lists: all dictionaries, and then the batches."""
    lists = _Struct(bytearray(footer), 0)
    for slot in (2, 3):
        end = 0
        for offset, *_ in lists.vector(slot, _PLACE).tolist():
            message = read_message(read, offset, size) if end <= offset < size else None
            if message is None:
                raise pa.ArrowInvalid("its footer is damaged")
            yield message
            end = message.end
