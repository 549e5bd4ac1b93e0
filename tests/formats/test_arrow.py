import io
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from support.indexes import open_index
from support.servers import FileServer
from support.sources import COMPRESSORS, arrow, parquet, plain, put, read, records_of, tables
from support.tars import shard_at

import streambatch as sb
from streambatch import formats
from streambatch.core.columns import Arrays, Encoded, Scalars, to_records
from streambatch.formats.base import SEEKABLE
from streambatch.formats.decoding import Decoding
from streambatch.index import scan


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 1500)


def every_type(count=150):
    rng = random.Random(0)

    def column(make, kind=None, nulls=0.2):
        return pa.array([None if rng.random() < nulls else make(row) for row in range(count)], kind)

    def words(row):
        return "é" * rng.randrange(20)

    return pa.table(
        {
            "id": column(int, nulls=0),
            "tokens": column(lambda row: list(range(row % 7)), pa.list_(pa.int32()), nulls=0),
            "text": column(words, nulls=0),
            "uint64": column(lambda row: 2**64 - 1 - row, pa.uint64()),
            "bool": column(lambda row: row % 3 == 0),
            "bytes": column(lambda row: rng.randbytes(row % 5), pa.large_binary()),
            "fixed bytes": column(lambda row: rng.randbytes(3), pa.binary(3)),
            "view": column(words, pa.string_view()),
            "category": column(lambda row: f"class {row % 4}").dictionary_encode(),
            "category of views": pa.DictionaryArray.from_arrays(
                column(lambda row: 0), pa.array(["a"], pa.string_view())
            ),
            "pairs": column(lambda row: [[row, 1]] * (row % 3), pa.large_list(pa.list_(pa.int16(), 2))),
            "messages": column(lambda row: [{"role": "a", "ok": True}, None][: row % 3]),
            "map": column(lambda row: [("k", row)], pa.map_(pa.string(), pa.int64())),
            "time": column(int, pa.timestamp("s")),
            "nothing": pa.nulls(count),
        }
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("rows", [10, 100])
def test_every_type_matches_pyarrow_in_small_and_large_batches(tmp_path, rows, compression, stream):
    table = every_type()
    index = open_index(put(tmp_path / "a.arrow", arrow(table, rows, stream, compression=compression)))
    assert plain(records_of(index)) == table.to_pylist()
    assert (index.blocks.chain[0] == SEEKABLE) == (rows == 10)
    first = next(tables(index))
    assert [type(first[name]) for name in ("id", "tokens", "text")] == [Scalars, Arrays, Encoded]


def test_a_large_batch_that_is_not_compressed_is_read_in_part(tmp_path):
    size = put(tmp_path / "a.feather", arrow({"x": np.arange(20_000)})).stat().st_size
    with FileServer(tmp_path) as server:
        records = sb.Records(f"{server.url}/a.feather")
        server.reset_counters()
        assert records[19_000] == {"x": 19_000} and server.bytes_sent < size / 20


def test_types_that_cannot_be_sliced_are_read_whole(tmp_path):
    table = pa.table({"x": pa.array([["a"] * (row % 3) for row in range(2000)], pa.list_view(pa.string()))})
    assert read(put(tmp_path / "a.arrow", arrow(table))) == table.to_pylist()


@pytest.mark.parametrize("deltas", [False, True])
def test_each_batch_has_the_dictionary_of_its_place_in_a_stream(tmp_path, deltas):
    words = [["a"], ["a", "b"], ["a", "b", "c"], ["z"]]
    table = pa.table({"x": pa.chunked_array([pa.array(some).dictionary_encode() for some in words])})
    records = sb.Records(put(tmp_path / "a.arrow", arrow(table, stream=True, emit_dictionary_deltas=deltas)))
    assert [records[row] for row in range(6, -1, -1)] == table.to_pylist()[::-1]


def test_a_struct_of_arrays_is_nested_fields_and_other_structs_stay_whole(tmp_path):
    rows = [{"obs": {"x": [0.5] * n, "deep": {"y": [n], "name": "a"}}, "meta": {"n": n}} for n in (1, 3)]
    records = sb.Records(put(tmp_path / "a.arrow", arrow(rows)))
    assert list(records.fields) == ["obs.x", "obs.deep.y", "obs.deep.name", "meta"]
    assert plain(list(records)) == rows
    (batch,) = sb.BatchStream(records, 2, length="obs.x")
    assert batch["obs"]["x"].shape == (2, 3)


def test_what_datasets_saves_is_read_with_its_arrays_and_images(tmp_path):
    datasets = pytest.importorskip("datasets")
    pixels = [np.full((3 + row, 5, 3), row, np.uint8) for row in range(4)]
    frames = [np.full((row + 1, 2), row, np.float32) for row in range(4)]
    features = datasets.Features({"frames": datasets.Array2D((None, 2), "float32"), "image": datasets.Image()})
    dataset = datasets.Dataset.from_dict({"frames": frames, "image": list(map(Image.fromarray, pixels))}, features)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in ("saved", "a.parquet"):
        records = sb.Records(tmp_path / source)
        assert plain(list(records)) == plain([{"frames": x, "image": y} for x, y in zip(frames, pixels, strict=True)])
        assert records[0]["frames"].dtype == np.float32
        assert len(records.filter(lambda r: r["image.height"] > 4)) == 2


def test_bytes_and_a_path_are_decoded_only_where_the_metadata_says_so(tmp_path):
    Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    cell = {"bytes": png.getvalue(), "path": "a.png"}
    features = {"image": {"_type": "Image"}, "off": {"_type": "Image", "decode": False}}
    table = pa.table({"image": [cell], "off": [cell], "other": [cell]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    (record,) = sb.Records(path := put(tmp_path / "a.arrow", arrow(table)))
    assert (record["image"].shape, record["off"], record["other"]) == ((2, 2, 3), cell, cell)
    assert sb.Records(path, decode=False)[0]["image"] == cell


@pytest.mark.parametrize("rows", [50, 1000])
@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_the_index_of_pandas_is_a_field_only_if_it_has_a_name(tmp_path, name, rows):
    def saved(frame):
        table = pa.Table.from_pandas(frame)
        data = arrow(table, rows) if name == "a.feather" else parquet(table, row_group_size=rows)
        return list(sb.Records(put(tmp_path / str(len(list(tmp_path.iterdir()))) / name, data)))

    frame = pd.DataFrame({"x": np.arange(2000) % 7}, pd.RangeIndex(10, 4010, 2))
    shuffled = frame.sample(frac=1, random_state=0)
    for one in (frame, shuffled):
        assert saved(one) == one.to_dict("records")
        assert saved(one.rename_axis("id")) == one.rename_axis("id").reset_index().to_dict("records")


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_no_flipped_bit_gives_wrong_data(tmp_path, compression):
    table, rng = every_type(60), random.Random(0)
    data = arrow(table, 50, compression=compression)
    path = put(tmp_path / "a.arrow", data)
    records, errors = sb.Records(path), 0
    for at in rng.sample(range(len(data)), 30):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            assert plain(list(records)) == table.to_pylist()
        except sb.DataError as error:
            assert "a.arrow" in str(error)
            errors += 1
    assert errors > 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_was_damaged_before_indexing_fails_only_with_data_errors(tmp_path, stream):
    data, rng, refused = arrow(every_type(30), 25, stream), random.Random(1), 0
    for _ in range(60):
        at = rng.randrange(len(data))
        path = put(tmp_path / "a.arrow", data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            for _, table in formats.get("arrow", {}, Decoding()).scan(shard_at(path), 700):
                to_records(table)
        except sb.DataError:
            refused += 1
    assert refused > 8


STREAM = arrow({"x": [1, 2]}, 1, stream=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (STREAM[:-8], "cut short"),
        (STREAM + STREAM, "joined by cat"),
        (b"", "cut short"),
        (b"id,text\n1,a\n", "another format"),
        (b"FEA1" + bytes(100), "first version of Feather"),
        (COMPRESSORS[".gz"](STREAM), "unpack it"),
        (arrow(pa.Table.from_arrays([pa.array([1])] * 2, ["a", "a"])), "several columns are named 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, data, cause):
    with pytest.raises(sb.DataError, match=rf"a\.arrow .*{cause}"):
        sb.Records(put(tmp_path / "a.arrow", data))
