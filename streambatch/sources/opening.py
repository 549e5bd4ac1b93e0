"""From what a user names to the source that reads it."""

from collections.abc import Collection, Mapping
from typing import Any

from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import KEY
from streambatch.formats.decoding import Decoding
from streambatch.index import open_index
from streambatch.sources.base import Source
from streambatch.sources.shards import ShardSource
from streambatch.storage import BlockCache


def open_source(
    what: Any,
    *,
    format: Any = None,
    split: str | None = None,
    decoding: Decoding,
    storage_options: Mapping[str, Any] | None = None,
    cache: BlockCache | None = None,
) -> Source:
    """The records of a folder, file or pattern, or of a list of them. The arguments are those of `Records`."""
    if format is not None or split is not None:
        raise NotImplementedError("format= and split= are not ready")
    index = open_index(what, storage_options=storage_options)
    check_names(decoding, index.fields)
    return ShardSource(index, decoding, cache)


def check_names(decoding: Decoding, fields: Collection[str]) -> None:
    """Refuse `fields=` or `unpickle=` if it names a field that the records lack."""
    if decoding.fields == ():
        raise ValueError(f"fields is empty; name some of {listed(fields)}, or pass None for all")
    for argument, names in (("fields", decoding.fields or ()), ("unpickle", decoding.unpickle)):
        for name in names:
            if name != KEY and name not in fields:
                raise ValueError(
                    f"{argument} names {name!r}, but the records have only {listed(fields)}{suggestion(name, fields)}"
                )
