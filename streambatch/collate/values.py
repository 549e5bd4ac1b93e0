"""Works out what a field's Python values are: arrays, numbers, or things that stay in a list."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from streambatch.collate.handover import as_array
from streambatch.core.columns import ABSENT, Array, Loose, Ragged, Scalars

Prepared: TypeAlias = Ragged | Scalars | list[Any]

_NUMBERS = (int, float, bool, complex, np.number, np.bool_)


def by_field(records: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> dict[str, list[Any]]:
    names = list(dict.fromkeys([*names, *(name for record in records for name in record)]))
    return {name: [record.get(name, ABSENT) for record in records] for name in names}


def prepare(name: str, values: list[Any], kind: str | None, describe: Callable[[int], str]) -> Prepared:
    """`kind` is what the index says of the field, if that still holds. `describe` names a row's record."""
    gaps = [row for row, value in enumerate(values) if value is None or value is ABSENT]
    present = [value for value in values if value is not None and value is not ABSENT] if gaps else values
    column = _numeric(present) if kind != "json" and present else None
    if column is None and (present or kind not in ("array", "number")):
        return [None if value is ABSENT else value for value in values]
    if gaps or column is None:
        raise ValueError(
            f"{describe(gaps[0])} has no value for {name!r}, so that field cannot become a tensor; fill it in with "
            "a transform, filter such records out, or leave the field out with Records(fields=...)"
        )
    if isinstance(column, Scalars):
        return column
    # An empty list says nothing about dtype or dimensions.
    rows = [row for row, value in enumerate(values) if not (isinstance(value, list | tuple) and not value)] or [0]
    model, exotic = column[rows[0]]
    for row in rows:
        if (column[row][0].ndim, column[row][1]) != (model.ndim, exotic):
            raise ValueError(
                f"{name!r} is {_kind(*column[row])} in {describe(row)} but {_kind(model, exotic)} in "
                f"{describe(rows[0])}; make them alike with a transform, or pass a collate function"
            )
    arrays = [np.empty((0, *model.shape[1:]), model.dtype)] * len(values)
    for row in rows:
        arrays[row] = column[row][0]
    return Loose.of(arrays, np.result_type(*{arrays[row].dtype for row in rows}).newbyteorder("="), exotic)


def _kind(array: Array, exotic: str | None) -> str:
    return f"{array.ndim}-d {exotic or array.dtype}"


def _numeric(values: list[Any]) -> Scalars | list[tuple[Array, str | None]] | None:
    if all(isinstance(value, _NUMBERS) for value in values):
        numbers = np.array(values)
        return Scalars(numbers) if numbers.dtype.kind in "biufc" else None
    arrays = []
    for value in values:
        if isinstance(value, torch.Tensor):
            arrays.append(as_array(value))
            continue
        if not isinstance(value, (np.ndarray, list, tuple, *_NUMBERS)):
            return None
        try:
            array = np.asarray(value) if isinstance(value, np.ndarray) or value != [] else np.empty(0, np.int64)
        except ValueError:  # nested lists of differing lengths
            return None
        if array.dtype.kind not in "biufc":
            return None
        arrays.append((array, None))
    return arrays
