"""Writes `files/` and `expected.json`. It is run with version 0.1.0 (commit 3ef04a5), never with the code under test:

    PYTHONPATH=<a checkout of that commit> python tests/released/make.py

Folders that are in `files/` already are kept, so a case can be added without changing them.
"""

import gzip
import io
import json
import os
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import cases
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
from cases import FILES, scattered

import streambatch as sb


def every_kind(number):
    return {
        "__key__": f"folder/record{number}",
        "int": number - 2,
        "float": number / 3 if number else 1,
        "bool": number % 2 == 0,
        "text": "grüß 世界 " * number,
        "bytes": bytes(range(number)),
        "json": {"lang": "en", "turns": [number, "two", None]},
        "list": list(range(number)),
        "matrix": np.arange(2 * number, dtype=np.float32).reshape(2, number),
        "scalar": np.uint8(number),
        "tensor": torch.arange(number, dtype=torch.bfloat16),
        "with.dot": None if number == 1 else number,
    }


def own_records(name):
    if name == "tokens":
        pairs = enumerate(zip(scattered(600, 120), scattered(600, 50, 1), strict=True))
        return [{"tokens": np.arange(n, n + a, dtype=np.int16), "seconds": int(b) / 8} for n, (a, b) in pairs]
    if name == "large":
        return [{"x": np.full(8200 + size, n, np.int32)} for n, size in enumerate(scattered(100, 3000))]
    if name == "small":
        return [{"x": np.full(1000 + n, n, np.int32)} for n in range(90)]
    return [every_kind(number) for number in range(5)]


def write_own(name):
    options = {"compression": None if name == "values-plain" else "zstd", "block_size": "30KB", "shard_size": "1MB"}
    records = own_records(name)
    for part, append in ((records[:-2], False), (records[-2:], True)):
        with sb.ShardWriter(FILES / name, append=append, **options) as writer:
            writer.write_all(part)


def rows(shard):
    lengths = enumerate(scattered(30, 25, shard).tolist(), 30 * shard)
    return [{"id": n, "tokens": [n] * (1 + k), "text": "é b " * (1 + k % 7), "meta": {"k": k}} for n, k in lengths]


def write_audio(path, shard):
    with tarfile.open(path, "w") as tar:
        for number, size in enumerate(scattered(10, 900, shard).tolist(), 10 * shard):
            audio = io.BytesIO()
            soundfile.write(audio, np.arange(100 + size, dtype=np.int16) * 20, 16_000, format="FLAC")
            for extension, data in (("flac", audio.getvalue()), ("txt", b"a " * (1 + size % 9))):
                member = tarfile.TarInfo(f"clip{number}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_foreign(name):
    folder = FILES / name
    folder.mkdir()
    for shard in range(3 if name == "audio" or name.startswith("chains") else 6):
        path = folder / cases.SHARDS[name].replace("*", f"part-{shard}")
        records = rows(shard)
        if name.startswith("chains"):  # a chain takes several blocks
            padding = 150_000 if path.suffix == ".parquet" else 50_000
            records = [row | {"text": row["text"] + "x" * (padding + row["id"])} for row in records]
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records).encode()
        if name == "audio":
            write_audio(path, shard)
        elif name == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=16)
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(records), path, compression="zstd")
        else:
            path.write_bytes(gzip.compress(lines, mtime=0) if path.suffix == ".gz" else lines)
    cases.set_times(folder)
    sb.build_index(folder, folder, lengths={"words": cases.count_words})


def state_after(stream, folder, legs):
    first = sb.DataLoader(stream(folder, 0, 1))
    first.set_epoch(cases.EPOCH)
    state = first.state_dict()
    for ranks, workers, steps in legs:
        loader = cases.resumed(stream, folder, state, 0, ranks, workers)
        assert len(list(islice(loader, steps))) == min(steps, len(loader))
        state = loader.state_dict()
    return state


def expected(folder):
    found = {"contents": {}, "epochs": {}, "states": {}, "first batches": {}}
    for name in cases.OWN + cases.FOREIGN:
        found["contents"][name] = cases.contents(sb.Records(folder / name))
    for name, stream in cases.RESUMED.items():
        found["epochs"][name] = cases.whole_epoch(stream, folder)
        several = name in cases.ON_SEVERAL_LEGS
        state = state_after(stream, folder, cases.SEVERAL_LEGS if several else cases.ONE_LEG)
        saved = {"state": state}
        saved["on 2 ranks"] = [cases.summary(cases.resumed(stream, folder, state, rank, 2)) for rank in range(2)]
        if several:
            saved["as saved"] = cases.summary(cases.resumed(stream, folder, state, 1, *cases.SEVERAL_LEGS[-1][:2]))
        found["states"][name] = saved
    for name, stream in cases.SAMPLED.items():
        found["first batches"][name] = cases.first_batches(stream, folder)
    found["first batches"]["later epochs"] = cases.later_epochs(folder)
    return found


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        FILES.mkdir(exist_ok=True)
        for name in cases.OWN + cases.FOREIGN:
            if not (FILES / name).exists():
                (write_own if name in cases.OWN else write_foreign)(name)
        found = expected(cases.lay_out(Path(scratch) / "data"))
    sections = (
        f'"{title}": {{\n' + ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in entries.items()) + "\n}"
        for title, entries in found.items()
    )
    cases.EXPECTED.write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
