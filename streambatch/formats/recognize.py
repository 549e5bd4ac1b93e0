"""Telling a file's format by its name and, where the name does not say, by its content."""

import codecs
import io
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Protocol

import zstandard

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.formats.base import Shard
from streambatch.formats.compression import MAX_WINDOW, sniff
from streambatch.storage import Location

FORMATS = {suffix: name for name, entry in formats.REGISTRY.items() for suffix in entry.extensions}

_HEAD = 1 << 18
_COMPRESSED = r"gz|gzip|zst|zstd"
_OTHERWISE_COMPRESSED = r"bz2|xz|lz4|lzma|br|zip|7z"
_OTHER_TABLES = ("csv", "tsv", "xls", "xlsx", "arrow", "feather", "tfrecord", "avro", "orc", "npy", "npz", "h5", "pkl")
_NUMBERED = r"[-_.]\d+(-of-\d+)?"


class Found(Protocol):
    """A file whose format is known."""

    @property
    def location(self) -> Location: ...

    @property
    def size(self) -> int: ...

    @property
    def format(self) -> str: ...


def extension(name: str) -> str:
    """The last suffix that says neither how the file is compressed nor which of several it is, or ""."""
    name = re.sub(rf"({_NUMBERED})?(\.({_COMPRESSED}|{_OTHERWISE_COMPRESSED}))?$", "", name.lower(), count=1)
    return PurePosixPath(name).suffix[1:]


def is_named_like(name: str, format: str | None = None) -> bool:
    """Whether a file has an extension of this format, or of any."""
    suffix = extension(name)
    return suffix in formats.entry(format).extensions if format else formats.with_extension(suffix) is not None


def format_of(location: Location, size: int, *, named: bool) -> str | None:
    """The format of a file, or None if it is no shard. A file that the user `named` is text if it is nothing else."""
    name = location.name.lower()
    suffix = extension(name)
    by_name = formats.with_extension(suffix)
    if re.search(rf"\.(tbz2?|txz)$|\.({_OTHERWISE_COMPRESSED})$", name) and (
        named or by_name or suffix in ("tbz", "tbz2", "txz")
    ):
        raise DataError(f"{location} is compressed in a way that cannot be read; unpack it, or use gzip or zstd")
    if by_name or (suffix and not named):
        return by_name
    if suffix in _OTHER_TABLES:
        raise DataError(
            f"{location} is a .{suffix} file, which is not read in place; "
            "convert it to Parquet, or pass its records to ShardWriter"
        )
    head = _head(location, size)
    for format, entry in formats.REGISTRY.items():
        if entry.magic and re.match(entry.magic, head):
            return format
    is_part = size and b"\0" not in head and re.search(rf"\.({_COMPRESSED})$|^part-\d+", name)
    return "text" if named or is_part else None


def is_plain_text(format: str) -> bool:
    """Whether this is the format that any notes or transcripts have too, so that it says little about a folder."""
    return format == "text"


def side_files(files: Sequence[Found], map: Callable[..., Iterable[bool]] = map) -> dict[Location, str]:
    """Which of a folder's files only describe the others, each with the reason. `map` may look at several at once."""
    tars = {_stem(file) for file in files if file.format == "webdataset"}
    reasons = {
        file.location: "describes the tar of the same name"
        for file in files
        if _stem(file) in tars and extension(file.location.name) in ("parquet", "json")
    }
    files = [file for file in files if file.location not in reasons]
    doubtful = [file for file in files if file.location.name.lower().endswith(".json")]
    certain = {file.format for file in files if not file.location.name.lower().endswith(".json")}
    if certain:
        answers = map(lambda file: is_json_document(file.location, file.size, among_lines="jsonl" in certain), doubtful)
        reasons |= {file.location: "a JSON document" for file, yes in zip(doubtful, answers, strict=True) if yes}
    return reasons


def _stem(file: Found) -> tuple[Location, str]:
    return file.location.parent, file.location.name.partition(".")[0]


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
