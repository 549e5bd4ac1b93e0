"""JSON Lines and plain text: a record per line that is not blank.

Lines end as they do in Python's text files, at LF, CRLF or CR. A byte order mark may start any line, as it does
after `cat`.
"""

import codecs
import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.core.columns import WHOLE, Array, Arrays, Encoded, Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import LARGE_RECORD, FetchedBlocks
from streambatch.formats.compression import Bytes
from streambatch.formats.decoding import Decoding
from streambatch.formats.streams import ByteFormat, Cut, Lookahead, check_counts

MAX_LINE = 256 << 20
MAX_DEPTH = 100

_LF, _CR, _SPACE = b"\n\r "
_BOM = np.frombuffer(codecs.BOM_UTF8, np.uint8)
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ARRAY_REMEDY = "if the file is one JSON array, convert it to JSON Lines with jq -c '.[]'"
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels; flatten it or remove the line"


class _BadLine(Exception):
    """The cause and the remedy, and a position in the line among the bytes that are being checked."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


class Lines(ByteFormat):
    """The base of formats with a record on each line."""

    @abstractmethod
    def table(self, lines: Arrays) -> Table:
        """Turn lines of UTF-8, without their endings, into a table with a row for each."""

    def _scanned(self, lines: Arrays) -> Table:
        """Make the table of lines that are seen for the first time, and are known only to be UTF-8."""
        return self.table(lines)

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        number = 1
        while len(ahead.peek(1)):
            raw = ahead.peek(0)
            try:
                raw = _whole_lines(ahead, block_size)
                _check_text(raw)
                lines = find_lines(raw, [])
                ends = _block_ends(lines) if ahead.shard.compression is None else [len(lines)]
                cuts = list(self._cuts(lines, ends, len(raw)))
            except _BadLine as error:
                number += _count_lines(raw[: error.position])
                raise DataError(f"{ahead.shard.location}, line {number:,}: {error}") from None
            number += _count_lines(raw)
            yield from cuts

    def parse(self, fetched: FetchedBlocks) -> Table:
        lines = find_lines(fetched.data, fetched.edges[:-1].tolist())
        check_counts(lines.starts, fetched)
        return self.table(lines)

    def _cuts(self, lines: Arrays, ends: list[int], size: int) -> Iterator[Cut]:
        first = start = 0
        for end in ends:
            stop = int(lines.starts[end]) if end < len(lines) else size
            yield Cut(stop - start, end - first, self._scanned(lines.take(np.arange(first, end))))
            first, start = end, stop


class TextLines(Lines):
    def table(self, lines: Arrays) -> Table:
        return {"text": Encoded(lines, bytes.decode)}


class JsonLines(Lines):
    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._decode = _JsonDecoder(fields, decoding)

    def table(self, lines: Arrays) -> Table:
        return {WHOLE: Encoded(lines, self._decode)}

    def _scanned(self, lines: Arrays) -> Table:
        data = lines.data.data
        for start, size in zip(lines.starts.tolist(), lines.sizes().tolist(), strict=True):
            _check_json(str(data[start : start + size], "utf-8"), start)
        return self.table(lines)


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


def _array(values: list[Any], field: Field) -> Array:
    if not values and field.shape:
        return np.empty([0, *(size or 0 for size in field.shape[1:])], field.dtype)
    return np.array(values, field.dtype)


def find_lines(raw: Bytes, seams: Sequence[int]) -> Arrays:
    """The lines that are not blank, without their endings. A line also ends at each of `seams`."""
    controls = np.flatnonzero(raw <= _CR)
    breaks = controls[(raw[controls] == _LF) | (raw[controls] == _CR)]
    edges = np.array(seams, np.int64)
    starts = np.sort(np.concatenate([[0], breaks + 1, edges]), kind="stable")
    ends = np.sort(np.concatenate([breaks, edges, [len(raw)]]), kind="stable")
    starts, ends = _kept(starts, ends, starts < ends)
    marked = np.flatnonzero((raw[starts] == _BOM[0]) & (ends - starts >= len(_BOM)))
    starts[marked[(raw[starts[marked, None] + np.arange(len(_BOM))] == _BOM).all(axis=1)]] += len(_BOM)
    starts, ends = _kept(starts, ends, starts < ends)
    if (raw[starts] <= _SPACE).any():
        bounds = np.stack([starts, ends], axis=1).ravel()
        highest = np.maximum.reduceat(raw, bounds[: -1 if ends[-1] == len(raw) else None])[::2]
        starts, ends = _kept(starts, ends, highest > _SPACE)
    return Arrays(raw, starts, (ends - starts)[:, None])


def _kept(starts: Ints, ends: Ints, keep: Array) -> tuple[Ints, Ints]:
    return starts[keep], ends[keep]


def _whole_lines(ahead: Lookahead, block_size: int) -> Bytes:
    """The lines that end within `block_size` bytes, or else the one line that is longer."""
    size = block_size
    while True:
        raw = ahead.peek(size + 1)
        if len(raw) <= size:
            return raw
        text = raw.tobytes()
        if size == block_size:
            end = max(text.rfind(b"\n", 0, size), text.rfind(b"\r", 0, size))
        else:
            end = min((found for byte in (b"\n", b"\r") if (found := text.find(byte, 0, size)) >= 0), default=-1)
        if end >= 0:
            return raw[: end + 1 + text.startswith(b"\r\n", end)]
        if b"\0" in text[:size]:
            raise _BadLine(0, _not_text(text))
        if size >= MAX_LINE:
            remedy = _ARRAY_REMEDY if text.startswith(b"[") else "put one record on each line"
            raise _BadLine(0, f"the line is longer than the limit of {MAX_LINE:,} bytes; {remedy}")
        size = min(4 * size, MAX_LINE)


def _block_ends(lines: Arrays) -> list[int]:
    """The numbers of the lines before which to cut, so that each large one is alone."""
    large = np.flatnonzero(lines.sizes() >= LARGE_RECORD).tolist()
    return [*sorted({*large, *(line + 1 for line in large)} - {0, len(lines)}), len(lines)]


def _count_lines(raw: Bytes) -> int:
    text = raw.tobytes()
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _check_text(raw: Bytes) -> None:
    text = raw.tobytes()
    if text.startswith(_WIDE_BOMS) or b"\0" in text:
        raise _BadLine(0 if text.startswith(_WIDE_BOMS) else text.index(b"\0"), _not_text(text))
    try:
        text.decode()
    except UnicodeDecodeError as error:
        cause = f"the byte {text[error.start]:#04x} is not valid UTF-8; save the file as UTF-8, for example with iconv"
        raise _BadLine(error.start, cause) from None


def _not_text(text: bytes) -> str:
    if text.startswith(_WIDE_BOMS):
        return "the file is UTF-16 or UTF-32; save it as UTF-8, for example with iconv"
    return "there is a NUL byte, so the file is UTF-16, damaged or not text; save it as UTF-8, or leave it out"


def _check_json(line: str, position: int) -> None:
    try:
        value = json.loads(line)
    except RecursionError:
        raise _BadLine(position, _TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        remedy = _ARRAY_REMEDY if line.lstrip().startswith("[") else "each line must hold one whole JSON object"
        raise _BadLine(position, f"{line[:40]!r} is not valid JSON ({cause}); {remedy}") from None
    if not isinstance(value, dict):
        remedy = _ARRAY_REMEDY if isinstance(value, list) else 'write it as {"name": value}'
        raise _BadLine(position, f"{line[:40]!r} is not a JSON object, so its fields have no names; {remedy}")
    if line.count("[") + line.count("{") > MAX_DEPTH and _too_deep(value):
        raise _BadLine(position, _TOO_DEEP)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in groups for child in children if isinstance(child, dict | list)]
    return bool(level)
