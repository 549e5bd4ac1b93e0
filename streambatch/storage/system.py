"""The calls that differ between operating systems, each with a way that works everywhere."""

import errno
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from typing import Any, BinaryIO

READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
"""Without O_NONBLOCK, opening a pipe would wait for its writer. It makes no difference to a file."""

_USUAL_LIMIT = 1024
_OWN_DESCRIPTORS = "/proc/self/fd"
_seeking = threading.Lock()


def open_files_limit() -> int:
    """How many files and sockets this process may have open."""
    with suppress(ImportError):
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit
    return _USUAL_LIMIT


def read_at(descriptor: int, size: int, start: int) -> bytes:
    """At most `size` bytes from `start` on. Threads and forked processes may share the descriptor."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, start)
    with _seeking:  # Systems without pread have no fork either, so a lock between threads is enough.
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, size)


def scatter_at(descriptor: int, parts: Sequence[memoryview], start: int) -> int:
    """Like `read_at`, but into several buffers. Returns the number of bytes."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, parts, start)
    rest = data = memoryview(read_at(descriptor, sum(map(len, parts)), start))
    for part in parts:
        part[: len(rest)], rest = rest[: len(part)], rest[len(part) :]
    return len(data)


def is_in_memory(descriptor: int, start: int) -> bool:
    """Whether the system is known to hold this byte of a file, so that reading it would not wait for a disk."""
    with suppress(AttributeError, OSError):
        return os.preadv(descriptor, [bytearray(1)], start, os.RWF_NOWAIT) == 1
    return False


def read_soon(descriptor: int, start: int, stop: int) -> None:
    """Have the system start fetching these bytes from the disk, without waiting for them."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_WILLNEED)


def sync_folder(folder: str) -> None:
    """Make a rename outlast a power cut, so that a manifest never survives without its shards."""
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network filesystems cannot.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def scratch_file(in_folder: bool) -> Iterator[tuple[BinaryIO, str]]:
    """A temporary file, and a path by which this process can open it again.

    Where the system allows, and unless `in_folder`, it lies in no folder, so that a kill leaves nothing behind.
    """
    if not in_folder and os.path.isdir(_OWN_DESCRIPTORS):
        with tempfile.TemporaryFile() as nameless:
            yield nameless, f"{_OWN_DESCRIPTORS}/{nameless.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="streambatch-") as folder, open(f"{folder}/upload", "wb") as file:
            yield file, file.name


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def before_fork(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Systems without it have no fork.
        os.register_at_fork(before=function)


def memory_file(size: int) -> int:
    """The descriptor of a file without a name, for processes to map."""
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, this is not limited to 64 MB in a default container.
        descriptor = os.memfd_create("streambatch")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def can_pass_descriptors() -> bool:
    return hasattr(reduction, "DupFd")


def for_other_process(descriptor: int) -> Any:
    """An object to pickle. In the process that unpickles it, `detach()` gives a descriptor of the same file."""
    return reduction.DupFd(descriptor)
