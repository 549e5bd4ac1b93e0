"""In every trainer, `steps=` is one run of so many steps, and a resumed run may have other settings."""

import os

import pytest
from support.ranks import on_ranks
from support.trainer_recipes import RECORDS, Job, arguments_with, fabric_on_these_ranks, trainer_with
from support.tuning import arguments, llama

import streambatch as sb
from streambatch.trainers.transformers import Trainer

PATCHES = {
    "transformers' Trainer": arguments_with(),
    "Lightning": trainer_with(limit_val_batches=0),
    "Fabric": fabric_on_these_ranks,
    "Accelerate": lambda: None,
}


def stream(job, size, **options):
    return sb.BatchStream(job.folder / "data" / "train", size, collate=sb.Collate.causal_lm(0), **options)


@pytest.mark.parametrize("heading", PATCHES)
def test_a_run_goes_on_with_other_batches_and_then_with_more_steps(tmp_path, heading):
    job, options = Job(tmp_path, heading), {"patch": PATCHES[heading], "EPOCHS": 1}
    job.run(2, crash_after=2, train=stream(job, 5, steps=6), SAVE_EVERY=2, **options)
    job.run(1, train=stream(job, 10, steps=6), SAVE_EVERY=2, **options)
    job.run(1, train=stream(job, 10, steps=6), **options)
    assert len(job.trained) == 6
    job.run(1, train=stream(job, 15, steps=14), **options)
    assert [len(step) for step in job.trained] == [10] * 6 + [15] * 8
    job.check()


def test_lightning_extends_a_run_from_the_checkpoint_at_its_end(tmp_path):
    job, patch = Job(tmp_path, "Lightning"), trainer_with(saver={"save_on_train_epoch_end": True})
    for steps in (4, 12):
        job.run(1, patch=patch, train=stream(job, 15, steps=steps), EPOCHS=1)
    job.check()


@pytest.mark.parametrize("heading", ["transformers' Trainer", "Lightning"])
def test_epochs_stay_whole_when_the_batch_size_changes(tmp_path, heading):
    job = Job(tmp_path, heading)
    job.run(1, patch=PATCHES[heading], crash_after=2, train=stream(job, 30), SAVE_EVERY=2)
    if heading == "Lightning":
        with pytest.raises(AssertionError, match=r"other data or settings.*ExactResume"):
            job.run(1, patch=trainer_with(exact=False), train=stream(job, 10))
    job.run(1, patch=PATCHES[heading], train=stream(job, 10))
    assert len(job.trained) == 2 + 3 + RECORDS // 10
    job.check()


def test_trainer_reads_a_scheduled_run_once_and_refuses_other_lengths(tmp_path):
    job = Job(tmp_path, "")

    def rank():
        os.chdir(tmp_path)

        def train(steps, **options):
            run = stream(job, sb.Schedule({0: sb.TokenBudget(64), 3: sb.Pack(64, rows=2)}), steps=steps)
            return Trainer(llama(), arguments(gradient_accumulation_steps=2, **options), None, run).train().global_step

        with pytest.raises(ValueError, match="num_train_epochs=2 does not apply"):
            train(7, num_train_epochs=2)
        with pytest.raises(ValueError, match=r"give the stream steps=13$"):
            train(7, max_steps=7)
        return train(7), train(13, max_steps=7), train(7, max_steps=2)

    assert on_ranks(1, rank) == [(4, 7, 2)]
