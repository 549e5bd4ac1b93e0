"""Zstd frames that hold their content as it is, for blocks that compression would hardly shrink."""

import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from streambatch.core.checksum import checksum_of_parts
from streambatch.formats.base import Blocks, Shard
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


def hold_raw_content(shards: Iterable[Shard], blocks: Blocks) -> bool:
    """Whether these blocks are all such frames, or all uncompressed. The size tells: a compressed one is smaller."""
    compressions, steps = {shard.compression for shard in shards}, -(-blocks.raw_size // _STEP)
    if compressions == {"zstd"}:
        return bool(((steps <= _MOST_STEPS) & (blocks.size == _HEADER.size + 3 * steps + blocks.raw_size)).all())
    return compressions == {None} and bool(((steps <= _MOST_STEPS) & (blocks.size == blocks.raw_size)).all())


def read_contents(blocks: Blocks, contents: Iterable[Sequence[memoryview]], file: Callable[[int], LocalFile]) -> bool:
    """Read each block's content straight into some parts, and any framing elsewhere, which saves a copy.

    `file` opens a shard by its number. Returns whether every block matches its checksum. `contents` should make its
    views as they are needed: thousands at once would set off the garbage collector.
    """
    framing = [memoryview(bytearray(3 if at else _HEADER.size + 3)) for at in range(0, blocks.raw_size.max(), _STEP)]
    is_framed = blocks.size.item(0) > blocks.raw_size.item(0)
    columns = (column.tolist() for column in (blocks.shard, blocks.offset, blocks.size, blocks.checksum))
    with suppress(FileNotFoundError):
        for content, shard, offset, size, expected in zip(contents, *columns, strict=True):
            parts = _with_framing(content, framing) if is_framed else content
            if file(shard).scatter(parts, offset) != size or checksum_of_parts(parts) != expected:
                return False
        return True
    return False


def _with_framing(parts: Sequence[memoryview], framing: list[memoryview]) -> list[memoryview]:
    """The parts of a frame's content, divided wherever a step of it starts, with that step's framing between."""
    framed, room, step = [framing[0]], _STEP, 1
    for part in parts:
        while len(part) > room:
            framed += part[:room], framing[step]
            part, room, step = part[room:], _STEP, step + 1
        framed.append(part)
        room -= len(part)
    return framed
