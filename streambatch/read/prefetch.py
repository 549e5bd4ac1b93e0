"""The form in which `run.assemble` takes a load."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streambatch.core.columns import Ints, Table, take
from streambatch.plan.packing import PIECE_SHIFT
from streambatch.read.load import Load


class Portion(NamedTuple):
    source: int
    where: Ints
    ids: Ints
    table: Table


@dataclass
class Delivery:
    places: Ints
    spans: list[slice]
    portions: list[Portion]
    load: Load

    def __iter__(self) -> Iterator[Any]:
        return iter((self.places, self.spans, self.portions))

    def singly(self) -> Iterator["Delivery"]:
        return map(delivery, self.load.each_batch())


def delivery(load: Load) -> Delivery:
    portions = []
    for where, table in load.tables:
        for source in np.unique(load.sources[where]).tolist():
            rows = np.flatnonzero(load.sources[where] == source)
            portions.append(Portion(source, where[rows], load.ids[where[rows]], take(table, rows)))
    return Delivery(load.places | load.pieces << PIECE_SHIFT, load.spans, portions, load)
