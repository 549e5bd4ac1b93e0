"""How much consumers read, and how well they mix, on 1 GB of made-up blocks at the default `buffer_size`."""

import numpy as np
import pytest
from support.plans import MadeUp, planned, token_lengths

import streambatch as sb
from streambatch.run.dry_run import dry_run

BLOCK, RECORD_BYTES = 125, 8000


def stream_of(blocks=1024, chain=None, size=16, **options):
    source = MadeUp([token_lengths(blocks * BLOCK)], BLOCK, chain, RECORD_BYTES)
    return sb.BatchStream(sb.Records(source), size, **options)


def times_read(stream, ranks, workers=1):
    stored = stream.pipeline.subsets.sources[0].blocks.sizes.sum()
    return dry_run(stream.pipeline, ranks, workers, 0).bytes_read.sum() / stored


@pytest.mark.parametrize("options", [{}, {"length": "a"}], ids=["plain", "bucketed"])
@pytest.mark.parametrize(("ranks", "workers", "most"), [(1, 1, 1.05), (8, 1, 1.5), (8, 8, 2.5), (64, 1, 2.5)])
def test_64_streams_are_read_about_once(ranks, workers, most, options):
    assert times_read(stream_of(chain=16, **options), ranks, workers) <= most


@pytest.mark.parametrize("size", [16, [8, 16], sb.TokenBudget(4096)], ids=str)
def test_ranks_share_out_seekable_data_smaller_than_a_buffer(size):
    assert times_read(stream_of(blocks=250, size=size, length="a"), 8) < 1.6


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_step_draws_on_eight_streams(ranks):
    steps = zip(*planned(stream_of(chain=16, size=64).pipeline.planner, ranks), strict=True)
    assert np.median([len(np.unique(np.concatenate(step) // (16 * BLOCK))) for step in steps]) >= 8


@pytest.mark.parametrize("chain", [1024, 100, 16], ids=["one stream", "eleven", "64"])
def test_sorted_streams_come_in_no_order(chain):
    places = np.concatenate(planned(stream_of(chain=chain).pipeline.planner)[0])
    assert abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) < 0.1


def test_buffers_stay_large_enough_to_bucket():
    stream = stream_of(blocks=250, size=256, length="a")
    paddings = [dry_run(stream.pipeline, ranks, 1, 0).summary()["lengths"]["a"]["padding"] for ranks in (1, 8)]
    assert paddings[1] < paddings[0] + 0.03


def test_streams_too_large_to_copy_are_followed_with_a_warning(caplog):
    stream = sb.BatchStream(sb.Records(MadeUp([np.ones(11_000)], 1, 11_000, 1_000_000)), 10)
    assert "streambatch write" in caplog.text
    assert times_read(stream, 1) == 1


@pytest.mark.parametrize("options", [{}, {"length": "a"}, {"size": [8, 16]}], ids=str)
@pytest.mark.parametrize("chain", [None, 16])
def test_contiguous_shares_are_read_about_once(chain, options):
    assert times_read(stream_of(chain=chain, shuffle=False, contiguous=True, **options), 8) <= 1.5


@pytest.mark.parametrize("size", [7, [3, 7]], ids=str)
def test_contiguous_shares_follow_one_another_in_stored_order(size):
    planner = stream_of(blocks=3, size=size, shuffle=False, contiguous=True, even_steps=False).pipeline.planner
    assert [place for rank in planned(planner, 4) for batch in rank for place in batch] == list(range(3 * BLOCK))


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "lanes": 2}])
def test_contiguous_is_refused_where_it_would_do_nothing(options):
    with pytest.raises(ValueError, match="pass shuffle=False with it, and no lanes"):
        stream_of(blocks=3, contiguous=True, **options)
