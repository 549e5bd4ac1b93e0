"""The package works when it is installed from a wheel or a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
JOB = """
import streambatch as sb
assert sb.__file__.startswith({target!r})
loader = sb.DataLoader(sb.BatchStream("shards", sb.TokenBudget(256), length="tokens"), num_workers=2)
assert sorted(i for batch in loader for i in batch.record_ids.tolist()) == list(range(99))
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_runs_from_an_install(way, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)}, check=True)

    target = tmp_path / "installed"
    if way == "wheel":
        run(*PIP, "wheel", *OFFLINE, ROOT)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run(*PIP, "install", *OFFLINE, "--target", target, source)
    (tmp_path / "lines.txt").write_text("\n".join("a" * n for n in range(1, 100)))
    run(target / "bin" / "streambatch", "write", "lines.txt", "shards", "--tokenizer", "bytes")
    run(sys.executable, "-c", JOB.format(target=str(target)))
