"""What every format promises, with every compression: alone, through `Records`, and through `BatchStream`."""

import gzip
import itertools
import json
import pickle
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support.indexes import open_index
from support.servers import FileServer
from support.sources import (
    COMPRESSORS,
    arrow,
    csv_file,
    jsonl,
    megatron,
    own,
    parquet,
    plain,
    put,
    records_of,
    tables,
    webdataset,
)
from support.tars import fetched_block

import streambatch as sb
from streambatch import formats
from streambatch.core.columns import to_records
from streambatch.formats.base import SEEKABLE, FetchedBlocks
from streambatch.formats.decoding import Decoding

COUNT, SHARDS, BLOCK, TAR_BLOCK = 320, 4, 2000, 50_000
RECORDS = [{"id": i, "tokens": [i] * (i * 7 % 23), "text": f"{i} " + "é" * (i * 5 % 90)} for i in range(COUNT)]
WRITERS = {
    **{f"tar{end}": lambda part, c=c: c(webdataset(with_arrays(part))) for end, c in COMPRESSORS.items()},
    **{f"jsonl{end}": lambda part, c=c: c(jsonl(part)) for end, c in COMPRESSORS.items()},
    **{f"txt{end}": lambda part, c=c: c("\n".join(r["text"] for r in part).encode()) for end, c in COMPRESSORS.items()},
    "groups.parquet": lambda part: parquet(part, row_group_size=7, compression="zstd"),
    "whole.parquet": parquet,
    "batches.arrow": lambda part: arrow(part, 7, stream=True),
    "whole.feather": arrow,
    "whole-lz4.feather": lambda part: arrow(part, compression="lz4"),
    "json": lambda part: json.dumps(part, indent=1).encode(),
    "json.gz": lambda part: gzip.compress(json.dumps(part).encode()),
    "csv": lambda part: csv_file(without_lists(part)),
    "tsv.zst": lambda part: COMPRESSORS[".zst"](csv_file(without_lists(part), delimiter="\t")),
    "bin": lambda part: np.concatenate(documents(part)).astype(np.int32).tobytes(),
}
EOS = 1000


def without_lists(records):
    return [{"id": record["id"], "text": record["text"]} for record in records]


def documents(records):
    """Tokens that start with the record's id, and are as many as the bytes of its text."""
    return [[record["id"]] * (len(record["text"].encode()) - 1) + [EOS] for record in records]


def length(value):
    return len(value.encode() if isinstance(value, str) else value)


def with_arrays(records):
    return [{**record, "tokens": np.array(record["tokens"], np.int32)} for record in records]


class Dataset(NamedTuple):
    folder: Path
    records: list
    text: str
    format: sb.TokenFile | None = None

    def ids(self, batch):
        return [int(value.split()[0] if isinstance(value, str) else value[0]) for value in batch[self.text]]

    def open(self, source=None):
        return sb.Records(source or self.folder, format=self.format)

    def indexed(self, source=None):
        return open_index(source or self.folder, format=self.format)


@pytest.fixture(scope="module", params=["own", "own.zst", "idx", *WRITERS])
def dataset(request, tmp_path_factory):
    """About four shards of about five blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streambatch.index.scan.BLOCK_SIZE", TAR_BLOCK if request.param.startswith("tar") else BLOCK)
        yield write(request.param, tmp_path_factory.mktemp("dataset"))


def write(kind, folder):
    if kind.startswith("own"):
        compression = "zstd" if kind.endswith("zst") else None
        own(folder, with_arrays(RECORDS), block_size=TAR_BLOCK, shard_size=300_000, compression=compression)
        return Dataset(folder, RECORDS, "text")
    for shard in range(SHARDS):
        path, part = folder / f"{shard}.{kind}", RECORDS[shard * COUNT // SHARDS : (shard + 1) * COUNT // SHARDS]
        if kind == "idx":
            megatron(path, documents(part))
        else:
            put(path, WRITERS[kind](part))
    if kind in ("bin", "idx"):
        format = sb.TokenFile("int32", eos=EOS) if kind == "bin" else None
        return Dataset(folder, [{"tokens": tokens} for tokens in documents(RECORDS)], "tokens", format)
    if kind.startswith(("csv", "tsv")):
        return Dataset(folder, without_lists(RECORDS), "text")
    if kind.startswith("tar"):
        return Dataset(folder, [{"cls": r["id"], "npy": r["tokens"], "txt": r["text"]} for r in RECORDS], "txt")
    return Dataset(folder, [{"text": r["text"]} for r in RECORDS] if kind.startswith("txt") else RECORDS, "text")


def test_blocks_hold_every_record_in_order(dataset):
    index = pickle.loads(pickle.dumps(dataset.indexed()))
    assert plain(records_of(index)) == dataset.records
    assert len(index.blocks) > 2 * len(index.shards) > 2 and index.blocks.records.min() > 0
    assert index.lengths(dataset.text).tolist() == [len(record["text"].encode()) for record in RECORDS]


def test_any_blocks_can_be_read_without_the_others(dataset):
    index = dataset.indexed()
    reader, firsts = formats.get(index.format, index.fields, Decoding()), np.r_[0, index.blocks.records.cumsum()]
    numbers = list(range(len(index.blocks)))[::-3]
    pairs = [(index.shards[index.blocks.shard[number]], index.blocks[number]) for number in numbers]
    if all(block.chain == SEEKABLE for _, block in pairs):
        found = to_records(reader.decode(FetchedBlocks.of(*[fetched_block(*pair) for pair in pairs])))
    else:
        found = []
        for shard, block in pairs:
            with closing(reader.open(shard, block.chain)) as cursor:
                found += to_records(cursor.read(block))
    assert plain(found) == [record for n in numbers for record in dataset.records[firsts[n] : firsts[n + 1]]]


def test_tables_outlive_their_cursor_and_hold_only_what_was_asked_for(dataset):
    held = list(tables(dataset.indexed(), fields=(dataset.text,)))
    found = [record for table in held for record in to_records(table)]
    assert plain(found) == [{dataset.text: record[dataset.text]} for record in dataset.records]


def test_records_by_position_slice_and_filter(dataset):
    records = dataset.open()
    assert len(records) == COUNT and plain(list(records)) == dataset.records
    assert [plain(records[i]) for i in (200, 199, -1, 0)] == [dataset.records[i] for i in (200, 199, -1, 0)]
    short = records[50:300].filter(lambda r: r.length(dataset.text) < 40)
    assert plain(list(short)) == [r for r in dataset.records[50:300] if length(r[dataset.text]) < 40]


def stream_of(dataset, source=None, **options):
    size = int(dataset.indexed().blocks.raw_size.sum())
    options = {"length": dataset.text, "buffer_size": size // 4, **options}
    return sb.BatchStream(dataset.open(source), sb.TokenBudget(2000), **options)


def test_ranks_get_every_record_once_in_equal_steps(dataset):
    streams = [stream_of(dataset, rank=rank, world_size=3) for rank in range(3)]
    epochs = [list(stream) for stream in streams]
    assert len({*map(len, epochs), *map(len, streams)}) == 1
    batches = [batch for epoch in epochs for batch in epoch]
    assert all(dataset.ids(batch) == batch.record_ids.tolist() for batch in batches)
    assert sorted(i for batch in batches for i in dataset.ids(batch)) == list(range(COUNT))


def test_workers_share_an_epoch_after_the_parent_has_read(dataset):
    stream = stream_of(dataset)
    next(iter(stream))
    loader = sb.DataLoader(stream, num_workers=2, multiprocessing_context="fork")
    batches = [dataset.ids(batch) for batch in loader]
    assert len(batches) == len(loader) and sorted(itertools.chain(*batches)) == list(range(COUNT))


def test_an_epoch_resumes_in_the_middle_of_any_shard(dataset):
    loader, states, batches = sb.DataLoader(stream_of(dataset)), [], []
    for batch in loader:
        batches.append(dataset.ids(batch))
        states.append(loader.state_dict())
    for step in range(1, len(batches) - 1, len(batches) // 2 - 1):
        resumed = sb.DataLoader(stream_of(dataset))
        resumed.load_state_dict(states[step])
        assert [dataset.ids(batch) for batch in resumed] == batches[step + 1 :]


def test_a_buffer_mixes_several_shards(dataset):
    index = dataset.indexed()
    shard_of = index.blocks.shard.repeat(index.blocks.records)
    stream = sb.BatchStream(dataset.open(), 20, buffer_size=int(index.blocks.raw_size.sum()) // 4)
    assert np.mean([len(set(shard_of[dataset.ids(batch)])) for batch in stream]) > 2


def test_a_remote_copy_gives_the_same_batches(dataset):
    with FileServer(dataset.folder) as server:
        is_own = (dataset.folder / "streambatch.json").exists()
        source = server.url if is_own else [f"{server.url}/{shard.location.name}" for shard in dataset.indexed().shards]
        assert dataset.indexed(source).fingerprint == dataset.indexed().fingerprint
        assert list(map(dataset.ids, stream_of(dataset, source))) == list(map(dataset.ids, stream_of(dataset)))


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_after_indexing_names_the_shard_and_gives_no_wrong_record(dataset, tmp_path, damage):
    copy = shutil.copytree(dataset.folder, tmp_path / "copy")
    records = dataset.open(copy)
    path = Path(dataset.indexed(copy).shards[1].location.url)
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    if damage == "remove":
        path.unlink()
    else:
        path.write_bytes(data if damage == "flip" else data[: len(data) // 3])
    delivered = []
    with pytest.raises((sb.DataError, FileNotFoundError), match=path.name):
        delivered.extend(map(plain, records))
    assert delivered == dataset.records[: len(delivered)]


@pytest.mark.parametrize(
    "kind", [kind for kind in WRITERS if kind.endswith(("gz", "zst", "parquet", "arrow", "feather", "json"))]
)
def test_a_cut_container_is_an_error_not_a_short_dataset(tmp_path, kind):
    data = WRITERS[kind](RECORDS)
    for size in (len(data) // 2, len(data) - 1):
        with pytest.raises(sb.DataError, match="cut short"):
            sb.Records(put(tmp_path / f"a.{kind}", data[:size]))
