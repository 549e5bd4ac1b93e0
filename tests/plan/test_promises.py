"""The promises that are a matter of planning alone, over many made-up indexes."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.plans import cases, epoch, mixtures, places, planner

from streambatch.plan.mixing import quotas_of
from streambatch.plan.packing import PIECE_SHIFT, PLACE_MASK
from streambatch.plan.position import Position
from streambatch.plan.sizes import Pack, TokenBudget

many = settings(max_examples=max(200, settings().max_examples))
ranks_and_workers = st.lists(st.integers(1, 4), min_size=1, max_size=5)


def epoch_or_reject(case, workers, number=0, **changes):
    """Ranks cannot be evened out only where there are fewer records than the batches they would need."""
    try:
        return epoch(case.planner(**changes), len(workers), workers, Position(number))
    except ValueError as error:
        assert "drop_last" in str(error) and "even_steps" in str(error)
        uneven = epoch(case.planner(**changes, even_steps=False), len(workers))
        if not isinstance(case.size, tuple):
            assert max(map(len, uneven)) * len(workers) > len(places(uneven))
        assume(False)


@many
@given(cases(), ranks_and_workers, st.integers(0, 20))
def test_each_record_comes_once_in_equal_steps(case, workers, number):
    by_rank = epoch_or_reject(case, workers, number)
    assert places(by_rank) == case.items()
    assert all(batch for batches in by_rank for batch in batches)
    assert {len(batches) for batches in by_rank} == {len(epoch(case.planner(), len(workers))[0])}


@given(cases(), ranks_and_workers, st.integers(0, 20))
def test_uneven_ranks_differ_by_at_most_one_step(case, workers, number):
    by_rank = epoch(case.planner(even_steps=False), len(workers), workers, Position(number))
    steps = [len(batches) for batches in by_rank]
    assert places(by_rank) == case.items()
    assert max(steps) - min(steps) <= 1
    assert steps == [len(batches) for batches in epoch(case.planner(even_steps=False), len(workers))]


@many
@given(cases(), ranks_and_workers, st.integers(0, 20))
def test_drop_last_leaves_full_batches_in_equal_steps(case, workers, number):
    try:
        steps = len(epoch(case.planner(drop_last=True), len(workers))[0])
    except ValueError as error:
        assert "empty" in str(error)
        return
    by_rank = epoch(case.planner(drop_last=True), len(workers), workers, Position(number))
    assert len(set(places(by_rank))) == len(places(by_rank))
    for batches in by_rank:
        assert len(batches) == steps
        if isinstance(case.size, int | tuple):
            sizes = case.size if isinstance(case.size, tuple) else (case.size,)
            assert [len(batch) for batch in batches] == [sizes[min(step, len(sizes) - 1)] for step in range(steps)]
    if len(workers) == 1 and isinstance(case.size, TokenBudget | Pack) and not case.options.get("pad_to_bucket"):
        assert places(by_rank) == case.items()


@many
@given(cases(kinds=["budget"]), ranks_and_workers, st.integers(0, 5))
def test_budgets_hold(case, workers, number):
    budget, options = case.size, case.options
    for batch in (batch for batches in epoch_or_reject(case, workers, number) for batch in batches):
        assert len(batch) <= (budget.max_records or math.inf)
        for column in case.lengths if len(batch) > 1 else ():
            lengths = [column[place] for place in batch]
            if options["pad_to_bucket"]:
                lengths = [next((b for b in options["buckets"] if b >= length), max(column)) for length in lengths]
            lengths = [
                math.ceil(length / options.get("multiple", 1)) * options.get("multiple", 1) for length in lengths
            ]
            costs = [length + length**2 / (budget.quadratic or math.inf) for length in lengths]
            assert (sum(costs) if options.get("concat") else len(costs) * max(costs)) <= budget.n + 1e-9


@given(cases(kinds=["pack"]), ranks_and_workers)
def test_packed_batches_fit_their_rows(case, workers):
    width = case.size.length
    for batch in (batch for batches in epoch_or_reject(case, workers) for batch in batches):
        rows = [0]
        for item in batch:
            length = min(width, case.lengths[0][item & PLACE_MASK] - (item >> PIECE_SHIFT) * width)
            rows += [0] * (rows[-1] + length > width)
            rows[-1] += length
        assert len(rows) <= case.size.rows


@many
@given(cases(kinds=["listed"]), ranks_and_workers)
def test_listed_sizes_hold_until_the_last_two_steps(case, workers):
    for batches in epoch_or_reject(case, workers):
        wanted = [case.size[min(step, len(case.size) - 1)] for step in range(len(batches))]
        sizes = [len(batch) for batch in batches]
        assert sizes[:-2] == wanted[:-2]
        assert all(size <= limit for size, limit in zip(sizes, wanted, strict=True))


@many
@given(cases(kinds=["fixed", "per bucket"]), st.integers(1, 4), st.integers(0, 5))
def test_one_rank_has_at_most_one_short_batch_per_bucket(case, workers, number):
    bounds = list(case.size) if isinstance(case.size, dict) else case.options["buckets"]
    short, buckets = Counter(), set()
    for batch in epoch(case.planner(), 1, workers, Position(number))[0]:
        keys = {tuple(column[place] for column in case.lengths) for place in batch}
        if bounds != "exact":
            keys = {() if bounds in ("auto", None) else tuple(np.searchsorted(bounds, key)) for key in keys}
        (key,) = keys
        size = list(case.size.values())[key[0]] if isinstance(case.size, dict) else case.size
        assert len(batch) <= size
        short[key] += len(batch) < size
        buckets.add((key, size))
    if (
        buckets == {((), case.size)}
        if bounds in ("auto", None)
        else sum(s for _, s in buckets) <= case.options["buffer"]
    ):
        assert max(short.values()) <= 1


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 4), st.integers(1, 4), st.sampled_from([7, 1000]))
def test_stored_order_deals_batches_in_turn(count, size, ranks, workers, buffer):
    plan = planner(np.ones(count, int), size, buckets=None, shuffle=False, even_steps=False, block=3, buffer=buffer)
    stored = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    assert epoch(plan, ranks, workers) == [stored[rank::ranks] for rank in range(ranks)]


def test_stored_order_splits_only_the_last_step():
    by_rank = epoch(planner(np.ones(51, int), 4, buckets=None, shuffle=False), 3, 2)
    steps = list(zip(*by_rank, strict=True))
    assert [place for step in steps for batch in step for place in batch] == list(range(51))
    assert [[len(batch) for batch in step] for step in steps] == [[4, 4, 4]] * 4 + [[1, 1, 1]]


def test_stored_order_sorts_each_buffer_stably():
    plan = planner(np.array([2, 1, 2, 1, 4, 3, 3, 1]), 2, shuffle=False, block=2, buffer=4)
    assert epoch(plan) == [[[1, 3], [0, 2], [7, 5], [6, 4]]]


@given(cases(kinds=["fixed", "budget", "per bucket", "pack"]), st.integers(1, 8), st.integers(1, 4), st.integers(1, 3))
def test_lanes_pin_one_order_for_every_topology(case, lanes, ranks, workers):
    alone = epoch(case.planner(lanes=lanes, even_steps=False))[0]
    uneven = epoch(case.planner(lanes=lanes, even_steps=False), ranks, workers)
    assert uneven == [alone[rank::ranks] for rank in range(ranks)]
    even = [
        batch for step in zip(*epoch_or_reject(case, [workers] * ranks, lanes=lanes), strict=True) for batch in step
    ]
    if len(alone) + ranks <= len(case.items()):  # else there were too few records for the usual number of batches
        assert [place for batch in even for place in batch] == [place for batch in alone for place in batch]


def test_ranks_that_cannot_be_evened_out_are_refused():
    for size in (1, (1,), TokenBudget(1)):
        for shuffle in (True, False):
            with pytest.raises(ValueError, match=r"10 records .* 4 ranks.*drop_last=True.*even_steps=False"):
                planner(np.ones(10, int), size, shuffle=shuffle).deal(Position().on(4, 1))


topologies = st.tuples(st.integers(1, 5), st.integers(1, 3), st.floats(0, 1))


@many
@given(cases() | mixtures(), st.lists(topologies, min_size=2, max_size=5), st.booleans())
def test_resuming_on_any_topologies_gives_each_remaining_record_once(case, changes, even):
    position, seen, plan = Position(3), [], case.planner(even_steps=even)
    for number, (ranks, workers, share) in enumerate(changes, 1):
        try:
            by_rank = epoch(plan, ranks, workers, position)
        except ValueError as error:
            assert "cannot be split" in str(error)
            assume(False)
        steps = [len(batches) for batches in by_rank]
        assert max(steps) - min(steps) <= (not even)
        taken = max(steps) if number == len(changes) else int(share * max(steps) / 1.5)
        if isinstance(case.size, tuple):
            wanted = [case.size[min(position.steps + step, len(case.size) - 1)] for step in range(max(steps) - 2)]
            assert all([len(batch) for batch in batches[: len(wanted)]] == wanted for batches in by_rank)
        seen += [batches[:taken] for batches in by_rank]
        position = position.on(ranks, workers).advanced(taken)
    assert places(seen) == places(epoch(case.planner(even_steps=False), position=Position(3)))


@given(cases(most=100) | mixtures(), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_resuming_on_the_same_topology_changes_nothing(case, ranks, workers, drop_last):
    try:
        whole = epoch(case.planner(drop_last=drop_last), ranks, workers)
    except ValueError:
        assume(False)
    plan = case.planner(drop_last=drop_last)
    for step in range(0, len(whole[0]) + 1, len(whole[0]) // 8 + 1):
        position = Position().on(ranks, workers).advanced(step)
        assert epoch(plan, ranks, workers, position) == [batches[step:] for batches in whole]


@given(cases(), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=2, max_size=4), st.floats(0, 1))
def test_ranks_with_different_workers_resume_from_their_own_states(case, workers, share):
    ranks, before = len(workers), epoch_or_reject(case, [old for old, _ in workers])
    taken = int(share * len(before[0]))
    after = [
        epoch(case.planner(), ranks, new, Position().on(ranks, old).advanced(taken))[rank]
        for rank, (old, new) in enumerate(workers)
    ]
    assert places([batches[:taken] for batches in before] + after) == case.items()
    assert {len(batches) for batches in after} == {len(before[0]) - taken}


@pytest.mark.parametrize("size", [4, (4, 5), TokenBudget(100)])
def test_the_topology_can_change_hundreds_of_times(size):
    plan, position = planner(np.arange(4000) % 30, size, buffer=2000), Position()
    for change in range(250):
        position = position.on(1 + change % 2, 1).advanced(1)
    rest = epoch(plan, 1, 1, position)
    assert 0 < len(set(places(rest))) == len(places(rest)) < 4000 - 375
    assert places(epoch(plan, 3, 2, position)) == places(rest)


@settings(max_examples=settings().max_examples // 2)
@given(mixtures(), st.integers(1, 3))
def test_mixtures_keep_their_shares_and_repeat_nothing_early(case, ranks):
    recipe, edges = case.options["recipe"], np.cumsum([0, *case.options["sources"]])
    seen = np.zeros(edges[-1], int)
    plan = case.planner(even_steps=False)
    for number in range(4):
        by_rank = epoch(plan, ranks, 2, Position(number))
        counts = np.bincount(places(by_rank), minlength=len(seen))
        seen += counts
        assert counts.sum() == recipe.size
        assert np.ptp([len(batches) for batches in by_rank]) <= 1
        assert all(np.ptp(source) <= 1 for source in np.split(seen, edges[1:-1]))
        if recipe.by_length:
            paces = np.add.reduceat(seen * np.maximum(case.lengths[0], 1), edges[:-1]) / recipe.weights
            assert np.ptp(paces) <= max(*case.lengths[0], 1)
        else:
            assert np.add.reduceat(counts, edges[:-1]).tolist() == quotas_of(recipe.weights, recipe.size)
