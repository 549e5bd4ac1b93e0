"""Records and batches are made on the CPU, whatever device the program has made torch's default."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TypeVar

T = TypeVar("T")


def _is_elsewhere() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and not torch.empty(0).is_cpu


@contextmanager
def on_cpu() -> Iterator[None]:
    # While any default is set, every call of torch is slower, so none is set without need.
    with sys.modules["torch"].device("cpu") if _is_elsewhere() else nullcontext():
        yield


def made_on_cpu(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items. Between them, the program's own default holds."""
    return _each_on_cpu(items) if _is_elsewhere() else items


def _each_on_cpu(items: Generator[T, None, None]) -> Generator[T, None, None]:
    with closing(items):
        while True:
            with on_cpu():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
