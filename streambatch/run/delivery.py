"""The one loop that hands batches to the user, under `BatchStream` and `DataLoader` alike."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

from streambatch.core.stats import Meter, Stats
from streambatch.run.progress import Pass, Progress
from streambatch.run.runners import PassRunner


class Delivery:
    """Takes batches from a runner, and reports each to the stream's `Progress` before the user sees it."""

    def __init__(self, progress: Progress, runner: PassRunner) -> None:
        self._progress, self._runner = progress, runner
        self._figures = Stats(), Meter()

    def stats(self) -> Stats:
        stats, meter = self._figures
        stats.add(meter.take())
        return replace(stats)

    def batches(self) -> Generator[Any, None, None]:
        """The start is settled when the first batch is asked for, because Lightning calls `set_epoch` after `iter`."""
        progress, runner = self._progress, self._runner
        current, figures = progress.begin(progress.upcoming(), runner.workers, stride=runner.stride), (Stats(), Meter())
        try:
            yield from self._batches_of(current, figures)
            while current.sought:
                current = progress.go_on(runner.workers)
                yield from self._batches_of(current, figures)
            progress.run_out(current)
        finally:
            progress.leave(current)

    def _batches_of(self, current: Pass, figures: tuple[Stats, Meter]) -> Generator[Any, None, None]:
        """Until the pass ends, or `seek` is called."""
        progress, runner, (stats, meter) = self._progress, self._runner, figures
        left = 0 if current.origin.finished else progress.pipeline.planner.steps_left(current.start, current.rank)
        steps = len(range(runner.first, left, runner.stride))
        with closing(runner.batches(current.start, current.rank, meter)) as batches:
            started = perf_counter() - stats.elapsed
            for step in range(1, steps + 1):
                asked = perf_counter()
                batch = next(batches)
                now = perf_counter()
                stats.batches, stats.elapsed = stats.batches + 1, now - started
                stats.waited += now - asked
                progress.count(current)
                if step > 1 or progress.shown is current:  # a peek does not replace the figures of a pass
                    self._figures = figures
                if step == steps:  # some trainers never ask for more
                    batches.close()
                    progress.finish(current)
                yield batch
                if current.sought:
                    return
