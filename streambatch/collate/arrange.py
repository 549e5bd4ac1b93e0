"""Makes the tensors of an array field."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from streambatch.collate import gather
from streambatch.collate.batch import Placement, each_slice
from streambatch.collate.gather import Extents
from streambatch.collate.options import Options, can_pad, holds, misfit, torch_dtype
from streambatch.core.columns import Array, Arrays, Ints, Loose, Ragged, as_tensor
from streambatch.core.ranges import NOTHING, edges_of
from streambatch.core.values import classify, to_numpy


@lru_cache(maxsize=256)
def _working_dtype(held: str | None, wanted: torch.dtype | None) -> tuple[Any, str | None]:
    """The numpy dtype to gather in, and the torch dtype whose bits it holds if numpy has no such dtype."""
    field, empty = classify(torch.empty(0, dtype=wanted or getattr(torch, held or ""), device="cpu"))
    array, exotic = to_numpy(empty), None if field.tensor == field.dtype else field.tensor
    return (np.dtype(np.float32), None) if exotic and exotic != held else (array.dtype, exotic)


@lru_cache(maxsize=256)
def _fill(value: float, dtype: np.dtype[Any], exotic: str | None) -> Any:
    """The pad value as a numpy scalar, or `None` if the dtype cannot hold it."""
    if exotic:
        return to_numpy(torch.tensor([value], device="cpu").to(getattr(torch, exotic)))[0]
    return dtype.type(value) if can_pad(torch_dtype(dtype), value) else None


INDEX_MADE_LENGTHS = (
    "to plan by the lengths that the transform gives, have it make a field whose name is not stored (records.rename "
    "frees a name) and pass that as length=, or index them with Records(lengths=...)"
)


def outgrown(cause: str) -> str:
    return f"records have outgrown their packed rows: {cause}; {INDEX_MADE_LENGTHS}"


def checked_axis(name: str, option: str, axis: int, dimensions: int) -> int:
    """The axis, counted from the front."""
    if not -dimensions <= axis < dimensions:
        raise ValueError(
            f"{option} {axis} does not exist for {name!r}, which has {dimensions} dimension(s); "
            f'give that field its own with Collate(fields={{{name!r}: {{"{option}": 0}}}})'
        )
    return axis % dimensions


ValuesAndPlacements = tuple[Iterable[Any], Iterable[Placement] | None]
"""A field's value in each batch and, for arrays, how its records lie there."""


class Endings(NamedTuple):
    """One more value for each packed record for which `where` is true. Appending them first would take a copy."""

    where: Array
    values: Array


@lru_cache(maxsize=64)
def unpadded(rows: int, width: int) -> Placement:
    return Placement("right", rows, width, rows * width, np.full(rows, width, np.int64).tobytes())


class Arranger:
    """One array field of consecutive batches, whose records are the `batch_slices` of a column.

    What the batches have in common is worked out once, since for small ones that takes longer than the copying.
    Dtypes that numpy lacks, such as bfloat16, are called exotic here, and are copied as unsigned integers.
    """

    def __init__(
        self, name: str, column: Ragged, batch_slices: list[slice], options: Options, describe: Callable[[int], str]
    ) -> None:
        held = column.tensor and _working_dtype(column.tensor, None)[1]
        self._cast_from = held if held and options.dtype not in (None, getattr(torch, held)) else None
        self.name, self.column, self.options, self.describe = name, column, options, describe
        self.dtype, self.exotic = column.dtype, None
        if column.tensor or options.dtype:
            self.dtype, self.exotic = _working_dtype(None if self._cast_from else column.tensor, options.dtype)
        self.batch_slices, self.dimensions = batch_slices, column.shapes.shape[1]
        self._firsts = np.array([batch_slice.start for batch_slice in batch_slices])
        if column.dtype.kind == "c" and options.dtype and not options.dtype.is_complex:
            raise ValueError(f"{name!r} is complex, and cannot be cast to {options.dtype}; convert it in a transform")

    def scalars(self) -> ValuesAndPlacements:
        column = self._part(slice(None))
        values = np.array(column.arrays, column.dtype) if isinstance(column, Loose) else column.data[column.starts]
        return self._tensors(values[batch_slice].astype(self.dtype) for batch_slice in self.batch_slices), None

    def stacked(self, axis: int, at_least: int) -> ValuesAndPlacements:
        shapes, side, multiple = self.column.shapes, self.options.pad_side, self.options.pad_to_multiple
        low, high = np.minimum.reduceat(shapes, self._firsts), np.maximum.reduceat(shapes, self._firsts)
        padded = high.copy()
        padded[:, axis] = -(-np.maximum(high[:, axis], at_least) // multiple) * multiple
        fill = self._padding() if (padded != low).any() else self.dtype.type(0)
        extents, left = Extents(low, high, padded), side == "left"
        arrays: Iterator[Array]
        if self._cast_from:
            parts = (
                (self._part(batch_slice), Extents(*(e[n : n + 1] for e in extents)))
                for n, batch_slice in enumerate(self.batch_slices)
            )
            arrays = (next(gather.stacks(part, [slice(None)], mine, fill, left)) for part, mine in parts)
        else:
            arrays = gather.stacks(self.column, self.batch_slices, extents, fill, left)
        placements = self._placements(side, shapes[:, axis], self._counts(), padded[:, axis].tolist())
        placed = map(self._batch_axis_placed, arrays) if self.options.axis else arrays
        return self._tensors(placed), placements

    def concatenated(self, axis: int) -> ValuesAndPlacements:
        self._check_joinable(axis)
        arrays = (gather.concat(self._part(batch_slice), axis, self.dtype) for batch_slice in self.batch_slices)
        widths = np.maximum.reduceat(self.column.shapes[:, axis], self._firsts).tolist()
        placements = self._placements("concat", self.column.shapes[:, axis], self._counts(), widths)
        return self._tensors(arrays), placements

    def packed(self, axis: int, rows: int, width: int, endings: Endings | None = None) -> ValuesAndPlacements:
        self._check_joinable(axis)
        lengths = self.column.shapes[:, axis] + (endings.where if endings else 0)
        fill, starts = self._padding(), self._starts_in_rows(lengths, rows, width)
        ended = np.flatnonzero(endings.where) if endings else NOTHING
        if endings and self.options.dtype and not holds(self.options.dtype, endings.values):
            raise ValueError(f"eos does not fit {self.name!r} as {self.options.dtype}; give it a wider dtype")
        last_positions, last_values = (starts + lengths - 1)[ended], endings.values[ended] if endings else NOTHING

        def pack(batch_slice: slice) -> Array:
            out = gather.scatter(self._part(batch_slice), axis, starts[batch_slice], rows * width, fill)
            if endings:
                mine = slice(*ended.searchsorted((batch_slice.start, batch_slice.stop)).tolist())
                out[last_positions[mine]] = last_values[mine]
            out = out.reshape(rows, width, *out.shape[1:]).swapaxes(1, axis + 1)
            return np.ascontiguousarray(self._batch_axis_placed(out))

        placements = self._placements(
            "pack", lengths, repeat(rows), repeat(width), each_slice(starts, self.batch_slices)
        )
        return self._tensors(map(pack, self.batch_slices)), placements

    def _starts_in_rows(self, lengths: Ints, rows: int, width: int) -> Ints:
        """Rows are filled in the order of the records, which gives the rows that were planned, or fewer."""
        before, stops = edges_of(lengths), np.array([batch_slice.stop for batch_slice in self.batch_slices])
        bounds = np.empty((len(stops), rows + 1), np.int64)
        bounds[:, 0] = self._firsts
        for row in range(rows):
            bounds[:, row + 1] = np.minimum(before.searchsorted(before[bounds[:, row]] + width, "right") - 1, stops)
        for record in bounds[bounds[:, -1] < stops, -1][:1].tolist():
            raise ValueError(outgrown(f"{self.describe(record)} finds no room in {rows} row(s)"))
        origins = before[bounds[:, 1:]] - width if self.options.pad_side == "left" else before[bounds[:, :-1]]
        shifts = np.arange(rows) * width - origins
        starts: Ints = before[:-1] + shifts.repeat(np.diff(bounds).ravel())
        return starts

    def _counts(self) -> list[int]:
        return [batch_slice.stop - batch_slice.start for batch_slice in self.batch_slices]

    def _placements(
        self,
        mode: str,
        lengths: Ints,
        rows: Iterable[int],
        widths: Iterable[int],
        starts: Iterable[bytes] = repeat(b""),
    ) -> Iterator[Placement]:
        totals = np.add.reduceat(lengths, self._firsts).tolist()
        columns = zip(repeat(mode), rows, widths, totals, each_slice(lengths, self.batch_slices), starts)
        return map(tuple.__new__, repeat(Placement), columns)  # `Placement._make`, without Python for each

    def _part(self, batch_slice: slice) -> Ragged:
        """Some of the records. A cast must start from values, so those held as bits become floats first."""
        part = self.column.take(batch_slice)
        if not self._cast_from:
            return part
        return Loose.of([as_tensor(array, self._cast_from).float().numpy() for array in part.views()], np.dtype("f4"))

    def _check_joinable(self, axis: int) -> None:
        shapes = self.column.shapes
        firsts = self._firsts.repeat(self._counts())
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
            raise ValueError(misfit(self.name, torch_dtype(self.dtype), self.options.pad_value))
        return fill

    def _batch_axis_placed(self, out: Array) -> Array:
        if self.options.axis == 0:
            return out
        return np.ascontiguousarray(np.moveaxis(out, 0, checked_axis(self.name, "axis", self.options.axis, out.ndim)))

    def _tensors(self, arrays: Iterator[Array]) -> Iterator[torch.Tensor]:
        exotic, dtype = self.exotic, self.options.dtype
        if dtype is not None and self._may_overflow(dtype):
            arrays = self._without_overflow(arrays)
        tensors = (as_tensor(array, exotic) for array in arrays) if exotic else map(torch.from_numpy, arrays)
        return tensors if dtype is None else (tensor.to(dtype) for tensor in tensors)

    def _may_overflow(self, dtype: torch.dtype) -> bool:
        is_exotic = self._cast_from or dtype.itemsize != self.dtype.itemsize
        return bool(is_exotic) or not np.can_cast(self.column.dtype, self.dtype)

    def _without_overflow(self, arrays: Iterator[Array]) -> Iterator[Array]:
        """Check each batch's values before they are cast."""
        dtype = self.options.dtype
        for batch_slice in self.batch_slices:
            part = self._part(batch_slice)
            if not (isinstance(part, Arrays) and holds(dtype, part.flatten())):
                for row, array in enumerate(part.views(), batch_slice.start):
                    if not holds(dtype, array):
                        raise ValueError(
                            f"casting {self.name!r} to {dtype} would overflow: {self.describe(row)} has values from "
                            f"{array.min()} to {array.max()}; give that field a dtype that holds them, or keep its own "
                            f'with Collate(fields={{{self.name!r}: {{"dtype": None}}}})'
                        )
            yield next(arrays)
