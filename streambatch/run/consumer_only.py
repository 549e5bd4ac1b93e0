"""What the threads and machines that make batches for a consumer leave to the consumer itself."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_held_warnings: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


class NeedsConsumer(BaseException):
    """The consumer must make this batch itself. It is no `Exception`, so that nothing takes it for a damaged record."""


def require_consumer() -> None:
    if _held_warnings.get() is not None:
        raise NeedsConsumer


@contextmanager
def away_from_consumer() -> Iterator[list[str]]:
    """Gives the warnings that arise meanwhile. The consumer logs them when their batch is due, if it ever is."""
    warnings: list[str] = []
    token = _held_warnings.set(warnings)
    try:
        yield warnings
    finally:
        _held_warnings.reset(token)


def _hold_back(record: logging.LogRecord) -> bool:
    if record.levelno != logging.WARNING or (warnings := _held_warnings.get()) is None:
        return True
    warnings.append(record.getMessage())
    return False


logging.getLogger("streambatch").addFilter(_hold_back)
