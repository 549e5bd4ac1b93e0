"""Padding, mixing and matching on a realistic index: 300,000 records in blocks of 360 and buffers of 92,000."""

import numpy as np
import pytest
from support.plans import flat, planned, planner, token_lengths

from streambatch import Pack, TokenBudget
from streambatch.plan import draw
from streambatch.plan.position import Position

LENGTHS = token_lengths(300_000)
BUDGET = TokenBudget(16_384)


def realistic(size=BUDGET, lengths=LENGTHS, **options):
    return planner(lengths, size, block=360, buffer=92_000, **options)


def padding(batches, lengths=LENGTHS):
    real = sum(int(lengths[batch].sum()) for batch in batches)
    return 1 - real / sum(len(batch) * int(lengths[batch].max()) for batch in batches)


def recurring(plan):
    first, second = ({frozenset(batch) for batch in planned(plan, position=Position(e))[0]} for e in (0, 1))
    return len(first & second) / len(first)


@pytest.fixture(scope="module")
def batches():
    return planned(realistic())[0]


def test_batches_are_full_and_hardly_padded(batches):
    assert padding(batches) <= 0.005
    assert LENGTHS.sum() >= 0.95 * len(batches) * BUDGET.n


def test_data_in_class_order_gives_mixed_batches(batches):
    classes = np.arange(len(LENGTHS)) // 3000
    shuffled = np.random.default_rng(0).permutation(classes)
    distinct = [np.mean([len(set(labels[batch])) for batch in batches]) for labels in (classes, shuffled)]
    assert distinct[0] >= 0.85 * distinct[1]


@pytest.mark.parametrize("lengths", [LENGTHS, np.sort(LENGTHS)], ids=["mixed", "stored by length"])
@pytest.mark.parametrize("size", [BUDGET, 64, (30, 60, 110)])
def test_lengths_show_no_trend(lengths, size):
    longest = [lengths[batch].max() for batch in planned(realistic(size, lengths), workers=2)[0]]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) <= 0.05


def test_batches_do_not_recur():
    assert recurring(realistic()) <= 0.01


@pytest.mark.parametrize("size", [8, (8, 9), TokenBudget(8000), Pack(4000), Pack(2000, rows=4)])
def test_batch_mates_change_when_the_data_is_one_block_of_distinct_lengths(size):
    assert recurring(planner(np.arange(1, 1001), size, block=1000)) <= 0.1


def test_batch_mates_change_when_many_buffers_are_stored_in_order_of_distinct_lengths():
    assert recurring(planner(np.arange(10_000, 20_000), TokenBudget(80_000), block=100, buffer=1000)) <= 0.02


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("options", [{}, {"lanes": 32}, {"size": 64}, {"size": (60, 64)}])
def test_ranks_get_similar_lengths_at_each_step(workers, options):
    by_rank = planned(realistic(**options), 8, workers)
    longest = np.array([[LENGTHS[batch].max() for batch in batches] for batches in by_rank])
    assert longest.mean(axis=0).sum() >= 0.9 * longest.max(axis=0).sum()


@pytest.mark.parametrize("workers", [1, 8])
def test_sharing_among_eight_ranks_costs_little_padding_or_waiting(workers):
    by_rank = planned(realistic(), 8, workers)
    assert padding([batch for batches in by_rank for batch in batches]) <= 0.01
    longest = np.array([[LENGTHS[batch].max() for batch in batches] for batches in by_rank])
    assert longest.mean(axis=0).sum() >= 0.96 * longest.max(axis=0).sum()


def test_packed_rows_are_nearly_full():
    assert LENGTHS.sum() >= 0.99 * len(planned(realistic(Pack(2048, rows=8)))[0]) * 8 * 2048


@pytest.mark.parametrize("size", [32, TokenBudget(16_384)])
def test_two_lengths_halve_the_padding_of_the_second(size):
    audio = LENGTHS[:100_000]
    text = np.ceil(audio * np.random.default_rng(1).lognormal(-1.5, 0.25, len(audio))).astype(np.uint16)
    one, both = planned(realistic(size, audio))[0], planned(realistic(size, [audio, text]))[0]
    assert padding(both, text) <= padding(one, text) / 2
    assert padding(both, audio) <= 0.1


@pytest.mark.parametrize("size", [64, (64, 63)])
def test_drop_last_drops_a_random_sample(size):
    lengths = np.arange(1000)
    for number in range(5):
        kept = flat(planned(planner(lengths, size, block=1000, drop_last=True), 4, position=Position(number)))
        assert 400 < np.setdiff1d(lengths, kept).mean() < 600


def buffers(plan, epoch=0):
    """The places of a sole consumer, buffer by buffer."""
    (iterator,) = plan.batch_iterators(Position(epoch).on(1, 1), 0, 0)
    return [some.places for some in iterator]


def test_a_mixture_has_one_length_and_its_shares_in_every_buffer():
    mix = {"weights": [3, 1], "epoch_size": 40_000}
    plan = planner(LENGTHS, BUDGET, sources=[200_000, 100_000], mix=mix, block=360, buffer=10_000)
    assert len({plan.steps(Position(number).on(2, 1), 0) for number in range(50)}) == 1
    assert [round(np.mean(places < 200_000), 3) for places in buffers(plan, 7)] == [0.75] * 4


def test_chains_are_read_front_to_back_and_several_at_once():
    drawn = buffers(planner(LENGTHS[:24_000], 10, block=10, chain=100, buffer=1000))
    order = np.concatenate([np.sort(places) for places in drawn])
    assert all((np.diff(order[order // 1000 == chain]) > 0).all() for chain in range(24))
    assert len(drawn) >= 24 and all(len(set(places // 1000)) >= 8 for places in drawn)


def test_large_records_are_bucketed_among_many_more_than_a_buffer_holds():
    plan = planner(LENGTHS[:20_000], 8, block="large", buffer=50)
    assert [len(places) for places in buffers(plan)] == pytest.approx([20_000 / 3] * 3, abs=8)
    assert padding(planned(plan)[0]) <= 0.01


@pytest.mark.parametrize("size", [50, [40, 50], BUDGET, Pack(2048, rows=4)], ids=str)
def test_a_source_with_random_access_is_shuffled_fully_however_small_the_buffer(size):
    plan = planner(LENGTHS[:20_000], size, block="any", buffer=100, buckets=None)
    first, second = (np.concatenate(planned(plan, 1, 2, Position(number))[0]) for number in (0, 1))
    assert len(buffers(plan)) == 1
    assert abs(np.corrcoef([np.arange(len(first)), first, second])[np.triu_indices(3, 1)]).max() < 0.03
    assert np.mean(abs(np.diff(first)) < 100) < 0.02


@pytest.mark.parametrize("mix", [{}, {"weights": [1, 2, 1]}], ids=["union", "weights"])
def test_a_source_with_random_access_is_spread_evenly_among_others(mix):
    options = {"sources": [5000, 10_000, 5000], "block": [50, "any", 50], "buffer": 2000}
    drawn = buffers(planner(LENGTHS[:20_000], 50, mix=mix, **options))
    assert len(drawn) == 5
    for places in drawn:
        in_memory = places[(places >= 5000) & (places < 15_000)]
        assert len(in_memory) == pytest.approx(len(places) / 2, abs=1)
        assert np.histogram(in_memory, 10, (5000, 15_000))[0].min() > len(in_memory) / 14


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("values", [[0], [0, 2**14 - 1], range(2048), [5, 2**40]], ids=range(4))
def test_ties_are_broken_alike_however_wide_the_keys_are(values, seed):
    keys = np.resize(values, 2**18 - 1)
    mixed = draw.permutation(len(keys), (seed,))
    assert np.array_equal(draw.random_order(keys, (seed,)), mixed[np.argsort(keys[mixed], kind="stable")])
