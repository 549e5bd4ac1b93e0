"""The view whose records are sliding windows over the arrays of another's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streambatch.core.arguments import listed, whole_number
from streambatch.core.columns import Array, Arrays, Column, Ints, Objects, Table
from streambatch.core.errors import DataError, unknown_field
from streambatch.core.ranges import edges_of, ramps
from streambatch.core.schema import Field
from streambatch.sources.base import Source
from streambatch.sources.derived import Derived, decoded_columns
from streambatch.sources.grouped import Grouped
from streambatch.sources.subset import Subset
from streambatch.sources.view import Convert


def windows(series: Subset, field: Any, size: int, stride: int) -> Source:
    """A record every `stride` steps along `field`, with the next `size` steps of it and of the fields like it."""
    size, stride = whole_number("size", size), whole_number("stride", stride)
    axes, lengths = _sliding_fields(series, field)
    counts = np.maximum((lengths - size) // stride + 1, 0)
    if not counts.any():
        raise ValueError(
            f"no record is long enough for a window of {size:,}; the longest has {lengths.max(initial=0):,}"
        )
    fingerprint = f"{series.digest()}/windows {sorted(axes.items())} {size} {stride}"
    source = series.source
    if isinstance(source, Grouped) and axes == {name: 0 for name in source.fields if name != source.key}:
        groups = series.ids(np.repeat(np.arange(len(series)), counts))
        return source.windows(groups, ramps(counts) * stride, size, stride, fingerprint)
    long_enough = np.flatnonzero(counts)
    return _Windows(series.narrowed(long_enough), axes, counts[long_enough], size, stride, fingerprint)


def _sliding_fields(series: Subset, wanted: Any) -> tuple[dict[str, int], Ints]:
    """The fields to cut, each with its axis, and the records' lengths.

    A list names them all. One field takes along those that are as long as it in every record, such as its labels.
    """
    fields = series.fields
    axes: dict[str, int] = dict(
        one if isinstance(one, tuple) else (one, 0) for one in (wanted if isinstance(wanted, list) else [wanted])
    )
    if not axes:
        raise ValueError(f"windows needs a field to slide along, such as one of {listed(fields)}")
    for name in axes:
        if name not in fields:
            raise unknown_field("windows", name, fields)
        if fields[name].kind in ("number", "text", "bytes") or fields[name].shape == ():
            raise ValueError(
                f"{name!r} is one value in each record, and windows slide along arrays; join the rows of a table "
                "first, with records.group(key) for a series per key or records.group() for one series"
            )
    first, *others = axes
    lengths = series.lengths(first, axes[first])
    if lengths.dtype.kind == "f" and np.isnan(lengths).any():
        raise ValueError(
            f"some records have no {first!r}; leave them out with filter(lambda r: r.length({first!r}) >= 0)"
        )
    for name in others:
        if not np.array_equal(series.lengths(name, axes[name]), lengths):
            raise ValueError(f"{name!r} and {first!r} differ in length, so they cannot slide together")
    for name in () if isinstance(wanted, list) else fields.keys() - axes.keys():
        if matching := _axes_of_length(series, name, lengths):
            axes[name] = matching[0]
    return {name: axis % len(fields[name].shape or (None,)) for name, axis in axes.items()}, lengths.astype(np.int64)


def _axes_of_length(series: Subset, name: str, lengths: Array) -> list[int]:
    field = series.fields[name]
    axes = range(len(field.shape or ())) if field.kind == "array" else range(field.kind in ("json", "other"))
    try:
        return [axis for axis in axes if np.array_equal(series.lengths(name, axis), lengths)]
    except DataError:
        raise
    except ValueError:  # It has no length.
        return []


class _Windows(Derived):
    """Series i of `rows` gives `counts[i]` windows. Nothing is stored per window, since there may be very many."""

    def __init__(self, rows: Subset, axes: Mapping[str, int], counts: Ints, size: int, stride: int, name: str) -> None:
        super().__init__(rows)
        self.axes, self.edges, self.size, self.stride, self.fingerprint = axes, edges_of(counts), size, stride, name
        self.fields = {n: self._cut_field(field, axes[n]) if n in axes else field for n, field in rows.fields.items()}
        base = rows.source.blocks
        blocks = base.holding(rows.ids(np.arange(len(rows))))
        sizes = (base.sizes / base.counts)[blocks]
        # Windows of plain arrays share their series' memory. Others, such as those of decoded audio, are copies.
        if self.random_access or any(axis or rows.fields[n].kind != "array" for n, axis in axes.items()):
            sizes = sizes + counts * size * np.maximum(sizes / ((counts - 1) * stride + size), 4)
        self.blocks = self.block_map(blocks, counts, sizes)

    def _cut_field(self, field: Field, axis: int) -> Field:
        return (
            replace(field, shape=(*field.shape[:axis], self.size, *field.shape[axis + 1 :])) if field.shape else field
        )

    def _locate(self, ids: Ints) -> tuple[Ints, Ints]:
        """The position of each window's series, and where in that series it starts."""
        series = np.searchsorted(self.edges, ids, "right") - 1
        return series, (ids - self.edges[series]) * self.stride

    def made_from(self, ids: Ints) -> tuple[Ints, Convert]:
        series, offsets = self._locate(ids)
        distinct, rows = np.unique(series, return_inverse=True)
        return distinct, partial(self._records, rows, offsets)

    def _records(self, rows: Ints, offsets: Ints, table: Table) -> Table:
        columns = {name: column.take(rows) for name, column in decoded_columns(table, self.rows.fields).items()}
        return columns | {name: self._cut(name, columns[name], axis, offsets) for name, axis in self.axes.items()}

    def _cut(self, name: str, column: Column, axis: int, offsets: Ints) -> Column:
        if isinstance(column, Arrays) and axis == 0 and (offsets + self.size <= column.shapes[:, 0]).all():
            shapes = column.shapes.copy()
            shapes[:, 0] = self.size
            return replace(column, starts=column.starts + offsets * shapes[:, 1:].prod(axis=1), shapes=shapes)
        values = []
        for value, start in zip(column.values(), offsets.tolist(), strict=True):
            part = slice(start, start + self.size)
            values.append(np.asanyarray(value)[(slice(None),) * axis + (part,)] if axis else value[part])
            if (values[-1].shape[axis] if axis else len(values[-1])) < self.size:
                raise DataError(
                    f"a record's {name!r} is shorter than its indexed length, so a window would be cut short"
                )
        return Objects.of(values)

    def lengths(self, name: str, axis: int = 0) -> Array:
        dimensions = len(self.fields[name].shape or (None,)) if name in self.axes else 1
        if name in self.axes and self.axes[name] in (axis, axis + dimensions):
            return np.full(len(self), self.size)
        if any(name.startswith(f"{field}.") for field in self.axes):
            raise ValueError(f"{name!r} describes a whole record, and not a window; use it before windows")
        return np.repeat(self.rows.lengths(name, axis), np.diff(self.edges))

    def values(self, name: str) -> Array:
        return np.repeat(self.rows.values(name), np.diff(self.edges))

    def describe(self, record_id: int) -> str:
        series, offset = self._locate(np.array([record_id]))
        return f"the window at {offset.item():,} of {self.rows.describe(self.rows.ids(series).item())}"
