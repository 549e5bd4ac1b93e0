"""Glob patterns, which mean the same on every store."""

import re
from collections.abc import Callable


def matcher(pattern: str) -> Callable[[str], object]:
    """A test for relative paths."""
    from fsspec.utils import glob_translate

    if any("**" in part and part != "**" for part in pattern.split("/")):
        raise ValueError(f"in the pattern {pattern!r}, ** must stand alone between slashes, as in '**/*.tar'")
    return re.compile(glob_translate(pattern)).match


def descend(pattern: str) -> tuple[str, str]:
    """The pattern for the subfolders worth entering, and the one to use inside them: empty if there are none."""
    first, _, rest = pattern.partition("/")
    return first, pattern if first == "**" else rest
