"""`mix`: several datasets as one source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from streambatch.core.arguments import listed, one_of, whole_number
from streambatch.core.schema import Field
from streambatch.records import Records


@dataclass(frozen=True)
class Mixture:
    sources: tuple[Records, ...]
    fields: dict[str, Field]
    weights: tuple[float, ...] | None = None
    epoch_size: int | None = None
    by: Literal["records", "length"] = "records"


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
    return Mixture(parts, _common_fields(parts), tuple(map(float, weights)), size, by)


def _common_fields(parts: Sequence[Records]) -> dict[str, Field]:
    common = parts[0].fields
    for number, part in enumerate(parts[1:], 1):
        if part.fields.keys() != common.keys():
            raise ValueError(
                f"source {number} has the fields {listed(part.fields)} but source 0 has {listed(common)}; "
                "choose the same ones in each with Records(..., fields=[...])"
            )
        for name, field in part.fields.items():
            if _family(field) != _family(common[name]):
                raise ValueError(
                    f"{name!r} is {_family(field)} in source {number} but {_family(common[name])} in source 0; "
                    "store it alike in both, or leave it out with Records(..., fields=[...])"
                )
            common[name] = _merged(common[name], field)
    return common


def _family(field: Field) -> str:
    """Fields can be mixed if they differ at most in their sizes and in the width of their integers or floats."""
    if field.dtype is None or field.kind not in ("array", "number"):
        return field.kind
    if field.tensor not in (None, field.dtype):
        return f"{len(field.shape or ())}-d {field.tensor}"
    kinds = {"i": "integer", "u": "integer", "f": "float"}
    return f"{len(field.shape or ())}-d {kinds.get(np.dtype(field.dtype).kind, field.dtype)}"


def _merged(first: Field, second: Field) -> Field:
    merged = replace(first, optional=first.optional or second.optional)
    if first.dtype and second.dtype and first.dtype != second.dtype:
        merged = replace(merged, dtype=np.result_type(first.dtype, second.dtype).name, tensor=None)
    if first.shape and second.shape:
        merged = replace(
            merged, shape=tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
        )
    return merged
