"""Copying any readable source into a dataset, with tokens added on the way."""

import datetime
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from tqdm import tqdm

from streambatch.arguments import one_of
from streambatch.columns import KEY
from streambatch.formats import codecs
from streambatch.formats.base import SEEKABLE, Blocks
from streambatch.index import build_index
from streambatch.index.discover import names_in
from streambatch.index.manifest import OWN_FORMAT
from streambatch.records import Records
from streambatch.storage import Location
from streambatch.writer.output import Output
from streambatch.writer.parallel import write_parts
from streambatch.writer.shard_writer import ShardWriter, checked_layout
from streambatch.writer.tokens import Tokens
from streambatch.writer.values import AsJson


def repack(
    inputs: Sequence[str],
    folder: Location,
    *,
    fields: Sequence[str] | None,
    tokens: Tokens | None,
    jobs: int,
    overwrite: bool,
    append: bool,
    layout: Mapping[str, Any],
) -> int:
    """Write the records of `inputs`, in stored order, to `folder`. Returns how many there were."""
    shard_size = checked_layout(**layout)[0]
    _check_apart(folder, [Location(name) for name in names_in(inputs)])
    previous = Output(folder, overwrite, append).previous
    with _pool(jobs) if jobs > 1 else nullcontext() as pool:
        index = build_index(inputs, executor=pool, storage_options=folder.storage_options)
    _check_apart(folder, [shard.location for shard in index.shards])
    for name in fields or ():
        one_of("--field", name, index.fields)
    names = [name for name in index.fields if name != KEY and (fields is None or name in fields)]
    if tokens:
        tokens.check({name: index.fields[name] for name in names})
    has_keys = index.format in (OWN_FORMAT, "webdataset") or KEY in index.fields
    records = Records(
        inputs,
        fields=[KEY, *names] if has_keys else names,
        decode=index.format != "webdataset",
        storage_options=folder.storage_options,
    )
    job = _Job(records, names, tokens, previous.manifest.records if previous else 0)
    if jobs == 1:
        options = {"overwrite": overwrite, "append": append, "storage_options": folder.storage_options, **layout}
        with (
            ShardWriter(folder.url, **options) as writer,
            tqdm(total=len(records), desc="writing", unit=" records", unit_scale=True, disable=None) as bar,
        ):
            job.copy(writer, range(len(records)), bar.update)
    else:
        recipe = records.index.fingerprint, names, tokens, job.first_key
        with _pool(jobs, initializer=_start_worker, initargs=(job,)) as pool:
            write_parts(
                folder, _copy, _runs(records.index.blocks, jobs, shard_size), recipe, pool, overwrite, append, layout
            )
    return len(records)


def _pool(jobs: int, **options: Any) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), **options)


@dataclass(frozen=True)
class _Job:
    records: Records
    names: list[str]
    tokens: Tokens | None
    first_key: int

    def copy(self, writer: ShardWriter, run: range, report: Callable[[], Any] = lambda: None) -> None:
        last_key = None
        for position, record in zip(run, self._read(run), strict=True):
            key = record.setdefault(KEY, f"{self.first_key + position:09d}")
            if key == last_key:  # Two input shards may each have this key, and so must two of ours.
                writer.end_shard()
            writer.write(record)
            last_key = key
            report()

    def _read(self, run: range) -> Iterator[dict[str, Any]]:
        converters = {name: self._converter(name) for name in self.names}
        for found in self.records[run.start : run.stop]:
            record = {
                name: None if found.get(name) is None else convert(found[name]) for name, convert in converters.items()
            }
            if self.tokens:
                self.tokens.add_to(record)
            yield record | {KEY: found[KEY]} if KEY in found else record

    def _converter(self, name: str) -> Callable[[Any], Any]:
        """How to get a value that `ShardWriter` takes. A field that is JSON anywhere is JSON throughout."""
        index = self.records.index
        if index.format == "webdataset":
            kind, decode = codecs.kind(name), codecs.decoder(name)
            if kind in ("bytes", "other"):
                return bytes
            return (lambda data: AsJson(decode(data))) if kind == "json" else decode
        plain = _plain if index.format == "parquet" else lambda value: value
        return (lambda value: AsJson(plain(value))) if index.fields[name].kind == "json" else plain


def _plain(value: Any) -> Any:
    """Parquet's dates, times, decimals and UUIDs as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, Decimal | UUID | datetime.timedelta) else value


_job: _Job


def _start_worker(job: _Job) -> None:
    """The job has the whole index, so it is sent once rather than with each task."""
    global _job
    _job = job


def _copy(writer: ShardWriter, run: range) -> None:
    _job.copy(writer, run)


def _runs(blocks: Blocks, jobs: int, shard_size: int) -> list[range]:
    """Cut the records into runs of about a shard, at least one per job, wherever reading can start."""
    starts = (blocks.chain == SEEKABLE) | (np.diff(blocks.shard, prepend=-1) != 0)
    starts |= np.diff(blocks.chain, prepend=SEEKABLE) != 0
    total = int(blocks.raw_size.sum())
    count = -(-total // (shard_size * jobs)) * jobs
    shares = ((blocks.raw_size.cumsum() - blocks.raw_size)[starts] * (count / max(total, 1))).astype(np.int64)
    firsts = (blocks.records.cumsum() - blocks.records)[starts][np.diff(shares, prepend=-1) > 0]
    return list(itertools.starmap(range, itertools.pairwise([*firsts.tolist(), int(blocks.records.sum())])))


def _check_apart(folder: Location, inputs: Sequence[Location]) -> None:
    def path(location: Location) -> str:
        return (os.path.realpath(location.url) if location.is_local else str(location)).rstrip("/") + "/"

    output = path(folder)
    for one in inputs:
        if path(one).startswith(output):
            raise ValueError(f"the output {folder} is or holds the input {one}; write to another folder")
        if output.startswith(path(one)):
            raise ValueError(f"the output {folder} would become part of the input {one}; write to a folder outside it")
