"""Reading every byte of a dataset, to list all that is wrong with it."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from streambatch import formats
from streambatch.core.checksum import checksum
from streambatch.core.errors import DataError, StorageError
from streambatch.formats.base import SEEKABLE, Shard
from streambatch.formats.decoding import Decoding
from streambatch.index import foreign
from streambatch.index.discover import File, Source, find, names_in, one_dataset
from streambatch.index.manifest import OWN_FORMAT
from streambatch.index.scan import scan_file
from streambatch.index.stored import StoredIndex
from streambatch.index.work import Work
from streambatch.storage import Location

_SHARDS_AT_ONCE = 8
_CHUNK = 4 << 20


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


def verify(source: Source, storage_options: Mapping[str, Any] | None = None) -> Report:
    """Check manifests, indexes and shards against their checksums. Files that have no index yet get one."""
    report, files = Report(), []
    for name in names_in(source):
        location = Location(name, storage_options)
        try:
            found = find([location])
        except DataError as error:
            report.damage.append(Damage(str(location), str(error)))
            continue
        files += [one for one in found if isinstance(one, File)]
        for index in (one for one in found if isinstance(one, StoredIndex)):
            _check(index if index.format == OWN_FORMAT else _current(index, report), report)
    if files:
        _check_files(one_dataset(files), report)
    return report


def _current(index: StoredIndex, report: Report) -> StoredIndex:
    """A shared index that is out of date still tells which blocks have changed."""
    try:
        return foreign.shared(index)
    except DataError as error:
        report.damage.append(Damage(str(index.file.parent), str(error)))
        return index


def _check_files(files: list[File], report: Report) -> None:
    """Indexing stops at the first bad file, so then all are read one by one, and the sound ones indexed alone."""
    try:
        index = foreign.cached(files, Work())
    except DataError as error:
        bad = {file: damage for file in files if (damage := _scan_damage(file))}
        report.damage += list(bad.values()) or [Damage(str(files[0].location.parent), str(error))]
        if 0 < len(bad) < len(files):
            _check_files([file for file in files if file not in bad], report)
        report.shards += len(bad)
    else:
        _check(index, report)


def _scan_damage(file: File) -> Damage | None:
    try:
        scan_file(file, lambda size: None)
    except DataError as error:
        return Damage(str(file.location), str(error))
    return None


def _check(index: StoredIndex, report: Report) -> None:
    size = sum(index.shards.sizes)
    report.shards += len(index.shards)
    report.blocks += len(index.blocks)
    report.records += index.manifest.records
    report.bytes += size
    report.damage += _index_damage(index)
    checker = _ShardChecker(index)
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE, "streambatch-verify")
    try:
        with tqdm(desc="verifying", total=size, unit="B", unit_scale=True, delay=0.5, disable=None) as bar:
            for number, damage in enumerate(pool.map(checker.damage, range(len(index.shards)))):
                report.damage += damage
                bar.update(index.shards.sizes[number])
    finally:
        checker.stopped.set()
        pool.shutdown(cancel_futures=True)


def _index_damage(index: StoredIndex) -> list[Damage]:
    digest = xxhash.xxh3_64()
    with index.file.open() as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    if digest.intdigest() == index.manifest.index.checksum:
        return []
    return [Damage(str(index.file), f"the index {index.file} does not match its checksum")]


class _ShardChecker:
    def __init__(self, index: StoredIndex) -> None:
        self.stopped = threading.Event()
        self._index = index
        self._first_block = np.searchsorted(index.blocks.shard, np.arange(len(index.shards) + 1))
        self._first_record = np.concatenate([[0], np.cumsum(index.blocks.records)])
        self._format = formats.get(index.format, index.fields, Decoding(decode=False))

    def damage(self, number: int) -> list[Damage]:
        shard, blocks = self._index.shards[number], range(*self._first_block[number : number + 2])
        name = str(shard.location)
        try:
            size = shard.location.stat().size
            bad, digest = self._bad_seekable(shard, blocks)
            bad += self._bad_chained(shard, blocks)
        except StorageError:
            raise  # The store is failing, which says nothing about the data.
        except (OSError, DataError) as error:
            problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
            return [Damage(name, f"{name} {problem}", self._records(blocks.start, blocks.stop))]
        found = [self._run_damage(name, run) for run in _runs(sorted(bad))]
        if size != shard.size:
            return [Damage(name, f"{name} has {size:,} bytes instead of {shard.size:,}"), *found]
        # An own shard's stamp is the checksum of the whole file, so it also covers the tar's end marker.
        if not found and self._index.format == OWN_FORMAT and digest != self._index.shards.stamps[number]:
            return [Damage(name, f"{name} is damaged after its last block; streambatch can still read all its records")]
        return found

    def _bad_seekable(self, shard: Shard, blocks: range) -> tuple[list[int], str]:
        """The blocks that fail, and the checksum of all that was read: the whole file, if it is an own shard."""
        bad, digest = [], xxhash.xxh3_64()
        with shard.location.open() as stream:
            for number in self._until_stopped(blocks):
                block = self._index.blocks[number]
                if block.chain == SEEKABLE:
                    stream.seek(block.offset)
                    digest.update(data := stream.read(block.size))
                    if checksum(data) != block.checksum:
                        bad.append(number)
            digest.update(stream.read(1 << 16))
        return bad, digest.hexdigest()

    def _bad_chained(self, shard: Shard, blocks: range) -> list[int]:
        """Nothing in a chain can be trusted after its first fault."""
        bad: list[int] = []
        for chain, group in groupby(blocks, self._index.blocks.chain.item):
            if chain == SEEKABLE:
                continue
            links, good = list(group), 0
            try:
                with closing(self._format.open(shard, chain)) as cursor:
                    for number in self._until_stopped(links):
                        cursor.read(self._index.blocks[number])
                        good += 1
            except DataError:
                bad += links[good:]
        return bad

    def _until_stopped(self, numbers: Iterable[int]) -> Iterator[int]:
        return (number for number in numbers if not self.stopped.is_set())

    def _run_damage(self, name: str, run: range) -> Damage:
        first, end = records = self._records(run.start, run.stop)
        what = "a damaged block" if len(run) == 1 else f"{len(run):,} damaged blocks"
        block = self._index.blocks[run.start]
        where = f" from byte {block.offset:,}" if block.chain == SEEKABLE else ""
        return Damage(name, f"{name} has {what}{where}, with records {first:,} to {end - 1:,}", records)

    def _records(self, first_block: int, end_block: int) -> tuple[int, int]:
        return int(self._first_record[first_block]), int(self._first_record[end_block])


def _runs(numbers: list[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        yield range(run[0], run[-1] + 1)
