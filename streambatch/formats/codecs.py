"""Decoding the members of other people's tars by their last extension, as webdataset does.

| extension | value |
|---|---|
| txt text transcript | str (UTF-8, without a byte order mark) |
| cls cls2 index inx id | int |
| json jsn, mp msg, cbor | what JSON, MessagePack or CBOR holds |
| npy, npz, ten tb | an array, a dict of arrays, a list of arrays |
| jpg png webp ... | a uint8 array [height, width, 3] in RGB |
| wav flac mp3 ogg opus ... | `Audio`: float32 [frames], or [frames, channels], with `.sample_rate` |
| pkl pickle pyd pth | bytes, unless the field is named in `unpickle` |
| gz | whatever the extension before it gives |
| any other | bytes |

For the index: `kind(field)` and `is_audio(field)` go by the name alone, and `audio_header(field, data)` reads no
samples. Every `Encoded` column and `Coded` value of a foreign tar decodes with a `Decoder` or with `bytes`.
"""

import gzip
import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from streambatch.core.arguments import import_extra
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.formats import media
from streambatch.formats.tar_columns import read_npy

T = TypeVar("T")

MAX_INFLATED = 1 << 30
"""The most bytes that a gz or npz member may inflate to."""

_TEXT = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_JSON = ("json", "jsn")
_PICKLES = ("pkl", "pickle", "pyd", "pth")
_TEN_MAGIC = b"~TenBin~"


class AudioHeader(NamedTuple):
    frames: int
    sample_rate: int
    channels: int

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.frames / self.sample_rate


@dataclass(frozen=True, slots=True)
class Decoder:
    """Decodes the members of one field. Raises `DataError`, or `ImportError` for a missing extra."""

    field: str
    unpickle: bool = False

    def __call__(self, data: bytes) -> Any:
        ending = extension(self.field)
        if ending in _PICKLES:
            return _blamed_on(self.field, partial(_by_webdataset, ending), data) if self.unpickle else data
        return _blamed_on(self.field, _DECODERS.get(ending, bytes), data)


def decoder(field: str, unpickle: bool = False) -> Callable[[bytes], Any]:
    """The field's `Decoder`, or `bytes` if its members stay exactly as they are stored."""
    untouched = not unpickle if extension(field) in _PICKLES else kind(field) == "bytes" and not is_gzipped(field)
    return bytes if untouched else Decoder(field, unpickle)


def extension(field: str) -> str:
    """The extension that decides how a field is decoded: the last one, or the one before `.gz`."""
    return field.removesuffix(".gz").rpartition(".")[2]


def is_gzipped(field: str) -> bool:
    return field == "gz" or field.endswith(".gz")


def is_audio(field: str) -> bool:
    return extension(field) in media.AUDIO


def kind(field: str) -> Literal["array", "number", "text", "bytes", "json", "other"]:
    """The `Field.kind` of a field, with pickles left as bytes.

    Only npy is "array". Images and audio are "other", because their shapes are not known without reading them.
    """
    ending = extension(field)
    if ending in _TEXT:
        return "text"
    if ending in _INTEGERS:
        return "number"
    if ending in _JSON:
        return "json"
    return "array" if ending == "npy" else "other" if ending in _DECODERS else "bytes"


def audio_header(field: str, data: bytes) -> AudioHeader:
    """What an audio member says of itself, given its stored bytes."""
    with _blamed_on(field, media.open_audio, data) as file:
        return AudioHeader(file.frames, file.samplerate, file.channels)


def _blamed_on(field: str, read: Callable[[bytes], T], data: bytes) -> T:
    try:
        return read(_inflated(data) if is_gzipped(field) else data)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for bad input, and most leak others.
        raise DataError(
            f"the field {field!r} cannot be decoded ({type(error).__name__}: {str(error)[:200]!r}); "
            "repair the member, leave the field out with fields=, or get its bytes with decode=False"
        ) from error


def _inflated(data: bytes) -> bytes:
    parts, total = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while part := file.read(1 << 16):
            parts.append(part)
            total += len(part)
            _check_inflated(total)
    return b"".join(parts)


def _check_inflated(size: int) -> None:
    if size > MAX_INFLATED:
        raise ValueError(f"it inflates to more than the limit of {MAX_INFLATED:,} bytes")


def _npz(data: bytes) -> dict[str, Array]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        _check_inflated(sum(entry.file_size for entry in entries))
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it is not compressed as numpy compresses")
        # Without a size, `read` inflates everything before it looks at what the entry claimed.
        return {e.filename.removesuffix(".npy"): read_npy(archive.open(e).read(e.file_size)) for e in entries}


def _tenbin(data: bytes) -> list[Array]:
    """Pairs of chunks, a header and the elements. webdataset's own reader never returns from a negative size."""
    chunks, at = [], 0
    while at < len(data):
        start, size = at + 16, int.from_bytes(data[at + 8 : at + 16], "little")
        if data[at : at + 8] != _TEN_MAGIC or start + size > len(data):
            raise ValueError(f"the chunk at byte {at:,} is damaged")
        chunks.append(data[start : start + size])
        at = start + -(-size // 64) * 64
    arrays = []
    for header, elements in zip(chunks[::2], chunks[1::2], strict=True):
        ndim, *sizes = np.frombuffer(header[16:], "<u8").tolist()
        shape, dtype = sizes[: min(ndim, 32)], header[:8].rstrip(b"\0").decode()
        arrays.append(np.frombuffer(elements, dtype, math.prod(shape)).reshape(shape).copy())
    return arrays


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _msgpack(data: bytes) -> Any:
    return import_extra("msgpack", "msgpack", "decoding MessagePack").unpackb(data)


def _by_webdataset(ending: str, data: bytes) -> Any:
    return import_module("webdataset.autodecode").decoders[ending](data)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(_TEXT, _text),
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(_JSON, json.loads),
    **dict.fromkeys(("mp", "msg"), _msgpack),
    **dict.fromkeys(("ten", "tb"), _tenbin),
    **dict.fromkeys(media.IMAGES, media.read_image),
    **dict.fromkeys(media.AUDIO, media.read_audio),
    "cbor": partial(_by_webdataset, "cbor"),
    "npy": read_npy,
    "npz": _npz,
}
