"""Makes batches of the records that were read for them: decode, transform, check, collate."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from streambatch.collate.batch import Batch, Placement, assembled, each_span
from streambatch.collate.collate import Collate
from streambatch.collate.values import Prepared, by_field, prepare
from streambatch.core.columns import Ints, Ragged, Scalars
from streambatch.core.schema import Field
from streambatch.core.stats import Meter, Stats
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.packing import PLACE_MASK
from streambatch.plan.rules import Rules
from streambatch.read.prefetch import Delivery
from streambatch.run.decode import Decoded, Decoder
from streambatch.run.shaping import Shaper, length_of
from streambatch.sources.subset import Subsets

Record = dict[str, Any]


class Assembler:
    def __init__(
        self,
        subsets: Subsets,
        fields: Mapping[str, Field],
        rules: Rules,
        catalog: Catalog,
        transform: Callable[..., Record] | None,
        collate: Callable[[list[Record]], Any],
        skip: bool,
        mixed: bool,
    ) -> None:
        self.subsets, self.fields, self.rules, self.catalog, self.mixed = subsets, fields, rules, catalog, mixed
        self.transform, self.collate = transform, collate
        self.decoder = Decoder(subsets, fields, skip)
        self.shaper = Shaper(subsets, fields, rules, catalog, transformed=transform is not None)
        self._takes_rng = transform is not None and _takes_rng(transform)
        # A subclass that overrides __call__ wants to see the records.
        self._by_column = isinstance(collate, Collate) and type(collate).__call__ is Collate.__call__
        self._json = [name for name, field in fields.items() if field.kind == "json"]
        self._measured = [measure.field for measure in rules.measures]
        if isinstance(collate, Collate) and transform is None and self._by_column:
            collate.check_fields(list(fields))

    @property
    def is_vectorised(self) -> bool:
        """Whether batches are quick to make and about as large as their stored records."""
        plain = all(field.kind != "other" for field in self.fields.values())
        return plain and self._by_column and self.transform is None

    def batches(self, delivery: Delivery, epoch: int, meter: Meter) -> Iterator[Any]:
        parts = [delivery] if self._can_go_together(delivery) else delivery.singly()
        return chain.from_iterable(self._batches(part, epoch, meter) for part in parts)

    def _can_go_together(self, delivery: Delivery) -> bool:
        """Whether the records are columns of numbers, which can be collated just as they lie."""
        if not self.is_vectorised or self.rules.pad_to_bucket or len(delivery.portions) != 1:
            return False
        source, _, ids, table = delivery.portions[0]
        plain = all(isinstance(table.get(name), Ragged | Scalars) for name in self.fields)
        whole = len(ids) == len(delivery.places) and not self.rules.splits
        return plain and whole and not self.decoder.widens(source)

    def _batches(self, delivery: Delivery, epoch: int, meter: Meter) -> Iterator[Any]:
        """Make several batches that can go together, or one of any kind."""
        start, (places, spans, portions) = time.perf_counter(), delivery
        decoded = self.decoder.decode(portions)
        if skipped := len(places) - len(decoded.ids):
            places, spans = places[decoded.where], [slice(0, len(decoded.ids))]

        def describe(row: int) -> str:
            return self.subsets.describe(places.item(row))

        records = decoded.records() if self.transform is not None or not self._by_column else None
        meter.own.skipped += skipped
        start = meter.lap("decode", start)
        json: set[str] = set()
        if records and self.transform is not None:
            stored = {name: [record.get(name) for record in records] for name in self._json}
            records = self._transformed(records, decoded, places, epoch, describe)
            json = {name for name, values in stored.items() if _is_still_json(name, values, records)}
            start = meter.lap("transform", start)

        if not len(places):
            batches: Iterable[Any] = [self._empty()]
        elif isinstance(self.collate, Collate) and self._by_column:
            columns, guide = self.shaper.guided(self._columns(decoded, records, json, describe), places, describe)
            batches = self.collate.arrange(columns, spans, guide)
        else:
            batches = [self.collate(self.shaper.pieces(records or [], places, describe))]
        ids, sources = each_span(decoded.ids, spans), decoded.source_of_each() if self.mixed else None
        for span, batch, record_ids in zip(spans, batches, ids, strict=True):
            stats = meter.own
            if isinstance(batch, Batch):
                beside = batch.__dict__
                beside["_record_ids"], beside["skipped"] = record_ids, skipped
                if sources is not None:
                    beside["_sources"] = sources[span].tobytes()
                self._measure(batch, places, span, stats)
            stats.records += span.stop - span.start
            stats.collate += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def _transformed(
        self, records: list[Record], decoded: Decoded, places: Ints, epoch: int, describe: Callable[[int], str]
    ) -> list[Record]:
        assert self.transform is not None
        before = [[length_of(record.get(m.field), m.axis) for record in records] for m in self.rules.measures]
        results, sources = [], decoded.source_of_each()
        for row, record in enumerate(records):
            try:
                if self._takes_rng:
                    seed = (self.rules.seed, epoch, "record", sources.item(row), decoded.ids.item(row))
                    result = self.transform(record, rng=np.random.default_rng(draw.derive(seed)))
                else:
                    result = self.transform(record)
            except Exception as error:
                error.add_note(f"while transforming {describe(row)}")
                raise
            if not isinstance(result, Mapping):
                raise TypeError(
                    f"the transform returned {type(result).__name__} for {describe(row)}, but must return a dict of "
                    "fields; to leave records out, use Records.filter"
                )
            results.append(dict(result))
        self.shaper.check_budget(results, before, self.catalog.lengths(places & PLACE_MASK), describe)
        return results

    def _columns(
        self, decoded: Decoded, records: list[Record] | None, json: set[str], describe: Callable[[int], str]
    ) -> dict[str, Prepared]:
        if records is None:
            return {
                name: prepare(name, column, self.fields[name].kind, describe) if isinstance(column, list) else column
                for name, column in decoded.columns.items()
            }
        values = by_field(records)
        if isinstance(self.collate, Collate) and not any(field.optional for field in self.fields.values()):
            self.collate.check_fields(list(values))
        return {n: prepare(n, column, "json" if n in json else None, describe) for n, column in values.items()}

    def _empty(self) -> Batch:
        """The batch for a step whose records were all skipped: the stored fields, with no rows."""
        fields: dict[str, Any] = {name: [] for name in self.fields}
        placements: dict[str, Placement] = {}
        for name, field in self.fields.items():
            if field.dtype:
                shape = [0, *(size or 0 for size in field.shape or ())]
                fields[name] = torch.empty(shape, dtype=getattr(torch, field.tensor or field.dtype))
                placements |= {name: Placement("right", 0, shape[1])} if field.shape else {}
        return assembled(fields, {"_placements": placements}, Batch)

    def _measure(self, batch: Batch, places: Ints, span: slice, stats: Stats) -> None:
        """Count the padding, and give the batch the lengths of a `length` field that is not an array."""
        placements, measured = batch._placements, self._measured
        for name in measured[:1] if measured and measured[0] in placements else placements:
            mode, rows, width, total, _, _ = placements[name]
            stats.real += total
            stats.padded += total if mode == "concat" else rows * width
        for name in measured:
            if name not in placements and self.transform is None and name in batch:
                lengths = self.catalog.lengths(places[span] & PLACE_MASK)[measured.index(name)]
                vars(batch)["_other_lengths"] = {**batch._other_lengths, name: lengths.tolist()}
                vars(batch).pop("lengths", None)


def _is_still_json(name: str, stored: list[Any], records: list[Record]) -> bool:
    """Whether a transform left a JSON field alone, or empty. Then it stays a list, even if it looks like numbers."""
    pairs = zip(stored, (record.get(name) for record in records), strict=True)
    return all(new is old or new is None or (isinstance(new, list) and not new) for old, new in pairs)


def _takes_rng(transform: Callable[..., Record]) -> bool:
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
