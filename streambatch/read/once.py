"""Asks a user's dataset for a record once, however many pieces `Pack` makes of it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from streambatch.core.columns import Ints, Table, join_tables, take
from streambatch.read.load import Load

Tables: TypeAlias = list[tuple[Ints, Table]]


class ReadOnce:
    """For one source. A record's pieces lie in neighbouring batches, so it is enough to keep the latest batch."""

    def __init__(self) -> None:
        self._latest: tuple[dict[tuple[int, int], int], Table] | None = None

    def is_needed(self, load: Load) -> bool:
        """From the first piece on. In a stream without pieces, that is never."""
        return self._latest is not None or bool(np.count_nonzero(load.pieces))

    def tables(self, load: Load, where: Ints, read: Callable[[Ints, Ints], Tables]) -> Tables:
        """What `read(where, ids)` would give for the records at these positions of a load."""
        keys = dict(enumerate(zip(load.ids.tolist(), load.repeats.tolist(), strict=True)))
        positions = {keys[position]: position for position in where.tolist()}
        old_rows, old = self._latest or ({}, {})
        found = [key for key in positions if key in old_rows]
        parts = [take(old, np.array([old_rows[key] for key in found]))] if found else []
        unread = np.array(sorted(position for key, position in positions.items() if key not in old_rows), np.int64)
        for readable, part in read(unread, load.ids[unread]) if len(unread) else ():
            found += [keys[position] for position in readable.tolist()]
            parts.append(part)
        if not parts:
            return []
        rows, table = self._latest = {key: row for row, key in enumerate(found)}, join_tables(parts)
        kept = [position for position in where.tolist() if keys[position] in rows]
        return [(np.array(kept), take(table, np.array([rows[keys[position]] for position in kept])))]
