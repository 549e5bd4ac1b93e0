"""Turns the arguments of a `BatchStream` into its pipeline."""

from dataclasses import replace
from typing import Any

from streambatch.collate.collate import Collate
from streambatch.core.arguments import byte_size, one_of, whole_number
from streambatch.core.default_device import on_cpu
from streambatch.mixture import Mixture
from streambatch.plan.planner import Planner
from streambatch.plan.recipe import Recipe
from streambatch.plan.settings import LengthField, Settings, buckets_of
from streambatch.plan.sizes import BatchSize, batch_size_of
from streambatch.records import Records
from streambatch.run.assemble import Assembler
from streambatch.run.history import identity_of
from streambatch.run.length_fields import named_lengths, with_made_lengths
from streambatch.run.pipeline import Pipeline
from streambatch.run.source_info import StreamSourceInfo
from streambatch.run.undecodable import refuse_undecodable
from streambatch.schedule import Schedule, scheduled
from streambatch.sources.subset import Subsets


@on_cpu()
def prepare(
    source: Mixture | Records,
    batch_size: Any,
    *,
    steps: int | None,
    length: Any,
    buckets: Any,
    pad_to_bucket: bool,
    shuffle: bool,
    contiguous: bool,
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
    sizes = scheduled(batch_size, batch_size_of)
    steps = None if steps is None else whole_number("steps", steps)
    mixture = source if isinstance(source, Mixture) else Mixture((source,), source.fields)
    _check_steps(steps, sizes, mixture)
    # All sizes of a schedule go by the same lengths, so the one that says most about them stands for the others.
    size = max(sizes.values, key=lambda size: (len(size.named_fields), size.needs_length))

    mixture = with_made_lengths(mixture, length, size, transform, skip)
    # A shuffle reads a block's records together, whatever the order in which they were selected.
    parts = [records.subset.in_stored_order() if shuffle else records.subset for records in mixture.sources]
    subsets = Subsets(parts, mixture.names)
    if not subsets.edges[-1]:
        raise ValueError("the source has no records; check its slice, split or filter")
    source_info = StreamSourceInfo(subsets, may_copy=shuffle or contiguous, has_steps=steps is not None)
    names = named_lengths(length, size, mixture.fields, subsets)
    if not names and mixture.by_length:
        raise ValueError('a mixture with by="length" needs BatchStream(length=...) to say what to count')
    fields = tuple(_length_field(*name, source_info.longest(*name), collate) for name in names)

    def settings_for(size: BatchSize) -> Settings:
        bounds = buckets_of(buckets, size)
        if not names and bounds not in ("auto", None):
            raise ValueError("exact or explicit buckets need length= to say which field to measure")
        settings = Settings(
            size,
            fields,
            bounds if names else None,
            pad_to_bucket=one_of("pad_to_bucket", pad_to_bucket, (True, False)),
            shuffle=one_of("shuffle", shuffle, (True, False)),
            contiguous=one_of("contiguous", contiguous, (True, False)),
            seed=whole_number("seed", seed, least=None),
            buffer_size=byte_size("buffer_size", buffer_size),
            drop_last=one_of("drop_last", drop_last, (True, False)),
            even_steps=one_of("even_steps", even_steps, (True, False)),
            lanes=None if lanes is None else whole_number("lanes", lanes),
        )
        settings.check_lengths([source_info.all_lengths(*name) for name in names], subsets.describe)
        return settings if steps is None else _without_epochs(settings)

    by_step = scheduled(sizes, settings_for)
    changes = {*sizes.steps, *(mixture.weights.steps if mixture.weights else ())}
    starts = sorted(step for step in changes if steps is None or step < steps)
    recipes = [
        Recipe(by_step[start], source_info.sources, mixture.weights_at(start, has_epochs=steps is None), until)
        for start, until in zip(starts, [*starts[1:], steps], strict=True)
    ]
    planner, is_mixed = Planner(source_info, recipes), isinstance(source, Mixture)
    refuse_undecodable(subsets)
    assemblers = scheduled(
        by_step,
        lambda settings: Assembler(subsets, mixture.fields, planner, settings, transform, collate, skip, is_mixed),
    )
    return Pipeline(
        source_info, planner, assemblers, skip, {"data": source_info.identity(fields), **identity_of(recipes)}
    )


def _check_steps(steps: int | None, sizes: Schedule[BatchSize], mixture: Mixture) -> None:
    if steps is None and (len(sizes.steps) > 1 or (mixture.weights and len(mixture.weights.steps) > 1)):
        raise ValueError(
            "a Schedule counts the steps of one run; pass steps= to the BatchStream to say how many it has"
        )
    if steps is not None and mixture.epoch_size is not None:
        raise ValueError(f"with steps={steps} there are no epochs; leave epoch_size={mixture.epoch_size} out of mix")


def _without_epochs(settings: Settings) -> Settings:
    """Every step reaches every rank. Only a bucket can then leave a batch short, so only such a batch is dropped."""
    has_short_batches = settings.has_set_sizes and settings.size.step_sizes(settings) is None
    return replace(settings, drop_last=settings.drop_last and has_short_batches, even_steps=True)


def _length_field(name: str, axis: int, longest: float, collate: Any) -> LengthField:
    if not isinstance(collate, Collate):
        return LengthField(name, axis, longest)
    options = collate.options(name)
    concat = options.mode == "concat"
    return LengthField(name, axis, longest, 1 if concat else options.pad_to_multiple, concat)
