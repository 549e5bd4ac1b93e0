"""One consumer's share of a pass: plan, read, assemble."""

import atexit
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streambatch.core import memory
from streambatch.core.stats import Meter
from streambatch.plan.planner import Planner
from streambatch.plan.position import Position
from streambatch.read.ahead import ReadAhead
from streambatch.read.needs import LoadPlanner
from streambatch.read.threads import ReadingThreads
from streambatch.run.assemble import Assembler
from streambatch.run.pools import Parallel
from streambatch.sources.subset import Subsets

_PARCEL_BYTES = 8_000_000


@dataclass(frozen=True)
class Pipeline:
    subsets: Subsets
    planner: Planner
    assembler: Assembler
    skip: bool
    identity: dict[str, Any]
    too_few_chains: dict[int, int]

    @cached_property
    def loads(self) -> LoadPlanner:
        planner, shared = self.planner, len(self.subsets.sources) < len(self.subsets.parts)
        repeats = planner.mixture is not None or shared
        return LoadPlanner(self.subsets, planner.settings.buffer_size, planner.on_demand, repeats, self.too_few_chains)

    def parcel_size(self, position: Position) -> int:
        """How many batches a worker sends at once. It is 1 where their size or cost is unknown: with a user's code."""
        if not self.assembler.is_vectorised or any(source.runs_user_code for source in self.subsets.sources):
            return 1
        samples = [source.some_blocks() for source in self.subsets.sources]
        record = max(blocks.sizes.sum() // max(1, blocks.counts.sum()) for blocks in samples)
        batches = self.planner.steps(position, 0) * position.legs[0].ranks
        return min(max(_PARCEL_BYTES * batches // max(1, int(record) * self.planner.epoch_size), 1), 64)

    def batches(
        self, position: Position, rank: int, worker: int, meter: Meter, parallel: Parallel | None = None
    ) -> Generator[Any, None, None]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others."""
        ranks, workers, _ = position.legs[-1]
        count = len(range(worker, self.planner.steps_left(position, rank), workers))
        if not count:
            return
        threads = ReadingThreads(self.loads, workers, self.skip)
        skips = self.assembler.skip_limit(ranks * workers)
        with ExitStack() as stack:
            atexit.register(stack.close)  # a pass still open at the end would be closed when its modules are gone
            stack.callback(atexit.unregister, stack.close)
            stack.callback(memory.release_spare)
            feeds = []
            for feed in self.planner.feeds(position, rank, worker):
                reader = ReadAhead(self.loads, threads, meter)
                stack.callback(reader.close)
                feeds.append((reader, feed))
            stack.callback(threads.close)
            yield from self.assembler.in_turn(feeds, count, position.epoch, meter, skips, parallel)
