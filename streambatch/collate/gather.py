"""Copies many arrays into one: padded side by side, or joined end to end."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streambatch.core import memory
from streambatch.core.columns import Array, Arrays, Ints, Loose, Ragged
from streambatch.core.ranges import edges_of, expand

_COPY_SINGLY = 16_384
_STEPS = np.arange(_COPY_SINGLY)
_BYTES_PER_GAP = 128
"""A batch has little padding if it has at least so many bytes for each element of that."""
_MANY_BATCHES = 8

Shape: TypeAlias = tuple[int, ...]


class Extents(NamedTuple):
    """`[batches, ndim]` each: the least and the greatest size on each axis in a batch, and the size to pad to."""

    low: Ints
    high: Ints
    padded: Ints


def stacks(column: Ragged, batch_slices: list[slice], extents: Extents, fill: Any, left: bool) -> Iterator[Array]:
    """For each of these consecutive spans, an array `[records, *padded]` in the dtype of `fill`."""

    def stack(number: int) -> Array:
        low, high, shape = (tuple(sizes[number].tolist()) for sizes in extents)
        return _stack(column, batch_slices[number], low, high, shape, fill, left)

    if isinstance(column, Arrays) and len(batch_slices) > _MANY_BATCHES:
        return _many_stacks(column, batch_slices, extents, fill, left, stack)
    return map(stack, range(len(batch_slices)))


def _many_stacks(
    column: Arrays, batch_slices: list[slice], extents: Extents, fill: Any, left: bool, stack: Callable[[int], Array]
) -> Iterator[Array]:
    """Does `_overread` for small batches with little padding, deciding for all at once. `stack` makes the others."""
    data, item, (low, _, padded) = column.data, column.data.itemsize, extents
    firsts = np.array([batch_slice.start for batch_slice in batch_slices])
    counts, widths = np.diff(firsts, append=batch_slices[-1].stop), padded.prod(axis=1)
    widest = min(int(widths.max()), _COPY_SINGLY // item, len(data))
    missing = widths.repeat(counts) - column.sizes()
    starts, padding = column.starts - missing if left else column.starts, np.add.reduceat(missing, firsts)
    is_quick = (widths > 0) & (widths <= widest) & (padding * _BYTES_PER_GAP <= counts * widths * item)
    is_quick &= (low[:, 1:] == padded[:, 1:]).all(axis=1)
    is_quick &= (np.minimum.reduceat(starts, firsts) >= 0) & (np.maximum.reduceat(starts, firsts) <= len(data) - widest)

    # The gaps are the elements of each batch that are read from beyond its records, and then become padding.
    short = np.flatnonzero(is_quick.repeat(counts) & (missing > 0))
    owners = firsts.searchsorted(short, "right") - 1
    rows, width = short - firsts[owners], widths[owners]
    gaps = expand(rows * width if left else (rows + 1) * width - missing[short], missing[short])
    gap_edges = pairwise(edges_of(padding * is_quick).tolist())

    every_row, is_flat, dtype = _every_row(data, widest), padded.shape[1] == 1, fill.dtype
    batches = zip(batch_slices, (widths * is_quick).tolist(), gap_edges, strict=True)
    for number, (batch_slice, size, (first_gap, end_gap)) in enumerate(batches):
        if not size:
            yield stack(number)
            continue
        out = every_row[starts[batch_slice], :size].astype(dtype, copy=False)
        if first_gap < end_gap:
            out.put(gaps[first_gap:end_gap], fill)
        yield out if is_flat else out.reshape(len(out), *padded[number].tolist())


def _stack(column: Ragged, batch_slice: slice, low: Shape, high: Shape, shape: Shape, fill: Any, left: bool) -> Array:
    by_first_axis = low[1:] == shape[1:]
    out = _overread(column, batch_slice, high, left) if by_first_axis and isinstance(column, Arrays) else None
    if out is None:
        part = column.take(batch_slice)
        out = None if left else _padded_where_it_lies(part, shape, fill)
        return _row_by_row(part, low, shape, fill, left) if out is None else out
    out, width = out.astype(fill.dtype, copy=False), high[0]
    if low[0] < width and left:
        out[:, : width - low[0]][_STEPS[: width - low[0]] < width - column.shapes[batch_slice, :1]] = fill
    elif low[0] < width:
        out[:, low[0] :][_STEPS[low[0] : width] >= column.shapes[batch_slice, :1]] = fill
    if width < shape[0]:
        out, narrow = np.full((len(out), *shape), fill), out
        out[:, slice(shape[0] - width, None) if left else slice(width)] = narrow
    return out


def _overread(column: Arrays, batch_slice: slice, high: Shape, left: bool) -> Array | None:
    """One gather that reads every record at the longest one's size, if that is small and stays inside the memory."""
    data, starts, size = column.data, column.starts[batch_slice], math.prod(high)
    if not 0 < size * data.itemsize <= _COPY_SINGLY or size > len(data):
        return None
    if left and (starts := starts - size + column.take(batch_slice).sizes()).min() < 0:
        return None
    try:
        rows = _every_row(data, size)[starts]
    except IndexError:
        return None
    return rows if len(high) == 1 else rows.reshape(len(starts), *high)


def _every_row(data: Array, size: int) -> Array:
    """A view with a row of `size` elements from every start.

    Numpy lets go of the GIL for a gather of such rows, which is when the reading threads get their turn.
    """
    return np.ndarray((len(data) - size + 1, size), data.dtype, data, 0, (data.itemsize, data.itemsize))


def _padded_where_it_lies(column: Ragged, shape: Shape, fill: Any) -> Array | None:
    """The batch that these records were read into, if it has the shape and dtype that are wanted."""
    if not (isinstance(column, Loose) and column.batches and column.batches[0] is column.batches[-1]):
        return None
    out = column.batches[0]
    if out.shape != (len(column), *shape) or out.dtype != fill.dtype:
        return None
    for row, length in enumerate(column.shapes[:, 0].tolist()):
        out[row, length:] = fill
    return out


def _row_by_row(column: Ragged, low: Shape, shape: Shape, fill: Any, left: bool) -> Array:
    rows, width = len(column), math.prod(shape)
    out = np.ndarray((rows, *shape), fill.dtype, memory.borrow(rows * width * fill.itemsize))
    if low[1:] != shape[1:]:
        out.fill(fill)
        for row, array in zip(out, column.views(), strict=True):
            row[tuple(slice(n - k, n) if left else slice(k) for k, n in zip(array.shape, shape, strict=True))] = array
        return out
    # One call copies all, because Python runs slowly once a large copy has emptied the processor's caches.
    arrays, padding = column.flat_views(), np.full(width - math.prod(low), fill)
    parts = arrays * 2
    parts[left::2], parts[1 - left :: 2] = arrays, [padding[: width - len(array)] for array in arrays]
    np.concatenate(parts, out=out.reshape(-1), casting="unsafe")
    return out


def concat(column: Ragged, axis: int, dtype: np.dtype[Any]) -> Array:
    """Join arrays along `axis`, on which alone they differ."""
    if not (isinstance(column, Arrays) and axis == 0):
        return np.concatenate(column.views(), axis, dtype=dtype, casting="unsafe")
    return column.flatten().astype(dtype, copy=False).reshape(column.shapes[:, 0].sum(), *column.shapes[0, 1:])


def scatter(column: Ragged, axis: int, starts: Ints, size: int, fill: Any) -> Array:
    """Lay arrays at `starts` along a first axis of this size, which stands for their `axis`, with `fill` between."""
    inner = column.shapes[0].tolist()
    inner[axis] = inner[0]
    out = np.full((size, *inner[1:]), fill)
    if not (isinstance(column, Arrays) and axis == 0 and column.dtype == out.dtype and out.size):
        for start, array in zip(starts.tolist(), column.views(), strict=True):
            out[start : start + array.shape[axis]] = array.swapaxes(0, axis)
        return out
    # Slices of a memoryview take a third of the time of numpy's.
    source, target, item = column.data.view(np.uint8).data, out.reshape(-1).view(np.uint8).data, out.itemsize
    columns = column.starts * item, starts * out.strides[0], column.sizes() * item
    for begin, start, count in zip(*(numbers.tolist() for numbers in columns), strict=True):
        target[start : start + count] = source[begin : begin + count]
    return out
