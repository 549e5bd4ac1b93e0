"""Hard and symbolic links in a tar, which stand for the members that they point to.

A link's target may lie anywhere in its shard. So when a scan meets its first link, it goes through the shard once
more and keeps the place and checksum of every target in the shard's notes. Tars without links cost nothing.
"""

import io
import posixpath
import tarfile
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array
from streambatch.core.ranges import edges_of
from streambatch.formats.base import Shard
from streambatch.formats.compression import RawStream
from streambatch.formats.streams import Lookahead, changed
from streambatch.formats.tar_headers import FILES, HARD_LINK, LINKS, SECTOR, BadTarError, Members
from streambatch.formats.tar_records import decode_name

MAX_LINKED = 1 << 30
"""The most bytes that the links of a plain tar may point to. They come on top of what the plan puts in a buffer."""
MAX_LINKED_COMPRESSED = 64 << 20
"""The same for a compressed tar. It cannot seek, so all its targets are read in one pass and stay in memory."""

_NOTE = np.dtype([("link", "<i8"), ("offset", "<i8"), ("size", "<i8"), ("checksum", "<u8")])
_MOST_HOPS = 40
_SHARDS_REMEMBERED = 40
_DEREFERENCE = "tar the files again with --dereference --hard-dereference"


class _Entry(NamedTuple):
    """A member, by the offset of its payload. A file has a size and checksum, and a link the name that it points to."""

    offset: int
    size: int = 0
    checksum: int = 0
    target: str | None = None
    is_hard: bool = False


def note_links(shard: Shard, listings: Iterable[tuple[int, Members]]) -> None:
    """Note where the links lead that have one sure target. `listings` has all members, in runs with their offsets."""
    entries: dict[str, list[_Entry]] = {}
    for origin, members in listings:
        for row, (stored_name, kind) in enumerate(zip(members.names().tolist(), members.kinds().tolist(), strict=True)):
            name, offset = posixpath.normpath(decode_name(stored_name)), origin + members.starts.item(row)
            if LINKS[kind]:
                folder = "" if kind == HARD_LINK else posixpath.dirname(name)
                target = posixpath.normpath(posixpath.join(folder, _link_name(members, row)))
                entries.setdefault(name, []).append(_Entry(offset, target=target, is_hard=kind == HARD_LINK))
            elif FILES[kind]:
                payload = members.payload(row)
                entries.setdefault(name, []).append(_Entry(offset, len(payload), checksum(payload)))
    links = (entry for same_name in entries.values() for entry in same_name if entry.target is not None)
    files = {link.offset: file for link in links if (file := _file_behind(link, entries))}
    linked = sum(file.size for file in set(files.values()))
    if linked > (limit := MAX_LINKED_COMPRESSED if shard.compression else MAX_LINKED):
        remedy = f"decompress it, or {_DEREFERENCE}" if linked <= MAX_LINKED else _DEREFERENCE
        raise BadTarError(None, f"its links point to {linked:,} bytes, above the limit of {limit:,}", remedy)
    shard.notes[:] = np.array([(link, *file[:3]) for link, file in sorted(files.items())], _NOTE).tobytes()


def _link_name(members: Members, row: int) -> str:
    """Links are rare, so the standard library reads the header, or the PAX or GNU header, that holds this name."""
    headers = members.raw[members.begins.item(row) : members.starts.item(row)].tobytes()
    try:
        with tarfile.open(fileobj=io.BytesIO(headers), mode="r:", encoding="utf-8") as archive:
            return link.linkname if (link := archive.next()) else ""
    except (tarfile.TarError, ValueError):
        return ""


def _file_behind(entry: _Entry, entries: dict[str, list[_Entry]]) -> _Entry | None:
    for _ in range(_MOST_HOPS):
        if entry.target is None:
            return entry
        candidates = entries.get(entry.target, [])
        # When tar unpacks a hard link, it finds the latest member of that name before it.
        if entry.is_hard and (earlier := bisect_left(candidates, entry.offset, key=attrgetter("offset"))):
            candidates = [candidates[earlier - 1]]
        if len(candidates) != 1:
            return None
        entry = candidates[0]
    return None


class LinkReader:
    """Fetches the targets of links. Threads may share it."""

    def __init__(self) -> None:
        self._inflated = lru_cache(_SHARDS_REMEMBERED)(_inflated_targets)

    def followed(self, members: Members, rows: Array, places: list[tuple[Shard, int]]) -> Members:
        """Give the links in `rows` their targets' payloads. `places` has each link's shard and its offset there.

        Only the payloads of the result can be used, since the headers stay behind.
        """
        payloads: list[bytes] = []
        numbers: dict[tuple[Shard, int], int] = {}
        chosen = []
        for row, (shard, place) in zip(rows.tolist(), places, strict=True):
            notes = np.frombuffer(shard.notes, _NOTE)
            found = bisect_left(notes["link"], place)
            if found == len(notes) or notes["link"][found] != place:
                raise _doubt(members, row)
            _, offset, size, expected = notes[found].item()
            if (shard, offset) not in numbers:
                numbers[shard, offset] = len(payloads)
                payloads.append(self._payload(shard, offset, size, expected))
            chosen.append(numbers[shard, offset])
        # Whole sectors keep the payloads aligned, as they are in a tar.
        padded = [np.frombuffer(payload + bytes(-len(payload) % SECTOR), np.uint8) for payload in payloads]
        starts, sizes = members.starts.copy(), members.sizes.copy()
        starts[rows] = len(members.raw) + edges_of(np.array([len(part) for part in padded]))[chosen]
        sizes[rows] = np.array([len(payload) for payload in payloads])[chosen]
        return replace(members, raw=np.concatenate([members.raw, *padded]), starts=starts, sizes=sizes)

    def _payload(self, shard: Shard, offset: int, size: int, expected: int) -> bytes:
        payload = self._inflated(shard)[offset] if shard.compression else shard.location.read(offset, offset + size)
        if checksum(payload) != expected:
            raise changed(shard, offset)
        return payload


def _inflated_targets(shard: Shard) -> dict[int, bytes]:
    targets = {}
    with closing(RawStream(shard)) as stream:
        ahead = Lookahead(stream)
        for offset, size in sorted(
            {(offset, size) for _, offset, size, _ in np.frombuffer(shard.notes, _NOTE).tolist()}
        ):
            ahead.skip(offset - ahead.offset)
            targets[offset] = ahead.peek(size).tobytes()
    return targets


def _doubt(members: Members, row: int) -> BadTarError:
    name = decode_name(members.take(slice(row, row + 1)).names()[0])
    return BadTarError(
        members.begins.item(row),
        f"the member {name!r} is a link to {_link_name(members, row)!r}, which is not exactly one file in this tar",
        _DEREFERENCE,
    )
