"""The one owner of the position: which epoch comes next, how far a pass has got, and what a checkpoint says.

An iterator is only a peek until it delivers a second batch or runs out. Then it is a pass, and moves the epoch on.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from streambatch.core.arguments import whole_number
from streambatch.plan.position import Position, taken
from streambatch.plan.timeline import Timeline
from streambatch.run.agreement import Agreement
from streambatch.run.one_step import Listing, records_at
from streambatch.run.pipeline import Pipeline
from streambatch.run.state import State, from_json, to_json
from streambatch.run.topology import Ranks

logger = logging.getLogger("streambatch")

_MOST_PEEKS = 32

_steps_in_process = 0
"""The steps of all streams' passes, counted to tell an occasional peek from a loop of nothing else."""

NO_CHECKPOINTS = (
    "torch's DataLoader with workers can neither save nor resume a stream's position; "
    "use sb.DataLoader or torchdata's StatefulDataLoader, and that loader's state_dict()"
)


@dataclass(eq=False)
class Pass:
    """One iterator's way through an epoch, or through the rest of one. Only `Progress` changes it."""

    origin: State
    start: Position
    rank: int
    # One of torch's workers delivers only every `stride`-th step.
    stride: int = 1
    # False if torch's loader delivers the batches, which it may filter or reorder on the way.
    exact: bool = True
    batches: int = 0
    is_peek: bool = True
    is_open: bool = True
    end: Position | None = None
    sought: bool = False


class Progress:
    """A stream's position.

    A loop that delivers batches calls `begin`, `count` for each, `finish` after the last, `run_out` when it is asked
    for more, and `leave`.
    """

    def __init__(self, pipeline: Pipeline, ranks: Ranks) -> None:
        self.pipeline, self.ranks = pipeline, ranks
        self._agreement = Agreement(pipeline.identity)
        self._chosen: State | None = None  # by set_epoch or load, until a pass starts from it
        self._loaded_end: State | None = None  # a loaded state whose epoch is over
        self._pass: Pass | None = None  # the one that delivered last
        self._open_peeks: list[Pass] = []  # while its iterator lives, a peek may be the first step of a pass
        self._peeks, self._last_peek_at = 0, 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy has none of the iterators, so to it they have been left."""
        return {**vars(self), "_open_peeks": [], "_pass": self._pass and replace(self._pass, is_open=False)}

    # Where things stand

    @property
    def chosen(self) -> State | None:
        """Where `set_epoch` or `load` has asked the next pass to start."""
        return self._chosen

    @property
    def under_way(self) -> Pass | None:
        current = self._pass
        return current if current and current.is_open and not current.end else None

    @property
    def epoch(self) -> int:
        if self.under_way:
            return self.under_way.start.epoch
        if self._open_peeks:
            peek = self._open_peeks[0]
            return peek.start.epoch + bool(peek.end)
        return self.upcoming().position.epoch

    def upcoming(self) -> State:
        """Where a new iterator starts."""
        if self._chosen:
            return self._chosen
        current, reached = self._pass, self._reached()
        if current and self._timeline.steps and current.exact and not current.end and current.stride == 1:
            return reached  # a run goes on where its loop was left
        if current or self._loaded_end:
            return self.start_of(reached.position.epoch + 1)
        return reached

    def _reached(self) -> State:
        """The latest position that was chosen, loaded or delivered."""
        if self._chosen is None and (current := self._pass):
            return self._state_of(current) if current.exact else State(current.start)
        return self._chosen or self._loaded_end or State(Position())

    def start_of(self, epoch: int, reached: State | None = None) -> State:
        """The start of an epoch, given what has been `reached` so far."""
        position = (reached or self._reached()).position
        return State(self.pipeline.planner.at_epoch(position, epoch, lambda: self.ranks.get()[1]))

    @property
    def _timeline(self) -> Timeline:
        return self.pipeline.planner.timeline

    def length(self) -> int:
        """The steps of this rank in the epoch that is under way or next."""
        rank, ranks = self.ranks.get()
        if self._timeline.steps:
            return self._timeline.steps
        position = self.under_way.start if self.under_way else self.upcoming().position
        position = position.on(ranks, position.legs[-1].workers if position.legs else 1)
        return self.pipeline.planner.steps(position, rank)

    @property
    def shown(self) -> Pass | None:
        """The iterator whose place a checkpoint gives. A pass whose loop is still running wins over a peek."""
        if self._pass and self._pass.is_open:
            return self._pass
        return next(iter(self._open_peeks), self._pass)

    def state_dict(self, *, skip_ended_pass: bool = False) -> dict[str, Any]:
        """With `skip_ended_pass`, a loop that is over gives the start of the next epoch, not the end of its own."""
        shown = self.shown
        if shown is None or (shown.end and skip_ended_pass and not shown.is_open):
            state = self._chosen or self._loaded_end or self.upcoming()
        elif shown.exact:
            state = self._state_of(shown)
        elif shown.end:
            state = self.upcoming()
        else:
            raise RuntimeError(NO_CHECKPOINTS)
        return to_json(state, self.pipeline)

    def _state_of(self, current: Pass) -> State:
        if current.end:
            return State(current.end, finished=True)
        is_own = current.origin.rank is not None or (not current.is_peek and self._agreement.workers_differ())
        return State(current.start.advanced(current.batches * current.stride), rank=current.rank if is_own else None)

    # What the user asks for

    def set_epoch(self, epoch: int) -> None:
        """A position in this epoch, whether loaded or under way, stays. Trainers call this after they have loaded."""
        epoch = whole_number("epoch", epoch, least=0)
        loaded, shown = self._chosen or self._loaded_end, self.shown
        self.move_to(loaded if loaded and loaded.position.epoch == epoch else self.start_of(epoch))
        if shown and shown.is_open and not shown.end and shown.start.epoch == epoch:
            self._show(shown)

    def seek(self, step: int, workers: int) -> None:
        """The step is one of the present epoch. After a run has ended, that is still the run's own."""
        step, shown = whole_number("step", step, least=0), self.shown
        if shown and shown.is_open and shown.exact:
            state = self._state_of(shown)
        else:
            state = self._reached() if self._timeline.steps else self.upcoming()
        planner, position = self.pipeline.planner, state.position.on(self.ranks.get()[1], workers)
        if step > (steps := planner.steps(position, 0)):
            raise ValueError(f"cannot seek step {step:,}, as there are only {steps:,}; they count from 0")
        position = planner.at_step(position, step)
        self.move_to(State(replace(position, legs=taken(position.legs)), rank=state.rank if position.legs else None))
        if shown and shown.is_open:
            shown.sought = True

    def records_at(self, step: int, workers: int) -> Listing:
        shown, pipeline = self.shown, self.pipeline
        state = self._state_of(shown) if shown and shown.is_open and shown.exact else self._reached()
        position = state.position.on(self.ranks.get()[1], workers)
        return records_at(pipeline.source_info, pipeline.planner, position, whole_number("step", step, least=0))

    def read(self, saved: Mapping[str, Any], *, may_change: bool = True) -> State:
        """Check that a stored state belongs to this stream, and log what has changed since."""
        state, changes = from_json(saved, self.pipeline)
        if changes and not may_change:
            raise ValueError(
                f"{'; '.join(changes)}, and only sb.DataLoader can resume with changes, since with torchdata's loader "
                "no worker knows how far the others had got; restore the settings"
            )
        if changes and self._is_first_rank():
            step, epoch = state.position.steps, state.position.epoch
            logger.warning("from step %d of epoch %d on, the stream has changed: %s", step, epoch, "; ".join(changes))
        return state

    def _is_first_rank(self) -> bool:
        try:
            return self.ranks.get()[0] == 0
        except ValueError:  # the ranks have yet to be started
            return True

    def load(self, state: State) -> None:
        """After a finished epoch comes the next, unless `set_epoch` asks for the finished one, which is then empty.

        A finished run is always empty, or a job that is restarted after its last step would take all its steps again.
        """
        self.move_to(state)
        if state.finished and not self._timeline.steps:
            self._chosen, self._loaded_end = None, state

    def move_to(self, state: State) -> None:
        """The next pass starts exactly here."""
        self._chosen, self._loaded_end, self._pass = state, None, None
        self._open_peeks, self._peeks = [], 0

    # What the loop reports

    def begin(self, origin: State, workers: int, *, stride: int = 1, exact: bool = True) -> Pass:
        rank, ranks = self.ranks.get()
        position = origin.position
        if origin.rank is not None and (origin.rank, position.legs[-1].ranks) != (rank, ranks):
            raise ValueError(
                f"this state holds only for rank {origin.rank} of {position.legs[-1].ranks}, as the ranks had "
                f"different numbers of workers, but this is rank {rank} of {ranks}; load each rank's own state on as "
                f"many ranks, or go on with set_epoch({position.epoch + 1}) and equal num_workers"
            )
        self._agreement.check_settings(rank, ranks)
        return Pass(origin, position.on(ranks, workers), rank, stride, exact)

    def go_on(self, workers: int) -> Pass:
        """A running loop goes on from where `seek` has put it, which is no peek however soon it is left."""
        current = replace(self.begin(self.upcoming(), workers), is_peek=False)
        self._chosen = None
        self._show(current)
        return current

    def count(self, current: Pass) -> None:
        """A batch is about to be handed out."""
        global _steps_in_process
        number = current.batches + 1
        if number == 1 and current.is_peek:
            self._count_peek()
        else:
            if not number & (number - 1):  # at steps 2, 4, 8 and so on, which costs next to nothing
                self._confirm(current, number)
            _steps_in_process += 1
        current.batches = number
        if current is not self._pass or self._open_peeks:
            self._show(current)

    def finish(self, current: Pass) -> None:
        """The last batch is out. Every rank's state then has the steps of rank 0, which takes the most."""
        start = current.start
        if not current.exact or current.origin.finished:
            current.end = current.origin.position
        else:
            current.end = start.advanced(self.pipeline.planner.steps_left(start, 0))
        if current is self._pass and self._chosen:  # set_epoch or load was called during the pass
            if self._chosen.position.epoch == start.epoch and not self._chosen.position.steps:
                self._chosen = None
            else:
                self._pass = None

    def run_out(self, current: Pass) -> None:
        """The loop asked for more than there is, so even an epoch of one batch was a pass and not a peek."""
        if current.is_peek:
            self._confirm(current, current.batches)
            if not self._chosen:
                self._show(current)
        if not current.end:
            self.finish(current)

    def leave(self, current: Pass) -> None:
        """The iterator is gone."""
        current.is_open = False
        # Peeks that were taken during a pass end with it.
        self._open_peeks = [peek for peek in self._open_peeks if current not in (peek, self._pass)]

    def _show(self, current: Pass) -> None:
        if current.is_peek:
            self._open_peeks.append(current)
        else:
            self._pass, self._open_peeks, self._loaded_end = current, [], None

    def _confirm(self, current: Pass, step: int) -> None:
        self._agreement.check_position(current.start, current.rank, step)
        if current.is_peek:
            current.is_peek, self._peeks = False, 0
            if self._chosen is current.origin:
                self._chosen = None

    def _count_peek(self) -> None:
        # A peek at every step of another stream's pass is a loop that means to read both, so it counts.
        steps_between, self._last_peek_at = _steps_in_process - self._last_peek_at, _steps_in_process
        is_occasional = steps_between > (0 if self.under_way else 1)
        self._peeks = 1 if is_occasional else self._peeks + 1
        if self._peeks > _MOST_PEEKS:
            self._peeks = 0
            if self.length() > 1:
                raise RuntimeError(
                    f"{_MOST_PEEKS} new iterators in a row were each asked for one batch, as by next(iter(loader)) in "
                    "a loop. That is a peek, which gives the same batch every time; write `for batch in loader`, or "
                    "make `batches = iter(loader)` once and call next(batches). To use one batch on purpose, keep it"
                )
