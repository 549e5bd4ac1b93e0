"""Divides a list of batches into contiguous shares, and orders each so that the ranks' steps take equally long."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, edges_of, run_of
from streambatch.plan import draw
from streambatch.plan.batches_by_buffer import BatchesByBuffer, UndeliveredBatches
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import Settings

_BATCHES_PER_PATTERN = 64
"""Any so many of a consumer's batches in a row cover about the whole range of lengths."""


class NextBatches(NamedTuple):
    """A consumer's next batches from one buffer, and items read along with them that later batches may need."""

    batches: Batches
    waiting: Ints = NOTHING


@dataclass(frozen=True)
class DealContext:
    """What dealing needs to know besides the batches. `waiting` is the cutter's, and `leg` counts earlier legs."""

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

    def indexes_by_length(self, worker: int, first_index: int, count: int) -> Ints:
        """Where a worker's shortest batch goes, then its next shortest, and so on. This is the same on all ranks."""
        return draw.stable_order(self._pattern(worker, first_index, count))

    def wanted_lengths(self, first: int, count: int, rank: int, ranks: int) -> Ints:
        """A number for each of some of a rank's batches, which is the larger the longer that batch should be.

        They are the same on all ranks, unless lengths are spread. Then the range of lengths is divided into a part for
        each rank, and at every step each rank has another part.
        """
        pattern = self._pattern(0, first, count)
        if not self.spreads_lengths:
            return pattern
        whole = _BATCHES_PER_PATTERN << draw.FRACTION_BITS
        part, within = np.divmod(pattern * ranks, whole)
        # Neighbouring ranks get distant parts, because with `lanes` a step takes only some neighbours.
        part = (part + draw.evenly_mixed(ranks, ("parts",)).argsort()[rank]) % ranks
        # The shortest batches hold the most records. When the shortest part is at its short end, all the others
        # make up for it by being at their long ends.
        wanted: Ints = part * whole + np.where(part == 0, within, whole - 1 - within)
        return wanted

    def _pattern(self, worker: int, first: int, count: int) -> Ints:
        return draw.stratified(first, count, _BATCHES_PER_PATTERN, (*self.seed, "match", worker))


class Shares:
    """Share i is the next `sizes[i]` batches, and belongs to a consumer or a lane.

    `workers` has each share's worker. A rank's shares follow one another, and a lane counts as a rank with one worker.
    """

    def __init__(self, context: DealContext, batch_lists: BatchesByBuffer, sizes: Ints, workers: Ints) -> None:
        self.context, self.sizes, self.workers, self.edges = context, sizes, workers, edges_of(sizes)
        self.batch_lists = batch_lists
        if context.matches_lengths and context.settings.version > 1:
            self.batch_lists = _Matched(batch_lists, context, self.edges[:: workers.max() + 1])
        elif context.matches_lengths:
            self.batch_lists = _EvenlyMixed(batch_lists, context)

    def __len__(self) -> int:
        return len(self.sizes)

    def in_list(self, share: int, list_index: int) -> tuple[int, Batches]:
        """A share's batches from one list in the order of delivery, after the index in the share of the first."""
        start = max(self.edges.item(share), self.batch_lists.edges.item(list_index))
        stop = min(self.edges.item(share + 1), self.batch_lists.edges.item(list_index + 1))
        index, offset = start - self.edges.item(share), self.batch_lists.edges.item(list_index)
        batches = self.batch_lists.batches(list_index)[start - offset : stop - offset]
        if isinstance(self.batch_lists, _EvenlyMixed):
            indexes = self.context.indexes_by_length(self.workers.item(share), index, len(batches))
            batches = self.context.arranged(batches, indexes)
        return index, batches

    def batch_iterator(self, share: int, indexes: range) -> Iterator[NextBatches]:
        while indexes:
            list_index = run_of(self.batch_lists.edges, self.edges.item(share) + indexes[0])
            first, batches = self.in_list(share, list_index)
            batches = batches[indexes.start - first : indexes.stop - first : indexes.step]
            indexes = indexes[len(batches) :]
            yield NextBatches(
                batches, self.context.waiting(self.batch_lists.buffers.item(list_index)) if indexes else NOTHING
            )


class _Matched(BatchesByBuffer):
    """Each list in an order in which the lengths of all ranks' batches rise and fall together.

    The order does not depend on the workers. Two ranks' workers still match, since ranks divide their batches alike.
    """

    def __init__(self, parent: BatchesByBuffer, context: DealContext, rank_edges: Ints) -> None:
        super().__init__(parent.buffers, parent.counts, parent)
        self.parent, self.context, self.rank_edges = parent, context, rank_edges

    def _make(self, list_index: int) -> Batches:
        inside = self.rank_edges.clip(*self.edges[list_index : list_index + 2])
        firsts, counts = inside[:-1] - self.rank_edges[:-1], np.diff(inside)
        wanted = [
            self.context.wanted_lengths(firsts.item(rank), counts.item(rank), rank, len(counts))
            for rank in np.flatnonzero(counts).tolist()
        ]
        return self.context.arranged(
            self.parent.batches(list_index), draw.stable_order(np.concatenate([NOTHING, *wanted]))
        )


class _EvenlyMixed(BatchesByBuffer):
    """For version 1: each list in an order in which any contiguous share of it is a fair sample of its lengths."""

    def __init__(self, parent: BatchesByBuffer, context: DealContext) -> None:
        super().__init__(parent.buffers, parent.counts, parent)
        self.parent, self.context = parent, context

    def _make(self, list_index: int) -> Batches:
        batches = self.parent.batches(list_index)
        mixed = draw.evenly_mixed(len(batches), (*self.context.seed, "mix", list_index))
        return [batches[number] for number in self.context.shortest_first(batches)[mixed].tolist()]


class RestOfShares(UndeliveredBatches):
    """What is left once share i has delivered `taken[i]` batches. A part is where one share and one list overlap."""

    def __init__(self, shares: Shares, taken: Ints, owners: Ints) -> None:
        edges = np.union1d(shares.edges, shares.batch_lists.edges)
        share = np.searchsorted(shares.edges, edges[:-1], "right") - 1
        list_index = np.searchsorted(shares.batch_lists.edges, edges[:-1], "right") - 1
        left = edges[1:] - np.maximum(edges[:-1], shares.edges[share] + taken[share])
        self._shares = shares
        self._share, self._list_index, self._left = share[left > 0], list_index[left > 0], left[left > 0]
        super().__init__(
            shares.batch_lists, shares.batch_lists.buffers[self._list_index], owners[self._share], self._left
        )

    def _make_part(self, part: int) -> Batches:
        _, batches = self._shares.in_list(self._share.item(part), self._list_index.item(part))
        return batches[-self._left.item(part) :]

    def _parent_lists_of_part(self, part: int) -> Iterable[int]:
        return (self._list_index.item(part),)
