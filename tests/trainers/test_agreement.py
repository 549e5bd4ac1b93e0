"""Ranks that disagree are refused, and ranks that merely do different things are not."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks, write_numbered

import streambatch as sb

RECORDS = 96


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return sb.Records(write_numbered(tmp_path_factory.mktemp("agreement") / "data", RECORDS))


def loader_of(source, workers=0, size=4, **options):
    return sb.DataLoader(sb.BatchStream(source, size, **options), num_workers=workers)


def train(batches):
    """The records' numbers, with a collective at each step."""
    seen = []
    for batch in batches:
        dist.all_reduce(torch.ones(1))
        seen += batch.record_ids.tolist()
    return seen


def complaint(action):
    """What the second rank to run `action` is told. No collective comes between, and the first waits for nobody."""
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    key = f"turn {store.add(f'turns of {dist.get_rank()}', 1)}"
    if dist.get_rank():
        store.wait([key])
    try:
        action()
    except ValueError as error:
        return str(error)
    finally:
        store.set(key, "")


def test_disagreements_are_refused(records):
    def rank():
        me = dist.get_rank()
        other_epoch, only_one_loads, torchs = loader_of(records), loader_of(records), loader_of(records).dataset
        other_epoch.set_epoch(me)
        torchs.set_epoch(me)
        train(islice(saver := loader_of(records), 3))
        if me == 0:
            only_one_loads.load_state_dict(saver.state_dict())
        loaders = [
            loader_of(records, seed=me),
            loader_of(records[me:]),
            loader_of(records, size=4 + me, rank=me, world_size=2),
            other_epoch,
            torch.utils.data.DataLoader(torchs, batch_size=None, num_workers=1),
            only_one_loads,
        ]
        return [complaint(lambda loader=loader: list(islice(loader, 2))) for loader in loaders]

    first, second = on_ranks(2, rank)
    assert first == [None] * 6
    words = ["seed is 1 on rank 1 but 0 on rank 0", "data is", "batch_size is", "of epoch 1", "of epoch 1", "step 3"]
    assert all(word in message for word, message in zip(words, second, strict=True))


def test_a_rank_that_got_ahead_on_its_own_is_refused(records):
    def rank():
        loader = loader_of(records)
        if dist.get_rank() == 0:
            list(islice(loader, 3))
        train(loader)

    with pytest.raises(AssertionError, match="disagree about their position"):
        on_ranks(2, rank)


def test_ranks_may_do_different_things(records):
    def rank():
        me, seen = dist.get_rank(), []
        if me == 0:
            list(loader_of(records[:10], seed=7, size=1))
        loader, valid = (loader_of(part, shuffle=part is records) for part in (records, records[:40]))
        list(loader_of(records, seed=me, rank=0, world_size=1))
        if me == 1:
            next(iter(loader))
        for epoch in range(3):
            loader.set_epoch(epoch)
            seen.append(train(loader))
            if me == 0:
                list(valid)
                loader.set_epoch(99)
                list(loader)
            train(valid)
        first = train(islice(loader := loader_of(records), 3))
        (restarted := loader_of(records, 1)).load_state_dict(loader.state_dict())
        return [*seen, first + train(restarted)]

    for shares in zip(*on_ranks(2, rank), strict=True):
        assert sorted(shares[0] + shares[1]) == list(range(RECORDS))


def test_ranks_with_different_workers_resume_only_their_own_states(records):
    def rank():
        me = dist.get_rank()
        seen = train(islice(loader := loader_of(records, 2 * me), 4))
        dist.all_gather_object(states := [None, None], loader.state_dict())
        (own := loader_of(records, me)).load_state_dict(states[me])
        seen += train(islice(own, 2))
        assert own.state_dict()["rank"] == me
        (unmarked := loader_of(records, 2 * me)).load_state_dict(states[0] | {"rank": None})
        message = complaint(lambda: list(unmarked))
        own.load_state_dict(own.state_dict())
        return seen + train(own), states[0], message

    (first, state, _), (second, _, message) = on_ranks(2, rank)
    assert sorted(first + second) == list(range(RECORDS))
    assert "one state with different numbers of workers" in message
    for place in ({"rank": 1, "world_size": 2}, {"rank": 0, "world_size": 3}):
        (loader := loader_of(records, **place)).load_state_dict(state)
        with pytest.raises(ValueError, match=r"only for rank 0 of 2.*set_epoch\(1\)"):
            list(loader)
        loader.set_epoch(1)
        assert len(list(loader)) == len(loader)
