"""Turns a field's Python values into a column of arrays or numbers, or leaves them in a list. No value changes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import countOf
from typing import Any, TypeAlias

import numpy as np
import torch

from streambatch.collate.media import check_audio, check_images
from streambatch.core.columns import ABSENT, Array, Arrays, Ints, Loose, Ragged, Scalars, as_tensor
from streambatch.core.decode_table import NUMBER_DTYPES, as_scalars
from streambatch.core.paths import Paths, flatten
from streambatch.core.ranges import edges_of
from streambatch.core.schema import EXACT, Field
from streambatch.core.values import classify, is_array, to_numpy
from streambatch.formats.codecs import media_kind

Prepared: TypeAlias = Ragged | Scalars | list[Any]
Record: TypeAlias = dict[str, Any]
Describe: TypeAlias = Callable[[int], str]
"""Names the record in a row of a batch."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_INTEGERS = (int, np.integer, np.bool_)
_NEVER_NESTED = {np.ndarray, torch.Tensor, list, str, bytes, int, float, bool, type(None)}
_SMALL_BYTES = 8192


@dataclass(slots=True)
class Stacked(Arrays):
    """Arrays of one shape, in order in memory of their own. `whole` is the batch's tensor if no option changes it."""

    whole: Any = None


@lru_cache(maxsize=64)
def _starts_and_shapes(rows: int, shape: tuple[int, ...]) -> tuple[Ints, Ints]:
    """The starts and shapes of a `Stacked`, which take longer to make than a small batch takes to stack."""
    return np.arange(rows) * math.prod(shape), np.array([shape], np.int64).repeat(rows, 0)


def flattened(records: Sequence[Any], known: Paths | None = None) -> tuple[list[Record], Paths]:
    """The records as flat dicts, all taken apart alike, and the paths of their fields."""
    are_dicts = not known and set(map(type, records)) == {dict}
    if are_dicts and set(map(type, chain.from_iterable(map(dict.values, records)))) <= _NEVER_NESTED:
        return list(records), {}
    pairs = [flatten(record, known) for record in records]
    if any(paths != pairs[0][1] for _, paths in pairs):
        known = {name: path for _, paths in pairs for name, path in paths.items()}
        pairs = [flatten(record, known) for record in records]
    return [flat for flat, _ in pairs], {name: path for _, paths in pairs for name, path in paths.items()}


def by_field(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(records))
    return {name: [record.get(name) for record in records] for name in names}


def prepare(name: str, values: list[Any], stored: Field | None, describe: Describe) -> Prepared:
    """`stored` is what the source says of these values, unless a transform has made them."""
    kind, dtype = (stored.kind, stored.dtype) if stored else (None, None)
    if kind in (None, "array", "number") and (joined := _joined_at_once(values, dtype)) is not None:
        return joined
    present = [value for value in values if value is not None and value is not ABSENT]
    column: Scalars | list[tuple[Array, str | None]] | None = None
    if present and kind not in ("text", "bytes", "json"):
        numbers = _numbers(present, dtype)
        column = _arrays(present) if numbers is None else Scalars(numbers)
    if column is None and (present or kind not in ("array", "number")):
        return [None if value is ABSENT else value for value in values]
    if column is None or len(present) < len(values):
        row = next(row for row, value in enumerate(values) if value is None or value is ABSENT)
        raise ValueError(
            f"{describe(row)} has no value for {name!r}, so that field cannot become a tensor; fill it in with "
            "a transform, filter such records out, or leave the field out with Records(fields=...)"
        )
    if isinstance(column, Scalars):
        return column
    check_audio(name, [getattr(value, "sample_rate", 0) for value in values], [a.shape for a, _ in column], describe)
    if stored and media_kind(stored.codec) == "image":
        check_images(name, [array.dtype for array, _ in column], describe)
    return _joined(name, column, dtype, describe)


def _joined_at_once(values: list[Any], stored: str | None) -> Arrays | Scalars | None:
    """The usual case in one call: numbers or small arrays, all of one type and dtype. None for any other."""
    first, kind = values[0], type(values[0])
    if countOf(map(type, values), kind) < len(values):
        return None
    if kind in NUMBER_DTYPES and stored in (None, NUMBER_DTYPES[kind]):
        return as_scalars(values)
    # For large arrays, a second copy would cost more than taking them one by one.
    if kind not in (np.ndarray, torch.Tensor) or first.nbytes > _SMALL_BYTES:
        return None
    field = classify(first)[0]
    if field.kind != "array" or stored not in (None, field.dtype):
        return None
    if [value.dtype for value in values].count(first.dtype) < len(values):
        return None

    def flat(data: Any) -> Array:
        return to_numpy(data).reshape(-1).astype(field.dtype, copy=False).view(str(field.dtype))

    with suppress(ValueError, RuntimeError):  # the shapes differ
        if first.shape == values[-1].shape:
            data: Any = torch.stack(values) if field.tensor else np.array(values)
            positions = _starts_and_shapes(len(values), first.shape)
            if field.tensor == field.dtype and data.is_cpu and not data.requires_grad and data.is_contiguous():
                return Stacked(data.numpy().ravel(), *positions, field.tensor, data)
            array = flat(data)
            shaped = array.reshape(data.shape)
            whole = as_tensor(shaped, field.tensor) if field.tensor else torch.from_numpy(shaped)
            return Stacked(array, *positions, field.tensor, whole)
    if {value.ndim for value in values} != {1}:
        return None
    sizes = np.array([value.shape[0] for value in values], np.int64)
    # A copy of the longest is added as spare room, so that one gather can read every row at that width.
    data = (torch.cat if field.tensor else np.concatenate)([*values, values[int(sizes.argmax())]])
    return Arrays(flat(data), edges_of(sizes)[:-1], sizes[:, None], field.tensor)


def _numbers(values: list[Any], stored: str | None = None) -> Array | None:
    """An array of exactly these numbers, in the stored dtype if that holds them. None if no dtype does."""
    types = set(map(type, values))
    if not all(issubclass(kind, _NUMBERS) for kind in types):
        return None
    plain = values if types <= {int, float, bool} else [v.item() if isinstance(v, np.generic) else v for v in values]
    whole = all(issubclass(kind, _INTEGERS) for kind in types)
    # Left to itself, numpy makes floats of integers on both sides of 2 ** 63.
    for dtype in dict.fromkeys((stored, None, "int64", "uint64")):
        with suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
            array = np.array(values, dtype)
            if array.dtype.kind in ("biu" if whole and dtype is None else "biufc"):
                made = array.tolist()
                if made == plain or all(
                    new == old or (new != new and old != old) for new, old in zip(made, plain, strict=True)
                ):
                    return array.view(array.dtype.name)  # torch refuses numpy's second name for uint64
    return None


def _arrays(values: list[Any]) -> list[tuple[Array, str | None]] | None:
    """Each value as an array, with its torch dtype if numpy has none for it. None if some value is not an array."""
    arrays: list[tuple[Array, str | None]] = []
    for value in values:
        field, value = classify(value)
        if field.kind in ("array", "number"):
            arrays.append((to_numpy(value), None if field.tensor == field.dtype else field.tensor))
        elif isinstance(value, list | tuple) and (array := _from_mixed_list(value)) is not None:
            arrays.append((array, None))
        else:
            return None
    return arrays


def _from_mixed_list(items: Sequence[Any]) -> Array | None:
    """A list that mixes Python's and numpy's numbers, or that holds arrays. Only a transform makes such lists."""
    if (numbers := _numbers(list(items))) is not None:
        return numbers
    inner = _arrays(list(items)) if all(is_array(item) or isinstance(item, list | tuple) for item in items) else None
    if not inner or any(torch_only or array.shape != inner[0][0].shape for array, torch_only in inner):
        return None
    arrays = [array for array, _ in inner]
    dtype = _common_dtype(arrays, None)
    return None if dtype is None else np.array(arrays, dtype)


def _joined(name: str, column: list[tuple[Array, str | None]], stored: str | None, describe: Describe) -> Loose:
    # An empty list says nothing about dtype or dimensions.
    rows = [row for row, (array, _) in enumerate(column) if array.shape != (0,)] or [0]
    example, torch_only = column[rows[0]]

    def unlike(row: int) -> ValueError:
        one, other = (f"{array.ndim}-d {kind or array.dtype}" for array, kind in (column[row], column[rows[0]]))
        return ValueError(
            f"{name!r} is {one} in {describe(row)} but {other} in {describe(rows[0])}, and no tensor holds both; "
            "make them alike with a transform, or pass a collate function"
        )

    arrays = [np.empty((0, *example.shape[1:]), example.dtype)] * len(column)
    for row in rows:
        arrays[row] = column[row][0]
        if (arrays[row].ndim, column[row][1]) != (example.ndim, torch_only):
            raise unlike(row)
    if not example.ndim and len(rows) < len(column):
        raise unlike(min(set(range(len(column))) - set(rows)))
    dtype = _common_dtype(arrays, None if torch_only else stored)
    if dtype is None:
        raise unlike(next(row for row in rows if arrays[row].dtype != example.dtype))
    return Loose.of(arrays, dtype, torch_only)


def _common_dtype(arrays: list[Array], stored: str | None) -> np.dtype[Any] | None:
    """A dtype that holds every value of these arrays, if there is one. It is at least as wide as the stored one."""
    dtypes = {array.dtype for array in arrays if array.size} or {np.dtype(stored or arrays[0].dtype)}
    if stored and all(np.can_cast(dtype, stored) for dtype in dtypes):
        common = np.dtype(stored)
    else:
        common = np.dtype(np.result_type(*dtypes).name)
    large = [array for array in arrays if array.dtype.kind in "iu" and array.itemsize == 8 and array.size]
    if common.kind in "biu" or not large:
        return common
    least, greatest = min(int(array.min()) for array in large), max(int(array.max()) for array in large)
    if any(dtype.kind in "fc" for dtype in (*dtypes, np.dtype(stored or "i8"))):
        return common if least >= -EXACT and greatest <= EXACT else None
    if greatest < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64) if all(array.min(initial=0) >= 0 for array in arrays) else None
