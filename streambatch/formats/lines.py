"""Plain text, and the base of other formats with a record on each line that is not blank.

Lines end as they do in Python's text files, at LF, CRLF or CR. A byte order mark may start any line, as it does
after `cat`.
"""

import codecs
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from streambatch.core.columns import Array, Arrays, Encoded, Ints, Table
from streambatch.core.errors import DataError
from streambatch.formats.base import FetchedBlocks
from streambatch.formats.compression import Bytes
from streambatch.formats.streams import ByteFormat, Cut, Lookahead, check_counts, cuts_of

MAX_LINE = 256 << 20

_LF, _CR, _SPACE = b"\n\r "
_BOM = np.frombuffer(codecs.BOM_UTF8, np.uint8)
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class BadLine(Exception):
    """The cause and the remedy, and how far ahead of the scan the fault lies."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


class Lines(ByteFormat):
    """The base of formats with a record on each line."""

    @abstractmethod
    def table(self, lines: Arrays) -> Table:
        """Turn lines of UTF-8, without their endings, into a table with a row for each."""

    def check(self, lines: Arrays) -> None:
        """Raise `BadLine` for a line that a scan should refuse."""

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        return cut_text(ahead, lambda: self._next_lines(ahead, block_size))

    def _next_lines(self, ahead: Lookahead, block_size: int) -> list[Cut]:
        raw = whole_lines(ahead, block_size)
        check_text(raw)
        lines = find_lines(raw, [])
        self.check(lines)
        return cuts_of(ahead, lines.starts, lines.sizes(), len(raw), lambda rows: self.table(lines.take(rows)))

    def parse(self, fetched: FetchedBlocks) -> Table:
        lines = find_lines(fetched.data, fetched.edges[:-1].tolist())
        check_counts(lines.starts, fetched)
        return self.table(lines)


class TextLines(Lines):
    def table(self, lines: Arrays) -> Table:
        return {"text": Encoded(lines, bytes.decode)}


def cut_text(ahead: Lookahead, step: Callable[[], list[Cut]]) -> Iterator[Cut]:
    """Go through a text by steps that each cut off some of it, and name the line for a `BadLine` that one raises."""
    number = 1
    while len(ahead.peek(1)):
        try:
            cuts = step()
        except BadLine as error:
            number += count_lines(ahead.peek(error.position))
            raise DataError(f"{ahead.shard.location}, line {number:,}: {error}") from None
        number += count_lines(ahead.peek(sum(cut.size for cut in cuts)))
        yield from cuts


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


def whole_lines(ahead: Lookahead, block_size: int) -> Bytes:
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
            raise BadLine(0, _not_text(text))
        if size >= MAX_LINE:
            raise BadLine(0, f"the line is longer than the limit of {MAX_LINE:,} bytes; put one record on each line")
        size = min(4 * size, MAX_LINE)


def count_lines(raw: Bytes) -> int:
    text = raw.tobytes()
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def check_text(raw: Bytes) -> None:
    text = raw.tobytes()
    if text.startswith(_WIDE_BOMS) or b"\0" in text:
        raise BadLine(0 if text.startswith(_WIDE_BOMS) else text.index(b"\0"), _not_text(text))
    try:
        text.decode()
    except UnicodeDecodeError as error:
        cause = f"the byte {text[error.start]:#04x} is not valid UTF-8; save the file as UTF-8, for example with iconv"
        raise BadLine(error.start, cause) from None


def _not_text(text: bytes) -> str:
    if text.startswith(_WIDE_BOMS):
        return "the file is UTF-16 or UTF-32; save it as UTF-8, for example with iconv"
    return "there is a NUL byte, so the file is UTF-16, damaged or not text; save it as UTF-8, or leave it out"
