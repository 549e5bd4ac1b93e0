"""Selected records of sources, and the places by which a plan knows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of
from streambatch.core.schema import Field
from streambatch.core.shared_array import SharedArray
from streambatch.plan.packing import PLACE_MASK
from streambatch.sources.base import Source


@dataclass(frozen=True, eq=False)
class Subset:
    """The records of a source whose ids are in `selection`, which increases."""

    source: Source
    selection: range | SharedArray

    @classmethod
    def whole(cls, source: Source) -> Self:
        return cls(source, range(len(source)))

    def __len__(self) -> int:
        return len(self.selection if isinstance(self.selection, range) else self.selection.array)

    @property
    def fields(self) -> dict[str, Field]:
        return dict(self.source.fields)

    def ids(self, positions: Ints) -> Ints:
        if isinstance(self.selection, range):
            return self.selection.start + positions * self.selection.step
        return self.selection.array[positions].astype(np.int64)

    def per_block(self) -> Ints:
        """How many records of each block are selected."""
        edges = self.source.blocks.edges
        if isinstance(self.selection, range):
            before: Ints = -((self.selection.start - edges) // self.selection.step)
            return np.diff(before.clip(0, len(self))).astype(np.int64)
        return np.diff(np.searchsorted(self.selection.array, edges.astype(self.selection.array.dtype)))

    def select(self, column: Array) -> Array:
        """The selected records' part of an array with an entry for each record of the source."""
        if isinstance(self.selection, range):
            return np.ascontiguousarray(column[self.selection.start : self.selection.stop : self.selection.step])
        return column[self.selection.array]

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.select(self.source.lengths(name, axis))

    def values(self, name: str) -> Array:
        return self.select(self.source.values(name))

    def narrowed(self, positions: slice | Ints) -> Self:
        """Keep some records. The positions must increase."""
        if isinstance(self.selection, range) and isinstance(positions, slice):
            return replace(self, selection=self.selection[positions])
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        dtype = np.uint32 if len(self.source) < 1 << 32 else np.int64
        return replace(self, selection=SharedArray(self.ids(positions).astype(dtype)))

    def digest(self) -> str:
        """Names the selected records, wherever they are stored."""
        if isinstance(self.selection, range):
            chosen = f"{self.selection.start}:{len(self)}:{self.selection.step}"
        else:
            chosen = f"{checksum(self.selection.array.data):x}"
        return f"{self.source.fingerprint}/{chosen}"

    def describe(self, record_id: int) -> str:
        return self.source.describe(record_id)


class Subsets:
    """A stream's subsets laid end to end. A place is a position in that sequence."""

    def __init__(self, parts: Sequence[Subset]) -> None:
        self.parts = tuple(parts)
        self.edges = edges_of(np.array([len(part) for part in parts]))

    def lengths(self, name: str, axis: int = 0) -> Array:
        parts = [part.lengths(name, axis) for part in self.parts]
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
