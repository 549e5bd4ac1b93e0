"""An index as it is read from its manifest and index file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, MergedFields
from streambatch.formats.base import Shard
from streambatch.index.columns import ROWS_AT_ONCE, ColumnName, Entries, as_array, without_missing
from streambatch.index.lookup import ColumnLookup
from streambatch.index.manifest import Manifest, Section, StoredColumn, reporting_damage, require, sparse_dtype
from streambatch.index.model import Index
from streambatch.storage import Location

_STREAMED_REQUEST = 4 << 20
_REQUEST = 96 << 20
"""The most bytes that are asked for at once. A remote store holds a copy of each reply, so this bounds memory."""


@dataclass(frozen=True)
class ShardTable(Sequence[Shard]):
    """The shards, made when asked for. A name is relative to `folder` unless it is an absolute path or a URL."""

    folder: Location
    names: list[str]
    sizes: list[int]
    compressions: list[Literal["gzip", "zstd"] | None]
    stamps: list[str]
    notes: list[bytes]
    fields: list[dict[str, Field]]
    """Each shard's provisional fields. Shards that are alike share one dict."""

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

    def _location(self, number: int) -> Location:
        name = self.names[number]
        return Location(name, self.folder.storage_options) if is_absolute(name) else self.folder / name


def is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name


@dataclass(frozen=True, eq=False)
class StoredIndex(Index):
    """`file` is the index file. `manifest.index` has its size and checksum, and `manifest.notes` what `save` got."""

    shards: ShardTable
    file: Location
    manifest: Manifest

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.lookup().lengths(name, axis)

    def values(self, name: str) -> Array:
        return self.lookup().values(name)

    def lookup(self) -> ColumnLookup:
        dtypes = {name: stored.dtype if stored else None for name, stored in self.manifest.columns.items()}
        return ColumnLookup(self.fields, self.manifest.records, dtypes, self.column)

    def provisional_fields(self) -> dict[str, Field]:
        """The fields before they were settled, for merging with those of more records."""
        with_records = (self.shards.fields[shard] for shard in np.unique(self.blocks.shard).tolist())
        return MergedFields({id(fields): fields for fields in with_records}.values()).fields()

    def column(self, name: ColumnName) -> Array:
        """Fetch one column, with a value for every record."""
        stored, records = self._stored(name), self.manifest.records
        try:
            if stored.sparse:
                return as_array(self.entries(name), stored.dtype, records)
            data = read_sections(self.file, stored.section)[0].view(stored.dtype)
        except DataError:
            from streambatch.index.appended import column_after_append  # It imports this module.

            if (later := column_after_append(self, name)) is None:
                raise
            return later
        return data if len(data) == records else data.repeat(records)

    def entries(self, name: ColumnName) -> Iterator[Entries]:
        """Go through the values that a column has, in bounded memory. Damage may be reported only at the end."""
        stored, records, done = self._stored(name), self.manifest.records, 0
        dtype = sparse_dtype(stored.dtype, records) if stored.sparse else stored.dtype
        parts = _streamed(self.file, stored.section, dtype)
        if not stored.sparse and stored.section.size == dtype.itemsize:
            (value,) = parts
            parts = (value.repeat(min(ROWS_AT_ONCE, records - start)) for start in range(0, records, ROWS_AT_ONCE))
        for part in parts:
            if stored.sparse:
                rows = part["row"].astype(np.int64)
                with reporting_damage(self.file):
                    require((np.diff(rows, prepend=done - 1, append=records) > 0).all(), "a column is out of order")
                entries = Entries(rows, part["value"])
            else:
                entries = Entries(range(done, done + len(part)), part)
            done = int(entries.rows[-1]) + 1
            if len((present := without_missing(name, entries)).values):
                yield present

    def _stored(self, name: ColumnName) -> StoredColumn:
        stored = self.manifest.columns[name]
        assert stored is not None
        return stored


def _streamed(file: Location, section: Section, dtype: np.dtype[Any]) -> Iterator[Array]:
    digest, end = xxhash.xxh3_64(), section.offset + section.size
    step = _STREAMED_REQUEST // dtype.itemsize * dtype.itemsize
    for start in range(section.offset, end, step):
        data = _read(file, start, min(start + step, end))
        digest.update(data.data)
        if start + step >= end:
            _check(file, section, digest.intdigest())
        values = data.view(dtype)
        yield from (values[first : first + ROWS_AT_ONCE] for first in range(0, len(values), ROWS_AT_ONCE))


def read_sections(file: Location, *sections: Section) -> list[NDArray[np.uint8]]:
    """Fetch neighbouring parts of an index file together, and check each."""
    first = min(section.offset for section in sections)
    data = _read(file, first, max(section.offset + section.size for section in sections))
    parts = [data[section.offset - first :][: section.size] for section in sections]
    for section, part in zip(sections, parts, strict=True):
        _check(file, section, checksum(part.data))
    return parts


def _read(file: Location, first: int, end: int) -> NDArray[np.uint8]:
    try:
        if end - first > _REQUEST:  # Allocate nothing big until the file has proved to be that long.
            file.read(end - 1, end)
        data = np.empty(end - first, np.uint8)
        for start in range(0, len(data), _REQUEST):
            file.read_into(data[start : start + _REQUEST].data, first + start)
    except FileNotFoundError:
        raise DataError(
            f"the index {file} is missing; if the dataset was replaced open it again, else restore the file"
        ) from None
    return data


def _check(file: Location, section: Section, found: int) -> None:
    with reporting_damage(file):
        end = section.offset + section.size
        require(found == section.checksum, f"the checksum of bytes {section.offset} to {end} is wrong")
