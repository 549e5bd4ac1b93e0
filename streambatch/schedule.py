"""`Schedule`: weights or batch sizes that change at given steps."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from streambatch.core.arguments import whole_number

T = TypeVar("T")
U = TypeVar("U")


class Schedule(Generic[T]):
    """A value for each step of a stream with `steps=`, as in `Schedule({0: 32, 1000: 64})`.

    Each value holds from its step, counted from 0, until the next one's. The values are a mixture's weights, or
    batch sizes.
    """

    def __init__(self, values: Mapping[int, T]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"Schedule takes a dict from step to value, such as {{0: 32, 1000: 64}}, not {values!r}")
        by_step = {whole_number("a Schedule's step", step, least=0): value for step, value in values.items()}
        if 0 not in by_step:
            raise ValueError(f"a Schedule needs a value for step 0, but has only the steps {sorted(by_step)}")
        if any(isinstance(value, Schedule) for value in by_step.values()):
            raise TypeError("a Schedule cannot hold another; list all the steps in one")
        self.steps = tuple(sorted(by_step))
        self.values = tuple(by_step[step] for step in self.steps)

    def __repr__(self) -> str:
        return f"Schedule({dict(zip(self.steps, self.values, strict=True))})"

    def __getitem__(self, step: int) -> T:
        """The value that holds at a step."""
        return self.values[bisect_right(self.steps, whole_number("step", step, least=0)) - 1]

    __iter__ = None  # or Python would go through `__getitem__` without end


def scheduled(given: Any, convert: Callable[[Any], U]) -> Schedule[U]:
    """A schedule of converted values, from a schedule or from one value for all steps."""
    pairs = zip(given.steps, given.values, strict=True) if isinstance(given, Schedule) else [(0, given)]
    return Schedule({step: convert(value) for step, value in pairs})
