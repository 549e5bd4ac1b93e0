"""Several indexed datasets as one, with the records of each in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core import schema
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import Block, Blocks
from streambatch.index.model import Index
from streambatch.index.stored import StoredIndex


@dataclass(frozen=True, eq=False)
class JoinedIndex(Index):
    parts: Sequence[StoredIndex]

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self._column(lambda part: part.lengths(name, axis))

    def values(self, name: str) -> Array:
        return self._column(lambda part: part.values(name))

    def _column(self, fetch: Callable[[StoredIndex], Array]) -> Array:
        pieces = []
        for part in self.parts:
            try:
                pieces.append(fetch(part))
            except ValueError as error:
                raise type(error)(f"in {part.file.parent}, {error}") from None
        return np.concatenate(pieces)


def join(indexes: Sequence[StoredIndex]) -> Index:
    parts = [index for index in indexes if len(index.blocks)] or indexes[:1]
    if len(parts) == 1:
        return parts[0]
    firsts = np.cumsum([0, *(len(part.shards) for part in parts)])
    arrays = {name: np.concatenate([getattr(part.blocks, name) for part in parts]) for name in Block._fields}
    shard = np.concatenate([part.blocks.shard + first for part, first in zip(parts, firsts, strict=False)])
    fingerprint = xxhash.xxh3_128_hexdigest(" ".join(part.fingerprint for part in parts).encode())
    shards = [one for part in parts for one in part.shards]
    return JoinedIndex(parts[0].format, _fields(parts), shards, Blocks(shard=shard, **arrays), fingerprint, parts)


def _fields(parts: Sequence[StoredIndex]) -> dict[str, Field]:
    first, fields = parts[0], parts[0].provisional_fields()
    for part in parts[1:]:
        if part.format != first.format:
            raise _unlike(first, part, f"their formats are {first.format!r} and {part.format!r}")
        if not formats.is_own(part.format):
            fields = schema.MergedFields([fields, part.provisional_fields()]).fields()
            continue
        try:
            fields = schema.merge_alike(fields, part.provisional_fields(), stored=True)
        except ValueError as error:
            raise _unlike(first, part, str(error)) from None
    return dict(formats.class_of(first.format).delivered({name: schema.settle(one) for name, one in fields.items()}))


def _unlike(one: StoredIndex, other: StoredIndex, difference: str) -> DataError:
    return DataError(
        f"{one.file.parent} and {other.file.parent} cannot be read as one dataset: {difference}; "
        "write them alike, or open them as two Records and combine those with mix()"
    )
