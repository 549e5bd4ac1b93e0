import copy
import itertools

import pytest
from support.ranks import on_ranks, write_numbered
from torchdata.stateful_dataloader import StatefulDataLoader

import streambatch as sb

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
EPOCHS = 3
SETUPS = pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, True), (2, False), (3, True)])


def with_noise(record, rng):
    return {**record, "noise": rng.random()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("torchdata") / "data", 70)


def loader_of(folder, workers, persistent, state=None, *, transform=with_noise, rank=1, world_size=2):
    stream = sb.BatchStream(
        folder, 5, length="input_ids", buffer_size="32KB", transform=transform, rank=rank, world_size=world_size
    )
    loader = StatefulDataLoader(stream, batch_size=None, num_workers=workers, persistent_workers=persistent)
    if state:
        loader.load_state_dict(copy.deepcopy(state))
    return loader


def run(loader, epochs):
    """Every batch, with the state after it."""
    for epoch in epochs:
        loader.dataset.set_epoch(epoch)
        for batch in loader:
            yield (epoch, batch.record_ids.tolist(), batch.noise.tolist()), copy.deepcopy(loader.state_dict())


def batches(steps):
    return [batch for batch, _ in steps]


@SETUPS
def test_resume_at_any_step_and_again(folder, workers, persistent):
    whole = list(run(loader_of(folder, workers, persistent), range(EPOCHS)))
    steps = len(whole) // EPOCHS
    assert steps == 7
    for taken in (1, steps - 1, steps, steps + 2, 2 * steps):
        (epoch, *_), state = whole[taken - 1]
        rest = list(run(loader_of(folder, workers, persistent, state), range(epoch, EPOCHS)))
        assert batches(rest) == batches(whole[taken:])

        (epoch, *_), state = rest[0]
        again = run(loader_of(folder, workers, persistent, state), range(epoch, EPOCHS))
        assert batches(again) == batches(whole[taken + 1 :])


@SETUPS
@pytest.mark.parametrize("edge", ["before the first batch", "after the last batch", "after the loop"])
def test_resume_between_epochs(folder, workers, persistent, edge):
    loader = loader_of(folder, workers, persistent)
    *_, (_, state) = run(loader, [0])
    if edge == "before the first batch":
        loader.dataset.set_epoch(1)
        iter(loader)
    if edge != "after the last batch":
        state = copy.deepcopy(loader.state_dict())
    expected = batches(run(loader, range(1, EPOCHS)))

    rest = list(run(loader_of(folder, workers, persistent, state), range(1, EPOCHS)))
    assert batches(rest) == expected
    assert batches(run(loader_of(folder, workers, persistent, rest[1][1]), range(1, EPOCHS))) == expected[2:]
    assert batches(run(loader_of(folder, workers, persistent, rest[6][1]), range(2, EPOCHS))) == expected[7:]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_epochs_follow_each_other_without_set_epoch_also_after_a_resume(folder, workers, persistent):
    def passes(loader, count):
        return [batch.record_ids.tolist() for _ in range(count) for batch in loader]

    loader = loader_of(folder, workers, persistent)
    first = passes(loader, 1)
    second = [(batch.record_ids.tolist(), copy.deepcopy(loader.state_dict())) for batch in loader]
    after_the_loop, third = copy.deepcopy(loader.state_dict()), passes(loader, 1)
    assert first != [batch for batch, _ in second] != third
    for taken in (3, 7):
        rest = [batch for batch, _ in second[taken:]]
        assert passes(loader_of(folder, workers, persistent, second[taken - 1][1]), 2) == rest + third
    assert passes(loader_of(folder, workers, persistent, after_the_loop), 1) == third

    next(iter(peeked := loader_of(folder, workers, persistent, second[2][1])))
    if workers:
        with pytest.raises(RuntimeError, match="load the state again"):
            passes(peeked, 1)
        peeked.load_state_dict(copy.deepcopy(second[2][1]))
    assert len(passes(peeked, 1)) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_is_replayed(folder, workers):
    first = list(itertools.islice(run(loader_of(folder, workers, False), [0]), 5))
    seen = {number for (_, numbers, _), _ in first for number in numbers}

    def only_new(record, rng):
        assert record["input_ids"][0] not in seen
        return with_noise(record, rng)

    assert len(list(run(loader_of(folder, workers, False, first[-1][1], transform=only_new), [0]))) == 2


def test_what_workers_cannot_resume_is_refused(folder):
    steps = list(run(loader_of(folder, 2, False), [0]))

    def refused():
        with pytest.raises(ValueError, match=r"only sb\.DataLoader can resume on another topology"):
            list(run(loader_of(folder, 2, False, steps[2][1], world_size=3), [0]))
        with pytest.raises(ValueError, match=r"set_epoch\(0\)"):
            list(run(loader_of(folder, 2, False, steps[-2][1]), [1]))

    on_ranks(1, refused)  # in a process of its own, as torchdata is slow to collect workers that failed to start
