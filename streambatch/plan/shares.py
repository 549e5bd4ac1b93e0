"""Divides a list of batches into contiguous shares, and orders each so that the ranks' steps take equally long."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, edges_of, run_of
from streambatch.plan import draw
from streambatch.plan.draw import Seed
from streambatch.plan.groups import BatchGroups, Undelivered
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import Settings

_TURNS_PER_PATTERN = 64
"""Within so many turns, a consumer gets batches from the whole range of lengths."""


class NextBatches(NamedTuple):
    """A consumer's next batches from one buffer, and items read along with them that later batches may need."""

    batches: Batches
    waiting: Ints = NOTHING


@dataclass(frozen=True)
class DealContext:
    """What dealing needs to know besides the batches. `waiting` is the layout's, and `leg` counts earlier legs."""

    records: SelectedRecords
    epoch: int
    waiting: Callable[[int], Ints] = lambda buffer: NOTHING
    leg: int = 0

    @property
    def settings(self) -> Settings:
        return self.records.settings

    @property
    def seed(self) -> Seed:
        return self.settings.seed, self.epoch, "deal", self.leg

    @property
    def matches_lengths(self) -> bool:
        """Whether the lengths of the ranks' batches at a step are chosen to go together."""
        return self.settings.shuffle and self.settings.sorts

    @property
    def spreads_lengths(self) -> bool:
        """Whether a step gets batches from the whole range of lengths. Else they are alike, so that no rank waits.

        Where sources differ in length, a step of like lengths comes from one source, whatever the weights. Under a
        budget, a batch of short records is about as much work as one of long records, so little is lost.
        """
        mixture = self.records.mixture
        has_weights = mixture is not None and len(mixture.used()) > 1
        return self.settings.version > 1 and self.settings.size.needs_length and has_weights

    def next_leg(self) -> Self:
        return replace(self, leg=self.leg + 1)

    def shortest_first(self, batches: Batches) -> Ints:
        """An order of these batches, judged by their first records."""
        return draw.stable_order(self.records.lengths(np.array([batch[0] for batch in batches], np.int64))[0])

    def arranged(self, batches: Batches, positions: Ints) -> Batches:
        """These batches with the shortest at the first of `positions`, and so on up to the longest."""
        order = np.empty(len(batches), np.int64)
        order[positions] = self.shortest_first(batches)
        return [batches[number] for number in order.tolist()]

    def turns_by_length(self, worker: int, first_turn: int, count: int) -> Ints:
        """A worker's turns, from that for its shortest batch to that for its longest. They are alike on all ranks."""
        return draw.stable_order(self._pattern(worker, first_turn, count))

    def wanted_lengths(self, first: int, count: int, rank: int, ranks: int) -> Ints:
        """A number for each of some batches in a rank's list, which is the larger the longer that batch should be.

        They are the same on all ranks, unless lengths are spread. Then the range of lengths is divided into a part for
        each rank, and at every step each rank has another part.
        """
        pattern = self._pattern(0, first, count)
        if not self.spreads_lengths:
            return pattern
        whole = _TURNS_PER_PATTERN << draw.FRACTION_BITS
        part, within = np.divmod(pattern * ranks, whole)
        # Neighbouring ranks get distant parts, because with `lanes` a step takes only some neighbours.
        part = (part + draw.evenly_mixed(ranks, ("parts",)).argsort()[rank]) % ranks
        # The shortest batches hold the most records. When the shortest part is at its short end, all the others
        # make up for it by being at their long ends.
        wanted: Ints = part * whole + np.where(part == 0, within, whole - 1 - within)
        return wanted

    def _pattern(self, worker: int, first: int, count: int) -> Ints:
        return draw.stratified(first, count, _TURNS_PER_PATTERN, (*self.seed, "match", worker))


class Shares:
    """Share i is the next `sizes[i]` batches, and belongs to a consumer or a lane, which takes one batch per turn.

    `workers` has each share's worker. A rank's shares follow one another, and a lane counts as a rank with one worker.
    """

    def __init__(self, context: DealContext, groups: BatchGroups, sizes: Ints, workers: Ints) -> None:
        self.context, self.sizes, self.workers, self.edges = context, sizes, workers, edges_of(sizes)
        self.groups = groups
        if context.matches_lengths and context.settings.version > 1:
            self.groups = _Matched(groups, context, self.edges[:: workers.max() + 1])
        elif context.matches_lengths:
            self.groups = _EvenlyMixed(groups, context)

    def __len__(self) -> int:
        return len(self.sizes)

    def in_group(self, share: int, group: int) -> tuple[int, Batches]:
        """The turn at which a share reaches a group, and its batches from that group in the order of delivery."""
        start = max(self.edges.item(share), self.groups.edges.item(group))
        stop = min(self.edges.item(share + 1), self.groups.edges.item(group + 1))
        turn, offset = start - self.edges.item(share), self.groups.edges.item(group)
        batches = self.groups.batches(group)[start - offset : stop - offset]
        if isinstance(self.groups, _EvenlyMixed):
            turns = self.context.turns_by_length(self.workers.item(share), turn, len(batches))
            batches = self.context.arranged(batches, turns)
        return turn, batches

    def feed(self, share: int, turns: range) -> Iterator[NextBatches]:
        while turns:
            group = run_of(self.groups.edges, self.edges.item(share) + turns[0])
            first, batches = self.in_group(share, group)
            batches = batches[turns.start - first : turns.stop - first : turns.step]
            turns = turns[len(batches) :]
            yield NextBatches(batches, self.context.waiting(self.groups.buffers.item(group)) if turns else NOTHING)


class _Matched(BatchGroups):
    """Each group in an order in which the lengths of all ranks' lists of batches rise and fall together.

    Workers make no difference to it. Those of two ranks then match as well, since they divide their lists alike.
    """

    def __init__(self, parent: BatchGroups, context: DealContext, rank_edges: Ints) -> None:
        super().__init__(parent.buffers, parent.counts, parent)
        self.parent, self.context, self.rank_edges = parent, context, rank_edges

    def _make(self, group: int) -> Batches:
        inside = self.rank_edges.clip(*self.edges[group : group + 2])
        firsts, counts = inside[:-1] - self.rank_edges[:-1], np.diff(inside)
        wanted = [
            self.context.wanted_lengths(firsts.item(rank), counts.item(rank), rank, len(counts))
            for rank in np.flatnonzero(counts).tolist()
        ]
        return self.context.arranged(self.parent.batches(group), draw.stable_order(np.concatenate([NOTHING, *wanted])))


class _EvenlyMixed(BatchGroups):
    """For version 1: each group in an order in which any contiguous share of it is a fair sample of its lengths."""

    def __init__(self, parent: BatchGroups, context: DealContext) -> None:
        super().__init__(parent.buffers, parent.counts, parent)
        self.parent, self.context = parent, context

    def _make(self, group: int) -> Batches:
        batches = self.parent.batches(group)
        mixed = draw.evenly_mixed(len(batches), (*self.context.seed, "mix", group))
        return [batches[number] for number in self.context.shortest_first(batches)[mixed].tolist()]


class RestOfShares(Undelivered):
    """What is left once share i has had `taken[i]` turns. A part is where one share and one group overlap."""

    def __init__(self, shares: Shares, taken: Ints, owners: Ints) -> None:
        edges = np.union1d(shares.edges, shares.groups.edges)
        share = np.searchsorted(shares.edges, edges[:-1], "right") - 1
        group = np.searchsorted(shares.groups.edges, edges[:-1], "right") - 1
        left = edges[1:] - np.maximum(edges[:-1], shares.edges[share] + taken[share])
        self._shares = shares
        self._share, self._group, self._left = share[left > 0], group[left > 0], left[left > 0]
        super().__init__(shares.groups, shares.groups.buffers[self._group], owners[self._share], self._left)

    def _make_part(self, part: int) -> Batches:
        _, batches = self._shares.in_group(self._share.item(part), self._group.item(part))
        return batches[-self._left.item(part) :]

    def _part_needs(self, part: int) -> Iterable[int]:
        return (self._group.item(part),)
