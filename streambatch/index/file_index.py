"""An index of records that are files: what their headers say, and the lengths and values of their labels."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.formats import codecs
from streambatch.formats.base import Block, Shard
from streambatch.formats.recognize import ShardFile
from streambatch.index.base import Index, ShardIndex
from streambatch.index.completeness import pointer_at
from streambatch.index.file_records import FileRecords
from streambatch.index.indexing import Advance, Indexing
from streambatch.index.listing import map_requests
from streambatch.index.measure import Measurer
from streambatch.index.scan import cached_index
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

_GROUP = 1024
_HEADER = 2048
"""About how many bytes of a file are read to measure it."""


@dataclass(frozen=True)
class _FilesAsShard(ShardFile):
    """Neighbouring records, which the index treats as one shard. They are measured again if any of them changes."""

    records: FileRecords


def runs_of_files(records: FileRecords) -> list[range]:
    """The records in runs. A hash of the paths decides where runs end, so a new or removed file changes only one."""
    firsts, starts, text = records.first_files.array, records.path_starts.array, records.text.array.data
    paths = zip(starts[firsts[:-1]].tolist(), starts[firsts[1:]].tolist(), strict=True)
    hashes = np.fromiter((xxhash.xxh32_intdigest(text[start:stop]) for start, stop in paths), np.int64)
    edges = np.unique([0, *np.flatnonzero(hashes % _GROUP == 0), len(records)]).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


def measure_files(records: FileRecords, indexing: Indexing, runs: list[range] | None = None) -> StoredIndex:
    """The index is kept in the cache, so no file is read that has been measured as it is now."""
    shards: list[ShardFile] = []
    for run in runs or runs_of_files(records):
        part = records.part(run)
        stamp = part.digest(with_stamps=True)
        shards.append(
            _FilesAsShard(records.folders[0].location / stamp, _HEADER * len(run), stamp, formats.LIKE_FILES, part)
        )
    return cached_index(shards, indexing, _scan)


def is_of_files(index: Index) -> bool:
    """Whether `measure_files` made this index, whose blocks then stand for no bytes."""
    return not index.blocks.size.any()


def _scan(files: _FilesAsShard, advance: Advance) -> ShardIndex:
    records, names = files.records, list(files.records.codecs)

    def record(number: int) -> dict[str, Any]:
        fields = ((names[records.fields.array[file]], file) for file in records.files_of(number))
        return {
            name: _measures(records.location(file), records.stat(file)[0], records.codecs[name])
            for name, file in fields
        }

    measurer = Measurer()
    remote = not all(folder.location.is_local for folder in records.folders)
    for one in map_requests(record, range(len(records)), remote=remote):
        measurer.add(one)
    block = Block(offset=0, size=0, raw_size=len(records), records=len(records), checksum=0)
    return ShardIndex(Shard(files.location, files.size, None), files.stamp, [block], *measurer.finish())


def _measures(location: Location, size: int, codec: str) -> Any:
    """The value that the index measures for a file. A damaged file gives None, so that it can be skipped when read."""
    if error := pointer_at(location, size):
        raise error
    kind = codecs.kind(codec)
    try:
        if kind in ("text", "number", "json") or (kind == "array" and size <= _HEADER):
            return codecs.decoder(location.name, codec)(location.read())
        if kind != "array" and not codecs.media_kind(codec):
            return {}
        with location.open() as file:
            found = codecs.measure(codec, file)
        # Only the shape and dtype are measured, so an array that takes no memory will do.
        return np.broadcast_to(np.zeros((), found["dtype"]), found["shape"]) if kind == "array" else found
    except (DataError, FileNotFoundError, TypeError):
        return None
    except ImportError:
        return codecs.headers(codec, b"")  # It warns where the missing extra matters.
