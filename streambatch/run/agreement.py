"""Checks that the ranks of a process group read one stream in the same way. Otherwise they would lose records.

The first rank to reach a check leaves its values in the group's key-value store, and later ranks compare theirs. No
rank waits for another, so one that iterates alone is not held up.
"""

import json
import os
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streambatch.core.checksum import checksum
from streambatch.plan.position import Position
from streambatch.run.topology import in_process_group

_made_at: Counter[int] = Counter()

_LONE_RANK = "A stream that one rank reads by itself needs rank=0, world_size=1"


class Agreement:
    """One stream's checks. They apply only if it is divided among exactly the ranks of the default process group."""

    def __init__(self, identity: Mapping[str, Any]) -> None:
        self._identity, self._name = identity, _name_of_new_stream()
        self._settings_checked = False
        self._collectives = -1  # how many the group had run at the last check of a position
        self._starts: list[tuple[int, int]] = []  # of the passes that were checked at that count
        self._workers_key: str | None = None
        self._workers_differ = False

    def check_settings(self, rank: int, ranks: int) -> None:
        if self._settings_checked or not _is_whole_group(rank, ranks):
            return
        other, theirs = self._first_to_say("settings", self._identity)
        differences = [
            f"{name} is {value!r} on rank {rank} but {theirs.get(name)!r} on rank {other}"
            for name, value in self._identity.items()
            if theirs.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"the ranks disagree about their stream, and would lose records: {'; '.join(differences)}. Give every "
                f"rank the same data, settings and seed, since the stream divides the records itself. {_LONE_RANK}"
            )
        self._settings_checked = True

    def check_position(self, start: Position, rank: int, step: int) -> None:
        """Compare a pass that began at `start`, and has reached `step`, with the pass that other ranks are in."""
        *_, (ranks, workers, _) = start.legs
        if not _is_whole_group(rank, ranks):
            return
        epochs_differ = self._identity["shuffle"] or self._identity["mixture"]
        began_at = start.epoch if epochs_differ else 0, start.steps
        key = self._moment(began_at, step)
        saved = [list(leg) for leg in start.legs if leg.steps]
        mine = {"epoch": start.epoch, "place": list(began_at), "saved": saved, "workers": workers}
        other, theirs = self._first_to_say(key, mine)
        if theirs["place"] != mine["place"]:
            raise ValueError(
                f"the ranks disagree about their position, and would lose records: rank {rank} began at step "
                f"{start.steps} of epoch {start.epoch}, but rank {other} at step {theirs['place'][1]} of epoch "
                f"{theirs['epoch']}. Call set_epoch and load_state_dict alike on every rank. {_LONE_RANK}"
            )
        if not (self._identity["shuffle"] or self._identity.get("contiguous")) or self._identity["lanes"]:
            return  # the order does not depend on the workers
        self._workers_key, self._workers_differ = f"{key}/workers differ", theirs["workers"] != workers
        if not self._workers_differ:
            return
        if saved and saved == theirs["saved"]:
            raise ValueError(
                f"ranks {rank} and {other} resume from one state with different numbers of workers ({workers} and "
                f"{theirs['workers']}), which can lose records. If they differed when it was saved, load each rank's "
                f"own state or go on with set_epoch({start.epoch + 1}); otherwise give all the same num_workers"
            )
        self._first_to_say(self._workers_key, {})

    def workers_differ(self) -> bool:
        """Whether any rank is known to have another number of workers in the pass that was checked last."""
        if self._workers_key and not self._workers_differ and dist.is_initialized():
            key = self._key(self._workers_key)
            if _collectives() != self._collectives:  # then every rank has made its check, and the answer is final
                self._workers_key = None
            with suppress(RuntimeError):
                self._workers_differ = _store().check([key])
        return self._workers_differ

    def _moment(self, began_at: tuple[int, int], step: int) -> str:
        """A name for this point of the run that is the same on all ranks, even if some have made passes on their own.

        Ranks that train together have run equally many collectives at each step. Passes with no collective between
        them are told apart by their order.
        """
        if (collectives := _collectives()) != self._collectives:
            self._collectives, self._starts = collectives, []
        if began_at not in self._starts[-1:]:
            self._starts.append(began_at)
        return f"{collectives}/{len(self._starts)}/{step}"

    def _first_to_say(self, key: str, values: Mapping[str, Any]) -> tuple[int, Any]:
        """The first rank that gave values for this key, and those values."""
        first = json.dumps([dist.get_rank(), values])
        with suppress(RuntimeError):  # the store ends with the rank that serves it, and other ranks may go on
            first = _store().compare_set(self._key(key), "", first).decode()
        rank, theirs = json.loads(first)
        return rank, theirs

    def _key(self, key: str) -> str:
        """torchrun may keep its store when it restarts the ranks."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        return f"streambatch/{attempt}/{dist.get_world_size()}/{self._name}/{key}"


def _name_of_new_stream() -> str:
    """Ranks mean the same stream if the same lines of code made it, for the same time.

    The settings cannot name it, because they are what is checked. Nor can a plain count, because one rank may make
    streams of its own.
    """
    lines = []
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "multiprocessing.process":  # beyond lies what launched this rank
            break
        lines.append((os.path.basename(frame.f_code.co_filename), line))
    site = checksum(repr(lines).encode())
    _made_at[site] += 1
    return f"{site:x}-{_made_at[site]}"


def _is_whole_group(rank: int, ranks: int) -> bool:
    """A forked worker inherits the group, but must not use its connections."""
    if ranks == 1 or get_worker_info() or not (dist.is_available() and dist.is_initialized()):
        return False
    return (rank, ranks) == in_process_group()


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _collectives() -> int:
    group: Any = dist.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # some back ends keep no count
        return 0
