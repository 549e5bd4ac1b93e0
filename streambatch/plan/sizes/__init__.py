"""The ways to say how large a batch is. Each is one class behind the `BatchSize` interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from streambatch.plan.sizes.base import BatchSize
from streambatch.plan.sizes.budget import TokenBudget
from streambatch.plan.sizes.fixed import Fixed, PerBucket
from streambatch.plan.sizes.listed import Listed
from streambatch.plan.sizes.pack import Pack

__all__ = ["BatchSize", "BatchSizeLike", "Pack", "TokenBudget", "batch_size_of"]

BatchSizeLike: TypeAlias = int | Sequence[int] | Mapping[float, int] | BatchSize
"""A fixed size, a size per step, a size per bucket (keyed by upper bound), a `TokenBudget` or a `Pack`."""


def batch_size_of(size: Any) -> BatchSize:
    """The `batch_size=` argument as a `BatchSize`."""
    if isinstance(size, BatchSize):
        return size
    if isinstance(size, Mapping):
        return PerBucket(size)
    if isinstance(size, Iterable) and not isinstance(size, str) and getattr(size, "ndim", 1) != 0:
        return Listed(size)
    return Fixed(size)
