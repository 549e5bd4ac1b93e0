"""Files on this machine."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from stat import S_ISREG
from typing import BinaryIO

from streambatch.core.errors import DataError
from streambatch.storage import patterns, system
from streambatch.storage.address import Address
from streambatch.storage.open_files import LocalFile, check_regular
from streambatch.storage.reader import RangeReader
from streambatch.storage.store import Listing, Stat, Store, not_found, temporary_name


class LocalStore(Store):
    def read(self, file: Address, start: int, end: int | None) -> bytes:
        return LocalFile(file).read(start, end)

    def fetch(self, file: Address, start: int, end: int | None) -> Future[bytes]:
        future: Future[bytes] = Future()
        try:
            future.set_result(self.read(file, start, end))
        except (OSError, DataError) as error:
            future.set_exception(error)
        return future

    def read_into(self, file: Address, out: memoryview, start: int) -> None:
        LocalFile(file).read_into(out, start)

    def open(self, file: Address) -> BinaryIO:
        return io.BufferedReader(RangeReader(LocalFile(file).read, self.stat(file).size))

    @contextmanager
    def create(self, file: Address) -> Iterator[BinaryIO]:
        folder = os.path.dirname(file.path)
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, temporary_name())
        try:
            with open(temporary, "xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(temporary, file.path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        system.sync_folder(folder)

    def stat(self, file: Address) -> Stat:
        try:
            return _stat(check_regular(file, os.stat(file.path)))
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(file) from None

    def files(self, folder: Address, pattern: str) -> Listing:
        matches = patterns.matcher(pattern)
        found = []
        for name in _walk(folder.path, pattern, frozenset()):
            if matches(name) and (status := _status(folder, name)) and S_ISREG(status.st_mode):
                found.append((name, _stat(status)))
        return found

    def remove(self, file: Address) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(file.path)


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, str(status.st_mtime_ns))


def _status(folder: Address, name: str) -> os.stat_result | None:
    """None for a file that has just gone. A link to nothing is an error, because it may stand for a missing shard."""
    try:
        return os.stat(f"{folder.path}/{name}")
    except FileNotFoundError:
        file = folder.child(name)
        if os.path.islink(file.path) and not file.name.startswith("."):
            raise FileNotFoundError(f"{file} is a link to a file that does not exist; repair or remove it") from None
        return None


def _walk(folder: str, pattern: str, above: frozenset[str]) -> Iterator[str]:
    """Relative paths of all but folders, entering only those that `pattern` allows. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except (FileNotFoundError, NotADirectoryError):
        return
    first, rest = patterns.descend(pattern)
    for entry in entries:
        if not entry.is_dir():
            yield entry.name
        elif rest and fnmatchcase(entry.name, first) and entry.name != "lost+found":
            yield from (f"{entry.name}/{name}" for name in _walk(entry.path, rest, above | {real}))
