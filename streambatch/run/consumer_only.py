"""Keeps a step that only the consumer may take off the threads and machines that make batches for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_elsewhere = ContextVar("elsewhere", default=False)


class NeedsConsumer(BaseException):
    """The consumer must make this batch itself. It is no `Exception`, so that nothing takes it for a damaged record."""


def require_consumer() -> None:
    if _elsewhere.get():
        raise NeedsConsumer


@contextmanager
def away_from_consumer() -> Iterator[None]:
    token = _elsewhere.set(True)
    try:
        yield
    finally:
        _elsewhere.reset(token)
