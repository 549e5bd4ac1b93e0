"""Reading WebDataset tars that other programs wrote, with webdataset's field names and decoders."""

from typing import Any

import numpy as np

from streambatch.core.columns import ABSENT, KEY, Arrays, Coded, Column, Objects, Scalars, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats import codecs
from streambatch.formats.base import Pieces
from streambatch.formats.streams import check_counts
from streambatch.formats.tar import Tar
from streambatch.formats.tar_columns import encoded, npy_arrays, npy_layout, numbers, scattered
from streambatch.formats.tar_headers import Members
from streambatch.formats.tar_records import Grouped, group, key_column


class ForeignTar(Tar):
    """Gives `Scalars` for integers, `Arrays` for npy members of one layout, and `Encoded` for the rest.

    Integers and arrays that those cannot hold come as `Objects`, in which a member that does not decode stays
    `Coded`, so that it fails only its own record. So does any field that some record lacks, with `ABSENT`.
    """

    def parse_members(self, members: Members, pieces: Pieces) -> Table:
        grouped = group(members, pieces.edges[:-1].tolist())
        check_counts(grouped.members.begins[grouped.bounds()[:-1]], pieces)
        return self.tabulate(grouped)

    def tabulate(self, grouped: Grouped) -> Table:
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
        if not self.decoding.decode or not len(members):
            return encoded(members, bytes)
        column, kind = encoded(members, codecs.decoder(name, name in self.decoding.unpickle)), codecs.kind(name)
        if kind not in ("number", "array") or codecs.is_gzipped(name):
            return column
        field = self.fields.get(name)
        found = _integers(members) if kind == "number" else _arrays(members, field)
        if found is not None:
            return found
        dtype = field.dtype if field and field.kind == "array" else None
        return Objects.of([_decoded_if_sound(value, dtype) for value in column.values()])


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
