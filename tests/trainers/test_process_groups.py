import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from support.group_tasks import read_as_spawned_rank, read_epochs
from support.ranks import join_group, on_ranks, write_numbered
from torch.distributed import checkpoint

import streambatch as sb

RECORDS = 61


@pytest.fixture
def stream(tmp_path):
    return sb.BatchStream(write_numbered(tmp_path / "data", RECORDS), sb.TokenBudget(128))


def check(ranks):
    epochs = list(zip(*ranks, strict=True))
    for shares in epochs:
        assert len({len(share) for share in shares}) == 1
        assert sorted(record for share in shares for batch in share for record in batch) == list(range(RECORDS))
    assert all(first != second for first, second in zip(*epochs[:2], strict=True))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_a_stream_and_its_loaders_made_before_the_process_group(stream, context, workers):
    def rank(*place):
        options = {"num_workers": workers, "multiprocessing_context": context, "persistent_workers": True}
        loaders = sb.DataLoader(stream, **options), torch.utils.data.DataLoader(stream, batch_size=None, **options)
        alone = len(stream)
        join_group(*place)
        assert len(stream) < alone
        return [read_epochs(loader) for loader in loaders]

    ours, torchs = zip(*on_ranks(2, rank, launched=False), strict=True)
    check(ours)
    assert ours == torchs


def test_a_stream_passed_to_spawned_ranks(stream, tmp_path):
    len(stream)
    torch.multiprocessing.spawn(read_as_spawned_rank, (stream, str(tmp_path)), nprocs=2)
    check([json.loads(Path(tmp_path, f"{rank}.json").read_text()) for rank in range(2)])


def test_a_state_goes_through_distributed_checkpoints_to_other_ranks(stream, tmp_path):
    def rank(folder, steps, earlier=None):
        loader = sb.DataLoader(stream)
        if earlier:
            checkpoint.load({"loader": loader}, checkpoint_id=tmp_path / earlier)
        seen = [record for batch in islice(loader, steps) for record in batch.record_ids.tolist()]
        checkpoint.save({"loader": loader}, checkpoint_id=tmp_path / folder)
        return seen

    seen = on_ranks(2, lambda: rank("first", 2)) + on_ranks(1, lambda: rank("second", 2, "first"))
    seen += on_ranks(3, lambda: rank("third", None, "second"))
    assert sorted(record for share in seen for record in share) == list(range(RECORDS))
