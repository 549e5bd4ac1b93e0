"""What a sample of the files that rows point to says of them all: their kind and their usual size."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats import codecs
from streambatch.index.completeness import pointer_at
from streambatch.index.listing import map_requests
from streambatch.sources.file_reading import FileFetch, Wanted
from streambatch.sources.linked_paths import PathRule
from streambatch.storage import Location, Stat

_SEGMENTS_TRIED = 16


def stat_if_there(location: Location | None) -> Stat | None:
    with suppress(FileNotFoundError):
        return location.stat() if location else None
    return None


def file_sizes(name: str, rule: PathRule, sample: list[Location]) -> list[int]:
    stats = map_requests(stat_if_there, sample, remote=not all(at.is_local for at in sample))
    sizes = [stat.size for stat in stats if stat]
    if sample and not sizes:
        column = rule.columns[0]
        raise FileNotFoundError(
            f"the files of {name!r} are not there, such as {sample[0]}. A relative path starts at the manifest's "
            "folder; to add a folder or an extension, write it around the column, as in "
            f"files={{{name!r}: 'clips/{{{column}}}'}}"
        )
    if sample and stats[0] and (error := pointer_at(sample[0], stats[0].size)):
        raise error
    return sizes


def segment_sizes(sample: list[Wanted], remedy: str, remote: bool) -> list[int]:
    """Of a few segments. If most cannot be cut, the fault is not damage, but what the columns were taken to mean."""
    errors: list[DataError] = []

    def size(file: Wanted) -> int:
        try:
            return len(FileFetch([file], None, Meter()).contents()[0])
        except DataError as error:
            errors.append(error)
            return 0

    sizes = map_requests(size, sample[:: len(sample) // _SEGMENTS_TRIED or 1], remote=remote)
    if 2 * len(errors) > len(sizes):
        raise ValueError(f"the rows do not fit their files: {errors[0]}; {remedy}")
    return sizes


def usual_size(sizes: list[int]) -> int:
    """What a file counts for in a buffer, since asking for the size of each would take a request.

    It errs on the large side, because buckets put large files together, and it is rounded so that it seldom changes.
    """
    largest = sorted(sizes)[len(sizes) * 3 // 4 :] or [0]
    return 1 << (sum(largest) // len(largest)).bit_length()


def field_of(sample: list[Location]) -> Field:
    """Arrays get their dtype and axes from some files. The first axis that varies there is taken for their length."""
    codec = _codec(sample)
    arrays = sample if codecs.kind(codec) == "array" else []
    headers = map_requests(partial(_header, codec), arrays, remote=not all(at.is_local for at in arrays))
    layouts = {(header["dtype"], len(header["shape"])) for header in headers if header}
    if len(layouts) == 1:
        dtype, axes = layouts.pop()
        if axes and dtype.startswith(("bool", "int", "uint", "float", "complex")):
            shapes = np.array([header["shape"] for header in headers if header])
            varying = int((shapes != shapes[0]).any(axis=0).argmax())
            return Field("array", dtype, (*shapes[0, :varying].tolist(), *[None] * (axes - varying)), codec=codec)
    return Field("bytes", codec=codec)


def _header(codec: str, location: Location) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, DataError), location.open() as file:
        return codecs.measure(codec, file)
    return None


def _codec(sample: list[Location]) -> str:
    """Files of one kind of media may have several extensions, and a URL may have none."""
    found = {codecs.codec_of(at.name) for at in sample}
    kinds = {codecs.media_kind(codec) for codec in found}
    if len(kinds) == 1 and None not in kinds and not any(map(codecs.is_gzipped, found)):
        return f"{kinds.pop()}/*"
    return found.pop() if len(found) == 1 and all("." in at.name for at in sample) else codecs.ANY_MEDIA
