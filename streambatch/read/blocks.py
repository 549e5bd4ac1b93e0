"""Fetches blocks, checks them, and has their format turn them into columns."""

from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streambatch import formats, memory
from streambatch.columns import Ints, Table
from streambatch.errors import DataError
from streambatch.formats import raw_frames
from streambatch.formats.base import SEEKABLE, Block, Cursor, Decoding, Piece, Shard, checksum
from streambatch.index.model import Index
from streambatch.stats import Meter
from streambatch.storage import BlockCache, Location

_OPEN_CHAINS = 40
_OPEN_FILES = 32
_SHARDS_REMEMBERED = 1024


class _Span(NamedTuple):
    """Neighbouring blocks of one shard, which one request fetches."""

    shard: Shard
    blocks: list[Block]

    @property
    def start(self) -> int:
        return self.blocks[0].offset

    @property
    def stop(self) -> int:
        return self.blocks[-1].offset + self.blocks[-1].size


class Request:
    """Seekable blocks on their way. Remote ones are asked for at once; local ones are read by `table`."""

    def __init__(self, reader: "BlockReader", numbers: Ints) -> None:
        self._reader = reader
        self._spans: list[_Span] = []
        self._sources: dict[int, bytes | Future[bytes]] = {}
        index, cache = reader.index, reader.cache
        for shard, block in zip(
            map(reader.shard, index.blocks.shard[numbers].tolist()), index.blocks.at(numbers), strict=True
        ):
            last = self._spans[-1] if self._spans and len(self._spans) - 1 not in self._sources else None
            if cache and (cached := cache.get(block.checksum, block.size)) is not None:
                self._sources[len(self._spans)] = cached
                self._spans.append(_Span(shard, [block]))
            elif last and last.stop == block.offset and last.shard is shard:
                last.blocks.append(block)
            else:
                self._spans.append(_Span(shard, [block]))
        for number, span in enumerate(self._spans):
            if number not in self._sources and not span.shard.location.is_local:
                self._sources[number] = span.shard.location.fetch(span.start, span.stop)

    def table(self) -> Table:
        try:
            with self._reader.meter.timing("fetch"):
                pieces = self._unframed() or self._stored()
        finally:
            self.cancel()
            self._sources = {}
        with self._reader.meter.timing("decode"):
            return self._reader.format.decode(pieces)

    def _stored(self) -> list[Piece]:
        free, pieces = memory.borrow(sum(span.stop - span.start for span in self._spans)), []
        for number, span in enumerate(self._spans):
            out, free = free[: span.stop - span.start], free[span.stop - span.start :]
            pieces += self._receive(span, self._sources.get(number), out)
        return pieces

    def _unframed(self) -> list[Piece] | None:
        """The blocks as plain pieces, if all are local frames of raw content. `_stored` reports any damage."""
        blocks = [block for span in self._spans for block in span.blocks]
        if self._sources or self._reader.cache or not all(map(raw_frames.may_be_one, blocks)):
            return None
        free, pieces = memory.borrow(sum(block.raw_size for block in blocks)), []
        try:
            for shard, spans in groupby(self._spans, lambda span: span.shard):
                file, plain = self._reader.file(shard.location), replace(shard, compression=None)
                for block in (block for span in spans for block in span.blocks):
                    out, free = free[: block.raw_size], free[block.raw_size :]
                    if shard.compression != "zstd" or not raw_frames.read_content(block, out.data, file.scatter):
                        return None
                    pieces.append(Piece(plain, block, out))
        except FileNotFoundError:
            return None
        self._reader.meter.add("bytes_read", sum(block.size for block in blocks))
        return pieces

    def cancel(self) -> None:
        """Drop the requests. Another thread may be inside `table`, which then raises."""
        for source in self._sources.values():
            if isinstance(source, Future):
                source.cancel()

    def _receive(self, span: _Span, source: bytes | Future[bytes] | None, out: NDArray[np.uint8]) -> list[Piece]:
        location = span.shard.location
        try:
            if source is None:
                self._reader.file(location).read_into(out.data, span.start)
            else:
                out[:] = np.frombuffer(source if isinstance(source, bytes) else source.result(), np.uint8)
        except FileNotFoundError as error:
            raise DataError(f"shard {location} is missing; restore it, or write or index the dataset again") from error
        pieces = [Piece(span.shard, block, out[block.offset - span.start :][: block.size]) for block in span.blocks]
        if isinstance(source, bytes):  # the cache has checked it
            return pieces
        self._reader.meter.add("bytes_read", len(out))
        for piece in pieces:
            _check(piece)
            if self._reader.cache:
                self._reader.cache.put(piece.block.checksum, piece.data.data)
        return pieces


def _check(piece: Piece) -> None:
    location, block, data = piece.shard.location, piece.block, piece.data
    if checksum(data.data) == block.checksum:
        return
    if not location.is_local:  # it may have been damaged only on the way
        location.read_into(data.data, block.offset)
        if checksum(data.data) == block.checksum:
            return
    raise DataError(
        f"shard {location} is damaged or has changed: bytes {block.offset:,} to {block.offset + block.size:,} do not "
        "match their checksum; restore it (`streambatch verify` lists all damage), run `streambatch index --force` if "
        'you changed a file that is read in place, or leave such records out with on_error="skip"'
    )


class _Chain:
    """An open chain, with the block that was read last, because the next buffer often starts inside it."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.number = cursor, -1
        self.table: Table = {}


class BlockReader:
    """Reads one dataset's blocks. Threads may share it, as long as no two are in the same chain."""

    def __init__(
        self, index: Index, decoding: Decoding, cache: BlockCache | None = None, meter: Meter | None = None
    ) -> None:
        self.index, self.cache, self.meter = index, cache, meter or Meter()
        self.format = formats.get(index.format, index.fields, decoding)
        self.shard = lru_cache(_SHARDS_REMEMBERED)(index.shards.__getitem__)
        self.file = lru_cache(_OPEN_FILES)(Location.local_file)
        self._idle: dict[tuple[int, int], _Chain] = {}
        self._failures: dict[tuple[int, int], tuple[int, int, Exception]] = {}

    def read(self, number: int) -> Table:
        if self.index.blocks.chain[number] == SEEKABLE:
            return Request(self, np.array([number])).table()
        key = self.index.blocks.shard.item(number), self.index.blocks.chain.item(number)
        # After two blocks in a row have failed, the stream itself is broken, and reopening it for each would be slow.
        failed, in_a_row, error = self._failures.get(key, (-1, 0, ValueError()))
        if in_a_row > 1 and number >= failed:
            raise error
        try:
            with self.meter.timing("decode"):
                table = self._follow(key, number)
        except (DataError, OSError) as error:
            self._failures[key] = number, in_a_row + (number != failed), error
            raise
        self._failures.pop(key, None)
        return table

    def _follow(self, key: tuple[int, int], number: int) -> Table:
        chain = self._idle.pop(key, None)
        if chain and chain.number > number:
            chain.cursor.close()
            chain = None
        chain = chain or _Chain(self.format.open(self.shard(key[0]), key[1]))
        if chain.number != number:
            first = chain.number + 1 if chain.number >= 0 else self.index.blocks.chain_start(number)
            try:
                chain.table, chain.number = chain.cursor.read(self.index.blocks[number]), number
            except BaseException:
                chain.cursor.close()
                raise
            self.meter.add("bytes_read", int(self.index.blocks.size[first : number + 1].sum()))
        table, self._idle[key] = chain.table, chain
        self._close(list(self._idle)[:-_OPEN_CHAINS])
        return table

    def _close(self, keys: list[tuple[int, int]]) -> None:
        for key in keys:
            if chain := self._idle.pop(key, None):
                chain.cursor.close()

    def close(self) -> None:
        self._close(list(self._idle))
        self.file.cache_clear()
