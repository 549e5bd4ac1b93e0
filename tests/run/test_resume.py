import json
import math
import shutil
from itertools import islice

import pytest
from support.samples import checked_ids, plain, with_noise, write_tokens
from torch.utils.data import DataLoader as TorchLoader

import streambatch as sb

KINDS = {
    "fixed": {"batch_size": 37, "buckets": None},
    "fixed, auto": {"batch_size": 37},
    "listed": {"batch_size": [50, 10, 41]},
    "budget": {"batch_size": sb.TokenBudget(1500)},
    "explicit": {"batch_size": 45, "buckets": [20, 40]},
    "exact": {"batch_size": sb.TokenBudget(500), "buckets": "exact"},
    "per bucket": {"batch_size": {20: 50, math.inf: 30}},
    "pack": {"batch_size": sb.Pack(256, rows=5)},
    "stored order": {"batch_size": 37, "shuffle": False},
    "lanes": {"batch_size": sb.TokenBudget(1500), "lanes": 4},
}


def loader(data, workers=0, persistent=False, **options):
    options = {"batch_size": 16, "length": "tokens", "buffer_size": "300KB", "transform": with_noise} | options
    return sb.DataLoader(sb.BatchStream(data, **options), num_workers=workers, persistent_workers=persistent)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, *arguments, **options):
    fresh = loader(*arguments, **options)
    fresh.load_state_dict(state)
    return fresh


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_at_every_step_changes_nothing(data, kind):
    data = sb.Records(data)[:60] if kind == "exact" else data
    unbroken = loader(data, **KINDS[kind])
    states, batches = [saved(unbroken)], []
    for _ in range(2):
        for batch in unbroken:
            batches += plain([batch])
            states.append(saved(unbroken))
    for step in range(len(unbroken) + 2):
        again = resumed(states[step], data, **KINDS[kind])
        assert saved(again) == states[step]
        rest = []
        while again.epoch < 2:
            rest += plain(again)
        assert rest == batches[step:]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("transform", [None, with_noise])
def test_resuming_twice_with_workers(data, persistent, transform):
    def run(state=None):
        fresh = loader(data, 3, persistent, batch_size=[9, 20, 13], transform=transform)
        fresh.load_state_dict(state or fresh.state_dict())
        return fresh

    unbroken, first = run(), run()
    wanted = plain(unbroken) + plain(unbroken)
    got = plain(islice(first, 4))
    second = run(saved(first))
    got += plain(islice(second, 7))
    first.load_state_dict(saved(second))
    assert got + plain(first) + plain(first) == wanted


@pytest.mark.parametrize("kind", ["fixed", "listed", "budget", "explicit", "pack", "stored order", "lanes"])
def test_resuming_on_other_topologies(tmp_path, lengths, kind):
    data, state, seen, steps = write_tokens(tmp_path, [*lengths] * 4), None, [], 0
    for ranks, workers, take in [(3, 2, 2), (2, 0, 3), (5, 1, 2), (4, 0, None)]:
        loaders = [loader(data, workers, rank=r, world_size=ranks, transform=None, **KINDS[kind]) for r in range(ranks)]
        for one in loaders:
            one.load_state_dict(state or one.state_dict())
        (total,) = {len(one) for one in loaders}
        by_rank = [list(islice(one, take)) for one in loaders]
        (taken,) = {len(batches) for batches in by_rank}
        seen += [i for batches in by_rank for i in checked_ids(batches)]
        state, steps = saved(loaders[0]), steps + taken
        assert all(saved(one) == state for one in loaders) and len(json.dumps(state)) < 4000
    assert sorted(seen) == list(range(1600)) and total == steps
    assert len(loaders[0]) == len(loader(data, rank=0, world_size=4, **KINDS[kind]))


def test_epoch_rules(data):
    one = loader(data)
    first = checked_ids(islice(one, 3))
    state = saved(one)
    one.set_epoch(0)
    whole = checked_ids(one)
    assert whole[: len(first)] == first, "set_epoch starts an unfinished epoch again"
    assert one.epoch == 1 and checked_ids(islice(one, len(one))) != whole
    assert one.epoch == 2, "a pass is finished once its last batch is out"

    one.load_state_dict(state)
    one.set_epoch(0)
    assert checked_ids(islice(one, 2)) == whole[48:80], "a position survives set_epoch(same epoch)"
    one.set_epoch(0)
    assert checked_ids(one) == whole, "and applies to one pass only"
    finished = saved(one)

    one.load_state_dict(state)
    one.set_epoch(1)
    assert len(checked_ids(one)) == 400

    one.load_state_dict(finished)
    one.set_epoch(0)
    assert list(one) == [] and one.epoch == 1


def test_uneven_ranks_finish_with_the_same_state(data):
    loaders = [loader(data, rank=rank, world_size=3, even_steps=False) for rank in range(3)]
    assert [len(list(one)) for one in loaders] == [9, 8, 8]
    assert saved(loaders[0]) == saved(loaders[2])


def test_a_late_resume_reads_only_what_is_left(data):
    one = loader(data, buffer_size="90KB")
    states = [saved(one) for _ in one]
    late = resumed(states[-3], data, buffer_size="90KB")
    assert len(list(late)) == 2 and late.stats().bytes_read < one.stats().bytes_read / 4


def test_other_settings_and_data_are_refused_but_a_move_is_not(data, lengths, tmp_path):
    one = loader(data)
    wanted = plain(islice(one, 4))
    one = loader(data)
    list(islice(one, 2))
    state = saved(one)
    with pytest.raises(ValueError, match="other data or settings: seed was 0 and is now 1"):
        resumed(state, data, batch_size=8, seed=1)
    for other in (sb.Records(data)[1:], write_tokens(tmp_path / "other", lengths[::-1])):
        with pytest.raises(ValueError, match=r"data was '400 records #\w+' and is now '\d+ records #"):
            resumed(state, other)
    assert plain(islice(resumed(state, shutil.copytree(data, tmp_path / "moved")), 2)) == wanted[2:]


def test_foreign_and_newer_states_are_refused(data):
    state = saved(loader(data))
    with pytest.raises(ValueError, match="version 3, newer than 2; upgrade"):
        resumed(state | {"version": 3}, data)
    for broken in ({}, None, state | {"legs": [[1, 1, -4]]}, state | {"epoch": "3"}):
        with pytest.raises(ValueError, match="not a state from streambatch"):
            resumed(broken, data)


def test_a_state_of_another_plan_is_refused_unless_its_epoch_is_over(data):
    one = loader(data)
    states = [saved(one) for _ in one]
    with pytest.raises(ValueError, match=r"another plan of epoch 0.*set_epoch\(1\)"):
        resumed(states[3] | {"plan": states[3]["plan"][::-1]}, data)
    assert states[-1]["plan"] is None


def test_the_state_stays_small(data):
    source = sb.mix([data] * 30, [1 / n for n in range(1, 31)])
    state = saved(loader(source, batch_size=list(range(1, 5000))))
    assert len(json.dumps(state | {"legs": [[1024, 8, 10_000]] * 70})) < 4000


def test_torchs_loader_refuses_to_checkpoint_rather_than_replay(data):
    stream = sb.BatchStream(data, 16)
    list(islice(stream, 2))
    state = stream.state_dict()
    list(islice(TorchLoader(stream, batch_size=None, num_workers=1), 2))
    with pytest.raises(RuntimeError, match=r"use sb\.DataLoader"):
        stream.state_dict()
    stream.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"use sb\.DataLoader"):
        list(TorchLoader(stream, batch_size=None, num_workers=1))
