"""Records and batches are made on the CPU, whatever device the program has made torch's default."""

import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


def on_cpu() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    # While any default is set, every call of torch is slower, so none is set without need.
    return nullcontext() if torch is None or torch.empty(0).is_cpu else torch.device("cpu")


def made_on_cpu(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items. Between them, the program's own default holds."""

    def each() -> Generator[T, None, None]:
        with closing(items):
            while True:
                try:
                    with on_cpu():
                        item = next(items)
                except StopIteration:
                    return
                yield item

    return items if isinstance(on_cpu(), nullcontext) else each()
