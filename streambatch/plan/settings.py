"""The settings that shape an epoch, checked and in plain form."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

import numpy as np

from streambatch.core.arguments import one_of
from streambatch.core.columns import Array
from streambatch.core.paged_lengths import Lengths
from streambatch.plan.position import VERSION

if TYPE_CHECKING:
    from streambatch.plan.sizes import BatchSize

Buckets: TypeAlias = Literal["auto", "exact"] | tuple[float, ...] | None


@dataclass(frozen=True)
class LengthField:
    """A field that `length=` names, with its greatest length and what collating will do to it."""

    name: str
    axis: int
    longest: float
    multiple: int = 1
    concat: bool = False


@dataclass(frozen=True)
class Settings:
    size: "BatchSize"
    length_fields: tuple[LengthField, ...] = ()
    buckets: Buckets = None
    pad_to_bucket: bool = False
    shuffle: bool = True
    seed: int = 0
    buffer_size: int = 256_000_000
    drop_last: bool = False
    even_steps: bool = True
    lanes: int | None = None
    version: int = VERSION
    contiguous: bool = False

    def __post_init__(self) -> None:
        self.size.check(self)
        if self.contiguous and (self.shuffle or self.lanes):
            raise ValueError(
                "contiguous=True gives each rank and worker one stretch of the stored order; "
                "pass shuffle=False with it, and no lanes"
            )
        if self.pad_to_bucket and (self.bounds is None or any(field.concat for field in self.length_fields)):
            raise ValueError('pad_to_bucket needs mode="stack" and explicit buckets, such as buckets=[128, 256, 512]')

    def check_lengths(self, lengths: Sequence[Lengths], describe: Callable[[int], str]) -> None:
        """Refuse a record that fits in no batch. `lengths` has an array for each length field, by place."""
        for field, column in zip(self.length_fields, lengths, strict=True):
            if problem := self.size.too_long(self, field):
                record = describe(int(column.argmax()))
                raise ValueError(f"{record} has a {field.name!r} length of {field.longest:,.10g}{problem}")

    @property
    def has_own_buffers(self) -> bool:
        """Whether each consumer or lane has buffers of its own. Otherwise all take turns through the stored order."""
        return self.shuffle or self.contiguous

    @property
    def bounds(self) -> tuple[float, ...] | None:
        """The upper bounds of explicit buckets."""
        return self.buckets if isinstance(self.buckets, tuple) else None

    @property
    def has_set_buckets(self) -> bool:
        """Whether the buckets are exact or explicit."""
        return self.buckets not in ("auto", None)

    @property
    def has_set_sizes(self) -> bool:
        """Whether a batch can be short of a number of records that was asked for, which is what `drop_last` drops."""
        return self.pad_to_bucket or not self.size.needs_length

    @property
    def drops_short_batches(self) -> bool:
        """Whether short batches are dropped. Then no batch may be split, since its parts would be short."""
        return self.drop_last and self.has_set_sizes

    @property
    def sorts(self) -> bool:
        """Whether records are sorted by length, so that some batches are long and others short."""
        return self.buckets is not None and self.size.packed_shape is None

    @property
    def piece_number_limit(self) -> int:
        """Every piece's number is below this. It is 1 if no record is split."""
        longest = np.array([field.longest for field in self.length_fields[:1]])
        return int(self.size.piece_number_limits(longest).max(initial=1))

    @property
    def splits(self) -> bool:
        """Whether some record is split into pieces."""
        return self.piece_number_limit > 1

    @property
    def may_halve(self) -> bool:
        """Whether a piece may be divided further, where the ranks could not take equal steps otherwise."""
        return self.version > 1 and self.splits

    @property
    def may_fetch_on_demand(self) -> bool:
        """Fetching on demand helps only bucketing, and would read a split record again for each of its pieces."""
        return bool(self.length_fields) and self.buckets is not None and not self.splits

    def bucket_width(self, field: LengthField, lengths: Array) -> Array:
        """These lengths, raised to their buckets' bounds under `pad_to_bucket`."""
        if not self.pad_to_bucket or self.bounds is None:
            return lengths.astype(np.float64)
        return np.array([*self.bounds, field.longest], np.float64)[np.searchsorted(self.bounds, lengths)]

    def padded(self, field: LengthField, lengths: Array) -> Array:
        """How long a row is in a batch whose longest record has this length."""
        width = self.bucket_width(field, lengths)
        return -(-width // field.multiple) * field.multiple if field.multiple > 1 else width


def buckets_of(buckets: Any, size: "BatchSize") -> Buckets:
    """The `buckets=` argument in plain form. There is always a bucket above the last bound, so `inf` is left out."""
    plain: Buckets
    if buckets is None or isinstance(buckets, str):
        plain = cast(Buckets, one_of("buckets", buckets, ("auto", "exact", None)))
    elif isinstance(buckets, Iterable):
        plain = bounds = tuple(upper_bound(bound) for bound in buckets)
        if not bounds or any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(f"buckets={list(bounds)} must be upper bounds in increasing order, such as [128, 256]")
    else:
        raise TypeError(f'buckets={buckets!r} must be "auto", "exact", None or a list of upper bounds')
    if size.bounds:
        if plain not in ("auto", size.bounds):
            raise ValueError(f"batch_size={size} already gives the buckets; drop buckets={buckets!r}")
        plain = size.bounds
    return tuple(bound for bound in plain if bound < math.inf) if isinstance(plain, tuple) else plain


def upper_bound(value: Any) -> float:
    return math.inf if value == math.inf else positive("a bucket's upper bound", value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above zero and finite, not {value}")
    return int(float(value)) if float(value).is_integer() else float(value)
