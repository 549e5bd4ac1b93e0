"""How one field is collated."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch

from streambatch.core.arguments import one_of, whole_number


@dataclass(frozen=True)
class Options:
    axis: int
    mode: Literal["stack", "concat"]
    pad_value: float
    pad_side: Literal["right", "left"]
    pad_to_multiple: int
    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", whole_number("axis", self.axis, least=None))
        object.__setattr__(self, "pad_to_multiple", whole_number("pad_to_multiple", self.pad_to_multiple))
        object.__setattr__(self, "dtype", _torch_dtype(self.dtype))
        one_of("mode", self.mode, ("stack", "concat"))
        one_of("pad_side", self.pad_side, ("right", "left"))
        if not isinstance(self.pad_value, int | float | np.number | np.bool_):
            raise TypeError(f"pad_value must be a number, not {self.pad_value!r}")

    def overridden(self, field: str, changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise TypeError(f'fields[{field!r}] must be a dict of options such as {{"pad_value": -100}}')
        for name in changes:
            one_of(f"an option in fields[{field!r}]", name, [option.name for option in fields(self)])
        return replace(self, **changes)


def _torch_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, str) and isinstance(named := getattr(torch, dtype, None), torch.dtype):
        return named
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except TypeError:
        raise ValueError(f'dtype={dtype!r} is not a dtype that torch has, such as torch.int64 or "float16"') from None
