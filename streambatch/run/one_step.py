"""Which records each rank gets at one step, worked out from the index alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.plan.planner import Planner
from streambatch.plan.position import Position, steps_of
from streambatch.records import Records
from streambatch.run.source_info import StoredSource, StreamSourceInfo, starts_with
from streambatch.run.state import phases_of, sources_of
from streambatch.sources.subset import Subset, Subsets

Listing = list[list[dict[str, Any]]]
"""For each rank, its records: the source, id, file and row of each, and for a piece its start and size."""


def records_at(source_info: StreamSourceInfo, planner: Planner, position: Position, step: int) -> Listing:
    """The records of a step of the position's epoch: as they were delivered, or else on its last topology."""
    if step >= position.steps:
        return _next_step(source_info, planner, position.advanced(step - position.steps))
    position, recipe = planner.timeline.at_step(position, step + 1)
    if not steps_of(position.legs):  # the step was the last of its phase
        *earlier, last = position.phases
        position, recipe = (
            replace(position, phases=tuple(earlier), legs=last.legs, round_start=last.round_start),
            last.recipe,
        )
    position = replace(position.advanced(-1), version=recipe.settings.version, numbers=())
    return _next_step(source_info, Planner(source_info, [recipe]), position)


def _next_step(source_info: StreamSourceInfo, planner: Planner, position: Position) -> Listing:
    if position.steps >= (steps := planner.steps(position, 0)):
        raise ValueError(f"there is no step {position.steps:,}, as there are only {steps:,}; they count from 0")
    recipe = planner.timeline.recipe(planner.timeline.in_phases(position))
    listing: Listing = [[] for _ in range(position.legs[-1].ranks)]
    for rank, records in enumerate(listing):
        for batch_iterator in planner.batch_iterators(position, rank, 0)[:1]:
            planned = next(batch_iterator)
            places, pieces = planned.places[: planned.sizes[0]], planned.pieces[: planned.sizes[0]]
            indexes = np.searchsorted(recipe.firsts, places, "right") - 1
            for index, place in zip(indexes.tolist(), places.tolist(), strict=True):
                records.append(
                    _entry(source_info, recipe.sources[index].in_stream, index, place - recipe.firsts[index])
                )
            if recipe.settings.size.may_split or pieces.any():
                starts, sizes = recipe.settings.size.piece_spans(planner.lengths[0].take(places), pieces)
                for record, start, size in zip(records, starts.tolist(), sizes.tolist(), strict=True):
                    record |= {"start": start, "size": size}
    return listing


def _entry(source_info: StreamSourceInfo, source: int, index: int, position: int) -> dict[str, Any]:
    """A source without a name goes by its `index` in the mixture of that step."""
    part = source_info.subsets.parts[source]
    record_id = part.ids(np.array([position])).item()
    file, row = part.source.file_and_row(record_id) or (None, None)
    return {
        "source": source_info.names[source] if source_info.names else index,
        "id": record_id,
        "file": file,
        "row": row,
    }


def records_in_state(saved: Mapping[str, Any], datasets: Sequence[Records], step: int) -> Listing:
    """The records of a step of a state's epoch: as they were delivered, or as they would be if nothing changed."""
    identity, stored = saved["identity"], sources_of(saved)
    names = [source.name for source in stored if source.name is not None]
    parts = Subsets([_selected(source, datasets) for source in stored], names if len(names) == len(stored) else ())
    source_info = StreamSourceInfo(parts, identity["shuffle"] or identity["contiguous"], bool(identity["steps"]))
    position, recipe = phases_of(saved, source_info, [])
    if not position.all_legs:
        raise ValueError("this state has no step of its epoch, so its ranks are unknown; give the settings instead")
    if recipe.until and step >= recipe.until:
        raise ValueError(f"this state knows its settings only for the steps before {recipe.until:,}")
    position = replace(position, numbers=(), version=recipe.settings.version)
    return records_at(source_info, Planner(source_info, [recipe]), position.on(*position.all_legs[-1][:2]), step)


def _selected(stored: StoredSource, datasets: Sequence[Records]) -> Subset:
    """A state's source, if it is one of these datasets or a slice of one. Else any, for `phases_of` to refuse."""
    slices = [records.subset.narrowed(slice(stored.first, None, stored.step)) for records in datasets]
    return next((subset for subset in slices if starts_with(subset, stored)), slices[0]).narrowed(slice(stored.records))
