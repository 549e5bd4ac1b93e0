import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import checked_ids, write

import streambatch as sb


@given(st.lists(st.integers(-400, 399), min_size=1, max_size=60))
def test_positions_come_in_the_order_given_and_as_often(data, positions):
    subset, wanted = sb.Records(data)[positions], [position % 400 for position in positions]
    assert subset.column("id").tolist() == wanted and subset[::-1][0]["id"] == wanted[-1]
    assert checked_ids(sb.BatchStream(subset, 7, shuffle=False, buffer_size="20KB")) == wanted
    assert sorted(checked_ids(sb.BatchStream(subset, 7, buffer_size="20KB"))) == sorted(wanted)


def test_shuffled_positions_are_read_once(data):
    def bytes_read(records):
        list(loader := sb.DataLoader(sb.BatchStream(records, 8, buffer_size="100KB")))
        return loader.stats().bytes_read

    assert bytes_read(sb.Records(data)[np.random.default_rng(0).permutation(400)]) == bytes_read(sb.Records(data))


def test_a_record_that_is_selected_twice_gets_two_generators(data):
    stream = sb.BatchStream(sb.Records(data)[[3, 5, 3]], 3, transform=lambda record, rng: {"x": rng.random()})
    assert len(set(next(iter(stream)).x.tolist())) == 3


@given(st.lists(st.integers(1, 30), min_size=3, max_size=40), st.integers(0, 9))
def test_no_group_is_in_two_parts(sizes, seed):
    speakers = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    records = sb.Records({"id": np.arange(len(speakers)), "speaker": speakers})
    parts = records.split([0.7, 0, 0.2, 0.1], seed, by="speaker")
    assert sorted(np.concatenate([part.column("id") for part in parts])) == list(range(len(speakers)))
    assert sum(len(set(part.column("speaker"))) for part in parts) == len(sizes)
    assert [len(part) > 0 for part in parts] == [True, False, True, True]
    assert abs(len(parts[0]) - 0.7 * len(speakers)) <= 2 * max(sizes)


def test_renaming_reaches_lengths_and_nested_fields(tmp_path):
    rows = ({"obs": {"x": np.ones(1 + n)}, "meta": {"seconds": n}, "content": "a" * n} for n in range(9))
    records = sb.Records(write(tmp_path, rows)).rename({"obs": "input"}, meta="info", text="content")
    assert list(records.fields) == ["input.x", "info", "text"] and len(records[3]["input"]["x"]) == 4
    assert len(records.filter(lambda r: (r["info.seconds"] > 2) & (r.length("input.x") < 6))) == 2
    for mistake, message in [({"txt": "a"}, "did you mean 'text'"), ({"info": "text"}, "two fields")]:
        with pytest.raises(ValueError, match=message):
            records.rename(mistake)
    with pytest.raises(ValueError, match="renamed to 'text'"):
        sb.BatchStream(records, 2, length="content")


def test_a_group_stacks_numbers_and_arrays_and_lists_the_rest(tmp_path):
    rows = [
        {"person": "ab"[n // 2], "x": np.full(2, n), "age": None if n == 1 else n, "note": str(n)} for n in range(3)
    ]
    groups = sb.Records(write(tmp_path, rows)).group("person")
    (batch,) = sb.BatchStream(groups, 2, shuffle=False)
    assert batch.person == ["a", "b"] and batch.note == [["0", "1"], ["2"]]
    assert batch.x.tolist() == [[[0, 0], [1, 1]], [[2, 2], [0, 0]]] and batch.lengths["x"].tolist() == [2, 1]
    assert np.array_equal(batch.age, [[0, np.nan], [2, 0]], equal_nan=True)


def test_keys_that_come_back_are_an_error_in_files(tmp_path):
    records = sb.Records(write(tmp_path, ({"person": person} for person in "aabba")))
    with pytest.raises(ValueError, match=r"person='a' are not next to each other.*record 4.*sort"):
        records.group("person")
    with pytest.raises(ValueError, match="record 1 has no 'person'"):
        sb.Records(pd.DataFrame({"person": [1.0, np.nan]})).group("person")


def test_windows_of_one_long_table_are_read_about_once(tmp_path):
    count, path = 60_000, tmp_path / "series.jsonl.gz"
    path.write_bytes(
        gzip.compress("".join(json.dumps({"t": t, "pad": "x" * 50}) + "\n" for t in range(count)).encode())
    )
    windows = sb.Records(path, fields=["t"]).group().windows("t", size=96, stride=24)
    loader = sb.DataLoader(sb.BatchStream(windows, 64, buffer_size="1MB"))
    found = np.concatenate([batch.t for batch in loader])
    assert np.array_equal(
        found[np.argsort(found[:, 0])], np.lib.stride_tricks.sliding_window_view(range(count), 96)[::24]
    )
    assert loader.stats().bytes_read < 2.5 * path.stat().st_size


def test_windows_cut_what_is_as_long_and_repeat_the_rest():
    rows = [{"mel": np.ones((3, n)) * np.arange(n), "y": np.arange(n), "static": np.zeros(5)} for n in (5, 2, 7)]
    windows = sb.Records(rows).windows(("mel", -1), size=4, stride=2)
    (batch,) = sb.BatchStream(windows, 9, shuffle=False)
    assert batch.y.tolist() == batch.mel[:, 0].tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [2, 3, 4, 5]]
    assert batch.static.shape == (3, 5) and len(sb.Records(rows).windows(["y"], size=4)[0]["mel"][0]) == 5
    with pytest.raises(ValueError, match="the longest has 7"):
        sb.Records(rows).windows("y", size=8)
    with pytest.raises(ValueError, match="group"):
        sb.Records({"y": np.arange(9)}).windows("y", size=2)


def test_alternatives_among_the_fields_of_json_lines(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"id": 0, "text": "a"}\n{"id": 1, "content": "bc"}\n')
    records = sb.Records(path).rename({"text;content": "words"})
    assert list(records) == [{"id": 0, "words": "a"}, {"id": 1, "words": "bc"}]
    (batch,) = sb.BatchStream(sb.Records(path, fields=["text;content"]), 2, shuffle=False)
    assert batch == {"text;content": ["a", "bc"]}


def test_a_value_may_be_missing_in_all_rows_of_a_group():
    groups = sb.Records({"person": np.array([0, 0, 1, 1]), "age": np.array([np.nan, np.nan, 7, 7])}).group("person")
    assert groups.filter(lambda r: r["age"] > 0).column("person").tolist() == [1]
    with pytest.raises(ValueError, match="'age' differs"):
        sb.Records({"age": np.array([np.nan, 7])}).group().column("age")
