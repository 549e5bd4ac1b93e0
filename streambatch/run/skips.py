"""How much `on_error="skip"` may leave out, and what a batch without records looks like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import torch

from streambatch.collate.batch import BatchBase, Placement, placements_of, with_placements
from streambatch.core.errors import DataError
from streambatch.sources.base import Source

_FRACTION = 0.1
_FEW_RECORDS = 1000

TOO_MANY = (
    'on_error="skip" is for a few damaged records, so look for a common cause in the warnings on the "streambatch" '
    'logger, or use on_error="raise" to see the first error; to leave many records out on purpose, use Records.filter'
)


@dataclass
class SkipLimit:
    """Counts the records that one consumer leaves out in one pass, whatever the cause."""

    most: int
    planned: int
    skipped: int = 0

    @classmethod
    def of(cls, sources: Sequence[Source], epoch_size: int, consumers: int) -> Self:
        """A tenth of the consumer's records, or more in small data, where one damaged block may be up to half."""
        half, planned = epoch_size // 2, -(-epoch_size // consumers)
        counts = [source.some_blocks().counts for source in sources]
        one_block = max(int(some.max(initial=0, where=some <= half)) for some in counts)
        return cls(max(int(planned * _FRACTION), min(_FEW_RECORDS, half) // consumers, one_block, 1), planned)

    def count(self, skipped: int) -> None:
        self.skipped += skipped
        if self.skipped > self.most:
            raise DataError(
                f"{self.skipped:,} of this worker's {self.planned:,} or so records have been skipped, which is above "
                f"the limit of {self.most:,}; {TOO_MANY}"
            )


def emptied(one: Any, two: Any) -> Any:
    """The batch of no records, from those of one record and of that record twice. Raises `TypeError` if unknown.

    Comparing the two shows where the records lie, whatever function has collated them.
    """
    if isinstance(one, torch.Tensor | np.ndarray):
        if not one.ndim:
            return one * 0
        shape = [max(2 * first - second, 0) for first, second in zip(one.shape, two.shape, strict=True)]
        shape = [0, *shape[1:]] if one.shape == two.shape else shape
        return one.new_zeros(shape) if isinstance(one, torch.Tensor) else np.zeros(shape, one.dtype)
    if isinstance(one, Mapping):
        parts: Any = {name: emptied(value, two[name]) for name, value in one.items()}
    elif isinstance(one, list | tuple):
        parts = list(map(emptied, one, two)) if len(one) == len(two) else []
    elif isinstance(one, Number) and one != two:
        return 0
    elif isinstance(one, Number | str | bytes | None):
        return one
    else:
        raise TypeError(f"{type(one).__name__} cannot be emptied")
    kind: Any = type(one)
    if isinstance(one, BatchBase):
        placements = {name: Placement(was.mode, 0, was.width) for name, was in placements_of(one).items()}
        return with_placements(parts, placements, kind)
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
