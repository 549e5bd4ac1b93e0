"""Works out which records a consumer holds for each load, and which of them it must fetch. No I/O happens here."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, starmap

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, expand, runs_of
from streambatch.plan.draw import stable_order
from streambatch.plan.planner import PlannedBatches
from streambatch.plan.settings import LengthField
from streambatch.read.batch_memory import BatchMemory
from streambatch.read.load import Load
from streambatch.sources.base import BlockMap, Source
from streambatch.sources.subset import Subsets

_LOADS_PER_BUFFER = 6


@dataclass(frozen=True, eq=False)
class WantedRecords:
    """What one load needs of one source. Its records are held in a table with a row for each of `ids`.

    Attributes:
        ids: The records to hold, in increasing order.
        size: About how many bytes they take.
        fetched, blocks: The rows that must be read, and the block of each.
        inherited: The rows whose records the previous load has already.
        kept: The ids that are held for the sake of later loads.
        where, rows: The positions in the load of this source's records, and the row of each.
        block_map: What the numbers in `blocks` refer to.
    """

    ids: Ints
    size: int
    fetched: Ints
    blocks: Ints
    inherited: Ints
    kept: Ints
    where: Ints
    rows: Ints
    block_map: BlockMap


WantedBySource = dict[int, WantedRecords]
"""A `WantedRecords` for each source that is read ahead, by its number in `Subsets.sources`."""


def size_of(by_source: WantedBySource) -> int:
    return sum(wanted.size for wanted in by_source.values())


@dataclass(frozen=True)
class LoadPlanner:
    """Divides a consumer's batches into loads. Records that a later load needs are kept, so no block is read twice.

    Attributes:
        on_demand: Whether records are so large that a load is a few batches, rather than all from one buffer.
        repeats: Whether a record may be needed again after its batch, as in a mixture.
        too_few_chains: The sources whose blocks are planned as if all could seek, with their uncompressed bytes.
    """

    subsets: Subsets
    buffer_size: int
    on_demand: bool
    repeats: bool
    too_few_chains: Mapping[int, int] = field(default_factory=dict)
    length_fields: Sequence[LengthField] = ()

    @property
    def is_large_and_local(self) -> bool:
        """Such records are read quickly, and stay in the memory that they were read into."""
        return self.on_demand and not self.subsets.is_remote

    @property
    def copied(self) -> Collection[int]:
        """The sources that are read through a copy. A little data is as well read from its start for each load."""
        return self.too_few_chains if sum(self.too_few_chains.values()) * 4 > self.buffer_size else ()

    @property
    def room_for_copies(self) -> int:
        """Enough that the copies of a mixture's sources never push one another out."""
        return sum(self.too_few_chains.values()) * 5 // 4

    def has_room(self, sizes: Sequence[int]) -> bool:
        """Whether to start another load while loads of these sizes are in memory or on their way."""
        if len(sizes) < 2 or not self.on_demand:
            return len(sizes) < 2
        return len(sizes) < (_LOADS_PER_BUFFER if self.subsets.is_remote else 3) and sum(sizes) < self.buffer_size

    def loads(self, batch_iterator: Iterator[PlannedBatches]) -> Iterator[tuple[Load, WantedBySource]]:
        """Each load, still without its tables, and what it takes to fill them."""
        by_source: WantedBySource = {}
        for planned, following in pairwise(chain(batch_iterator, [None])):
            assert planned is not None
            sources, ids = self.subsets.identify(planned.places)
            batch_slices = list(starmap(slice, pairwise(edges_of(planned.sizes).tolist())))
            whole = Load(
                planned.places, planned.pieces, self._repeats(planned), planned.lengths, sources, ids, batch_slices, []
            )
            later = np.concatenate([planned.waiting, following.places if following else NOTHING])
            for load, upcoming in self._divided(whole, later) if self.on_demand else [(whole, later)]:
                by_source = self._wanted_by_source(load, upcoming, by_source)
                yield load, by_source

    def batch_memory(self, load: Load, by_source: WantedBySource) -> BatchMemory | None:
        """Only for large records that one batch alone needs, because the user may change a batch in place."""
        if not self.on_demand or self.repeats or len(by_source) != 1:
            return None
        ((source, wanted),) = by_source.items()
        if len(wanted.kept) or not len(wanted.fetched) == len(wanted.ids) == len(wanted.where) == len(load.ids):
            return None
        return BatchMemory.of(load, self.subsets.sources[source].fields, self.length_fields)

    def _repeats(self, planned: PlannedBatches) -> Ints:
        """A record that is selected twice has two places, which then tell its repeats apart."""
        if any(part.has_repeats for part in self.subsets.parts):
            return planned.repeats * self.subsets.edges.item(-1) + planned.places
        return planned.repeats

    def _divided(self, whole: Load, later: Ints) -> Iterator[tuple[Load, Ints]]:
        """Loads of a fraction of a buffer, each with the later places that cannot be fetched alone."""
        places = np.concatenate([whole.places, later])
        sizes, shares_block = np.zeros(len(places), np.int64), np.zeros(len(places), bool)
        for source, where, ids in self.subsets.by_source(*self.subsets.identify(places)):
            blocks = self.subsets.sources[source].blocks_near(ids)
            numbers = blocks.holding(ids)
            sizes[where] = blocks.sizes[numbers] // blocks.counts[numbers]
            shares_block[where] = (blocks.counts[numbers] > 1) | (blocks.chains[numbers] >= 0)
        bytes_before = edges_of(sizes)[[batch_slice.start for batch_slice in whole.batch_slices]]
        for first, end in pairwise(changes(bytes_before // max(1, self.buffer_size // _LOADS_PER_BUFFER)).tolist()):
            rest = slice(whole.batch_slices[end - 1].stop, None)
            yield whole.part(first, end), places[rest][shares_block[rest]]

    def _wanted_by_source(self, load: Load, later: Ints, previous: WantedBySource) -> WantedBySource:
        subsets, by_source = self.subsets, {}
        due = {source: (where, ids) for source, where, ids in subsets.by_source(load.sources, load.ids)}
        upcoming = {source: ids for source, _, ids in subsets.by_source(*subsets.identify(later))}
        for source in sorted(due.keys() | upcoming.keys()):
            if subsets.sources[source].random_access:
                continue
            held = NOTHING
            if source in previous:  # Looking ahead does not find all repeats, so any held record may serve.
                held = previous[source].ids if self.repeats else previous[source].kept
            where, ids = due.get(source, (NOTHING, NOTHING))
            by_source[source] = _wanted_records(
                subsets.sources[source], where, ids, upcoming.get(source, NOTHING), held
            )
        return by_source


def _wanted_records(source: Source, where: Ints, due: Ints, upcoming: Ints, held: Ints) -> WantedRecords:
    """What it takes to have the ids `due` now and `upcoming` later, when the increasing ids `held` are at hand."""
    order, upcoming = stable_order(due), np.sort(upcoming)
    needed = due[order]
    blocks = source.blocks_near(np.concatenate([needed, held]))
    to_read = runs_of(blocks.edges, np.delete(needed, _occurrences(held, needed)))
    to_read = to_read[changes(to_read)[:-1]]
    # An upcoming record costs nothing to keep if its block is read anyway, or if it is held already.
    free = np.concatenate(
        [_between(blocks.edges[to_read], blocks.edges[to_read + 1], upcoming), _occurrences(held, upcoming)]
    )
    kept = _distinct(upcoming[np.sort(free)])
    ids = _distinct(np.sort(np.concatenate([needed, kept])) if len(kept) else needed)

    numbers, inherited = runs_of(blocks.edges, ids), _occurrences(held, ids)
    edges = changes(numbers)
    size = (np.diff(edges) * blocks.sizes[numbers[edges[:-1]]] // blocks.counts[numbers[edges[:-1]]]).sum()
    fetched = np.delete(np.arange(len(ids)), inherited)
    rows = np.empty_like(due)
    rows[order] = np.arange(len(needed)) if ids is needed else runs_of(ids, needed)
    return WantedRecords(ids, int(size), fetched, numbers[fetched], inherited, kept, where, rows, blocks)


def _between(starts: Ints, stops: Ints, ascending: Ints) -> Ints:
    """The positions of the values that lie in any of these ranges."""
    firsts = ascending.searchsorted(starts)
    return expand(firsts, ascending.searchsorted(stops) - firsts)


def _occurrences(wanted: Ints, ascending: Ints) -> Ints:
    """The positions of the values that are among `wanted`."""
    return _between(wanted, wanted + 1, ascending) if len(wanted) else NOTHING


def _distinct(ascending: Ints) -> Ints:
    return ascending[changes(ascending)[:-1]] if (ascending[1:] == ascending[:-1]).any() else ascending
