import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import tars
from support.indexes import open_index

from streambatch import DataError, ShardWriter, formats
from streambatch.core.columns import KEY, Arrays, Encoded, Scalars, to_records
from streambatch.core.schema import Field
from streambatch.formats import tar_headers
from streambatch.formats.base import FetchedBlocks
from streambatch.formats.decoding import Decoding


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    def write(records, **options):
        folder = tmp_path_factory.mktemp("own")
        with ShardWriter(folder, **options) as writer:
            writer.write_all(records)
        index = open_index(folder)
        blocks = index.blocks
        return index, [tars.fetched_block(index.shards[blocks.shard[n]], blocks[n]) for n in range(len(blocks))]

    return write


def decoded(index, fetched, **decoding):
    return formats.get("streambatch", index.fields, Decoding(**decoding)).decode(FetchedBlocks.of(*fetched))


def values(written, column):
    return [record["x"] for record in to_records(decoded(*written([{"x": value} for value in column])))]


def sample(count):
    return [{"id": n, "x": np.arange(n * 7, dtype=np.int32), "text": "é" * n} for n in range(count)]


@pytest.mark.parametrize("compression", ["zstd", None])
def test_blocks_of_several_shards_in_any_order_make_one_vectorised_table(written, monkeypatch, compression):
    records = sample(40)
    index, fetched = written(records, compression=compression, block_size=10_000, shard_size=50_000)
    monkeypatch.delattr(tar_headers, "_list_in_turn")
    table = decoded(index, fetched[::-1])
    assert len(index.shards) > 1
    assert {name: type(column) for name, column in table.items()} == {"id": Scalars, "x": Arrays, "text": Encoded}
    assert np.shares_memory(table["x"].data, table["text"].raw.data)
    np.testing.assert_equal(sorted(to_records(table), key=lambda record: record["id"]), records)


def test_plain_pieces_are_not_copied(written):
    index, fetched = written(sample(9), compression=None, block_size=1)
    joined = FetchedBlocks.of(*fetched[::2])
    table = formats.get("streambatch", index.fields, Decoding()).decode(joined)
    assert np.shares_memory(table["x"].data, joined.data)
    np.testing.assert_equal(to_records(table), sample(9)[::2])


def test_threads_decode_side_by_side(written):
    index, fetched = written(sample(200), block_size=50_000)
    with ThreadPoolExecutor(4) as pool:
        for table in pool.map(lambda _: decoded(index, fetched), range(8)):
            np.testing.assert_array_equal(
                np.concatenate(table["x"].values()), np.concatenate([r["x"] for r in sample(200)])
            )


def test_keys_chosen_fields_and_raw_members(written):
    keys = ["a", "dir.1/" + "ü" * 90, "README"]
    index, fetched = written([{KEY: key, "a.b": 1.5, "Other": "x"} for key in keys])
    assert to_records(decoded(index, fetched, fields=("a.b", KEY))) == [{KEY: key, "a.b": 1.5} for key in keys]
    assert to_records(decoded(index, fetched, decode=False)) == [{"a.b": b"1.5", "Other": b"x"}] * 3


@given(st.data(), hnp.boolean_dtypes() | hnp.integer_dtypes(endianness="=") | hnp.complex_number_dtypes(endianness="="))
def test_arrays_come_back(written, data, dtype):
    ndim = data.draw(st.integers(0, 3))
    shapes = hnp.array_shapes(min_dims=ndim, max_dims=ndim, min_side=0, max_side=3)
    arrays = data.draw(st.lists(hnp.arrays(dtype, shapes), min_size=1, max_size=4))
    for value, array in zip(values(written, arrays), arrays, strict=True):
        np.testing.assert_array_equal(value, array, strict=True)


@given(
    st.one_of(
        st.lists(st.none() | kind, min_size=1, max_size=5)
        for kind in (st.integers(-(2**63), 2**63 - 1), st.floats(), st.booleans(), st.text(), st.binary())
    )
)
def test_plain_values_come_back(written, column):
    assert repr(values(written, column)) == repr(column)


@pytest.mark.parametrize(
    "column",
    [["null", None], [b"null", None], [[], ["a"], {"b": None}, None], [tars.tar({"a.x.bin": b"1"})] * 2, [math.inf]],
    ids=range(5),
)
def test_values_that_look_like_something_else(written, column):
    assert values(written, column) == column


def test_early_values_get_the_final_dtype_and_shape(written):
    assert repr(values(written, [1, 2.5])) == "[1.0, 2.5]"
    for column, expected in [
        ([[1, 2], [], [0.5], None], [np.array([1.0, 2.0]), np.zeros(0), np.array([0.5]), None]),
        ([[], np.ones((2, 3), "f4")], [np.zeros((0, 3), "f4"), np.ones((2, 3), "f4")]),
        ([[], [[1]], [[1, 2]]], [np.zeros((0, 0), int), np.array([[1]]), np.array([[1, 2]])]),
    ]:
        for value, array in zip(values(written, column), expected, strict=True):
            np.testing.assert_array_equal(value, array, strict=True)


def test_tensors_come_back(written):
    import torch

    tensor = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    torch.testing.assert_close(values(written, [tensor]), [tensor])


@pytest.mark.parametrize(
    "fields",
    [
        {"id": Field("number", "int64")},
        {"id": Field("array", "int32", (None,)), "x": Field("text"), "text": Field("text")},
        {"id": Field("text"), "x": Field("number", "int64"), "text": Field("text")},
        {"id": Field("text"), "x": Field("array", "int32", (None, None)), "text": Field("text")},
    ],
)
def test_a_schema_that_does_not_fit_the_block_is_refused(written, fields):
    index, fetched = written(sample(3))
    with pytest.raises(DataError, match=index.shards[0].location.name):
        formats.get("streambatch", fields, Decoding()).decode(FetchedBlocks.of(*fetched))


def test_an_array_header_that_numpy_cannot_parse_is_refused(written):
    index, (piece,) = written(sample(3), compression=None)
    data = np.frombuffer(piece.data.tobytes().replace(b"{'descr'", b"(((((((("), np.uint8).copy()
    with pytest.raises(DataError, match="field 'x' is not as the index says"):
        decoded(index, [piece._replace(data=data)])


def test_an_own_shard_can_be_scanned(written):
    index, _ = written(sample(30), block_size=10_000)
    scanned = formats.get("streambatch", index.fields, Decoding()).scan(index.shards[0], 20_000)
    np.testing.assert_equal([record for _, table in scanned for record in to_records(table)], sample(30))
