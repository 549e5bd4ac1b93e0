"""What an epoch will look like, worked out from the index alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of
from streambatch.plan.planner import PlannedBatches
from streambatch.plan.position import Position
from streambatch.read.load import Load
from streambatch.read.load_planner import size_of
from streambatch.run.pipeline import Pipeline
from streambatch.sources.subset import Subsets

_SAMPLE = 1_000_000


@dataclass(frozen=True)
class DryRun:
    """Figures per batch as `[ranks, steps]` arrays, with zeros where a rank has no step, and figures per rank.

    `longest`, `real` and `padded` have such an array for each length field. `sources` has the figures of each
    source of a mixture.
    """

    records: Array
    longest: dict[str, Array]
    real: dict[str, Array]
    padded: dict[str, Array]
    unbucketed_padding: dict[str, float]
    bytes_read: Ints
    memory: Ints
    sources: list[dict[str, Any]]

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
            "sources": self.sources,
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
    planner = pipeline.planner
    position = planner.timeline.at_epoch(Position(), epoch, lambda: ranks).on(ranks, workers)
    drawn = np.zeros((2, len(pipeline.subsets.parts)))
    fields = [field.name for field in planner.settings.length_fields]
    figures = np.zeros((1 + 3 * len(fields), ranks, planner.steps(position, 0)))
    bytes_read = np.zeros(ranks, np.int64)
    memory = np.full(ranks, sum(lengths.nbytes for lengths in planner.lengths))
    for rank, worker in np.ndindex(ranks, workers):
        batch_iterators = planner.batch_iterators(position, rank, worker)
        for number, batch_iterator in enumerate(batch_iterators):
            steps = slice(worker + number * workers, planner.steps(position, rank), workers * len(batch_iterators))
            figures[:, rank, steps], read, held = _follow(pipeline, batch_iterator, drawn)
            bytes_read[rank] += read
            memory[rank] += held
        done()
    longest, real, padded = (dict(zip(fields, figures[1 + kind :: 3], strict=True)) for kind in range(3))
    size = round(figures[0].sum() / np.count_nonzero(figures[0]))
    unbucketed = dict(zip(fields, _unbucketed_padding(pipeline, epoch, size), strict=True))
    sources = _by_source(pipeline.subsets, drawn) if len(pipeline.subsets.parts) > 1 or planner.mixture else []
    return DryRun(figures[0].astype(np.int64), longest, real, padded, unbucketed, bytes_read, memory, sources)


def _by_source(subsets: Subsets, drawn: Array) -> list[dict[str, Any]]:
    """`repeats` says how many times a source is gone through."""
    return [
        {
            "source": subsets.names[source] if subsets.names else source,
            "records": int(records),
            "share": _ratio(records, drawn[0].sum()),
            "length_share": _ratio(length, drawn[1].sum()) if drawn[1].any() else None,
            "repeats": float(records / max(1, len(subsets.parts[source]))),
        }
        for source, (records, length) in enumerate(drawn.T)
    ]


def _drawn(pipeline: Pipeline, load: Load) -> Array:
    """Two rows: a load's records and length from each source. A record that is split counts at its first piece."""
    starts: Array = np.zeros(len(load.places))
    sizes = starts
    for lengths in pipeline.planner.lengths[:1]:
        starts, sizes = pipeline.planner.settings.size.piece_spans(lengths.take(load.places), load.pieces)
    return np.array([np.bincount(load.sources, some, len(pipeline.subsets.parts)) for some in (starts == 0, sizes)])


def _follow(pipeline: Pipeline, batch_iterator: Iterator[PlannedBatches], drawn: Array) -> tuple[Array, int, int]:
    """These batches' figures, the bytes read for them, and the most bytes of records held. Adds to `drawn`."""
    planner, figures, read, most = pipeline.loads(Position()), [], 0, 0
    held: list[int] = []
    reached: dict[tuple[int, int], int] = {}
    for load, by_source in planner.loads(batch_iterator):
        figures.append(np.array(list(_measured(pipeline, load))))
        drawn += _drawn(pipeline, load)
        while not planner.has_room(held):
            del held[0]
        held.append(size_of(by_source))
        most = max(most, sum(held))
        for source, wanted in by_source.items():
            blocks, numbers = wanted.block_map, np.unique(wanted.blocks)
            sizes = blocks.fetched_sizes
            seekable = (blocks.chains[numbers] < 0) | (source in planner.copied)
            read += int(sizes[numbers[seekable]].sum())
            for number in numbers[~seekable].tolist():  # a chain is read from its start, or from where it was left
                start = int(np.argmax(blocks.chains == blocks.chains[number]))
                first = reached.get((source, start), start)
                read += int(sizes[first if first <= number + 1 else start : number + 1].sum())
                reached[source, start] = number + 1
    return np.concatenate(figures, axis=1), read, most


def _measured(pipeline: Pipeline, load: Load) -> Iterator[Array]:
    """The batches' records, then for each length field their longest, real and padded lengths."""
    settings, records = (
        pipeline.planner.settings,
        np.array([batch_slice.stop - batch_slice.start for batch_slice in load.batch_slices]),
    )
    starts = edges_of(records)[:-1]
    yield records
    for field, stored in zip(settings.length_fields, pipeline.planner.lengths, strict=True):
        lengths = settings.size.piece_spans(stored.take(load.places), load.pieces)[1].astype(np.float64)
        longest, real = np.maximum.reduceat(lengths, starts), np.add.reduceat(lengths, starts)
        yield from (longest, real, settings.size.positions(settings, field, records, longest, real))


def _unbucketed_padding(pipeline: Pipeline, epoch: int, size: int) -> Iterator[float]:
    """The padding of plainly shuffled batches of `size` records, from up to about a million records."""
    places = pipeline.planner.sample(epoch, _SAMPLE)
    starts = np.arange(0, len(places), size)
    for stored in pipeline.planner.lengths:
        padded = np.maximum.reduceat(stored.take(places), starts) * np.diff(starts, append=len(places))
        yield 1 - _ratio(stored.take(places).sum(), padded.sum())


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 1.0
