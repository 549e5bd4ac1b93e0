"""Compressed streams and large row groups: 1 GB of each, at default settings.

Bytes are those that the system says the process read, so they include what is read back from a copy in the cache.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import streambatch as sb
from benchmarks.memory import alone, peak_during
from streambatch.core.stats import Meter
from streambatch.plan.position import Position
from streambatch.storage import cache_folder

SIZE = 1_000_000_000
BATCH = 32


def _texts(count: int, size: int, seed: int) -> list[bytes]:
    letters = np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, (count, size), np.uint8)
    return [row.tobytes() for row in letters]


def _write_jsonl(folder: Path, files: int) -> None:
    """Each file is one zstd frame. Their sizes differ by up to a fifth."""
    first = 0
    for number, weight in enumerate(np.random.default_rng(0).uniform(0.9, 1.1, files)):
        with zstandard.open(folder / f"{number:02}.jsonl.zst", "wb", zstandard.ZstdCompressor(level=1)) as file:
            for _ in range(int(SIZE * weight / files / 4000) // 100):
                lines = (b'{"id":%d,"text":"%s"}\n' % pair for pair in enumerate(_texts(100, 4000, first), first))
                file.write(b"".join(lines))
                first += 100


def _write_parquet(folder: Path, value_size: int) -> None:
    count = SIZE // 10 // value_size
    schema = pa.schema({"id": pa.int64(), "text": pa.binary()})
    with pq.ParquetWriter(folder / "data.parquet", schema) as writer:
        for first in range(0, 10 * count, count):
            writer.write_table(pa.table([range(first, first + count), _texts(count, value_size, first)], schema=schema))


def _bytes_read_so_far() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _ids(records: list[dict[str, Any]]) -> list[int]:
    return [record["id"] for record in records]


def _epoch(folder: Path, ranks: int, workers: int, **options: Any) -> tuple[str, list[list[int]]]:
    """Run each consumer in turn, with no copy made yet. Gives the row's figures, and the ids of each step."""
    shutil.rmtree(cache_folder("copies-1"), ignore_errors=True)
    stream = sb.BatchStream(folder, BATCH, collate=_ids, **options)
    stored, meter, before = sum(file.stat().st_size for file in folder.iterdir()), Meter(), _bytes_read_so_far()
    steps: dict[int, list[int]] = {}
    for rank, worker in np.ndindex(ranks, workers):
        for turn, ids in enumerate(stream.pipeline.batches(Position().on(ranks, workers), rank, worker, meter)):
            steps.setdefault(turn * workers + worker, []).extend(ids)
    counted, everything = meter.take().bytes_read / stored, (_bytes_read_so_far() - before) / stored
    from_copy = everything - counted if cache_folder("copies-1").exists() else 0
    return f"{everything - from_copy:.2f}x | {from_copy:.2f}x", [steps[step] for step in sorted(steps)]


def _peak(folder: Path) -> int:
    shutil.rmtree(cache_folder("copies-1"), ignore_errors=True)
    loader = sb.DataLoader(sb.BatchStream(folder, BATCH))
    return peak_during(lambda: sum(1 for _ in loader))[0]


def _reads(title: str, folder: Path, topologies: list[tuple[int, int]], parts: int) -> Iterator[str]:
    """`parts` is the number of files or row groups."""
    records = sb.Records(folder)
    blocks = records.subset.source.blocks
    for ranks, workers in topologies:
        figures, steps = _epoch(folder, ranks, workers)
        drawn_on = np.median([len(set(blocks.chains[blocks.holding(np.array(ids))])) for ids in steps])
        times = np.repeat(np.arange(len(steps)), list(map(len, steps)))
        correlation = np.corrcoef(np.concatenate(steps), times)[0, 1]
        yield f"| {title} | {ranks} x {workers} | {figures} | {drawn_on:.0f} of {parts} | {correlation:.2f} |"
    if parts > 1:
        figures, _ = _epoch(folder, 8, 1, shuffle=False, contiguous=True)
        yield f"| {title}, `shuffle=False, contiguous=True` | 8 x 1 | {figures} | | |"


def report(root: Path) -> Iterator[str]:
    def written(write: Callable[[Path, int], None], argument: int) -> Path:
        folder = Path(scratch, f"{write.__name__}{argument}")
        for other in Path(scratch).iterdir():
            shutil.rmtree(other)
        folder.mkdir()
        write(folder, argument)
        return folder

    yield "| data | ranks x workers | read from the source | and from a copy | files or groups a step | correlation |"
    yield "|---|---|---|---|---|---|"
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        yield from _reads("64 `.jsonl.zst` files", written(_write_jsonl, 64), [(1, 1), (8, 1), (1, 8), (8, 8)], 64)
        yield from _reads("ten 100 MB row groups", written(_write_parquet, 4000), [(8, 1), (1, 8)], 10)
        yield from _reads("one sorted `.jsonl.zst`", written(_write_jsonl, 1), [(1, 1)], 1)
        sb.Records(folder := written(_write_parquet, 100_000))
        yield f"\nPeak memory with 100 KB values in ten 100 MB row groups: {alone(_peak, folder) / 1e6:,.0f} MB"
    shutil.rmtree(cache_folder("copies-1"), ignore_errors=True)
