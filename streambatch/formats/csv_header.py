"""The start of a CSV file: its delimiter, the names of its columns, and the doubts that those can leave."""

import codecs
import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from streambatch.core.arguments import listed
from streambatch.formats.lines import BadLine

UNNAMED = "Unnamed: {}"
"""What pandas calls a column without a name, such as the one in which it saved its own index."""

_DELIMITERS = ",;\t|"
_ROWS_FOR_DELIMITER = 20
_ROWS_FOR_HEADER = 200
_HEADER_CHARACTERS = 100_000
_STATED = re.compile(rb'"?sep=([^\w"\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_BLANK_LINES = re.compile(rb'(?:(?:[ \t,;|]|"")*(?:\r\n?|\n))*')
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_TITLE = "if that is a title or a comment above the header, delete such lines"


class Header(NamedTuple):
    """How a file's rows are laid out.

    Attributes:
        names: Has "" for a column that must be empty, as after a delimiter at the end of every line.
        is_spaced: Whether every delimiter in the header has a space after it. Spaces before a cell are then layout.
    """

    delimiter: str
    names: list[str]
    is_spaced: bool

    def cell_pattern(self) -> bytes:
        """A cell in quotes, or one that does not start with a quote."""
        cell = rb'(?:"[^"]*+(?:""[^"]*+)*+"|(?!")[^%s\r\n]*+)' % re.escape(self.delimiter).encode()
        return b" *+" + cell if self.is_spaced else cell


def read_header(head: bytes, usual: str) -> tuple[Header | None, int]:
    """The header in a file's first whole lines, if it has any, and where the rows start.

    `usual` is the delimiter that the file's name stands for.
    """
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if stated := _STATED.match(head, start):
        start = stated.end()
    start += len((_BLANK_LINES.match(head, start) or [b""])[0])
    text = head[start:].decode()
    if not text.strip():
        return None, len(head)
    delimiter = stated[1].decode("latin-1") if stated else _delimiter(text, usual, start)
    header = Header(delimiter, [], _is_spaced(text, delimiter))
    cell = header.cell_pattern()
    line = re.compile(rb"%s(?:%s%s)*+(?:\r\n?|\n|\Z)" % (cell, re.escape(delimiter).encode(), cell)).match(head, start)
    rows = _sample(text, delimiter, _ROWS_FOR_HEADER)
    if line is None or not rows:
        raise BadLine(start, "the header has a quote that is not closed, or is far too long; correct it")
    names = [name.strip() for name in rows[0]]
    if doubt := _doubt(names, rows[1:]):
        raise BadLine(start, doubt)
    leading = next(number for number, name in enumerate(names) if name)
    return header._replace(names=[*map(UNNAMED.format, range(leading)), *names[leading:]]), line.end()


def _is_spaced(text: str, delimiter: str) -> bool:
    names = next(csv.reader([re.split("[\r\n]", text[:_HEADER_CHARACTERS], maxsplit=1)[0]], delimiter=delimiter), [])
    return len(names) > 1 and all(name.startswith(" ") for name in names[1:])


def _sample(text: str, delimiter: str, count: int = _ROWS_FOR_DELIMITER) -> list[list[str]]:
    """The first rows that are not blank, as far as Python can read them. The scan itself reports any fault."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        found = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=_is_spaced(text, delimiter),
        )
        rows.extend(islice((row for row in found if "".join(row).strip()), count))
    return rows


def _delimiter(text: str, usual: str, position: int) -> str:
    """The delimiter that splits the header, and of several, the one that splits the rows in the same way."""
    widths = {delimiter: list(map(len, _sample(text, delimiter))) for delimiter in _DELIMITERS}
    splitting = [delimiter for delimiter, counts in widths.items() if counts and counts[0] > 1]
    fitting = [delimiter for delimiter in splitting if len(set(widths[delimiter])) == 1]
    if "\t" in fitting:
        return "\t"
    if len(fitting) > 1 and len(widths[fitting[0]]) > 1:
        raise BadLine(position, f"the delimiter could be any of {listed(fitting)}; add a first line such as sep=;")
    if splitting:
        return max(fitting or splitting, key=lambda delimiter: widths[delimiter][0])
    for delimiter, counts in widths.items():
        if len(counts) > 2 and len(set(counts[len(counts) // 2 :])) == 1 and counts[-1] > 1 and delimiter != usual:
            raise BadLine(
                position,
                f"{text.splitlines()[0][:40]!r} is one column, but {delimiter!r} splits the rows below into "
                f"{counts[-1]}; {_TITLE}, and if not, add the first line sep={usual}",
            )
    return usual


def _doubt(names: list[str], rows: list[list[str]]) -> str | None:
    """Why a first row may not be the header."""
    rows = [row for row in rows if len(row) == len(names)]
    leading = next(number for number, name in enumerate(names) if name)
    shown = listed([name[:40] for name in names if name], 5)
    for number in range(leading, len(names)):
        if not names[number] and any(row[number].strip() for row in rows):
            return f"column {number + 1} has values but no name in the row {shown}; {_TITLE}, and if not, name it"
    if _looks_like_data(names, rows):
        return (
            f"the first row, {shown}, could be data as well as a header; add a first line that names the columns, or "
            "if it is the header, give each column a name of one word that is neither a number nor one of its values. "
            "To leave the file as it is, pass Records what pandas.read_csv gives, with names=[...] if it has no header"
        )
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        return f"several columns are named {listed(repeated)}; give each a name of its own"
    return None


def _looks_like_data(names: list[str], rows: list[list[str]]) -> bool:
    """Numbers are names only if they are years, or count the columns as pandas does."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counting = numbers == list(map(str, range(len(numbers)))) and len(numbers) >= min(3, sum(map(bool, names)))
    # Whole numbers under 0,1,2 leave the doubt, unless pandas' index in front of them settles it.
    counting &= not names[0] or not all(cell.strip().isdigit() for row in rows for cell in row)
    years = len(numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", name) for name in numbers)
    if numbers and not (counting or years):
        return True
    rows = [row for row in rows if row != names]
    columns = [(name, [row[number].strip() for row in rows]) for number, name in enumerate(names) if name and rows]
    # A word above nothing but numbers or dates is a name, whatever the other columns look like.
    if any(not re.search(r"\d", name) and all(map(_NUMBER.match, cells)) for name, cells in columns):
        return False
    is_set_apart = any(_is_unlike_its_cells(name, cells) for name, cells in columns)
    for name, cells in columns:
        # A label comes again. So may a name, once and by chance, as "word" does in a list of words.
        by_chance = 1 if is_set_apart and not _are_labels(cells) else 0
        if name not in numbers and cells.count(name) > by_chance:
            return True
    # Free text mixes words, phrases and sentences, so a tenth of the cells is enough to be like them.
    alike = [_form(name) for name, cells in columns if 10 * [*map(_form, cells)].count(_form(name)) > len(cells)]
    if set(alike) - {"word", "phrase", "0"}:
        return True
    # Names can be phrases too, so a phrase leaves a doubt only if no column sets the first row apart from the others.
    return "phrase" in alike and len(alike) == len(columns) and not is_set_apart


def _are_labels(cells: list[str]) -> bool:
    return 10 * len(set(cells)) <= len(cells)


def _is_unlike_its_cells(name: str, cells: list[str]) -> bool:
    """Whether it stands above labels without being one, or unlike nearly all cells is one word or in its own case."""
    if _are_labels(cells):
        return name not in cells
    traits = (lambda text: _form(text) == "word", str.istitle, str.islower)
    return any(has(name) and 50 * (1 + sum(map(has, cells))) <= len(cells) for has in traits)


def _form(text: str) -> str:
    """What cells of one sort have in common: how wordy they are, a file's extension, or an id without its digits."""
    words = len(text.split())
    if words > 4 or len(text) > 40 or text.endswith(_SENTENCE_ENDS):
        return "sentence"
    if ending := re.search(r"\.[a-zA-Z]\w{2,3}$", text):
        return ending[0]
    return "phrase" if words > 1 else re.sub(r"\d+", "0", text) if re.search(r"\d", text) else "word"
