"""When each block of a chain is drawn. A chain must run front to back, and only a few can be open at once.

A consumer whose share starts inside a chain reads that chain from its start. So the epoch is divided into parts, one
for each of eight consumers, and nearly every chain lies within one part. There the chains wait in a few queues, which
run side by side.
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
_CHAINS_PER_QUEUE_AND_RANK = 32
"""More chains than a step needs are open only if each rank goes through so many in a queue."""


def chain_times(chains: Ints, counts: Ints, seed: Seed, buffer_size: int, buffers: int, ranks: int) -> Array:
    """For blocks with these chains and numbers of records, the fraction of the epoch at which each is drawn."""
    chain = np.unique(chains, return_inverse=True)[1]
    count, per_rank = int(chain.max()) + 1, -(-_CHAINS_PER_STEP // ranks)
    parts = _count_parts(np.bincount(chain, counts), per_rank, ranks)
    # Each part draws its chains evenly from all over the storage.
    turn = draw.stable_order(draw.stratified(0, count, parts, (*seed, "chains"))).argsort()[chain]

    # A share that began in the last buffer of a part would read all of that part's chains. Shares do not start at
    # exact places, so each part starts a little more than a buffer early.
    edges = np.arange(parts + 1) / parts
    edges[1:-1] -= 1.1 / max(buffers, FEWEST_BUFFERS)
    # That leaves the first part short. It gets the heads of several chains, so that it has enough for a step.
    first_turns = np.where(turn < per_rank, np.minimum(turn, per_rank // 2), turn)
    order = np.lexsort((_progress(chain), first_turns))
    part = np.empty_like(chain)
    part[order] = np.searchsorted(edges, edges_of(counts[order])[:-1] / counts.sum(), "right") - 1

    # A part has under twice the chains that a rank needs, unless there are many. They then all start and end with it.
    wanted = max(count // (_CHAINS_PER_QUEUE_AND_RANK * ranks), 2 * per_rank - 1)
    queues = min(wanted, max(_most_open(buffer_size), per_rank))
    queue = np.empty_like(chain)
    for number in np.unique(part).tolist():  # A queue has neighbouring chains, so that the open ones lie far apart.
        own = np.unique(chain[part == number], return_inverse=True)[1]
        queue[part == number] = number * queues + own * queues // (own.max() + 1)
    times: Array = edges[part] + np.diff(edges)[part] * _progress_in_queues(queue, turn)
    return times


def chain_times_of_version_1(chains: Ints, seed: Seed, buffer_size: int) -> Array:
    """Each queue is spread over the whole epoch."""
    chain = np.unique(chains, return_inverse=True)[1]
    turn = draw.permutation(int(chain.max()) + 1, (*seed, "chains"))[chain]
    return _progress_in_queues(turn % _most_open(buffer_size), turn)


def _most_open(buffer_size: int) -> int:
    return min(max(buffer_size // _BYTES_PER_OPEN_CHAIN, 4), 32)


def _count_parts(records: Array, per_rank: int, ranks: int) -> int:
    """The ranks times a power of two, as long as each part has enough chains of so many records, and none dominates."""
    most = min(_MOST_PARTS, min(len(records), int(2 * records.sum() // records.max())) // per_rank)
    return ranks << (most // ranks).bit_length() - 1 if most >= ranks else 1


def _progress_in_queues(queue: Ints, turn: Ints) -> Array:
    """How far through its queue each block is, where the chains of a queue take these turns."""
    order, progress = np.lexsort((turn, queue)), np.empty(len(queue))
    progress[order] = _progress(queue[order])
    return progress


def _progress(keys: Ints) -> Array:
    """How far through its run of equal keys each one is, between 0 and 1."""
    sizes = np.diff(changes(keys))
    progress: Array = (ramps(sizes) + 0.5) / np.repeat(sizes, sizes)
    return progress
