"""Writing one dataset from many tasks, on any executor."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from functools import partial
from typing import Any, Literal, TypeVar

from tqdm import tqdm

from streambatch.index.digest import strict_digest
from streambatch.storage import Location, Stat
from streambatch.writer.output import Append, Output
from streambatch.writer.parts import commit_parts, load_parts, part_name
from streambatch.writer.shard_writer import ShardWriter, checked_layout

T = TypeVar("T")


def write_parallel(
    url: str | os.PathLike[str],
    function: Callable[[T], Iterable[Mapping[str, Any]]],
    inputs: Iterable[T],
    *,
    executor: Executor | None = None,
    version: str = "",
    shard_size: int | str = "256MB",
    block_size: int | str = "1MB",
    compression: Literal["zstd"] | None = "zstd",
    overwrite: bool = False,
    append: Append = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Write the records of `function(input)` for every input, in the inputs' order, and commit them.

    Each input is one task on `executor` (or in this process) and one part, so make it worth a shard or more. After a
    failure, the same call skips the parts that were finished, unless the function, the input or a setting has
    changed. Change `version` when something else has, such as a remote file. Returns the dataset's number of records.
    """
    if isinstance(inputs, str | bytes):
        raise TypeError(f"inputs must be a list of inputs, not {type(inputs).__name__}")
    return write_parts(
        Location(url, storage_options), partial(_write_records, function), list(inputs), (function, version), executor,
        overwrite, append, {"shard_size": shard_size, "block_size": block_size, "compression": compression},
    )  # fmt: skip


def write_parts(
    folder: Location,
    fill: Callable[[ShardWriter, T], None],
    inputs: Sequence[T],
    recipe: Any,
    executor: Executor | None,
    overwrite: bool,
    append: Append,
    layout: Mapping[str, Any],
) -> int:
    """Call `fill` for every input that has no finished part made by the same `recipe`, then commit."""
    job = strict_digest((recipe, checked_layout(**layout)))
    origins = {part_name(n): strict_digest((job, item, _folder_stamp(item))) for n, item in enumerate(inputs)}
    output = Output(folder, overwrite, append)
    finished = _finished(output, origins)
    # This also catches a function whose records differ from run to run, and does so before any work.
    unfinished = {f"input number {n}": origins[name] for n, name in enumerate(origins) if name not in finished}
    if repeated := output.first_repeat(unfinished):
        raise FileExistsError(
            f"{folder} already has what this function makes of {repeated}, so nothing was added. If this append was "
            "run again after a crash, it is complete. Otherwise pass only the new inputs, a new version= if what they "
            'stand for has changed, or append="again" to add the same records once more'
        )
    tasks = [
        partial(_write_part, folder, name, origin, layout, fill, item)
        for (name, origin), item in zip(origins.items(), inputs, strict=True)
        if name not in finished
    ]
    with tqdm(total=len(inputs), initial=len(finished), desc="writing", unit="part", disable=None) as bar:
        for _ in _run(tasks, executor):
            bar.update()
    output = Output(folder, overwrite, append)
    index = commit_parts(output, origins)
    output.sweep(index)
    return index.manifest.records


def _folder_stamp(item: Any) -> list[tuple[str, Stat]]:
    """An input that is a local folder stands for the files in it."""
    if not (isinstance(item, str | os.PathLike) and os.path.isdir(item)):
        return []
    return [(file.url, stat) for file, stat in Location(item).files()]


def _finished(output: Output, origins: Mapping[str, str]) -> set[str]:
    """The parts that an earlier run left whole. One that it also committed counts, unless a repeat is wanted."""
    usable = output.files.keys() - (output.committed_shards if output.may_repeat else set())
    return {
        name
        for name, part in zip(origins, load_parts(output, list(origins)), strict=True)
        if part and part.origin == origins[name] and usable.issuperset(part.index.shards.names)
    }


def _run(tasks: Sequence[Callable[[], None]], executor: Executor | None) -> Iterator[None]:
    if executor is None:
        yield from (task() for task in tasks)
        return
    futures = [executor.submit(_call, task, os.urandom(8)) for task in tasks]
    try:
        yield from (future.result() for future in as_completed(futures))
    finally:
        for future in futures:
            future.cancel()


def _call(task: Callable[[], None], attempt: bytes) -> None:
    """`attempt` makes every call a new one to Dask, which would answer an equal call from memory."""
    task()


def _write_part(
    folder: Location, name: str, origin: str, layout: Mapping[str, Any], fill: Callable[[ShardWriter, T], None], item: T
) -> None:
    with ShardWriter(folder.url, part=name, overwrite=True, storage_options=folder.storage_options, **layout) as writer:
        writer._origin = origin
        fill(writer, item)


def _write_records(function: Callable[[T], Iterable[Mapping[str, Any]]], writer: ShardWriter, item: T) -> None:
    records = function(item)
    if isinstance(records, Mapping) or records is None:
        raise TypeError(f"the function returned {type(records).__name__}; it must yield records, or return a list")
    writer.write_all(records)
