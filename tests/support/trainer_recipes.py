"""Runs the code of docs/trainers.md on real ranks, and notes which records reach the model."""

import os
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

import streambatch as sb
from streambatch.trainers.lightning import ExactResume
from support.ranks import on_ranks, write_numbered
from support.tuning import QUIET, assert_same, flat_gradient, gradient_one_by_one, llama

RECORDS, VALID = 90, 20
PAGE = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()


class Crash(Exception):
    pass


def recipe(heading):
    return re.search(rf"^## {re.escape(heading)}\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


def shared(**settings):
    """The names that the page's first block defines."""
    names = {"__name__": "recipe"}
    exec(recipe("What the recipes share"), names)
    return names | settings


def arguments_with(**options):
    def patch():
        module = sys.modules["transformers"]  # which transformers replaces as it imports its parts
        stock = module.TrainingArguments
        module.TrainingArguments = lambda folder, **given: stock(folder, **(given | QUIET | options))

    return patch


def trainer_with(*, exact=True, saver=None, **options):
    """Makes the recipe's trainer use the ranks that exist, and these options."""

    def patch():
        stock = L.Trainer

        def trainer(callbacks, **given):
            callbacks = [ModelCheckpoint("run", save_last=True, **saver) if saver else callbacks[0], callbacks[1]]
            assert isinstance(callbacks[1], ExactResume)
            quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            place = {"accelerator": "cpu", "devices": distributed.get_world_size(), "strategy": "ddp"}
            return stock(callbacks=callbacks[: 1 + exact], **(given | quiet | place | options))

        L.Trainer = trainer

    return patch


def fabric_on_these_ranks():
    L.Fabric = partial(L.Fabric, accelerator="cpu", devices=distributed.get_world_size(), strategy="ddp")


class Job:
    """A folder in which a recipe is run again and again. `trained` holds each step's records, over all ranks."""

    def __init__(self, folder, heading):
        self.folder, self.heading, self.trained, self.validated = folder, heading, [], []
        write_numbered(folder / "data" / "train", RECORDS)
        write_numbered(folder / "data" / "valid", VALID)

    def steps(self, ranks):
        budget = sb.TokenBudget(128)
        return len(sb.BatchStream(self.folder / "data" / "train", budget, rank=0, world_size=ranks))

    def run(self, ranks, *, crash_after=None, patch=lambda: None, then=lambda names: None, **settings):
        """`patch` and `then` run in each rank, before and after the recipe. Returns the first rank's `then`."""

        def rank():
            os.chdir(self.folder)
            os.environ["ACCELERATE_USE_CPU"] = "true"
            names, seen = shared(**{"WORKERS": 0, **settings}), {True: [], False: []}

            def note(model, args, kwargs):
                if model.training and len(seen[True]) == crash_after:
                    raise Crash
                seen[model.training].append(kwargs["input_ids"][:, 0].tolist())

            names["model"].register_forward_pre_hook(note, with_kwargs=True)
            patch()
            with suppress(Crash):
                exec(recipe(self.heading), names)
            result = then(names)
            return seen[True], seen[False], result

        trained, validated, results = zip(*on_ranks(ranks, rank), strict=True)
        assert crash_after in (None, len(trained[0]))
        for steps, batches in ((self.trained, trained), (self.validated, validated)):
            steps.extend([record for batch in step for record in batch] for step in zip(*batches, strict=True))
        return results[0]

    def order(self):
        return [record for step in self.trained for record in step]

    def check(self, *, only_first=False):
        """There were two epochs (perhaps `only_first` of more), each with every record once and in its own order."""
        order = self.order()[: 2 * RECORDS if only_first else None]
        orders = [tuple(order[start : start + RECORDS]) for start in range(0, len(order), RECORDS)]
        assert [sorted(order) for order in orders] == [list(range(RECORDS))] * 2
        assert len(set(orders)) == 2

    def check_gradient(self, patch=lambda: None):
        """The first update, of three steps on two ranks, has the gradient of its records taken one by one."""
        gradients = []

        def note_gradient(optimizer, *_):
            if not gradients:
                gradients.append(flat_gradient(model))

        def watch():
            patch()
            register_optimizer_step_post_hook(note_gradient)

        model = llama()
        gradient = self.run(2, crash_after=3, patch=watch, then=lambda _: gradients[0], model=model, ACCUMULATE=3)
        records = sb.Records(self.folder / "data" / "train")[self.order()]
        assert_same(gradient, gradient_one_by_one(llama(), records))
