"""Finding the recently used files in a folder of the user's cache, and deleting those that nobody uses."""

import os
import time
from contextlib import suppress
from pathlib import Path

_KEEP_DAYS = 30
"""A cached file that a newer one has replaced is deleted once nobody has opened it for this long."""

_SEARCHED = 8


def mark_used(*files: Path) -> None:
    for file in files:
        with suppress(OSError):
            os.utime(file)


def last_used(folder: Path, pattern: str) -> list[Path]:
    """The few files in which earlier results are looked for, most recent first."""
    return [file for _, file in _by_age(folder, pattern)[:_SEARCHED]]


def remove_unused(folder: Path) -> None:
    for age, file in _by_age(folder, "*"):
        if age > _KEEP_DAYS * 86_400 and file.name != ".lock":
            with suppress(OSError):
                file.unlink()


def _by_age(folder: Path, pattern: str) -> list[tuple[float, Path]]:
    found, now = [], time.time()
    for file in folder.glob(pattern):
        with suppress(OSError):
            found.append((now - file.stat().st_mtime, file))
    return sorted(found)
