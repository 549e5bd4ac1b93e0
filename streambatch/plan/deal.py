"""Gives batches to ranks and workers, and deals what is left again when the topology changes."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import chain

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import turns
from streambatch.plan.cut import Batches
from streambatch.plan.lanes import Context, Feed, Lanes, Segment
from streambatch.plan.pool import Pool, UnevenError, split
from streambatch.plan.rules import Rules


class Deal(ABC):
    """An epoch, or the rest of one, shared out among `ranks` ranks. Steps count from the start of the deal."""

    ranks: int

    @abstractmethod
    def steps(self, rank: int) -> int: ...

    @abstractmethod
    def feeds(self, rank: int, workers: int, step: int) -> list[Feed]:
        """The batches for steps `step`, `step + workers` and so on. The feeds take turns, a batch at a time."""

    @abstractmethod
    def after(self, workers: int, steps: int, ranks: int) -> "Deal":
        """Deal to `ranks` ranks what is left after `steps` steps with `workers` workers each."""


def evened(rules: Rules, batches: int, ranks: int) -> int:
    """How many batches there must be for the ranks to take the steps they are promised."""
    if rules.drop_last:
        return batches - batches % ranks
    return batches + -batches % ranks if rules.even_steps else batches


def next_context(context: Context) -> Context:
    *seed, deals = context.seed
    return replace(context, seed=(*seed, int(deals) + 1))


class SpreadDeal(Deal):
    """Each consumer has one contiguous run of the batches, so that few buffers are read by more than one."""

    def __init__(self, context: Context, pool: Pool, total: int, ranks: int) -> None:
        self.context, self.ranks = context, ranks
        self.pool = pool.resized(evened(context.rules, total, ranks), (*context.seed, "even"))
        self._steps = turns(self.pool.total, ranks)

    def steps(self, rank: int) -> int:
        return int(self._steps[rank])

    def _lanes(self, workers: int) -> Lanes:
        # The worker with a rank's last step gets the end of the rank's run, where a short batch would be.
        steps = self._steps[:, None]
        worker = (steps + np.arange(workers)) % workers
        return Lanes(self.context, self.pool, ((steps - worker + workers - 1) // workers).ravel(), worker.ravel())

    def feeds(self, rank: int, workers: int, step: int) -> list[Feed]:
        lanes, lane = self._lanes(workers), rank * workers + (step - self.steps(rank)) % workers
        return [lanes.feed(lane, range(step // workers, lanes.sizes.item(lane)))]

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        lanes = self._lanes(workers)
        # With as many ranks as before, each keeps its own batches, so ranks need not agree on their workers.
        owners = np.arange(len(lanes.sizes)) // workers * (ranks == self.ranks)
        rest = lanes.rest(turns(steps, workers)[lanes.workers], owners)
        return SpreadDeal(next_context(self.context), rest, rest.total, ranks)


class OrderedDeal(Deal):
    """One global order for any topology: the lanes take turns to supply a batch, and the ranks to receive one.

    The deal covers the batches numbered `body` in that order, and then `tail`, which an earlier deal has split.
    """

    def __init__(self, lanes: Lanes, body: range, tail: Batches, ranks: int) -> None:
        self.lanes, self.ranks, self._unsplit = lanes, ranks, (body, tail)
        count = len(body) + len(tail)
        self._total = evened(lanes.context.rules, count, ranks)
        if self._total > count:
            pull = max(0, count % ranks - len(tail))
            while pull or sum(map(len, tail)) - len(tail) < self._total - count:
                if not body:
                    raise UnevenError
                keep = max(0, len(body) - (pull or ranks))
                body, tail, pull = body[:keep], self._batches(body[keep:]) + tail, 0
            tail = split(tail, self._total - count, lanes.context.seed)
        self._body, self._tail = body[: self._total], tail[: max(0, self._total - len(body))]

    def steps(self, rank: int) -> int:
        return len(range(rank, self._total, self.ranks))

    def _feed(self, numbers: range) -> Feed:
        """Batches of the global order that all lie in one lane."""
        count = len(self.lanes.sizes)
        first, stride = numbers.start // count, numbers.step // count
        return self.lanes.feed(numbers.start % count, range(first, first + len(numbers) * stride, stride))

    def _batches(self, numbers: range) -> Batches:
        count = len(self.lanes.sizes)
        found: dict[int, Ints] = {}
        for mine in (numbers[lane::count] for lane in range(min(count, len(numbers)))):
            found.update(zip(mine, (b for segment in self._feed(mine) for b in segment.batches), strict=True))
        return [found[number] for number in numbers]

    def feeds(self, rank: int, workers: int, step: int) -> list[Feed]:
        mine = range(step * self.ranks + rank, self._total, workers * self.ranks)
        visited = len(self.lanes.sizes) // math.gcd(len(self.lanes.sizes), mine.step)
        feeds: list[Feed] = []
        for numbers in (mine[feed::visited] for feed in range(min(visited, len(mine)))):
            body = self._body[numbers.start :: numbers.step]
            tail = [self._tail[number - len(self._body)] for number in numbers[len(body) :]]
            feeds.append(chain(self._feed(body), [Segment(tail)] if tail else []))
        return feeds

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        taken = steps * self.ranks
        if taken <= len(self._body):
            return OrderedDeal(self.lanes, self._unsplit[0][taken:], self._unsplit[1], ranks)
        return OrderedDeal(self.lanes, range(0), self._tail[taken - len(self._body) :], ranks)
