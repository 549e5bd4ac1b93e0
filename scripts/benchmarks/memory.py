"""Peak memory and padding, each loader in a fresh process."""

import multiprocessing
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import streambatch as sb
from benchmarks import peers
from benchmarks.speed import ours
from benchmarks.workloads import Workload


def resident() -> int:
    """This process's memory, without the files it has mapped, which the system can take back. Linux only."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(int(size) for size in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))


def peak_during(work: Callable[[], Any]) -> tuple[int, Any]:
    """The most memory above the present level, sampled every 2 ms, and the work's result."""
    samples, done = [resident()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(resident())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = work()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0], result


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _epoch(name: str, root: Path, loader: str) -> tuple[int, float]:
    workload = Workload.named(name, root)
    epoch = ours(workload, 0) if loader == "streambatch" else getattr(peers, loader)(workload, 0)
    real = workload.content[1][-1]
    _ = sb.DataLoader  # imports do not count
    peak, padded = peak_during(lambda: sum(batch["x"].shape[0] * batch["x"].shape[1] for batch in epoch()))
    return peak, 1 - real / padded


def _write(folder: Path, root: Path, records: int) -> int:
    workload = Workload.named("tokens", root)
    workload.x(0)
    with sb.ShardWriter(folder) as writer:
        return peak_during(lambda: writer.write_all({"x": workload.x(n % 300_000)} for n in range(records)))[0]


def _read(folder: Path, buffer_size: int) -> int:
    loader, stream = sb.DataLoader, sb.BatchStream
    return peak_during(lambda: sum(1 for _ in loader(stream(folder, sb.TokenBudget(16_384), buffer_size=buffer_size))))[
        0
    ]


def report(root: Path) -> Iterator[str]:
    yield "| workload | loader | peak memory | padding |\n|---|---|---|---|"
    for name in ("tokens", "features"):
        workload = Workload.named(name, root)
        for kind in ("streambatch", "litdata", "arrow", "webdataset"):
            workload.files(kind)
        for loader in ("streambatch", "litdata", "datasets", "webdataset"):
            peak, padding = alone(_epoch, name, root, loader)
            yield f"| {name} | {loader} | {peak / 1e6:,.0f} MB | {padding:.1%} |"

    yield "\n| records of tokens | writing | reading, 256 MB buffer | reading, 32 MB buffer |\n|---|---|---|---|"
    for records in (300_000, 3_000_000):
        with tempfile.TemporaryDirectory(dir=root) as folder:
            peaks = [alone(_write, Path(folder), root, records)]
            peaks += [alone(_read, Path(folder), size) for size in (256_000_000, 32_000_000)]
        yield f"| {records:,} | " + " | ".join(f"{peak / 1e6:,.0f} MB" for peak in peaks) + " |"
