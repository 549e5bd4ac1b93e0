"""The stored form of a position: what `state_dict` gives and `load_state_dict` takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streambatch.core.arguments import whole_number
from streambatch.plan.position import VERSION, Leg, Position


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


def to_json(state: State, identity: Mapping[str, Any], plan: str | None) -> dict[str, Any]:
    position = state.position
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "steps": position.steps,
        "finished": state.finished,
        "legs": [list(leg) for leg in position.legs if leg.steps],
        "identity": dict(identity),
        "plan": plan,
        "plan_version": position.version,
        "rank": state.rank,
    }


def from_json(saved: Mapping[str, Any], identity: Mapping[str, Any]) -> tuple[State, str | None]:
    """The state and its plan's fingerprint, which the states of version 0.1.0 lack."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"this state has format version {version}, newer than {VERSION}; upgrade streambatch")
    try:
        legs = tuple(
            Leg(whole_number("ranks", ranks), whole_number("workers", workers), whole_number("steps", steps))
            for ranks, workers, steps in saved["legs"]
        )
        planned_by = 1 if version == 1 else whole_number("plan_version", saved["plan_version"])
        position = Position(whole_number("epoch", saved["epoch"], least=0), legs, planned_by)
        rank = None if saved.get("rank") is None else whole_number("rank", saved["rank"], least=0)
        state, saved_identity = State(position, bool(saved["finished"]), rank), dict(saved["identity"])
        whole_number("version", version)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this is not a state from streambatch's state_dict(): {error!r}") from None
    differences = [
        f"{name} was {saved_identity.get(name)!r} and is now {value!r}"
        for name, value in identity.items()
        if saved_identity.get(name) != value
    ]
    if differences:
        raise ValueError(
            f"this state belongs to other data or settings: {'; '.join(differences)}. Restore them, or start "
            "an epoch afresh with set_epoch() instead of loading it"
        )
    return state, saved.get("plan")
