"""Start-up time and memory on very large indexes, whose shards are all links to one real shard."""

import multiprocessing
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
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
from streambatch.index.unmerge import shard_indexes
from streambatch.plan.position import Position
from streambatch.storage import Location

PER_SHARD = 10_000
BASE = 10**7
RANKS, WORKERS, STEP = 1024, 8, 500_000
STEPS_TAKEN, STEPS_COUNTED = 300, 1000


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


def _sought(folder: Path, size: Any) -> tuple[dict[str, Any], float]:
    """The state at `STEP`, and the CPU seconds that it takes to seek it from the start."""
    loader = sb.DataLoader(_long_run(folder, size), num_workers=WORKERS)
    start = time.process_time()
    loader.seek(STEP)
    return loader.state_dict(), time.process_time() - start


def _seconds_to_a_batch(folder: Path, size: Any, state: dict[str, Any] | None) -> float:
    """One worker's CPU seconds from opening the dataset to its first batch."""
    _ = sb.BatchStream  # imports do not count
    start = time.process_time()
    stream = _long_run(folder, size)
    position = (stream.progress.read(state).position if state else Position()).on(RANKS, WORKERS)
    batches = stream.pipeline.batches(position, RANKS // 2, 0, Meter())
    next(batches)
    return time.process_time() - start


def _memory_of_the_rank() -> int:
    """The sum of PSS over this process and its workers, without the files that they have mapped. Linux only."""
    total = 0
    for process in [multiprocessing.current_process(), *multiprocessing.active_children()]:
        with suppress(OSError):  # a worker may have ended
            sizes = re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
            total += 1024 * sum(map(int, sizes))
    return total


def _peak_of_a_rank(folder: Path, size: Any, state: dict[str, Any] | None) -> int:
    """From opening the dataset, over several rounds and sets of pages, to a checkpoint."""

    def train() -> None:
        loader = sb.DataLoader(_long_run(folder, size), num_workers=WORKERS, multiprocessing_context="fork")
        if state:
            loader.load_state_dict(state)
        for step, _ in enumerate(loader, 1):
            if step == STEPS_TAKEN:
                loader.state_dict()
                break

    _ = sb.DataLoader  # imports do not count
    samples = [_memory_of_the_rank()]
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train)
        while wait([training], timeout=0.25).not_done:
            samples.append(_memory_of_the_rank())
    training.result()
    return max(samples) - samples[0]


def _steps_report(root: Path) -> Iterator[str]:
    titles = ["records", "batch size", "first batch", "resumed", "`seek`", "memory", "memory, resumed"]
    yield f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|"
    for size in (sb.TokenBudget(16_384), sb.Pack(2048, rows=8), sb.Pack(2048, rows=8, cut=True, eos=0)):
        # Seeking counts the batches on the way, unless they are cut or have a number of records.
        late = size if size.fills_batches else sb.Schedule({0: 64, STEP - STEPS_COUNTED: size})
        for records in (BASE, 10**9, 10**10):
            folder = _dataset(root, records) if records == BASE else _repeated(root, records)
            state, seeking = alone(_sought, folder, late)
            runs = [(folder, size, None), (folder, late, state)]
            seconds = [*(alone(_seconds_to_a_batch, *run) for run in runs), seeking]
            cells = [f"{records:,}", f"`{size}`", *(f"{value:.2f} s" for value in seconds)]
            cells += [f"{alone(_peak_of_a_rank, *run) / 1e6:,.0f} MB" for run in runs]
            yield f"| {' | '.join(cells)} |"


def report(root: Path) -> Iterator[str]:
    yield (
        f"With `steps=`, on {RANKS:,} ranks x {WORKERS} workers: one worker's CPU time, and one rank's memory over "
        f"{STEPS_TAKEN} steps. The run resumes at step {STEP:,}. Unless it cuts, `seek` has {STEPS_COUNTED:,} steps of "
        "that size to count, after batches of 64.\n"
    )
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
