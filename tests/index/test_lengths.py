import functools
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from support.sources import own, parquet, put

from streambatch import ShardWriter, build_index
from streambatch.index import lengths, open_index, work
from streambatch.index.digest import function_digest

RECORDS = [{"text": "a " * (n % 5), "ids": [n] * 2} for n in range(30)]
WORDS = [n % 5 for n in range(30)]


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
    names, measure_shard = [], lengths._measure_shard

    def recording(name, function, task, advance):
        names.append(task.shard.location.name)
        return measure_shard(name, function, task, advance)

    monkeypatch.setattr(lengths, "_measure_shard", recording)
    return names


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "own", "union"])
def test_a_function_gets_decoded_records_of_any_source(tmp_path, kind):
    source = {
        "jsonl": lambda: put(tmp_path / "a.jsonl", RECORDS),
        "parquet": lambda: put(tmp_path / "a.parquet", parquet(RECORDS)),
        "own": lambda: own(tmp_path / "a", RECORDS),
        "union": lambda: [own(tmp_path / "a", RECORDS[:7]), own(tmp_path / "b", RECORDS[7:])],
    }[kind]()
    functions = {"text": words, "mean": lambda record: record["ids"].mean() / 2}
    index = pickle.loads(pickle.dumps(open_index(source, lengths=functions)))
    assert (index.lengths("text").dtype, index.values("text").dtype) == (np.uint8, np.int64)
    assert index.lengths("text").tolist() == WORDS
    assert index.lengths("mean").tolist() == [n / 2 for n in range(30)]
    assert index.lengths("ids").tolist() == [2] * 30
    with pytest.raises(ValueError, match=r"'ids'.*'mean'"):
        index.lengths("nothing")


def test_results_are_kept_and_only_new_shards_are_measured(data, measured):
    open_index(data, lengths={"n": words})
    open_index(data, lengths={"renamed": words})
    added = put(data / "3.jsonl", RECORDS[3:5])
    put(data / "4.jsonl", added.read_bytes())
    put(data / "5.jsonl", b"")
    assert open_index(data, lengths={"n": words}).lengths("n").tolist() == [*WORDS, 3, 4, 3, 4]
    assert measured == ["0.jsonl", "1.jsonl", "2.jsonl", "4.jsonl", "5.jsonl"]
    with pytest.raises(ValueError, match="no field 'n'"):
        open_index(data).lengths("n")


def test_a_function_that_changes_only_for_late_records_is_run_again(data):
    for cap in (25, 20):
        index = open_index(data, lengths={"n": lambda record, cap=cap: min(record["ids"][0], cap)})
        assert index.lengths("n").max() == cap


def test_a_change_in_a_file_that_the_function_reads_is_noticed(data, tmp_path):
    setting = tmp_path / "extra"

    def count(record):
        return words(record) + int(setting.read_text())

    for extra in (1, 2):
        setting.write_text(str(extra))
        assert open_index(data, lengths={"n": count}).lengths("n").min() == extra


def test_damaged_results_are_worked_out_again(data, cache):
    open_index(data, lengths={"n": words})
    (file,) = cache.rglob("*.npz")
    file.write_bytes(file.read_bytes().replace(bytes(WORDS[10:]), bytes(20)))
    assert open_index(data, lengths={"n": words}).lengths("n").tolist() == WORDS


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda record: record["txt"], ValueError, r"record 0 of .*0\.jsonl with KeyError.*'text', 'ids'"),
        (lambda record: record["text"].split(), ValueError, r"returned \[\] for record 0"),
        (lambda record: 3 - words(record), ValueError, "returned -1 for record 4"),
        (lambda record: float("nan"), ValueError, "finite number"),
        (lambda record: int.from_bytes(os.urandom(4)), ValueError, "make it repeatable"),
        ("os:getcwd", TypeError, "functions of a record"),
    ],
)
def test_bad_functions(data, function, error, message):
    with pytest.raises(error, match=message):
        open_index(data, lengths={"n": function})


def test_the_limit_also_holds_for_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "FIRST_USE_LIMIT", 1)
    own(tmp_path / "own", RECORDS)
    with pytest.raises(ValueError, match=r"--length n=[\w.]*test_lengths:words"):
        open_index(tmp_path / "own", lengths={"n": words})
    build_index(tmp_path / "own", lengths={"n": words})
    for functions in ({"n": words}, None):
        assert open_index(tmp_path / "own", lengths=functions).lengths("n").tolist() == WORDS


def test_a_shared_index_keeps_lengths_and_needs_their_function_to_extend_them(data, tmp_path, measured, cache):
    output = tmp_path / "index"
    build_index(data, output, lengths={"n": words})
    for functions in ({"n": words}, None):
        assert open_index(output, lengths=functions).lengths("n").tolist() == WORDS
    (data / "2.jsonl").unlink()
    assert build_index(output).lengths("n").tolist() == WORDS[:20]
    put(data / "3.jsonl", RECORDS[:2])
    with pytest.raises(ValueError, match="--length n=MODULE:FUNCTION"):
        build_index(output)
    build_index(output, lengths={"n": words})
    assert open_index(output).lengths("n").tolist() == [*WORDS[:20], 0, 1]
    assert measured == ["0.jsonl", "1.jsonl", "2.jsonl", "3.jsonl"] and not list(cache.iterdir())
    assert set(open_index(output, lengths={"n": lambda record: 7}).lengths("n")) == {7}


def test_lengths_can_be_stored_in_an_own_dataset(tmp_path):
    folder = own(tmp_path / "own", RECORDS[:20])
    build_index(folder, folder, lengths={"n": words})
    assert open_index(folder).lengths("n").tolist() == WORDS[:20]
    with ShardWriter(folder, append=True) as writer:
        writer.write_all(RECORDS[20:])
    assert np.isnan(open_index(folder).lengths("n")[20:]).all()
    assert build_index(folder, folder, lengths={"n": words}).lengths("n").tolist() == WORDS


MODULE = """
import functools, re, threading

LIMIT, STOP, PATTERN, LOCK = 10, {"a", "the", "of", "in"}, re.compile("[a-z]+"), threading.Lock()

class Tokenizer:
    def __init__(self):
        self.itself, self.scale = self, 2

    @staticmethod
    def encode(text):
        return [word for word in PATTERN.findall(text) if word not in STOP]

TOKENIZER = Tokenizer()

@functools.cache
def capped(count):
    return capped(count - 1) if count > LIMIT else count

def count(record, extra=0):
    with LOCK:
        return capped(len(TOKENIZER.encode(record["text"]))) + extra
"""


def digest_of(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return function_digest(namespace["count"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("10", "11"),
        ('"of"', '"on"'),
        ("a-z", "a-y"),
        ("self, 2", "self, 3"),
        ("not in", "in"),
        ("- 1", "- 2"),
        ("=0", "=1"),
    ],
)
def test_the_digest_follows_whatever_the_function_refers_to(old, new):
    assert digest_of(MODULE) == digest_of("# a comment\n" + MODULE) != digest_of(MODULE.replace(old, new))


def test_the_digest_follows_partials_closures_and_methods():
    def digests(n):
        functions = functools.partial(max, n), lambda record: n, re.compile("a" * n).findall, np.arange(n).dot
        return [function_digest(function) for function in functions]

    assert digests(1) == digests(1) and not set(digests(1)) & set(digests(2))


def test_the_digest_of_a_tensor_follows_its_values():
    import torch

    tensors = [torch.tensor([value], dtype=torch.bfloat16) for value in (1, 1, 2)]
    first, equal, other = (function_digest(functools.partial(max, tensor)) for tensor in tensors)
    assert first == equal != other


def test_the_digest_follows_a_helper_inside_a_package(tmp_path, monkeypatch):
    put(tmp_path / "my_package" / "text.py", b"CAP = 1\ndef helper(record): return CAP")
    monkeypatch.syspath_prepend(tmp_path)
    program = "import my_package.text\ndef count(record): return my_package.text.helper(record)"
    before = digest_of(program)
    sys.modules["my_package.text"].CAP = 2
    assert digest_of(program) != before


def test_the_digest_is_the_same_in_another_process():
    program = f"{MODULE}\nfrom streambatch.index.digest import function_digest\nprint(function_digest(count))"
    output = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": "5"})
    assert output.decode().strip() == digest_of(MODULE)
