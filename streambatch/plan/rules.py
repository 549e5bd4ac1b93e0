"""The settings that shape an epoch, checked and in plain form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.columns import Array, Ints
from streambatch.plan.sizes import Pack, TokenBudget, positive

Size: TypeAlias = int | tuple[int, ...] | dict[float, int] | TokenBudget | Pack
Buckets: TypeAlias = Literal["auto", "exact"] | tuple[float, ...] | None

_UNLIMITED = (1 << 31) - 1


@dataclass(frozen=True)
class Measure:
    """A field that is bucketed or budgeted by, with what the collate will do to it."""

    field: str
    axis: int
    longest: float
    multiple: int = 1
    concat: bool = False


@dataclass(frozen=True)
class Rules:
    size: Size
    measures: tuple[Measure, ...] = ()
    buckets: Buckets = None
    pad_to_bucket: bool = False
    shuffle: bool = True
    seed: int = 0
    buffer_size: int = 256_000_000
    drop_last: bool = False
    even_steps: bool = True
    lanes: int | None = None

    def __post_init__(self) -> None:
        in_buckets = self.buckets not in ("auto", None)
        if isinstance(self.size, tuple) and in_buckets:
            raise ValueError(
                'listed batch sizes cannot be kept with exact or explicit buckets; use buckets="auto", '
                "or give each bucket a size, as in batch_size={128: 64, 256: 32}"
            )
        if isinstance(self.size, tuple) and self.lanes:
            raise ValueError("listed batch sizes depend on the number of ranks, so lanes= cannot pin their order")
        if isinstance(self.size, Pack) and (in_buckets or len(self.measures) > 1):
            raise ValueError("Pack fills rows by one length and needs no buckets; drop buckets= and name one length")
        if isinstance(self.size, Pack) and any(measure.concat for measure in self.measures):
            raise ValueError('Pack gives rows of one length; for one long row use a TokenBudget with mode="concat"')
        if self.pad_to_bucket and (not isinstance(self.buckets, tuple) or any(m.concat for m in self.measures)):
            raise ValueError('pad_to_bucket needs mode="stack" and explicit buckets, such as buckets=[128, 256, 512]')

    @property
    def sorts(self) -> bool:
        """Whether batches differ in length, so that it pays to match them across ranks."""
        return self.buckets is not None and not isinstance(self.size, Pack)

    @property
    def splits(self) -> bool:
        """Whether some record is cut into pieces."""
        return isinstance(self.size, Pack) and self.measures[0].longest > self.size.length

    @property
    def has_set_sizes(self) -> bool:
        """Whether a batch can be short of a size that was asked for, which is what `drop_last` drops."""
        return self.pad_to_bucket or not isinstance(self.size, TokenBudget | Pack)

    def padded(self, measure: Measure, lengths: Array) -> Array:
        """How long a row is in a batch whose longest record has this length."""
        padded = lengths.astype(np.float64)
        if self.pad_to_bucket and isinstance(self.buckets, tuple):
            padded = np.array([*self.buckets, measure.longest], np.float64)[np.searchsorted(self.buckets, lengths)]
        return -(-padded // measure.multiple) * measure.multiple if measure.multiple > 1 else padded

    def cost(self, measure: Measure, lengths: Array) -> Array:
        """What the budget charges for a row of this length."""
        padded = self.padded(measure, lengths)
        if isinstance(self.size, TokenBudget) and self.size.quadratic:
            padded = padded + padded * padded / self.size.quadratic
        return padded

    def capacity(self, lengths: list[Array], stacked_only: bool = False) -> Ints:
        """For each record, how many rows a batch may have if that record is its longest."""
        if isinstance(self.size, dict):
            sizes: Ints = np.array(list(self.size.values()))[np.searchsorted(list(self.size), lengths[0])]
            return sizes
        if isinstance(self.size, int):
            return np.full(len(lengths[0]), self.size)
        assert isinstance(self.size, TokenBudget)
        rows = np.full(len(lengths[0]), float(self.size.max_records or _UNLIMITED))
        for measure, length in zip(self.measures, lengths, strict=True):
            limit = self.size.limit(measure.field)
            if limit < math.inf and not (stacked_only and measure.concat):
                cost = self.cost(measure, length)
                np.minimum(rows, limit // np.where(cost > 0, cost, min(1, limit)), out=rows)
        return rows.clip(1).astype(np.int64)


def plain_size(size: Any) -> Size:
    if isinstance(size, TokenBudget | Pack):
        return size
    if isinstance(size, Mapping):
        sizes = {_bound(bound): whole_number("a bucket's batch size", rows) for bound, rows in size.items()}
        if not sizes:
            raise ValueError("batch_size={} is empty; give a size for each bucket's upper bound")
        return dict(sorted(sizes.items()))
    if isinstance(size, Iterable) and not isinstance(size, str) and getattr(size, "ndim", 1) != 0:
        listed = tuple(whole_number("a listed batch size", rows) for rows in size)
        if not listed:
            raise ValueError("batch_size=[] is empty; list at least one size")
        return listed
    return whole_number("batch_size", size)


def plain_buckets(buckets: Any, size: Size) -> Buckets:
    plain: Buckets = buckets
    if buckets is None or isinstance(buckets, str):
        one_of("buckets", buckets, ("auto", "exact", None))
    elif isinstance(buckets, Iterable):
        plain = bounds = tuple(_bound(bound) for bound in buckets)
        if not bounds or any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(f"buckets={list(bounds)} must be upper bounds in increasing order, such as [128, 256]")
    else:
        raise TypeError(f'buckets={buckets!r} must be "auto", "exact", None or a list of upper bounds')
    if isinstance(size, dict):
        if plain not in ("auto", tuple(size)):
            raise ValueError(f"batch_size={size} already gives the buckets; drop buckets={buckets!r}")
        plain = tuple(size)
    return tuple(bound for bound in plain if bound < math.inf) if isinstance(plain, tuple) else plain


def _bound(value: Any) -> float:
    return math.inf if value == math.inf else positive("a bucket's upper bound", value)
