"""Runs a pass in torch's worker processes, with many small batches to a message."""

import traceback
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data

from streambatch.collate.handover import Inbox, Outbox, Parcel
from streambatch.core.stats import Meter, Stats
from streambatch.plan.position import Leg, Position
from streambatch.run.pipeline import Pipeline
from streambatch.run.topology import Noticeboard, leave_inherited_objects_alone

_MOST_LEGS = 10_000
_BOARD_SIZE = 4 + 3 * _MOST_LEGS


class _Parcels(data.IterableDataset[Parcel]):
    """What the workers iterate over. The board tells them, persistent or not, which pass to make."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.board = pipeline, Noticeboard(_BOARD_SIZE)

    def order(self, position: Position, rank: int, bundle: int) -> None:
        if len(position.legs) > _MOST_LEGS:
            raise ValueError(f"the topology changed more than {_MOST_LEGS:,} times in one epoch; start the next one")
        numbers = [position.epoch, rank, bundle, len(position.legs), *(n for leg in position.legs for n in leg)]
        self.board.numbers[: len(numbers)] = numbers

    def __iter__(self) -> Iterator[Parcel]:
        epoch, rank, bundle, count = self.board.numbers[:4].tolist()
        legs = tuple(Leg(*leg) for leg in np.reshape(self.board.numbers[4 : 4 + 3 * count], (-1, 3)).tolist())
        worker, meter, outbox = data.get_worker_info(), Meter(), Outbox()
        assert worker is not None
        leave_inherited_objects_alone()
        with closing(self.pipeline.batches(Position(epoch, legs), rank, worker.id, meter)) as batches:
            while some := list(islice(batches, bundle)):
                parcel = outbox.pack((some, meter.take()))
                del some
                yield parcel


class Workers:
    def __init__(self, pipeline: Pipeline, options: dict[str, Any]) -> None:
        self._parcels = _Parcels(pipeline)
        self.loader = data.DataLoader(self._parcels, batch_size=None, **options)

    def batches(self, position: Position, rank: int, stats: Stats) -> Generator[Any, None, None]:
        """Torch takes turns between the workers' parcels; taking turns between their batches restores the order."""
        pipeline, workers = self._parcels.pipeline, self.loader.num_workers
        steps = pipeline.steps_left(position, rank)
        if not steps:
            return
        if not self.loader.persistent_workers:  # an earlier pass's workers may not have read their order yet
            self._parcels.board = Noticeboard(_BOARD_SIZE)
        self._parcels.order(position, rank, pipeline.bundle_size(position))
        parcels = iter(self.loader)
        inboxes = [Inbox() for _ in range(workers)]
        queues: list[deque[Any]] = [deque() for _ in range(workers)]
        try:
            for step in range(steps):
                queue = queues[step % workers]
                if not queue:
                    some, spent = inboxes[step % workers].unpack(next(parcels))
                    queue.extend(some)
                    stats.add(spent)
                    del some
                yield queue.popleft()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            del parcels  # the last reference, so workers that are not persistent end now
