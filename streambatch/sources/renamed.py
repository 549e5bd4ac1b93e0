"""The view that gives fields other names, or leaves some out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streambatch.core.arguments import listed
from streambatch.core.columns import WHOLE, Array, Coded, Column, Encoded, Ints, Objects, Table
from streambatch.core.errors import unknown_field
from streambatch.core.paths import name_of
from streambatch.core.schema import Field, FieldPath
from streambatch.formats.decoding import Decoding
from streambatch.sources.base import Source
from streambatch.sources.opening import checked
from streambatch.sources.view import View


class Renamed(View):
    """`paths` has the new path of each field that stays, by its name in `base`."""

    def __init__(self, base: Source, paths: Mapping[str, FieldPath]) -> None:
        super().__init__(base)
        self._new_names = {old: name_of(path) for old, path in paths.items()}
        self.fields = {
            name_of(path): replace(base.fields[old], path=None if _is_ordinary(path) else path)
            for old, path in paths.items()
        }
        if len(self.fields) < len(paths):
            names = list(self._new_names.values())
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"two fields would be named {twice!r}; rename both, or leave one out with fields=[...]")

    def convert(self, table: Table, ids: Ints) -> Table:
        renamed = {new: table[old] for old, new in self._new_names.items() if old in table}
        return renamed | {WHOLE: self._whole_records(table[WHOLE])} if WHOLE in table else renamed

    def _whole_records(self, column: Column) -> Column:
        if isinstance(column, Encoded):
            return replace(column, decode=_DecodeAndRename(column.decode, self._new_names))
        return Objects.of([Coded(one.raw, _DecodeAndRename(one.decode, self._new_names)) for one in column.values()])

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.base.lengths(self._old_name(name), axis)

    def name_in_base(self, length: str) -> str | None:
        return self._old_name(length)

    def values(self, name: str) -> Array:
        return self.base.values(self._old_name(name))

    def _old_name(self, name: str) -> str:
        """What `base` calls a field, or something inside one, such as "audio.duration"."""
        matches = [(old, new) for old, new in self._new_names.items() if _is_within(name, new)]
        if matches:
            old, new = max(matches, key=lambda pair: len(pair[1]))
            return old + name.removeprefix(new)
        for old, new in self._new_names.items():
            if _is_within(name, old):
                raise ValueError(f"there is no field {old!r}, because it has been renamed to {new!r}")
        return name

    def named_ranges(self) -> list[tuple[str, range]]:
        return [(f"{key}{self._new_names}", ids) for key, ids in self.base.named_ranges()]


@dataclass(frozen=True)
class _DecodeAndRename:
    decode: Callable[[bytes], Any]
    new_names: Mapping[str, str]

    def __call__(self, raw: bytes) -> dict[str, Any]:
        return {self.new_names[old]: value for old, value in self.decode(raw).items() if old in self.new_names}


def renamed(source: Source, pairs: Mapping[str, str]) -> Source:
    """Each pair is a present name and a new one. webdataset writes them the other way round, and that works too."""
    present, new_names = _top_level_names(source.fields), {}
    for first, second in pairs.items():
        if not (isinstance(second, str) and second):
            raise TypeError(f'rename takes names, as in rename(content="text"), not {first}={second!r}')
        if first not in present and second not in present:
            raise unknown_field("rename", first, present)
        old, new = (first, second) if first in present else (second, first)
        if old in new_names:
            raise ValueError(f"rename names {old!r} twice; to copy a field, use a transform")
        new_names[old] = new
    paths = {name: _path(name, field) or ("value",) for name, field in source.fields.items()}
    return Renamed(source, {name: (new_names.get(str(top), str(top)), *rest) for name, (top, *rest) in paths.items()})


def with_names(source: Source, names: Sequence[str] | None) -> Source:
    """Make dicts of records that are tuples or bare values."""
    if names is None:
        return source
    names = [names] if isinstance(names, str) else list(names)
    present = _top_level_names(source.fields)
    if any(
        field.path is None or (field.path[:1] and isinstance(field.path[0], str)) for field in source.fields.values()
    ):
        raise ValueError(f"names= is for tuples, and these records are dicts of {listed(present)}; use records.rename")
    if len(names) != len(present):
        raise ValueError(f"names={names!r} must have a name for each of the {len(present)} values in a record")
    return renamed(source, dict(zip(present, names, strict=True)))


def with_only(source: Source, decoding: Decoding) -> Source:
    """Keep the fields that `decoding` asks for, and what is nested in them."""
    names = checked(decoding, dict.fromkeys([*_top_level_names(source.fields), *source.fields])).fields
    if names is None:
        return source
    paths = {name: _path(name, field) for name, field in source.fields.items()}
    return Renamed(source, {n: path for name in names for n, path in paths.items() if name in (n, name_of(path[:1]))})


def _path(name: str, field: Field) -> FieldPath:
    return (name,) if field.path is None else field.path


def _is_ordinary(path: FieldPath) -> bool:
    return len(path) == 1 and isinstance(path[0], str)


def _top_level_names(fields: Mapping[str, Field]) -> list[str]:
    return list(dict.fromkeys(name_of(_path(name, field)[:1]) for name, field in fields.items()))


def _is_within(name: str, field: str) -> bool:
    return name == field or name.startswith(f"{field}.")
