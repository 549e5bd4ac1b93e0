"""Answering `lengths(name, axis)` and `values(name)` from the columns of an index, wherever those are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import Array, Table
from streambatch.core.schema import Field, settle
from streambatch.index.columns import NO_TEXT, SHORT_TEXT, ColumnName, as_array, is_later_axis, narrowest
from streambatch.index.measure import Measurer


class ColumnLookup:
    """`dtypes` has every column, with None for one that was not kept, and `column` fetches one of the others."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        records: int,
        dtypes: Mapping[ColumnName, np.dtype[Any] | None],
        column: Callable[[ColumnName], Array],
    ) -> None:
        self.fields, self._records, self._column = fields, records, column
        self._dtypes = {name: dtype for name, dtype in dtypes.items() if name.path[0] in fields or name.of == "given"}

    @classmethod
    def of(cls, tables: Iterable[Table]) -> Self:
        """Measure records that have no index, and keep the columns in memory. The result can be pickled."""
        measurer = Measurer()
        for table in tables:
            measurer.add_table(table)
        merger = measurer.merged()
        columns, dtypes = {}, {}
        for name, kept in merger.columns().items():
            dtypes[name] = kept[0] if kept else None
            if kept:
                columns[name] = as_array(kept[1], kept[0], merger.records)
                columns[name].flags.writeable = False
        fields = {name: settle(field) for name, field in merger.fields().items()}
        return cls(fields, merger.records, dtypes, columns.__getitem__)

    def lengths(self, name: str, axis: int = 0) -> Array:
        column = self._length_column(name, axis)
        if (size := self._set_size(name, column)) is not None:
            data = np.full(self._records, size, narrowest(0, size))
        else:
            data = self._column(column)
        if self._mixes_numbers_and_text(column, data):
            raise ValueError(
                f"{name!r} is a number in some records and text in others, such as record "
                f"{np.isnan(data).argmin()}, so it has no one length; write all as numbers or null, or give a "
                "function in Records(lengths=...)"
            )
        return np.where(np.isnan(self.lengths(name)), np.nan, data) if self._hides_missing(name, column) else data

    def plain_lengths(self, name: str, axis: int = 0) -> ColumnName | int | None:
        """The length that all records have, or the column of whole numbers that `lengths` would give just as it is."""
        column = self._length_column(name, axis)
        if (size := self._set_size(name, column)) is not None:
            return size
        return column if np.dtype(self._dtypes[column]).kind == "u" and not self._hides_missing(name, column) else None

    def _set_size(self, name: str, column: ColumnName) -> int | None:
        field = self.fields.get(name)
        return (
            field.shape[column.of]
            if isinstance(column.of, int) and field and field.shape and not field.optional
            else None
        )

    def _hides_missing(self, name: str, column: ColumnName) -> bool:
        """Whether the column has 0 for records that lack the field."""
        return is_later_axis(column) and name in self.fields and self.fields[name].optional

    def values(self, name: str) -> Array:
        """Numbers come as bool, int64 or floats. A missing number is NaN, and missing text is None."""
        column = self._find(name, "given") or self._find(name, "value")
        if column is None:
            names = self.value_names()
            raise ValueError(
                f"the index has no values of {name!r}: it keeps numbers, bools and short text, here "
                f"{listed(names) or 'none'}{suggestion(name, names)}"
            )
        data, field = self._column(column), self.fields.get(name)
        if data.dtype.kind == "S":
            return _text(data)
        if data.dtype.kind in "ui":
            return data if int(data.max()) >= 2**63 else data.astype(np.int64)
        narrow = field and column.of == "value" and field.dtype in ("float16", "float32")
        return data.astype(field.dtype) if field and narrow else data

    def length_names(self) -> list[str]:
        """The names that have a length, though perhaps not in every record."""
        return self._names((0, "value", "given"), "uf")

    def value_names(self) -> list[str]:
        return self._names(("value", "given"), "buifS")

    def _names(self, of: tuple[int | str, ...], kinds: str) -> list[str]:
        found = (name for name, dtype in self._dtypes.items() if dtype is not None and dtype.kind in kinds)
        return list(dict.fromkeys(".".join(name.path) for name in found if name.of in of))

    def _find(self, name: str, of: int | str) -> ColumnName | None:
        """The kept column of a dotted name. A field that has dots in its name goes before keys inside another."""
        found = [column for column in self._dtypes if column.of == of and ".".join(column.path) == name]
        column = min(found, key=lambda column: len(column.path), default=None)
        if column is None or (name in self.fields and len(column.path) > 1):
            return None
        return None if self._dtypes[column] is None else column

    def _length_column(self, name: str, axis: int) -> ColumnName:
        field, given = self.fields.get(name), self._find(name, "given")
        axes = len(field.shape) if field and field.shape and not given else 1
        from_end = axes if field and field.kind != "json" else 0
        column = given or self._find(name, axis % axes) or self._find(name, "value")
        dtype = self._dtypes[column] if column else None
        if column is None or dtype is None or dtype.kind not in "uif":
            known = field or any(".".join(other.path) == name for other in self._dtypes)
            problem = f"{name!r} has no length" if known else f"there is no field {name!r}"
            names = self.length_names()
            raise ValueError(
                f"{problem}; the lengths in the index are {listed(names) or 'none'}, and the fields are "
                f"{listed(self.fields)}{'' if known else suggestion(name, names)}"
            )
        if not -from_end <= axis < axes:
            raise ValueError(f"{name!r} has no axis {axis}; choose one from 0 to {axes - 1}")
        return column

    def _mixes_numbers_and_text(self, column: ColumnName, sizes: Array) -> bool:
        """Short text loses its column of values only if there are numbers among it, and those have no sizes."""
        lost = self._dtypes.get(ColumnName(column.path, "value"), True) is None
        if not (lost and column.of == 0 and self.fields[column.path[0]].kind == "json"):
            return False
        return bool(np.isnan(sizes).any() and not (sizes > SHORT_TEXT).any())


def _text(data: Array) -> Array:
    if data.view(np.uint8).max() < 128:
        return data.astype(str)
    distinct, codes = np.unique(data, return_inverse=True)
    texts = [None if raw == NO_TEXT else raw.decode("utf-8", "surrogatepass") for raw in distinct.tolist()]
    return np.array(texts, object if None in texts else str)[codes]
