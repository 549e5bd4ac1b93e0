"""One field from several alternatives, such as "jpg;png" where each record has one or the other."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from streambatch.core.columns import ABSENT, WHOLE, Array, Ints, Objects, Table
from streambatch.core.schema import Field, merge
from streambatch.formats import codecs
from streambatch.formats.decoding import alternatives
from streambatch.sources.base import Source
from streambatch.sources.derived import decoded_columns
from streambatch.sources.view import View


def with_alternatives(source: Source, names: Iterable[str], more: Mapping[str, list[str]] | None = None) -> Source:
    """Make a field of each name such as "jpg;png", in the place of its alternatives. Other names are passed over.

    `more` has further fields to make, each with its alternatives.
    """
    joined = {name: alternatives(name, source.fields) for name in names if name not in source.fields}
    joined = {**(more or {}), **{name: found for name, found in joined.items() if found}}
    return _Alternatives(source, joined) if joined else source


class _Alternatives(View):
    """Each record gives the first of the alternatives that it has, as in webdataset."""

    def __init__(self, base: Source, joined: Mapping[str, list[str]]) -> None:
        super().__init__(base)
        self._joined = joined
        fields: dict[str, Field] = {}
        for name, field in base.fields.items():
            replacing = {field_name: members for field_name, members in joined.items() if name in members}
            fields |= {
                field_name: _merged([base.fields[one] for one in members]) for field_name, members in replacing.items()
            }
            fields |= {} if replacing else {name: field}
        self.fields = fields

    def convert(self, table: Table, ids: Ints) -> Table:
        # Where a record is stored whole, as a line of JSON is, only decoding it shows which alternative it has.
        table = decoded_columns(table, self.base.fields) if WHOLE in table else dict(table)
        for field_name, members in self._joined.items():
            rows = zip(*(table[name].values() for name in members), strict=True)
            firsts = (
                next((value for value in row if value is not ABSENT and value is not None), row[0]) for row in rows
            )
            table[field_name] = Objects.of(list(firsts)) if len(members) > 1 else table[members[0]]
        return {name: table[name] for name in self.fields}

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self._first_known(name, lambda one: self.base.lengths(one, axis))

    def name_in_base(self, length: str) -> str | None:
        return None if any(f"{length}.".startswith(f"{field_name}.") for field_name in self._joined) else length

    def values(self, name: str) -> Array:
        return self._first_known(name, self.base.values)

    def named_ranges(self) -> list[tuple[str, range]]:
        return [(f"{name} {self._joined}", ids) for name, ids in self.base.named_ranges()]

    def _first_known(self, name: str, look_up: Callable[[str], Array]) -> Array:
        for field_name, members in self._joined.items():
            if name == field_name or (name.startswith(f"{field_name}.") and name not in self.fields):
                return reduce(_filled, (look_up(member + name.removeprefix(field_name)) for member in members))
        return look_up(name)


def _filled(first: Array, second: Array) -> Array:
    """A missing number is NaN, and missing text is None."""
    missing = np.isnan(first) if first.dtype.kind == "f" else np.array([value is None for value in first.tolist()])
    filled = np.where(missing, second, first)
    is_whole = filled.dtype.kind == "f" and (filled == filled.round()).all()
    return filled.astype(np.int64) if is_whole else filled


def _merged(fields: list[Field]) -> Field:
    if len(fields) == 1:
        return fields[0]
    kinds = {codecs.media_kind(field.codec) for field in fields}
    merged = reduce(merge, (replace(field, codec=None) for field in fields))
    # Each alternative is missing wherever another is present, so the joined field is not taken to be optional.
    return replace(merged, optional=False, codec=f"{kinds.pop()}/*" if len(kinds) == 1 and None not in kinds else None)
