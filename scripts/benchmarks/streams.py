"""Compressed streams and large row groups: 1 GB of each, at default settings.

Bytes are those that the system says the process read, so they include what is read back from a copy in the cache.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
RECORD = 4000
BATCH = 32


def _values(count: int, size: int, seed: int, low: int, high: int) -> list[bytes]:
    return [row.tobytes() for row in np.random.default_rng(seed).integers(low, high + 1, (count, size), np.uint8)]


def _write_jsonl(folder: Path, files: int) -> None:
    """Each file is one zstd frame. Their sizes differ by up to a fifth."""
    first = 0
    for number, weight in enumerate(np.random.default_rng(0).uniform(0.9, 1.1, files)):
        with zstandard.open(folder / f"{number:02}.jsonl.zst", "wb", zstandard.ZstdCompressor(level=1)) as file:
            for _ in range(int(SIZE * weight / files / RECORD) // 100):
                texts = _values(100, RECORD, first, ord("a"), ord("z"))
                file.write(b"".join(b'{"id":%d,"text":"%s"}\n' % pair for pair in enumerate(texts, first)))
                first += 100


def _write_parquet(folder: Path, value_size: int) -> None:
    """The values do not compress, so a copy is as large as the file."""
    count = SIZE // 10 // value_size
    schema = pa.schema({"id": pa.int64(), "data": pa.binary()})
    with pq.ParquetWriter(folder / "data.parquet", schema) as writer:
        for first in range(0, 10 * count, count):
            columns = [range(first, first + count), _values(count, value_size, first, 0, 255)]
            writer.write_table(pa.table(columns, schema=schema))


@contextmanager
def _written(root: Path, write: Callable[[Path, int], None], argument: int) -> Iterator[Path]:
    """A folder of new files, of which no copy has been made."""
    shutil.rmtree(cache_folder("copies-1"), ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=root) as folder:
        write(Path(folder), argument)
        yield Path(folder)
    shutil.rmtree(cache_folder("copies-1"), ignore_errors=True)


def _bytes_read_so_far() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _ids(records: list[dict[str, Any]]) -> list[int]:
    return [record["id"] for record in records]


def _epoch(stream: sb.BatchStream, epoch: int, ranks: int, workers: int) -> tuple[int, int, list[list[int]]]:
    """Run each consumer in turn. Gives the bytes read from the source and from a copy, and the ids of each step."""
    position, meter, before = Position(epoch).on(ranks, workers), Meter(), _bytes_read_so_far()
    steps: dict[int, list[int]] = {}
    for rank, worker in np.ndindex(ranks, workers):
        for turn, ids in enumerate(stream.pipeline.batches(position, rank, worker, meter)):
            steps.setdefault(turn * workers + worker, []).extend(ids)
    everything = _bytes_read_so_far() - before
    from_source = meter.take().bytes_read if cache_folder("copies-1").exists() else everything
    return from_source, everything - from_source, [steps[step] for step in sorted(steps)]


def _passes(title: str, folder: Path, topologies: list[tuple[int, int]], evaluates: bool = True) -> Iterator[str]:
    """Index the files, run an epoch on each topology, and then one in stored order. The cache is kept in between."""
    stored, before = sum(file.stat().st_size for file in folder.iterdir()), _bytes_read_so_far()

    def reads(from_source: int, from_copy: int) -> str:
        return " | ".join(f"{size / stored:.2f}x" for size in (from_source, from_copy, from_source + from_copy))

    records = sb.Records(folder)
    yield f"| {title} | indexing | | {reads(_bytes_read_so_far() - before, 0)} | | |"
    blocks, stream = records.subset.source.blocks, sb.BatchStream(records, BATCH, collate=_ids)
    for epoch, (ranks, workers) in enumerate(topologies):
        from_source, from_copy, steps = _epoch(stream, epoch, ranks, workers)
        drawn_on = np.median([len(set(blocks.chains[blocks.holding(np.array(ids))])) for ids in steps])
        times = np.repeat(np.arange(len(steps)), list(map(len, steps)))
        mixing = f"{drawn_on:.0f} | {np.corrcoef(np.concatenate(steps), times)[0, 1]:.2f}"
        which = "later epoch" if epoch else "first epoch"
        yield f"| | {which} | {ranks} x {workers} | {reads(from_source, from_copy)} | {mixing} |"
    if evaluates:
        stream = sb.BatchStream(records, BATCH, collate=_ids, shuffle=False, contiguous=True)
        yield f"| | later, `shuffle=False, contiguous=True` | 8 x 1 | {reads(*_epoch(stream, 0, 8, 1)[:2])} | | |"


def _peak(folder: Path) -> int:
    loader = sb.DataLoader(sb.BatchStream(folder, BATCH))
    return peak_during(lambda: sum(1 for _ in loader))[0]


def report(root: Path) -> Iterator[str]:
    _ = sb.Records, sb.BatchStream  # imports do not count as reads
    yield "| data | pass | ranks x workers | from the source | from a copy | in all | chains a step | correlation |"
    yield "|---|---|---|---|---|---|---|---|"
    with _written(root, _write_jsonl, 64) as folder:
        yield from _passes("64 `.jsonl.zst` files", folder, [(1, 1), (1, 8), (2, 4), (8, 1), (8, 8), (64, 1)])
    with _written(root, _write_parquet, RECORD) as folder:
        yield from _passes("ten 100 MB row groups", folder, [(1, 8), (1, 8), (2, 4), (8, 1)])
    with _written(root, _write_jsonl, 1) as folder:
        yield from _passes("one sorted `.jsonl.zst`", folder, [(1, 1), (1, 1)], evaluates=False)
    with _written(root, _write_parquet, 100_000) as folder:
        sb.Records(folder)
        yield f"\nPeak memory with 100 KB values in ten 100 MB row groups: {alone(_peak, folder) / 1e6:,.0f} MB"
