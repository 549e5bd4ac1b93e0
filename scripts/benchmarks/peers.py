"""One shuffled, bucketed epoch from each peer, on its fastest settings. None can bucket, so `Bucketer` does it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.workloads import GRAIN_GROUP, Workload, decode_jpeg

Pair = tuple[int, np.ndarray]
Epoch = Callable[[], Iterable[dict[str, Any]]]


@dataclass
class Bucketer:
    workload: Workload

    def batches(self, pool: Iterable[Pair]) -> list[dict[str, Any]] | Iterator[dict[str, Any]]:
        pairs, edges = sorted(pool, key=lambda pair: len(pair[1]), reverse=True), [0]
        while edges[-1] < len(pairs):
            edges.append(edges[-1] + self.workload.budget // len(pairs[edges[-1]][1]))
        spans = list(pairwise(edges))
        return (self._padded(pairs[slice(*spans[n])]) for n in np.random.default_rng(0).permutation(len(spans)))

    def _padded(self, pairs: list[Pair]) -> dict[str, Any]:
        x = np.zeros((len(pairs), *pairs[0][1].shape), self.workload.dtype)
        for row, (_, values) in enumerate(pairs):
            x[row, : len(values)] = values
        # From a worker, small batches travel fastest as numpy and large ones as tensors.
        return {"id": np.array([number for number, _ in pairs]), "x": torch.from_numpy(x) if x.ndim > 2 else x}

    def pairs(self, ids: Any, lists: Any) -> Iterator[Pair]:
        """The records in two Arrow arrays."""
        flat = lists.values.to_numpy().reshape(-1, *self.workload.row)
        edges = (lists.offsets.to_numpy() // flat[0].size).tolist()
        return zip(ids.to_numpy().tolist(), [flat[start:stop] for start, stop in pairwise(edges)], strict=True)

    def pools(self, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        remaining = iter(pairs)
        return iter(lambda: list(islice(remaining, self.workload.pool)), [])

    def loader(self, pools: Callable[[], Iterable[Iterable[Pair]]], workers: int) -> DataLoader:
        batches = _Iterable(lambda: (batch for pool in pools() for batch in self.batches(pool)))
        prefetch = 8 if workers else None
        return DataLoader(batches, None, collate_fn=lambda batch: batch, num_workers=workers, prefetch_factor=prefetch)


class _Iterable(IterableDataset):
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Any]:
        return self.make()


def _tar_samples(folder: Path, *stages: Any) -> Any:
    import webdataset as wds

    shards = wds.SimpleShardList([str(file) for file in sorted(folder.glob("*.tar"))], seed=1)
    shuffle = wds.detshuffle(1000, initial=1000, seed=1)
    return wds.DataPipeline(shards, wds.split_by_worker, wds.tarfile_to_samples(), shuffle, *stages)


def webdataset(workload: Workload, workers: int, kind: str = "webdataset") -> Epoch:
    from webdataset.autodecode import npy_loads

    bucketer, samples = Bucketer(workload), _tar_samples(workload.files(kind))

    def pair(sample: dict[str, Any]) -> Pair:
        if "npy" in sample:
            return int(sample["cls"]), npy_loads(sample["npy"])
        return int(sample["__key__"]), np.frombuffer(sample["bin"], workload.dtype).reshape(-1, *workload.row)

    return lambda: bucketer.loader(lambda: bucketer.pools(map(pair, samples)), workers)


def webdataset_jpegs(folder: Path, workers: int) -> Epoch:
    def batches(samples: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        while some := list(islice(samples, 64)):
            images = torch.from_numpy(np.stack([decode_jpeg(sample["jpg"]) for sample in some]))
            yield {"id": torch.tensor([int(sample["cls"]) for sample in some]), "x": images}

    return lambda: DataLoader(_tar_samples(folder, batches), None, num_workers=workers)


def litdata(workload: Workload, workers: int, url: str | None = None, options: Callable[[], Any] = dict) -> Epoch:
    import litdata

    bucketer, source = Bucketer(workload), url or str(workload.files("litdata"))

    def pairs(samples: Iterable[dict[str, Any]]) -> Iterator[Pair]:
        return ((sample["id"], sample["x"]) for sample in samples)

    def epoch() -> Iterable[dict[str, Any]]:
        decoding = 0 if workload.row else "auto"  # its default is several times slower on large records
        data = litdata.StreamingDataset(
            source, shuffle=True, seed=1, drop_last=False, batch_decode=decoding, **options()
        )
        if workload.row:
            return bucketer.loader(lambda: bucketer.pools(pairs(data)), workers)
        # For small records its own loader is faster, with a whole pool as one batch.
        pools = litdata.StreamingDataLoader(
            data,
            batch_size=workload.pool,
            num_workers=workers,
            collate_fn=lambda samples: {"batches": list(bucketer.batches(pairs(samples)))},
        )
        return (batch for pool in pools for batch in pool["batches"])

    return epoch


def datasets(workload: Workload, workers: int, kind: str = "arrow") -> Epoch:
    import datasets

    files = [str(file) for file in sorted(workload.files(kind).rglob(f"*.{kind}"))]
    # On Parquet, its default of mixing several files at once is many times slower.
    reading, mixing = ({"batch_size": workload.pool}, {"max_buffer_input_shards": 1}) if kind == "parquet" else ({}, {})
    stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **reading)
    tables = stream.shuffle(seed=1, buffer_size=1000, **mixing).with_format("arrow").batch(workload.pool)

    bucketer = Bucketer(workload)
    return lambda: bucketer.loader(
        lambda: (bucketer.pairs(t["id"][0].values, t["x"][0].values) for t in tables), workers
    )


def lance(workload: Workload) -> Epoch:
    """Its quick way shuffles only the order of the files."""
    import lance

    bucketer, folder = Bucketer(workload), workload.files("lance")

    def epoch() -> Iterator[dict[str, Any]]:
        dataset = lance.dataset(folder)
        files = list(np.random.default_rng(1).permutation(np.array(dataset.get_fragments(), object)))
        scanner = dataset.scanner(fragments=files, batch_size=workload.pool, batch_readahead=4, fragment_readahead=2)
        for table in scanner.to_batches():
            yield from bucketer.batches(bucketer.pairs(table["id"], table["x"]))

    return epoch


def grain(workload: Workload) -> Epoch:
    """Its quick way shuffles groups of records, and reads each group in one call."""
    import grain
    from array_record.python.array_record_module import ArrayRecordReader

    bucketer, file = Bucketer(workload), workload.files("grain") / "records"

    def epoch() -> Iterator[dict[str, Any]]:
        reader = ArrayRecordReader(str(file), "readahead_buffer_size:0")

        def batches_of(groups: list[int]) -> list[dict[str, Any]]:
            records = [raw for group in groups for raw in reader.read(group * GRAIN_GROUP, (group + 1) * GRAIN_GROUP)]
            ids = [int.from_bytes(raw[:8], "little") for raw in records]
            arrays = [np.frombuffer(raw, workload.dtype, offset=8) for raw in records]
            return list(bucketer.batches(zip(ids, arrays, strict=True)))

        groups = grain.MapDataset.range(workload.records // GRAIN_GROUP).shuffle(1)
        pools = groups.batch(workload.pool // GRAIN_GROUP, batch_fn=list).map(batches_of)
        for batches in pools.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)):
            yield from batches

    return epoch


def spdl_jpegs(folder: Path, threads: int) -> Epoch:
    """SPDL's own tar reader and pipeline of threads. It shuffles only the order of the files."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def samples() -> Iterator[tuple[int, bytes]]:
        for file in np.random.default_rng(1).permutation(sorted(folder.glob("*.tar"))):
            members = spdl.io.iter_tarfile(file.read_bytes())
            yield from ((int(name[:-4]), bytes(data)) for name, data in members if name.endswith(".jpg"))

    def batch(some: list[tuple[int, bytes]]) -> dict[str, Any]:
        return {"id": np.array([number for number, _ in some]), "x": np.stack([decode_jpeg(data) for _, data in some])}

    def epoch() -> Iterator[dict[str, Any]]:
        # A whole batch for each task is faster than a picture for each, since every item costs its event loop time.
        remaining = samples()
        groups = iter(lambda: list(islice(remaining, 64)), [])
        batches = PipelineBuilder().add_source(groups).pipe(batch, concurrency=threads)
        pipeline = batches.add_sink(3).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def mmap(workload: Workload, workers: int) -> Epoch:
    """Not a peer but a yardstick: one local, uncompressed array with no checksums."""
    bucketer = Bucketer(workload)

    def pools() -> Iterator[list[Pair]]:
        worker = get_worker_info()
        numbers = np.random.default_rng(1).permutation(workload.records)[worker.id if worker else 0 :: workers or 1]
        return bucketer.pools((number, workload.x(number)) for number in numbers.tolist())

    return lambda: bucketer.loader(pools, workers)
