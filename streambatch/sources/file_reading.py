"""Fetching files as the values of a field, for folders of files and for rows that point to files."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streambatch.core.columns import Arrays, Coded, Column, Encoded, Objects
from streambatch.core.errors import DataError
from streambatch.core.ranges import edges_of
from streambatch.core.stats import Meter
from streambatch.formats import codecs
from streambatch.formats.decoding import Decoding
from streambatch.index.completeness import pointer_error
from streambatch.index.file_records import stamp_number
from streambatch.index.listing import map_requests
from streambatch.sources.segments import Segment
from streambatch.storage import BlockCache, Location


class Wanted(NamedTuple):
    """A file or a segment of it and, if it has been listed, the size and the `stamp_number` that it had then."""

    location: Location
    listed_as: tuple[int, int] | None = None
    segment: Segment | None = None


class FileFetch:
    """Files on their way. Whole remote ones are asked for at once; the others are read by `contents`."""

    def __init__(self, files: Sequence[Wanted], cache: BlockCache | None, meter: Meter) -> None:
        self._files, self._cache, self._meter = files, cache, meter
        self._cache_names = [_cache_name(file) if cache else "" for file in files]
        self._coming = list(map(self._start, files, self._cache_names))

    def _start(self, file: Wanted, cache_name: str) -> bytes | Future[bytes] | None:
        if self._cache and (data := self._cache.get_named(cache_name)) is not None:
            return data
        return None if file.location.is_local or file.segment else file.location.fetch()

    def contents(self) -> list[bytes]:
        """Raises `DataError` for a file that is missing or has changed."""
        each = list(zip(self._files, self._cache_names, self._coming, strict=True))
        # Seeking in a remote file takes several requests, one after the other.
        waits = any(file.segment and not file.location.is_local for file in self._files)
        try:
            with self._meter.timing("fetch"):
                return map_requests(lambda one: self._receive(*one), each, remote=waits)
        finally:
            self.cancel()
            self._coming = []

    def cancel(self) -> None:
        for coming in self._coming:
            if isinstance(coming, Future):
                coming.cancel()

    def _receive(self, file: Wanted, cache_name: str, coming: bytes | Future[bytes] | None) -> bytes:
        if isinstance(coming, bytes):
            return coming
        location, listed_as, segment = file
        try:
            if segment:
                data = segment.read(location, self._meter)
            else:
                data = coming.result() if coming else location.read()
                self._meter.add("bytes_read", len(data))
            # The stamp of a remote file would take a request of its own.
            stamp = listed_as and (stamp_number(location.stat()) if location.is_local else listed_as[1])
        except FileNotFoundError:
            raise DataError(
                f'{location} is missing; restore it, or leave such records out with on_error="skip"'
            ) from None
        if listed_as and listed_as != (len(data), stamp):
            raise DataError(f"{location} has changed since its folder was opened; open the folder again")
        if error := pointer_error(location, data):
            raise error
        if self._cache:
            self._cache.put_named(cache_name, data)
        return data


def _cache_name(file: Wanted) -> str:
    """It changes with the file, except for a remote one that was never listed: asking would take a request."""
    version: object = file.listed_as
    if version is None and file.location.is_local:
        with suppress(FileNotFoundError):
            version = file.location.stat()
    return f"{file.location.url} {version} {file.segment!r}"


def file_column(name: str, codec: str, decoding: Decoding, contents: Sequence[Any]) -> Column:
    """Files as a column that is decoded when its batch is due. What is not bytes stands for a record without one."""
    decode = codecs.decoder(name, codec, name in decoding.unpickle) if decoding.decodes(name) else bytes
    if not all(type(data) is bytes for data in contents):
        return Objects.of([Coded(data, decode) if type(data) is bytes else data for data in contents])
    sizes = np.fromiter(map(len, contents), np.int64)
    return Encoded(Arrays(np.frombuffer(b"".join(contents), np.uint8), edges_of(sizes)[:-1], sizes[:, None]), decode)
