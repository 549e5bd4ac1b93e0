"""Saving and loading an index, for shards of any format.

    measurer = Measurer()                        # fed one shard's records or tables
    shard_index = ShardIndex(shard, stamp, blocks, *measurer.finish())
    index = save(folder, "jsonl", [shard_index, ...])
    index = load(folder)

An index is two files: one index file named after its content, and the manifest, which is written last.
"""

import base64
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import IO, Any

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.columns import Array, Ints
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, settle
from streambatch.formats.base import MAX_BLOCK, SEEKABLE, Block, Blocks
from streambatch.index.columns import ColumnName, filled
from streambatch.index.manifest import (
    EXTENDED_VERSION,
    MANIFEST,
    VERSION,
    Manifest,
    Section,
    StoredColumn,
    fields_from_json,
    fields_to_json,
    read_manifest,
    records_identity,
    reporting_damage,
    require,
    sparse_dtype,
    typed,
)
from streambatch.index.merge import MergedColumn, Merger
from streambatch.index.model import ShardIndex
from streambatch.index.stored import ShardTable, StoredIndex, is_absolute, read_sections
from streambatch.storage import Location

_BLOCK_ROWS = ("shard", *Block._fields)
_SHARD_COLUMNS = ("name", "size", "compression", "stamp", "notes", "schema")
_FIELD_BYTES = 100
"""About what one field takes in a list of fields."""
_RELATIVE = re.compile(r"[^./\\%:?#\0][^/\\%:?#\0]*(/[^./\\%:?#\0][^/\\%:?#\0]*)*")


class IndexBuilder:
    """Takes shards in order, spilling their columns to a temporary file, and saves them as one index."""

    def __init__(self, folder: Location, format: str) -> None:
        self._folder, self._format = folder, format
        self._merger = Merger()
        self._table: dict[str, list[Any]] = {key: [] for key in _SHARD_COLUMNS}
        # Each distinct field has a number, and so has each distinct list of such numbers.
        self._fields: dict[tuple[str, Field], int] = {}
        self._schemas: dict[tuple[int, ...], int] = {}
        self._blocks: list[Ints] = [np.empty((len(_BLOCK_ROWS), 0), np.int64)]

    def add(self, one: ShardIndex) -> None:
        rows = [(len(self._blocks) - 1, *block._replace(checksum=_signed(block.checksum))) for block in one.blocks]
        self._blocks.append(np.array(rows, "<i8").reshape(-1, len(_BLOCK_ROWS)).T)
        given = {ColumnName((name,), "given"): column for name, column in one.given.items()}
        self._merger.add(one.records, one.fields, {**one.columns, **given})
        fields = tuple(self._fields.setdefault(pair, len(self._fields)) for pair in one.fields.items())
        schema = self._schemas.setdefault(fields, len(self._schemas))
        notes = base64.b64encode(one.shard.notes).decode()
        row = self._name(one.shard.location), one.shard.size, one.shard.compression, one.stamp, notes, schema
        for column, value in zip(self._table.values(), row, strict=True):
            column.append(value)

    def _name(self, location: Location) -> str:
        name = str(location).removeprefix(str(self._folder).rstrip("/") + "/")
        if _RELATIVE.fullmatch(name):
            return name
        return location.url if location.is_local else str(location)

    def save(self, notes: Mapping[str, Any] | None = None, name: str = MANIFEST) -> StoredIndex:
        records, merged = self._merger.records, self._merger.columns()
        fields = {name: settle(field) for name, field in self._merger.fields().items()}
        extended = any(field.path is not None for field in fields.values()) or self._has_sparse_keys(merged.values())
        blocks = np.ascontiguousarray(np.concatenate(self._blocks, axis=1))
        table = json.dumps({**self._table, **self._schemas_json(extended)})
        fingerprint = xxhash.xxh3_128(records_identity(self._format, fields))
        fingerprint.update(blocks.tobytes())
        with tempfile.SpooledTemporaryFile(1 << 20) as spool:
            shards_at = _append(spool, [np.frombuffer(table.encode(), np.uint8)])
            blocks_at = _append(spool, [blocks.ravel()])
            columns = {
                column: _append_column(spool, *kept, records, extended) if kept else None
                for column, kept in merged.items()
            }
            whole = _whole(spool)
            manifest = Manifest(
                self._format, records, fingerprint.hexdigest(), fields,
                f"streambatch-index-{whole.checksum:016x}.bin", whole, shards_at, blocks_at, columns, notes or {},
                EXTENDED_VERSION if extended else VERSION,
            )  # fmt: skip
            index = _open(self._folder, manifest, table.encode(), blocks.ravel().view(np.uint8))
            with index.file.create() as out:
                spool.seek(0)
                shutil.copyfileobj(spool, out, 1 << 20)
        (self._folder / name).write(manifest.to_bytes())
        return index

    def _has_sparse_keys(self, columns: Iterable[tuple[np.dtype[Any], MergedColumn] | None]) -> bool:
        """Whether version 1, which has a value for every record and spells out each shard's fields, wastes room."""
        sizes = [_sizes(*kept, self._merger.records) for kept in columns if kept]
        plain = sum(dense for dense, _ in sizes) + _FIELD_BYTES * sum(map(len, self._schemas))
        compact = sum(map(min, sizes)) + _FIELD_BYTES * len(self._fields)
        return plain > 2 * compact + (64 << 10)

    def _schemas_json(self, extended: bool) -> dict[str, Any]:
        fields = [fields_to_json({name: field})[0] for name, field in self._fields]
        if extended:
            return {"fields": fields, "schemas": list(self._schemas)}
        return {"schemas": [[fields[number] for number in schema] for schema in self._schemas]}

    def close(self) -> None:
        self._merger.close()


def save(
    folder: Location,
    format: str,
    shards: Iterable[ShardIndex],
    *,
    notes: Mapping[str, Any] | None = None,
    name: str = MANIFEST,
) -> StoredIndex:
    """Merge shards, one at a time, into an index file, and then write the manifest `name`.

    Shards below `folder` are stored by relative name, others by their URL without credentials. `notes` is any JSON
    object. The same input gives the same bytes, so several processes may save at once. An earlier index's `file`
    is left for the caller to remove.
    """
    with closing(IndexBuilder(folder, format)) as builder:
        for one in shards:
            builder.add(one)
        return builder.save(notes, name)


def load(folder: Location, name: str = MANIFEST) -> StoredIndex:
    """Open an index in two requests. Raises `FileNotFoundError` only if there is no manifest."""
    manifest = read_manifest(folder / name)
    try:
        shards, blocks = read_sections(folder / manifest.index_name, manifest.shards, manifest.blocks)
    except DataError:
        if read_manifest(folder / name).index_name == manifest.index_name:
            raise
        return load(folder, name)  # A commit has replaced the index between the two requests.
    return _open(folder, manifest, shards.tobytes(), blocks.copy())  # the copy is aligned


def _signed(checksum: int) -> int:
    return checksum - (checksum >> 63 << 64)


def _sizes(dtype: np.dtype[Any], column: MergedColumn, records: int) -> tuple[int, int]:
    """A column's bytes with a value for every record, and as a sparse column."""
    return records * dtype.itemsize, column.count * sparse_dtype(dtype, records).itemsize


def _append_column(
    spool: IO[bytes], dtype: np.dtype[Any], column: MergedColumn, records: int, may_be_sparse: bool
) -> StoredColumn:
    dense_size, sparse_size = _sizes(dtype, column, records)
    if may_be_sparse and sparse_size < dense_size:
        layout = sparse_dtype(dtype, records)
        parts = (np.rec.fromarrays([entries.row_array(), entries.values], layout) for entries in column)
        return StoredColumn(dtype, _append(spool, map(np.asarray, parts)), sparse=True)
    first = next(filled(column, dtype, records))[:1]
    if all((part == first).all() for part in filled(column, dtype, records)):
        return StoredColumn(dtype, _append(spool, [first]))
    return StoredColumn(dtype, _append(spool, filled(column, dtype, records)))


def _append(spool: IO[bytes], parts: Iterable[Array]) -> Section:
    start, digest = spool.tell(), xxhash.xxh3_64()
    for part in parts:
        data = np.ascontiguousarray(part).view(np.uint8).data
        digest.update(data)
        spool.write(data)
    return Section(start, spool.tell() - start, digest.intdigest())


def _whole(spool: IO[bytes]) -> Section:
    spool.seek(0)
    digest = xxhash.xxh3_64()
    while data := spool.read(1 << 20):
        digest.update(data)
    return Section(0, spool.tell(), digest.intdigest())


def _open(folder: Location, manifest: Manifest, table: bytes, rows: Array) -> StoredIndex:
    file = folder / manifest.index_name
    with reporting_damage(file):
        shards = _shard_table(folder, json.loads(table), manifest.format)
        arrays = dict(zip(_BLOCK_ROWS, rows.view("<i8").reshape(len(_BLOCK_ROWS), -1), strict=True))
        blocks = Blocks(**arrays | {"checksum": arrays["checksum"].view("<u8")})
        _check_blocks(blocks, np.array(shards.sizes, np.int64), manifest)
    fields = formats.class_of(manifest.format).delivered(manifest.fields)
    return StoredIndex(manifest.format, fields, shards, blocks, manifest.fingerprint, file, manifest)


def _shard_table(folder: Location, table: dict[str, Any], format: str) -> ShardTable:
    names, sizes, compressions, stamps, encoded, numbers = columns = [typed(table[key], list) for key in _SHARD_COLUMNS]
    require(len(set(map(len, columns))) == 1, "its lists of shards differ in length")
    require(set(map(type, sizes)) <= {int} and min(sizes, default=0) >= 0, "a shard's size is not a size")
    require(set(compressions) <= {None, "gzip", "zstd"}, "a shard has an unknown compression")
    for name in names:
        if not _RELATIVE.fullmatch(name):
            require(is_absolute(name) and not formats.is_own(format), f"the shard {name!r} lies outside the dataset")
    if "fields" in table:
        distinct = [pair for entry in table["fields"] for pair in fields_from_json([entry]).items()]
        schemas = [dict(map(distinct.__getitem__, schema)) for schema in table["schemas"]]
    else:
        schemas = [fields_from_json(entries) for entries in table["schemas"]]
    notes = [base64.b64decode(text) if text else b"" for text in encoded]
    return ShardTable(folder, names, sizes, compressions, stamps, notes, [schemas[number] for number in numbers])


def _check_blocks(blocks: Blocks, shard_sizes: Ints, manifest: Manifest) -> None:
    def within(values: Ints, low: Any, high: Any) -> bool:
        return bool(((values >= low) & (values <= high)).all())

    require(within(blocks.shard, 0, len(shard_sizes) - 1), "a block has no shard")
    require((np.diff(blocks.shard) >= 0).all(), "its blocks are out of order")
    require(within(blocks.raw_size, 0, MAX_BLOCK), f"a block claims more than {MAX_BLOCK} bytes")
    require(within(blocks.records, 1, blocks.raw_size), "a block claims more records than it can hold, or none")
    require(int(blocks.records.sum()) == manifest.records, f"its blocks do not hold {manifest.records} records")
    require(within(blocks.chain, SEEKABLE, SEEKABLE if formats.is_own(manifest.format) else 2**40), "a block's chain")
    sizes, seekable = shard_sizes[blocks.shard], blocks.chain == SEEKABLE
    require(within(blocks.size, 0, MAX_BLOCK * 2), "a block claims an impossible size")
    require(within(blocks.offset[seekable], 0, (sizes - blocks.size)[seekable]), "a block lies outside its shard")
    same_shard = (np.diff(blocks.shard) == 0) & seekable[1:] & seekable[:-1]
    require((np.diff(blocks.offset) >= blocks.size[:-1])[same_shard].all(), "its blocks overlap")
