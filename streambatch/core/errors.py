"""The package's errors. Each takes a single message, because that is all that survives the trip from a worker."""


class DataError(ValueError):
    """Stored data is damaged, changed, missing, unfinished or in a form that cannot be read."""


class StorageError(OSError):
    """A store refused a request, or kept failing until the retries ran out."""


def is_damage(error: BaseException) -> bool:
    """Whether an error from a decoder or a user's code may be due to one record, and so may be skipped.

    Trouble with the machine or the store would strike every record. Libraries such as Pillow also use `OSError` for
    damaged files, but give it no error number.
    """
    if isinstance(error, OSError):
        return (
            error.errno is None
            and type(error).__module__.partition(".")[0] in ("builtins", "PIL")
            and not (isinstance(error, ConnectionError | PermissionError | TimeoutError))
        )
    out_of_memory = isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__
    return isinstance(error, Exception) and not out_of_memory and not isinstance(error, ImportError)
