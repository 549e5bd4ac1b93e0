"""Lengths of so many records that only the pages in use are in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of, run_of
from streambatch.core.shared_array import SharedArray

SUMMARY = np.dtype([("shortest", "<i8"), ("longest", "<i8"), ("total", "<i8"), ("checksum", "<u8")])
"""What is known of a page's lengths without loading them. In `total`, a length of 0 counts as 1."""

_PAGES_KEPT = 72
_RECORDS_KEPT = 20_000_000
"""Pages are let go only beyond both limits, which leave room for two sets of the pages that are shuffled together."""

Fetch: TypeAlias = Callable[[list[int]], list[Array]]
"""Gives the lengths in the pages with these numbers."""


def summary_of(lengths: Array) -> tuple[int, int, int, int]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    total = int(lengths.sum(dtype=np.int64)) + len(lengths) - int(np.count_nonzero(lengths))
    return shortest, longest, total, checksum(np.ascontiguousarray(lengths).data) if shortest < longest else 0


class PagedLengths:
    """A whole number for each record. It has the methods of an array that planning uses, and can be pickled.

    Args:
        counts, summaries: Each page's number of records, and its `SUMMARY`.
        origins: For each run of pages, the function that fetches them and the numbers by which it knows them.
    """

    def __init__(self, counts: Ints, summaries: Array, dtype: np.dtype[Any], origins: list[tuple[Fetch, range]]):
        self.edges, self.summaries, self.dtype, self._origins = edges_of(counts), summaries, dtype, origins
        self._held = _HeldPages({}, self.edges, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return PagedLengths, (np.diff(self.edges), self.summaries, self.dtype, self._origins)

    @classmethod
    def of(cls, lengths: Array, edges: Ints | None = None) -> Self:
        """Lengths that are in memory, as pages with these edges, or else as one page."""
        edges = np.unique([0, len(lengths)]) if edges is None else edges
        summaries = np.array([summary_of(lengths[start:stop]) for start, stop in pairwise(edges)], SUMMARY)
        fetch = partial(_slices, SharedArray(lengths), edges)
        return cls(np.diff(edges), summaries, lengths.dtype, [(fetch, range(len(summaries)))])

    @classmethod
    def constant(cls, length: int, dtype: np.dtype[Any], counts: Ints) -> Self:
        summaries = np.zeros(len(counts), SUMMARY)
        summaries["shortest"], summaries["longest"], summaries["total"] = length, length, counts * max(length, 1)
        return cls(counts, summaries, dtype, [(partial(_filled, length, dtype, counts), range(len(counts)))])

    @classmethod
    def joined(cls, parts: Sequence["PagedLengths"]) -> Self:
        counts = np.concatenate([np.diff(part.edges) for part in parts])
        summaries, dtype = np.concatenate([part.summaries for part in parts]), np.result_type(*(p.dtype for p in parts))
        return cls(counts, summaries, dtype, [origin for part in parts for origin in part._origins])

    def between(self, start: int, stop: int) -> "PagedLengths":
        """The lengths of a run of records. A page that lies partly outside it is loaded, to sum up the rest."""
        first, end = int(self.edges.searchsorted(start)), run_of(self.edges, stop)
        if first >= end:
            return self.of(self.take(np.arange(start, stop)), np.unique(self.edges.clip(start, stop)) - start)
        firsts = edges_of(np.array([len(numbers) for _, numbers in self._origins])).tolist()
        origins = [
            (fetch, numbers[max(first - before, 0) : max(end - before, 0)])
            for (fetch, numbers), before in zip(self._origins, firsts, strict=False)
        ]
        whole_pages = PagedLengths(np.diff(self.edges)[first:end], self.summaries[first:end], self.dtype, origins)
        head, tail = (self.take(np.arange(*ends)) for ends in [(start, self.edges[first]), (self.edges[end], stop)])
        return self.joined([self.of(head), whole_pages, self.of(tail)])

    def __len__(self) -> int:
        return self.edges.item(-1)

    @property
    def array(self) -> Self:
        """So that it can stand in for a `SharedArray`."""
        return self

    @property
    def nbytes(self) -> int:
        """About the most memory that the pages in use take."""
        return min(len(self), _PAGES_KEPT * len(self) // len(self.summaries)) * self.dtype.itemsize

    def total(self) -> int:
        """The sum of all lengths, in which a length of 0 counts as 1."""
        return int(self.summaries["total"].sum())

    def equals(self, other: "PagedLengths") -> bool:
        """Whether two fields of the same records are equally long. Checksums tell nothing across dtypes."""
        compared = ["shortest", "longest", "total", *(["checksum"] if self.dtype == other.dtype else [])]
        return all(np.array_equal(self.summaries[name], other.summaries[name]) for name in compared)

    def max(self) -> Any:
        return self.summaries["longest"].max()

    def argmax(self) -> int:
        page = int(self.summaries["longest"].argmax())
        return self.edges.item(page) + int(self._fetched([page])[page].argmax())

    def argmin(self) -> int:
        page = int(self.summaries["shortest"].argmin())
        return self.edges.item(page) + int(self._fetched([page])[page].argmin())

    def take(self, positions: Ints) -> Array:
        held = self._held  # Another thread may replace it meanwhile.
        if (lengths := held.take(positions)) is None:
            held = self._held = self._holding(np.unique(self.edges.searchsorted(positions, "right") - 1).tolist(), held)
            lengths = held.take(positions)
        assert lengths is not None
        return lengths

    def _holding(self, wanted: list[int], held: "_HeldPages") -> "_HeldPages":
        """The wanted pages, and as many of the latest others as there is room for."""
        pages = {page: held.pages[page] for page in wanted if page in held.pages}
        pages |= self._fetched([page for page in wanted if page not in pages])
        records, sources = sum(map(len, pages.values())), sum(len(numbers) > 1 for _, numbers in self._origins)
        for page, lengths in held.pages.items():
            has_room = len(pages) < _PAGES_KEPT * sources + len(self._origins) or records < _RECORDS_KEPT * sources
            if has_room and page not in pages:
                pages[page], records = lengths, records + len(lengths)
        return _HeldPages(pages, self.edges, self.dtype)

    def _fetched(self, pages: list[int]) -> dict[int, Array]:
        found: dict[int, Array] = {}
        first = 0
        for fetch, numbers in self._origins:
            if own := [page for page in pages if first <= page < first + len(numbers)]:
                found.update(zip(own, fetch([numbers[page - first] for page in own]), strict=True))
            first += len(numbers)
        return found


class _HeldPages:
    """Some pages end to end in one array, so that one gather serves them all. `pages` has the latest first."""

    def __init__(self, pages: dict[int, Array], edges: Ints, dtype: np.dtype[Any]) -> None:
        numbers = np.array(sorted(pages), np.int64)
        starts, stops = edges[numbers], edges[numbers + 1]
        offsets = edges_of(stops - starts)
        self._lengths = np.concatenate([np.empty(0, dtype), *(pages[page] for page in numbers.tolist())], dtype=dtype)
        views = dict(zip(numbers.tolist(), np.split(self._lengths, offsets[1:-1]), strict=False))
        self.pages = {page: views[page] for page in pages}
        # A position has an odd number of these bounds at or below it just if it lies in a page that is held.
        # Neighbouring pages are neighbours in the array too, so the bound between them is left out.
        is_first, is_last = ~np.isin(starts, stops), ~np.isin(stops, starts)
        self._bounds = np.stack([starts[is_first], stops[is_last]], axis=1).ravel()
        self._shifts = np.repeat((offsets[:-1] - starts)[is_first], 2)

    def take(self, positions: Ints) -> Array | None:
        """None if some position is in no page that is held."""
        if not len(positions):
            return self._lengths[:0]
        # Positions mostly come a block at a time, so only the ends of consecutive ones are looked up.
        runs = np.flatnonzero(np.concatenate([[True], np.diff(positions) != 1, [True]]))
        passed = self._bounds.searchsorted(positions[runs[:-1]], "right")
        if not (passed & 1).all() or (positions[runs[1:] - 1] >= self._bounds[passed]).any():
            return None
        rows = np.repeat(self._shifts[passed], np.diff(runs))
        rows += positions
        return self._lengths.take(rows)


def _slices(lengths: SharedArray, edges: Ints, pages: list[int]) -> list[Array]:
    return [lengths.array[edges[page] : edges[page + 1]] for page in pages]


def _filled(length: int, dtype: np.dtype[Any], counts: Ints, pages: list[int]) -> list[Array]:
    return [np.full(counts[page], length, dtype) for page in pages]


Lengths: TypeAlias = Array | PagedLengths
"""A length for each record."""

LengthColumn: TypeAlias = SharedArray | PagedLengths
"""Lengths in a form that workers can be sent. Its `array` has them."""
