"""From members to records: webdataset's rule that neighbours with one key belong together, and what breaks it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import KEY, WHOLE, Array, Arrays, Encoded, Ints
from streambatch.formats.tar_bytes import as_matrix, texts_at
from streambatch.formats.tar_headers import FILES, LINKS, BadTarError, Members

MAX_FIELDS = 1000

_READABLE = FILES | LINKS
_NEVER_DATA = np.isin(np.arange(256), list(b"3456DV"))
_REFUSALS = {ord("M"): ("continued from another volume", "tar the files again as one volume")}
_NOTES = (b"readme", b"license", b"thumbs")
_NOTE_FIELDS = ("md", "txt", "rst", "db")


class Names(NamedTuple):
    """Members' names, where their last parts begin, and the first dot there (-1 if there is none)."""

    texts: Array
    bases: Ints
    dots: Ints

    @classmethod
    def of(cls, members: Members) -> Self:
        texts = members.names()
        bases = np.char.rfind(texts, b"/") + 1
        return cls(texts, bases, np.char.find(texts, b".", bases))

    def keys(self) -> Array:
        return self._parts(0, self.dots)

    def suffixes(self) -> Array:
        return self._parts(self.dots + 1, np.char.str_len(self.texts))

    def _parts(self, starts: Ints | int, ends: Ints) -> Array:
        places = np.arange(len(self.texts)) * self.texts.itemsize
        return texts_at(as_matrix(self.texts).ravel(), places + starts, ends - starts)


@dataclass(slots=True)
class TarRecords:
    """Records: a key each, and for each member its record and its place in `fields`."""

    members: Members
    keys: Array
    records: Ints
    codes: Ints
    fields: list[str]

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, chosen: Array) -> Self:
        rows = chosen[self.records]
        records = (np.cumsum(chosen) - 1)[self.records[rows]]
        codes = self.codes[rows]
        used = codes[np.sort(np.unique(codes, return_index=True)[1])]
        renumbered = np.zeros(len(self.fields), np.int64)
        renumbered[used] = np.arange(len(used))
        fields = [self.fields[code] for code in used]
        return type(self)(self.members.take(rows), self.keys[chosen], records, renumbered[codes], fields)

    def bounds(self) -> Ints:
        """Each record's first member, and then the number of members."""
        return np.searchsorted(self.records, np.arange(len(self) + 1))


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def key_column(keys: Array) -> Encoded:
    starts = np.arange(len(keys)) * keys.itemsize
    return Encoded(Arrays(as_matrix(keys).ravel(), starts, np.char.str_len(keys)[:, None]), decode_name)


def group(members: Members, breaks: list[int]) -> TarRecords:
    """Pass over members that are not data, and make records of the rest. No record crosses an offset in `breaks`."""
    members, names = _data_members(members)
    keys = names.keys()
    opens = np.ones(len(members) + 1, bool)
    opens[1:-1] = keys[1:] != keys[:-1]
    opens[np.searchsorted(members.begins, breaks)] = True
    opens = opens[:-1]
    grouped = TarRecords(members, keys[opens], np.cumsum(opens) - 1, *_field_codes(members, names))
    places = np.sort(grouped.records * MAX_FIELDS + grouped.codes)
    for place in places[1:][places[1:] == places[:-1]][:1].tolist():
        record, code = divmod(place, MAX_FIELDS)
        raise BadTarError(
            members.begins.item(grouped.bounds()[record]),
            f"the record {decode_name(grouped.keys[record])!r} has two members for the field {grouped.fields[code]!r}",
            "give each record a key of its own (a key ends at the file name's first dot, and fields ignore case)",
        )
    return grouped


def _data_members(members: Members) -> tuple[Members, Names]:
    names, kinds = Names.of(members), members.kinds()
    # A name with no dot has no field. One that starts with a dot is a hidden file, such as macOS adds.
    data = (names.dots > names.bases) & ~_NEVER_DATA.take(kinds)
    underscored = np.flatnonzero(as_matrix(names.texts)[:, 0] == ord("_"))
    if len(underscored):
        tops = np.char.partition(names.texts[underscored], b"/")[:, 0]
        data[underscored] &= ~(np.char.startswith(tops, b"__") & np.char.endswith(tops, b"__", 2))
    for row in np.flatnonzero(data & ~_READABLE.take(kinds))[:1].tolist():
        what, remedy = _REFUSALS.get(kinds.item(row), (f"of the unknown kind {chr(kinds[row])!r}", "leave it out"))
        raise BadTarError(members.begins.item(row), f"the member {decode_name(names.texts[row])!r} is {what}", remedy)
    return (members, names) if data.all() else (members.take(data), Names(*(column[data] for column in names)))


def _field_codes(members: Members, names: Names) -> tuple[Ints, list[str]]:
    """Number the fields in the order in which they first appear."""
    suffixes = names.suffixes()
    sortable = suffixes.astype("S8").view(np.int64) if suffixes.itemsize <= 8 else suffixes
    _, firsts, inverse = np.unique(sortable, return_index=True, return_inverse=True)
    fields: dict[str, int] = {}
    codes = np.empty(len(firsts), np.int64)
    for number in np.argsort(firsts).tolist():
        row = firsts[number]
        name = decode_name(suffixes[row]).lower()
        if name in (KEY, WHOLE):
            raise BadTarError(members.begins.item(row), f"the field name {name!r} is reserved", "rename the member")
        codes[number] = fields.setdefault(name, len(fields))
        if len(fields) > MAX_FIELDS:
            raise _too_many_fields(members.begins.item(row), list(fields))
    return codes[inverse], list(fields)


def _too_many_fields(offset: int | None, fields: list[str]) -> BadTarError:
    return BadTarError(
        offset,
        f"there are more than {MAX_FIELDS:,} different fields: {listed(fields, 5)}",
        "a field is everything after the file name's first dot, so take the other dots out of the names",
    )


class Survey:
    """What a scan must remember about one shard's records so far: a few dozen bytes for each."""

    def __init__(self) -> None:
        self._fields: dict[str, None] = {}
        self._lone_fields: set[str] = set()
        """The fields that some record has as its only one. A README with such a field may be data too."""
        self._has_data = False
        self._keys: list[Array] = []
        self._signatures: list[Ints] = []
        self._count = self._checked = 0

    def wanted(self, grouped: TarRecords, last_is_open: bool) -> Array:
        """Which records are data. The last one may still be short of members.

        A README.md or the like is not, unless other records have that one field and no more. Nor is a record that
        its writer marked with webdataset's `__bad__`.
        """
        bounds = grouped.bounds()
        alone, codes = np.diff(bounds) == 1, grouped.codes[bounds[:-1]]
        notes = alone & np.array([field in _NOTE_FIELDS for field in grouped.fields], bool)[codes]
        notes[notes] = [key.rpartition(b"/")[2].lower() in _NOTES for key in grouped.keys[notes].tolist()]
        self._has_data |= not notes.all()
        single = alone & ~notes
        single[len(single) - last_is_open :] = False
        self._lone_fields.update(grouped.fields[code] for code in np.unique(codes[single]))
        wanted: Array = ~notes
        wanted[notes] = [not self._has_data or grouped.fields[code] in self._lone_fields for code in codes[notes]]
        if "__bad__" in grouped.fields:
            marks = (grouped.codes == grouped.fields.index("__bad__")) & (grouped.members.sizes > 0)
            wanted[grouped.records[marks]] = False
        return wanted

    def add(self, grouped: TarRecords) -> None:
        self._fields.update(dict.fromkeys(grouped.fields))
        if len(self._fields) > MAX_FIELDS:
            raise _too_many_fields(None, list(self._fields))
        hashes = np.array([hash(field) for field in grouped.fields], np.int64)
        self._signatures.append(np.add.reduceat(hashes[grouped.codes], grouped.bounds()[:-1]))
        self._keys.append(grouped.keys)
        self._count += len(grouped)
        if self._count >= 2 * self._checked:
            self.check()

    def check(self) -> None:
        """Refuse a key that returns with other fields. With the same fields it is a whole record of its own."""
        self._checked = self._count
        if not self._count:
            return
        hashes = np.concatenate([np.fromiter(map(hash, keys.tolist()), np.int64, len(keys)) for keys in self._keys])
        order = np.argsort(hashes, kind="stable")
        split = (np.diff(hashes[order]) == 0) & (np.diff(np.concatenate(self._signatures)[order]) != 0)
        if split.any():
            first = hashes[order[1:][split].min()]
            key = next(key for keys in self._keys for key in keys.tolist() if hash(key) == first)
            raise BadTarError(
                None,
                f"the members of the record {decode_name(key)!r} are not next to each other",
                "tar the files again with `tar --sort=name`",
            )
