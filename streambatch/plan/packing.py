"""Packs one buffer's records into rows."""

from bisect import bisect_right

import numpy as np

from streambatch.core.columns import Ints
from streambatch.core.ranges import expand, pieces
from streambatch.plan import draw
from streambatch.plan.catalog import Catalog
from streambatch.plan.cut import Batches, Cutter, histogram, hops, reach_of_sums
from streambatch.plan.draw import Seed
from streambatch.plan.rules import Rules
from streambatch.plan.sizes import Pack

PIECE_SHIFT = 40
"""Piece k of a record that was split has the record's place plus `k << PIECE_SHIFT`."""

PLACE_MASK = (1 << PIECE_SHIFT) - 1


class PackCutter(Cutter):
    """A batch lists its records row by row, so collating finds the rows again, also after a split."""

    def __init__(self, rules: Rules, catalog: Catalog, pack: Pack) -> None:
        super().__init__(rules, catalog)
        self.pack = pack

    def count(self, places: Ints, seed: Seed | None) -> int:
        if self.rules.buckets is None:
            return len(self.cut(places, seed))
        return -(-_fill_rows(self._pieces(places)[1], self.pack.length, seed)[0] // self.pack.rows)

    def cut(self, places: Ints, seed: Seed | None) -> Batches:
        places, lengths = self._pieces(places)
        if self.rules.buckets is None:
            order = np.arange(len(places)) if seed is None else draw.permutation(len(places), seed)
            sizes = hops(reach_of_sums(lengths[order], self.pack.length))
            row = np.repeat(np.arange(len(sizes)), sizes)
        else:
            rows, fills = _fill_rows(lengths, self.pack.length, seed)
            _, first_row, repeats, copies = fills[np.argsort(fills[:, 0], kind="stable")].T
            records = repeats * copies
            row = np.repeat(first_row, records) + expand(np.zeros_like(records), records) // np.repeat(copies, records)
            order = draw.stable_order(lengths) if seed is None else draw.random_order(lengths, (*seed, "ties"))
            if seed is not None:
                row = draw.permutation(rows, (*seed, "rows"))[row]
            order = order[draw.stable_order(row)]
        return pieces(places[order], np.bincount(row // self.pack.rows))

    def _pieces(self, places: Ints) -> tuple[Ints, Ints]:
        lengths, width = self.catalog.lengths(places)[0], self.pack.length
        if lengths.max() <= width:
            return places, lengths
        counts = np.maximum(-(-lengths.astype(np.int64) // width), 1)
        piece = expand(np.zeros_like(counts), counts)
        left = np.repeat(lengths.astype(np.int64), counts) - piece * width
        return np.repeat(places, counts) | piece << PIECE_SHIFT, np.minimum(left, width)


def _fill_rows(lengths: Ints, width: int, seed: Seed | None) -> tuple[int, Ints]:
    """First-fit decreasing on the histogram, so that the work depends on the distinct lengths, not on the records.

    Returns the number of rows and the fills. A fill `(length, first row, rows, copies)` puts `copies` records of
    one length into each of a run of rows.
    """
    stock, counts = (values.tolist() for values in histogram(lengths))
    left = dict(zip(stock, counts, strict=True))
    fills = [(stock.pop(0), 0, 1, left[0])] if stock[0] == 0 else []
    # Where few lengths repeat, ties cannot give new row-mates, so each row's second pick is made at random.
    few_ties = seed is not None and len(lengths) < 4 * len(stock)
    luck = draw.below(256, len(lengths), (*(seed or ()), "picks")).tolist() if few_ties else None
    rows = 0
    while stock:
        pattern, space, pick = [], width, len(stock) - 1
        while pick >= 0:
            length = stock[pick]
            copies = min(space // length, left[length])
            pattern.append((pick, length, copies))
            space -= length * copies
            pick = bisect_right(stock, space, 0, pick) - 1
            if luck and len(pattern) == 1 and pick > 0:
                pick -= (pick + 2) * luck[rows] // 512
        repeats = min(left[length] // copies for _, length, copies in pattern)
        for pick, length, copies in pattern:
            fills.append((length, rows, repeats, copies))
            left[length] -= repeats * copies
            if not left[length]:
                del stock[pick]
        rows += repeats
    return max(rows, 1), np.array(fills, np.int64)
