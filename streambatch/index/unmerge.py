"""Taking a stored index apart into its shards, to save them again with others."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array
from streambatch.core.ranges import changes
from streambatch.core.schema import Field
from streambatch.index.base import ShardIndex
from streambatch.index.columns import SHORT_TEXT, ColumnName, Entries, KeyPath, Spill, SpilledColumn, entries_of
from streambatch.index.stored import StoredIndex


def shard_indexes(index: StoredIndex) -> Iterator[ShardIndex]:
    """Each shard with the columns of its own fields. They pass through a temporary file, not through memory."""
    stored, spill = index.manifest.columns, Spill()
    names = list(stored)
    first_blocks, first_rows = index.first_blocks(), index.first_records()
    # For each shard, pairs of a column's number and an offset in the spill, flat to save memory.
    spilled: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
    for number, name in enumerate(names):
        for entries in index.entries(name) if stored[name] else ():
            shards = first_rows.searchsorted(entries.row_array(), "right") - 1
            for start, stop in pairwise(changes(shards).tolist()):
                shard = shards.item(start)
                values = _as_measured(entries.values[start:stop], name, index.shards.fields[shard])
                own = Entries(entries.rows[start:stop], values).moved(-first_rows.item(shard))
                spilled[shard].extend((number, spill.write(own)))

    by_field = defaultdict(list)
    for number, name in enumerate(names):
        by_field[None if name.of == "given" else name.path[0]].append(number)
    for shard, fields in enumerate(index.shards.fields):
        numbers = sorted(number for field in (*fields, None) for number in by_field.get(field, ()))
        columns = {number: SpilledColumn(spill) for number in numbers if stored[names[number]]}
        pairs = spilled.pop(shard, ())
        for number, offset in zip(pairs[::2], pairs[1::2], strict=True):
            columns.setdefault(number, SpilledColumn(spill)).offsets.append(offset)
        yield ShardIndex(
            index.shards[shard],
            index.shards.stamps[shard],
            [index.blocks[block] for block in range(first_blocks[shard], first_blocks[shard + 1])],
            fields,
            {names[number]: columns.get(number) for number in numbers if names[number].of != "given"},
            {names[number].path[0]: column for number, column in columns.items() if names[number].of == "given"},
        )


def _as_measured(values: Array, name: ColumnName, fields: Mapping[str, Field]) -> Array:
    """Ints and bools again, if they were stored as floats only because of other shards."""
    if values.dtype.kind != "f" or name.of == "given":
        return values
    dtype = fields[name.path[0]].dtype if name.path[0] in fields else None
    if name.of == "value" and dtype not in ("bool", "int", "bigint"):
        return values
    return values.astype(bool if name.of == "value" and dtype == "bool" else np.int64)


def reusable_shards(index: StoredIndex, wanted: Collection[int]) -> dict[int, ShardIndex]:
    """The shards with these numbers, for a new index.

    There are none if the index dropped a column of values only because of the other shards. Without those the column
    could be kept, so the wanted shards must be scanned again to get it.
    """
    shards = list(shard_indexes(index))
    kept = {number: shards[number] for number in wanted}
    lost = [name.path for name, stored in index.manifest.columns.items() if name.of == "value" and not stored]
    if len(kept) < len(shards) and any(_obstacle(shards, path) != _obstacle(kept.values(), path) for path in lost):
        return {}
    return kept


def _obstacle(shards: Iterable[ShardIndex], path: KeyPath) -> str | None:
    """What keeps the values at `path` out of an index, as far as their lengths tell."""
    has_text = has_others = False
    for shard in shards:
        if (column := shard.columns.get(ColumnName(path, 0))) is None:
            continue
        sized = 0
        for _, sizes in entries_of(column):
            if sizes.max() > SHORT_TEXT:
                return "long text"
            sized += len(sizes)
        has_text |= sized > 0
        has_others |= shard.fields[path[0]].kind != "text" and sized < shard.records
    return "text among numbers" if has_text and has_others else None
