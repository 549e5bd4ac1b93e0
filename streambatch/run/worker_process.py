"""What every worker process does around making batches, whether our loader or torch's started it."""

import gc
import os
import random
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from streambatch.core.default_device import made_on_cpu
from streambatch.core.spawning import holds_user_code
from streambatch.core.stats import Meter
from streambatch.plan import draw
from streambatch.plan.position import Position
from streambatch.run.generators import SEEDERS
from streambatch.run.pipeline import Pipeline
from streambatch.run.pools import Parallel

holds_user_code(Pipeline)


def lists_of_batches(
    pipeline: Pipeline,
    start: Position,
    rank: int,
    nth_asked: int,
    size: int,
    meter: Meter,
    user_seed: int | None = None,
    parallel: Parallel | None = None,
) -> Generator[list[Any], None, None]:
    """A worker's batches, `size` at a time. Where a user's code makes them, `size` is 1.

    The global generators are seeded from the batch's number among those of all ranks. So their draws differ between
    ranks, and are the same after a resume.
    """
    seeders = _prepare_process(os.getpid())
    ranks, workers, _ = start.legs[-1]
    first = sum(leg.ranks * leg.steps for leg in start.all_legs) + nth_asked * ranks + rank
    with closing(made_on_cpu(pipeline.batches(start, rank, nth_asked, meter, parallel))) as batches:
        for number in count(first, size * workers * ranks):
            for name, seed_with in seeders.items():
                seed_with(draw.derive((pipeline.planner.settings.seed, start.epoch, name, number, str(user_seed))))
            if not (some := list(islice(batches, size))):
                return
            yield some
            del some  # or it would stay in memory while the next is made


@cache
def _prepare_process(process: int) -> dict[str, Callable[[int], object]]:
    """Once in each worker. Returns how to seed each global generator that the user's `worker_init_fn` has not seeded.

    Seeding with torch's own seed for the worker, as torch's notes on reproducibility advise, chooses nothing.
    """
    # In a forked worker, a full collection would write to every object of the parent, and so copy all their pages.
    gc.freeze()

    worker = get_worker_info()
    assert worker is not None
    defaults = worker.seed, worker.seed % 2**32
    for_numpy = torch_worker._generate_state(worker.seed - worker.id, worker.id)
    seeders: dict[str, Callable[[int], object]] = {}
    if torch.initial_seed() in defaults:
        seeders["torch"] = SEEDERS["torch"]
    if any(random.getstate() == random.Random(seed).getstate() for seed in defaults):
        seeders["random"] = SEEDERS["random"]
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    for seed in (for_numpy, defaults[1]):
        if np.array_equal(numpy_state.get("key"), np.random.RandomState(seed).get_state(legacy=False)["state"]["key"]):
            seeders["numpy"] = SEEDERS["numpy"]
    return seeders
