"""A stream's sources as planning and states know them: their blocks, their lengths and what tells them apart."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Ints
from streambatch.core.errors import DataError
from streambatch.core.paged_lengths import LengthColumn, Lengths
from streambatch.core.shared_array import SharedArray
from streambatch.index.digest import function_digest
from streambatch.plan.blocks import SourceBlocks
from streambatch.plan.length_sums import total_length
from streambatch.plan.paged import is_huge
from streambatch.plan.position import VERSION
from streambatch.plan.recipe import RecipeSource
from streambatch.plan.settings import LengthField
from streambatch.read.chain_copies import sources_to_copy
from streambatch.run.length_fields import usable_lengths
from streambatch.run.sample import generators_set_aside
from streambatch.sources.base import BlockMap
from streambatch.sources.subset import Subset, Subsets


class StoredSource(NamedTuple):
    """What a state holds of a source.

    Attributes:
        sample: For a dataset in memory, a digest of a few records, by which it is known after it has grown.
        first, step: If the records are a slice of their dataset, where it starts and its step.
    """

    name: str | None
    digest: str
    records: int
    sample: str | None = None
    first: int = 0
    step: int = 1

    def to_json(self) -> list[object]:
        """Defaults at the end are left out, since a state may have very many sources."""
        return list(self if (self.first, self.step) != (0, 1) else self[:4] if self.sample else self[:3])


class StreamSourceInfo:
    """Answers for any of the first records of any sources, since earlier recipes may have had fewer of both."""

    def __init__(self, subsets: Subsets, may_copy: bool, has_steps: bool) -> None:
        self.subsets, self.names, self._may_copy, self._has_steps = subsets, subsets.names, may_copy, has_steps
        self.copied = sources_to_copy(subsets) if may_copy else {}
        self.sources = tuple(RecipeSource(source, source, len(part)) for source, part in enumerate(subsets.parts))
        # They are read at once, since later a thread may be using the same dataset.
        self._samples = [_steady_sample(part) for part in subsets.parts]
        self._blocks: dict[tuple[int, int, int], SourceBlocks] = {}
        self._lengths: dict[tuple[object, ...], LengthColumn] = {}

    def _records(self, source: int, start: int, stop: int) -> Subset:
        part = self.subsets.parts[source]
        return part if stop - start == len(part) else part.narrowed(slice(start, stop))

    def blocks(self, source: int, start: int, stop: int) -> SourceBlocks:
        if (source, start, stop) not in self._blocks:
            subset = self._records(source, start, stop)
            # Whether it is planned as a copy must not depend on records or sources that were added later.
            is_all = len(subset) == self.subsets.edges[-1]
            copied = bool(self.copied if is_all else self._may_copy and sources_to_copy(Subsets([subset])))
            self._blocks[source, start, stop] = self._blocks_in(source, subset, subset.blocks())._replace(copied=copied)
        return self._blocks[source, start, stop]

    def _blocks_in(self, source: int, subset: Subset, blocks: BlockMap) -> SourceBlocks:
        numbers, selected = subset.by_block(blocks)
        columns = blocks.counts[numbers], blocks.sizes[numbers], blocks.chains[numbers]
        dataset = self.subsets.source_of_part.item(source)
        return SourceBlocks(selected, *columns, subset.source.random_access, dataset, blocks.edges[numbers])

    def pages(self, source: int, start: int, stop: int) -> Ints:
        pages = self.subsets.parts[source].pages
        if pages is None:
            return np.array([start, stop])
        return np.concatenate([[start], pages[(pages > start) & (pages < stop)], [stop]])

    def blocks_of_pages(self, source: int, starts: Ints, stops: Ints) -> list[SourceBlocks]:
        part = self.subsets.parts[source]
        blocks, ranges = part.source.blocks_near(part.ids(starts)), zip(starts.tolist(), stops.tolist(), strict=True)
        return [self._blocks_in(source, self._records(source, *one), blocks) for one in ranges]

    def _has_huge(self, sources: Sequence[RecipeSource]) -> bool:
        return any(is_huge(self.pages(source.in_stream, 0, source.records)) for source in sources)

    def lengths(self, sources: Sequence[RecipeSource], name: str, axis: int, by_page: bool) -> LengthColumn:
        by_page = by_page and self._has_huge(sources)
        key = tuple((source.in_stream, source.records) for source in sources), name, axis, by_page
        if key not in self._lengths:
            parts = [self._records(source.in_stream, 0, source.records) for source in sources]
            subsets = Subsets(parts, [self.names[source.in_stream] for source in sources] if self.names else ())
            paged = subsets.paged_lengths(name, axis) if by_page else None
            self._lengths[key] = paged or SharedArray(usable_lengths(subsets, name, axis))
        return self._lengths[key]

    def all_lengths(self, name: str, axis: int) -> Lengths:
        return self.lengths(self.sources, name, axis, self._has_steps).array

    def longest(self, name: str, axis: int) -> float:
        longest: float = self.all_lengths(name, axis).max().item()
        return longest

    def identity(self, fields: Sequence[LengthField], version: int = VERSION) -> str:
        """Names all the records, with these lengths. Stored states have it, so it cannot change."""
        if version > 1 and self._has_huge(self.sources):  # Their total is known without fetching them.
            lengths = [total_length(self.all_lengths(field.name, field.axis)) for field in fields]
        else:
            columns = (self.lengths(self.sources, field.name, field.axis, by_page=False).array for field in fields)
            lengths = [checksum(np.asarray(column).data) for column in columns]
        digests = [*(part.digest() for part in self.subsets.parts), *lengths]
        return f"{self.subsets.edges[-1]} records #{checksum(repr(digests).encode()):016x}"

    @cached_property
    def stored(self) -> list[StoredSource]:
        names = self.names or [None] * len(self.sources)
        stored = []
        for name, part, sample in zip(names, self.subsets.parts, self._samples, strict=True):
            ids = part.selection
            first, step = (ids.start, ids.step) if isinstance(ids, range) else (0, 1)
            stored.append(StoredSource(name, _short(part.digest()), len(part), sample, first, step))
        return stored

    def recognise(self, stored: Sequence[StoredSource]) -> list[int]:
        """Which of today's sources each of a state's is: that of its name, or else the first with its records.

        Raises `LookupError` for one that is missing.
        """
        by_name = {name: source for source, name in enumerate(self.names)}
        taken = {by_name[one.name] for one in stored if one.name in by_name}
        found = []
        for number, one in enumerate(stored):
            free = (source for source in range(len(self.sources)) if source not in taken)
            candidates = [by_name[one.name]] if one.name in by_name else free
            source = next((source for source in candidates if starts_with(self.subsets.parts[source], one)), None)
            if source is None:
                which = f"source {number if one.name is None else repr(one.name)}"
                raise LookupError(
                    f"the {one.records:,} records of {which if len(stored) > 1 or one.name else 'its source'} are not "
                    "among today's. A source may be added, given a weight of zero, or grow at its end, as by "
                    "ShardWriter(append=True) or by new files that sort last, but none of its records may be changed "
                    "or taken away. A Dataset can grow only if it gives the same values each time"
                )
            taken.add(source)
            found.append(source)
        return found


def starts_with(subset: Subset, stored: StoredSource) -> bool:
    """Whether a subset's first records are those, as the data is today or as it was before an append."""
    if stored.records > len(subset):
        return False
    subset = subset if stored.records == len(subset) else subset.narrowed(slice(stored.records))
    selection = subset.digest().removeprefix(subset.source.fingerprint)
    needed = subset.ids(np.array([len(subset) - 1])).item() + 1 if len(subset) else 0
    versions = chain([subset.source.fingerprint], subset.source.earlier_fingerprints(needed))
    if any(_short(version + selection) == stored.digest for version in versions):
        return True
    # A sample has fewer records than a fingerprint, so it decides only where the dataset may have grown.
    return len(subset.source) > needed and stored.sample is not None and stored.sample == _sample(subset)


def _sample(subset: Subset) -> str | None:
    """Names a selection from a dataset in memory by a few of its records. None if those cannot be read."""
    if subset.source.random_access and len(subset):
        count = 4 if subset.source.runs_user_code else 8  # a user's code may be slow
        positions = np.unique(np.arange(count) * (len(subset) - 1) // (count - 1))
        with generators_set_aside(), suppress(DataError):
            # One at a time, so that a dataset's `__getitems__` is asked only for real batches.
            tables = map(subset.source.read_once, subset.ids(positions)[:, None])
            records = [{name: column.values() for name, column in table.items()} for table in tables]
            return _short(function_digest(records) + subset.digest().removeprefix(subset.source.fingerprint))[:8]
    return None


def _steady_sample(subset: Subset) -> str | None:
    """A user's code may give other values each time, which would make the ranks' states differ."""
    sample = _sample(subset)
    return None if subset.source.runs_user_code and sample != _sample(subset) else sample


def _short(digest: str) -> str:
    return f"{checksum(digest.encode()):016x}"[:12]
