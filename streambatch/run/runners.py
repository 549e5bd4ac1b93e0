"""How the batches of a pass are made: the interface, and the runners that make them in this process."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import Any

from streambatch.core.default_device import made_on_cpu
from streambatch.core.stats import Meter
from streambatch.plan.position import Position
from streambatch.run.pipeline import Pipeline
from streambatch.run.pools import Parallel
from streambatch.run.worker_process import lists_of_batches

_MOST_AT_ONCE = 16


class PassRunner(ABC):
    """Makes batches, and knows nothing of epochs or checkpoints."""

    workers: int = 1
    """How many consumers the plan has on this rank."""

    first: int = 0
    stride: int = 1
    """It makes every `stride`-th of the rank's steps from `first` on: all of them, except in torch's workers."""

    @abstractmethod
    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        """The batches after `start`, in order. Closing the generator releases all that it holds."""


class Inline(PassRunner):
    def __init__(self, pipeline: Pipeline, parallel: Parallel | None = None) -> None:
        self._pipeline, self._parallel = pipeline, parallel

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        return made_on_cpu(self._pipeline.batches(start, rank, 0, meter, self._parallel))


class InTorchWorker(PassRunner):
    """The share of the worker that torch's own loader asks `nth_asked`-th."""

    def __init__(self, pipeline: Pipeline, nth_asked: int, workers: int) -> None:
        self._pipeline, self.first, self.stride, self.workers = pipeline, nth_asked, workers, workers

    def batches(self, start: Position, rank: int, meter: Meter) -> Generator[Any, None, None]:
        # Several batches in a row are made in less time than with torch's messages between them.
        size = min(self._pipeline.batches_per_message(start), _MOST_AT_ONCE)
        with closing(lists_of_batches(self._pipeline, start, rank, self.first, size, meter)) as lists:
            for some in lists:
                while some:
                    yield some.pop(0)
