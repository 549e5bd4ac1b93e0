import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import checked_ids, tokens_of, write

import streambatch as sb

slices = st.builds(slice, st.none() | st.integers(-500, 500), st.none() | st.integers(-500, 500), st.integers(1, 40))


def ids(records):
    return [record["id"] for record in records]


def test_records_by_position(data, lengths):
    records = pickle.loads(pickle.dumps(sb.Records(data)))
    assert len(records) == 400 and records[-1]["id"] == 399
    records[7]["tokens"][:] = 0
    assert np.array_equal(records[7]["tokens"], tokens_of(7, lengths[7]))
    assert list(sb.Records(data, fields=["__key__", "id"])[3]) in (["__key__", "id"], ["id", "__key__"])
    with pytest.raises(IndexError):
        records[400]


@given(slices, slices, st.booleans())
def test_slices_are_subsets(data, first, second, filtered):
    records, wanted = sb.Records(data)[first], list(range(400))[first]
    if filtered:
        records, wanted = records.filter(lambda r: r["id"] % 3 > 0), [i for i in wanted if i % 3]
    records, wanted = records[second], wanted[second]
    assert len(records) == len(wanted) and ids(records[:5]) == wanted[:5]
    if wanted:
        assert sorted(checked_ids(sb.BatchStream(records, sb.TokenBudget(200), buffer_size="50KB"))) == wanted


def test_splits_are_random_repeatable_and_disjoint(data):
    parts = [ids(part) for part in sb.Records(data).split([0.8, 0.1, 0.1])]
    assert list(map(len, parts)) == [320, 40, 40] and sorted(i for part in parts for i in part) == list(range(400))
    assert ids(sb.Records(data).split([320, 40, 40])[1]) == parts[1] and 120 < np.mean(parts[1]) < 280
    assert ids(sb.Records(data).split([0.8, 0.1, 0.1], seed=1)[1]) != parts[1]
    with pytest.raises(ValueError, match="sum to 1"):
        sb.Records(data).split([0.8, 0.1])


def test_filters_read_no_shard(tmp_path):
    write(tmp_path, ({"a": [1] * n, "b": [1] * 200, "lang": ["en", "fr"][n % 2]} for n in range(100)))
    for shard in tmp_path.rglob("*.tar*"):
        shard.unlink()
    records = sb.Records(tmp_path)
    assert len(records.filter(lambda r: (r.length("a") + r.length("b") >= 280) & (r["lang"] == "en"))) == 10
    with pytest.raises(ValueError, match="one bool for each of the 100 records"):
        records.filter(lambda r: True)
    with pytest.raises(ValueError, match="did you mean 'lang'"):
        records.filter(lambda r: r["lng"] == "en")


def test_records_without_a_length_can_be_filtered_out(tmp_path):
    write(tmp_path, ({"x": np.ones((n, 2)) if n % 3 else None, "s": n / 2 if n % 5 else None} for n in range(30)))
    records = sb.Records(tmp_path)
    for length in ("x", "s"):
        with pytest.raises(ValueError, match=f"record 0 .* has no '{length}'.*filter"):
            sb.BatchStream(records, 4, length=length)
    with pytest.raises(ValueError, match=r"record \d+ .* has no value for 'x'"):
        list(sb.BatchStream(records, 30))
    whole = records.filter(lambda r: (r.length("x") >= 0) & (r["s"] >= 0))
    for length in ("x", "s"):
        assert sum(len(batch.x) for batch in sb.BatchStream(whole, sb.TokenBudget(60), length=length)) == 16


def test_folders_whose_files_have_the_same_names_and_sizes_stay_apart_in_a_mixture(tmp_path):
    folders = [tmp_path / "cats", tmp_path / "dogs"]
    for label, folder in enumerate(folders):
        folder.mkdir()
        for number in range(4):
            np.save(folder / f"{number}.npy", np.array([label]))
        (folder / "rows.jsonl").write_text('{"path": "0.npy"}\n' * 4)
    for name, options in (("*.npy", {}), ("rows.jsonl", {"files": {"npy": "path"}})):
        (batch,) = sb.BatchStream(sb.mix([sb.Records(folder / name, **options) for folder in folders]), 8)
        assert batch["npy"][:, 0].tolist() == batch.sources.tolist()
