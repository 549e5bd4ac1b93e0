"""The results of length functions in a shared index, where everyone who opens it gets them."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.formats.decoding import Decoding
from streambatch.index import store
from streambatch.index.base import Index
from streambatch.index.columns import ColumnName
from streambatch.index.indexing import Indexing
from streambatch.index.manifest import MANIFEST
from streambatch.index.stored import StoredIndex
from streambatch.index.unmerge import shard_indexes
from streambatch.sources.base import Source
from streambatch.sources.decoded import decoded
from streambatch.sources.decoders import Decoders
from streambatch.sources.length_function import LengthFunction, Results, covers
from streambatch.sources.shards import ShardSource
from streambatch.storage import Location


def default_source(index: Index) -> Source:
    """The records as `Records` gives them without options, which is how the `index` command sees them."""
    return decoded(ShardSource(index, Decoding()), Decoders())


def results_in(index: Index | None, name: str, digest: str) -> Results:
    """What an index holds of the function with this digest. Shards that were appended later have no results."""
    column = ColumnName((name,), "given")
    if not (
        isinstance(index, StoredIndex) and _digests(index).get(name) == digest and index.manifest.columns.get(column)
    ):
        return {}
    lengths = index.column(column)
    parts = {key: lengths[ids.start : ids.stop] for key, ids in default_source(index).named_ranges()}
    return {key: part for key, part in parts.items() if np.isfinite(part).all()}


def save_with_lengths(
    folder: Location,
    index: StoredIndex,
    old: StoredIndex | None,
    functions: list[LengthFunction],
    indexing: Indexing,
    notes: Mapping[str, Any],
) -> StoredIndex:
    """Commit a shared index in the place of `old`, with the lengths that `old` has and those of `functions`."""
    digests = _digests(old) if old else {}
    if not (digests or functions):
        (folder / MANIFEST).write(replace(index.manifest, notes=notes).to_bytes())
        return index
    source, new_digests = default_source(index), {function.name: function.digest for function in functions}
    ranges = source.named_ranges()  # one for each shard
    lengths = {name: results_in(old, name, digest) for name, digest in digests.items() if name not in new_digests}
    for name, results in lengths.items():
        if not covers(results, ranges):
            raise ValueError(
                f"the index in {folder} has the length {name!r}, which new or changed shards lack; {index_again(name)}"
            )
    for function in functions:
        earlier = [] if indexing.force else [results_in(old, function.name, function.digest)]
        lengths[function.name] = function.measure(source, ranges, function.reusable(source, ranges, earlier), indexing)
    shards = (
        replace(shard, given={**shard.given, **{name: results[key] for name, results in lengths.items()}})
        for shard, (key, _) in zip(shard_indexes(index), ranges, strict=True)
    )
    saved = store.save(folder, index.format, shards, notes={**notes, "lengths": digests | new_digests})
    return replace(saved, locations=index.locations)


def index_again(name: str) -> str:
    return f"run `streambatch index` again with --length {shlex.quote(f'{name}=MODULE:FUNCTION')}"


def _digests(index: StoredIndex) -> dict[str, str]:
    """The digest of each function whose results an index holds, by the name of the length."""
    digests = index.manifest.notes.get("lengths")
    return digests if isinstance(digests, dict) else {}
