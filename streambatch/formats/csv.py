"""CSV and TSV files. Every cell is read as text, and a column has numbers or bools only if all of its cells are such.

The scan finds the rows and checks them itself, since pyarrow tells neither where a row ends nor which line is bad.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streambatch.core.arguments import listed
from streambatch.core.columns import ABSENT, Objects, Table, join_tables, take
from streambatch.core.errors import DataError
from streambatch.core.schema import EXACT, TEXT, Field
from streambatch.formats.arrow_columns import plain_array, to_column
from streambatch.formats.base import FetchedBlock, FetchedBlocks, Shard
from streambatch.formats.compression import Bytes
from streambatch.formats.csv_header import UNNAMED, Header, read_header
from streambatch.formats.decoding import Decoding
from streambatch.formats.lines import MAX_LINE, BadLine, check_text, cut_text, whole_lines
from streambatch.formats.recognize import extension, head_of
from streambatch.formats.streams import ByteFormat, Cut, Lookahead, changed, cuts_of
from streambatch.storage import Location

_HEAD = 1 << 18
_END = rb"(?:\r\n?|\n|\Z)"
# A zero or a plus in front is part of a code or a telephone number, which a number would lose.
_INT = r"-?(0|[1-9]\d*)"
_FLOAT = rf"({_INT}(\.\d*)?|-?\.\d+)([eE][-+]?\d+)?|(?i:-?inf|nan)"
_BOOL = "(?i:true|false)"
_WITH_COMMA = r"-?\d{1,3}([. '\x{a0}\x{202f}]?\d{3})*,\d+([eE][-+]?\d+)?|-?\d{1,3}(,\d{3})+(\.\d+)?"
_IS_UNNAMED = re.compile(UNNAMED.format(r"\d+"))


class Csv(ByteFormat):
    """A shard's notes have its header, and say whether its types came from a second scan."""

    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        first_line = re.match(rb"(?i)(sep=.\s+)?[^\r\n]*", head_of(location, size))
        header = read_header(first_line[0], ",")[0] if first_line else None
        return list(header.names) if header else []

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self._wanted = decoding.choose(fields)

    @classmethod
    def second_scan(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        """A column whose blocks differ in type, or are empty, is text throughout, and must be measured as such."""
        texts = {
            name: field
            for name, field in fields.items()
            if field.kind != "number" and not (field.dtype == "null" and _IS_UNNAMED.fullmatch(name))
        }
        return dict.fromkeys(texts, TEXT) if any(field != TEXT for field in texts.values()) else {}

    @classmethod
    def check_together(cls, shards: Sequence[Shard]) -> None:
        """Splitting a file by lines leaves its header in the first part alone."""
        headers = [[name for name in _header_of(shard).names if name] for shard in shards]
        for shard, names in zip(shards, headers, strict=True):
            if set(names).isdisjoint(headers[0]):
                raise DataError(
                    f"{shard.location} starts with {listed([name[:40] for name in names], 5)}, none of which is a "
                    f"column of {shards[0].location}; give every part a header, or open other tables separately"
                )

    @classmethod
    def stands_alone(cls, shard: Shard) -> bool:
        return not (shard.notes and json.loads(shard.notes)["second_scan"])

    @classmethod
    def delivered(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        """A column without a name is no field if it is empty, or has the row numbers that pandas saves."""
        return {
            name: field
            for name, field in fields.items()
            if not (_IS_UNNAMED.fullmatch(name) and (field.kind == "json" or field.dtype == "int64"))
        }

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        scan = _Scan(ahead, block_size, {name for name, field in self.fields.items() if field.kind == "text"})
        yield from cut_text(ahead, scan.step)
        scan.check_commas()
        if scan.header:
            ahead.shard.notes[:] = json.dumps({"header": scan.header, "second_scan": bool(self.fields)}).encode()

    def parse(self, fetched: FetchedBlocks) -> Table:
        return join_tables([self._parse(one) for one in fetched])

    def _parse(self, one: FetchedBlock) -> Table:
        cells, count = _cells(one.data, _header_of(one.shard))
        if count != one.block.records:
            raise changed(one.shard, one.block.offset)
        table: Table = {}
        for name in cells if self._wanted is None else self._wanted:
            field = self.fields.get(name, TEXT)
            if name not in cells:
                table[name] = Objects.of([ABSENT] * count)
            elif field.kind == "number":
                table[name] = to_column(_cast(cells[name], field), field)
            else:
                table[name] = to_column(cells[name], TEXT)
        return table


class _Scan:
    """Cuts one file into blocks. The columns in `texts` are known to be text."""

    def __init__(self, ahead: Lookahead, block_size: int, texts: set[str]) -> None:
        self._ahead, self._block_size, self._texts = ahead, block_size, texts
        self.header: Header | None = None
        self._with_commas: dict[str, str] = {}
        self._with_words: set[str] = set()

    def step(self) -> list[Cut]:
        if self.header is None:
            head = whole_lines(self._ahead, _HEAD)
            check_text(head)
            usual = "\t" if extension(self._ahead.shard.location.name) == "tsv" else ","
            self.header, size = read_header(head.tobytes(), usual)
            return [Cut(size, 0, {})]
        starts, ends, size = self._rows(self.header)
        raw = self._ahead.peek(size)
        check_text(raw)
        if not len(starts):
            return [Cut(size, 0, {})]
        cells, count = _cells(raw, self.header)
        if count != len(starts):
            raise BadLine(0, "the rows from here on are not well-formed; check their quotes")
        if (row := _repeated_header(cells)) is not None:
            raise BadLine(starts.item(row), "the header comes again, as in files that were joined; delete this line")
        table = {name: to_column(self._typed(name, column), None) for name, column in cells.items()}
        return cuts_of(self._ahead, starts, ends - starts, size, lambda rows: take(table, rows))

    def _rows(self, header: Header) -> tuple[Any, Any, int]:
        """Where the rows that are not blank start and end in the next block, and the size of that block."""
        pattern, size = _row_pattern(header), self._block_size
        while True:
            text = self._ahead.peek(size + 1).tobytes()
            is_last, spans, position = len(text) <= size, [], 0
            while position < len(text) and (row := pattern.match(text, position)):
                if row.end() == len(text) and not is_last:
                    break
                if row.lastindex:
                    spans.append(row.span())
                position = row.end()
            if position:
                starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
                return starts, ends, position
            if fault := _fault(text, header, is_last or size >= MAX_LINE):
                check_text(whole_lines(self._ahead, 1))
                raise BadLine(0, fault)
            size = min(4 * size, MAX_LINE)

    def _typed(self, name: str, cells: Any) -> Any:
        """The cells as the narrowest type that loses nothing."""
        if name in self._with_words:
            return cells
        values = _filled(cells)
        if typed := None if name in self._texts else _as_numbers(values):
            return typed
        if not _all_match(values, f"{_WITH_COMMA}|{_FLOAT}"):
            self._with_words.add(name)
        elif len(examples := values.filter(pc.match_substring(values, ","))):
            self._with_commas.setdefault(name, examples[0].as_py())
        return cells

    def check_commas(self) -> None:
        for name, example in self._with_commas.items():
            if name not in self._with_words:
                assert self.header is not None
                raise DataError(
                    f"{self._ahead.shard.location} has numbers such as {example!r} in the column {name!r}, where the "
                    "comma could mark decimals, thousands or a list; save them with decimal points and no commas, or "
                    f"pass Records what pandas.read_csv(path, sep={self.header.delimiter!r}, decimal=',') gives"
                )


def _header_of(shard: Shard) -> Header:
    return Header(*json.loads(shard.notes)["header"])


def _row_pattern(header: Header) -> re.Pattern[bytes]:
    """Matches a blank row, or in its group a row with the header's cells."""
    delimiter, cell = re.escape(header.delimiter).encode(), header.cell_pattern()
    space = rb'(?:"[ \t]*+"|[%s]*+)' % b" \t\x1a".replace(header.delimiter.encode(), b"")
    blank = rb"%s(?:%s%s)*+" % (space, delimiter, space) if len(header.names) > 1 else b""
    cells = delimiter.join(cell if name else space for name in header.names)
    return re.compile(rb"%s%s|(%s)%s" % (blank, _END, cells, _END))


def _fault(text: bytes, header: Header, is_all: bool) -> str | None:
    """What is wrong with the row that starts a text. None if it may only be longer than the text."""
    cell, delimiter = re.compile(header.cell_pattern()), header.delimiter.encode()
    count, position = 1, 0
    while (found := cell.match(text, position)) and text.startswith(delimiter, found.end()):
        count, position = count + 1, found.end() + 1
    if not is_all and (found is None or found.end() >= len(text) - 2):
        return None
    shown = repr(text[:40].splitlines()[0].decode(errors="replace"))
    if found is None or text[found.end() : found.end() + 1] not in b"\r\n":
        return (
            f"in {shown}, a cell starts with a quote but does not end with one; double the quotes inside such a cell, "
            "or if quotes are plain text in this file, pass Records what pandas.read_csv(path, quoting=3, "
            f"sep={header.delimiter!r}) gives"
        )
    if found.end() > MAX_LINE - 2:
        return f"the row is longer than the limit of {MAX_LINE:,} bytes; store smaller records"
    if count == len(header.names):
        return f"{shown} has a value in a column that has no name; name it in the header"
    return (
        f"{shown} has {count} cells, but the first row has {len(header.names)}; delete any title, comment or total "
        f"around the table, put cells that hold {header.delimiter!r} in quotes, and write numbers with decimal points"
    )


def _cells(raw: Bytes, header: Header) -> tuple[dict[str, Any], int]:
    """The named columns of checked rows, as text and without the blank rows, and the number of rows."""
    numbers = [str(number) for number in range(len(header.names))]
    text = raw.tobytes()
    if header.is_spaced:
        text = re.sub(header.cell_pattern(), lambda cell: cell[0].lstrip(b" "), text)
    rows = pyarrow.csv.read_csv(
        # pyarrow would drop a byte order mark from the first cell of a block.
        pa.BufferReader(b"\n" + text),
        pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(raw) + 2),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=lambda row: "skip"
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string()), check_utf8=False),
    )
    if len(numbers) > 1:
        filled = None
        for column in rows.columns:
            more = pc.match_substring_regex(column, r"[^ \t\x1a]")
            filled = more if filled is None else pc.or_(filled, more)
            if pc.all(filled).as_py():
                break
        else:
            rows = rows.filter(filled)
    return {name: plain_array(column) for name, column in zip(header.names, rows.columns, strict=True) if name}, len(
        rows
    )


def _repeated_header(cells: Mapping[str, Any]) -> int | None:
    names = [name for name in cells if not _IS_UNNAMED.fullmatch(name)]
    same = None
    for name in names if len(names) > 1 else ():
        equal = pc.equal(pc.utf8_trim(cells[name], " \ufeff"), name)
        same = equal if same is None else pc.and_(same, equal)
        if not pc.any(same).as_py():
            return None
    return same and pc.index(same, True).as_py()


def _filled(cells: Any) -> Any:
    """Cells without the spaces around them, and null where nothing is left."""
    values = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.equal(values, ""), None, values)


def _cast(cells: Any, field: Field) -> Any:
    return (_filled(cells) if field.optional else pc.ascii_trim_whitespace(cells)).cast(field.dtype)


def _all_match(values: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, f"^({pattern})$"), min_count=0).as_py())


def _as_numbers(values: Any) -> Any:
    """The values as ints, floats or bools, or None if they are text or would not survive as numbers."""
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if _all_match(values, _BOOL):
        return values.cast(pa.bool_())
    if _all_match(values, _INT):
        try:
            return values.cast(pa.int64())
        except pa.ArrowInvalid:
            return None
    if not _all_match(values, _FLOAT):
        return None
    floats = values.cast(pa.float64())
    too_large = pc.and_(pc.match_substring_regex(values, f"^{_INT}$"), pc.greater_equal(pc.abs(floats), float(EXACT)))
    overflows = pc.and_(pc.match_substring_regex(values, r"\d"), pc.is_inf(floats))
    return None if pc.any(pc.or_(too_large, overflows)).as_py() else floats
