"""Divides a pool into lanes: contiguous runs of batches, each delivered in turns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import NOTHING, edges_of, run_of
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.cut import Batches
from streambatch.plan.draw import Seed
from streambatch.plan.pool import Pool, leftovers
from streambatch.plan.rules import Rules

_MATCH_WIDTH = 64


class Segment(NamedTuple):
    """A consumer's next batches from one buffer, and records read along with them that later batches may need."""

    batches: Batches
    waiting: Ints = NOTHING


Feed: TypeAlias = Iterator[Segment]


@dataclass(frozen=True)
class Context:
    """What dealing needs to know besides the batches. `seed` differs for every epoch and every new deal in it."""

    rules: Rules
    catalog: Catalog
    seed: Seed
    waiting: Callable[[int], Ints] = lambda buffer: NOTHING

    @property
    def matches(self) -> bool:
        return self.rules.shuffle and self.rules.sorts

    def lengths(self, batches: Batches) -> Array:
        return self.catalog.lengths(np.array([batch[0] for batch in batches], np.int64))[0]

    def shortest_first(self, worker: int, first_turn: int, count: int) -> Ints:
        """Order a worker's turns by how long their batches should be. All ranks agree, so their steps match."""
        return draw.stable_order(draw.stratified(first_turn, count, _MATCH_WIDTH, (*self.seed, "match", worker)))


class Lanes:
    """Lane i has `sizes[i]` batches. Lanes with the same number in `workers` have batches of like length each turn."""

    def __init__(self, context: Context, pool: Pool, sizes: Ints, workers: Ints) -> None:
        self.context, self.sizes, self.workers, self.edges = context, sizes, workers, edges_of(sizes)
        self.pool = pool.changed(pool.counts, self._mix) if context.matches else pool

    def _mix(self, group: int, batches: Batches) -> Batches:
        """Make every run of a group's batches a fair sample of its lengths."""
        order = draw.stable_order(self.context.lengths(batches))
        mixed = order[draw.evenly_mixed(len(batches), (*self.context.seed, "mix", group))]
        return [batches[number] for number in mixed.tolist()]

    def _span(self, lane: int, group: int) -> tuple[int, Batches]:
        """The batches that a lane has in a group, in the order of delivery, and the turn of the first."""
        start = max(self.edges.item(lane), self.pool.edges.item(group))
        stop = min(self.edges.item(lane + 1), self.pool.edges.item(group + 1))
        turn, offset = start - self.edges.item(lane), self.pool.edges.item(group)
        batches = self.pool.batches(group)[start - offset : stop - offset]
        if self.context.matches:
            order = np.empty(len(batches), np.int64)
            turns = self.context.shortest_first(self.workers.item(lane), turn, len(batches))
            order[turns] = draw.stable_order(self.context.lengths(batches))
            batches = [batches[number] for number in order.tolist()]
        return turn, batches

    def feed(self, lane: int, turns: range) -> Feed:
        while turns:
            group = run_of(self.pool.edges, self.edges.item(lane) + turns[0])
            first, batches = self._span(lane, group)
            batches = batches[turns.start - first : turns.stop - first : turns.step]
            turns = turns[len(batches) :]
            yield Segment(batches, self.context.waiting(self.pool.buffers.item(group)) if turns else NOTHING)

    def rest(self, taken: Ints, owners: Ints) -> Pool:
        """What is left once each lane has had `taken` turns. Batches of lanes with different owners stay apart."""
        edges = np.union1d(self.edges, self.pool.edges)
        lanes = np.searchsorted(self.edges, edges[:-1], "right") - 1
        groups = np.searchsorted(self.pool.edges, edges[:-1], "right") - 1
        left = edges[1:] - np.maximum(edges[:-1], self.edges[lanes] + taken[lanes])
        lanes, groups, left = (values[left > 0] for values in (lanes, groups, left))
        return leftovers(
            self.pool,
            self.pool.buffers[groups],
            owners[lanes],
            left,
            lambda part: self._span(lanes.item(part), groups.item(part))[1][-left.item(part) :],
            lambda part: (groups.item(part),),
        )
