import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import servers
from support.indexes import open_index
from support.written import ids_in, index_of, read_back, stray_files

import streambatch as sb
from streambatch.storage import Location


def write(url, ids, **options):
    with sb.ShardWriter(url, shard_size=2048, **options) as writer:
        writer.write_all({"id": i} for i in ids)


def test_an_existing_output_is_an_error(tmp_path):
    write(tmp_path / "data", range(3))
    (tmp_path / "notes.txt").write_text("mine")
    for name, words in [("data", "already holds a dataset"), ("", "not empty"), ("notes.txt", "is a file")]:
        with pytest.raises(FileExistsError, match=words):
            sb.ShardWriter(tmp_path / name)
    with pytest.raises(FileExistsError, match="already holds"):
        sb.ShardWriter(tmp_path / "data", part=0)


def test_http_is_refused_as_read_only(tmp_path):
    with servers.FileServer(tmp_path) as server, pytest.raises(sb.StorageError, match="read-only"):
        sb.ShardWriter(server.url)


def test_overwrite_removes_only_its_own_files(tmp_path):
    write(tmp_path, range(5))
    write(tmp_path / "inner", [7])
    (tmp_path / "shard-00000.tar").write_text("mine")
    with sb.ShardWriter(tmp_path, overwrite=True, shard_size=1) as writer:
        writer.write_all([{"id": 8}, {"id": 9}])
        assert ids_in(tmp_path) == [0, 1, 2, 3, 4]
    assert ids_in(tmp_path) == [8, 9] and ids_in(tmp_path / "inner") == [7]
    shutil.rmtree(tmp_path / "inner")
    assert stray_files(tmp_path) == ["shard-00000.tar"]


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_an_exception_commits_nothing(tmp_path, mode):
    write(tmp_path, range(3))
    with pytest.raises(KeyboardInterrupt), sb.ShardWriter(tmp_path, shard_size=1, **{mode: True}) as writer:
        writer.write_all({"id": i} for i in range(4))
        raise KeyboardInterrupt
    assert ids_in(tmp_path) == [0, 1, 2] and not stray_files(tmp_path)
    with pytest.raises(ValueError, match="committed nothing"):
        writer.close()


def test_no_records_are_no_dataset(tmp_path):
    write(tmp_path, [1])
    with pytest.raises(ValueError, match="no records"):
        write(tmp_path, [], overwrite=True)
    write(tmp_path, [], append=True)
    assert ids_in(tmp_path) == [1] and not stray_files(tmp_path)


def test_a_full_disk_ends_the_writer(tmp_path):
    script = """if True:
        import os, resource, signal, sys, streambatch as sb
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with sb.ShardWriter(sys.argv[1]) as writer:
            try:
                writer.write_all({"x": os.urandom(100_000)} for _ in range(200))
            except OSError:
                print("caught")
    """
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert run.stdout == "caught\n" and "has failed and committed nothing" in run.stderr
    assert not os.listdir(tmp_path)


def test_append(tmp_path):
    write(tmp_path, [0, 1, 2], append=True)
    with sb.ShardWriter(tmp_path, append=True, compression=None) as writer:
        with pytest.raises(ValueError, match="earlier records have int64"):
            writer.write({"id": "3"})
        writer.write({"id": 3.5})
    assert read_back(tmp_path, keys=True)[2:] == [
        {"__key__": "000000002", "id": 2},
        {"__key__": "000000003", "id": 3.5},
    ]
    assert index_of(tmp_path).values("id").tolist() == [0, 1, 2, 3.5] and not stray_files(tmp_path)


def test_the_later_of_two_writers_gives_way(tmp_path):
    first, second = sb.ShardWriter(tmp_path), sb.ShardWriter(tmp_path)
    first.write({"id": 1})
    second.write({"id": 2})
    first.close()
    with pytest.raises(FileExistsError, match="another writer"):
        second.close()
    assert ids_in(tmp_path) == [1] and not stray_files(tmp_path)


def test_a_shard_that_has_gone_is_not_committed(tmp_path):
    write(tmp_path, [1])
    before = set(tmp_path.iterdir())
    with pytest.raises(sb.DataError, match="have gone"), sb.ShardWriter(tmp_path, append=True) as writer:
        writer.write({"id": 2})
        writer.end_shard()
        (set(tmp_path.iterdir()) - before).pop().unlink()
    assert ids_in(tmp_path) == [1]


def test_the_fingerprint_follows_the_records_alone(tmp_path):
    for name, ids in {"a": [1, 2, 3], "b": [1, 2, 3], "c": [2, 1, 3]}.items():
        write(tmp_path / name, ids)
    (tmp_path / "b").rename(tmp_path / "moved")
    a, moved, c = (index_of(tmp_path / name).fingerprint for name in ("a", "moved", "c"))
    assert a == moved != c and ids_in(tmp_path / "moved") == [1, 2, 3]


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    return (
        (str(tmp_path), {})
        if request.param == "local"
        else (f"s3://{servers.BUCKET}/{tmp_path.name}", request.getfixturevalue("moto"))
    )


def test_parts_and_appending_on_any_store(place):
    url, options = place
    for count, append in [(3, True), (6, "again")]:
        assert sb.write_parallel(url, lambda i: [{"id": i}], range(3), append=append, storage_options=options) == count
    assert ids_in(url, options) == [0, 1, 2] * 2 and not stray_files(url, options)


@pytest.fixture(scope="module")
def killed():
    """Runs a writer that gets SIGKILL at its n-th step, and says whether it did."""
    command = [sys.executable, Path(__file__).with_name("dying_writer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(*job):
            print(repr(job), file=process.stdin, flush=True)
            code = int(process.stdout.readline())
            assert code in (0, -signal.SIGKILL)
            return code != 0

        yield run


@pytest.mark.parametrize(
    ("place", "mode"),
    [("local", None), ("local", "overwrite"), ("local", "append"), ("s3", "append")],
    indirect=["place"],
)
def test_a_kill_at_any_step_leaves_the_old_dataset_or_the_new(place, killed, mode):
    root, options = place
    settings = {"storage_options": options, **({mode: True} if mode else {})}
    old, new = [1] if mode else None, ([1] if mode == "append" else []) + [10, 11, 12]
    outcomes = []
    for step in range(0, 99, 2 if options else 1):
        url = f"{root}/{step}"
        if mode:
            write(url, old, storage_options=options)
        if not killed(url, settings, step):
            break
        try:
            open_index(url, storage_options=options)
            outcomes.append(ids_in(url, options))
        except (sb.DataError, FileNotFoundError) as error:
            has_shards = any(".tar" in file.name for file, _ in Location(url, options).files())
            assert not has_shards or "unfinished" in str(error)
            outcomes.append(None)
        if mode == "append":  # The job is run again.
            with suppress(FileExistsError):
                write(url, [10, 11, 12], **settings)
            assert ids_in(url, options) == new
        write(url, [20], **settings | ({"overwrite": True} if outcomes[-1] and not mode else {}))
        assert ids_in(url, options)[-1] == 20 and not stray_files(url, options)
    assert outcomes.count(old) >= 3 and outcomes == [old] * outcomes.count(old) + [new] * outcomes.count(new)
    assert ids_in(url, options) == new and not stray_files(url, options)
