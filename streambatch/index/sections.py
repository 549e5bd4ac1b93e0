"""Reading and writing the separately checked ranges of an index file."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from streambatch.core.checksum import checksum, checksum_of_parts
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.index.columns import ROWS_AT_ONCE
from streambatch.index.manifest import Section, reporting_damage, require
from streambatch.storage import Location

_STREAMED_REQUEST = 4 << 20
_REQUEST = 96 << 20
"""The most bytes that are asked for at once. A remote store holds a copy of each reply, so this bounds memory."""


def append_section(spool: IO[bytes], parts: Iterable[Array | bytes]) -> Section:
    start, digest = spool.seek(0, 2), xxhash.xxh3_64()
    for part in parts:
        data = part if isinstance(part, bytes) else np.ascontiguousarray(part).ravel().view(np.uint8).data
        digest.update(data)
        spool.write(data)
    return Section(start, spool.tell() - start, digest.intdigest())


def checksum_of_rest(stream: IO[bytes], bytes_at_once: int) -> int:
    return checksum_of_parts(map(memoryview, iter(partial(stream.read, bytes_at_once), b"")))


def streamed(file: Location, section: Section, dtype: np.dtype[Any]) -> Iterator[Array]:
    """A section's values, a few at a time. Its checksum is checked when the last ones have been read."""
    digest, end = xxhash.xxh3_64(), section.offset + section.size
    step = _STREAMED_REQUEST // dtype.itemsize * dtype.itemsize
    for start in range(section.offset, end, step):
        data = _read(file, start, min(start + step, end))
        digest.update(data.data)
        if start + step >= end:
            _check(file, section, digest.intdigest())
        values = data.view(dtype)
        yield from (values[first : first + ROWS_AT_ONCE] for first in range(0, len(values), ROWS_AT_ONCE))


def read_sections(file: Location, *sections: Section) -> list[NDArray[np.uint8]]:
    """Fetch neighbouring parts of an index file together, and check each."""
    first = min(section.offset for section in sections)
    data = _read(file, first, max(section.offset + section.size for section in sections))
    parts = [data[section.offset - first :][: section.size] for section in sections]
    for section, part in zip(sections, parts, strict=True):
        _check(file, section, checksum(part.data))
    return parts


def _read(file: Location, first: int, end: int) -> NDArray[np.uint8]:
    try:
        if end - first > _REQUEST:  # Allocate nothing big until the file has proved to be that long.
            file.read(end - 1, end)
        data = np.empty(end - first, np.uint8)
        for start in range(0, len(data), _REQUEST):
            file.read_into(data[start : start + _REQUEST].data, first + start)
    except FileNotFoundError:
        raise DataError(
            f"the index {file} is missing; if the dataset was replaced open it again, else restore the file"
        ) from None
    return data


def _check(file: Location, section: Section, found: int) -> None:
    with reporting_damage(file):
        end = section.offset + section.size
        require(found == section.checksum, f"the checksum of bytes {section.offset} to {end} is wrong")
