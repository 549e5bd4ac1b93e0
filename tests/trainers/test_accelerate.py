import itertools
import os

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from support.ranks import on_ranks
from support.trainer_recipes import RECORDS, Job
from torch.utils import data

import streambatch as sb


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, "Accelerate")


@pytest.mark.parametrize(("moment", "after"), [("mid-epoch", 2), ("mid-epoch", 3), ("epoch end", 2), ("epoch end", 1)])
def test_the_recipe_across_a_checkpoint(job, moment, after):
    steps = 3 if moment == "mid-epoch" else job.steps(2)
    job.run(2, crash_after=steps, SAVE_EVERY=steps, WORKERS=2)
    job.run(after)
    job.check()


class Wrapper(data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)


@pytest.mark.parametrize("ranks", [1, 2])
def test_prepare_keeps_our_loader_and_refuses_torchs_in_every_mode(job, ranks):
    def rank():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        stream, seen = sb.BatchStream(job.folder / "data" / "train", 8), []
        for dispatch, stateful in itertools.product((None, True, False), (False, True)):
            config = DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=stateful)
            accelerator = Accelerator(dataloader_config=config)
            assert accelerator.num_processes == ranks
            seen.append([n for batch in accelerator.prepare(sb.DataLoader(stream)) for n in batch.record_ids.tolist()])

            for size, workers, use in itertools.product((None, 1), {0, int(not stateful)}, (len, iter)):
                loader = data.DataLoader(stream, batch_size=size, num_workers=workers, collate_fn=lambda batch: batch)
                with pytest.raises(RuntimeError, match=r"use sb\.DataLoader\(stream, device=accelerator\.device\)"):
                    next(use(accelerator.prepare(loader)))
            with pytest.raises(RuntimeError, match=r"use sb\.DataLoader"):
                next(iter(accelerator.prepare(data.DataLoader(Wrapper(stream), batch_size=1, collate_fn=list))))
        return seen

    for shares in zip(*on_ranks(ranks, rank), strict=True):
        assert sorted(itertools.chain(*shares)) == list(range(RECORDS))


def test_the_gradient_under_accumulation_on_two_ranks(job):
    job.check_gradient()
