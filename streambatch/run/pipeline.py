"""One consumer's share of a pass: plan, read, assemble."""

import atexit
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, cycle, islice
from typing import Any

from streambatch.core import memory
from streambatch.core.stats import Meter
from streambatch.plan.planner import Planner
from streambatch.plan.position import Position
from streambatch.read.ahead import ReadAhead
from streambatch.read.needs import LoadPlanner
from streambatch.read.threads import ReadingThreads
from streambatch.run.assemble import Assembler
from streambatch.sources.subset import Subsets

_BUNDLE_BYTES = 8_000_000


@dataclass(frozen=True)
class Pipeline:
    subsets: Subsets
    planner: Planner
    assembler: Assembler
    skip: bool
    identity: dict[str, Any]

    @cached_property
    def loads(self) -> LoadPlanner:
        catalog = self.planner.catalog
        on_demand = any(runs.on_demand for runs in catalog.sources)
        return LoadPlanner(self.subsets, self.planner.rules.buffer_size, on_demand, catalog.recipe is not None)

    def steps_left(self, position: Position, rank: int) -> int:
        return max(0, self.planner.deal(position).steps(rank) - position.legs[-1].steps)

    def bundle_size(self, position: Position) -> int:
        """How many batches a worker sends at once. It is 1 where their size or cost is unknown: with a user's code."""
        if not self.assembler.is_vectorised:
            return 1
        catalog, ranks = self.planner.catalog, position.legs[0].ranks
        blocks = [part.source.blocks for part in self.subsets.parts]
        record = max(int(b.sizes.sum() // b.counts.sum()) for b in blocks)
        steps = self.planner.deal(position).steps(0) + position.steps - position.legs[-1].steps
        return min(max(_BUNDLE_BYTES * steps * ranks // max(1, record * catalog.epoch_size), 1), 64)

    def batches(self, position: Position, rank: int, worker: int, meter: Meter) -> Generator[Any, None, None]:
        """The batches of the worker that is asked `worker`-th after `position`, and then in turn with the others."""
        ranks, workers, step = position.legs[-1]
        count = len(range(worker, self.steps_left(position, rank), workers))
        if not count:
            return
        threads = ReadingThreads(self.loads, workers, self.skip)
        skips = self.assembler.skip_limit(ranks * workers)
        assemble = partial(self.assembler.batches, epoch=position.epoch, meter=meter, skips=skips)
        with ExitStack() as stack:
            atexit.register(stack.close)  # a pass still open at the end would be closed when its modules are gone
            stack.callback(atexit.unregister, stack.close)
            stack.callback(memory.release_spare)
            feeds = []
            for feed in self.planner.deal(position).feeds(rank, workers, step + worker):
                reader = ReadAhead(self.loads, threads, meter)
                stack.callback(reader.close)
                feeds.append(chain.from_iterable(map(assemble, reader.read(feed))))
            stack.callback(threads.close)
            for batches in islice(cycle(feeds), count):
                yield next(batches)
