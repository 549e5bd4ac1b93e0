"""Makes the tensors of an array field."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from streambatch.collate import gather
from streambatch.collate.batch import Placement
from streambatch.collate.gather import Loose, Ragged
from streambatch.collate.handover import as_array
from streambatch.collate.options import Options
from streambatch.columns import Array, as_tensor


@lru_cache(maxsize=256)
def _working_dtype(held: str | None, wanted: torch.dtype | None) -> tuple[Any, str | None]:
    """The numpy dtype to gather in, and the torch dtype whose bits it holds if numpy has no such dtype."""
    array, exotic = as_array(torch.empty(0, dtype=wanted or getattr(torch, held or "")))
    return (np.dtype(np.float64), None) if exotic and exotic != held else (array.dtype, exotic)


@lru_cache(maxsize=256)
def _fill(value: float, dtype: np.dtype[Any], exotic: str | None) -> Any:
    """The pad value as a numpy scalar, or `None` if the dtype cannot hold it."""
    if exotic:
        return as_array(torch.tensor([value]).to(getattr(torch, exotic)))[0][0]
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (math.isfinite(value) and value == int(value) and low <= value <= high):
            return None
    return dtype.type(value)


def outgrown(cause: str) -> str:
    return (
        f"records have outgrown their packed rows: {cause}; if a transform makes them longer, index the lengths that "
        "it gives with Records(lengths=...)"
    )


Made = Iterator[tuple[Any, Placement | None]]


class Arranger:
    """One array field of consecutive batches, whose records are the `spans` of a column.

    What the batches have in common is worked out once, since for small ones that takes longer than the copying.
    """

    def __init__(
        self, name: str, column: Ragged, spans: list[slice], options: Options, describe: Callable[[int], str]
    ) -> None:
        held = column.tensor and _working_dtype(column.tensor, None)[1]
        self._cast_from = held if held and options.dtype not in (None, getattr(torch, held)) else None
        self.name, self.column, self.options, self.describe = name, column, options, describe
        self.dtype, self.exotic = gather.dtype_of(column), None
        if column.tensor or options.dtype:
            self.dtype, self.exotic = _working_dtype(None if self._cast_from else column.tensor, options.dtype)
        self.spans, self.dimensions = spans, column.shapes.shape[1]

    def varying_axis(self) -> int | None:
        varies = (self.column.shapes != self.column.shapes[0]).any(axis=0)
        return int(varies.argmax()) if varies.any() else None

    def axis(self, axis: int, dimensions: int) -> int:
        if not -dimensions <= axis < dimensions:
            raise ValueError(
                f"axis {axis} does not exist for {self.name!r}, whose records have {self.dimensions} dimension(s); "
                f'give that field its own with Collate(fields={{{self.name!r}: {{"axis": 0}}}})'
            )
        return axis % dimensions

    def scalars(self) -> Made:
        column = self._part(slice(None))
        values = np.array(column.arrays) if isinstance(column, Loose) else column.data[column.starts]
        return ((self._tensor(values[span].astype(self.dtype)), None) for span in self.spans)

    def stacked(self, axis: int, at_least: int) -> Made:
        column, side, multiple = self.column, self.options.pad_side, self.options.pad_to_multiple
        firsts, lengths = [span.start for span in self.spans], column.shapes[:, axis]
        low, high = np.minimum.reduceat(column.shapes, firsts), np.maximum.reduceat(column.shapes, firsts)
        padded = high.copy()
        padded[:, axis] = -(-np.maximum(high[:, axis], at_least) // multiple) * multiple
        fill = self._padding() if (padded != low).any() else self.dtype.type(0)
        # Tuples made one by one: thousands of lists at once would set off the garbage collector.
        bounds = (zip(*sizes.T.tolist(), strict=True) for sizes in (low, high, padded))
        for span, least, most, shape in zip(self.spans, *bounds, strict=True):
            out = gather.stack(self._part(span), least, most, shape, fill, side == "left")
            placement = Placement(side, len(out), shape[axis], lengths[span].tolist())
            yield self._tensor(self._batch_axis_placed(out)), placement

    def concatenated(self, axis: int) -> Made:
        self._check_joinable(axis)
        for span in self.spans:
            part = self._part(span)
            lengths = part.shapes[:, axis].tolist()
            joined = gather.concat(part, axis, self.dtype)
            yield self._tensor(joined), Placement("concat", len(lengths), max(lengths), lengths)

    def packed(self, axis: int, rows: int, width: int) -> Made:
        """Rows are filled in the order of the records, which gives the rows that were planned, or fewer."""
        self._check_joinable(axis)
        fill, left = self._padding(), self.options.pad_side == "left"
        for span in self.spans:
            part = self._part(span)
            lengths = part.shapes[:, axis].tolist()
            joined, edges = gather.concat(part, axis, self.dtype).swapaxes(0, axis), [0, *accumulate(lengths)]
            out, first = np.full((rows, width, *joined.shape[1:]), fill), 0
            starts: list[int] = []
            for row in range(rows):
                last = bisect_right(edges, edges[first] + width) - 1
                used = edges[last] - edges[first]
                column = width - used if left else 0
                out[row, column : column + used] = joined[edges[first] : edges[last]]
                shift = row * width + column - edges[first]
                starts += [edge + shift for edge in edges[first:last]]
                first = last
            if first < len(lengths):
                raise ValueError(outgrown(f"{self.describe(span.start + first)} finds no room in {rows} row(s)"))
            out = np.ascontiguousarray(self._batch_axis_placed(out.swapaxes(1, axis + 1)))
            yield self._tensor(out), Placement("pack", rows, width, lengths, tuple(starts))

    def _part(self, span: slice) -> Ragged:
        """Some of the records. A cast must start from values, so those held as bits become floats first."""
        part = self.column.take(span)
        if not self._cast_from:
            return part
        return Loose.of([as_tensor(array, self._cast_from).float().numpy() for array in part.views()], np.dtype("f4"))

    def _check_joinable(self, axis: int) -> None:
        shapes = self.column.shapes
        firsts = np.repeat([span.start for span in self.spans], [span.stop - span.start for span in self.spans])
        differs = np.delete(shapes != shapes[firsts], axis, 1).any(axis=1) if self.dimensions > 1 else np.zeros(0)
        for row in np.flatnonzero(differs)[:1].tolist():
            first = firsts.item(row)
            raise ValueError(
                f"{self.name!r} cannot be joined along axis {axis}: {self.describe(first)} has shape "
                f"{tuple(shapes[first].tolist())} but {self.describe(row)} has {tuple(shapes[row].tolist())}; "
                'join along the axis that varies, or pad with mode="stack"'
            )

    def _padding(self) -> Any:
        fill = _fill(self.options.pad_value, self.dtype, self.exotic)
        if fill is None:
            raise ValueError(
                f"pad_value={self.options.pad_value} does not fit {self.name!r}, which is {self.dtype}; give it "
                f'another pad_value or a wider dtype, as in Collate(fields={{{self.name!r}: {{"dtype": "int64"}}}})'
            )
        return fill

    def _batch_axis_placed(self, out: Array) -> Array:
        if self.options.axis == 0:
            return out
        return np.ascontiguousarray(np.moveaxis(out, 0, self.axis(self.options.axis, out.ndim)))

    def _tensor(self, array: Array) -> torch.Tensor:
        tensor: torch.Tensor = as_tensor(array, self.exotic) if self.exotic else torch.from_numpy(array)
        return tensor if self.options.dtype is None else tensor.to(self.options.dtype)
