"""The base of formats whose records lie one after another in a stream of bytes, compressed or not."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streambatch.core import memory
from streambatch.core.checksum import checksum
from streambatch.core.columns import Ints, Table
from streambatch.core.errors import DataError
from streambatch.formats.base import (
    LARGE_RECORD,
    MAX_BLOCK,
    SEEKABLE,
    Block,
    Cursor,
    FetchedBlock,
    FetchedBlocks,
    Format,
    Shard,
)
from streambatch.formats.compression import Bytes, RawStream, inflate_into

_STEP = 4 << 20


class Cut(NamedTuple):
    """The first `size` bytes of a `Lookahead` are one block, with `records` records that `table` holds."""

    size: int
    records: int
    table: Table


class Lookahead:
    """The part of a shard's raw bytes that a scan has reached. `offset` counts the bytes that are behind it."""

    def __init__(self, stream: RawStream) -> None:
        self.shard = stream.shard
        self.offset = 0
        self._stream = stream
        self._data: Bytes = np.empty(0, np.uint8)
        self._ended = False

    def peek(self, size: int) -> Bytes:
        """The next `size` bytes, or fewer only if the shard ends first. They stay valid for good."""
        while len(self._data) < size and not self._ended:
            # Memory follows the bytes that really arrive, whatever size a header claims.
            held = len(self._data)
            grown = np.empty(min(size, max(4 * held, 4 * _STEP)), np.uint8)
            grown[:held] = self._data
            self._data = grown[: held + self._stream.fill(grown[held:])]
            self._ended = len(self._data) < len(grown)
        return self._data[:size]

    def skip(self, size: int) -> None:
        """Move past bytes, which then belong to no block: a byte order mark, say, or trailing blank lines."""
        while size and (count := len(self.peek(min(size, max(len(self._data), _STEP))))):
            self._data = self._data[count:]
            self.offset += count
            size -= count

    def stored_offset(self) -> int:
        """About how many stored bytes are behind it."""
        return self._stream.stored.position * self.offset // max(self.offset + len(self._data), 1)


class ByteFormat(Format):
    """Owns containers, checksums and cursors. A subclass supplies `cut` for scanning and `parse` for reading.

    Blocks of a plain shard are seekable. A compressed shard is chain 0, whose blocks' `offset` and `checksum` refer
    to its raw bytes, unless it is so small that it is one block, which is then seekable too.
    """

    @abstractmethod
    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        """Go through one shard to its end, yielding a `Cut` for each block.

        Look ahead with `ahead.peek`, and leave bytes out with `ahead.skip`. After each yield `ahead` has moved
        past the cut; one without records makes no block. Being a generator, this can count lines in a local variable
        and report them with `ahead.shard`. Refuse a record above `MAX_BLOCK` rather than peeking further, and
        where `ahead.shard.compression` is None, give a record of `LARGE_RECORD` bytes a block of its own.
        """

    @abstractmethod
    def parse(self, fetched: FetchedBlocks) -> Table:
        """Turn the raw bytes of blocks that `cut` once made into one table, which may view them.

        Nothing separates the blocks, so a shard's last line may run straight into the next block's first.
        """

    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        with closing(RawStream(shard)) as stream:
            blocks = self._blocks(Lookahead(stream), block_size)
            held = next(blocks, None)
            alone, counted = True, 0
            for following in blocks:
                assert held is not None
                yield held
                alone, counted, held = False, counted + held[0].size, following
            if held is None:
                return
            block, table = held
            if block.chain != SEEKABLE:
                block = block._replace(size=max(shard.size - counted, 1))
                if alone and block.offset == 0 and shard.size <= MAX_BLOCK:
                    block = block._replace(checksum=stream.stored.hash.intdigest(), chain=SEEKABLE)
            yield block, table

    def decode(self, fetched: FetchedBlocks) -> Table:
        blocks = fetched.blocks
        for extreme in (int(blocks.raw_size.argmin()), int(blocks.raw_size.argmax())):
            _check_size(fetched.shard(extreme), blocks[extreme])
        plain = not any(shard.compression for shard in fetched.shards.values())
        if fetched.raw or (plain and (blocks.size == blocks.raw_size).all()):
            return self.parse(replace(fetched, raw=True))
        raw = replace(fetched, data=memory.borrow(int(blocks.raw_size.sum())), raw=True)
        for one, (start, stop) in zip(fetched, pairwise(raw.edges.tolist()), strict=True):
            if one.shard.compression is None and len(one.data) != stop - start:
                raise changed(one.shard, one.block.offset)
            inflate_into(raw.data[start:stop], one)
        return self.parse(raw)

    def open(self, shard: Shard, chain: int) -> Cursor:
        return _StreamCursor(self, RawStream(shard))

    def decode_copy(self, shard: Shard, block: Block, data: Bytes) -> Table:
        return self.parse(FetchedBlocks.of(FetchedBlock(shard, block, data), raw=True))

    def _blocks(self, ahead: Lookahead, block_size: int) -> Iterator[tuple[Block, Table]]:
        counted = 0
        for size, records, table in self.cut(ahead, block_size):
            block = Block(ahead.offset, size, size, records, checksum(ahead.peek(size).data))
            _check_size(ahead.shard, block)
            ahead.skip(size)
            if records and ahead.shard.compression:
                block = block._replace(size=max(ahead.stored_offset() - counted, 1), chain=0)
                counted += block.size
            if records:
                yield block, table
        # A container's own checks come at its very end.
        while rest := len(ahead.peek(_STEP)):
            ahead.skip(rest)


class _StreamCursor(Cursor):
    def __init__(self, format: ByteFormat, stream: RawStream) -> None:
        self._format = format
        self._stream = stream
        self._ahead = Lookahead(stream)

    def read(self, block: Block) -> Table:
        return self._format.decode_copy(self._stream.shard, block, np.asarray(self.copy(block)))

    def copy(self, block: Block) -> memoryview:
        ahead, shard = self._ahead, self._stream.shard
        if block.offset < ahead.offset:
            raise ValueError(f"the block at byte {block.offset:,} of {shard.location} lies behind the cursor")
        _check_size(shard, block)
        ahead.skip(block.offset - ahead.offset)
        raw = ahead.peek(block.raw_size)
        ahead.skip(len(raw))
        if len(raw) != block.raw_size or checksum(raw.data) != block.checksum:
            raise changed(shard, block.offset)
        return raw.data

    def close(self) -> None:
        self._stream.close()


def cuts_of(ahead: Lookahead, starts: Ints, sizes: Ints, size: int, table: Callable[[slice], Table]) -> list[Cut]:
    """The next `size` bytes as one block, but with each large record alone. Records lie at `starts`, with `sizes`."""
    can_seek = ahead.shard.compression is None
    large = np.flatnonzero((sizes >= LARGE_RECORD) & can_seek).tolist()
    rows = [0, *sorted({*large, *(row + 1 for row in large)} - {0, len(starts)}), len(starts)]
    edges = [0, *starts[rows[1:-1]].tolist(), size]
    spans = zip(pairwise(edges), pairwise(rows), strict=True)
    return [Cut(end - start, last - first, table(slice(first, last))) for (start, end), (first, last) in spans]


def changed(shard: Shard, offset: int) -> DataError:
    """The error for a block that is not what the index says it is."""
    return DataError(
        f"the block at byte {offset:,} of {shard.location} does not match the index, so the file is damaged or has "
        "changed; restore it, or run `streambatch index --force`"
    )


def check_counts(begins: Ints, fetched: FetchedBlocks, per_record: int = 1) -> None:
    """Make sure that every raw block holds as many of these offsets as its records call for."""
    wrong = begins.searchsorted(fetched.edges[1:]) != fetched.blocks.records.cumsum() * per_record
    if wrong.any():
        raise changed(fetched.shard(number := int(wrong.argmax())), fetched.blocks.offset.item(number))


def _check_size(shard: Shard, block: Block) -> None:
    if not 0 <= block.raw_size <= MAX_BLOCK:
        raise DataError(
            f"the block at byte {block.offset:,} of {shard.location} has {block.raw_size:,} bytes, above the limit "
            f"of {MAX_BLOCK:,}; store smaller records"
        )
