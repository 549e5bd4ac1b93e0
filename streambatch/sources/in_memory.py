"""The base of sources that wrap a Python object, in which any record is as quick to reach as any other."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from datetime import date
from time import perf_counter

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints, Table, to_records
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.core.values import is_array, to_numpy
from streambatch.index.lookup import ColumnLookup
from streambatch.sources.base import BlockMap, Reader, Source

_SAMPLE = 8
_BYTES_AT_ONCE = 16_000_000


def sample_ids(count: int) -> Ints:
    """A few records from all over a dataset, which stand for the rest."""
    if not count:
        raise ValueError("the dataset has no records")
    return np.unique(np.linspace(0, count - 1, _SAMPLE).astype(np.int64))


class InMemory(Source):
    """A subclass provides `read`. Lengths and values come from a pass over the records, when first asked for."""

    random_access = True

    def __init__(self, count: int, fields: Mapping[str, Field], sample: Table | None = None) -> None:
        self.fields = fields
        self._measures: dict[tuple[str, ...], ColumnLookup] = {}
        sample = self.read(sample_ids(count), fields) if sample is None else sample
        contents = [_contents(value) for column in sample.values() for value in column.values()]
        self.blocks = BlockMap.of(
            np.array([count]), np.array([sum(map(len, contents)) * count // len(sample_ids(count))])
        )
        named = repr((count, list(fields))).encode() + self.identity(b"".join(contents))
        self.fingerprint = f"{checksum(named):016x}"

    def identity(self, sampled: bytes) -> bytes:
        """What tells this dataset from another with the same length and fields, given a few records' contents."""
        return sampled

    @abstractmethod
    def read(self, ids: Ints, fields: Mapping[str, Field]) -> Table:
        """These records, with at least these fields."""

    def open(self, meter: Meter) -> Reader:
        return _Reader(self, meter)

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self._measured(name).lengths(name, axis)

    def values(self, name: str) -> Array:
        field = self.fields.get(name)
        try:
            return self._measured(name).values(name)
        except DataError:
            raise
        except ValueError:
            if field is None or field.kind not in ("text", "other") or field.codec:
                raise
        # Long text and times are kept in no index, but here they can be read.
        tables = self._tables({name: field})
        values = [record.get(name) for table in tables for record in to_records({name: table[name]})]
        if not all(value is None or isinstance(value, str | date | np.datetime64) for value in values):
            raise ValueError(f"{name!r} holds other things than numbers, bools, text or times, so it is no column")
        return np.array(values, object)

    def _measured(self, name: str) -> ColumnLookup:
        """Measure the field that holds `name`. A user's code makes whole records anyway, so then all are measured."""
        holding = {own: field for own, field in self.fields.items() if name == own or name.startswith(f"{own}.")}
        if not holding:  # A few records are enough to say that there is no such field, and which there are.
            return ColumnLookup.of([self.read(sample_ids(len(self)), self.fields)])
        fields = self.fields if self.runs_user_code else holding
        if tuple(fields) not in self._measures:
            self._measures[tuple(fields)] = ColumnLookup.of(self._tables(fields))
        return self._measures[tuple(fields)]

    def _tables(self, fields: Mapping[str, Field]) -> Iterator[Table]:
        step = min(max(_BYTES_AT_ONCE * len(self) // max(1, self.blocks.sizes.item()), 1), 1 << 16)
        for start in range(0, len(self), step):
            yield self.read(np.arange(start, min(start + step, len(self))), fields)


class _Reader(Reader):
    def __init__(self, source: InMemory, meter: Meter) -> None:
        self._source, self._meter = source, meter

    def read(self, ids: Ints) -> Table:
        start = perf_counter()
        table = self._source.read(ids, self._source.fields)
        self._meter.add("fetch", perf_counter() - start)
        return table


def _contents(value: object) -> bytes:
    """Bytes that are about as many as a value takes, and the same in every process."""
    if is_array(value):
        array = to_numpy(value)
        return array.tobytes() if array.dtype.kind != "O" else bytes(8 * array.size)
    if isinstance(value, list | tuple | dict):
        return b"".join(map(_contents, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | int | float | np.generic):
        return ascii(value).encode()
    raw = getattr(value, "raw", value)  # of a value that is not decoded yet
    return raw if isinstance(raw, bytes) else bytes(8)
