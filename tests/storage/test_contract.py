"""What every store must do, run on each kind that can be reached without leaving this machine."""

import io
import multiprocessing
import pickle
import random
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cloud_mocks import REPOSITORY, AzureServer, GoogleServer, HubServer
from support.servers import BUCKET, FaultyProxy, FileServer

from streambatch import DataError, StorageError
from streambatch.storage import Location

DATA = random.Random(0).randbytes(300_000)
WRITABLE = ["local", "memory", "moto", "faulty-moto", "seaweed", "faulty-seaweed", "azure"]
LISTABLE = [*WRITABLE, "hub", "google"]
ALL = [*LISTABLE, "http", "faulty-http"]


class Place(NamedTuple):
    """A folder on the store under test, and the same folder by a way that can write."""

    folder: Location
    back_door: Location

    def put(self, name, data=DATA):
        (self.back_door / name).write(data)
        return self.folder / name


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    kind, disk = request.param.removeprefix("faulty-"), tmp_path_factory.mktemp("store")
    faults = {"failure_rate": 0.2} if kind != request.param else {}
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if faults:
            patch.setenv("STREAMBATCH_TIMEOUT", "3")
        if kind == "local":
            yield Place(Location(disk), Location(disk))
        elif kind == "memory":
            yield Place(Location("memory://contract"), Location("memory://contract"))
        elif kind == "http":
            yield Place(Location(stack.enter_context(FileServer(disk, **faults)).url), Location(disk))
        elif kind == "hub":
            server = stack.enter_context(HubServer(disk))
            yield Place(Location(f"hf://{REPOSITORY}", server.options), Location(disk))
        elif kind == "google":
            pytest.importorskip("gcsfs")
            server = stack.enter_context(GoogleServer(disk))
            patch.setenv("STORAGE_EMULATOR_HOST", server.url)
            yield Place(Location(f"gs://{BUCKET}", server.options), Location(disk))
        elif kind == "azure":
            pytest.importorskip("adlfs")
            yield Place(Location(f"az://{BUCKET}", stack.enter_context(AzureServer(disk)).options), Location(disk))
        else:
            options = request.getfixturevalue(kind)
            through = stack.enter_context(FaultyProxy(options, **faults)).options if faults else options
            yield Place(Location(f"s3://{BUCKET}", through), Location(f"s3://{BUCKET}", options))


@pytest.fixture
def place(root):
    name = uuid.uuid4().hex
    return Place(root.folder / name, root.back_door / name)


def names(listing, folder):
    return [location.url.removeprefix(f"{folder.url}/") for location, _ in listing]


@pytest.mark.parametrize("root", ALL, indirect=True)
class TestReading:
    def test_ranges_are_exact(self, place):
        file, size = place.put("file"), len(DATA)
        for start, end in [(None, None), (0, 1), (None, 7), (5, 5), (1000, 200_001), (size - 1, size), (70, None)]:
            assert file.read(start, end) == DATA[start:end]
        assert file.read(size) == b""

    def test_reads_into_an_array(self, place):
        out = np.zeros(1000, np.int32)
        place.put("file").read_into(memoryview(out), 13)
        assert out.tobytes() == DATA[13:4013]

    def test_fetches_many_ranges_at_once(self, place):
        file, starts = place.put("file"), range(0, 290_000, 10_000)
        futures = [file.fetch(start, start + 999) for start in starts]
        assert [future.result() for future in futures] == [DATA[start : start + 999] for start in starts]

    def test_a_range_past_the_end_is_a_cut_file(self, place):
        file, size = place.put("file"), len(DATA)
        for start, end in [(size - 5, size + 1), (size, size + 9), (size + 1, None), (0, 1 << 40)]:
            with pytest.raises(DataError, match="cut short") as caught:
                file.read(start, end)
            assert str(file) in str(caught.value)
        with pytest.raises(DataError):
            file.read_into(memoryview(bytearray(10)), size - 5)
        assert isinstance(file.fetch(size - 5, size + 1).exception(), DataError)

    def test_an_empty_file(self, place):
        file = place.put("empty", b"")
        with file.open() as stream:
            assert (file.read(), file.stat().size, stream.read()) == (b"", 0, b"")

    def test_what_is_missing_or_a_folder_is_not_found(self, place):
        place.put("folder/file")
        for file in (place.folder / "missing", place.folder / "folder/file/inside", place.folder / "folder"):
            for action in (file.read, file.stat, file.open):
                with pytest.raises(FileNotFoundError, match=file.name):
                    action()
        assert isinstance((place.folder / "missing").fetch(0, 5).exception(), FileNotFoundError)

    def test_odd_names(self, place):
        for name in ("a b+c%20.tar", "é::d&e=f"):
            file = place.put(name, name.encode())
            assert (file.name, file.read()) == (name, name.encode())
            assert Location(file.url, file.storage_options).read() == name.encode()

    def test_a_replaced_file_is_seen(self, place):
        file = place.put("file", b"first")
        before = file.stat()
        assert (file.read(), file.stat()) == (b"first", before)
        place.put("file", b"the second")
        assert (file.read(), file.stat().size) == (b"the second", 10)
        assert file.stat().stamp != before.stamp

    def test_an_open_file_seeks(self, place):
        with place.put("file").open() as stream:
            assert stream.read(10) == DATA[:10]
            assert stream.read(150_000) == DATA[10:150_010]
            assert stream.seek(-7, io.SEEK_END) == len(DATA) - 7
            assert stream.read(100) == DATA[-7:]
            stream.seek(3)
            assert (stream.read(), stream.tell()) == (DATA[3:], len(DATA))

    def test_pyarrow_reads_an_open_file(self, place):
        table, buffer = pa.table({"number": np.arange(20_000)}), io.BytesIO()
        pq.write_table(table, buffer, row_group_size=5000)
        with place.put("file.parquet", buffer.getvalue()).open() as stream:
            assert pq.ParquetFile(stream).read() == table

    def test_works_in_a_fork_and_still_in_the_parent(self, place):
        file = place.put("file")
        assert file.read(0, 9) == pickle.loads(pickle.dumps(file)).read(0, 9) == DATA[:9]
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            assert pool.submit(file.read, 9, 99).result() == DATA[9:99]
        assert file.read(99, 999) == DATA[99:999]


@pytest.mark.parametrize("root", LISTABLE, indirect=True)
class TestListing:
    def test_lists_everything_below_in_order_and_afresh(self, place):
        folder = place.folder / "data"
        assert folder.files() == []
        for name in ("data/b", "data/a/z/deep", "data/.hidden", "data-other/c"):
            place.put(name, name.encode())
        assert names(folder.files(), folder) == [".hidden", "a/z/deep", "b"]
        place.put("data/c", b"new")
        (place.back_door / "data/b").remove()
        assert names(folder.files(), folder) == [".hidden", "a/z/deep", "c"]
        assert all(file.stat() == stat for file, stat in folder.files())
        assert (folder / "c").files() == []

    def test_globs(self, place):
        for name in ("s-1.tar", "s-22.tar", "t.txt", "x/s-3.tar", "x/y/s-4.tar"):
            place.put(name, b"data")
        expected = {
            "*.tar": ["s-1.tar", "s-22.tar"],
            "s-?.tar": ["s-1.tar"],
            "[st]*.t[x]t": ["t.txt"],
            "*/*.tar": ["x/s-3.tar"],
            "**/*.tar": ["s-1.tar", "s-22.tar", "x/s-3.tar", "x/y/s-4.tar"],
            "x/*": ["x/s-3.tar"],
            "t.txt": ["t.txt"],
            "nowhere/*": [],
        }
        assert {pattern: names((place.folder / pattern).glob(), place.folder) for pattern in expected} == expected


@pytest.mark.parametrize("root", WRITABLE, indirect=True)
class TestWriting:
    def test_a_file_appears_only_when_it_is_complete(self, place):
        file = place.folder / "new/folder/file"
        with file.create() as stream:
            stream.write(DATA)
            stream.write(memoryview(b"end"))
            stream.flush()
            with pytest.raises(FileNotFoundError):
                file.stat()
        assert file.read() == DATA + b"end"
        assert names(place.folder.files(), place.folder) == ["new/folder/file"]

    def test_a_block_that_raises_leaves_the_old_file(self, place):
        file = place.put("file", b"old")
        with pytest.raises(KeyboardInterrupt), file.create() as stream:
            stream.write(DATA)
            raise KeyboardInterrupt
        assert file.read() == b"old"
        assert names(place.folder.files(), place.folder) == ["file"]

    def test_a_file_of_several_parts(self, place, monkeypatch):
        monkeypatch.setattr("streambatch.storage.s3.PART_SIZE", 5 << 20)
        (place.folder / "large").write(DATA * 36)
        assert (place.back_door / "large").read() == DATA * 36

    def test_removing_twice_is_fine(self, place):
        file = place.put("file")
        file.remove()
        file.remove()
        assert place.folder.files() == []


@pytest.mark.parametrize("root", ["http"], indirect=True)
def test_http_says_that_it_can_neither_list_nor_write(place):
    with pytest.raises(StorageError, match="brace pattern"):
        place.folder.files()
    for action in (place.folder.remove, lambda: place.folder.write(b"")):
        with pytest.raises(StorageError, match="read-only"):
            action()


@pytest.mark.parametrize("root", ["seaweed"], indirect=True)
def test_a_wrong_secret_is_refused(place):
    file = place.put("file")
    stranger = Location(file.url, {**file.storage_options, "secret": "not-the-secret"})
    for action in (stranger.read, stranger.stat, stranger.parent.files, stranger.remove, lambda: stranger.write(b"")):
        with pytest.raises(PermissionError, match="credentials") as caught:
            action()
        assert str(place.folder) in str(caught.value)
