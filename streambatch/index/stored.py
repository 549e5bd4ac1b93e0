"""An index as it is read from its manifest and index file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, overload

import numpy as np
from numpy.typing import NDArray

from streambatch.core.arguments import listed, suggestion
from streambatch.core.checksum import checksum
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.schema import Field, MergedFields
from streambatch.formats.base import Shard
from streambatch.index.manifest import Manifest, Section, reporting_damage, require
from streambatch.index.measure import SHORT_TEXT
from streambatch.index.merge import NO_TEXT, Measure, narrowest
from streambatch.index.model import Index
from streambatch.storage import Location

_REQUEST = 96 << 20
"""Few requests for the largest index, yet a remote store's copy of a reply stays small beside it."""


@dataclass(frozen=True)
class ShardTable(Sequence[Shard]):
    """The shards, made when asked for. A name is relative to `folder` unless it is an absolute path or a URL."""

    folder: Location
    names: list[str]
    sizes: list[int]
    compressions: list[Literal["gzip", "zstd"] | None]
    stamps: list[str]
    notes: list[bytes]
    drafts: list[dict[str, Field]]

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
        measure = self._length_measure(name, axis)
        field = self.fields.get(name) if isinstance(measure.of, int) else None
        if field and field.shape and not field.optional and (size := field.shape[int(measure.of)]) is not None:
            data = np.full(self.manifest.records, size, narrowest(0, size))
        else:
            data = self.column(measure)
        if self._mixes_numbers_and_text(measure, data):
            raise ValueError(
                f"{name!r} is a number in some records and text in others, such as record "
                f"{np.isnan(data).argmin()}, so it has no one length; write all as numbers or null, or give a "
                "function in Records(lengths=...)"
            )
        if field and field.optional and measure.of != 0:
            return np.where(np.isnan(self.lengths(name)), np.nan, data)
        return data

    def values(self, name: str) -> Array:
        """Numbers come as bool, int64 or floats. A missing number is NaN, and missing text is None."""
        measure = self._find(name, "given") or self._find(name, "value")
        if measure is None:
            names = self.value_names()
            raise ValueError(
                f"the index has no values of {name!r}: it keeps numbers, bools and short text, here "
                f"{listed(names) or 'none'}{suggestion(name, names)}"
            )
        data, field = self.column(measure), self.fields.get(name)
        if data.dtype.kind == "S":
            return _text(data)
        if data.dtype.kind in "ui":
            return data if int(data.max()) >= 2**63 else data.astype(np.int64)
        narrow = field and measure.of == "value" and field.dtype in ("float16", "float32")
        return data.astype(field.dtype) if field and narrow else data

    def provisional_fields(self) -> dict[str, Field]:
        """The fields before they were settled, for merging with those of more records."""
        return MergedFields(self.shards.drafts[shard] for shard in np.unique(self.blocks.shard).tolist()).fields()

    def length_names(self) -> list[str]:
        """The names that have a length, though perhaps not in every record."""
        found = (m for m, stored in self.manifest.columns.items() if stored and stored[0].kind in "uf")
        return list(dict.fromkeys(".".join(m.path) for m in found if m.of in (0, "value", "given")))

    def value_names(self) -> list[str]:
        found = (m for m, stored in self.manifest.columns.items() if stored and m.of in ("value", "given"))
        return list(dict.fromkeys(".".join(measure.path) for measure in found))

    def column(self, measure: Measure) -> Array:
        """Fetch one column as it is stored."""
        stored = self.manifest.columns[measure]
        assert stored is not None
        try:
            data = read_sections(self.file, stored[1])[0].view(stored[0])
        except DataError:
            from streambatch.index.appended import column_after_append  # It imports this module.

            if (later := column_after_append(self, measure)) is None:
                raise
            return later
        return data if len(data) == self.manifest.records else data.repeat(self.manifest.records)

    def _find(self, name: str, of: int | str) -> Measure | None:
        """The kept column of a dotted name. A field that has dots in its name goes before keys inside another."""
        found = [m for m in self.manifest.columns if m.of == of and ".".join(m.path) == name]
        measure = min(found, key=lambda measure: len(measure.path), default=None)
        if measure is None or (name in self.fields and len(measure.path) > 1):
            return None
        return measure if self.manifest.columns[measure] else None

    def _length_measure(self, name: str, axis: int) -> Measure:
        field, given = self.fields.get(name), self._find(name, "given")
        axes = len(field.shape) if field and field.shape and not given else 1
        from_end = axes if field and field.kind != "json" else 0
        measure = given or self._find(name, axis % axes) or self._find(name, "value")
        stored = measure and self.manifest.columns[measure]
        if not (measure and stored and stored[0].kind in "uif"):
            known = field or any(".".join(m.path) == name for m in self.manifest.columns)
            problem = f"{name!r} has no length" if known else f"there is no field {name!r}"
            raise ValueError(problem + self._choices() + ("" if known else suggestion(name, self.length_names())))
        if not -from_end <= axis < axes:
            raise ValueError(f"{name!r} has no axis {axis}; choose one from 0 to {axes - 1}")
        return measure

    def _mixes_numbers_and_text(self, measure: Measure, sizes: Array) -> bool:
        """Short text has its values kept unless there are numbers among it, which have no sizes."""
        lost = self.manifest.columns.get(Measure(measure.path, "value"), True) is None
        if not (lost and measure.of == 0 and self.fields[measure.path[0]].kind == "json"):
            return False
        return bool(np.isnan(sizes).any() and not (sizes > SHORT_TEXT).any())

    def _choices(self) -> str:
        lengths = listed(self.length_names()) or "none"
        return f"; the lengths in the index are {lengths}, and the fields are {listed(self.fields)}"


def _text(data: Array) -> Array:
    if data.view(np.uint8).max() < 128:
        return data.astype(str)
    distinct, codes = np.unique(data, return_inverse=True)
    texts = [None if raw == NO_TEXT else raw.decode("utf-8", "surrogatepass") for raw in distinct.tolist()]
    return np.array(texts, object if None in texts else str)[codes]


def read_sections(file: Location, *sections: Section) -> list[NDArray[np.uint8]]:
    """Fetch neighbouring parts of an index file together, and check each.

    Nothing big is allocated until the file has proved to be that long.
    """
    first, end = min(one.offset for one in sections), max(one.offset + one.size for one in sections)
    try:
        if end - first > _REQUEST:
            file.read(end - 1, end)
        data = np.empty(end - first, np.uint8)
        for start in range(0, len(data), _REQUEST):
            file.read_into(data[start : start + _REQUEST].data, first + start)
    except FileNotFoundError:
        raise DataError(
            f"the index {file} is missing; if the dataset was replaced open it again, else restore the file"
        ) from None
    parts = [data[one.offset - first :][: one.size] for one in sections]
    with reporting_damage(file):
        for (offset, size, expected), part in zip(sections, parts, strict=True):
            require(checksum(part.data) == expected, f"the checksum of bytes {offset} to {offset + size} is wrong")
    return parts
