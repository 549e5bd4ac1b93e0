"""The package's errors. Each takes a single message, because that is all that survives the trip from a worker."""


class DataError(ValueError):
    """Stored data is damaged, changed, missing, unfinished or in a form that cannot be read."""


class StorageError(OSError):
    """A store refused a request, or kept failing until the retries ran out."""
