"""Indexes of files that other programs wrote: kept in the user's cache, or shared through a folder."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.index import store, work
from streambatch.index.discover import File, find, one_dataset
from streambatch.index.manifest import VERSION, reporting_damage, typed
from streambatch.index.measure import SHORT_TEXT
from streambatch.index.merge import Measure
from streambatch.index.scan import reads_audio, scan_file
from streambatch.index.store import ShardIndex
from streambatch.index.stored import ShardTable, StoredIndex, is_absolute, read_sections
from streambatch.storage import Location

DRAFT = "streambatch-part-index.json"
"""The manifest of shards that were indexed by a run that did not finish. Readers never open it."""

_Key = tuple[str, int, str]


@dataclass(frozen=True)
class _FoundShards(ShardTable):
    """The shards at the locations that the user gave, which may carry credentials."""

    locations: list[Location]

    def _location(self, number: int) -> Location:
        return self.locations[number]


def cached(files: list[File], how: work.Work) -> StoredIndex:
    """The index of exactly these files as they are now. It is named after them, so it is never changed or stale."""
    recipe = [VERSION, files[0].format, files[0].format == "webdataset" and reads_audio()]
    path = work.cache_folder("index", _digest([recipe, str(files[0].location.parent)]))
    name = f"{_digest([_key(file) for file in files])}.json"
    if not how.force and (index := _open_cached(path, name, files, how)):
        return index
    with work.taking_turns(path):
        if not how.force and (index := _open_cached(path, name, files, how)):
            return index
        earlier = [] if how.force else [file.name for file in work.last_used(path, "*.json")]
        index = update(Location(path), name, files, earlier, how)
        (path / DRAFT).unlink(missing_ok=True)
        work.remove_unused(path)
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
    work.mark_used(path / name, path / index.file.name)
    return _located(index, files)


def update(folder: Location, name: str, files: list[File], earlier: Iterable[str], how: work.Work) -> StoredIndex:
    """Save an index as `name`, scanning only the files that the manifests `earlier` do not have as they are now."""
    known = _reusable(folder, earlier, {_key(file) for file in files})
    missing = [file for file in files if _key(file) not in known]
    sizes = [file.size for file in missing]
    how.check_limit(sum(sizes))
    scans = how.map(scan_file, missing, sizes, "indexing")
    with closing(store.IndexBuilder(folder, files[0].format)) as builder, closing(scans):
        for number, file in enumerate(files):
            try:
                one = known.pop(_key(file), None) or next(scans)
            except BaseException:
                if number:
                    with suppress(OSError):
                        builder.save(name=DRAFT)
                raise
            builder.add(replace(one, given={}))
        index = builder.save(name=name)
    return _located(index, files)


def _reusable(folder: Location, names: Iterable[str], wanted: set[_Key]) -> dict[_Key, ShardIndex]:
    known: dict[_Key, ShardIndex] = {}
    for name in names:
        with suppress(FileNotFoundError, DataError):
            index = store.load(folder, name)
            keys = list(_keys(index))
            if wanted.intersection(keys).difference(known):
                known |= _survivors(dict(zip(keys, store.shard_indexes(index), strict=True)), wanted)
    return known


def _survivors(shards: Mapping[_Key, ShardIndex], wanted: set[_Key]) -> dict[_Key, ShardIndex]:
    """The wanted shards without traces of the others, or none if those cost them a column that they could have."""
    kept = {key: one for key, one in shards.items() if key in wanted}
    if len(kept) == len(shards):
        return kept
    for measure, data in next(iter(kept.values())).columns.items():
        if data is None and measure.of == "value":
            before, after = (_obstacle(ones.values(), measure.path) for ones in (shards, kept))
            if before != after:
                return {}
    return {key: replace(one, columns=dict(_own_columns(one))) for key, one in kept.items()}


def _obstacle(shards: Iterable[ShardIndex], path: tuple[str, ...]) -> str | None:
    """What keeps the values at `path` out of an index, as far as their lengths tell."""
    has_text = has_others = False
    for one in shards:
        sizes, draft = one.columns.get(Measure(path, 0)), one.fields.get(path[0])
        if sizes is not None and draft:
            if (sizes > SHORT_TEXT).any():
                return "long text"
            has_text |= not np.isnan(sizes).all()
            has_others |= draft.kind != "text" and bool(np.isnan(sizes).any())
    return "text among numbers" if has_text and has_others else None


def _own_columns(one: ShardIndex) -> Iterator[tuple[Measure, Array | None]]:
    """Undo the NaNs and floats that a column got because other shards lacked it."""
    for measure, data in one.columns.items():
        draft = one.fields.get(measure.path[0])
        if draft is None:
            continue
        if data is not None and data.dtype.kind == "f" and not np.isnan(data).any():
            if draft.dtype == "bool" and measure.of == "value":
                data = data.astype(bool)
            elif measure.of != "value" or draft.dtype in ("int", "bigint"):
                data = data.astype(np.int64)
        yield measure, data


def source_notes(folder: Location, names: Sequence[Location]) -> list[str]:
    """A source as a shared index remembers it: without credentials, and relative where it lies in `folder`."""
    return ["." if name == folder else str(name).removeprefix(f"{folder}/") for name in names]


def source_of(index: StoredIndex) -> list[Location]:
    folder = index.file.parent
    with reporting_damage(index.file):
        names = [typed(name, str) for name in typed(index.manifest.notes["source"], list)]
        return [
            folder if name == "." else Location(name, _options(folder, name)) if is_absolute(name) else folder / name
            for name in names
        ]


def _options(folder: Location, url: str) -> Mapping[str, Any] | None:
    """The credentials for a remote index go nowhere but to its own kind of store, and on the web its own host."""
    parts = 3 if url.startswith("http") else 1
    same = folder.is_local or str(folder).split("/")[:parts] == url.split("/")[:parts]
    return folder.storage_options if same else None


def files_of(names: Sequence[Location], folder: Location) -> list[File]:
    """The files of a source whose shared index is in `folder`, which may be the folder of the files too."""
    found = find(names, unindexed=folder)
    if indexed := [one for one in found if isinstance(one, StoredIndex)]:
        raise ValueError(f"{indexed[0].file.parent} has an index already; open it by that name, or index its files")
    return one_dataset([one for one in found if isinstance(one, File)])


def shared(index: StoredIndex) -> StoredIndex:
    """Check a shared index against its source, so that it is never used for other data than it describes."""
    folder = index.file.parent
    remedy = f"run `streambatch index {shlex.quote(str(folder))}`, which reads only what has changed"
    # A web server has a copy of the folder that was indexed, with stamps of its own and no listing.
    served = folder.is_web and not any(map(is_absolute, index.shards.names))
    try:
        files = files_of([shard.location for shard in index.shards] if served else source_of(index), folder)
    except FileNotFoundError as error:
        raise DataError(f"the data of the index {folder} has gone ({error}); restore it or index it again") from None
    then, now = list(_keys(index)), [_key(file) for file in files]
    if served:
        then, now = ([(name, size, "") for name, size, _ in keys] for keys in (then, now))
        remedy = "run `streambatch index` on the folder that is served"
    if then != now:
        raise DataError(f"the index {folder} is out of date, because {_difference(then, now)}; {remedy}")
    return _located(index, files)


def _difference(then: list[_Key], now: list[_Key]) -> str:
    old, new = {key[0]: key for key in then}, {key[0]: key for key in now}
    changes = [
        f"{name} was {'added' if name not in old else 'removed' if name not in new else 'changed'}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ] or ["the order of the shards has changed"]
    return changes[0] + (f" (and {len(changes) - 1:,} more shards differ)" if len(changes) > 1 else "")


def _located(index: StoredIndex, files: list[File]) -> StoredIndex:
    shards = _FoundShards(**vars(index.shards), locations=[file.location for file in files])
    return replace(index, shards=shards)


def _key(file: File) -> _Key:
    return str(file.location), file.size, file.stamp


def _keys(index: StoredIndex) -> Iterator[_Key]:
    for shard, stamp in zip(index.shards, index.shards.stamps, strict=True):
        yield str(shard.location), shard.size, stamp


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
