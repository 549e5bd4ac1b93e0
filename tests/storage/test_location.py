import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from support.servers import BUCKET

from streambatch import StorageError
from streambatch.storage import Location


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:hunter2@host:8443/a/b.tar?X-Amz-Signature=abc#part", "https://host:8443/a/b.tar"),
        ("https://token@host/a", "https://host/a"),
        ("https://host:8443/a@b", "https://host:8443/a@b"),
        ("https://[::1]:8443/a@b", "https://[::1]:8443/a@b"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://bucket/a"),
        ("sftp://ann:p@ss@host/a", "sftp://host/a"),
        ("az://container/a?sv=2024&sig=abc", "az://container/a"),
        ("s3://bucket/shard-?.tar", "s3://bucket/shard-?.tar"),
        ("abfs://container@account.example/a", "abfs://container@account.example/a"),
        ("hf://datasets/owner/name@v1/a", "hf://datasets/owner/name@v1/a"),
        ("/data/\x1b[2Jname\n", "/data/\\x1b[2Jname\\n"),
    ],
)
def test_is_shown_without_credentials_or_escapes(url, shown):
    location = Location(url, {"secret": "hunter2"})
    assert (location.url, str(location), repr(location)) == (url, shown, f"Location({shown!r})")


def test_children_keep_the_query_and_the_options():
    child = Location("https://host/data/?sig=abc", {"headers": {"a": "b"}}) / "index/a b.bin"
    assert (child.url, child.name) == ("https://host/data/index/a%20b.bin?sig=abc", "a b.bin")
    assert child.parent.parent == Location("https://host/data?sig=abc", {"headers": {"a": "b"}})
    assert child != Location(child.url)
    assert len({child, pickle.loads(pickle.dumps(child))}) == 1
    assert (Location("/") / "a").url == "/a"


@pytest.mark.parametrize("name", ["../other", "a/../../other", "/etc/hosts", ""])
def test_a_child_cannot_lie_outside(name):
    with pytest.raises(ValueError, match="inside"):
        Location("s3://bucket/data") / name


def test_local_paths_are_absolute_however_they_are_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = ["a b::c", "./a b::c/", "~/a b::c", Path("a b::c"), (tmp_path / "a b::c").as_uri()]
    assert {Location(path).url for path in spellings} == {str(tmp_path / "a b::c")}
    assert Location("a").is_local and not Location("memory://a").is_local


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: Location(""), ValueError, "empty"),
        (lambda: Location(7), TypeError, "path or a URL"),
        (lambda: Location("a", "anon"), TypeError, "must be a dict"),
        (lambda: Location(Path("s3://bucket/a")), ValueError, "as str"),
        (lambda: Location("a").read(5, 4), ValueError, "not a range"),
        (lambda: Location("a").read(-1), ValueError, "not a range"),
        (lambda: Location("a**.tar").glob(), ValueError, "stand alone"),
        (lambda: Location("memry://a").read(), ValueError, "did you mean 'memory'"),
    ],
)
def test_mistakes_are_explained(action, error, words):
    with pytest.raises(error, match=words):
        action()


def test_a_login_in_an_s3_url_points_to_storage_options(web):
    with pytest.raises(StorageError, match="storage_options") as caught:
        Location("s3://KEY:se/cret@bucket/a", {"endpoint_url": web.url}).read()
    assert "cret@" not in str(caught.value) and not web.requests


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_time_out_is_explained(monkeypatch, value):
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", value)
    with pytest.raises(ValueError, match="STREAMBATCH_TIMEOUT"):
        Location("memory://a").read()


def test_a_missing_driver_names_its_extra_and_local_files_need_none():
    program = """
import sys
from streambatch.storage import Location

Location(sys.executable).read(0, 1)
assert "fsspec" not in sys.modules
sys.modules.update(dict.fromkeys(["s3fs", "gcsfs", "adlfs", "huggingface_hub", "aiohttp"]))
for scheme in ("s3", "gs", "az", "hf", "http"):
    try:
        Location(f"{scheme}://127.0.0.1/file")._store()
    except ImportError as error:
        print(str(error).partition(".[")[2].partition("]")[0])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["s3", "gcs", "azure", "hf", "http"], done.stderr


def test_listings_follow_links_but_not_round_a_loop(tmp_path):
    (Location(tmp_path) / "elsewhere/file").write(b"data")
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "file").symlink_to(tmp_path / "elsewhere/file")
    (folder / "folder").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    listing = [(file.url, stat.size) for file, stat in Location(folder).files()]
    assert listing == [(str(folder / "file"), 4), (str(folder / "folder/file"), 4)]
    (folder / "gone.tar").symlink_to(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.tar is a link"):
        Location(folder).files()


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StorageError, match="pipe or a device"):
        Location(tmp_path / "pipe").read()


def test_a_kill_while_writing_leaves_the_old_file(tmp_path):
    file = Location(tmp_path / "file")
    file.write(b"old")
    program = f"""
import os
from streambatch.storage import Location

with Location({file.url!r}).create() as stream:
    stream.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert file.read() == b"old"


def test_uploading_holds_a_few_parts_and_not_the_file(moto, monkeypatch):
    monkeypatch.setattr("streambatch.storage.s3.PART_SIZE", 5 << 20)
    monkeypatch.setattr("streambatch.storage.s3._PARTS_AT_ONCE", 1)
    file, chunk = Location(f"s3://{BUCKET}/bounded", moto), bytes(1 << 20)
    file.write(chunk)
    tracemalloc.start()
    try:
        with file.create() as stream:
            for _ in range(40):
                stream.write(chunk)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert file.stat().size == 40 << 20
    assert peak < 30 << 20
