"""Indexing the shards that other programs wrote, by reading those that no earlier index has as they are now."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, MergedFields
from streambatch.formats.base import Shard
from streambatch.formats.compression import sniff
from streambatch.formats.decoding import Decoding
from streambatch.formats.recognize import ShardFile
from streambatch.index import cache_files, store
from streambatch.index.base import ShardIndex
from streambatch.index.indexing import Advance, Indexing
from streambatch.index.manifest import VERSION
from streambatch.index.measure import Measurer
from streambatch.index.sections import read_sections
from streambatch.index.stored import StoredIndex
from streambatch.index.unmerge import reusable_shards
from streambatch.storage import Location, cache_folder, taking_turns

BLOCK_SIZE = 1_000_000

DRAFT = "streambatch-part-index.json"
"""The manifest of shards that were indexed by a run that did not finish. Readers never open it."""

FileKey = tuple[str, int, str]
"""A shard's URL, size and stamp. One whose key is unchanged is not read again."""
Scan = Callable[..., ShardIndex]
"""A function like `scan_file`."""


def cached_index(files: list[ShardFile], indexing: Indexing, scan: Scan | None = None) -> StoredIndex:
    """The index of exactly these files as they are now. It is named after them, so it is never changed or stale."""
    scanned_as = [VERSION, files[0].format, formats.class_of(files[0].format).cache_key()]
    path = cache_folder("index", _digest([scanned_as, str(files[0].location.parent)]))
    name = f"{_digest([key_of(file) for file in files])}.json"
    if not indexing.force and (index := _open_cached(path, name, files, indexing)):
        return index
    with taking_turns(path):
        if not indexing.force and (index := _open_cached(path, name, files, indexing)):
            return index
        earlier = [] if indexing.force else [file.name for file in cache_files.last_used(path, "*.json")]
        index = update(Location(path), name, files, earlier, indexing, scan)
        (path / DRAFT).unlink(missing_ok=True)
        cache_files.remove_unused(path)
        return index


def _open_cached(path: Path, name: str, files: list[ShardFile], indexing: Indexing) -> StoredIndex | None:
    """None if it is missing or damaged. Only the `index` command takes the time to check all of its columns."""
    try:
        index = store.load(Location(path), name)
        if index.file.stat().size != index.manifest.index.size:
            return None
        if indexing.names is None:
            read_sections(index.file, index.manifest.index)
    except (FileNotFoundError, DataError):
        return None
    cache_files.mark_used(path / name, path / index.file.name)
    return located(index, files)


def update(
    folder: Location,
    name: str,
    files: list[ShardFile],
    earlier: Iterable[str],
    indexing: Indexing,
    scan: Scan | None = None,
    fields: Mapping[str, Field] | None = None,
) -> StoredIndex:
    """Save an index as `name`, scanning only the files that the manifests `earlier` do not have as they are now."""
    format = formats.class_of(files[0].format)
    notes = {"scan": format.cache_key()}
    known = _reusable(folder, earlier, {key_of(file) for file in files}, notes["scan"])
    known = {key: one for key, one in known.items() if format.stands_alone(one.shard)}
    missing = [file for file in files if key_of(file) not in known]
    sizes = [format.scanned_size(file.location, file.size) for file in missing]
    indexing.check_limit(sum(sizes))
    scans = indexing.map(partial(scan_file, fields=fields) if fields else scan or scan_file, missing, sizes, "indexing")
    merged, shards = MergedFields(), []
    with closing(store.IndexBuilder(folder, files[0].format)) as builder, closing(scans):
        for number, file in enumerate(files):
            try:
                one = known.pop(key_of(file), None) or next(scans)
            except BaseException:
                if number:
                    with suppress(OSError):
                        builder.save(notes, DRAFT)
                raise
            builder.add(replace(one, given={}))
            if one.blocks:
                merged.add(one.fields)
                shards.append(one.shard)
        format.check_together(shards)
        settled = None if fields else format.second_scan(merged.fields())
        if not settled:
            return located(builder.save(notes, name), files)
    return update(folder, name, files, [], indexing, fields=settled)


def _reusable(
    folder: Location, names: Iterable[str], wanted: set[FileKey], scanned_by: object
) -> dict[FileKey, ShardIndex]:
    known: dict[FileKey, ShardIndex] = {}
    for name in names:
        with suppress(FileNotFoundError, DataError):
            index = store.load(folder, name)
            keys = list(keys_in(index))
            # An index without this note counts as scanned under `Format.cache_key`'s default, which is False.
            is_alike = index.manifest.notes.get("scan", False) == scanned_by
            if is_alike and wanted.intersection(keys).difference(known):
                numbers = [number for number, key in enumerate(keys) if key in wanted]
                known |= {keys[number]: one for number, one in reusable_shards(index, numbers).items()}
    return known


def scan_file(file: ShardFile, advance: Advance, fields: Mapping[str, Field] | None = None) -> ShardIndex:
    """Index a file, calling `advance` with the stored size of each block. `fields` are the dataset's, if known."""
    shard = Shard(file.location, file.size, sniff(file.location.read(0, min(file.size, 4))))
    measurer, blocks = Measurer(), []
    reader = formats.get(file.format, fields or {}, Decoding())
    for block, table in reader.scan(shard, BLOCK_SIZE):
        blocks.append(block)
        try:
            measurer.add_table(reader.measurable(table))
        except DataError as error:
            raise DataError(f"{file.location}: {error}") from None
        advance(block.size)
    return ShardIndex(shard, file.stamp, blocks, *reader.indexed(*measurer.finish()))


def located(index: StoredIndex, files: list[ShardFile]) -> StoredIndex:
    """An index that reads its shards where they were found, with their credentials."""
    index = replace(index, locations=[file.location for file in files])
    return replace(index, fields=formats.class_of(index.format).upgraded(index))


def key_of(file: ShardFile) -> FileKey:
    return str(file.location), file.size, file.stamp


def keys_in(index: StoredIndex) -> Iterator[FileKey]:
    for shard, stamp in zip(index.shards, index.shards.stamps, strict=True):
        yield str(shard.location), shard.size, stamp


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
