"""Runs the Python blocks of each page, top to bottom, as a user would paste them into one script."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import streambatch as sb

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"(?<!<!-- no-run -->\n)^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run(code, folder, start_method):
    # This is the data that the README takes its reader to have.
    (folder / "train.jsonl").write_text("".join(f'{{"tokens": {list(range(n))}}}\n' for n in range(1, 300)))
    start = f"import multiprocessing as mp\nmp.set_start_method({start_method!r}, force=True)\n"
    quicker = "mp.set_forkserver_preload(['streambatch.loader', 'numpy.random'])\n"
    (folder / "page.py").write_text(start + quicker + code)
    result = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    """Spawning asks most of a script, which must then be safe to import if it starts any process."""
    run(code_of(page), tmp_path, "spawn")


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_the_recipes_run_with_workers(tmp_path, start_method):
    code = code_of(ROOT / "docs" / "recipes.md")
    assert "WORKERS = 0" in code
    guarded = textwrap.indent(code.replace("WORKERS = 0", "WORKERS = 3"), "    ")
    run(f'if __name__ == "__main__":\n{guarded}', tmp_path, start_method)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in sb.__all__ if not re.search(rf"\b{name}\b", text) or not getattr(sb, name)] == []
