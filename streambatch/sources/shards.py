"""The source for indexed shards, in any format and on any store."""

from functools import partial
from itertools import pairwise

import numpy as np
import xxhash

from streambatch import formats
from streambatch.core.columns import KEY, Array, Ints, Table, join_tables, take
from streambatch.core.errors import DataError
from streambatch.core.ranges import changes, edges_of
from streambatch.core.schema import Field
from streambatch.core.stats import Meter
from streambatch.formats.base import SEEKABLE
from streambatch.formats.decoding import Decoding
from streambatch.formats.reader import BlockReader
from streambatch.index.manifest import records_identity
from streambatch.index.model import Index
from streambatch.sources.base import BlockMap, Reader, Request, Source
from streambatch.storage import BlockCache


class ShardSource(Source):
    def __init__(self, index: Index, decoding: Decoding, cache: BlockCache | None = None) -> None:
        self.index, self.decoding, self.cache = index, decoding, cache
        known = {KEY: Field("text"), **index.fields}
        self.fields = {name: known[name] for name in decoding.fields or [name for name in index.fields if name != KEY]}
        if formats.is_own(index.format) and not decoding.decode:
            as_bytes = {
                n: Field("bytes", optional=f.optional, path=f.path, codec=f.codec) for n, f in self.fields.items()
            }
            self.fields = {name: field if name == KEY else as_bytes[name] for name, field in self.fields.items()}
        self.blocks = BlockMap(index.blocks.records, index.blocks.raw_size, _chains(index), index.blocks.size)
        self.fingerprint = index.fingerprint
        self.is_remote = not index.shards[0].location.is_local
        # This imports the format's module here, or every forked worker would import it anew in every epoch.
        formats.get(index.format, index.fields, decoding)

    def open(self, meter: Meter) -> Reader:
        index = self.index
        format = formats.get(index.format, index.fields, self.decoding)
        return _ShardReader(self, BlockReader(format, index.shards, index.blocks, self.cache, meter))

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.index.lengths(name, axis)

    def values(self, name: str) -> Array:
        return self.index.values(name)

    def describe(self, record_id: int) -> str:
        shard = self.index.blocks.shard[self.blocks.holding(np.array([record_id]))].item()
        return f"record {record_id} ({self.index.shards[shard].location})"

    def sections(self) -> list[tuple[str, range]]:
        """A section for each shard, named after its fields and the checksums of its blocks."""
        index = self.index
        schema = records_identity(index.format, index.fields)
        if self.decoding != Decoding():
            schema += repr(self.decoding).encode()
        first_blocks = index.blocks.shard.searchsorted(np.arange(len(index.shards) + 1)).tolist()
        return [
            (
                xxhash.xxh3_128_hexdigest(schema + index.blocks.checksum[first:end].tobytes()),
                range(self.blocks.edges[first], self.blocks.edges[end]),
            )
            for first, end in pairwise(first_blocks)
        ]


def _chains(index: Index) -> Ints:
    """The index numbers chains within each shard, and a source numbers them throughout."""
    chains, chained = index.blocks.chain.copy(), index.blocks.chain != SEEKABLE
    chains[chained] = np.unique(index.blocks.shard[chained] << 32 | chains[chained], return_inverse=True)[1]
    return chains


class _ShardReader(Reader):
    """Reads the whole blocks that hold some records, and picks those records out."""

    def __init__(self, source: ShardSource, blocks: BlockReader) -> None:
        self._source, self._reader = source, blocks

    def read(self, ids: Ints) -> Table:
        return self.request(ids).result()

    def request(self, ids: Ints) -> Request:
        edges = self._source.blocks.edges
        first, last = self._source.blocks.holding(ids[[0, -1]]).tolist()
        if last - first < len(ids):  # looking up the few blocks among the ids is quicker than the reverse
            blocks = first + np.flatnonzero(np.diff(ids.searchsorted(edges[first : last + 2])))
        else:
            blocks = np.unique(self._source.blocks.holding(ids))
        if (self._source.blocks.chains[blocks] != SEEKABLE).any():
            return Request(partial(self._read_in_turn, ids))
        fetch = self._reader.fetch(blocks)
        return Request(lambda: self._pick(fetch.table(), blocks, ids), fetch.cancel)

    def _read_in_turn(self, ids: Ints) -> Table:
        blocks = self._source.blocks.holding(ids)
        tables = [
            self._pick(self._reader.read(blocks.item(start)), blocks[start : start + 1], ids[start:stop])
            for start, stop in pairwise(changes(blocks).tolist())
        ]
        return join_tables(tables)

    def _pick(self, table: Table, blocks: Ints, ids: Ints) -> Table:
        """The rows for `ids`, of a table that has all the records of `blocks`."""
        first_ids, first_rows = self._source.blocks.edges[blocks], edges_of(self._source.blocks.counts[blocks])
        if any(len(column) != first_rows[-1] for column in table.values()):
            index = self._source.index
            shard = index.shards[index.blocks.shard.item(blocks.item(0))]
            raise DataError(f"shard {shard.location} does not hold the records that its index lists; index it again")
        if len(ids) == first_rows[-1]:
            return table
        wanted_per_block = np.diff(ids.searchsorted(first_ids), append=len(ids))
        return take(table, ids - np.repeat(first_ids - first_rows[:-1], wanted_per_block))

    def close(self) -> None:
        self._reader.close()
