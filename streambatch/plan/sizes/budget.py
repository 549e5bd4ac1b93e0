"""`TokenBudget`: batches with as many records as fit."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.columns import Array, Ints
from streambatch.core.ranges import changes, edges_of, ramps, reach_of_sums, split_by
from streambatch.plan.buffer_cutter import BucketCutter, BufferCutter, into_buckets
from streambatch.plan.copies import Copies
from streambatch.plan.draw import Seed
from streambatch.plan.selected import Batches, SelectedRecords
from streambatch.plan.settings import LengthField, Settings, positive
from streambatch.plan.sizes.base import SameAtEveryStep
from streambatch.plan.sorting import FEWEST_SHUFFLED, histogram, mean_length

_UNLIMITED = (1 << 31) - 1
_MANY_RANKS = 8


@dataclass(frozen=True, repr=False)
class TokenBudget(SameAtEveryStep):
    """As many records as fit: rows x padded length (or, when concatenating, the sum of lengths) is at most `n`.

    Args:
        n: The limit for every `length` field, or a limit per field, as in `{"audio": 48_000, "text": 2_000}`.
        max_records: The most records in a batch.
        oversize: `"alone"` gives a record that exceeds the budget a batch of its own.
        strict: `False` lets a transform push a batch over the budget.
        quadratic: The length at which attention costs as much as everything else. A row of length L is then
            charged `L + L * L / quadratic`.
    """

    n: float | Mapping[str, float]
    _: KW_ONLY
    max_records: int | None = None
    oversize: Literal["error", "alone"] = "error"
    strict: bool = True
    quadratic: float | None = None

    needs_length = True
    counts_padding = True

    def __post_init__(self) -> None:
        if isinstance(self.n, Mapping):
            if not self.n:
                raise ValueError("TokenBudget({}) limits nothing; give a number, or a number per field")
            limits = {name: positive(f"the budget for {name!r}", limit) for name, limit in self.n.items()}
            object.__setattr__(self, "n", limits)
        else:
            object.__setattr__(self, "n", positive("a TokenBudget", self.n))
        if self.max_records is not None:
            object.__setattr__(self, "max_records", whole_number("max_records", self.max_records))
        if self.quadratic is not None:
            object.__setattr__(self, "quadratic", positive("quadratic", self.quadratic))
        object.__setattr__(self, "oversize", one_of("oversize", self.oversize, ("error", "alone")))

    def limit(self, field: str) -> float:
        return self.n.get(field, math.inf) if isinstance(self.n, Mapping) else self.n

    def __repr__(self) -> str:
        defaults = {"max_records": None, "oversize": "error", "strict": True, "quadratic": None}
        options = [f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]]
        return f"TokenBudget({', '.join([repr(self.n), *options])})"

    @property
    def named_fields(self) -> tuple[str, ...]:
        return tuple(self.n) if isinstance(self.n, Mapping) else ()

    def too_long(self, settings: Settings, field: LengthField) -> str | None:
        cost = self.cost(settings, field, np.array([field.longest])).item()
        if self.oversize == "alone" or cost <= self.limit(field.name):
            return None
        charged = f" (charged as {cost:,.10g})" if cost != field.longest else ""
        return f'{charged}, above {self}; raise the budget, filter it out, or pass oversize="alone"'

    def identity(self) -> str:
        return repr(replace(self, strict=True))

    def new_cutter(self, records: SelectedRecords, epoch: int, seed: Seed, ranks: int) -> BufferCutter:
        settings = records.settings
        if settings.buckets == "exact" or settings.pad_to_bucket:  # all batches of a bucket then have one size
            return BucketCutter(records, epoch, seed, partial(self.capacity, settings))
        return _BudgetCutter(records, epoch, seed, self, ranks)

    @property
    def limits_transforms(self) -> bool:
        return self.strict

    def overrun(self, settings: Settings, field: LengthField, lengths: Array) -> float | None:
        costs = self.cost(settings, field, lengths)
        total = math.fsum(costs) if field.concat else float(costs.max() * len(costs))
        allowed = total <= self.limit(field.name) or (len(lengths) == 1 and self.oversize == "alone")
        return None if allowed else total

    def cost(self, settings: Settings, field: LengthField, lengths: Array) -> Array:
        """What the budget charges for a row of each of these lengths."""
        padded = settings.padded(field, lengths)
        return padded + padded * padded / self.quadratic if self.quadratic else padded

    def capacity(self, settings: Settings, lengths: list[Array], stacked_only: bool = False) -> Ints:
        """For each record, how many rows a batch may have if that record is its longest."""
        rows = np.full(len(lengths[0]), float(self.max_records or _UNLIMITED))
        for field, length in zip(settings.length_fields, lengths, strict=True):
            limit = self.limit(field.name)
            if limit < math.inf and not (stacked_only and field.concat):
                cost = self.cost(settings, field, length)
                np.minimum(rows, limit // np.where(cost > 0, cost, min(1, limit)), out=rows)
        return rows.clip(1).astype(np.int64)


class _BudgetCutter(BufferCutter):
    """Cuts each buffer, or each explicit bucket of it, in one of two ways.

    The general way sorts the records and fills one batch after another. The usual case of one padded length has a way
    that needs only a histogram to count the batches, which makes counting as quick as reading the lengths.
    """

    def __init__(self, records: SelectedRecords, epoch: int, seed: Seed, budget: TokenBudget, ranks: int) -> None:
        super().__init__(records, epoch, seed)
        settings, mixture, fields = self.settings, records.mixture, self.settings.length_fields
        self.budget, self.ranks = budget, ranks
        self._by_histogram = settings.shuffle and settings.sorts and len(fields) == 1 and not fields[0].concat
        weighs_records = mixture is not None and len(mixture.used()) > 1 and not mixture.by_length
        spreads_lengths = ranks >= _MANY_RANKS and settings.shuffle and settings.sorts and not settings.lanes
        self._limits_records = settings.version > 1 and weighs_records and spreads_lengths

    def batches(self, buffer: int) -> Batches:
        seed, (budget, buckets) = self.seed(buffer), self._budget_and_buckets(self.buffers.items(buffer))
        return [batch for items in buckets for batch in split_by(*self._cut(budget, items, seed))]

    def count(self, buffer: int) -> int:
        if not self._by_histogram:
            budget, buckets = self._budget_and_buckets(self.buffers.items(buffer))
            return sum(len(self._cut(budget, items, self.seed(buffer))[1]) for items in buckets)
        budget, buckets = self._budget_and_buckets(self.buffers.items(buffer, interleaved=False))
        lengths = (Copies(self.records, one).raised_lengths(partial(budget.capacity, self.settings)) for one in buckets)
        return sum(int(self._sizes_in_pairs(budget, some)[1].sum()) for some in lengths)

    @property
    def fewest_items(self) -> Ints:
        return self.buffers.sizes

    def _budget_and_buckets(self, items: Ints) -> tuple[TokenBudget, list[Ints]]:
        budget = self.budget
        if self._limits_records:
            # A batch with over half of a step's records would upset the weights, whatever the other ranks got.
            typical = [np.array([mean_length(length)]) for length in self.records.lengths(items)]
            half_a_step = budget.capacity(self.settings, typical).item() * self.ranks // 2
            budget = replace(budget, max_records=min(half_a_step, budget.max_records or _UNLIMITED))
        if self.settings.bounds is None:
            return budget, [items]
        order, edges = into_buckets(self.records.lengths(items), self.settings.bounds)
        return budget, [items[order[start:stop]] for start, stop in pairwise(edges)]

    def _cut(self, budget: TokenBudget, items: Ints, seed: Seed | None) -> tuple[Ints, Ints]:
        """The items in the order of their batches, and the sizes of those."""
        copies = Copies(self.records, items)
        if self._by_histogram and seed is not None:
            order, sizes = self._cut_in_pairs(budget, copies, seed)
            return items[order], sizes
        lengths = self.records.lengths(items)
        if self.settings.sorts:
            order = copies.by_length(budget.capacity(self.settings, lengths), seed)
        else:
            order = np.arange(len(items)) if seed is None else copies.shuffled(seed)
        return items[order], self._fill_in_order(budget, [length[order] for length in lengths])

    def _sizes_in_pairs(self, budget: TokenBudget, lengths: Array) -> tuple[Ints, Ints]:
        """From the longest record down: batch sizes, and how many batches in a row have each.

        Batches come in pairs that are sized for the pair's longest record. The records of a pair can then be shuffled
        without breaking the budget or changing the count. That doubles the padding, so it is left out where the
        buffers vary.
        """
        distinct, counts = histogram(lengths)
        capacity = budget.capacity(self.settings, [distinct[::-1]])
        steps = changes(capacity)
        capacities, edges = capacity[steps[:-1]].tolist(), edges_of(counts[::-1])[steps].tolist()
        sizes, batch_counts, done, records, in_pairs = [], [], 0, len(lengths), not self.buffers.vary
        while done < records:
            step = bisect_right(edges, done)
            size = capacities[step - 1]
            batches = -((done - edges[step]) // size)  # enough to reach the records that allow a larger size
            if in_pairs and size > 1:
                batches += batches % 2
            sizes.append(size)
            batch_counts.append(batches)
            done += size * batches
        batch_counts[-1] -= (done - records) // size  # the last pair may lack its second batch
        return np.array(sizes), np.array(batch_counts)

    def _cut_in_pairs(self, budget: TokenBudget, copies: Copies, seed: Seed) -> tuple[Ints, Ints]:
        """Sort the records, then shuffle them within each pair of batches, or several pairs if those are small."""
        lengths = copies.raised_lengths(partial(budget.capacity, self.settings))
        size, batch_counts = self._sizes_in_pairs(budget, lengths)
        sizes = np.repeat(size, batch_counts)
        sizes[-1] -= sizes.sum() - len(lengths)
        longest_first = copies.shuffled_within(np.arange(len(lengths)), lengths, (*seed, "ties"))[::-1]
        shuffled_together = np.repeat(-(-FEWEST_SHUFFLED // (2 * size)) * 2, batch_counts)
        starts_group = ramps(batch_counts) % shuffled_together == 0
        if self.buffers.vary:  # Only records that are stored side by side, in order of length, would meet again.
            first_items = copies.items[longest_first[edges_of(sizes)[:-1]]]
            starts_group[1:] |= abs(np.diff(first_items)) > 2 * sizes[:-1]
        group = np.cumsum(starts_group)
        return copies.shuffled_within(longest_first, np.repeat(group, sizes), (*seed, "windows")), sizes

    def _fill_in_order(self, budget: TokenBudget, lengths: list[Array]) -> Ints:
        """The sizes of batches that each take the next records for as long as they fit."""
        count = len(lengths[0])
        reach = np.minimum(np.arange(count) + (budget.max_records or count), count)
        for field, length in zip(self.settings.length_fields, lengths, strict=True):
            if field.concat:
                costs = budget.cost(self.settings, field, length)
                np.minimum(reach, reach_of_sums(costs, budget.limit(field.name)), out=reach)
        capacity = budget.capacity(self.settings, lengths, stacked_only=True)
        rows, edges = np.arange(1, count + 1), [0]
        while (start := edges[-1]) < count:
            ahead = capacity[start : min(reach.item(start), start + capacity.item(start))]
            fitting = np.count_nonzero(np.minimum.accumulate(ahead) >= rows[: len(ahead)])
            edges.append(start + max(1, int(fitting)))
        return np.diff(edges)
