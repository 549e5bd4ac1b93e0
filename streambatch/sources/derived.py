"""The base of sources whose records are made from another source's, but not one for one, such as groups and windows."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.core.columns import (
    Array,
    Arrays,
    Column,
    Ints,
    Scalars,
    Table,
    take,
)
from streambatch.core.decode_table import NUMBER_DTYPES, as_scalars, decode_table
from streambatch.core.errors import DataError, is_damage
from streambatch.core.ranges import changes
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.sources.base import BlockMap, Reader, Source
from streambatch.sources.subset import Subset
from streambatch.sources.view import Convert, ConvertingReader


class Derived(Source):
    """A source whose records are made from those of the subset `rows`."""

    def __init__(self, rows: Subset) -> None:
        self.rows = rows
        self.is_remote, self.random_access = rows.source.is_remote, rows.source.random_access
        self.runs_user_code = rows.source.runs_user_code

    @abstractmethod
    def made_from(self, ids: Ints) -> tuple[Ints, Convert]:
        """The positions in `rows` that these records are made from, and the function that makes them of those."""

    def open(self, meter: Meter) -> Reader:
        return ConvertingReader(self.rows.source.open(meter), self._made_from_base)

    def _made_from_base(self, ids: Ints) -> tuple[Ints, Convert]:
        positions, convert = self.made_from(ids)
        base_ids = self.rows.ids(positions)
        if self.random_access or (base_ids[1:] > base_ids[:-1]).all():
            return base_ids, convert
        distinct, rows = np.unique(base_ids, return_inverse=True)  # A reader takes only increasing ids.
        return distinct, lambda table: convert(take(table, rows))

    def block_map(self, base_blocks: Ints, counts: Ints, sizes: Array) -> BlockMap:
        """This source's blocks, given runs of its records: each run's block in the base, its records and its bytes.

        Neighbouring runs that are read from the same block of the base become one block.
        """
        base, starts = self.rows.source.blocks, changes(base_blocks)[:-1]
        chains = base.chains[base_blocks[starts]] if self.rows.is_in_stored_order else np.full(len(starts), -1)
        return BlockMap(np.add.reduceat(counts, starts), np.add.reduceat(sizes, starts).astype(np.int64), chains)


def decoded_columns(table: Table, fields: Mapping[str, Field]) -> Table:
    """A column for each field with nothing left to decode, and with numbers and arrays vectorised where they can be."""
    ready: Table = {name: column for name, column in table.items() if isinstance(column, Arrays | Scalars)}
    others = {name: column for name, column in table.items() if name not in ready}
    rows = np.arange(max(map(len, table.values())))
    for name, column in decode_table(others, rows, fields.keys() - ready.keys(), True, _fail)[1].items():
        ready[name] = _vectorised(column.values()) or column
    return {name: ready[name] for name in fields}


def _fail(row: int, error: Exception) -> None:
    if is_damage(error):
        raise DataError(f"a record cannot be decoded: {error}") from error
    raise error


def _vectorised(values: list[Any]) -> Column | None:
    types = set(map(type, values))
    if len(types) == 1 and types <= NUMBER_DTYPES.keys():
        return as_scalars(values)
    if types != {np.ndarray} or len({(a.dtype, a.ndim) for a in values}) > 1 or values[0].dtype.kind not in "biufc":
        return None
    sizes, shapes = np.array([array.size for array in values]), np.array([array.shape for array in values], np.int64)
    return Arrays(np.concatenate([array.ravel() for array in values]), sizes.cumsum() - sizes, shapes)
