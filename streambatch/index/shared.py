"""Shared indexes, which describe other programs' shards from a folder, and are checked against them."""

import shlex
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.formats.decoding import Decoding
from streambatch.formats.reader import BlockReader
from streambatch.formats.recognize import ShardFile
from streambatch.index.completeness import successor
from streambatch.index.discover import discover
from streambatch.index.indexing import Indexing
from streambatch.index.manifest import reporting_damage, typed
from streambatch.index.names import NamedData, store_of
from streambatch.index.scan import FileKey, cached_index, key_of, keys_in, located
from streambatch.index.shard_list import is_absolute
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

_CHECKED_IN_A_COPY = 16_000_000
_ONCE_MISMEASURED = ("mp3", "ogg", "oga", "opus")


def source_notes(folder: Location, named: NamedData) -> dict[str, Any]:
    """A source as a shared index remembers it: without credentials, and relative where it lies in `folder`."""
    names = ["." if name == folder else str(name).removeprefix(f"{folder}/") for name in named.locations]
    return {"source": names} | {key: value for key in ("format", "split") if (value := getattr(named, key))}


def source_of(index: StoredIndex) -> NamedData:
    folder, notes = index.file.parent, index.manifest.notes
    with reporting_damage(index.file):
        names = [typed(name, str) for name in typed(notes["source"], list)]
        locations = [
            folder
            if name == "."
            else Location(name, _options_for(name, folder))
            if is_absolute(name)
            else folder / name
            for name in names
        ]
        return NamedData(locations, *(typed(notes[key], str) if key in notes else None for key in ("format", "split")))


def _options_for(url: str, folder: Location) -> Mapping[str, Any] | None:
    """A remote folder's credentials go only to its own store. A local folder needs none, so they are its source's."""
    return folder.storage_options if folder.is_local or store_of(str(folder)) == store_of(url) else None


def files_of(named: NamedData, folder: Location) -> list[ShardFile]:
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


def checked(index: StoredIndex, indexing: Indexing | None = None) -> StoredIndex:
    """Check a shared index against its source, so that it is never used for other data than it describes."""
    folder = index.file.parent
    remedy = f"run `streambatch index {shlex.quote(str(folder))}`, which reads only what has changed"
    # A web server has a copy of the folder that was indexed, with stamps of its own and no listing.
    served = folder.is_web and not any(map(is_absolute, index.shards.names))
    named = NamedData([shard.location for shard in index.shards], index.format) if served else source_of(index)
    try:
        files = files_of(named, folder)
    except FileNotFoundError as error:
        raise DataError(f"the data of the index {folder} has gone ({error}); restore it or index it again") from None
    except ValueError as error:
        raise DataError(
            f"the source of the index {folder} cannot be read as it was named: {error}. After that, run "
            f"`streambatch index SOURCE --output {shlex.quote(str(folder))}` again"
        ) from None
    then, now = list(keys_in(index)), [key_of(file) for file in files]
    if served:
        then, now = ([(name, size, "") for name, size, _ in keys] for keys in (then, now))
        remedy = "run `streambatch index` on the folder that is served"
        if index.manifest.notes.get("source") == ["."]:
            now += _added_after(files)
    if then != now and not _is_copy(index, files, then, now):
        raise DataError(f"the index {folder} is out of date, because {_difference(then, now)}; {remedy}")
    return cached_index(files, indexing) if indexing and may_have_wrong_lengths(index) else located(index, files)


def _added_after(files: list[ShardFile]) -> list[FileKey]:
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


def _is_copy(index: StoredIndex, files: list[ShardFile], then: list[FileKey], now: list[FileKey]) -> bool:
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
    with closing(BlockReader(format, located(index, files).shards, index.blocks)) as reader:
        try:
            for block in checked.tolist():
                reader.read(block)
        except DataError:
            return False
    return True


def _difference(then: list[FileKey], now: list[FileKey]) -> str:
    old, new = {key[0]: key for key in then}, {key[0]: key for key in now}
    changes = [
        f"{name} was {'added' if name not in old else 'removed' if name not in new else 'changed'}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ] or ["the order of the shards has changed"]
    return changes[0] + (f" (and {len(changes) - 1:,} more shards differ)" if len(changes) > 1 else "")


def may_have_wrong_lengths(index: StoredIndex) -> bool:
    """Whether a shared index may hold wrong lengths.

    One that does not note how it was scanned is from version 0.1, which took an estimate for the length of some MP3
    files and counted only the first stream of an Ogg file.
    """
    codecs_used = {(field.codec or "").removesuffix(".gz") for field in index.fields.values()}
    return "scan" not in index.manifest.notes and not codecs_used.isdisjoint(_ONCE_MISMEASURED)
