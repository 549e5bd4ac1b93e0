"""Zstd frames that hold their content as it is, for blocks that compression would hardly shrink."""

import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from streambatch.formats.base import Blocks, Pieces, checksum_of_parts

_STEP = 128 << 10
_HEADER = struct.Struct("<4sBBQ")
_MOST_STEPS = 500  # one read takes up to 1,024 buffers
_FULL_STEP = (_STEP << 3).to_bytes(3, "little")


def frame(raw: bytes) -> bytes:
    return b"".join(_parts(memoryview(raw)))


def _parts(content: memoryview) -> list[bytes | memoryview]:
    """A frame as its header, and then each step's framing and content."""
    parts: list[bytes | memoryview] = [_HEADER.pack(b"\x28\xb5\x2f\xfd", 0xC0, 0x38, len(content))]
    last = (len(content) - 1) // _STEP * _STEP
    for start in range(0, last, _STEP):
        parts += _FULL_STEP, content[start : start + _STEP]
    parts += (len(content) - last << 3 | 1).to_bytes(3, "little"), content[last:]
    return parts


def may_all_be(blocks: Blocks) -> bool:
    steps = -(-blocks.raw_size // _STEP)
    return bool(((steps <= _MOST_STEPS) & (blocks.size == _HEADER.size + 3 * steps + blocks.raw_size)).all())


def read_contents(pieces: Pieces, scatter: Callable[[int, list[Any], int], int]) -> bool:
    """Read frames' content straight into raw pieces, which saves copying it once more.

    `scatter` takes a shard's number, buffers and an offset. Returns whether every block is just the frame that `frame`
    makes of its content, and matches its checksum. Each step is done for all blocks before the next, because Python
    is slow after a large copy has emptied the processor's caches.
    """
    blocks, data = pieces.blocks, pieces.data.data
    frames = [_parts(data[start:stop]) for start, stop in pairwise(pieces.edges.tolist())]
    targets = [[bytearray(len(part)) if type(part) is bytes else part for part in parts] for parts in frames]
    sizes = map(scatter, blocks.shard.tolist(), targets, blocks.offset.tolist())
    found = list(zip(sizes, map(checksum_of_parts, frames), strict=True))
    return targets == frames and found == list(zip(blocks.size.tolist(), blocks.checksum.tolist(), strict=True))
