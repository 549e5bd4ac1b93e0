"""The padded arrays of a load's batches, made before the records so that those can be read into them."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import is_
from typing import Self

import numpy as np

from streambatch.core import memory
from streambatch.core.columns import Array, Ints, Loose, Table
from streambatch.core.schema import Field
from streambatch.formats.targets import Targets
from streambatch.plan.settings import LengthField
from streambatch.read.load import Load


class BatchMemory:
    """For the field `name`. `lengths` has each record's first axis, and `widths` what each batch pads that to."""

    def __init__(self, name: str, field: Field, lengths: Ints, widths: Ints, batch_slices: list[slice]) -> None:
        self._name, self._dtype = name, np.dtype(field.dtype)
        self._other_axes = [size or 0 for size in (field.shape or ())[1:]]
        self._lengths, self._widths, self._batch_slices = lengths, widths, batch_slices
        self._sizes = lengths * math.prod(self._other_axes) * self._dtype.itemsize
        # For each record, its batch's array and its own part of that.
        self._batches: list[Array] = []
        self._arrays: list[Array] = []
        self._lock = threading.Lock()

    @classmethod
    def of(cls, load: Load, fields: Mapping[str, Field], length_fields: Sequence[LengthField]) -> Self | None:
        """For the first length field, if its lengths tell its arrays' shapes and the batches have little padding."""
        # More batches than there are spare buffers would need fresh pages, which cost as much as the copy they save.
        if not length_fields or len(load.batch_slices) > memory.MOST_SPARE:
            return None
        measured, lengths = length_fields[0], load.lengths[0].astype(np.int64)
        field = fields.get(measured.name)
        if not (field and field.kind == "array" and field.shape) or None in field.shape[1:]:
            return None
        if field.optional or measured.axis or measured.concat:
            return None
        firsts, counts = np.array([(one.start, one.stop - one.start) for one in load.batch_slices]).T
        widths = -(-np.maximum.reduceat(lengths, firsts) // measured.multiple) * measured.multiple
        wastes_memory = (widths * counts).sum() * 7 > lengths.sum() * 8
        return None if wastes_memory else cls(measured.name, field, lengths, widths, load.batch_slices)

    def targets(self, positions: Ints) -> Targets:
        """For the records at these positions in the load. No memory is taken unless a reader asks for it."""
        return Targets(self._name, self._sizes[positions], lambda: self._arrays_at(positions))

    def noted_in(self, table: Table) -> Table:
        """The load's table, whose column says so if all its arrays were indeed read into their batches."""
        column = table.get(self._name)
        if (
            isinstance(column, Loose)
            and len(column) == len(self._arrays)
            and all(map(is_, column.arrays, self._arrays))
        ):
            return table | {self._name: replace(column, batches=self._batches)}
        return table

    def _arrays_at(self, positions: Ints) -> list[Array]:
        with self._lock:
            if not self._arrays:
                self._allocate()
        return [self._arrays[position] for position in positions.tolist()]

    def _allocate(self) -> None:
        batches, arrays = [], []
        for batch_slice, width in zip(self._batch_slices, self._widths.tolist(), strict=True):
            lengths = self._lengths[batch_slice].tolist()
            shape = (len(lengths), width, *self._other_axes)
            batch = np.ndarray(shape, self._dtype, memory.borrow(math.prod(shape) * self._dtype.itemsize))
            batches += [batch] * len(lengths)
            arrays += [batch[row, :length] for row, length in enumerate(lengths)]
        self._batches, self._arrays = batches, arrays
