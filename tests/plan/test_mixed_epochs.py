"""The epochs of a weighted mixture all have the same steps, however much their records differ."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import planned, stream

import streambatch as sb
from streambatch.core.ranges import expand
from streambatch.plan import mixed_epochs
from streambatch.plan.position import Position

SIZES = [
    sb.TokenBudget(64),
    sb.TokenBudget(300),
    sb.Pack(64, rows=2),
    {4: 8, 64: 1},
    sb.Pack(4, oversize="split"),
    sb.Pack(8, rows=3, oversize="split"),
    sb.Pack(4, cut=True),
    sb.Pack(8, rows=2, cut=True, eos=99),
]


def tokens_of(planner, ranks, position):
    """How many steps each rank takes, and a number for each token that they get."""
    lengths = planner.lengths[0].astype(np.int64)
    places, pieces = (
        planned(planner, ranks, 1, position, lambda some, name=name: getattr(some, name))
        for name in ("places", "pieces")
    )
    steps = [len(batches) for batches in places]
    places, pieces = (np.concatenate(sum(by_rank, [])) for by_rank in (places, pieces))  # noqa: RUF017
    starts, sizes = planner.settings.size.piece_spans(lengths[places], pieces)
    return steps, expand((np.cumsum(lengths) - lengths)[places] + starts, np.minimum(sizes, lengths[places] - starts))


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 2**32))
def test_steps_never_vary_and_no_token_is_lost(seed):
    """The first epochs, from which the number of steps is taken, have short records. Later ones have long records."""
    random, size = np.random.default_rng(seed), SIZES[seed % len(SIZES)]
    lengths = np.concatenate([random.integers(1, 4, 40), random.choice([1, 2, 60, 64], 30), random.integers(1, 65, 9)])
    mix = {"weights": [5, 1], "epoch_size": random.choice([6, 12]), "by": ["records", "length"][seed % 3 == 0]}
    options = {"shuffle": bool(random.random() < 0.3), "lanes": random.choice([None, None, 2]), "seed": seed}
    with pytest.MonkeyPatch.context() as patch:
        # As in a very large epoch, few epochs are counted.
        patch.setattr("streambatch.plan.dealer.Dealer._epochs_to_count", lambda _: 2)
        planner = stream(lengths, size, sources=[70, 9], mix=mix, **options).pipeline.planner
        position, seen, steps = Position(), np.zeros(lengths.sum(), np.int64), {}
        for epoch in range(1, 16):
            ranks = int(random.choice([1, 2, 3]))
            taken, tokens = tokens_of(planner, ranks, position)
            assert taken == [steps.setdefault(ranks, taken[0])] * ranks
            np.add.at(seen, tokens, 1)
            assert all(np.ptp(source) <= 1 for source in np.split(seen, [lengths[:70].sum()]))
            position = planner.at_epoch(position.on(ranks, 1).advanced(taken[0]), epoch, None)


@pytest.mark.parametrize("how", [{"cut": True}, {"oversize": "split"}], ids=str)
def test_a_record_longer_than_an_epoch_goes_on_in_the_next_and_through_a_state(how):
    def loader():
        options = {"sources": [200], "mix": {"weights": [1], "epoch_size": 10}, "shuffle": False}
        return sb.DataLoader(stream(lengths, sb.Pack(8, **how), **options))

    lengths, steps, tokens = np.array([8] * 15 + [1000] + [8] * 184), set(), []
    state = loader().state_dict()
    for _ in range(12):
        one = loader()
        one.load_state_dict(json.loads(json.dumps(state)))
        steps.add(len(one))
        tokens += [token for batch in one for token in batch["a"][batch.mask("a")].tolist()]
        state = one.state_dict()
    assert len(steps) == 1 and len(tokens) == 12 * 8 * steps.pop() > 1200
    assert tokens == expand(np.zeros_like(lengths), lengths)[: len(tokens)].tolist()


def loader_that_falls_behind(ranks=1):
    """Long records follow the short ones from which the number of steps is taken, so epochs end early."""
    lengths = np.r_[np.full(400, 16), np.random.default_rng(0).integers(20, 65, 400)]
    options = {"sources": [800], "mix": {"weights": [1], "epoch_size": 12}, "shuffle": False, "buckets": None}
    return sb.DataLoader(stream(lengths, sb.TokenBudget(64), rank=0, world_size=ranks, **options))


def ids_in(loader, epoch=None):
    if epoch is not None:
        loader.set_epoch(epoch)
    return [batch.record_ids.tolist() for batch in loader]


def resumed(loader, ranks):
    other = loader_that_falls_behind(ranks)
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return other


def test_set_epoch_far_ahead_gives_the_epoch_of_an_unbroken_run(monkeypatch, caplog):
    monkeypatch.setattr(mixed_epochs, "_QUICK_RECORDS", 1)  # as if an epoch were huge
    unbroken, jumped = loader_that_falls_behind(), loader_that_falls_behind()
    epochs = [ids_in(unbroken) for _ in range(42)]
    assert epochs[40][0][0] < 40 * 12 and not caplog.text

    jumped.set_epoch(40)
    batches = iter(jumped)
    assert [next(batches).record_ids.tolist() for _ in range(2)] == epochs[40][:2]
    assert caplog.text.count("40 earlier epochs") == 1
    again = resumed(jumped, 1)
    assert [ids_in(again), ids_in(again)] == [epochs[40][2:], epochs[41]]
    assert caplog.text.count("earlier epochs") == 1  # the state says where the epoch starts


def test_an_epoch_too_far_to_count_is_refused_but_a_run_goes_on_past_it(monkeypatch):
    loader = loader_that_falls_behind()
    with pytest.raises(ValueError, match=r"1,000,000,000 earlier epochs.*seed="):
        ids_in(loader, 10**9)
    epochs = [ids_in(loader, 0), *(ids_in(loader) for _ in range(41))]

    monkeypatch.setattr(mixed_epochs, "_QUICK_RECORDS", 1)
    monkeypatch.setattr(mixed_epochs, "_MOST_TIMES_QUICK", 3)
    limited = loader_that_falls_behind()
    assert [ids_in(limited) for _ in range(40)] == epochs[:40]
    assert ids_in(resumed(limited, 1)) == epochs[40]


def test_an_earlier_epoch_starts_where_it_did_before_the_ranks_changed():
    loader, epochs = loader_that_falls_behind(), []
    for ranks, count in (1, 37), (5, 4), (3, 4):
        loader = resumed(loader, ranks)
        epochs += [ids_in(loader) for _ in range(count)]
    assert epochs[42] != ids_in(loader_that_falls_behind(3), 42)
    for epoch in 35, 39:
        assert ids_in(resumed(loader, 3), epoch)[0][0] == epochs[epoch][0][0]
    assert ids_in(resumed(loader, 5), 38) == epochs[38]
    assert [ids_in(loader, 42), ids_in(loader), ids_in(loader, 41)] == [epochs[42], epochs[43], epochs[41]]
