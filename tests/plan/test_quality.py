"""Padding, mixing and matching on a realistic index: 300,000 records in blocks of 360 and buffers of 92,000."""

import hashlib

import numpy as np
import pytest
from support.plans import epoch, places, planner, token_lengths

from streambatch.plan import draw
from streambatch.plan.mixing import Recipe
from streambatch.plan.position import Position
from streambatch.plan.sizes import Pack, TokenBudget

LENGTHS = token_lengths(300_000)
BUDGET = TokenBudget(16_384)


def realistic(size=BUDGET, lengths=LENGTHS, **options):
    return planner(lengths, size, block=360, buffer=92_000, **options)


def padding(batches, lengths=LENGTHS):
    real = sum(int(lengths[batch].sum()) for batch in batches)
    return 1 - real / sum(len(batch) * int(lengths[batch].max()) for batch in batches)


def recurring(plan):
    first, second = ({frozenset(batch) for batch in epoch(plan, position=Position(e))[0]} for e in (0, 1))
    return len(first & second) / len(first)


@pytest.fixture(scope="module")
def batches():
    return epoch(realistic())[0]


def test_batches_are_full_and_hardly_padded(batches):
    assert padding(batches) <= 0.015
    assert LENGTHS.sum() >= 0.95 * len(batches) * BUDGET.n


def test_data_in_class_order_gives_mixed_batches(batches):
    classes = np.arange(len(LENGTHS)) // 3000
    shuffled = np.random.default_rng(0).permutation(classes)
    distinct = [np.mean([len(set(labels[batch])) for batch in batches]) for labels in (classes, shuffled)]
    assert distinct[0] >= 0.85 * distinct[1]


@pytest.mark.parametrize("lengths", [LENGTHS, np.sort(LENGTHS)], ids=["mixed", "stored by length"])
@pytest.mark.parametrize("size", [BUDGET, 64, (30, 60, 110)])
def test_lengths_show_no_trend(lengths, size):
    longest = [lengths[batch].max() for batch in epoch(realistic(size, lengths), workers=2)[0]]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) <= 0.05


def test_batches_do_not_recur():
    assert recurring(realistic()) <= 0.01


@pytest.mark.parametrize("size", [8, (8, 9), TokenBudget(8000), Pack(4000), Pack(2000, rows=4)])
def test_batch_mates_change_when_the_data_is_one_block_of_distinct_lengths(size):
    assert recurring(planner(np.arange(1, 1001), size, block=1000)) <= 0.1


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("options", [{}, {"lanes": 32}, {"size": 64}, {"size": (60, 64)}])
def test_ranks_get_similar_lengths_at_each_step(workers, options):
    by_rank = epoch(realistic(**options), 8, workers)
    longest = np.array([[LENGTHS[batch].max() for batch in batches] for batches in by_rank])
    assert longest.mean(axis=0).sum() >= 0.9 * longest.max(axis=0).sum()


def test_packed_rows_are_nearly_full():
    assert LENGTHS.sum() >= 0.99 * len(epoch(realistic(Pack(2048, rows=8)))[0]) * 8 * 2048


@pytest.mark.parametrize("size", [32, TokenBudget(16_384)])
def test_two_lengths_halve_the_padding_of_the_second(size):
    audio = LENGTHS[:100_000]
    text = np.ceil(audio * np.random.default_rng(1).lognormal(-1.5, 0.25, len(audio))).astype(np.uint16)
    one, both = epoch(realistic(size, audio))[0], epoch(realistic(size, [audio, text]))[0]
    assert padding(both, text) <= padding(one, text) / 2
    assert padding(both, audio) <= 0.1


@pytest.mark.parametrize("size", [64, (64, 63)])
def test_drop_last_drops_a_random_sample(size):
    lengths = np.arange(1000)
    for number in range(5):
        kept = places(epoch(planner(lengths, size, block=1000, drop_last=True), 4, position=Position(number)))
        assert 400 < np.setdiff1d(lengths, kept).mean() < 600


def test_a_mixture_has_one_length_and_its_shares_in_every_buffer():
    options = {"sources": [200_000, 100_000], "recipe": Recipe((3, 1), 40_000, False), "block": 360, "buffer": 10_000}
    plan = planner(LENGTHS, BUDGET, **options)
    assert len({plan.deal(Position(number).on(2, 1)).steps(0) for number in range(100)}) == 1
    buffers = plan.catalog.buffers(7, (0,))
    assert [round(np.mean(buffers.places(b) < 200_000), 3) for b in range(len(buffers))] == [0.75] * 4


def test_a_small_source_that_repeats_is_not_batched_with_itself():
    plan = planner(LENGTHS[:21_000], BUDGET, sources=[20_000, 1000], recipe=Recipe((1, 1), 20_000, False))
    assert all(len(set(batch)) == len(batch) for batch in epoch(plan)[0])


def test_chains_are_read_front_to_back_and_several_at_once():
    plan = planner(LENGTHS[:8000], 10, block=10, chain=100, buffer=1000)
    buffers = plan.catalog.buffers(0, (0,))
    order = np.concatenate([buffers.places(b) for b in range(len(buffers))])
    assert all((np.diff(order[order // 1000 == chain]) > 0).all() for chain in range(8))
    assert all(len(set(buffers.places(b) // 1000)) >= 4 for b in range(len(buffers)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("values", [[0], [0, 2**14 - 1], range(2048), [5, 2**40]], ids=range(4))
def test_ties_are_broken_alike_however_wide_the_keys_are(values, seed):
    keys = np.resize(values, 2**18 - 1)
    mixed = draw.permutation(len(keys), (seed,))
    assert np.array_equal(draw.random_order(keys, (seed,)), mixed[np.argsort(keys[mixed], kind="stable")])


PINNED = [
    (16, {}, "843e6ae9ae45"),
    (16, {"buckets": "exact"}, "7c32393463d1"),
    ((5, 9, 30), {}, "8edc1a842f83"),
    (TokenBudget(900), {}, "08740b30b3f6"),
    (TokenBudget(900), {"buckets": None, "lanes": 4}, "d12f203cd259"),
    (Pack(256, rows=2), {}, "4b1706036376"),
    (TokenBudget(900), {"sources": [1500, 500], "recipe": Recipe((1, 2), 1800, True)}, "c8f2a8fbb8f6"),
]


@pytest.mark.parametrize(("size", "options", "digest"), PINNED)
def test_plans_are_pinned(size, options, digest):
    """Checkpoints hold only a position, so a change to any of these plans needs a new checkpoint version."""
    plan = planner(np.arange(2000) * 7919 % 101, size, block=37, buffer=600, seed=5, **options)
    batches = [epoch(plan, 3, 2, Position(2)), epoch(plan, 2, 1, Position(2).on(3, 2).advanced(9))]
    assert hashlib.sha256(repr(batches).encode()).hexdigest()[:12] == digest
