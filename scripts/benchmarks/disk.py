"""Yardsticks for a cold cache: how quickly the disk alone gives the blocks of a dataset, in random order."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import streambatch as sb

_THREADS = 8
_SECTOR = 4096


def bare_reads(folder: Path, direct: bool) -> float:
    """Records per second. A `direct` read goes past the page cache, and so leaves nothing there for the next epoch."""
    index = sb.Records(folder).index
    files = [os.open(folder / shard.location.name, os.O_DIRECT if direct else os.O_RDONLY) for shard in index.shards]
    blocks = index.blocks.take(np.random.default_rng(0).permutation(len(index.blocks)))
    starts, stops = blocks.offset & -_SECTOR, blocks.offset + blocks.size + _SECTOR - 1 & -_SECTOR
    ranges = list(zip(blocks.shard.tolist(), starts.tolist(), stops.tolist(), strict=True))

    def read(thread: int) -> None:
        memory = mmap.mmap(-1, 4 << 20, access=mmap.ACCESS_COPY)
        memory.madvise(mmap.MADV_HUGEPAGE)
        for shard, start, stop in ranges[thread::_THREADS]:
            os.preadv(files[shard], [memoryview(memory)[: stop - start]], start)

    start = time.perf_counter()
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(read, range(_THREADS)))
    seconds = time.perf_counter() - start
    for file in files:
        os.close(file)
    return index.records / seconds
