"""Some rows of a record batch that is too large to hold, read from its buffers as a small batch of their own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.formats.arrow_messages import Message, Read
from streambatch.formats.base import MAX_BLOCK
from streambatch.storage.reader import RangeReader

_types = pa.types
_NOT_COMPRESSED = (-1).to_bytes(8, "little", signed=True)
_INLINE_TEXT = 12
_STEP = 1 << 20


def can_slice(kind: Any) -> bool:
    kind = _stored_type(kind)
    rare = _types.is_union, _types.is_run_end_encoded, _types.is_list_view, _types.is_large_list_view
    return not any(test(kind) for test in rare) and all(can_slice(kind.field(i).type) for i in range(kind.num_fields))


def _stored_type(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    return kind.index_type if _types.is_dictionary(kind) else kind


class _Buffer:
    """One buffer of a batch. A compressed one is quick to read only from front to back."""

    def __init__(self, read: Read, start: int, size: int, codec: str | None) -> None:
        self._read, self._start, self._end, self._codec = read, start, start + size, codec
        self.size = size
        if codec and size:
            prefix, self._start = read(start, start + 8), start + 8
            self.size = size - 8 if prefix == _NOT_COMPRESSED else int.from_bytes(prefix, "little")
            self._codec = None if prefix == _NOT_COMPRESSED else codec
        self._stream: Any = None
        self._position, self._last = 0, b""

    def read(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= min(self.size, start + MAX_BLOCK):
            raise pa.ArrowInvalid("an offset points outside its buffer")
        if start == end:
            return b""
        data = self._decompress(start, end) if self._codec else self._stored(start, end)
        if len(data) != end - start:
            raise pa.ArrowInvalid("a buffer is cut short")
        return data

    def _stored(self, start: int, end: int) -> bytes:
        return self._read(self._start + start, self._start + end)

    def _decompress(self, start: int, end: int) -> bytes:
        """The bytes read last are kept, since one slice ends with the offset that the next starts with."""
        if self._stream is None or start < self._position - len(self._last):
            stored = pa.PythonFile(RangeReader(self._stored, self._end - self._start), mode="r")
            self._stream, self._position, self._last = pa.CompressedInputStream(stored, self._codec), 0, b""
        while self._position < start and (skipped := len(self._stream.read(min(start - self._position, _STEP)))):
            self._position, self._last = self._position + skipped, b""
        kept = self._last[start - self._position :] if start < self._position else b""
        more = self._stream.read(end - self._position) if end > self._position else b""
        self._position, self._last = self._position + len(more), kept + more
        return self._last[: end - start]


class LargeBatch:
    def __init__(self, read: Read, message: Message, schema: Any) -> None:
        self._message, self._types = message, schema.types
        places = message.buffers.tolist()
        if any(not 0 <= offset <= offset + size <= message.body_size for offset, size in places):
            raise pa.ArrowInvalid("a buffer lies outside its message")
        self._buffers = [_Buffer(read, message.body_start + offset, size, message.codec) for offset, size in places]
        self.raw_size = sum(buffer.size for buffer in self._buffers)

    def slice(self, start: int, count: int) -> bytes:
        """A message with only these rows. It is the large one's header, with other sizes and offsets."""
        small, parts = Message(self._message.header, 0), _Parts(self._message, self._buffers)
        try:
            for kind in self._types:
                parts.add(kind, start, start + count)
        except StopIteration:
            raise pa.ArrowInvalid("a batch does not have the columns of the schema") from None
        body, places, prefix = bytearray(), [], _NOT_COMPRESSED if small.codec else b""
        for data in parts.buffers:
            places.append((len(body), len(data) and len(prefix) + len(data)))
            body += prefix + data + bytes(-len(data) % 8) if data else b""
        small.nodes[:], small.buffers[:] = parts.nodes, np.array(places).reshape(-1, 2)
        small.resize(count, len(body))
        return b"".join([small.header, body])


class _Parts:
    """Collects the arrays of a slice in the order, and with the buffers, that Arrow's columnar layout gives them."""

    def __init__(self, message: Message, buffers: list[_Buffer]) -> None:
        self._null_counts: Iterator[int] = iter(message.nodes[:, 1].tolist())
        self._text_buffers: Iterator[int] = iter(message.text_buffers.tolist())
        self._buffers = iter(buffers)
        self.nodes: list[tuple[int, int]] = []
        self.buffers: list[bytes] = []

    def add(self, kind: Any, start: int, end: int) -> None:
        kind = _stored_type(kind)
        has_nulls = next(self._null_counts) > 0
        if _types.is_null(kind):
            self.nodes.append((end - start, end - start))
            return
        valid = self._bits(start, end if has_nulls else start)
        self.nodes.append((end - start, end - start - valid if has_nulls else 0))
        if _types.is_struct(kind):
            for member in kind:
                self.add(member.type, start, end)
        elif _types.is_fixed_size_list(kind):
            self.add(kind.value_type, start * kind.list_size, end * kind.list_size)
        elif kind.num_fields:
            self.add(kind.field(0).type, *self._offsets(8 if _types.is_large_list(kind) else 4, start, end))
        elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
            first, last = self._offsets(4 if kind in (pa.string(), pa.binary()) else 8, start, end)
            self.buffers.append(next(self._buffers).read(first, last))
        elif kind in (pa.string_view(), pa.binary_view()):
            self._views(start, end)
        elif _types.is_boolean(kind):
            self._bits(start, end)
        else:
            self.buffers.append(next(self._buffers).read(start * kind.byte_width, end * kind.byte_width))

    def _bits(self, start: int, end: int) -> int:
        """Add a bitmap, and count the bits that are set."""
        buffer = next(self._buffers)
        data = buffer.read(start // 8, -(-end // 8)) if start < end else b""
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[start % 8 :][: end - start]
        self.buffers.append(np.packbits(bits, bitorder="little").tobytes())
        return int(np.count_nonzero(bits))

    def _offsets(self, width: int, start: int, end: int) -> tuple[int, int]:
        """Add offsets that start from zero, and give the range that they stood for."""
        buffer = next(self._buffers)
        data = buffer.read(start * width, (end + 1) * width) if start < end else bytes(width)
        offsets = np.frombuffer(data, f"<i{width}")
        self.buffers.append((offsets - offsets[0]).tobytes())
        return offsets.item(0), offsets.item(-1)

    def _views(self, start: int, end: int) -> None:
        """Each view has a size, four bytes of text, a buffer's number and an offset, unless its text is short."""
        views = np.frombuffer(next(self._buffers).read(16 * start, 16 * end), "<i4").reshape(-1, 4).copy()
        is_long, texts = views[:, 0] > _INLINE_TEXT, []
        for number in range(next(self._text_buffers)):
            rows = np.flatnonzero(is_long & (views[:, 2] == number))
            starts = views[rows, 3].astype(np.int64)
            first, last = (int(starts.min()), int((starts + views[rows, 0]).max())) if len(rows) else (0, 0)
            texts.append(next(self._buffers).read(first, last))
            views[rows, 3] -= first
        self.buffers += [views.tobytes(), *texts]
