"""Files that are the fields of records, kept in a few arrays so that a million of them cost a worker little."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash

from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import edges_of
from streambatch.core.shared_array import SharedArray
from streambatch.formats import codecs
from streambatch.index.listing import Listing, stem_of
from streambatch.index.names import path_of
from streambatch.storage import Location, Stat

NO_EXTENSION = "data"
"""The field of a file whose name has no dot."""

_MOST_DOTTED_FIELDS = 64


class Folder(NamedTuple):
    """Where some of the files are. Their paths start with `prefix`, and the rest of each is relative to `location`."""

    location: Location
    prefix: str


class FileEntry(NamedTuple):
    """One file, as given to `FileRecords.of`. `folder` is a position in the list of folders."""

    field: str
    folder: int
    path: str
    stat: Stat


@dataclass(frozen=True, eq=False)
class FileRecords:
    """Files in the order of their records.

    Attributes:
        codecs: The codec of each field. A file's `field` is a position in this.
        fields, folder_numbers, sizes, stamps: For each file, its field, its folder, its size and its `stamp_number`.
        text: All paths, end to end.
        path_starts: Where each file's path starts in `text`, and where the last one stops.
        first_files: Each record's first file, and then the number of files.
    """

    folders: Sequence[Folder]
    codecs: Mapping[str, str]
    fields: SharedArray
    folder_numbers: SharedArray
    sizes: SharedArray
    stamps: SharedArray
    text: SharedArray
    path_starts: SharedArray
    first_files: SharedArray

    @classmethod
    def of(cls, folders: Sequence[Folder], codecs: Mapping[str, str], records: Sequence[Sequence[FileEntry]]) -> Self:
        entries = [entry for record in records for entry in record]
        numbers = {name: number for number, name in enumerate(codecs)}
        paths = [entry.path.encode(errors="surrogateescape") for entry in entries]
        arrays: tuple[Array, ...] = (
            np.array([numbers[entry.field] for entry in entries], np.int32),
            np.array([entry.folder for entry in entries], np.int32),
            np.array([entry.stat.size for entry in entries], np.int64),
            np.array([stamp_number(entry.stat) for entry in entries], np.uint64),
            np.frombuffer(b"".join(paths), np.uint8),
            edges_of(np.fromiter(map(len, paths), np.int64)),
            edges_of(np.fromiter(map(len, records), np.int64)),
        )
        return cls(folders, codecs, *map(SharedArray, arrays))

    @classmethod
    def of_listings(cls, listings: Sequence[Listing], root: str) -> Self:
        """Files that share a stem are one record. Paths start below `root`."""
        numbers = {location: number for number, location in enumerate(dict.fromkeys(one.root for one in listings))}
        folders = [Folder(at, f"{path_of(at).rstrip('/')}/"[len(root) + bool(root or at.is_local) :]) for at in numbers]
        files = [
            (number, folders[number].prefix + path, stat)
            for listing in listings
            for number in [numbers[listing.root]]
            for path, stat in listing.kept.items()
        ]
        records: dict[str, list[FileEntry]] = {}
        keys_and_fields = _keys_and_fields([path for _, path, _ in files])
        for (number, path, stat), (key, field) in zip(files, keys_and_fields, strict=True):
            record = records.setdefault(key, [])
            for other in record:
                if other.field == field:
                    raise ValueError(
                        f"{root + '/' + path!r} comes more than once"
                        + (f", as {other.path!r} too; rename one" if other.path != path else "; name it once")
                    )
            record.append(FileEntry(field, number, path, stat))
        names = sorted({entry.field for record in records.values() for entry in record})
        return cls.of(folders, {name: codecs.codec_of(name) for name in names}, list(records.values()))

    def __len__(self) -> int:
        return len(self.first_files.array) - 1

    def path(self, file: int) -> str:
        starts = self.path_starts.array
        return self.text.array[starts[file] : starts[file + 1]].tobytes().decode(errors="surrogateescape")

    def location(self, file: int) -> Location:
        location, prefix = self.folders[int(self.folder_numbers.array[file])]
        return location / self.path(file)[len(prefix) :]

    def stat(self, file: int) -> tuple[int, int]:
        """The size and the `stamp_number` that a file had when it was listed."""
        return self.sizes.array.item(file), self.stamps.array.item(file)

    def files_of(self, record: int) -> range:
        return range(*self.first_files.array[record : record + 2].tolist())

    def records_of(self, files: Ints) -> Ints:
        return np.searchsorted(self.first_files.array, files, "right") - 1

    def with_field(self, name: str) -> Ints:
        """The files of one field."""
        return np.flatnonzero(self.fields.array == list(self.codecs).index(name))

    def part(self, records: range) -> Self:
        """Some records alone, which is all that another process then receives."""
        firsts = self.first_files.array[records.start : records.stop + 1]
        files, starts = slice(firsts[0], firsts[-1]), self.path_starts.array[firsts[0] : firsts[-1] + 1]
        used, folder_numbers = np.unique(self.folder_numbers.array[files], return_inverse=True)
        arrays: dict[str, Array] = {name: getattr(self, name).array[files] for name in ("fields", "sizes", "stamps")}
        arrays |= {"folder_numbers": folder_numbers, "text": self.text.array[starts[0] : starts[-1]]}
        arrays |= {"path_starts": starts - starts[0], "first_files": firsts - firsts[0]}
        folders = [self.folders[number] for number in used]
        return type(self)(folders, self.codecs, **{name: SharedArray(array) for name, array in arrays.items()})

    def digest(self, *, with_stamps: bool) -> str:
        """A hash of the relative paths and sizes. With stamps it shows more changes, but a copy changes it too."""
        digest = xxhash.xxh3_128()
        for shared in (self.text, self.path_starts, self.first_files, self.sizes, *[self.stamps] * with_stamps):
            digest.update(shared.array.tobytes())
        names = list(self.codecs.items())
        digest.update(repr([names[number] for number in np.unique(self.fields.array)]).encode())
        return digest.hexdigest()


def stamp_number(stat: Stat) -> int:
    return xxhash.xxh3_64_intdigest(stat.stamp.encode())


def _keys_and_fields(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each file's record and field.

    As in a tar, "a.depth.png" is the field "depth.png" of the record "a". But "cat.17.jpg" is the field "jpg" of the
    record "cat.17". So an ending with a dot in it is a field only if most stems have it, or if it mostly comes beside
    a file with the same stem and a plain extension.
    """
    stems = list(map(stem_of, paths))
    endings = [path[len(stem) + 1 :].lower() for path, stem in zip(paths, stems, strict=True)]
    counts = Counter(endings)
    dotted = {ending for ending in counts if ending != codecs.codec_of(ending)}
    fields: set[str] = set()
    if dotted:
        most = len(set(stems)) / 2
        fields = {one for one in dotted if counts[one] > most and not _is_numbered(one)}
        with_plain = {stem for stem, ending in zip(stems, endings, strict=True) if ending not in dotted}
        beside = {ending for stem, ending in zip(stems, endings, strict=True) if stem in with_plain} & dotted
        if len(beside) <= _MOST_DOTTED_FIELDS:
            alone = Counter(ending for stem, ending in zip(stems, endings, strict=True) if stem not in with_plain)
            # A few files such as "take 1.5.wav" beside "take 1.wav" are more of the same.
            beside -= {
                one for one in beside if _is_numbered(one) and counts[one] <= most and codecs.codec_of(one) in counts
            }
            fields |= {ending for ending in beside if 2 * alone[ending] <= counts[ending]}
    for path, stem, ending in zip(paths, stems, endings, strict=True):
        if ending in dotted and ending not in fields:
            extension = codecs.codec_of(ending)
            yield path[: -len(extension) - 1], extension
        else:
            yield stem, ending or NO_EXTENSION


def _is_numbered(ending: str) -> bool:
    return any(part[:1].isdigit() for part in ending.split(".")[:-1])
