"""Which rank this is, of how many."""

import os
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
            return dist.get_rank(), dist.get_world_size()
        if self._parents and get_worker_info():  # a spawned worker has no process group
            return self._parents
        rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if rank is None and world_size not in (None, "1"):
            raise ValueError(
                f"WORLD_SIZE is {world_size} but RANK is not set; start the process group before using the stream, "
                "or pass rank and world_size"
            )
        return (0, 1) if rank is None or world_size is None else _checked(int(rank), int(world_size))


def _checked(rank: Any, world_size: Any) -> tuple[int, int]:
    rank, world_size = whole_number("rank", rank, least=0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}")
    return rank, world_size
