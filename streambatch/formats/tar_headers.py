"""Listing the members of a tar that lies in memory: ustar, GNU, PAX and v7.

`_list_at_once` takes all headers together, and gives up on anything unusual or wrong. `_list_in_turn` then follows
them one by one; it defines what is accepted, and says what is wrong with the rest.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.formats.base import MAX_BLOCK
from streambatch.formats.compression import Bytes
from streambatch.formats.tar_bytes import cut_at_nul, joined_digits, leading_decimals, load, texts_at, word, words_at

SECTOR = 512
MAX_NAME = 4096
MAX_EXTENSION = 16 << 20
"""The most bytes in one member's PAX and GNU headers, which may carry a file's extended attributes."""

# Kinds of member. The arrays are looked up by a header's kind byte.
HARD_LINK = ord("1")
FILES = np.isin(np.arange(256), list(b"0\x007"))
LINKS = np.isin(np.arange(256), list(b"12"))

# Places in a header.
_SIZE, _CHECKSUM, _KIND, _MAGIC, _PREFIX = 124, 148, 156, 257, 345
_NAME_WIDTH, _PREFIX_WIDTH = 100, 155

_PAX, _GLOBAL, _LONG_NAME = b"xgL"
_EXTENSIONS = b"xXgLK"
_WITHOUT_DATA = b"123456"
_USUAL = np.isin(np.arange(256), list(b"0\x00125xL"))
_EMPTY = np.isin(np.arange(256), list(_WITHOUT_DATA))
_EXTENDS = np.isin(np.arange(256), list(_EXTENSIONS))
_PAX_LENGTH = re.compile(rb"(\d{1,8}) ")

_Headers: TypeAlias = tuple[Ints, Ints, Ints]
"""For each header: its offset, the size of its payload, and where that ends with its padding."""


class BadTarError(Exception):
    """What is wrong, at an offset in the buffer if it has one. The caller knows which shard that is."""

    def __init__(self, offset: int | None, cause: str, remedy: str = "restore the file from a good copy") -> None:
        super().__init__(f"{cause}; {remedy}")
        self.offset = offset


@dataclass(slots=True)
class Members:
    """Members of any kind, by byte offsets into `raw`.

    `begins` includes a member's PAX and GNU headers, `starts` is its payload. `name_sizes` is 0 unless one of those
    headers holds the name, at `name_starts`.
    """

    raw: Bytes
    begins: Ints
    starts: Ints
    sizes: Ints
    name_starts: Ints
    name_sizes: Ints

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Array | slice) -> Self:
        columns = (self.begins, self.starts, self.sizes, self.name_starts, self.name_sizes)
        return type(self)(self.raw, *(column[rows] for column in columns))

    def ends(self) -> Ints:
        return self.starts + (self.sizes + (SECTOR - 1) & -SECTOR)

    def kinds(self) -> Bytes:
        return self.raw[self.starts + (_KIND - SECTOR)]

    def payload(self, row: int) -> bytes:
        start = self.starts.item(row)
        return self.raw[start : start + self.sizes.item(row)].tobytes()

    def names(self) -> Array:
        """Whole names, as fixed-width byte strings."""
        raw, headers = self.raw, self.starts - SECTOR
        width = next((width for width in (16, 32, 64) if not raw[headers + width].any()), _NAME_WIDTH)
        names = cut_at_nul(load(raw, headers, f"S{width}"))
        if raw[headers + _PREFIX].any():
            # GNU headers, whose magic differs, keep times in this place.
            prefixes = cut_at_nul(load(raw, headers + _PREFIX, f"S{_PREFIX_WIDTH}"))
            prefixed = (prefixes != b"") & (load(raw, headers + _MAGIC, "S6") == b"ustar")
            names = np.where(prefixed, np.char.add(np.char.add(prefixes, b"/"), names), names)
        if self.name_sizes.any():
            names = np.where(self.name_sizes, cut_at_nul(texts_at(raw, self.name_starts, self.name_sizes)), names)
        return names


class MemberList(NamedTuple):
    """The members that lie wholly in a buffer, up to `end`.

    If `marked`, the end-of-archive mark is there. Otherwise the next member needs a buffer of at least `needed` bytes.
    """

    members: Members
    end: int
    marked: bool
    needed: int


def list_members(raw: Bytes, verify: bool, edges: Ints | None = None) -> MemberList:
    """List a buffer that starts with a header. Headers' own checksums may go unchecked unless `verify` is set.

    `edges` may divide it into runs of a few large members. No payload is then looked at.
    """
    raw = raw[: len(raw) & -SECTOR]
    found = _linked_headers(raw) if edges is None else _followed_headers(raw, edges)
    return _list_at_once(raw, found, verify) or _list_in_turn(raw)


def _list_at_once(raw: Bytes, found: _Headers | None, verify: bool) -> MemberList | None:
    if found is None:
        return None
    headers, sizes, ends = found
    kinds, last = raw[_KIND:].take(headers), int(ends[-1])
    marked = last < len(raw)
    if sizes.max() > MAX_BLOCK or (marked and raw[last : last + SECTOR].any()):
        return None
    if verify and not _checksums_hold(raw, headers):
        return None
    unnamed = np.zeros(len(headers), np.int64)
    entries = Members(raw, headers, headers + SECTOR, sizes, unnamed, unnamed)
    members = entries if (kinds == ord("0")).all() else _folded(entries, kinds, marked)
    if members is None:
        return None
    if last > len(raw) and not _EXTENDS[kinds[-1]]:
        members = members.take(slice(-1))
    end = int(members.take(slice(-1, None)).ends().sum())
    return MemberList(members, end, marked, last if last > len(raw) else last + SECTOR)


def _linked_headers(raw: Bytes) -> _Headers | None:
    """The sectors that look like headers, for as long as each leads to the next."""
    if not len(raw):
        return None
    magics = np.ndarray((len(raw) // SECTOR,), "<u4", raw, _MAGIC, (SECTOR,))
    headers = np.flatnonzero(magics == word(b"usta")) * SECTOR
    if not len(headers) or headers[0]:
        return None
    sizes, ends, odd = _sizes_and_ends(raw, headers)
    breaks = np.flatnonzero(ends[:-1] != headers[1:])
    count = breaks[0] + 1 if len(breaks) else len(headers)
    return None if odd[:count].any() else (headers[:count], sizes[:count], ends[:count])


def _followed_headers(raw: Bytes, edges: Ints) -> _Headers | None:
    """Go from header to header, in all runs side by side."""
    headers, stops, found = edges[:-1], edges[1:], []
    while len(headers):
        sizes, ends, odd = _sizes_and_ends(raw, headers)
        if odd.any() or (ends > stops).any() or (load(raw, headers + _MAGIC, "<u4") != word(b"usta")).any():
            return None
        found.append((headers, sizes, ends))
        headers, stops = ends[ends < stops], stops[ends < stops]
    headers, sizes, ends = map(np.concatenate, zip(*found, strict=True))
    order = headers.argsort()
    return headers[order], sizes[order], ends[order]


def _sizes_and_ends(raw: Bytes, headers: Ints) -> tuple[Ints, Ints, Ints]:
    """Each member's size and end, and a number that is not 0 if its size is not written in the usual way."""
    # A size is eleven octal digits and a terminator, in two aligned words: four digits in one, seven in the next.
    high = words_at(raw, headers + (_SIZE - 4)) >> 32 ^ word(b"0" * 4)
    low = words_at(raw, headers + (_SIZE + 4)) ^ word(b"0" * 7)
    odd = low & ~word(b"\7" * 7 + b" ") | high & ~word(b"\7" * 4)
    sizes = joined_digits(low << 8, 8)
    if high.any():
        sizes += joined_digits(high << 32, 8) << 21
    return sizes, headers + (sizes + (2 * SECTOR - 1) & -SECTOR), odd


def _checksums_hold(raw: Bytes, headers: Ints) -> bool:
    sectors = raw.reshape(-1, SECTOR)[headers // SECTOR]
    stored = sectors[:, _CHECKSUM : _CHECKSUM + 8].astype(np.int64)
    sums = sectors.sum(axis=1, dtype=np.int32) - stored.sum(axis=1) + 8 * ord(" ")
    expected = (sums[:, None] >> np.arange(15, -1, -3) & 7) + ord("0")
    return bool((stored[:, :6] == expected).all() and not (stored[:, 6:] & 0xDF).any())


def _folded(entries: Members, kinds: Bytes, marked: bool) -> Members | None:
    """Fold each PAX or GNU header into the member that follows it."""
    if not _USUAL.take(kinds).all() or entries.sizes[_EMPTY.take(kinds)].any():
        return None
    extends = _EXTENDS.take(kinds)
    if not extends.any():
        return entries
    if (marked and extends[-1]) or (extends[1:] & extends[:-1]).any() or entries.sizes[extends].max() > MAX_EXTENSION:
        return None
    rows = np.flatnonzero(~extends)
    members = entries.take(rows)
    owners = np.flatnonzero(extends[rows - 1] & (rows > 0))
    extensions = rows[owners] - 1
    members.begins[owners] = entries.begins[extensions]
    starts, sizes, is_pax = entries.starts[extensions], entries.sizes[extensions], kinds[extensions] == _PAX
    if not is_pax.all():
        if entries.raw[(starts + sizes - 1)[~is_pax]].any() or not sizes.all():
            return None
        members.name_starts[owners[~is_pax]], members.name_sizes[owners[~is_pax]] = starts[~is_pax], sizes[~is_pax]
        owners, starts, sizes = owners[is_pax], starts[is_pax], sizes[is_pax]
    if _find_pax_paths(members, owners, starts, starts + sizes) and members.name_sizes.max(initial=0) <= MAX_NAME:
        return members
    return None


def _find_pax_paths(members: Members, owners: Ints, starts: Ints, ends: Ints) -> bool:
    """Go through all PAX headers side by side, one "length keyword=value" line at a time."""
    raw = members.raw
    for _ in range(16):
        live = starts < ends
        if not live.any():
            return True
        if not live.all():
            owners, starts, ends = owners[live], starts[live], ends[live]
        lengths, digits = leading_decimals(raw, starts, 8)
        keywords, starts = starts + digits, starts + lengths
        if ((starts <= keywords + 1) | (starts > ends)).any() or (raw[starts - 1] != ord("\n")).any():
            return False
        heads = load(raw, keywords, "<i8") & word(b"\xff" * 6)
        if ((heads & 0xFF != ord(" ")) | (heads == word(b" size=")) | (heads == word(b" GNU.s"))).any():
            return False
        paths = np.flatnonzero(heads == word(b" path="))
        members.name_starts[owners[paths]] = keywords[paths] + 6
        members.name_sizes[owners[paths]] = starts[paths] - keywords[paths] - 7
    return False


def _list_in_turn(raw: Bytes) -> MemberList:
    rows: list[tuple[int, ...]] = []
    begin = at = 0
    pending: dict[bytes, tuple[int, int]] = {}
    marked, needed = False, SECTOR
    while needed <= len(raw):
        header = raw[at : at + SECTOR].tobytes()
        if header.count(0) == SECTOR:
            if pending:
                raise BadTarError(at, "the archive ends where a long name or PAX header announces a member")
            marked = True
            break
        kind, start, size = header[_KIND], at + SECTOR, _payload_size(raw, at, header, pending)
        if kind in _EXTENSIONS and at - begin + size > MAX_EXTENSION:
            raise BadTarError(at, f"a member's PAX and GNU headers are above the limit of {MAX_EXTENSION:,} bytes")
        at = needed = start + (size + SECTOR - 1 & -SECTOR)
        if needed > len(raw):
            break
        if kind in _EXTENSIONS:
            found = _extension(raw, kind, start, size)
            if found.keys() & pending.keys():  # Programs disagree on which of them counts.
                raise BadTarError(begin, "one member has two long names or two PAX headers")
            pending |= found
        else:
            name = pending.get(b"path") or pending.get(b"long name", (0, 0))
            if name[1] > MAX_NAME:
                raise BadTarError(begin, f"a name has {name[1]:,} bytes, above the limit of {MAX_NAME:,}", "rename it")
            rows.append((begin, start, size, *name))
            begin, pending = at, {}
        needed = at + SECTOR
    members = Members(raw, *np.array(rows, np.int64).reshape(-1, 5).T)
    return MemberList(members, at if marked else begin, marked, needed)


def _payload_size(raw: Bytes, at: int, header: bytes, pending: dict[bytes, tuple[int, int]]) -> int:
    """Check a header, and say how many bytes follow it."""
    summed = header[:_CHECKSUM] + b" " * 8 + header[_CHECKSUM + 8 :]
    stored, unsigned = _number(header[_CHECKSUM : _CHECKSUM + 8]), sum(summed)
    # Some old programs summed signed bytes.
    if stored != unsigned and stored != unsigned - 256 * sum(byte > 127 for byte in summed):
        raise BadTarError(at, "a header is damaged (its checksum is wrong)")
    kind, size = header[_KIND], _number(header[_SIZE : _SIZE + 12])
    if kind not in _EXTENSIONS and b"size" in pending:
        start, width = pending[b"size"]
        text = raw[start : start + width].tobytes()
        size = int(text) if text.isdigit() and width <= 30 else None
    if size is None:
        raise BadTarError(at, "a header is damaged (its size is not a number)")
    if kind == ord("S"):
        raise _sparse(at)
    if size > MAX_BLOCK:
        raise BadTarError(at, f"a member claims {size:,} bytes, above the limit of {MAX_BLOCK:,}", "leave it out")
    return 0 if kind in _WITHOUT_DATA else size


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip(b" ")
    return None if digits.strip(b"01234567") else int(digits or b"0", 8)


def _extension(raw: Bytes, kind: int, start: int, size: int) -> dict[bytes, tuple[int, int]]:
    """Where the values lie that a PAX or GNU header sets for the next member."""
    if kind in b"LK":
        if not size or raw[start + size - 1]:  # Without its NUL, a name runs on into the padding.
            size += -size % SECTOR
        return {b"long name" if kind == _LONG_NAME else b"long link": (start, size)}
    body, at = raw[start : start + size].tobytes(), 0
    values: dict[bytes, tuple[int, int]] = {}
    while at < size and body[at]:
        length = _PAX_LENGTH.match(body, at)
        at += int(length[1]) if length else 0
        if not length or at <= length.end() or body[at - 1 : at] != b"\n":
            raise BadTarError(start - SECTOR, "a PAX header is damaged")
        keyword, _, value = body[length.end() : at - 1].partition(b"=")
        if keyword.startswith(b"GNU.sparse."):
            raise _sparse(start - SECTOR)
        if keyword in (b"path", b"size") and value:
            values[keyword] = (start + at - 1 - len(value), len(value))
    if kind != _GLOBAL:
        return values | {b"pax": (start, size)}
    if values:
        raise BadTarError(start - SECTOR, "a global PAX header sets every member's name or size", "tar the files again")
    return {}


def _sparse(at: int) -> BadTarError:
    return BadTarError(at, "a member is stored as a sparse file", "tar the files again without --sparse")
