"""Lengths that a user's function gives to decoded records, worked out once per shard and kept in the cache."""

import io
import itertools
import json
import math
import reprlib
import shlex
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.arguments import listed
from streambatch.core.checksum import checksum
from streambatch.core.columns import Array, Table, to_record
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import SEEKABLE, Block, FetchedBlock, FetchedBlocks, Shard
from streambatch.formats.decoding import Decoding
from streambatch.formats.streams import changed
from streambatch.index import work
from streambatch.index.digest import function_digest
from streambatch.index.manifest import fields_to_json
from streambatch.index.merge import narrowest
from streambatch.index.model import Index
from streambatch.storage import Location

LengthFunction: TypeAlias = Callable[[dict[str, Any]], float]

SAMPLE = 8
"""Kept lengths are used only if the function still gives them for this many records."""

_UNREADABLE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)


@dataclass(frozen=True, eq=False)
class WithLengths(Index):
    """An index together with lengths that lie in files of the cache. They go before fields of the same name."""

    base: Index
    files: Mapping[str, Path]

    def lengths(self, name: str, axis: int = 0) -> Array:
        if name not in self.files:
            try:
                return self.base.lengths(name, axis)
            except ValueError as error:
                raise type(error)(f"{error}; length functions gave {listed(self.files)}") from None
        if axis not in (0, -1):
            raise ValueError(f"{name!r} has no axis {axis}, because it is the result of a function")
        parts = _load(self.files[name])
        if not parts:
            raise DataError(f"the lengths in {Location(self.files[name])} are damaged or gone; open the source again")
        return _narrowed(np.concatenate([parts[key] for key in shard_keys(self.base)]))

    def values(self, name: str) -> Array:
        if name not in self.files:
            return self.base.values(name)
        lengths = self.lengths(name)
        return lengths.astype(np.int64) if lengths.dtype.kind == "u" else lengths


class _Task(NamedTuple):
    format: str
    fields: Mapping[str, Field]
    shard: Shard
    blocks: list[Block]


def check_functions(lengths: Any) -> dict[str, LengthFunction]:
    lengths = {} if lengths is None else lengths
    if not isinstance(lengths, Mapping) or not all(
        isinstance(k, str) and k and callable(f) for k, f in lengths.items()
    ):
        raise TypeError(f'lengths must map names to functions of a record, as in {{"tokens": count}}, not {lengths!r}')
    return dict(lengths)


def with_lengths(index: Index, functions: Mapping[str, LengthFunction], how: work.Work) -> Index:
    """Add the functions' lengths, and those that the `index` command left in the cache for this dataset."""
    digests = {name: function_digest(function) for name, function in functions.items()}
    files = {name: _cached(index, name, function, digests[name], how) for name, function in functions.items()}
    files = {**{name: file for name, file in _published(index).items() if file.exists()}, **files}
    work.mark_used(*files.values())
    return (
        WithLengths(index.format, index.fields, index.shards, index.blocks, index.fingerprint, index, files)
        if files
        else index
    )


def publish(index: Index) -> None:
    """Let this user open the dataset with its present lengths without passing their functions."""
    if isinstance(index, WithLengths):
        digests = {name: file.parent.name for name, file in index.files.items()}
        Location(_names_file(index)).write(json.dumps(digests).encode())


def _published(index: Index) -> dict[str, Path]:
    try:
        return {name: _file(index, digest) for name, digest in json.loads(_names_file(index).read_bytes()).items()}
    except _UNREADABLE:
        return {}


def _names_file(index: Index) -> Path:
    return work.cache_folder("lengths-1", f"{index.fingerprint}.json")


def _file(index: Index, digest: str) -> Path:
    return work.cache_folder("lengths-1", digest, f"{index.fingerprint}.npz")


def _cached(index: Index, name: str, function: LengthFunction, digest: str, how: work.Work) -> Path:
    file, keys = _file(index, digest), shard_keys(index)

    def is_current() -> bool:
        parts = {} if how.force else _load(file)
        return parts.keys() == set(keys) and still_gives(index, name, function, parts)

    if is_current():
        return file
    with work.taking_turns(file.parent):
        if not is_current():
            earlier = (_load(other) for other in work.last_used(file.parent, "*.npz"))
            parts = measure(index, name, function, earlier, how)
            out = io.BytesIO()
            counts, values = [len(part) for part in parts.values()], np.concatenate(list(parts.values()))
            np.savez(out, keys=list(parts), counts=counts, values=values)
            Location(file).write(out.getvalue())
            work.remove_unused(file.parent)
    return file


def _load(file: Path) -> dict[str, Array]:
    """The lengths by shard, or none if the file is missing or fails the checksums that a zip file has."""
    with suppress(*_UNREADABLE), file.open("rb") as stream, np.load(stream) as arrays:
        return dict(zip(arrays["keys"].tolist(), np.split(arrays["values"], arrays["counts"].cumsum()), strict=False))
    return {}


def shard_keys(index: Index) -> list[str]:
    """For each shard, a name that changes with its decoded records."""
    schema = json.dumps([index.format, fields_to_json(index.fields)]).encode()
    checksums = np.split(index.blocks.checksum, _edges(index)[1:-1])
    return [xxhash.xxh3_128_hexdigest(schema + part.tobytes()) for part in checksums]


def measure(
    index: Index, name: str, function: LengthFunction, earlier: Iterable[Mapping[str, Array]], how: work.Work
) -> dict[str, Array]:
    """Lengths by `shard_keys`. Only shards that no `earlier` results of this function cover are read."""
    numbers = {key: number for number, key in enumerate(shard_keys(index))}
    known: dict[str, Array] = {}
    for parts in () if how.force else earlier:
        parts = {key: part for key, part in parts.items() if key in numbers and key not in known}
        if parts and still_gives(index, name, function, parts):
            known |= parts
    missing, edges = [key for key in numbers if key not in known], _edges(index)
    sizes = [index.shards[numbers[key]].size for key in missing]
    home = getattr(function, "__module__", None), getattr(function, "__qualname__", "<")
    spec = "MODULE:FUNCTION" if home[0] in (None, "__main__") or "<" in home[1] else f"{home[0]}:{home[1]}"
    how.check_limit(sum(sizes), f" --length {shlex.quote(f'{name}={spec}')}")
    tasks = [_task(index, numbers[key], edges) for key in missing]
    results = how.map(partial(_measure_shard, name, function), tasks, sizes, f"measuring {name!r}")
    fresh = dict(zip(missing, results, strict=True))
    if not still_gives(index, name, function, fresh):
        raise ValueError(
            f"the length function {name!r} gives different results for the same record; make it repeatable"
        )
    return {key: known[key] if key in known else fresh[key] for key in numbers}


def still_gives(index: Index, name: str, function: LengthFunction, parts: Mapping[str, Array]) -> bool:
    """Try a few records, to notice changes that the function's digest cannot, such as a new tokenizer file."""
    for number, key in enumerate(shard_keys(index)):
        if len(parts.get(key, ())):
            with closing(_lengths(name, function, _task(index, number, _edges(index)), lambda size: None)) as lengths:
                return np.array_equal(list(itertools.islice(lengths, SAMPLE)), parts[key][:SAMPLE])
    return True


def _edges(index: Index) -> list[int]:
    edges: list[int] = index.blocks.shard.searchsorted(np.arange(len(index.shards) + 1)).tolist()
    return edges


def _task(index: Index, shard: int, edges: Sequence[int]) -> _Task:
    blocks = [index.blocks[number] for number in range(edges[shard], edges[shard + 1])]
    return _Task(index.format, index.fields, index.shards[shard], blocks)


def _measure_shard(name: str, function: LengthFunction, task: _Task, advance: work.Advance) -> Array:
    return _narrowed(np.fromiter(_lengths(name, function, task, advance), np.float64))


def _narrowed(lengths: Array) -> Array:
    whole = narrowest(0, int(lengths.max(initial=0)))
    return lengths.astype(whole) if whole and (lengths.dtype.kind == "u" or not (lengths % 1).any()) else lengths


def _lengths(name: str, function: LengthFunction, task: _Task, advance: work.Advance) -> Generator[float, None, None]:
    with closing(_tables(task, advance)) as tables:
        rows = (zip(table, row, strict=True) for table in tables for row in _rows(table))
        for number, row in enumerate(rows):
            where, record = f"record {number:,} of {task.shard.location}", {}
            try:
                record = to_record(row)
                length = function(record)
            except Exception as error:
                raise ValueError(
                    f"the length function {name!r} failed on {where} with {type(error).__name__}: {str(error)!r}; "
                    f"the fields are {listed(record or task.fields)}"
                ) from error
            if isinstance(length, bool) or not isinstance(length, Real) or not 0 <= float(length) < math.inf:
                raise ValueError(
                    f"the length function {name!r} returned {reprlib.repr(length)} for {where}; "
                    "it must return a finite number of zero or more"
                )
            yield float(length)


def _rows(table: Table) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.values() for column in table.values()), strict=True)


def _tables(task: _Task, advance: work.Advance) -> Generator[Table, None, None]:
    reader, shard = formats.get(task.format, task.fields, Decoding()), task.shard
    for chain, blocks in itertools.groupby(task.blocks, lambda block: block.chain):
        with nullcontext() if chain == SEEKABLE else closing(reader.open(shard, chain)) as cursor:
            for block in blocks:
                yield cursor.read(block) if cursor else reader.decode(FetchedBlocks.of(_piece(shard, block)))
                advance(block.size)


def _piece(shard: Shard, block: Block) -> FetchedBlock:
    data = np.empty(block.size, np.uint8)
    shard.location.read_into(data.data, block.offset)
    if checksum(data.data) != block.checksum:
        raise changed(shard, block.offset)
    return FetchedBlock(shard, block, data)
