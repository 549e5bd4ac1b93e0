"""Start-up time and memory on very large indexes, whose shards are all links to one real shard."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import streambatch as sb
from benchmarks.memory import alone, peak_during
from benchmarks.workloads import Workload, made
from streambatch.core.stats import Meter
from streambatch.index import store
from streambatch.index.split import shard_indexes
from streambatch.plan.position import Position
from streambatch.storage import Location

PER_SHARD = 10_000


def _dataset(root: Path, records: int) -> Path:
    def write_one(folder: Path) -> None:
        workload = Workload.named("tokens", root)
        with sb.ShardWriter(folder) as writer:
            writer.write_all({"x": workload.x(number)} for number in range(PER_SHARD))

    def link_many(folder: Path) -> None:
        (model,) = shard_indexes(store.load(Location(made(root / "scale" / "one", write_one))))
        links = [folder / f"{number}.tar.zst" for number in range(records // PER_SHARD)]
        for link in links:
            os.symlink(model.shard.location.url, link)
        shards = (replace(model, shard=replace(model.shard, location=Location(link))) for link in links)
        store.save(Location(folder), "streambatch", shards)

    return made(root / "scale" / str(records), link_many)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _measure(folder: Path, ranks: int, workers: int, bucketed: bool) -> list[float]:
    """Seconds from nothing to `len()`, to a first batch, and to a batch at 90% of epoch 1; and the peak for `len()`."""

    def stream() -> sb.BatchStream:
        size, length = (sb.TokenBudget(16_384), "x") if bucketed else (64, None)
        return sb.BatchStream(folder, size, length=length, rank=ranks // 2, world_size=ranks)

    def batch(epoch: int, step: int) -> None:
        # What one worker does, without the others competing for this machine's cores.
        position = Position(epoch).on(ranks, workers).advanced(step)
        next(stream().pipeline.batches(position, ranks // 2, 0, Meter()))

    _ = sb.BatchStream  # imports do not count
    peak, steps = peak_during(lambda: len(stream()))
    jobs = [lambda: len(stream()), partial(batch, 0, 0), partial(batch, 0, steps * 9 // 10)]
    return [*map(_seconds, [*jobs, partial(batch, 1, steps * 9 // 10)]), peak]


def report(root: Path) -> Iterator[str]:
    titles = [
        "records",
        "consumers",
        "`length`",
        "`np.sort`",
        "`len()`",
        "first batch",
        "resumed",
        "in epoch 1",
        "memory",
    ]
    yield f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|"
    for records in (10**6, 10**7, 10**8):
        folder = _dataset(root, records)
        lengths = np.random.default_rng(0).lognormal(5, 0.9, records).round().clip(8, 2048).astype(np.int32)
        sort = min(_seconds(partial(np.sort, lengths)) for _ in range(3))
        for ranks, workers, bucketed in [(1, 1, True), (1024, 8, True), (1, 1, False), (1024, 8, False)]:
            *seconds, peak = alone(_measure, folder, ranks, workers, bucketed)
            cells = [f"{records:,}", f"{ranks} x {workers}", "yes" if bucketed else "no"]
            cells += [*(f"{value:.3f} s" for value in (sort, *seconds)), f"{peak / 1e6:,.0f} MB"]
            yield f"| {' | '.join(cells)} |"
