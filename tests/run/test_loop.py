"""Which epoch comes next, whatever a training loop does with its iterators."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.samples import write_tokens
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

import streambatch as sb

STEPS = 6


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sb.Records(write_tokens(tmp_path_factory.mktemp("small") / "data", [3] * 4 * STEPS))


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def epoch_of(source, epoch, workers=0, size=4):
    loader = sb.DataLoader(sb.BatchStream(source, size), num_workers=workers)
    loader.set_epoch(epoch)
    return ids(loader)


def place(loader):
    state = loader.state_dict()
    return (state["epoch"] + 1, 0) if state["finished"] else (state["epoch"], state["steps"])


ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["peek", "kept peek", "restart"]), st.just(0)),
    st.tuples(st.just("set_epoch"), st.integers(0, 3)),
    st.tuples(st.sampled_from(["loop", "loop with peeks", "failing loop"]), st.integers(2, STEPS + 1)),
)


@given(st.lists(ACTIONS, max_size=8), st.sampled_from([4, 4 * STEPS]))
def test_any_sequence_of_loops_follows_the_rules(small, actions, size):
    """The model is two places: where the next loop starts, and where a checkpoint would resume."""
    loader, kept = sb.DataLoader(sb.BatchStream(small, size)), []
    upcoming = saved = (0, 0)
    for action, number in actions:
        epoch, first = upcoming
        wanted = epoch_of(small, epoch, size=size)[first:]
        if action == "peek":
            assert ids(islice(loader, 1)) == wanted[:1]
        elif action == "kept peek":
            kept.append(iter(loader))
            assert ids([next(kept[-1])]) == wanted[:1]
            continue
        elif action == "restart":
            if kept:
                continue
            state, loader = loader.state_dict(), sb.DataLoader(sb.BatchStream(small, size))
            loader.load_state_dict(state)
            upcoming = saved
        elif action == "set_epoch":
            if kept or (loader.state_dict()["finished"] and number == epoch - 1):
                continue
            loader.set_epoch(number)
            upcoming = saved = upcoming if number == epoch else (number, 0)
        else:
            got = []
            try:
                for batch in loader:
                    got += ids([batch])
                    if action == "loop with peeks":
                        next(iter(loader))
                    saved = (epoch + 1, 0) if len(got) == len(wanted) else (epoch, first + len(got))
                    assert place(loader) == saved
                    if len(got) == number:
                        if action == "failing loop":
                            raise KeyboardInterrupt
                        break
            except KeyboardInterrupt:
                pass
            assert got == wanted[:number]
            upcoming, kept = (epoch + 1, 0), []
        if not kept:
            assert (loader.epoch, place(loader)) == (upcoming[0], saved)


def test_a_pass_under_way_wins_over_peeks(small):
    loader = sb.DataLoader(sb.BatchStream(small, 4))
    for step, _ in enumerate(loader, 1):
        next(iter(loader))
        kept = iter(loader)
        next(kept)
        assert loader.state_dict()["steps"] == loader.stats().batches == step
    assert place(loader) == (1, 0)


class Wrapper(IterableDataset):
    def __init__(self, stream, repeats=1, epoch=None):
        self.stream, self.repeats, self.epoch = stream, repeats, epoch

    def __iter__(self):
        if self.epoch is not None:
            self.stream.set_epoch(self.epoch)
        for _ in range(self.repeats):
            yield from self.stream


LOADERS = {
    "plain": lambda stream: stream,
    "torch": lambda stream: TorchLoader(stream, batch_size=None),
    "ours, persistent": lambda stream: sb.DataLoader(stream, num_workers=2, persistent_workers=True),
    "torch, workers": lambda stream: TorchLoader(stream, batch_size=None, num_workers=2),
    "torch, persistent": lambda stream: TorchLoader(stream, batch_size=None, num_workers=2, persistent_workers=True),
    "torch, wrapped": lambda stream: TorchLoader(Wrapper(stream), batch_size=None, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_loader_moves_on_after_a_pass_but_not_after_a_peek(small, kind):
    loader = LOADERS[kind](stream := sb.BatchStream(small, 4))
    bystander = sb.BatchStream(small, 4)
    wanted = [epoch_of(small, epoch, getattr(loader, "num_workers", 0)) for epoch in range(3)]
    assert ids(islice(loader, 1)) == wanted[0][:1]
    assert ids(loader) == wanted[0] and stream.epoch == 1
    assert ids(islice(loader, 2)) == wanted[1][:2]
    assert ids(islice(loader, 1)) == wanted[2][:1]
    assert ids(loader) == wanted[2]
    stream.set_epoch(1)
    assert ids(loader) == wanted[1]
    assert (stream.epoch, bystander.epoch) == (2, 0)


def test_a_dataset_around_the_stream_may_repeat_it_and_set_its_epoch(small):
    loader = TorchLoader(Wrapper(sb.BatchStream(small, 4), repeats=2, epoch=5), batch_size=None, num_workers=1)
    assert ids(loader) == epoch_of(small, 5) + epoch_of(small, 6)


def test_loaders_side_by_side(small):
    stream, other = sb.BatchStream(small, 4), sb.BatchStream(small, 8)
    one, twin, shorter = sb.DataLoader(stream), sb.DataLoader(stream), sb.DataLoader(other)
    assert [ids(pair) for pair in zip(one, twin, strict=True)] == [[batch] * 2 for batch in epoch_of(small, 0)]
    assert ids(batch for batch, _ in zip(twin, shorter, strict=False)) == epoch_of(small, 1)[:3]
    assert (one.epoch, shorter.epoch) == (2, 1)


def test_a_pass_within_a_pass_does_not_derail_it(small):
    loader = sb.DataLoader(sb.BatchStream(small, 4))
    for step, _ in enumerate(loader, 1):
        assert loader.state_dict()["steps"] == step
        if step == 3:
            list(loader)
    assert loader.epoch == 1


def worker_of(records):
    return torch.multiprocessing.current_process().pid


def test_a_peek_does_not_take_over_persistent_workers(small):
    loader = sb.DataLoader(sb.BatchStream(small, 4, collate=worker_of), num_workers=1, persistent_workers=True)
    workers = [next(iter(loader))]
    for step, worker in enumerate(loader):
        workers.append(worker)
        if step == 2:
            assert next(iter(loader)) != worker
    assert workers + list(loader) == workers[:1] * (1 + 2 * STEPS)


@pytest.mark.parametrize("kind", ["plain", "torch", "ours, persistent", "torch, persistent"])
def test_a_loop_of_peeks_is_refused(small, kind):
    loader = LOADERS[kind](sb.BatchStream(small, 4))
    with pytest.raises(RuntimeError, match=r"for batch in loader"):
        for _ in range(40):
            next(iter(loader))
    assert len(list(loader)) == STEPS


def test_peeks_between_real_steps_are_fine_unless_they_feed_every_step(small):
    train, valid, whole = (sb.DataLoader(sb.BatchStream(small, size)) for size in (1, 4, 4 * STEPS))
    for _ in range(4):
        for step, _ in enumerate(train):
            next(iter(train)), next(iter(whole))
            if step % 2:
                next(iter(valid))
    with pytest.raises(RuntimeError, match="peek"):
        for _ in range(2):
            for _ in train:
                next(iter(valid))


def draws(records):
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def drawing(source, kind=sb.DataLoader, rank=0, **options):
    stream = sb.BatchStream(source, 2, collate=draws, rank=rank, world_size=2)
    return kind(stream, batch_size=None, num_workers=2, **options)


def as_torch_advises(worker):
    np.random.seed(seed := torch.initial_seed() % 2**32)
    random.seed(seed)


def test_global_generators_in_workers_differ_everywhere_and_resume(small):
    loader = drawing(small, persistent_workers=True)
    first, second = list(loader), list(islice(loader, 3))
    (resumed := drawing(small)).load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert second + list(resumed) == (second := list(loader))
    assert len(np.unique([first, second, list(drawing(small, rank=1))])) == 3 * 3 * STEPS
    assert list(drawing(small, TorchLoader, worker_init_fn=as_torch_advises)) == first
    assert list(drawing(small, generator=torch.Generator().manual_seed(1))) != first


def test_a_generator_that_the_user_seeds_is_left_alone(small):
    own = np.array(list(drawing(small, worker_init_fn=np.random.seed)))
    assert own[::2, 1].tolist() == np.random.RandomState(0).rand(3).tolist()
    assert own[:, ::2].tolist() == np.array(list(drawing(small)))[:, ::2].tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_generators_of_the_training_process_are_not_touched(small, workers):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    list(sb.DataLoader(sb.BatchStream(small, 4, transform=dict), num_workers=workers))
    assert states() == before
