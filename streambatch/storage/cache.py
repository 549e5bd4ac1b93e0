"""A disk cache of blocks that any number of processes share, and that no crash can corrupt.

An entry is named by its content's checksum and checked whenever it is read. So it can be written in place: one that is
half written or damaged is a miss, and a replaced dataset simply asks for other names. The space in use is the length of
a tally file, to which every writer appends a byte per page. The folder is scanned only when the tally passes the limit.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import xxhash

from streambatch.core.arguments import byte_size
from streambatch.storage.location import Location
from streambatch.storage.user_cache import cache_folder, locked

DEFAULT_SIZE = "20GB"
_PAGE = 4096
_CHECKSUM_BYTES = 8
_KEPT_BY_EVICTION = 0.9
_ENTRY = re.compile(r"[0-9a-f]{16}-(\d+)\.block")


@dataclass(frozen=True)
class BlockCache:
    """At most `limit` bytes of blocks in `folder`. Those that were used longest ago leave first."""

    folder: Path
    limit: int

    @classmethod
    def of(cls, cache: Any) -> Self | None:
        """Make sense of what a user passed as `cache=`: None, True, a folder, or a folder and a size."""
        if cache is None or cache is False:
            return None
        if isinstance(cache, cls):
            return cache
        if cache is True:
            cache = cache_folder()
        folder, size = cache if isinstance(cache, tuple | list) and len(cache) == 2 else (cache, DEFAULT_SIZE)
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f'cache must be True, a folder, or a pair such as ("/scratch", "100GB"), not {cache!r}')
        if isinstance(cache, str) and re.fullmatch(r"[\d.]+\s*[kmgt]i?b", cache, re.IGNORECASE):
            raise ValueError(f"cache={cache!r} is a size without a folder; pass cache=(folder, {cache!r})")
        location = Location(folder)
        if not location.is_local:
            raise ValueError(f"the cache must be a folder on this machine, not {location}")
        return cls(Path(location.url, "streambatch-blocks-1"), byte_size("the cache's size", size))

    def get(self, checksum: int, size: int) -> bytes | None:
        data = _read(self._path(checksum, size))
        return data if len(data) == size and xxhash.xxh3_64_intdigest(data) == checksum else None

    def put(self, checksum: int, data: bytes | bytearray | memoryview) -> None:
        """Keep a block if there is room. A cache that cannot be written costs speed only, so that is just logged."""
        self._write(self._path(checksum, memoryview(data).nbytes), data)

    def get_named(self, name: str) -> bytes | None:
        """Data whose checksum is not known beforehand. Its `name` must change whenever it does."""
        entry = _read(self._named_path(name))
        data = entry[_CHECKSUM_BYTES:]
        return data if entry[:_CHECKSUM_BYTES] == _named_checksum(name, data) else None

    def put_named(self, name: str, data: bytes) -> bool:
        """Returns false if the cache cannot be written."""
        return self._write(self._named_path(name), _named_checksum(name, data) + data)

    def _write(self, path: Path, data: bytes | bytearray | memoryview) -> bool:
        size = memoryview(data).nbytes
        if _pages(size) * _PAGE > self.limit:
            return False
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if self._reserve(_pages(size)):
                path.parent.mkdir(exist_ok=True)
                with suppress(FileExistsError), open(path, "xb") as entry:
                    entry.write(data)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            _warn_once(self.folder, error.strerror)
            return False
        return True

    def _path(self, checksum: int, size: int) -> Path:
        name = f"{checksum:016x}-{size}.block"
        return self.folder / name[:2] / name

    def _named_path(self, name: str) -> Path:
        return self._path(xxhash.xxh3_64_intdigest(ascii(name).encode()), 0)

    def _reserve(self, pages: int) -> bool:
        """Count `pages` as used, evicting if need be. False if there is no room because another is still evicting."""
        with open(self.folder / "tally", "ab", buffering=0) as tally:
            tally.write(bytes(pages))
            used = tally.tell()
            lost_count = used == pages
            if used * _PAGE <= self.limit and not lost_count:
                return True
            with locked(self.folder, wait=False) as may_evict:
                if not may_evict:
                    return lost_count
                if lost_count or os.fstat(tally.fileno()).st_size >= used:
                    tally.truncate(self._evict(pages) + pages)
                else:  # Another has just evicted, and wiped out the first count.
                    tally.write(bytes(pages))
            return True

    def _evict(self, wanted: int) -> int:
        """Make room for `wanted` pages, and some to spare. Returns the pages still in use."""
        entries = sorted(self._entries())
        used = sum(pages for _, pages, _ in entries)
        if (used + wanted) * _PAGE > self.limit:
            for _, pages, path in entries:
                if (used + wanted) * _PAGE <= self.limit * _KEPT_BY_EVICTION:
                    break
                path.unlink(missing_ok=True)
                used -= pages
        return used

    def _entries(self) -> Iterator[tuple[int, int, Path]]:
        """When each entry was last used, its pages once it is complete, and its path."""
        for path in self.folder.glob("??/*.block"):
            if match := _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    yield status.st_mtime_ns, _pages(int(match[1]) or status.st_size), path


def _read(path: Path) -> bytes:
    """An entry's bytes, or none if it cannot be read. It is marked as used."""
    data = b""
    with suppress(OSError):
        data = path.read_bytes()
        os.utime(path)
    return data


def _named_checksum(name: str, data: bytes) -> bytes:
    """It covers the name too, because two names may share a path."""
    checksum = xxhash.xxh3_64(ascii(name).encode())
    checksum.update(data)
    return checksum.digest()


def _pages(size: int) -> int:
    return size // _PAGE + (size % _PAGE > 0 or size == 0)


@cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logging.getLogger("streambatch").warning("cannot add to the cache in %s (%s); reading goes on", folder, reason)
