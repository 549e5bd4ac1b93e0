import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import pytest
from support import writing_tasks as tasks
from support.written import ids_in, index_of, read_back, stray_files

import streambatch as sb
from streambatch.index.digest import strict_digest as digest

EXPECTED = [record["id"] for item in range(5) for record in tasks.ids(item)]


def write_part(folder, part, records, **options):
    with sb.ShardWriter(folder, part=part, shard_size=2048, **options) as writer:
        writer.write_all(records)


def test_parts_are_committed_in_the_order_given(tmp_path):
    for part in (3, "b", 0):
        write_part(tmp_path, part, tasks.ids(2 if part == "b" else part))
    with pytest.raises(sb.DataError, match=r"part 'c' .* not finished"):
        sb.commit(tmp_path, [3, "c"])
    with pytest.raises(ValueError, match="more than once"):
        sb.commit(tmp_path, [3, "00003"])
    assert sb.commit(tmp_path, [3, 0]) == 3
    assert sb.commit(tmp_path, ["b"], append=True) == 5
    assert ids_in(tmp_path) == [30, 31, 32, 20, 21] and not stray_files(tmp_path)


def test_a_part_written_twice_at_once_counts_once(tmp_path):
    first, second, late = (sb.ShardWriter(tmp_path, part=0, shard_size=1) for _ in range(3))
    for record in tasks.ids(3):
        first.write(record)
        second.write(record)
    second.close()
    first.close()
    sb.commit(tmp_path, [0])
    assert not stray_files(tmp_path)
    with late:
        late.write_all(tasks.ids(3))
    assert ids_in(tmp_path) == [30, 31, 32]


def test_a_commit_that_is_repeated_after_a_crash_appends_once(tmp_path):
    write_part(tmp_path, 0, tasks.ids(1))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    sb.commit(tmp_path, [0], append=True)
    for file, data in before.items():
        file.write_bytes(data)
    assert sb.commit(tmp_path, [0], append=True) == 1
    with pytest.raises(sb.DataError, match="the dataset already has"):
        sb.commit(tmp_path, [0], append=True)


@pytest.mark.parametrize(
    ("record", "words"),
    [({"a": "x", "b": 1}, "'a' is .* text"), ({"b": 1, "a": 1}, "same order"), ({"a": 1, "b": 2**60}, "'b' is")],
)
def test_parts_that_disagree(tmp_path, record, words):
    write_part(tmp_path, 0, [{"a": 1, "b": 0.5}])
    write_part(tmp_path, 1, [record])
    with pytest.raises(ValueError, match=f"part '00001'.*{words}"):
        sb.commit(tmp_path, range(2))
    write_part(tmp_path, 1, [{"a": None, "b": 2}])
    sb.commit(tmp_path, range(2))
    assert read_back(tmp_path) == [{"a": 1, "b": 0.5}, {"a": None, "b": 2.0}]


def test_the_executor_makes_no_difference(tmp_path):
    assert sb.write_parallel(tmp_path / "here", tasks.ids, range(5)) == len(EXPECTED)
    with ThreadPoolExecutor(3) as pool:
        sb.write_parallel(tmp_path / "threads", tasks.ids, range(5), executor=pool)
    assert ids_in(tmp_path / "threads") == EXPECTED and not stray_files(tmp_path / "threads")
    assert index_of(tmp_path / "here").fingerprint == index_of(tmp_path / "threads").fingerprint


@pytest.mark.parametrize("change", [None, "file", "argument", "input", "setting", "version", "lost shard"])
def test_a_rerun_skips_finished_parts_unless_something_changed(tmp_path, capsys, change):
    def numbers(file, scale):
        print(file.stem, end="")
        return [{"id": int(file.read_text()) * scale}]

    a, b, c = files = [tmp_path / f"{name}.txt" for name in "abc"]
    for file, text in zip(files, ("1", "oops", "3"), strict=True):
        file.write_text(text)
    with pytest.raises(ValueError, match="oops"):
        sb.write_parallel(tmp_path / "out", partial(numbers, scale=1), [a, b])
    b.write_text("2")
    if change == "file":
        a.write_text("10")
    if change == "lost shard":
        next(tmp_path.glob("out/*.zst")).unlink()
    inputs, scale = [c if change == "input" else a, b], 5 if change == "argument" else 1
    options = {"setting": {"compression": None}, "version": {"version": "2"}}.get(change, {})
    capsys.readouterr()
    sb.write_parallel(tmp_path / "out", partial(numbers, scale=scale), inputs, **options)
    assert capsys.readouterr().out == ("b" if change is None else inputs[0].stem + "b")
    assert ids_in(tmp_path / "out") == [int(file.read_text()) * scale for file in inputs]
    assert not stray_files(tmp_path / "out")


def test_an_edited_program_has_another_digest():
    source = """
import functools
LIMIT = 5
class Cutter:
    @staticmethod
    def cut(text): return text[:LIMIT]
@functools.cache
def helper(text, depth=0): return helper(text, 1) if not depth else Cutter.cut(text) in {"a", "b"}
def task(item): return [helper(part) for part in item]
"""

    def digest_of(text):
        names = {"__name__": "__main__"}
        exec(text, names)
        return digest(names["task"])

    assert digest_of(source) == digest_of("# a comment\n" + source)
    edits = [("5", "6"), ("[:LIMIT]", "[LIMIT:]"), ("depth=0", "depth=2"), ('"b"', '"c"'), ("in item", "in item[1:]")]
    assert len({digest_of(source), *(digest_of(source.replace(*edit)) for edit in edits)}) == len(edits) + 1
    lock = threading.Lock()
    assert digest(lock) != digest(lock)


def test_a_killed_process_costs_only_a_rerun(tmp_path):
    def run():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            task = partial(tasks.die_once, folder=tmp_path)
            sb.write_parallel(tmp_path / "out", task, range(5), executor=pool, shard_size=1)

    with pytest.raises(BrokenProcessPool):
        run()
    finished = {file.name for file in tmp_path.glob("out/streambatch-00002-*")}
    with pytest.raises(sb.DataError, match="unfinished"):
        sb.Records(tmp_path / "out")
    run()
    assert ids_in(tmp_path / "out") == EXPECTED and not stray_files(tmp_path / "out")
    assert finished and finished < set(index_of(tmp_path / "out").shards.names)


def test_dask_with_a_killed_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        write = partial(sb.write_parallel, inputs=range(5), executor=client.get_executor(), shard_size=1)
        write(tmp_path / "killed", partial(tasks.die_once, folder=tmp_path))

        (tmp_path / "fail").mkdir()
        with pytest.raises(RuntimeError, match="not yet"):
            write(tmp_path / "failed", partial(tasks.fail_while_marked, folder=tmp_path))
        (tmp_path / "fail").rmdir()
        write(tmp_path / "failed", partial(tasks.fail_while_marked, folder=tmp_path))
    assert (tmp_path / "died").exists() and not stray_files(tmp_path / "killed")
    assert ids_in(tmp_path / "killed") == ids_in(tmp_path / "failed") == EXPECTED
