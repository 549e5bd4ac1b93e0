"""Records per second, for streambatch and its peers in turn."""

import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import streambatch as sb
from benchmarks import peers
from benchmarks.disk import bare_reads
from benchmarks.peers import Epoch
from benchmarks.tokenizing import tokenizing
from benchmarks.turns import Rates, interleaved
from benchmarks.workloads import IMAGES, Workload, decode_jpeg, made, write_jpegs

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # for the loopback servers

assert sb.BatchStream and sb.DataLoader  # imported on first use, which must not be timed: the peers' imports are not


def ours(workload: Workload, workers: int, source: Any = None, **options: Any) -> Epoch:
    source = source or workload.files("streambatch")
    return lambda: sb.DataLoader(_stream(workload, sb.Records(source, **options)), num_workers=workers)


def _stream(workload: Workload, source: Any, length: str = "x", **options: Any) -> sb.BatchStream:
    return sb.BatchStream(source, sb.TokenBudget(workload.budget), length=length, **options)


def rate(epoch: Epoch, records: int, workload: Workload | None = None) -> float:
    """Time an epoch, from opening the data to the last tensor. Then check it for completeness and its last record."""
    start, seen = time.perf_counter(), []
    for batch in epoch():
        x = torch.as_tensor(batch["x"])
        seen += batch["id"].tolist()
    seconds = time.perf_counter() - start
    assert sorted(seen) == list(range(records))
    if workload is not None:
        last = workload.x(seen[-1])
        assert np.array_equal(x[-1, : len(last)], last)
    return records / seconds


def set_page_cache(folder: Path, cold: bool) -> None:
    """Read a folder's files into the page cache, which they may have left, or drop them, as for data beyond memory."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            if cold:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and stream.read(1 << 22):
                pass


def _rate_on_files(workload: Workload, name: str, epoch: Epoch, files: Path | None = None, cold: bool = False) -> float:
    set_page_cache(files or workload.root / {"datasets": "arrow", "mmap": "flat"}.get(name, name), cold)
    return rate(epoch, workload.records, workload)


def race(workload: Workload, runs: int, files: Path | None = None, **epochs: Epoch) -> Rates:
    """Each loader reads its own kind of files, except that streambatch and a lone peer read `files` if given."""
    jobs = {
        name: partial(
            _rate_on_files, workload, name, epoch, files if name == "streambatch" or len(epochs) == 2 else None
        )
        for name, epoch in epochs.items()
    }
    return interleaved(runs, jobs)


def all_peers(workload: Workload, workers: int) -> dict[str, Epoch]:
    """Lance and Grain read on threads of their own, without workers. Grain's groups suit only small records."""
    epochs = {name: getattr(peers, name)(workload, workers) for name in ("litdata", "datasets", "webdataset", "mmap")}
    if not workers:
        epochs |= {"lance": peers.lance(workload)} | ({} if workload.row else {"grain": peers.grain(workload)})
    return epochs


def local(name: str, workers: int, root: Path, runs: int) -> Rates:
    workload = Workload.named(name, root)
    return race(workload, runs, streambatch=ours(workload, workers), **all_peers(workload, workers))


def cold(root: Path, runs: int) -> Rates:
    workload = Workload.named("features", root)
    folder, epochs = workload.files("streambatch"), {"streambatch": ours(workload, 0), **all_peers(workload, 0)}
    del epochs["mmap"]  # The workload keeps that file mapped, so it cannot leave the cache.

    def bare(direct: bool) -> float:
        set_page_cache(folder, cold=True)
        return bare_reads(folder, direct)

    jobs = {name: partial(_rate_on_files, workload, name, epoch, cold=True) for name, epoch in epochs.items()}
    return interleaved(runs, jobs | {"bare reads": partial(bare, False), "direct reads": partial(bare, True)})


def arrow(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)
    folder = workload.files("arrow")
    sb.Records(files := f"{folder}/*/*.arrow")  # the first use builds the index
    others = {"lance": peers.lance(workload), "datasets": peers.datasets(workload, 0)}
    return race(workload, runs, folder, streambatch=ours(workload, 0, files), **others)


def torch_loader(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)
    folder = workload.files("streambatch")

    def epoch() -> Any:
        return torch.utils.data.DataLoader(_stream(workload, folder), None, num_workers=2, prefetch_factor=8)

    return race(workload, runs, streambatch=epoch, **all_peers(workload, 2))


def parquet(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)
    sb.Records(folder := workload.files("parquet"))  # the first use builds the index
    return race(
        workload, runs, folder, streambatch=ours(workload, 0, folder), datasets=peers.datasets(workload, 0, "parquet")
    )


def raw_tars(root: Path, runs: int) -> Rates:
    """The members are bare bytes, so a collate function has to make arrays of them, as the peer's pipeline does."""
    workload = Workload.named("tokens", root)
    sb.Records(folder := workload.files("webdataset"))

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        width = max(len(record["bin"]) for record in records)
        rows = bytearray().join([record["bin"].ljust(width, b"\0") for record in records])
        x = np.frombuffer(rows, workload.dtype).reshape(len(records), -1)
        return {"id": np.array([int(record["__key__"]) for record in records]), "x": x}

    def epoch() -> Any:
        records = sb.Records(folder, fields=["__key__", "bin"])
        return sb.DataLoader(
            sb.BatchStream(records, sb.TokenBudget(4 * workload.budget), length="bin", collate=collate)
        )

    return race(workload, runs, folder, streambatch=epoch, webdataset=peers.webdataset(workload, 0))


def npy_tars(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)
    sb.Records(folder := workload.files("webdataset_npy"))

    def epoch() -> Any:
        return ({"id": batch.cls, "x": batch.npy} for batch in sb.DataLoader(_stream(workload, folder, "npy")))

    return race(workload, runs, folder, streambatch=epoch, webdataset=peers.webdataset(workload, 0, "webdataset_npy"))


def jpegs(root: Path, runs: int, threads: int = 0, own_decoder: bool = False) -> Rates:
    """With `own_decoder` streambatch uses `sb.Image`, and otherwise the peer's function."""
    sb.Records(folder := made(root / "jpegs", write_jpegs))

    def epoch() -> Any:
        records = sb.Records(folder, decode={"jpg": sb.Image(size=224) if own_decoder else decode_jpeg})
        loader = sb.DataLoader(sb.BatchStream(records, 64), **({"threads": threads} if threads else {"num_workers": 2}))
        return ({"id": batch.cls, "x": batch.jpg} for batch in loader)

    def rate_of(epoch: Epoch) -> float:
        set_page_cache(folder, cold=False)
        return rate(epoch, IMAGES)

    peer = {"spdl": peers.spdl_jpegs(folder, threads)} if threads else {"webdataset": peers.webdataset_jpegs(folder, 2)}
    return interleaved(runs, {name: partial(rate_of, one) for name, one in {"streambatch": epoch, **peer}.items()})


def s3_cpu(root: Path, runs: int) -> Rates:
    """Megabytes per second of this process's CPU time, when both fetch the blocks of `tokens`, 32 at a time."""
    import asyncio

    import obstore
    import s3fs
    from support import servers

    folder = Workload.named("tokens", root).files("streambatch")
    with tempfile.TemporaryDirectory(dir=root) as scratch, servers.seaweed_s3(scratch) as options:
        s3fs.S3FileSystem(**options).put(f"{folder}/", f"{servers.BUCKET}/data", recursive=True)
        index = sb.Records(f"s3://{servers.BUCKET}/data", storage_options=options).index
        files = [shard.location for shard in index.shards]
        ranges = [
            (files[n], b.offset, b.offset + b.size) for n, b in zip(index.blocks.shard, index.blocks, strict=True)
        ]
        groups = [ranges[start : start + 32] for start in range(0, len(ranges), 32)]
        keys = {"access_key_id": options["key"], "secret_access_key": options["secret"]}
        store = obstore.store.S3Store(
            servers.BUCKET, endpoint=options["endpoint_url"], client_options={"allow_http": True}, **keys
        )

        def fetch_ours() -> int:
            return sum(len(one.result()) for group in groups for one in [file.fetch(a, b) for file, a, b in group])

        async def fetch_theirs() -> int:
            total = 0
            for group in groups:
                requests = [obstore.get_range_async(store, f"data/{file.name}", start=a, end=b) for file, a, b in group]
                total += sum(map(len, await asyncio.gather(*requests)))
            return total

        def rate_of(fetch: Callable[[], int]) -> float:
            start = time.process_time()
            assert fetch() == index.blocks.size.sum()
            return index.blocks.size.sum() / 1e6 / (time.process_time() - start)

        jobs = {"streambatch": fetch_ours, "obstore": lambda: asyncio.run(fetch_theirs())}
        return interleaved(runs, {name: partial(rate_of, fetch) for name, fetch in jobs.items()})


def s3(workers: int, root: Path, runs: int) -> Rates:
    """Both read from SeaweedFS on the loopback address, and LitData gets an empty download folder each time."""
    import s3fs
    from litdata.streaming import downloader
    from support import servers

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # or its fast downloader refuses a server without TLS
    workload = Workload.named("tokens", root)
    with tempfile.TemporaryDirectory(dir=root) as scratch, servers.seaweed_s3(scratch) as options:
        store = s3fs.S3FileSystem(**options)
        for kind in ("streambatch", "litdata"):
            store.put(f"{workload.files(kind)}/", f"{servers.BUCKET}/{kind}", recursive=True)
        keys = {"aws_access_key_id": options["key"], "aws_secret_access_key": options["secret"]}

        def fresh() -> dict[str, Any]:
            boto = {"endpoint_url": options["endpoint_url"], **keys}
            return {"cache_dir": tempfile.mkdtemp(dir=scratch), "storage_options": boto}

        return race(
            workload,
            runs,
            streambatch=ours(workload, workers, f"s3://{servers.BUCKET}/streambatch", storage_options=options),
            litdata=peers.litdata(workload, workers, f"s3://{servers.BUCKET}/litdata", fresh),
        )


def writing(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)

    def rate_of(write: Callable[[Path], None]) -> float:
        folder = Path(tempfile.mkdtemp(dir=root))
        start = time.perf_counter()
        write(folder)
        seconds = time.perf_counter() - start
        shutil.rmtree(folder)
        return workload.records / seconds

    writers = {"streambatch": workload.write_streambatch, "webdataset": workload.write_webdataset}
    return interleaved(runs, {name: partial(rate_of, write) for name, write in writers.items()})


def packing(root: Path, runs: int) -> Rates:
    workload = Workload.named("tokens", root)
    folder = workload.files("streambatch")

    def packed() -> Any:
        return sb.DataLoader(sb.BatchStream(folder, sb.Pack(2048, rows=8), length="x"))

    epochs = {"streambatch": packed, "token budget": ours(workload, 0)}
    return interleaved(runs, {name: partial(rate, epoch, workload.records) for name, epoch in epochs.items()})


class _Rows(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """A dataset as people write one."""

    def __init__(self, x: torch.Tensor, ids: torch.Tensor) -> None:
        self.x = x

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        return self.x[number], number


def in_memory(kind: type, root: Path, runs: int) -> Rates:
    records = 1_000_000
    dataset = kind(torch.randn(records, 16), torch.arange(records))
    loaders = {
        "streambatch": lambda: sb.DataLoader(sb.BatchStream(dataset, 256)),
        "torch": lambda: torch.utils.data.DataLoader(dataset, 256, shuffle=True),
    }

    def rate_of(loader: Epoch) -> float:
        return rate(lambda: ({"x": x, "id": ids} for x, ids in loader()), records)

    return interleaved(runs, {name: partial(rate_of, loader) for name, loader in loaders.items()})


def latency(name: str, root: Path, runs: int) -> Rates:
    workload = Workload.named(name, root)
    folder = workload.files("streambatch")
    with _served(folder, 0.05) as slow, _served(folder, 0) as quick:
        return race(
            workload, runs, folder, streambatch=ours(workload, 0, slow), **{"no delay": ours(workload, 0, quick)}
        )


@contextmanager
def _served(folder: Path, delay: float) -> Iterator[str]:
    """An HTTP server in a process of its own."""
    mine, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, delay, theirs), daemon=True)
    process.start()
    try:
        yield mine.recv()
    finally:
        process.kill()


def _serve(folder: Path, delay: float, pipe: Any) -> None:
    from support import servers

    with servers.FileServer(folder, latency=delay) as server:
        pipe.send(server.url)
        pipe.recv()


ROWS: dict[str, tuple[str, Callable[[Path, int], Rates]]] = {
    "tokens": ("tokens, no workers", partial(local, "tokens", 0)),
    "tokens-workers": ("tokens, 2 workers", partial(local, "tokens", 2)),
    "features": ("features, no workers", partial(local, "features", 0)),
    "features-cold": ("features, no workers, cold cache", cold),
    "features-workers": ("features, 2 workers", partial(local, "features", 2)),
    "torch-loader": ("tokens, 2 workers, torch's DataLoader", torch_loader),
    "parquet": ("tokens as Parquet, in place", parquet),
    "arrow": ("tokens as Arrow, in place", arrow),
    "raw-tars": ("tokens as tars of raw bytes, in place", raw_tars),
    "npy-tars": ("tokens as tars of .npy, in place", npy_tars),
    "jpegs": ("JPEG tars, decoded and resized, 2 workers", jpegs),
    "jpegs-threads": ("JPEG tars, decoded and resized, 2 threads", partial(jpegs, threads=2)),
    "jpegs-image": ("JPEG tars through `sb.Image(size=224)`, 2 workers", partial(jpegs, own_decoder=True)),
    # In this order: once the main process has used LitData's fast downloader, forked workers cannot.
    "s3-workers": ("tokens from S3, 2 workers", partial(s3, 2)),
    "s3": ("tokens from S3, no workers", partial(s3, 0)),
    "s3-cpu": ("blocks from S3, MB per second of CPU", s3_cpu),
    "tensors": ("a TensorDataset, batches of 256", partial(in_memory, torch.utils.data.TensorDataset)),
    "dataset": ("a Dataset written in Python, batches of 256", partial(in_memory, _Rows)),
    "writing": ("writing tokens, one process", writing),
    "tokenizing": ("`streambatch write --tokenizer`", tokenizing),
    "packing": ("tokens packed into 8 x 2048", packing),
    "latency": ("tokens over HTTP, 50 ms added per request", partial(latency, "tokens")),
    "features-latency": ("features over HTTP, 50 ms added per request", partial(latency, "features")),
}
