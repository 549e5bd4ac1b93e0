"""What the views share whose records are made of another source's, but not one for one: groups and windows."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from streambatch.core.columns import (
    ABSENT,
    WHOLE,
    Array,
    Arrays,
    Column,
    Ints,
    Objects,
    Scalars,
    Table,
    take,
    to_records,
)
from streambatch.core.errors import DataError, is_damage
from streambatch.core.ranges import changes
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.chains import Copying
from streambatch.sources.base import BlockMap, Reader, Request, Source
from streambatch.sources.subset import Subset


class Derived(Source):
    """A source whose records are made from those of the subset `rows`."""

    def __init__(self, rows: Subset) -> None:
        self.rows, base = rows, rows.source
        self.is_remote, self.random_access, self.runs_user_code = (
            base.is_remote,
            base.random_access,
            base.runs_user_code,
        )

    @abstractmethod
    def recipe(self, ids: Ints) -> tuple[Ints, Callable[[Table], Table]]:
        """The positions in `rows` that these records are made from, and the function that makes them of those."""

    def open(self, meter: Meter) -> Reader:
        return _DerivedReader(self, self.rows.source.open(meter))

    def block_map(self, base_blocks: Ints, counts: Ints, sizes: Array) -> BlockMap:
        """The blocks of consecutive sets of `counts` records and `sizes` bytes, each read from a block of the base."""
        base, starts = self.rows.source.blocks, changes(base_blocks)[:-1]
        chains = base.chains[base_blocks[starts]] if self.rows.is_in_stored_order else np.full(len(starts), -1)
        return BlockMap(np.add.reduceat(counts, starts), np.add.reduceat(sizes, starts).astype(np.int64), chains)


class _DerivedReader(Reader):
    def __init__(self, source: Derived, base: Reader) -> None:
        self._source, self._base = source, base

    def read(self, ids: Ints) -> Table:
        return self.request(ids).result()

    def request(self, ids: Ints) -> Request:
        positions, make = self._source.recipe(ids)
        base_ids = self._source.rows.ids(positions)
        if self._source.random_access or (base_ids[1:] > base_ids[:-1]).all():
            request = self._base.request(base_ids)
            return Request(lambda: make(request.result()), request.cancel)
        distinct, rows = np.unique(base_ids, return_inverse=True)
        request = self._base.request(distinct)
        return Request(lambda: make(take(request.result(), rows)), request.cancel)

    def use_copies(self, copying: Copying | None) -> None:
        self._base.use_copies(copying)

    def close(self) -> None:
        self._base.close()


def decoded_columns(table: Table, fields: Mapping[str, Field]) -> Table:
    """A column for each field with nothing left to decode, and with numbers and arrays vectorised where they can be."""
    columns: Table = {name: column for name, column in table.items() if isinstance(column, Arrays | Scalars)}
    if fields.keys() - columns.keys():
        try:
            records = to_records({name: column for name, column in table.items() if name not in columns})
        except Exception as error:  # Decoders raise whatever they please.
            if not is_damage(error):
                raise
            raise DataError(f"a record cannot be decoded: {error}") from error
        rows = max(map(len, table.values()))
        for name in fields.keys() - columns.keys() - {WHOLE}:
            values = [record.get(name, ABSENT) for record in records] or [ABSENT] * rows
            columns[name] = _vectorised(values) or Objects.of(values)
    return {name: columns[name] for name in fields}


def _vectorised(values: list[object]) -> Column | None:
    types = set(map(type, values))
    if types in ({int}, {float}, {bool}):
        numbers = np.array(values)
        return Scalars(numbers) if numbers.dtype.kind in ("f" if types == {float} else "bi") else None
    arrays = [value for value in values if type(value) is np.ndarray and value.dtype.kind in "biufc"]
    if len(arrays) < len(values) or len({(array.dtype, array.ndim) for array in arrays}) != 1:
        return None
    sizes, shapes = np.array([array.size for array in arrays]), np.array([array.shape for array in arrays], np.int64)
    return Arrays(np.concatenate([array.ravel() for array in arrays]), sizes.cumsum() - sizes, shapes)
