"""The budget of open files of this process, which all datasets share.

Local files get one `share()` of the process's limit, and sockets two: one for requests, one for idle connections. The
rest is left to the user's program, and to torch, which holds a descriptor for each tensor that comes from a worker.

There is no lock, so a fork cannot catch one held. Each step on `_kept` is atomic, and a descriptor is closed only when
nothing refers to it, so one that is dropped from `_kept` in the middle of a read stays open until the read ends.
"""

import errno
import itertools
import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from stat import S_ISDIR, S_ISREG

from streambatch.core.errors import StorageError
from streambatch.storage import system
from streambatch.storage.address import Address
from streambatch.storage.store import cut_short, not_found

NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_MOST_AT_ONCE = 128
_LARGEST_READ = 1 << 30  # macOS refuses a read of 2 GiB.


def share() -> int:
    return max(system.open_files_limit() // 8, 1)


def at_once() -> int:
    """How many local files stay open, and how many requests are in flight. More would gain nothing."""
    return min(share(), _MOST_AT_ONCE)


def close_idle() -> None:
    """Give descriptors back when the process has run out. Files that are needed again are opened again."""
    _kept.clear()


def out_of_descriptors(file: Address) -> StorageError:
    return StorageError(
        f"cannot open {file}, because this process has too many open files (its limit is "
        f"{system.open_files_limit():,}); raise the limit with `ulimit -n`, or close files or batches that it holds"
    )


def check_regular(file: Address, status: os.stat_result) -> os.stat_result:
    if S_ISDIR(status.st_mode):
        raise not_found(file)
    if not S_ISREG(status.st_mode):
        raise StorageError(f"{file} is a pipe or a device, which cannot be read by range; save it to a file first")
    return status


class _Descriptor:
    """A file that is open for reading until the last reference to this object goes."""

    def __init__(self, file: Address) -> None:
        try:
            self.number = _open(file)
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) or os.path.isdir(file.path):
                raise not_found(file) from None
            raise
        weakref.finalize(self, os.close, self.number).atexit = False  # Threads may still be reading at exit.
        self.size = check_regular(file, os.fstat(self.number)).st_size


def _open(file: Address) -> int:
    for _ in range(2):
        try:
            return os.open(file.path, system.READ_FLAGS)
        except OSError as error:
            if error.errno not in NO_DESCRIPTORS:
                raise
        close_idle()
    raise out_of_descriptors(file)


_kept: OrderedDict[int, _Descriptor] = OrderedDict()
"""The descriptors of `LocalFile`s, with the one that was used longest ago first."""

_keys = itertools.count()


class LocalFile:
    """A local file for many reads, from any thread. Hold as many of these as you like.

    It is opened when it is read, and closed when it is dropped or when files that were read later use up the budget.
    """

    def __init__(self, file: Address) -> None:
        self._file, self._key = file, next(_keys)
        weakref.finalize(self, _kept.pop, self._key, None)

    def __reduce__(self) -> tuple[type["LocalFile"], tuple[Address]]:
        return LocalFile, (self._file,)

    def read(self, start: int, end: int | None) -> bytes:
        descriptor = self._descriptor()
        stop = descriptor.size if end is None else end
        if max(start, stop) > descriptor.size:
            raise cut_short(self._file, max(start, stop))
        chunks = []
        while start < stop:
            chunks.append(system.read_at(descriptor.number, min(stop - start, _LARGEST_READ), start))
            if not chunks[-1]:
                raise cut_short(self._file, stop)
            start += len(chunks[-1])
        return b"".join(chunks)

    def read_into(self, out: memoryview, start: int) -> None:
        done = 0
        while done < len(out) and (count := self.scatter([out[done : done + _LARGEST_READ]], start + done)):
            done += count
        if done < len(out):
            raise cut_short(self._file, start + len(out))

    def scatter(self, parts: Sequence[memoryview], start: int) -> int:
        """One read into several buffers. Returns the number of bytes, which may fall short."""
        descriptor = self._descriptor()
        return system.scatter_at(descriptor.number, parts, start)

    def is_in_memory(self, start: int) -> bool:
        descriptor = self._descriptor()
        return system.is_in_memory(descriptor.number, start)

    def read_soon(self, start: int, stop: int) -> None:
        descriptor = self._descriptor()
        system.read_soon(descriptor.number, start, stop)

    def _descriptor(self) -> _Descriptor:
        try:
            _kept.move_to_end(self._key)
            return _kept[self._key]
        except KeyError:
            pass
        _kept[self._key] = descriptor = _Descriptor(self._file)
        with suppress(KeyError):  # Another thread has emptied it.
            while len(_kept) > at_once():
                _kept.popitem(last=False)
        return descriptor
