"""Measuring a length for only the selected records of a source, so that a small slice of large data starts quickly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.core.errors import DataError
from streambatch.core.shared_array import SharedArray
from streambatch.index.columns import narrowed
from streambatch.index.cores import map_on_cores
from streambatch.index.digest import function_digest
from streambatch.index.indexing import Indexing
from streambatch.sources.derived import Derived
from streambatch.sources.length_cache import cached_lengths
from streambatch.sources.length_function import LengthFunction
from streambatch.sources.lengths import WithLengths
from streambatch.sources.subset import Subset
from streambatch.sources.view import Convert

_BYTES_PER_RANGE = 4_000_000
_RECORDS_PER_RANGE = 4096


def with_measured(parts: Sequence[Subset], function: LengthFunction) -> list[Subset]:
    """Add a function's lengths to subsets of one source, and leave out the records for which it gives NaN."""
    source, ids = parts[0].source, [part.ids(np.arange(len(part))) for part in parts]
    selected = np.unique(np.concatenate(ids))
    lengths: Array = np.zeros(len(source), np.uint8)
    kept = np.ones(len(source), bool)
    if len(selected):
        selection = _Selection(Subset(source, SharedArray(selected)))
        _ = function.digest  # It is taken before the first call, which may change the function's attributes.
        function.try_first(selection)
        found = cached_lengths(selection, function, Indexing())
        kept[selected], found = ~np.isnan(found), narrowed(np.nan_to_num(found))
        lengths = lengths.astype(found.dtype)
        lengths[selected] = found
    measured = WithLengths(source, {function.name: [SharedArray(lengths)]}, any_axis=True)
    subsets = [replace(part, source=measured) for part in parts]
    return [
        subset if kept[own].all() else subset.narrowed(np.flatnonzero(kept[own]))
        for subset, own in zip(subsets, ids, strict=True)
    ]


class _Selection(Derived):
    """A subset as a source of its own. The ids of `rows` increase, and none comes twice."""

    def __init__(self, rows: Subset) -> None:
        super().__init__(rows)
        self.fields, self.fingerprint = rows.source.fields, rows.digest()
        base, (numbers, counts) = rows.source.blocks, rows.by_block()
        self.blocks = self.block_map(numbers, counts, base.sizes[numbers] / base.counts[numbers] * counts)

    def made_from(self, ids: Ints) -> tuple[Ints, Convert]:
        return ids, dict

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.rows.lengths(name, axis)

    def describe(self, record_id: int) -> str:
        return self.rows.describe(self.rows.ids(np.array([record_id])).item())

    def named_ranges(self) -> list[tuple[str, range]]:
        if self.random_access:
            return self._ranges_by_content()
        ids, ranges = self.rows.ids(np.arange(len(self))), []
        for name, whole in self.rows.source.named_ranges():
            first, end = ids.searchsorted([whole.start, whole.stop]).tolist()
            if first < end:
                which = "" if end - first == len(whole) else f"/{checksum((ids[first:end] - whole.start).data):x}"
                ranges.append((name + which, range(first, end)))
        return ranges

    def _ranges_by_content(self) -> list[tuple[str, range]]:
        """The fingerprint of a dataset in memory need not change with its records, so they are all read."""
        size = max(1, int(self.blocks.sizes.sum()))
        step = min(max(_BYTES_PER_RANGE * len(self) // size, 1), _RECORDS_PER_RANGE)
        step = 1 << step.bit_length() - 1  # A power of two, so that a slightly other size gives the same ranges.
        parts = [range(len(self))[first : first + step] for first in range(0, len(self), step)]
        sizes = [size * len(part) // len(self) for part in parts]
        return list(zip(map_on_cores(self._digest, parts, sizes, "checking the records"), parts, strict=True))

    def _digest(self, ids: range) -> str:
        try:
            table = self.read_once(np.arange(ids.start, ids.stop))
        except DataError as error:  # It is reported, or skipped, when the records are used.
            return function_digest(str(error)) + "".join(map(self._digest, _halves(ids)))
        return function_digest({name: column.values() for name, column in table.items()})


def _halves(ids: range) -> list[range]:
    return [ids[: len(ids) // 2], ids[len(ids) // 2 :]] if len(ids) > 1 else []
