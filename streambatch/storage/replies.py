"""Taking exactly the bytes asked for out of an HTTP reply, which may be short or ignore the range."""

import re
from collections.abc import Callable
from typing import Any

from streambatch.core.errors import StorageError
from streambatch.storage.address import Address
from streambatch.storage.store import cut_short

_MOST_SKIPPED = 16_000_000
_PROGRESS = 64 << 10


def range_header(start: int, end: int | None) -> dict[str, str]:
    if start == 0 and end is None:
        return {}
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"}


def content_range(reply: Any) -> tuple[int, int | None]:
    """Where an aiohttp reply's body starts in the file, and the file's size if the reply tells it."""
    if match := re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", reply.headers.get("Content-Range", "").strip()):
        return int(match[1]), int(match[2]) if match[2] else None
    if reply.status == 206:
        raise ConnectionError("the server sent part of the file without saying which")
    return 0, reply.content_length


async def body(reply: Any, file: Address, start: int, end: int | None, expect: Callable[[int], None]) -> bytes:
    position, size = content_range(reply)
    if size is not None and (end or start) > size:
        raise cut_short(file, end or start)
    if not 0 <= start - position <= _MOST_SKIPPED:
        raise StorageError(
            f"the server of {file} ignores Range requests (asked for byte {start:,}, it sent byte {position:,}); "
            "use a server that supports them, or copy the data to a local folder"
        )
    stop = size if end is None else end
    chunks, milestone = [], position
    while stop is None or position < stop:
        # A reply that keeps coming is never given up, however many share a slow link.
        if position >= milestone and not reply.content.is_eof():
            expect(_PROGRESS)
            milestone = position + _PROGRESS
        if not (chunk := await reply.content.readany()):
            break
        if position + len(chunk) > start:
            chunks.append(chunk[max(start - position, 0) : None if stop is None else stop - position])
        position += len(chunk)
    if position < (start if stop is None else stop):
        raise ConnectionError(f"the reply stopped at byte {position:,}")
    return b"".join(chunks)
