"""Files on this machine."""

import errno
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from stat import S_ISDIR, S_ISREG
from typing import BinaryIO

from streambatch.core.errors import DataError, StorageError
from streambatch.storage import patterns
from streambatch.storage.address import Address
from streambatch.storage.store import Listing, Stat, Store, cut_short, not_found, temporary_name


class LocalFile:
    """An open file that threads can read at once. It closes when the last of them lets go of it."""

    def __init__(self, file: Address) -> None:
        self._file = file
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(file) from None
        weakref.finalize(self, os.close, self._descriptor)

    def scatter(self, parts: list[memoryview], start: int) -> int:
        """One read into several buffers. Returns the number of bytes, which may fall short."""
        try:
            return os.preadv(self._descriptor, parts, start)
        except IsADirectoryError:
            raise not_found(self._file) from None

    def read_into(self, out: memoryview, start: int) -> None:
        done = 0
        while done < len(out) and (count := self.scatter([out[done:]], start + done)):
            done += count
        if done < len(out):
            raise cut_short(self._file, start + len(out))


class LocalStore(Store):
    def read(self, file: Address, start: int, end: int | None) -> bytes:
        with self.open(file) as stream:
            if (end or start) > os.fstat(stream.fileno()).st_size:
                raise cut_short(file, end or start)
            stream.seek(start)
            data = stream.read(-1 if end is None else end - start)
        if end is not None and len(data) < end - start:
            raise cut_short(file, end)
        return data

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
        self.stat(file)  # Opening a pipe would wait for its writer.
        return open(file.path, "rb")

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
        _sync_folder(folder)

    def stat(self, file: Address) -> Stat:
        try:
            status = os.stat(file.path)
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(file) from None
        if S_ISDIR(status.st_mode):
            raise not_found(file)
        if not S_ISREG(status.st_mode):
            raise StorageError(f"{file} is a pipe or a device, which cannot be read by range; save it to a file first")
        return _stat(status)

    def files(self, folder: Address, pattern: str) -> Listing:
        matches = patterns.matcher(pattern)
        found = []
        for name in _walk(folder.path, pattern, frozenset()):
            if matches(name) and (status := _status(folder.child(name))) and S_ISREG(status.st_mode):
                found.append((name, _stat(status)))
        return found

    def remove(self, file: Address) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(file.path)


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, str(status.st_mtime_ns))


def _status(file: Address) -> os.stat_result | None:
    """None for a file that has just gone. A link to nothing is an error, because it may stand for a missing shard."""
    try:
        return os.stat(file.path)
    except FileNotFoundError:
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


def _sync_folder(folder: str) -> None:
    """Make a rename outlast a power cut, so that a manifest never survives without its shards."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network filesystems cannot.
            raise
    finally:
        os.close(descriptor)
