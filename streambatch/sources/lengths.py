"""Lengths that the user supplies for a source: arrays, or functions whose results are kept."""

import reprlib
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.shared_array import SharedArray
from streambatch.core.values import is_tensor
from streambatch.formats.decoding import Decoding
from streambatch.index import length_store
from streambatch.index.length_store import Results, Sections
from streambatch.index.manifest import MANIFEST
from streambatch.index.model import Index
from streambatch.index.stored import StoredIndex
from streambatch.index.work import Work
from streambatch.sources.base import Source
from streambatch.sources.decoded import decoded
from streambatch.sources.decoders import Decoders
from streambatch.sources.length_function import LengthFunction
from streambatch.sources.selection import Selection
from streambatch.sources.shards import ShardSource
from streambatch.sources.subset import Subset
from streambatch.sources.view import View
from streambatch.storage import Location, taking_turns


class _WithLengths(View):
    """Each length is an array for each axis, or a file of the cache. It goes before a field of the same name.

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
        parts = [part for _, part in length_store.load(file)]
        if sum(map(len, parts)) != len(self):
            raise DataError(f"the lengths in {file} are damaged or gone; {_run_again(name)}")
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
        names: What the `index` command would be given to do this work. Then too much of it is refused here.
    """
    shards = _shards_of(source)
    if names and (shards is None or source.sections() != shards.sections()):
        names = None  # The command reads bare shards, so it would not see these records.
    found: dict[str, list[SharedArray] | Path] = {**length_store.published(shards.fingerprint)} if shards else {}
    for name, given in _checked(lengths).items():
        if callable(given):
            axes = [_function_lengths(source, LengthFunction(name, given), Work(names), all_fields)]
        else:
            axes = _array_lengths(source, name, given)
        for array in axes:
            array.flags.writeable = False
        found[name] = [SharedArray(array) for array in axes]
    return _WithLengths(source, found) if found else source


def with_measured(parts: Sequence[Subset], function: LengthFunction) -> list[Subset]:
    """Add a function's lengths to subsets of one source, and leave out the records for which it gives NaN.

    Only the selected records are measured, and the results are kept.
    """
    source, ids = parts[0].source, [part.ids(np.arange(len(part))) for part in parts]
    selected = Subset(source, SharedArray(np.unique(np.concatenate(ids))))
    lengths: Array = np.zeros(len(source), np.uint8)
    kept = np.ones(len(source), bool)
    if len(selected):
        digest, selection = function.digest, Selection(selected)  # A call may change the function's attributes.
        function.try_first(selection)
        sections = selection.sections()
        results = _through_cache(selection, sections, function, length_store.cache_file(digest, sections), Work())
        found, where = length_store.joined(results, sections), selected.ids(np.arange(len(selected)))
        kept[where], found = ~np.isnan(found), length_store.narrowed(np.nan_to_num(found))
        lengths = lengths.astype(found.dtype)
        lengths[where] = found
    measured = _WithLengths(source, {function.name: [SharedArray(lengths)]}, any_axis=True)
    subsets = [replace(part, source=measured) for part in parts]
    return [
        subset if kept[own].all() else subset.narrowed(np.flatnonzero(kept[own]))
        for subset, own in zip(subsets, ids, strict=True)
    ]


def check_functions(lengths: Any) -> dict[str, Callable[[Any], Any]]:
    """The `lengths=` of an index, which cannot be arrays: nothing could extend them to new shards."""
    functions = _checked(lengths)
    if wrong := [name for name, function in functions.items() if not callable(function)]:
        raise TypeError(f"an index keeps functions of a record, which {listed(wrong)} is not; give arrays to Records")
    return functions


def publish_lengths(index: Index, functions: Mapping[str, Callable[[Any], Any]], how: Work) -> None:
    """Keep results in the cache in such a way that this user gets them without passing the functions."""
    source, files = _plainly_read(index), {}
    for name, function in functions.items():
        length = LengthFunction(name, function)
        files[name] = length_store.published_file(length.digest, index.fingerprint)
        _through_cache(source, source.sections(), length, files[name], how)
    if files:
        length_store.publish(index.fingerprint, files)


def save_with_lengths(
    folder: Location,
    index: StoredIndex,
    old: StoredIndex | None,
    functions: Mapping[str, Callable[[Any], Any]],
    how: Work,
    notes: Mapping[str, Any],
) -> StoredIndex:
    """Commit a shared index in the place of `old`, with the lengths that `old` has and those of `functions`."""
    digests = dict(length_store.digests_in(old)) if old else {}
    if not (digests or functions):
        (folder / MANIFEST).write(replace(index.manifest, notes=notes).to_bytes())
        return index
    source = _plainly_read(index)
    sections = source.sections()
    lengths = {name: _in_index(old, name, digest) for name, digest in digests.items() if name not in functions}
    for name, results in lengths.items():
        if any(section not in results for section, _ in sections):
            raise ValueError(
                f"the index in {folder} has the length {name!r}, which new or changed shards lack; {_run_again(name)}"
            )
    for name, function in functions.items():
        length = LengthFunction(name, function)
        known = {} if how.force else length.reusable(source, sections, [_in_index(old, name, length.digest)])
        lengths[name], digests[name] = length.measure(source, sections, known, how), length.digest
    saved = length_store.save_in_index(folder, index, lengths, sections, {**notes, "lengths": digests})
    return replace(saved, locations=index.locations)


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
    return [length_store.narrowed(axis) for axis in np.atleast_2d(array.T)]


def _function_lengths(
    source: Source, function: LengthFunction, how: Work, all_fields: Callable[[], Source] | None
) -> Array:
    sections = source.sections()
    try:
        return length_store.joined(_results(source, sections, function, how), sections)
    except ValueError as error:
        if all_fields is None or not isinstance(error.__cause__, KeyError):
            raise
    return _function_lengths(all_fields(), function, how, None)


def _results(source: Source, sections: Sections, function: LengthFunction, how: Work) -> Results:
    if source.random_access:  # Its fingerprint need not change with its records, so nothing kept can be trusted.
        return function.measure(source, sections, {}, how)
    shards = _shards_of(source)
    stored = _in_index(shards.index, function.name, function.digest) if shards is not None else {}
    known = function.reusable(source, sections, [stored])
    if _covers(known, sections):
        return known
    return _through_cache(source, sections, function, length_store.cache_file(function.digest, sections), how)


def _through_cache(source: Source, sections: Sections, function: LengthFunction, file: Path, how: Work) -> Results:
    def kept() -> Results:
        return {} if how.force else function.reusable(source, sections, [dict(length_store.load(file))])

    if _covers(results := kept(), sections):
        return results
    with taking_turns(file.parent):
        if not _covers(results := kept(), sections):  # Another rank may have done the work meanwhile.
            known = {} if how.force else function.reusable(source, sections, length_store.recent(file.parent))
            results = function.measure(source, sections, known, how)
            length_store.save(file, results, sections)
    return results


def _covers(results: Results, sections: Sections) -> bool:
    return all(name in results for name, _ in sections)


def _in_index(index: Index | None, name: str, digest: str) -> Results:
    """The results that an index holds of the function with this digest."""
    if not isinstance(index, StoredIndex) or length_store.digests_in(index).get(name) != digest:
        return {}
    return length_store.load_from_index(index, name, _plainly_read(index).sections())


def _plainly_read(index: Index) -> Source:
    """The records as `Records` gives them without options, which is how the `index` command sees them."""
    return decoded(ShardSource(index, Decoding()), Decoders())


def _shards_of(source: Source) -> ShardSource | None:
    while isinstance(source, View):
        source = source.base
    return source if isinstance(source, ShardSource) else None


def _run_again(name: str) -> str:
    return f"run `streambatch index` again with --length {shlex.quote(f'{name}=MODULE:FUNCTION')}"
