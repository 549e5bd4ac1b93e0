"""The promises that are a matter of planning, over many made-up sources and settings."""

import math
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import Case, cases, flat, planned

import streambatch as sb
from streambatch.plan.position import Position

few = settings(max_examples=settings().max_examples // 2)
many = settings(max_examples=settings().max_examples * 3 // 2)
epochs, some_ranks = st.integers(0, 20), st.integers(1, 4)
any_case = st.sampled_from([False, False, False, True]).flatmap(lambda weighted: cases(weighted=weighted))


class Refused(Exception):
    """A case was refused, and rightly so."""


@pytest.fixture(autouse=True)
def no_piece_is_halved(monkeypatch):
    """These tests know a piece by its number. test_long_runs.py follows every token, and so covers the other cases."""

    def refuse(*_):
        raise Refused

    monkeypatch.setattr("streambatch.plan.batches_by_buffer.halved", refuse)


def for_all(*strategies, examples=few):
    """Like `given`. The test may raise `Refused`, but at least three cases in four must be accepted."""

    def decorate(test):
        def run():
            accepted = []

            @examples
            @given(st.tuples(*strategies))
            def one(arguments):
                try:
                    test(*arguments)
                    accepted.append(True)
                except Refused:
                    accepted.append(False)

            one()
            assert sum(accepted) >= 0.75 * len(accepted) > 0

        return run

    return decorate


def or_refused(work, case, ranks, position=Position()):  # noqa: B008
    """What `work` gives, unless there are too few records for the ranks in one of the two documented ways."""
    try:
        return work()
    except ValueError as error:
        if not any(words in str(error) for words in ("cannot be split into the same number", "the epoch is empty")):
            raise
        assert "drop_last" in str(error)
        uneven = planned(case.planner(even_steps=False), ranks, 1, position)
        if "empty" in str(error):  # no more than a short batch for each bucket, and fewer full ones than ranks
            assert len(uneven[-1]) <= 1 or case.options["buckets"] not in ("auto", None) or isinstance(case.size, dict)
        elif isinstance(case.size, list):  # the step before the last has no record to spare
            assert len(uneven[0]) == 1 or len(uneven[0][-2]) == 1
        else:  # there are fewer records than batches would be needed, allowing for the margin between epochs
            assert (len(uneven[0]) + 1) * ranks > len(flat(uneven))
        raise Refused from None


def epoch(case, ranks, number=0, **changes):
    """Each rank's batches, after checking that `len()` foretold their number."""
    loaders = case.loaders(ranks, number, **changes)
    steps = or_refused(lambda: [len(loader) for loader in loaders], case, ranks)
    by_rank = [list(loader) for loader in loaders]
    assert [len(batches) for batches in by_rank] == steps
    return by_rank


def listed_sizes(sizes, first, steps):
    return [sizes[min(step, len(sizes) - 1)] for step in range(first, first + steps)]


@for_all(cases(), some_ranks, epochs, examples=many)
def test_each_record_comes_once_in_as_many_steps_on_every_rank_and_in_every_epoch(case, ranks, number):
    by_rank = case.contents(epoch(case, ranks, number))
    assert flat(by_rank) == case.everything()
    assert all(batch for batches in by_rank for batch in batches)
    assert {len(batches) for batches in by_rank} == {len(case.stream(rank=0, world_size=ranks))}


@for_all(cases(), some_ranks, epochs)
def test_uneven_ranks_differ_by_at_most_one_step(case, ranks, number):
    by_rank = [list(loader) for loader in case.loaders(ranks, number, even_steps=False)]
    assert flat(case.contents(by_rank)) == case.everything()
    assert np.ptp([len(batches) for batches in by_rank]) <= 1


@for_all(cases().filter(lambda case: len(case.lengths[0]) > 40), some_ranks, epochs, examples=settings())
def test_drop_last_leaves_full_batches_in_equal_steps(case, ranks, number):
    by_rank = case.contents(epoch(case, ranks, number, drop_last=True))
    steps, kept = len(case.stream(rank=0, world_size=ranks, drop_last=True)), flat(by_rank)
    assert len(set(kept)) == len(kept) and {len(batches) for batches in by_rank} == {steps}
    if isinstance(case.size, int | list):
        *sizes, following = listed_sizes(np.atleast_1d(case.size), 0, steps + 1)
        assert all([len(batch) for batch in batches] == sizes for batches in by_rank)
        if case.options["buckets"] in ("auto", None):
            assert len(case.everything()) - len(kept) < following * ranks
    elif ranks == 1 and not isinstance(case.size, dict) and not case.options.get("pad_to_bucket"):
        assert kept == case.everything()


@for_all(cases(["budget"]), st.integers(1, 2), epochs, examples=settings())
def test_budgets_hold(case, ranks, number):
    budget = case.size
    for batch in (batch for batches in epoch(case, ranks, number) for batch in batches if len(batch.record_ids) > 1):
        assert len(batch.record_ids) <= (budget.max_records or math.inf)
        for name, values in batch.items():
            rows = batch.lengths[name].tolist() if values.ndim == 1 else [values.shape[1]] * len(values)
            assert sum(row + row**2 / (budget.quadratic or math.inf) for row in rows) <= budget.n + 1e-9


@for_all(cases(["pack"]), some_ranks)
def test_packed_batches_have_one_shape_and_every_token(case, ranks):
    batches = [batch for batches in epoch(case, ranks) for batch in batches]
    assert {batch["a"].shape for batch in batches} == {(case.size.rows, case.size.length)}
    tokens = np.concatenate([batch["a"][batch.mask("a")].numpy() for batch in batches])
    assert sorted(tokens) == sorted(token for length in case.lengths[0] for token in range(length))


@for_all(cases(["listed"]), some_ranks)
def test_listed_sizes_hold_until_the_last_two_steps(case, ranks):
    for batches in epoch(case, ranks):
        sizes, wanted = [len(batch.record_ids) for batch in batches], listed_sizes(case.size, 0, len(batches))
        assert sizes[:-2] == wanted[:-2]
        assert all(size <= limit for size, limit in zip(sizes, wanted, strict=True))


@for_all(cases(["fixed", "per bucket"]), epochs, examples=settings())
def test_one_rank_has_at_most_one_short_batch_per_bucket(case, number):
    bounds = list(case.size) if isinstance(case.size, dict) else case.options["buckets"]
    short, sizes = Counter(), {}
    for batch in map(case.places, epoch(case, 1, number)[0]):
        buckets = {tuple(column[place] for column in case.lengths) for place in batch}
        if bounds != "exact":
            buckets = {() if bounds in ("auto", None) else tuple(np.searchsorted(bounds, one)) for one in buckets}
        (bucket,) = buckets
        sizes[bucket] = list(case.size.values())[bucket[0]] if isinstance(case.size, dict) else case.size
        assert len(batch) <= sizes[bucket]
        short[bucket] += len(batch) < sizes[bucket]
    leftovers_fit_a_buffer = sum(sizes.values()) <= case.options["buffer"] and "sources" not in case.options
    if bounds in ("auto", None) or leftovers_fit_a_buffer:
        assert max(short.values()) <= 1


def stored_order(lengths, size, ranks=1, **options):
    case = Case([lengths], size, {"shuffle": False, "block": 2, **options})
    return [[batch.record_ids.tolist() for batch in loader] for loader in case.loaders(ranks)]


@for_all(st.integers(1, 100), st.integers(1, 9), some_ranks, st.sampled_from([7, 1000]), st.sampled_from([3, "any"]))
def test_stored_order_deals_batches_in_turn(count, size, ranks, buffer, block):
    by_rank = stored_order([1] * count, size, ranks, buckets=None, even_steps=False, buffer=buffer, block=block)
    stored = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    assert by_rank == [stored[rank::ranks] for rank in range(ranks)]


def test_stored_order_splits_only_the_last_step():
    steps = list(zip(*stored_order([1] * 51, 4, 3, buckets=None), strict=True))
    assert [place for step in steps for batch in step for place in batch] == list(range(51))
    assert [[len(batch) for batch in step] for step in steps] == [[4, 4, 4]] * 4 + [[1, 1, 1]]


def test_stored_order_sorts_each_buffer_stably():
    assert stored_order([2, 1, 2, 1, 4, 3, 3, 1], 2, buffer=4) == [[[1, 3], [0, 2], [7, 5], [6, 4]]]


@for_all(cases(["fixed", "budget", "per bucket", "pack"]), st.integers(1, 8), st.integers(2, 4), st.integers(2, 3))
def test_lanes_pin_one_order_for_every_topology(case, lanes, ranks, workers):
    (alone,) = case.contents(epoch(case, 1, lanes=lanes, even_steps=False))
    in_turn = [alone[rank::ranks] for rank in range(ranks)]
    assert case.contents(epoch(case, ranks, lanes=lanes, even_steps=False)) == in_turn
    with_workers = planned(case.planner(lanes=lanes, even_steps=False), ranks, workers)
    assert with_workers == [[[place for place, _ in batch] for batch in batches] for batches in in_turn]
    even = [batch for step in zip(*case.contents(epoch(case, ranks, lanes=lanes)), strict=True) for batch in step]
    if len(alone) + ranks <= len(case.everything()):  # else there were too few records for the usual number of batches
        assert [one for batch in even for one in batch] == [one for batch in alone for one in batch]


@pytest.mark.parametrize("size", [1, [1], sb.TokenBudget(1)], ids=str)
@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_that_cannot_be_evened_out_are_refused(size, shuffle):
    with pytest.raises(ValueError, match=r"10 records .* 4 ranks.*drop_last=True.*even_steps=False"):
        len(Case([[1] * 10], size).stream(shuffle=shuffle, rank=0, world_size=4))


def resume(case, legs, even_steps):
    """Take a share of the steps on each (ranks, workers, share), and all that is left on the last."""
    state, seen = None, []
    for number, (ranks, workers, share) in enumerate(legs, 1):
        loaders = case.loaders(ranks, 3, state, workers, even_steps=even_steps)
        position = Position(3)
        for leg in state["legs"] if state else ():
            position = position.on(*leg[:2]).advanced(leg[2])
        left = or_refused(loaders[-1].__len__, case, ranks, position) - position.steps
        steps = None if number == len(legs) else int(share * left)
        if steps is None or 2 <= steps < left:  # one batch would be a peek, and all of them would end the epoch
            seen += case.contents([list(islice(loader, steps)) for loader in loaders])
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)
    assert flat(seen) == flat(case.contents(case.loaders(1, 3, even_steps=False)))


@for_all(
    any_case,
    st.lists(st.tuples(some_ranks, st.just(0), st.sampled_from([0.3, 0.5, 0.8])), min_size=2, max_size=4),
    st.booleans(),
    examples=settings(),
)
def test_resuming_on_other_ranks_gives_each_remaining_record_once(case, legs, even_steps):
    resume(case, legs, even_steps)


@pytest.mark.parametrize("size", [3, [4, 5], sb.TokenBudget(60), sb.Pack(20, oversize="split")], ids=str)
def test_resuming_large_records_with_other_workers_gives_each_remaining_record_once(size):
    case = Case([(np.arange(90) % 30).tolist()], size, {"block": "large", "buffer": 20})
    resume(case, [(1, 2, 0.3), (2, 0, 0.5), (1, 2, 1)], even_steps=True)


# Workers are processes, and too slow to start for hundreds of cases. These tests ask the planner what they would get.

REPEAT = 1_000_000
some_workers = st.lists(st.integers(1, 4), min_size=2, max_size=3, unique=True)
topologies = st.tuples(st.integers(1, 5), st.integers(1, 3), st.sampled_from([0, 0.1, 0.3, 0.6]))


def items(planner, ranks=1, workers=1, position=Position()):  # noqa: B008
    """Like `planned`, with each record's place, piece and repeat in one number."""
    return planned(planner, ranks, workers, position, lambda one: one.places + 1000 * one.pieces + REPEAT * one.repeats)


@for_all(any_case, st.lists(topologies, min_size=2, max_size=5), st.booleans(), examples=many)
def test_any_topologies_share_out_the_same_records_pieces_and_repeats(case, legs, even):
    position, seen, planner = Position(3), [], case.planner(even_steps=even)
    for number, (ranks, workers, share) in enumerate(legs, 1):
        by_rank = or_refused(lambda: items(planner, ranks, workers, position), case, ranks, position)  # noqa: B023
        steps = [len(batches) for batches in by_rank]
        assert max(steps) - min(steps) <= (not even)
        if isinstance(case.size, list):
            wanted = listed_sizes(case.size, position.steps, max(steps) - 2)
            assert all([len(batch) for batch in batches[: len(wanted)]] == wanted for batches in by_rank)
        taken = max(steps) if number == len(legs) else int(share * max(steps))
        seen += [batches[:taken] for batches in by_rank]
        position = position.on(ranks, workers).advanced(taken)
    assert flat(seen) == sorted(set(flat(items(case.planner(even_steps=False), position=Position(3)))))
    assert "mix" in case.options or flat(seen)[-1] < REPEAT


@for_all(any_case, st.integers(1, 3), st.integers(1, 3), st.sampled_from([False, False, True]))
def test_resuming_on_the_same_topology_changes_nothing(case, ranks, workers, drop_last):
    whole = or_refused(lambda: items(case.planner(drop_last=drop_last), ranks, workers), case, ranks)
    planner = case.planner(drop_last=drop_last)
    for step in range(len(whole[0]), 0, -(len(whole[0]) // 4 + 1)):
        position = Position().on(ranks, workers).advanced(step)
        assert items(planner, ranks, workers, position) == [batches[step:] for batches in whole]


@for_all(cases(), some_workers, st.integers(1, 3), st.sampled_from([0.3, 0.6]), examples=settings())
def test_ranks_with_different_workers_resume_from_their_own_states(case, workers, more, share):
    case = replace(case, options=case.options | {"shuffle": True, "lanes": None})  # or else workers change nothing
    ranks, planner = len(workers), case.planner()
    before = or_refused(lambda: planned(planner, ranks, workers), case, ranks)
    taken = int(share * len(before[0]))
    after = [
        planned(planner, ranks, 1 + (count + more) % 4, Position().on(ranks, count).advanced(taken))[rank]
        for rank, count in enumerate(workers)
    ]
    assert flat([batches[:taken] for batches in before] + after) == [place for place, _ in case.everything()]
    assert {len(batches) for batches in after} == {len(before[0]) - taken}


@pytest.mark.parametrize("size", [4, [4, 5], sb.TokenBudget(100)], ids=str)
def test_the_topology_can_change_hundreds_of_times(size):
    planner, position = Case([np.arange(3200) % 30], size).planner(), Position()
    for change in range(250):
        position = position.on(1 + change % 2, 1).advanced(1)
    rest = flat(planned(planner, 1, 1, position))
    assert 0 < len(set(rest)) == len(rest) < 3200 - 375
    assert flat(planned(planner, 3, 2, position)) == rest


@for_all(cases(weighted=True), st.integers(1, 2))
def test_mixtures_keep_their_shares_and_repeat_nothing_early(case, ranks):
    mix, firsts = case.options["mix"], np.cumsum([0, *case.options["sources"][:-1]])
    seen, loaders = np.zeros(len(case.lengths[0]), int), case.loaders(ranks, even_steps=False)
    for _ in range(3):
        counts = np.bincount([place for place, at in flat(case.contents(loaders)) if not at], minlength=len(seen))
        seen += counts
        assert counts.sum() == mix["epoch_size"]
        assert all(np.ptp(source) <= 1 for source in np.split(seen, firsts[1:]))
        if mix["by"] == "length":
            per_weight = np.add.reduceat(seen * np.maximum(case.lengths[0], 1), firsts) / mix["weights"]
            assert np.ptp(per_weight) <= max(*case.lengths[0], 1)
        else:
            exact = np.array(mix["weights"]) * mix["epoch_size"] / sum(mix["weights"])
            assert (abs(np.add.reduceat(counts, firsts) - exact) < 1).all()
