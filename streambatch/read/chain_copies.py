"""Says which sources are read through a seekable copy. That follows from the index, never from what a cache holds."""

import numpy as np

from streambatch.core.ranges import changes, edges_of, runs_of
from streambatch.plan.paged import is_huge
from streambatch.sources.subset import Subset, Subsets

_ENOUGH_CHAINS = 20
"""So many chains of equal size can be shuffled and shared as they are. Plans depend on it."""

_LARGE_SOURCE = 10_000_000_000
_ENOUGH_LARGE_CHAINS = 10
"""Above so many stored bytes a copy is costly, so it is made only where fewer chains than this would mix badly."""


def sources_to_copy(subsets: Subsets) -> dict[int, int]:
    """The uncompressed bytes of each source that has too few chains, by its number in `subsets.sources`."""
    parts: list[list[Subset]] = [[] for _ in subsets.sources]
    for part, source in zip(subsets.parts, subsets.source_of_part.tolist(), strict=True):
        parts[source].append(part)
    return {source: size for source, size in enumerate(map(_size_of_copy, parts)) if size}


def _size_of_copy(parts: list[Subset]) -> int:
    """It is 0 unless one chain holds so much of a part that no shuffle can spread it. The parts have one source."""
    # By each chain's first id: its stored and its uncompressed bytes, up to the last block that is selected.
    chains: dict[int, list[int]] = {}
    largest_fraction = 0.0
    for part in parts:
        if part.pages is not None and is_huge(part.pages):  # It has too many blocks to look at.
            continue
        blocks = part.blocks()
        selected = part.by_block(blocks)[0]
        chained = np.unique(selected[blocks.chains[selected] >= 0])
        if not len(chained):
            continue
        edges = changes(blocks.chains[chained])
        sizes = np.add.reduceat(blocks.sizes[chained], edges[:-1])[np.diff(edges) > 1]
        largest_fraction = max(largest_fraction, sizes.max(initial=0) / blocks.sizes[selected].sum())
        chain_edges, lasts = changes(blocks.chains), chained[edges[1:] - 1]
        firsts = chain_edges[runs_of(chain_edges, lasts)]
        before = np.stack([edges_of(blocks.fetched_sizes), edges_of(blocks.sizes)], axis=1)
        needed = before[lasts + 1] - before[firsts]
        for first_id, both in zip(blocks.edges[firsts].tolist(), needed.tolist(), strict=True):
            chains[first_id] = max(both, chains.get(first_id, both))
    enough = _ENOUGH_LARGE_CHAINS if sum(stored for stored, _ in chains.values()) > _LARGE_SOURCE else _ENOUGH_CHAINS
    return sum(size for _, size in chains.values()) if largest_fraction * enough > 1 else 0
