"""Running a user's length function over the records of a source."""

import math
import reprlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain, pairwise
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import Array, Ints, Table, to_record
from streambatch.core.paths import nest, paths_of
from streambatch.core.ranges import edges_of
from streambatch.core.stats import Meter
from streambatch.core.values import is_array
from streambatch.index.columns import narrowed
from streambatch.index.digest import function_digest
from streambatch.index.indexing import Advance, Indexing
from streambatch.sources.base import Reader, Source
from streambatch.sources.single_records import only_fields

NamedRanges: TypeAlias = Sequence[tuple[str, range]]
Results: TypeAlias = Mapping[str, Array]
"""One function's lengths, by the name of each range of the source."""

_SAMPLE = 8
"""Kept lengths are used only if the function still gives them for the first so many records."""
_MOST_CALLS = 1024
"""Each call on an executor carries a copy of the source, so with more ranges than this a call takes several."""
_BYTES_PER_READ = 8 << 20
_RECORDS_PER_READ = 256


class LengthFunction:
    """A function of a record, and the name of the length that it gives.

    A subclass may override `digest`, `not_repeatable`, `measure_all`, `lengths_with` and `lengths_in`.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    @cached_property
    def digest(self) -> str:
        return function_digest(self.function)

    def try_first(self, source: Source) -> None:
        """Call the function on a few records, so that its errors come before any long work."""
        self._lengths_of(source, [np.arange(min(_SAMPLE, len(source)))])

    def reusable(self, source: Source, ranges: NamedRanges, earlier: Iterable[Results]) -> dict[str, Array]:
        """Those `earlier` results of a function with this digest that are for these ranges and still hold."""
        known: dict[str, Array] = {}
        for results in earlier:
            found = {name: results[name] for name, _ in ranges if name in results and name not in known}
            if self._still_gives(source, ranges, found):
                known |= found
            if covers(known, ranges):
                break
        return known

    def measure(self, source: Source, ranges: NamedRanges, known: Results, indexing: Indexing) -> Results:
        """The results for all ranges. Only those that are not `known` are read."""
        missing = {name: ids for name, ids in ranges if name not in known}
        fresh = dict(zip(missing, self.measure_all(source, list(missing.values()), indexing), strict=True))
        if not self._still_gives(source, ranges, fresh):
            raise self.not_repeatable()
        return {**known, **fresh}

    def not_repeatable(self) -> ValueError:
        return ValueError(
            f"the length function {self.name!r} gives different results for the same record; make it repeatable, "
            "and leave random changes of the records to the stream's transform"
        )

    def measure_all(self, source: Source, ranges: Sequence[range], indexing: Indexing) -> list[Array]:
        step = max(1, math.ceil(len(ranges) / _MOST_CALLS))
        calls = [ranges[first : first + step] for first in range(0, len(ranges), step)]
        size = stored_bytes(source)
        sizes = [sum(size(ids.start, ids.stop) for ids in call) for call in calls]
        self._check_limit(source, sum(sizes), indexing)
        parts = indexing.map(partial(self._measure_ranges, source), calls, sizes, f"measuring {self.name!r}")
        return list(chain.from_iterable(parts))

    def _check_limit(self, source: Source, size: int, indexing: Indexing) -> None:
        module, name = getattr(self.function, "__module__", None), getattr(self.function, "__qualname__", "<")
        importable = "MODULE:FUNCTION" if module in (None, "__main__") or "<" in name else f"{module}:{name}"
        try:
            indexing.check_limit(size, f" --length {shlex.quote(f'{self.name}={importable}')}")
        except ValueError as error:
            self.try_first(source)
            raise ValueError(f"{error}; then leave {self.name!r} out of lengths=") from None

    def _still_gives(self, source: Source, ranges: NamedRanges, results: Results) -> bool:
        """Try a few records, to notice changes that the digest cannot, such as a new tokenizer file.

        The longest record is among them, since only long ones show a change of truncation. It is left out if
        reaching it means reading through a chain.
        """
        parts = [(ids, results[name]) for name, ids in ranges if len(results.get(name, ()))]
        if not parts:
            return True
        expected = dict(zip(parts[0][0][:_SAMPLE], parts[0][1][:_SAMPLE].tolist(), strict=True))
        ids, lengths = max(reversed(parts), key=lambda part: np.nan_to_num(part[1]).max())
        longest = ids[::-1][np.nan_to_num(lengths[::-1]).argmax()]
        if source.blocks.chains[source.blocks.holding(np.array([longest]))].item() < 0:
            expected[longest] = lengths[longest - ids.start].item()
        return np.array_equal(
            self._lengths_of(source, [np.array(list(expected))]), list(expected.values()), equal_nan=True
        )

    def _measure_ranges(self, source: Source, ranges: Sequence[range], advance: Advance) -> list[Array]:
        return [self._lengths_of(source, reads(source, ids, advance)) for ids in ranges]

    def _lengths_of(self, source: Source, amounts: Iterable[Ints]) -> Array:
        with closing(source.open(Meter())) as reader:
            return self.lengths_with(reader, source, amounts)

    def lengths_with(self, reader: Reader, source: Source, amounts: Iterable[Ints]) -> Array:
        parts = [narrowed(np.fromiter(self.lengths_in(source, reader.read(ids), ids), float)) for ids in amounts]
        return np.concatenate(parts) if parts else np.empty(0, np.uint8)

    def lengths_in(self, source: Source, table: Table, ids: Ints) -> Iterator[float]:
        paths = paths_of(source.fields)
        for record_id, *row in zip(ids.tolist(), *(column.values() for column in table.values()), strict=True):
            record: dict[str, Any] = {}
            try:
                record = only_fields(to_record(zip(table, row, strict=True)), source.fields)
                length = self.function(nest(record, paths))
            except Exception as error:
                raise ValueError(
                    f"the length function {self.name!r} failed on {source.describe(record_id)} with "
                    f"{type(error).__name__}: {str(error)!r}; the fields are {listed(record or source.fields)}"
                ) from error
            if is_array(length) and not length.ndim:
                length = length.item()
            if isinstance(length, bool) or not isinstance(length, Real) or not 0 <= float(length) < math.inf:
                raise ValueError(
                    f"the length function {self.name!r} returned {reprlib.repr(length)} for "
                    f"{source.describe(record_id)}; it must return a finite number of zero or more"
                )
            yield float(length)


def covers(results: Results, ranges: NamedRanges) -> bool:
    return all(name in results for name, _ in ranges)


def joined(results: Results, ranges: NamedRanges) -> Array:
    return narrowed(np.concatenate([results[name] for name, _ in ranges]))


def reads(source: Source, ids: range, advance: Advance = lambda size: None) -> Iterator[Ints]:
    """The ids in amounts to read at once: whole blocks, unless any record can be reached alone."""
    edges, size = source.blocks.edges, stored_bytes(source)
    if source.random_access:
        starts = list(ids[::_RECORDS_PER_READ])
    else:
        inside = slice(edges.searchsorted(ids.start, "right"), edges.searchsorted(ids.stop))
        crossings = np.diff(source.blocks.sizes[inside].cumsum() // _BYTES_PER_READ, prepend=0)
        starts = [*ids[:1], *edges[inside][crossings > 0].tolist()]
    for start, stop in pairwise([*starts, ids.stop]):
        yield np.arange(start, stop)
        advance(size(start, stop))


def stored_bytes(source: Source) -> Callable[[int, int], int]:
    """A function that says about how many stored bytes lie between two ids."""
    blocks = source.blocks
    ids = blocks.edges.astype(float)
    before = edges_of(blocks.fetched_sizes).astype(float)
    return lambda start, stop: round(np.interp(stop, ids, before) - np.interp(start, ids, before))
