"""Finding or building the index of a source."""

import os
import shlex
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.index import foreign, store
from streambatch.index.digest import function_digest
from streambatch.index.discover import File, Source, discover, names_in
from streambatch.index.joined import join
from streambatch.index.kinds import is_own_shard
from streambatch.index.lengths import (
    LengthFunction,
    check_functions,
    measure,
    publish,
    shard_keys,
    still_gives,
    with_lengths,
)
from streambatch.index.manifest import MANIFEST, OWN_FORMAT
from streambatch.index.merge import Measure
from streambatch.index.model import Index
from streambatch.index.stored import StoredIndex
from streambatch.index.work import Work
from streambatch.storage import Location


def open_index(
    source: Source,
    *,
    storage_options: Mapping[str, Any] | None = None,
    lengths: Mapping[str, LengthFunction] | None = None,
) -> Index:
    """The index of a source, built in the user's cache if the source has none. `lengths` adds functions' results."""
    functions, names = check_functions(lengths), names_in(source)
    how = Work([Location(name) for name in names])
    index = _index_of(discover(names, storage_options), how)
    _require_records(index, Location(names[0]))
    unknown = {name: function for name, function in functions.items() if not _has_lengths(index, name, function)}
    return with_lengths(index, unknown, how)


def build_index(
    source: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    lengths: Mapping[str, LengthFunction] | None = None,
    executor: Executor | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Index:
    """Index a source of any size, one shard per task on `executor`, reading only shards that are new or changed.

    With `output`, the index is written to that folder, which anybody can then open in the place of the source.
    Without, it goes to the user's cache, unless the source is such a folder, which is then brought up to date.
    The results of the functions in `lengths` are kept under their names. `force` reads every shard again.
    """
    functions, how = check_functions(lengths), Work(executor=executor, force=force)
    texts = names_in(source)
    names = [Location(name, storage_options) for name in texts]
    if output is not None:
        return _build_shared(names, Location(output, storage_options), functions, how)
    found = discover(texts, storage_options)
    if len(found) == 1 and isinstance(found[0], StoredIndex) and found[0].format != OWN_FORMAT:
        if not (functions or force):
            with suppress(DataError):  # An index that is up to date is left alone, since it may be read-only.
                return foreign.shared(found[0])
        return _build_shared(foreign.source_of(found[0]), found[0].file.parent, functions, how)
    index = _index_of(found, how)
    _require_records(index, names[0])
    index = with_lengths(index, functions, how)
    publish(index)
    return index


def _index_of(found: list[File] | list[StoredIndex], how: Work) -> Index:
    if files := [one for one in found if isinstance(one, File)]:
        return foreign.cached(files, how)
    indexes = [one for one in found if isinstance(one, StoredIndex)]
    return join([index if index.format == OWN_FORMAT else foreign.shared(index) for index in indexes])


def _require_records(index: Index, name: Location) -> None:
    if not len(index.blocks):
        raise DataError(f"the source {name} has no records; check that it is the right one and was written in full")


def _build_shared(
    names: list[Location], folder: Location, functions: Mapping[str, LengthFunction], how: Work
) -> StoredIndex:
    old = _existing(folder, how)
    notes: dict[str, Any]
    if old and old.format == OWN_FORMAT:
        if names != [folder]:
            raise FileExistsError(f"{folder} holds a dataset, which an index would replace; give another --output")
        index, notes = old, dict(old.manifest.notes)
    else:
        earlier = [] if how.force else [MANIFEST, foreign.DRAFT]
        index = foreign.update(folder, foreign.DRAFT, foreign.files_of(names, folder), earlier, how)
        notes = {"source": foreign.source_notes(folder, names)}
    _require_records(index, names[0])
    digests = {**(_digests(old) if old else {}), **{name: function_digest(f) for name, f in functions.items()}}
    given = {name: _given(index, old, name, functions.get(name), digest, how) for name, digest in digests.items()}
    saved = index
    shards = (
        replace(one, given={**one.given, **{name: parts[key] for name, parts in given.items()}})
        for one, key in zip(store.shard_indexes(index), shard_keys(index), strict=True)
    )
    if given:
        saved = store.save(folder, index.format, shards, notes={**notes, "lengths": digests})
    else:
        (folder / MANIFEST).write(replace(index.manifest, notes=notes).to_bytes())
    (folder / foreign.DRAFT).remove()
    return replace(saved, shards=index.shards)


def _existing(folder: Location, how: Work) -> StoredIndex | None:
    try:
        return store.load(folder)
    except FileNotFoundError:
        return None
    except DataError:
        if how.force and not any(is_own_shard(file.name) for file, _ in folder.files()):
            return None
        raise


def _given(
    index: StoredIndex, old: StoredIndex | None, name: str, function: LengthFunction | None, digest: str, how: Work
) -> Mapping[str, Array]:
    """A function's lengths by shard. Those of a function that is not at hand can be kept, but not extended."""
    earlier = _stored_lengths(old, name) if old and _digests(old).get(name) == digest else {}
    if function:
        return measure(index, name, function, [earlier], how)
    if not earlier.keys() >= set(shard_keys(index)):
        raise ValueError(
            f"the index in {index.file.parent} has the length {name!r}, which new or changed shards lack; run this "
            f"again with --length {shlex.quote(f'{name}=MODULE:FUNCTION')}"
        )
    return earlier


def _digests(index: StoredIndex) -> dict[str, str]:
    digests = index.manifest.notes.get("lengths")
    return digests if isinstance(digests, dict) else {}


def _stored_lengths(index: StoredIndex, name: str) -> dict[str, Array]:
    """By shard, without shards that were appended later."""
    if not index.manifest.columns.get(Measure((name,), "given")):
        return {}
    counts = np.bincount(index.blocks.shard, index.blocks.records, len(index.shards)).astype(np.int64)
    parts = np.split(index.column(Measure((name,), "given")), counts.cumsum()[:-1])
    return {key: part for key, part in zip(shard_keys(index), parts, strict=True) if np.isfinite(part).all()}


def _has_lengths(index: Index, name: str, function: LengthFunction) -> bool:
    """Whether a stored index holds the results of this very function."""
    if not isinstance(index, StoredIndex) or name not in _digests(index):
        return False
    if _digests(index)[name] != function_digest(function):
        return False
    parts = _stored_lengths(index, name)
    return parts.keys() == set(shard_keys(index)) and still_gives(index, name, function, parts)
