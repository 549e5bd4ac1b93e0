"""Cuts the pieces that `Pack` has planned out of whole records, and ends records with `eos`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from streambatch.collate.arrange import Endings, outgrown
from streambatch.collate.options import IGNORED_LABEL, bare_name, holds, torch_dtype
from streambatch.collate.values import Describe
from streambatch.core.columns import Array, Arrays, Ints, Loose, Ragged
from streambatch.core.values import is_tensor, to_numpy
from streambatch.plan.sizes import BatchSize


class Spans(NamedTuple):
    """The part of each record that its piece has, and whether `eos` comes after it."""

    starts: Ints
    sizes: Ints
    ends: Array


class PieceCutter:
    """`measured` is the name of the length field. Other fields that are given to it are as long in every record."""

    def __init__(self, size: BatchSize, measured: str) -> None:
        self.size, self.measured = size, measured
        self.eos = size.packing.eos if size.packing else None

    def spans(self, lengths: Ints, last: Array | None, pieces: Ints, planned: Array, describe: Describe) -> Spans:
        """`last` has each record's last token, if there is an `eos`. One that ends with it already gets no second."""
        if pack := self.size.packing:
            room = planned if pack.cut else pack.piece_number_limits(planned) * pack.length
            for row in np.flatnonzero(lengths > room)[:1].tolist():
                raise ValueError(outgrown(f"{describe(row)} is {lengths[row]:,} long, not {planned[row]:,}"))
        starts, sizes = self.size.piece_spans(lengths, pieces)
        stops = starts + sizes
        ends = (starts <= lengths) & (stops > lengths) & (last is not None and (last != self.eos) | (lengths == 0))
        starts = np.minimum(starts, lengths)
        return Spans(starts, np.minimum(stops, lengths) - starts, ends)

    def columns(
        self,
        columns: Mapping[str, Ragged],
        axes: Mapping[str, int],
        pieces: Ints,
        planned: Array,
        describe: Describe,
    ) -> tuple[dict[str, Ragged], dict[str, Endings]]:
        """The columns of the pieces, and what collating has yet to append to some of them."""
        tokens = columns[self.measured]
        lengths, last = tokens.shapes[:, axes.get(self.measured, 0)], None
        if self.eos is not None:
            self._check_tokens(tokens.shapes.shape[1], tokens.dtype.kind in "iu" or not lengths.any())
            last = _last_values(tokens)
        spans = self.spans(lengths, last, pieces, planned, describe)
        cut, endings = dict(columns), {}
        for name, column in columns.items() if spans.ends.any() or (spans.sizes != lengths).any() else ():
            axis = axes.get(name, 0)
            if type(column) is Arrays and not axis and (last is None or self._can_end_later(column)):
                shapes, inner = column.shapes.copy(), column.shapes[:, 1:].prod(axis=1)
                shapes[:, 0] = spans.sizes
                cut[name] = Arrays(column.data, column.starts + spans.starts * inner, shapes, column.tensor)
                if last is not None:
                    endings[name] = Endings(spans.ends, self._ending(name, _last_values(column)))
            else:
                rows = zip(column.views(), *(numbers.tolist() for numbers in spans), strict=True)
                arrays = [self.value(name, array, axis, *span) for array, *span in rows]
                cut[name] = Loose.of(arrays, column.dtype, column.tensor)
        if last is not None:  # Every batch has the same dtype, whether or not a record ends in it.
            cut = {name: self._wide_enough(name, column) for name, column in cut.items()}
        return cut, endings

    def last_token(self, tokens: Any) -> Array | None:
        """`last` for one record, from the value of its length field."""
        if self.eos is None:
            return None
        last = to_numpy(tokens[-1:])
        self._check_tokens(last.ndim, last.dtype.kind in "iu" or not len(last))
        return last if len(last) else np.zeros(1, np.int64)

    def value(self, name: str, value: Any, axis: int, start: int, size: int, ends: bool) -> Any:
        """The piece of one array, tensor or list."""
        value = np.asarray(value) if axis and isinstance(value, list | tuple) else value
        before = (slice(None),) * axis
        piece = value[(*before, slice(start, start + size))] if axis else value[start : start + size]
        if not ends:
            return piece
        if isinstance(value, list | tuple):
            last = value[-1] if value else 0
            return [*piece, self._ending(name, np.array([last])).item() if self._has_tokens(name) else last]
        if is_tensor(value):
            array = self.value(name, to_numpy(value), axis, start, size, ends)
            tensor = torch.from_numpy(array)
            return tensor.view(value.dtype) if array.itemsize == value.element_size() else tensor
        last = value[(*before, slice(-1, None))]
        if not last.shape[axis]:
            last = np.zeros((*value.shape[:axis], 1, *value.shape[axis + 1 :]), value.dtype)
        return np.concatenate([piece, self._ending(name, last)], axis)

    def _has_tokens(self, name: str) -> bool:
        return name == self.measured or bare_name(name) in ("input_ids", "tokens", "labels")

    def _ending(self, name: str, last: Array) -> Array:
        """What a field has where `eos` is. Masks and the like repeat their last entry, and so do ignored labels."""
        if not self._has_tokens(name):
            return last
        assert self.eos is not None
        last = last if self._fits(last.dtype) else last.astype(np.int64)
        eos = np.full_like(last, self.eos)
        return np.where(last == IGNORED_LABEL, last, eos) if bare_name(name) == "labels" else eos

    def _fits(self, dtype: np.dtype[Any]) -> bool:
        return _fits(self.eos or 0, dtype)

    def _can_end_later(self, column: Arrays) -> bool:
        return column.shapes.shape[1] == 1 and column.tensor in (None, column.dtype.name)

    def _wide_enough(self, name: str, column: Ragged) -> Ragged:
        """The column as int64 if its dtype cannot hold `eos`, as when the tokens are bytes and `eos` is 256."""
        if not self._has_tokens(name) or self._fits(column.dtype):
            return column
        return Loose.of(column.views(), np.dtype(np.int64))

    def _check_tokens(self, dimensions: int, whole: bool) -> None:
        if dimensions != 1 or not whole:
            raise ValueError(
                f"eos={self.eos} needs {self.measured!r} to be a flat array of token ids; name such a field as "
                "length=, or leave eos= out"
            )


@lru_cache(maxsize=64)
def _fits(token: int, dtype: np.dtype[Any]) -> bool:
    return holds(torch_dtype(dtype), np.array([token]))


def _last_values(column: Ragged) -> Array:
    """The last value of each 1-d array, or 0 for an empty one."""
    if isinstance(column, Loose) or not len(column.data):
        return np.array([array[-1] if len(array) else 0 for array in column.views()], column.dtype)
    sizes = column.shapes[:, 0]
    return np.where(sizes > 0, column.data.take(column.starts + sizes - 1, mode="clip"), np.zeros(1, column.dtype))
