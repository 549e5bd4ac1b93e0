"""From a record as its source gives it to one that `ShardWriter` takes, without losing anything."""

import datetime
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from streambatch.core.schema import Field
from streambatch.formats import codecs
from streambatch.writer.values import AsFile, AsJson

Convert = Callable[[Any], Any]


def file_codecs(fields: Mapping[str, Field]) -> dict[str, str]:
    """The fields that are copied undecoded, such as images, whose decoded values would be far larger."""
    return {
        name: field.codec
        for name, field in fields.items()
        if field.codec and codecs.kind(field.codec) in ("bytes", "other")
    }


class Converter:
    """Converts flat records with these `fields`. A field that a record lacks becomes None.

    Args:
        files: The codecs to mark undecoded fields with, so that they can be decoded and measured in their new place.
        sample: Some of the records. A struct with bytes in it, which JSON cannot hold, becomes a field per member.
    """

    def __init__(
        self, fields: Mapping[str, Field], files: Mapping[str, str], sample: Iterable[Mapping[str, Any]]
    ) -> None:
        structs = _binary_structs([name for name, field in fields.items() if field.kind == "json"], sample)
        self._steps: list[tuple[str, str, Convert]] = []
        for name, field in fields.items():
            if name in files:
                self._steps.append((name, name, partial(_file, name, files[name])))
                members = ["path"] if field.kind == "json" else []
            elif not (members := structs.get(name, [])):
                self._steps.append((name, name, _json if field.kind == "json" else _plain))
            for member in members:
                if (new := f"{name}.{member}") in fields:
                    raise ValueError(f"a member of {name!r} and a field are both {new!r}; leave one out with --field")
                self._steps.append((new, name, partial(_member, member)))

    def __call__(self, found: Mapping[str, Any]) -> dict[str, Any]:
        return {new: None if found.get(old) is None else step(found[old]) for new, old, step in self._steps}


def _binary_structs(names: list[str], sample: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    structs = {}
    for record in sample if names else ():
        for name in names:
            if isinstance(value := record.get(name), dict) and bytes in map(type, value.values()):
                structs[name] = list(value)
    return structs


def _file(name: str, codec: str, value: Any) -> AsFile:
    data = codecs.stored_bytes(value)
    if data is None:
        raise ValueError(f"field {name!r} has the path of a file but not its bytes; leave it out with --field")
    return AsFile(data, codec)


def _json(value: Any) -> AsJson:
    """A field that is JSON anywhere is JSON throughout."""
    return AsJson(_plain(value))


def _member(name: str, struct: Mapping[str, Any]) -> Any:
    return _plain(struct.get(name))


def _plain(value: Any) -> Any:
    """Dates, times, decimals and UUIDs as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, Decimal | UUID | datetime.timedelta) else value
