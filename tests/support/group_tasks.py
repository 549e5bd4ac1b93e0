"""What ranks do in the process group tests. Spawned processes must be able to import it."""

import json
from pathlib import Path

import torch
import torch.distributed as dist

from support.ranks import join_group


def read_epochs(loader):
    """Two epochs, with a collective at each step: unequal steps would hang or fail."""
    epochs = []
    for epoch in range(2):
        loader.dataset.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            dist.all_reduce(ones := torch.ones(1))
            assert ones == dist.get_world_size()
            epochs[-1].append(batch.record_ids.tolist())
        assert len(epochs[-1]) == len(loader)
    return epochs


def read_as_spawned_rank(rank, stream, folder):
    join_group(folder, rank, 2)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    epochs = read_epochs(torch.utils.data.DataLoader(stream, batch_size=None, **options))
    Path(folder, f"{rank}.json").write_text(json.dumps(epochs))
    dist.barrier()
    dist.destroy_process_group()
