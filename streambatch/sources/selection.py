"""Some records of a source as a source of their own, so that work on them can be kept without touching the rest."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.stats import Meter
from streambatch.index.cores import map_on_cores
from streambatch.index.digest import function_digest
from streambatch.sources.derived import Derived
from streambatch.sources.subset import Subset

_BYTES_PER_SECTION = 4_000_000
_RECORDS_PER_SECTION = 4096


class Selection(Derived):
    """The ids of `rows` increase, and none comes twice."""

    def __init__(self, rows: Subset) -> None:
        super().__init__(rows)
        self.fields, self.fingerprint = rows.source.fields, rows.digest()
        base, (numbers, counts) = rows.source.blocks, rows.by_block()
        self.blocks = self.block_map(numbers, counts, base.sizes[numbers] / base.counts[numbers] * counts)

    def recipe(self, ids: Ints) -> tuple[Ints, Callable[[Table], Table]]:
        return ids, dict

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.rows.lengths(name, axis)

    def describe(self, record_id: int) -> str:
        return self.rows.describe(self.rows.ids(np.array([record_id])).item())

    def sections(self) -> list[tuple[str, range]]:
        if self.random_access:
            return self._sections_by_content()
        ids, sections = self.rows.ids(np.arange(len(self))), []
        for name, whole in self.rows.source.sections():
            first, end = ids.searchsorted([whole.start, whole.stop]).tolist()
            if first < end:
                which = "" if end - first == len(whole) else f"/{checksum((ids[first:end] - whole.start).data):x}"
                sections.append((name + which, range(first, end)))
        return sections

    def _sections_by_content(self) -> list[tuple[str, range]]:
        """The fingerprint of a dataset in memory need not change with its records, so they are all read."""
        size = max(1, int(self.blocks.sizes.sum()))
        step = min(max(_BYTES_PER_SECTION * len(self) // size, 1), _RECORDS_PER_SECTION)
        step = 1 << step.bit_length() - 1  # The size is an estimate, which should not move the sections.
        parts = [range(len(self))[first : first + step] for first in range(0, len(self), step)]
        sizes = [size * len(part) // len(self) for part in parts]
        return list(zip(map_on_cores(self._digest, parts, sizes, "checking the records"), parts, strict=True))

    def _digest(self, ids: range) -> str:
        try:
            with closing(self.open(Meter())) as reader:
                table = reader.read(np.arange(ids.start, ids.stop))
        except DataError as error:  # It is reported, or skipped, when the records are used.
            return function_digest(str(error)) + "".join(map(self._digest, _halves(ids)))
        return function_digest({name: column.values() for name, column in table.items()})


def _halves(ids: range) -> list[range]:
    return [ids[: len(ids) // 2], ids[len(ids) // 2 :]] if len(ids) > 1 else []
