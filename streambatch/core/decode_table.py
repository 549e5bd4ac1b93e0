"""Decoding the values of a table that are still bytes."""

from collections.abc import Callable, Collection
from contextlib import suppress
from operator import countOf
from typing import Any

import numpy as np

from streambatch.core.columns import (
    ABSENT,
    WHOLE,
    Coded,
    Encoded,
    Ints,
    Objects,
    Scalars,
    Table,
    owned,
    take,
    to_record,
)

NUMBER_DTYPES = {int: "int64", float: "float64", bool: "bool"}


def decode_table(
    table: Table, labels: Ints, names: Collection[str], copy: bool, on_failure: Callable[[int, Exception], None]
) -> tuple[Ints, Table]:
    """The labels of the rows that can be decoded, and a column of their values for each name.

    Args:
        labels: A number for each row, by which the caller knows it.
        copy: Whether the values must share no memory with `table`.
        on_failure: Gets the label and the error of a row that cannot be decoded. Unless it raises, the row is left out.
    """
    ready: Table = {}
    for name, column in table.items():
        if type(column) is Encoded:
            if name != WHOLE:
                with suppress(Exception):  # The column is then decoded row by row, to find the one at fault.
                    ready[name] = Objects.of(column.decoded())
        elif type(column) is not Objects or not countOf(map(type, column.items.tolist()), Coded):
            is_shared = copy and type(column) is not Scalars
            ready[name] = Objects.of([owned(value) for value in column.values()]) if is_shared else column
    if missing := [name for name in names if name not in ready]:
        rest = {name: column.values() for name, column in table.items() if name not in ready}
        records = {}
        for row, label in enumerate(labels.tolist()):
            try:
                records[row] = to_record(((name, values[row]) for name, values in rest.items()), copy)
            except Exception as error:  # Each decoder has errors of its own.
                on_failure(label, error)
        if len(records) < len(labels):
            rows = np.array(list(records), np.int64)
            labels, ready = labels[rows], take(ready, rows)
        for name in missing:
            ready[name] = Objects.of([record.get(name, ABSENT) for record in records.values()])
    return labels, {name: ready[name] for name in names}


def as_scalars(numbers: list[Any]) -> Scalars | None:
    """Python numbers that all have the same type of `NUMBER_DTYPES`. None if an int is too large."""
    try:
        return Scalars(np.fromiter(numbers, NUMBER_DTYPES[type(numbers[0])], len(numbers)))
    except OverflowError:
        return None
