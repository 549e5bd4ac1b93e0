"""Turning a record into tar members, after checking it against the records before it."""

import re
from collections.abc import Collection, Mapping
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

_Written = tuple[bytes, Field, Field | None]
"""What goes between a key and a field's extension, the field of all its values so far, and that of the last one."""

_FILE, _PAX, _PAX_NAME = b"0", b"x", b"PaxHeader".ljust(100, b"\0")
_PADDING = [bytes(-size % 512) for size in range(512)]
_OWNER, _TIME, _USTAR = b"0000444\0" + b"0000000\0" * 2, b"00000000000\0", bytes(100) + b"ustar\x0000"
_FIXED_SUM = sum(_USTAR + b" " * 8)
_BAD_KEY = re.compile(r"\0|^/|(^|/)\.\./|^__[^/]*__/|(^|/|\.[^/]*)\Z")


class RecordEncoder:
    """Holds what the records so far have in common. A record that is refused changes nothing."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._paths = paths_of(fields)
        self._fields: dict[str, _Written] = {
            name: (f".{name}.".encode(), _unshaped(field), None) for name, field in fields.items()
        }

    def encode(self, key: bytes, record: Mapping[str, Any]) -> tuple[bytes, Classified, int]:
        """The record's bytes in a tar, its values for the `Measurer`, and its checksum for `repeats`."""
        fields = self._fields
        record, paths = flatten(record, self._paths)
        has_key = KEY in record
        if not fields:
            fields = {name: (f".{name}.".encode(), schema.NULL, None) for name in _checked_names(record)}
        elif len(record) - has_key != len(fields):
            raise _other_fields(record, fields)
        elif paths != self._paths and record.keys() >= fields.keys():
            moved = [name for name in fields if paths.get(name) != self._paths.get(name)]
            raise ValueError(f"it does not nest {listed(moved)} as earlier records do; give all records one structure")
        parts: list[bytes] = []
        classified: Classified = []
        changes = {}
        checksum = key_checksum(key) if has_key else NUMBERED
        for name, (suffix, earlier, last) in fields.items():
            if name not in record:
                raise _other_fields(record, fields)
            try:
                extension, payload, value, field = encode(record[name], earlier)
                if paths and name in paths:
                    field = _with_path(field, paths[name])
                if field is not last:
                    changes[name] = suffix, _agreed(earlier, field), field
            except (TypeError, ValueError) as error:
                raise type(error)(f"field {name!r} {error}") from None
            parts += _member(key + suffix + extension, payload)
            classified.append((name, value, field))
            checksum = with_value(payload, checksum)
        data = b"".join(parts)
        if len(data) > MAX_BLOCK:
            raise ValueError(f"it has {len(data):,} bytes, above the limit of {MAX_BLOCK:,}; split it into several")
        if changes:
            self._fields.update(changes)
            self._paths = paths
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


def _other_fields(record: Mapping[str, Any], fields: Collection[str]) -> ValueError:
    extra = [name for name in record if name not in fields and name != KEY]
    missing = [name for name in fields if name not in record]
    problems = [f"{words} {listed(names)}" for words, names in (("has", extra), ("lacks", missing)) if names]
    return ValueError(
        f"it {' and '.join(problems)}, but earlier records have the fields {listed(fields)}; "
        "give every record the same fields, with None where there is no value"
    )


def _checked_names(record: Mapping[str, Any]) -> list[str]:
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
    return names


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


def _member(name: bytes, payload: bytes) -> tuple[bytes, ...]:
    """The pieces of a tar member: its header, payload and padding. Most of a header is like earlier ones."""
    if len(name) > 100:
        short = name.decode().encode("ascii", "replace")[-100:].replace(b"/", b"_")
        return *_pax_member(name), *_member(short, payload)
    middle, others, padding = _for_size(len(payload))
    # The low half of an Adler-32 is the sum of the bytes, which tar wants, and it is much quicker than `sum`.
    return name.ljust(100, b"\0"), middle, _header_end(adler32(name, others) & 0xFFFF), payload, padding


@lru_cache(8192)
def _for_size(size: int) -> tuple[bytes, int, bytes]:
    """What lies between a header's name and its checksum, the sum of all but its name and kind, and the padding."""
    middle = _OWNER + b"%011o\0" % size + _TIME
    return middle, adler32(middle, _FIXED_SUM) & 0xFFFF, _PADDING[size % 512]


@lru_cache(2048)
def _header_end(checksum: int, kind: bytes = _FILE) -> bytes:
    return (b"%06o\0 " % (checksum + kind[0]) + kind + _USTAR).ljust(364, b"\0")


def _pax_member(name: bytes) -> tuple[bytes, ...]:
    line = b" path=" + name + b"\n"
    size = len(line) + len(str(len(line) + len(str(len(line)))))  # the line starts with its own length
    middle, others, padding = _for_size(size)
    return _PAX_NAME, middle, _header_end(sum(_PAX_NAME) + others, _PAX), b"%d" % size + line, padding
