"""Measures the length of a field that a stream's transform makes."""

import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import Array, Ints, Table, to_record
from streambatch.core.errors import DataError, is_damage
from streambatch.core.paths import Paths, flatten, nest, paths_of
from streambatch.core.ranges import split_by
from streambatch.core.stats import Meter
from streambatch.index.columns import narrowed
from streambatch.index.cores import map_on_cores
from streambatch.index.digest import function_digest
from streambatch.index.indexing import Indexing
from streambatch.run.decode import is_several, not_a_record, takes_rng
from streambatch.run.shaping import shape_of, size_of
from streambatch.sources.base import Reader, Source
from streambatch.sources.length_function import LengthFunction, reads, stored_bytes
from streambatch.storage.system import usable_cores

_RECORDS_PER_TASK = 2000


class MadeLength(LengthFunction):
    """The length is NaN where the transform returns `None`.

    With `skip`, it is 0 for a record that fails. Such a record stays in the plan, so that it is logged and counted
    when its batch is due, like any other that is skipped.
    """

    def __init__(self, name: str, axis: int, transform: Callable[..., Any], skip: bool) -> None:
        super().__init__(name, transform)
        self.axis, self.skip = axis, skip
        self._rng = np.random.default_rng(0) if takes_rng(transform) else None
        self._readers: dict[int, Reader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    @cached_property
    def digest(self) -> str:
        return function_digest((self.function, self.name, self.axis, self.skip))

    def not_repeatable(self) -> ValueError:
        return ValueError(
            f"the transform gives {self.name!r} another length each time for the same record, or drops records at "
            "random, so batches cannot be planned by it; keep random draws from deciding that, or give the greatest "
            f"lengths with Records(lengths={{{self.name!r}: function}})"
        )

    def measure_all(self, source: Source, ranges: Sequence[range], indexing: Indexing) -> list[Array]:
        # Each task reads its blocks whole, so it takes a block at least, unless that would leave cores idle.
        even_size = math.ceil(sum(map(len, ranges)) / (16 * usable_cores()))
        block = 1 if source.random_access else int(source.blocks.counts.max())
        step = max(1, min(even_size, max(_RECORDS_PER_TASK, block)))
        tasks = [ids[first : first + step] for ids in ranges for first in range(0, len(ids), step)]
        size = stored_bytes(source)
        sizes = [size(ids.start, ids.stop) for ids in tasks]
        try:
            parts = map_on_cores(partial(self._measure_task, source), tasks, sizes, f"measuring {self.name!r}")
        finally:
            while self._readers:
                self._readers.popitem()[1].close()
        return split_by(np.concatenate(parts), np.array([len(ids) for ids in ranges])) if parts else []

    def _measure_task(self, source: Source, ids: range) -> Array:
        """A process keeps its reader, which would otherwise read a chain from its start for every task."""
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = source.open(Meter())
        return self.lengths_with(self._readers[os.getpid()], source, reads(source, ids))

    def lengths_with(self, reader: Reader, source: Source, amounts: Iterable[Ints]) -> Array:
        return narrowed(np.array([one for ids in amounts for one in self._read(reader, source, ids)], np.float64))

    def _read(self, reader: Reader, source: Source, ids: Ints) -> Iterable[float]:
        try:
            return self.lengths_in(source, reader.read(ids), ids)
        except DataError:
            if not self.skip:
                raise
        # Find the records, or the blocks, that cannot be read.
        read_together = ids if source.random_access else source.blocks.holding(ids)
        if read_together[0] == read_together[-1]:
            return [0] * len(ids)
        parts = np.split(ids, np.flatnonzero(np.diff(read_together)) + 1)
        return [one for part in parts for one in self._read(reader, source, part)]

    def lengths_in(self, source: Source, table: Table, ids: Ints) -> Iterator[float]:
        paths = paths_of(source.fields)
        for record_id, *row in zip(ids.tolist(), *(column.values() for column in table.values()), strict=True):
            describe = partial(source.describe, record_id)
            # Two draws show whether the length depends on them.
            pairs = [zip(table, row, strict=True) for _ in range(2 if self._rng else 1)]
            lengths = {self._length(fields, paths, describe) for fields in pairs}
            if len(lengths) > 1:
                raise self.not_repeatable()
            yield math.nan if (length := lengths.pop()) is None else length

    def _length(self, fields: Iterable[tuple[str, Any]], paths: Paths, describe: Callable[[], str]) -> float | None:
        try:
            record = nest(to_record(fields), paths)
            made = self.function(record, rng=self._rng) if self._rng else self.function(record)
        except Exception as error:
            if self.skip and is_damage(error):
                return 0
            error.add_note(f"while decoding and transforming {describe()}, to measure {self.name!r}")
            raise
        if made is None:
            return None
        if is_several(made):
            raise not_a_record(made, describe())
        flat = flatten(made, paths)[0]
        if self.name not in flat:
            raise ValueError(
                f"length= names {self.name!r}, which is neither a length in the index nor a field that the transform "
                f"makes: for {describe()} it gives {listed(flat)}{suggestion(self.name, flat)}"
            )
        value = flat[self.name]
        sizes: Sequence[Any] = shape_of(value) or [size_of(value)]
        length = sizes[self.axis] if -len(sizes) <= self.axis < len(sizes) else None
        if not isinstance(length, Real) or not 0 <= float(length) < math.inf:
            raise ValueError(
                f"the transform made {self.name!r} {reprlib.repr(value)} for {describe()}, which has no length along "
                f"axis {self.axis}; make it an array, a list, text or a number of zero or more"
            )
        return float(length)
