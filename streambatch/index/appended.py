"""How an index that is open relates to its dataset after someone has appended to that, or overwritten it.

An append keeps every shard and every id, and removes the old index file. The new file starts with the same rows, so a
reader whose file has gone takes them from there.
"""

from collections.abc import Iterator
from typing import Any

import xxhash

from streambatch import formats
from streambatch.core.columns import Array
from streambatch.core.errors import DataError, StorageError
from streambatch.core.ranges import changes, edges_of
from streambatch.index import store
from streambatch.index.columns import ColumnName
from streambatch.index.manifest import is_own_file, records_identity
from streambatch.index.shard_list import BLOCK_ROWS
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

_EARLIER = "earlier"
_FILES_TRIED = 32


def earlier_versions(index: StoredIndex) -> dict[str, int]:
    """The fingerprint that the dataset had before each append, and how many records it had then."""
    return dict(index.manifest.notes.get(_EARLIER, {}))


def fingerprints_of_first_files(index: StoredIndex, records: int) -> Iterator[str]:
    """The fingerprints that other programs' shards had before more were added that sort after them.

    The first is for the fewest shards that hold `records`. A few longer runs follow, since a filter may have selected
    nothing from the last shards.
    """
    if formats.is_own(index.format):
        return
    blocks = index.blocks
    ends = changes(blocks.shard)[1:-1]
    for end in ends[edges_of(blocks.records)[ends] >= records][:_FILES_TRIED].tolist():
        fingerprint = xxhash.xxh3_128(records_identity(index.format, index.fields))
        for name in BLOCK_ROWS:
            fingerprint.update(getattr(blocks, name)[:end].astype("<i8").tobytes())
        yield fingerprint.hexdigest()


def notes_after_append(index: StoredIndex) -> dict[str, Any]:
    """The notes for the manifest that takes the place of this index's."""
    return {**index.manifest.notes, _EARLIER: {**earlier_versions(index), index.fingerprint: index.records}}


def column_after_append(index: StoredIndex, name: ColumnName) -> Array | None:
    """A column that cannot be read from the index's own file. None if no other index has taken its place."""
    folder = index.file.parent
    present = present_index(folder) if formats.is_own(index.format) else None
    if present is None or present.file == index.file:
        return None
    if present.shards.names[: len(index.shards)] != index.shards.names:
        raise overwritten(folder)
    stored = index.manifest.columns[name]
    if stored is None or present.manifest.columns.get(name) is None:
        raise StorageError(
            f"{folder} was appended to after it was opened, and its index cannot hold {'.'.join(name.path)!r} for "
            "the new records; open it again"
        )
    return present.column(name)[: index.records].astype(stored[0])


def missing_shard(shard: Location) -> DataError | StorageError:
    """The error for a shard that has gone. After an overwrite all have, which is no damage to be skipped."""
    present = present_index(shard.parent) if is_own_file(shard.name) else None
    if present is not None and shard.name not in present.shards.names:
        return overwritten(shard.parent)
    return DataError(f"shard {shard} is missing; restore it, or write or index the dataset again")


def present_index(folder: Location) -> StoredIndex | None:
    try:
        return store.load(folder)
    except (FileNotFoundError, DataError):
        return None


def overwritten(folder: Location) -> StorageError:
    return StorageError(
        f"{folder} was overwritten after it was opened, so the records that were being read have gone; open it again "
        "to read the new ones, and write to another folder while a dataset is in use"
    )
