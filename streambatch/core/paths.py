"""Nested records as flat fields, and back.

Tables, fields and lengths are flat, keyed by a dotted name such as "obs.image". A field's *path* says where it lies in
the record that the user sees: text for a key of a dict, an int for a position in a tuple. The empty path is a record
that is one bare value. An ordinary top-level field has no path.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from streambatch.core.schema import Field, FieldPath, MergedFields, settle
from streambatch.core.values import MAX_NESTING, is_array, sized_field_of

Paths: TypeAlias = Mapping[str, FieldPath]
"""The path of each field that has one, by name."""

_PLAIN = frozenset({str, bytes, int, float, bool, list, type(None)})
_UNNESTED = _PLAIN | {np.ndarray}


def name_of(path: FieldPath) -> str:
    return ".".join(map(str, path)) if path else "value"


def paths_of(fields: Mapping[str, Field]) -> dict[str, FieldPath]:
    return {name: field.path for name, field in fields.items() if field.path is not None}


def flatten(record: Any, known: Paths | None = None) -> tuple[dict[str, Any], dict[str, FieldPath]]:
    """A record's values by name, and the paths of those that have one.

    Inside a record, a dict or tuple is taken apart only if it holds arrays or tensors, so plain JSON stays one field.
    `known` has the paths of other records of the dataset: what was taken apart there is taken apart here too.
    A dict that needs no change may be returned itself.
    """
    if type(record) is dict and not known:  # Most records pass this quick test.
        for key, value in record.items():
            if type(key) is not str or (type(value) not in _UNNESTED and _holds_arrays(value, key, 1)):
                break
        else:
            return record, {}
    return _taken_apart(record, known)


def _taken_apart(record: Any, known: Paths | None) -> tuple[dict[str, Any], dict[str, FieldPath]]:
    flat: dict[str, Any] = {}
    paths: dict[str, FieldPath] = {}
    parents = {path[:depth] for path in known.values() for depth in range(1, len(path))} if known else ()

    def add(path: FieldPath, value: Any) -> None:
        parts = _parts(value)
        if parts and (path in parents or _holds_arrays(value, path[0], len(path))):
            for key, part in parts:
                add((*path, key), part)
            return
        name = name_of(path)
        if name in flat:
            raise ValueError(f"two values in a record are both named {name!r}; rename the key that has a dot")
        flat[name] = value
        if len(path) > 1 or not isinstance(path[0], str):
            paths[name] = path

    if isinstance(record, Mapping):
        for key, value in record.items():
            if not isinstance(key, str):
                raise TypeError(f"the field name {key!r} is not text; convert it with str()")
            add((key,), value)
    elif isinstance(record, tuple) or (isinstance(record, list) and _holds_arrays(tuple(record), 0, 0)):
        for position, value in enumerate(record):
            add((position,), value)
    else:
        return {name_of(()): record}, {name_of(()): ()}
    return flat, paths


def nest(flat: Mapping[str, Any], paths: Paths) -> Any:
    """Undo `flatten`, for a record or a batch. Fields may be missing: a tuple then has only those that are there."""
    if not paths:
        return flat
    if len(flat) == 1 and paths.get(name := next(iter(flat))) == ():
        return flat[name]
    root = _Branch()
    for name, value in flat.items():
        *parents, last = paths.get(name) or (name,)
        branch = root
        for key in parents:
            branch = branch.setdefault(key, _Branch())
            if type(branch) is not _Branch:
                raise _both(key)
        if last in branch:
            raise _both(last)
        branch[last] = value
    return root.finished()


class _Branch(dict[str | int, Any]):
    """A dict or tuple that `nest` is filling, as opposed to a field whose value is a dict."""

    def finished(self) -> dict[str, Any] | tuple[Any, ...]:
        items = {key: value.finished() if type(value) is _Branch else value for key, value in self.items()}
        if items and all(isinstance(key, int) for key in items):
            return tuple(items[key] for key in sorted(items))
        return {str(key): value for key, value in items.items()}


def _both(key: str | int) -> ValueError:
    return ValueError(f"{key!r} is both one value and a dict or tuple of arrays; make it alike in all records")


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    """What a dict or tuple holds. A dict with other keys than text has no paths, so it stays whole."""
    if isinstance(value, tuple):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, Mapping) and all(isinstance(key, str) for key in value) else []


def _holds_arrays(value: Any, field: str | int, depth: int) -> bool:
    if depth > MAX_NESTING:
        raise ValueError(f"field {field!r} is nested more than {MAX_NESTING} deep, or contains itself; flatten it")
    if type(value) is dict and _PLAIN.issuperset(map(type, value.values())):  # a quick answer for most JSON
        return False
    for _, part in _parts(value):
        if type(part) not in _PLAIN and (is_array(part) or _holds_arrays(part, field, depth + 1)):
            return True
    return False


def fields_of(records: Iterable[Any]) -> dict[str, Field]:
    """The fields of some records of any form. An axis has a size if it is the same in all of these records."""
    records = list(records)
    known = {name: path for record in records for name, path in flatten(record)[1].items()}
    merged = MergedFields()
    for record in records:
        flat, paths = flatten(record, known)
        merged.add({name: replace(sized_field_of(value), path=paths.get(name)) for name, value in flat.items()})
    return {name: settle(field) for name, field in merged.fields().items()}
