"""Zstd frames that hold their content as it is, for blocks that compression would hardly shrink."""

import struct
from collections.abc import Callable

from streambatch.formats.base import Block, checksum_of_parts

_STEP = 128 << 10
_HEADER = struct.Struct("<4sBBQ")
_MOST_STEPS = 500  # one read takes up to 1,024 buffers


def frame(raw: bytes) -> bytes:
    parts: list[bytes | memoryview] = [_HEADER.pack(b"\x28\xb5\x2f\xfd", 0xC0, 0x38, len(raw))]
    for start in range(0, len(raw), _STEP):
        piece = memoryview(raw)[start : start + _STEP]
        parts += (len(piece) << 3 | (start + _STEP >= len(raw))).to_bytes(3, "little"), piece
    return b"".join(parts)


def may_be_one(block: Block) -> bool:
    steps = -(-block.raw_size // _STEP)
    return steps <= _MOST_STEPS and block.size == _HEADER.size + 3 * steps + block.raw_size


def read_content(block: Block, out: memoryview, scatter: Callable[[list[memoryview], int], int]) -> bool:
    """Read a frame's content straight into `out` and its framing elsewhere, which saves copying it once more.

    Returns whether the block is such a frame and matches its checksum.
    """
    parts: list[memoryview] = []
    for start in range(0, len(out), _STEP):
        parts += memoryview(bytearray(3 if start else _HEADER.size + 3)), out[start : start + _STEP]
    if scatter(parts, block.offset) != block.size:
        return False
    steps = zip(parts[::2], parts[1::2], strict=True)
    raw = all(int.from_bytes(framing[-3:], "little") >> 1 == len(content) << 2 for framing, content in steps)
    return raw and parts[0][4] == 0xC0 and checksum_of_parts(parts) == block.checksum
