"""Start-up time and memory on very large indexes, whose shards are all links to one real shard."""

import os
import shutil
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
from streambatch.index.manifest import MANIFEST, Section
from streambatch.index.sections import append_section, read_sections
from streambatch.index.split import shard_indexes
from streambatch.plan.position import Mark, Position
from streambatch.run.state import State
from streambatch.storage import Location

PER_SHARD = 10_000
BASE = 10**7
RANKS, WORKERS, STEP = 1024, 8, 500_000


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


def _repeated(root: Path, records: int) -> Path:
    """An index that lists the pages of a smaller one many times over. Its whole tables and columns are not there."""

    def repeat(folder: Path) -> None:
        model = store.load(Location(shutil.copytree(_dataset(root, BASE), folder, symlinks=True, dirs_exist_ok=True)))
        manifest, times = model.manifest, records // BASE
        assert manifest.paging is not None
        with open(model.file.url, "ab") as file:

            def repeated(section: Section) -> Section:
                return append_section(file, read_sections(model.file, section) * times)

            columns = {
                name: column._replace(
                    section=column.section._replace(size=column.section.size * times), pages=repeated(column.pages)
                )
                for name, column in manifest.columns.items()
                if column and column.pages
            }
            paging = manifest.paging._replace(pages=repeated(manifest.paging.pages))
        index = manifest.index._replace(size=manifest.index.size * times * 2)
        manifest = replace(manifest, records=records, index=index, columns=columns, paging=paging)
        (folder / MANIFEST).write_bytes(manifest.to_bytes())

    return made(root / "scale" / f"{records}-repeated", repeat)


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


def _long_run(folder: Path, size: Any) -> sb.BatchStream:
    return sb.BatchStream(folder, size, length="x", steps=2 * STEP, rank=RANKS // 2, world_size=RANKS)


def _late_state(folder: Path, size: Any) -> dict[str, Any]:
    """A state at `STEP`. To save going through every round, the one that is open is taken to start 20 steps earlier."""
    stream = _long_run(folder, size)
    start = Position().on(RANKS, WORKERS)
    records, batches = stream.pipeline.planner.records_and_batches(start)
    mark = Mark(STEP - 20, (STEP - 20) * RANKS * records // batches)
    stream.progress.move_to(State(replace(start.advanced(STEP), mark=mark)))
    return stream.progress.state_dict()


def _cost_of_a_batch(folder: Path, size: Any, state: dict[str, Any] | None) -> tuple[float, int]:
    """One worker's CPU seconds and peak memory, from opening the dataset to its first batch."""

    def timed() -> float:
        start = time.process_time()
        stream = _long_run(folder, size)
        position = (stream.progress.read(state).position if state else Position()).on(RANKS, WORKERS)
        batches = stream.pipeline.batches(position, RANKS // 2, 0, Meter())
        next(batches)
        return time.process_time() - start

    _ = sb.BatchStream  # imports do not count
    peak, seconds = peak_during(timed)
    return seconds, peak


def _steps_report(root: Path) -> Iterator[str]:
    yield f"| records | batch size | first batch | resumed at step {STEP:,} | memory |\n{'|---' * 5}|"
    for size in (sb.TokenBudget(16_384), sb.Pack(2048, rows=8), sb.Pack(2048, rows=8, cut=True, eos=0)):
        for records in (BASE, 10**9, 10**10):
            folder = _dataset(root, records) if records == BASE else _repeated(root, records)
            costs = [alone(_cost_of_a_batch, folder, size, state) for state in (None, _late_state(folder, size))]
            cells = [f"{records:,}", f"`{size}`", *(f"{seconds:.2f} s" for seconds, _ in costs)]
            yield f"| {' | '.join(cells)} | {max(peak for _, peak in costs) / 1e6:,.0f} MB |"


def report(root: Path) -> Iterator[str]:
    yield f"With `steps=`, as one of {RANKS:,} x {WORKERS} consumers, in CPU time:\n"
    yield from _steps_report(root)
    yield "\nWith epochs:\n"
    yield from _epochs_report(root)


def _epochs_report(root: Path) -> Iterator[str]:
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
