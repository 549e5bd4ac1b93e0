"""Refuses, before the first batch, stored records that the index shows can never be collated."""

from collections.abc import Mapping

import numpy as np

from streambatch.collate.collate import Collate
from streambatch.collate.media import unlike_audio, unlike_images
from streambatch.collate.options import can_pad, for_arrays, misfit, torch_dtype
from streambatch.core.arguments import listed
from streambatch.core.columns import Array, Ints, to_records
from streambatch.core.errors import is_damage
from streambatch.core.schema import Field
from streambatch.formats.codecs import media_kind
from streambatch.plan.settings import Settings
from streambatch.sources.subset import Subset, Subsets

_MOST_READ = 16


def refuse_unbatchable(subsets: Subsets, fields: Mapping[str, Field], settings: Settings, collate: Collate) -> None:
    # Records that differ never meet in batches of one, or if they are put into exact buckets by that difference.
    together = not settings.size.has_single_records
    apart = {(measured.name, measured.axis) for measured in settings.length_fields if settings.buckets == "exact"}
    for name in collate.used(fields):
        field = fields[name]
        media = media_kind(field.codec) if field.kind != "bytes" else None
        if field.kind in ("array", "number") or media in ("audio", "image"):
            for part in subsets.parts:
                if part.source.fields[name].optional:
                    _check_present(part, name, media)
        for header in ("sample_rate", "channels") if together and media == "audio" else ():
            if (f"{name}.{header}", 0) not in apart and (found := _difference(subsets, f"{name}.{header}")):
                raise ValueError(unlike_audio(name, f"audio whose {header.replace('_', ' ')} is {found}"))
        is_as_stored = media == "image" and field.dtype is None
        if together and is_as_stored and (found := _difference(subsets, f"{name}.bits", least=8)):
            raise ValueError(unlike_images(name, f"an image whose bits are {found}"))
        if field.shape:
            _check_axis(name, field.shape, settings, collate)
            if together and not apart and None in field.shape:
                _check_shapes(subsets, name, field, collate)


def _check_present(part: Subset, name: str, media: str | None) -> None:
    """Refuse a field that some of the selected records lack. For those, the index has NaN as its length."""
    length = f"{name}.height" if media == "image" else name
    remedy = "fill it in with a transform, or leave the field out with Records(fields=...)"
    try:
        suspects = part.ids(np.flatnonzero(np.isnan(part.lengths(length)))[:_MOST_READ])
    except ValueError:  # The index cannot tell which records lack it, and a filter may have removed them.
        who = "some records have" if _is_whole(part) else None
    else:
        who = _who_lacks(part, name, suspects) if len(suspects) else None
        remedy = f"leave such records out with records.filter(lambda r: ~np.isnan(r.length({length!r}))), {remedy}"
    alike = [n for n, field in part.source.fields.items() if field.optional and media_kind(field.codec) == media]
    if media and len(alike) > 1:
        joining = f"Records(decode={{{';'.join(alike)!r}: True}})"
        remedy = f"if {listed(alike)} are alternatives, make one field of them with {joining}; otherwise {remedy}"
    if who:
        raise ValueError(f"{who} no value for {name!r}, so that field cannot become a tensor; {remedy}")


def _who_lacks(part: Subset, name: str, ids: Ints) -> str | None:
    """Read some suspects, since the index also has NaN for a stored NaN and for a damaged value."""
    blocks = part.source.blocks_near(ids).holding(ids)
    ids = np.unique(ids[blocks == blocks[0]])
    try:
        records = to_records(part.source.read_once(ids))
    except Exception as error:
        if not is_damage(error):
            raise
        return None  # it is reported, or skipped, when its batch is due
    for record_id, record in zip(ids.tolist(), records, strict=True):
        if record.get(name) is None:
            return f"{part.describe(record_id)} has"
    return "some records have" if _is_whole(part) else None


def _is_whole(part: Subset) -> bool:
    return len(part) == len(part.source) and not part.has_repeats


def _difference(subsets: Subsets, header: str, least: int = 0) -> str | None:
    """Two records that differ in a number from their files' headers, if the index knows any."""
    try:
        values = np.maximum(np.concatenate([part.values(header) for part in subsets.parts]), least)
    except ValueError:
        return None
    places = _two_that_differ(values)
    return places and " but ".join(f"{values[place]:,.0f} in {subsets.describe(place)}" for place in places)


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
