"""The interface between a dataset and everything that plans, reads ahead or collates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from streambatch.core.columns import Array, Ints, Table
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.ranges import edges_of
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.chains import Copying
from streambatch.formats.targets import Targets


@dataclass(frozen=True, eq=False)
class BlockMap:
    """How a source's records lie in blocks, with one entry per block in stored order.

    A block is a run of records that costs about as much to read in part as in whole, so a shuffle keeps it together.

    Attributes:
        counts: The number of records in each block, at least one.
        sizes: About how many bytes each block takes in memory.
        chains: -1 for a block that can be read alone. Neighbours that can only be read front to back share a number.
        stored_sizes: The bytes that are fetched for each block, if compression makes them fewer.
    """

    counts: Ints
    sizes: Ints
    chains: Ints
    stored_sizes: Ints | None = None

    @classmethod
    def of(cls, counts: Ints, sizes: Ints) -> Self:
        """Blocks that can each be read alone."""
        return cls(np.asarray(counts, np.int64), np.asarray(sizes, np.int64), np.full(len(counts), -1))

    @cached_property
    def edges(self) -> Ints:
        """The id of each block's first record, and then the number of records."""
        return edges_of(self.counts)

    @property
    def fetched_sizes(self) -> Ints:
        return self.sizes if self.stored_sizes is None else self.stored_sizes

    def holding(self, ids: Ints) -> Ints:
        """The block of each of these records."""
        return np.searchsorted(self.edges, ids, "right") - 1


@dataclass(frozen=True)
class Request:
    """Records that have been asked for. `result` waits for them, and `cancel` may be called from any thread."""

    result: Callable[[], Table]
    cancel: Callable[[], object] = lambda: None


class Reader(ABC):
    """An open source. Several threads use it at once, but never two in the same chain."""

    @abstractmethod
    def read(self, ids: Ints) -> Table:
        """A column for each field, with a row for each id. The ids increase, and none comes twice.

        Only a source with `random_access` gets them as a batch has them: in any order, and perhaps with repeats.

        Raises `DataError` for damaged data, which is the only error that `on_error="skip"` passes over.
        """

    def request(self, ids: Ints) -> Request:
        """Like `read`, but returns at once. A remote source starts fetching here, well before the result is needed."""
        return Request(partial(self.read, ids))

    def request_into(self, ids: Ints, targets: Targets) -> Request:
        """Like `request`. A reader that can read a field's arrays into `targets` gives those in its `Loose` column."""
        return self.request(ids)

    def use_copies(self, copying: Copying | None) -> None:  # noqa: B027
        """From now on, read these chains through a seekable copy, or none. A reader that wraps another passes it on."""

    def close(self) -> None:  # noqa: B027
        """Let go of files and connections."""


class FetchingReader(Reader):
    """A reader that starts to fetch in `request`, so that `read` has only to wait for the result."""

    @abstractmethod
    def request(self, ids: Ints) -> Request: ...

    def read(self, ids: Ints) -> Table:
        return self.request(ids).result()


class Source(ABC):
    """Records numbered from 0, each by its *id*. A source can be pickled, and only its readers hold open files.

    Attributes:
        fields: What each field of the records holds.
        blocks: Which records are read together.
        pages: For a source that may be too large to know all of `blocks` and `lengths` at once: the first id of each
            run of records that can be planned and read without the others, and then the number of records.
        fingerprint: Changes with the records or their order, but not with where they are stored.
        is_remote: Whether reading waits for a network, so that more requests should be under way at once.
        random_access: Whether any record is as quick to reach as any other, as in memory. Such a source is one
            block. It is shuffled fully, and read only when a batch is due, on the thread that makes the batch.
        runs_user_code: Whether reading calls the user's own code, which may be slow and may draw random numbers.
        opened_as: Is equal for sources that were opened alike from the same files, so that one can be read for all.
    """

    fields: Mapping[str, Field]
    blocks: BlockMap
    pages: Ints | None = None
    fingerprint: str
    is_remote: bool = False
    random_access: bool = False
    runs_user_code: bool = False
    opened_as: tuple[object, ...] | None = None

    def __len__(self) -> int:
        return self.blocks.edges.item(-1)

    def blocks_near(self, ids: Ints) -> BlockMap:
        """Like `blocks`, but the pages that hold none of these records may be lumped together as huge blocks."""
        return self.blocks

    def mean_record_size(self) -> int:
        """About how many bytes a record has."""
        blocks = self.some_blocks()
        return int(blocks.sizes.sum() // max(1, blocks.counts.sum()))

    def some_blocks(self) -> BlockMap:
        """Blocks that stand for all in an estimate: those of the first page, or all if there are few pages."""
        if self.pages is None or len(self.pages) <= 8:
            return self.blocks
        blocks = self.blocks_near(self.pages[:1])
        first_page = slice(blocks.edges.searchsorted(self.pages[1]))
        return BlockMap(blocks.counts[first_page], blocks.sizes[first_page], blocks.chains[first_page])

    @abstractmethod
    def open(self, meter: Meter) -> Reader:
        """A new reader, which tells `meter` the bytes it reads and the time it takes."""

    def read_once(self, ids: Ints) -> Table:
        """Read a few records with a reader of their own."""
        with closing(self.open(Meter())) as reader:
            return reader.read(ids)

    @abstractmethod
    def lengths(self, name: str, axis: int = 0) -> Array:
        """Every record's length: an array's size along `axis`, the bytes of text, or a number's value.

        NaN stands for a record that lacks the field. Raises `ValueError`, listing the choices, for an unknown name.
        """

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        """The same as `lengths`, if they can be fetched by the page."""
        return None

    def values(self, name: str) -> Array:
        """Every record's value of a number, bool or short text. Raises `ValueError` if they are not known."""
        raise ValueError(f"the values of {name!r} are not known without reading the records")

    def describe(self, record_id: int) -> str:
        """Name a record in a message, so that the user can find it."""
        return f"record {record_id}"

    def file_and_row(self, record_id: int) -> tuple[str, int] | None:
        """The file that holds a record and its number there, from 0. None unless the source is rows of files."""
        return None

    def earlier_fingerprints(self, records: int) -> Iterator[str]:
        """Those that the source may have had before more was appended, when it had at least so many records."""
        return iter(())

    def named_ranges(self) -> list[tuple[str, range]]:
        """The ids in ranges that change separately, such as files, each with a name that changes with its records.

        Lengths that have been measured for a range are cached under its name.
        """
        return [(self.fingerprint, range(len(self)))]
