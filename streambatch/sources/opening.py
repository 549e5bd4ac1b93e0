"""From what a user names to the source that reads it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np

from streambatch import formats
from streambatch.core.arguments import listed
from streambatch.core.columns import KEY, to_records
from streambatch.core.errors import unknown_field
from streambatch.core.schema import Field
from streambatch.formats.decoding import Decoding
from streambatch.index import shared
from streambatch.index.base import Index
from streambatch.index.build import index_of
from streambatch.index.choose import FoundData
from streambatch.index.file_records import FileRecords
from streambatch.index.indexing import Indexing
from streambatch.index.listing import folder_of, name_of
from streambatch.index.names import WILDCARD, NamedData, common_folder, path_of
from streambatch.sources.base import Source
from streambatch.sources.files import FOLDER, PATH, FileSource
from streambatch.sources.partitions import Partitioned, partition_columns
from streambatch.sources.shards import ShardSource
from streambatch.sources.view import View
from streambatch.storage import BlockCache

_Runs = list[tuple[str, int]]
"""For each run of records, the folders between the dataset's root and its file, and how many records it has."""

_NO_KEY = (
    "Only tars, folders of files and data with a field of that name have keys; leave it out, and tell records apart by "
    "batch.record_ids"
)


def source_of(found: FoundData, named: NamedData, decoding: Decoding, cache: BlockCache | None = None) -> Source:
    indexing = Indexing(named.locations, flags=named.flags)
    if found.listings:
        records = FileRecords.of_listings(found.listings, found.root)
        if len(records) == 1 and named.format is None and not found.passed_over:
            raise ValueError(
                f"{named.locations[0]} would be a single record. Name the folder of such files, or pass "
                'format="files". For the rows of an array use sb.Records(numpy.load(path, mmap_mode="r")), and for '
                "tokens format=sb.TokenFile(...)"
            )
        return _with_partitions(
            lambda chosen: FileSource(records, name_of(found.root), indexing, chosen, cache),
            [*records.codecs, PATH, FOLDER, KEY],
            _runs_by_folder(records),
            decoding,
        )
    index = index_of(found, named, indexing)
    decoding = _with_nested(decoding, index.fields)
    stored = list(index.fields)
    if KEY in (decoding.fields or ()) and KEY not in stored and has_keys(index, cache):
        stored.append(KEY)
    return _with_partitions(lambda chosen: ShardSource(index, chosen, cache), stored, _runs(index, found), decoding)


def shards_behind(source: Source) -> ShardSource | None:
    """The shards that a source reads, through any views. None if its records lie elsewhere."""
    while isinstance(source, View):
        source = source.base
    return source if isinstance(source, ShardSource) else None


def checked(decoding: Decoding, fields: Collection[str]) -> Decoding:
    """Refuse `fields=` or `unpickle=` if it names a field that the records lack, and settle its alternatives."""
    decoding = decoding.among(fields)
    if decoding.fields == ():
        raise ValueError(f"fields is empty; name some of {listed(fields)}, or pass None for all")
    for argument, names in (("fields", decoding.fields or ()), ("unpickle", decoding.unpickle)):
        for name in names:
            if name not in fields:
                error = unknown_field(argument, name, fields)
                raise ValueError(f"{error}. {_NO_KEY}") if (argument, name) == ("fields", KEY) else error
    return decoding


def has_keys(index: Index, cache: BlockCache | None = None) -> bool:
    """Where the index does not list a column of keys, a shard's first record has to show it."""
    if formats.class_of(index.format).has_keys or KEY in index.fields:
        return True
    keys, firsts = ShardSource(index, Decoding(fields=(KEY,)), cache), np.unique(index.first_records())[:-1]
    return any(KEY in to_records(keys.read_once(first))[0] for first in firsts[:, None])


def _with_nested(decoding: Decoding, fields: Mapping[str, Field]) -> Decoding:
    """The name of a nested dict stands for all the fields inside it."""
    if decoding.fields is None:
        return decoding
    nested = [name for name, field in fields.items() if field.path]
    inside = ([one for one in nested if one.startswith(f"{name}.")] or [name] for name in decoding.fields)
    return replace(decoding, fields=tuple(name for names in inside for name in names))


def _with_partitions(
    make: Callable[[Decoding], Source], stored: Collection[str], runs: _Runs, decoding: Decoding
) -> Source:
    """A source with the fields that it stores, and those of its partition columns that it does not."""
    columns = partition_columns([folder for folder, _ in runs])
    columns = {name: column for name, column in columns.items() if name not in stored}
    decoding = checked(decoding, [*stored, *columns])
    if not columns:
        return make(decoding)
    own = decoding.fields and (tuple(name for name in decoding.fields if name not in columns) or tuple(stored)[:1])
    counts = np.array([count for _, count in runs])
    return Partitioned(make(replace(decoding, fields=own)), counts, columns, decoding.fields)


def _runs(index: Index, found: FoundData) -> _Runs:
    if formats.is_own(index.format):
        return []
    paths = [path_of(shard.location) for shard in index.shards]
    if not any("=" in path for path in paths):
        return []
    root = found.root
    if indexes := [one for one in found.indexes if not formats.is_own(one.format)]:
        names = (path_of(name) for one in indexes for name in shared.source_of(one).locations)
        folders = (folder_of(start) if (start := WILDCARD.split(name)[0]) != name else name for name in names)
        root = common_folder([*folders, *map(folder_of, paths)])
    counts = np.diff(index.first_records()).tolist()
    return [(folder_of(path)[len(root) :], count) for path, count in zip(paths, counts, strict=True) if count]


def _runs_by_folder(records: FileRecords) -> _Runs:
    if not (records.text.array == ord("=")).any():
        return []
    folders = (folder_of(records.path(file)) for file in records.first_files.array[:-1].tolist())
    return [(folder, sum(1 for _ in run)) for folder, run in groupby(folders)]
