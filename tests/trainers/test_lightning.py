import shutil

import lightning as L
import numpy as np
import pytest
from support.trainer_recipes import VALID, Job, fabric_on_these_ranks, trainer_with
from support.tuning import in_own_process

import streambatch as sb


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, "Lightning")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken"), "Lightning")
    job.run(2, patch=trainer_with(num_sanity_val_steps=0))
    return job


def test_two_epochs_with_validation(unbroken):
    unbroken.check()
    assert sorted(record for step in unbroken.validated for record in step) == sorted([*range(VALID)] * 2)


SAVERS = {
    "mid-epoch": None,
    "last batch": None,
    "epoch end": {"save_on_train_epoch_end": True},
    "validation end": {"save_on_train_epoch_end": False},
}


def crash_and_resume(job, moment, before, after, **options):
    steps, patch = 3 if moment == "mid-epoch" else job.steps(before), trainer_with(saver=SAVERS[moment], **options)
    job.run(before, patch=patch, crash_after=steps, SAVE_EVERY=steps)
    job.run(after, patch=patch)


@pytest.mark.parametrize("moment", SAVERS)
def test_a_resumed_run_equals_an_unbroken_one_without_the_callback(job, unbroken, moment):
    crash_and_resume(job, moment, 2, 2, exact=False)
    assert job.trained == unbroken.trained


@pytest.mark.parametrize(("moment", "before", "after"), [*((moment, 2, 1) for moment in SAVERS), ("mid-epoch", 1, 2)])
def test_resume_on_other_ranks(job, moment, before, after):
    crash_and_resume(job, moment, before, after)
    job.check()


def test_ranks_change_twice_in_an_epoch_with_accumulation(job):
    patch = trainer_with(accumulate_grad_batches=2)
    job.run(1, patch=patch, crash_after=6, SAVE_EVERY=3)
    job.run(2, patch=trainer_with(), crash_after=2, SAVE_EVERY=5, WORKERS=1)
    job.run(3, patch=patch)
    job.check()


@pytest.mark.parametrize("exact", [True, False])
def test_a_run_resumed_at_an_epochs_last_batch_saves_true_checkpoints(job, unbroken, exact):
    steps = job.steps(2)
    job.run(2, patch=trainer_with(exact=exact), crash_after=steps, SAVE_EVERY=steps)
    job.run(2, patch=trainer_with(exact=exact), crash_after=2, SAVE_EVERY=steps + 2)
    job.run(2, patch=trainer_with(exact=exact))
    assert job.trained == unbroken.trained


def test_other_ranks_without_the_callback_are_refused(job):
    job.run(2, patch=trainer_with(exact=False), crash_after=3, SAVE_EVERY=3)
    with pytest.raises(AssertionError, match=r"RuntimeError: .* 2 rank.*ExactResume"):
        job.run(1, patch=trainer_with(exact=False))


def test_limited_epochs_differ_and_resume(job):
    patch = trainer_with(limit_train_batches=3)
    job.run(2, patch=patch, EPOCHS=3)
    expected, job.trained = job.trained, []
    shutil.rmtree(job.folder / "run")
    assert len(expected) == 9
    assert len({tuple(step) for step in expected[::3]}) == 3

    job.run(2, patch=patch, EPOCHS=3, crash_after=3, SAVE_EVERY=3)
    job.run(2, patch=patch, EPOCHS=3, crash_after=1, SAVE_EVERY=4)
    job.run(2, patch=patch, EPOCHS=3)
    assert job.trained == expected


@pytest.mark.parametrize("moment", ["mid-epoch", "epoch end"])
def test_a_run_that_counts_steps_and_not_epochs(job, moment):
    taken, steps = 3 if moment == "mid-epoch" else job.steps(2), 2 * job.steps(1)
    patch = trainer_with(saver=SAVERS[moment], max_epochs=-1, max_steps=steps)
    job.run(2, patch=patch, crash_after=taken, SAVE_EVERY=taken)
    job.run(1, patch=patch)
    assert len(job.trained) == steps
    job.check(only_first=True)


def test_the_gradient_under_accumulation_on_two_ranks(job):
    job.check_gradient(patch=trainer_with(num_sanity_val_steps=0))


def test_fabric_resumes_in_a_later_epoch_on_other_ranks(tmp_path):
    job = Job(tmp_path, "Fabric")
    job.run(2, patch=fabric_on_these_ranks, crash_after=job.steps(2) + 3, SAVE_EVERY=3)
    job.run(1, patch=fabric_on_these_ranks)
    job.check()


def test_the_seed_of_seed_everything_reaches_the_workers(job):
    def draws(seed):
        L.seed_everything(seed, workers=True, verbose=False)
        stream = sb.BatchStream(job.folder / "data" / "valid", 5, transform=lambda _: {"draw": np.random.random()})
        loader = L.Fabric(accelerator="cpu").setup_dataloaders(sb.DataLoader(stream, num_workers=2))
        return {draw for batch in loader for draw in batch["draw"].tolist()}

    first, again, other = in_own_process(lambda: [draws(seed) for seed in (1, 1, 2)])
    assert first == again and len(first | other) == 2 * VALID
