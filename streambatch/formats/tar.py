"""What streambatch's own tars and other people's share: cutting a shard into blocks, and listing a block."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streambatch.core.columns import Array, Ints, Table
from streambatch.core.errors import DataError
from streambatch.formats.base import LARGE_RECORD, MAX_BLOCK, Pieces, Shard
from streambatch.formats.compression import Bytes, sniff
from streambatch.formats.streams import ByteFormat, Cut, Window, changed
from streambatch.formats.tar_headers import SECTOR, BadTarError, Listing, Members, list_members
from streambatch.formats.tar_records import Grouped, Survey, decode_name, group

MAX_PADDING = 16 << 20
"""The most zeros after the last member. No tar program writes as many, but an unfinished download leaves them."""

_LOOK_AHEAD = 4 << 20
_LONGEST_GAP = 16 << 20
"""After this many bytes of members that are not data, the record before them is taken to be complete."""
_OTHER_CONTAINERS = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x04\x22\x4d\x18": "lz4", b"PK\x03\x04": "zip"}


class Tar(ByteFormat):
    @abstractmethod
    def tabulate(self, grouped: Grouped) -> Table:
        """Make columns of records that a scan found."""

    @abstractmethod
    def parse_members(self, members: Members, pieces: Pieces) -> Table:
        """Make columns of the members of whole blocks."""

    def parse(self, pieces: Pieces) -> Table:
        try:
            listing = list_members(pieces.data, verify=False)
            if listing.end != len(pieces.data):
                raise changed(*_piece_at(pieces, listing.end)[:2])
            return self.parse_members(listing.members, pieces)
        except BadTarError as error:
            shard, offset, start = _piece_at(pieces, error.offset or 0)
            raise _located(error, shard, offset - start) from None

    def cut(self, window: Window, block_size: int) -> Iterator[Cut]:
        survey = Survey()
        wanted = step = 2 * block_size + _LOOK_AHEAD
        while True:
            origin = window.offset
            try:
                listing = _look_ahead(window, wanted)
                yield from self._cut_listing(window, listing, block_size, survey)
                if listing.marked:
                    survey.check()
                    _check_ending(window, origin)
                    return
            except BadTarError as error:
                raise _located(error, window.shard, origin) from None
            done = window.offset - origin
            wanted = max(listing.needed - done + step, 0 if done else wanted * 3 // 2)

    def _cut_listing(self, window: Window, listing: Listing, block_size: int, survey: Survey) -> Iterator[Cut]:
        """Yield the blocks that are certain, and leave the window where the rest begins."""
        origin, grouped = window.offset, group(listing.members, [])
        bounds = grouped.bounds()
        begins, ends = grouped.members.begins[bounds[:-1]], grouped.members.ends()[bounds[1:] - 1]
        for record in np.flatnonzero(ends - begins > MAX_BLOCK)[:1].tolist():
            cause = f"the record {decode_name(grouped.keys[record])!r} is above the limit of {MAX_BLOCK:,} bytes"
            raise BadTarError(begins.item(record), cause, "leave it out")
        last_is_open = len(grouped) > 0 and not listing.marked and listing.end - ends.item(-1) <= _LONGEST_GAP
        chosen = survey.wanted(grouped, last_is_open)
        apart = ~chosen | (ends - begins >= LARGE_RECORD) & (window.shard.compression is None)
        edges, rest = _block_edges(begins, ends, apart, block_size), listing.end
        if last_is_open:
            edges.pop()
            chosen[edges[-1] :], rest = False, begins.item(edges[-1])
        if chosen.any():
            whole = grouped.select(chosen)
            survey.add(whole)
            table, row = self.tabulate(whole), 0
            for first, stop in pairwise(edges):
                if chosen[first]:
                    window.skip(origin + begins.item(first) - window.offset)
                    rows, row = np.arange(row, row + stop - first), row + stop - first
                    part = {name: column.take(rows) for name, column in table.items()}
                    yield Cut(ends.item(stop - 1) - begins.item(first), len(rows), part)
        window.skip(origin + rest - window.offset)


def _piece_at(pieces: Pieces, place: int) -> tuple[Shard, int, int]:
    """The shard of the piece that holds a place in the data, the piece's offset there, and its start in the data."""
    piece = int(pieces.edges[:-1].searchsorted(place, "right")) - 1
    return pieces.shard(piece), pieces.blocks.offset.item(piece), pieces.edges.item(piece)


def _block_edges(begins: Ints, ends: Ints, apart: Array, block_size: int) -> list[int]:
    """Each block's first record, and then the number of records. A record that is `apart` has a block to itself."""
    edges, begun, closed = [], 0, True
    for record, (begin, end, alone) in enumerate(zip(begins.tolist(), ends.tolist(), apart.tolist(), strict=True)):
        if closed or alone or end - begun > block_size:
            edges.append(record)
            begun = begin
        closed = alone
    return [*edges, len(begins)]


def _look_ahead(window: Window, wanted: int) -> Listing:
    raw = window.peek(wanted)
    try:
        listing = list_members(raw, verify=True)
    except BadTarError as error:
        if window.offset == error.offset == 0 and b"ustar" not in raw[:SECTOR].tobytes():
            raise _not_a_tar(raw) from None
        raise
    if not listing.marked and len(raw) < wanted:
        if window.offset == 0 and 0 < len(raw) < SECTOR and b"\0\0\0" not in raw.tobytes():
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


def _check_ending(window: Window, origin: int) -> None:
    """Only zeros may follow the mark: tar would pass over anything else, and with it perhaps records."""
    mark = window.offset
    while len(rest := window.peek(_LOOK_AHEAD)):
        if rest.any():
            raise BadTarError(
                mark - origin,
                "data follows the end-of-archive mark, so the file is damaged or is several tars joined by cat",
                "restore it, keep the tars apart, or join them with `tar --concatenate`",
            )
        window.skip(len(rest))
        if window.offset - mark > MAX_PADDING:
            raise BadTarError(mark - origin, f"over {MAX_PADDING:,} zeros follow, as in an unfinished download")


def _located(error: BadTarError, shard: Shard, origin: int) -> DataError:
    place = "" if error.offset is None else f" at byte {origin + error.offset:,}"
    return DataError(f"cannot read {shard.location}{place}: {error}")
