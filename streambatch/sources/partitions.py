"""Partition columns: the folders such as "year=2024" on the way to a file give fields to all of its records."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import xxhash

from streambatch.core.columns import Array, Ints, Objects, Scalars, Table
from streambatch.core.ranges import edges_of, runs_of
from streambatch.core.schema import Field
from streambatch.sources.base import Source
from streambatch.sources.view import View

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")


def partition_columns(folders: Sequence[str]) -> dict[str, Array]:
    """A column for each key on these paths, with a row for each path.

    As in pyarrow, a column of whole numbers is integers and any other is text. "007" is text, since 7 would lose some.
    """
    rows = [dict(name.split("=", 1) for name in folder.split("/") if "=" in name[1:]) for folder in folders]
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row if key):
        texts = [None if (text := row.get(key, _NULL)) == _NULL else unquote(text) for row in rows]
        are_numbers = all(text is None or _WHOLE_NUMBER.fullmatch(text) for text in texts)
        values = [int(text) if are_numbers and text else text for text in texts]
        columns[unquote(key)] = np.array(values, np.int64 if are_numbers and None not in texts else object)
    return columns


class Partitioned(View):
    """Adds columns that have one value for each run of records. The blocks and the fingerprint stay as they are."""

    def __init__(self, base: Source, counts: Ints, columns: Mapping[str, Array], names: Iterable[str] | None) -> None:
        """`counts` has the number of records in each run. `names` are the fields to deliver, if not all."""
        super().__init__(base)
        self._counts, self._edges, self._columns = counts, edges_of(counts), columns
        known = {**base.fields, **{name: _field(column) for name, column in columns.items()}}
        self.fields = {name: known[name] for name in names or known}

    def convert(self, table: Table, ids: Ints) -> Table:
        runs = runs_of(self._edges, ids)
        added: Table = {
            name: (Objects if column.dtype == object else Scalars)(column[runs])
            for name, column in self._columns.items()
            if name in self.fields
        }
        # When only partition columns are wanted, the base still had to be given a field to read.
        return added if len(added) == len(self.fields) else table | added

    def lengths(self, name: str, axis: int = 0) -> Array:
        if name not in self._columns:
            return self.base.lengths(name, axis)
        if axis:
            raise ValueError(f"{name!r} is a partition column, which has no axis {axis}")
        lengths = [len(value.encode()) if isinstance(value, str) else value for value in self._columns[name].tolist()]
        return np.array(lengths, float if None in lengths else np.int64).repeat(self._counts)

    def name_in_base(self, length: str) -> str | None:
        return None if length in self._columns else length

    def values(self, name: str) -> Array:
        if name not in self._columns:
            return self.base.values(name)
        column = self._columns[name]
        field = _field(column)
        if column.dtype == object and (field.kind == "number" or not field.optional):
            column = column.astype(float if field.kind == "number" else str)
        return column.repeat(self._counts)

    def named_ranges(self) -> list[tuple[str, range]]:
        """A file that moves to another partition has other records."""

        def renamed(name: str, ids: range) -> str:
            first, last = runs_of(self._edges, np.array([ids.start, max(ids.start, ids.stop - 1)]))
            values = {key: column[first : last + 1].tolist() for key, column in self._columns.items()}
            return xxhash.xxh3_128_hexdigest(json.dumps([name, values]).encode())

        return [(renamed(name, ids), ids) for name, ids in self.base.named_ranges()]


def _field(column: Array) -> Field:
    values: list[Any] = column.tolist()
    if any(isinstance(value, int) for value in values):
        return Field("number", "int64", optional=None in values)
    return Field("text", optional=None in values)
