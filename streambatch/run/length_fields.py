"""Which fields a stream buckets and budgets by, and their lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.core.arguments import listed, whole_number
from streambatch.core.columns import Array
from streambatch.core.default_device import on_cpu
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.index.columns import narrowest
from streambatch.mixture import Mixture
from streambatch.plan.mixing import source_name
from streambatch.plan.sizes import BatchSize
from streambatch.records import with_subset
from streambatch.run.made_length import MadeLength
from streambatch.run.sample import generators_set_aside
from streambatch.sources.base import Source
from streambatch.sources.selected_lengths import with_measured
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


def with_made_lengths(
    mixture: Mixture, length: Any, size: BatchSize, transform: Callable[..., Any] | None, skip: bool
) -> Mixture:
    """Add the lengths of fields that only the transform makes, and leave out the records for which it gives `None`.

    A length that the source has is used as it is, even if the transform rewrites that field.
    """
    if transform is None or (length is None and not size.named_fields):
        return mixture
    parts = [records.subset for records in mixture.sources]
    for name, axis in _names(length, size):
        for source in Subsets(parts).sources:
            if _has_length(source, name, axis, size):
                continue
            numbers = [number for number, part in enumerate(parts) if part.source is source]
            # The user's later random draws must not depend on whether the lengths were kept already.
            with generators_set_aside(), on_cpu():
                measured = with_measured([parts[n] for n in numbers], MadeLength(name, axis, transform, skip))
            for number, part in zip(numbers, measured, strict=True):
                if len(parts[number]) and not len(part):
                    which = f" of {source_name(number, mixture.names)}" if len(parts) > 1 else ""
                    raise ValueError(f"the transform returned None for every record{which}; have it return the record")
                parts[number] = part
    sources = tuple(map(with_subset, mixture.sources, parts))
    return replace(mixture, sources=sources)


def _has_length(source: Source, name: str, axis: int, size: BatchSize) -> bool:
    if name in source.fields and (kind := source.fields[name].kind) in ("array", "text", "bytes", "number"):
        # Full rows need exact lengths, and text that a transform turns into tokens has none.
        return kind == "array" or not (size.packing and size.packing.cut)
    try:
        _ = source.paged_lengths(name, axis) or source.lengths(name, axis)
    except DataError:
        raise
    except ValueError:
        return False
    return True


def named_lengths(length: Any, size: BatchSize, fields: Mapping[str, Field], subsets: Subsets) -> list[tuple[str, int]]:
    """The fields to bucket by, each with its axis."""
    if length is None and not size.named_fields:
        return [_only_length(size, fields, subsets)] if size.needs_length else []
    return _names(length, size)


def _names(length: Any, size: BatchSize) -> list[tuple[str, int]]:
    limits = list(size.named_fields)
    length = limits if length is None else length
    several = isinstance(length, list | tuple) and not _is_field_and_axis(length)
    names = []
    for one in length if several else [length]:
        field, axis = one if isinstance(one, list | tuple) and len(one) == 2 else (one, 0)
        field = str(field) if type(field) is int else field  # The fields of a tuple are named by position.
        if not isinstance(field, str):
            raise TypeError(f'length={length!r} must be a field such as "tokens" or ("mel", -1), or a list of two')
        names.append((field, whole_number("a length's axis", axis, least=None)))
    if not 1 <= len(names) <= 2 or len(dict(names)) < len(names):
        raise ValueError(f"length={length!r} must name one field, or two different ones")
    if unknown := [name for name in limits if name not in dict(names)]:
        raise ValueError(f"the TokenBudget limits {listed(unknown)}, which length={length!r} does not name")
    return names


def _is_field_and_axis(items: Sequence[Any]) -> bool:
    """A pair that ends in a number, except for a list such as [0, 1], which names two fields of a tuple."""
    is_pair = len(items) == 2 and hasattr(items[1], "__index__")
    return is_pair and not (isinstance(items, list) and type(items[0]) is int)


def _only_length(size: BatchSize, fields: Mapping[str, Field], subsets: Subsets) -> tuple[str, int]:
    shapes = {name: field.shape for name, field in fields.items() if field.kind == "array" and field.shape}
    varying = [(name, shape.index(None)) for name, shape in shapes.items() if None in shape]
    choices = varying or [(name, 0) for name in shapes]
    if len(choices) == 1:
        return choices[0]
    if choices:
        first = subsets.paged_lengths(*choices[0]) or subsets.lengths(*choices[0])
        if all(subsets.has_lengths(*other, first) for other in choices[1:]):
            return choices[0]
    measurable = [name for name, field in fields.items() if field.kind in ("text", "bytes", "number")]
    names = [name if not axis else (name, axis) for name, axis in choices] or measurable or list(fields)
    raise ValueError(
        f"{size} needs to know what to count; pass length= with one of {listed(names)}, or with a field that the "
        "transform makes"
    )
