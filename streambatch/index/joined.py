"""Several indexed datasets as one, with the records of each in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core import schema
from streambatch.core.columns import Array, Ints
from streambatch.core.errors import DataError
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.ranges import edges_of, run_of
from streambatch.core.schema import Field
from streambatch.formats.base import Block, Blocks, Shard
from streambatch.index.base import Index, Page
from streambatch.index.stored import StoredIndex

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class JoinedIndex(Index):
    parts: Sequence[StoredIndex]

    @cached_property
    def shards(self) -> list[Shard]:
        return [one for part in self.parts for one in part.shards]

    @cached_property
    def blocks(self) -> Blocks:
        parts = self.parts
        firsts = np.cumsum([0, *(len(part.shards) for part in parts)])
        arrays = {name: np.concatenate([getattr(part.blocks, name) for part in parts]) for name in Block._fields}
        shard = np.concatenate([part.blocks.shard + first for part, first in zip(parts, firsts, strict=False)])
        return Blocks(shard=shard, **arrays)

    @property
    def has_all_blocks(self) -> bool:
        return all(part.has_all_blocks for part in self.parts)

    @cached_property
    def pages(self) -> Ints:
        return edges_of(np.concatenate([np.diff(part.pages) for part in self.parts]))

    def page(self, number: int) -> Page:
        first_pages = edges_of(np.array([len(part.pages) - 1 for part in self.parts]))
        part = run_of(first_pages, number)
        return self.parts[part].page(number - first_pages.item(part))

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        def of_part(part: StoredIndex) -> PagedLengths | None:
            if part.manifest.paging:
                return part.paged_lengths(name, axis)
            lengths = part.lengths(name, axis)
            return PagedLengths.of(lengths, part.pages) if lengths.dtype.kind == "u" else None

        if not any(part.manifest.paging for part in self.parts):
            return None
        found = [lengths for lengths in self._of_each(of_part) if lengths is not None]
        return PagedLengths.joined(found) if len(found) == len(self.parts) else None

    def lengths(self, name: str, axis: int = 0) -> Array:
        return np.concatenate(self._of_each(lambda part: part.lengths(name, axis)))

    def values(self, name: str) -> Array:
        return np.concatenate(self._of_each(lambda part: part.values(name)))

    def _of_each(self, fetch: Callable[[StoredIndex], T]) -> list[T]:
        found = []
        for part in self.parts:
            try:
                found.append(fetch(part))
            except ValueError as error:
                raise type(error)(f"in {part.file.parent}, {error}") from None
        return found


def join(indexes: Sequence[StoredIndex]) -> Index:
    parts = [index for index in indexes if index.records] or indexes[:1]
    if len(parts) == 1:
        return parts[0]
    fingerprint = xxhash.xxh3_128_hexdigest(" ".join(part.fingerprint for part in parts).encode())
    return JoinedIndex(parts[0].format, _fields(parts), fingerprint, sum(part.records for part in parts), parts)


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
