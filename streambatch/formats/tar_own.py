"""Reading the shards that ShardWriter writes, in which every record has one member for each field of the schema."""

import json
from typing import Any

import numpy as np

from streambatch.core.columns import KEY, Array, Arrays, Column, Ints, Scalars, Table
from streambatch.core.schema import Field
from streambatch.formats.base import FetchedBlocks, Shard
from streambatch.formats.streams import check_counts
from streambatch.formats.tar import Tar
from streambatch.formats.tar_bytes import load
from streambatch.formats.tar_columns import ArrayLayout, encoded, npy_arrays, numbers, read_npy, scattered, with_rows
from streambatch.formats.tar_headers import SECTOR, BadTarError, Members
from streambatch.formats.tar_records import Names, TarRecords, key_column

_USUAL_NPY_HEADER = 128


class OwnTar(Tar):
    """Tells members apart by their order, so it needs the schema even to scan."""

    def tabulate(self, grouped: TarRecords, shard: Shard, origin: int) -> Table:
        if len(grouped.members) != len(grouped) * len(self.fields):
            raise BadTarError(None, f"its records do not have the index's {len(self.fields)} fields")
        return self._table(grouped.members)

    def parse_members(self, members: Members, fetched: FetchedBlocks) -> Table:
        check_counts(members.begins, fetched, len(self.fields))
        return self._table(members)

    def array_starts(self, name: str, sizes: Ints, raw_sizes: Ints) -> Ints | None:
        """A number takes two sectors, so the place is known from the end of a record if only numbers follow it."""
        is_number = [field.kind == "number" for field in self.fields.values()]
        place = list(self.fields).index(name)
        before, after = is_number[:place], is_number[place + 1 :]
        if all(after):
            padded = _USUAL_NPY_HEADER + sizes + (SECTOR - 1) & -SECTOR
            return raw_sizes - len(after) * 2 * SECTOR - padded + _USUAL_NPY_HEADER
        return np.full(len(sizes), len(before) * 2 * SECTOR + SECTOR + _USUAL_NPY_HEADER) if all(before) else None

    def _table(self, members: Members) -> Table:
        wanted, step = self.decoding.fields, len(self.fields)
        table: Table = {}
        if wanted is not None and KEY in wanted:
            table[KEY] = key_column(Names.of(members.take(slice(0, None, step))).keys())
        for place, (name, field) in enumerate(self.fields.items()):
            if wanted is None or name in wanted:
                table[name] = self._column(members.take(slice(place, None, step)), name, field)
        return table

    def _column(self, members: Members, name: str, field: Field) -> Column:
        if not self.decoding.decode:
            return encoded(members, bytes)
        if field.optional and (nulls := _nulls(members)).any():
            return scattered(_values(members.take(~nulls), name, field), ~nulls, len(members), None)
        return _values(members, name, field)


def _nulls(members: Members) -> Array:
    nulls: Array = (members.sizes == 4) & (load(members.raw, members.starts, "S4") == b"null")
    nulls[nulls] = np.char.endswith(members.take(nulls).names(), b".json")
    return nulls


def _values(members: Members, name: str, field: Field) -> Column:
    if field.kind == "array":
        return _arrays(members, name, field)
    if field.kind == "text":
        return encoded(members, bytes.decode)
    if field.kind != "number":
        return encoded(members, _json if field.kind == "json" else bytes)
    dtype = np.dtype(field.dtype)
    values = members.raw[members.starts] == ord("t") if dtype.kind == "b" else numbers(members, dtype)
    if values is None:
        raise BadTarError(members.begins.item(0), f"the field {name!r} does not hold numbers of {dtype} throughout")
    return Scalars(values)


def _json(data: bytes) -> Any:
    # Empty lists are stored as arrays until a later value shows that the field is JSON.
    return [] if data.startswith(b"\x93NUMPY") else json.loads(data)


def _arrays(members: Members, name: str, field: Field) -> Arrays:
    layout = ArrayLayout(np.dtype(field.dtype), len(field.shape or ()), field.shape)
    arrays, fits = npy_arrays(members, layout)
    arrays.tensor = field.tensor
    if fits.all():
        return arrays
    rows = np.flatnonzero(~fits).tolist()
    return with_rows(arrays, rows, [_conformed(members, row, name, layout) for row in rows])


def _conformed(members: Members, row: int, name: str, layout: ArrayLayout) -> Array:
    """An array that was stored before the schema was final: an empty list, or ints among floats."""
    try:
        array = read_npy(members.payload(row))
        if array.shape == (0,) and layout.shape:
            array = array.reshape(0, *(size or 0 for size in layout.shape[1:]))
        if array.ndim != layout.ndim:
            raise ValueError(f"it has the shape {array.shape}")
        return array.astype(layout.dtype)
    except Exception as error:  # numpy reads the header with Python's parser, and lets its errors through.
        raise BadTarError(members.begins.item(row), f"the field {name!r} is not as the index says: {error!r}") from None
