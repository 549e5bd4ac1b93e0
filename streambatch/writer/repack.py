"""Copying any readable source into a dataset, with tokens added on the way."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from streambatch.core.arguments import one_of
from streambatch.core.columns import KEY
from streambatch.formats.base import SEEKABLE, Blocks
from streambatch.index import build_index
from streambatch.index.discover import names_in
from streambatch.index.manifest import OWN_FORMAT
from streambatch.index.work import processes
from streambatch.records import Records
from streambatch.storage import Location
from streambatch.writer.convert import binary_structs, converter
from streambatch.writer.output import Output
from streambatch.writer.parallel import write_parts
from streambatch.writer.shard_writer import ShardWriter, checked_layout
from streambatch.writer.tokens import TOKENS, Tokens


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
    with processes(jobs) as pool:
        index = build_index(inputs, executor=pool, storage_options=folder.storage_options)
    _check_apart(folder, [shard.location for shard in index.shards])
    for name in fields or ():
        one_of("--field", name, index.fields)
    kept = [name for name in index.fields if name != KEY and (fields is None or name in fields)]
    if tokens:
        tokens.check(index.fields, kept)
    names = list(dict.fromkeys([*kept, *(tokens.text_fields if tokens else ())]))
    if not names:
        raise ValueError("the records of the input have no fields; check that it is the right one")
    has_keys = index.format in (OWN_FORMAT, "webdataset") or KEY in index.fields
    records = Records(
        inputs,
        fields=[KEY, *names] if has_keys else names,
        decode=index.format != "webdataset",
        storage_options=folder.storage_options,
    )
    first_key = previous.manifest.records if previous else 0
    dropped = [name for name in names if name not in (*kept, TOKENS)]
    job = _Job(records, names, dropped, binary_structs(index), tokens, first_key)
    if jobs == 1:
        options = {"overwrite": overwrite, "append": append, "storage_options": folder.storage_options, **layout}
        with (
            ShardWriter(folder.url, **options) as writer,
            tqdm(total=len(records), desc="writing", unit=" records", unit_scale=True, disable=None) as bar,
        ):
            job.copy(writer, range(len(records)), bar.update)
    else:
        recipe = records.index.fingerprint, kept, tokens, first_key
        with processes(jobs, partial(_take_job, job)) as pool:
            write_parts(
                folder, _copy, _runs(records.index.blocks, jobs, shard_size), recipe, pool, overwrite, append, layout
            )
    return len(records)


@dataclass(frozen=True)
class _Job:
    records: Records
    names: list[str]
    only_tokenised: list[str]
    structs: dict[str, list[str]]
    tokens: Tokens | None
    first_key: int

    def copy(self, writer: ShardWriter, run: range, report: Callable[[], Any] = lambda: None) -> None:
        last_key, convert = None, converter(self.records.index, self.names, self.structs)
        for position, found in zip(run, self.records[run.start : run.stop], strict=True):
            key = found.get(KEY, f"{self.first_key + position:09d}")
            if isinstance(key, str):
                key = key.lstrip("/")  # as tar does
            if key == last_key:  # Two input shards may each have this key, and so must two of ours.
                writer.end_shard()
            try:
                record = convert(found)
                if self.tokens:
                    self.tokens.add_to(record)
                for name in self.only_tokenised:
                    del record[name]
                writer.write({KEY: key, **record})
            except (TypeError, ValueError) as error:
                cause = error.__cause__ if type(error.__cause__) is type(error) else error
                raise ValueError(f"{self._describe(position)} cannot be copied: {cause}") from None
            last_key = key
            report()

    def _describe(self, position: int) -> str:
        """Count from 1 within a file, which gives the line's number where no line is blank."""
        index = self.records.index
        shard = index.blocks.shard.item(index.blocks.records.cumsum().searchsorted(position, "right"))
        before = index.blocks.records[index.blocks.shard < shard].sum()
        return f"record number {position - before + 1:,} of {index.shards[shard].location}"


_job: _Job


def _take_job(job: _Job) -> None:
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
