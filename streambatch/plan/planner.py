"""The planner: for any position, how many steps are left, and which records each consumer gets at them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints
from streambatch.plan import draw
from streambatch.plan.blocks import SourceBlocks
from streambatch.plan.deal import Deal
from streambatch.plan.groups import UnevenError
from streambatch.plan.mixing import MixtureWeights
from streambatch.plan.position import Leg, Position
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import Settings
from streambatch.plan.shares import NextBatches


@dataclass(frozen=True, eq=False)
class PlannedBatches:
    """A consumer's next batches, all from one buffer. The first three arrays have an entry per record, batch by batch.

    Attributes:
        places: Which record it is.
        pieces: Which piece of the record it is: 0 unless `Pack` split it.
        repeats: How often the record's source has started again in this epoch: 0 outside a weighted mixture.
        sizes: The number of records in each batch.
        waiting: Places that were drawn by the end of this buffer, and that the consumer's later batches may need.
    """

    places: Ints
    pieces: Ints
    repeats: Ints
    sizes: Ints
    waiting: Ints


Feed: TypeAlias = Iterator[PlannedBatches]


class Planner:
    """Plans a stream's epochs. Except in `fingerprint`, a position's last leg must be the present topology.

    Args:
        sources: Every source, in order, also those with a weight of zero. Places count through all of them.
        lengths: For each length field, an array with an entry per place.
        mixture: The weights. Without them, an epoch is every record of every source.
    """

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[SourceBlocks],
        lengths: Sequence[Array],
        mixture: MixtureWeights | None = None,
    ) -> None:
        self.settings, self.mixture = settings, mixture
        self._records = SelectedRecords(settings, sources, lengths, mixture)
        self._sources = sources
        self._dealers = {settings.version: settings.size.dealer(self._records)}
        self._latest_deal: tuple[object, Deal] | None = None
        self._latest_fingerprint: tuple[object, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_deal": None}

    @property
    def epoch_size(self) -> int:
        return self._records.epoch_size

    @property
    def on_demand(self) -> bool:
        """Whether buffers span more large records than fit in memory, so each must be fetched when its batch is due."""
        return any(blocks.on_demand for blocks in self._records.blocks)

    @property
    def lengths(self) -> list[Array]:
        """For each length field, every record's length by place."""
        return [column.array for column in self._records.length_columns]

    def steps(self, position: Position, rank: int) -> int:
        """A rank's steps in the whole epoch: those of the earlier legs, and all that the last leg has for it."""
        return position.steps - position.legs[-1].steps + self._deal(position).steps(rank)

    def steps_left(self, position: Position, rank: int) -> int:
        return max(0, self.steps(position, rank) - position.steps)

    def feeds(self, position: Position, rank: int, worker: int) -> list[Feed]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others.

        The feeds take turns, a batch at a time. There is one feed, or with `lanes` several, or none if no step is left.
        """
        if worker >= self.steps_left(position, rank):
            return []
        _, workers, step = position.legs[-1]
        return [map(self._plain, feed) for feed in self._deal(position).feeds(rank, workers, step + worker)]

    def _plain(self, some: NextBatches) -> PlannedBatches:
        items, records = np.concatenate(some.batches), self._records
        sizes = np.fromiter(map(len, some.batches), np.int64, len(some.batches))
        return PlannedBatches(
            records.places(items), *records.pieces_and_repeats(items), sizes, records.places(some.waiting)
        )

    def sample(self, epoch: int, about: int) -> Ints:
        """The places of about so many of an epoch's records, in a plain random order that pays no heed to lengths."""
        seed = ("unbucketed",)
        buffers = self._records.buffers(epoch, seed)
        drawn = draw.permutation(len(buffers), seed)[: max(1, about * len(buffers) // buffers.records)]
        items = np.concatenate([buffers.items(buffer) for buffer in drawn.tolist()])
        return self._records.places(items[draw.permutation(len(items), seed)])

    def identity(self) -> dict[str, Any]:
        """The settings that a plan depends on, as short JSON values. Stored states have them, so they cannot change."""
        settings, fields = self.settings, self.settings.length_fields
        collating = ["concat" if field.concat else f"pad_to_multiple={field.multiple}" for field in fields]
        plain = ("pad_to_bucket", "shuffle", "seed", "buffer_size", "drop_last", "even_steps", "lanes")
        return {
            "mixture": self.mixture and _brief(self.mixture.identity()),
            "batch_size": _brief(settings.size.identity()),
            "length": _brief(repr([(field.name, field.axis) for field in fields])),
            "collate": _brief(repr(collating if settings.size.counts_padding else [])),
            "buckets": _brief(repr(settings.buckets)),
            **{name: getattr(settings, name) for name in plain},
            **({"contiguous": True} if settings.contiguous else {}),
        }

    def fingerprint(self, position: Position) -> str:
        """A digest of the plan that a position was reached in, by which a state can tell that the plan has changed.

        It covers the number of batches from every buffer, and the batches themselves from the two buffers in which the
        latest leg starts and ends. It stays the same while that leg goes on. Before the first step it is empty.
        """
        legs = [leg for leg in position.legs if leg.steps]
        if not legs:
            return ""
        ranks, workers, _ = legs.pop()
        start = replace(position, legs=(*legs, Leg(ranks, workers, 0)))
        if self._latest_fingerprint is None or self._latest_fingerprint[0] != start:
            deal = self._deal(start)
            arrays = [deal.groups.counts]
            for rank, step in ((0, 0), (ranks - 1, max(0, deal.steps(ranks - 1) - 1))):
                for feed in self.feeds(start.advanced(step), rank, 0)[:1]:
                    first = next(feed)
                    arrays += [first.places, first.pieces, first.sizes]
            digests = [checksum(np.ascontiguousarray(array, "<i8").data) for array in arrays]
            self._latest_fingerprint = start, f"{checksum(repr([deal.steps(0), *digests]).encode()):016x}"
        return self._latest_fingerprint[1]

    def _deal(self, position: Position) -> Deal:
        """The deal for the position's last leg."""
        legs = position.legs
        key = position.version, position.epoch, legs[:-1], legs[-1].ranks
        if self._latest_deal is None or self._latest_deal[0] != key:
            try:
                deal = self._dealer(position.version)(position.epoch, legs[0].ranks)
                if self.settings.drop_last and not deal.steps(0):
                    raise ValueError(
                        f"the epoch is empty: with drop_last=True, {self.epoch_size:,} records do not fill a "
                        f"batch on each of {legs[0].ranks} rank(s); use a smaller batch_size or drop_last=False"
                    )
                for leg, following in pairwise(legs):
                    deal = deal.after(leg.workers, leg.steps, following.ranks)
            except UnevenError:
                raise ValueError(self._why_uneven(position)) from None
            self._latest_deal = key, deal
        return self._latest_deal[1]

    def _dealer(self, version: int) -> Callable[[int, int], Deal]:
        if version not in self._dealers:
            settings = replace(self.settings, version=version)
            records = SelectedRecords(settings, self._sources, self.lengths, self.mixture)
            self._dealers[version] = settings.size.dealer(records)
        return self._dealers[version]

    def _why_uneven(self, position: Position) -> str:
        ranks = position.legs[-1].ranks
        if len(position.legs) == 1:
            return (
                f"{self.epoch_size:,} records cannot be split into the same number of batches on {ranks} "
                "ranks; pass drop_last=True to leave out the last step, or even_steps=False to let ranks differ"
            )
        return (
            f"what is left of epoch {position.epoch} cannot be split into the same number of batches on {ranks} ranks "
            f"(that takes a run with drop_last=True or even_steps=False); finish it on {position.legs[-2].ranks} "
            f"rank(s), or go on with set_epoch({position.epoch + 1})"
        )


def _brief(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:56]}... #{checksum(text.encode()):016x}"
