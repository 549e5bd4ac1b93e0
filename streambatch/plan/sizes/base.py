"""What the rest of the package may ask a batch size."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.plan.buffer_cutter import BufferCutter
from streambatch.plan.deal import Deal
from streambatch.plan.dealer import Dealer
from streambatch.plan.draw import Seed
from streambatch.plan.pieces import spans_of
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.settings import LengthField, Settings

if TYPE_CHECKING:
    from streambatch.plan.sizes.pack import Pack


class BatchSize(ABC):
    """A kind of batch size. The defaults are those of a plain number of records, and `repr` is what the user typed."""

    needs_length: ClassVar[bool] = False
    """Whether the size is an amount of length, and not a number of records."""

    counts_padding: ClassVar[bool] = False
    """Whether the plan depends on how batches are padded."""

    # Checking a stream's arguments

    @property
    def named_fields(self) -> tuple[str, ...]:
        """The length fields that the size itself names."""
        return ()

    @property
    def bounds(self) -> tuple[float, ...]:
        """The upper bounds of buckets that the size itself gives."""
        return ()

    @property
    def has_single_records(self) -> bool:
        """Whether every batch is one record, so that records never meet."""
        return False

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raise `ValueError` for settings that do not go with this size."""

    def too_long(self, settings: Settings, field: LengthField) -> str | None:
        """If the field's longest record fits in no batch: the end of a message that says why, and what to do."""
        return None

    def identity(self) -> str:
        """The text by which states name this size: all of it that the plan depends on."""
        return repr(self)

    # Planning

    @abstractmethod
    def dealer(self, records: SelectedRecords) -> Callable[[int, int], Deal]:
        """A function from an epoch and a number of ranks to the epoch's first deal. It must be fit to pickle."""

    @property
    def fills_batches(self) -> bool:
        """Whether it leaves no padding by itself, so that even a few split batches would be felt."""
        return False

    def from_step(self, step: int) -> "BatchSize":
        """The size for batches that are planned from this step on, as if it were their first."""
        return self

    def step_sizes(self, settings: Settings) -> tuple[int, ...] | None:
        """The records in a batch at each step, if that is known without their lengths. The last size repeats."""
        return None

    def piece_number_limits(self, lengths: Array) -> Ints:
        """What the piece numbers of records of these lengths stay below. Split pieces use all those numbers."""
        return np.ones(len(lengths), np.int64)

    @property
    def may_split(self) -> bool:
        """Whether a batch may hold part of a record."""
        return False

    @property
    def added_length(self) -> int:
        """How many positions a record takes beyond its length."""
        return 0

    # Making and measuring batches

    @property
    def packing(self) -> "Pack | None":
        """How records share rows, if they do."""
        return None

    @property
    def packed_shape(self) -> tuple[int, int] | None:
        """The rows and length of every batch, if records share rows."""
        return (self.packing.rows, self.packing.length) if self.packing else None

    def piece_spans(self, lengths: Array, pieces: Ints) -> tuple[Ints, Array]:
        """Where these pieces start in records of these lengths, and their sizes, `added_length` included."""
        if not pieces.any():
            return np.zeros(len(lengths), np.int64), lengths
        starts, sizes = np.where(pieces < 0, spans_of(pieces), (np.zeros_like(pieces), lengths))  # left by a Pack
        return starts, np.minimum(sizes, lengths - starts).clip(0)

    @property
    def limits_transforms(self) -> bool:
        """Whether it is an error for a transform to make a batch larger than was planned. See `overrun`."""
        return False

    def overrun(self, settings: Settings, field: LengthField, lengths: Array) -> float | None:
        """What one batch of records of these lengths costs, if that is more than is allowed."""
        return None

    def positions(self, settings: Settings, field: LengthField, records: Ints, longest: Array, real: Array) -> Array:
        """The positions, padding included, of batches with so many records, longest lengths and sums of lengths."""
        return real if field.concat else records * settings.padded(field, longest)


class SameAtEveryStep(BatchSize):
    """A size that does not depend on the step, so that buffers can be cut into batches before those are dealt."""

    @abstractmethod
    def new_cutter(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> BufferCutter:
        """Fill an epoch's buffers and count their batches."""

    def dealer(self, records: SelectedRecords) -> Callable[[int, int], Deal]:
        return Dealer(records, self.new_cutter)
