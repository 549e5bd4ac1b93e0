"""`ShardWriter`: records in, a committed dataset out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Literal, Self

from streambatch import formats
from streambatch.core.arguments import byte_size, listed, one_of
from streambatch.core.columns import KEY
from streambatch.core.main_script import before_writing
from streambatch.formats.base import MAX_BLOCK
from streambatch.index.manifest import MANIFEST
from streambatch.index.store import IndexBuilder
from streambatch.storage import Location
from streambatch.writer.members import RecordEncoder, checked_key
from streambatch.writer.output import Append, Output, already_exists, check_mode
from streambatch.writer.parts import part_file, part_name
from streambatch.writer.repeats import sum_as_text
from streambatch.writer.shard_file import ShardFile


class ShardWriter:
    """Writes records to a folder of shards, and commits them when it is closed.

    Use it in a `with` block: an exception there commits nothing and removes what was written. Sizes are uncompressed
    bytes. `overwrite` replaces a dataset, which stays readable until the commit; `append` adds shards to one, and
    refuses records that an earlier run has added unless it is "again". With `part`, closing finishes that part, and
    `streambatch.commit` later makes a dataset of the parts.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        shard_size: int | str = "256MB",
        block_size: int | str = "1MB",
        compression: Literal["zstd"] | None = "zstd",
        overwrite: bool = False,
        append: Append = False,
        part: str | int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        before_writing()
        self._shard_size, self._block_size, self._compress = checked_layout(shard_size, block_size, compression)
        self._folder = Location(url, storage_options)
        self._part = None if part is None else part_name(part)
        self._output = Output(self._folder, overwrite, append) if self._part is None else None
        if self._output is None:
            _check_part_output(self._folder, overwrite, append)
        previous = self._output.previous if self._output else None
        self._index = self._output.start_index() if self._output else IndexBuilder(self._folder, formats.OWN)
        self._encoder = RecordEncoder(self._output.previous_fields() if self._output else {})
        label = f"{self._part}-" if self._part else ""
        self._name_format = f"streambatch-{label}{os.urandom(6).hex()}-%05d.tar{'.zst' if self._compress else ''}"
        self._key_format = f"{label}%09d".encode()
        self._first = previous.manifest.records if previous else 0
        self._count = 0
        self._last_key = b""
        self._shard: ShardFile | None = None
        self._names: list[str] = []
        self._checksum = 0
        self._origin: str | None = None  # `write_parallel` sets it for its parts.
        self._state: Literal["open", "closed", "discarded"] = "open"

    def write(self, record: Mapping[str, Any]) -> None:
        """Add one record, copying its values. After a `ValueError` or `TypeError` writing can go on without it."""
        if self._state != "open":
            raise self._not_open()
        try:
            key = self._key(record)
            data, classified, checksum = self._encoder.encode(key, record)
        except (TypeError, ValueError) as error:
            which = f" of part {self._part!r}" if self._part else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"record {self._count}{which} for {self._folder}: {error}") from error
        try:
            if self._shard and self._shard.raw_size + len(data) > self._shard_size:
                self.end_shard()
            (self._shard or self._start_shard()).add(data, classified)
        except BaseException:
            self._discard()
            raise
        self._count += 1
        self._checksum += checksum
        self._last_key = key

    def write_all(self, records: Iterable[Any], names: Sequence[str] | None = None) -> None:
        """Add every record of an iterable or a map-style dataset. `names` are the fields of records that are tuples."""
        if isinstance(records, Mapping | str | bytes):
            raise TypeError(f"write_all takes many records, not a {type(records).__name__}; use write for one record")
        if names is not None and (isinstance(names, str) or len(set(names)) != len(names)):
            raise ValueError(f"names must be a list of different field names, not {names!r}")
        for record in _each(records):
            self.write(record if names is None else self._named(record, names))

    def end_shard(self) -> None:
        """Make the next record the first of a new shard."""
        if self._shard:
            try:
                self._index.add(self._shard.finish())
            except BaseException:
                self._discard()
                raise
        self._shard, self._last_key = None, b""

    def close(self) -> None:
        """Commit the dataset, or finish the part."""
        if self._state == "closed":
            return
        if self._state == "discarded":
            raise self._not_open()
        try:
            self.end_shard()
            notes = self._checked_notes()
        except BaseException:
            self._discard()
            raise
        # From here on the shards stay whatever happens: a request that failed may have stored the manifest anyway.
        self._state = "discarded"
        try:
            index = self._index.save(notes, part_file(self._part) if self._part else MANIFEST)
        finally:
            self._index.close()
        self._state = "closed"
        if self._output:
            self._output.sweep(index)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif self._state == "open":
            self._discard()

    def _checked_notes(self) -> dict[str, Any]:
        checksum = sum_as_text(self._checksum)
        if self._output is None:
            return {"origin": self._origin, "checksum": checksum}
        return self._output.prepare_commit(self._names, {"these very records": checksum} if self._count else {})

    def _key(self, record: Mapping[str, Any]) -> bytes:
        if type(record) is not dict and not isinstance(record, Mapping):
            raise TypeError(f"it is a {type(record).__name__}, not a dict; for tuples use write_all(..., names=[...])")
        key = checked_key(record[KEY]) if KEY in record else self._key_format % (self._first + self._count)
        if key == self._last_key:
            raise ValueError(
                f"it has the key {key.decode()!r} of the record before it, so tar readers would merge the two; "
                "give it another"
            )
        return key

    def _named(self, record: Any, names: Sequence[str]) -> dict[str, Any]:
        values = record if isinstance(record, tuple | list) else (record,)
        if isinstance(record, Mapping) or len(values) != len(names):
            found = "is a dict" if isinstance(record, Mapping) else f"has {len(values)} values"
            raise ValueError(f"record {self._count} {found}, but names={listed(names)} expects tuples of {len(names)}")
        return dict(zip(names, values, strict=True))

    def _start_shard(self) -> ShardFile:
        self._names.append(self._name_format % len(self._names))
        self._shard = ShardFile(self._folder / self._names[-1], self._block_size, self._compress)
        return self._shard

    def _discard(self) -> None:
        self._state = "discarded"
        self._index.close()
        shard, self._shard = self._shard, None
        if shard:
            shard.discard()
        with suppress(OSError):  # The next commit removes whatever stays.
            for name in self._names:
                (self._folder / name).remove()

    def _not_open(self) -> ValueError:
        state = "is closed" if self._state == "closed" else "has failed and committed nothing"
        return ValueError(f"the writer of {self._folder} {state}; make a new ShardWriter")


def checked_layout(shard_size: int | str, block_size: int | str, compression: str | None) -> tuple[int, int, bool]:
    sizes = byte_size("shard_size", shard_size), byte_size("block_size", block_size)
    if sizes[1] > MAX_BLOCK:
        raise ValueError(f'block_size={block_size!r} is above the limit of {MAX_BLOCK:,} bytes; try "1MB"')
    return *sizes, one_of("compression", compression, ("zstd", None)) is not None


def _check_part_output(folder: Location, overwrite: bool, append: Append) -> None:
    """Fail now rather than at the commit, but without a listing, which thousands of parts would each repeat."""
    check_mode(overwrite, append)
    if not (overwrite or append):
        with suppress(FileNotFoundError, PermissionError):  # S3 may refuse to say that a file is missing.
            (folder / MANIFEST).stat()
            raise already_exists(folder)


def _each(records: Any) -> Iterator[Any]:
    """A map-style dataset ends at its length: it need not raise `IndexError` there."""
    if not hasattr(records, "__iter__") and hasattr(records, "__len__"):
        return (records[i] for i in range(len(records)))
    iterator: Iterator[Any] = iter(records)
    return iterator
