"""The files of a folder or a glob, divided into those that may be the data and those that are passed over."""

import glob
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from streambatch.index.names import path_of
from streambatch.storage import Location, Stat

_REQUESTS = 32

T = TypeVar("T")
U = TypeVar("U")


class Listing:
    """Files by their paths relative to `root`, in sorted order.

    Attributes:
        all: Every file that is there.
        kept: Those that may still be the data.
        passed_over: The others, each with the reason.
        is_folder: Whether the user named the folder as a whole. Files that they named or globbed are taken as given.
    """

    def __init__(self, root: Location, files: Iterable[tuple[str, Stat]], *, is_folder: bool) -> None:
        self.root, self.is_folder = root, is_folder
        self.all = dict(files)
        self.kept = dict(self.all)
        self.passed_over: dict[str, str] = {}

    def pass_over(self, paths: Iterable[str], reason: str) -> None:
        for path in list(paths):
            if self.kept.pop(path, None):
                self.passed_over[path] = reason

    def keep_only(self, paths: Iterable[str], reason: str) -> None:
        wanted = set(paths)
        self.pass_over((path for path in self.kept if path not in wanted), reason)

    def each(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        return map_requests(function, items, remote=not self.root.is_local)

    def glob_like(self, path: str) -> str:
        """A glob for a message, which matches all files that end as this one does."""
        ending = "".join(re.findall(r"\.[a-zA-Z][a-zA-Z0-9]*(?=\.|$)", name_of(path))[-2:])
        below = "**/" if any("/" in other for other in self.kept) else ""
        return f"{glob.escape(path_of(self.root))}/{below}*{ending}"


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def stem_of(path: str) -> str:
    """A path up to the first dot in its name."""
    dot = path.find(".", path.rfind("/") + 1)
    return path if dot < 0 else path[:dot]


def map_requests(function: Callable[[T], U], items: Sequence[T], *, remote: bool) -> list[U]:
    """Map in order, and concurrently where requests go over a network."""
    if len(items) < 2 or not remote:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(function, items))
