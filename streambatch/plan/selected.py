"""What planning knows about a stream's records."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Self, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.shared_array import SharedArray
from streambatch.plan.blocks import Blocks, SourceBlocks
from streambatch.plan.buffers import Buffers, EndlessOrder
from streambatch.plan.draw import Seed
from streambatch.plan.mixing import EpochSpans, MixtureWeights
from streambatch.plan.settings import Settings
from streambatch.plan.sharing import Sharing
from streambatch.plan.together import StoredBlocks

Batches: TypeAlias = list[Ints]
"""An array of items for each batch."""


class SelectedRecords:
    """The selected records of all sources: their blocks, their lengths by place, and the mixture's weights if any.

    Planning shuffles, sorts and cuts arrays of *items*. An item is one integer that holds a record's place, above
    that which piece of the record it is, and above that which repeat. Most often it is simply the place. Items do not
    leave the planner.
    """

    sharing: Sharing | None = None

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[SourceBlocks],
        lengths: Sequence[Array],
        mixture: MixtureWeights | None,
    ) -> None:
        self.settings, self.mixture = settings, mixture
        self.length_columns = [SharedArray(column) for column in lengths]
        counts = [source.records for source in sources]
        self.epoch_size = mixture.epoch_size if mixture else sum(counts)
        self.piece_unit = 1 << sum(counts).bit_length()
        self._repeat_unit = self.piece_unit << (settings.most_pieces - 1).bit_length()
        self._items_are_places = mixture is None and not settings.splits

        placed = list(zip(accumulate(counts, initial=0), sources, strict=False))
        self._stored = StoredBlocks.if_shared(sources) if settings.shuffle and settings.version > 1 else None
        self._spans = None
        if mixture:
            mixture.check(counts)
            self.blocks = [Blocks.of([placed[source]], settings) for source in mixture.used()]
            orders = [self._order(blocks, (settings.seed, "source", n)) for n, blocks in enumerate(self.blocks)]
            self._spans = EpochSpans(mixture, orders, self.length_columns)
        else:
            self.blocks = [Blocks.of(together, settings) for together in _shuffled_together(placed, settings.shuffle)]

    def shared_by(self, sharing: Sharing | None) -> Self:
        """The same records, with buffers that suit those who share them."""
        records = copy.copy(self)
        records.sharing = sharing
        return records

    def fewest_buffers(self, epoch: int) -> int:
        if self.sharing is None:
            return 1
        spans = self._spans.of(epoch) if self._spans else [(0, int(blocks.counts.sum())) for blocks in self.blocks]
        return self.sharing.buffers(self.settings.buffer_size, self.blocks, [stop - start for start, stop in spans])

    def buffers(self, epoch: int, seed: Seed, multiple: int = 1) -> Buffers:
        """An epoch's buffers. A mixture's follow from the number of the epoch, and all others from `seed`."""
        fewest = self.fewest_buffers(epoch)
        if self._spans:
            orders, spans = self._spans.orders, self._spans.of(epoch)
        else:
            seeds = [(*seed, "runs"), *((*seed, "source", number) for number in range(1, len(self.blocks)))]
            ranks = self.sharing.ranks if self.sharing else 1
            orders = [self._order(blocks, one, ranks, fewest) for blocks, one in zip(self.blocks, seeds, strict=False)]
            spans = [(0, order.records) for order in orders]
        cycles = max((stop - start) // order.records + 2 for order, (start, stop) in zip(orders, spans, strict=True))
        if cycles * self._repeat_unit >= 1 << 63:
            raise ValueError(
                f"an epoch cannot number {self.settings.most_pieces:,} pieces and {cycles - 1:,} repeats for each of "
                "so many records; use longer rows or a smaller epoch_size"
            )
        if self._stored:
            orders, spans = self._stored.join(orders, spans, seed, self._repeat_unit)
        return Buffers(orders, spans, fewest, multiple, self._repeat_unit, self.settings.version)

    def _order(self, blocks: Blocks, seed: Seed, ranks: int = 1, fewest_buffers: int = 1) -> EndlessOrder:
        """Only an order that ends with its epoch may depend on the ranks, since states hold offsets into the others."""
        order_seed = seed if self.settings.shuffle else None
        return EndlessOrder(blocks, order_seed, self.settings.buffer_size, ranks, fewest_buffers)

    def places(self, items: Ints) -> Ints:
        return items if self._items_are_places else items & (self.piece_unit - 1)

    def pieces_and_repeats(self, items: Ints) -> tuple[Ints, Ints]:
        if self._items_are_places:
            return np.zeros(len(items), np.int64), np.zeros(len(items), np.int64)
        return (items & (self._repeat_unit - 1)) // self.piece_unit, items // self._repeat_unit

    def lengths(self, items: Ints) -> list[Array]:
        """For each length field, the lengths of these items' whole records."""
        places = self.places(items)
        return [column.array.take(places) for column in self.length_columns]

    def room(self, items: Ints) -> Ints:
        """About how many bytes of a buffer each of these records takes."""
        places, room = self.places(items), np.zeros(len(items), np.int64)
        for blocks in self.blocks:
            block = np.searchsorted(blocks.starts, places, "right") - 1
            here = (block >= 0) & (places < blocks.starts[block] + blocks.counts[block])
            room[here] = blocks.room[block[here]] // blocks.counts[block[here]]
        return room


def _shuffled_together(placed: list[tuple[int, SourceBlocks]], shuffle: bool) -> list[list[tuple[int, SourceBlocks]]]:
    """The sources of a plain union, in lists whose blocks are shuffled as one.

    A source with random access is one block, which would land in one buffer. On its own, it is spread over all.
    """
    placed = [(first, source) for first, source in placed if source.records]
    together = [(first, source) for first, source in placed if not (shuffle and source.random_access)]
    alone = [[(first, source)] for first, source in placed if shuffle and source.random_access]
    return [together, *alone] if together else alone
