import io
import os
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from support.sources import own, parquet, put

import streambatch as sb
from streambatch import ShardWriter, build_index
from streambatch.index import indexing
from streambatch.sources.length_function import LengthFunction

RECORDS = [{"text": "a " * (n % 5), "ids": [n] * 2} for n in range(30)]
WORDS = [n % 5 for n in range(30)]


def opened(source, **options):
    return sb.Records(source, **options).subset


def half_the_mean(record):
    return record["ids"].mean() / 2


def words(record):
    return len(record["text"].split())


@pytest.fixture
def data(tmp_path):
    for number in range(3):
        put(tmp_path / "data" / f"{number}.jsonl", RECORDS[number * 10 : number * 10 + 10])
    return tmp_path / "data"


@pytest.fixture
def measured(monkeypatch):
    """The names of the shards that a function has been run over."""
    names, measure_ranges = [], LengthFunction._measure_ranges

    def recording(self, source, ranges, advance):
        names.extend(os.path.basename(source.describe(ids.start)).rstrip(")") for ids in ranges if ids)
        return measure_ranges(self, source, ranges, advance)

    monkeypatch.setattr(LengthFunction, "_measure_ranges", recording)
    return names


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "own", "union", "memory"])
def test_a_function_gets_decoded_records_of_any_source(tmp_path, kind):
    source = {
        "jsonl": lambda: put(tmp_path / "a.jsonl", RECORDS),
        "parquet": lambda: put(tmp_path / "a.parquet", parquet(RECORDS)),
        "own": lambda: own(tmp_path / "a", RECORDS),
        "memory": lambda: [{**record, "ids": np.array(record["ids"])} for record in RECORDS],
        "union": lambda: [own(tmp_path / "a", RECORDS[:7]), own(tmp_path / "b", RECORDS[7:])],
    }[kind]()
    functions = {"text": words, "mean": half_the_mean}
    index = pickle.loads(pickle.dumps(opened(source, lengths=functions)))
    assert (index.lengths("text").dtype, index.values("text").dtype) == (np.uint8, np.int64)
    assert index.lengths("text").tolist() == WORDS
    assert index.lengths("mean").tolist() == [n / 2 for n in range(30)]
    assert index.lengths("ids").tolist() == [2] * 30
    with pytest.raises(ValueError, match=r"'ids'.*'mean'"):
        index.lengths("nothing")


def test_results_are_kept_and_only_new_shards_are_measured(data, measured):
    opened(data, lengths={"n": words})
    opened(data, lengths={"renamed": words})
    added = put(data / "3.jsonl", RECORDS[3:5])
    put(data / "4.jsonl", added.read_bytes())
    put(data / "5.jsonl", b"")
    assert opened(data, lengths={"n": words}).lengths("n").tolist() == [*WORDS, 3, 4, 3, 4]
    assert measured == ["0.jsonl", "1.jsonl", "2.jsonl", "4.jsonl"]
    with pytest.raises(ValueError, match="no field 'n'"):
        opened(data).lengths("n")


def test_a_function_that_changes_only_for_late_records_is_run_again(data):
    for cap in (25, 20):
        index = opened(data, lengths={"n": lambda record, cap=cap: min(record["ids"][0], cap)})
        assert index.lengths("n").max() == cap


def test_a_change_in_a_file_that_the_function_reads_is_noticed(data, tmp_path):
    setting = tmp_path / "extra"

    def count(record):
        return words(record) + int(setting.read_text())

    for extra in (1, 2):
        setting.write_text(str(extra))
        assert opened(data, lengths={"n": count}).lengths("n").min() == extra


def test_a_change_that_only_the_longest_record_shows_is_noticed(data, monkeypatch):
    def count(record):
        return min(record["ids"][0], int(os.environ["CAP"]))

    for cap in (20, 25, 15):
        monkeypatch.setenv("CAP", str(cap))
        assert opened(data, lengths={"n": count}).lengths("n").max() == cap


def test_records_that_are_read_differently_do_not_share_results(tmp_path):
    """They differ only in a record that is neither among the first nor the longest."""
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, text in enumerate(["aaaaaaaaa"] * 10 + ["éé"]):
            for extension in ("txt", "text")[: 1 + number // 10]:
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
    lengths = {"n": lambda record: sum(map(len, record.values()))}
    for options, last in [({}, 4), ({"decode": False}, 8), ({"fields": ["txt"]}, 2)]:
        assert opened(tmp_path / "a.tar", lengths=lengths, **options).lengths("n").tolist() == [9] * 10 + [last]


def test_a_function_may_use_a_field_that_is_left_out(data, measured):
    for _ in range(2):
        records = sb.Records(data, fields=["ids"], lengths={"n": words})
        assert records.subset.lengths("n").tolist() == WORDS and list(records[0]) == ["ids"]
    assert measured.count("2.jsonl") == 1


def test_results_for_a_dataset_in_memory_are_never_kept(cache):
    dataset = [(np.zeros(3 - n // 20), n) for n in range(30)]
    for last in (2, 1):
        dataset[25] = np.zeros(last), 25
        assert opened(dataset, lengths={"n": lambda record: len(record[0])}).lengths("n")[25] == last
    assert not list(cache.rglob("*.npz"))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pd.Series, lambda n: torch.tensor(n).bfloat16()])
def test_arrays_are_lengths(data, kind):
    records = sb.Records(data, lengths={"n": kind(WORDS), "size": [(n, 2 * n) for n in range(30)]})
    chosen = records.filter(lambda r: (r.length("n") == 4) & (r.length("size", -1) > 30))
    assert [record["ids"][0] for record in chosen] == [19, 24, 29]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (WORDS[1:], "29 entries, but there are 30 records"),
        ([*WORDS[1:], -1], "-1 for record 29"),
        ([np.inf] * 30, "finite"),
        ([[1], [1, 2]] * 15, "arrays with a number"),
        ([True] * 30, "arrays with a number"),
    ],
)
def test_bad_arrays(data, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.Records(data, lengths={"n": given})


def test_damaged_results_are_worked_out_again(data, cache):
    opened(data, lengths={"n": words})
    (file,) = cache.rglob("*.npz")
    file.write_bytes(file.read_bytes().replace(bytes(WORDS[10:]), bytes(20)))
    assert opened(data, lengths={"n": words}).lengths("n").tolist() == WORDS


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda record: record["txt"], ValueError, r"record 0 .*0\.jsonl. with KeyError.*'text', 'ids'"),
        (lambda record: record["text"].split(), ValueError, r"returned \[\] for record 0"),
        (lambda record: 3 - words(record), ValueError, "returned -1 for record 4"),
        (lambda record: float("nan"), ValueError, "finite number"),
        (lambda record: int.from_bytes(os.urandom(4)), ValueError, "make it repeatable"),
        ("os:getcwd", TypeError, "functions of a record"),
    ],
)
def test_bad_functions(data, function, error, message):
    with pytest.raises(error, match=message):
        opened(data, lengths={"n": function})


def test_the_limit_also_holds_for_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "FIRST_USE_LIMIT", 1)
    own(tmp_path / "own", RECORDS)
    with pytest.raises(ValueError, match=r"--length n=[\w.]*test_lengths:words"):
        opened(tmp_path / "own", lengths={"n": words})
    build_index(tmp_path / "own", lengths={"n": words})
    for functions in ({"n": words}, None):
        assert opened(tmp_path / "own", lengths=functions).lengths("n").tolist() == WORDS


def test_a_shared_index_keeps_lengths_and_needs_their_function_to_extend_them(data, tmp_path, measured, cache):
    output = tmp_path / "index"
    with ThreadPoolExecutor(1) as executor:
        build_index(data, output, lengths={"n": words}, executor=executor)
    for functions in ({"n": words}, None):
        assert opened(output, lengths=functions).lengths("n").tolist() == WORDS
    (data / "2.jsonl").unlink()
    assert build_index(output).lengths("n").tolist() == WORDS[:20]
    put(data / "3.jsonl", RECORDS[:2])
    with pytest.raises(ValueError, match="--length n=MODULE:FUNCTION"):
        build_index(output)
    build_index(output, lengths={"n": words})
    assert opened(output).lengths("n").tolist() == [*WORDS[:20], 0, 1]
    assert measured == ["0.jsonl", "1.jsonl", "2.jsonl", "3.jsonl"] and not list(cache.iterdir())
    assert set(opened(output, lengths={"n": lambda record: 7}).lengths("n")) == {7}


def test_lengths_can_be_stored_in_an_own_dataset(tmp_path):
    folder = own(tmp_path / "own", RECORDS[:20])
    build_index(folder, folder, lengths={"n": words})
    assert opened(folder).lengths("n").tolist() == WORDS[:20]
    with ShardWriter(folder, append=True) as writer:
        writer.write_all(RECORDS[20:])
    assert np.isnan(opened(folder).lengths("n")[20:]).all()
    assert build_index(folder, folder, lengths={"n": words}).lengths("n").tolist() == WORDS
