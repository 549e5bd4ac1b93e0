"""The few pages that are in use, of an index that is too large to hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import runs_of
from streambatch.formats.base import SEEKABLE, Blocks, Shard
from streambatch.index.base import Index
from streambatch.index.listing import map_requests
from streambatch.sources.base import BlockMap

PAGES_KEPT = 36
"""Room for two sets of the pages that are shuffled together."""

_MOST_PAGES_NEAR = 128


@dataclass(frozen=True, eq=False)
class LoadedPage:
    """The shards and blocks of one page, or of a whole index. `map` numbers its records from 0."""

    shards: Sequence[Shard]
    blocks: Blocks
    map: BlockMap

    @classmethod
    def of(cls, shards: Sequence[Shard], blocks: Blocks) -> Self:
        # The index numbers chains within each shard, and a map numbers them throughout.
        chains, chained = blocks.chain.copy(), blocks.chain != SEEKABLE
        chains[chained] = np.unique(blocks.shard[chained] << 32 | chains[chained], return_inverse=True)[1]
        return cls(shards, blocks, BlockMap(blocks.records, blocks.raw_size, chains, blocks.size))


class LoadedPages:
    """The pages that were used last. Threads may share it."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._kept: dict[int, LoadedPage] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedPages, (self.index,)

    def get(self, numbers: list[int]) -> list[LoadedPage]:
        kept = self._kept  # It is replaced and never changed, so no lock is needed that a fork could inherit.
        if missing := [number for number in numbers if number not in kept]:
            is_local = any(page.shards[0].location.is_local for page in islice(kept.values(), 1))
            fetched = map_requests(self.index.page, missing, remote=not is_local)
            wanted = {number: kept[number] for number in numbers if number in kept}
            wanted |= {number: LoadedPage.of(*page) for number, page in zip(missing, fetched, strict=True)}
            others = [pair for pair in self._kept.items() if pair[0] not in wanted]
            kept = self._kept = wanted | dict(others[: max(0, PAGES_KEPT - len(wanted))])
        return [kept[number] for number in numbers]

    def blocks_near(self, ids: Ints) -> BlockMap | None:
        """The blocks of the pages that hold these records, and a block of no bytes for each gap between those.

        None if they lie in so many pages that it is better to fetch all blocks.
        """
        edges, ids = self.index.pages, np.sort(ids)
        numbers = np.unique(runs_of(edges, ids)).tolist()
        if len(numbers) > _MOST_PAGES_NEAR:
            return None
        columns: list[Ints] = []
        reached = 0
        for number, page in zip(numbers, self.get(numbers), strict=True):
            first_id, blocks = edges.item(number), page.map
            # A page has fewer chains than records, so no two pages' chains get the same number.
            chains = np.where(blocks.chains == SEEKABLE, SEEKABLE, blocks.chains + first_id)
            columns += [_gap(first_id - reached), np.array([blocks.counts, blocks.sizes, chains, blocks.fetched_sizes])]
            reached = edges.item(number + 1)
        rows = np.concatenate([*columns, _gap(self.index.records - reached)], axis=1)
        return BlockMap(*rows[:, rows[0] > 0])


def _gap(records: int) -> Ints:
    return np.array([[records], [0], [SEEKABLE], [0]])
