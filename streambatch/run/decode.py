"""Decodes what is still encoded in a batch's records, and joins the portions from a mixture's sources."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.core.columns import ABSENT, WHOLE, Arrays, Encoded, Ints, Loose, Ragged, Scalars, owned, to_record
from streambatch.core.errors import DataError
from streambatch.core.ranges import NOTHING, edges_of
from streambatch.core.schema import Field
from streambatch.plan.draw import stable_order
from streambatch.read.prefetch import Portion
from streambatch.sources.subset import Subsets

logger = logging.getLogger("streambatch")

Values = Ragged | Scalars | list[Any]


@dataclass(slots=True)
class Decoded:
    """A batch's readable records. `where` gives their positions in the planned batch; one source may be for all."""

    where: Ints
    ids: Ints
    sources: Ints | int
    columns: dict[str, Values]
    fresh: Collection[str] = ()
    """The fields whose values were decoded just now, and so need no copy."""

    def source_of_each(self) -> Ints:
        return np.full(len(self.ids), self.sources)

    def records(self) -> list[dict[str, Any]]:
        """Records that share no memory with the load."""
        records: list[dict[str, Any]] = [{} for _ in range(len(self.ids))]
        for name, column in self.columns.items():
            fresh = name in self.fresh or isinstance(column, Scalars)
            for record, value in zip(records, _listed(column), strict=True):
                if value is not ABSENT:
                    record[name] = value if fresh else owned(value)
        return records


class Decoder:
    def __init__(self, subsets: Subsets, fields: Mapping[str, Field], skip: bool) -> None:
        self.subsets, self.fields, self.skip = subsets, fields, skip
        self._widen = [
            {name: field.dtype for name, field in fields.items() if field.dtype != own[name].dtype}
            for own in (part.fields for part in subsets.parts)
        ]

    def widens(self, source: int) -> bool:
        return bool(self._widen[source])

    def decode(self, portions: list[Portion]) -> Decoded:
        parts = [part for portion in portions if len((part := self._decode(portion)).ids)]
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return Decoded(NOTHING, NOTHING, NOTHING, {})
        where = np.concatenate([part.where for part in parts])
        order = stable_order(where)
        return Decoded(
            where[order],
            np.concatenate([part.ids for part in parts])[order],
            np.concatenate([part.source_of_each() for part in parts])[order],
            {name: _joined([part.columns[name] for part in parts], order) for name in self.fields},
        )

    def _decode(self, portion: Portion) -> Decoded:
        source, where, ids, table = portion
        columns: dict[str, Values] = {n: c for n, c in table.items() if isinstance(c, Ragged | Scalars)}
        encoded = {name: column for name, column in table.items() if isinstance(column, Encoded)}
        if encoded and len(columns) + len(encoded) == len(self.fields) and WHOLE not in table:
            with suppress(Exception):  # then go record by record, to find the one at fault
                columns = {name: encoded[name].decoded() if name in encoded else columns[name] for name in self.fields}
        if len(columns) < len(self.fields):
            slow = {name: column.values() for name, column in table.items() if name not in columns}
            records = {}
            for row in range(len(ids)):
                try:
                    records[row] = to_record(((name, values[row]) for name, values in slow.items()), copy=False)
                except (ImportError, MemoryError):
                    raise
                except Exception as error:  # decoders for images, audio and the like raise whatever they please
                    self._undecodable(self.subsets.parts[source].describe(ids.item(row)), error)
            if len(records) < len(ids):
                kept = np.array(list(records), np.int64)
                where, ids = where[kept], ids[kept]
                columns = {n: c.take(kept) for n, c in columns.items() if not isinstance(c, list)}
            columns = {
                name: columns[name] if name in columns else [record.get(name, ABSENT) for record in records.values()]
                for name in self.fields
            }
        for name, dtype in self._widen[source].items() if len(ids) else ():
            columns[name] = _cast(columns[name], dtype)
        return Decoded(where, ids, source, columns, self.fields if WHOLE in encoded else encoded)

    def _undecodable(self, record: str, error: Exception) -> None:
        if not self.skip:
            raise DataError(
                f'{record} cannot be decoded: {error}; repair it, or leave such records out with on_error="skip"'
            ) from error
        logger.warning("skipping %s, which cannot be decoded: %s", record, error)


def _listed(column: Values) -> list[Any]:
    return column if isinstance(column, list) else column.values()


def _cast(column: Values, dtype: Any) -> Values:
    if isinstance(column, Scalars):
        return Scalars(column.data.astype(dtype))
    if isinstance(column, Arrays):
        return Arrays(column.flatten().astype(dtype), edges_of(column.sizes())[:-1], column.shapes)
    if isinstance(column, Loose):
        return Loose([array.astype(dtype) for array in column.arrays], column.shapes, np.dtype(dtype))
    return [np.asarray(value).astype(dtype) if hasattr(value, "shape") else value for value in column]


def _joined(columns: list[Values], order: Ints) -> Values:
    scalars = [column.data for column in columns if isinstance(column, Scalars)]
    if len(scalars) == len(columns):
        return Scalars(np.concatenate(scalars)[order])
    arrays = [column for column in columns if isinstance(column, Arrays)]
    if len(arrays) == len(columns) and len({(a.data.dtype, a.shapes.shape[1], a.tensor) for a in arrays}) == 1:
        sizes = np.concatenate([column.sizes() for column in arrays])
        spare = np.empty(sizes.max(), arrays[0].data.dtype)  # lets collating read every row at the longest's width
        data = np.concatenate([*(column.flatten() for column in arrays), spare])
        shapes = np.concatenate([column.shapes for column in arrays])
        return Arrays(data, edges_of(sizes)[:-1], shapes, arrays[0].tensor).take(order)
    values = [value for column in columns for value in _listed(column)]
    return [values[row] for row in order.tolist()]
