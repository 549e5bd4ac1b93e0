"""From a record as its format gives it to one that `ShardWriter` takes, without losing anything."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

from streambatch.formats import codecs
from streambatch.index.model import Index
from streambatch.writer.values import AsJson

Convert = Callable[[Any], Any]


def converter(
    index: Index, names: Sequence[str], structs: Mapping[str, Sequence[str]]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Make the conversion for the fields `names`, of which those that a record lacks become None.

    Records of foreign tars must come undecoded. Each member of `structs` becomes a field.
    """
    steps: list[tuple[str, str, Convert]] = []
    for name in names:
        if name in structs:
            steps += [(f"{name}.{member}", name, _member(member)) for member in structs[name]]
        else:
            steps.append((name, name, _conversion(index, name)))
    return lambda found: {new: None if found.get(old) is None else step(found[old]) for new, old, step in steps}


def _conversion(index: Index, name: str) -> Convert:
    """A field that is JSON anywhere is JSON throughout."""
    if index.format == "webdataset":
        kind = codecs.kind(name)
        convert: Convert = bytes if kind in ("bytes", "other") else codecs.decoder(name)
    else:
        kind = index.fields[name].kind
        convert = _plain if index.format == "parquet" else lambda value: value
    return (lambda value: AsJson(convert(value))) if kind == "json" else convert


def _member(name: str) -> Convert:
    return lambda struct: _plain(struct.get(name))


def _plain(value: Any) -> Any:
    """Parquet's dates, times, decimals and UUIDs as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, Decimal | UUID | datetime.timedelta) else value


def binary_structs(index: Index) -> dict[str, list[str]]:
    """The members of the structs that JSON cannot hold, such as images kept as bytes and a path."""
    if index.format != "parquet" or not any(field.kind == "json" for field in index.fields.values()):
        return {}
    import pyarrow as pa
    import pyarrow.parquet as pq

    structs: dict[str, dict[str, Any]] = {}
    for shard in index.shards:
        with shard.location.open() as file:
            for column in pq.read_schema(file):
                if pa.types.is_struct(column.type):
                    structs.setdefault(column.name, {}).update({member.name: member.type for member in column.type})
    return {
        name: list(members)
        for name, members in structs.items()
        if {pa.binary(), pa.large_binary()} & set(members.values())
        and not any(f"{name}.{member}" in index.fields for member in members)
    }
