"""Telling a file's format by its name and, where the name does not say, by its content."""

import codecs
import io
import re
import zlib
from pathlib import PurePosixPath

import zstandard

from streambatch.core.errors import DataError
from streambatch.formats.base import Shard
from streambatch.formats.compression import MAX_WINDOW, sniff
from streambatch.storage import Location

FORMATS = {
    **dict.fromkeys(("tar", "tgz", "tzst"), "webdataset"),
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json"), "jsonl"),
    **dict.fromkeys(("txt", "text"), "text"),
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
}

_HEAD = 1 << 18
_COMPRESSED = r"gz|gzip|zst|zstd"
_OTHERWISE_COMPRESSED = r"bz2|xz|lz4|lzma|br|zip|7z"
_OTHER_TABLES = ("csv", "tsv", "xls", "xlsx", "arrow", "feather", "tfrecord", "avro", "orc", "npy", "npz", "h5", "pkl")
_NUMBERED = r"[-_.]\d+(-of-\d+)?"


def extension(name: str) -> str:
    """The last suffix that says neither how the file is compressed nor which of several it is, or ""."""
    name = re.sub(rf"({_NUMBERED})?(\.({_COMPRESSED}|{_OTHERWISE_COMPRESSED}))?$", "", name.lower(), count=1)
    return PurePosixPath(name).suffix[1:]


def format_of(location: Location, size: int, *, named: bool) -> str | None:
    """The format of a file, or None if it is no shard. A file that the user `named` is text if it is nothing else."""
    name = location.name.lower()
    suffix = extension(name)
    if re.search(rf"\.(tbz2?|txz)$|\.({_OTHERWISE_COMPRESSED})$", name) and (
        named or suffix in (*FORMATS, "tbz", "tbz2", "txz")
    ):
        raise DataError(f"{location} is compressed in a way that cannot be read; unpack it, or use gzip or zstd")
    if suffix in FORMATS:
        return FORMATS[suffix]
    if named and suffix in _OTHER_TABLES:
        raise DataError(
            f"{location} is a .{suffix} file, but only tar, JSON Lines, text and Parquet are read in place; "
            "convert it to Parquet, or pass its records to ShardWriter"
        )
    if suffix and not named:
        return None
    head = _head(location, size)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head[257:262] == b"ustar":
        return "webdataset"
    if re.match(rb'\s*\[?\s*\{\s*["}]', head):
        return "jsonl"
    is_part = size and b"\0" not in head and re.search(rf"\.({_COMPRESSED})$|^part-\d+", name)
    return "text" if named or is_part else None


def is_json_document(location: Location, size: int, *, among_lines: bool) -> bool:
    """Whether a `.json` file beside shards is some tool's notes. One object on one line could be either."""
    lines = _head(location, size).strip().splitlines()
    if len(lines) > 1:
        return not lines[0].rstrip().endswith(b"}") and not (among_lines and lines[0].startswith(b"["))
    if among_lines and lines and size <= _HEAD:
        raise ValueError(
            f"{location} could be a shard of one line or notes on the shards beside it; "
            "name the shards with a glob or a list"
        )
    return not among_lines


def shard_at(location: Location, size: int) -> Shard:
    """A file as a shard that can be scanned. Only its first bytes say how it is compressed."""
    return Shard(location, size, sniff(location.read(0, min(size, 4))))


def _head(location: Location, size: int) -> bytes:
    """The first uncompressed bytes. A damaged stream has none here, and is explained by the scan."""
    head = location.read(0, min(size, _HEAD))
    try:
        if sniff(head) == "gzip":
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
        elif sniff(head) == "zstd":
            decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW)
            head = decompressor.stream_reader(io.BytesIO(head), read_across_frames=True).read(_HEAD)
    except (zlib.error, zstandard.ZstdError):
        return b""
    return head.removeprefix(codecs.BOM_UTF8)
