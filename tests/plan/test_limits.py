"""What planning refuses, and how a state notices that the plan is another."""

import numpy as np
import pytest
from support.plans import MadeUp, planner, stream, token_lengths

import streambatch as sb
from streambatch.plan import blocks, shares, sorting
from streambatch.plan.position import Position

LENGTHS = token_lengths(6000)
POSITION = Position(2).on(3, 2).advanced(4).on(2, 1).advanced(3)


@pytest.mark.parametrize("by", ["records", "length"])
@pytest.mark.parametrize(
    ("records", "epoch_size", "message"),
    [(3000, 10**18, "above the limit of 1,000,000,000"), (3, 10**8, r"times through the 3 records of source \d")],
)
def test_an_absurd_epoch_size_is_refused_before_planning(records, epoch_size, message, by):
    mix = {"weights": [1, 1], "epoch_size": epoch_size, "by": by}
    with pytest.raises(ValueError, match=message):
        stream(LENGTHS[: 2 * records], 8, sources=[records, records], mix=mix)


def fingerprint(position=POSITION):
    source = sb.Records(MadeUp([LENGTHS], block=40, record_bytes=100))
    return sb.BatchStream(source, 4, length="a", buffer_size=200_000).pipeline.planner.fingerprint(position)


def test_a_fingerprint_is_pinned_and_lasts_for_a_leg():
    """States hold fingerprints, so how one is worked out cannot change either."""
    assert fingerprint() == fingerprint(POSITION.advanced(9)) == fingerprint(POSITION.on(5, 1)) == "1ec05f5ff8668a9a"
    assert fingerprint(POSITION.on(5, 1).advanced(1)) != fingerprint()


@pytest.mark.parametrize(
    ("module", "constant", "value"),
    [(blocks, "_BOOKKEEPING", 200), (sorting, "FEWEST_SHUFFLED", 20), (shares, "_BATCHES_PER_PATTERN", 32)],
)
def test_a_fingerprint_changes_with_the_buffers_the_cutting_or_the_dealing(monkeypatch, module, constant, value):
    before = fingerprint()
    monkeypatch.setattr(module, constant, value)
    assert fingerprint() != before


def test_a_rank_without_steps_is_no_obstacle_to_a_fingerprint():
    assert planner(np.ones(3, int), 2, even_steps=False).fingerprint(Position().on(4, 1).advanced(1))
