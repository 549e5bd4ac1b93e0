"""From what a user calls a source to the files, or the indexed folders, that it stands for."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from braceexpand import braceexpand

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.formats import recognize
from streambatch.index import kinds, store
from streambatch.index.manifest import MANIFEST, is_own_file
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location, Stat

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_NAMES = 1_000_000
"""The most names that a brace pattern may stand for."""

_REQUESTS = 32
_WILDCARD = re.compile(r"[*?\[]")

T = TypeVar("T")
U = TypeVar("U")


class File(NamedTuple):
    """A shard that has been found but not yet read. `recognize.shard_at` makes a `Shard` of it."""

    location: Location
    size: int
    stamp: str
    format: str


def discover(source: Source, storage_options: Mapping[str, Any] | None = None) -> list[File] | list[StoredIndex]:
    """The files of a source, in order and all of one format, or the indexes of folders that have a manifest."""
    found = find([Location(name, storage_options) for name in names_in(source)])
    files = [one for one in found if isinstance(one, File)]
    indexes = [one for one in found if isinstance(one, StoredIndex)]
    if files and indexes:
        raise ValueError(
            f"the source has both the indexed dataset {indexes[0].file.parent} and plain files such as "
            f"{files[0].location}; open them as two Records and combine those with mix()"
        )
    _check_once([index.file.parent for index in indexes])
    return indexes or one_dataset(files)


def names_in(source: Source) -> list[str]:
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


def find(locations: Sequence[Location], *, unindexed: Location | None = None) -> list[File | StoredIndex]:
    """Look up folders, files and globs. The manifest in the folder `unindexed` is passed over."""
    return [one for found in _each(lambda at: _find(at, at != unindexed), locations, locations) for one in found]


def one_dataset(files: list[File]) -> list[File]:
    """Check that files have one format, and that none comes twice."""
    examples = {file.format: file.location for file in reversed(files)}
    if len(examples) > 1:
        counts = Counter(file.format for file in files)
        choices = " and ".join(f"{counts[format]} {format} ({examples[format]})" for format in counts)
        raise ValueError(
            f"the source has files of several formats: {choices}; say which with a glob, such as "
            f"'{files[0].location.parent}/*{''.join(re.findall(r'[.][a-zA-Z]+', files[0].location.name)[-2:])}'"
        )
    _check_once([file.location for file in files])
    return files


def _expand(item: object) -> list[str]:
    if not isinstance(item, str | os.PathLike):
        raise TypeError(f"a source is a path, a URL, a pattern or a list of them, not {type(item).__name__}")
    text = os.fsdecode(item)
    if os.path.lexists(os.path.expanduser(text)):
        return [text]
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


def _find(location: Location, try_manifest: bool) -> Sequence[File | StoredIndex]:
    """Try the likeliest meaning first, so that a dataset or a shard costs no request but its own."""
    is_pattern = bool(_WILDCARD.search(_path(location))) and not location.is_web
    like_a_shard = recognize.extension(location.name) in recognize.FORMATS
    if like_a_shard and (file := _file(location)):
        return [file]
    if try_manifest:
        with suppress(FileNotFoundError):
            return [store.load(location)]
    if not like_a_shard and (file := _file(location)):
        return [file]
    if location.is_web:
        raise FileNotFoundError(
            f"there is no file or dataset at {location}; HTTP cannot list a folder, so name its files in a list or "
            "with braces, as in shard-{000..127}.tar"
        )
    if listing := location.files():
        return _choose(location, _path(location), listing, named=False)
    if is_pattern:
        return _matches(location)
    if location.is_local and os.path.isdir(location.url):
        raise FileNotFoundError(f"the folder {location} is empty; check the path")
    raise FileNotFoundError(f"there is no file or folder at {location}; check the path")


def _file(location: Location) -> File | None:
    try:
        size, stamp = location.stat()
    except FileNotFoundError:
        return None
    if is_own_file(location.name):
        raise _own_file(location)
    return File(location, size, stamp, recognize.format_of(location, size, named=True) or "text")


def _matches(pattern: Location) -> Sequence[File | StoredIndex]:
    """What a glob matches: files or, if there are none but READMEs and the like, folders."""
    root = _WILDCARD.split(_path(pattern))[0].rpartition("/")[0]
    listing = pattern.glob()
    if not all(kinds.is_side_file(location.name) for location, _ in listing):
        named = not _WILDCARD.search(pattern.name.rpartition(".")[2]) and "." in pattern.name
        return _choose(pattern, root, listing, named=named)
    depth = _path(pattern).count("/")
    folders: dict[Location, None] = {}
    for location, _ in (pattern / "**").glob():
        while _path(location).count("/") > depth:
            location = location.parent
        if not kinds.is_side_file(_path(location)[len(root) + 1 :] + "/file"):
            folders[location] = None
    if not folders:
        raise FileNotFoundError(f"no file matches {pattern}, apart from hidden files and metadata; check the pattern")
    return find(list(folders))


def _choose(source: Location, root: str, listing: Sequence[tuple[Location, Stat]], *, named: bool) -> list[File]:
    """The shards among the files of a folder or a glob."""
    paths = [_path(location)[len(root.rstrip("/")) + 1 :] for location, _ in listing]
    if any("_delta_log" in path.split("/") for path in paths):
        raise DataError(f"{source} is a Delta table, whose files may hold deleted rows; list its current files")
    visible = [pair for pair, path in zip(listing, paths, strict=True) if not kinds.is_side_file(path)]
    _check_no_own_shards(source, [location for location, _ in visible])
    visible = [(location, stat) for location, stat in visible if not is_own_file(location.name)]
    locations = [location for location, _ in visible]
    formats = _each(lambda pair: recognize.format_of(pair[0], pair[1].size, named=named), visible, locations)
    files = [
        File(at, stat.size, stat.stamp, format) for (at, stat), format in zip(visible, formats, strict=True) if format
    ]
    if not files:
        raise FileNotFoundError(
            f"{source} has no tar, JSON Lines, text or Parquet shards, only {listed(paths, 5)}; "
            "if one of those is the data, name it"
        )
    return _without_metadata(files)


def _check_no_own_shards(source: Location, locations: list[Location]) -> None:
    shards = [at for at in locations if kinds.is_own_shard(at.name)]
    if not shards:
        return
    finished = [at.parent for at in locations if at.name == MANIFEST and at.parent != source]
    if datasets := [str(folder) for folder in finished if any(shard.parent == folder for shard in shards)]:
        raise ValueError(f"{source} holds the datasets {listed(datasets, 5)}; name one of them, or several in a list")
    if _WILDCARD.search(source.name):
        raise _own_file(shards[0])
    raise DataError(
        f"{shards[0].parent} is an unfinished dataset: it has streambatch's shards but no {MANIFEST}; "
        "wait for its writer to finish, commit its parts, or write it again with overwrite=True"
    )


def _own_file(location: Location) -> ValueError:
    return ValueError(f"{location} is part of a dataset that streambatch wrote; name its folder, {location.parent}")


def _without_metadata(files: list[File]) -> list[File]:
    """Leave out Parquet that describes tars of the same name, and JSON documents that lie beside shards."""

    def stem(file: File) -> tuple[Location, str]:
        return file.location.parent, file.location.name.partition(".")[0]

    tars = {stem(file) for file in files if file.format == "webdataset"}
    files = [f for f in files if stem(f) not in tars or recognize.extension(f.location.name) not in ("parquet", "json")]
    doubtful = [file for file in files if file.location.name.lower().endswith(".json")]
    certain = {file.format for file in files if not file.location.name.lower().endswith(".json")}
    if not certain:
        return files
    answers = _each(
        lambda file: recognize.is_json_document(file.location, file.size, among_lines="jsonl" in certain),
        doubtful,
        [file.location for file in doubtful],
    )
    documents = {file for file, answer in zip(doubtful, answers, strict=True) if answer}
    return [file for file in files if file not in documents]


def _check_once(locations: list[Location]) -> None:
    """Refuse a name that comes twice, or a link to another of the names. Two links to one blob are two files."""
    folders = {at.parent: "" for at in locations if at.is_local}
    folders = {folder: os.path.realpath(folder.url) for folder in folders}
    names = [os.path.join(folders[at.parent], at.name) if at.is_local else at.url for at in locations]
    counts = Counter(names)
    for location, name in zip(locations, names, strict=True):
        if counts[name] > 1 or (location.is_local and os.path.islink(name) and os.path.realpath(name) in counts):
            raise ValueError(
                f"the source has {location} more than once, by name or through a link; "
                "name it once, and use mix() to repeat data"
            )


def _each(function: Callable[[T], U], items: Sequence[T], locations: Sequence[Location]) -> list[U]:
    """Map in order, and concurrently where requests go over a network."""
    if len(items) < 2 or all(location.is_local for location in locations):
        return [function(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(function, items))


def _path(location: Location) -> str:
    return location.url if location.is_local else str(location)
