"""Selected records of sources, and the places by which a plan knows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import Lengths, PagedLengths
from streambatch.core.ranges import changes, edges_of
from streambatch.core.schema import Field
from streambatch.core.shared_array import SharedArray
from streambatch.plan.draw import stable_order
from streambatch.sources.base import BlockMap, Source


@dataclass(frozen=True, eq=False)
class Subset:
    """The records of a source whose ids are in `selection`, in that order. An id may come more than once."""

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

    @cached_property
    def is_in_stored_order(self) -> bool:
        return isinstance(self.selection, range) or bool((self.selection.array[1:] >= self.selection.array[:-1]).all())

    @cached_property
    def has_repeats(self) -> bool:
        ids = self.in_stored_order().selection
        return not isinstance(ids, range) and bool((ids.array[1:] == ids.array[:-1]).any())

    def in_stored_order(self) -> Self:
        """The same records. In this order, the records of a block are together, so a shuffle reads each block once."""
        if isinstance(self.selection, range) or self.is_in_stored_order:
            return self
        return replace(self, selection=SharedArray(np.sort(self.selection.array)))

    @cached_property
    def pages(self) -> Ints | None:
        """The position of the first record in each of the source's pages, and then the number of records.

        None unless the source has pages and the selection is a slice.
        """
        if self.source.pages is None or not isinstance(self.selection, range):
            return None
        return np.unique(_positions_from(self.selection, self.source.pages))

    def blocks(self) -> BlockMap:
        """The source's blocks, or at least those of the pages that hold selected records."""
        return self.source.blocks if self.pages is None else self.source.blocks_near(self.ids(self.pages[:-1]))

    def by_block(self, blocks: BlockMap | None = None) -> tuple[Ints, Ints]:
        """The runs of selected records that lie in one block: the number of each one's block, and its length."""
        blocks, selection = blocks or self.source.blocks, self.selection
        if isinstance(selection, range):
            selected_before = _positions_from(selection, blocks.edges)
        elif self.is_in_stored_order:
            selected_before = np.searchsorted(selection.array, blocks.edges.astype(selection.array.dtype))
        else:
            numbers = blocks.holding(selection.array)
            edges = changes(numbers)
            return numbers[edges[:-1]], np.diff(edges)
        counts = np.diff(selected_before).astype(np.int64)
        return np.flatnonzero(counts), counts[counts > 0]

    def select(self, column: Array) -> Array:
        """The selected records' part of an array with an entry for each record of the source."""
        if isinstance(self.selection, range):
            return np.ascontiguousarray(column[self.selection.start : self.selection.stop : self.selection.step])
        return column[self.selection.array]

    def lengths(self, name: str, axis: int = 0) -> Array:
        paged = self.paged_lengths(name, axis) if self.is_small_slice else None
        return self.select(self.source.lengths(name, axis)) if paged is None else paged.take(np.arange(len(self)))

    @property
    def is_small_slice(self) -> bool:
        """Whether it is worth fetching only the pages that hold these records."""
        pages = self.source.pages
        return pages is not None and self.pages is not None and len(self.pages) * 4 < len(pages)

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        """The same as `lengths`, if they can be fetched by the page."""
        if not (isinstance(self.selection, range) and self.selection.step == 1 and len(self)):
            return None
        lengths = self.source.paged_lengths(name, axis)
        return None if lengths is None else lengths.between(self.selection.start, self.selection.stop)

    def values(self, name: str) -> Array:
        return self.select(self.source.values(name))

    def narrowed(self, positions: slice | Ints) -> Self:
        """Keep the records at these positions."""
        if isinstance(self.selection, range) and isinstance(positions, slice) and (positions.step or 1) > 0:
            return replace(self, selection=self.selection[positions])
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        dtype = np.uint32 if len(self.source) < 1 << 32 else np.int64
        return replace(self, selection=SharedArray(self.ids(positions).astype(dtype)))

    def digest(self) -> str:
        """A fingerprint of the selected records."""
        if isinstance(self.selection, range):
            chosen = f"{self.selection.start}:{len(self)}:{self.selection.step}"
        else:
            chosen = f"{checksum(self.selection.array.data):x}"
        return f"{self.source.fingerprint}/{chosen}"

    def describe(self, record_id: int) -> str:
        return self.source.describe(record_id)


class Subsets:
    """The members of a mixture, or a stream's one subset, laid end to end. A place is a position in that sequence.

    Members that select from the same source, such as filters of one dataset, are read together.
    """

    def __init__(self, parts: Sequence[Subset], names: Sequence[str] = ()) -> None:
        self.parts, self.names = tuple(parts), tuple(names)
        self.edges = edges_of(np.array([len(part) for part in parts]))
        keys = [part.source.opened_as or id(part.source) for part in parts]
        firsts, self.source_of_part = np.unique([keys.index(key) for key in keys], return_inverse=True)
        self.sources = [parts[first].source for first in firsts.tolist()]
        self.is_remote = any(source.is_remote for source in self.sources)

    def lengths(self, name: str, axis: int = 0) -> Array:
        whole = cache(lambda number: self.sources[number].lengths(name, axis))
        selected = [
            part.lengths(name, axis) if part.is_small_slice else part.select(whole(source))
            for part, source in zip(self.parts, self.source_of_part.tolist(), strict=True)
        ]
        return selected[0] if len(selected) == 1 else np.concatenate(selected)

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        """The same as `lengths`, if those of some member can be fetched by the page, and all are whole numbers."""
        found = [part.paged_lengths(name, axis) for part in self.parts]
        if all(lengths is None for lengths in found):
            return None
        for number, part in enumerate(self.parts):
            if found[number] is None and len(part):
                lengths = part.lengths(name, axis)
                if not (np.isfinite(lengths).all() and (lengths >= 0).all() and (lengths % 1 == 0).all()):
                    return None
                found[number] = PagedLengths.of(lengths.astype(np.min_scalar_type(int(lengths.max()))))
        return PagedLengths.joined([lengths for lengths in found if lengths is not None])

    def has_lengths(self, name: str, axis: int, lengths: Lengths) -> bool:
        """Whether a field has just these lengths."""
        if not isinstance(lengths, PagedLengths):
            return np.array_equal(self.lengths(name, axis), lengths)
        if (paged := self.paged_lengths(name, axis)) is not None and np.array_equal(paged.edges, lengths.edges):
            return paged.equals(lengths)
        own = self.lengths(name, axis)
        return all(np.array_equal(own[a:b], lengths.take(np.arange(a, b))) for a, b in pairwise(lengths.edges))

    def identify(self, places: Ints) -> tuple[Ints, Ints]:
        """For each place, the number of its subset and its id there."""
        if len(self.parts) == 1:
            return np.zeros_like(places), self.parts[0].ids(places)
        numbers, ids = np.searchsorted(self.edges, places, "right") - 1, np.empty_like(places)
        for number, where in _positions_by_key(numbers):
            ids[where] = self.parts[number].ids(places[where] - self.edges[number])
        return numbers, ids

    def by_source(self, numbers: Ints, ids: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Sort what `identify` gave by source: its number in `sources`, its records' positions, and their ids."""
        if len(self.sources) == 1:
            yield 0, np.arange(len(ids)), ids
            return
        for source, where in _positions_by_key(self.source_of_part[numbers]):
            yield source, where, ids[where]

    def describe(self, place: int) -> str:
        numbers, ids = self.identify(np.array([place]))
        record = self.parts[numbers.item()].describe(ids.item())
        return f"{record} of source {self.names[numbers.item()]!r}" if self.names else record


def _positions_from(selection: range, ids: Ints) -> Ints:
    """For each of these ids, how many selected ones are lower."""
    return (-((selection.start - ids) // selection.step)).clip(0, len(selection))


def _positions_by_key(keys: Ints) -> Iterator[tuple[int, Ints]]:
    order = stable_order(keys)
    for start, stop in pairwise(changes(keys[order]).tolist()):
        yield keys.item(order[start]), order[start:stop]
