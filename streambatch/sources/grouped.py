"""The view in which the rows that share a key are one record of arrays."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import ABSENT, Array, Arrays, Column, Ints, Objects, Scalars, Table
from streambatch.core.errors import DataError, unknown_field
from streambatch.core.ranges import changes, edges_of, expand
from streambatch.core.schema import EXACT, Field
from streambatch.core.values import to_numpy
from streambatch.plan.draw import stable_order
from streambatch.sources.derived import Derived, decoded_columns
from streambatch.sources.splitting import group_numbers
from streambatch.sources.subset import Subset
from streambatch.sources.view import Convert

_BLOCKS_TOGETHER = 4
"""A block's last group usually ends in the next block, which is then read twice. Joining blocks makes that rarer."""


class Grouped(Derived):
    """Record i is the `counts[i]` rows from position `starts[i]`. Without a key, all rows are one record."""

    def __init__(self, rows: Subset, key: str | None) -> None:
        if not isinstance(key, str | None):
            raise TypeError(f"group takes the name of one field, such as {next(iter(rows.fields))!r}, not {key!r}")
        if key is not None and key not in rows.fields:
            raise unknown_field("group", key, rows.fields)
        rows, edges = _groups(rows, key)
        super().__init__(rows)
        self.key = key
        self.fields = {name: field if name == key else _grouped_field(field) for name, field in rows.fields.items()}
        self.fingerprint = f"{rows.digest()}/group {key}"
        self._set_records(edges[:-1], np.diff(edges), np.diff(edges))

    def _set_records(self, starts: Ints, counts: Ints, new_rows: Ints) -> None:
        """`new_rows` has, for each record, how many of its rows it does not share with the record before it."""
        self.starts, self.counts = starts, counts
        base = self.rows.source.blocks
        first_blocks = base.holding(self.rows.ids(starts))
        sizes = new_rows * (base.sizes / base.counts)[first_blocks]
        joined = first_blocks // _BLOCKS_TOGETHER * _BLOCKS_TOGETHER
        in_no_chain = (base.chains[first_blocks] < 0) & (base.chains[joined] < 0)
        self.blocks = self.block_map(np.where(in_no_chain, joined, first_blocks), np.ones_like(starts), sizes)

    def windows(self, groups: Ints, offsets: Ints, size: int, stride: int, fingerprint: str) -> Self:
        """Windows of groups are runs of rows too, so they can be read without the rest of their groups."""
        view = copy.copy(self)
        view.fingerprint = fingerprint
        view.fields = {
            name: replace(field, shape=(size, *field.shape[1:])) if field.shape and name != self.key else field
            for name, field in self.fields.items()
        }
        new_rows = size if self.random_access else min(size, stride)
        view._set_records(self.starts[groups] + offsets, np.full(len(groups), size), np.full(len(groups), new_rows))
        return view

    def made_from(self, ids: Ints) -> tuple[Ints, Convert]:
        starts, counts = self.starts[ids], self.counts[ids]
        # Where a record overlaps the one before it, the rows that they share are read and held once.
        stops, shared = starts + counts, np.zeros_like(counts)
        follows = (starts[1:] >= starts[:-1]) & (stops[1:] >= stops[:-1])
        shared[1:] = np.maximum(stops[:-1] - starts[1:], 0) * follows
        firsts = edges_of(counts - shared)[:-1] - shared
        return expand(starts + shared, counts - shared), partial(self._records, firsts, counts)

    def _records(self, firsts: Ints, counts: Ints, table: Table) -> Table:
        return {
            name: column.take(firsts)
            if name == self.key
            else _joined_rows(name, self.fields[name], column, firsts, counts)
            for name, column in decoded_columns(table, self.rows.fields).items()
        }

    def lengths(self, name: str, axis: int = 0) -> Array:
        if name == self.key:
            return self.rows.lengths(name, axis)[self.starts]
        if name not in self.fields:
            raise ValueError(
                f"there is no field {name!r}; the fields are {listed(self.fields)}{suggestion(name, self.fields)}"
            )
        shape = self.fields[name].shape or (None,)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{name!r} has no axis {axis}; choose one from 0 to {len(shape) - 1}")
        return np.full(len(self), shape[axis]) if axis % len(shape) else self.counts

    def values(self, name: str) -> Array:
        """The key, or any other value that is the same in all rows of each record."""
        values = self.rows.values(name)
        is_known = values == values  # A missing number is NaN, which differs even from itself.
        run = np.cumsum(np.append(False, (values[1:] != values[:-1]) & (is_known[1:] | is_known[:-1])))
        if (differs := run[self.starts] != run[self.starts + self.counts - 1]).any():
            raise ValueError(
                f"{name!r} differs between the rows of {self.describe(int(differs.argmax()))}; use it before group"
            )
        return values[self.starts]

    def describe(self, record_id: int) -> str:
        first = self.rows.ids(self.starts[record_id : record_id + 1]).item()
        return f"the {self.counts[record_id]:,} row(s) from {self.rows.describe(first)}"


def _groups(rows: Subset, key: str | None) -> tuple[Subset, Ints]:
    """The rows with each group's together, and the edges of the groups."""
    if not len(rows):
        raise ValueError("there are no records to group; check the slice, split or filter")
    if key is None:
        return rows, np.array([0, len(rows)])
    try:
        keys = rows.values(key)
    except ValueError as error:
        if type(error) is not ValueError or rows.source.random_access:
            raise
        raise ValueError(f"{error}; to group by long text or by times, pass the table as a DataFrame") from None
    groups = group_numbers(keys, repr(key))
    if (returns := groups[1:] < groups[:-1]).any():
        if not rows.source.random_access:
            position = int(returns.argmax()) + 1
            raise ValueError(
                f"the rows with {key}={keys[position : position + 1].tolist()[0]!r} are not next to each other: they "
                f"start again at {rows.describe(rows.ids(np.array([position])).item())}; sort the data by {key!r}, or "
                "pass it as a DataFrame, whose rows may be in any order"
            )
        order = stable_order(groups)
        rows, groups = rows.narrowed(order), groups[order]
    return rows, changes(groups)


def _grouped_field(row: Field) -> Field:
    """Numbers and arrays of one shape are stacked, and anything else makes a list."""
    if row.kind == "number" or row.shape == ():
        dtype = "float64" if row.optional else row.dtype  # to have NaN for a missing number
        return Field("array", dtype, (None,), None if row.optional else row.tensor, path=row.path)
    if row.shape and None not in row.shape and not row.optional:
        return replace(row, shape=(None, *row.shape))
    return Field("json" if row.kind in ("text", "json") else "other", path=row.path)


def _joined_rows(name: str, field: Field, column: Column, firsts: Ints, counts: Ints) -> Column:
    """For each record, one value made of `counts` rows of the column, from `firsts`."""
    if field.kind != "array":
        values = [None if value is ABSENT else value for value in column.values()]
        return Objects.of([values[first : first + count] for first, count in zip(firsts, counts, strict=True)])
    stacked = _stacked(name, column)
    if field.dtype and np.can_cast(stacked.dtype, field.dtype):
        stacked = stacked.astype(field.dtype, copy=False)
    shapes = np.column_stack([counts, np.tile(stacked.shape[1:], (len(counts), 1))]).astype(np.int64)
    return Arrays(stacked.ravel(), firsts * (stacked.size // len(stacked)), shapes, field.tensor)


def _stacked(name: str, column: Column) -> Array:
    if isinstance(column, Scalars):
        return column.data
    if isinstance(column, Arrays) and (column.shapes == column.shapes[0]).all():
        return column.flatten().reshape(len(column), *column.shapes[0])
    values: list[Any] = [np.nan if value is None or value is ABSENT else value for value in column.values()]
    if any(type(value) is int and abs(value) > EXACT for value in values):
        raise DataError(f"{name!r} has missing values among ints too large for floats; fill them in or leave it out")
    if len(shapes := {np.shape(value) for value in values}) > 1:
        raise DataError(
            f"the rows of {name!r} have the shapes {listed(shapes, 3)}, so they cannot be stacked in a group"
        )
    return np.stack([to_numpy(value) for value in values])
