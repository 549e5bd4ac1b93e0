"""Megatron's indexed datasets: an `.idx` file with each sequence's length, and a `.bin` file of their tokens.

The shard is the `.idx`, and indexing reads almost nothing else. So a block's checksum covers its lengths and offsets
but not its tokens, apart from the first few in a sample of the blocks. With the size of the `.bin`, that notices one
that is missing, cut short or replaced, but not a flipped bit. Each block is a chain of its own, because its bytes are
not one range of the shard, and its offset is the number of its first sequence.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Arrays, Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import MAX_BLOCK, Block, Cursor, FetchedBlocks, Format, Shard
from streambatch.formats.decoding import Decoding
from streambatch.formats.tokens import FIELD
from streambatch.storage import Location

_HEADER = struct.Struct("<9sQBQQ")
_NOTES = struct.Struct("<4q")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_ENTRY = 12
"""The bytes of a sequence's length and offset."""
_STEP = 1 << 20
_SAMPLES = 16
_SAMPLE_BYTES = 64


class _Layout(NamedTuple):
    """A shard's notes. The first tokens of one block in every `sample_step` are covered by its checksum."""

    dtype_code: int
    sequences: int
    bin_size: int
    sample_step: int

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(_DTYPES[self.dtype_code])

    def ranges(self, first: int, count: int) -> list[tuple[int, int]]:
        """Where the `.idx` has the lengths of some sequences, and where their offsets."""
        lengths, offsets = _HEADER.size + 4 * first, _HEADER.size + 4 * self.sequences + 8 * first
        return [(lengths, lengths + 4 * count), (offsets, offsets + 8 * count)]


class Megatron(Format):
    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._right_size: set[Shard] = set()

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        layout, chain, end = _read_layout(shard, block_size), 0, 0
        shard.notes[:] = _NOTES.pack(*layout)
        for first in range(0, layout.sequences, _STEP):
            lengths, offsets = _entries(shard, layout, first, min(_STEP, layout.sequences - first))
            sizes = lengths * layout.dtype.itemsize
            if sizes.min() < 0 or sizes.max() > MAX_BLOCK // 2 or (offsets != end + sizes.cumsum() - sizes).any():
                raise DataError(f"{shard.location} is damaged: its lengths and offsets disagree; restore it")
            end += int(sizes.sum())
            if end > layout.bin_size:
                raise _wrong_size(shard, layout.bin_size)
            for rows in _runs(sizes + _ENTRY, block_size):
                start, size = offsets.item(rows.start), int(sizes[rows].sum())
                sample = _bin_of(shard).read(start, start + n) if (n := _sampled(layout, chain, size)) else b""
                count, content = len(lengths[rows]), _checksum(lengths[rows], offsets[rows], sample)
                size += _ENTRY * count
                # The index measures only shapes, so one zero can stand for all the tokens.
                zeros = np.broadcast_to(np.zeros(1, layout.dtype), size)
                yield Block(first + rows.start, size, size, count, content, chain), _table(zeros, lengths[rows])
                chain += 1
        if end != layout.bin_size:
            raise _wrong_size(shard, layout.bin_size)

    def decode(self, fetched: FetchedBlocks) -> Table:
        raise DataError(f"the index of {fetched.shard(0).location} is damaged; run `streambatch index --force`")

    def open(self, shard: Shard, chain: int) -> Cursor:
        layout = _Layout(*_NOTES.unpack(shard.notes))
        if shard not in self._right_size:
            if (size := _bin_size(shard)) != layout.bin_size:
                raise _wrong_size(shard, size)
            self._right_size.add(shard)
        return _Sequences(shard, layout)


class _Sequences(Cursor):
    def __init__(self, shard: Shard, layout: _Layout) -> None:
        self._shard, self._layout = shard, layout

    def read(self, block: Block) -> Table:
        shard, layout = self._shard, self._layout
        lengths, offsets = _entries(shard, layout, block.offset, block.records)
        data, start = np.empty(block.raw_size - _ENTRY * block.records, np.uint8), offsets.item(0)
        if 0 <= start <= layout.bin_size - len(data):
            _bin_of(shard).read_into(data.data, start)
            if (
                _checksum(lengths, offsets, data[: _sampled(layout, block.chain, len(data))].tobytes())
                == block.checksum
            ):
                return _table(data.view(layout.dtype), lengths)
        raise DataError(
            f"{shard.location} or {_bin_of(shard)} is damaged or has changed since it was indexed; "
            "restore them, or run `streambatch index --force`"
        )

    def close(self) -> None:
        """Nothing is held between blocks."""


def _read_layout(shard: Shard, block_size: int) -> _Layout:
    head = shard.location.read(0, min(shard.size, _HEADER.size))
    magic, version, code, sequences, documents = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if magic != b"MMIDIDX\0\0":
        raise DataError(f"{shard.location} is not the .idx of a Megatron dataset; name the file that holds the data")
    if version != 1 or code not in _DTYPES:
        raise DataError(
            f"{shard.location} has version {version} and the dtype number {code}, but only version 1 with integer "
            "tokens is read; pass its sequences to ShardWriter"
        )
    # A multimodal dataset ends with a byte for each sequence.
    if shard.size - _HEADER.size - _ENTRY * sequences - 8 * documents not in (0, sequences):
        raise DataError(f"{shard.location} is cut short or damaged: its size does not fit its header; restore it")
    size = _bin_size(shard)
    return _Layout(code, sequences, size, size // (block_size * _SAMPLES) + 1)


def _entries(shard: Shard, layout: _Layout, first: int, count: int) -> tuple[Ints, Ints]:
    lengths, offsets = [shard.location.fetch(*extent) for extent in layout.ranges(first, count)]
    return np.frombuffer(lengths.result(), "<i4").astype(np.int64), np.frombuffer(offsets.result(), "<i8")


def _runs(sizes: Ints, block_size: int) -> Iterator[slice]:
    """Sequences that start within the same `block_size` bytes. A larger one is alone."""
    is_large = sizes >= block_size
    starts = np.flatnonzero(
        np.diff((sizes.cumsum() - sizes) // block_size, prepend=-1).astype(bool) | is_large
    ).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


def _sampled(layout: _Layout, chain: int, size: int) -> int:
    return 0 if chain % layout.sample_step else min(size, _SAMPLE_BYTES)


def _checksum(lengths: Ints, offsets: Ints, sample: bytes) -> int:
    return checksum(lengths.tobytes() + offsets.tobytes() + sample)


def _table(tokens: Array, lengths: Ints) -> Table:
    return {FIELD: Arrays(tokens, lengths.cumsum() - lengths, lengths[:, None])}


def _bin_of(shard: Shard) -> Location:
    return shard.location.parent / f"{shard.location.name.removesuffix('.idx')}.bin"


def _bin_size(shard: Shard) -> int:
    try:
        return _bin_of(shard).stat().size
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{_bin_of(shard)}, which has the tokens of {shard.location}, is missing; restore it"
        ) from None


def _wrong_size(shard: Shard, size: int) -> DataError:
    return DataError(
        f"{_bin_of(shard)} has {size:,} bytes, which is not what {shard.location} says, so it is cut short or the two "
        "do not belong together; restore them"
    )
