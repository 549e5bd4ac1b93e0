"""When each block of a chain is drawn. A chain must run front to back, and only a few can be open at once.

A consumer whose share starts inside a chain reads that chain from its start. So the epoch is divided into parts, one
for each of eight consumers, and nearly every chain lies within one part. There the chains form a few sequences, which
run side by side. A sequence reads one chain after another.
"""

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import changes, edges_of, ramps
from streambatch.plan import draw
from streambatch.plan.draw import Seed

FEWEST_BUFFERS = 44
"""A consumer has one or two buffers in common with the next. With so many, eight read the data about 1.3 times."""

_MOST_PARTS = 8
_CHAINS_PER_STEP = 8
_BYTES_PER_OPEN_CHAIN = 8_000_000
_CHAINS_PER_SEQUENCE_AND_RANK = 32
"""More chains than a step needs are open only if each rank goes through so many in a sequence."""


def chain_times(chains: Ints, counts: Ints, seed: Seed, buffer_size: int, buffers: int, ranks: int) -> Array:
    """For blocks with these chains and numbers of records, the fraction of the epoch at which each is drawn."""
    chain = np.unique(chains, return_inverse=True)[1]
    count, per_rank = int(chain.max()) + 1, -(-_CHAINS_PER_STEP // ranks)
    parts = _count_parts(np.bincount(chain, counts), per_rank, ranks)
    # Each part draws its chains evenly from all over the storage.
    chain_position = draw.stable_order(draw.stratified(0, count, parts, (*seed, "chains"))).argsort()[chain]

    # A share that began in the last buffer of a part would read all of that part's chains. Shares do not start at
    # exact places, so each part starts a little more than a buffer early.
    edges = np.arange(parts + 1) / parts
    edges[1:-1] -= 1.1 / max(buffers, FEWEST_BUFFERS)
    # That leaves the first part short. It gets the heads of several chains, so that it has enough for a step.
    early_positions = np.where(chain_position < per_rank, np.minimum(chain_position, per_rank // 2), chain_position)
    order = np.lexsort((_progress(chain), early_positions))
    part = np.empty_like(chain)
    part[order] = np.searchsorted(edges, edges_of(counts[order])[:-1] / counts.sum(), "right") - 1

    # A part has under twice the chains that a rank needs, unless there are many. They then all start and end with it.
    wanted = max(count // (_CHAINS_PER_SEQUENCE_AND_RANK * ranks), 2 * per_rank - 1)
    sequences = min(wanted, max(_most_open(buffer_size), per_rank))
    sequence = np.empty_like(chain)
    for number in np.unique(part).tolist():  # A sequence has neighbouring chains, so that the open ones lie far apart.
        own = np.unique(chain[part == number], return_inverse=True)[1]
        sequence[part == number] = number * sequences + own * sequences // (own.max() + 1)
    times: Array = edges[part] + np.diff(edges)[part] * _progress_in_sequences(sequence, chain_position)
    return times


def chain_times_of_version_1(chains: Ints, seed: Seed, buffer_size: int) -> Array:
    """Each sequence is spread over the whole epoch."""
    chain = np.unique(chains, return_inverse=True)[1]
    chain_position = draw.permutation(int(chain.max()) + 1, (*seed, "chains"))[chain]
    return _progress_in_sequences(chain_position % _most_open(buffer_size), chain_position)


def _most_open(buffer_size: int) -> int:
    return min(max(buffer_size // _BYTES_PER_OPEN_CHAIN, 4), 32)


def _count_parts(records: Array, per_rank: int, ranks: int) -> int:
    """The ranks times a power of two, such that each part has enough chains. `records` has each chain's size."""
    most = min(_MOST_PARTS, min(len(records), int(2 * records.sum() // records.max())) // per_rank)
    return ranks << (most // ranks).bit_length() - 1 if most >= ranks else 1


def _progress_in_sequences(sequence: Ints, chain_position: Ints) -> Array:
    """How far through its sequence each block is. The chains of a sequence come in order of `chain_position`."""
    order, progress = np.lexsort((chain_position, sequence)), np.empty(len(sequence))
    progress[order] = _progress(sequence[order])
    return progress


def _progress(keys: Ints) -> Array:
    """How far through its run of equal keys each one is, between 0 and 1."""
    sizes = np.diff(changes(keys))
    progress: Array = (ramps(sizes) + 0.5) / np.repeat(sizes, sizes)
    return progress
