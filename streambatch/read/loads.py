"""Works out what a consumer holds in memory when, and what it must fetch for that. No I/O happens here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, expand, runs_of
from streambatch.plan.cut import Batches
from streambatch.plan.draw import stable_order
from streambatch.plan.lanes import Feed, Segment
from streambatch.plan.packing import PLACE_MASK
from streambatch.sources.subset import Subset, Subsets

_LOADS_PER_BUFFER = 8


@dataclass(frozen=True, eq=False)
class Stock:
    """One source's records in a load: their `ids` in increasing order, and about how many bytes they take.

    The rows `fetched` come from the blocks `blocks`, one for each; the rows `inherited` are in the previous load.
    `kept` has the ids that are here for later loads.
    """

    ids: Ints
    size: int
    fetched: Ints
    blocks: Ints
    inherited: Ints
    kept: Ints


@dataclass(frozen=True, eq=False)
class Load:
    """Batches whose records are in memory together. Record `places[i]` is row `rows[i]` of stock `sources[i]`."""

    batches: Batches
    places: Ints
    sources: Ints
    rows: Ints
    stocks: dict[int, Stock]

    @property
    def size(self) -> int:
        return sum(stock.size for stock in self.stocks.values())


@dataclass(frozen=True)
class LoadPlanner:
    """A load is a segment, or with `on_demand`, a few batches of one.

    Records that later batches need are kept from load to load if they come at no cost, so no block is read twice.
    With `repeats`, as in a mixture, a record that has been delivered may be needed again.
    """

    subsets: Subsets
    buffer_size: int
    on_demand: bool
    repeats: bool

    @cached_property
    def is_local(self) -> bool:
        return not any(part.source.is_remote for part in self.subsets.parts)

    def has_room(self, sizes: Sequence[int]) -> bool:
        """Whether to start another load while loads of these sizes are in memory or on their way."""
        if len(sizes) < 2 or not self.on_demand:
            return len(sizes) < 2
        return len(sizes) < (3 if self.is_local else _LOADS_PER_BUFFER) and sum(sizes) < self.buffer_size

    def loads(self, feed: Feed) -> Iterator[Load]:
        stocks: dict[int, Stock] = {}
        for segment, following in pairwise(chain(feed, [Segment([])])):
            later = np.concatenate([segment.waiting, *following.batches])
            for batches, upcoming in self._divided(segment, later) if self.on_demand else [(segment.batches, later)]:
                load = self._load(batches, upcoming, stocks)
                stocks = load.stocks
                yield load

    def _divided(self, segment: Segment, later: Ints) -> Iterator[tuple[Batches, Ints]]:
        """Runs of the segment's batches, each with the later places that cannot be fetched alone."""
        places = np.concatenate([*segment.batches, later])
        sizes, shares_block = np.zeros(len(places), np.int64), np.zeros(len(places), bool)
        for source, where, ids in self.subsets.locate(places):
            part = self.subsets.parts[source]
            blocks, numbers = part.source.blocks, part.source.blocks.holding(ids)
            sizes[where] = blocks.sizes[numbers] // blocks.counts[numbers]
            shares_block[where] = (blocks.counts[numbers] > 1) | (blocks.chains[numbers] >= 0)
        edges = edges_of(np.array([len(batch) for batch in segment.batches]))
        load = edges_of(sizes)[edges[:-1]] // max(1, self.buffer_size // _LOADS_PER_BUFFER)
        for first, last in pairwise(changes(load).tolist()):
            yield segment.batches[first:last], places[edges[last] :][shares_block[edges[last] :]]

    def _load(self, batches: Batches, later: Ints, previous: dict[int, Stock]) -> Load:
        places = np.concatenate(batches)
        load = Load(batches, places, np.zeros_like(places), np.zeros_like(places), {})
        due = {source: (where, ids) for source, where, ids in self.subsets.locate(places)}
        upcoming = {source: ids for source, _, ids in self.subsets.locate(np.sort(later & PLACE_MASK))}
        for source in sorted(due.keys() | upcoming.keys()):
            where, ids = due.get(source, (NOTHING, NOTHING))
            order, held = stable_order(ids), self._held(previous[source]) if source in previous else NOTHING
            needed = ids[order]
            stock = _stock(self.subsets.parts[source], needed, upcoming.get(source, NOTHING), held)
            load.stocks[source], load.sources[where] = stock, source
            load.rows[where[order]] = np.arange(len(needed)) if stock.ids is needed else runs_of(stock.ids, needed)
        return load

    def _held(self, previous: Stock) -> Ints:
        """The ids that the next load may take over. A load on demand does not look ahead for large records."""
        return previous.ids if self.repeats or self.on_demand else previous.kept


def _stock(part: Subset, needed: Ints, upcoming: Ints, held: Ints) -> Stock:
    """All arguments are ids in increasing order, and only `held` is free of repeats."""
    blocks, block_edges = part.source.blocks, part.source.blocks.edges
    coming = runs_of(block_edges, np.delete(needed, _occurrences(held, needed)))
    coming = coming[changes(coming)[:-1]]
    free = _between(block_edges[coming], block_edges[coming + 1], upcoming)
    kept = _distinct(upcoming[np.sort(np.concatenate([free, _occurrences(held, upcoming)]))])
    ids = _distinct(np.sort(np.concatenate([needed, kept])) if len(kept) else needed)
    numbers, inherited = runs_of(block_edges, ids), _occurrences(held, ids)
    edges = changes(numbers)
    size = (np.diff(edges) * blocks.sizes[numbers[edges[:-1]]] // blocks.counts[numbers[edges[:-1]]]).sum()
    fetched = np.delete(np.arange(len(ids)), inherited)
    return Stock(ids, int(size), fetched, numbers[fetched], inherited, kept)


def _between(starts: Ints, stops: Ints, ascending: Ints) -> Ints:
    """The positions of the values that lie in any of these ranges."""
    firsts = ascending.searchsorted(starts)
    return expand(firsts, ascending.searchsorted(stops) - firsts)


def _occurrences(wanted: Ints, ascending: Ints) -> Ints:
    return _between(wanted, wanted + 1, ascending) if len(wanted) else NOTHING


def _distinct(ascending: Ints) -> Ints:
    return ascending[changes(ascending)[:-1]] if (ascending[1:] == ascending[:-1]).any() else ascending
