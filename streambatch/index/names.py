"""What a user types to name some data, taken apart before anything is looked up."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, Self, TypeAlias

from braceexpand import braceexpand

from streambatch import formats
from streambatch.storage import Location

Names: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FILES = "files"
"""The `format=` under which files are the records, instead of holding them."""

MAX_NAMES = 1_000_000
"""The most names that a brace pattern may stand for."""

WILDCARD = re.compile(r"[*?\[]")
_PROSE = re.compile(r"(?!pipe:|.*(::|\.\w+$))[^/*{\s]+\s[^/*{]*$")
"""Several words without a folder, a pattern or an extension."""


@dataclass(frozen=True)
class NamedData:
    """Folders, files and globs, with the format and the split that the user asked for."""

    locations: list[Location]
    format: str | None = None
    split: str | None = None

    @classmethod
    def of(
        cls,
        source: Names,
        storage_options: Mapping[str, Any] | None = None,
        format: object = None,
        split: str | None = None,
    ) -> Self:
        if not isinstance(split, str | None):
            raise TypeError(f"split must be the name of one split, such as 'train', not {split!r}")
        checked = None if format is None else FILES if format == FILES else formats.named(format)
        return cls([Location(name, storage_options) for name in names_in(source)], checked, split)

    @property
    def flags(self) -> str:
        """The format and the split as a command would be given them, for advice."""
        given = {"--format": self.format, "--split": self.split}
        return "".join(f" {flag} {shlex.quote(value)}" for flag, value in given.items() if value)


def path_of(location: Location) -> str:
    """A location as text that can be taken apart: without credentials and, if it is local, with nothing escaped."""
    return location.url if location.is_local else str(location)


def store_of(url: str) -> str:
    """What URLs that take the same credentials have in common: their scheme and, on the web, their host."""
    return "/".join(str(Location(url)).split("/")[: 3 if url.lower().startswith("http") else 1])


def common_folder(paths: Iterable[str]) -> str:
    """The deepest folder that is, or lies above, each of these folders."""
    levels = zip(*(path.rstrip("/").split("/") for path in set(paths)), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def names_in(source: Names) -> list[str]:
    """The paths, URLs and globs in a source, with `::` and braces expanded."""
    items = [source] if isinstance(source, str | os.PathLike | bytes) or not isinstance(source, Iterable) else source
    if isinstance(items, set | frozenset | Mapping):
        raise TypeError(
            f"the source is a {type(items).__name__}; give a list, so that all processes agree on the order"
        )
    names = [name for item in items for name in _expand(item)]
    if not names:
        raise ValueError("the source is an empty list; give at least one folder, file or pattern")
    return names


def _expand(item: object) -> list[str]:
    if not isinstance(item, str | os.PathLike):
        raise TypeError(
            f"a source is a path, a URL, a pattern or a list of them, not {type(item).__name__}. Records that can only "
            "be iterated cannot be planned: pass list(records) if they fit in memory, or store them once with "
            "`with ShardWriter(folder) as writer: writer.write_all(records)` and name that folder"
        )
    text = os.fsdecode(item)
    if os.path.lexists(os.path.expanduser(text)):
        return [text]
    if _PROSE.match(text):
        raise FileNotFoundError(
            f'there is no file or folder {text[:60]!r}; strings are taken for paths, so give texts as {{"text": texts}}'
        )
    if text.startswith("pipe:"):
        url = re.search(r"[a-z][a-z0-9]*://[^\s'\"|]+", text)
        instead = f"'{Location(url[0])}'" if url else "such as 's3://bucket/shard-{000..127}.tar'"
        raise ValueError(f"'pipe:' sources run a shell command and cannot seek; give the URL itself, {instead}")
    if len(parts := re.split(r"::(?![0-9a-fA-F:.]*\])", text)) > 1:  # Not the :: of an IPv6 address.
        if parts[0] in ("simplecache", "filecache", "blockcache"):
            raise ValueError(f"'::' separates sources and does not chain '{parts[0]}'; use Records(cache=...) instead")
        return [name for part in parts for name in _expand(part)]
    if any(abs(int(last) - int(first)) >= MAX_NAMES for first, last in re.findall(r"(\d{1,99})\.\.(\d{1,99})}", text)):
        raise _too_many(text)
    try:
        names = list(islice(braceexpand(text, escape=False), MAX_NAMES + 1))
    except ValueError:  # The braces are unbalanced, so they are part of a name.
        return [text]
    if len(names) > MAX_NAMES:
        raise _too_many(text)
    return names


def _too_many(pattern: str) -> ValueError:
    return ValueError(f"{Location(pattern)} stands for more than {MAX_NAMES:,} names; check its ranges")
