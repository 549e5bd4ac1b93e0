"""Turns a stream's source and `length` argument into what the planner works on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.collate.collate import Collate
from streambatch.core.arguments import byte_size, listed, one_of, whole_number
from streambatch.core.checksum import checksum
from streambatch.core.columns import Array
from streambatch.formats.base import LARGE_RECORD
from streambatch.index.merge import narrowest
from streambatch.mixture import Mixture
from streambatch.plan.catalog import Catalog
from streambatch.plan.mixing import Recipe, quotas_of
from streambatch.plan.order import Runs
from streambatch.plan.planner import Planner
from streambatch.plan.rules import Measure, Rules, Size, plain_buckets, plain_size
from streambatch.plan.sizes import Pack, TokenBudget
from streambatch.records import Records
from streambatch.run.assemble import Assembler
from streambatch.run.pipeline import Pipeline
from streambatch.sources.subset import Subset, Subsets

_BOOKKEEPING = 160
"""The bytes that it takes to plan and place one record. Two buffers leave room for a quarter of its size in them."""


def prepare(
    source: Any,
    batch_size: Any,
    *,
    length: Any,
    buckets: Any,
    pad_to_bucket: bool,
    shuffle: bool,
    seed: int,
    buffer_size: int | str,
    drop_last: bool,
    transform: Any,
    collate: Any,
    even_steps: bool,
    lanes: int | None,
    on_error: str,
) -> Pipeline:
    """Check the arguments of a `BatchStream`, and join the parts that make its batches."""
    skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    collate = Collate() if collate is None else collate
    for name, function in (("transform", transform), ("collate", collate)):
        if function is not None and (not callable(function) or function is Collate):
            raise TypeError(f"{name} must be a function or an object to call, not {function!r}")
    size = plain_size(batch_size)
    bounds = plain_buckets(buckets, size)

    mixture = source if isinstance(source, Mixture) else _alone(source)
    subsets = Subsets([records.subset for records in mixture.sources])
    if not subsets.edges[-1]:
        raise ValueError("the source has no records; check its slice, split or filter")
    names = named_lengths(length, size, mixture, subsets)
    if not names and bounds not in ("auto", None):
        raise ValueError("exact or explicit buckets need length= to say which field to measure")
    lengths = [usable_lengths(subsets, *name) for name in names]
    rules = Rules(
        size,
        tuple(_measure(*name, column.max().item(), collate) for name, column in zip(names, lengths, strict=True)),
        bounds if names else None,
        pad_to_bucket=bool(pad_to_bucket),
        shuffle=one_of("shuffle", shuffle, (True, False)),
        seed=whole_number("seed", seed, least=None),
        buffer_size=byte_size("buffer_size", buffer_size),
        drop_last=one_of("drop_last", drop_last, (True, False)),
        even_steps=one_of("even_steps", even_steps, (True, False)),
        lanes=None if lanes is None else whole_number("lanes", lanes),
    )
    check_lengths(rules, lengths, subsets)
    catalog = catalog_of(mixture, subsets, rules, lengths)
    planner = Planner(rules, catalog)
    assembler = Assembler(subsets, mixture.fields, planner, transform, collate, skip, mixture is source)
    return Pipeline(subsets, planner, assembler, skip, _identity(subsets, rules, catalog))


def _alone(source: Any) -> Mixture:
    records = source if isinstance(source, Records) else Records(source)
    return Mixture((records,), records.fields)


def _measure(field: str, axis: int, longest: float, collate: Any) -> Measure:
    if not isinstance(collate, Collate):
        return Measure(field, axis, longest)
    options = collate.options(field)
    concat = options.mode == "concat"
    return Measure(field, axis, longest, 1 if concat else options.pad_to_multiple, concat)


def _identity(subsets: Subsets, rules: Rules, catalog: Catalog) -> dict[str, Any]:
    """Everything that the plan depends on, as short JSON values."""

    def brief(value: Any) -> str:
        text = repr(value)
        return text if len(text) <= 80 else f"{text[:56]}... #{checksum(text.encode()):016x}"

    digests = [part.digest() for part in subsets.parts] + [checksum(s.array.data) for s in catalog.shared_lengths]
    size, measures = rules.size, rules.measures
    budgeted = isinstance(size, TokenBudget)
    return {
        "data": f"{subsets.edges[-1]} records #{checksum(repr(digests).encode()):016x}",
        "mixture": catalog.recipe and brief(catalog.recipe),
        "batch_size": brief(replace(size, strict=True) if isinstance(size, TokenBudget) else size),
        "length": brief([(measure.field, measure.axis) for measure in measures]),
        "collate": brief(["concat" if m.concat else f"pad_to_multiple={m.multiple}" for m in measures if budgeted]),
        "buckets": brief(rules.buckets),
        **{
            name: getattr(rules, name)
            for name in ("pad_to_bucket", "shuffle", "seed", "buffer_size", "drop_last", "even_steps", "lanes")
        },
    }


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


def named_lengths(length: Any, size: Size, mixture: Mixture, subsets: Subsets) -> list[tuple[str, int]]:
    """The fields to bucket by, each with its axis."""
    limits = list(size.n) if isinstance(size, TokenBudget) and isinstance(size.n, Mapping) else []
    if length is None and not limits:
        return [_only_length(size, mixture, subsets)] if isinstance(size, TokenBudget | Pack) else []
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


def _only_length(size: Size, mixture: Mixture, subsets: Subsets) -> tuple[str, int]:
    shapes = {name: field.shape for name, field in mixture.fields.items() if field.kind == "array" and field.shape}
    varying = [(name, shape.index(None)) for name, shape in shapes.items() if None in shape]
    choices = varying or [(name, 0) for name in shapes]
    if len(choices) == 1:
        return choices[0]
    if choices:
        first = subsets.lengths(*choices[0])
        if all(np.array_equal(first, subsets.lengths(*other)) for other in choices[1:]):
            return choices[0]
    measurable = [name for name, field in mixture.fields.items() if field.kind in ("text", "bytes", "number")]
    names = [name if not axis else (name, axis) for name, axis in choices] or measurable or list(mixture.fields)
    raise ValueError(f"{size} needs to know what to count; pass length= with one of {listed(names)}")


def check_lengths(rules: Rules, lengths: Sequence[Array], subsets: Subsets) -> None:
    """Refuse a record that can never be batched, before the first batch."""
    size = rules.size
    for measure, column in zip(rules.measures, lengths, strict=True):
        if isinstance(size, Pack) and column.dtype.kind == "f":
            raise ValueError(f"Pack needs an array field to fill its rows, and {measure.field!r} is a number")
        cost = rules.cost(measure, np.array([measure.longest])).item()
        if isinstance(size, TokenBudget) and size.oversize == "error" and cost > size.limit(measure.field):
            charged = f" (charged as {cost:,.10g})" if cost != measure.longest else ""
            problem = f'{charged}, above {size}; raise the budget, filter it out, or pass oversize="alone"'
        elif isinstance(size, Pack) and size.oversize == "error" and measure.longest > size.length:
            problem = f', above a row of {size.length:,}; use longer rows, filter it out, or pass oversize="split"'
        elif isinstance(size, dict) and measure.longest > max(size) and measure is rules.measures[0]:
            problem = f", above the last bucket in batch_size={size}; add a size for math.inf, or filter it out"
        else:
            continue
        record = subsets.describe(int(column.argmax()))
        raise ValueError(f"{record} has a {measure.field!r} length of {measure.longest:,.10g}{problem}")


def catalog_of(mixture: Mixture, subsets: Subsets, rules: Rules, lengths: Sequence[Array]) -> Catalog:
    if mixture.weights is None or mixture.epoch_size is None:
        return Catalog(rules, [_runs(subsets.parts, 0, rules)], lengths)
    if mixture.by == "length" and not lengths:
        raise ValueError('a mixture with by="length" needs BatchStream(length=...) to say what to count')
    used = [number for number, weight in enumerate(mixture.weights) if weight]
    weights = tuple(mixture.weights[number] for number in used)
    if mixture.by == "records" and 0 in (quotas := quotas_of(weights, mixture.epoch_size)):
        raise ValueError(
            f"with epoch_size={mixture.epoch_size}, source {used[quotas.index(0)]} would never be drawn; "
            f"raise its weight, or make the epoch at least {math.ceil(sum(weights) / min(weights)):,} records"
        )
    sources = tuple(_runs(subsets.parts[n : n + 1], subsets.edges.item(n), rules) for n in used)
    return Catalog(rules, sources, lengths, Recipe(weights, mixture.epoch_size, mixture.by == "length"))


def _runs(parts: Sequence[Subset], first: int, rules: Rules) -> Runs:
    columns, chains_before = [], 0
    for part in parts:
        blocks, counts = part.source.blocks, part.per_block()
        seekable = blocks.chains < 0
        stored = blocks.sizes * counts // blocks.counts
        sizes = np.maximum(stored, stored * 3 // 4 + _BOOKKEEPING * counts)
        alone = seekable & (blocks.counts == 1) & (blocks.sizes >= LARGE_RECORD)
        columns.append((counts, sizes, np.where(seekable, -1, blocks.chains + chains_before), alone))
        chains_before += len(counts)
    counts, sizes, chains, alone = map(np.concatenate, zip(*columns, strict=True))
    # A record that is split lies in many batches, and fetching it for each would read it many times.
    may_wait = bool(rules.measures) and rules.buckets is not None and not rules.splits
    return Runs.of(first, counts, sizes, chains, alone, rules.buffer_size, may_wait)
