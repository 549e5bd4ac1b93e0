"""Rows that point to files, which are fetched ahead and become fields of the rows."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import xxhash

from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import ABSENT, WHOLE, Array, Ints, Objects, Table, join_tables, take, to_records
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.decoding import Decoding
from streambatch.index.file_records import FileEntry, FileRecords, Folder
from streambatch.index.indexing import Indexing
from streambatch.index.listing import map_requests
from streambatch.sources.base import BlockMap, FetchingReader, Reader, Request, Source
from streambatch.sources.file_reading import FileFetch, Wanted, file_column
from streambatch.sources.files import MeasuredFiles
from streambatch.sources.linked_paths import Homes, PathRule
from streambatch.sources.linked_sample import field_of, file_sizes, segment_sizes, stat_if_there, usual_size
from streambatch.sources.opening import checked
from streambatch.sources.segments import advice, segment_rules, without_segment
from streambatch.sources.view import View
from streambatch.storage import BlockCache, Location

MAX_ROW_BYTES = 4 << 30
"""The most bytes of rows, which are held in memory."""

_SAMPLE = 128
_ROWS_AT_ONCE = 10_000
_LOOKED_AT_BY_STREAMS = ("sample_rate", "channels", "bits", "transparent")


def with_files(
    rows: Source,
    files: Mapping[str, str] | None,
    *,
    decoding: Decoding,
    cache: BlockCache | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Add a field for each entry of `files`. `rows` has all of its fields, since `decoding.fields` is applied here."""
    if files is None:
        return rows
    if not (isinstance(files, Mapping) and files and all(isinstance(one, str) for one in (*files, *files.values()))):
        raise TypeError(
            f'files must map new fields to the columns that hold their paths, as in {{"audio": "path"}}, not {files!r}'
        )
    return _LinkedFiles(rows, files, decoding, cache, Homes(rows, storage_options))


class _LinkedFiles(View):
    """Each row is a block, since its files are fetched alone. The rows are kept in memory so that they can be too."""

    def __init__(
        self, base: Source, files: Mapping[str, str], decoding: Decoding, cache: BlockCache | None, homes: Homes
    ) -> None:
        super().__init__(base)
        self.cache, self.homes, self.random_access = cache, homes, False
        self.decoding = checked(decoding, {**base.fields, **dict.fromkeys(files, Field("bytes"))})
        self.rules = {name: PathRule.of(without_segment(text), base.fields) for name, text in files.items()}
        for name, rule in self.rules.items():
            _check_columns(rule.columns, base.fields)
            if name in base.fields and name not in rule.columns:
                raise ValueError(f"files adds the field {name!r}, which the rows have already; give it another name")
        self.held = None if base.random_access else _all_rows(base)
        known, sizes = dict(base.fields), {}
        ids = np.unique(np.linspace(0, len(base) - 1, _SAMPLE).astype(np.int64))
        with closing(_Rows(self)) as reader:
            sample = to_records(reader.read(ids))
        homes.trust_only_store([path for rule in self.rules.values() for row in sample if (path := rule.path(row))])
        for name, rule in self.rules.items():
            found = [at for at in self.locations(name, ids, sample) if at]
            optional = any(base.fields[column].optional for column in rule.columns)
            sizes[name] = file_sizes(name, rule, found)
            known[name] = replace(field_of(found), optional=optional)
            self.is_remote |= not all(at.is_local for at in found)
        self.segments = segment_rules(files, {name: known[name].codec or "" for name in files}, base.fields)
        for name, segment_rule in self.segments.items():
            _check_columns(segment_rule.columns, base.fields)
            known[name] = replace(known[name], codec="audio/*")
            wanted = [file for file in self.wanted(name, ids, sample) if file]
            sizes[name] = segment_sizes(wanted, advice(name, files[name], segment_rule), self.is_remote)
        size = sum(map(usual_size, sizes.values()))
        self.codecs = {name: known[name].codec or "" for name in files}
        self.fields = {name: known[name] for name in self.decoding.fields or known}
        row_sizes = np.repeat(base.blocks.sizes // base.blocks.counts, base.blocks.counts)
        self.blocks, self.pages = BlockMap.of(np.ones(len(base), np.int64), row_sizes + size), None
        self._digest = xxhash.xxh3_64_hexdigest(repr(sorted(files.items())).encode())
        # The size shapes the plan, so a state must notice when it changes.
        self.fingerprint = f"{base.fingerprint}+{self._digest}+{size}"

    def open(self, meter: Meter) -> Reader:
        return _LinkedFilesReader(self, meter)

    def locations(self, name: str, ids: Ints, rows: list[dict[str, Any]]) -> list[Location | None]:
        paths = zip(ids.tolist(), map(self.rules[name].path, rows), strict=True)
        return [None if path is None else self.homes.location(record_id, path) for record_id, path in paths]

    def wanted(self, name: str, ids: Ints, rows: list[dict[str, Any]]) -> list[Wanted | None]:
        rule, places = self.segments.get(name), zip(self.locations(name, ids, rows), rows, strict=True)
        return [Wanted(at, segment=rule.segment(row) if rule else None) if at else None for at, row in places]

    def lengths(self, name: str, axis: int = 0) -> Array:
        if not self._is_in_files(name):
            return self.base.lengths(name, axis)
        if axis == 0 and (name in self.segments or name.rpartition(".")[0] in self.segments):
            return self.values(f"{name}.frames" if name in self.segments else name)
        return self._measured.lengths(name, axis)[self._files[1]]

    def values(self, name: str) -> Array:
        if not self._is_in_files(name):
            return self.base.values(name)
        field, _, header = name.rpartition(".")
        # Every stream asks whether its files are alike in these, which is not worth a request for each file.
        if self.is_remote and header in _LOOKED_AT_BY_STREAMS and "_measured" not in vars(self):
            raise ValueError(f"{name!r} is not known for remote files until a length of {field!r} has been asked for")
        if field in self.segments and header in ("frames", "duration"):
            frames = self._segment_frames(field)
            return frames if header == "frames" else frames / self._of_files(f"{field}.sample_rate")
        return self._of_files(name)

    def describe(self, record_id: int) -> str:
        ids = np.array([record_id])
        with closing(_Rows(self)) as reader:
            rows = to_records(reader.read(ids))
        files = [str(at) for name in self.rules for at in self.locations(name, ids, rows) if at]
        segments = "".join(f" at {rule.segment(rows[0])}" for rule in self.segments.values())
        return self.base.describe(record_id) + (f" with {listed(files)}{segments}" if files else "")

    def named_ranges(self) -> list[tuple[str, range]]:
        # The same rows may point to other files: in another folder, or ones that were written again.
        files = self.homes.digest() if self.is_remote else self._files[0].digest(with_stamps=True)
        return [(name + self._digest + files, ids) for name, ids in self.base.named_ranges()]

    def _is_in_files(self, name: str) -> bool:
        return name in self.rules or (name not in self.base.fields and name.rpartition(".")[0] in self.rules)

    def _of_files(self, name: str) -> Array:
        return self._measured.values(name)[self._files[1]]

    def _segment_frames(self, name: str) -> Array:
        """NaN for a segment that is not in its file, as for a file that is damaged."""
        rule = self.segments[name]
        numbers = [np.array([rule.segment(row).numbers() for row in rows]) for _, rows in self._runs(rule.columns)]
        rates, in_files = (self._of_files(f"{name}.{header}").astype(float) for header in ("sample_rate", "frames"))
        starts, extents = np.concatenate(numbers).T
        frames = rule.frames(starts, extents, rates, in_files)[1]
        return frames if np.isnan(frames).any() else frames.astype(np.int64)

    def _runs(self, columns: list[str]) -> Iterator[tuple[Ints, list[dict[str, Any]]]]:
        """Some columns of all rows, a few rows at a time."""
        with closing(_Rows(self)) as reader:
            for start in range(0, len(self), _ROWS_AT_ONCE):
                ids = np.arange(start, min(start + _ROWS_AT_ONCE, len(self)))
                yield ids, _only(reader.read(ids), columns)

    @cached_property
    def _measured(self) -> MeasuredFiles:
        """The files' headers. Most rows have a column of lengths, so they are read only when asked for."""
        if not self._files[0].folders:
            raise ValueError(f"no row points to a file that exists, so {listed(self.rules)} has no lengths")
        return MeasuredFiles(self._files[0], Indexing())

    @cached_property
    def _files(self) -> tuple[FileRecords, Ints]:
        """The files as they are now, and each row's number among them, since many rows may share a recording."""
        numbers: dict[tuple[Location | None, ...], int] = {}
        of_row = np.empty(len(self), np.int64)
        for ids, rows in self._runs([column for rule in self.rules.values() for column in rule.columns]):
            places = zip(*(self.locations(name, ids, rows) for name in self.rules), strict=True)
            of_row[ids] = [numbers.setdefault(files, len(numbers)) for files in places]
        folders: dict[Location, int] = {}
        records: list[list[FileEntry]] = []
        waiting = iter(numbers)
        while some := list(islice(waiting, _ROWS_AT_ONCE)):
            stats = iter(map_requests(stat_if_there, [at for files in some for at in files], remote=self.is_remote))
            for files in some:
                records.append([])
                for name, at in zip(self.rules, files, strict=True):
                    if (stat := next(stats)) and at:
                        folder = folders.setdefault(at.parent, len(folders))
                        records[-1].append(FileEntry(name, folder, f"{at.parent}/{at.name}", stat))
        return FileRecords.of([Folder(at, f"{at}/") for at in folders], self.codecs, records), of_row


class _Rows(Reader):
    """The rows alone, with a column for each of their fields."""

    def __init__(self, view: _LinkedFiles) -> None:
        self.held, self._names = view.held, list(view.base.fields)
        self._base = view.base.open(Meter()) if self.held is None else None
        self._lock = threading.Lock()  # A user's dataset need not be safe for threads.

    def read(self, ids: Ints) -> Table:
        with self._lock:
            table = self._base.read(ids) if self._base else take(self.held or {}, ids)
        if WHOLE not in table:
            return table
        rows = to_records(table)
        return {name: Objects.of([row.get(name, ABSENT) for row in rows]) for name in self._names}

    def close(self) -> None:
        if self._base:
            self._base.close()


class _LinkedFilesReader(FetchingReader):
    def __init__(self, view: _LinkedFiles, meter: Meter) -> None:
        self._view, self._meter, self._rows = view, meter, _Rows(view)
        self._columns = {name: rule.columns for name, rule in view.rules.items() if name in view.fields}
        for name in self._columns.keys() & view.segments:
            self._columns[name] += view.segments[name].columns

    def request(self, ids: Ints) -> Request:
        view, table = self._view, self._rows.read(ids)
        places = {name: view.wanted(name, ids, _only(table, columns)) for name, columns in self._columns.items()}
        fetch = FileFetch([file for some in places.values() for file in some if file], view.cache, self._meter)

        def result() -> Table:
            contents = iter(fetch.contents())
            for name, some in places.items():
                files = [next(contents) if at else None for at in some]
                table[name] = file_column(name, view.codecs[name], view.decoding, files)
            return {name: table[name] for name in view.fields if name in table}

        return Request(result, fetch.cancel)

    def close(self) -> None:
        self._rows.close()


def _check_columns(names: list[str], fields: Collection[str]) -> None:
    for name in names:
        if name not in fields:
            raise ValueError(
                f"files names the column {name!r}, but the rows have only {listed(fields)}{suggestion(name, fields)}"
            )


def _all_rows(rows: Source) -> Table:
    if (size := int(rows.blocks.sizes.sum())) > MAX_ROW_BYTES:
        raise ValueError(
            f"the rows of the manifest take {size / 1e9:,.1f} GB, above the {MAX_ROW_BYTES / 1e9:.1f} GB that files= "
            "holds in memory; open some of its files at a time, or leave out files= and read them in a transform"
        )
    with closing(rows.open(Meter())) as reader:
        return join_tables([reader.read(np.arange(*ends)) for ends in pairwise(rows.blocks.edges.tolist())])


def _only(table: Table, columns: list[str]) -> list[dict[str, Any]]:
    return to_records({column: table[column] for column in columns})
