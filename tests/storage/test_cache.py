import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from streambatch.core.checksum import checksum
from streambatch.storage import BlockCache

SIZE = 8192
FORK = multiprocessing.get_context("fork")


def block(number):
    return random.Random(number).randbytes(SIZE)


def put(cache, numbers):
    for number in numbers:
        cache.put(checksum(block(number)), block(number))


def held(cache, numbers):
    found = {number: cache.get(checksum(block(number)), SIZE) for number in numbers}
    assert all(data in (None, block(number)) for number, data in found.items())
    return [number for number, data in found.items() if data]


def entries(cache):
    return list(cache.folder.glob("??/*.block"))


def test_what_users_may_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert BlockCache.of(None) is BlockCache.of(False) is None
    assert BlockCache.of(True) == BlockCache.of(tmp_path / "streambatch")
    assert BlockCache.of(str(tmp_path)).limit == 20 * 10**9
    cache = BlockCache.of((tmp_path, "1MiB"))
    assert cache.limit == 1 << 20
    assert BlockCache.of(cache) == pickle.loads(pickle.dumps(cache)) == cache
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("value", "words"),
    [(5, "a folder"), ("50GB", "without a folder"), ("s3://bucket", "on this machine"), (("a", 0), "at least 1")],
)
def test_mistakes_are_explained(value, words):
    with pytest.raises((TypeError, ValueError), match=words):
        BlockCache.of(value)


def test_blocks_that_just_fit_all_stay_and_are_private(tmp_path):
    cache = BlockCache.of((tmp_path, 20 * SIZE))
    put(cache, [*range(20), *range(20)])
    assert held(cache, range(21)) == list(range(20))
    assert cache.folder.stat().st_mode & 0o077 == 0


def test_the_least_recently_used_leave_first(tmp_path):
    cache = BlockCache.of((tmp_path, 20 * SIZE))
    put(cache, range(20))
    for path in entries(cache):
        os.utime(path, (1, 1))
    assert held(cache, range(5))
    put(cache, range(20, 30))
    assert set(held(cache, range(30))) >= {*range(5), *range(20, 30)}
    assert len(entries(cache)) <= 20


def test_the_folder_is_seldom_scanned(tmp_path, monkeypatch):
    cache, scans, scan = BlockCache.of((tmp_path, 200 * SIZE)), [], BlockCache._entries
    monkeypatch.setattr(BlockCache, "_entries", lambda self: scans.append(1) or scan(self))
    put(cache, range(400))
    assert len(scans) <= 12


def test_a_block_above_the_limit_pushes_nothing_out(tmp_path):
    cache = BlockCache.of((tmp_path, SIZE))
    put(cache, [0])
    cache.put(checksum(block(1) * 2), block(1) * 2)
    assert held(cache, [0]) == [0]


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"", lambda data: bytes(len(data))])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    cache = BlockCache.of(tmp_path)
    put(cache, [0])
    (path,) = entries(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert held(cache, [0]) == []
    put(cache, [0])
    assert held(cache, [0]) == [0]


@pytest.mark.parametrize("wipe", [lambda folder: (folder / "tally").unlink(), shutil.rmtree])
def test_the_limit_holds_after_someone_has_tidied_up(tmp_path, wipe):
    cache = BlockCache.of((tmp_path, 20 * SIZE))
    put(cache, range(20))
    wipe(cache.folder)
    put(cache, range(20, 35))
    assert 15 <= len(entries(cache)) <= 20


def test_only_its_own_files_are_deleted(tmp_path):
    cache = BlockCache.of((tmp_path, 2 * SIZE))
    put(cache, [0])
    others = [tmp_path / "thesis.txt", cache.folder / "notes", entries(cache)[0].with_name("mine.block")]
    for path in others:
        path.write_bytes(bytes(10 * SIZE))
    put(cache, range(10))
    assert all(path.exists() for path in others)


def churn(cache, seed):
    numbers = random.Random(seed).choices(range(300), k=300)
    for number in numbers:
        if not held(cache, [number]):
            put(cache, [number])


def test_processes_share_one_limit(tmp_path):
    cache = BlockCache.of((tmp_path, 50 * SIZE))
    with ProcessPoolExecutor(4, FORK) as pool:
        list(pool.map(churn, [cache] * 4, range(4)))
    assert 25 <= len(held(cache, range(300))) == len(entries(cache)) <= 50 + 4


def die_while_evicting(cache):
    Path.glob = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    put(cache, range(100, 200))


def test_a_kill_while_evicting_blocks_nobody(tmp_path):
    cache = BlockCache.of((tmp_path, 10 * SIZE))
    put(cache, range(10))
    process = FORK.Process(target=die_while_evicting, args=(cache,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    put(cache, range(10, 15))
    assert held(cache, range(10, 15)) == list(range(10, 15))


def put_on_a_full_disk(cache):
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
    put(cache, [0, 1])


def test_a_full_disk_is_no_error_and_leaves_nothing(tmp_path):
    cache = BlockCache.of(tmp_path)
    with ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(put_on_a_full_disk, cache).result()
    assert entries(cache) == []


def test_a_folder_that_cannot_be_made_is_logged_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = BlockCache.of(tmp_path / "file")
    put(cache, range(3))
    assert held(cache, range(3)) == []
    assert caplog.text.count("cannot add to the cache") == 1


def test_named_entries_are_checked_and_count_towards_the_limit(tmp_path):
    cache = BlockCache.of((tmp_path, 10 * SIZE))
    cache.put_named("empty", b"")
    assert (cache.get_named("empty"), cache.get_named("other")) == (b"", None)
    for number in range(30):
        cache.put_named(f"file {number}", block(number))
    assert cache.get_named("file 29") == block(29)
    assert sum(path.stat().st_size for path in entries(cache)) <= 10 * SIZE
    for path in entries(cache):
        path.write_bytes(path.read_bytes()[:-1])
    assert cache.get_named("file 29") is None
