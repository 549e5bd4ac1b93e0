"""Saving and loading an index, for shards of any format.

    measurer = Measurer()                        # fed one shard's records or tables
    shard_index = ShardIndex(shard, stamp, blocks, *measurer.finish())
    index = save(folder, format, [shard_index, ...])
    index = load(folder)

An index is two files: one index file named after its content, and the manifest, which is written last.
"""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import IO, Any

import numpy as np
import xxhash

from streambatch.core.errors import DataError
from streambatch.core.schema import settle
from streambatch.index.base import ShardIndex
from streambatch.index.columns import ColumnName, filled
from streambatch.index.manifest import (
    EXTENDED_VERSION,
    MANIFEST,
    VERSION,
    Manifest,
    Paging,
    Section,
    StoredColumn,
    read_manifest,
    records_identity,
    sparse_dtype,
)
from streambatch.index.merge import MergedColumn, Merger
from streambatch.index.pages import PageWriter
from streambatch.index.sections import append_section, checksum_of_rest
from streambatch.index.shard_list import ShardList
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

_FIELD_BYTES = 100
"""About what one field takes in a list of fields."""


class IndexBuilder:
    """Takes shards in order, spilling their blocks and columns to temporary files, and saves them as one index."""

    def __init__(self, folder: Location, format: str) -> None:
        self._folder, self._format = folder, format
        self._merger, self._shards, self._pages = Merger(), ShardList(folder), PageWriter(folder)

    def add(self, one: ShardIndex) -> None:
        given = {ColumnName((name,), "given"): column for name, column in one.given.items()}
        self._merger.add(one.records, one.fields, {**one.columns, **given})
        self._shards.add(one)
        self._pages.add(one)

    def save(self, notes: Mapping[str, Any] | None = None, name: str = MANIFEST) -> StoredIndex:
        records, merged, pages = self._merger.records, self._merger.columns(), self._pages
        fields = {name: settle(field) for name, field in self._merger.fields().items()}
        extended = any(field.path is not None for field in fields.values()) or self._has_sparse_keys(merged.values())
        pages.finish_page()
        fingerprint = xxhash.xxh3_128(records_identity(self._format, fields))
        for part in pages.all_blocks():
            fingerprint.update(part.tobytes())
        with tempfile.SpooledTemporaryFile(1 << 20) as spool:
            shards_at = append_section(spool, [self._shards.to_bytes(extended)])
            blocks_at = append_section(spool, pages.all_blocks())
            columns = {
                column: self._append_column(spool, *kept, extended) if kept else None for column, kept in merged.items()
            }
            paging = Paging(pages.append_pages(spool), self._merger.fields()) if pages.are_needed else None
            size = spool.seek(0, 2)
            spool.seek(0)
            whole = Section(0, size, checksum_of_rest(spool, 1 << 20))
            manifest = Manifest(
                self._format, records, fingerprint.hexdigest(), fields,
                f"streambatch-index-{whole.checksum:016x}.bin", whole, shards_at, blocks_at, columns, notes or {},
                EXTENDED_VERSION if extended else VERSION, paging,
            )  # fmt: skip
            index = StoredIndex.open(self._folder, manifest, spool)
            with index.file.create() as out:
                spool.seek(0)
                shutil.copyfileobj(spool, out, 1 << 20)
        (self._folder / name).write(manifest.to_bytes())
        return index

    def _append_column(
        self, spool: IO[bytes], dtype: np.dtype[Any], column: MergedColumn, may_be_sparse: bool
    ) -> StoredColumn:
        records = self._merger.records
        dense_size, sparse_size = _sizes(dtype, column, records)
        if may_be_sparse and sparse_size < dense_size:
            layout = sparse_dtype(dtype, records)
            parts = (np.rec.fromarrays([entries.row_array(), entries.values], layout) for entries in column)
            return StoredColumn(dtype, append_section(spool, map(np.asarray, parts)), sparse=True)
        first = next(filled(column, dtype, records))[:1]
        if all((part == first).all() for part in filled(column, dtype, records)):
            return StoredColumn(dtype, append_section(spool, [first]))
        stored = StoredColumn(dtype, append_section(spool, filled(column, dtype, records)))
        if self._pages.are_needed and dtype.kind == "u":
            return stored._replace(pages=self._pages.append_summaries(spool, stored))
        return stored

    def _has_sparse_keys(self, columns: Iterable[tuple[np.dtype[Any], MergedColumn] | None]) -> bool:
        """Whether version 1, which has a value for every record and spells out each shard's fields, wastes room."""
        sizes = [_sizes(*kept, self._merger.records) for kept in columns if kept]
        plain = sum(dense for dense, _ in sizes) + _FIELD_BYTES * sum(map(len, self._shards.schemas))
        compact = sum(map(min, sizes)) + _FIELD_BYTES * len(self._shards.fields)
        return plain > 2 * compact + (64 << 10)

    def close(self) -> None:
        self._merger.close()
        self._pages.close()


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
        return StoredIndex.open(folder, manifest)
    except DataError:
        if read_manifest(folder / name).index_name == manifest.index_name:
            raise
        return load(folder, name)  # A commit has replaced the index between the two requests.


def _sizes(dtype: np.dtype[Any], column: MergedColumn, records: int) -> tuple[int, int]:
    """A column's bytes with a value for every record, and as a sparse column."""
    return records * dtype.itemsize, column.count * sparse_dtype(dtype, records).itemsize
