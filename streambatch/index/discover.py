"""Looking up what a user names: the shards, indexed folders or files of single records that it stands for."""

import os
import re
from collections import Counter
from dataclasses import replace

from streambatch import formats
from streambatch.formats import recognize
from streambatch.formats.recognize import ShardFile
from streambatch.index import completeness, file_names, other_tools, splits, store
from streambatch.index.choose import FoundData, choose, own_file_error
from streambatch.index.listing import Listing, folder_of, map_requests, name_of
from streambatch.index.manifest import is_own_file
from streambatch.index.names import FILES, WILDCARD, NamedData, path_of
from streambatch.storage import Location, pinned


def discover(named: NamedData, *, unindexed: Location | None = None) -> FoundData:
    """Look up folders, files and globs, in order. The manifest in the folder `unindexed` is passed over."""
    found = find(named, unindexed)
    kinds_found = [
        *(f"the indexed dataset {index.file.parent}" for index in found.indexes[:1]),
        *(f"plain files such as {file.location}" for file in found.shards[:1]),
        *(f"media files such as {one.root / next(iter(one.kept))}" for one in found.listings[:1]),
    ]
    if len(kinds_found) > 1:
        raise ValueError(
            f"the source has both {kinds_found[0]} and {kinds_found[1]}; open them as two Records and combine those "
            "with mix()"
        )
    _check_once([index.file.parent for index in found.indexes])
    check_one_dataset(found.shards)
    return found


def find(named: NamedData, unindexed: Location | None = None) -> FoundData:
    """Like `discover`, without asking that all of it makes one dataset."""
    remote = not all(location.is_local for location in named.locations)
    found = FoundData()
    for one in map_requests(lambda at: _find(at, named, at != unindexed), pinned(named.locations), remote=remote):
        found.extend(one)
    return found


def check_one_dataset(files: list[ShardFile]) -> None:
    """Check that shards have one format, and that none comes twice."""
    examples = {file.format: file.location for file in reversed(files)}
    if len(examples) > 1:
        counts = Counter(file.format for file in files)
        choices = " and ".join(f"{counts[format]} {format} ({examples[format]})" for format in counts)
        ending = "".join(re.findall(r"[.][a-zA-Z]+", files[0].location.name)[-2:])
        raise ValueError(
            f"the source has files of several formats: {choices}; say which with format={files[0].format!r} on their "
            f"folder, or with a glob, such as '{files[0].location.parent}/*{ending}'"
        )
    _check_once([file.location for file in files])


def _find(location: Location, named: NamedData, try_manifest: bool) -> FoundData:
    """A name may be a dataset, a file, a folder or a glob. The likeliest is tried first, to save requests."""
    meanings = [_indexed, _file] if try_manifest else [_file]
    if file_names.is_like_data(location.name):
        meanings.reverse()
    refusal = None
    for meaning in meanings if location.is_web else [*meanings, _folder, _matches]:
        try:
            if found := meaning(location, named):
                return found
        except PermissionError as error:
            # A store that may not be listed refuses a name that does not exist, so another meaning may still work.
            if location.is_local:
                raise
            refusal = refusal or error
    if refusal:
        raise refusal
    if location.is_web:
        raise FileNotFoundError(
            f"there is no file or dataset at {location}; HTTP cannot list a folder, so name its files in a list or "
            "with braces, as in shard-{000..127}.tar"
        )
    if location.is_local and os.path.isdir(location.url):
        raise FileNotFoundError(f"the folder {location} is empty; check the path")
    raise FileNotFoundError(f"there is no file or folder at {location}; check the path")


def _indexed(folder: Location, named: NamedData) -> FoundData | None:
    try:
        index = store.load(folder)
    except FileNotFoundError:
        return None
    notes = index.manifest.notes
    if formats.is_own(index.format):
        splits.check_whole(folder.name, str(folder), named.split)
    elif named.split not in (None, notes.get("split")) or named.format not in (None, index.format):
        if notes.get("source") == ["."] and not folder.is_web:
            return None  # The index lies among the data, which may well have another split.
        if named.split not in (None, notes.get("split")):
            made = f"for the split {notes['split']!r}" if "split" in notes else "without --split"
            raise ValueError(f"the index {folder} was made {made}; leave out split=, or index {named.split!r} too")
    if named.format not in (None, index.format):
        raise ValueError(f"{folder} is indexed as {index.format!r}, not {named.format!r}; leave out format=")
    return FoundData(indexes=[index], roots=[folder])


def _file(location: Location, named: NamedData) -> FoundData | None:
    try:
        stat = location.stat()
    except FileNotFoundError:
        return None
    if is_own_file(location.name):
        raise own_file_error(location)
    _refuse_split(location, named)
    if named.format == FILES or (named.format is None and file_names.is_media(location.name)):
        listing = Listing(location.parent, [(location.name, stat)], is_folder=False)
        return FoundData(listings=[listing], roots=[location.parent])
    if named.format is None:
        other_tools.refuse_foreign_datasets(location.parent, [location.name])
    if error := completeness.pointer_at(location, stat.size):
        raise error
    format = named.format or recognize.format_of(location, stat.size, named=True)
    assert format is not None
    return FoundData(shards=[ShardFile(location, *stat, format)], roots=[location.parent])


def _folder(folder: Location, named: NamedData) -> FoundData | None:
    files = folder.listing()
    return choose(Listing(folder, files, is_folder=True), named) if files else None


def _matches(pattern: Location, named: NamedData) -> FoundData | None:
    """What a glob matches: files or, if there are none but READMEs and the like, folders."""
    root, below = pattern, ""
    while WILDCARD.search(path_of(root)) and root.parent != root:
        root, below = root.parent, f"{root.name}/{below}".rstrip("/")
    if not below:
        return None
    files = root.listing(below)
    names = [name_of(path) for path, _ in files]
    has_data = not all(file_names.why_not_data(name) or file_names.is_like_metadata(name) for name in names)
    if has_data or (files and "." in pattern.name):
        _refuse_split(pattern, named)
        by_extension = "." in pattern.name and not WILDCARD.search(pattern.name.rpartition(".")[2])
        return choose(Listing(root, files, is_folder=False), named, by_extension=by_extension)
    depth = below.count("/") + 1
    folders = dict.fromkeys("/".join(folder_of(path).split("/")[:depth]) for path, _ in root.listing(f"{below}/**"))
    visible = [root / folder for folder in folders if folder and not file_names.why_not_data(f"{folder}/file")]
    if not visible:
        raise FileNotFoundError(f"no file matches {pattern}, apart from hidden files and metadata; check the pattern")
    return replace(find(replace(named, locations=visible)), roots=[root])


def _refuse_split(location: Location, named: NamedData) -> None:
    if named.split is not None:
        raise ValueError(
            f"split={named.split!r} chooses among the files of a folder, but {location} names files, which are taken "
            "as given; name their folder, or leave out split="
        )


def _check_once(locations: list[Location]) -> None:
    """Refuse a name that comes twice, or links to another name. Two links to one file outside them are allowed."""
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
