"""Reading single records, for `records[i]` and for iterating over `Records`."""

import os
import threading
import weakref
from collections.abc import Container
from typing import Any

import numpy as np

from streambatch.core.columns import Table, take, to_records
from streambatch.core.paths import nest, paths_of
from streambatch.core.stats import Meter
from streambatch.sources.base import Source


class SingleRecords:
    """It keeps the block of the last record, so reading in stored order reads each block once."""

    def __init__(self, source: Source) -> None:
        self.process = os.getpid()
        self._source, self._paths = source, paths_of(source.fields)
        self._reader = source.open(Meter())
        self._lock = threading.Lock()
        self._held: tuple[range, Table] = range(0), {}
        weakref.finalize(self, self._reader.close)

    def record(self, record_id: int) -> Any:
        with self._lock:
            if self._source.random_access:
                table = self._reader.read(np.array([record_id]))
            else:
                ids, block = self._block_of(record_id)
                table = take(block, np.array([record_id - ids.start]))
        return nest(only_fields(to_records(table)[0], self._source.fields), self._paths)

    def _block_of(self, record_id: int) -> tuple[range, Table]:
        if record_id not in self._held[0]:
            blocks = self._source.blocks_near(np.array([record_id]))
            number = blocks.holding(np.array([record_id])).item()
            first, end = blocks.edges[number : number + 2].tolist()
            self._held = range(first, end), self._reader.read(np.arange(first, end))
        return self._held


def only_fields(record: dict[str, Any], fields: Container[str]) -> dict[str, Any]:
    """A format that decodes whole records may give more than was asked for."""
    return {name: value for name, value in record.items() if name in fields}
