"""What reading hands over to be made into batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streambatch.core.columns import Ints, Table, take


@dataclass(slots=True)
class Load:
    """Consecutive batches and their records. The arrays have an entry for each planned record.

    Attributes:
        places, pieces, repeats: Which record this is, which piece of it, and which of its repeats in the epoch.
        sources, ids: Which member of the mixture the record is from, and its id there.
        spans: The part of the arrays that each batch has.
        tables: For each source, the increasing positions of its records in the arrays, and a table with a row for each.
            A position that no table has is a damaged record that was skipped.
    """

    places: Ints
    pieces: Ints
    repeats: Ints
    sources: Ints
    ids: Ints
    spans: list[slice]
    tables: list[tuple[Ints, Table]]

    def each_batch(self) -> Iterator["Load"]:
        return self.divided(1)

    def divided(self, batches: int) -> Iterator["Load"]:
        """The same batches in loads of so many each, which share this one's memory."""
        if len(self.spans) <= batches:
            yield self
            return
        edges = [span.start for span in self.spans[::batches]] + [len(self.places)]
        row_edges = [np.searchsorted(where, edges).tolist() for where, _ in self.tables]
        for number, start in enumerate(edges[:-1]):
            mine, tables = slice(start, edges[number + 1]), []
            for (where, table), cuts in zip(self.tables, row_edges, strict=True):
                rows = slice(cuts[number], cuts[number + 1])
                if rows.start < rows.stop:
                    tables.append((where[rows] - start, take(table, rows)))
            spans = self.spans[number * batches : (number + 1) * batches]
            yield Load(
                self.places[mine],
                self.pieces[mine],
                self.repeats[mine],
                self.sources[mine],
                self.ids[mine],
                [slice(span.start - start, span.stop - start) for span in spans],
                tables,
            )
