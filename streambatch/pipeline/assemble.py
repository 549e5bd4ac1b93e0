"""Makes a batch of the records that were read for it: decode, transform, check, collate."""

import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streambatch.collate.batch import Batch, Placement
from streambatch.collate.collate import Collate
from streambatch.collate.values import Prepared, by_field, prepare
from streambatch.columns import Ints
from streambatch.formats.base import Field
from streambatch.pipeline.shaping import Shaper, length_of
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.packing import PLACE_MASK
from streambatch.plan.rules import Rules
from streambatch.read.decode import Decoded, Decoder
from streambatch.read.prefetch import Portion
from streambatch.read.subset import Subsets
from streambatch.stats import Stats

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
        self._counted = [measure.field for measure in rules.measures[:1]]
        if isinstance(collate, Collate) and transform is None and self._by_column:
            collate.check_fields(list(fields))

    @property
    def is_vectorised(self) -> bool:
        """Whether batches are quick to make and about as large as their stored records."""
        plain = all(field.kind != "other" for field in self.fields.values())
        return plain and self._by_column and self.transform is None

    def batch(self, places: Ints, portions: list[Portion], epoch: int, stats: Stats) -> Any:
        start = time.perf_counter()
        decoded = self.decoder.decode(portions)
        if skipped := len(places) - len(decoded.ids):
            places = places[decoded.where]
        stats.records += len(places)
        stats.skipped += skipped

        def describe(row: int) -> str:
            return self.subsets.describe(places.item(row))

        records = decoded.records() if self.transform or not self._by_column else None
        decoded_at = transformed_at = time.perf_counter()
        if records and self.transform:
            records = self._transformed(records, decoded, places, epoch, describe)
            transformed_at = time.perf_counter()

        if not len(places):
            batch: Any = self._empty()
        elif isinstance(self.collate, Collate) and self._by_column:
            columns = self._columns(decoded, records, describe)
            batch = self.collate.arrange(*self.shaper.guided(columns, places, describe))
        else:
            batch = self.collate(self.shaper.pieces(records or [], places, describe))
        if isinstance(batch, Batch):
            self._label(batch, decoded, skipped, places, stats)
        stats.decode += decoded_at - start
        stats.transform += transformed_at - decoded_at
        stats.collate += time.perf_counter() - transformed_at
        return batch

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
        self, decoded: Decoded, records: list[Record] | None, describe: Callable[[int], str]
    ) -> dict[str, Prepared]:
        if records is None:
            return {
                name: prepare(name, column, self.fields[name].kind, describe) if isinstance(column, list) else column
                for name, column in decoded.columns.items()
            }
        values = by_field(records)
        if isinstance(self.collate, Collate) and not any(field.optional for field in self.fields.values()):
            self.collate.check_fields(list(values))
        # A transform may have put anything under a stored field's name, but empty lists of JSON are still JSON.
        stay = {n for n, f in self.fields.items() if f.kind == "json" and all(_is_blank(v) for v in values.get(n, ()))}
        return {n: prepare(n, column, "json" if n in stay else None, describe) for n, column in values.items()}

    def _empty(self) -> Batch:
        """The batch for a step whose records were all skipped: the stored fields, with no rows."""
        batch = Batch()
        for name, field in self.fields.items():
            if field.dtype is None:
                batch[name] = []
            else:
                shape = [0, *(size or 0 for size in field.shape or ())]
                batch[name] = torch.empty(shape, dtype=getattr(torch, field.tensor or field.dtype))
                if field.shape:
                    batch.lengths[name], batch._placements[name] = (
                        torch.zeros(0).long(),
                        Placement("right", 0, shape[1], 0),
                    )
        return batch

    def _label(self, batch: Batch, decoded: Decoded, skipped: int, places: Ints, stats: Stats) -> None:
        beside = vars(batch)
        beside["record_ids"] = torch.from_numpy(decoded.ids.copy())
        if self.mixed:
            beside["sources"] = torch.from_numpy(decoded.source_of_each())
        if skipped:
            beside["skipped"] = skipped
        placements = batch._placements
        for name in self._counted if self._counted and self._counted[0] in placements else placements:
            mode, rows, width, real, _ = placements[name]
            stats.real += real
            stats.padded += real if mode == "concat" else rows * width
        for number, measure in enumerate(self.rules.measures):
            if self.transform is None and measure.field not in placements and measure.field in batch:
                lengths = self.catalog.lengths(places & PLACE_MASK)[number]
                batch.lengths[measure.field] = torch.from_numpy(lengths.astype(np.result_type(lengths, np.int64)))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _takes_rng(transform: Callable[..., Record]) -> bool:
    try:
        return (
            "rng"
            in inspect.signature(transform.forward if isinstance(transform, torch.nn.Module) else transform).parameters
        )
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
