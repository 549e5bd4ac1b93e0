"""The promises, for every kind of source and view. Each gives the same records: an `id` and its `tokens`."""

import json
import pickle
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.samples import tokens_of, write

import streambatch as sb

COUNT = 90
LENGTHS = np.random.default_rng(0).integers(1, 30, COUNT).tolist()
ROWS = [{"id": number, "tokens": tokens_of(number, length)} for number, length in enumerate(LENGTHS)]
JSON_ROWS = [{"id": row["id"], "tokens": row["tokens"].tolist()} for row in ROWS]
LONG_ROWS = [{"id": row["id"], "tokens": token} for row in JSON_ROWS for token in row["tokens"]]
SOURCES = {}


def source(function):
    SOURCES[function.__name__] = function
    return function


class Tuples(torch.utils.data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, number):
        return number, torch.from_numpy(ROWS[number]["tokens"])


def chunked_table():
    return pa.Table.from_batches(pa.Table.from_pylist(ROWS).to_batches(7))


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@source
def shards(folder):
    return sb.Records(write(folder, ROWS, block_size="10KB", shard_size="60KB"))


@source
def list_of_dicts(folder):
    return sb.Records(JSON_ROWS)


@source
def python_dataset(folder):
    return sb.Records(Tuples(), names=["id", "tokens"])


@source
def dict_of_columns(folder):
    return sb.Records({"id": np.arange(COUNT), "tokens": [row["tokens"] for row in ROWS]})


@source
def data_frame(folder):
    return sb.Records(pd.DataFrame(ROWS).set_index("id"))


@source
def arrow_table(folder):
    return sb.Records(chunked_table())


@source
def hugging_face_dataset(folder):
    import datasets

    return sb.Records(datasets.Dataset.from_list(JSON_ROWS).shuffle(seed=0).sort("id"))


@source
def json_array(folder):
    (folder / "a.json").write_text(json.dumps(JSON_ROWS, indent=1))
    return sb.Records(folder)


@source
def arrow_file(folder):
    pyarrow.feather.write_feather(chunked_table(), folder / "a.arrow", chunksize=7)
    return sb.Records(folder)


@source
def folder_of_files(folder):
    for row in ROWS:
        np.save(folder / f"{row['id']:02}.npy", row["tokens"])
        (folder / f"{row['id']:02}.cls").write_text(str(row["id"]))
    return sb.Records(folder, fields=["cls", "npy"]).rename(cls="id", npy="tokens")


@source
def manifest(folder):
    for row in ROWS:
        np.save(folder / f"{row['id']}.npy", row["tokens"])
    path = lines(folder / "list.jsonl", [{"id": number, "file": f"{number}.npy"} for number in range(COUNT)])
    return sb.Records(path, files={"tokens": "file"}, fields=["id", "tokens"], lengths={"tokens": LENGTHS})


@source
def groups_of_a_csv(folder):
    pd.DataFrame(LONG_ROWS).to_csv(folder / "a.csv", index=False)
    return sb.Records(folder).group("id")


@source
def positions_in_any_order(folder):
    order = np.random.default_rng(1).permutation(COUNT)
    return sb.Records(write(folder, [ROWS[number] for number in order], block_size="10KB"))[np.argsort(order)]


@source
def renamed_lines(folder):
    path = lines(folder / "a.jsonl", [{"key": row["id"], "input_ids": row["tokens"]} for row in JSON_ROWS])
    return sb.Records(path).rename(key="id", input_ids="tokens")


@source
def groups_of_shards(folder):
    return sb.Records(write(folder, LONG_ROWS, block_size="20KB")).group("id")


@source
def groups_of_lines(folder):
    lines(folder / "a.jsonl", LONG_ROWS[:500]), lines(folder / "b.jsonl", LONG_ROWS[500:])
    return sb.Records(folder).group("id")


@source
def groups_of_interleaved_rows(folder):
    frame = pd.DataFrame(LONG_ROWS)
    return sb.Records(frame.iloc[np.argsort(frame.groupby("id").cumcount(), kind="stable")]).group("id")


@pytest.fixture(scope="module", params=SOURCES)
def records(request, tmp_path_factory):
    return SOURCES[request.param](tmp_path_factory.mktemp("source"))


def delivered(batches):
    """The ids in the order of delivery, after checking that each came with its own tokens."""
    ids = []
    for batch in batches:
        for number, row, length in zip(batch["id"].tolist(), batch.tokens, batch.lengths["tokens"], strict=True):
            assert row[:length].tolist() == JSON_ROWS[number]["tokens"] and not row[length:].any()
            ids.append(number)
    return ids


def test_records_lengths_and_values_agree(records):
    records = pickle.loads(pickle.dumps(records))
    assert len(records) == COUNT and set(records.fields) == {"id", "tokens"}
    assert [{"id": int(r["id"]), "tokens": np.asarray(r["tokens"]).tolist()} for r in records] == JSON_ROWS
    assert records[-2]["id"] == COUNT - 2 and records.column("id").tolist() == list(range(COUNT))
    assert len(records.filter(lambda r: r.length("tokens") == np.array(LENGTHS))) == COUNT
    assert delivered(sb.BatchStream(records, 7, shuffle=False)) == list(range(COUNT))


@settings(max_examples=4)
@given(
    size=st.sampled_from([5, [3, 9, 4], sb.TokenBudget(90)]),
    ranks=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    steps=st.integers(2, 4),
    step=st.sampled_from([1, 1, 2]),
    buffer_size=st.sampled_from(["8KB", "1MB"]),
    seed=st.integers(0, 9),
)
def test_each_record_comes_once_in_equal_steps_through_a_resume(records, size, ranks, steps, step, buffer_size, seed):
    def loaders(world_size):
        options = {"length": "tokens", "buffer_size": buffer_size, "seed": seed, "world_size": world_size}
        return [sb.DataLoader(sb.BatchStream(records[::step], size, rank=r, **options)) for r in range(world_size)]

    before, after = map(loaders, ranks)
    assume(steps + 3 < len(before[0]))
    ids = [number for loader in before for number in delivered(islice(loader, steps))]
    left = set()
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        promised, batches = len(loader) - steps, list(loader)
        left |= {promised, len(batches)}
        ids += delivered(batches)
    assert sorted(ids) == list(range(0, COUNT, step)) and len(left) == 1


def test_workers_deliver_each_record_once_in_a_new_order(records):
    loader = sb.DataLoader(sb.BatchStream(records, sb.TokenBudget(90), length="tokens"), num_workers=2)
    first, second = delivered(loader), delivered(loader)
    assert sorted(first) == sorted(second) == list(range(COUNT)) and first != second


def test_it_mixes_with_shards(records, tmp_path):
    rest = sb.Records(write(tmp_path, JSON_ROWS[40:], block_size="10KB"))
    batches = list(sb.BatchStream(sb.mix([records[:40], rest]), 8, length="tokens"))
    assert sorted(delivered(batches)) == list(range(COUNT))
    assert all(batch.sources.tolist() == (batch["id"] >= 40).tolist() for batch in batches)


@pytest.mark.parametrize(("size", "stride"), [(5, 2), (2, 6)])
def test_windows_slide_over_it(records, size, stride):
    wanted = [
        (row["id"], row["tokens"][start : start + size])
        for row in JSON_ROWS[5:]
        for start in range(0, len(row["tokens"]) - size + 1, stride)
    ]
    windows = records[5:].windows("tokens", size=size, stride=stride)
    assert len(windows) == len(wanted) and windows.column("id").tolist() == [number for number, _ in wanted]
    assert np.asarray(windows[11]["tokens"]).tolist() == wanted[11][1]
    streams = [sb.BatchStream(windows, 16, buffer_size="30KB", rank=rank, world_size=2) for rank in range(2)]
    found = [pair for s in streams for b in s for pair in zip(b["id"].tolist(), b.tokens.tolist(), strict=True)]
    assert sorted(found) == wanted
