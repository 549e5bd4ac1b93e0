"""The lists of shards and of blocks, for a whole index or one page of it, and their stored form."""

import base64
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from streambatch import formats
from streambatch.core.columns import Array, Ints
from streambatch.core.schema import Field
from streambatch.formats.base import MAX_BLOCK, SEEKABLE, Block, Blocks, Shard
from streambatch.index.base import ShardIndex
from streambatch.index.manifest import fields_from_json, fields_to_json, reporting_damage, require, typed
from streambatch.storage import Location

BLOCK_ROWS = ("shard", *Block._fields)
_SHARD_COLUMNS = ("name", "size", "compression", "stamp", "notes", "schema")
_RELATIVE = re.compile(r"[^./\\%:?#\0][^/\\%:?#\0]*(/[^./\\%:?#\0][^/\\%:?#\0]*)*")


@dataclass(frozen=True)
class StoredShards(Sequence[Shard]):
    """The shards, made when asked for. A name is relative to `folder` unless it is an absolute path or a URL."""

    folder: Location
    names: list[str]
    sizes: list[int]
    compressions: list[Literal["gzip", "zstd"] | None]
    stamps: list[str]
    notes: list[bytes]
    fields: list[dict[str, Field]]
    """Each shard's provisional fields. Shards that are alike share one dict."""
    locations: Sequence[Location] | None = None
    """Where the shards were found, which may carry credentials that their names lack."""

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, number: int) -> Shard: ...
    @overload
    def __getitem__(self, number: slice) -> list[Shard]: ...
    def __getitem__(self, number: int | slice) -> Shard | list[Shard]:
        if isinstance(number, slice):
            return [self[i] for i in range(len(self))[number]]
        notes = bytearray(self.notes[number])
        return Shard(self._location(number), self.sizes[number], self.compressions[number], notes)

    def between(self, first: int, end: int) -> "StoredShards":
        lists = self.names, self.sizes, self.compressions, self.stamps, self.notes, self.fields
        columns: list[Any] = [column[first:end] for column in lists]
        return StoredShards(self.folder, *columns)

    def _location(self, number: int) -> Location:
        if self.locations is not None:
            return self.locations[number]
        name = self.names[number]
        return Location(name, self.folder.storage_options) if is_absolute(name) else self.folder / name


def is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name


class ShardList:
    """A list of shards in the making."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._columns: dict[str, list[Any]] = {key: [] for key in _SHARD_COLUMNS}
        # Each distinct field has a number, and so has each distinct list of such numbers.
        self.fields: dict[tuple[str, Field], int] = {}
        self.schemas: dict[tuple[int, ...], int] = {}

    def __len__(self) -> int:
        return len(self._columns["name"])

    def add(self, one: ShardIndex) -> None:
        fields = tuple(self.fields.setdefault(pair, len(self.fields)) for pair in one.fields.items())
        schema = self.schemas.setdefault(fields, len(self.schemas))
        notes = base64.b64encode(one.shard.notes).decode()
        row = self._name(one.shard.location), one.shard.size, one.shard.compression, one.stamp, notes, schema
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)

    def _name(self, location: Location) -> str:
        name = str(location).removeprefix(str(self._folder).rstrip("/") + "/")
        if _RELATIVE.fullmatch(name):
            return name
        return location.url if location.is_local else str(location)

    def to_bytes(self, extended: bool) -> bytes:
        fields = [fields_to_json({name: field})[0] for name, field in self.fields]
        if extended:
            return json.dumps({**self._columns, "fields": fields, "schemas": list(self.schemas)}).encode()
        spelled_out = [[fields[number] for number in schema] for schema in self.schemas]
        return json.dumps({**self._columns, "schemas": spelled_out}).encode()


def block_rows(shard: int, blocks: Sequence[Block]) -> Ints:
    """One shard's blocks as they are stored, with a row for each of `BLOCK_ROWS`."""
    rows = [(shard, *block._replace(checksum=block.checksum - (block.checksum >> 63 << 64))) for block in blocks]
    return np.array(rows, "<i8").reshape(-1, len(BLOCK_ROWS)).T


def parse_shards(file: Location, data: Array, format: str) -> StoredShards:
    with reporting_damage(file):
        return _stored_shards(file.parent, json.loads(data.tobytes()), format)


def parse_blocks(file: Location, data: Array, shards: StoredShards, format: str, records: int) -> Blocks:
    with reporting_damage(file):
        rows = np.require(data.view("<i8"), requirements="A").reshape(len(BLOCK_ROWS), -1)
        arrays = dict(zip(BLOCK_ROWS, rows, strict=True))
        blocks = Blocks(**arrays | {"checksum": arrays["checksum"].view("<u8")})
        _check_blocks(blocks, np.array(shards.sizes, np.int64), format, records)
    return blocks


def _stored_shards(folder: Location, stored: dict[str, Any], format: str) -> StoredShards:
    columns = [typed(stored[key], list) for key in _SHARD_COLUMNS]
    names, sizes, compressions, stamps, encoded, numbers = columns
    require(len(set(map(len, columns))) == 1, "its lists of shards differ in length")
    require(set(map(type, sizes)) <= {int} and min(sizes, default=0) >= 0, "a shard's size is not a size")
    require(set(compressions) <= {None, "gzip", "zstd"}, "a shard has an unknown compression")
    for name in names:
        if not _RELATIVE.fullmatch(name):
            require(is_absolute(name) and not formats.is_own(format), f"the shard {name!r} lies outside the dataset")
    if "fields" in stored:
        distinct = [pair for entry in stored["fields"] for pair in fields_from_json([entry]).items()]
        schemas = [dict(map(distinct.__getitem__, schema)) for schema in stored["schemas"]]
    else:
        schemas = [fields_from_json(entries) for entries in stored["schemas"]]
    notes = [base64.b64decode(text) if text else b"" for text in encoded]
    return StoredShards(folder, names, sizes, compressions, stamps, notes, [schemas[number] for number in numbers])


def _check_blocks(blocks: Blocks, shard_sizes: Ints, format: str, records: int) -> None:
    def within(values: Ints, low: Any, high: Any) -> bool:
        return bool(((values >= low) & (values <= high)).all())

    require(within(blocks.shard, 0, len(shard_sizes) - 1), "a block has no shard")
    require((np.diff(blocks.shard) >= 0).all(), "its blocks are out of order")
    require(within(blocks.raw_size, 0, MAX_BLOCK), f"a block claims more than {MAX_BLOCK} bytes")
    require(within(blocks.records, 1, blocks.raw_size), "a block claims more records than it can hold, or none")
    require(int(blocks.records.sum()) == records, f"its blocks do not hold {records} records")
    require(within(blocks.chain, SEEKABLE, SEEKABLE if formats.is_own(format) else 2**40), "a block's chain")
    sizes, seekable = shard_sizes[blocks.shard], blocks.chain == SEEKABLE
    require(within(blocks.size, 0, MAX_BLOCK * 2), "a block claims an impossible size")
    require(within(blocks.offset[seekable], 0, (sizes - blocks.size)[seekable]), "a block lies outside its shard")
    same_shard = (np.diff(blocks.shard) == 0) & seekable[1:] & seekable[:-1]
    require((np.diff(blocks.offset) >= blocks.size[:-1])[same_shard].all(), "its blocks overlap")
