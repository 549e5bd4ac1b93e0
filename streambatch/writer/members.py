"""Turning a record into tar members, after checking it against the records before it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any
from zlib import adler32

from streambatch.core import schema
from streambatch.core.arguments import listed
from streambatch.core.columns import KEY, WHOLE
from streambatch.core.paths import flatten, paths_of
from streambatch.core.schema import Field, FieldPath
from streambatch.formats.base import MAX_BLOCK
from streambatch.index.merge import check_field_count
from streambatch.writer.repeats import NUMBERED, key_checksum, with_value
from streambatch.writer.values import encode, utf8

MAX_NAME = 1024
"""The most bytes in a key or in a field's name."""

Classified = list[tuple[str, Any, Field]]
"""A record as the name, value and provisional field of each member."""

_PADDING = [bytes(-size % 512) for size in range(512)]
_OWNER, _TIME, _USTAR = b"0000444\0" + b"0000000\0" * 2, b"00000000000\0", bytes(100) + b"ustar\x0000"
_FIXED_SUM = sum(_USTAR + b" " * 8)
_BAD_KEY = re.compile(r"\0|^/|(^|/)\.\./|^__[^/]*__/|(^|/|\.[^/]*)\Z")


class RecordEncoder:
    """Holds what the records so far have in common. A record that is refused changes nothing."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = {name: _unshaped(field) for name, field in fields.items()}
        self._paths = paths_of(fields)
        self._last: dict[str, Field] = {}
        self._suffixes = {name: f".{name}.".encode() for name in fields}

    def encode(self, key: bytes, record: Mapping[str, Any]) -> tuple[bytes, Classified, int]:
        """The record's bytes in a tar, its values for the `Measurer`, and its checksum for `repeats`."""
        fields, suffixes = self._fields, self._suffixes
        record, paths = flatten(record, self._paths)
        if not fields:
            suffixes = _suffixes(record)
            fields = dict.fromkeys(suffixes, schema.NULL)
        elif len(record) - (KEY in record) != len(fields):
            raise _other_fields(record, fields)
        elif paths != self._paths and record.keys() >= fields.keys():
            moved = [name for name in fields if paths.get(name) != self._paths.get(name)]
            raise ValueError(f"it does not nest {listed(moved)} as earlier records do; give all records one structure")
        parts: list[bytes] = []
        classified: Classified = []
        changes = {}
        checksum = key_checksum(key) if KEY in record else NUMBERED
        for name, earlier in fields.items():
            if name not in record:
                raise _other_fields(record, fields)
            try:
                extension, payload, value, field = encode(record[name], earlier)
                if name in paths:
                    field = _with_path(field, paths[name])
                if field is not self._last.get(name):
                    changes[name] = field, _agreed(earlier, field)
            except (TypeError, ValueError) as error:
                raise type(error)(f"field {name!r} {error}") from None
            size = len(payload)
            parts += _header(key + suffixes[name] + extension, size), payload, _PADDING[size & 511]
            classified.append((name, value, field))
            checksum = with_value(payload, checksum)
        data = b"".join(parts)
        if len(data) > MAX_BLOCK:
            raise ValueError(f"it has {len(data):,} bytes, above the limit of {MAX_BLOCK:,}; split it into several")
        if changes:
            self._suffixes, self._paths = suffixes, paths
            for name, change in changes.items():
                self._last[name], self._fields[name] = change
        return data, classified, checksum


@lru_cache(8192)
def _with_path(field: Field, path: FieldPath) -> Field:
    return replace(field, path=path)


def _unshaped(field: Field) -> Field:
    shape = field.shape if field.dtype == "empty" else field.shape and (None,) * len(field.shape)
    return replace(field, shape=shape)


def _agreed(earlier: Field, field: Field) -> Field:
    if agreed := schema.agree(earlier, field):
        return agreed
    found, expected = (schema.describe(replace(_unshaped(one), optional=False)) for one in (field, earlier))
    remedy = "convert it, since a field has one kind, dtype and number of dimensions"
    if {earlier.dtype, field.dtype} == {"bigint", "float64"}:
        remedy = "a float cannot hold an int above 2**53 exactly, so write only ints or only floats"
    elif {earlier.kind, field.kind} == {"json", "array"}:
        remedy = 'only rectangular lists of numbers become arrays, so to store any list write {"items": the_list}'
    raise ValueError(f"is {found}, but earlier records have {expected}; {remedy}")


def _other_fields(record: Mapping[str, Any], fields: Mapping[str, Field]) -> ValueError:
    extra = [name for name in record if name not in fields and name != KEY]
    missing = [name for name in fields if name not in record]
    problems = [f"{words} {listed(names)}" for words, names in (("has", extra), ("lacks", missing)) if names]
    return ValueError(
        f"it {' and '.join(problems)}, but earlier records have the fields {listed(fields)}; "
        "give every record the same fields, with None where there is no value"
    )


def _suffixes(record: Mapping[str, Any]) -> dict[str, bytes]:
    """Check the first record's field names, and return what goes between the key and the extension."""
    names = [name for name in record if name != KEY]
    if not names:
        raise ValueError("it has no fields; give it at least one")
    check_field_count(len(names))
    folded: dict[str, str] = {}
    for name in names:
        _name_bytes("the field name", name)
        if not name or "/" in name or "\0" in name or name == WHOLE:
            raise ValueError(f"the field name {name!r} is empty, reserved, or has a slash or a NUL; rename the field")
        if folded.setdefault(name.lower(), name) != name:
            raise ValueError(
                f"the fields {folded[name.lower()]!r} and {name!r} differ only in case, which webdataset ignores; "
                "rename one"
            )
    return {name: f".{name}.".encode() for name in names}


def checked_key(key: Any) -> bytes:
    data = _name_bytes("the key", key)
    if not key.isalnum() and _BAD_KEY.search(key):
        raise ValueError(
            f"the key {key!r} cannot name tar members: it must be a relative path without '..', NUL or a first folder "
            "like '__x__', whose last part is not empty and has no dot; change it, or store it in a field"
        )
    return data


def _name_bytes(what: str, name: Any) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"{what} {name!r} is not text; convert it with str()")
    try:
        data = utf8(name)
    except ValueError as error:
        raise ValueError(f"{what} {error}") from None
    if len(data) > MAX_NAME:
        raise ValueError(f"{what} {name[:40]!r}... has {len(data):,} bytes, above the limit of {MAX_NAME}; shorten it")
    return data


def _header(name: bytes, size: int, kind: bytes = b"0") -> bytes:
    if len(name) > 100:
        return _pax_header(name) + _header(name.decode().encode("ascii", "replace")[-100:].replace(b"/", b"_"), size)
    middle, others = _header_middle(size, kind)
    # The low half of an Adler-32 is the sum of the bytes, which tar wants, and it is much quicker than `sum`.
    return name.ljust(100, b"\0") + middle + _header_end(adler32(name, others) & 0xFFFF, kind)


@lru_cache(8192)
def _header_middle(size: int, kind: bytes) -> tuple[bytes, int]:
    """What lies between a header's name and its checksum, and the checksum of all but the name."""
    middle = _OWNER + b"%011o\0" % size + _TIME
    return middle, adler32(middle + kind, _FIXED_SUM) & 0xFFFF


@lru_cache(2048)
def _header_end(checksum: int, kind: bytes) -> bytes:
    return (b"%06o\0 " % checksum + kind + _USTAR).ljust(364, b"\0")


def _pax_header(name: bytes) -> bytes:
    line = b" path=" + name + b"\n"
    size = len(line) + len(str(len(line) + len(str(len(line)))))  # the line starts with its own length
    return _header(b"PaxHeader", size, b"x") + b"%d" % size + line + _PADDING[size & 511]
