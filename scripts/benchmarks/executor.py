"""How well a slow transform scales over threads and over a Dask cluster on this machine."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import streambatch as sb
from benchmarks.workloads import made

RECORDS, BATCH_SIZE, SLEEP, THREADS, RUNS = 6400, 32, 0.005, 8, 3


def _write(folder: Path) -> None:
    with sb.ShardWriter(folder) as writer:
        writer.write_all({"tokens": np.arange(1 + number % 500, dtype=np.int32)} for number in range(RECORDS))


def _rate(records: sb.Records, runs: int, **options: Any) -> float:
    """Records per second over whole passes, their start included."""

    def slow(record: dict[str, Any]) -> dict[str, Any]:
        time.sleep(SLEEP)
        return record

    loader, rates = sb.DataLoader(sb.BatchStream(records, BATCH_SIZE, transform=slow), **options), []
    for _ in range(runs):
        start = time.perf_counter()
        rates.append(sum(len(batch.tokens) for batch in loader) / (time.perf_counter() - start))
    return statistics.median(rates)


def report(root: Path) -> Iterator[str]:
    records = sb.Records(made(root / "slow", _write))
    alone = _rate(records[: RECORDS // THREADS], 1)
    rates = {f"`threads={THREADS}`": _rate(records, RUNS, threads=THREADS)}
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=THREADS // 2, host="127.0.0.1", scheduler_kwargs=no_dashboard
    )
    with cluster, Client(cluster) as client:
        rates[f"Dask, 2 workers of {THREADS // 2} threads"] = _rate(records, RUNS, executor=client.get_executor())
    yield f"| where the transform runs | records/s | of {THREADS} times the loop alone |\n|---|---|---|"
    yield f"| in the loop | {alone:,.0f} | |"
    yield from (f"| {name} | {rate:,.0f} | {rate / alone / THREADS:.0%} |" for name, rate in rates.items())
