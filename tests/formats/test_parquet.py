import datetime
import decimal
import os
import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.indexes import open_index
from support.servers import FileServer
from support.sources import parquet, plain, put, read, records_of, tables
from support.tars import fetched_block, shard_at

from streambatch import DataError, formats
from streambatch.core.columns import Arrays, Encoded, Objects, Scalars, to_records
from streambatch.formats import parquet_file
from streambatch.formats.arrow_columns import to_column
from streambatch.formats.base import SEEKABLE, FetchedBlocks
from streambatch.formats.decoding import Decoding
from streambatch.index import scan

I32 = pa.int32()
COLUMNS = {
    "int8": (Scalars, pa.array([1, -2, 3], pa.int8())),
    "uint64": (Scalars, pa.array([1, 2**64 - 1, 3], pa.uint64())),
    "float32": (Scalars, pa.array([0.1, 2, 3], pa.float32())),
    "bool": (Scalars, pa.array([True, False, True])),
    "string": (Encoded, pa.array(["é", "", "c"])),
    "large string": (Encoded, pa.array(["a", "", "c"], pa.large_string())),
    "categories": (Encoded, pa.array(["a", "b", "a"]).dictionary_encode()),
    "binary": (Encoded, pa.array([b"\xff", b"", b"c"])),
    "list": (Arrays, pa.array([[1, 2], [], [3]], pa.list_(I32))),
    "list of bools": (Arrays, pa.array([[True], [], [False, True]])),
    "empty lists": (Arrays, pa.array([[], [], []], pa.list_(I32))),
    "large list": (Arrays, pa.array([[0.5], [1, 2], []], pa.large_list(pa.float64()))),
    "fixed list": (Arrays, pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(I32, 2))),
    "matrices": (Arrays, pa.array([[[1, 2], [3, 4]], [], [[5, 6, 7]]], pa.list_(pa.list_(I32)))),
    "frames": (Arrays, pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(I32, 2)))),
    "ragged": (Objects, pa.array([[[1], [2, 3]], [], [[4]]])),
    "null lists": (Objects, pa.array([[1], None, []], pa.list_(I32))),
    "null elements": (Objects, pa.array([[1, None], [2], []])),
    "null numbers": (Objects, pa.array([2**62 + 1, None, 3])),
    "null strings": (Objects, pa.array(["a", None, ""])),
    "nulls": (Objects, pa.nulls(3)),
    "strings": (Objects, pa.array([["a"], [], ["b", "c"]])),
    "struct": (Objects, pa.array([{"a": 1, "b": [1]}, None, {"a": None, "b": []}])),
    "map": (Objects, pa.array([[("a", 1)], [], [("b", 2)]], pa.map_(pa.string(), I32))),
    "timestamp": (Objects, pa.array([datetime.datetime(2020, 1, day) for day in (1, 2, 3)])),
    "decimal": (Objects, pa.array([decimal.Decimal("1.10")] * 3)),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 1000)
    monkeypatch.setattr(parquet_file, "SPAN", 2000)


def corpus(count=600):
    rng = np.random.default_rng(0)
    return [{"id": i, "tokens": rng.integers(0, 999, i % 9).tolist(), "blob": rng.bytes(50)} for i in range(count)]


@pytest.mark.parametrize("row_group_size", [1, 3])
def test_every_type_matches_pyarrow_and_takes_its_path(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 1000)
    data = parquet({name: array for name, (_, array) in COLUMNS.items()}, row_group_size=row_group_size)
    index = open_index(put(tmp_path / "a.parquet", data))
    assert plain(records_of(index)) == pq.read_table(tmp_path / "a.parquet").to_pylist()
    (table,) = tables(index)
    assert {name: type(column) for name, column in table.items()} == {name: kind for name, (kind, _) in COLUMNS.items()}
    assert table["list"].data.dtype == np.int32
    assert table["frames"].shapes.tolist() == [[1, 2], [0, 2], [2, 2]]


def test_tensor_columns_keep_their_shape(tmp_path):
    values = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    path = put(tmp_path / "a.parquet", parquet({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}))
    assert read(path) == [{"x": value} for value in values.tolist()]


@given(st.lists(st.none() | st.lists(st.lists(st.integers(0, 9), max_size=2), max_size=3)), st.integers(0, 3))
def test_any_slice_of_nested_lists_converts_unchanged(rows, start):
    array = pa.array(rows, pa.list_(pa.list_(I32)))[start:]
    assert plain(to_column(array, None).values()) == rows[start:]


def test_shards_with_different_schemas_read_as_one(tmp_path):
    put(tmp_path / "0.parquet", parquet({"x": pa.array([[1]], pa.list_(I32)), "y": pa.array([1], I32), "old": ["a"]}))
    put(tmp_path / "1.parquet", parquet({"y": [2**40], "x": [[2**40]]}))
    put(tmp_path / "2.parquet", parquet({"y": pa.array([], I32)}))
    index = open_index(tmp_path)
    fetched = [fetched_block(index.shards[number], index.blocks[number]) for number in range(2)]
    records = to_records(formats.get("parquet", index.fields, Decoding()).decode(FetchedBlocks.of(*fetched)))
    assert plain(records) == [{"x": [1], "y": 1, "old": "a"}, {"x": [2**40], "y": 2**40}]
    assert records[0]["x"].dtype == np.int64
    assert read(tmp_path, fields=("old",)) == [{"old": "a"}, {}]


def test_names_with_dots_are_columns_not_paths(tmp_path):
    path = put(tmp_path / "a.parquet", parquet([{"a": {"b": 1}, "a.b": 2}]))
    assert read(path, fields=("a.b",)) == [{"a.b": 2}]


def test_tiny_row_groups_are_merged_and_large_ones_are_chains(tmp_path, small_blocks):
    records = corpus()
    tiny = open_index(put(tmp_path / "tiny.parquet", parquet(records[:40], row_group_size=1)))
    assert set(tiny.blocks.chain) == {SEEKABLE} and tiny.blocks.records.max() > 1
    large = open_index(put(tmp_path / "large.parquet", parquet(records, row_group_size=200)))
    assert set(large.blocks.chain) == {0, 1, 2} and large.blocks.raw_size.max() < 3000
    assert (plain(records_of(tiny)), plain(records_of(large))) == (records[:40], records)


@pytest.mark.parametrize("categorical", [False, True])
def test_blocks_follow_the_decoded_size_not_the_encoded_one(tmp_path, categorical):
    texts = pa.array([str(i % 2000) * 250 for i in range(20_000)])
    data = parquet({"text": texts.dictionary_encode() if categorical else texts}, compression="zstd")
    index = open_index(put(tmp_path / "a.parquet", data))
    assert 10 < len(index.blocks) < 30 and index.blocks.raw_size.max() < 2_000_000
    assert [record["text"] for record in records_of(index)] == texts.to_pylist()


def test_a_cursor_holds_a_bounded_part_of_a_row_group_and_starts_no_thread(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**62, (4000, 1000))
    data = parquet({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 1000)}, compression=None)
    index = open_index(put(tmp_path / "a.parquet", data))
    threads, before = len(os.listdir("/proc/self/task")), pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in tables(index)) < values.nbytes / 3
    assert len(os.listdir("/proc/self/task")) <= threads


def test_only_the_columns_asked_for_and_one_footer_are_fetched(tmp_path, small_blocks):
    size = put(tmp_path / "a.parquet", parquet(corpus(), row_group_size=200)).stat().st_size
    put(tmp_path / "b.parquet", parquet(corpus(), row_group_size=10))
    with FileServer(tmp_path) as server:
        chains, seekable = (open_index(f"{server.url}/{name}.parquet") for name in "ab")
        server.reset_counters()
        assert records_of(chains, fields=("id",)) == [{"id": i} for i in range(600)]
        assert server.bytes_sent < size / 4
        assert plain(records_of(chains)) == corpus()
        server.reset_counters()
        assert plain(records_of(seekable)) == corpus()
        assert len(server.requests) == len(seekable.blocks) + 1


def test_no_flipped_bit_gives_wrong_data(tmp_path, small_blocks):
    records, rng = corpus(200), random.Random(0)
    data = parquet(records, compression=None)
    path = put(tmp_path / "a.parquet", data)
    index, errors = open_index(path), 0
    for at in rng.sample(range(len(data)), 200):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        delivered = []
        try:
            for table in tables(index):
                delivered += plain(to_records(table))
        except DataError as error:
            assert "a.parquet" in str(error)
            errors += 1
        assert delivered == records[: len(delivered)]
    assert errors > 190


def test_a_file_that_was_damaged_before_indexing_fails_only_with_data_errors(tmp_path):
    data, rng, refused = parquet(corpus(20), compression=None), random.Random(1), 0
    for _ in range(300):
        at = rng.randrange(len(data))
        path = put(tmp_path / "a.parquet", data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            for _, table in formats.get("parquet", {}, Decoding()).scan(shard_at(path), 1000):
                to_records(table)
        except DataError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("keep", [0, 3, 100, -1])
def test_a_cut_file_is_refused(tmp_path, keep):
    with pytest.raises(DataError, match=r"a\.parquet cannot be read as Parquet: .*cut short"):
        read(put(tmp_path / "a.parquet", parquet(corpus(20))[:keep]))


def test_repeated_column_names_are_refused(tmp_path):
    table = pa.Table.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    with pytest.raises(DataError, match="several columns are named 'a'"):
        read(put(tmp_path / "a.parquet", parquet(table)))


def test_a_cursor_cannot_go_back(tmp_path, small_blocks):
    index = open_index(put(tmp_path / "a.parquet", parquet(corpus())))
    with closing(formats.get("parquet", index.fields, Decoding()).open(index.shards[0], 0)) as cursor:
        cursor.read(index.blocks[1])
        with pytest.raises(ValueError, match="behind the cursor"):
            cursor.read(index.blocks[0])
