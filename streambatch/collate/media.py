"""Keeps audio and images out of one tensor if their numbers would mean different things there."""

from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_CHANNELS = 8


def check_audio(name: str, rates: list[int], shapes: list[tuple[int, ...]], describe: Callable[[int], str]) -> None:
    """Refuse audio whose axes would mean different things in one tensor. A rate of 0 stands for other arrays."""
    rows = [row for row, rate in enumerate(rates) if rate and len(shapes[row]) in (1, 2)]
    if len(rows) < 2:
        return
    # A transform may have put the channels first, which shows in a second axis that is too long for them.
    longest = np.max([shapes[row] for row in rows if len(shapes[row]) == 2] or [(0, 0)], axis=0)
    axis = int(longest[1] <= max(longest[0], _MOST_CHANNELS))

    def form(row: int) -> str:
        channels = "mono" if len(shapes[row]) == 1 else f"{shapes[row][axis]} channel(s)"
        return f"{channels} at a sample rate of {rates[row]:,}"

    first = form(rows[0])
    for row in rows:
        if form(row) != first:
            raise ValueError(unlike_audio(name, f"{first} in {describe(rows[0])} but {form(row)} in {describe(row)}"))


def unlike_audio(name: str, difference: str) -> str:
    return (
        f"{name!r} is {difference}, and such audio cannot share a tensor; "
        f"decode it alike with Records(..., decode={{{name!r}: sb.Audio(rate=16_000, mono=True)}})"
    )


def check_images(name: str, dtypes: list[np.dtype[Any]], describe: Callable[[int], str]) -> None:
    for row, dtype in enumerate(dtypes):
        if dtype != dtypes[0]:
            raise ValueError(unlike_images(name, f"{dtypes[0]} in {describe(0)} but {dtype} in {describe(row)}"))


def unlike_images(name: str, difference: str) -> str:
    return (
        f"{name!r} is {difference}, and pixels on different scales cannot share a tensor; "
        "scale them in a transform or, if they are colour photographs, decode them all to 8 bits with "
        f"Records(..., decode={{{name!r}: sb.Image()}})"
    )
