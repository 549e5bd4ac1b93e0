"""Scripts as people write them, where workers are not forked and where the calls of POSIX are missing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import streambatch as sb

START = """
import multiprocessing, torch, streambatch as sb
multiprocessing.set_start_method("spawn", force=True)
"""

UNNAMED_CODE = """
import collections, threading
Pair = collections.namedtuple("Pair", "x y")
LOCK, OFFSET = threading.Lock(), 0

def importable(record):
    with LOCK:
        return {"x": record["x"] + OFFSET}

def set_offset(value):
    global OFFSET
    OFFSET = value

if __name__ == "__main__":
    class Squares:
        def __len__(self):
            return 300_000
        def __getitem__(self, number):
            return {"x": number * number}

    class Total:
        def __init__(self, records):
            self.value = sum(int(record["x"]) for record in records)

    def main(factor):
        records = sb.Records(Squares())[list(range(299_999))]  # so many ids that they go through shared memory
        stream = sb.BatchStream(records, 3, shuffle=False, transform=lambda r: importable({"x": r["x"] * factor}),
                                collate=lambda records: Pair(Total(records), 1))
        batch = next(iter(sb.DataLoader(stream, num_workers=1, threads=2, worker_init_fn=lambda _: set_offset(100))))
        assert type(batch) is Pair and type(batch.x) is Total and batch.x.value == 5 * factor + 300

        files = sb.Records("files", format="files", decode={"bin": lambda raw: len(raw) * factor})
        streams = [sb.BatchStream(files, 2, transform=lambda r: {"n": r["bin"]})]
        streams += [sb.BatchStream(records, 2, shuffle=False, transform=lambda r, n=n: r) for n in range(2)]
        theirs = torch.utils.data.DataLoader(torch.utils.data.ChainDataset(streams), None, num_workers=1)
        assert next(iter(theirs))["n"].tolist() == [3 * factor]

    main(2)
"""

WRITE = """
with sb.ShardWriter("data", overwrite={overwrite}) as writer:
    writer.write_all({{"x": number}} for number in range(10))
"""
LOOP = 'list(sb.DataLoader(sb.BatchStream("data", 2), num_workers=1))'

WITHOUT_POSIX = """
import multiprocessing, os, sys
import numpy as np, torch
from streambatch.storage import system

class Lacking:
    def __init__(self, module, names):
        vars(self).update({name: value for name, value in vars(module).items() if name not in names.split()})

system.os = Lacking(os, "pread preadv memfd_create sched_getaffinity register_at_fork O_DIRECTORY O_NONBLOCK")
system._OWN_DESCRIPTORS = "/absent"
sys.modules["resource"] = None
import streambatch as sb

if __name__ == "__main__":
    with sb.ShardWriter("data") as writer:
        writer.write_all({"x": np.full(100_000, number, np.int32)} for number in range(12))
    multiprocessing.set_forkserver_preload(["torch", "streambatch.storage"])
    for start in (None, lambda _: setattr(system, "reduction", Lacking(system.reduction, "DupFd"))):
        stream = sb.BatchStream("data", 4)
        loader = sb.DataLoader(stream, num_workers=1, multiprocessing_context="forkserver", worker_init_fn=start)
        assert sorted(torch.cat([batch.x.amax(1) for batch in loader]).tolist()) == list(range(12))
"""


def run(script, folder):
    (folder / "job.py").write_text(script)
    return subprocess.run([sys.executable, "job.py"], cwd=folder, capture_output=True, text=True, timeout=300)


def test_lambdas_closures_and_guarded_classes_reach_workers(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "a.bin").write_bytes(b"abc")
    result = run(START + UNNAMED_CODE, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (LOOP, "line 7 of .*job.py starts workers"),
        (f'if __name__ == "__main__":\n    {LOOP}', "line 5 of .*job.py writes data"),
    ],
)
def test_a_missing_guard_is_named(tmp_path, loop, cause):
    result = run(START + WRITE.format(overwrite=False) + loop, tmp_path)
    assert re.search(f"{cause}.*__main__", result.stderr) and "overwrite" not in result.stderr, result.stderr
    assert "Exception ignored" not in result.stderr
    assert len(sb.Records(tmp_path / "data")) == 10


def test_a_process_that_imports_the_script_again_writes_nothing(tmp_path):
    script = "import multiprocessing, os, streambatch as sb" + WRITE.format(overwrite=True)
    script += """
if __name__ == "__main__":
    before, process = os.listdir("data"), multiprocessing.get_context("spawn").Process()
    process.start()
    process.join()
    assert os.listdir("data") == before
"""
    result = run(script, tmp_path)
    assert result.returncode == 0 and re.search("nothing was changed.*__main__", result.stderr), result.stderr


def test_the_portable_ways_work(tmp_path):
    result = run(WITHOUT_POSIX, tmp_path)
    assert result.returncode == 0, result.stderr


def test_only_one_module_has_calls_that_some_systems_lack():
    calls = r"fcntl|import resource|DupFd|\bos\.(pread|pwrite|fork|memfd_|sched_|register_at_fork|posix_)"
    package = Path(sb.__file__).parent
    assert [file.name for file in package.rglob("*.py") if re.search(calls, file.read_text())] == ["system.py"]
