"""`Records`: an indexed dataset, or a part of one."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np

from streambatch.core.arguments import listed, suggestion, whole_number
from streambatch.core.columns import KEY, Array, Table, take, to_records
from streambatch.core.ranges import edges_of
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.decoding import Decoding
from streambatch.index import open_index
from streambatch.index.model import Index
from streambatch.plan import draw
from streambatch.plan.mixing import quotas_of
from streambatch.sources.base import Source
from streambatch.sources.shards import ShardSource
from streambatch.sources.subset import Subset
from streambatch.sources.view import View
from streambatch.storage import BlockCache


class Records:
    """The records of a dataset, in stored order. Slices, `split` and `filter` give `Records` and read no shard.

    Args:
        source: A folder, file, glob or brace pattern, or a list of them; each a path or an fsspec URL.
        fields: The fields to decode. `"__key__"` is the WebDataset key.
        decode: `False` leaves a tar's members as bytes.
        unpickle: The fields that may be unpickled. That runs code from the data, so name only fields you trust.
        lengths: Functions from a record to a length, by name. The index keeps their results.
        storage_options: Passed to the fsspec driver.
        cache: Keeps fetched blocks on disk: `True`, a folder, or a folder and a size such as `("/scratch", "50GB")`.
    """

    def __init__(
        self,
        source: Any,
        *,
        fields: Iterable[str] | None = None,
        decode: bool = True,
        unpickle: Iterable[str] = (),
        lengths: Mapping[str, Callable[[dict[str, Any]], float]] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
    ) -> None:
        if isinstance(source, Source):
            self._adopt(Subset.whole(source))
            return
        block_cache = BlockCache.of(cache)
        index = open_index(source, storage_options=storage_options, lengths=lengths)
        wanted = None if fields is None else _known("fields", fields, index)
        if wanted == ():
            raise ValueError(f"fields is empty; name some of {listed(index.fields)}, or pass None for all")
        decoding = Decoding(wanted, decode, _known("unpickle", unpickle, index))
        self._adopt(Subset.whole(ShardSource(index, decoding, block_cache)))

    def _adopt(self, subset: Subset) -> Self:
        self._subset = subset
        self._lookup: _Lookup | None = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lookup": None}

    @property
    def index(self) -> Index:
        """The index of the shards that these records lie in."""
        source = self._subset.source
        while isinstance(source, View):
            source = source.base
        if not isinstance(source, ShardSource):
            raise AttributeError("these records do not lie in indexed shards, so they have no index")
        return source.index

    @property
    def subset(self) -> Subset:
        """The source and the selected ids, for the package's own use."""
        return self._subset

    @property
    def fields(self) -> dict[str, Field]:
        """The kind, dtype and shape of each field."""
        return self._subset.fields

    def __len__(self) -> int:
        return len(self._subset)

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} with fields {listed(self.fields)}>"

    @overload
    def __getitem__(self, position: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, position: slice) -> Self: ...
    def __getitem__(self, position: int | slice) -> dict[str, Any] | Self:
        if isinstance(position, slice):
            if position.indices(len(self))[2] < 0:
                raise ValueError("records stay in stored order, so a slice cannot have a negative step")
            return self._narrowed(position)
        position = whole_number("a record's position", position, least=None)
        if not -len(self) <= position < len(self):
            raise IndexError(f"record {position} is out of range for {len(self):,} records")
        if self._lookup is None or self._lookup.process != os.getpid():
            self._lookup = _Lookup(self._subset)
        return self._lookup.record(position % len(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_Lookup(self._subset).record, range(len(self)))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[Self]:
        """Deal the records at random into parts that do not overlap, by fractions that sum to 1 or by counts."""
        counts = all(isinstance(part, int | np.integer) for part in fractions) and sum(fractions) == len(self)
        if any(not part >= 0 for part in fractions) or not (counts or math.isclose(sum(fractions), 1)):
            raise ValueError(f"{list(fractions)} must be fractions that sum to 1, or counts that sum to {len(self)}")
        order = draw.permutation(len(self), (whole_number("seed", seed, least=None), "split"))
        edges = edges_of(np.array(fractions if counts else quotas_of(fractions, len(self))))
        return [self._narrowed(np.sort(order[start:stop])) for start, stop in pairwise(edges)]

    def filter(self, keep: Callable[["Indexed"], Any] | Array) -> Self:
        """Keep the records for which `keep` is true: an array of bools, or a function that computes one.

        The function is called once, with the indexed values of all records:
        `records.filter(lambda r: (r.length("tokens") <= 2048) & (r["lang"] == "en"))`.
        """
        mask = np.asarray(keep(Indexed(self._subset)) if callable(keep) else keep)
        if mask.dtype != bool or mask.shape != (len(self),):
            raise ValueError(
                f"a filter must give one bool for each of the {len(self):,} records, not {mask.dtype} of shape "
                f'{mask.shape}; write it on whole columns, as in lambda r: r.length("tokens") <= 2048'
            )
        return self._narrowed(np.flatnonzero(mask))

    def _narrowed(self, positions: slice | Array) -> Self:
        return object.__new__(type(self))._adopt(self._subset.narrowed(positions))


class Indexed:
    """What `Records.filter` selects on: each lookup gives an array with one entry per record."""

    def __init__(self, subset: Subset) -> None:
        self._subset = subset

    def __getitem__(self, name: str) -> Array:
        """The values of a number, bool or short text."""
        return self._widened(self._subset.values(name))

    def length(self, name: str, axis: int = 0) -> Array:
        return self._widened(self._subset.lengths(name, axis))

    def _widened(self, column: Array) -> Array:
        """The index keeps narrow integers, on which a user's sums and differences would wrap around."""
        return column.astype(np.int64) if column.dtype.kind in "iu" and column.itemsize < 8 else column


class _Lookup:
    """Reads single records, keeping the block of the last one."""

    def __init__(self, subset: Subset) -> None:
        self.subset, self.process = subset, os.getpid()
        self._reader = subset.source.open(Meter())
        self._lock = threading.Lock()
        self._latest: tuple[int, Table] = (-1, {})
        weakref.finalize(self, self._reader.close)

    def record(self, position: int) -> dict[str, Any]:
        ids = self.subset.ids(np.array([position]))
        blocks = self.subset.source.blocks
        block = blocks.holding(ids).item()
        with self._lock:
            if self.subset.source.random_access:
                return to_records(self._reader.read(ids))[0]
            if self._latest[0] != block:
                self._latest = block, self._reader.read(np.arange(*blocks.edges[block : block + 2]))
            table = self._latest[1]
        return to_records(take(table, ids - blocks.edges[block]))[0]


def _known(argument: str, names: Iterable[str], index: Index) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for name in names:
        if name != KEY and name not in index.fields:
            raise ValueError(
                f"{argument} names {name!r}, but the records have only {listed(index.fields)}"
                + suggestion(name, index.fields)
            )
    return names
