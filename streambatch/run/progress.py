"""The one owner of "where are we": the epoch, the pass under way, and checkpoints of both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streambatch.core.arguments import whole_number
from streambatch.plan.position import Leg, Position

VERSION = 1


@dataclass
class Pass:
    """One pass over an epoch, or over the rest of one, that has delivered `taken` steps since `start`."""

    start: Position
    taken: int = 0
    finished: bool = False

    @property
    def position(self) -> Position:
        return self.start.advanced(self.taken) if self.taken else self.start


class Progress:
    """`identity` describes the data and the settings, so that a checkpoint of others can be refused."""

    def __init__(self, identity: Mapping[str, Any]) -> None:
        self.identity = identity
        self.epoch = 0
        self.chosen = False
        self.loaded: Pass | None = None
        self.current: Pass | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.chosen = whole_number("epoch", epoch, least=0), True
        if self.loaded and self.loaded.start.epoch != self.epoch:
            self.loaded = None
        if self.current and (self.current.finished or self.current.start.epoch != self.epoch):
            self.current = None

    def upcoming(self) -> Position:
        """Where the next pass starts. A loaded pass that had finished counts only if its epoch is asked for."""
        if self.loaded and not (self.loaded.finished and self.loaded.start.epoch != self.epoch):
            return self.loaded.start
        return Position(self.epoch)

    def latest(self) -> Position:
        """Where the pass under way started, or else where the next one will."""
        return self.current.start if self.current and not self.current.finished else self.upcoming()

    def begin(self, ranks: int, workers: int) -> Pass:
        self.current, self.loaded = Pass(self.upcoming().on(ranks, workers)), None
        return self.current

    def state(self) -> dict[str, Any]:
        saved = self.loaded or self.current or Pass(Position(self.epoch))
        position = saved.position
        return {
            "version": VERSION,
            "epoch": position.epoch,
            "steps": position.steps,
            "finished": saved.finished,
            "legs": [list(leg) for leg in position.legs if leg.steps],
            "identity": dict(self.identity),
        }

    def load(self, state: Mapping[str, Any]) -> Pass:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(f"this state has format version {version}, newer than {VERSION}; upgrade streambatch")
        try:
            legs = tuple(
                Leg(whole_number("ranks", ranks), whole_number("workers", workers), whole_number("steps", steps))
                for ranks, workers, steps in state["legs"]
            )
            loaded = Pass(Position(whole_number("epoch", state["epoch"], least=0), legs), 0, bool(state["finished"]))
            saved = dict(state["identity"])
            whole_number("version", version)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not a state from streambatch's state_dict(): {error!r}") from None
        differences = [
            f"{name} was {saved.get(name)!r} and is now {value!r}"
            for name, value in self.identity.items()
            if saved.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"this state belongs to other data or settings: {'; '.join(differences)}. Restore them, or start "
                "an epoch afresh with set_epoch() instead of loading it"
            )
        self.loaded, self.current = loaded, None
        return loaded
