"""One Arrow file, of which any batch can be read without those before it."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa

from streambatch.core.checksum import checksum
from streambatch.formats.arrow_messages import FILE_MAGIC
from streambatch.formats.arrow_tables import NO_THREADS, check_names, named_ranges
from streambatch.formats.base import Shard
from streambatch.formats.streams import changed


@dataclass
class FileNotes:
    """What reading needs besides a block. A part of the file is given as its offset, size and checksum.

    Attributes:
        schema: The part that holds the schema: a stream's first message, or a file's footer.
        dictionaries: For each such message, the offset from which it holds, its id, whether it only adds, and its part.
        large: For each large batch, its first chain and its offset.
        rows: The number of rows in the file.
        first_rows: The number of a batch's first row by its offset, only if the file has `named_ranges`.
    """

    schema: list[int]
    is_stream: bool
    dictionaries: list[list[int]] = field(default_factory=list)
    large: list[list[int]] = field(default_factory=list)
    rows: int = 0
    first_rows: dict[str, int] = field(default_factory=dict)


class _InTurn:
    """A file of some runs of whole messages. pyarrow keeps what `read` gives it, so the bytes are never copied."""

    closed = False

    def __init__(self, parts: list[Any]) -> None:
        self._parts = [memoryview(part) for part in parts]

    def read(self, size: int) -> memoryview:
        while len(self._parts) > 1 and not self._parts[0]:
            del self._parts[0]
        found, self._parts[0] = self._parts[0][:size], self._parts[0][size:]
        return found


class ArrowFile:
    """Has pyarrow read any batch of a file, by putting the schema and the batch's dictionaries in front of it."""

    def __init__(self, shard: Shard, notes: FileNotes) -> None:
        self.shard, self.notes = shard, notes
        self._part = lru_cache(64)(self._read_part)
        self._schema_message = data = self._part(*notes.schema)
        if not notes.is_stream:
            self._schema_message = pa.ipc.open_file(FILE_MAGIC + bytes(2) + data).schema.serialize().to_pybytes()
        self.schema = pa.ipc.open_stream(self._schema_message).schema
        self.ranges = named_ranges(self.schema)
        check_names(self.schema.names)

    def _read_part(self, offset: int, size: int, expected: int) -> bytes:
        data = self.shard.location.read(offset, offset + size)
        if checksum(data) != expected:
            raise changed(self.shard, offset)
        return data

    def offset_of(self, chain: int) -> int:
        """Where the large batch starts that a chain lies in."""
        return self.notes.large[bisect_right(self.notes.large, chain, key=lambda entry: entry[0]) - 1][1]

    def rows(self, offset: int, messages: Any) -> Any:
        """The rows in the bytes of some batches, the first of which lies at `offset`."""
        stream = _InTurn([*self.messages_before(offset), messages])
        return pa.ipc.open_stream(pa.PythonFile(stream, "r"), options=NO_THREADS).read_all()

    def first_row(self, offset: int) -> int:
        """The number in the file of a batch's first row. It is known only where `ranges` need it."""
        return self.notes.first_rows.get(str(offset), 0)

    def messages_before(self, offset: int) -> list[bytes]:
        """The schema, and the dictionaries that hold for the batch at `offset`."""
        parts: dict[int, list[list[int]]] = {}
        for start, number, adds, *part in self.notes.dictionaries:
            if start <= offset:
                parts[number] = [*parts.get(number, []), part] if adds else [part]
        return [self._schema_message, *(self._part(*part) for group in parts.values() for part in group)]
