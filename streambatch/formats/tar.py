"""What streambatch's own tars and other people's share: cutting a shard into blocks, and listing a block."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array, Ints, Table
from streambatch.core.errors import DataError
from streambatch.formats.base import LARGE_RECORD, MAX_BLOCK, FetchedBlocks, Shard
from streambatch.formats.compression import Bytes, RawStream, sniff
from streambatch.formats.streams import ByteFormat, Cut, Lookahead, changed
from streambatch.formats.tar_headers import SECTOR, BadTarError, MemberList, Members, list_members
from streambatch.formats.tar_records import Survey, TarRecords, decode_name, group

MAX_PADDING = 16 << 20
"""The most zeros after the last member. No tar program writes as many, but an unfinished download leaves them."""

_LOOK_AHEAD = 4 << 20
_LONGEST_GAP = 16 << 20
"""After this many bytes of members that are not data, the record before them is taken to be complete."""
_BYTES_PER_FIELD = 500_000
"""Searching so many bytes for headers takes about as long as going to each record's next header."""
_OTHER_CONTAINERS = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x04\x22\x4d\x18": "lz4", b"PK\x03\x04": "zip"}


class Tar(ByteFormat):
    has_keys = True

    @abstractmethod
    def tabulate(self, grouped: TarRecords, shard: Shard, origin: int) -> Table:
        """Make columns of records that a scan found, in a buffer that starts at the offset `origin` of a shard."""

    @abstractmethod
    def parse_members(self, members: Members, fetched: FetchedBlocks) -> Table:
        """Make columns of the members of whole blocks."""

    def parse(self, fetched: FetchedBlocks) -> Table:
        try:
            listing = list_members(fetched.data, False, fetched.edges if self._has_few_members(fetched) else None)
            if listing.end != len(fetched.data):
                raise changed(*block_at(fetched, listing.end)[:2])
            return self.parse_members(listing.members, fetched)
        except BadTarError as error:
            shard, offset, start = block_at(fetched, error.offset or 0)
            raise _located(error, shard, offset - start) from None

    def _has_few_members(self, fetched: FetchedBlocks) -> bool:
        """Whether going from header to header is quicker than looking at every sector for them."""
        return fetched.blocks.records.max() == 1 and len(self.fields) * _BYTES_PER_FIELD <= len(fetched.data)

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        survey = Survey()
        wanted = step = 2 * block_size + _LOOK_AHEAD
        while True:
            origin = ahead.offset
            try:
                listing = _look_ahead(ahead, wanted)
                yield from self._cut_listing(ahead, listing, block_size, survey)
                if listing.marked:
                    survey.check()
                    _check_ending(ahead, origin)
                    return
            except BadTarError as error:
                raise _located(error, ahead.shard, origin) from None
            done = ahead.offset - origin
            wanted = max(listing.needed - done + step, 0 if done else wanted * 3 // 2)

    def _cut_listing(self, ahead: Lookahead, listing: MemberList, block_size: int, survey: Survey) -> Iterator[Cut]:
        """Yield the blocks that no later member can join, and leave `ahead` at the start of the rest."""
        origin, grouped = ahead.offset, group(listing.members, [])
        bounds = grouped.bounds()
        begins, ends = grouped.members.begins[bounds[:-1]], grouped.members.ends()[bounds[1:] - 1]
        for record in np.flatnonzero(ends - begins > MAX_BLOCK)[:1].tolist():
            cause = f"the record {decode_name(grouped.keys[record])!r} is above the limit of {MAX_BLOCK:,} bytes"
            raise BadTarError(begins.item(record), cause, "leave it out")
        last_is_open = len(grouped) > 0 and not listing.marked and listing.end - ends.item(-1) <= _LONGEST_GAP
        chosen = survey.wanted(grouped, last_is_open)
        apart = ~chosen | (ends - begins >= LARGE_RECORD) & (ahead.shard.compression is None)
        edges, rest = _block_edges(begins, ends, apart, block_size), listing.end
        if last_is_open:
            edges.pop()
            chosen[edges[-1] :], rest = False, begins.item(edges[-1])
        if chosen.any():
            whole = grouped.select(chosen)
            survey.add(whole)
            table, row = self.tabulate(whole, ahead.shard, origin), 0
            for first, stop in pairwise(edges):
                if chosen[first]:
                    ahead.skip(origin + begins.item(first) - ahead.offset)
                    rows, row = np.arange(row, row + stop - first), row + stop - first
                    part = {name: column.take(rows) for name, column in table.items()}
                    yield Cut(ends.item(stop - 1) - begins.item(first), len(rows), part)
        ahead.skip(origin + rest - ahead.offset)


def all_members(shard: Shard) -> Iterator[tuple[int, Members]]:
    """Go through a shard's members in runs, each with the offset in the shard at which its buffer starts."""
    with closing(RawStream(shard)) as stream:
        ahead, wanted = Lookahead(stream), _LOOK_AHEAD
        while True:
            try:
                listing = _look_ahead(ahead, wanted)
            except BadTarError as error:
                raise _located(error, shard, ahead.offset) from None
            yield ahead.offset, listing.members
            if listing.marked:
                return
            ahead.skip(listing.end)
            wanted = listing.needed - listing.end + _LOOK_AHEAD


def block_at(fetched: FetchedBlocks, place: int) -> tuple[Shard, int, int]:
    """The shard of the block that holds a place in the data, the block's offset there, and its start in the data."""
    block = int(fetched.edges[:-1].searchsorted(place, "right")) - 1
    return fetched.shard(block), fetched.blocks.offset.item(block), fetched.edges.item(block)


def _block_edges(begins: Ints, ends: Ints, apart: Array, block_size: int) -> list[int]:
    """Each block's first record, and then the number of records. A record that is `apart` has a block to itself."""
    edges, begun, closed = [], 0, True
    for record, (begin, end, alone) in enumerate(zip(begins.tolist(), ends.tolist(), apart.tolist(), strict=True)):
        if closed or alone or end - begun > block_size:
            edges.append(record)
            begun = begin
        closed = alone
    return [*edges, len(begins)]


def _look_ahead(ahead: Lookahead, wanted: int) -> MemberList:
    raw = ahead.peek(wanted)
    try:
        listing = list_members(raw, verify=True)
    except BadTarError as error:
        if ahead.offset == error.offset == 0 and b"ustar" not in raw[:SECTOR].tobytes():
            raise _not_a_tar(raw) from None
        raise
    if not listing.marked and len(raw) < wanted:
        if ahead.offset == 0 and 0 < len(raw) < SECTOR and b"\0\0\0" not in raw.tobytes():
            raise _not_a_tar(raw)
        raise BadTarError(len(raw), "the file is cut short: it ends without tar's end-of-archive mark")
    return listing


def _not_a_tar(raw: Bytes) -> BadTarError:
    head = raw[:24].tobytes()
    others = [name for magic, name in _OTHER_CONTAINERS.items() if head.startswith(magic)]
    if inner := others[0] if others else sniff(head):
        return BadTarError(
            None, f"it holds {inner} data, not a tar", "store a tar, plain or with one gzip or zstd pass"
        )
    return BadTarError(None, f"it does not start with a tar header but with {head!r}")


def _check_ending(ahead: Lookahead, origin: int) -> None:
    """Only zeros may follow the mark: tar would pass over anything else, and with it perhaps records."""
    mark = ahead.offset
    while len(rest := ahead.peek(_LOOK_AHEAD)):
        if rest.any():
            raise BadTarError(
                mark - origin,
                "data follows the end-of-archive mark, so the file is damaged or is several tars joined by cat",
                "restore it, keep the tars apart, or join them with `tar --concatenate`",
            )
        ahead.skip(len(rest))
        if ahead.offset - mark > MAX_PADDING:
            raise BadTarError(mark - origin, f"over {MAX_PADDING:,} zeros follow, as in an unfinished download")


def _located(error: BadTarError, shard: Shard, origin: int) -> DataError:
    place = "" if error.offset is None else f" at byte {origin + error.offset:,}"
    return DataError(f"cannot read {shard.location}{place}: {error}")
