"""Which records of each source an epoch of a weighted mixture takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from streambatch.core.shared_array import SharedArray
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.length_sums import LengthSums

MOST_RECORDS = 1_000_000_000
"""The limit on `epoch_size`, unless the sources are so large that ten times their records is more."""

MOST_REPEATS = 1_000_000
"""How often an epoch may go through one source."""


@dataclass(frozen=True)
class MixtureWeights:
    """A weight for each source, by records or by length, and the records per epoch, which is 0 with `steps=`."""

    weights: tuple[float, ...]
    epoch_size: int
    by_length: bool = False
    names: tuple[str, ...] = field(default=(), compare=False)

    def rounded(self) -> Self:
        """With the weights in single precision, in which a state can hold many. The largest is then below 1."""
        scaled = np.ldexp(self.weights, -math.frexp(max(self.weights))[1])
        return replace(self, weights=tuple(np.where(scaled > 0, scaled.clip(2.0**-100), 0).astype(np.float32).tolist()))

    def used(self) -> dict[int, float]:
        """The weights above zero, by the number of their source."""
        return {source: weight for source, weight in enumerate(self.weights) if weight}

    def identity(self) -> str:
        """The text by which states name this mixture. For epochs, it is that of version 1."""
        if not self.epoch_size:
            return f"weights {list(self.weights)}{' by length' * self.by_length}"
        return f"Recipe(weights={tuple(self.used().values())}, size={self.epoch_size}, by_length={self.by_length})"

    def check(self, records: Sequence[int]) -> None:
        """Refuse an epoch that is too large to plan, or too small to draw on every source. Takes the sources' sizes."""
        most = max(MOST_RECORDS, 10 * sum(records))
        if self.epoch_size > most:
            raise ValueError(
                f"epoch_size={self.epoch_size:,} is above the limit of {most:,} for these sources; use more epochs of "
                "a smaller size, since each goes on where the last left off"
            )
        if self.by_length:  # the number of records from each source depends on lengths, so `ByLength` checks it
            return
        used = self.used()
        for source, quota in zip(used, quotas_of(list(used.values()), self.epoch_size), strict=True):
            if not quota:
                enough = math.ceil(sum(used.values()) / min(used.values()))
                raise ValueError(
                    f"with epoch_size={self.epoch_size}, {source_name(source, self.names)} would never be drawn; "
                    f"raise its weight, or make the epoch at least {enough:,} records"
                )
            self.check_repeats(source, quota, records[source])

    def check_repeats(self, source: int, drawn: float, records: int) -> None:
        if drawn > MOST_REPEATS * records:
            raise ValueError(
                f"with epoch_size={self.epoch_size:,}, an epoch would go {drawn / records:,.0f} times through the "
                f"{records:,} records of {source_name(source, self.names)}, and the limit is {MOST_REPEATS:,} times; "
                "lower its weight, or use more epochs of a smaller epoch_size"
            )


def source_name(source: int, names: Sequence[str]) -> str:
    """How messages name one of a mixture's sources."""
    return f"source {names[source]!r}" if names else f"source {source}"


def quotas_of(weights: Sequence[float], size: int) -> list[int]:
    """Divide `size` records by the largest remainders."""
    total = math.fsum(weights)
    exact = [weight * size / total for weight in weights]
    quotas = [int(quota) for quota in exact]
    for source in sorted(range(len(exact)), key=lambda source: quotas[source] - exact[source])[: size - sum(quotas)]:
        quotas[source] += 1
    return quotas


def record_weights(mixture: MixtureWeights, mean_length: Callable[[int], float]) -> list[float]:
    """The weights above zero as weights of records. `mean_length` takes the number of a source."""
    return [weight / mean_length(source) if mixture.by_length else weight for source, weight in mixture.used().items()]


def divide(records: int, weights: Sequence[int]) -> list[int]:
    """How many of the first so many records come from each source. No source's part shrinks as `records` grows."""
    total, parts = sum(weights), []
    for weight in weights:
        parts.append((records * weight + total // 2) // total if weight else 0)
        records, total = records - parts[-1], total - weight
    return parts


class ByLength:
    """Holds the sources to their weights by length exactly, where all their `orders` are taken from the start."""

    def __init__(self, mixture: MixtureWeights, orders: Sequence[EndlessOrder], lengths: SharedArray) -> None:
        self.orders, self.weights = orders, list(mixture.used().values())
        self._sums = [LengthSums(order, lengths) for order in orders]
        self._known: dict[int, list[int]] = {}
        # The records that each source gives, on average, while it gives as much length as its weight.
        rates = [w * sums.order.records / sums.per_cycle for sums, w in zip(self._sums, self.weights, strict=True)]
        self._rate = math.fsum(rates)
        for source, order, rate in zip(mixture.used(), orders, rates, strict=True):
            mixture.check_repeats(source, mixture.epoch_size * rate / self._rate, order.records)

    def offsets(self, records: int) -> list[int]:
        if records not in self._known:
            self._known[records] = self._offsets(records)
        return self._known[records]

    def _offsets(self, records: int) -> list[int]:
        """How many of the first `records` come from each source, if the source furthest behind always goes next.

        All sources then have given about the same length per unit of weight. Bisection finds that length, and the
        last few records are given out one by one.
        """
        pairs = list(zip(self._sums, self.weights, strict=True))
        # A source strays from its average rate by less than one cycle, which brackets the answer.
        slack = sum(order.records for order in self.orders) + 1
        low, high = max(0, records - slack) / self._rate, (records + slack) / self._rate
        taken = [sums.records_within(low * weight) for sums, weight in pairs]
        while records - sum(taken) > len(pairs) and low < (middle := (low + high) / 2) < high:
            trial = [sums.records_within(middle * weight) for sums, weight in pairs]
            if sum(trial) <= records:
                low, taken = middle, trial
            else:
                high = middle
        for _ in range(records - sum(taken)):
            due = [sums.before(count + 1) / weight for (sums, weight), count in zip(pairs, taken, strict=True)]
            taken[due.index(min(due))] += 1
        return taken
