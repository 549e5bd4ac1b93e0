import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streambatch.core.columns import Arrays, Objects
from streambatch.read.table_builder import TableBuilder

PARTS, ROWS = 16, 50


def value(row, growth):
    return np.full(1 + row * growth, row, np.int32)


@pytest.mark.parametrize("gap", [0, 500])
@pytest.mark.parametrize("growth", [1, 20])
@pytest.mark.parametrize("odd_part", [None, 9])
def test_threads_fill_a_table_that_must_grow_or_turn_to_objects(gap, growth, odd_part):
    table, together = TableBuilder(PARTS * ROWS, 0, loose=False), threading.Barrier(4)

    def add(part):
        rows = np.arange(part * ROWS, (part + 1) * ROWS)
        values = [value(row, growth) for row in rows]
        spaced = [np.pad(one, (0, gap * growth), constant_values=-1) for one in values]
        starts, shapes = np.cumsum([0, *map(len, spaced)])[:-1], np.array([one.shape for one in values])
        column = Objects.of(values) if part == odd_part else Arrays(np.concatenate(spaced), starts, shapes)
        together.wait(30)
        table.add(rows, {"x": column})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(PARTS)))
    found = table.take(np.arange(PARTS * ROWS))["x"].values()
    assert all(np.array_equal(one, value(row, growth)) for row, one in enumerate(found))
