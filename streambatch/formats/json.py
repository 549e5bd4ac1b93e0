"""JSON objects, either one on each line or as the items of one array."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streambatch.core.columns import WHOLE, Array, Arrays, Encoded, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.core.values import MAX_NESTING
from streambatch.formats.base import FetchedBlocks
from streambatch.formats.compression import Bytes
from streambatch.formats.decoding import Decoding
from streambatch.formats.lines import MAX_LINE, BadLine, Lines, check_text, cut_text, find_lines
from streambatch.formats.recognize import extension, head_of
from streambatch.formats.streams import Cut, Lookahead, check_counts, cuts_of
from streambatch.storage import Location

_ARRAY_START = re.compile(rb"(?:%s)?\s*\[\s*" % codecs.BOM_UTF8)
_ARRAY_END = re.compile(rb"\s*\][\s\x1a]*")
_COMMA = re.compile(rb"\s*,\s*")
_HEAD = 1 << 16
_MANY_ROWS = 32
_QUOTE, _OPEN, _CLOSE = b'"{}'
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_NESTING} levels; flatten it or remove the record"
_NO_OBJECT = 'is not a JSON object, so its fields have no names; write it as {"name": value}'


class Json(Lines):
    """The shard's notes say that it is an array. Its blocks then start at an object and stop at the next one."""

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._decode = _JsonDecoder(fields, decoding)

    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        text = head_of(location, size).decode(errors="replace")
        return list(json.JSONDecoder().raw_decode(text, text.index("{"))[0])

    def table(self, lines: Arrays) -> Table:
        return {WHOLE: Encoded(lines, self._decode)}

    def check(self, lines: Arrays) -> None:
        _check_objects(lines, "each line must hold one whole JSON object, or the file one array of objects")

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        start = _ARRAY_START.match(ahead.peek(_HEAD).tobytes())
        if start is None:
            for cut in super().cut(ahead, block_size):
                if not ahead.offset and cut.records == 1 and extension(ahead.shard.location.name) == "json":
                    _refuse_whole_table(ahead, cut.size)
                yield cut
            return
        ahead.shard.notes[:] = b"array"

        def step() -> list[Cut]:
            return self._next_items(ahead, block_size) if ahead.offset else [Cut(start.end(), 0, {})]

        if len(ahead.peek(start.end() + 1)) == start.end():
            raise DataError(f"{ahead.shard.location} is cut short after its first bracket; restore it")
        yield from cut_text(ahead, step)

    def parse(self, fetched: FetchedBlocks) -> Table:
        if not any(shard.notes for shard in fetched.shards.values()):
            return super().parse(fetched)
        objects = _find_objects(fetched.data)
        check_counts(objects.starts, fetched)
        return self.table(objects)

    def _next_items(self, ahead: Lookahead, size: int) -> list[Cut]:
        """The items that are followed by another within about `size` bytes, or all that are left."""
        while True:
            raw = ahead.peek(size + 1)
            objects, is_last = _find_objects(raw), len(raw) <= size
            text = raw.tobytes()
            if not text.startswith(b"{") and not (is_last and _ARRAY_END.fullmatch(text)):
                raise BadLine(0, f"{_quoted(text)} {_NO_OBJECT}")
            if is_last or len(objects) > 1:
                break
            if size >= 2 * MAX_LINE:
                raise BadLine(0, f"an item does not end within the limit of {MAX_LINE:,} bytes; check its quotes")
            size = min(4 * size, 2 * MAX_LINE)
        stops = objects.starts + objects.sizes()
        end = len(raw) if is_last else objects.starts.item(-1)
        items = objects if is_last else objects.take(slice(-1))
        check_text(raw[:end])
        _check_objects(items, "correct it there")
        for stop, start in zip(stops.tolist(), objects.starts[1:].tolist(), strict=False):
            if not _COMMA.fullmatch(text, stop, start):
                raise _no_item(text, stop)
        if is_last and not _ARRAY_END.fullmatch(text, stop := int(stops.max(initial=0))):
            raise _no_item(text, stop)
        return cuts_of(ahead, items.starts, items.sizes(), end, lambda rows: self.table(items.take(rows)))


class _JsonDecoder:
    """Turns a line into a record with the fields that were asked for, in the schema's order and dtypes."""

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        self._names = decoding.choose(fields)
        chosen = {name: field for name, field in fields.items() if name in (self._names or ())}
        self._arrays = {name: field for name, field in chosen.items() if field.kind == "array"}
        self._floats = [name for name, field in chosen.items() if (field.kind, field.dtype) == ("number", "float64")]

    def __call__(self, line: bytes) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(line.decode())
        if self._names is not None and self._names != list(record):
            record = {name: record[name] for name in self._names if name in record}
        for name, field in self._arrays.items():
            if record.get(name) is not None:
                record[name] = _array(record[name], field)
        for name in self._floats:
            if record.get(name) is not None:
                record[name] = float(record[name])
        return record


def _refuse_whole_table(ahead: Lookahead, size: int) -> None:
    """A file that is one object may be one record, but not if that object holds the rows of a table."""
    lines = find_lines(ahead.peek(size + _HEAD), [])
    if len(lines) > 1:
        return
    document = json.loads(lines.data[lines.starts.item() :][: lines.sizes().item()].tobytes())
    rows = document.get("data")
    if isinstance(rows, list) and ("columns" in document or (rows and isinstance(rows[0], dict))):
        cause = 'with its records under "data"'
    elif _is_keyed_by_row(document):
        cause = "of columns or rows by name, as pandas' to_json() writes by default"
    else:
        return
    raise DataError(
        f"{ahead.shard.location} is one JSON object {cause}; save the records as one array or one on each line, in "
        'pandas with to_json(path, orient="records"). If it really is a single record, put [ and ] around it'
    )


def _is_keyed_by_row(document: dict[str, Any]) -> bool:
    """Whether it holds only objects with the same keys, and those keys or its own are numbers or very many."""
    first = next(iter(document.values()), None)
    if not first or not all(isinstance(one, dict) and one.keys() == first.keys() for one in document.values()):
        return False
    return any(len(keys) >= _MANY_ROWS or all(map(str.isdigit, keys)) for keys in (first, document))


def _array(values: list[Any], field: Field) -> Array:
    if not values and field.shape:
        return np.empty([0, *(size or 0 for size in field.shape[1:])], field.dtype)
    return np.array(values, field.dtype)


def _find_objects(raw: Bytes) -> Arrays:
    """The outermost objects that end within some JSON, which must not start inside an object or a string."""
    if b"\\" in (text := raw.tobytes()):
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    unescaped = np.frombuffer(text, np.uint8)
    places = np.flatnonzero((unescaped == _QUOTE) | (unescaped == _OPEN) | (unescaped == _CLOSE))
    is_quote = unescaped[places] == _QUOTE
    braces = places[~is_quote & ~np.logical_xor.accumulate(is_quote)]
    opens = unescaped[braces] == _OPEN
    depths = np.where(opens, 1, -1).cumsum()
    ends = braces[~opens & (depths == 0)] + 1
    starts = braces[opens & (depths == 1)][: len(ends)]
    return Arrays(raw, starts, (ends - starts)[:, None])


def _no_item(text: bytes, position: int) -> BadLine:
    """The error for whatever follows an item of the array in the place of a comma and another object."""
    if comma := _COMMA.match(text, position):
        position = comma.end()
    rest = text[position:].lstrip()
    position = len(text) - len(rest)
    if rest.startswith(b"]") and not comma:
        return BadLine(position, "more follows the end of the JSON array; save one array, or one object on each line")
    if not rest or (comma and rest.startswith(b"{")) or not position:
        return BadLine(position, "the JSON array is cut short, or a quote or brace is not closed; restore the file")
    if comma and not rest.startswith(b"]"):
        return BadLine(position, f"{_quoted(rest)} {_NO_OBJECT}")
    return BadLine(position, f"a comma is {'left over' if comma else 'missing'} before {_quoted(rest)}; correct it")


def _quoted(text: bytes) -> str:
    return repr(text[:40].decode(errors="replace"))


class _Repeating(dict[str, Any]):
    """An object that gives several values for `key`."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs) and (keys := [key for key, value in pairs if repr(value) != repr(record[key])]):
        record = _Repeating(record)
        record.key = keys[0]
    return record


_STRICT = json.JSONDecoder(object_pairs_hook=_object)


def _check_objects(objects: Arrays, remedy: str) -> None:
    data = objects.data.data
    for start, size in zip(objects.starts.tolist(), objects.sizes().tolist(), strict=True):
        text = str(data[start : start + size], "utf-8")
        try:
            value = _STRICT.decode(text)
        except RecursionError:
            raise BadLine(start, _TOO_DEEP) from None
        except json.JSONDecodeError as error:
            cause = f"{text[:40]!r} is not valid JSON ({error.msg}: column {error.colno}); {remedy}"
            raise BadLine(start + len(text[: error.pos].encode()), cause) from None
        except ValueError as error:
            raise BadLine(start, f"{text[:40]!r} is not valid JSON ({error}); {remedy}") from None
        if not isinstance(value, dict):
            raise BadLine(start, f"{text[:40]!r} {_NO_OBJECT}")
        if isinstance(value, _Repeating):
            raise BadLine(start, f"the field {value.key!r} comes twice, with different values; remove or rename one")
        if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(value):
            raise BadLine(start, _TOO_DEEP)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in groups for child in children if isinstance(child, dict | list)]
    return bool(level)
