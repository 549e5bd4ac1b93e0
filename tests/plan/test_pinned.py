"""The plans of the present state version. `tests/released/` pins those of version 1.

Once this version is released, a plan can change only under a new one. Until then, to pin a deliberate change, run
`PYTHONPATH=tests python tests/plan/test_pinned.py`.
"""

import json
import tempfile
from pathlib import Path

import pytest
from released import cases

import streambatch as sb

PINS = Path(__file__).with_name("pinned.json")
WEIGHTS = sb.Schedule({0: [3, 1, 1], 12: [1, 0, 2]})
SIZES = sb.Schedule({0: sb.TokenBudget(600), 9: sb.TokenBudget(900)})
CUT = sb.Pack(64, rows=4, cut=True, eos=0)

STREAMS = {
    **cases.RESUMED,
    **cases.SAMPLED,
    "cut": cases.case("tokens", CUT, "tokens"),
    "steps": cases.case("tokens", 16, "tokens", steps=60),
    "steps, cut": cases.case("tokens", CUT, "tokens", steps=60),
    "steps, scheduled": cases.case(cases.thirds(WEIGHTS), SIZES, "tokens", steps=60),
    "in memory": cases.case(lambda folder: [{"id": number} for number in range(500)], 16),
}


def plan_of(name, folder):
    """The length of one rank's share, and a digest of its first batches."""
    loader = sb.DataLoader(STREAMS[name](folder, 1, 3))
    return [len(loader), cases.summary(loader, 20 if name in cases.SAMPLED else 60)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.lay_out(tmp_path_factory.mktemp("pinned"))


@pytest.mark.parametrize("name", STREAMS)
def test_plans_are_pinned(folder, name):
    assert plan_of(name, folder) == json.loads(PINS.read_text())[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        data = cases.lay_out(Path(temporary))
        PINS.write_text(json.dumps({name: plan_of(name, data) for name in STREAMS}, indent=1) + "\n")
