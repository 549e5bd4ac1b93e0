"""A few records of a stream, for what the index cannot tell, such as the shapes that a transform makes.

Every worker, rank and resumed run takes the same ones. They are read only when needed, which in most streams is never.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from streambatch.collate.values import Describe, Record, flattened
from streambatch.core.columns import Ints
from streambatch.core.errors import DataError
from streambatch.core.paged_lengths import Lengths
from streambatch.core.values import classify
from streambatch.formats.codecs import media_kind
from streambatch.read.load import Load
from streambatch.run.consumer_only import require_consumer
from streambatch.run.decode import RecordDecoder
from streambatch.sources.subset import Subsets

_FROM_FIRST_BLOCK = 8
_CHEAP_BYTES = 16_000_000


class Sample:
    """Some records of the first block, the shortest and the longest of all, and a few from further on."""

    def __init__(self, decoder: RecordDecoder, subsets: Subsets, lengths: Sequence[Lengths]) -> None:
        self.decoder = replace(decoder, on_error="ignore")
        part = next(part for part in subsets.parts if len(part))
        _, counts = part.by_block(part.source.blocks_near(part.ids(np.array([0]))))
        first = np.unique(np.linspace(0, counts[0] - 1, _FROM_FIRST_BLOCK).astype(np.int64))
        last = subsets.edges.item(-1) - 1
        further = [int(place) for column in lengths[:1] for place in (column.argmin(), column.argmax())]
        further += [last, last // 2, last // 4, last * 3 // 4]
        reads = [first, *(np.array([place]) for place in dict.fromkeys(further) if place not in first)]
        self._reads = [(members.item(0), np.unique(ids)) for members, ids in map(subsets.identify, reads)]

    @cached_property
    def record(self) -> tuple[Record, Any] | None:
        """The first of them that is not skipped, as stored and as transformed."""
        return next((pair for read in self._reads for pair in self._read(*read)), None)

    @cached_property
    def shapes(self) -> dict[str, Ints]:
        """For each array field of the transformed records, the shapes that it has: `[records, axes]`."""
        reads = [self._reads[0], *(read for read in self._reads[1:] if self._is_cheap(*read))]
        made = [record for read in reads for _, record in self._read(*read)]
        found: dict[str, list[tuple[int, ...]]] = {}
        for record in flattened(made, self.decoder.paths)[0]:
            for name, value in record.items():
                field, array = classify(value)
                if field.shape:
                    found.setdefault(name, []).append(tuple(array.shape))
        return {
            name: np.array([s for s in shapes if len(s) == max(map(len, shapes))]) for name, shapes in found.items()
        }

    def _is_cheap(self, member: int, ids: Ints) -> bool:
        source = self.decoder.sources[member]
        blocks = source.blocks_near(ids)
        block = blocks.holding(ids).item(0)
        if source.random_access:
            return True
        starts_chain = blocks.chains[block] < 0 or not block or blocks.chains[block - 1] != blocks.chains[block]
        return bool(starts_chain and blocks.sizes[block] <= _CHEAP_BYTES)

    def _read(self, member: int, ids: Ints) -> list[tuple[Record, Any]]:
        """Records that fail are passed over here, and reported when their batch is due."""
        require_consumer()  # On another thread, setting the generators aside would disturb those who draw from them.
        with generators_set_aside(), suppress(DataError):
            table, zeros = self.decoder.sources[member].read_once(ids), np.zeros_like(ids)
            batch_slices, tables = [slice(0, len(ids))], [(np.arange(len(ids)), table)]
            load = Load(ids, zeros, zeros, [], zeros + member, ids, batch_slices, tables)
            _, stored, made = self.decoder.transformed(load, *self.decoder.records(load), epoch=0)
            return list(zip(stored, made, strict=True))
        return []


@contextmanager
def generators_set_aside() -> Iterator[None]:
    """A transform may draw from the global generators, which must neither sway the sample nor be moved by it."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class LengthAxes:
    """Which axis of each field is its length, where `Collate` does not say.

    `named` has the axes that the stream's `length` gives.
    """

    def __init__(self, sample: Sample, named: Mapping[str, int]) -> None:
        self.sample = sample
        decoder = sample.decoder
        shapes = {name: field.shape for name, field in decoder.fields.items() if field.kind == "array" and field.shape}
        self._stored = {name: shape.index(None) for name, shape in shapes.items() if None in shape} | dict(named)

        # Stored shapes are not trusted for data in memory, where they come from a few records, nor for images,
        # where either side may be the one that varies.
        in_memory = any(source.random_access for source in decoder.sources)
        unsure = {n for n, shape in shapes.items() if shape.count(None) > 1 and media_kind(decoder.fields[n].codec)}
        indexed = {name: shape for name, shape in shapes.items() if not in_memory and name not in unsure}
        unchanged = decoder.transform is None
        self._known: Collection[str] = {*indexed, *named} if unchanged else ()
        self.fixed = {name for name, shape in indexed.items() if unchanged and None not in shape}

    def of(self, name: str, shapes: Ints, describe: Describe) -> int:
        """The length axis of a field, whose arrays in the batch at hand have these shapes."""
        dimensions, stored = shapes.shape[1], self._stored.get(name, 0)
        usual = stored % dimensions if -dimensions <= stored < dimensions else 0
        if dimensions == 1 or name in self._known:
            return usual
        if varying := self._varying(name, dimensions):
            return usual if usual in varying else varying[0]
        differs = shapes != shapes[0]
        if differs.any() and not differs[:, usual].any():
            row, axis = np.argwhere(differs)[0].tolist()
            raise ValueError(
                f"the length of {name!r} was taken to be axis {usual}, since a sample of records had one shape, but "
                f"{describe(0)} has {tuple(shapes[0].tolist())} and {describe(row)} has {tuple(shapes[row].tolist())}; "
                f'state the axis with Collate(fields={{{name!r}: {{"length_axis": {axis}}}}})'
            )
        return usual

    def if_unchanged(self, name: str, shapes: Ints) -> int | None:
        """Like `of`, for arrays that a collate function may have changed. None if they are unlike the sample's."""
        varying = self._varying(name, shapes.shape[1])
        if not varying or np.delete(shapes != self.sample.shapes[name][0], varying, 1).any():
            return None
        return self.of(name, shapes, str)

    def _varying(self, name: str, dimensions: int) -> list[int]:
        seen = self.sample.shapes.get(name)
        if seen is None or seen.shape[1] != dimensions:
            return []
        return [axis for axis in range(dimensions) if len(set(seen[:, axis].tolist())) > 1]
