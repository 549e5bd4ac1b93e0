"""Lengths that the user supplies for a source: arrays, or functions whose results are kept."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.shared_array import SharedArray
from streambatch.core.values import is_tensor
from streambatch.index.columns import narrowed
from streambatch.index.indexing import Indexing
from streambatch.sources import length_cache
from streambatch.sources.base import Source
from streambatch.sources.length_function import LengthFunction, covers, joined
from streambatch.sources.lengths_in_index import index_again, results_in
from streambatch.sources.opening import shards_behind
from streambatch.sources.view import View
from streambatch.storage import Location


class WithLengths(View):
    """Adds lengths, each as an array for each axis or as a file of the cache. They hide a field's of the same name.

    With `any_axis`, the one array was measured along the axis that will be asked for.
    """

    def __init__(self, base: Source, lengths: Mapping[str, list[SharedArray] | Path], any_axis: bool = False) -> None:
        super().__init__(base)
        self._lengths, self._any_axis = lengths, any_axis

    def lengths(self, name: str, axis: int = 0) -> Array:
        if name not in self._lengths:
            try:
                return self.base.lengths(name, axis)
            except ValueError as error:
                raise type(error)(f"{error}; lengths were also given for {listed(self._lengths)}") from None
        given = self._lengths[name]
        axes = [self._load(name, given)] if isinstance(given, Path) else [shared.array for shared in given]
        axis = 0 if self._any_axis else axis
        if not -len(axes) <= axis < len(axes):
            raise ValueError(
                f"{name!r} has no axis {axis}, because {len(axes)} length(s) per record were given for it; "
                "for several axes, give an array with a column for each"
            )
        return axes[axis]

    def name_in_base(self, length: str) -> str | None:
        return None if length in self._lengths else length

    def values(self, name: str) -> Array:
        if name not in self._lengths:
            return self.base.values(name)
        lengths = self.lengths(name)
        return lengths.astype(np.int64 if lengths.dtype.kind == "u" else np.float64)

    def _load(self, name: str, file: Path) -> Array:
        parts = [part for _, part in length_cache.load(file)]
        if sum(map(len, parts)) != len(self):
            raise DataError(f"the lengths in {file} are damaged or gone; {index_again(name)}")
        return np.concatenate(parts)


def with_lengths(
    source: Source,
    lengths: Any,
    *,
    all_fields: Callable[[], Source] | None = None,
    names: Sequence[Location] | None = None,
) -> Source:
    """Add the user's `lengths=`, and those that the `index` command has left in the cache for these records.

    Args:
        all_fields: Opens the source without `fields=`, for a function that needs a field which that leaves out.
        names: The files' names, if the `index` command could do the measuring. Large data is then refused here.
    """
    shards = shards_behind(source)
    if names and (shards is None or source.named_ranges() != shards.named_ranges()):
        names = None  # The command reads bare shards, so it would not see these records.
    found: dict[str, list[SharedArray] | Path] = {**length_cache.published(shards.fingerprint)} if shards else {}
    for name, given in _checked(lengths).items():
        if callable(given):
            axes = [_function_lengths(source, LengthFunction(name, given), Indexing(names), all_fields)]
        else:
            axes = _array_lengths(source, name, given)
        for array in axes:
            array.flags.writeable = False
        found[name] = [SharedArray(array) for array in axes]
    return WithLengths(source, found) if found else source


def check_functions(lengths: Any) -> list[LengthFunction]:
    """The `lengths=` of an index, which cannot be arrays: nothing could extend them to new shards."""
    functions = _checked(lengths)
    if wrong := [name for name, function in functions.items() if not callable(function)]:
        raise TypeError(f"an index keeps functions of a record, which {listed(wrong)} is not; give arrays to Records")
    return [LengthFunction(name, function) for name, function in functions.items()]


def _checked(lengths: Any) -> dict[str, Any]:
    lengths = {} if lengths is None else lengths
    if not isinstance(lengths, Mapping) or not all(isinstance(name, str) and name for name in lengths):
        raise TypeError(
            'lengths must map names to arrays or to functions of a record, as in {"tokens": count}, '
            f"not {reprlib.repr(lengths)}"
        )
    return dict(lengths)


def _array_lengths(source: Source, name: str, given: Any) -> list[Array]:
    """An array for each axis. NaN is a record that has no such length."""
    try:
        array = np.asarray(given.detach().cpu().double() if is_tensor(given) else given)
    except ValueError:  # lists of different lengths
        array = np.array(None)
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise TypeError(
            f"lengths[{name!r}] is {reprlib.repr(given)}; give functions of a record, or arrays with a number (or a "
            "row of numbers, such as height and width) for each record"
        )
    if len(array) != len(source):
        raise ValueError(
            f"lengths[{name!r}] has {len(array):,} entries, but there are {len(source):,} records; give one for each, "
            "in stored order"
        )
    if len(wrong := np.argwhere((array < 0) | np.isinf(array))):
        raise ValueError(
            f"lengths[{name!r}] has {array[tuple(wrong[0])]} for {source.describe(wrong.item(0))}; "
            "a length is a finite number of zero or more"
        )
    return [narrowed(axis) for axis in np.atleast_2d(array.T)]


def _function_lengths(
    source: Source, function: LengthFunction, indexing: Indexing, all_fields: Callable[[], Source] | None
) -> Array:
    try:
        return _kept_or_measured(source, function, indexing)
    except ValueError as error:
        if all_fields is None or not isinstance(error.__cause__, KeyError):
            raise
    return _kept_or_measured(all_fields(), function, indexing)


def _kept_or_measured(source: Source, function: LengthFunction, indexing: Indexing) -> Array:
    ranges = source.named_ranges()
    if source.random_access:  # Its fingerprint need not change with its records, so nothing kept can be trusted.
        return joined(function.measure(source, ranges, {}, indexing), ranges)
    shards = shards_behind(source)
    known = function.reusable(
        source, ranges, [results_in(shards.index, function.name, function.digest)] if shards else []
    )
    return joined(known, ranges) if covers(known, ranges) else length_cache.cached_lengths(source, function, indexing)
