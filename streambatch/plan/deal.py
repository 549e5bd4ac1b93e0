"""Gives batches to ranks and workers, and deals what is left again when the topology changes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import round_robin_counts
from streambatch.plan.batches_by_buffer import BatchesByBuffer, most_batches, split
from streambatch.plan.selected import Batches
from streambatch.plan.settings import Settings
from streambatch.plan.shares import DealContext, NextBatches, RestOfShares, Shares


class Deal(ABC):
    """An epoch, or the rest of one, shared out among `ranks` ranks. Steps count from the start of the leg."""

    ranks: int
    batch_lists: BatchesByBuffer

    @abstractmethod
    def steps(self, rank: int) -> int: ...

    @abstractmethod
    def batch_iterators(self, rank: int, workers: int, step: int) -> list[Iterator[NextBatches]]:
        """The batches for steps `step`, `step + workers` and so on. The iterators take turns, a batch at a time."""

    @abstractmethod
    def after(self, workers: int, steps: int, ranks: int) -> "Deal":
        """Deal to `ranks` ranks what is left after `steps` steps with `workers` workers each."""

    def delivered(self, workers: int, steps: int) -> Iterator[Batches]:
        """All ranks' batches of the first so many steps, in any order."""
        for rank, worker in np.ndindex(self.ranks, workers):
            count = len(range(worker, min(steps, self.steps(rank)), workers))
            yield from _first_batches(self.batch_iterators(rank, workers, worker) if count else [], count)


def _first_batches(batch_iterators: list[Iterator[NextBatches]], count: int) -> Iterator[Batches]:
    for batch_iterator, left in zip(
        batch_iterators, round_robin_counts(count, max(1, len(batch_iterators))).tolist(), strict=False
    ):
        while left > 0:
            batches = next(batch_iterator).batches[:left]
            left -= len(batches)
            yield batches


def evened(settings: Settings, batches: int, ranks: int) -> int:
    """How many batches there must be for the ranks to take the steps they are promised."""
    if settings.drop_last:
        return batches - batches % ranks
    return batches + -batches % ranks if settings.even_steps else batches


class ContiguousDeal(Deal):
    """Each consumer has one contiguous share of the batches, so that few buffers are read by more than one."""

    def __init__(self, context: DealContext, batch_lists: BatchesByBuffer, total: int, ranks: int) -> None:
        self.context, self.ranks = context, ranks
        self.batch_lists = batch_lists.resized(
            evened(context.settings, total, ranks), (*context.seed, "even"), context.records
        )
        self._steps = round_robin_counts(self.batch_lists.total, ranks)
        # The worker with a rank's last step gets the last of the rank's shares, where a short batch would be. Where
        # lengths are matched, that batch may be anywhere, and all ranks must give out their shares in the same order.
        self._first_workers = self._steps * (context.settings.version == 1 or not context.matches_lengths)

    def steps(self, rank: int) -> int:
        return int(self._steps[rank])

    def _shares(self, workers: int) -> Shares:
        steps = self._steps[:, None]
        worker = (self._first_workers[:, None] + np.arange(workers)) % workers
        return Shares(
            self.context, self.batch_lists, ((steps - worker + workers - 1) // workers).ravel(), worker.ravel()
        )

    def batch_iterators(self, rank: int, workers: int, step: int) -> list[Iterator[NextBatches]]:
        shares, share = self._shares(workers), rank * workers + (step - self._first_workers.item(rank)) % workers
        return [shares.batch_iterator(share, range(step // workers, shares.sizes.item(share)))]

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        shares = self._shares(workers)
        # With as many ranks as before, each keeps its own batches, so ranks need not agree on their workers.
        owners = np.arange(len(shares)) // workers * (ranks == self.ranks)
        rest = RestOfShares(shares, round_robin_counts(steps, workers)[shares.workers], owners)
        return ContiguousDeal(self.context.next_leg(), rest, rest.total, ranks)


class OrderedDeal(Deal):
    """One global order for any topology: the lanes take turns to supply a batch, and the ranks to receive one.

    Stored order is a single lane. The deal covers the batches numbered `body` in the global order, and then `tail`,
    which holds the last batches if an earlier leg has split them.
    """

    def __init__(self, lanes: Shares, body: range, tail: Batches, ranks: int) -> None:
        self.lanes, self.batch_lists, self.ranks = lanes, lanes.batch_lists, ranks
        self._given_body, self._given_tail = body, tail
        self._total = evened(lanes.context.settings, len(body) + len(tail), ranks)
        if self._total > len(body) + len(tail):
            body, tail = self._with_last_step_filled(body, tail)
        self._body, self._tail = body[: self._total], tail[: max(0, self._total - len(body))]

    def _with_last_step_filled(self, body: range, tail: Batches) -> tuple[range, Batches]:
        """Split the batches of the last step until it reaches every rank, and earlier steps' too if that is needed."""
        count = len(body) + len(tail)
        missing = self._total - count
        to_move = max(0, count % self.ranks - len(tail))
        context = self.lanes.context
        # Records that are cut anyway may as well be halved. Others are only if splitting all batches is not enough.
        halving = context.settings.size.fills_batches
        while body and (to_move or most_batches(tail, context.records, halving) - len(tail) < missing):
            kept = max(0, len(body) - (to_move or self.ranks))
            body, tail, to_move = body[:kept], self._batches(body[kept:]) + tail, 0
        return body, split(tail, missing, context.seed, context.records)

    def steps(self, rank: int) -> int:
        return len(range(rank, self._total, self.ranks))

    def _batch_iterator(self, numbers: range) -> Iterator[NextBatches]:
        """Batches of the global order that all lie in one lane."""
        lanes = len(self.lanes)
        first, stride = numbers.start // lanes, numbers.step // lanes
        return self.lanes.batch_iterator(numbers.start % lanes, range(first, first + len(numbers) * stride, stride))

    def _batches(self, numbers: range) -> Batches:
        """Consecutive batches of the global order."""
        found: dict[int, Ints] = {}
        for lane in range(min(len(self.lanes), len(numbers))):
            in_lane = numbers[lane :: len(self.lanes)]
            found.update(
                zip(in_lane, (batch for some in self._batch_iterator(in_lane) for batch in some.batches), strict=True)
            )
        return [found[number] for number in numbers]

    def batch_iterators(self, rank: int, workers: int, step: int) -> list[Iterator[NextBatches]]:
        return self._batch_iterators(range(step * self.ranks + rank, self._total, workers * self.ranks))

    def _batch_iterators(self, mine: range) -> list[Iterator[NextBatches]]:
        """An iterator for each lane that these batches of the global order come from."""
        lanes = len(self.lanes) // math.gcd(len(self.lanes), mine.step)
        batch_iterators: list[Iterator[NextBatches]] = []
        for numbers in (mine[batch_iterator::lanes] for batch_iterator in range(min(lanes, len(mine)))):
            body = self._body[numbers.start : numbers.stop : numbers.step]
            tail = [self._tail[number - len(self._body)] for number in numbers[len(body) :]]
            batch_iterators.append(chain(self._batch_iterator(body), [NextBatches(tail)] if tail else []))
        return batch_iterators

    def delivered(self, workers: int, steps: int) -> Iterator[Batches]:
        """Follows the global order and not each consumer, so that every buffer is cut only once."""
        count = min(steps * self.ranks, self._total)
        return _first_batches(self._batch_iterators(range(count)), count)

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        taken = steps * self.ranks
        if taken <= len(self._body):  # none of the batches that this leg split was delivered, so they are whole again
            return OrderedDeal(self.lanes, self._given_body[taken:], self._given_tail, ranks)
        return OrderedDeal(self.lanes, range(0), self._tail[taken - len(self._body) :], ranks)
