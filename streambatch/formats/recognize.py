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
from streambatch.formats.compression import MAX_ZSTD_HISTORY, sniff
from streambatch.storage import Location

_HEAD = 1 << 18
_COMPRESSED = r"gz|gzip|zst|zstd"
_OTHERWISE_COMPRESSED = r"bz2|xz|lz4|lzma|br|zip|7z"
_OTHER_TABLES = ("xls", "xlsx", "tfrecord", "avro", "orc", "npz", "h5", "pkl")
_JSON_RECORDS = re.compile(rb"\s*(\[\s*\{|\{[^\r\n]*\}[ \t]*[\r\n]\s*\{)")
_NUMBERED = r"[-_.]\d+(-of-\d+)?"


class RecognizedFile(Protocol):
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
    if by_name == "megatron" and not named:  # Other tools name their indexes of tars and lines .idx too.
        return by_name if _by_content(head_of(location, size)) == by_name else None
    if by_name or (suffix and not named):
        return by_name
    if suffix in _OTHER_TABLES:
        raise DataError(
            f"{location} is a .{suffix} file, which is not read in place; "
            "convert it to Parquet, or pass its records to ShardWriter"
        )
    head = head_of(location, size)
    if by_content := _by_content(head):
        return by_content
    if suffix == "npy" or (suffix == "bin" and not _is_text(head)):
        raise DataError(
            f"{location} does not say where its records end; for flat token ids pass a format such as "
            'TokenFile("uint16", eos=50256), and for a dataset of Megatron name its .idx file'
        )
    is_part = size and b"\0" not in head and re.search(rf"\.({_COMPRESSED})$|^part-\d+", name)
    return "text" if named or is_part else None


def _by_content(head: bytes) -> str | None:
    return next((name for name, entry in formats.REGISTRY.items() if entry.magic and re.match(entry.magic, head)), None)


def _is_text(head: bytes) -> bool:
    return b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]


def without_compression(name: str) -> str:
    return re.sub(rf"\.({_COMPRESSED})$", "", name, flags=re.IGNORECASE)


def is_plain_text(format: str) -> bool:
    """Whether this is the format that any notes or transcripts have too, so that it says little about a folder."""
    return format == "text"


def side_files(files: Sequence[RecognizedFile], map: Callable[..., Iterable[bool]] = map) -> dict[Location, str]:
    """Which of a folder's files only describe the others, each with the reason. `map` may look at several at once."""
    tars = {_stem(file) for file in files if file.format == "webdataset"}
    reasons = {
        file.location: "describes the tar of the same name"
        for file in files
        if _stem(file) in tars and extension(file.location.name) in ("parquet", "json")
    }
    files = [file for file in files if file.location not in reasons]
    doubtful = [file for file in files if file.location.name.lower().endswith(".json")]
    if certain := {file.format for file in files if not file.location.name.lower().endswith(".json")}:
        answers = map(lambda file: _is_json_document(file, certain), doubtful)
        reasons |= {file.location: "a JSON document" for file, yes in zip(doubtful, answers, strict=True) if yes}
    tables = [file for file in files if file.format == "csv"]
    shards = [file for file in files if file.format not in ("csv", "text") and file.location not in reasons]
    stems = {_stem(file) for file in shards}
    if all(_stem(file) in stems for file in tables) or _total(tables) < _total(shards):
        reasons |= {file.location: "a table about the shards beside it, or a copy of them" for file in tables}
    return reasons


def _stem(file: RecognizedFile) -> tuple[Location, str]:
    return file.location.parent, file.location.name.partition(".")[0]


def _total(files: Sequence[RecognizedFile]) -> int:
    return sum(file.size for file in files)


def _is_json_document(file: RecognizedFile, others: set[str]) -> bool:
    """Whether a `.json` file beside shards of the formats `others` is some tool's notes."""
    head, among_lines = head_of(file.location, file.size).strip(), "jsonl" in others
    if head.startswith(b"["):
        return others.isdisjoint(("jsonl", "csv")) or not _JSON_RECORDS.match(head)
    lines = head.splitlines()
    if len(lines) > 1:
        return not lines[0].rstrip().endswith(b"}")
    if among_lines and lines and file.size <= _HEAD:
        raise ValueError(
            f"{file.location} could be a shard of one line or notes on the shards beside it; "
            "name the shards with a glob or a list"
        )
    return not among_lines


def has_json_records(location: Location, size: int) -> bool:
    """Whether a file is an array of objects or several lines of them, as opposed to one object or anything else."""
    return bool(_JSON_RECORDS.match(head_of(location, size)))


def shard_at(location: Location, size: int) -> Shard:
    """A file as a shard that can be scanned. Only its first bytes say how it is compressed."""
    return Shard(location, size, sniff(location.read(0, min(size, 4))))


def head_of(location: Location, size: int) -> bytes:
    """The first uncompressed bytes. A damaged stream has none here, and is explained by the scan."""
    head = location.read(0, min(size, _HEAD))
    try:
        if sniff(head) == "gzip":
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
        elif sniff(head) == "zstd":
            decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_HISTORY)
            head = decompressor.stream_reader(io.BytesIO(head), read_across_frames=True).read(_HEAD)
    except (zlib.error, zstandard.ZstdError):
        return b""
    return head.removeprefix(codecs.BOM_UTF8)
