"""What an index says about a dataset, whichever format the dataset has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streambatch.core.columns import Array
from streambatch.core.schema import Field
from streambatch.formats.base import Blocks, Shard


@dataclass(frozen=True, eq=False)
class Index(ABC):
    """A dataset's shards, blocks and fields, and per-record columns that are fetched only when asked for.

    Records are numbered in the order of the blocks. An index can be pickled and holds nothing per record.
    """

    format: str
    fields: Mapping[str, Field]
    shards: Sequence[Shard]
    blocks: Blocks
    fingerprint: str
    """Changes with the records or their order, but not with where they are stored."""

    @abstractmethod
    def lengths(self, name: str, axis: int = 0) -> Array:
        """Every record's length: an array's size along `axis`, the bytes of text, or a number's value.

        Whole numbers come in the narrowest dtype that holds them, others as float64, in which NaN stands for a
        record that lacks the field. Raises `ValueError`, listing the choices, if there is no such length.
        """

    @abstractmethod
    def values(self, name: str) -> Array:
        """Every record's value of a number, bool or short text. Raises `ValueError`, listing the choices."""
