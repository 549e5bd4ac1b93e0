"""One consumer's share of a pass: plan, read, assemble."""

import atexit
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from streambatch.core import memory
from streambatch.core.stats import Meter
from streambatch.plan.planner import Planner
from streambatch.plan.position import Position
from streambatch.plan.rounds import MOST_RECORDS
from streambatch.read.ahead import ReadAhead
from streambatch.read.load_planner import LoadPlanner
from streambatch.read.threads import ReadingThreads
from streambatch.run.assemble import Assembler
from streambatch.run.pools import Parallel
from streambatch.run.skips import SkipLimit
from streambatch.run.source_info import StreamSourceInfo
from streambatch.schedule import Schedule
from streambatch.sources.subset import Subsets

_MESSAGE_BYTES = 8_000_000


@dataclass(frozen=True)
class Pipeline:
    source_info: StreamSourceInfo
    planner: Planner
    assemblers: Schedule[Assembler]
    skip: bool
    identity: dict[str, Any]

    @property
    def subsets(self) -> Subsets:
        return self.source_info.subsets

    @property
    def assembler(self) -> Assembler:
        """That of the first batch size."""
        return self.assemblers[0]

    def loads(self, position: Position) -> LoadPlanner:
        planner, shared = self.planner, len(self.subsets.sources) < len(self.subsets.parts)
        repeats = planner.mixture is not None or shared or bool(position.phases)
        size, length_fields = planner.settings.buffer_size, planner.settings.length_fields
        return LoadPlanner(self.subsets, size, planner.on_demand, repeats, self.source_info.copied, length_fields)

    def batches_per_message(self, position: Position) -> int:
        """How many batches a worker sends at once. It is 1 where their size or cost is unknown: with a user's code."""
        if not self.assembler.is_vectorised or any(source.runs_user_code for source in self.subsets.sources):
            return 1
        record_size = max(source.mean_record_size() for source in self.subsets.sources)
        records, batches = self.planner.records_and_batches(position)
        size = _MESSAGE_BYTES * batches // max(1, record_size * records)
        if self.planner.timeline.steps:  # a larger message would wait until several rounds have been planned
            ranks, workers, _ = position.legs[-1]
            size = min(size, MOST_RECORDS * batches // max(1, records * ranks * workers))
        return min(max(size, 1), 64)

    def batches(
        self, position: Position, rank: int, worker: int, meter: Meter, parallel: Parallel | None = None
    ) -> Generator[Any, None, None]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others."""
        ranks, workers, _ = position.legs[-1]
        steps = range(position.steps + worker, self.planner.steps(position, rank), workers)
        if not steps:
            return
        skips = self.assembler.skip_limit(self.planner.records_and_batches(position)[0], ranks * workers)
        for assembler, stop in zip(self.assemblers.values, [*self.assemblers.steps[1:], steps.stop], strict=True):
            some = range(steps.start, min(stop, steps.stop), workers)
            if some:
                yield from self._of_one_size(assembler, position, rank, some, meter, skips, parallel)
                steps = steps[len(some) :]

    def _of_one_size(
        self,
        assembler: Assembler,
        position: Position,
        rank: int,
        steps: range,
        meter: Meter,
        skips: SkipLimit,
        parallel: Parallel | None,
    ) -> Generator[Any, None, None]:
        recipes = [*(phase.recipe for phase in position.phases), *self.planner.timeline.recipes]
        if any(recipe.settings.splits for recipe in recipes):  # then any size may get the rest of a begun record
            assembler.maker.shaper.compare_lengths(self.subsets, self.planner.lengths)
        loads = self.loads(position)
        threads = ReadingThreads(loads, steps.step, self.skip)
        with ExitStack() as stack:
            atexit.register(stack.close)  # a pass still open at the end would be closed when its modules are gone
            stack.callback(atexit.unregister, stack.close)
            stack.callback(memory.release_spare)
            inputs = []
            for batch_iterator in self.planner.batch_iterators(
                position, rank, steps.start - position.steps, steps.stop
            ):
                reader = ReadAhead(loads, threads, meter)
                stack.callback(reader.close)
                inputs.append((reader, batch_iterator))
            stack.callback(threads.close)
            yield from assembler.in_turn(inputs, len(steps), position.epoch, meter, skips, parallel)
