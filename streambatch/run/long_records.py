"""Decodes and transforms a record once, however many pieces `Pack` makes of it."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from streambatch.collate.values import Record
from streambatch.core.columns import Ints, take
from streambatch.read.load import Load

Transformed: TypeAlias = tuple[Ints, list[Record], list[Any]]
"""The positions in a load of the records that were not skipped, each as stored, and each as transformed."""

_MOST_KEPT = 16
"""A record's other pieces may go to another consumer, so those that have waited longest are forgotten."""


@dataclass
class _Shared:
    """`result` is the record as stored and as transformed, or None if it was skipped."""

    tokens_left: int
    result: Future[tuple[Record, Any] | None] = field(default_factory=Future)


class LongRecords:
    """Keeps a record until its last piece has been made, which the plan puts soon after its first.

    Several threads may use it at once. A copy starts empty.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[tuple[int, int, int], _Shared] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LongRecords, ()

    def transformed(
        self, load: Load, epoch: int, sizes: Ints, wholes: Ints, make: Callable[[Load], Transformed]
    ) -> Transformed:
        """What `make(load)` would give. `sizes` has the planned size of each piece, and `wholes` of its record."""
        partial = np.flatnonzero(sizes < wholes).tolist()
        shared, mine = self._claim(load, epoch, partial, sizes, wholes)
        due = np.ones(len(sizes), bool)
        due[partial], due[list(mine)] = False, True
        try:
            results = _by_position(make(_only(load, due)))
            for position, one in mine.items():
                one.result.set_result(results.get(position))
        finally:
            for one in mine.values():
                one.result.cancel()  # if it has no result, so that nobody waits for one
        for position, one in shared.items():
            try:
                result = one.result.result()
            except CancelledError:
                result = _by_position(make(_only(load, np.arange(len(sizes)) == position))).get(position)
            if result is not None:
                results[position] = result
        kept = sorted(results)
        return np.array(kept, np.int64), [results[n][0] for n in kept], [results[n][1] for n in kept]

    def _claim(
        self, load: Load, epoch: int, positions: list[int], sizes: Ints, wholes: Ints
    ) -> tuple[dict[int, _Shared], dict[int, _Shared]]:
        """By position, the record of each of these pieces, and those records that the caller must make."""
        shared, mine = {}, {}
        with self._lock:
            for position in positions:
                key = epoch, load.places.item(position), load.repeats.item(position)
                if key not in self._kept or self._kept[key].result.cancelled():
                    mine[position] = self._kept[key] = _Shared(wholes.item(position))
                shared[position] = one = self._kept[key]
                one.tokens_left -= sizes.item(position)
                if one.tokens_left <= 0:
                    del self._kept[key]
            for key in list(self._kept)[:-_MOST_KEPT]:
                del self._kept[key]
        return shared, mine


def _only(load: Load, wanted: np.typing.NDArray[np.bool_]) -> Load:
    """The load as if its other records had been skipped."""
    parts = [(where, table, np.flatnonzero(wanted[where])) for where, table in load.tables]
    return replace(load, tables=[(where[rows], take(table, rows)) for where, table, rows in parts if len(rows)])


def _by_position(made: Transformed) -> dict[int, tuple[Record, Any]]:
    return dict(zip(made[0].tolist(), zip(made[1], made[2], strict=True), strict=True))
