import codecs
import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tars
from support.indexes import open_index
from support.sources import COMPRESSORS, jsonl, plain, put, read, records_of, tables
from support.tars import fetched_block, shard_at

from streambatch import DataError, Records, formats
from streambatch.core.columns import WHOLE, Encoded, to_records
from streambatch.formats import lines
from streambatch.formats.base import LARGE_RECORD, FetchedBlocks
from streambatch.formats.decoding import Decoding

RECORDS = [{"id": 1, "text": "é\u2028\x85 one"}, {"id": 2, "text": "two\r\n"}, {"id": 3, "text": ""}]
CLEAN = jsonl(RECORDS)
AS_SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN,
    "boms of joined files": b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(keepends=True)),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b"\n\r\n  \n"),
    "no final newline": CLEAN[:-1],
    "indented": CLEAN.replace(b"{", b"  {").replace(b"\n", b" \n"),
    "end-of-file mark": CLEAN + b"\x1a",
}


def scan_and_read(shard, format, block_size):
    reader = formats.get(format, {}, Decoding())
    scanned = list(reader.scan(shard, block_size))
    records = [record for table in tars.tables(reader, shard, [b for b, _ in scanned]) for record in to_records(table)]
    assert repr(records) == repr([record for _, table in scanned for record in to_records(table)])
    return records


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("variant", AS_SAVED)
def test_files_as_people_save_them_give_the_clean_records(tmp_path, variant, compression):
    assert read(put(tmp_path / f"a.json{compression}", COMPRESSORS[compression](AS_SAVED[variant]))) == RECORDS


def test_text_is_a_record_per_line_that_is_not_blank(tmp_path):
    path = put(tmp_path / "a.txt", '\ufeff one \r\n\r\n \t\ntwo\u2028too\n\x0c\n{"a": 1}'.encode())
    assert read(path) == [{"text": " one "}, {"text": "two\u2028too"}, {"text": '{"a": 1}'}]
    assert open_index(path).lengths("text").tolist() == [5, 9, 8]


def test_a_last_line_does_not_run_into_the_next_shard(tmp_path):
    shards = [shard_at(tmp_path / name, name.encode()) for name in ("a", "b")]
    reader = formats.get("text", {}, Decoding())
    fetched = [fetched_block(shard, block) for shard in shards for block, _ in reader.scan(shard, 100)]
    assert to_records(reader.decode(FetchedBlocks.of(*fetched))) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("block_size", [7, 64, 1 << 20])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1,}', "not valid JSON"),
        (b'{"a": 1}{"a": 2}', "Extra data"),
        (b'{"a": "caf\xe9"}', "0xe9 is not valid UTF-8"),
        (b'{"a": 1}\0\0', "NUL byte"),
        (b'"text"', "not a JSON object"),
        (b'[{"a": 1}]', "not a JSON object"),
        (b'{"a": 1, "a": 2}', "'a' comes twice"),
        (b'{"a": %s}' % (b"[" * 101 + b"]" * 101), "deeper than the limit of 100"),
        (b'{"a": %s}' % (b"[" * 20_000), "deeper than the limit of 100"),
        (b'{"a": %s}' % (b"1" * 5000), "not valid JSON"),
        (b"\x1b[2J", r"'\\x1b\[2J'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_with_file_number_and_cause(tmp_path, line, cause, ending, block_size):
    shard = shard_at(tmp_path / "bad.jsonl", ending.join([b'{"a": 1}', b""] * 20 + [line, b'{"a": 1}']))
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 41: .*{cause}"):
        scan_and_read(shard, "jsonl", block_size)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_are_named(tmp_path, name, encoding):
    with pytest.raises(DataError, match=r"line 1: .*UTF-16"):
        read(put(tmp_path / name, '{"a": 1}\n'.encode(encoding)))


TEXTS = st.text(st.sampled_from('a"\\{}[],\né'), max_size=6)
OBJECTS = st.dictionaries(TEXTS, st.recursive(TEXTS, lambda s: st.lists(s) | st.dictionaries(TEXTS, s), max_leaves=3))


@given(st.lists(OBJECTS, max_size=6), st.sampled_from([None, 2]), st.integers(1, 80), st.sampled_from(["", ".gz"]))
def test_a_json_array_gives_its_objects(tmp_path_factory, objects, indent, block_size, compression):
    data = COMPRESSORS[compression](json.dumps(objects, indent=indent, ensure_ascii=False).encode())
    assert scan_and_read(shard_at(tmp_path_factory.getbasetemp() / "array", data), "jsonl", block_size) == objects


def test_arrays_and_lines_make_one_dataset(tmp_path):
    put(tmp_path / "a.json", codecs.BOM_UTF8 + json.dumps(RECORDS).encode() + b"\r\n")
    put(tmp_path / "b.jsonl", CLEAN)
    assert list(Records(tmp_path)) == 2 * RECORDS


@pytest.mark.parametrize("block_size", [7, 1 << 20])
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b'{"a": 1}', "cut short"),
        (b"", "cut short"),
        (b'{"a": "b', "cut short"),
        (b'{"a": 1,}]', "not valid JSON"),
        (b'{"a": 1} {"a": 2}]', "comma is missing"),
        (b"]", "comma is left over"),
        (b'7, {"a": 1}]', "not a JSON object"),
        (b'[{"a": 1}]]', "not a JSON object"),
        (b'{"a": 1}] [{"a": 2}]', "more follows"),
    ],
)
def test_a_bad_array_is_reported_with_file_line_and_cause(tmp_path, rest, cause, block_size):
    shard = shard_at(tmp_path / "bad.json", b"[\n" + b'{"a":\n1},\n' * 20 + rest)
    with pytest.raises(DataError, match=rf"bad\.json, line 42: .*{cause}"):
        scan_and_read(shard, "jsonl", block_size)


def test_an_endless_line_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 1 << 20)
    shard = shard_at(tmp_path / "a.gz", gzip.compress(b"short\n") + gzip.compress(b"x" * (1 << 20)) * 500)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="line 2: the line is longer than the limit of 1,048,576 bytes"):
            scan_and_read(shard, "text", 1000)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_large_line_is_a_block_of_its_own(tmp_path):
    texts = ["a", "b", "c" * LARGE_RECORD, "d" * 3_000_000, "e"]
    index = open_index(put(tmp_path / "a.txt", "\n".join(texts).encode()))
    assert index.blocks.records.tolist() == [2, 1, 1, 1]
    assert [record["text"] for record in records_of(index)] == texts


def test_values_take_the_types_of_the_whole_dataset(tmp_path):
    put(tmp_path / "0.jsonl", [{"x": 1, "ids": [], "mel": [], "w": [1, 2], "tags": [], "odd": [1]}])
    put(tmp_path / "1.jsonl", [{"odd": [[1], []], "tags": ["a"], "w": [0.5], "mel": [[1, 2]], "ids": [7], "x": 0.5}])
    first, second = records_of(open_index(tmp_path))
    assert list(first) == list(second)
    assert (type(first["x"]), first["tags"], first["odd"]) == (float, [], [1])
    arrays = [(first[name].dtype, first[name].shape) for name in ("ids", "mel", "w")]
    assert arrays == [(np.int64, (0,)), (np.int64, (0, 2)), (np.float64, (2,))]


def test_optional_fields_nulls_and_exact_numbers_survive(tmp_path):
    records = [{"a": [1], "b": None, "n": 2**63 - 1, "m": 2**70}, {"a": None, "c": {"d": [1]}, "n": 0.5}, {}]
    assert read(put(tmp_path / "a.jsonl", records)) == records
    assert read(put(tmp_path / "b.jsonl", b'{"a": "\\ud800"}')) == [{"a": "\ud800"}]


def test_json_stays_encoded_and_only_asked_for_fields_come_out(tmp_path):
    index = open_index(put(tmp_path / "a.jsonl", [{"__key__": "k", "a": 1, "b": [2]}]))
    assert [(name, type(column)) for name, column in next(tables(index)).items()] == [(WHOLE, Encoded)]
    assert plain(records_of(index, fields=("b", "__key__"))) == [{"__key__": "k", "b": [2]}]


SNIPPETS = [b"\n", b"\r", b"\r\n", b" ", b"\t", b"a", b"bc", "é".encode(), b"\xef\xbb\xbf", "\ufefe".encode()]


@given(st.lists(st.sampled_from(SNIPPETS), max_size=60), st.integers(1, 40), st.sampled_from(list(COMPRESSORS)))
def test_lines_are_those_that_python_reads(tmp_path_factory, fetched, block_size, compression):
    data = b"".join(fetched)
    expected = [line.removeprefix("\ufeff").rstrip("\n") for line in io.StringIO(data.decode(), newline=None)]
    shard = shard_at(tmp_path_factory.getbasetemp() / "lines", COMPRESSORS[compression](data))
    assert scan_and_read(shard, "text", block_size) == [{"text": line} for line in expected if line.strip(" \t")]


def test_mutated_files_give_what_json_gives_or_a_data_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    clean = jsonl([{"id": i, "x": [i, 1.5], "t": "é" * i, "m": {"k": None}} for i in range(6)])
    for _ in range(1500):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.choice([b"", b"\n", b"\r", b"7", b"[", rng.randbytes(1)])
        try:
            found = [line for line in data.splitlines() if max(line, default=0) > 32]
            expected = [json.loads(line.decode()) for line in found]
            expected = expected if b"\0" not in data and all(type(one) is dict for one in expected) else None
        except ValueError:
            expected = None
        try:
            records = scan_and_read(shard_at(tmp_path / "fuzzed", bytes(data)), "jsonl", rng.randint(1, 400))
        except DataError:
            records = None
        assert records == expected
        outcomes.add(records is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
@pytest.mark.parametrize("index", [range(3), [f"row {number}" for number in range(40)]], ids=["numbers", "names"])
def test_a_table_saved_as_one_object_is_refused_and_the_advice_works(tmp_path, orient, index):
    frame, path = pytest.importorskip("pandas").DataFrame({"id": 7, "text": "é"}, index), tmp_path / "table.json"
    frame.to_json(path, orient=orient)
    with pytest.raises(DataError, match=r'table\.json is one JSON object .* orient="records"'):
        Records(path)
    path.write_text(f"[{path.read_text()}]")
    assert len(Records(path)) == 1
    frame.to_json(path, orient="records")
    assert list(Records(path)) == frame.to_dict("records")


@pytest.mark.parametrize(
    "records", [[{}], [{"chosen": {"text": "a"}, "rejected": {"text": "b"}}], [{"data": [{"id": 1}]}] * 2]
)
def test_records_with_objects_in_them_are_no_table(tmp_path, records):
    (tmp_path / "some.json").write_bytes(codecs.BOM_UTF8 + jsonl(records))
    assert len(Records(tmp_path / "some.json")) == len(records)
