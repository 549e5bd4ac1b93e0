"""Medians of runs that take turns, so that a busy moment on the machine slows all alike."""

import statistics
from collections.abc import Callable

Rates = dict[str, float]


def interleaved(runs: int, jobs: dict[str, Callable[[], float]]) -> Rates:
    results = [{name: job() for name, job in jobs.items()} for _ in range(runs)]
    return {name: statistics.median(result[name] for result in results) for name in jobs}
