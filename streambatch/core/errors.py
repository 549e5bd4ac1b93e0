"""The package's errors. Each takes a single message, because that is all that survives the trip from a worker."""

import traceback
from collections.abc import Collection

from streambatch.core.arguments import listed, suggestion


class DataError(ValueError):
    """Stored data is damaged, changed, missing, unfinished or in a form that cannot be read."""


class StorageError(OSError):
    """A store refused a request, or kept failing until the retries ran out."""


def unknown_field(option: str, name: str, fields: Collection[str]) -> ValueError:
    return ValueError(f"{option} names {name!r}, but the records have only {listed(fields)}{suggestion(name, fields)}")


def is_damage(error: BaseException) -> bool:
    """Whether an error from a decoder or a user's code may be due to one record, and so may be skipped.

    Trouble with the machine or the store would strike every record.
    """
    if isinstance(error, OSError):
        # Pillow and gzip report damaged content as an OSError too, but as one that no system call has given a number.
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return error.errno is None and any(name.partition(".")[0] in ("PIL", "gzip") for name in modules[-1:])
    if isinstance(error, RuntimeError):  # torch has no class of its own for most of its errors
        return not any(words in str(error) for words in ("out of memory", "can't allocate memory", "CUDA"))
    return isinstance(error, Exception) and not isinstance(error, MemoryError | ImportError | NameError | SystemError)
