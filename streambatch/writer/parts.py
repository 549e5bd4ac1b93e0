"""Parts: runs of shards that separate processes write, and that one call commits as a dataset."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from streambatch.core import schema
from streambatch.core.arguments import listed, whole_number
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.index import store
from streambatch.index.base import ShardIndex
from streambatch.index.stored import StoredIndex
from streambatch.index.unmerge import shard_indexes
from streambatch.storage import Location
from streambatch.writer.output import Append, Output
from streambatch.writer.repeats import sum_as_text

_PART_FILE = re.compile(r"streambatch-part-([\w-]+)\.json")
_AT_ONCE = 16


@dataclass(frozen=True)
class Part:
    index: StoredIndex
    shards: list[ShardIndex]

    @property
    def origin(self) -> str | None:
        """A digest of the function, input and settings from which `write_parallel` made the part."""
        return self.index.manifest.notes.get("origin")

    @property
    def checksum(self) -> str | None:
        """The checksum of its records, which a part need not have."""
        return self.index.manifest.notes.get("checksum")


def part_name(part: str | int) -> str:
    name = part if isinstance(part, str) else f"{whole_number('part', part, least=0):05d}"
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ValueError(f"part={part!r} cannot go into a file name; use up to 64 letters, digits, '_' and '-'")
    return name


def part_file(name: str) -> str:
    return f"streambatch-part-{name}.json"


def commit(
    url: str | os.PathLike[str],
    parts: Iterable[str | int],
    *,
    overwrite: bool = False,
    append: Append = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Make a dataset of the parts that `ShardWriter(url, part=...)` wrote, in the order given.

    Nothing is committed unless every one of them is finished. Other finished parts stay for a later commit. Returns
    the number of records in the dataset.
    """
    if isinstance(parts, str | int):
        raise TypeError(f"parts must be a list of names or numbers, such as range(8), not {parts!r}")
    names = [part_name(part) for part in parts]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the parts {listed(twice)} are listed more than once; list each once")
    output = Output(Location(url, storage_options), overwrite, append)
    index = commit_parts(output, dict.fromkeys(names))
    found = {match[1] for file in output.files if (match := _PART_FILE.fullmatch(file))}
    others = sorted(found - set(names))
    kept = [part.index for part in load_parts(output, others) if part]
    output.sweep(index, *kept, also=[part_file(name) for name in others])
    return index.manifest.records


def commit_parts(output: Output, origins: Mapping[str, str | None]) -> StoredIndex:
    """Commit parts by name. An origin that is not None must be the one that its part was written with.

    A part whose shards the dataset has already was left by a commit that crashed at its very end, and is passed over.
    """
    checksums: dict[str, str] = {}
    total = 0
    fields = output.previous_fields()
    shards: list[str] = []
    with closing(output.start_index()) as builder:
        for (name, origin), part in zip(origins.items(), load_parts(output, list(origins)), strict=True):
            if part is None or origin not in (None, part.origin):
                raise _not_finished(output, name)
            if output.committed_shards.issuperset(part.index.shards.names):
                continue
            fields = _joined(fields, part.index.provisional_fields(), name)
            shards += part.index.shards.names
            for one in part.shards:
                builder.add(one)
            if part.checksum:
                checksums[f"the records of part {name!r}"] = part.checksum
                total += int(part.checksum, 16)
            if origin:
                checksums[f"the records of the input of part {name!r}"] = origin
        if total:
            checksums = {"the records of these parts": sum_as_text(total), **checksums}
        return builder.save(output.prepare_commit(shards, checksums))


def _not_finished(output: Output, name: str) -> DataError:
    """A commit uses up its parts, so one that is run again finds none."""
    was_committed = any(shard.rsplit("-", 2)[0] == f"streambatch-{name}" for shard in output.committed_shards)
    unless = ", unless it is the part of that name that the dataset already has" if was_committed else ""
    return DataError(f"part {name!r} of {output.folder} is not finished, so nothing was committed; write it{unless}")


def load_parts(output: Output, names: Sequence[str]) -> Iterator[Part | None]:
    """Each part, or None if it is not finished or has been damaged since."""

    def load(name: str) -> Part | None:
        if part_file(name) not in output.files:
            return None
        try:
            index = store.load(output.folder, part_file(name))
            return Part(index, list(shard_indexes(index)))
        except (DataError, FileNotFoundError):
            return None

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for start in range(0, len(names), _AT_ONCE):
            yield from threads.map(load, names[start : start + _AT_ONCE])


def _joined(fields: dict[str, Field], more: dict[str, Field], part: str) -> dict[str, Field]:
    if not fields or not more:
        return fields or more
    try:
        return schema.merge_alike(fields, more, stored=True)
    except ValueError as error:
        raise ValueError(
            f"the earlier records and part {part!r} do not agree: {error}; write the part again with the same fields, "
            "in the same order and of the same kinds"
        ) from None
