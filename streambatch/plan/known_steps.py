"""How many records a run's first so many steps take, where that is known without counting their batches.

A run can then go straight to any step. Steps count from the start of the phase, and with `lanes` they are batches.
"""

from bisect import bisect_right
from typing import Protocol

from streambatch.plan.length_sums import DrawnSums

_MOST_STEPS = 1 << 16
_TOKENS_PER_SPARE = 2000
"""Under `Pack(cut=True)`, at most one position in so many is left empty so that steps can be known."""


class KnownSteps(Protocol):
    """Converts between steps and records.

    Attributes:
        together: Rounds start only at multiples of so many steps.
        most: A round starts at every multiple of so many steps, so that a far step can be reached directly.
    """

    together: int
    most: int

    def records_in(self, steps: int) -> int: ...

    def steps_within(self, records: int) -> int:
        """The most steps, of those at which a round may start, that take no more than so many records."""


class StepsOfRecords:
    """`sizes` are the records in a batch at each step. The last repeats."""

    together = 1

    def __init__(self, sizes: tuple[int, ...], ranks: int, most_records: int) -> None:
        self._sizes, self._ranks = sizes, ranks
        self.most = min(max(most_records // (ranks * max(sizes)), 1), _MOST_STEPS)

    def records_in(self, steps: int) -> int:
        return self._ranks * (sum(self._sizes[:steps]) + self._sizes[-1] * max(0, steps - len(self._sizes)))

    def steps_within(self, records: int) -> int:
        return bisect_right(range(records + 1), records, key=self.records_in) - 1


class StepsOfTokens:
    """For `Pack(cut=True)`. A round takes whole records, so its tokens can be off by nearly the `longest` of them.

    Every few steps therefore leave room for one such record. Then a round always fits, whatever came before it.
    `positions` are those of one step on all ranks.
    """

    def __init__(self, sums: DrawnSums, positions: int, longest: int, most_records: int) -> None:
        self._sums = sums
        self.together = -(-longest * _TOKENS_PER_SPARE // positions)
        self._tokens = self.together * positions - longest
        # Some room is left, or every round with slightly shorter records would have too many and be divided.
        self.most = self.together * max(int(most_records * 7 / 8 * sums.mean) // self._tokens, 1)
        self._latest = {0: 0}

    @property
    def records_together(self) -> float:
        return self._tokens / self._sums.mean

    def records_in(self, steps: int) -> int:
        if steps not in self._latest:
            records = self._sums.records_within(steps // self.together * self._tokens)
            self._latest = {**dict(list(self._latest.items())[-1:]), steps: records}
        return self._latest[steps]

    def steps_within(self, records: int) -> int:
        return (self._sums.of_first(records + 1) - 1) // self._tokens * self.together
