"""Reads large arrays from local shards straight to where their batch needs them, which saves copying them again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from streambatch.core import memory
from streambatch.core.columns import Array, Arrays, Ints, Loose, Table
from streambatch.core.errors import DataError
from streambatch.formats import raw_frames
from streambatch.formats.base import Blocks, FetchedBlocks, Format, Shard
from streambatch.storage.open_files import LocalFile


@dataclass(frozen=True)
class Targets:
    """Memory for the field `name` of some records. `arrays` makes it, and `sizes` has each one's bytes."""

    name: str
    sizes: Ints
    arrays: Callable[[], list[Array]]


def expected_starts(targets: Targets, format: Format, blocks: Blocks) -> Ints | None:
    """Where each array should start in its block, if every block is one record and little else than that array."""
    if blocks.records.max() > 1 or targets.sizes.sum() * 8 < blocks.raw_size.sum() * 7:
        return None
    starts = format.array_starts(targets.name, targets.sizes, blocks.raw_size)
    return None if starts is None or ((starts < 0) | (starts + targets.sizes > blocks.raw_size)).any() else starts


def read_to_targets(
    targets: Targets,
    starts: Ints,
    format: Format,
    shards: Mapping[int, Shard],
    blocks: Blocks,
    file: Callable[[int], LocalFile],
) -> Table | None:
    """The blocks' table, or None if they are damaged or their arrays were not where `starts` says.

    The rest of each block is read to its usual place, around a gap. The format then parses it as ever, and so shows
    whether the gaps are just the arrays.
    """
    fetched = FetchedBlocks(shards, blocks, memory.sparse(int(blocks.raw_size.sum())), raw=True)
    data, arrays, gaps = fetched.data.data, targets.arrays(), fetched.edges[:-1] + starts
    contents = (
        (data[start:gap], array.reshape(-1).view(np.uint8).data, data[gap + array.nbytes : stop])
        for (start, stop), gap, array in zip(pairwise(fetched.edges.tolist()), gaps.tolist(), arrays, strict=True)
    )
    if not raw_frames.read_contents(blocks, contents, file):
        return None
    try:
        table = format.decode(fetched)
    except DataError:
        return None
    column = table.get(targets.name)
    if not isinstance(column, Arrays) or column.dtype != arrays[0].dtype:
        return None
    item = column.data.itemsize
    if (column.starts * item != gaps).any() or (column.sizes() * item != targets.sizes).any():
        return None
    return table | {targets.name: Loose(arrays, column.shapes, column.dtype, column.tensor)}
