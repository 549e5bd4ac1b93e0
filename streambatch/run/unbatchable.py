"""Refuses, before the first batch, stored records that the index shows can never be collated."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from streambatch.collate.collate import Collate
from streambatch.collate.options import can_pad, for_arrays, misfit, torch_dtype
from streambatch.collate.values import unlike_audio
from streambatch.core.columns import Array, Ints, to_records
from streambatch.core.errors import is_damage
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.core.values import is_array
from streambatch.plan.settings import Settings
from streambatch.sources.subset import Subset, Subsets

_MOST_READ = 16


def refuse_unbatchable(subsets: Subsets, fields: Mapping[str, Field], settings: Settings, collate: Collate) -> None:
    # Records that differ never meet in batches of one, or if they are put into exact buckets by that difference.
    together = str(settings.size) != "1"
    apart = {(measured.name, measured.axis) for measured in settings.length_fields if settings.buckets == "exact"}
    for name, field in fields.items():
        for part in subsets.parts:
            if part.source.fields[name].optional and field.kind in ("array", "number", "other"):
                _check_present(part, name, field)
        if field.kind == "other" and together:
            for what in ("sample_rate", "channels"):
                if (f"{name}.{what}", 0) not in apart:
                    _check_audio(subsets, name, what)
        if field.shape:
            _check_axis(name, field.shape, settings, collate)
            if together and not apart and None in field.shape:
                _check_shapes(subsets, name, field, collate)


def _check_present(part: Subset, name: str, field: Field) -> None:
    try:
        lacking = np.isnan(part.lengths(name))
    except ValueError:  # the index does not know which records lack it, and a filter may have removed them
        first = np.arange(min(len(part), _MOST_READ))
        if len(part) == len(part.source) and (field.kind != "other" or _has_arrays(part, name, first)):
            raise ValueError(_lacks("some records have", name, "")) from None
        return
    ids = part.ids(np.flatnonzero(lacking)[:_MOST_READ])
    if len(ids) and field.kind == "number" and np.dtype(field.dtype).kind == "f":
        # The index has NaN for a stored NaN too, which is no obstacle.
        values = _read(part, name, ids)
        ids = ids[[row for row, value in enumerate(values) if value is None]]
        if not len(ids) and len(part) == len(part.source):
            raise ValueError(_lacks("some records have", name, _filter(name)))
    if len(ids) and (field.kind != "other" or _has_arrays(part, name, np.flatnonzero(~lacking))):
        raise ValueError(_lacks(f"{part.describe(ids.item(0))} has", name, _filter(name)))


def _filter(name: str) -> str:
    return f"leave such records out with records.filter(lambda r: ~np.isnan(r.length({name!r}))), "


def _lacks(who: str, name: str, filtering: str) -> str:
    return (
        f"{who} no value for {name!r}, so that field cannot become a tensor; {filtering}"
        "fill it in with a transform, or leave the field out with Records(fields=...)"
    )


def _has_arrays(part: Subset, name: str, positions: Ints) -> bool:
    """Whether a field decodes to arrays, as images do, and not to objects that stay in a list."""
    values = [value for value in _read(part, name, part.ids(positions[:_MOST_READ])) if value is not None]
    return bool(values) and all(map(is_array, values))


def _read(part: Subset, name: str, ids: Ints) -> list[object]:
    """The values of those of these records that lie in the first one's block."""
    blocks = part.source.blocks.holding(ids)
    try:
        with closing(part.source.open(Meter())) as reader:
            return [record.get(name) for record in to_records(reader.read(ids[blocks == blocks[:1]]))]
    except Exception as error:
        if not is_damage(error):
            raise
        return []  # damage is reported, or skipped, when its batch is due


def _check_audio(subsets: Subsets, name: str, what: str) -> None:
    try:
        values = np.concatenate([part.values(f"{name}.{what}") for part in subsets.parts])
    except ValueError:  # it is not audio, or its headers are not indexed
        return
    if places := _two_that_differ(values):
        one, other = (f"{values[place]:,.0f} in {subsets.describe(place)}" for place in places)
        raise ValueError(unlike_audio(name, f"audio whose {what.replace('_', ' ')} is {one} but {other}"))


def _two_that_differ(values: Array) -> tuple[int, int] | None:
    known = np.flatnonzero(values > 0)
    others = known[values[known] != values[known[:1]]]
    return (known.item(0), others.item(0)) if len(others) else None


def _check_axis(name: str, shape: tuple[int | None, ...], settings: Settings, collate: Collate) -> None:
    """The plan must measure the axis that collating pads."""
    stated = collate.stated_axis(name, len(shape))
    for measured in settings.length_fields if collate.options(name).length_axis is not None else ():
        is_stored_axis = measured.name == name and shape[measured.axis] in (None, measured.longest)
        if is_stored_axis and measured.axis % len(shape) != stated:
            raise ValueError(
                f"Collate has length_axis={stated} for {name!r}, but the stream's length is its axis {measured.axis}; "
                f"pass length=({name!r}, {stated})"
            )


def _check_shapes(subsets: Subsets, name: str, field: Field, collate: Collate) -> None:
    """Arrays that differ in size must be padded with a value that fits, or differ only along the axis of joining."""
    shape, options = field.shape or (), collate.options(name)
    if options.mode == "concat":
        joined = collate.stated_axis(name, len(shape))
        problem = f'cannot be joined along axis {joined}; join along the axis that varies, or pad with mode="stack"'
    else:
        options = for_arrays(options, name, field.tensor or field.dtype, True)
        dtype = options.dtype or torch_dtype(field.tensor or field.dtype)
        if can_pad(dtype, options.pad_value):
            return
        joined, problem = None, f"must be padded, but {misfit(name, dtype, options.pad_value)}"
    for axis, size in enumerate(shape):
        # A filter may have left only one size.
        if size is None and axis != joined and (places := _two_that_differ(subsets.lengths(name, axis) + 1.0)):
            one, other = map(subsets.describe, places)
            raise ValueError(f"{name!r} differs in axis {axis} between {one} and {other}, so it {problem}")
