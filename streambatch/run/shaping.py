"""Holds a batch to the shape that was planned for it: its budget, its bucket's width, its packed rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.collate.arrange import outgrown
from streambatch.collate.collate import Guide
from streambatch.collate.values import Prepared
from streambatch.core.columns import Array, Ints, Loose, Ragged
from streambatch.core.schema import Field
from streambatch.plan.catalog import Catalog
from streambatch.plan.packing import PIECE_SHIFT, PLACE_MASK
from streambatch.plan.rules import Measure, Rules
from streambatch.plan.sizes import Pack, TokenBudget
from streambatch.sources.subset import Subsets

Describe = Callable[[int], str]


def length_of(value: Any, axis: int) -> float | None:
    shape = np.shape(value) if isinstance(value, list | tuple) and axis else getattr(value, "shape", None)
    if shape:
        return int(shape[axis]) if -len(shape) <= axis < len(shape) else None
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass"))
    if isinstance(value, bytes | list | tuple):
        return len(value)
    return float(value) if isinstance(value, int | float) or shape is not None else None


class Shaper:
    def __init__(
        self, subsets: Subsets, fields: Mapping[str, Field], rules: Rules, catalog: Catalog, transformed: bool
    ) -> None:
        self.rules, self.catalog = rules, catalog
        self.pack = rules.size if isinstance(rules.size, Pack) else None
        shapes = {name: field.shape for name, field in fields.items() if field.kind == "array" and field.shape}
        varying = {name: shape.index(None) for name, shape in shapes.items() if None in shape}
        named = {measure.field: measure.axis for measure in rules.measures}
        self._guide = Guide(axes=named if transformed else varying | named, usual_axes=varying)

        # Within one batch, an unrelated field may match the length field by chance. The index knows better.
        self._unlike: dict[str, set[str]] = {}
        for measure, shared in zip(rules.measures, catalog.shared_lengths, strict=True):
            unlike = self._unlike[measure.field] = set()
            for name in shapes.keys() - named.keys() if self.pack or rules.pad_to_bucket else ():
                known = not (transformed and name in varying)
                if known and not np.array_equal(subsets.lengths(name, varying.get(name, 0)), shared.array):
                    unlike.add(name)

    def check_budget(
        self, records: Sequence[Mapping[str, Any]], before: list[list[Any]], planned: list[Array], describe: Describe
    ) -> None:
        """Refuse transformed records that no longer fit. `before` has their lengths before the transform."""
        budget = self.rules.size
        if not isinstance(budget, TokenBudget) or not budget.strict:
            return
        for measure, old, lengths in zip(self.rules.measures, before, planned, strict=True):
            actual = lengths.astype(np.float64)
            for row, record in enumerate(records):
                value = record.get(measure.field)
                # Text or a number is the length only if the index measured it that way, not with a user's function.
                if old[row] == actual[row] or not isinstance(value, str | bytes | int | float):
                    new = length_of(value, measure.axis)
                    actual[row] = actual[row] if new is None else new
            costs = self.rules.cost(measure, actual)
            total = math.fsum(costs) if measure.concat else costs.max() * len(costs)
            alone = len(records) == 1 and budget.oversize == "alone"
            if total > budget.limit(measure.field) and not alone and (actual > lengths).any():
                row = int(np.argmax(actual - lengths))
                raise ValueError(
                    f"the transform made {measure.field!r} of {describe(row)} {actual[row]:,.10g} long instead of "
                    f"{lengths[row]:,}, which takes its batch to {total:,.10g}, above {budget}; index the lengths "
                    "that the transform gives with Records(lengths=...), or pass strict=False"
                )

    def guided(
        self, columns: dict[str, Prepared], places: Ints, describe: Describe
    ) -> tuple[dict[str, Prepared], Guide]:
        """The columns to collate, cut to their pieces if records were split, and how to collate them."""
        guide = Guide(describe, self._guide.axes, self._guide.usual_axes)
        if not (self.pack or self.rules.pad_to_bucket):
            return columns, guide
        arrays = {n: c for n, c in columns.items() if isinstance(c, Ragged) and c.shapes.shape[1]}
        for measure in self.rules.measures:
            if measure.field not in arrays:
                raise _not_an_array(measure)
            lengths = arrays[measure.field].shapes[:, measure.axis]
            alike = self._alike(measure, {name: column.shapes for name, column in arrays.items()})
            guide.axes = {**guide.axes, **alike}
            if self.pack is None:
                width = int(self.rules.padded(replace(measure, multiple=1), lengths.max(keepdims=True)).item())
                guide.widths = {**guide.widths, **dict.fromkeys(alike, width)}
                continue
            starts, sizes = self._spans(self.pack, lengths, places, describe)
            if (sizes != lengths).any():
                columns = columns | {name: _cut(arrays[name], axis, starts, sizes) for name, axis in alike.items()}
            guide.packed, guide.pack = list(alike), self.pack
        return columns, guide

    def pieces(self, records: list[dict[str, Any]], places: Ints, describe: Describe) -> list[dict[str, Any]]:
        """The records for a user's collate function, cut to their pieces if they were split."""
        if self.pack is None or self.pack.oversize != "split":
            return records
        measure, shapes = self.rules.measures[0], [_shapes(record, self._guide.axes) for record in records]
        if not all(measure.field in known for known in shapes):
            raise _not_an_array(measure)
        lengths = np.array([known[measure.field][0, measure.axis] for known in shapes])
        spans = self._spans(self.pack, lengths, places, describe)
        for record, known, start, size in zip(records, shapes, *spans, strict=True):
            for name, axis in self._alike(measure, known).items():
                record[name] = _piece(record[name], axis, slice(start, start + size))
        return records

    def _alike(self, measure: Measure, shapes: Mapping[str, Ints]) -> dict[str, int]:
        """The fields that are as long as the measured one in every record, each with that axis."""
        lengths, alike = shapes[measure.field][:, measure.axis], {}
        others = self._unlike[measure.field] | {other.field for other in self.rules.measures if other is not measure}
        for name, shape in shapes.items():
            axes = [self._guide.axes[name] % shape.shape[1]] if name in self._guide.axes else range(shape.shape[1])
            matching = [axis for axis in axes if name == measure.field or np.array_equal(shape[:, axis], lengths)]
            if matching and name not in others:
                alike[name] = matching[0]
        return alike

    def _spans(self, pack: Pack, lengths: Ints, places: Ints, describe: Describe) -> tuple[Ints, Ints]:
        """Where each record's piece starts, and its length."""
        planned = self.catalog.lengths(places & PLACE_MASK)[0].astype(np.int64)
        room = np.maximum(-(-planned // pack.length), 1) * pack.length
        if (lengths > room).any():
            row = int(np.argmax(lengths > room))
            raise ValueError(outgrown(f"{describe(row)} is {lengths[row]:,} long, not {planned[row]:,}"))
        starts = (places >> PIECE_SHIFT) * pack.length
        return starts, np.minimum(np.maximum(lengths - starts, 0), pack.length)


def _not_an_array(measure: Measure) -> ValueError:
    return ValueError(
        f"Pack and pad_to_bucket need the length field {measure.field!r} to be an array in the batch; "
        "name an array field, or have a transform make one of that name"
    )


def _shapes(record: Mapping[str, Any], axes: Mapping[str, int]) -> dict[str, Ints]:
    """The `[1, ndim]` shapes of a record's arrays. A list counts as having one axis, unless another is measured."""
    shapes = {
        name: (np.shape(v) if axes.get(name) else (len(v),)) if isinstance(v, list | tuple) else getattr(v, "shape", ())
        for name, v in record.items()
    }
    return {name: np.array([shape]) for name, shape in shapes.items() if shape}


def _piece(value: Any, axis: int, span: slice) -> Any:
    if not axis:
        return value[span]
    return (np.asarray(value) if isinstance(value, list | tuple) else value)[(slice(None),) * axis + (span,)]


def _cut(column: Ragged, axis: int, starts: Ints, sizes: Ints) -> Loose:
    spans = zip(column.views(), starts.tolist(), sizes.tolist(), strict=True)
    arrays = [_piece(array, axis, slice(start, start + size)) for array, start, size in spans]
    return Loose.of(arrays, column.dtype, column.tensor)
