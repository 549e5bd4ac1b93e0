"""Divides loads into tasks, each of which becomes one batch or several."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, islice, repeat
from typing import Any, TypeVar

from streambatch.collate.collate import Collate
from streambatch.core.columns import Ragged, Scalars
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.codecs import media_kind
from streambatch.plan.planner import PlannedBatches, Planner
from streambatch.plan.settings import Settings
from streambatch.read.ahead import ReadAhead
from streambatch.read.load import Load
from streambatch.run.batch_maker import BatchMaker, BatchTask
from streambatch.run.decode import RecordDecoder
from streambatch.run.pools import Parallel, PendingTask
from streambatch.run.sample import Sample
from streambatch.run.shaping import Shaper
from streambatch.run.skips import SkipLimit
from streambatch.run.unbatchable import refuse_unbatchable
from streambatch.sources.subset import Subsets

T = TypeVar("T")

_TASK_BYTES = 2_000_000
_TASK_BATCHES = 32


class Assembler:
    """Divides loads into tasks, and has a `BatchMaker` do them."""

    def __init__(
        self,
        subsets: Subsets,
        fields: Mapping[str, Field],
        planner: Planner,
        settings: Settings,
        transform: Callable[..., Any] | None,
        collate: Callable[..., Any],
        skip: bool,
        mixed: bool,
    ) -> None:
        sources = [part.source for part in subsets.parts]
        self.decoder = RecordDecoder(
            sources, fields, transform, settings.seed, "skip" if skip else "raise", subsets.names
        )
        sample = Sample(self.decoder, subsets, planner.lengths)
        options = collate if isinstance(collate, Collate) else Collate()
        shaper = Shaper(subsets, settings, planner.lengths, sample, options)
        self.maker = BatchMaker(self.decoder, shaper, sample, collate, mixed)
        if not self.maker.needs_records:  # or the user's own code may yet mend the records
            drawn = [subsets.parts[source] for source in planner.drawn_sources]
            refuse_unbatchable(Subsets(drawn), fields, settings, options)
        self._may_go_together = not (self.maker.needs_records or settings.pad_to_bucket)

    @property
    def is_vectorised(self) -> bool:
        """Whether batches are quick to make and about as large as their stored records."""
        has_media = any(field.kind == "other" or media_kind(field.codec) for field in self.decoder.fields.values())
        has_user_code = self.maker.needs_records or any(source.runs_user_code for source in self.decoder.sources)
        return not (has_media or has_user_code)

    def skip_limit(self, records: int, consumers: int) -> SkipLimit:
        """A new count, for one of so many consumers in a pass over so many records."""
        return SkipLimit.of(self.decoder.sources, records, consumers)

    def in_turn(
        self,
        inputs: Sequence[tuple[ReadAhead, Iterator[PlannedBatches]]],
        count: int,
        epoch: int,
        meter: Meter,
        skips: SkipLimit,
        parallel: Parallel | None = None,
    ) -> Iterator[Any]:
        """`count` batches, from each of the `inputs` in turn."""
        if parallel is None:
            assemble = partial(self.batches, epoch=epoch, meter=meter, skips=skips)
            yield from _take_turns([map(assemble, reader.read(planned)) for reader, planned in inputs], count)
            return
        pool = parallel(self.maker)
        pool_reads = pool.reads_datasets and any(source.runs_user_code for source in self.decoder.sources)

        def steps(reader: ReadAhead, planned: Iterator[PlannedBatches]) -> Iterator[Iterator[PendingTask]]:
            pending = partial(self._pending, epoch=epoch, complete=reader.completed if pool_reads else None)
            return map(pending, reader.read(planned, complete=not pool_reads))

        yield from pool.in_order(_take_turns([steps(*one) for one in inputs], count), meter, skips)

    def _pending(self, load: Load, epoch: int, complete: Callable[[Load], Load] | None) -> Iterator[PendingTask]:
        """The task of each of the load's batches. Small batches that need no decoding share one."""
        together = self._can_go_together(load)
        size = _batches_per_task(load) if together else 1
        for later, part in zip(reversed(range(-(-len(load.batch_slices) // size))), load.divided(size), strict=True):
            yield from repeat(PendingTask(BatchTask(part, epoch), together, complete, later), len(part.batch_slices))

    def batches(self, load: Load, epoch: int, meter: Meter, skips: SkipLimit) -> Iterator[Any]:
        if self._can_go_together(load):
            return self.maker.make_together(BatchTask(load, epoch), meter)
        return (self._one_batch(BatchTask(one, epoch), meter, skips) for one in load.each_batch())

    def _one_batch(self, task: BatchTask, meter: Meter, skips: SkipLimit) -> Any:
        batch, skipped = self.maker.make(task, meter)
        skips.count(skipped)
        return batch

    def _can_go_together(self, load: Load) -> bool:
        """Whether all the records are there as columns of numbers, which can be collated just as they lie."""
        if not self._may_go_together or len(load.tables) != 1:
            return False
        where, table = load.tables[0]
        plain = all(isinstance(table.get(name), Ragged | Scalars) for name in self.decoder.fields)
        return plain and len(where) == len(load.places) and not self.decoder.widenings[load.sources.item(0)]


def _take_turns(iterators: Sequence[Iterator[Iterator[T]]], count: int) -> Iterator[T]:
    """One value from each of the `iterators` in turn. Those give an inner iterator for each load."""
    return map(next, islice(cycle(map(chain.from_iterable, iterators)), count))


def _batches_per_task(load: Load) -> int:
    arrays = [column for column in load.tables[0][1].values() if isinstance(column, Ragged)]
    size = sum(int(column.shapes.prod(axis=1).sum()) * column.dtype.itemsize for column in arrays)
    return min(max(_TASK_BYTES * len(load.batch_slices) // max(1, size), 1), _TASK_BATCHES)
