"""Glob patterns, which mean the same on every store."""

import re
from collections.abc import Callable


def matcher(pattern: str) -> Callable[[str], object]:
    """A test for relative paths."""
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(pattern)).match


def depth(pattern: str) -> int | None:
    """How many levels a listing needs for `pattern`, or None for all."""
    return None if "**" in pattern else pattern.count("/") + 1
