"""Holds the records of one load, copied out of their blocks so that headers and other records take no memory."""

import threading

import numpy as np

from streambatch.core.columns import (
    ABSENT,
    Arrays,
    Column,
    Encoded,
    Ints,
    Loose,
    Objects,
    Ragged,
    Scalars,
    Table,
    owned,
    take,
)
from streambatch.read.array_memory import ArrayMemory


class TableBuilder:
    """A table of `count` rows that threads fill in any order. `expected` is about how many bytes will arrive.

    The arrays of a field lie in one `ArrayMemory`, so that a batch is one gather. A `loose` table instead keeps each
    array apart, which suits few and large records. `lost` marks the rows of damaged records that were skipped.
    """

    def __init__(self, count: int, expected: int, loose: bool) -> None:
        self.count, self.expected, self.loose = count, expected, loose
        self.table: Table = {}
        self.lost = np.zeros(count, bool)
        self._array_memories: dict[str, ArrayMemory] = {}
        self._filled = np.zeros(count, bool)
        self._lock = threading.Lock()

    def add(self, rows: Ints, table: Table, copy: bool = True) -> None:
        """Put a table's records into increasing `rows`. Without `copy`, they may go on using the table's memory."""
        if not copy and len(rows) == self.count:
            self.table = table
            return
        with self._lock:
            for name in self.table.keys() - table.keys():
                self._as_objects(name)
            for name, column in table.items():
                if name not in self.table:
                    self.table[name] = self._blank(name, column)
                if not self._add_vectorised(name, rows, column, copy):
                    values = column.values()
                    values = [owned(value) for value in values] if copy else values
                    self._as_objects(name).items[rows] = Objects.of(values).items
            self._filled[rows] = True
            copies = [array_memory.latest_copy for array_memory in self._array_memories.values()]
        for one in copies:  # outside the lock, so that threads copy side by side
            one.finish()

    def take(self, rows: Ints) -> Table:
        return take(self.table, rows)

    def _blank(self, name: str, like: Column) -> Column:
        """An unfilled column for values like these. A field that earlier rows lack must be able to say `ABSENT`."""
        arrays = like.raw if isinstance(like, Encoded) else like
        if not self._filled.any():
            if isinstance(like, Scalars):
                return Scalars(np.zeros(self.count, like.data.dtype))
            if isinstance(like, Ragged) and self.loose:
                return Loose([np.empty(0, like.dtype)] * self.count, self._no_shapes(like), like.dtype, like.tensor)
            if isinstance(arrays, Arrays) and not self.loose:
                # Pages that are never used cost nothing, whereas growing the memory copies it.
                likely = (int(arrays.sizes().sum()) * arrays.data.itemsize // len(arrays) + 128) * self.count
                array_memory = self._array_memories[name] = ArrayMemory(
                    max(likely * 3 // 2, min(self.expected * 5 // 4, likely * 16))
                )
                starts = np.zeros(self.count, np.int64)
                blank = Arrays(array_memory.view(arrays.dtype), starts, self._no_shapes(arrays), arrays.tensor)
                return Encoded(blank, like.decode) if isinstance(like, Encoded) else blank
        return Objects(np.full(self.count, ABSENT, object))

    def _no_shapes(self, like: Ragged) -> Ints:
        return np.zeros((self.count, like.shapes.shape[1]), np.int64)

    def _add_vectorised(self, name: str, rows: Ints, column: Column, copy: bool) -> bool:
        """Returns false, and adds nothing, if the column is of another kind or dtype than the rows so far."""
        held = self.table[name]
        if isinstance(held, Scalars) and isinstance(column, Scalars) and held.data.dtype == column.data.dtype:
            held.data[rows] = column.data
            return True
        if isinstance(held, Encoded) and isinstance(column, Encoded) and held.decode == column.decode:
            held, column = held.raw, column.raw
        if not (isinstance(held, Ragged) and isinstance(column, Ragged)):
            return False
        if (held.dtype, held.shapes.shape[1], held.tensor) != (column.dtype, column.shapes.shape[1], column.tensor):
            return False
        if isinstance(held, Loose):
            for row, view in zip(rows.tolist(), column.views(), strict=True):
                held.arrays[row] = view.copy() if copy else view
        else:
            assert isinstance(column, Arrays)  # only a loose table gives loose arrays, and only to another
            held.starts[rows] = self._array_memories[name].append(column)
            held.data = self._array_memories[name].view(held.dtype)
        held.shapes[rows] = column.shapes
        return True

    def _as_objects(self, name: str) -> Objects:
        held = self.table[name]
        if not isinstance(held, Objects):
            if name in self._array_memories:
                self._array_memories.pop(name).finish_copies()
            rows, items = np.flatnonzero(self._filled), np.full(self.count, ABSENT, object)
            items[rows] = Objects.of(held.take(rows).values()).items
            held = self.table[name] = Objects(items)
        return held
