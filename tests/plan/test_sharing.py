"""How much consumers read, and how well they mix, on 1 GB of made-up blocks at the default `buffer_size`."""

import numpy as np
import pytest
from support.plans import MadeUp, planned, token_lengths

import streambatch as sb
from streambatch.run.dry_run import dry_run
from streambatch.sources.base import BlockMap

BLOCK, RECORD_BYTES = 125, 8000


def stream_of(blocks=1024, chain=None, size=16, **options):
    source = MadeUp([token_lengths(blocks * BLOCK)], BLOCK, chain, RECORD_BYTES)
    return sb.BatchStream(sb.Records(source), size, **options)


def streams_of_unequal_size(count, size=32, **options):
    """They differ by up to a fifth, so that no share ends where a stream does."""
    weights = np.random.default_rng(0).uniform(0.9, 1.1, count)
    chains = np.repeat(np.arange(count), (weights * 1024 / count).round().astype(int))
    source = MadeUp([token_lengths(len(chains) * BLOCK)], BLOCK, None, RECORD_BYTES)
    source.blocks = BlockMap(source.blocks.counts, source.blocks.sizes, chains)
    return sb.BatchStream(sb.Records(source), size, **options), chains


def times_read(stream, ranks, workers=1):
    stored = stream.pipeline.subsets.sources[0].blocks.sizes.sum()
    return dry_run(stream.pipeline, ranks, workers, 0).bytes_read.sum() / stored


@pytest.mark.parametrize("options", [{}, {"size": sb.TokenBudget(4096), "length": "a"}], ids=["plain", "budget"])
@pytest.mark.parametrize(
    ("ranks", "workers", "most"), [(1, 1, 1.05), (1, 8, 1.5), (2, 4, 1.5), (8, 1, 1.5), (8, 8, 2.5), (64, 1, 2.5)]
)
def test_64_streams_are_read_about_once(ranks, workers, most, options):
    assert times_read(streams_of_unequal_size(64, **options)[0], ranks, workers) <= most


@pytest.mark.parametrize("options", [{}, {"size": sb.TokenBudget(4096), "length": "a"}], ids=["plain", "budget"])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 8), (2, 4), (8, 1)])
def test_a_copy_of_ten_streams_is_read_about_once(ranks, workers, options):
    assert times_read(streams_of_unequal_size(10, **options)[0], ranks, workers) <= 1.5


@pytest.mark.parametrize("size", [16, [8, 16], sb.TokenBudget(4096)], ids=str)
def test_ranks_share_out_seekable_data_smaller_than_a_buffer(size):
    assert times_read(stream_of(blocks=250, size=size, length="a"), 8) < 1.6


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 8), (2, 4), (8, 1)])
def test_a_step_draws_on_eight_streams(ranks, workers):
    stream, chains = streams_of_unequal_size(64, 128)
    steps = zip(*planned(stream.pipeline.planner, ranks, workers), strict=True)
    assert np.percentile([len(np.unique(chains[np.concatenate(step) // BLOCK])) for step in steps], 3) >= 8


@pytest.mark.parametrize("chain", [1024, 100, 16], ids=["one stream", "eleven", "64"])
def test_sorted_streams_come_in_no_order(chain):
    places = np.concatenate(planned(stream_of(chain=chain).pipeline.planner)[0])
    assert abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) < 0.1


def test_buffers_stay_large_enough_to_bucket():
    stream = stream_of(blocks=250, size=256, length="a")
    paddings = [dry_run(stream.pipeline, ranks, 1, 0).summary()["lengths"]["a"]["padding"] for ranks in (1, 8)]
    assert paddings[1] < paddings[0] + 0.03


@pytest.mark.parametrize(("streams", "is_copied"), [(1, True), (8, True), (12, False)])
def test_30_gb_of_sorted_streams_come_in_no_order_and_are_copied_only_if_that_takes_it(streams, is_copied):
    stream = sb.BatchStream(sb.Records(MadeUp([np.ones(30_000)], 1, 30_000 // streams, 1_000_000)), 10)
    places = np.concatenate(planned(stream.pipeline.planner)[0])
    assert abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) < 0.1
    assert bool(stream.pipeline.source_info.copied) == is_copied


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
