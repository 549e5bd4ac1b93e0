"""Which records each rank gets at one step, worked out from the index alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.plan.planner import Planner
from streambatch.plan.position import Position, steps_of
from streambatch.records import Records
from streambatch.run.catalog import SourceCatalog
from streambatch.run.state import phases_of
from streambatch.sources.subset import Subsets

Listing = list[list[dict[str, Any]]]
"""For each rank, its records: the source, id, file and row of each, and for a piece its start and size."""


def records_at(catalog: SourceCatalog, planner: Planner, position: Position) -> Listing:
    """The records of the next step after a position, on its last topology."""
    if position.steps >= (steps := planner.steps(position, 0)):
        raise ValueError(f"there is no step {position.steps:,}, as there are only {steps:,}; they count from 0")
    recipe = planner.timeline.recipe(planner.timeline.in_phases(position))
    listing: Listing = [[] for _ in range(position.legs[-1].ranks)]
    for rank, records in enumerate(listing):
        for feed in planner.feeds(position, rank, 0)[:1]:
            planned = next(feed)
            places, pieces = planned.places[: planned.sizes[0]], planned.pieces[: planned.sizes[0]]
            indexes = np.searchsorted(recipe.firsts, places, "right") - 1
            for index, place in zip(indexes.tolist(), places.tolist(), strict=True):
                records.append(_entry(catalog, recipe.members[index].source, place - recipe.firsts[index]))
            if recipe.settings.size.may_split:
                starts, sizes = recipe.settings.size.piece_spans(planner.lengths[0].take(places), pieces)
                for record, start, size in zip(records, starts.tolist(), sizes.tolist(), strict=True):
                    record |= {"start": start, "size": size}
    return listing


def _entry(catalog: SourceCatalog, source: int, position: int) -> dict[str, Any]:
    part = catalog.subsets.parts[source]
    record_id = part.ids(np.array([position])).item()
    file, row = part.source.file_and_row(record_id) or (None, None)
    return {"source": catalog.names[source] if catalog.names else source, "id": record_id, "file": file, "row": row}


def records_in_state(saved: Mapping[str, Any], sources: Sequence[Records], step: int) -> Listing:
    """The records of a step of a state's epoch: as they were delivered, or as they would be if nothing changed."""
    identity = saved["identity"]
    parts = [records.subset.in_stored_order() if identity["shuffle"] else records.subset for records in sources]
    catalog = SourceCatalog(Subsets(parts), identity["shuffle"] or identity["contiguous"], bool(identity["steps"]))
    position, recipe = phases_of(saved, catalog, [])
    if not position.all_legs:
        raise ValueError("this state has no step of its epoch, so its ranks are unknown; give the settings instead")
    names = [saved["sources"][member.number][0] for member in sorted(recipe.members)]
    catalog.names = tuple(names) if all(names) and len(names) == len(sources) else ()

    planner = Planner(catalog, [recipe])
    position = replace(position, numbers=(), version=recipe.settings.version)
    if step >= position.steps:
        if recipe.until and step >= recipe.until:
            raise ValueError(f"this state knows its settings only for the steps before {recipe.until:,}")
        position = position.on(*position.all_legs[-1][:2])
        return records_at(catalog, planner, position.advanced(step - position.steps))
    position, recipe = planner.timeline.at_step(position, step + 1)
    if not steps_of(position.legs):  # the step was the last of its phase
        *earlier, last = position.phases
        position, recipe = replace(position, phases=tuple(earlier), legs=last.legs, mark=last.mark), last.recipe
    position = replace(position.advanced(-1), version=recipe.settings.version)
    return records_at(catalog, Planner(catalog, [recipe]), position)
