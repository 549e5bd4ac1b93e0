"""Reading every byte of a dataset, to list all that is wrong with it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, repeat, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from streambatch import formats
from streambatch.core.columns import Ints, to_records
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes, edges_of
from streambatch.core.stats import Meter
from streambatch.formats.base import SEEKABLE
from streambatch.formats.decoding import Decoding
from streambatch.formats.reader import BlockReader
from streambatch.formats.recognize import ShardFile
from streambatch.index import shared
from streambatch.index.choose import FoundData
from streambatch.index.discover import check_one_dataset, find
from streambatch.index.indexing import Indexing
from streambatch.index.names import FILES, NamedData, Names
from streambatch.index.scan import cached_index, scan_file
from streambatch.index.sections import checksum_of_rest
from streambatch.index.stored import StoredIndex
from streambatch.media.images import WouldLose
from streambatch.sources.base import Source
from streambatch.sources.opening import source_of
from streambatch.storage import Location

_THREADS = 8
_CHUNK = 4 << 20

T = TypeVar("T")


class Damage(NamedTuple):
    """One thing that is wrong. `records` is the range `[first, end)` that it makes unreadable, where that is known."""

    file: str
    message: str
    records: tuple[int, int] | None = None


@dataclass
class Report:
    """What was checked, and what was found. Shards behind an index that cannot be opened are not counted."""

    shards: int = 0
    blocks: int = 0
    records: int = 0
    bytes: int = 0
    damage: list[Damage] = field(default_factory=list)


def verify(
    source: Names, storage_options: Mapping[str, Any] | None = None, *, format: Any = None, split: str | None = None
) -> Report:
    """Check manifests, indexes and shards against their checksums. Files that have no index yet get one."""
    named, report, plain = NamedData.of(source, storage_options, format, split), Report(), FoundData()
    for location in named.locations:
        try:
            found = find(replace(named, locations=[location]))
        except DataError as error:
            report.damage.append(Damage(str(location), str(error)))
            continue
        plain.extend(replace(found, indexes=[]))
        for index in found.indexes:
            _check(index if formats.is_own(index.format) else _current(index, report), report)
    if plain.shards:
        check_one_dataset(plain.shards)
        _check_files(plain.shards, report)
    if plain.listings:
        verify_records(source_of(plain, replace(named, format=FILES), Decoding()), report)
    return report


def verify_records(source: Source, report: Report) -> None:
    """Read and decode each record. This is for records in files of their own, which have no checksums."""

    def damage(ids: Ints, stopped: threading.Event) -> list[Damage]:
        found = []
        for record_id in ids.tolist():
            try:
                to_records(reader.read(np.array([record_id])))
            except DataError as error:
                if isinstance(error.__cause__, WouldLose):  # The image is sound, and another decoder takes it.
                    continue
                name = source.describe(record_id)
                found.append(Damage(name, f"{name}: {error}", (record_id, record_id + 1)))
        return found

    runs = np.array_split(np.arange(len(source)), -(-len(source) // 32))
    with closing(source.open(Meter())) as reader:
        report.damage += _on_threads(damage, runs, list(map(len, runs)))
    report.records += len(source)


def _current(index: StoredIndex, report: Report) -> StoredIndex:
    """A shared index that is out of date still tells which blocks have changed."""
    try:
        return shared.checked(index)
    except DataError as error:
        report.damage.append(Damage(str(index.file.parent), str(error)))
        return index


def _check_files(files: list[ShardFile], report: Report) -> None:
    """Indexing stops at the first bad file. Each file is then scanned alone, and the sound ones are checked again."""
    try:
        index = cached_index(files, Indexing())
    except DataError as error:
        bad = {file: damage for file in files if (damage := _scan_damage(file))}
        report.damage += list(bad.values()) or [Damage(str(files[0].location.parent), str(error))]
        if 0 < len(bad) < len(files):
            _check_files([file for file in files if file not in bad], report)
        report.shards += len(bad)
    else:
        _check(index, report)


def _scan_damage(file: ShardFile) -> Damage | None:
    try:
        scan_file(file, lambda size: None)
    except DataError as error:
        return Damage(str(file.location), str(error))
    return None


def _check(index: StoredIndex, report: Report) -> None:
    sizes = index.shards.sizes
    report.shards += len(sizes)
    report.blocks += len(index.blocks)
    report.records += index.records
    report.bytes += sum(sizes)
    if _digest(index.file) != index.manifest.index.checksum:
        report.damage.append(Damage(str(index.file), f"the index {index.file} does not match its checksum"))
    report.damage += _on_threads(_ShardChecker(index).damage, range(len(sizes)), sizes, unit="B", unit_scale=True)


def _on_threads(
    check: Callable[[T, threading.Event], list[Damage]], items: Sequence[T], sizes: list[int], **bar_options: Any
) -> list[Damage]:
    """Check items with a progress bar. After an error or Ctrl-C, the event tells the running checks to stop."""
    pool, stopped, found = ThreadPoolExecutor(_THREADS, "streambatch-verify"), threading.Event(), []
    try:
        with tqdm(desc="verifying", total=sum(sizes), delay=0.5, disable=None, **bar_options) as bar:
            for size, damage in zip(sizes, pool.map(check, items, repeat(stopped)), strict=True):
                found += damage
                bar.update(size)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    return found


def _digest(file: Location) -> int:
    with file.open() as stream:
        return checksum_of_rest(stream, _CHUNK)


class _ShardChecker:
    def __init__(self, index: StoredIndex) -> None:
        self._index = index
        self._first_block = index.first_blocks()
        self._first_record = edges_of(index.blocks.records)
        self._format = formats.get(index.format, index.fields, Decoding(decode=False))

    def damage(self, number: int, stopped: threading.Event) -> list[Damage]:
        """A store that fails or refuses says nothing about the data, so its errors are raised."""
        shard, blocks = self._index.shards[number], range(*self._first_block[number : number + 2])
        name, is_own = str(shard.location), formats.is_own(self._index.format)
        try:
            size = shard.location.stat().size
        except FileNotFoundError:
            return [Damage(name, f"{name} is missing", self._records(blocks.start, blocks.stop))]
        # An own shard's stamp is the checksum of the whole file, so its blocks are only needed to find the damage.
        if is_own and f"{_digest(shard.location):016x}" == self._index.shards.stamps[number]:
            return []
        with closing(BlockReader(self._format, self._index.shards, self._index.blocks)) as reader:
            bad = np.fromiter(self._bad_blocks(reader, blocks, stopped), np.int64)
        runs = pairwise(changes(bad - np.arange(len(bad))).tolist())
        found = [self._run_damage(name, range(bad[first], bad[end - 1] + 1)) for first, end in runs]
        if size != shard.size:
            return [Damage(name, f"{name} has {size:,} bytes instead of {shard.size:,}"), *found]
        if is_own and not found:
            return [Damage(name, f"{name} is damaged after its last block; streambatch can still read all its records")]
        return found

    def _bad_blocks(self, reader: BlockReader, blocks: range, stopped: threading.Event) -> Iterator[int]:
        """Seekable blocks are read a few megabytes at a time, and one by one only where that fails."""
        mine = slice(blocks.start, blocks.stop)
        chains, offsets = self._index.blocks.chain[mine], edges_of(self._index.blocks.size[mine])[:-1]
        edges = changes(chains, np.where(chains == SEEKABLE, offsets // _CHUNK, 0))
        for first, end in pairwise(edges.tolist()):
            run, is_chain = blocks[first:end], chains[first] != SEEKABLE
            if stopped.is_set():
                return
            if not is_chain:
                with suppress(DataError):
                    reader.fetch(np.array(run)).table()
                    continue
            for number in takewhile(lambda _: not stopped.is_set(), run):
                try:
                    reader.read(number)
                except DataError:
                    # Nothing in a chain can be trusted after its first fault.
                    yield from range(number, run.stop if is_chain else number + 1)
                    if is_chain:
                        break

    def _run_damage(self, name: str, run: range) -> Damage:
        first, end = records = self._records(run.start, run.stop)
        what = "a damaged block" if len(run) == 1 else f"{len(run):,} damaged blocks"
        block = self._index.blocks[run.start]
        where = f" from byte {block.offset:,}" if block.chain == SEEKABLE else ""
        return Damage(name, f"{name} has {what}{where}, with records {first:,} to {end - 1:,}", records)

    def _records(self, first_block: int, end_block: int) -> tuple[int, int]:
        return int(self._first_record[first_block]), int(self._first_record[end_block])
