import gzip
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import streambatch as sb
from streambatch.index import cores

ROWS = [{"n": n, "text": "ab " * (n * 7 % 23)} for n in range(300)]
KEPT = [n for n in range(300) if n % 5]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    return tmp_path / "rows.jsonl.gz"


def tokenize(record):
    return {"input_ids": [record["n"]] * (1 + len(record["text"].split()))} if record["n"] % 5 else None


class Counting:
    """It counts its calls without changing its digest."""

    def __init__(self):
        self.calls = 0

    def __getstate__(self):
        return {}

    def __call__(self, record):
        self.calls += 1
        return tokenize(record)


def stream_of(source, transform=tokenize, **options):
    return sb.BatchStream(source, sb.TokenBudget(64), **{"length": "input_ids", "transform": transform, **options})


def delivered(source, ranks=2, **options):
    numbers = []
    for rank in range(ranks):
        stream = stream_of(source, rank=rank, world_size=ranks, **options)
        steps, batches = len(stream), list(stream)
        assert steps == len(batches) and all(0 < batch.input_ids.numel() <= 64 for batch in batches)
        numbers += [number for batch in batches for number in batch.input_ids[:, 0].tolist()]
    return sorted(numbers)


@pytest.mark.parametrize("form", ["file", "list", "columns"])
def test_lengths_are_measured_once_and_dropped_records_are_not_planned(file, form):
    source = {"file": file, "list": ROWS, "columns": {name: [row[name] for row in ROWS] for name in ROWS[0]}}[form]
    first, second = Counting(), Counting()
    random.seed(1)
    before = random.getstate()
    assert len(stream_of(source, first)) == len(stream_of(source, second))
    assert 300 <= first.calls < 330 and second.calls < 30 and random.getstate() == before
    assert delivered(source) == KEPT


def test_a_change_to_any_record_in_memory_is_noticed():
    rows = [dict(row) for row in ROWS]
    assert delivered(rows) == KEPT
    rows[101]["n"] = 100
    assert delivered(rows) == [n for n in KEPT if n != 101]


def test_only_selected_records_are_measured(file):
    records, counting = sb.Records(file), Counting()
    stream_of(records[40:80], counting)
    assert counting.calls < 70
    assert delivered(records[[7, 10, 3, 7]], ranks=1) == [3, 7, 7]
    assert delivered(records[1::2].rename(text="words"), transform=lambda r: tokenize({**r, "text": r["words"]})) == [
        n for n in KEPT if n % 2
    ]
    assert delivered(sb.mix([records[:100], records[100:], ROWS[:10]])) == sorted(KEPT + KEPT[:8])
    assert delivered(sb.mix([records[:150], records[150:]], [1, 1])) == KEPT


def test_mistakes_are_refused_at_once(file):
    counting = Counting()
    with pytest.raises(ValueError, match=r"record 1 .* did you mean 'input_ids'"):
        stream_of(file, counting, length="inputids")
    assert counting.calls == 2
    with pytest.raises(ValueError, match="None for every record"):
        stream_of(file, lambda record: None)
    with pytest.raises(ValueError, match="no length along axis 1"):
        stream_of(file, length=("input_ids", 1))


def test_random_draws_may_change_values_but_not_lengths(file):
    assert len(delivered(file, transform=lambda r, rng: {"input_ids": rng.integers(9, size=1 + r["n"] % 9)})) == 300
    with pytest.raises(ValueError, match="another length each time"):
        stream_of(file, lambda record, rng: {"input_ids": [1] * (1 + (rng.random() < 0.05))})
    with pytest.raises(ValueError, match="another length each time"):
        stream_of(file, lambda record: {"input_ids": [1] * random.randrange(1, 50)})


def test_a_stored_length_goes_first(file):
    counting = Counting()
    stream_of(sb.Records(file, lengths={"input_ids": np.full(300, 30)}), counting)
    sb.BatchStream(file, 4, length="text", transform=counting)
    assert not counting.calls


def test_a_record_that_fails_is_named_or_skipped(file):
    def fragile(record):
        return {"input_ids": [record["n"]] * (9 // (record["n"] != 201))}

    with pytest.raises(ZeroDivisionError, match="record 201"):
        stream_of(file, fragile)
    assert sum(batch.skipped for batch in stream_of(file, fragile, on_error="skip")) == 1


def test_long_work_goes_to_other_processes(file, monkeypatch):
    monkeypatch.setattr(cores, "WORTH_PROCESSES", {"fork": 0, "spawn": 0})
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    counting, parent = Counting(), os.getpid()
    assert len(set(cores.map_on_cores(lambda item: os.getpid(), range(9), [1] * 9, "")) - {parent}) >= 1
    assert cores.map_on_cores(lambda item: item // (os.getpid() == parent), range(9), [1] * 9, "") == list(range(9))
    stream = stream_of(file, counting)
    assert counting.calls < 60
    assert sorted(n for batch in stream for n in batch.record_ids.tolist()) == KEPT


def test_spawned_processes_do_not_run_the_script_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os\n"
        "from streambatch.index import cores\n"
        "multiprocessing.set_start_method('spawn')\n"
        "cores.WORTH_PROCESSES['spawn'], cores.usable_cores = 0, lambda: 2\n"
        "print(os.getpid() == cores.map_on_cores(lambda item: os.getpid(), range(4), [1] * 4, '')[-1])\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "False\n"


@pytest.mark.parametrize("collate", [None, list])
def test_a_dataset_whose_lengths_vary_cannot_overrun_the_budget(collate):
    class Cropping:
        random = np.random.default_rng(0)

        def __len__(self):
            return 50

        def __getitem__(self, number):
            return {"x": np.ones(self.random.integers(1, 20))}

    with pytest.raises(ValueError, match=r"the dataset made 'x' of record .* greatest lengths"):
        list(sb.BatchStream(Cropping(), sb.TokenBudget(40), collate=collate))
    longest = sb.Records(Cropping(), lengths={"x": np.full(50, 19)})
    assert len(list(sb.BatchStream(longest, sb.TokenBudget(40), collate=collate))) == 25
