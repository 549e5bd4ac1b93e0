"""The interface between a `Location` and the place that holds its bytes."""

import os
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple

from streambatch.core.errors import DataError, StorageError
from streambatch.storage.address import Address


class Stat(NamedTuple):
    """A file's size, and a stamp that changes with its content (empty where the store offers nothing of the kind)."""

    size: int
    stamp: str


Listing = list[tuple[str, Stat]]
"""Files by their paths relative to a folder."""


class Store(ABC):
    """The methods of `Location`, which documents them, for one kind of store. Safe to use from several threads."""

    @abstractmethod
    def read(self, file: Address, start: int, end: int | None) -> bytes: ...

    @abstractmethod
    def fetch(self, file: Address, start: int, end: int | None) -> Future[bytes]: ...

    @abstractmethod
    def read_into(self, file: Address, out: memoryview, start: int) -> None: ...

    @abstractmethod
    def open(self, file: Address) -> BinaryIO: ...

    @abstractmethod
    def create(self, file: Address) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def stat(self, file: Address) -> Stat: ...

    @abstractmethod
    def files(self, folder: Address, pattern: str) -> Listing:
        """The files whose paths relative to `folder` match a glob pattern, in any order."""

    @abstractmethod
    def remove(self, file: Address) -> None: ...

    def pin(self, file: Address, commits: dict[str, str]) -> Address:
        """The address with its present commit, if the store has those. `commits` keeps the ones looked up so far."""
        return file


def temporary_name() -> str:
    """For a file that is being written beside its destination. It is hidden, so nothing takes it for a shard."""
    return f".streambatch-{os.urandom(8).hex()}.tmp"


def not_found(file: Address) -> FileNotFoundError:
    return FileNotFoundError(f"there is no file at {file}")


def cut_short(file: Address, needed: int) -> DataError:
    return DataError(
        f"{file} has fewer than the {needed:,} bytes expected: it was cut short or replaced; copy or write it again"
    )


def is_storage_failure(error: BaseException) -> bool:
    """Whether bytes could not be had, as opposed to being damaged, which pyarrow and bz2 report as `OSError` too.

    This is for errors from a file's parser, where the rest is the file's fault. In a user's code an unknown `OSError`
    may be a lost connection, so there `is_damage` decides, and it takes few of them for damage.
    """
    from_the_system = isinstance(error, OSError) and error.errno is not None
    return from_the_system or isinstance(error, StorageError | PermissionError | FileNotFoundError | MemoryError)
