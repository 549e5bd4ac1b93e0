"""Seeded, synthetic data, and the files that each loader reads it from."""

import io
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import streambatch as sb

SHARDS = 16
IMAGES = 3000
GRAIN_GROUP = 1000


def made(path: Path, make: Callable[[Path], Any]) -> Path:
    """Make a folder unless an earlier run finished it."""
    done = path.with_name(path.name + ".done")
    if not done.exists():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        make(path)
        done.touch()
    return path


@dataclass
class Workload:
    """Records `{"id", "x"}`. Peers bucket `pool` records at a time."""

    root: Path
    name: str
    records: int
    budget: int
    pool: int
    dtype: str
    row: tuple[int, ...]

    @classmethod
    def named(cls, name: str, root: Path) -> "Workload":
        if name == "tokens":
            return cls(root / name, name, 300_000, 16_384, 10_000, "int32", ())
        return cls(root / name, name, 8_000, 32_000, 1_000, "float32", (80,))

    @cached_property
    def content(self) -> tuple[np.ndarray, np.ndarray]:
        """All values end to end, and where each record starts."""
        random = np.random.default_rng(0)
        if self.name == "tokens":
            lengths = random.lognormal(5, 0.9, self.records).round().clip(8, 2048).astype(int)
        else:
            lengths = random.integers(200, 1601, self.records)

        def save(folder: Path) -> None:
            if self.name == "tokens":  # log-uniform ids, like those of a real vocabulary
                values = (50_258 ** random.random(lengths.sum()) - 1).astype(self.dtype)
            else:
                values = random.standard_normal((lengths.sum(), *self.row), self.dtype)
            np.save(folder / "values.npy", values)

        file = made(self.root / "flat", save) / "values.npy"
        return np.asarray(np.load(file, mmap_mode="r")), np.concatenate([[0], lengths.cumsum()])

    def x(self, number: int) -> np.ndarray:
        values, starts = self.content
        return values[starts[number] : starts[number + 1]]

    def shard(self, shard: int) -> range:
        return range(self.records * shard // SHARDS, self.records * (shard + 1) // SHARDS)

    def shard_records(self, shard: int) -> Iterator[dict[str, Any]]:
        return ({"id": number, "x": self.x(number)} for number in self.shard(shard))

    def table(self, shard: int) -> Any:
        import pyarrow as pa

        numbers, (values, starts) = self.shard(shard), self.content
        starts = starts[numbers.start : numbers.stop + 1]
        flat = values[starts[0] : starts[-1]].ravel()
        return pa.table({"id": numbers, "x": pa.ListArray.from_arrays((starts - starts[0]) * values[0].size, flat)})

    def files(self, kind: str) -> Path:
        return made(self.root / kind, getattr(self, f"write_{kind}"))

    def write_streambatch(self, folder: Path) -> None:
        with sb.ShardWriter(folder) as writer:
            for shard in range(SHARDS):
                writer.write_all(self.shard_records(shard))

    def write_webdataset(self, folder: Path, **options: Any) -> None:
        """Raw members under plain headers, which is what webdataset reads and writes fastest."""
        import webdataset

        options = {"maxcount": len(self.shard(0)), "verbose": 0, "encoder": False, "mtime": 0} | options
        with webdataset.ShardWriter(f"{folder}/%02d.tar", **options) as writer:
            for number in range(self.records):
                writer.write({"__key__": str(number), "bin": self.x(number).tobytes()})

    def write_webdataset_npy(self, folder: Path) -> None:
        """What webdataset's writer makes by default: `.npy` and `.cls` members, each with a PAX header."""
        import webdataset

        with webdataset.ShardWriter(f"{folder}/%02d.tar", maxcount=len(self.shard(0)), verbose=0) as writer:
            for number in range(self.records):
                writer.write({"__key__": str(number), "cls": number, "npy": self.x(number)})

    def write_litdata(self, folder: Path) -> None:
        import litdata

        global _being_written  # its workers are forked, and must not get the values by pickle
        _being_written = self
        options = {"num_workers": 1, "start_method": "fork", "reorder_files": False, "verbose": False}
        litdata.optimize(_shard_records, [*range(SHARDS)], str(folder), chunk_size=len(self.shard(0)), **options)

    def write_arrow(self, folder: Path) -> None:
        import datasets

        for shard in range(SHARDS):
            datasets.Dataset(self.table(shard), fingerprint=str(shard)).save_to_disk(folder / str(shard), num_shards=1)

    def write_lance(self, folder: Path) -> None:
        """Lance scans its file version 2.0 fastest."""
        import lance
        import pyarrow as pa

        tables = pa.concat_tables(map(self.table, range(SHARDS)))
        lance.write_dataset(tables, folder, max_rows_per_file=len(self.shard(0)), data_storage_version="2.0")

    def write_grain(self, folder: Path) -> None:
        """An ArrayRecord file whose records are eight bytes of id and then the values."""
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(folder / "records"), f"group_size:{GRAIN_GROUP},uncompressed")
        for number in range(self.records):
            writer.write(number.to_bytes(8, "little") + self.x(number).tobytes())
        writer.close()

    def write_parquet(self, folder: Path) -> None:
        import pyarrow.parquet

        for shard in range(SHARDS):
            pyarrow.parquet.write_table(self.table(shard), folder / f"{shard:02d}.parquet")


_being_written: Workload


def _shard_records(shard: int) -> Iterator[dict[str, Any]]:
    yield from _being_written.shard_records(shard)


def write_jpegs(folder: Path) -> None:
    """Smooth, grainy pictures of 500 x 375, about the size of photographs in ImageNet."""
    import webdataset
    from PIL import Image

    random = np.random.default_rng(0)
    with webdataset.ShardWriter(f"{folder}/%02d.tar", maxcount=IMAGES // 10, verbose=0, mtime=0) as writer:
        for number in range(IMAGES):
            smooth = Image.fromarray(random.integers(0, 220, (12, 16, 3), np.uint8)).resize((500, 375))
            file = io.BytesIO()
            Image.fromarray(np.asarray(smooth) + random.integers(0, 32, (375, 500, 1), np.uint8)).save(
                file, "JPEG", quality=90
            )
            writer.write({"__key__": str(number), "cls": number, "jpg": file.getvalue()})


def decode_jpeg(data: bytes) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
