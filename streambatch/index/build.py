"""Finding or building the index of a source."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.index import scan, shared, store
from streambatch.index.base import Index
from streambatch.index.choose import FoundData
from streambatch.index.discover import discover
from streambatch.index.file_index import measure_files
from streambatch.index.file_names import is_own_shard
from streambatch.index.file_records import FileRecords
from streambatch.index.indexing import Indexing
from streambatch.index.joined import join
from streambatch.index.listing import name_of
from streambatch.index.manifest import MANIFEST
from streambatch.index.names import NamedData, Names
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

if TYPE_CHECKING:
    from streambatch.sources.length_function import LengthFunction


def build_index(
    source: Names,
    output: str | os.PathLike[str] | None = None,
    *,
    format: Any = None,
    split: str | None = None,
    lengths: Mapping[str, Callable[[Any], Any]] | None = None,
    executor: Executor | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Index:
    """Index a source of any size, one shard per call on `executor`, reading only shards that are new or changed.

    With `output`, the index is written to that folder, which anybody can then open in the place of the source.
    Without, it goes to the user's cache, unless the source is such a folder, which is then brought up to date.
    The results of the functions in `lengths` are kept under their names. `force` reads every shard again.
    `format` and `split` are those of `Records`, and an index in `output` remembers them.
    """
    # These are imported late because sources build on this package.
    from streambatch.sources import length_cache
    from streambatch.sources.lengths import check_functions
    from streambatch.sources.lengths_in_index import default_source

    functions, indexing = check_functions(lengths), Indexing(executor=executor, force=force)
    named = NamedData.of(source, storage_options, format, split)
    if output is not None:
        return _build_shared(named, Location(output, storage_options), functions, indexing)
    found = discover(named)
    if found.listings:
        if functions:
            raise ValueError(f"the records of {named.locations[0]} are files; give functions to Records(lengths=...)")
        return measure_files(FileRecords.of_listings(found.listings, found.root), indexing)
    if len(found.indexes) == 1 and not formats.is_own((stored := found.indexes[0]).format):
        if not (functions or force or shared.may_have_wrong_lengths(stored)):
            with suppress(DataError):  # An index that is up to date is left alone, since it may be read-only.
                return shared.checked(stored)
        return _build_shared(shared.source_of(stored), stored.file.parent, functions, indexing)
    index = index_of(found, named, indexing)
    length_cache.publish(default_source(index), functions, indexing)
    return index


def index_of(found: FoundData, named: NamedData, indexing: Indexing) -> Index:
    """The one index of the shards, or of the indexed folders, that have been found."""
    if found.listings:
        raise ValueError(f"the records of {named.locations[0]} are files, not shards; open it with Records")
    parts = [one if formats.is_own(one.format) else shared.checked(one, indexing) for one in found.indexes]
    index = join(parts) if parts else scan.cached_index(found.shards, indexing)
    _require_records(index, named.locations[0])
    return index


def _require_records(index: Index, name: Location) -> None:
    if not index.records:
        raise DataError(f"the source {name} has no records; check that it is the right one and was written in full")


def _build_shared(
    named: NamedData, folder: Location, functions: list["LengthFunction"], indexing: Indexing
) -> StoredIndex:
    from streambatch.sources.lengths_in_index import save_with_lengths

    old = _existing(folder, indexing)
    notes: dict[str, Any]
    if old and formats.is_own(old.format):
        if named.locations != [folder]:
            raise FileExistsError(f"{folder} holds a dataset, which an index would replace; give another --output")
        index, notes = old, dict(old.manifest.notes)
    else:
        earlier = [] if indexing.force else [MANIFEST, scan.DRAFT]
        index = scan.update(folder, scan.DRAFT, shared.files_of(named, folder), earlier, indexing)
        notes = {**index.manifest.notes, **shared.source_notes(folder, named)}
    _require_records(index, named.locations[0])
    saved = save_with_lengths(folder, index, old, functions, indexing, notes)
    (folder / scan.DRAFT).remove()
    return replace(saved, fields=index.fields)


def _existing(folder: Location, indexing: Indexing) -> StoredIndex | None:
    """With `force`, a damaged index counts as none, unless it is the only way to read the shards beside it."""
    try:
        return store.load(folder)
    except FileNotFoundError:
        return None
    except DataError:
        if indexing.force and not any(is_own_shard(name_of(path)) for path, _ in folder.listing()):
            return None
        raise
