"""How one field is collated, and which casts leave its values as they are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
import torch

from streambatch.core.arguments import one_of, whole_number
from streambatch.core.columns import Array

IGNORED_LABEL = -100
"""The target that torch's cross-entropy leaves out of the loss."""

_OPTIONS = ("axis", "length_axis", "mode", "pad_value", "pad_side", "pad_to_multiple", "dtype")


@dataclass(frozen=True)
class Options:
    """`named` has the options that were given for this very field, and not for all fields."""

    axis: int
    length_axis: int | None
    mode: Literal["stack", "concat"]
    pad_value: float
    pad_side: Literal["right", "left"]
    pad_to_multiple: int
    dtype: Any
    named: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", whole_number("axis", self.axis, least=None))
        object.__setattr__(self, "pad_to_multiple", whole_number("pad_to_multiple", self.pad_to_multiple))
        object.__setattr__(self, "dtype", torch_dtype(self.dtype))
        if self.length_axis is not None:
            object.__setattr__(self, "length_axis", whole_number("length_axis", self.length_axis, least=None))
        one_of("mode", self.mode, ("stack", "concat"))
        one_of("pad_side", self.pad_side, ("right", "left"))
        if not isinstance(self.pad_value, int | float | np.number | np.bool_):
            raise TypeError(f"pad_value must be a number, not {self.pad_value!r}")
        if self.mode == "concat" and self.length_axis is not None and self.axis not in (0, self.length_axis):
            raise ValueError(
                f'mode="concat" joins records along their length, so axis={self.axis} and '
                f"length_axis={self.length_axis} contradict each other; give only one"
            )

    def overridden(self, field: str, changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise TypeError(f'fields[{field!r}] must be a dict of options such as {{"pad_value": -100}}')
        for name in changes:
            one_of(f"an option in fields[{field!r}]", name, _OPTIONS)
        return replace(self, **changes, named=frozenset(changes))


@lru_cache(maxsize=1024)
def for_arrays(options: Options, name: str, held: Any, may_pad: bool) -> Options:
    """The options for a field whose arrays have the dtype `held`. They depend on no value, so all batches agree.

    A dtype that was given for all fields is dropped where it does not suit, and labels are padded with -100.
    """
    held, dtype, pad_value = torch_dtype(held), options.dtype, options.pad_value
    if "dtype" not in options.named and dtype is not None and not _suits(dtype, held):
        dtype = None
    if may_pad and _is_integer(held) and "pad_value" not in options.named and bare_name(name) == "labels":
        if "dtype" not in options.named:
            dtype = dtype if dtype is not None and _is_integer(dtype) else held
            dtype = dtype if dtype.is_signed else torch.int64
        pad_value = IGNORED_LABEL if _is_integer(dtype or held) else pad_value
    return replace(options, dtype=None if dtype == held else dtype, pad_value=pad_value)


def bare_name(name: str) -> str:
    """Without the prefix that it has in a nested record, and the extension that it has in a tar."""
    return name.removesuffix(".npy").rpartition(".")[2]


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _suits(dtype: torch.dtype, held: torch.dtype) -> bool:
    """Whether a dtype for all fields is meant for such arrays: it is of their kind, or holds all their values."""
    if held.is_complex or held.is_floating_point:
        return dtype.is_complex or (dtype.is_floating_point and not held.is_complex)
    if held == torch.bool or _is_integer(dtype):
        return True
    return dtype != torch.bool and torch.iinfo(held).max <= 2 / torch.finfo(dtype).eps


def holds(dtype: torch.dtype, values: Array) -> bool:
    """Whether these values can be cast without overflow. Floats keep NaN and infinity, and integers cannot."""
    if not values.size or dtype == torch.bool:
        return True
    values = np.abs(values) if values.dtype.kind == "c" else values
    least, greatest = values.min().item(), values.max().item()
    if not (math.isfinite(least) and math.isfinite(greatest)):
        return not _is_integer(dtype) and holds(dtype, values[np.isfinite(values)])
    limits = torch.iinfo(dtype) if _is_integer(dtype) else torch.finfo(dtype)
    return limits.min <= int(least) and int(greatest) <= limits.max


def can_pad(dtype: torch.dtype, value: float) -> bool:
    if dtype == torch.bool:
        return value in (0, 1)
    return not _is_integer(dtype) or (holds(dtype, np.array([value])) and value == int(value))


def misfit(name: str, dtype: torch.dtype, pad_value: float) -> str:
    return (
        f"pad_value={pad_value} does not fit {name!r}, which is {str(dtype).removeprefix('torch.')}; give it another "
        f'pad_value or a wider dtype, as in Collate(fields={{{name!r}: {{"dtype": "int64"}}}})'
    )


def torch_dtype(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, str) and isinstance(named := getattr(torch, dtype, None), torch.dtype):
        return named
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except TypeError:
        raise ValueError(f'dtype={dtype!r} is not a dtype that torch has, such as torch.int64 or "float16"') from None
