"""Files inside records, such as the members of a tar: their default decoders, and the measures in their headers.

A *codec* says what kind of file a field holds. It is an extension, perhaps followed by ".gz". Where the files' names
are not known it is "image/*", "audio/*" or "video/*", or "*/*" for whichever of these the content is.

| codec | value |
|---|---|
| txt text transcript | str (UTF-8, without a byte order mark) |
| cls cls2 index inx id | int |
| json jsn, mp msg, cbor | what JSON, MessagePack or CBOR holds |
| npy, npz, ten tb | an array, a dict of arrays, a list of arrays |
| jpg png webp ... | an array [height, width, 3] in RGB |
| wav flac mp3 ogg opus ... | an array [frames], or [frames, channels], with `.sample_rate` |
| pkl pickle pyd pth | bytes, unless the field is named in `unpickle` |
| any other | bytes |
"""

import gzip
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any, Literal

import numpy as np

from streambatch.core.arguments import import_extra
from streambatch.core.columns import Array, Coded, Column, Objects
from streambatch.core.errors import DataError
from streambatch.formats.tar_columns import npy_header, read_npy
from streambatch.media import audio, images, video
from streambatch.storage import is_storage_failure

MAX_INFLATED = 1 << 30
"""The most bytes that a gz or npz file may inflate to."""

ANY_MEDIA = "*/*"
MEASURES: dict[str | None, tuple[str, ...]] = {
    "image": ("height", "width", "bits", "frames"),
    "audio": ("frames", "duration", "sample_rate", "channels"),
    "video": ("frames", "duration", "height", "width"),
}

_TEXT = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_JSON = ("json", "jsn")
_PICKLES = ("pkl", "pickle", "pyd", "pth")
_TEN_MAGIC = b"~TenBin~"
_MEDIA = {"image": images, "audio": audio, "video": video}
_MEDIA_KINDS = {codec: kind for kind, module in _MEDIA.items() for codec in (*module.EXTENSIONS, f"{kind}/*")}


@dataclass(frozen=True, slots=True)
class Decoder:
    """Decodes the files of one field with `read`, which gets them inflated if `gzipped`.

    Raises `DataError`, or `ImportError` for a missing extra.
    """

    field: str
    read: Callable[[bytes], Any]
    gzipped: bool = False

    def __call__(self, data: bytes) -> Any:
        try:
            return self.read(_inflated(data) if self.gzipped else data)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Each library has its own errors for bad input, and most leak others.
            raise DataError(
                f"the field {self.field!r} cannot be decoded ({_cause(error)}); repair the file, leave the field out "
                f"with fields=, or give it another decoder, as in decode={{{self.field!r}: False}} for its bytes"
            ) from error


def codec_of(name: str) -> str:
    """The codec of a file or of a tar's field: its last extension, together with ".gz" if that follows."""
    name = name.lower()
    return _extension(name) + (".gz" if name.endswith(".gz") else "")


def decoder(field: str, codec: str | None = None, unpickle: bool = False) -> Callable[[bytes], Any]:
    """The default decoder for a codec, or else for the field's name. It is `bytes` if nothing is to be done."""
    codec = codec or codec_of(field)
    if is_pickle(codec):
        return Decoder(field, partial(_by_webdataset, _extension(codec)), is_gzipped(codec)) if unpickle else bytes
    read = _DECODERS.get(_extension(codec), bytes)
    return bytes if read is bytes and not is_gzipped(codec) else Decoder(field, read, is_gzipped(codec))


def is_gzipped(codec: str) -> bool:
    return codec == "gz" or codec.endswith(".gz")


def is_pickle(codec: str) -> bool:
    return _extension(codec) in _PICKLES


def media_kind(codec: str | None) -> str | None:
    """Which of "image", "audio" and "video" a codec is for, if any."""
    return _MEDIA_KINDS.get(_extension(codec or ""))


def kind(codec: str) -> Literal["array", "number", "text", "bytes", "json", "other"]:
    """The `Field.kind` of what the default decoder gives, with pickles left as bytes.

    Only npy is "array". Images and audio are "other", because their dtype and channels may vary from file to file.
    """
    ending = _extension(codec)
    if ending in _TEXT:
        return "text"
    if ending in _INTEGERS:
        return "number"
    if ending in _JSON:
        return "json"
    return "array" if ending == "npy" else "other" if ending in _DECODERS else "bytes"


def measure(codec: str, file: IO[bytes]) -> dict[str, Any]:
    """What the header of a seekable file says. Raises `DataError`, or `ImportError` for a missing extra.

    Media have their `MEASURES`, npy has a shape and a dtype, and other files have nothing.
    """
    try:
        if is_gzipped(codec):
            file = io.BytesIO(_inflated(file.read()))
        if _extension(codec) == "npy":
            shape, dtype = npy_header(file)
            return {"shape": shape, "dtype": dtype.name}
        found = _sniffed(file) if codec == ANY_MEDIA else media_kind(codec)
        return dict(_MEDIA[found].measure(file)) if found else {}
    except Exception as error:
        if isinstance(error, ImportError | MemoryError) or is_storage_failure(error):
            raise
        raise DataError(f"its header cannot be read ({_cause(error)})") from error


def headers(codec: str, data: bytes) -> dict[str, Any]:
    """The measures of media, for an index. A damaged file has none, and fails when read, where it can be skipped."""
    try:
        found = measure(codec, io.BytesIO(data)) if codec == ANY_MEDIA or media_kind(codec) else {}
    except DataError:
        return {}
    except ImportError as error:
        if media_kind(codec) == "audio":  # Audio is nearly always batched by its lengths.
            warnings.warn(f"the index gets no lengths, because {error}", stacklevel=1)
        return {}
    # Only a file of its own can be read in segments, so here audio that is too long to decode counts as damaged.
    return {} if "sample_rate" in found and found["frames"] * found["channels"] > audio.MAX_SAMPLES else found


def measurable(codec: str, column: Column) -> Column:
    """A column of media with their measures in their place. A dict of bytes and a path keeps its keys too."""

    def measured(value: Any) -> Any:
        data = stored_bytes(value)
        if data is None:
            return value
        return {**(value if isinstance(value, dict) else {}), **headers(codec, data)}

    return Objects.of([measured(value) for value in column.values()])


def stored_bytes(value: Any) -> bytes | None:
    """The file that a column's value holds, if it is still undecoded."""
    data = value.raw if type(value) is Coded else value.get("bytes") if isinstance(value, dict) else value
    return data if isinstance(data, bytes) else None


def measured_kinds() -> list[str]:
    """The kinds of media whose extras are installed, and which an index therefore has measures of."""
    return [kind for kind, module in {"image": "PIL", "audio": "soundfile", "video": "av"}.items() if find_spec(module)]


def _extension(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[2]


def _cause(error: Exception) -> str:
    # Our own messages are plain ValueErrors. Those of libraries may quote the data, which `repr` makes harmless.
    text = str(error)[:300]
    return (
        text
        if type(error) in (ValueError, images.WouldLose) and text.isprintable()
        else f"{type(error).__name__}: {text!r}"
    )


def _sniffed(file: IO[bytes]) -> str | None:
    head = file.read(16)
    file.seek(0)
    return next((kind for kind, module in _MEDIA.items() if re.match(module.MAGIC, head, re.DOTALL)), None)


def _any_media(data: bytes) -> Any:
    return _DECODERS.get(f"{_sniffed(io.BytesIO(data))}/*", bytes)(data)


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
    **dict.fromkeys((*images.EXTENSIONS, "image/*"), images.read_image),
    **dict.fromkeys((*audio.EXTENSIONS, "audio/*"), audio.read_audio),
    ANY_MEDIA: _any_media,
    "cbor": partial(_by_webdataset, "cbor"),
    "npy": read_npy,
    "npz": _npz,
}
