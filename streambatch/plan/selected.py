"""What planning knows about a stream's records."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import LengthColumn, PagedLengths
from streambatch.core.ranges import edges_of
from streambatch.plan.blocks import DrawnBlocks, SourceBlocks
from streambatch.plan.buffers import Buffers, EndlessOrder, OffsetRange, RecordOrder
from streambatch.plan.draw import Seed
from streambatch.plan.length_sums import total_length
from streambatch.plan.mixing import MixtureWeights
from streambatch.plan.pieces import Pieces, numbered, spans_of_halves, undivided
from streambatch.plan.settings import Settings
from streambatch.plan.sharing import BufferSharing
from streambatch.plan.together import StoredBlocks

OrderRanges: TypeAlias = list[tuple[RecordOrder, OffsetRange]]
"""The records of a round: some orders, and the two offsets between which it takes each."""

Batches: TypeAlias = list[Ints]
"""An array of items for each batch."""


class SelectedRecords:
    """The selected records of all sources: their blocks, their lengths by place, and the mixture's weights if any.

    Planning shuffles, sorts and cuts arrays of *items*. An item is one integer that holds a record's place, above
    that which piece of the record it is, and above that which repeat. Most often it is simply the place. Items do not
    leave the planner.

    Args:
        blocks: In a weighted mixture, those of each source that has a weight.
        pieces: What earlier recipes have left of some records. Their places come after those of all records.
    """

    is_one_round = False
    """Whether these are the records of a single round, so that no other must have as many batches."""

    batches: int | None = None
    """How many batches that round should have, if not as many as its records happen to make."""

    sharing: BufferSharing | None = None
    _ranges_of: Callable[[int], OrderRanges] | None = None
    _trimmed: tuple[int, ...] = ()
    """Items of which a round takes only some tokens. Those are the last so many of `_pieces`."""

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[SourceBlocks],
        lengths: Sequence[LengthColumn],
        mixture: MixtureWeights | None,
        blocks: list[DrawnBlocks] | None,
        pieces: Pieces,
    ) -> None:
        self.settings, self.mixture, self.length_columns, self._pieces = settings, mixture, lengths, pieces
        self.edges = edges_of(np.array([source.records for source in sources]))
        self._records = self.edges.item(-1)
        self.epoch_size = (mixture and mixture.epoch_size) or self._records
        self.piece_stride = 1 << (self._records + len(pieces.places)).bit_length()
        self.repeat_stride = self.piece_stride << (settings.piece_number_limit - 1).bit_length()
        self._items_are_places = mixture is None and not settings.splits
        may_join = settings.shuffle and settings.version > 1 and not len(pieces.places)
        self._stored = StoredBlocks.if_shared(sources) if may_join else None
        placed = list(zip(self.edges.tolist(), sources, strict=False))
        self.blocks = blocks or [
            DrawnBlocks.of(some, settings) for some in _shuffled_together(placed, settings.shuffle)
        ]

    def with_epochs(self, ranges_of: Callable[[int], OrderRanges]) -> Self:
        """A copy in which each epoch takes the records that a function gives for its number."""
        records = copy.copy(self)
        records._ranges_of, records._items_are_places = ranges_of, False
        return records

    def with_only(self, ranges: OrderRanges, batches: int | None = None) -> Self:
        """A copy for one round that takes these records."""
        records = self.with_epochs(partial(_always, ranges))
        records.is_one_round, records.epoch_size = True, sum(stop - start for _, (start, stop) in ranges)
        records.batches = batches
        return records

    def trimmed(self, item: int, start: int, stop: int | None = None) -> Self:
        """A copy in which an item stands for only these of its tokens."""
        records = copy.copy(self)
        records._pieces = Pieces.joined([self._pieces, self.tokens_of(np.array([item]), start, stop)])
        records._trimmed = (*self._trimmed, item)
        return records

    @property
    def shares_blocks(self) -> bool:
        """Whether several sources select from the same blocks, which a round then reads once for all of them."""
        return self._stored is not None

    def shared_by(self, sharing: BufferSharing | None) -> Self:
        """A copy whose buffers are small enough for the consumers that will share them."""
        records = copy.copy(self)
        records.sharing = sharing
        return records

    def fewest_buffers(self, epoch: int) -> int:
        if self.sharing is None:
            return 1
        sources, taken = self.blocks, [int(blocks.counts.sum()) for blocks in self.blocks]
        if ranges := self._ranges_of and self._ranges_of(epoch):
            sources, taken = [order.blocks for order, _ in ranges], [stop - start for _, (start, stop) in ranges]
        return self.sharing.buffers(self.settings.buffer_size, sources, taken)

    def buffers(self, epoch: int, seed: Seed, multiple: int = 1) -> Buffers:
        """An epoch's buffers. Those of a plain epoch follow from `seed`, and all others from the epoch's number."""
        fewest = self.fewest_buffers(epoch)
        if self._ranges_of:
            orders, ranges = map(list, zip(*self._ranges_of(epoch), strict=True))
        else:
            seeds = [(*seed, "runs"), *((*seed, "source", number) for number in range(1, len(self.blocks)))]
            ranks = self.sharing.ranks if self.sharing else 1
            orders = [self._order(blocks, one, ranks, fewest) for blocks, one in zip(self.blocks, seeds, strict=False)]
            ranges = [(0, order.records) for order in orders]
        cycles = max((stop - start) // order.records + 2 for order, (start, stop) in zip(orders, ranges, strict=True))
        if cycles * self.repeat_stride >= 1 << 63:
            raise ValueError(
                f"an epoch cannot number the pieces and {cycles - 1:,} repeats of so many and such long records; "
                "use longer rows or a smaller epoch_size"
            )
        if self._stored:
            orders, ranges = self._stored.join(orders, ranges, seed, self.repeat_stride)
        return Buffers(orders, ranges, fewest, multiple, self.repeat_stride, self.settings.version)

    def _order(self, blocks: DrawnBlocks, seed: Seed, ranks: int, fewest_buffers: int) -> EndlessOrder:
        """A plain epoch's order may depend on the ranks, since no other epoch goes on with it."""
        order_seed = seed if self.settings.shuffle else None
        return EndlessOrder(blocks, order_seed, self.settings.buffer_size, ranks, fewest_buffers)

    def _own_places(self, items: Ints) -> Ints:
        if self._items_are_places:
            return items
        items = self._undivided(items)
        places = items & (self.piece_stride - 1)
        for place, item in enumerate(self._trimmed, self._records + len(self._pieces.places) - len(self._trimmed)):
            places[items & ~(self.repeat_stride - self.piece_stride) == item] = place
        return places

    def _undivided(self, items: Ints) -> Ints:
        return undivided(items)[0] if items.min(initial=0) < 0 else items

    def are_pieces(self, items: Ints) -> Array:
        """Whether each item stands for only some tokens of its record, whatever its piece number."""
        return self._own_places(items) >= self._records

    def _left_pieces(self, items: Ints) -> tuple[Ints, Pieces]:
        """Which of these items are pieces that an earlier recipe left, and those pieces."""
        numbers = self._own_places(items) - self._records
        where = np.flatnonzero(numbers >= 0)
        return where, self._pieces.only(numbers[where])

    def places(self, items: Ints) -> Ints:
        """The places of these items' records."""
        places = self._own_places(items)
        if len(self._pieces.places):
            where, pieces = self._left_pieces(items)
            places[where] = pieces.places
        return places

    def pieces_and_repeats(self, items: Ints) -> tuple[Ints, Ints]:
        if self._items_are_places:
            return np.zeros(len(items), np.int64), np.zeros(len(items), np.int64)
        items = self._undivided(items)
        pieces = items & (self.repeat_stride - 1)
        pieces >>= self.piece_stride.bit_length() - 1
        return pieces, items >> self.repeat_stride.bit_length() - 1

    def pieces_of_records(self, items: Ints) -> Ints:
        """Which piece of its whole record each item is."""
        numbers, _ = self.pieces_and_repeats(items)
        if len(self._pieces.places) or items.min(initial=0) < 0:
            where = np.flatnonzero(self.are_pieces(items) | (items < 0))
            if len(where):
                starts, sizes = self.piece_spans(items[where])
                numbers[where] = numbered(self.as_pieces(items[where]).starts + starts, sizes)
        return numbers

    def piece_spans(self, items: Ints) -> tuple[Ints, Ints]:
        """Where each item starts among the tokens that `as_pieces` gives for it, and its size."""
        starts, sizes = self.settings.size.piece_spans(self.lengths(items)[0], self.pieces_and_repeats(items)[0])
        return spans_of_halves(undivided(items)[1], starts, sizes.astype(np.int64))

    def tokens_of(self, items: Ints, starts: Ints | int, stops: Ints | int | None = None) -> Pieces:
        """Some of the tokens that `as_pieces` gives."""
        pieces = self.as_pieces(items)
        return pieces.between(starts, pieces.stops + 1 if stops is None else stops, self.settings.size.added_length)

    def as_pieces(self, items: Ints) -> Pieces:
        """The tokens of its record that each item stands for, whatever its piece number."""
        stops = self.lengths(items)[0].astype(np.int64)
        found = Pieces(self.places(items), np.zeros_like(stops), stops, np.ones_like(stops))
        where, pieces = self._left_pieces(items)
        for column, values in zip(found, pieces, strict=True):
            column[where] = values
        return found

    def lengths(self, items: Ints) -> list[Array]:
        """For each length field, these items' lengths before the size splits them."""
        places = self.places(items)
        lengths = [column.array.take(places) for column in self.length_columns]
        if len(self._pieces.places):
            where, pieces = self._left_pieces(items)
            lengths[0][where] = pieces.lengths(self.settings.size.added_length)
        return lengths

    def mean_length(self, source: int) -> float:
        start, stop = self.edges[source : source + 2].tolist()
        lengths = self.length_columns[0].array
        own = lengths.between(start, stop) if isinstance(lengths, PagedLengths) else lengths[start:stop]
        return total_length(own) / len(own)

    def room(self, items: Ints) -> Ints:
        """About how many bytes of a buffer each of these records takes."""
        places = self.places(items)
        # The blocks of a `PagedOrder` cover only its first records, so the others are given the mean of those.
        means = np.array([blocks.room.sum() // blocks.counts.sum() for blocks in self.blocks])
        room: Ints = means[np.searchsorted([blocks.starts[0] for blocks in self.blocks], places, "right") - 1]
        for blocks in self.blocks:
            block = np.searchsorted(blocks.starts, places, "right") - 1
            here = (block >= 0) & (places < blocks.starts[block] + blocks.counts[block])
            room[here] = blocks.room[block[here]] // blocks.counts[block[here]]
        return room


def _always(ranges: OrderRanges, epoch: int) -> OrderRanges:
    return ranges


def _shuffled_together(placed: list[tuple[int, SourceBlocks]], shuffle: bool) -> list[list[tuple[int, SourceBlocks]]]:
    """The sources of a plain union, in lists whose blocks are shuffled as one.

    A source with random access is one block, which would land in one buffer. On its own, it is spread over all.
    """
    placed = [(first, source) for first, source in placed if source.records]
    together = [(first, source) for first, source in placed if not (shuffle and source.random_access)]
    alone = [[(first, source)] for first, source in placed if shuffle and source.random_access]
    return [together, *alone] if together else alone
