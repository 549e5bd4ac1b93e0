"""Zstd frames that hold their content as it is, for blocks that compression would hardly shrink."""

import struct
from collections.abc import Callable
from itertools import pairwise

from streambatch.core.checksum import checksum_of_parts
from streambatch.formats.base import Blocks, FetchedBlocks
from streambatch.storage.open_files import LocalFile

_STEP = 128 << 10
_HEADER = struct.Struct("<4sBBQ")
_MOST_STEPS = 500  # one read takes up to 1,024 buffers


def frame(raw: bytes) -> bytes:
    parts: list[bytes | memoryview] = [_HEADER.pack(b"\x28\xb5\x2f\xfd", 0xC0, 0x38, len(raw))]
    for start in range(0, len(raw), _STEP):
        part = memoryview(raw)[start : start + _STEP]
        parts += (len(part) << 3 | (start + _STEP >= len(raw))).to_bytes(3, "little"), part
    return b"".join(parts)


def are_all(blocks: Blocks) -> bool:
    """Whether all these blocks of our own zstd shards are such frames. The size tells: a compressed one is smaller."""
    steps = -(-blocks.raw_size // _STEP)
    return bool(((steps <= _MOST_STEPS) & (blocks.size == _HEADER.size + 3 * steps + blocks.raw_size)).all())


def read_contents(fetched: FetchedBlocks, file: Callable[[int], LocalFile]) -> bool:
    """Read frames' content straight into `fetched.data` and their framing elsewhere, which saves copying it once more.

    `file` opens a shard by its number. Returns whether every block matches its checksum. All the views are made
    before the first read, because Python runs slowly once a large copy has emptied the processor's caches.
    """
    blocks, data = fetched.blocks, fetched.data.data
    framing = [memoryview(bytearray(3 if at else _HEADER.size + 3)) for at in range(0, blocks.raw_size.max(), _STEP)]
    frames = []
    for start, stop in pairwise(fetched.edges.tolist()):
        content = data[start:stop]
        parts: list[memoryview] = []
        for before, step in zip(framing, range(0, stop - start, _STEP), strict=False):
            parts += before, content[step : step + _STEP]
        frames.append(parts)
    sizes = map(LocalFile.scatter, map(file, blocks.shard.tolist()), frames, blocks.offset.tolist())
    found = list(zip(sizes, map(checksum_of_parts, frames), strict=True))
    return found == list(zip(blocks.size.tolist(), blocks.checksum.tolist(), strict=True))
