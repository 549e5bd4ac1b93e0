"""Reading WebDataset tars that other programs wrote, with webdataset's field names and decoders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core.columns import ABSENT, KEY, Arrays, Coded, Column, Encoded, Ints, Objects, Scalars, Table
from streambatch.core.errors import DataError
from streambatch.core.ranges import NOTHING
from streambatch.core.schema import Field
from streambatch.formats import codecs
from streambatch.formats.base import FetchedBlocks, Shard
from streambatch.formats.decoding import Decoding
from streambatch.formats.streams import check_counts
from streambatch.formats.tar import Tar, all_members, block_at
from streambatch.formats.tar_columns import encoded, npy_arrays, npy_layout, numbers, scattered
from streambatch.formats.tar_headers import LINKS, SECTOR, Members
from streambatch.formats.tar_links import LinkReader, note_links
from streambatch.formats.tar_records import TarRecords, group, key_column
from streambatch.index.columns import ColumnName, Columns
from streambatch.media import audio

_SIZE = "size"


class ForeignTar(Tar):
    """Gives `Scalars` for integers, `Arrays` for npy members of one layout, and `Encoded` for the rest.

    Integers and arrays that those cannot hold come as `Objects`, in which a member that does not decode stays
    `Coded`, so that it fails only its own record. So does any field that some record lacks, with `ABSENT`.
    """

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._links = LinkReader()

    def parse_members(self, members: Members, fetched: FetchedBlocks) -> Table:
        grouped = group(members, fetched.edges[:-1].tolist())
        check_counts(grouped.members.begins[grouped.bounds()[:-1]], fetched)
        if len(links := _links(grouped)):
            places = [_place_in_shard(fetched, start) for start in grouped.members.starts[links].tolist()]
            grouped.members = self._links.followed(grouped.members, links, places)
        return self._table(grouped)

    def tabulate(self, grouped: TarRecords, shard: Shard, origin: int) -> Table:
        if len(links := _links(grouped)):
            if not shard.notes:
                note_links(shard, all_members(shard))
            places = [(shard, origin + start) for start in grouped.members.starts[links].tolist()]
            grouped = replace(grouped, members=self._links.followed(grouped.members, links, places))
        return self._table(grouped)

    def measurable(self, table: Table) -> Table:
        return {name: _measurable(name, column) for name, column in table.items()}

    def indexed(self, fields: dict[str, Field], columns: Columns) -> tuple[dict[str, Field], Columns]:
        kept = dict(columns)
        for name, field in fields.items():
            kind = codecs.kind(name)
            if kind in ("json", "other") or _has_measures(name):
                fields[name] = Field(kind, optional=field.optional)
            # A field's own length is that of its value: the frames of audio, and the bytes of video.
            if codecs.media_kind(name) == "audio":
                kept[ColumnName((name,), 0)] = columns.get(ColumnName((name, "frames"), "value"))
            elif _has_measures(name) and kind == "bytes":
                kept[ColumnName((name,), 0)] = kept.pop(ColumnName((name, _SIZE), "value"), None)
        return fields, kept

    @classmethod
    def cache_key(cls) -> object:
        return codecs.measured_kinds()

    @classmethod
    def delivered(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        return {name: replace(field, codec=codecs.codec_of(name)) for name, field in fields.items()}

    def _table(self, grouped: TarRecords) -> Table:
        wanted = self.decoding.fields
        table: Table = {KEY: key_column(grouped.keys)} if wanted is not None and KEY in wanted else {}
        codes = {name: code for code, name in enumerate(grouped.fields)}
        for name in self.fields or codes:
            if wanted is not None and name not in wanted:
                continue
            rows = np.flatnonzero(grouped.codes == codes.get(name, -1))
            column = self._column(grouped.members.take(rows), name)
            if len(rows) < len(grouped):
                column = scattered(column, grouped.records[rows], len(grouped), ABSENT)
            table[name] = column
        return table

    def _column(self, members: Members, name: str) -> Column:
        if not self.decoding.decodes(name) or not len(members):
            return encoded(members, bytes)
        column = encoded(members, codecs.decoder(name, unpickle=name in self.decoding.unpickle))
        kind = codecs.kind(name)
        if kind not in ("number", "array") or codecs.is_gzipped(name):
            return column
        field = self.fields.get(name)
        found = _integers(members) if kind == "number" else _arrays(members, field)
        if found is not None:
            return found
        dtype = field.dtype if field and field.kind == "array" else None
        return Objects.of([_decoded_if_sound(value, dtype) for value in column.values()])


def _links(grouped: TarRecords) -> Ints:
    """The rows of the members that are links. Only an empty member can be one, which is quicker to see."""
    members = grouped.members
    return NOTHING if members.sizes.all() else np.flatnonzero(LINKS.take(members.kinds()))


def _place_in_shard(fetched: FetchedBlocks, start: int) -> tuple[Shard, int]:
    """Where a link's empty payload lies. That may be where its block ends, so the block is found by its header."""
    shard, offset, block_start = block_at(fetched, start - SECTOR)
    return shard, offset + start - block_start


def _has_measures(name: str) -> bool:
    kind = codecs.media_kind(name)
    return kind is not None and not (kind == "video" and codecs.is_gzipped(name))


def _measurable(name: str, column: Column) -> Column:
    """Put headers in the place of media, and leave other costly members undecoded."""
    if not isinstance(column, Objects | Encoded):
        return column
    return Objects.of([_measurable_value(name, value) if type(value) is Coded else value for value in column.values()])


def _measurable_value(name: str, value: Coded) -> Any:
    """A member that cannot be decoded counts as null. It fails when it is read, where the user may skip it."""
    try:
        if not _has_measures(name):
            return object() if codecs.kind(name) == "other" else value.decode(value.raw)
        measures, kind = codecs.headers(name, value.raw), codecs.media_kind(name)
        if kind == "audio" and not measures and "audio" in codecs.measured_kinds():
            # Nulls are part of the fingerprint that states hold, so what counts as one here must never change.
            codecs.Decoder(name, audio.check_is_audio, codecs.is_gzipped(name))(value.raw)
        return {**measures, _SIZE: len(value.raw)} if kind == "video" else measures
    except DataError:
        return None


def _integers(members: Members) -> Scalars | None:
    values = numbers(members, np.dtype(np.int64))
    return None if values is None else Scalars(values)


def _arrays(members: Members, field: Field | None) -> Arrays | None:
    layout = npy_layout(members)
    if layout is None or (field and (field.kind != "array" or field.dtype != layout.dtype.name)):
        return None
    arrays, fits = npy_arrays(members, layout)
    return arrays if fits.all() else None


def _decoded_if_sound(coded: Coded, dtype: str | None) -> Any:
    try:
        value = coded.decode(coded.raw)
    except DataError:
        return coded
    return value.astype(dtype, copy=False) if dtype else value
