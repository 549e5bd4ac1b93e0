"""Which rank this is, of how many.

Under tensor or context parallelism, several processes hold one replica of the model and need the same batches. To a
stream they are one rank.
"""

import os
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streambatch.core.arguments import whole_number


class Ranks:
    """The rank and the world size. Unless given, they are looked up when needed, as the process group may come late."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise ValueError("pass both rank and world_size, or neither to have them detected")
        self._given = None if rank is None else _checked(rank, world_size)
        self._parents: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        try:
            return {**vars(self), "_parents": self.get()}
        except ValueError:  # on its way to ranks that have not started yet
            return vars(self)

    def get(self) -> tuple[int, int]:
        if self._given:
            return self._given
        if dist.is_available() and dist.is_initialized():
            return in_process_group()
        if self._parents and get_worker_info():  # a spawned worker has no process group
            return self._parents
        rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if rank is None and world_size not in (None, "1"):
            raise ValueError(
                f"WORLD_SIZE is {world_size} but RANK is not set; start the process group before using the stream, "
                "or pass rank and world_size"
            )
        return (0, 1) if rank is None or world_size is None else _checked(int(rank), int(world_size))


def in_process_group() -> tuple[int, int]:
    """This process's replica and the number of replicas, as Lightning or Accelerate has arranged them."""
    if "lightning.fabric" in sys.modules or "lightning_fabric" in sys.modules:
        # Lightning tells a loader nothing of its ModelParallelStrategy, but torch names groups after their mesh's axes.
        for group in dist.distributed_c10d._world.pg_map:
            if group.group_desc == "mesh_data_parallel":
                return group.rank(), group.size()
    size = _processes_per_replica_in_accelerate()
    return dist.get_rank() // size, dist.get_world_size() // size


def _processes_per_replica_in_accelerate() -> int:
    """They have consecutive ranks. The trainers of transformers and TRL keep their settings in Accelerate too."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    mesh, config = state.get("ds_device_mesh"), state.get("parallelism_config")
    if mesh is not None and "tp" in mesh.mesh_dim_names:  # DeepSpeed's own tensor parallelism
        return int(mesh["tp"].size())
    return int(config.tp_size * config.cp_size) if config else 1


def _checked(rank: Any, world_size: Any) -> tuple[int, int]:
    rank, world_size = whole_number("rank", rank, least=0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}")
    return rank, world_size
