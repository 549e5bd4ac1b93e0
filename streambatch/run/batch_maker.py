"""Makes batches of the records that were read for them: decode, transform, check, collate."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.collate.batch import BatchBase, each_slice, nested, placements_of, set_lengths, set_origin
from streambatch.collate.collate import Collate, stream_axis
from streambatch.collate.media import check_audio
from streambatch.collate.values import Describe, Prepared, Record, by_field, flattened, prepare
from streambatch.core.columns import Array, Ints, Objects, Ragged, Table
from streambatch.core.errors import DataError
from streambatch.core.paths import Paths, nest
from streambatch.core.schema import Field
from streambatch.core.stats import Meter, Stats
from streambatch.core.values import classify
from streambatch.plan import draw
from streambatch.read.load import Load
from streambatch.run.decode import RecordDecoder, takes_rng
from streambatch.run.long_records import LongRecords, Transformed
from streambatch.run.sample import Sample
from streambatch.run.shaping import Shaper, successor
from streambatch.run.skips import TOO_MANY, emptied


@dataclass(slots=True)
class BatchTask:
    """All that making a load's batches depends on."""

    load: Load
    epoch: int

    def only(self, kept: Ints) -> "BatchTask":
        """The task of one batch, with only these of its records and without their tables."""
        load = self.load
        if len(kept) == len(load.places):
            return self
        columns = (column[kept] for column in (load.places, load.pieces, load.repeats, load.sources, load.ids))
        places, pieces, repeats, sources, ids = columns
        lengths = [column[kept] for column in load.lengths]
        return BatchTask(Load(places, pieces, repeats, lengths, sources, ids, [slice(0, len(kept))], []), self.epoch)


class BatchMaker:
    """Makes batches from tasks. It can be pickled, and the result depends on the task alone, wherever it is done."""

    def __init__(
        self, decoder: RecordDecoder, shaper: Shaper, sample: Sample, collate: Callable[..., Any], mixed: bool
    ) -> None:
        self.decoder, self.shaper, self.sample, self.mixed = decoder, shaper, sample, mixed
        # A subclass that overrides __call__ wants to see the records, like any other function.
        is_ours = isinstance(collate, Collate) and type(collate).__call__ is Collate.__call__
        self.function = None if is_ours else collate
        self.needs_records = not is_ours or decoder.transform is not None
        self._takes_rng = takes_rng(self.function)
        self._measured = [field.name for field in shaper.settings.length_fields]
        self._long_records = LongRecords()
        if not self.needs_records:
            shaper.collate.check_fields(decoder.fields)

    def make(self, task: BatchTask, meter: Meter) -> tuple[Any, int]:
        """The batch of a task that has just one, and how many of its records were skipped."""
        load, start = task.load, time.perf_counter()
        cuts = self.shaper.cuts(load.pieces)
        # Tokens that must be decoded, as from JSON, are kept for a record's other pieces like a transform's result.
        by_record = self.needs_records or (
            cuts and not all(isinstance(table.get(self._measured[0]), Ragged) for _, table in load.tables)
        )
        if by_record:
            kept, stored, made = self._once(task, meter) if cuts else self._transformed(load, task.epoch, meter)
            start = time.perf_counter()
        else:
            kept, table = self.decoder.table(load)
            start = meter.lap("decode", start)

        seed = self._seed(task) if self._takes_rng else ()
        task, skipped = task.only(kept), len(load.places) - len(kept)
        meter.own.skipped += skipped
        paths: Paths = {}
        if not len(kept):
            batches: Iterable[Any] = [self._empty(seed)]
        elif by_record:
            batches, paths = self._from_records(task, stored, made, seed)
        else:
            batches, paths = self._from_table(task, table), self.decoder.paths
        (batch,) = self._finished(batches, paths, task, meter, start, skipped)
        return batch, skipped

    def make_together(self, task: BatchTask, meter: Meter) -> Iterator[Any]:
        """The batches of a task whose one table needs no decoding. For small batches this is many times quicker."""
        start, table = time.perf_counter(), task.load.tables[0][1]
        batches = self._from_table(task, {name: table[name] for name in self.decoder.fields})
        return self._finished(batches, self.decoder.paths, task, meter, start)

    def _transformed(self, load: Load, epoch: int, meter: Meter) -> Transformed:
        start = time.perf_counter()
        kept, stored = self.decoder.records(load)
        start = meter.lap("decode", start)
        made = self.decoder.transformed(load, kept, stored, epoch)
        meter.lap("transform" if self.decoder.transform else "decode", start)
        return made

    def _once(self, task: BatchTask, meter: Meter) -> Transformed:
        """Like `_transformed`, but the pieces of a record share one result."""
        size, planned = self.shaper.settings.size, task.load.lengths[0].astype(np.int64)
        sizes, wholes = size.piece_spans(planned, task.load.pieces)[1], planned + size.added_length

        def make(load: Load) -> Transformed:
            kept, stored, made = self._transformed(load, task.epoch, meter)
            for row in np.flatnonzero((sizes < wholes)[kept]).tolist() if self.function is None else ():
                _lists_to_arrays(stored[row], made[row], self.decoder.fields)
            return kept, stored, made

        return self._long_records.transformed(task.load, task.epoch, sizes, wholes, make)

    def _from_table(self, task: BatchTask, table: Table) -> Iterator[Any]:
        fields, describe = self.decoder.fields, self._describer(task)
        columns: dict[str, Any] = {}
        for name in self._used_as_stored:
            column = table[name]
            columns[name] = (
                prepare(name, column.items.tolist(), fields[name], describe) if type(column) is Objects else column
            )
        if self.shaper.checks_budget and len(task.load.batch_slices) == 1:
            self.shaper.check_budget_of_columns(columns, task.load.lengths, describe)
        return self._arranged(task, columns, describe)

    def _from_records(
        self, task: BatchTask, stored: list[Record], made: list[Any], seed: draw.Seed
    ) -> tuple[Iterable[Any], Paths]:
        shaper, describe = self.shaper, self._describer(task)
        if self.function is not None and not (shaper.checks_budget or shaper.cuts(task.load.pieces)):
            return [self._call_function(made, seed)], {}
        flat, paths = flattened(made, self.decoder.paths)
        if shaper.checks_budget:
            shaper.check_budget(stored, flat, task.load.lengths, describe)
        if self.function is None:
            _check_audio_is_alike(stored, flat, describe)
            return self._arranged(task, self._columns(stored, flat, describe), describe), paths
        if shaper.cuts(task.load.pieces):
            made = [
                nest(piece, paths) for piece in shaper.cut_records(flat, task.load.pieces, task.load.lengths, describe)
            ]
        return [self._call_function(made, seed)], {}

    def _columns(self, stored: list[Record], made: list[Record], describe: Describe) -> dict[str, Prepared]:
        values, fields = by_field(made), self.decoder.fields
        # A batch may lack a field that only some records have.
        self.shaper.collate.check_fields(values.keys() | {name for name, field in fields.items() if field.optional})
        used = self._used(values)
        return {n: prepare(n, values[n], _stored_as(n, values[n], stored, fields), describe) for n in used}

    @cached_property
    def _used_as_stored(self) -> list[str]:
        return self._used(self.decoder.fields)

    def _used(self, names: Collection[str]) -> list[str]:
        """The fields that are collated, and those that shape the batch."""
        used = self.shaper.collate.used(names)
        return used + [name for name in self._measured if name in names and name not in used]

    def _arranged(self, task: BatchTask, columns: dict[str, Prepared], describe: Describe) -> Iterator[Any]:
        columns, hints = self.shaper.shaped(columns, task.load.pieces, task.load.lengths, describe)
        return self.shaper.collate.arrange(columns, task.load.batch_slices, hints)

    def _seed(self, task: BatchTask) -> draw.Seed:
        """No other batch of the epoch starts with this piece of this repeat of this record, on any topology."""
        load = task.load
        first = (column.item(0) for column in (load.places, load.pieces, load.repeats))
        return self.decoder.seed, task.epoch, "batch", *first

    def _call_function(self, records: list[Any], seed: draw.Seed) -> Any:
        assert self.function is not None
        options = {"rng": np.random.default_rng(draw.derive(seed))} if self._takes_rng else {}
        token = stream_axis.set(self.shaper.axes.if_unchanged)
        try:
            return self.function(records, **options)
        finally:
            stream_axis.reset(token)

    def _empty(self, seed: draw.Seed) -> Any:
        """The batch for a step whose records were all skipped: the fields that the others have, with no rows."""
        sample = self.sample.record
        if sample is None:
            raise DataError(f"all records of a batch were skipped, as are those tried all over the data; {TOO_MANY}")

        def batch_of(copies: int) -> Any:
            stored, made = zip(*(deepcopy(sample) for _ in range(copies)), strict=True)
            if self.function is not None:
                return self._call_function(list(made), seed)
            flat, paths = flattened(made, self.decoder.paths)
            columns = self._columns(list(stored), flat, str)
            batches = self.shaper.collate.arrange(columns, [slice(0, copies)], self.shaper.hints(columns, str))
            return nested(next(batches), paths)

        one, two = batch_of(1), batch_of(2)
        try:
            return emptied(one, two)
        except TypeError:  # only the function knows how to make an object of its own class
            return self._call_function([], seed)

    def _describer(self, task: BatchTask) -> Describe:
        return lambda row: self.decoder.describe(task.load, row)

    def _finished(
        self, batches: Iterable[Any], paths: Paths, task: BatchTask, meter: Meter, start: float, skipped: int = 0
    ) -> Iterator[Any]:
        """Tell each batch which records it has, count it, and give it the form of those records."""
        load, names = task.load, self.decoder.names
        sources = (np.array(names, object)[load.sources] if names else load.sources).tolist() if self.mixed else []
        for batch_slice, batch, record_ids in zip(
            load.batch_slices, batches, each_slice(load.ids, load.batch_slices), strict=True
        ):
            stats = meter.own
            if isinstance(batch, BatchBase):
                set_origin(
                    batch, record_ids, skipped, load.sources[batch_slice].tobytes() if self.mixed else None, names
                )
                self._measure(batch, task.load.lengths, batch_slice, stats)
            if paths:
                batch = nested(batch, paths)
            stats.records += batch_slice.stop - batch_slice.start
            if sources:
                stats.sources.update(sources[batch_slice])
            stats.collate += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def _measure(self, batch: BatchBase, planned: list[Array], batch_slice: slice, stats: Stats) -> None:
        """Count the padding, and give the batch the lengths of a `length` field that is not an array."""
        placements, measured = placements_of(batch), self._measured
        for name in measured[:1] if measured and measured[0] in placements else placements:
            mode, rows, width, total, _, _ = placements[name]
            stats.real += total
            stats.padded += total if mode == "concat" else rows * width
        for name in measured:
            if name not in placements and self.decoder.transform is None and isinstance(batch, dict) and name in batch:
                set_lengths(batch, name, planned[measured.index(name)][batch_slice].tolist())


def _lists_to_arrays(stored: Record, made: Any, fields: Mapping[str, Field]) -> None:
    """Convert a record's lists of numbers in place, which collating would do again for each of its pieces."""
    for name, value in made.items() if type(made) is dict else ():
        if type(value) is list and (name not in fields or fields[name].kind != "json"):
            field, array = classify(value)
            if field.kind == "array" and value:
                made[name] = array
                if stored.get(name) is value:
                    stored[name] = array


def _stored_as(name: str, values: list[Any], stored: list[Record], fields: Mapping[str, Field]) -> Field | None:
    """The stored field whose values these are, if the transform has left them alone.

    Python's values do not show that a float was a float32, or that a list of numbers is JSON in other records.
    """
    if field := fields.get(name):
        changed = (new for new, record in zip(values, stored, strict=True) if new is not record.get(name))
        # JSON that has only been emptied is still JSON.
        if all(field.kind == "json" and (new is None or (type(new) is list and not new)) for new in changed):
            return field
    for other, field in fields.items() if type(values[0]) in (int, float, list) else ():
        # Python has one object for each small int, so for those it is no sign that a field was renamed.
        telling = field.kind == "json" or field.dtype in ("float16", "float32", "uint64")
        if telling and all(new is record.get(other) for new, record in zip(values, stored, strict=True)):
            return field
    return None


def _check_audio_is_alike(stored: list[Record], made: list[Record], describe: Describe) -> None:
    """Arithmetic and tensors drop the sample rate, but audio that has kept its frames has kept its rate."""
    for name in [name for name, value in stored[0].items() if getattr(value, "sample_rate", 0)]:
        pairs: list[tuple[Any, Any]] = [
            (old.get(name), successor(name, old, new)) for old, new in zip(stored, made, strict=True)
        ]
        if all(hasattr(old, "sample_rate") and new is not None and len(old) in new.shape for old, new in pairs):
            rates = [getattr(new, "sample_rate", old.sample_rate) for old, new in pairs]
            check_audio(name, rates, [tuple(new.shape) for _, new in pairs], describe)
