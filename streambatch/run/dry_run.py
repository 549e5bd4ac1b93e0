"""What an epoch will look like, worked out from the index alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of
from streambatch.plan import draw
from streambatch.plan.lanes import Feed
from streambatch.plan.position import Position
from streambatch.plan.sizes import Pack
from streambatch.read.load import Load
from streambatch.read.needs import size_of
from streambatch.run.pipeline import Pipeline

_SAMPLE = 1_000_000


@dataclass(frozen=True)
class DryRun:
    """Figures per batch as `[ranks, steps]` arrays, with zeros where a rank has no step, and figures per rank.

    `longest`, `real` and `padded` have such an array for each length field.
    """

    records: Array
    longest: dict[str, Array]
    real: dict[str, Array]
    padded: dict[str, Array]
    unbucketed_padding: dict[str, float]
    bytes_read: Ints
    memory: Ints

    def summary(self) -> dict[str, Any]:
        sizes = self.records[self.records > 0]
        return {
            "steps": self.records.shape[1],
            "ranks": self.records.shape[0],
            "records": int(sizes.sum()),
            "batch_size": {"min": int(sizes.min()), "mean": float(sizes.mean()), "max": int(sizes.max())},
            "lengths": {field: self._length_summary(field) for field in self.real},
            "bytes_read_per_rank": int(self.bytes_read.max()),
            "bytes_read": int(self.bytes_read.sum()),
            "memory_per_rank": int(self.memory.max()),
        }

    def _length_summary(self, field: str) -> dict[str, Any]:
        longest, padded = self.longest[field], self.padded[field]
        largest = int(padded.argmax())
        return {
            "total": self.real[field].sum().item(),
            "padding": 1 - _ratio(self.real[field].sum(), padded.sum()),
            "unbucketed_padding": self.unbucketed_padding[field],
            "largest_batch": {"records": int(self.records.flat[largest]), "positions": padded.flat[largest].item()},
            "rank_match": _ratio(longest.mean(axis=0).sum(), longest.max(axis=0).sum()),
        }


def dry_run(pipeline: Pipeline, ranks: int, workers: int, epoch: int, done: Callable[[], Any] = lambda: None) -> DryRun:
    """Plan every consumer's batches and reads. `done` is called after each consumer."""
    rules, catalog = pipeline.planner.rules, pipeline.planner.catalog
    deal = pipeline.planner.deal(Position(epoch).on(ranks, workers))
    figures = np.zeros((1 + 3 * len(rules.measures), ranks, deal.steps(0)))
    bytes_read = np.zeros(ranks, np.int64)
    memory = np.full(ranks, sum(shared.array.nbytes for shared in catalog.shared_lengths))
    for rank, worker in np.ndindex(ranks, workers):
        feeds = deal.feeds(rank, workers, worker) if worker < deal.steps(rank) else []
        for number, feed in enumerate(feeds):
            steps = slice(worker + number * workers, deal.steps(rank), workers * len(feeds))
            figures[:, rank, steps], read, held = _follow(pipeline, feed)
            bytes_read[rank] += read
            memory[rank] += held
        done()
    fields = [measure.field for measure in rules.measures]
    longest, real, padded = (dict(zip(fields, figures[1 + kind :: 3], strict=True)) for kind in range(3))
    size = round(figures[0].sum() / np.count_nonzero(figures[0]))
    unbucketed = dict(zip(fields, _unbucketed_padding(pipeline, epoch, size), strict=True))
    return DryRun(figures[0].astype(np.int64), longest, real, padded, unbucketed, bytes_read, memory)


def _follow(pipeline: Pipeline, feed: Feed) -> tuple[Array, int, int]:
    """A feed's figures per batch, the bytes it reads, and the most bytes of records that it holds."""
    planner, figures, read, most = pipeline.loads, [], 0, 0
    held: list[int] = []
    reached: dict[tuple[int, int], int] = {}
    for load, needs in planner.loads(feed):
        figures.append(np.array(list(_measured(pipeline, load))))
        while not planner.has_room(held):
            del held[0]
        held.append(size_of(needs))
        most = max(most, sum(held))
        for source, need in needs.items():
            blocks, numbers = pipeline.subsets.sources[source].blocks, np.unique(need.blocks)
            sizes = blocks.fetched_sizes
            seekable = blocks.chains[numbers] < 0
            read += int(sizes[numbers[seekable]].sum())
            for number in numbers[~seekable].tolist():  # a chain is read from its start, or from where it was left
                start = int(np.argmax(blocks.chains == blocks.chains[number]))
                first = reached.get((source, start), start)
                read += int(sizes[first if first <= number + 1 else start : number + 1].sum())
                reached[source, start] = number + 1
    return np.concatenate(figures, axis=1), read, most


def _measured(pipeline: Pipeline, load: Load) -> Iterator[Array]:
    """The batches' records, then for each length field their longest, real and padded lengths."""
    rules, places = pipeline.planner.rules, load.places
    records = np.array([span.stop - span.start for span in load.spans])
    starts = edges_of(records)[:-1]
    yield records
    for measure, stored in zip(rules.measures, pipeline.planner.catalog.lengths(places), strict=True):
        lengths = stored.astype(np.float64)
        if isinstance(rules.size, Pack):
            lengths = np.minimum(lengths - load.pieces * rules.size.length, rules.size.length)
        longest, real = np.maximum.reduceat(lengths, starts), np.add.reduceat(lengths, starts)
        yield from (longest, real)
        if isinstance(rules.size, Pack):
            yield np.full(len(records), rules.size.rows * rules.size.length)
        else:
            yield real if measure.concat else records * rules.padded(measure, longest)


def _unbucketed_padding(pipeline: Pipeline, epoch: int, size: int) -> Iterator[float]:
    """The padding of plainly shuffled batches of `size` records, from up to about a million records."""
    catalog = pipeline.planner.catalog
    buffers = catalog.buffers(epoch, ("unbucketed",))
    drawn = draw.permutation(len(buffers), ("unbucketed",))[: max(1, _SAMPLE * len(buffers) // buffers.records)]
    places = np.concatenate([buffers.places(buffer) for buffer in drawn.tolist()])
    starts = np.arange(0, len(places), size)
    for lengths in catalog.lengths(places[draw.permutation(len(places), ("unbucketed",))]):
        padded = np.maximum.reduceat(lengths, starts) * np.diff(starts, append=len(places))
        yield 1 - _ratio(lengths.sum(), padded.sum())


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 1.0
