"""Where the files are that rows point to, and which of them get the user's credentials."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from streambatch.core.arguments import listed
from streambatch.core.columns import Ints
from streambatch.core.errors import DataError
from streambatch.core.ranges import run_of
from streambatch.index.names import store_of
from streambatch.sources.base import Source
from streambatch.sources.opening import shards_behind
from streambatch.storage import Location, pinned

_COLUMN = re.compile(r"\{([^{}]+)\}")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass(frozen=True)
class PathRule:
    """How a row gives a path: by a column's name, or by text around names in braces, as in "clips/{id}.wav"."""

    parts: list[str]
    """Plain text and columns' names, in turn."""

    @classmethod
    def of(cls, text: str, fields: Collection[str]) -> "PathRule":
        return cls(["", text, ""] if text in fields or not _COLUMN.search(text) else _COLUMN.split(text))

    @property
    def columns(self) -> list[str]:
        return self.parts[1::2]

    def path(self, row: Mapping[str, Any]) -> str | None:
        """None for a row without a file."""
        parts = list(self.parts)
        for position in range(1, len(parts), 2):
            value = row.get(parts[position])
            if not isinstance(value, str | os.PathLike | int | np.integer | None):
                raise DataError(
                    f"the column {parts[position]!r} holds a {type(value).__name__}, not the path of a file"
                )
            if value is None or value == "":
                return None
            parts[position] = str(value)
        return "".join(parts)


class Homes:
    """The folder of each row's own file, where its relative paths start; for rows in memory, the working folder."""

    def __init__(self, rows: Source, storage_options: Mapping[str, Any] | None) -> None:
        self._options = storage_options
        self._edges: Ints = np.array([0, len(rows)])
        self._folders = [Location(".")]
        self._trusted: set[str] = set()
        self._commits: dict[str, str] = {}
        if (shards := shards_behind(rows)) is not None:
            index = shards.index
            self._folders = [shard.location.parent for shard in index.shards]
            self._edges = index.first_records()
            self._trusted = {store_of(str(folder)) for folder in self._folders if not folder.is_local}

    def trust_only_store(self, paths: Collection[str]) -> None:
        """Local rows need no options, so they are meant for the store of their files, if that is just one."""
        if self._trusted or not self._options:
            return
        self._trusted = {store_of(path) for path in paths if _URL.match(path)} - {""}
        if len(self._trusted) > 1:
            raise ValueError(
                f"the rows point to several stores, {listed(sorted(self._trusted), 3)}, and storage_options would give "
                "the same credentials to all of them; leave it out, or make a manifest for each store"
            )

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self._folders).encode())

    def location(self, record_id: int, path: str) -> Location:
        home = self._folders[run_of(self._edges, record_id)]
        if _URL.match(path) or os.path.isabs(path):
            found = Location(path, self._options if store_of(path) in self._trusted else None)
            if found.is_local and not home.is_local:
                raise ValueError(
                    f"a manifest in {home} points to {found} on this machine, which a remote manifest may not do; "
                    "copy the manifest here, or give its paths relative to it"
                )
            return pinned([found], self._commits)[0]
        if home.is_local:
            return Location(os.path.join(home.url, path))
        for name in path.split("/"):
            home = home.parent if name == ".." else home if name in ("", ".") else home / name
        return home
