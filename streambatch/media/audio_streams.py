"""Finding all the audio in MP3 and Ogg files.

libsndfile stops without a word after the first of several streams that were joined. For an MP3 stream that does not
begin with a length frame ("Xing" or "Info") it stops at an estimate. So such files are taken apart here first.
"""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import IO, NamedTuple

MAX_STREAMS = 10_000

_OGG_FIRST_PAGE = re.compile(b"OggS\0[\2\6]")
_OGG_HEADER = 27
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MP3_START = re.compile(rb"\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]|ID3[\2-\4]")
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MP2_KILOBITS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_CLOSING_TAG = 128


class Stream(NamedTuple):
    """One recording. `frames` counts its frames of audio where it does not state them itself."""

    file: IO[bytes]
    frames: int | None = None


class _Header(NamedTuple):
    """Of one MP3 packet, which is `size` bytes long and decodes to `frames` frames of audio."""

    size: int
    frames: int
    kind: tuple[int, bool]
    """The rate, and whether it is mono."""
    content_at: int


def split(file: IO[bytes]) -> list[Stream]:
    """The recordings in a file of any audio format."""
    file.seek(0)
    head = file.read(10)
    if head.startswith(b"OggS"):
        streams = _ogg_streams(head + file.read())
    elif _MP3_START.match(head) and not _needs_no_splitting(file, _tag_size(head)):
        file.seek(0)
        streams = list(_mp3_streams(file.read()))
    else:
        streams = []
    if len(streams) > MAX_STREAMS:
        raise ValueError(f"it joins more than the limit of {MAX_STREAMS:,} recordings")
    return streams or [Stream(file)]


def check_one_flac(data: bytes) -> None:
    """Joined FLAC files are refused, because measuring them would mean reading all of every FLAC file."""
    if data.startswith(b"fLaC") and _FLAC_START.search(data, 4):
        raise ValueError("it is several FLAC files joined end to end; split or convert it")


def _ogg_streams(data: bytes) -> list[Stream]:
    streams = []
    for start, stop in pairwise([*(page.start() for page in _OGG_FIRST_PAGE.finditer(data)), len(data)]):
        table = data.rfind(b"OggS\0", start, stop) + _OGG_HEADER
        if table > stop or table + data[table - 1] + sum(data[table : table + data[table - 1]]) > stop:
            raise ValueError("it is cut short, in the middle of a page")
        streams.append(Stream(io.BytesIO(data[start:stop])))
    return streams


def _needs_no_splitting(file: IO[bytes], start: int) -> bool:
    """Whether a length frame accounts for the whole file, or what follows the tag is no MP3 at all."""
    size = file.seek(0, io.SEEK_END)
    file.seek(start)
    head = file.read(64)
    stated = _stated(head, 0)
    return head.startswith((b"fLaC", b"RIFF")) or (stated is not None and size - start - stated[1] in (0, _CLOSING_TAG))


def _mp3_streams(data: bytes) -> Iterator[Stream]:
    packets: list[bytes] = []
    first, stated = None, None
    for at, header in _packets(data):
        length = _stated(data, at)
        if first and (length or header.kind != first.kind or (stated and len(packets) > stated)):
            yield _mp3_stream(packets, first, stated)
            first = None
        if first is None:
            packets, first, stated = [], header, length and length[0]
            if length and not stated:  # A program that wrote to a pipe has left the length frame empty.
                first = None
                continue
        packets.append(data[at : at + header.size])
    if first:
        yield _mp3_stream(packets, first, stated)


def _mp3_stream(packets: list[bytes], first: _Header, stated: int | None) -> Stream:
    if stated and len(packets) < stated:
        raise ValueError(f"it is cut short, with {len(packets) - 1:,} of {stated:,} MP3 packets")
    if stated and len(packets) > stated:
        return Stream(io.BytesIO(b"".join(packets)))
    audio = packets[1:] if stated else packets  # Some encoders count the length frame itself.
    # The estimate is the file's size over that of its first packet. Zeros, which are never read, make it large enough.
    size = (len(audio) + 1) * (len(audio[0]) + 1) if audio else 0
    return Stream(io.BytesIO(b"".join(audio).ljust(size, b"\0")), len(audio) * first.frames)


def _packets(data: bytes) -> Iterator[tuple[int, _Header]]:
    """Where each whole packet starts. Tags and other bytes between packets are passed over, as players do."""
    at, in_step = 0, False
    while at < len(data):
        header = _header(data[at : at + 4])
        # Other data can look like one header by chance, but hardly like three in a row.
        if header and at + header.size <= len(data) and (in_step or _starts_run(data, at)):
            yield at, header
            at, in_step = at + header.size, True
        else:
            found = _MP3_START.search(data, at + max(_tag_size(data[at : at + 10]), 1))
            at, in_step = found.start() if found else len(data), False


def _starts_run(data: bytes, at: int) -> bool:
    kinds = set()
    for _ in range(3):
        if not (header := _header(data[at : at + 4])):
            return at == len(data)
        at += header.size
        kinds.add(header.kind)
    return len(kinds) == 1


@lru_cache(4096)
def _header(start: bytes) -> _Header | None:
    if len(start) < 4 or start[0] != 0xFF or not _MP3_START.match(start):
        return None
    version, mono = start[1] >> 3 & 3, start[3] >> 6 == 3
    is_mpeg1, is_mp2 = version == 3, start[1] >> 1 & 3 == 2
    kilobits = ((_MP2_KILOBITS if is_mp2 else _MPEG1_KILOBITS) if is_mpeg1 else _MPEG2_KILOBITS)[start[2] >> 4]
    rate = (44_100, 48_000, 32_000, 0)[start[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    if not kilobits or not rate:
        return None
    frames = 1152 if is_mpeg1 or is_mp2 else 576
    side_information = (17 if mono else 32) if is_mpeg1 else (9 if mono else 17)
    return _Header(frames * kilobits * 125 // rate + (start[2] >> 1 & 1), frames, (rate, mono), 4 + side_information)


def _stated(data: bytes, at: int) -> tuple[int, int] | None:
    """The packets and bytes that a length frame states, 0 for what it leaves open. None for a packet of audio."""
    header = _header(data[at : at + 4])
    content = data[at + header.content_at : at + header.content_at + 16] if header else b""
    if len(content) < 16 or content[:4] not in (b"Xing", b"Info"):
        return None
    has_packets, has_both = content[7] & 1, content[7] & 3 == 3
    return int.from_bytes(content[8:12]) * has_packets, int.from_bytes(content[12:16]) * has_both


def _tag_size(head: bytes) -> int:
    """The size of the ID3 tag that starts here, or 0. It is written with seven bits to a byte."""
    if len(head) < 10 or not head.startswith(b"ID3") or max(head[6:10]) > 127:
        return 0
    return 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))
