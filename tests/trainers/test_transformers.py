import os

import pytest
import transformers
from support.ranks import on_ranks
from support.trainer_recipes import RECORDS, Job, arguments_with, shared
from support.tuning import arguments

import streambatch as sb
from streambatch.trainers.transformers import Trainer


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, "transformers' Trainer")


def progress(names):
    state = names["trainer"].state
    return state.global_step, state.max_steps


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken"), "transformers' Trainer")
    job.run(2, patch=arguments_with(), WORKERS=2)
    return job.trained


@pytest.mark.parametrize("moment", ["mid-epoch", "last batch", "epoch end"])
def test_a_resumed_run_equals_an_unbroken_one(job, unbroken, moment):
    steps = 3 if moment == "mid-epoch" else job.steps(2)
    patch = arguments_with(save_strategy="epoch" if moment == "epoch end" else "steps")
    job.run(2, patch=patch, crash_after=steps, SAVE_EVERY=steps, WORKERS=2)
    assert job.run(2, patch=patch, then=progress, WORKERS=2) == (len(unbroken), len(unbroken))
    job.check()
    assert job.trained == unbroken


@pytest.mark.parametrize(
    ("before", "after", "updates"),
    [((2, 1), (1, 1), 3), ((2, 2), (3, 2), 2), ((2, 1), (1, 3), 4), ((1, 1), (2, 1), 15), ((2, 3), (2, 2), 1)],
)
def test_resume_with_other_ranks_and_accumulation(job, before, after, updates):
    patch = arguments_with(gradient_accumulation_steps=before[1])
    job.run(before[0], patch=patch, crash_after=updates * before[1], SAVE_EVERY=updates)
    reached, last = job.run(after[0], patch=arguments_with(gradient_accumulation_steps=after[1]), then=progress)
    job.check()
    assert reached == last


def test_max_steps_stands_on_other_ranks(job):
    steps = job.steps(1) + 2
    job.run(2, patch=arguments_with(max_steps=steps), crash_after=job.steps(2) - 1, SAVE_EVERY=job.steps(2) - 1)
    assert job.run(1, patch=arguments_with(max_steps=steps), then=progress) == (steps, steps)
    assert sorted(job.order()[:RECORDS]) == list(range(RECORDS))


def test_a_checkpoint_without_a_position_is_refused(job):
    job.run(1, patch=arguments_with(), crash_after=2, SAVE_EVERY=2)
    (job.folder / "run" / "checkpoint-2" / "streambatch_state.json").unlink()
    with pytest.raises(AssertionError, match=r"FileNotFoundError: .*ignore_data_skip=True"):
        job.run(1, patch=arguments_with())
    job.trained = []
    job.run(1, patch=arguments_with(ignore_data_skip=True), EPOCHS=1)
    assert len(job.trained) == job.steps(1) - 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_stock_trainer_names_the_remedy(job, ranks):
    def rank():
        os.chdir(job.folder)
        names = shared()
        for dispatch in (None, False):
            config = {"dispatch_batches": dispatch}
            args = transformers.TrainingArguments("run", use_cpu=True, accelerator_config=config)
            with pytest.raises(RuntimeError, match=f"{Trainer.__module__}.Trainer"):
                transformers.Trainer(names["model"], args, train_dataset=names["train"]).train()

    on_ranks(ranks, rank)


def test_arguments_that_a_stream_would_ignore_are_refused(job):
    def rank():
        os.chdir(job.folder)
        names = shared()

        def train(stream, **options):
            Trainer(names["model"], arguments(max_steps=1, **options), train_dataset=stream).train()

        for option, value in {"data_seed": 7, "dataloader_drop_last": True, "auto_find_batch_size": True}.items():
            with pytest.raises(ValueError, match=option):
                train(names["train"], **{option: value})
        with pytest.raises(ValueError, match="even_steps=False"):
            train(sb.BatchStream("data/train", 4, even_steps=False, **names["options"]))
        train(
            sb.BatchStream("data/train", 4, seed=7, drop_last=True, **names["options"]),
            data_seed=7,
            dataloader_drop_last=True,
        )

    on_ranks(2, rank)


def test_the_torchdata_recipe(tmp_path):
    job = Job(tmp_path, "torchdata")
    job.run(2, crash_after=3, SAVE_EVERY=3, WORKERS=2)
    job.run(2, WORKERS=2)
    job.check()
