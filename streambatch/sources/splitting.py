"""Dealing records at random into parts that do not overlap."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of
from streambatch.plan import draw
from streambatch.plan.mixing import quotas_of


def split_records(count: int, shares: Sequence[float], seed: int) -> list[Ints]:
    """The increasing positions in each part. `shares` are fractions or counts."""
    edges = _edges(count, shares)
    order = draw.permutation(count, (seed, "split"))
    return [np.sort(order[start:stop]) for start, stop in pairwise(edges)]


def split_groups(groups: Ints, shares: Sequence[float], seed: int) -> list[Ints]:
    """Like `split_records`, but records with the same number in `groups` stay together."""
    sizes = np.bincount(groups)
    order = draw.permutation(len(sizes), (seed, "split"))
    wanted, ends = _edges(len(groups), shares), edges_of(sizes[order])
    needing = [int(share > 0) for share in shares]
    if sum(needing) > len(sizes):
        raise ValueError(f"{len(sizes)} group(s) cannot fill {sum(needing)} parts; split by something finer")
    part_of_group, start = np.empty(len(sizes), np.int64), 0
    for part, needs_one in enumerate(needing):
        # Each part ends at the group's end that is nearest to its share, and leaves a group for every later part.
        nearest = int(np.abs(ends - wanted[part + 1]).argmin())
        stop = min(max(nearest, start + 1), len(sizes) - sum(needing[part + 1 :])) if needs_one else start
        part_of_group[order[start:stop]] = part
        start = stop
    return [np.flatnonzero(part_of_group[groups] == part) for part in range(len(shares))]


def group_numbers(keys: Array, name: str) -> Ints:
    """Number the distinct keys from 0, in the order in which they first appear."""
    missing = (
        np.isnan(keys) if keys.dtype.kind == "f" else np.equal(keys, np.array(None)) if keys.dtype == object else None
    )
    if missing is not None and missing.any():
        raise ValueError(
            f"record {missing.argmax()} has no {name}, so it belongs to no group; leave such records out with filter"
        )
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return draw.stable_order(draw.stable_order(firsts))[numbers]


def _edges(count: int, shares: Sequence[float]) -> Ints:
    are_counts = all(isinstance(share, int | np.integer) for share in shares) and sum(shares) == count
    if any(not share >= 0 for share in shares) or not (are_counts or math.isclose(sum(shares), 1)):
        raise ValueError(f"{list(shares)} must be fractions that sum to 1, or counts that sum to {count}")
    return edges_of(np.array(shares if are_counts else quotas_of(shares, count)))
