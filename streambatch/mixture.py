"""`mix`: several datasets as one source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.schema import Field, merge_alike
from streambatch.plan.mixing import MixtureWeights
from streambatch.records import Records


@dataclass(frozen=True)
class Mixture:
    sources: tuple[Records, ...]
    fields: dict[str, Field]
    weights: MixtureWeights | None = None


def mix(
    sources: Sequence[Any],
    weights: Sequence[float] | None = None,
    *,
    epoch_size: int | None = None,
    by: Literal["records", "length"] = "records",
) -> Mixture:
    """Combine datasets into a source for `BatchStream`. `batch.sources` tells which one each record came from.

    Args:
        sources: `Records`, or what `Records` takes. They must have the same fields.
        weights: Each source's share of every epoch. A source goes on where the last epoch left it, and starts again
            only when all its records have been seen. Without weights, an epoch is every record of every source.
        epoch_size: Records per epoch. The default is the number of records in all sources together.
        by: Whether the weights are shares of the `"records"` or of their total `"length"`.
    """
    if not isinstance(sources, list | tuple) or not sources or any(isinstance(s, Mixture) for s in sources):
        raise TypeError("mix takes a non-empty list of datasets, none of them a mixture itself")
    parts = tuple(source if isinstance(source, Records) else Records(source) for source in sources)
    one_of("by", by, ("records", "length"))
    if weights is None:
        if by == "length":
            raise ValueError('by="length" says what the weights count, so it needs weights')
        if epoch_size is None:
            return Mixture(parts, _common_fields(parts))
        weights = [len(part) for part in parts]
    if len(weights) != len(parts) or not all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in weights):
        raise ValueError(f"weights={list(weights)} must be one number of zero or more for each of {len(parts)} sources")
    if not any(weights):
        raise ValueError("the weights are all zero; give at least one source a share")
    for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
        if weight and not len(part):
            raise ValueError(f"source {number} has a weight of {weight} but no records; check its filter or slice")
    size = sum(map(len, parts)) if epoch_size is None else whole_number("epoch_size", epoch_size)
    shares = MixtureWeights(tuple(map(float, weights)), size, by == "length")
    shares.check([len(part) for part in parts])
    return Mixture(parts, _common_fields(parts), shares)


def _common_fields(parts: Sequence[Records]) -> dict[str, Field]:
    common = parts[0].fields
    for number, part in enumerate(parts[1:], 1):
        try:
            common = merge_alike(common, part.fields)
        except ValueError as error:
            raise ValueError(
                f"source 0 and source {number} cannot be mixed: {error}; store them alike, choose the same fields in "
                "each with Records(..., fields=[...]), or give fields the same name with records.rename(...)"
            ) from None
    return common
