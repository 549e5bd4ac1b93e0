"""Where every record is and how long it is, without reading a shard."""

from collections.abc import Callable, Mapping
from typing import Any

from streambatch.index.model import Index
from streambatch.storage import Location


def open_index(
    source: Any,
    *,
    storage_options: Mapping[str, Any] | None = None,
    lengths: Mapping[str, Callable[[dict[str, Any]], float]] | None = None,
) -> Index:
    """Return the index of a source."""
    from streambatch.index import store

    return store.load(Location(source, storage_options))
