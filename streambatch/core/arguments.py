"""Checks on what users pass in, shared so that every mistake is reported in the same words."""

import difflib
import operator
import re
from collections.abc import Collection, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

T = TypeVar("T")

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def byte_size(name: str, value: int | str) -> int:
    """Return a positive number of bytes from a number or from text such as "256MB" (10^6) or "1GiB" (2^30)."""
    if not isinstance(value, str):
        return whole_number(name, value)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""]) if match else 0
    if size <= 0:
        raise ValueError(f'{name}={value!r} is not a size above zero; give a number of bytes or text such as "256MB"')
    return size


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """Return `value` as a plain int, refusing bools, fractions and anything below `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    """Return `value`, as a plain str if it is numpy's. Types must match otherwise, so that 1 does not pass for True."""
    value = cast(T, str(value)) if isinstance(value, str) else value
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not one of {listed(choices)}{suggestion(value, choices)}")
    return value


def listed(names: Iterable[Any], most: int = 30) -> str:
    """Quote names for a message. `repr` keeps control characters in users' text away from the terminal."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggestion(value: Any, choices: Iterable[Any]) -> str:
    close = difflib.get_close_matches(str(value), [choice for choice in choices if isinstance(choice, str)], n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra, purpose) from error


def missing_extra(module: str, extra: str, purpose: str) -> ImportError:
    return ImportError(
        f"{purpose} needs {module}, which comes with the {extra!r} extra: "
        f'run pip install ".[{extra}]" in the streambatch folder'
    )
