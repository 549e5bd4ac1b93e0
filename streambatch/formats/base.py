"""The one interface that formats implement: list a shard's blocks, and turn blocks into columns."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streambatch.core.columns import Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.decoding import Decoding
from streambatch.storage import Location

if TYPE_CHECKING:
    from streambatch.index.columns import Columns
    from streambatch.index.stored import StoredIndex

LARGE_RECORD = 32_768
"""A record of this many bytes is a block of its own wherever the shard can seek, so that it can be fetched alone."""

MAX_BLOCK = 4 << 30
"""The most bytes that a block, and so a record, may have. An index or header that claims more is refused."""

SEEKABLE = -1


@dataclass(frozen=True)
class Shard:
    location: Location
    size: int
    compression: Literal["gzip", "zstd"] | None
    notes: bytearray = field(default_factory=bytearray, compare=False, repr=False)
    """What a format needs besides the blocks to read this shard. `scan` fills it in, and the index keeps it."""


class Block(NamedTuple):
    """A run of whole records in a shard.

    A `SEEKABLE` block is the stored bytes `[offset, offset + size)`, which `checksum` covers. Any other block is a
    link in a chain: a run of blocks that can only be read front to back, such as one gzip stream. `chain` then
    numbers the chain within its shard, `size` is the block's share of the stored bytes, and the format decides what
    `offset` and `checksum` mean. `raw_size` is the uncompressed size either way.
    """

    offset: int
    size: int
    raw_size: int
    records: int
    checksum: int
    chain: int = SEEKABLE


@dataclass(frozen=True, eq=False)
class Blocks:
    """Blocks as one array per attribute of `Block`. None is empty. An index has them in stored order."""

    shard: Ints
    offset: Ints
    size: Ints
    raw_size: Ints
    records: Ints
    checksum: NDArray[np.uint64]
    chain: Ints

    def __len__(self) -> int:
        return len(self.shard)

    def __getitem__(self, number: int) -> Block:
        return Block(*(getattr(self, name).item(number) for name in Block._fields))

    def __iter__(self) -> Iterator[Block]:
        return map(Block, *(getattr(self, name).tolist() for name in Block._fields))

    def take(self, numbers: Ints) -> Self:
        return type(self)(*(column[numbers] for column in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def chain_around(self, number: int) -> range:
        """The blocks of the chain that this block is in."""

        def is_in_it(other: int) -> bool:
            return bool(self.shard[other] == self.shard[number] and self.chain[other] == self.chain[number])

        numbers = range(len(self))
        first = bisect_left(numbers, True, hi=number, key=is_in_it)
        return range(first, bisect_left(numbers, True, lo=number, key=lambda other: not is_in_it(other)))

    @classmethod
    def of(cls, shards: Sequence[Sequence[Block]]) -> Self:
        table = [(number, *block) for number, blocks in enumerate(shards) for block in blocks]
        names = ("shard", *Block._fields)
        dtypes: dict[str, Any] = {name: np.uint64 if name == "checksum" else np.int64 for name in names}
        return cls(**{name: np.array([row[i] for row in table], dtypes[name]) for i, name in enumerate(names)})


class FetchedBlock(NamedTuple):
    """A block with its bytes, which are writable and have passed their checksum."""

    shard: Shard
    block: Block
    data: NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class FetchedBlocks:
    """Many blocks with their bytes end to end in `data`: the stored bytes, or if `raw`, the uncompressed ones.

    `shards` is keyed by the numbers in `blocks.shard`.
    """

    shards: Mapping[int, Shard]
    blocks: Blocks
    data: NDArray[np.uint8]
    raw: bool = False

    @classmethod
    def of(cls, *fetched: FetchedBlock, raw: bool = False) -> Self:
        shards, blocks, parts = zip(*fetched, strict=True)
        data = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return cls(dict(enumerate(shards)), Blocks.of([[block] for block in blocks]), data, raw)

    @cached_property
    def edges(self) -> Ints:
        """Where each block starts in `data`, and where the last one stops."""
        return np.concatenate([[0], (self.blocks.raw_size if self.raw else self.blocks.size).cumsum()])

    def shard(self, number: int) -> Shard:
        return self.shards[self.blocks.shard.item(number)]

    def __iter__(self) -> Iterator[FetchedBlock]:
        parts = (self.data[start:stop] for start, stop in pairwise(self.edges.tolist()))
        return map(FetchedBlock, map(self.shards.__getitem__, self.blocks.shard.tolist()), self.blocks, parts)


class Cursor(ABC):
    """An open chain. It holds a bounded amount of memory and is used by one thread at a time."""

    @abstractmethod
    def read(self, block: Block) -> Table:
        """Skip forward to a block that lies at or after the cursor, check it, and decode it."""

    def copy(self, block: Block) -> memoryview | None:
        """Like `read`, but gives bytes that `Format.decode_copy` can decode alone, or None if there are none such."""
        return None

    @abstractmethod
    def close(self) -> None: ...


class Format(ABC):
    """Reads one kind of shard. Its methods run on several threads at once and raise `DataError` for bad data.

    `fields` is the dataset's schema from its index, and is empty while that index is being built. Tables hold the
    fields that `decoding` asks for, in the schema's order and with the schema's dtypes.

    Only `scan` and `decode` must be written. `ByteFormat` and `Lines` write them for you, with compression.
    """

    has_keys: ClassVar[bool] = False
    """Whether every record has a name, which it gives as the field `__key__` when asked."""

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        self.fields = fields
        self.decoding = decoding

    @abstractmethod
    def scan(self, shard: Shard, block_size: int) -> Iterator[tuple[Block, Table]]:
        """Read a whole shard once, in bounded memory, cutting it into blocks of about `block_size` raw bytes."""

    @abstractmethod
    def decode(self, fetched: FetchedBlocks) -> Table:
        """Turn a few megabytes of seekable blocks, from any shards, into one table of their records in order."""

    def open(self, shard: Shard, chain: int) -> Cursor:
        """Start reading a chain. A format whose blocks are all seekable has no need of this."""
        raise DataError(f"the index says that {shard.location} cannot seek; run `streambatch index --force`")

    def decode_copy(self, shard: Shard, block: Block, data: NDArray[np.uint8]) -> Table:
        """The records in what `Cursor.copy` gave for a block."""
        raise NotImplementedError

    def array_starts(self, name: str, sizes: Ints, raw_sizes: Ints) -> Ints | None:
        """Where a field's arrays of `sizes` bytes probably start, in blocks of one record each. The guess is checked.

        A format may answer only if `decode` reads none of those bytes, and gives `Arrays` over all of `fetched.data`.
        """
        return None

    def copied_fields(self) -> list[str] | None:
        """The fields that `Cursor.copy` keeps, or None if it keeps all."""
        return None

    def held_by_cursor(self, raw_size: int, records: int) -> int:
        """About how many bytes a cursor holds for a chain of this size, where that is more than a few blocks."""
        return 0

    def measurable(self, table: Table) -> Table:
        """What the index should measure of a scanned table: headers in the place of images or audio, say."""
        return table

    def indexed(self, fields: dict[str, Field], columns: "Columns") -> tuple[dict[str, Field], "Columns"]:
        """What the index should keep of a shard's measured fields and columns."""
        return fields, columns

    @classmethod
    def column_names(cls, location: Location, size: int) -> list[str]:
        """The names of the fields, if the start or the end of a file shows them without a scan."""
        return []

    @classmethod
    def scanned_size(cls, location: Location, size: int) -> int:
        """How many stored bytes a scan of this file reads, counting any file that belongs with it."""
        return size

    @classmethod  # noqa: B027
    def check_together(cls, shards: Sequence[Shard]) -> None:
        """Raise `DataError` if these scanned shards cannot be parts of one dataset."""

    @classmethod
    def cache_key(cls) -> object:
        """A JSON value that changes whenever a scan of the same file would find something else."""
        return False

    @classmethod
    def second_scan(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        """For a format that infers types: the fields to scan all shards with again, if a first scan's disagree."""
        return {}

    @classmethod
    def stands_alone(cls, shard: Shard) -> bool:
        """Whether what a scan found of this shard holds in any dataset, which is not so after a `second_scan`."""
        return True

    @classmethod
    def upgraded(cls, index: "StoredIndex") -> Mapping[str, Field]:
        """The fields of an index, with whatever the version that wrote it did not yet note about them."""
        return index.fields

    @classmethod
    def delivered(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        """The fields that records have, given those that the index has stored."""
        return fields
