"""Servers that fail, stall, refuse or cut corners."""

import asyncio
import gc
import gzip
import random
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.servers import BUCKET, FaultyProxy, FileServer, eventually

from streambatch import DataError, StorageError
from streambatch.storage import Location
from streambatch.storage.remote import ATTEMPTS, RemoteStore

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    Location(folder / BUCKET / "file").write(DATA)
    with FileServer(folder) as server:
        yield server


@pytest.fixture
def server(shared_server, short_pauses, monkeypatch):
    monkeypatch.setattr("streambatch.storage.system.open_files_limit", lambda: 4096)
    yield shared_server
    shared_server.reset_counters()
    shared_server.script.clear()
    shared_server.failure_rate, shared_server.gate, shared_server.ranges, shared_server.headers = 0, None, True, {}


@pytest.fixture(params=["http", "s3"])
def file(request, server):
    """To an S3 client, a file server is a read-only store whose folders are buckets."""
    if request.param == "http":
        return Location(f"{server.url}/{BUCKET}/file")
    return Location(f"s3://{BUCKET}/file", {"endpoint_url": server.url})


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "reset", "short"])
def test_each_passing_fault_is_retried(file, server, fault):
    for action, expected in [(file.read, DATA), (lambda: file.read(5, 50_000), DATA[5:50_000])]:
        server.script.extend([fault, fault])
        assert action() == expected
    server.script.extend([fault, fault])
    assert file.stat().size == len(DATA)


def test_hundreds_of_requests_get_through_when_a_fifth_fail(file, server):
    server.failure_rate = 0.2
    futures = [file.fetch(start, start + 100) for start in range(300)]
    assert [future.result() for future in futures] == [DATA[start : start + 100] for start in range(300)]
    assert server.faults_injected > 40


def test_a_stalled_request_is_dropped_and_sent_again(file, server, monkeypatch):
    """The test moves the clock, and only during a stall. A short time-out would drop sound requests under load too."""
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", "600")
    loop, dropped, skipped = fsspec.asyn.get_loop(), [], []
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr(RemoteStore, "_pause", lambda _, attempt: dropped.append(attempt) or 0)

    async def minutes_until_dropped(attempt):
        for minutes in range(100):
            await asyncio.sleep(0.01)
            if attempt in dropped:
                return minutes
            skipped.append(60)

    # S3 is read through botocore until one reply has come, so the stalls come twice.
    faults = ["stall", "stall-body", "stall", "stall-body", "trickle"]
    server.script.extend(faults)
    reading = file.fetch()
    for attempt in range(1, len(faults) + 1):
        eventually(lambda attempt=attempt: len(server.requests) == attempt)
        assert asyncio.run_coroutine_threadsafe(minutes_until_dropped(attempt), loop).result() in range(5, 40)
    assert reading.result() == DATA and len(server.requests) == len(faults) + 1
    server.wait_until_idle()


def test_a_block_that_was_fetched_is_freed_without_the_garbage_collector(file):
    file.read()
    gc.disable()
    try:
        block = file.read(1, 999)
        eventually(lambda: sys.getrefcount(block) == 2)
    finally:
        gc.enable()


def test_a_server_that_stays_busy_is_an_error_and_not_a_missing_file(file, server, monkeypatch, caplog):
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", "0.2")
    server.script.extend([503] * 100)
    with pytest.raises(StorageError, match=rf"{file} failed {ATTEMPTS} times"):
        file.stat()
    assert len(server.requests) <= ATTEMPTS
    assert f"{file} keeps failing" in caplog.text


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError), (409, StorageError)],
)
def test_a_refusal_fails_at_once_with_the_url(file, server, status, error):
    server.script.append(status)
    with pytest.raises(error, match=str(file)):
        file.read(0, 10)
    assert len(server.requests) == 1


def test_128_requests_are_in_flight_at_once_on_connections_that_are_kept(file, server, monkeypatch):
    monkeypatch.delenv("STREAMBATCH_TIMEOUT")
    server.gate = threading.Barrier(128, timeout=25)
    for _ in range(2):
        futures = [file.fetch(start, start + 10) for start in range(128)]
        assert [future.result() for future in futures] == [DATA[start : start + 10] for start in range(128)]
    assert len(server.requests) == 256
    assert server.connections <= 128


def test_cancelling_leaves_nothing_running(file, server, monkeypatch):
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", "600")
    server.script.extend(["stall", "stall-body"] * 100)
    futures = [file.fetch(0, 10) for _ in range(200)]
    eventually(lambda: server.in_flight == 128)
    assert all(future.cancel() for future in reversed(futures))
    with pytest.raises(CancelledError):
        futures[0].result()
    eventually(lambda: server.in_flight == 0 and not asyncio.all_tasks(fsspec.asyn.get_loop()))


def test_a_server_that_ignores_ranges_gives_the_right_bytes(file, server):
    server.ranges = False
    assert file.read(70_000, 70_010) == DATA[70_000:70_010]
    assert file.read(99_000) == DATA[99_000:]
    assert file.stat().size == len(DATA)
    with pytest.raises(DataError, match="cut short"):
        file.read(99_000, 100_001)


def test_a_server_that_ignores_ranges_is_not_followed_far_into_a_file(web, tmp_path):
    (tmp_path / "large").write_bytes(bytes(20_000_000))
    web.ranges = False
    with pytest.raises(StorageError, match="ignores Range requests"):
        Location(f"{web.url}/large").read(19_000_000, 19_000_010)
    assert len(web.requests) == 1


def test_a_reply_of_unknown_length(web, tmp_path, short_pauses):
    (tmp_path / "file").write_bytes(DATA)
    web.ranges, web.headers = False, {"Content-Length": None}
    file = Location(f"{web.url}/file")
    assert (file.read(), file.read(5, 9)) == (DATA, DATA[5:9])
    web.script.append("short")
    assert file.read(5, 90_000) == DATA[5:90_000]
    with pytest.raises(StorageError, match="does not tell its size"):
        file.stat()


def test_a_gzip_file_served_with_a_content_encoding_stays_as_stored(file, server):
    packed = gzip.compress(DATA)
    (server.folder / BUCKET / "file.gz").write_bytes(packed)
    server.headers = {"Content-Encoding": "gzip"}
    file = file.parent / "file.gz"
    assert (file.read(), file.read(9, 99), file.stat().size) == (packed, packed[9:99], len(packed))
    assert {headers["Accept-Encoding"] for _, _, headers in server.requests} == {"identity"}


def test_a_scan_reads_ahead_and_a_seek_does_not(web, tmp_path):
    content = DATA * 100
    (tmp_path / "file").write_bytes(content)
    with Location(f"{web.url}/file").open() as stream:
        assert b"".join(iter(lambda: stream.read(5000), b"")) == content
        assert len(web.requests) < 10
        web.reset_counters()
        stream.seek(1000)
        assert stream.read(10) == content[1000:1010]
    assert web.bytes_sent < 100_000


def test_http_credentials_reach_the_server_and_no_error(server):
    host = server.url.removeprefix("http://")
    folder = Location(f"http://ann:hunter2@{host}/{BUCKET}?Signature=a%2Fb%3Dsigned", {"headers": {"X-Key": "opens"}})
    assert (folder / "file").read() == DATA
    _, target, headers = server.requests[0]
    assert target == f"/{BUCKET}/file?Signature=a%2Fb%3Dsigned"
    assert (headers["Authorization"], headers["X-Key"]) == ("Basic YW5uOmh1bnRlcjI=", "opens")
    for status in (400, 403, 404):
        server.script.append(status)
        with pytest.raises(OSError, match=f"http://{host}/{BUCKET}/file") as caught:
            (folder / "file").read()
        report = "".join(traceback.format_exception(caught.value))
        assert not any(secret in report for secret in ("hunter2", "signed", "opens"))


def test_a_listing_of_many_pages_goes_on_from_the_page_that_failed(moto, short_pauses, monkeypatch):
    folder = Location(f"s3://{BUCKET}/pages", moto)
    for number in range(7):
        (folder / str(number)).write(b"")
    with FaultyProxy(moto) as proxy:
        proxy.script.extend([None, 500, None, "short", None, "reset"])
        listing = Location(folder.url, {**proxy.options, "s3_additional_kwargs": {"MaxKeys": 2}}).files()
    assert [file.name for file, _ in listing] == list("0123456")
    assert len(proxy.requests) == 7


def test_an_upload_that_is_refused_halfway_leaves_no_object_and_no_parts(moto, monkeypatch):
    monkeypatch.setattr("streambatch.storage.s3.PART_SIZE", len(DATA))
    with FaultyProxy(moto) as proxy:
        proxy.script.extend([None, None, 403])
        with pytest.raises(PermissionError):
            Location(f"s3://{BUCKET}/halfway/file", proxy.options).write(DATA * 2)
    assert Location(f"s3://{BUCKET}/halfway", moto).files() == []
    # Other tests share the bucket, and their proxies can lose the very requests that start or abort an upload.
    uploads = fsspec.filesystem("s3", **moto).list_multipart_uploads(BUCKET)
    assert "halfway/file" not in [upload["Key"] for upload in uploads]


@pytest.mark.parametrize("options", [{"profile": "no-such-profile"}, {"no_such_option": 1}])
def test_a_bad_s3_option_names_the_file_and_the_remedy(server, options):
    with pytest.raises(StorageError, match=f"s3://{BUCKET}/file.*storage_options"):
        Location(f"s3://{BUCKET}/file", {"endpoint_url": server.url, **options}).read()


def test_writing_to_a_missing_bucket_says_so(moto):
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        Location("s3://no-such-bucket/file", moto).write(b"")


class Unreliable(MemoryFileSystem):
    """A blocking driver whose next reads and listings first run the functions in `script`."""

    protocol = "unreliable"
    script = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))

    def cat_file(self, path, start=None, end=None):
        return self.step(super().cat_file(path, start, end))

    def ls(self, path, detail=True):
        return self.step(super().ls(path, detail))

    def step(self, result):
        return self.script.pop(0)(result) if self.script else result


@pytest.fixture
def unreliable(monkeypatch, short_pauses):
    monkeypatch.setattr(Unreliable, "script", [])
    fsspec.register_implementation("unreliable", Unreliable, clobber=True)
    file = Location("unreliable://folder/inner/file", {"password": "hunter2"})
    file.write(DATA)
    return file


def raising(error, cause=None):
    def step(_):
        raise error from cause

    return step


def test_a_blocking_driver_is_retried_after_a_stall_a_reset_and_a_short_read(unreliable, monkeypatch):
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", "0.2")
    release = threading.Event()
    busy = raising(FileNotFoundError(), TimeoutError())
    Unreliable.script += [lambda _: release.wait(), raising(ConnectionResetError()), lambda data: data[:-1], busy]
    assert unreliable.read(1, 99) == DATA[1:99]
    release.set()


def test_a_blocking_driver_serves_128_requests_at_once(unreliable, monkeypatch):
    monkeypatch.delenv("STREAMBATCH_TIMEOUT")
    gate = threading.Barrier(128, timeout=25)
    Unreliable.script += [lambda data: (gate.wait(), data)[1]] * 128
    futures = [unreliable.fetch(start, start + 1) for start in range(128)]
    assert b"".join(future.result() for future in futures) == DATA[:128]


def test_a_subfolder_that_fails_to_list_is_not_passed_over(unreliable):
    Unreliable.script += [lambda listing: listing, raising(ConnectionResetError())]
    assert [file for file, _ in unreliable.parent.parent.files()] == [unreliable]
    Unreliable.script += [lambda listing: listing, raising(PermissionError())]
    with pytest.raises(PermissionError, match="folder/inner"):
        unreliable.parent.parent.files()


def test_secrets_and_escapes_that_a_driver_quotes_are_left_out(unreliable):
    Unreliable.script.append(raising(RuntimeError("hunter2 is wrong\n\x1b[2J for x://ann:word@host/a?sig=signed")))
    with pytest.raises(StorageError, match=r"RuntimeError: \*\*\* is wrong \\x1b\[2J for x://host/a\)") as caught:
        unreliable.read()
    assert caught.value.__cause__ is caught.value.__context__ is None


def test_python_exits_while_a_blocking_driver_is_stuck():
    program = """
import threading
from fsspec.implementations.memory import MemoryFileSystem
from streambatch.storage import Location

stuck = threading.Event()
MemoryFileSystem.cat_file = lambda *_, **__: (stuck.set(), threading.Event().wait())
Location("memory://file").fetch(0, 1)
stuck.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("fault", ["short", "reset"])
@pytest.mark.parametrize("requests_before", range(4))
def test_an_upload_in_parts_survives_a_lost_reply_to_any_request(moto, monkeypatch, fault, requests_before):
    monkeypatch.setattr("streambatch.storage.s3.PART_SIZE", 5 << 20)
    url, data = f"s3://{BUCKET}/lost/{fault}-{requests_before}", bytes(10 << 20)
    with FaultyProxy(moto) as proxy:
        proxy.script.extend([*[None] * requests_before, fault])
        Location(url, proxy.options).write(data)
    assert Location(url, moto).read() == data
