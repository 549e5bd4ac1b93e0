"""The source for a folder of files, in which the files that share a stem are one record."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.core.columns import ABSENT, KEY, Array, Ints, Objects, Table
from streambatch.core.ranges import expand
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats import codecs
from streambatch.formats.decoding import Decoding
from streambatch.index.base import Index
from streambatch.index.file_index import measure_files, runs_of_files
from streambatch.index.file_names import is_media
from streambatch.index.file_records import FileRecords
from streambatch.index.indexing import Indexing
from streambatch.index.listing import folder_of, name_of
from streambatch.sources.base import BlockMap, FetchingReader, Reader, Request, Source
from streambatch.sources.file_reading import FileFetch, Wanted, file_column
from streambatch.storage import BlockCache

PATH, FOLDER = "path", "folder"

_LEAST_SIZE = 256


class MeasuredFiles:
    """The fields, lengths and values of the files, from their headers."""

    def __init__(self, records: FileRecords, indexing: Indexing) -> None:
        self._records, self.runs = records, runs_of_files(records)
        self._index: Index = measure_files(records, indexing, self.runs)

    def field(self, name: str) -> Field:
        codec, measured = self._records.codecs[name], self._index.fields[name]
        kind, optional = codecs.kind(codec), len(self._records.with_field(name)) < len(self._records)
        if kind == measured.kind != "json":
            return replace(measured, optional=optional, codec=codec)
        return Field(kind if kind in ("text", "bytes", "json") else "other", optional=optional, codec=codec)

    def lengths(self, name: str, axis: int) -> Array:
        codec = self._records.codecs.get(name)
        if codec and codecs.media_kind(codec) == "audio" and axis == 0:
            return self._index.lengths(f"{name}.frames")
        if codec and codecs.kind(codec) == "bytes" and axis == 0:
            files, sizes = self._records.with_field(name), np.full(len(self._records), np.nan)
            sizes[self._records.records_of(files)] = self._records.sizes.array[files]
            return sizes.astype(np.int64) if len(files) == len(sizes) else sizes
        return self._index.lengths(name, axis)

    def values(self, name: str) -> Array:
        return self._index.values(name)


class FileSource(Source):
    """Each record is a block, so the shuffle is a full one, however the files are sorted into folders.

    Besides a field for each extension, records have the `path` of their main file, and the name of its `folder`.
    """

    def __init__(
        self, records: FileRecords, root_name: str, indexing: Indexing, decoding: Decoding, cache: BlockCache | None
    ) -> None:
        self.records, self.decoding, self.cache = records, decoding, cache
        self._root_name = root_name
        self._measured = MeasuredFiles(records, indexing)
        known = {name: self._measured.field(name) for name in records.codecs}
        known |= {name: Field("text") for name in (PATH, FOLDER, KEY) if name not in known}
        self.fields = {name: known[name] for name in decoding.fields or [name for name in known if name != KEY]}
        # Fields that are left out count too, so that the order of the records does not depend on `fields=`.
        sizes = np.add.reduceat(records.sizes.array, records.first_files.array[:-1])
        self.blocks = BlockMap.of(np.ones(len(records), np.int64), sizes + _LEAST_SIZE)
        self.fingerprint = records.digest(with_stamps=False)
        self.is_remote = not all(folder.location.is_local for folder in records.folders)

    def open(self, meter: Meter) -> Reader:
        return _FileReader(self, meter)

    def lengths(self, name: str, axis: int = 0) -> Array:
        if self._is_about_path(name) and axis == 0:
            return np.array([len(text.encode(errors="surrogateescape")) for text in self.values(name)])
        return self._measured.lengths(name, axis)

    def values(self, name: str) -> Array:
        if self._is_about_path(name):
            return np.array(self.about_path(name, np.arange(len(self))))
        return self._measured.values(name)

    def describe(self, record_id: int) -> str:
        files = (str(self.records.location(file)) for file in self.records.files_of(record_id))
        return f"record {record_id} ({', '.join(files)})"

    def named_ranges(self) -> list[tuple[str, range]]:
        return [(self.records.part(run).digest(with_stamps=True), run) for run in self._measured.runs]

    def about_path(self, name: str, ids: Ints) -> list[str]:
        """The path, the folder or the key of some records."""
        files = self._main_files[ids].tolist()
        paths = list(map(self.records.path, files))
        if name == FOLDER:
            return [name_of(folder_of(path)) or self._root_name for path in paths]
        if name == KEY:
            names = list(self.records.codecs)
            endings = (f".{names[number]}" for number in self.records.fields.array[files])
            pairs = zip(paths, endings, strict=True)
            return [path[: -len(ending)] if path.lower().endswith(ending) else path for path, ending in pairs]
        return paths

    def _is_about_path(self, name: str) -> bool:
        return name in (PATH, FOLDER, KEY) and name not in self.records.codecs

    @cached_property
    def _main_files(self) -> Ints:
        """Each record's media file with the shortest name, or else its file with the shortest name."""
        records = self.records
        is_label = np.array([not is_media(f".{codec}") for codec in records.codecs.values()])[records.fields.array]
        owners = records.records_of(np.arange(len(is_label)))
        return np.lexsort((np.diff(records.path_starts.array), is_label, owners))[records.first_files.array[:-1]]


class _FileReader(FetchingReader):
    def __init__(self, source: FileSource, meter: Meter) -> None:
        self._source, self._meter = source, meter
        self._names = list(source.records.codecs)
        self._is_wanted = np.array([name in source.fields for name in self._names])

    def request(self, ids: Ints) -> Request:
        records = self._source.records
        firsts = records.first_files.array
        counts = firsts[ids + 1] - firsts[ids]
        files, rows = expand(firsts[ids], counts), np.repeat(np.arange(len(ids)), counts)
        wanted = self._is_wanted[records.fields.array[files]]
        files, rows = files[wanted], rows[wanted]
        listed = [Wanted(records.location(file), records.stat(file)) for file in files.tolist()]
        fetch = FileFetch(listed, self._source.cache, self._meter)
        return Request(lambda: self._table(ids, rows, records.fields.array[files], fetch.contents()), fetch.cancel)

    def _table(self, ids: Ints, rows: Ints, fields: Ints, contents: list[bytes]) -> Table:
        source, codecs = self._source, self._source.records.codecs
        values: dict[str, list[Any]] = {name: [ABSENT] * len(ids) for name in source.fields if name in codecs}
        for row, field, data in zip(rows.tolist(), fields.tolist(), contents, strict=True):
            values[self._names[field]][row] = data
        return {
            name: file_column(name, codecs[name], source.decoding, values[name])
            if name in codecs
            else Objects.of(source.about_path(name, ids))
            for name in source.fields
        }
