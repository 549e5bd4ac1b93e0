"""The stored form of a position: what `state_dict` gives and `load_state_dict` takes."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from streambatch.core.arguments import whole_number
from streambatch.plan.position import VERSION, Phase, Position
from streambatch.plan.recipe import Recipe
from streambatch.plan.sizes import BatchSize
from streambatch.run import history
from streambatch.run.pipeline import Pipeline
from streambatch.run.source_info import StoredSource, StreamSourceInfo

_FIXED = ("seed", "shuffle", "lanes", "contiguous")
"""The settings that cannot change, since they would change the order of what is left."""


@dataclass(frozen=True)
class State:
    """A position, and whether the last batch of its epoch is out.

    `rank` is set only where the ranks had different numbers of workers, so that the position is that rank's alone.
    """

    position: Position
    finished: bool = False
    rank: int | None = None

    @property
    def is_within_epoch(self) -> bool:
        return self.position.steps > 0 and not self.finished


def to_json(state: State, pipeline: Pipeline) -> dict[str, Any]:
    planner, sources = pipeline.planner, _by_number(state.position, pipeline)
    position = planner.settled(state.position)
    present = Phase(planner.timeline.recipe(position), position.epoch, (), round_start=position.round_start)
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "steps": position.steps,
        "finished": state.finished,
        "legs": [list(leg) for leg in position.legs],
        "identity": dict(pipeline.identity),
        # Between epochs, no record depends on the plan staying the same.
        "plan": planner.fingerprint(position) if state.is_within_epoch else None,
        "rank": state.rank,
        "sources": [source.to_json() for source in sources],
        **history.phases_to_json([*position.phases, present], [source.records for source in sources]),
    }


def from_json(saved: Mapping[str, Any], pipeline: Pipeline) -> tuple[State, list[str]]:
    """The state from which this stream goes on, and what has changed since it was saved."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"this state has format version {version}, newer than {VERSION}; upgrade streambatch")
    with _reading():
        position = Position(whole_number("epoch", saved["epoch"], least=0), history.legs_from_json(saved["legs"]))
        rank = None if saved.get("rank") is None else whole_number("rank", saved["rank"], least=0)
        finished, identity = bool(saved["finished"]), dict(saved["identity"])
        whole_number("version", version)
    changes = {
        name: f"{name} was {identity[name]!r} and is now {value!r}"
        for name, value in pipeline.identity.items()
        if identity.setdefault(name, False if name == "contiguous" else None) != value
    }
    if fixed := [changes[name] for name in changes if name in _FIXED]:
        raise OtherDataError("; ".join(fixed))
    read = _read_released if version == 1 else _read_history
    try:
        position, recipe = read(saved, position, pipeline, changes)
    except history.UnknownRecipeError as error:
        if version == 1:
            raise ValueError(
                f"{error}, which a state of version 1 does not hold in full; load it with the settings that it had "
                "and save it again, and then make the change"
            ) from None
        raise ValueError(
            f"{error}, which is too long or too special for a state to hold, so it cannot change on resuming; restore "
            "it, or start an epoch afresh with set_epoch() instead of loading the state"
        ) from None
    if saved.get("plan") and saved["plan"] != pipeline.planner.fingerprint(position, recipe):
        raise ValueError(
            f"this state was saved under another plan of epoch {position.epoch}, so going on from it would lose some "
            "records and repeat others; finish the epoch with the version of streambatch that saved it, or call "
            f"set_epoch({position.epoch + 1}) instead of loading it"
        )
    return _resumed(State(position, finished, rank), recipe, pipeline), list(changes.values())


def _resumed(state: State, recipe: Recipe, pipeline: Pipeline) -> State:
    planner, steps = pipeline.planner, pipeline.planner.timeline.steps
    position = planner.resumed(state.position, recipe, state.finished)
    if state.rank is not None and position.legs != state.position.legs:
        raise ValueError(
            f"this state holds only for rank {state.rank}, as the ranks had different numbers of workers, so the data "
            f"and settings cannot change; restore them, or go on with set_epoch({position.epoch + 1})"
        )
    if steps is None:
        return replace(state, position=position)
    if state.finished and recipe.until is None:
        return State(planner.timeline.at_epoch(position, position.epoch + 1, lambda: 1))
    if position.steps > steps:
        raise ValueError(f"this state has taken {position.steps:,} steps, which is more than steps={steps:,}; raise it")
    return replace(state, position=position, finished=position.steps == steps)


def _read_history(
    saved: Mapping[str, Any], position: Position, pipeline: Pipeline, changes: Mapping[str, str]
) -> tuple[Position, Recipe]:
    sizes, data = [recipe.settings.size for recipe in pipeline.planner.timeline.recipes], changes.get("data")
    position, recipe = phases_of(saved, pipeline.source_info, sizes, f"{data}; " if data else "")
    # A Dataset's digest leaves out its contents, so another of the same size differs only in its sample and lengths.
    then, now = ([one.digest for one in some] for some in (sources_of(saved), pipeline.source_info.stored))
    is_same_data = then == now and not position.numbers
    was_in_order = all(source.in_stream == index for index, source in enumerate(recipe.sources))
    # With `steps=`, the lengths of a large source go into the identity in another way.
    if data and is_same_data and was_in_order and not changes.keys() & {"length", "steps"}:
        raise OtherDataError(f"{data}, as the records' lengths differ")
    return position, recipe


def sources_of(saved: Mapping[str, Any]) -> list[StoredSource]:
    with _reading():
        stored = [StoredSource(*source) for source in saved["sources"]]
        return [source._replace(records=whole_number("size", source.records, 0)) for source in stored]


def phases_of(
    saved: Mapping[str, Any], source_info: StreamSourceInfo, sizes: Sequence[BatchSize], preface: str = ""
) -> tuple[Position, Recipe]:
    """A state's position among today's sources, and the recipe of its last phase. `sizes` are the stream's own."""
    stored = sources_of(saved)
    try:
        sources = source_info.recognise(stored)
    except LookupError as error:
        raise OtherDataError(preface + error.args[0]) from None
    with _reading():
        *phases, last = history.phases_from_json(saved, sources, [one.records for one in stored], sizes)
        legs = history.legs_from_json(saved["legs"])
    joined = sources + sorted(set(range(len(source_info.stored))) - set(sources))
    numbers = () if joined == sorted(joined) else tuple(map(joined.index, range(len(joined))))
    return Position(saved["epoch"], legs, VERSION, tuple(phases), numbers, last.round_start), last.recipe


def _by_number(position: Position, pipeline: Pipeline) -> list[StoredSource]:
    sources = pipeline.source_info.stored
    return (
        [source for _, source in sorted(zip(position.numbers, sources, strict=True))] if position.numbers else sources
    )


def _read_released(
    saved: Mapping[str, Any], position: Position, pipeline: Pipeline, changes: Mapping[str, str]
) -> tuple[Position, Recipe]:
    """A state of version 1 has one recipe, and names its data only as a whole."""
    source_info, identity = pipeline.source_info, saved["identity"]
    with _reading():
        recipe = history.released_recipe(identity, pipeline.planner.timeline.recipes[0], pipeline.identity)
    fields = recipe.settings.length_fields
    if identity["data"] != (data := source_info.identity(fields, version=1)):
        raise OtherDataError(
            f"data was {identity['data']!r} and is now {data!r}; to add data to a state of version 1, load it on the "
            "records that it had, as in records[:N], and save it again"
        )
    fields = tuple(replace(field, longest=source_info.longest(field.name, field.axis)) for field in fields)
    return position, replace(recipe, settings=replace(recipe.settings, length_fields=fields))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"this is not a state from streambatch's state_dict(): {error!r}") from None


class OtherDataError(ValueError):
    def __init__(self, differences: str) -> None:
        super().__init__(differences)
        self.differences = f"this state belongs to other data or settings: {differences}"

    def __str__(self) -> str:
        return f"{self.differences}. Restore them, or start an epoch afresh with set_epoch() instead of loading it"
