"""A batch size for each step. Since a batch's size depends on its step, records are dealt first and cut afterwards."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streambatch.core.arguments import whole_number
from streambatch.core.columns import Ints
from streambatch.core.ranges import NOTHING, apportion, changes, edges_of, round_robin_counts, run_of, split_by
from streambatch.plan import draw
from streambatch.plan.batches_by_buffer import AllBuffers, BatchesByBuffer, UndeliveredBatches, UnevenError
from streambatch.plan.copies import Copies
from streambatch.plan.deal import Deal
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import Settings
from streambatch.plan.shares import DealContext, NextBatches
from streambatch.plan.sharing import BufferSharing
from streambatch.plan.sizes.base import BatchSize


class Listed(BatchSize):
    """`batch_size=[30, 60, 110]`. The last size repeats."""

    def __init__(self, sizes: Iterable[Any]) -> None:
        self.sizes = tuple(whole_number("a listed batch size", size) for size in sizes)
        if not self.sizes:
            raise ValueError("batch_size=[] is empty; list at least one size")

    def __repr__(self) -> str:
        return repr(self.sizes)

    def check(self, settings: Settings) -> None:
        if settings.has_set_buckets:
            raise ValueError(
                'listed batch sizes cannot be kept with exact or explicit buckets; use buckets="auto", '
                "or give each bucket a size, as in batch_size={128: 64, 256: 32}"
            )
        if settings.lanes:
            raise ValueError("listed batch sizes depend on the number of ranks, so lanes= cannot pin their order")

    def from_step(self, step: int) -> BatchSize:
        return Listed(self.sizes[step:] or self.sizes[-1:])

    def step_sizes(self, settings: Settings) -> tuple[int, ...]:
        return self.sizes

    def dealer(self, records: SelectedRecords) -> Callable[[int, int], Deal]:
        return partial(self._first_deal, records)

    def _first_deal(self, records: SelectedRecords, epoch: int, ranks: int) -> Deal:
        context = DealContext(records, epoch)
        buffers = records.shared_by(BufferSharing.of(records.settings, ranks, max(self.sizes))).buffers(
            epoch, context.seed
        )
        return _ListedDeal(
            context, AllBuffers(buffers.sizes, lambda buffer: [buffers.items(buffer)]), self.sizes, ranks
        )


class _ListedDeal(Deal):
    """Deals records before cutting them, so `batch_lists` counts records. `sizes` starts at this leg's first step."""

    def __init__(self, context: DealContext, batch_lists: BatchesByBuffer, sizes: tuple[int, ...], ranks: int) -> None:
        self.context, self.sizes, self.ranks = context, sizes, ranks
        settings = context.settings
        self._full = _full_steps(sizes, batch_lists.total // ranks)
        left = batch_lists.total - int(self._full.sum()) * ranks

        # The records that are left make a short last step. If they cannot reach every rank, the step before gives some.
        short_steps = [] if settings.drop_last or not left else [left]
        if short_steps and left < ranks and settings.even_steps:
            if not len(self._full) or self._full[-1] == 1:
                raise UnevenError
            short_steps, self._full = [(self._full.item(-1) - 1) * ranks + left, ranks], self._full[:-1]
        self._short = np.array([round_robin_counts(records, ranks) for records in short_steps], np.int64).reshape(
            -1, ranks
        )
        self._rank_starts = edges_of(self._full.sum() + self._short.sum(axis=0))

        kept = (
            batch_lists.counts - apportion(left, batch_lists.counts)
            if settings.drop_last and left
            else batch_lists.counts
        )
        self.batch_lists = _Shuffled(batch_lists, kept, context.seed) if settings.shuffle else batch_lists

    def steps(self, rank: int) -> int:
        return len(self._full) + int(np.count_nonzero(self._short[:, rank]))

    def _share(self, rank: int, workers: int, worker: int) -> "_Share":
        sizes = np.concatenate([self._full, self._short[:, rank][self._short[:, rank] > 0]])
        start = self._rank_starts.item(rank) + sum(int(sizes[earlier::workers].sum()) for earlier in range(worker))
        return _Share(self.context, self.batch_lists, start, sizes[worker::workers], worker)

    def _stored_order(self) -> "_Share":
        """All the batches as one share, from which the ranks take in turn."""
        sizes = np.concatenate([np.repeat(self._full, self.ranks), self._short[self._short > 0]])
        return _Share(self.context, self.batch_lists, 0, sizes, 0)

    def batch_iterators(self, rank: int, workers: int, step: int) -> list[Iterator[NextBatches]]:
        if self.context.settings.has_own_buffers:
            return [self._share(rank, workers, step % workers).batch_iterator(step // workers, 1)]
        return [self._stored_order().batch_iterator(step * self.ranks + rank, workers * self.ranks)]

    def after(self, workers: int, steps: int, ranks: int) -> Deal:
        if self.context.settings.has_own_buffers:
            taken, parts = round_robin_counts(steps, workers).tolist(), []
            for rank, worker in np.ndindex(self.ranks, workers):
                # With as many ranks as before, each keeps its own records, so ranks need not agree on their workers.
                parts += self._share(rank, workers, worker).rest(taken[worker], rank if ranks == self.ranks else 0)
        else:
            parts = self._stored_order().rest(steps * self.ranks, 0)
        rest = _Rest(self.batch_lists, parts)
        return _ListedDeal(self.context.next_leg(), rest, self.sizes[steps:] or self.sizes[-1:], ranks)


def _full_steps(sizes: tuple[int, ...], records: int) -> Ints:
    """The sizes of the steps that one rank can fill with so many records."""
    listed = np.array(sizes, np.int64)[: np.searchsorted(np.cumsum(sizes), records, "right")]
    more = (records - int(listed.sum())) // sizes[-1] if len(listed) == len(sizes) else 0
    return np.concatenate([listed, np.full(more, sizes[-1])])


class _Shuffled(BatchesByBuffer):
    """`counts[i]` records of list i, drawn at random."""

    def __init__(self, parent: BatchesByBuffer, counts: Ints, seed: Seed) -> None:
        super().__init__(parent.buffers, counts, parent)
        self.parent, self.seed = parent, seed

    def _make(self, list_index: int) -> Batches:
        items = np.concatenate([NOTHING, *self.parent.batches(list_index)])
        return [items[draw.permutation(len(items), (*self.seed, list_index))[: self.counts[list_index]]]]


class _Share:
    """Batches of given sizes, cut from consecutive records. Those that end in the same list are sorted as one part."""

    def __init__(
        self, context: DealContext, batch_lists: BatchesByBuffer, start: int, sizes: Ints, worker: int
    ) -> None:
        self.context, self.batch_lists, self.sizes, self.worker = context, batch_lists, sizes, worker
        self.edges = start + edges_of(sizes)
        self.first_indexes = changes(np.searchsorted(batch_lists.edges, self.edges[1:]))

    def lists_of(self, part: int) -> range:
        start, stop = self.edges[self.first_indexes[part : part + 2]].tolist()
        return range(run_of(self.batch_lists.edges, start), run_of(self.batch_lists.edges, stop - 1) + 1)

    def batches(self, part: int, from_index: int) -> Batches:
        first, last = self.first_indexes[part : part + 2].tolist()
        batch_lists, sizes, context = self.lists_of(part), self.sizes[first:last], self.context
        items = np.concatenate([some for list_index in batch_lists for some in self.batch_lists.batches(list_index)])
        offset = self.batch_lists.edges[batch_lists[0]]
        items = items[self.edges[first] - offset : self.edges[last] - offset]
        if context.settings.sorts:
            seed = (*context.seed, "window", self.edges.item(first)) if context.settings.shuffle else None
            items = items[Copies(context.records, items).by_length(len(items) // len(sizes), seed)]
        order = np.arange(len(sizes))
        if context.matches_lengths:
            order = context.indexes_by_length(self.worker, first, len(sizes))
        batches = split_by(items, sizes[order])
        return [batches[number] for number in draw.stable_order(order)[from_index - first :].tolist()]

    def batch_iterator(self, index: int, stride: int) -> Iterator[NextBatches]:
        while index < len(self.sizes):
            batches = self.batches(run_of(self.first_indexes, index), index)[::stride]
            index += len(batches) * stride
            yield NextBatches(batches)

    def rest(self, taken: int, owner: int) -> list["_Part"]:
        """The parts that are left, in whole or in part, once so many batches have been taken."""
        parts = range(run_of(self.first_indexes, taken), len(self.first_indexes) - 1)
        return [_Part(self, part, max(taken, self.first_indexes.item(part)), owner) for part in parts]


class _Part(NamedTuple):
    share: _Share
    number: int
    from_index: int
    owner: int

    @property
    def records(self) -> int:
        return int(self.share.edges[self.share.first_indexes[self.number + 1]] - self.share.edges[self.from_index])


class _Rest(UndeliveredBatches):
    def __init__(self, parent: BatchesByBuffer, parts: list[_Part]) -> None:
        self.parts = parts
        buffers = np.array([parent.buffers[part.share.lists_of(part.number)[-1]] for part in parts], np.int64)
        owners = np.array([part.owner for part in parts], np.int64)
        super().__init__(parent, buffers, owners, np.array([part.records for part in parts], np.int64))

    def _make_part(self, part: int) -> Batches:
        share, number, from_index, _ = self.parts[part]
        return share.batches(number, from_index)

    def _parent_lists_of_part(self, part: int) -> Iterable[int]:
        return self.parts[part].share.lists_of(self.parts[part].number)
