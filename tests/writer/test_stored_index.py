import json
import pickle
import tempfile
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import servers

import streambatch as sb
from streambatch.core.checksum import checksum
from streambatch.core.columns import ABSENT, Arrays, Objects, Scalars
from streambatch.core.schema import Field
from streambatch.formats.base import Block, Shard
from streambatch.index import manifest, store
from streambatch.index.base import ShardIndex
from streambatch.index.columns import ColumnName, Entries, as_array
from streambatch.index.lookup import ColumnLookup
from streambatch.index.measure import Measurer
from streambatch.index.unmerge import shard_indexes
from streambatch.storage import Location


def measured(location, records, **more):
    measurer = Measurer()
    for record in records:
        measurer.add(record)
    blocks = [Block(0, 10**6, 10**6, len(records), 2**64 - 1)] if records else []
    return ShardIndex(Shard(location, 10**6, None), "stamp", blocks, *measurer.finish(), **more)


def indexed(path, *shards):
    folder = Location(path)
    store.save(folder, "jsonl", (measured(folder / f"{i}.jsonl", records) for i, records in enumerate(shards)))
    return store.load(folder)


def synthetic(folder, shards, lengths):
    fields, columns = {"x": Field("array", "int32", (None,))}, {ColumnName(("x",), 0): lengths}
    blocks = [Block(0, 10**7, 10**7, len(lengths), 1)]
    ones = (ShardIndex(Shard(folder / f"{i}.tar", 10**7, None), "", blocks, fields, columns) for i in range(shards))
    return store.save(folder, "streambatch", ones)


def test_lengths_and_values(tmp_path):
    def record(i):
        meta = {"duration": i / 2, "lang": "éf"[i % 2], "words": ["a"] * i, "deep": {"n": i}}
        return {"mel": np.zeros((80, i)), "text": "é" * 20 * i, "raw": bytes(i), "n": i - 1, "ok": i > 1, "meta": meta}

    index = pickle.loads(pickle.dumps(indexed(tmp_path, [record(0), record(1)], [], [record(300)])))
    assert index.fields["mel"] == Field("array", "float64", (80, None))
    for name, axis in [("mel", 1), ("mel", -1), ("raw", 0), ("meta.words", 0), ("meta.deep.n", 0)]:
        assert index.lengths(name, axis).tolist() == [0, 1, 300] and index.lengths(name, axis).dtype == np.uint16
    assert index.lengths("mel").tolist() == [80] * 3 and index.lengths("mel").dtype == np.uint8
    assert index.lengths("text").tolist() == [0, 40, 12000]
    assert index.lengths("meta.duration").tolist() == [0, 0.5, 150]
    assert index.values("n").tolist() == [-1, 0, 299] and index.values("n").dtype == np.int64
    assert index.values("ok").tolist() == [False, False, True]
    assert (index.values("meta.lang") == "é").tolist() == [True, False, True]
    for name, axis, words in [("mel", 2, "no axis 2"), ("txet", 0, "did you mean 'text'")]:
        with pytest.raises(ValueError, match=words):
            index.lengths(name, axis)
    with pytest.raises(ValueError, match=r"no values of 'text'.*'meta.lang'"):
        index.values("text")


def test_missing_values(tmp_path):
    index = indexed(tmp_path, [{"a": 1, "t": "x", "v": [1]}, {"a": None}], [{"b": 2**60}])
    assert all(field.optional for field in index.fields.values())
    np.testing.assert_equal(index.values("a"), [1, np.nan, np.nan])
    assert index.values("t").tolist() == ["x", None, None]
    for name in "atv":
        np.testing.assert_equal(index.lengths(name), [1, np.nan, np.nan])
    with pytest.raises(ValueError, match="no values"):  # a float would round it
        index.values("b")


VALUES = st.sampled_from([None, 1, 300, -2, 2**60, 0.5, True, "a", "b" * 99, [], [1], [0.5], [[1, 2]], ["a"], {"k": 1}])


@given(st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=1, max_size=5), st.integers(0, 5))
def test_columns_are_right_however_the_records_are_sharded(records, cut):
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as two:
        whole, parts = indexed(one, records), indexed(two, records[:cut], records[cut:])
        again = store.save(Location(two), "jsonl", shard_indexes(parts))
        assert whole.fields == parts.fields == again.fields and again.fingerprint == parts.fingerprint
        for index in (whole, again):
            for name in set(index.lookup().value_names()) & {"x", "y"}:
                for found, record in zip(index.values(name).tolist(), records, strict=True):
                    value = record.get(name)
                    assert found == value or (
                        not isinstance(value, int | float | str) and (found is None or found != found)
                    )
        assert set(whole.lookup().length_names()) == set(parts.lookup().length_names())


def test_tables_and_given_lengths(tmp_path):
    measurer = Measurer()
    arrays = Arrays(np.zeros(9, "f4"), np.array([0, 3]), np.array([[1, 3], [2, 3]]))
    measurer.add_table({"x": arrays, "n": Scalars(np.array([4, 5])), "o": Objects.of(["a", ABSENT])})
    measurer.add({"x": [], "n": 0.5})
    shard = Shard(Location(tmp_path / "a"), 9, "gzip", bytearray(b"\0notes"))
    one = ShardIndex(shard, "s", [Block(0, 9, 9, 3, 0, 0)], *measurer.finish(), {"o": np.array([7, 8, 9])})
    store.save(Location(tmp_path), "jsonl", [one], notes={"o": "module:function"})
    index = store.load(Location(tmp_path))
    assert index.fields["x"] == Field("array", "float32", (None, 3))
    assert [index.lengths(name).tolist() for name in "xno"] == [[1, 2, 0], [4, 5, 0.5], [7, 8, 9]]
    (back,) = shard_indexes(index)
    assert (back.shard, back.shard.notes, back.stamp, back.blocks) == (shard, shard.notes, "s", one.blocks)
    assert as_array(back.given["o"], np.dtype(int), 3).tolist() == [7, 8, 9]
    assert index.manifest.notes == {"o": "module:function"}


def test_objects_with_endless_keys_are_not_indexed(tmp_path):
    records = [{"m": {"width": i, "counts": {f"word{i}": 1}}} for i in range(100)]
    for index in (indexed(tmp_path / "a", records), indexed(tmp_path / "b", records[:50], records[50:])):
        assert index.lookup().value_names() == ["m.width"]


def test_credentials_stay_out(tmp_path):
    far = Location("https://user:hunter2@127.0.0.1/a.jsonl?signature=hunter2", {"token": "hunter2"})
    store.save(Location(tmp_path), "jsonl", [measured(far, [{"a": 1}])])
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
    assert store.load(Location(tmp_path, {"a": 1})).shards[0].location == Location(
        "https://127.0.0.1/a.jsonl", {"a": 1}
    )


def test_ten_thousand_shards_open_in_three_requests(tmp_path):
    synthetic(Location(tmp_path), 10_000, np.arange(3))
    with servers.FileServer(tmp_path) as server:
        index = store.load(Location(server.url))
        assert index.lengths("x").sum() == 30_000 and index.shards[-1].location.name == "9999.tar"
        assert len(server.requests) == 3


def test_a_column_costs_no_more_memory_than_itself(tmp_path):
    tracemalloc.start()
    try:
        index = synthetic(Location(tmp_path), 200, np.arange(50_000))
        saving = tracemalloc.get_traced_memory()[1]
        lengths = index.lengths("x")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths.nbytes == 20e6 and saving < 6e6 and loading < 22e6


def index_size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize(("shards", "value"), [(20, int), (1, str), (2, lambda i: [[i] * 3] * 2)])
def test_sparse_keys_cost_only_their_values(tmp_path, shards, value):
    records = [{"id": i, f"k{i % 100}": value(i)} for i in range(2000)]
    step = len(records) // shards
    index = indexed(tmp_path / "a", *(records[first : first + step] for first in range(0, len(records), step)))
    assert index.manifest.version == 2 and index_size(tmp_path / "a") < 4 * len(json.dumps(records))
    again = store.save(Location(tmp_path / "b"), "jsonl", shard_indexes(index))
    assert again.manifest.columns.keys() == index.manifest.columns.keys()
    size = {int: lambda found: found, str: len, list: lambda found: 3}[type(value(0))]
    for one in (index, again):
        assert one.values("id").tolist() == list(range(2000))
        np.testing.assert_equal(one.lengths("k7", -1), [size(r["k7"]) if "k7" in r else np.nan for r in records])


def test_an_index_that_needs_nothing_new_has_version_1(tmp_path):
    records = [{"id": i, "text": "a" * (i % 99)} | ({"rare": 1} if i == 5 else {}) for i in range(3000)]
    assert indexed(tmp_path, records).manifest.version == 1


def test_text_ids_are_not_held_in_memory_while_indexing_or_appending(tmp_path):
    folder, ids, blocks = Location(tmp_path), np.arange(5000).astype("S64"), [Block(0, 10**7, 10**7, 500_000, 1)]
    column = [Entries(range(first, first + 5000), ids) for first in range(0, 500_000, 5000)]
    shard = Shard(folder / "a.tar", 10**7, None)
    one = ShardIndex(shard, "", blocks, {"id": Field("text")}, {ColumnName(("id",), "value"): column})
    tracemalloc.start()
    try:
        again = store.save(folder, "jsonl", shard_indexes(store.save(folder, "jsonl", [one])))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6 and again.column(ColumnName(("id",), "value"))[-1] == b"4999"


def test_records_without_an_index_are_looked_up_alike():
    tables = [{"x": Objects.of([np.zeros((n, 3)), None]), "m": Objects.of([{"a": "b"}, {}])} for n in (1, 2)]
    lookup = pickle.loads(pickle.dumps(ColumnLookup.of(tables)))
    np.testing.assert_equal(lookup.lengths("x"), [1, np.nan, 2, np.nan])
    assert lookup.values("m.a").tolist() == ["b", None, "b", None]


def test_no_flipped_bit_or_cut_goes_unnoticed(tmp_path):
    index = synthetic(Location(tmp_path), 1, np.arange(3))
    assert checksum(index.file.read()) == index.manifest.index.checksum
    for file in tmp_path.iterdir():
        good = file.read_bytes()
        flips = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
        for bad in [*flips, good[: len(good) // 2], b""]:
            file.write_bytes(bad)
            try:
                loaded = store.load(Location(tmp_path))
                assert loaded.lengths("x").tolist() == [0, 1, 2] and json.loads(bad) == json.loads(good)
            except sb.DataError as error:
                assert str(tmp_path) in str(error)
        file.write_bytes(good)


def rewrite(folder, index, *, names=None, **blocks):
    """Change an index as a faulty program might, with checksums to match."""
    old, at = index.file.read(), index.manifest.shards
    table = json.loads(old[: at.size])
    table = json.dumps(table | {"name": names or table["name"]}).encode()
    rows = vars(index.blocks) | {name: np.array(values) for name, values in blocks.items()}
    rows = b"".join(row.tobytes() for row in rows.values())
    index.file.write(data := old + table + rows)
    changed = replace(
        index.manifest,
        index=manifest.Section(0, len(data), checksum(data)),
        shards=manifest.Section(len(old), len(table), checksum(table)),
        blocks=manifest.Section(len(old) + len(table), len(rows), checksum(rows)),
    )
    (folder / manifest.MANIFEST).write(changed.to_bytes())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"names": ["../a.tar", "b.tar"]}, "outside the dataset"),
        ({"names": ["/tmp/a.tar", "b.tar"]}, "outside the dataset"),
        ({"names": ["a.tar"]}, "differ in length"),
        ({"raw_size": [2**50, 9]}, "claims more than"),
        ({"records": [2**40, 3]}, "more records"),
        ({"records": [4, 3]}, "do not hold 6"),
        ({"offset": [1, 0]}, "outside its shard"),
        ({"shard": [0, 2]}, "no shard"),
        ({"shard": [0, 0]}, "overlap"),
    ],
)
def test_an_inconsistent_index_is_refused(tmp_path, change, words):
    folder = Location(tmp_path)
    rewrite(folder, synthetic(folder, 2, np.arange(3)), **change)
    with pytest.raises(sb.DataError, match=words):
        store.load(folder)


def test_absurd_or_newer_manifests_are_refused(tmp_path):
    folder = Location(tmp_path)
    good = synthetic(folder, 2, np.arange(3)).manifest
    huge = manifest.Section(0, 2**50, 0)
    for data, words in [
        (replace(good, records=10**15).to_bytes(), "claims"),
        (replace(good, index=huge, blocks=huge).to_bytes(), "streambatch-index"),
        (replace(good, index_name="../other").to_bytes(), "names the index"),
        (replace(good, fields={"x": Field("array", "object", (1,))}).to_bytes(), "dtype"),
        (b'{"version": 3}', "version 3.*upgrade"),
        (b"[" * 100_000, "damaged"),
    ]:
        (folder / manifest.MANIFEST).write(data)
        with pytest.raises(sb.DataError, match=words):
            store.load(folder)
