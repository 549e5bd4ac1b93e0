"""Divides loads into tasks, each of which becomes one batch or several."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from streambatch.collate.collate import Collate
from streambatch.core.columns import Ragged, Scalars
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.codecs import media_kind
from streambatch.plan.planner import Planner
from streambatch.read.load import Load
from streambatch.run.batch_maker import BatchMaker, Task
from streambatch.run.decode import Decoder
from streambatch.run.sample import Sample
from streambatch.run.shaping import Shaper
from streambatch.run.skips import SkipLimit
from streambatch.run.unbatchable import refuse_unbatchable
from streambatch.sources.subset import Subsets


class Assembler:
    """Divides loads into tasks, and has a `BatchMaker` do them."""

    def __init__(
        self,
        subsets: Subsets,
        fields: Mapping[str, Field],
        planner: Planner,
        transform: Callable[..., Any] | None,
        collate: Callable[..., Any],
        skip: bool,
        mixed: bool,
    ) -> None:
        self.planner, settings = planner, planner.settings
        sources = [part.source for part in subsets.parts]
        self.decoder = Decoder(sources, fields, transform, settings.seed, "skip" if skip else "raise")
        sample = Sample(self.decoder, subsets, planner.lengths)
        options = collate if isinstance(collate, Collate) else Collate()
        shaper = Shaper(subsets, settings, planner.lengths, sample, options)
        self.maker = BatchMaker(self.decoder, shaper, sample, collate, mixed)
        if not self.maker.needs_records:  # or the user's own code may yet mend the records
            weights = planner.mixture.weights if planner.mixture else [1] * len(sources)
            drawn = [part for part, weight in zip(subsets.parts, weights, strict=True) if weight and len(part)]
            refuse_unbatchable(Subsets(drawn), fields, settings, options)
        self._may_go_together = not (self.maker.needs_records or settings.pad_to_bucket or settings.splits)

    @property
    def is_vectorised(self) -> bool:
        """Whether batches are quick to make and about as large as their stored records."""
        has_media = any(field.kind == "other" or media_kind(field.codec) for field in self.decoder.fields.values())
        has_user_code = self.maker.needs_records or any(source.runs_user_code for source in self.decoder.sources)
        return not (has_media or has_user_code)

    def skip_limit(self, consumers: int) -> SkipLimit:
        """A new count, for one pass of one of so many consumers."""
        return SkipLimit.of(self.decoder.sources, self.planner.epoch_size, consumers)

    def batches(self, load: Load, epoch: int, meter: Meter, skips: SkipLimit) -> Iterator[Any]:
        if self._can_go_together(load):
            return self.maker.make_together(self._task(load, epoch), meter)
        return (self._one_batch(self._task(one, epoch), meter, skips) for one in load.each_batch())

    def _task(self, load: Load, epoch: int) -> Task:
        return Task(load, [lengths.take(load.places) for lengths in self.planner.lengths], epoch)

    def _one_batch(self, task: Task, meter: Meter, skips: SkipLimit) -> Any:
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
