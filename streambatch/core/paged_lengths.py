"""Lengths of so many records that only the pages in use are in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import changes, edges_of, expand, run_of, split_by
from streambatch.core.shared_array import SharedArray

SUMMARY = np.dtype([("shortest", "<i8"), ("longest", "<i8"), ("total", "<i8"), ("checksum", "<u8")])
"""What is known of a page's lengths without loading them. In `total`, a length of 0 counts as 1."""

_WORTH_COPYING = 16
_PAGES_KEPT = 17
"""Of each source: room for one set of the pages that are shuffled together. One with up to four sets is kept whole."""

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
        self.make_room(0)
        self._kept: dict[int, Array] = {}  # The latest come last. Threads may share it, so it is only ever replaced.

    def make_room(self, records: int) -> None:
        """Keep the pages of so many neighbouring records in memory, besides the usual ones."""
        usual = sum(len(pages) if len(pages) <= 4 * _PAGES_KEPT else _PAGES_KEPT for _, pages in self._origins)
        self._room = usual + (records and records * len(self.summaries) // len(self) + 1)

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
            return self.of(self[start:stop], np.unique(self.edges.clip(start, stop)) - start)
        firsts = edges_of(np.array([len(numbers) for _, numbers in self._origins])).tolist()
        origins = [
            (fetch, numbers[max(first - before, 0) : max(end - before, 0)])
            for (fetch, numbers), before in zip(self._origins, firsts, strict=False)
        ]
        whole_pages = PagedLengths(np.diff(self.edges)[first:end], self.summaries[first:end], self.dtype, origins)
        head, tail = self[start : self.edges[first]], self[self.edges[end] : stop]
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
        return self._room * len(self) // len(self.summaries) * self.dtype.itemsize

    def total(self) -> int:
        """The sum of all lengths, in which a length of 0 counts as 1."""
        return int(self.summaries["total"].sum())

    def known_totals(self, edges: Ints) -> Ints:
        """The same for each run between these edges that is a page, and 0 for any other."""
        pages = self.edges.searchsorted(edges[:-1], "right") - 1
        is_page = (self.edges[pages] == edges[:-1]) & (self.edges[pages + 1] == edges[1:])
        return np.where(is_page, self.summaries["total"][pages], 0)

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

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(len(self))
        lengths = np.empty(stop - start, self.dtype)
        for page, values in self._pages(range(run_of(self.edges, start), int(self.edges.searchsorted(stop)))):
            first = self.edges.item(page)
            values = values[max(start - first, 0) : stop - first]
            lengths[max(first - start, 0) :][: len(values)] = values
        return lengths

    def take(self, positions: Ints) -> Array:
        lengths, by_page = np.empty(len(positions), self.dtype), self._by_page(positions)
        for page, values in self._pages(list(by_page)):
            for where, rows in by_page[page]:
                lengths[where] = values[rows]
        return lengths

    def _by_page(self, positions: Ints) -> dict[int, list[tuple[slice, slice] | tuple[Ints, Ints]]]:
        """For each page that has any of these positions: where they are in the array, and where in the page."""
        found: dict[int, list[tuple[slice, slice] | tuple[Ints, Ints]]] = defaultdict(list)
        # Positions mostly come a block at a time, and a run of them is far quicker to copy than to look up.
        runs = np.flatnonzero(np.concatenate([[True], positions[1:] - positions[:-1] != 1, [len(positions) > 0]]))
        firsts, counts = runs[:-1], np.diff(runs)
        long = np.flatnonzero(counts >= _WORTH_COPYING)
        pages, rows = self._pages_and_rows(positions[firsts[long]])
        copied = np.minimum(counts[long], self.edges[pages + 1] - self.edges[pages] - rows)
        for page, first, row, count in np.array([pages, firsts[long], rows, copied]).T.tolist():
            found[page].append((slice(first, first + count), slice(row, row + count)))
        firsts[long] += copied
        counts[long] -= copied
        if len(others := expand(firsts, counts)):
            pages, rows = self._pages_and_rows(positions[others])
            order = np.argsort(pages.astype(np.min_scalar_type(len(self.edges))), kind="stable")
            for some in split_by(order, np.diff(changes(pages[order]))):
                found[pages.item(some[0])].append((others[some], rows[some]))
        return found

    def _pages_and_rows(self, positions: Ints) -> tuple[Ints, Ints]:
        pages = self.edges.searchsorted(positions, "right") - 1
        return pages, positions - self.edges[pages]

    def _pages(self, wanted: Sequence[int]) -> Iterator[tuple[int, Array]]:
        """Those in memory come first, so that they can make room before the others are fetched."""
        kept = dict(self._kept)
        missing = [page for page in wanted if page not in kept]
        for page in [page for page in wanted if page in kept]:
            kept[page] = kept.pop(page)
            yield page, kept[page]
        if missing:
            self._kept = kept = dict(list(kept.items())[max(0, len(kept) + len(missing) - self._room) :])
            fetched = self._fetched(missing)
            kept = kept | fetched
            yield from fetched.items()
        self._kept = kept

    def _fetched(self, pages: list[int]) -> dict[int, Array]:
        found: dict[int, Array] = {}
        first = 0
        for fetch, numbers in self._origins:
            if own := [page for page in pages if first <= page < first + len(numbers)]:
                found.update(zip(own, fetch([numbers[page - first] for page in own]), strict=True))
            first += len(numbers)
        return found


def _slices(lengths: SharedArray, edges: Ints, pages: list[int]) -> list[Array]:
    return [lengths.array[edges[page] : edges[page + 1]] for page in pages]


def _filled(length: int, dtype: np.dtype[Any], counts: Ints, pages: list[int]) -> list[Array]:
    return [np.full(counts[page], length, dtype) for page in pages]


Lengths: TypeAlias = Array | PagedLengths
"""A length for each record."""

LengthColumn: TypeAlias = SharedArray | PagedLengths
"""Lengths in a form that workers can be sent. Its `array` has them."""
