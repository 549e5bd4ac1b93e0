"""Reads the blocks of chains: front to back through cursors, or in any order through a copy in the user's cache."""

import logging
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from streambatch.core.columns import Table
from streambatch.core.errors import DataError, StorageError
from streambatch.core.stats import Meter
from streambatch.formats.base import Blocks, Cursor, Format, Shard
from streambatch.storage import BlockCache, cache_folder
from streambatch.storage.user_cache import locked

logger = logging.getLogger("streambatch")

COPIES_SIZE = 20_000_000_000
"""The most that copies take, besides those of the stream being read. The blocks used longest ago leave first."""

_LARGE_COPIES = 10_000_000_000
"""Without a copy, every buffer reads its chains from their start. From this size on, that would seem to hang."""

_SPARE_DISK = 1_000_000_000
_OPEN_CHAINS = 40
_COSTLY_CURSOR = 32_000_000
_LOCKS = 64


class Copying(NamedTuple):
    """Which chains are read through a copy: all, or only those that take much memory while they are open.

    `room` is how many bytes the copies of the whole stream may need at once.
    """

    only_costly: bool
    room: int = 0

    @property
    def is_essential(self) -> bool:
        return not self.only_costly and self.room > _LARGE_COPIES


class _OpenChain:
    """A cursor with the block that it read last, because the next buffer often starts inside that."""

    def __init__(self, cursor: Cursor, first: int) -> None:
        self.cursor, self.number = cursor, first - 1
        self.table: Table = {}


class Chains:
    """Follows one dataset's chains. Threads may share it, as long as no two are in the same chain."""

    def __init__(self, format: Format, shard: Callable[[int], Shard], blocks: Blocks, meter: Meter) -> None:
        self._format, self._shard, self._blocks, self._meter = format, shard, blocks, meter
        self._idle: dict[int, _OpenChain] = {}
        self._finished: tuple[int, Table] = -1, {}
        self._failures: dict[int, tuple[int, int, Exception]] = {}

    def read(self, number: int) -> Table:
        numbers = self._blocks.chain_around(number)
        # After two blocks in a row have failed, the stream itself is broken, and reopening it for each would be slow.
        failed, in_a_row, error = self._failures.get(numbers.start, (-1, 0, ValueError()))
        if in_a_row > 1 and number >= failed:
            raise error
        try:
            table = self._follow(numbers, number)
        except (DataError, OSError) as error:
            self._failures[numbers.start] = number, in_a_row + (number != failed), error
            raise
        self._failures.pop(numbers.start, None)
        return table

    def _follow(self, numbers: range, number: int) -> Table:
        finished, table = self._finished
        if finished == number:
            return table
        chain = self._idle.pop(numbers.start, None)
        if chain and chain.number > number:
            chain.cursor.close()
            chain = None
        if chain is None:
            shard = self._shard(self._blocks.shard.item(number))
            chain = _OpenChain(self._format.open(shard, self._blocks.chain.item(number)), numbers.start)
        if chain.number != number:
            passed = self._blocks.size[chain.number + 1 : number + 1]
            try:
                chain.table, chain.number = chain.cursor.read(self._blocks[number]), number
            except BaseException:
                chain.cursor.close()
                raise
            self._meter.add("bytes_read", int(passed.sum()))
        table = chain.table
        if number == numbers[-1]:
            chain.cursor.close()
            self._finished = number, table
        else:
            self._idle[numbers.start] = chain
            self._close(list(self._idle)[:-_OPEN_CHAINS])
        return table

    def _close(self, firsts: list[int]) -> None:
        for first in firsts:
            if chain := self._idle.pop(first, None):
                chain.cursor.close()

    def close(self) -> None:
        self._close(list(self._idle))
        self._finished = -1, {}


class ChainCopies:
    """Keeps each block of a chain as an entry of its own in a cache that all of a user's processes share.

    The first process to miss a block copies its chain, while others that need the same chain wait. Setting
    `copying` to None stops a copy that is under way.
    """

    def __init__(self, format: Format, shard: Callable[[int], Shard], blocks: Blocks, meter: Meter) -> None:
        self._format, self._shard, self._blocks, self._meter = format, shard, blocks, meter
        self.copying: Copying | None = None
        self._names: dict[int, str] = {}
        self._failed: set[int] = set()
        self._one_at_a_time = threading.Lock()  # an open chain can take several times its size in memory

    def read(self, number: int) -> Table | None:
        """None if the chain is not one to copy, if there is no room, or if it is damaged before this block.

        Raises `StorageError` if there is no room for a copy that is essential.
        """
        if (copying := self.copying) is None:
            return None
        numbers = self._blocks.chain_around(number)
        if len(numbers) == 1 or (copying.only_costly and not self._is_costly(numbers)):
            return None
        cache = BlockCache(cache_folder("copies-1"), COPIES_SIZE + copying.room)
        entry = cache.get_named(self._name(numbers, number))
        if entry is None and numbers.start not in self._failed:
            entry = self._copy_for(cache, numbers, number, copying)
        if entry is None:
            return None
        shard = self._shard(self._blocks.shard.item(number))
        data = np.frombuffer(bytearray(zstandard.decompress(entry)), np.uint8)
        return self._format.decode_copy(shard, self._blocks[number], data)

    def _is_costly(self, numbers: range) -> bool:
        chain = slice(numbers.start, numbers.stop)
        size, records = int(self._blocks.raw_size[chain].sum()), int(self._blocks.records[chain].sum())
        return self._format.held_by_cursor(size, records) > _COSTLY_CURSOR

    def _name(self, numbers: range, number: int) -> str:
        """It follows from the chain's content and the wanted fields, so a copy is never stale and serves any epoch."""
        if numbers.start not in self._names:
            blocks, format, chain = self._blocks, self._format, slice(numbers.start, numbers.stop)
            content = [column[chain].tobytes() for column in (blocks.checksum, blocks.offset, blocks.raw_size)]
            notes = self._shard(blocks.shard.item(number)).notes
            kind = repr((type(format).__name__, blocks.chain.item(number), format.copied_fields())).encode()
            self._names[numbers.start] = xxhash.xxh3_128_hexdigest(b"".join([*content, notes, kind]))
        return f"{self._names[numbers.start]}/{number - numbers.start}"

    def _copy_for(self, cache: BlockCache, numbers: range, number: int, copying: Copying) -> bytes | None:
        name = self._name(numbers, number)
        turn = cache.folder / f"turn-{int(name[:4], 16) % _LOCKS}"
        with suppress(OSError):  # the cache reports a folder that it cannot write
            cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            turn.mkdir(exist_ok=True)
        with self._one_at_a_time, locked(turn, wait=True):
            if entry := cache.get_named(name):
                return entry
            needed = self._needed(numbers, number, copying)
            missing = [one for one in needed if not cache.get_named(self._name(numbers, one))]
            complete = False
            with suppress(DataError):  # reading the chain itself reports it, for just the blocks that it affects
                complete = self._copy(cache, numbers, missing, copying)
            if not complete:
                self._failed.add(numbers.start)
            return cache.get_named(name)

    def _needed(self, numbers: range, number: int, copying: Copying) -> range:
        """Where a stream selects only the start of a long chain, its room does not reach to the end."""
        ends = self._blocks.raw_size[numbers.start : numbers.stop].cumsum()
        start = numbers[: ends.searchsorted(copying.room) + 1]
        return start if number in start and not copying.only_costly else numbers

    def _copy(self, cache: BlockCache, numbers: range, missing: list[int], copying: Copying) -> bool:
        """Add these blocks of a chain to the cache. Returns whether that could be done."""
        blocks, compressor = self._blocks, zstandard.ZstdCompressor(level=1)
        shard = self._shard(blocks.shard.item(numbers.start))
        total, done, written, reached = int(blocks.raw_size[missing].sum()), 0, 0, numbers.start
        level = logging.WARNING if copying.is_essential else logging.INFO
        logger.log(level, "batches wait while a seekable copy of %s is made in %s", shard.location, cache.folder)
        with closing(self._format.open(shard, blocks.chain.item(numbers.start))) as cursor:
            for number in missing:
                if self.copying is None:
                    raise CancelledError
                if (data := cursor.copy(blocks[number])) is None:
                    return False
                self._meter.add("bytes_read", int(blocks.size[reached : number + 1].sum()))
                entry, reached = compressor.compress(data), number + 1
                if not cache.put_named(self._name(numbers, number), entry):
                    if copying.is_essential:
                        raise _no_copy(shard, cache, "cannot be written")
                    return False
                done, written = done + blocks.raw_size.item(number), written + len(entry)
                if copying.is_essential and done * 100 >= total:  # by then it is known how well the data compresses
                    needed, free = (total - done) * written // done + _SPARE_DISK, shutil.disk_usage(cache.folder).free
                    if needed > free:
                        raise _no_copy(shard, cache, f"has {free / 1e9:,.1f} GB free and needs {needed / 1e9:,.1f}")
        return True


def _no_copy(shard: Shard, cache: BlockCache, problem: str) -> StorageError:
    return StorageError(
        f"{shard.location} can only be read front to back, so shuffling it or sharing it out takes a seekable copy, "
        f"but {cache.folder} {problem}. Set XDG_CACHE_HOME to a folder on a disk with room for all of the source's "
        "files, or repack them once with `streambatch write SOURCE OUTPUT` and read OUTPUT, which may be a URL"
    )
