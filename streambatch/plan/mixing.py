"""Which stretch of each source an epoch of a weighted mixture takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, edges_of, run_of
from streambatch.core.shared_array import SharedArray
from streambatch.plan.order import Supply


@dataclass(frozen=True)
class Recipe:
    """A weighted mixture: `size` records per epoch, in these shares of records or of length."""

    weights: tuple[float, ...]
    size: int
    by_length: bool


def quotas_of(weights: Sequence[float], size: int) -> list[int]:
    """Divide `size` records by the largest remainders."""
    total = math.fsum(weights)
    exact = [weight * size / total for weight in weights]
    quotas = [int(share) for share in exact]
    for source in sorted(range(len(exact)), key=lambda source: quotas[source] - exact[source])[: size - sum(quotas)]:
        quotas[source] += 1
    return quotas


class Schedule:
    """Each source goes on where the last epoch left it."""

    def __init__(self, recipe: Recipe, supplies: Sequence[Supply], lengths: Sequence[SharedArray]) -> None:
        self.recipe, self.supplies = recipe, supplies
        self._tallies = [_Tally(supply, lengths[0]) for supply in supplies] if recipe.by_length else []
        self._starts: dict[int, list[int]] = {}

    def spans(self, epoch: int) -> list[tuple[int, int]]:
        for one in {epoch, epoch + 1} - self._starts.keys():
            if self.recipe.by_length:
                self._starts[one] = self._taken_by_length(one * self.recipe.size)
            else:
                self._starts[one] = [quota * one for quota in quotas_of(self.recipe.weights, self.recipe.size)]
        return list(zip(self._starts[epoch], self._starts[epoch + 1], strict=True))

    def _taken_by_length(self, records: int) -> list[int]:
        """How many of the first `records` come from each source, if the source furthest behind always goes next."""
        pairs = list(zip(self._tallies, self.recipe.weights, strict=True))
        pace = math.fsum(weight * tally.supply.runs.records / tally.total for tally, weight in pairs)
        # A source strays from its mean pace by less than one cycle, which brackets the answer.
        slack = sum(supply.runs.records for supply in self.supplies) + 1
        low, high = max(0, records - slack) / pace, (records + slack) / pace
        taken = [tally.records_within(low * weight) for tally, weight in pairs]
        while records - sum(taken) > len(pairs) and low < (middle := (low + high) / 2) < high:
            trial = [tally.records_within(middle * weight) for tally, weight in pairs]
            if sum(trial) <= records:
                low, taken = middle, trial
            else:
                high = middle
        for _ in range(records - sum(taken)):
            due = [tally.before(count + 1) / weight for (tally, weight), count in zip(pairs, taken, strict=True)]
            taken[due.index(min(due))] += 1
        return taken


class _Tally:
    """The running total of the lengths in a supply."""

    def __init__(self, supply: Supply, lengths: SharedArray) -> None:
        self.supply, self.lengths = supply, lengths
        self._per_run = np.array([self._whole(lengths.array[a:b]).sum() for a, b in pairwise(supply.runs.edges)])
        self.total = int(self._per_run.sum())
        self._latest = -1, NOTHING

    @staticmethod
    def _whole(lengths: Array) -> Ints:
        """Integers add up alike on every processor, and counting at least 1 keeps the total moving."""
        return np.maximum((lengths * 1000 if lengths.dtype.kind == "f" else lengths).astype(np.int64), 1)

    def _by_run(self, cycle: int) -> Ints:
        if self._latest[0] != cycle:
            order = np.searchsorted(self.supply.runs.edges, self.supply.cycle(cycle).starts)
            self._latest = cycle, cycle * self.total + edges_of(self._per_run[order])
        return self._latest[1]

    def _by_record(self, cycle: int, run: int) -> Ints:
        lengths = self.lengths.array[self.supply.cycle(cycle).divided(run)]
        return self._by_run(cycle).item(run) + edges_of(self._whole(lengths))

    def before(self, moment: int) -> int:
        cycle, within = divmod(moment, self.supply.runs.records)
        edges = self.supply.cycle(cycle).edges
        run = run_of(edges, within)
        return int(self._by_record(cycle, run)[within - edges[run]])

    def records_within(self, length: float) -> int:
        cycle = int(length) // self.total
        run = run_of(self._by_run(cycle), int(length))
        first = cycle * self.supply.runs.records + int(self.supply.cycle(cycle).edges[run])
        return first + run_of(self._by_record(cycle, run), int(length))
