"""Turns a batch's tables into the records that the user sees: decoded, and then transformed."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch

from streambatch.collate.values import Record
from streambatch.core.columns import (
    ABSENT,
    Array,
    Column,
    Ints,
    Loose,
    Objects,
    Ragged,
    Scalars,
    Table,
    join_tables,
    take,
)
from streambatch.core.decode_table import decode_table
from streambatch.core.errors import DataError, is_damage
from streambatch.core.paths import Paths, nest, paths_of
from streambatch.core.ranges import NOTHING
from streambatch.core.schema import Field
from streambatch.plan import draw
from streambatch.read.load import Load
from streambatch.sources.base import Source
from streambatch.sources.map_style import MapStyleSource

logger = logging.getLogger("streambatch")


@dataclass(frozen=True)
class RecordDecoder:
    """Its methods take the load of one batch. The first thing they return is the positions of the unskipped records.

    Attributes:
        sources: The source of each member of the mixture.
        fields: What the members' fields have in common.
        on_error: "ignore" skips without a warning.
        names: The members' names, if they have any.
    """

    sources: Sequence[Source]
    fields: Mapping[str, Field]
    transform: Callable[..., Any] | None
    seed: int
    on_error: Literal["raise", "skip", "ignore"]
    names: Sequence[str] = ()

    @cached_property
    def paths(self) -> Paths:
        return paths_of(self.fields)

    @cached_property
    def widenings(self) -> list[dict[str, Field]]:
        """For each member, the fields that another member stores in a wider dtype."""
        return [
            {name: field for name, field in self.fields.items() if field.dtype != source.fields[name].dtype}
            for source in self.sources
        ]

    @cached_property
    def _needs_no_decoding(self) -> bool:
        """Whether all records come straight from one dataset written in Python, which leaves nothing to decode."""
        return len(self.sources) == 1 and type(self.sources[0]) is MapStyleSource

    @cached_property
    def _takes_rng(self) -> bool:
        return takes_rng(self.transform)

    def describe(self, load: Load, position: int) -> str:
        source = load.sources.item(position)
        record = self.sources[source].describe(load.ids.item(position))
        return f"{record} of source {self.names[source]!r}" if self.names else record

    def table(self, load: Load, copy: bool = False) -> tuple[Ints, Table]:
        """One table with nothing left to decode. With `copy`, its values share no memory with the load."""
        if self._needs_no_decoding and load.tables and not copy:
            return load.tables[0]
        parts = [self._decoded(load, where, table, copy) for where, table in load.tables]
        parts = [(where, table) for where, table in parts if len(where)]
        if len(parts) <= 1:
            return parts[0] if parts else (NOTHING, {})
        where = np.concatenate([where for where, _ in parts])
        order = draw.stable_order(where)
        return where[order], take(join_tables([table for _, table in parts]), order)

    def records(self, load: Load) -> tuple[Ints, list[Record]]:
        """The records as they are stored, with nested fields still flat."""
        kept, table = self.table(load, copy=True)
        records: list[Record] = [{} for _ in range(len(kept))]
        for name, column in table.items():
            for record, value in zip(records, column.values(), strict=True):
                if value is not ABSENT:
                    record[name] = value
        return kept, records

    def transformed(
        self, load: Load, positions: Ints, stored: list[Record], epoch: int
    ) -> tuple[Ints, list[Record], list[Any]]:
        """Of the stored records at these positions, those that the transform keeps, and what it makes of them."""
        if self.transform is None:
            return positions, stored, [nest(record, self.paths) for record in stored]
        rows, results = [], []
        for row, (position, record) in enumerate(zip(positions.tolist(), stored, strict=True)):
            given = nest(dict(record), self.paths)
            try:
                if self._takes_rng:
                    result = self.transform(given, rng=self._rng(load, position, epoch))
                else:
                    result = self.transform(given)
            except Exception as error:
                if self.on_error == "raise" or not is_damage(error):
                    error.add_note(f"while transforming {self.describe(load, position)}")
                    raise
                self._warn(load, position, f"for which the transform raised {error!r}")
                continue
            if result is None and self.on_error != "raise":
                self._warn(load, position, "for which the transform returned None")
                continue
            if type(result) is not dict and (result is None or is_several(result)):
                raise not_a_record(result, self.describe(load, position))
            rows.append(row)
            # A transform may fill the same dict again for the next record.
            results.append(dict(result) if isinstance(result, Mapping) else result)
        return positions[rows], [stored[row] for row in rows], results

    def _rng(self, load: Load, position: int, epoch: int) -> np.random.Generator:
        """The pieces of a record get equal generators, so that they are cut from the same result."""
        seed = (self.seed, epoch, "record", load.sources.item(position), load.ids.item(position))
        repeat = load.repeats.item(position)
        return np.random.default_rng(draw.derive((*seed, repeat) if repeat else seed))

    def _decoded(self, load: Load, where: Ints, table: Table, copy: bool) -> tuple[Ints, Table]:
        widenings = self.widenings[load.sources.item(where[0])]
        where, table = decode_table(table, where, self.fields, copy, partial(self._report_failure, load))
        for name, field in widenings.items() if len(where) else ():
            table[name] = _widened(table[name], str(field.dtype))
        return where, table

    def _report_failure(self, load: Load, position: int, error: Exception) -> None:
        if not is_damage(error):
            error.add_note(f"while decoding {self.describe(load, position)}")
            raise error
        if self.on_error == "raise":
            raise DataError(
                f"{self.describe(load, position)} cannot be decoded: {error}; "
                'repair it, or leave such records out with on_error="skip"'
            ) from error
        self._warn(load, position, f"which cannot be decoded: {error}")

    def _warn(self, load: Load, position: int, cause: str) -> None:
        if self.on_error == "skip":
            logger.warning("skipping %s, %s", self.describe(load, position), cause)


def takes_rng(function: Any) -> bool:
    """Whether a user's function has a parameter named `rng`."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False


def is_several(result: Any) -> bool:
    return inspect.isgenerator(result) or (isinstance(result, list) and any(isinstance(r, Mapping) for r in result[:1]))


def not_a_record(result: Any, record: str) -> TypeError:
    return TypeError(
        f"the transform returned {type(result).__name__} for {record}, but must return one record, "
        "such as a dict of fields; to leave records out, use Records.filter, or return None with length= naming a "
        'field that only the transform makes, or with on_error="skip"'
    )


def _widened(column: Column, dtype: str) -> Column:
    def wider(array: Array) -> Array:
        return array.astype(np.promote_types(array.dtype, dtype))

    if isinstance(column, Scalars):
        return Scalars(wider(column.data))
    if isinstance(column, Ragged):
        return Loose(list(map(wider, column.views())), column.shapes, np.promote_types(column.dtype, dtype))
    return Objects.of([wider(np.asarray(value)) if hasattr(value, "shape") else value for value in column.values()])
