"""`Location`: a file or folder on any store."""

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, BinaryIO

from streambatch.storage.address import WEB, Address
from streambatch.storage.local import LocalStore
from streambatch.storage.open_files import LocalFile
from streambatch.storage.store import Stat, Store

_LOCAL = LocalStore()


class Location:
    """A path or an fsspec URL, with its storage options.

    It holds no connection, so it is cheap to make, can be pickled, and works after a fork. `str` and `repr` leave out
    credentials; `url` has them. Remote requests are retried. A missing file (a folder is none) raises
    `FileNotFoundError`, a refusal `PermissionError`, and any other failure of a remote store `StorageError`.
    """

    __slots__ = ("_address", "storage_options")

    def __init__(self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"expected a path or a URL, not {type(url).__name__}")
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self._address = Address.parse(os.fspath(url))
        self.storage_options = dict(storage_options or {})

    @property
    def url(self) -> str:
        return self._address.url

    @property
    def name(self) -> str:
        return self._address.name

    @property
    def parent(self) -> "Location":
        return self._at(self._address.parent)

    @property
    def is_local(self) -> bool:
        return not self._address.scheme

    @property
    def is_web(self) -> bool:
        """HTTP can neither list nor write."""
        return self._address.scheme in WEB

    def __truediv__(self, name: str) -> "Location":
        """Something inside this folder, with the same options and query. A name that leads outside is refused."""
        return self._at(self._address.child(name))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Location)
            and self._address == other._address
            and self.storage_options == other.storage_options
        )

    def __hash__(self) -> int:
        return hash(self._address)

    def __str__(self) -> str:
        return str(self._address)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        """Exactly the bytes `[start, end)`. A range that passes the end of the file raises `DataError`."""
        return self._store().read(self._address, *_checked(start, end))

    def fetch(self, start: int | None = None, end: int | None = None) -> Future[bytes]:
        """`read` in the background; cancelling the future drops the request. Local files are read there and then."""
        return self._store().fetch(self._address, *_checked(start, end))

    def read_into(self, out: memoryview, start: int) -> None:
        """Fill `out` with the bytes from `start` on."""
        if out.nbytes:
            self._store().read_into(self._address, out.cast("B"), _checked(start, None)[0])

    def local_file(self) -> LocalFile:
        """This local file for many reads. It stays open between them as far as the process's budget allows."""
        return LocalFile(self._address)

    def open(self) -> BinaryIO:
        """A seekable file for reading, which reads at most a few megabytes ahead."""
        return self._store().open(self._address)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        with self.create() as file:
            file.write(data)

    def create(self) -> AbstractContextManager[BinaryIO]:
        """A file for writing. It appears whole, with its folders, when the block ends, and not at all if it raises."""
        return self._store().create(self._address)

    def stat(self) -> Stat:
        return self._store().stat(self._address)

    def files(self) -> list[tuple["Location", Stat]]:
        """Every file below this folder as it is now, sorted by path. HTTP cannot list, and raises `StorageError`."""
        return self._matching("**")

    def listing(self, pattern: str = "**") -> list[tuple[str, Stat]]:
        """The sorted relative paths of the files below this folder that match. For many files it is the quickest."""
        return sorted(self._store().files(self._address, pattern))

    def glob(self) -> list[tuple["Location", Stat]]:
        """The files that match this pattern, sorted by path. `*`, `?` and `[]` stay within a name; `**` does not."""
        path = self._address.path
        wildcard = re.search(r"[*?\[]", path)
        folder = path[: wildcard.start() if wildcard else None].rpartition("/")[0]
        root = replace(self._address, path=folder or ("/" if self.is_local else ""))
        return self._at(root)._matching(path[len(folder) :].lstrip("/"))

    def remove(self) -> None:
        """Delete this file if it is there."""
        self._store().remove(self._address)

    def _matching(self, pattern: str) -> list[tuple["Location", Stat]]:
        return [(self / name, stat) for name, stat in self.listing(pattern)]

    def _at(self, address: Address) -> "Location":
        other = object.__new__(Location)
        other._address, other.storage_options = address, self.storage_options
        return other

    def _store(self) -> Store:
        if self.is_local:
            return _LOCAL
        from streambatch.storage.connections import connect  # Local data never waits for fsspec and asyncio.

        return connect(self._address, self.storage_options)


def pinned(locations: Iterable[Location], commits: dict[str, str] | None = None) -> list[Location]:
    """The same locations, for reading a dataset that must not change meanwhile.

    Those in a Hub repository, and all that are derived from them, stay at its present commit, in workers too. Calls
    that are given the same dict `commits` agree, and look each repository up only once.
    """
    commits = {} if commits is None else commits
    return [at._at(at._store().pin(at._address, commits)) for at in locations]


def _checked(start: int | None, end: int | None) -> tuple[int, int | None]:
    start = int(start or 0)
    if start < 0 or (end is not None and end < start):
        raise ValueError(f"bytes {start} to {end} are not a range; expected 0 <= start <= end")
    return start, None if end is None else int(end)
