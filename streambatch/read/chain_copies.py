"""Says which sources are read through a seekable copy. That follows from the index, never from what a cache holds."""

import logging

import numpy as np

from streambatch.core.ranges import changes
from streambatch.formats.chains import COPIES_SIZE
from streambatch.plan.paged import is_huge
from streambatch.sources.subset import Subset, Subsets

logger = logging.getLogger("streambatch")

_ENOUGH_CHAINS = 20
"""So many chains of equal size can be shuffled and shared as they are. Plans depend on it."""

_MOST_COPIED = COPIES_SIZE // 2
"""The limit on a source's stored bytes, since a copy may be less well compressed. Plans depend on it."""


def sources_to_copy(subsets: Subsets) -> dict[int, int]:
    """The uncompressed bytes of each source that has too few chains, by its number in `subsets.sources`."""
    parts: list[list[Subset]] = [[] for _ in subsets.sources]
    for part, source in zip(subsets.parts, subsets.source_of_part.tolist(), strict=True):
        parts[source].append(part)
    return {source: size for source, size in enumerate(map(_size_of_copy, parts)) if size}


def _size_of_copy(parts: list[Subset]) -> int:
    """It is 0 unless one chain holds so much of a part that no shuffle can spread it. The parts have one source."""
    chains: dict[int, list[int]] = {}  # the stored and uncompressed size of each chain in use, by its first id
    too_few = False
    for part in parts:
        if part.pages is not None and is_huge(part.pages):  # It has many shards, and too many blocks to look at.
            continue
        blocks = part.blocks()
        selected = part.by_block(blocks)[0]
        chained = selected[blocks.chains[selected] >= 0]
        if not len(chained):
            continue
        used, chain, counts = np.unique(blocks.chains[chained], return_inverse=True, return_counts=True)
        sizes = np.bincount(chain, blocks.sizes[chained])[counts > 1]
        too_few |= bool(sizes.max(initial=0) * _ENOUGH_CHAINS > blocks.sizes[selected].sum())
        firsts = changes(blocks.chains)[:-1]
        in_use = np.isin(blocks.chains[firsts], used)
        whole_sizes = np.add.reduceat(np.stack([blocks.fetched_sizes, blocks.sizes], axis=1), firsts)
        chains.update(zip(blocks.edges[firsts[in_use]].tolist(), whole_sizes[in_use].tolist(), strict=True))
    if not too_few:
        return 0
    stored, size = map(sum, zip(*chains.values(), strict=True))
    if stored > _MOST_COPIED:
        logger.warning(
            "the source is %d compressed file(s) or row group(s) that can only be read front to back. At %.0f GB they "
            "are too large to copy to the cache, so they are shuffled and shared poorly; repack them with "
            "`streambatch write SOURCE OUTPUT`",
            len(chains),
            stored / 1e9,
        )
        return 0
    return int(size)
