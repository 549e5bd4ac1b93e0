import io
import subprocess
import tarfile
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.written import ids_in, index_of, read_back, same, stray_files

import streambatch as sb
from streambatch.formats.base import LARGE_RECORD


def write(folder, records, **options):
    with sb.ShardWriter(folder, **options) as writer:
        writer.write_all(records)


def round_trip(folder, values):
    write(folder, [{"x": value} for value in values])
    return [record["x"] for record in read_back(folder)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def kinds(draw):
    dtype, ndim = draw(st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "c8"])), draw(st.integers(0, 3))
    shapes = arrays.array_shapes(min_dims=ndim, max_dims=ndim, min_side=0, max_side=3)
    plain = [st.integers(-(2**63), 2**63 - 1), st.floats(), st.booleans(), st.text(), st.binary()]
    kind = draw(st.sampled_from([arrays.arrays(dtype, shapes), st.dictionaries(st.text(), JSON, max_size=3), *plain]))
    return kind | st.none() if draw(st.booleans()) else kind


@given(st.data(), st.sampled_from(["zstd", None]), st.sampled_from([1, 3000, 10**6]), st.sampled_from([1, 9000, 10**6]))
def test_records_come_back_as_written(data, compression, block_size, shard_size):
    names = st.sampled_from(["a", "tokens.npy", "é" * 60, "a b", "_"])
    fields = data.draw(st.dictionaries(names, kinds(), min_size=1, max_size=3))
    records = [{name: data.draw(kind) for name, kind in fields.items()} for _ in range(data.draw(st.integers(1, 6)))]
    with tempfile.TemporaryDirectory() as folder:
        write(folder, records, compression=compression, block_size=block_size, shard_size=shard_size)
        assert same(read_back(folder), records)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5, 3], [1.0, 2.5, 3.0]),
        ([0.5, np.float64(2), np.int8(3)], [0.5, 2.0, 3.0]),
        ([np.float32(0.5), 2], [np.array(0.5, "f4"), np.array(2, "f4")]),
        ([np.int16(1), 2], [np.array(1, "i2"), np.array(2, "i2")]),
        ([[1, 2], (3,), []], [np.array([1, 2]), np.array([3]), np.empty(0, "i8")]),
        ([[], [1], [0.5, 2]], [np.empty(0), np.array([1.0]), np.array([0.5, 2])]),
        ([[], np.ones((2, 3), "f4"), []], [np.empty((0, 3), "f4"), np.ones((2, 3), "f4"), np.empty((0, 3), "f4")]),
        ([[[1, 2]], [[3], [4]]], [np.array([[1, 2]]), np.array([[3], [4]])]),
        ([[True], list(np.array([False]))], [np.array([True]), np.array([False])]),
        ([[[1], [2, 3]], [[1], [2]], [], "a", None], [[[1], [2, 3]], [[1], [2]], [], "a", None]),
        ([[True, 1], [2**70], [2**53 + 1, 0.5]], [[True, 1], [2**70], [2**53 + 1, 0.5]]),
        ([np.arange(6).reshape(2, 3).T], [np.array([[0, 3], [1, 4], [2, 5]])]),
        ([np.arange(3, dtype=">i4"), np.arange(2, dtype="<i4")], [np.arange(3, dtype="i4"), np.arange(2, dtype="i4")]),
        ([bytearray(b"a"), memoryview(b"b"), None, b"null"], [b"a", b"b", None, b"null"]),
        ([None, None], [None, None]),
    ],
)
def test_values_that_share_a_field(tmp_path, values, expected):
    assert same(round_trip(tmp_path, values), expected)


def test_empty_list_before_lists_of_text(tmp_path):
    assert round_trip(tmp_path, [[], ["a"], []]) == [[], ["a"], []]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.bool, torch.int64])
def test_tensors(tmp_path, dtype):
    grid = torch.arange(6.0, requires_grad=True).reshape(2, 3).to(dtype)
    records = [{"grid": grid.T, "scalar": grid[1, 1]}, {"grid": grid, "scalar": grid[0, 0]}]
    write(tmp_path, records)
    assert same(read_back(tmp_path), records)


def test_values_are_copied_at_write(tmp_path):
    array, meta = np.zeros(3, "i4"), {}
    with sb.ShardWriter(tmp_path) as writer:
        for i in range(3):
            array[:], meta["n"] = i, i
            writer.write({"x": array, "meta": meta})
    assert [(record["x"][0], record["meta"]["n"]) for record in read_back(tmp_path)] == [(0, 0), (1, 1), (2, 2)]
    assert index_of(tmp_path).values("meta.n").tolist() == [0, 1, 2]


LOOP = {}
LOOP["self"] = LOOP


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        (np.zeros(2, "i4"), np.zeros(2, "i8"), "is int64 array .*earlier records have int32 array"),
        (np.zeros(2, "i8"), np.zeros(2, "f8"), "is float64 array"),
        (np.zeros(2), np.zeros((2, 1)), r"\[\*, \*\]"),
        (np.zeros(2, "f4"), torch.zeros(2), "tensor"),
        (np.zeros(2, "f4"), [2**24 + 1], "int64 array"),
        (1, True, "is bool"),
        (1, "1", "is text"),
        (1, 2**63, "beyond int64"),
        (0.5, 2**53 + 1, "exactly"),
        (2**53 + 1, 0.5, "exactly"),
        ([2**53 + 1], [0.5], "exactly"),
        ([[1], [2]], [[1], [2, 3]], "rectangular"),
        ([1], ["a"], "rectangular"),
        ("a", "\ud800", "surrogate"),
        ({}, {1: 2}, "keys are text"),
        ({}, {"a": [np.zeros(2)]}, "ndarray inside"),
        ({}, LOOP, "contains itself"),
        (None, np.array([{}]), "dtype object"),
        (None, np.array(["a"]), "dtype <U1"),
        (None, np.ma.array([1], mask=[True]), "mask"),
        (None, torch.eye(2).to_sparse(), "dense"),
        (None, {1, 2}, "is a set"),
    ],
)
def test_a_refused_value_loses_nothing(tmp_path, good, bad, words):
    with sb.ShardWriter(tmp_path) as writer:
        writer.write({"id": 0, "x": good})
        with pytest.raises((TypeError, ValueError), match=f"record 1 for .*field 'x' .*{words}"):
            writer.write({"id": 0.5, "x": bad})
        writer.write({"x": good, "id": 1})
    assert same(ids_in(tmp_path), [0, 1])


@pytest.mark.parametrize(
    "record",
    [{}, {"": 1}, {"a/b": 1}, {"a\0": 1}, {3: 1}, {"A": 1, "a": 2}, {"__record__": 1}, {"a" * 2000: 1}, (1, 2)]
    + [{"__key__": key, "a": 1} for key in ("", "a.b", "/a", "../a", "d/../a", "d/", "a\0", "__m__/a", 7, "\udc80")],
)
def test_names_that_tar_cannot_carry(tmp_path, record):
    with sb.ShardWriter(tmp_path) as writer:
        with pytest.raises((TypeError, ValueError), match="record 0"):
            writer.write(record)
        writer.write({"id": 5})
    assert read_back(tmp_path) == [{"id": 5}]


def test_other_fields_and_repeated_keys(tmp_path):
    with sb.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "k", "id": 0})
        for record, words in [({"di": 1}, "has 'di' and lacks 'id'"), ({"__key__": "k", "id": 1}, "would merge")]:
            with pytest.raises(ValueError, match=words):
                writer.write(record)
        writer.write({"id": 2})
    assert read_back(tmp_path, keys=True) == [{"__key__": "k", "id": 0}, {"__key__": "000000001", "id": 2}]


@pytest.mark.parametrize(
    "options",
    [
        {"shard_size": 0},
        {"block_size": "-1MB"},
        {"block_size": "5GB"},
        {"compression": "zst"},
        {"overwrite": "no"},
        {"overwrite": True, "append": True},
        {"part": "../a"},
    ],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sb.ShardWriter(tmp_path, **options)


def test_write_all_takes_datasets(tmp_path):
    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return {"id": i * i}

    write(tmp_path / "a", Squares())
    assert ids_in(tmp_path / "a") == [0, 1, 4]
    dataset = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    with sb.ShardWriter(tmp_path / "b") as writer:
        with pytest.raises(ValueError, match="has 2 values"):
            writer.write_all(dataset, names=["X"])
        with pytest.raises(TypeError, match="names="):
            writer.write_all(dataset)
        writer.write_all(dataset, names=["X", "y"])
    assert same(read_back(tmp_path / "b"), [{"X": x, "y": y} for x, y in dataset])


@pytest.mark.parametrize("compression", ["zstd", None])
def test_other_tools_read_the_shards(tmp_path, compression):
    import webdataset

    noise = np.random.default_rng(0).bytes(300_000)
    keys = ["a", "d.1/é", *("k" * size for size in range(88, 100)), "long/" * 196 + "k"]
    records = [
        {"__key__": k, "n": i, "x": np.arange(i), "t": "é", "b": noise[: i**5], "j": {"a": 1}}
        for i, k in enumerate(keys)
    ]
    write(tmp_path / "data", records, compression=compression, block_size=5000)
    assert same(read_back(tmp_path / "data", keys=True), records)
    tar = index_of(tmp_path / "data").shards[0].location.url
    if compression:
        subprocess.run(["zstd", "-qd", tar, "-o", tar := str(tmp_path / "plain.tar")], check=True)
    listing = subprocess.run(["tar", "tf", tar], capture_output=True, check=True)
    assert not listing.stderr and len(listing.stdout.splitlines()) == 5 * len(keys)
    samples = list(webdataset.WebDataset(tar, shardshuffle=False).decode())
    members = {"__key__": "__key__", "n": "n.json", "x": "x.npy", "t": "t.txt", "b": "b.bin", "j": "j.json"}
    assert same([{name: sample[member] for name, member in members.items()} for sample in samples], records)


def test_blocks_stand_alone(tmp_path):
    noise = np.random.default_rng(0).bytes(10 * LARGE_RECORD)
    sizes = [10, 10, 10, 10, LARGE_RECORD, len(noise), 10]
    write(tmp_path, [{"x": noise[:size]} for size in sizes], block_size=3 * 1024)
    index = index_of(tmp_path)
    assert index.blocks.records.tolist() == [3, 1, 1, 1, 1]
    for block in map(index.blocks.__getitem__, range(5)):
        frame = index.shards[0].location.read(block.offset, block.offset + block.size)
        raw = zstandard.decompress(frame)
        with tarfile.open(fileobj=io.BytesIO(raw)) as tar:
            assert len(raw) == block.raw_size and len(tar.getnames()) == block.records
        assert (block.size > block.raw_size) == (block.raw_size > LARGE_RECORD)  # noise is stored raw


def test_memory_does_not_follow_the_payload(tmp_path):
    payload, threads = np.zeros(20_000, "u1"), threading.active_count()
    tracemalloc.start()
    try:
        write(tmp_path, ({"x": payload} for _ in range(5000)), shard_size="30MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15e6 and threading.active_count() <= threads
    assert len(index_of(tmp_path).shards) == 4 and not stray_files(tmp_path)


def test_nested_arrays_are_fields_that_come_back_nested(tmp_path):
    def record(n):
        image = np.full((n, 2), n, "u1") if n < 9 else None
        return {"obs": {"image": image, "arm": (torch.ones(n), n), "info": {"a": [n]}}, "meta": {"n": n}}

    write(tmp_path, map(record, [3, 1]))
    write(tmp_path, map(record, [4, 2]), append=True)
    records = sb.Records(tmp_path)
    assert list(records.fields) == ["obs.image", "obs.arm.0", "obs.arm.1", "obs.info", "meta"]
    assert repr(list(records)) == repr([record(n) for n in (3, 1, 4, 2)])
    batches = sb.BatchStream(records, sb.TokenBudget(4), length="obs.image")
    assert sorted(tuple(batch["obs"]["image"].shape) for batch in batches) == [(1, 3, 2), (1, 4, 2), (2, 2, 2)]
    with sb.ShardWriter(tmp_path, append=True) as writer:
        with pytest.raises(ValueError, match=r"does not nest 'obs\.image'"):
            writer.write({"obs.image": None, "obs": {"arm": (torch.ones(1), 1), "info": {}}, "meta": {}})
        writer.write(record(9))
    assert sb.Records(tmp_path)[4]["obs"]["image"] is None
