"""Megatron's indexed datasets: an `.idx` file with each sequence's length, and a `.bin` file of their tokens.

The shard is the `.idx`, and a block's checksum covers its sequences' lengths, offsets and tokens. Each block is a chain
of its own, because its bytes are not one range of the shard, and its offset is the number of its first sequence.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from streambatch.core.checksum import checksum_of_parts
from streambatch.core.columns import Array, Arrays, Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import MAX_BLOCK, Block, Cursor, FetchedBlocks, Format, Shard
from streambatch.formats.decoding import Decoding
from streambatch.formats.tokens import FIELD
from streambatch.storage import Location

_HEADER = struct.Struct("<9sQBQQ")
_NOTES = struct.Struct("<3q")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_ENTRY = 12
"""The bytes of a sequence's length and offset."""
_STEP = 1 << 20


class _Layout(NamedTuple):
    """A shard's notes."""

    dtype_code: int
    sequences: int
    bin_size: int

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

    @classmethod
    def scanned_size(cls, location: Location, size: int) -> int:
        return size + _bin_size(location)

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        layout, chain, end = _read_layout(shard), 0, 0
        shard.notes[:] = _NOTES.pack(*layout)
        with _bin_of(shard.location).open() as tokens:
            for first in range(0, layout.sequences, _STEP):
                lengths, offsets = _entries(shard, layout, first, min(_STEP, layout.sequences - first))
                sizes = lengths * layout.dtype.itemsize
                if sizes.min() < 0 or sizes.max() > MAX_BLOCK // 2 or (offsets != end + sizes.cumsum() - sizes).any():
                    raise DataError(f"{shard.location} is damaged: its lengths and offsets disagree; restore it")
                end += int(sizes.sum())
                if end > layout.bin_size:
                    raise _wrong_size(shard, layout.bin_size)
                for rows in _runs(sizes + _ENTRY, block_size):
                    data = np.frombuffer(tokens.read(int(sizes[rows].sum())), np.uint8)
                    count, content = len(lengths[rows]), _checksum(lengths[rows], offsets[rows], data)
                    size = len(data) + _ENTRY * count
                    block = Block(first + rows.start, size, size, count, content, chain)
                    yield block, _table(data.view(layout.dtype), lengths[rows])
                    chain += 1

    def decode(self, fetched: FetchedBlocks) -> Table:
        raise DataError(f"the index of {fetched.shard(0).location} is damaged; run `streambatch index --force`")

    def open(self, shard: Shard, chain: int) -> Cursor:
        layout = _Layout(*_NOTES.unpack(shard.notes))
        if shard not in self._right_size:
            if (size := _bin_size(shard.location)) != layout.bin_size:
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
            _bin_of(shard.location).read_into(data.data, start)
            if _checksum(lengths, offsets, data) == block.checksum:
                return _table(data.view(layout.dtype), lengths)
        raise DataError(
            f"{shard.location} or {_bin_of(shard.location)} is damaged or has changed since it was indexed: the "
            f"{block.records:,} sequences from number {block.offset:,} on do not match their checksum; restore the "
            "files, or run `streambatch index --force` if you changed them"
        )

    def close(self) -> None:
        """Nothing is held between blocks."""


def _read_layout(shard: Shard) -> _Layout:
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
    # The last sequence says how long the .bin must be, so one that is cut short is refused before it is read.
    layout = _Layout(code, sequences, _bin_size(shard.location))
    lengths, offsets = _entries(shard, layout, max(sequences - 1, 0), min(sequences, 1))
    if (offsets + lengths * layout.dtype.itemsize).sum() != layout.bin_size:
        raise _wrong_size(shard, layout.bin_size)
    return layout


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


def _checksum(lengths: Ints, offsets: Ints, tokens: Array) -> int:
    return checksum_of_parts([lengths.data, offsets.data, tokens.data])


def _table(tokens: Array, lengths: Ints) -> Table:
    return {FIELD: Arrays(tokens, lengths.cumsum() - lengths, lengths[:, None])}


def _bin_of(idx: Location) -> Location:
    return idx.parent / f"{idx.name.removesuffix('.idx')}.bin"


def _bin_size(idx: Location) -> int:
    try:
        return _bin_of(idx).stat().size
    except FileNotFoundError:
        raise FileNotFoundError(f"{_bin_of(idx)}, which has the tokens of {idx}, is missing; restore it") from None


def _wrong_size(shard: Shard, size: int) -> DataError:
    return DataError(
        f"{_bin_of(shard.location)} has {size:,} bytes, which is not what {shard.location} says, so it is cut short "
        "or the two do not belong together; restore them"
    )
