"""Copying any readable source into a dataset, with tokens added on the way."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from streambatch import formats
from streambatch.core.arguments import one_of
from streambatch.core.columns import KEY, to_record
from streambatch.core.paths import nest, paths_of
from streambatch.core.ranges import edges_of
from streambatch.core.stats import Meter
from streambatch.index import build_index
from streambatch.index.base import Index
from streambatch.index.indexing import processes
from streambatch.index.names import names_in
from streambatch.records import Records
from streambatch.sources.base import BlockMap, Source
from streambatch.sources.length_function import reads
from streambatch.sources.opening import has_keys
from streambatch.storage import Location
from streambatch.writer.convert import Converter, file_codecs
from streambatch.writer.members import checked_key
from streambatch.writer.output import Append, Output
from streambatch.writer.parallel import write_parts
from streambatch.writer.shard_writer import ShardWriter, checked_layout
from streambatch.writer.tokens import TOKENS, Tokenising
from streambatch.writer.values import AsFile

_SAMPLE = 1000
_RECORDS_AT_ONCE = 2000
_CHARACTERS_AT_ONCE = 2_000_000
_OTHER_BYTES_PER_CHARACTER = 16


def repack(
    inputs: Sequence[str],
    folder: Location,
    *,
    opening: Mapping[str, Any],
    fields: Sequence[str] | None,
    tokens: Tokenising | None,
    jobs: int,
    overwrite: bool,
    append: Append,
    layout: Mapping[str, Any],
) -> int:
    """Write the records of `inputs`, in stored order, to `folder`. Returns how many there were.

    `opening` has options for `Records`, and `layout` options for `ShardWriter`.
    """
    shard_size = checked_layout(**layout)[0]
    _check_apart(folder, [Location(name) for name in names_in(inputs)])
    previous = Output(folder, overwrite, append).previous
    with processes(jobs) as pool:
        index = build_index(inputs, executor=pool, **{name: opening[name] for name in opening if name != "files"})
    _check_apart(folder, [shard.location for shard in index.shards])
    job = _job_for(partial(Records, inputs, **opening), fields, tokens, previous)
    source = job.records.subset.source
    if jobs == 1:
        with (
            ShardWriter(
                folder.url, overwrite=overwrite, append=append, storage_options=folder.storage_options, **layout
            ) as writer,
            tqdm(total=len(source), desc="writing", unit=" records", unit_scale=True, disable=None) as bar,
        ):
            job.copy(writer, range(len(source)), bar.update)
    else:
        recipe = source.named_ranges(), source.fields, job.only_tokenised, tokens, job.first_key
        with processes(jobs, partial(_take_job, job)) as pool:
            write_parts(folder, _copy, _runs(source.blocks, jobs, shard_size), recipe, pool, overwrite, append, layout)
    return len(source)


class _Converted(NamedTuple):
    position: int
    key: str
    record: dict[str, Any]
    text: str


def _tokenised(records: Iterator[_Converted], tokens: Tokenising) -> Iterator[_Converted]:
    """Add the tokens. The tokenizer works on the next records while these are written and later ones are read."""
    with ThreadPoolExecutor(1) as thread:
        started = ((some, thread.submit(tokens.encoded, [one.text for one in some])) for some in _in_lists(records))
        for now, _ in pairwise(chain(started, [None])):
            assert now is not None
            for one, ids in zip(now[0], now[1].result(), strict=True):
                one.record[TOKENS] = ids
                yield one


def _in_lists(records: Iterator[_Converted]) -> Iterator[list[_Converted]]:
    """Enough records at a time to keep the tokenizer's threads busy, and few where they have large files."""
    some, size = [], 0
    for one in records:
        some.append(one)
        size += len(one.text) + sum(map(_size, one.record.values())) // _OTHER_BYTES_PER_CHARACTER
        if size >= _CHARACTERS_AT_ONCE or len(some) >= _RECORDS_AT_ONCE:
            yield some
            some, size = [], 0
    if some:
        yield some


def _size(value: Any) -> int:
    raw = value.data if isinstance(value, AsFile) else value
    return len(raw) if isinstance(raw, bytes | str) else getattr(value, "nbytes", 0)


@dataclass(frozen=True)
class _Job:
    """`index` is None for records that do not lie in shards. Those without keys are numbered from `first_key`."""

    records: Records
    index: Index | None
    convert: Converter
    only_tokenised: list[str]
    tokens: Tokenising | None
    first_key: int

    def copy(self, writer: ShardWriter, run: range, report: Callable[[], Any] = lambda: None) -> None:
        last_key, paths = None, paths_of(self.records.fields)
        converted = self._converted(run)
        for position, key, record, _ in _tokenised(converted, self.tokens) if self.tokens else converted:
            if key == last_key:  # Two input shards may each have this key, and so must two of ours.
                writer.end_shard()
            try:
                writer.write({KEY: key, **nest(record, paths)})
            except (TypeError, ValueError) as error:
                self._check_key(position, key)
                raise self._not_copied(position, error) from None
            last_key = key
            report()

    def _converted(self, run: range) -> Iterator[_Converted]:
        for position, found in zip(run, _flat(self.records.subset.source, run), strict=True):
            key = found.get(KEY)
            key = f"{self.first_key + position:09d}" if key is None else str(key).lstrip("/")  # as tar does
            try:
                record = self.convert(found)
                text = self.tokens.text_of(record) if self.tokens else ""
            except (TypeError, ValueError) as error:
                raise self._not_copied(position, error) from None
            for name in self.only_tokenised:
                del record[name]
            yield _Converted(position, key, record, text)

    def _check_key(self, position: int, key: str) -> None:
        """A column of keys can be left out, which the writer's own message does not know."""
        try:
            checked_key(key)
        except ValueError as error:
            if self.index is not None and not formats.class_of(self.index.format).has_keys:
                advice = "To number the records instead, name each of the other fields with --field"
                raise ValueError(f"{self._not_copied(position, error)}. {advice}") from None

    def _not_copied(self, position: int, error: Exception) -> ValueError:
        cause = error.__cause__ if type(error.__cause__) is type(error) else error
        return ValueError(f"{self._describe(position)} cannot be copied: {cause}")

    def _describe(self, position: int) -> str:
        """Count from 1 within a shard, which gives the line's number where no line is blank."""
        if self.index is None:
            return self.records.subset.describe(position)
        blocks = self.index.blocks
        shard = blocks.shard.item(blocks.records.cumsum().searchsorted(position, "right"))
        before = blocks.records[blocks.shard < shard].sum()
        return f"record number {position - before + 1:,} of {self.index.shards[shard].location}"


def _job_for(
    open_records: Callable[..., Records],
    fields: Sequence[str] | None,
    tokens: Tokenising | None,
    previous: Index | None,
) -> _Job:
    whole = open_records()
    index: Index | None = getattr(whole, "index", None)
    # A tar's keys are the names of its records. Elsewhere they are a column, which --field can leave out.
    keeps_keys = (
        index is not None
        and (formats.class_of(index.format).has_keys or fields is None or KEY in fields)
        and has_keys(index)
    )
    for name in fields or ():
        one_of("--field", name, [*whole.fields, *([TOKENS] if tokens else []), *([KEY] if keeps_keys else [])])
    # Among the named fields, "tokens" stands for the new ones.
    kept = [name for name in whole.fields if fields is None or (name in fields and not (tokens and name == TOKENS))]
    if tokens:
        tokens.check(whole.fields, kept)
    names = list(dict.fromkeys([*kept, *(tokens.text_fields if tokens else ())]))
    if not names:
        raise ValueError("the records of the input have no fields; check that it is the right one")
    files = file_codecs({name: whole.fields[name] for name in names})
    records = open_records(fields=[KEY, *names] if keeps_keys else names, decode=dict.fromkeys(files, False))
    # Files that are added to a field of plain bytes must be plain bytes too.
    plain = [name for name, field in previous.fields.items() if not field.codec] if previous else []
    convert = Converter(
        {name: records.fields[name] for name in names},
        {name: codec for name, codec in files.items() if name not in plain},
        _flat(records.subset.source, range(len(records))[:_SAMPLE]),
    )
    only_tokenised = [name for name in names if name not in (*kept, TOKENS)]
    return _Job(records, index, convert, only_tokenised, tokens, int(previous.blocks.records.sum()) if previous else 0)


def _flat(source: Source, run: range) -> Iterator[dict[str, Any]]:
    """The records with nested fields flat. Whole blocks at a time are quicker than iterating over `Records`."""
    with closing(source.open(Meter())) as reader:
        for ids in reads(source, run):
            table = reader.read(ids)
            for row in zip(*(column.values() for column in table.values()), strict=True):
                yield to_record(zip(table, row, strict=True))


_job: _Job


def _take_job(job: _Job) -> None:
    """The job has the whole index, so it is sent once rather than with each task."""
    global _job
    _job = job


def _copy(writer: ShardWriter, run: range) -> None:
    _job.copy(writer, run)


def _runs(blocks: BlockMap, jobs: int, shard_size: int) -> list[range]:
    """Cut the records into runs of about a shard, at least one per job, wherever reading can start."""
    can_start = (blocks.chains < 0) | (np.diff(blocks.chains, prepend=-1) != 0)
    total = int(blocks.sizes.sum())
    count = -(-total // (shard_size * jobs)) * jobs
    run_of_block = (edges_of(blocks.sizes)[:-1][can_start] * (count / max(total, 1))).astype(np.int64)
    firsts = blocks.edges[:-1][can_start][np.diff(run_of_block, prepend=-1) > 0]
    return [range(start, stop) for start, stop in pairwise([*firsts.tolist(), blocks.edges.item(-1)])]


def _check_apart(folder: Location, inputs: Sequence[Location]) -> None:
    def path(location: Location) -> str:
        return (os.path.realpath(location.url) if location.is_local else str(location)).rstrip("/") + "/"

    output = path(folder)
    for one in inputs:
        if path(one).startswith(output):
            raise ValueError(f"the output {folder} is or holds the input {one}; write to another folder")
        if output.startswith(path(one)):
            raise ValueError(f"the output {folder} would become part of the input {one}; write to a folder outside it")
