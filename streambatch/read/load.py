"""What reading hands over to be made into batches."""

from collections.abc import Iterator
from dataclasses import dataclass

from streambatch.core.columns import Array, Ints, Table, take


@dataclass(slots=True)
class Load:
    """Consecutive batches and their records. The arrays have an entry for each planned record.

    Attributes:
        places, pieces, repeats: Which record this is, which piece of it, and which of its repeats in the epoch.
        lengths: The whole record's planned length, in an array for each length field.
        sources, ids: Which member of the mixture the record is from, and its id there.
        batch_slices: The part of the arrays that each batch has.
        tables: For each source, the increasing positions of its records in the arrays, and a table with a row for each.
            A position that no table has is a damaged record that was skipped.
    """

    places: Ints
    pieces: Ints
    repeats: Ints
    lengths: list[Array]
    sources: Ints
    ids: Ints
    batch_slices: list[slice]
    tables: list[tuple[Ints, Table]]

    def each_batch(self) -> Iterator["Load"]:
        return self.divided(1)

    def divided(self, batches: int) -> Iterator["Load"]:
        """The same batches in loads of so many each, which share this one's memory."""
        return (self.part(first, first + batches) for first in range(0, len(self.batch_slices), batches))

    def part(self, first: int, end: int) -> "Load":
        """The load of the batches from `first` up to `end`."""
        batch_slices = self.batch_slices[first:end]
        if len(batch_slices) == len(self.batch_slices):
            return self
        start, stop = batch_slices[0].start, batch_slices[-1].stop
        tables = []
        for where, table in self.tables:
            rows = slice(*where.searchsorted((start, stop)).tolist())
            if rows.start < rows.stop:
                tables.append((where[rows] - start, take(table, rows)))
        return Load(
            self.places[start:stop],
            self.pieces[start:stop],
            self.repeats[start:stop],
            [lengths[start:stop] for lengths in self.lengths],
            self.sources[start:stop],
            self.ids[start:stop],
            [slice(batch_slice.start - start, batch_slice.stop - start) for batch_slice in batch_slices],
            tables,
        )
