"""Which rank this is, and what a worker of torch's own loader needs to hear from its rank."""

import gc
import os
import sys
import traceback
import weakref
from functools import cache
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import default_collate, get_worker_info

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


def refuse_second_sharding() -> None:
    """Accelerate's loaders shard a dataset again or read only rank 0's. Only the call stack gives them away."""
    loaders = "accelerate.data_loader"
    if loaders in sys.modules and any(f.f_globals.get("__name__") == loaders for f, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "a BatchStream is already batched and divided among the ranks, and a loader that Accelerate prepared would "
            "do that again and lose records; use sb.DataLoader(stream, device=accelerator.device), or in place of "
            "transformers' Trainer, streambatch.trainers.transformers.Trainer"
        )


def is_batched_again() -> bool:
    """Whether the caller of a stream's `__iter__` is torch's loader, about to stack what the stream yields."""
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        return False
    return caller.f_locals.get("collate_fn") is default_collate and bool(caller.f_locals.get("auto_collation"))


@cache
def _freeze(process: int) -> None:
    gc.freeze()


def leave_inherited_objects_alone() -> None:
    """In a forked worker, a full collection would write to every object of the parent, and so copy all their pages."""
    _freeze(os.getpid())


class Noticeboard:
    """A few bytes that a process shares with the workers it starts, which would not see its later changes otherwise.

    Every process that is not a worker gets a board of its own, so ranks that inherit a stream never share one.
    """

    def __init__(self, size: int) -> None:
        self._memory, self._owner = torch.zeros(size, dtype=torch.int64), 0
        _BOARDS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return {"_memory": self._memory.clone(), "_owner": 0}
        self.share()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _BOARDS.add(self)

    def share(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()

    @property
    def numbers(self) -> Any:
        if self._owner:
            self.share()
        return self._memory.numpy()


_BOARDS: weakref.WeakSet[Noticeboard] = weakref.WeakSet()


def _share_boards() -> None:
    for board in list(_BOARDS):
        board.share()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_boards)
