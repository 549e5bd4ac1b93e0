"""Indexes of files that other programs wrote: kept in the user's cache, or shared through a folder."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, MergedFields
from streambatch.formats.decoding import Decoding
from streambatch.formats.reader import BlockReader
from streambatch.index import cache_files, store, work
from streambatch.index.completeness import successor
from streambatch.index.discover import discover
from streambatch.index.listing import File
from streambatch.index.manifest import VERSION, reporting_damage, typed
from streambatch.index.model import ShardIndex
from streambatch.index.names import Named, store_of
from streambatch.index.scan import misleads, scan_file
from streambatch.index.sections import read_sections
from streambatch.index.split import reusable_shards
from streambatch.index.stored import StoredIndex
from streambatch.index.tables import is_absolute
from streambatch.storage import Location, cache_folder, taking_turns

DRAFT = "streambatch-part-index.json"
"""The manifest of shards that were indexed by a run that did not finish. Readers never open it."""

_CHECKED_IN_A_COPY = 16_000_000

_Key = tuple[str, int, str]
Scan = Callable[..., ShardIndex]
"""A function like `scan_file`."""


def cached(files: list[File], how: work.Work, scan: Scan | None = None) -> StoredIndex:
    """The index of exactly these files as they are now. It is named after them, so it is never changed or stale."""
    recipe = [VERSION, files[0].format, formats.class_of(files[0].format).cache_key()]
    path = cache_folder("index", _digest([recipe, str(files[0].location.parent)]))
    name = f"{_digest([_key(file) for file in files])}.json"
    if not how.force and (index := _open_cached(path, name, files, how)):
        return index
    with taking_turns(path):
        if not how.force and (index := _open_cached(path, name, files, how)):
            return index
        earlier = [] if how.force else [file.name for file in cache_files.last_used(path, "*.json")]
        index = update(Location(path), name, files, earlier, how, scan)
        (path / DRAFT).unlink(missing_ok=True)
        cache_files.remove_unused(path)
        return index


def _open_cached(path: Path, name: str, files: list[File], how: work.Work) -> StoredIndex | None:
    """None if it is missing or damaged. Only the `index` command takes the time to check all of its columns."""
    try:
        index = store.load(Location(path), name)
        if index.file.stat().size != index.manifest.index.size:
            return None
        if how.names is None:
            read_sections(index.file, index.manifest.index)
    except (FileNotFoundError, DataError):
        return None
    cache_files.mark_used(path / name, path / index.file.name)
    return _located(index, files)


def update(
    folder: Location,
    name: str,
    files: list[File],
    earlier: Iterable[str],
    how: work.Work,
    scan: Scan | None = None,
    fields: Mapping[str, Field] | None = None,
) -> StoredIndex:
    """Save an index as `name`, scanning only the files that the manifests `earlier` do not have as they are now."""
    format = formats.class_of(files[0].format)
    notes = {"scan": format.cache_key()}
    known = _reusable(folder, earlier, {_key(file) for file in files}, notes["scan"])
    known = {key: one for key, one in known.items() if format.stands_alone(one.shard)}
    missing = [file for file in files if _key(file) not in known]
    sizes = [file.size for file in missing]
    how.check_limit(sum(sizes))
    scans = how.map(partial(scan_file, fields=fields) if fields else scan or scan_file, missing, sizes, "indexing")
    merged = MergedFields()
    with closing(store.IndexBuilder(folder, files[0].format)) as builder, closing(scans):
        for number, file in enumerate(files):
            try:
                one = known.pop(_key(file), None) or next(scans)
            except BaseException:
                if number:
                    with suppress(OSError):
                        builder.save(notes, DRAFT)
                raise
            builder.add(replace(one, given={}))
            if one.blocks:
                merged.add(one.fields)
        settled = None if fields else format.second_scan(merged.fields())
        if not settled:
            return _located(builder.save(notes, name), files)
    return update(folder, name, files, [], how, fields=settled)


def _reusable(folder: Location, names: Iterable[str], wanted: set[_Key], scanned_by: object) -> dict[_Key, ShardIndex]:
    known: dict[_Key, ShardIndex] = {}
    for name in names:
        with suppress(FileNotFoundError, DataError):
            index = store.load(folder, name)
            keys = list(_keys(index))
            # An index that does not say how it was scanned has the key that formats start out with.
            is_alike = index.manifest.notes.get("scan", False) == scanned_by
            if is_alike and wanted.intersection(keys).difference(known):
                numbers = [number for number, key in enumerate(keys) if key in wanted]
                known |= {keys[number]: one for number, one in reusable_shards(index, numbers).items()}
    return known


def source_notes(folder: Location, named: Named) -> dict[str, Any]:
    """A source as a shared index remembers it: without credentials, and relative where it lies in `folder`."""
    names = ["." if name == folder else str(name).removeprefix(f"{folder}/") for name in named.locations]
    return {"source": names} | {key: value for key in ("format", "split") if (value := getattr(named, key))}


def source_of(index: StoredIndex) -> Named:
    folder, notes = index.file.parent, index.manifest.notes
    with reporting_damage(index.file):
        names = [typed(name, str) for name in typed(notes["source"], list)]
        locations = [
            folder if name == "." else Location(name, options_for(name, folder)) if is_absolute(name) else folder / name
            for name in names
        ]
        return Named(locations, *(typed(notes[key], str) if key in notes else None for key in ("format", "split")))


def options_for(url: str, folder: Location) -> Mapping[str, Any] | None:
    """The credentials for a remote folder go nowhere but to its own store. A local folder has no use for its own."""
    return folder.storage_options if folder.is_local or store_of(str(folder)) == store_of(url) else None


def files_of(named: Named, folder: Location) -> list[File]:
    """The files of a source whose shared index is in `folder`, which may be the folder of the files too."""
    found = discover(named, unindexed=folder)
    if found.indexes:
        raise ValueError(
            f"{found.indexes[0].file.parent} has an index already; open it by that name, or index its files"
        )
    if found.listings:
        raise ValueError(
            f"the records of {named.locations[0]} are files, whose headers each machine keeps in its own cache; "
            "leave out --output, or make shards of them with `streambatch write`"
        )
    return found.shards


def shared(index: StoredIndex, how: work.Work | None = None) -> StoredIndex:
    """Check a shared index against its source, so that it is never used for other data than it describes."""
    folder = index.file.parent
    remedy = f"run `streambatch index {shlex.quote(str(folder))}`, which reads only what has changed"
    # A web server has a copy of the folder that was indexed, with stamps of its own and no listing.
    served = folder.is_web and not any(map(is_absolute, index.shards.names))
    named = Named([shard.location for shard in index.shards], index.format) if served else source_of(index)
    try:
        files = files_of(named, folder)
    except FileNotFoundError as error:
        raise DataError(f"the data of the index {folder} has gone ({error}); restore it or index it again") from None
    except ValueError as error:
        raise DataError(
            f"the source of the index {folder} cannot be read as it was named: {error}. After that, run "
            f"`streambatch index SOURCE --output {shlex.quote(str(folder))}` again"
        ) from None
    then, now = list(_keys(index)), [_key(file) for file in files]
    if served:
        then, now = ([(name, size, "") for name, size, _ in keys] for keys in (then, now))
        remedy = "run `streambatch index` on the folder that is served"
        if index.manifest.notes.get("source") == ["."]:
            now += _added_after(files)
    if then != now and not _is_copy(index, files, then, now):
        raise DataError(f"the index {folder} is out of date, because {_difference(then, now)}; {remedy}")
    return cached(files, how) if how and misleads(index) else _located(index, files)


def _added_after(files: list[File]) -> list[_Key]:
    """The shard with the next number, which is the one addition that can be seen without a listing."""
    after = successor(files[-1].location)
    if after is None or any(file.location == after for file in files):
        return []
    try:
        # Some servers answer for any name, with a page of HTML.
        size = after.stat().size
        return [] if after.read(0, min(size, 64)).lstrip().startswith(b"<") else [(str(after), size, "")]
    except OSError:  # Others refuse a name that does not exist.
        return []


def _is_copy(index: StoredIndex, files: list[File], then: list[_Key], now: list[_Key]) -> bool:
    """Whether the files differ from the indexed ones only in their stamps, as after `cp -r`.

    The first blocks are checked here, and the others when they are read. Where not all can be checked here, every stamp
    must have changed, because a copy changes all of them and an edit only some.
    """
    if [key[:2] for key in then] != [key[:2] for key in now]:
        return False
    restamped = [number for number, (old, new) in enumerate(zip(then, now, strict=True)) if old != new]
    blocks = np.flatnonzero(np.isin(index.blocks.shard, restamped))
    checked = blocks[index.blocks.size[blocks].cumsum() <= _CHECKED_IN_A_COPY]
    if len(checked) < len(blocks) and len(restamped) < len(then):
        return False
    format = formats.get(index.format, index.fields, Decoding(decode=False))
    with closing(BlockReader(format, _located(index, files).shards, index.blocks)) as reader:
        try:
            for block in checked.tolist():
                reader.read(block)
        except DataError:
            return False
    return True


def _difference(then: list[_Key], now: list[_Key]) -> str:
    old, new = {key[0]: key for key in then}, {key[0]: key for key in now}
    changes = [
        f"{name} was {'added' if name not in old else 'removed' if name not in new else 'changed'}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ] or ["the order of the shards has changed"]
    return changes[0] + (f" (and {len(changes) - 1:,} more shards differ)" if len(changes) > 1 else "")


def _located(index: StoredIndex, files: list[File]) -> StoredIndex:
    index = replace(index, locations=[file.location for file in files])
    return replace(index, fields=formats.class_of(index.format).upgraded(index))


def _key(file: File) -> _Key:
    return str(file.location), file.size, file.stamp


def _keys(index: StoredIndex) -> Iterator[_Key]:
    for shard, stamp in zip(index.shards, index.shards.stamps, strict=True):
        yield str(shard.location), shard.size, stamp


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
