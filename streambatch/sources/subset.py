"""Selected records of indexed datasets, and the places by which a plan knows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import KEY, Array, Ints
from streambatch.core.ranges import edges_of, run_of
from streambatch.core.schema import Field
from streambatch.core.shared_array import SharedArray
from streambatch.formats.decoding import Decoding
from streambatch.index.model import Index
from streambatch.plan.packing import PLACE_MASK
from streambatch.storage import BlockCache


@dataclass(frozen=True, eq=False)
class Subset:
    """Some records of a dataset, in stored order, and how to read them. An id numbers a record in the whole dataset."""

    index: Index
    selection: range | SharedArray
    decoding: Decoding
    cache: BlockCache | None

    def __len__(self) -> int:
        return len(self.selection if isinstance(self.selection, range) else self.selection.array)

    @cached_property
    def block_edges(self) -> Ints:
        """The id of each block's first record."""
        return edges_of(self.index.blocks.records)

    @property
    def fields(self) -> dict[str, Field]:
        known = {KEY: Field("text"), **self.index.fields}
        names = self.decoding.fields or [name for name in self.index.fields if name != KEY]
        return {name: known[name] for name in names}

    def ids(self, positions: Ints) -> Ints:
        if isinstance(self.selection, range):
            return self.selection.start + positions * self.selection.step
        return self.selection.array[positions].astype(np.int64)

    def blocks_of(self, ids: Ints) -> Ints:
        return np.searchsorted(self.block_edges, ids, "right") - 1

    def per_block(self) -> Ints:
        """How many records of each block are selected."""
        if isinstance(self.selection, range):
            before: Ints = -((self.selection.start - self.block_edges) // self.selection.step)
            return np.diff(before.clip(0, len(self))).astype(np.int64)
        return np.diff(np.searchsorted(self.selection.array, self.block_edges.astype(self.selection.array.dtype)))

    def select(self, column: Array) -> Array:
        """The selected records' part of a column of the index."""
        if isinstance(self.selection, range):
            return np.ascontiguousarray(column[self.selection.start : self.selection.stop : self.selection.step])
        return column[self.selection.array]

    def narrowed(self, positions: slice | Ints) -> Self:
        """Keep some records. The positions must increase."""
        if isinstance(self.selection, range) and isinstance(positions, slice):
            return replace(self, selection=self.selection[positions])
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        dtype = np.uint32 if self.block_edges[-1] < 1 << 32 else np.int64
        return replace(self, selection=SharedArray(self.ids(positions).astype(dtype)))

    def digest(self) -> str:
        """Names the selected records, wherever they are stored."""
        if isinstance(self.selection, range):
            chosen = f"{self.selection.start}:{len(self)}:{self.selection.step}"
        else:
            chosen = f"{checksum(self.selection.array.data):x}"
        return f"{self.index.fingerprint}/{chosen}"

    def describe(self, record_id: int) -> str:
        shard = self.index.shards[self.index.blocks.shard.item(run_of(self.block_edges, record_id))]
        return f"record {record_id} ({shard.location})"


class Subsets:
    """Subsets laid end to end. A place is a position in that sequence."""

    def __init__(self, parts: Sequence[Subset]) -> None:
        self.parts = tuple(parts)
        self.edges = edges_of(np.array([len(part) for part in parts]))

    def lengths(self, field: str, axis: int) -> Array:
        parts = [part.select(part.index.lengths(field, axis)) for part in self.parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def locate(self, places: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For each part that has some of these places: its number, where in `places` they are, and their ids."""
        places = places & PLACE_MASK
        if len(self.parts) == 1:
            yield 0, np.arange(len(places)), self.parts[0].ids(places)
            return
        numbers = np.searchsorted(self.edges, places, "right") - 1
        for number in np.unique(numbers).tolist():
            where = np.flatnonzero(numbers == number)
            yield number, where, self.parts[number].ids(places[where] - self.edges[number])

    def describe(self, place: int) -> str:
        number, _, ids = next(self.locate(np.array([place])))
        return self.parts[number].describe(ids.item())
