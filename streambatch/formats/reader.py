"""The one loop that fetches blocks, checks them, and has their format turn them into columns."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from streambatch.core import memory
from streambatch.core.checksum import checksum
from streambatch.core.columns import Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes
from streambatch.core.stats import Meter
from streambatch.formats import raw_frames
from streambatch.formats.base import SEEKABLE, Block, Blocks, FetchedBlocks, Format, Shard
from streambatch.formats.chains import ChainCopies, Chains
from streambatch.formats.targets import Targets, expected_starts, read_to_targets
from streambatch.storage import BlockCache, Location
from streambatch.storage.open_files import LocalFile

_SHARDS_REMEMBERED = 1024


class Fetch:
    """Seekable blocks on their way. They are asked for at once, and received by `table`.

    They are given as their numbers in each of some readers, all of one dataset. Neighbours in a shard are one range
    of bytes, which one read fetches.
    """

    def __init__(self, wanted: Sequence[tuple["BlockReader", Ints]]) -> None:
        self._reader = reader = wanted[0][0]
        self._shards: dict[int, Shard] = {}
        self._openers: list[Callable[[], LocalFile]] = []
        self._blocks = Blocks.joined([self._renumbered(one, one.blocks.take(numbers)) for one, numbers in wanted])
        # By a range's first block, the bytes that do not come from a local file: those in the cache, or a request.
        self._elsewhere: dict[int, bytes | Future[bytes]] = {}
        if reader.cache:
            cached = (reader.cache.get(block.checksum, block.size) for block in self._blocks)
            self._elsewhere = {first: data for first, data in enumerate(cached) if data is not None}
        self._cached = list(self._elsewhere)
        if not all(shard.location.is_local for shard in self._shards.values()):
            for first, _, shard, start, stop in self._byte_ranges():
                if first not in self._elsewhere and not (location := self._shards[shard].location).is_local:
                    self._elsewhere[first] = location.fetch(start, stop)
        elif len(self._blocks) > 1:
            with suppress(OSError, DataError):  # `table` reports a file that cannot be read
                self._wake_disk()

    def _renumbered(self, reader: "BlockReader", blocks: Blocks) -> Blocks:
        """Each reader numbers its shards from 0, so they get numbers of their own here."""
        edges, first = changes(blocks.shard), len(self._shards)
        for shard in blocks.shard[edges[:-1]].tolist():
            self._shards[len(self._shards)] = reader.shard(shard)
            self._openers.append(partial(reader.file, shard))
        return replace(blocks, shard=np.arange(first, len(self._shards)).repeat(np.diff(edges)))

    def _file(self, shard: int) -> LocalFile:
        return self._openers[shard]()

    def _wake_disk(self) -> None:
        """A disk is quickest with many reads in flight. Asking for them takes time, so two blocks are probed first."""
        file, blocks = self._file, self._blocks
        middles = blocks.offset + blocks.size // 2
        if not all(file(blocks.shard.item(n)).is_in_memory(middles.item(n)) for n in (0, -1)):
            for first, _, shard, start, stop in self._byte_ranges():
                if first not in self._elsewhere:
                    file(shard).read_soon(start, stop)

    def _byte_ranges(self) -> Iterator[tuple[int, ...]]:
        """For each range of neighbours: its first block, the one after its last, its shard, and its bytes there."""
        blocks, alone = self._blocks, np.full(len(self._blocks), -1)
        alone[self._cached] = self._cached
        stops = blocks.offset + blocks.size
        edges = changes(blocks.shard, stops - blocks.size.cumsum(), alone)
        firsts, ends = edges[:-1], edges[1:]
        columns = firsts, ends, blocks.shard[firsts], blocks.offset[firsts], stops[ends - 1]
        return zip(*(column.tolist() for column in columns), strict=True)

    def table(self, targets: Targets | None = None) -> Table:
        """The blocks' records. `targets` are for all of them, and are used where that is possible."""
        if targets and (table := self._in_targets(targets)):
            return table
        try:
            with self._reader.meter.timing("fetch"):
                fetched = self._unframed() or self._stored()
        finally:
            self.cancel()
            self._elsewhere = {}
        with self._reader.meter.timing("decode"):
            return self._reader.format.decode(fetched)

    def cancel(self) -> None:
        """Drop the requests. Another thread may be inside `table`, which then raises."""
        for found in self._elsewhere.values():
            if isinstance(found, Future):
                found.cancel()

    def _are_local_and_raw(self) -> bool:
        elsewhere = self._elsewhere or self._reader.cache
        return not elsewhere and raw_frames.hold_raw_content(self._shards.values(), self._blocks)

    def _in_targets(self, targets: Targets) -> Table | None:
        reader, blocks = self._reader, self._blocks
        if reader.missed_targets or not self._are_local_and_raw():
            return None
        if (starts := expected_starts(targets, reader.format, blocks)) is None:
            return None
        with reader.meter.timing("fetch"):
            table = read_to_targets(targets, starts, reader.format, self._shards, blocks, self._file)
        reader.meter.add("bytes_read", int(blocks.size.sum()))
        reader.missed_targets |= table is None
        return table

    def _unframed(self) -> FetchedBlocks | None:
        """The raw bytes, if all blocks are local frames of raw content. `_stored` reports any damage."""
        reader, blocks = self._reader, self._blocks
        is_framed = blocks.size[0] > blocks.raw_size[0]  # `_stored` reads uncompressed blocks without a copy too
        if not (is_framed and self._are_local_and_raw()):
            return None
        fetched = FetchedBlocks(self._shards, blocks, memory.borrow(int(blocks.raw_size.sum())), raw=True)
        data = fetched.data.data
        contents = ([data[start:stop]] for start, stop in pairwise(fetched.edges.tolist()))
        if not raw_frames.read_contents(blocks, contents, self._file):
            return None
        reader.meter.add("bytes_read", int(blocks.size.sum()))
        return fetched

    def _stored(self) -> FetchedBlocks:
        reader, blocks = self._reader, self._blocks
        fetched = FetchedBlocks(self._shards, blocks, memory.borrow(int(blocks.size.sum())))
        data, edges, checksums = fetched.data.data, fetched.edges.tolist(), blocks.checksum.tolist()
        for first, end, shard, start, _ in self._byte_ranges():
            found = self._elsewhere.get(first)
            self._receive(data[edges[first] : edges[end]], found, shard, start)
            if isinstance(found, bytes):  # the cache has checked it
                continue
            reader.meter.add("bytes_read", edges[end] - edges[first])
            for block in range(first, end):
                part = data[edges[block] : edges[block + 1]]
                if checksum(part) != checksums[block]:
                    _read_again(self._shards[shard].location, blocks[block], part)
                if reader.cache:
                    reader.cache.put(checksums[block], part)
        return fetched

    def _receive(self, out: memoryview, found: bytes | Future[bytes] | None, shard: int, start: int) -> None:
        try:
            if found is None:
                self._file(shard).read_into(out, start)
            else:
                out[:] = found if isinstance(found, bytes) else found.result()
        except FileNotFoundError as error:
            from streambatch.index.appended import missing_shard  # Here, because the index imports the formats.

            raise missing_shard(self._shards[shard].location) from error


def _read_again(location: Location, block: Block, out: memoryview) -> None:
    """Mend a block that fails its checksum, if it was damaged only on the way."""
    if not location.is_local:
        location.read_into(out, block.offset)
        if checksum(out) == block.checksum:
            return
    raise DataError(
        f"shard {location} is damaged or has changed: bytes {block.offset:,} to {block.offset + block.size:,} do not "
        "match their checksum; restore it (`streambatch verify` lists all damage), run `streambatch index --force` if "
        'you changed a file that is read in place, or leave such records out with on_error="skip"'
    )


class BlockReader:
    """Reads one dataset's blocks. Threads may share it, as long as no two are in the same chain."""

    def __init__(
        self,
        format: Format,
        shards: Sequence[Shard],
        blocks: Blocks,
        cache: BlockCache | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.format, self.blocks, self.cache, self.meter = format, blocks, cache, meter or Meter()
        self.shard = shard = lru_cache(_SHARDS_REMEMBERED)(shards.__getitem__)
        self.file = lru_cache(_SHARDS_REMEMBERED)(lambda number: shard(number).location.local_file())
        self._chains = Chains(format, shard, blocks, self.meter)
        self.copies = ChainCopies(format, shard, blocks, self.meter)
        self.missed_targets = False  # Once an array was not where expected, which costs a second read, none is tried.

    def fetch(self, numbers: Ints) -> Fetch:
        """Start on several blocks that are not in chains."""
        return Fetch([(self, numbers)])

    def read(self, number: int) -> Table:
        """The records of any one block. Raises `DataError` if it is damaged."""
        if self.blocks.chain[number] == SEEKABLE:
            return self.fetch(np.array([number])).table()
        with self.meter.timing("decode"):
            table = self.copies.read(number)
            return self._chains.read(number) if table is None else table

    def close(self) -> None:
        self._chains.close()
        self.file.cache_clear()
