"""Lets many filters of one dataset, as for balancing classes, draw each block at the same time.

Each source goes through the blocks in its own order and at its own pace, so a block with records of 50 classes would
be read 50 times. Here an epoch keeps its records, but takes them in order of their blocks. The price is that a record
which the epoch repeats has all its repeats in one buffer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, changes, edges_of, runs_of
from streambatch.plan.blocks import DrawnBlocks, SourceBlocks
from streambatch.plan.buffers import EndlessOrder, OffsetRange, RecordOrder
from streambatch.plan.draw import Seed

_MANY_SOURCES = 4


class _Runs(NamedTuple):
    """Runs of places that each lie in one entry of `StoredBlocks`. A run is taken `times` times in a row."""

    entries: Ints
    starts: Ints
    counts: Ints
    first_repeat: Ints
    times: Ints

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def records(self) -> Ints:
        return self.counts * self.times


class StoredBlocks:
    """Where the places of all sources are stored. The arrays have an entry for each block of each source."""

    def __init__(self, sources: Sequence[SourceBlocks]) -> None:
        datasets = [np.full(len(source.selected), source.dataset) for source in sources]
        rows = [
            (one.selected, one.counts, one.sizes, one.room(), np.where(one.copied, -1, one.chains), one.first_ids)
            for one in sources
        ]
        columns = map(np.concatenate, zip(*rows, strict=True))
        self.selected, self.counts, self.sizes, self.room, chains, first_ids = columns
        self.datasets, self.edges = np.concatenate(datasets), edges_of(self.selected)
        # These two are the same for all sources that select from one dataset, and differ between datasets.
        self.numbers = self.datasets * (first_ids.max() + 1) + first_ids
        self.chains = np.where(chains < 0, -1, self.datasets * (chains.max() + 1) + chains)

    @classmethod
    def if_shared(cls, sources: Sequence[SourceBlocks]) -> Self | None:
        """`None` unless the sources have more blocks in common than neighbouring slices do."""
        if len({source.dataset for source in sources}) == len(sources):
            return None
        stored = cls(sources)
        return stored if len(np.unique(stored.numbers)) + len(sources) < len(stored.numbers) else None

    def join(
        self, orders: Sequence[RecordOrder], ranges: Sequence[OffsetRange], seed: Seed, repeat_stride: int
    ) -> tuple[list[RecordOrder], list[OffsetRange]]:
        """The arguments for `Buffers`, with one order in place of those that are better read together."""
        parts, buffer_size = dict(enumerate(zip(orders, ranges, strict=True))), orders[0].buffer_size
        rooms = [int(np.ptp(order.room_before(np.array(offset_range)))) for order, offset_range in parts.values()]
        by_dataset: dict[int, dict[int, _Runs]] = defaultdict(dict)
        for source, (order, offset_range) in parts.items():
            if rooms[source]:  # a source with random access takes no room
                runs = _Runs.joined(list(self._runs(order, *offset_range)))
                # A source in fewer blocks than there are buffers stays on its own, or most buffers would lack it.
                if _is_spread(runs, sum(rooms) // buffer_size + 1):
                    by_dataset[self.datasets.item(runs.entries[0])][source] = runs

        for dataset, of_dataset in by_dataset.items():
            runs = _Runs.joined(list(of_dataset.values()))
            # A few sources keep their repeats in order, unless that costs a great deal of reading.
            keeps_order = len(of_dataset) < _MANY_SOURCES and (runs.first_repeat + runs.times).max() > 1
            if self._saves_reading(runs, 10 if keeps_order else 1.5):
                order = _ByBlock(self, runs, (*seed, "together", dataset), buffer_size, repeat_stride)
                parts = {source: part for source, part in parts.items() if source not in of_dataset}
                parts[min(of_dataset)] = order, (0, order.records)
        return [order for order, _ in parts.values()], [offset_range for _, offset_range in parts.values()]

    def _runs(self, order: RecordOrder, start: int, stop: int) -> Iterator[_Runs]:
        """The records between two offsets. Whole cycles have the same records, so the first stands for all."""
        size, offset = order.records, start
        while offset < stop:
            cycle, within = divmod(offset, size)
            times = 1 if within else max(1, (stop - offset) // size)
            end = min(stop, (cycle + 1) * size)
            for number, found in order.places(offset, end).items():  # what a change has left may be of several cycles
                places = np.sort(found)
                entries = runs_of(self.edges, places)
                edges = changes(entries, places - np.arange(len(places)))
                firsts, same = edges[:-1], np.ones(len(edges) - 1, np.int64)
                repeats = same * (number - start // size)
                yield _Runs(entries[firsts], places[firsts], np.diff(edges), repeats, same * times)
            offset += (end - offset) * times

    def _saves_reading(self, runs: _Runs, factor: float) -> bool:
        """Whether reading apart takes so many times the bytes of the blocks, and of the records that are delivered."""
        entries, sizes = runs.entries, self.sizes[runs.entries]
        apart = (sizes * runs.counts // self.selected[entries] * runs.times).sum()
        delivered = (sizes * runs.counts // self.counts[entries] * runs.times).sum()
        together = sizes[np.unique(self.numbers[entries], return_index=True)[1]].sum()
        return bool(apart > factor * max(together, delivered))


def _is_spread(runs: _Runs, blocks: int) -> bool:
    """Whether the records are spread at least as thinly as if they lay evenly in so many blocks."""
    records = np.bincount(runs.entries - runs.entries.min(), runs.records).astype(np.int64).tolist()
    return bool(sum(records) ** 2 >= blocks * sum(count * count for count in records))


class _ByBlock(EndlessOrder):
    """One cycle through the items of some runs. It numbers them block by block, and shuffles those numbers."""

    def __init__(self, stored: StoredBlocks, runs: _Runs, seed: Seed, buffer_size: int, repeat_stride: int) -> None:
        order = np.argsort(stored.numbers[runs.entries], kind="stable")
        self._runs = runs = _Runs(*(column[order] for column in runs))
        self._edges, self._repeat_stride, entries = edges_of(runs.records), repeat_stride, runs.entries
        firsts = changes(stored.numbers[entries])[:-1]
        counts = np.add.reduceat(runs.records, firsts)
        room = np.add.reduceat(stored.room[entries] * runs.counts // stored.selected[entries] * runs.times, firsts)
        blocks = DrawnBlocks(self._edges[firsts], counts, room, stored.chains[entries[firsts]], on_demand=False)
        super().__init__(blocks, seed, buffer_size)

    def places(self, start: int, stop: int) -> dict[int, Ints]:
        """Gives items in place of places, with the repeat already added, since all are in one cycle here."""
        numbers, runs = super().places(start, stop).get(0, NOTHING), self._runs
        run = np.searchsorted(self._edges, numbers, "right") - 1
        repeat, within = np.divmod(numbers - self._edges[run], runs.counts[run])
        return {0: runs.starts[run] + within + (runs.first_repeat[run] + repeat) * self._repeat_stride}
