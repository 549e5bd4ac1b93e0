"""The budget of open files, and the ways of reading and locking on systems that lack some calls."""

import errno
import gzip
import json
import multiprocessing
import os
import random
import resource
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from support.servers import BUCKET, FileServer

import streambatch as sb
from streambatch.storage import BlockCache, Location, cache_folder, is_storage_failure, taking_turns

DATA = random.Random(0).randbytes(5000)


def in_a_fork(function, *arguments):
    """A child may lower its limit, and its sockets are counted apart from those of the servers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def open_now():
    return len(os.listdir("/dev/fd"))


def limit_to_256():
    """Earlier tests have left descriptors in this process, so those are allowed on top."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256 + open_now(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def epoch_of_a_mixture(folders):
    limit_to_256()
    stream = sb.BatchStream(sb.mix([sb.Records(folder) for folder in folders]), 20)
    numbers, before = [], open_now()
    for batch in stream:
        numbers += batch["id"].tolist()
        assert open_now() - before <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8 + 8  # The rest is the user's.
    return sorted(numbers)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_many_sources_fit_256_descriptors(tmp_path, pack):
    for number in range(30):
        (tmp_path / f"{number:03}.jsonl").write_bytes(pack(json.dumps({"id": number}).encode()))
    assert in_a_fork(epoch_of_a_mixture, [tmp_path] * 12) == sorted([*range(30)] * 12)


def read_on_threads(paths):
    limit_to_256()
    before = open_now()
    files = [Location(path).local_file() for path in paths]
    streams = [Location(path).open() for path in paths]

    assert [int(file.read(0, 3)) for file in files[:200]] == list(range(200))
    held = open_now() - before

    def read(seed):
        for number in random.Random(seed).choices(range(len(files)), k=1000):
            assert files[number].read(0, 3) == b"%03d" % number

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(4)))
    assert [int(stream.read()) for stream in streams] == list(range(len(paths)))
    files.clear()
    streams.clear()
    return held, open_now() - before


def test_any_number_of_files_can_be_held_and_read_by_threads_and_dropping_them_closes_them(tmp_path):
    paths = [tmp_path / str(number) for number in range(400)]
    for number, path in enumerate(paths):
        path.write_bytes(b"%03d" % number)
    held, left = in_a_fork(read_on_threads, paths)
    assert 0 < held <= 128 and left <= 0


def fetch_from_each(files):
    limit_to_256()
    before, most = open_now(), 0
    for file in files:
        futures = [file.fetch(start, start + 1) for start in range(40)]
        assert b"".join(future.result() for future in futures) == DATA[:40]
        most = max(most, open_now() - before)
    return most, resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_idle_connections_to_many_servers_stay_within_the_budget(tmp_path, scheme):
    Location(tmp_path / BUCKET / "file").write(DATA)
    with ExitStack() as stack:
        urls = [stack.enter_context(FileServer(tmp_path, latency=0.05)).url for _ in range(4)]
        files = [
            Location(f"{url}/{BUCKET}/file")
            if scheme == "http"
            else Location(f"s3://{BUCKET}/file", {"endpoint_url": url})
            for url in urls
        ]
        most, limit = in_a_fork(fetch_from_each, files)
    assert most <= limit // 4 + 8


def read_without_descriptors(local, other):
    other.read()  # Drivers are loaded while that is still possible.
    time.sleep(0.1)  # Its connection closes.
    limit_to_256()
    kept = local.local_file()
    kept.read(0, 1)
    for file in (local, other):
        with suppress(OSError):
            while True:
                os.open(os.devnull, os.O_RDONLY)
        try:
            assert file.read() == DATA
        except sb.StorageError as error:
            return file, str(error)


@pytest.mark.parametrize("scheme", ["file", "http", "s3"])
def test_idle_files_make_way_and_then_running_out_names_the_remedy(tmp_path, web, short_pauses, scheme):
    local = Location(tmp_path / BUCKET / "file")
    local.write(DATA)
    Location(tmp_path / BUCKET / "other").write(DATA)
    folder = {"file": local.parent, "http": Location(f"{web.url}/{BUCKET}")}.get(scheme)
    other = (folder or Location(f"s3://{BUCKET}", {"endpoint_url": web.url})) / "other"
    web.headers = {"Connection": "close"}
    failed, message = in_a_fork(read_without_descriptors, local, other)
    assert failed == other and "ulimit -n" in message


def test_a_failure_of_storage_is_told_from_damage():
    failures = [OSError(errno.EIO, "I/O"), sb.StorageError("busy"), PermissionError("403"), FileNotFoundError("gone")]
    assert all(map(is_storage_failure, failures))
    assert not any(map(is_storage_failure, [OSError("Invalid data stream"), sb.DataError("cut"), EOFError()]))


@pytest.mark.parametrize("missing", [["preadv"], ["preadv", "pread", "O_DIRECTORY"]])
def test_a_dataset_is_written_and_read_without_the_calls_of_unix(tmp_path, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name)
    monkeypatch.setitem(sys.modules, "resource", None)
    values = [random.Random(number).randbytes(300_000 if number < 3 else 10) for number in range(40)]
    with sb.ShardWriter(tmp_path, shard_size="1MB", block_size=4000) as writer:
        writer.write_all({"id": number, "value": value} for number, value in enumerate(values))
    batches = sb.BatchStream(tmp_path, 4)
    assert dict(pair for b in batches for pair in zip(b["id"].tolist(), b["value"], strict=True)) == dict(
        enumerate(values)
    )
    file, parts = Location(tmp_path / "file"), [memoryview(bytearray(size)) for size in (3, 5, 9)]
    file.write(DATA)
    assert file.local_file().scatter(parts, len(DATA) - 10) == 10 and b"".join(parts) == DATA[-10:] + bytes(7)


def test_an_upload_works_without_nameless_files(moto, monkeypatch):
    monkeypatch.setattr("streambatch.storage.system._OWN_DESCRIPTORS", "/no/such/folder")
    file = Location(f"s3://{BUCKET}/portable", moto)
    file.write(DATA)
    assert file.read() == DATA


def test_the_cache_folder_is_the_same_on_every_system(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "chosen"))
    assert cache_folder("index", "a") == tmp_path / "chosen/streambatch/index/a"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache/streambatch"
    assert not os.listdir(tmp_path)


def test_those_who_take_turns_wait_for_each_other(tmp_path):
    entered = threading.Event()

    def enter():
        with taking_turns(tmp_path / "new"):
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with taking_turns(tmp_path / "new"):
            pool.submit(enter)
            assert not entered.wait(0.2)
        assert entered.wait(20)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_mount_without_locks_blocks_nobody_and_keeps_the_limit_of_the_cache(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    cache = BlockCache.of((tmp_path, 50_000))
    with taking_turns(cache.folder), taking_turns(cache.folder):
        for number in range(30):
            cache.put_named(str(number), DATA)
    assert cache.get_named("29") == DATA
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.block")) <= 50_000
