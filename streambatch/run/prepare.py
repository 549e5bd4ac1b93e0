"""Turns the arguments of a `BatchStream` into its pipeline."""

from typing import Any

from streambatch.collate.collate import Collate
from streambatch.core.arguments import byte_size, one_of, whole_number
from streambatch.core.checksum import checksum
from streambatch.core.default_device import on_cpu
from streambatch.mixture import Mixture
from streambatch.plan.blocks import SourceBlocks
from streambatch.plan.planner import Planner
from streambatch.plan.settings import LengthField, Settings, buckets_of
from streambatch.plan.sizes import batch_size_of
from streambatch.read.copies import sources_to_copy
from streambatch.records import Records
from streambatch.run.assemble import Assembler
from streambatch.run.length_fields import named_lengths, usable_lengths, with_made_lengths
from streambatch.run.pipeline import Pipeline
from streambatch.run.undecodable import refuse_undecodable
from streambatch.sources.subset import Subset, Subsets


@on_cpu()
def prepare(
    source: Any,
    batch_size: Any,
    *,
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
    size = batch_size_of(batch_size)
    bounds = buckets_of(buckets, size)

    mixture = source if isinstance(source, Mixture) else _alone(source)
    mixture = with_made_lengths(mixture, length, size, transform, skip)
    # A shuffle reads a block's records together, whatever the order in which they were selected.
    subsets = Subsets([records.subset.in_stored_order() if shuffle else records.subset for records in mixture.sources])
    if not subsets.edges[-1]:
        raise ValueError("the source has no records; check its slice, split or filter")
    names = named_lengths(length, size, mixture.fields, subsets)
    if not names and bounds not in ("auto", None):
        raise ValueError("exact or explicit buckets need length= to say which field to measure")
    lengths = [usable_lengths(subsets, *name) for name in names]
    settings = Settings(
        size,
        tuple(_length_field(*name, column.max().item(), collate) for name, column in zip(names, lengths, strict=True)),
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
    settings.check_lengths(lengths, subsets.describe)
    copied, datasets = sources_to_copy(subsets) if settings.has_shares else {}, subsets.source_of_part.tolist()
    blocks = [_blocks_of(part, n)._replace(copied=n in copied) for part, n in zip(subsets.parts, datasets, strict=True)]
    planner = Planner(settings, blocks, lengths, mixture.weights)
    refuse_undecodable(subsets)
    assembler = Assembler(subsets, mixture.fields, planner, transform, collate, skip, isinstance(source, Mixture))
    identity = {"data": _data_identity(subsets, planner), **planner.identity()}
    return Pipeline(subsets, planner, assembler, skip, identity, copied)


def _alone(source: Any) -> Mixture:
    records = source if isinstance(source, Records) else Records(source)
    return Mixture((records,), records.fields)


def _length_field(name: str, axis: int, longest: float, collate: Any) -> LengthField:
    if not isinstance(collate, Collate):
        return LengthField(name, axis, longest)
    options = collate.options(name)
    concat = options.mode == "concat"
    return LengthField(name, axis, longest, 1 if concat else options.pad_to_multiple, concat)


def _blocks_of(subset: Subset, dataset: int) -> SourceBlocks:
    blocks = subset.blocks()
    numbers, selected = subset.by_block(blocks)
    columns = blocks.counts[numbers], blocks.sizes[numbers], blocks.chains[numbers]
    return SourceBlocks(selected, *columns, subset.source.random_access, dataset, blocks.edges[numbers])


def _data_identity(subsets: Subsets, planner: Planner) -> str:
    digests = [part.digest() for part in subsets.parts] + [checksum(column.data) for column in planner.lengths]
    return f"{subsets.edges[-1]} records #{checksum(repr(digests).encode()):016x}"
