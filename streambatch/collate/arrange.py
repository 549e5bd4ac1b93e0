"""Makes one tensor of an array field's records."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from streambatch.collate import gather
from streambatch.collate.batch import Placement
from streambatch.collate.gather import Loose, Ragged
from streambatch.collate.handover import as_array
from streambatch.collate.options import Options
from streambatch.columns import Array, Ints, as_tensor
from streambatch.plan.ranges import edges_of


@lru_cache(maxsize=256)
def _working_dtype(stored: np.dtype[Any], held: str | None, wanted: torch.dtype | None) -> tuple[Any, str | None]:
    """The numpy dtype to gather in, and the torch dtype whose bits it holds if numpy has no such dtype."""
    if wanted is None and held is None:
        return stored, None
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


class Arranger:
    """One field of one batch. Its lengths are along `axis`: the one given, else the first that varies, else 0."""

    def __init__(self, name: str, column: Ragged, options: Options, describe: Callable[[int], str]) -> None:
        held = _working_dtype(gather.dtype_of(column), column.tensor, None)[1]
        if held and options.dtype not in (None, getattr(torch, held)):  # a cast must start from values, not bits
            arrays = [as_tensor(array, held).float().numpy() for array in column.views()]
            column = Loose.of(arrays, np.dtype(np.float32))
        self.name, self.column, self.options, self.describe = name, column, options, describe
        self.dtype, self.exotic = _working_dtype(gather.dtype_of(column), column.tensor, options.dtype)
        # For a batch's worth of numbers, Python is quicker than numpy, and does not hand the GIL over.
        self._sizes: list[list[int]] = column.shapes.T.tolist()
        self.low, self.high = list(map(min, self._sizes)), list(map(max, self._sizes))

    def varying_axis(self) -> int | None:
        return next((axis for axis, low in enumerate(self.low) if low != self.high[axis]), None)

    def axis(self, axis: int, dimensions: int) -> int:
        if not -dimensions <= axis < dimensions:
            raise ValueError(
                f"axis {axis} does not exist for {self.name!r}, whose records have {len(self.low)} dimension(s); "
                f'give that field its own with Collate(fields={{{self.name!r}: {{"axis": 0}}}})'
            )
        return axis % dimensions

    def scalars(self) -> torch.Tensor:
        if isinstance(self.column, Loose):
            return self._tensor(np.array(self.column.arrays, self.dtype))
        return self._tensor(self.column.data[self.column.starts].astype(self.dtype, copy=False))

    def stacked(self, axis: int, at_least: int) -> tuple[torch.Tensor, Placement]:
        shape, multiple = self.high.copy(), self.options.pad_to_multiple
        shape[axis] = -(-max(shape[axis], at_least) // multiple) * multiple
        fill = self._padding() if shape != self.low else self.dtype.type(0)
        out = gather.stack(self.column, self.low, self.high, shape, fill, self.options.pad_side == "left")
        return self._tensor(self._batch_axis_placed(out)), Placement(
            self.options.pad_side, len(self.column), shape[axis], sum(self._sizes[axis])
        )

    def concatenated(self, axis: int) -> tuple[torch.Tensor, Placement]:
        return self._tensor(self._joined(axis)), Placement(
            "concat", len(self.column), self.high[axis], sum(self._sizes[axis])
        )

    def packed(self, axis: int, per_row: Ints, rows: int, width: int) -> tuple[torch.Tensor, Placement]:
        joined = self._joined(axis).swapaxes(0, axis)
        out = np.full((rows, width, *joined.shape[1:]), self._padding())
        starts = edges_of(self.column.shapes[:, axis])
        edges = starts[edges_of(per_row)]
        used = np.diff(edges)
        first = width - used if self.options.pad_side == "left" else np.zeros_like(used)
        for row, (start, size, column) in enumerate(zip(edges.tolist(), used.tolist(), first.tolist(), strict=False)):
            out[row, column : column + size] = joined[start : start + size]
        starts = starts[:-1] + np.repeat(np.arange(len(used)) * width + first - edges[:-1], per_row)
        out = np.ascontiguousarray(self._batch_axis_placed(out.swapaxes(1, axis + 1)))
        return self._tensor(out), Placement("pack", rows, width, edges.item(-1), tuple(starts.tolist()))

    def _joined(self, axis: int) -> Array:
        for other in range(len(self.low)):
            if other != axis and self.low[other] != self.high[other]:
                shapes = self.column.shapes
                row = int(np.argmax(shapes[:, other] != shapes[0, other]))
                raise ValueError(
                    f"{self.name!r} cannot be joined along axis {axis}: {self.describe(0)} has shape "
                    f"{tuple(shapes[0].tolist())} but {self.describe(row)} has {tuple(shapes[row].tolist())}; "
                    'join along the axis that varies, or pad with mode="stack"'
                )
        return gather.concat(self.column, axis, self.dtype)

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
        return tensor if self.options.dtype in (None, tensor.dtype) else tensor.to(self.options.dtype)
