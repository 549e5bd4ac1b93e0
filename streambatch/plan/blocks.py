"""The blocks that a shuffle draws, how much of a buffer each takes, and their random order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, changes, edges_of
from streambatch.plan import draw
from streambatch.plan.chain_order import chain_times, chain_times_of_version_1
from streambatch.plan.draw import Seed
from streambatch.plan.position import VERSION
from streambatch.plan.settings import Settings

_BOOKKEEPING = 160
"""The bytes that it takes to plan one record and to keep track of it in memory."""

_LARGE_RECORD = 32_768
"""From this size on, a record that is a block by itself is worth a request of its own."""

_ON_DEMAND_RECORDS = 8192
"""How many large records a buffer spans when each is fetched only when its batch is due."""

_JOINED_BYTES = 1_000_000


class SourceBlocks(NamedTuple):
    """All that planning knows of a source: its `BlockMap`, and how many records of each block are selected.

    Sources that select from the same data have the same `dataset`, in which these blocks start at `first_ids`.
    A source that is `copied` can seek in its chains, because they are read through a copy.
    """

    selected: Ints
    counts: Ints
    sizes: Ints
    chains: Ints
    random_access: bool = False
    dataset: int = 0
    first_ids: Ints = NOTHING
    copied: bool = False

    @property
    def records(self) -> int:
        return int(self.selected.sum())

    def room(self) -> Ints:
        """The bytes of a buffer that each block's selected records take."""
        if self.random_access:  # they are read when their batch is due, so a buffer can span any number of them
            return np.zeros_like(self.selected)
        stored = self.sizes * self.selected // self.counts
        # A record counts as at least 3/4 of its size plus its bookkeeping, so that tiny ones cannot overrun the buffer.
        room: Ints = np.maximum(stored, stored * 3 // 4 + _BOOKKEEPING * self.selected)
        return room

    def chains_to_follow(self, version: int) -> Ints:
        """The chains whose blocks must be drawn front to back, with -1 for all other blocks."""
        if version == 1:
            return self.chains
        lengths = np.diff(changes(self.chains))
        return np.where(self.copied | np.repeat(lengths == 1, lengths), -1, self.chains)

    def large(self) -> Array:
        """Which blocks are one large record that can be fetched alone."""
        large: Array = (self.counts == 1) & (self.sizes >= _LARGE_RECORD) & (self.chains < 0)
        return np.zeros_like(large) if self.random_access else large


@dataclass(frozen=True, eq=False)
class DrawnBlocks:
    """The blocks that have selected records, of one source or of several that are shuffled as one.

    Attributes:
        starts, counts: Each block's first place, and its number of places.
        room: The bytes of a buffer that each block takes.
        chains: Each block's chain, or -1.
        on_demand: Whether large records are fetched only when their batch is due, and so take little room.
        version: The plan's version.
        copied: Whether the blocks are stored in chains, but read through a copy.
    """

    starts: Ints
    counts: Ints
    room: Ints
    chains: Ints
    on_demand: bool
    version: int = VERSION
    copied: bool = False

    @classmethod
    def of(cls, sources: Sequence[tuple[int, SourceBlocks]], settings: Settings, on_demand: bool | None = None) -> Self:
        """`sources` has each source with its first place. `on_demand` is worked out from them unless it is given."""
        columns, chains_before = [], 0
        for first, source in sources:
            chains = source.chains_to_follow(settings.version)
            chains = np.where(chains < 0, -1, chains + chains_before)
            starts = first + edges_of(source.selected)[:-1]
            arrays = starts, source.selected, source.room(), chains, source.large()
            columns.append([array[source.selected > 0] for array in arrays])
            chains_before += int(source.chains.max(initial=-1)) + 1
        starts, counts, room, chains, large = map(np.concatenate, zip(*columns, strict=True))

        if _needs_on_demand(room, large, settings) if on_demand is None else on_demand:
            little = max(1, settings.buffer_size // _ON_DEMAND_RECORDS)
            return cls(starts, counts, np.where(large, np.minimum(room, little), room), chains, True, settings.version)

        # Neighbouring large records are drawn as one block, so that one request fetches them.
        joined_bytes = max(1, min(_JOINED_BYTES, settings.buffer_size // 256))
        joined = np.where(large, edges_of(room)[:-1] // joined_bytes, -1 - np.arange(len(room)))
        places_passed_over = starts - edges_of(counts)[:-1]
        firsts = changes(joined, places_passed_over)[:-1]
        counts, room = np.add.reduceat(counts, firsts), np.add.reduceat(room, firsts)
        copied = all(source.copied for _, source in sources)
        return cls(starts[firsts], counts, room, chains[firsts], False, settings.version, copied)

    def shuffled(self, seed: Seed, buffer_size: int, ranks: int = 1, fewest_buffers: int = 1) -> Ints:
        """An order in which every buffer draws evenly from all over the storage, and chains run front to back."""
        buffers = min(len(self.room), max(fewest_buffers, -(-int(self.room.sum()) // buffer_size)))
        times = draw.stratified(0, len(self.room), buffers, seed)
        chained = np.flatnonzero(self.chains >= 0)
        if len(chained):
            if self.version == 1:
                fractions = chain_times_of_version_1(self.chains[chained], seed, buffer_size)
            else:
                fractions = chain_times(self.chains[chained], self.counts[chained], seed, buffer_size, buffers, ranks)
            times[chained] = (fractions * (buffers << draw.FRACTION_BITS)).astype(np.int64)
        return draw.stable_order(times)


def _needs_on_demand(room: Ints, large: Array, settings: Settings) -> bool:
    """Whether nearly all the data is in large records, of which a buffer would hold too few to bucket them well."""
    if not settings.may_fetch_on_demand:
        return False
    total = int(room.sum())
    too_few = settings.buffer_size * len(room) < total * _ON_DEMAND_RECORDS // 4
    return too_few and int(room[large].sum()) * 10 >= total * 9
