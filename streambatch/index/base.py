"""What an index says about a dataset, whichever format the dataset has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.ranges import edges_of
from streambatch.core.schema import Field
from streambatch.formats.base import Block, Blocks, Shard
from streambatch.index.columns import Columns, IndexColumn


@dataclass(frozen=True)
class ShardIndex:
    """All that an index knows of one shard. It can be pickled.

    `stamp` is any text that changes with the shard. `fields` and `columns` come from `Measurer.finish`. `given`
    has the results of length functions, which hide the lengths of a field of the same name.
    """

    shard: Shard
    stamp: str
    blocks: Sequence[Block]
    fields: Mapping[str, Field]
    columns: Columns
    given: Mapping[str, IndexColumn] = field(default_factory=dict)

    @property
    def records(self) -> int:
        return sum(block.records for block in self.blocks)


class Page(NamedTuple):
    """The blocks of some neighbouring shards. `blocks.shard` has positions in `shards`."""

    shards: Sequence[Shard]
    blocks: Blocks


@dataclass(frozen=True, eq=False)
class Index(ABC):
    """A dataset's shards, blocks and fields, and per-record columns that are fetched only when asked for.

    Records are numbered in the order of the blocks. An index can be pickled and holds nothing per record. A large one
    fetches even `shards` and `blocks` only when asked for, and can be used a page at a time instead.
    """

    format: str
    fields: Mapping[str, Field]
    fingerprint: str
    """Changes with the records or their order, but not with where they are stored."""
    records: int

    @property
    @abstractmethod
    def shards(self) -> Sequence[Shard]: ...

    @property
    @abstractmethod
    def blocks(self) -> Blocks: ...

    def first_blocks(self) -> Ints:
        """The number of each shard's first block, and then the number of blocks."""
        return self.blocks.shard.searchsorted(np.arange(len(self.shards) + 1))

    def first_records(self) -> Ints:
        """The id of each shard's first record, and then the number of records."""
        return edges_of(self.blocks.records)[self.first_blocks()]

    @property
    @abstractmethod
    def has_all_blocks(self) -> bool:
        """Whether `blocks` is in memory, so that going by pages would save nothing."""

    @property
    @abstractmethod
    def pages(self) -> Ints:
        """The id of each page's first record, and then the number of records."""

    @abstractmethod
    def page(self, number: int) -> Page: ...

    @abstractmethod
    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        """The same as `lengths`, if they can be fetched by the page. That takes whole numbers with none missing."""

    @abstractmethod
    def lengths(self, name: str, axis: int = 0) -> Array:
        """Every record's length: an array's size along `axis`, the bytes of text, or a number's value.

        Whole numbers come in the narrowest dtype that holds them, others as float64, in which NaN stands for a
        record that lacks the field. Raises `ValueError`, listing the choices, if there is no such length.
        """

    @abstractmethod
    def values(self, name: str) -> Array:
        """Every record's value of a number, bool or short text. Raises `ValueError`, listing the choices."""
