"""What a consumer holds, counted by tracemalloc. That sees everything but the arenas, which hold the records."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.samples import write

import streambatch as sb
from streambatch.run.dry_run import dry_run


def held_beside_the_records(stream):
    next(iter(stream))
    tracemalloc.start()
    try:
        assert sum(1 for _ in stream) == len(stream)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_tiny_records_stay_within_the_buffers(tmp_path):
    pq.write_table(pa.table({"x": np.arange(1_200_000)}), tmp_path / "x.parquet", row_group_size=5000)
    assert held_beside_the_records(sb.BatchStream(tmp_path, 1000, buffer_size="20MB")) < 2.5 * 20e6


def test_bfloat16_is_cast_a_batch_at_a_time(tmp_path):
    write(tmp_path, ({"x": torch.full([8000], 1.5, dtype=torch.bfloat16)} for _ in range(1000)))
    stream = sb.BatchStream(tmp_path, 4, buffer_size="16MB", collate=sb.Collate(dtype="float32"))
    assert held_beside_the_records(stream) < 8e6
    assert next(iter(stream)).x.unique().tolist() == [1.5]


@pytest.mark.parametrize("root", ["", "memory://"])
def test_batches_above_the_buffer_size_are_read_two_at_a_time(tmp_path, root):
    source = write(f"{root}{tmp_path}", ({"x": np.ones(50_000, np.uint8)} for _ in range(100)), compression=None)
    stream = sb.BatchStream(source, 10, length="x", buffer_size="400KB")
    assert dry_run(stream.pipeline, 1, 1, 0).memory.item() < 2.1 * 500_000
    loader = sb.DataLoader(stream)
    next(iter(loader))
    assert loader.stats().bytes_read < 2.1 * 500_000
