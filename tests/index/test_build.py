import gzip
import io
import os
import pickle
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from support.indexes import open_index
from support.servers import FileServer, moto_s3
from support.sources import jsonl, own, parquet, put, read
from support.tars import npy, tar

from streambatch import DataError, Records, StorageError, build_index
from streambatch.cli import main
from streambatch.index import indexing
from streambatch.storage import Location


@pytest.fixture
def data(tmp_path):
    for number in range(3):
        put(tmp_path / "my data" / f"{number}.jsonl", [{"text": "a " * (number + 1)}])
    return tmp_path / "my data"


def command(*arguments):
    return CliRunner().invoke(main, ["index", *map(str, arguments)])


def test_the_index_is_built_once_in_the_cache_and_never_beside_the_data(data, cache, scanned):
    before = sorted(data.parent.rglob("*"))
    index = pickle.loads(pickle.dumps(open_index(data)))
    assert index.lengths("text").tolist() == open_index(data).lengths("text").tolist() == [2, 4, 6]
    assert len(scanned) == 3 and sorted(data.parent.rglob("*")) == before
    assert list(cache.rglob("*.bin"))


def test_only_added_and_changed_shards_are_read_again(data, scanned):
    first = open_index(data)
    scanned.clear()
    put(data / "1.jsonl", [{"text": "changed"}])
    put(data / "3.jsonl", [{"text": ""}])
    (data / "2.jsonl").unlink()
    assert open_index(data).lengths("text").tolist() == [2, 7, 0]
    assert read(f"{data}/{{3,0}}.jsonl") == [{"text": ""}, {"text": "a "}]
    assert scanned == ["1.jsonl", "3.jsonl"]
    assert first.lengths("text").tolist() == [2, 4, 6]


@pytest.mark.parametrize("bad", [{"d": "n/a"}, {"lang": "x" * 99}, {"lang": 7}, {"m": {"d": "n/a"}}, {"other": 1}])
def test_a_shard_that_was_mended_leaves_no_trace(tmp_path, bad):
    good = {"d": 2, "lang": "en", "ok": True, "m": {"d": 0.5}, "text": "a" * 99}
    put(tmp_path / "data" / "0.jsonl", [good])
    for record in (bad, good):
        put(tmp_path / "data" / "1.jsonl", [record])
        index = open_index(tmp_path / "data")
    fresh = build_index(tmp_path / "data", tmp_path / "fresh")
    assert index.manifest.columns == fresh.manifest.columns
    assert index.lengths("d").tolist() == [2, 2] and index.values("ok").dtype == bool


def test_text_that_some_records_lack_is_indexed_again_once_the_numbers_have_gone(data):
    put(data / "3.jsonl", [{"text": None}, {"text": "b"}])
    odd = put(data / "4.jsonl", [{"text": 4}])
    open_index(data)
    odd.unlink()
    assert open_index(data).values("text").tolist()[3:] == [None, "b"]


@pytest.mark.parametrize("name", ["duration", "meta.duration"])
def test_text_among_numbers_is_not_taken_for_their_length(tmp_path, name):
    file = put(tmp_path / "a.jsonl", [{"duration": d, "meta": {"duration": d}} for d in (1.5, None, "2.5", 7)])
    with pytest.raises(ValueError, match="a number in some records and text in others, such as record 2"):
        open_index(file).lengths(name)


def test_long_text_is_no_reason_to_read_other_shards_again(data, scanned):
    put(data / "0.jsonl", [{"text": "a" * 99}])
    open_index(data)
    put(data / "1.jsonl", [{"text": "b" * 99}])
    assert open_index(data).lengths("text").tolist() == [99, 99, 6] and scanned[3:] == ["1.jsonl"]


def test_a_failed_build_keeps_what_it_finished(data, scanned):
    put(data / "2.jsonl", b"oops")
    with pytest.raises(DataError, match=r"2\.jsonl, line 1"):
        open_index(data)
    put(data / "2.jsonl", [{"text": "b"}])
    assert len(read(data)) == 3
    assert scanned == ["0.jsonl", "1.jsonl", "2.jsonl", "2.jsonl"]


@pytest.mark.parametrize("pattern", ["*.json", "*.bin"])
def test_a_damaged_cache_is_rebuilt(data, cache, pattern):
    expected = read(data)
    for file in cache.rglob(pattern):
        file.write_bytes(file.read_bytes()[:-3])
    assert read(data) == expected and open_index(data).lengths("text").tolist() == [2, 4, 6]


def test_only_indexes_that_nobody_has_opened_for_long_are_deleted(data, cache):
    open_index(data / "0.jsonl")
    open_index(data / "1.jsonl")
    for file in cache.rglob("*.*"):
        os.utime(file, (0, 0))
    used = open_index(data / "1.jsonl")
    open_index(data)
    assert len(list(cache.rglob("*.bin"))) == 2 and used.lengths("text").tolist() == [4]


def test_a_cache_that_cannot_be_made_names_the_remedy(data, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "0.jsonl"))
    with pytest.raises(StorageError, match="set XDG_CACHE_HOME"):
        open_index(data)


@pytest.mark.parametrize("locks", ["", "import fcntl; fcntl.flock = lambda *_: None"])
def test_processes_that_start_together_agree(tmp_path, locks):
    for number in range(4):
        put(tmp_path / f"{number}.jsonl", [{"n": n} for n in range(3000)])
    program = (
        f"import sys; from streambatch import Records\n{locks}\nprint(flush=True); input()\n"
        "source = Records(sys.argv[1], lengths={'m': lambda record: record['n'] + 1}).subset.source\n"
        "print(source.fingerprint, source.lengths('m').sum())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert {rank.communicate(timeout=60)[0] for rank in ranks} == {f"{open_index(tmp_path).fingerprint} 18006000\n"}


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a.jsonl", jsonl), ("a.jsonl.gz", lambda records: gzip.compress(jsonl(records))), ("a.parquet", parquet)],
)
def test_the_fingerprint_follows_content_and_order_but_not_place(tmp_path, monkeypatch, name, encode):
    monkeypatch.setattr("streambatch.index.scan.BLOCK_SIZE", 100)

    def fingerprint(folder, values):
        return open_index(put(tmp_path / folder / name, encode([{"n": n} for n in values]))).fingerprint

    values = list(range(100, 400))
    assert fingerprint("a", values) == fingerprint("b", values)
    assert fingerprint("a", values) != fingerprint("c", [100, 102, 101, *values[3:]])
    assert len({open_index([tmp_path / one for one in order]).fingerprint for order in ("ac", "ca")}) == 2


def test_above_the_limit_the_error_gives_a_command_that_works(data, monkeypatch, scanned):
    monkeypatch.setattr(indexing, "FIRST_USE_LIMIT", 30)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    with pytest.raises(ValueError, match="indexed on first use") as error:
        open_index(data)
    assert not scanned
    result = command(*shlex.split(str(error.value).split("`")[1])[2:])
    assert "3 records in 3 jsonl shards" in result.output
    assert len(read(data)) == 3


@pytest.mark.parametrize("output", ["index", "my data", "my data/index"])
def test_a_shared_index_is_opened_by_its_folder_and_is_never_stale(data, cache, scanned, output):
    output = data.parent / output
    assert command(data, "--output", output).exit_code == 0
    assert read(output) == [{"text": "a " * count} for count in (1, 2, 3)]
    changes = {
        "3.jsonl was added": lambda: put(data / "3.jsonl", [{"text": "new"}]),
        "1.jsonl was changed": lambda: put(data / "1.jsonl", [{"text": "other"}]),
        "0.jsonl was removed": (data / "0.jsonl").unlink,
    }
    for cause, change in changes.items():
        change()
        with pytest.raises(DataError, match=f"out of date, because .*{cause}") as error:
            open_index(output)
        assert command(*shlex.split(str(error.value).split("`")[1])[2:]).exit_code == 0
    assert [record["text"] for record in read(output)] == ["other", "a a a ", "new"]
    assert scanned[3:] == ["3.jsonl", "1.jsonl"] and not list(cache.iterdir())


def test_a_shared_index_that_is_up_to_date_is_not_written_to(data):
    output = data.parent / "index"
    build_index(data, output)
    os.utime(output, (0, 0))
    assert len(build_index(output).shards) == 3 and output.stat().st_mtime == 0


def test_an_index_in_the_folder_of_its_data_moves_with_it(data):
    build_index(f"{data}/*.jsonl", data)
    expected = read(data)
    assert read(data.rename(data.parent / "moved")) == expected


def test_an_index_in_the_folder_of_its_data_can_be_served_over_http(data):
    build_index(data, data)
    with FileServer(data) as server:
        assert read(server.url) == read(data)
        put(data / "1.jsonl", [{"text": "b b "}])
        with pytest.raises(DataError, match=r"1\.jsonl"):
            list(Records(server.url))
        put(data / "1.jsonl", [{"text": "a a "}] * 2)
        with pytest.raises(DataError, match=r"1\.jsonl was changed"):
            open_index(server.url)


def test_a_served_index_notices_the_next_shard(data):
    build_index(data, data)
    added = put(data / f"{len(list(data.glob('*.jsonl')))}.jsonl", [{"text": "new"}])
    with FileServer(data) as server, pytest.raises(DataError, match=f"{added.name} was added"):
        open_index(server.url)


def test_a_shared_index_whose_data_has_gone(data):
    build_index(data, data.parent / "index")
    shutil.rmtree(data)
    with pytest.raises(DataError, match="has gone"):
        open_index(data.parent / "index")


def test_an_index_never_replaces_a_dataset(data, tmp_path):
    with pytest.raises(FileExistsError, match="holds a dataset"):
        build_index(data, own(tmp_path / "own", [{"id": 0}]), force=True)
    assert read(tmp_path / "own") == [{"id": 0}]


def test_data_and_its_index_in_a_bucket(scanned):
    with moto_s3() as options:
        for number in range(2):
            Location(f"s3://bucket/data/{number}.parquet", options).write(parquet([{"id": number}]))
        build_index("s3://bucket/data", "s3://bucket/index", storage_options=options)
        for source in ("index", "data", "data/?.parquet", "data/{0,1}.parquet"):
            assert read(f"s3://bucket/{source}", options) == [{"id": 0}, {"id": 1}]
        assert len(scanned) == 4
        Location("s3://bucket/data/1.parquet", options).write(parquet([{"id": 2}]))
        with pytest.raises(DataError, match=r"1\.parquet was changed"):
            read("s3://bucket/index", options)


def test_credentials_for_an_index_are_not_sent_to_the_host_that_it_names(data, tmp_path):
    with FileServer(data) as shards, FileServer(tmp_path) as indexes:
        build_index(shards.url + "/{0..2}.jsonl", tmp_path / "index")
        assert len(read(f"{indexes.url}/index", {"headers": {"X-Key": "secret"}})) == 3
        assert all("X-Key" in headers for *_, headers in indexes.requests)
        assert not any("X-Key" in headers for *_, headers in shards.requests)


def test_workers_end_with_a_command_that_is_killed(data):
    module = b"import multiprocessing as m, os\ndef length(record): os.kill(m.parent_process().pid, 9); return 1"
    put(data.parent / "killer.py", module)
    arguments = [sys.executable, "-m", "streambatch", "index", data / "0.jsonl", "-j2", "--length", "n=killer:length"]
    # The pipes stay open for as long as a worker lives.
    assert subprocess.run(arguments, cwd=data.parent, capture_output=True, timeout=60).returncode == -9


@pytest.mark.parametrize("shared", [False, True])
def test_a_change_that_keeps_size_and_time_is_caught_when_read_and_mended_by_force(data, shared):
    output = data.parent / "index" if shared else None
    build_index(data, output)
    status = (data / "0.jsonl").stat()
    os.utime(put(data / "0.jsonl", [{"text": "b "}]), ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DataError, match=r"0\.jsonl .*changed"):
        Records(output or data, lengths={"n": len})
    assert command(output or data, "--force").exit_code == 0
    assert read(output or data)[0] == {"text": "b "}


def test_the_index_does_not_depend_on_the_executor(data, tmp_path, monkeypatch):
    put(tmp_path / "counting.py", b"def words(record):\n    return len(record['text'].split())\n")
    arguments = [sys.executable, "-m", "streambatch", "index", data, "--length", "words=counting:words"]
    subprocess.run([*arguments, "--jobs", "2", "--output", "processes"], cwd=tmp_path, check=True)
    with ThreadPoolExecutor(2) as threads:
        build_index(data, tmp_path / "threads", lengths={"words": lambda r: r["text"].count("a")}, executor=threads)
    first, second = open_index(tmp_path / "processes"), open_index(tmp_path / "threads")
    assert first.file.read() == second.file.read() and first.lengths("words").tolist() == [1, 2, 3]


@pytest.mark.parametrize("spec", ["words", "words=json", "=json:loads", "n=no_such_module:f", "n=json:nothing"])
def test_a_bad_length_option_is_one_line(data, monkeypatch, spec):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = command(data, "--length", spec)
    assert result.exit_code == 2 and "--length" in result.output and "Traceback" not in result.output


def wav(frames, rate):
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, np.zeros(frames), rate, format="WAV")
    return file.getvalue()


def test_lengths_of_a_tar_come_from_arrays_text_json_and_audio_headers(tmp_path):
    members = {}
    for n in (1, 2):
        members |= {f"{n}.wav": wav(4000 * n, 8000), f"{n}.mel.npy": npy(np.zeros((3, n))), f"{n}.jpg": b"no image"}
        members |= {f"{n}.txt": "é".encode() * n, f"{n}.json": b'{"a": {"b": %d.5}}' % n, f"{n}.cls": b"%d" % n}
    index = open_index(put(tmp_path / "a.tar", tar(members)))
    expected = {"wav": [4000, 8000], "wav.duration": [0.5, 1], "txt": [2, 4], "json.a.b": [1.5, 2.5], "cls": [1, 2]}
    assert {name: index.lengths(name).tolist() for name in expected} == expected
    assert index.lengths("mel.npy", -1).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"no field 'duration'.*'wav\.duration'"):
        index.lengths("duration")


def test_audio_gets_its_lengths_once_the_extra_is_installed(tmp_path, monkeypatch):
    path = put(tmp_path / "a.tar", tar({"0.wav": wav(8, 8000)}))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="'audio' extra"):
        patch.setitem(sys.modules, "soundfile", None)
        assert open_index(path).fields["wav"].kind == "other"
    assert open_index(path).lengths("wav").tolist() == [8]


def test_a_member_that_cannot_be_decoded_has_no_length_but_does_not_stop_the_index(tmp_path):
    members = {"0.wav": wav(8, 8000), "0.txt": b"a", "1.wav": b"noise", "1.txt": b"bc"}
    index = open_index(put(tmp_path / "a.tar", tar(members)))
    assert index.lengths("txt").tolist() == [1, 2]
    np.testing.assert_equal(index.lengths("wav.duration"), [0.001, np.nan])
