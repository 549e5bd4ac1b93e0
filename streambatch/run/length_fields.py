"""Which fields a stream buckets and budgets by, and their lengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.core.arguments import listed, whole_number
from streambatch.core.columns import Array
from streambatch.core.schema import Field
from streambatch.index.columns import narrowest
from streambatch.plan.sizes import BatchSize
from streambatch.sources.subset import Subsets


def usable_lengths(subsets: Subsets, field: str, axis: int) -> Array:
    """Lengths that a plan can work with: none missing or negative, and whole numbers in their narrowest dtype."""
    lengths = subsets.lengths(field, axis)
    if lengths.dtype.kind == "u":
        return lengths
    if (wrong := ~(np.isfinite(lengths) & (lengths >= 0))).any():
        place = int(wrong.argmax())
        found = f"no {field!r}" if np.isnan(lengths[place]) else f"a {field!r} of {lengths[place]}"
        raise ValueError(
            f"{subsets.describe(place)} has {found}, which cannot be a length; leave such records out with "
            f"records.filter(lambda r: r.length({field!r}) >= 0)"
        )
    whole = narrowest(0, int(lengths.max()))
    return lengths.astype(whole) if whole and (lengths == np.floor(lengths)).all() else lengths


def named_lengths(length: Any, size: BatchSize, fields: Mapping[str, Field], subsets: Subsets) -> list[tuple[str, int]]:
    """The fields to bucket by, each with its axis."""
    limits = list(size.named_fields)
    if length is None and not limits:
        return [_only_length(size, fields, subsets)] if size.needs_length else []
    length = limits if length is None else length
    several = isinstance(length, list | tuple) and not (len(length) == 2 and hasattr(length[1], "__index__"))
    names = []
    for one in length if several else [length]:
        field, axis = one if isinstance(one, list | tuple) and len(one) == 2 else (one, 0)
        if not isinstance(field, str):
            raise TypeError(f'length={length!r} must be a field such as "tokens" or ("mel", -1), or a list of two')
        names.append((field, whole_number("a length's axis", axis, least=None)))
    if not 1 <= len(names) <= 2 or len(dict(names)) < len(names):
        raise ValueError(f"length={length!r} must name one field, or two different ones")
    if unknown := [name for name in limits if name not in dict(names)]:
        raise ValueError(f"the TokenBudget limits {listed(unknown)}, which length={length!r} does not name")
    return names


def _only_length(size: BatchSize, fields: Mapping[str, Field], subsets: Subsets) -> tuple[str, int]:
    shapes = {name: field.shape for name, field in fields.items() if field.kind == "array" and field.shape}
    varying = [(name, shape.index(None)) for name, shape in shapes.items() if None in shape]
    choices = varying or [(name, 0) for name in shapes]
    if len(choices) == 1:
        return choices[0]
    if choices:
        first = subsets.lengths(*choices[0])
        if all(np.array_equal(first, subsets.lengths(*other)) for other in choices[1:]):
            return choices[0]
    measurable = [name for name, field in fields.items() if field.kind in ("text", "bytes", "number")]
    names = [name if not axis else (name, axis) for name, axis in choices] or measurable or list(fields)
    raise ValueError(f"{size} needs to know what to count; pass length= with one of {listed(names)}")
