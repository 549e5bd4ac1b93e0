"""The ways to say how large a batch is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

from streambatch.core.arguments import one_of, whole_number


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above zero and finite, not {value}")
    return int(float(value)) if float(value).is_integer() else float(value)


@dataclass(frozen=True, repr=False)
class TokenBudget:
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
        one_of("oversize", self.oversize, ("error", "alone"))

    def limit(self, field: str) -> float:
        return self.n.get(field, math.inf) if isinstance(self.n, Mapping) else self.n

    def __repr__(self) -> str:
        defaults = {"max_records": None, "oversize": "error", "strict": True, "quadratic": None}
        options = [f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]]
        return f"TokenBudget({', '.join([repr(self.n), *options])})"


@dataclass(frozen=True)
class Pack:
    """Batches of shape `[rows, length]` in which whole records share rows.

    `oversize="split"` cuts a record that is longer than a row into pieces, each of which is seen once.
    """

    length: int
    _: KW_ONLY
    rows: int = 1
    oversize: Literal["error", "split"] = "error"

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("a Pack's length", self.length))
        object.__setattr__(self, "rows", whole_number("rows", self.rows))
        one_of("oversize", self.oversize, ("error", "split"))


BatchSize: TypeAlias = int | Sequence[int] | Mapping[float, int] | TokenBudget | Pack
"""A fixed size, a size per step, a size per bucket (keyed by upper bound), a budget, or packed rows."""
