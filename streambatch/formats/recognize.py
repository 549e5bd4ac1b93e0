"""Telling a file's format by its name and, where the name does not say, by its content."""

import codecs
import io
import re
import zlib
from dataclasses import dataclass
from pathlib import PurePosixPath

import zstandard

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.formats.compression import MAX_ZSTD_HISTORY, sniff
from streambatch.storage import Location

HEAD_SIZE = 1 << 18
_COMPRESSED = r"gz|gzip|zst|zstd"
_OTHERWISE_COMPRESSED = r"bz2|xz|lz4|lzma|br|zip|7z"
_OTHER_TABLES = ("xls", "xlsx", "tfrecord", "avro", "orc", "npz", "h5", "pkl")
_NUMBERED = r"[-_.]\d+(-of-\d+)?"


@dataclass(frozen=True)
class ShardFile:
    """A shard that has been found, and whose format is known, but that has not been read yet."""

    location: Location
    size: int
    stamp: str
    format: str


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


def head_of(location: Location, size: int) -> bytes:
    """The first uncompressed bytes. A damaged stream has none here, and is explained by the scan."""
    head = location.read(0, min(size, HEAD_SIZE))
    try:
        if sniff(head) == "gzip":
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_SIZE)
        elif sniff(head) == "zstd":
            decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_HISTORY)
            head = decompressor.stream_reader(io.BytesIO(head), read_across_frames=True).read(HEAD_SIZE)
    except (zlib.error, zstandard.ZstdError):
        return b""
    return head.removeprefix(codecs.BOM_UTF8)
