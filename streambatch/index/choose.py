"""Choosing the data among the files of a folder or a glob: shards, files that are records, or our own datasets."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.formats import codecs, recognize
from streambatch.formats.recognize import ShardFile
from streambatch.formats.side_files import is_json_document, side_files
from streambatch.index import completeness, file_names, media_folders, other_tools, splits, store
from streambatch.index.listing import Listing, folder_of, name_of, stem_of
from streambatch.index.manifest import MANIFEST, is_own_file
from streambatch.index.names import FILES, NamedData, common_folder, path_of
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location

_FAR_LARGER = 10


@dataclass
class FoundData:
    """The data behind some names. `discover` makes sure that it is of one kind only.

    Attributes:
        shards: Files that hold records, and have no index beside them.
        indexes: Datasets that streambatch wrote, and shared indexes.
        listings: Files that are records themselves.
        passed_over: What lies among the data but is not part of it.
        roots: The folders that were named, or that hold what was named.
    """

    shards: list[ShardFile] = field(default_factory=list)
    indexes: list[StoredIndex] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    passed_over: list[Listing] = field(default_factory=list)
    roots: list[Location] = field(default_factory=list)

    def extend(self, other: "FoundData") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)

    @property
    def root(self) -> str:
        """The folder from which the paths of the files start: what lies above it is not part of the dataset."""
        return common_folder(map(path_of, self.roots))


def choose(listing: Listing, named: NamedData, *, by_extension: bool = False) -> FoundData:
    """The data in a listing.

    `by_extension` is for a glob that ends in an extension, whose matches are data whatever they are called.
    """
    listing = other_tools.current_files(listing)
    for path in list(listing.kept):
        if reason := file_names.why_not_data(path):
            listing.pass_over([path], reason)
    if named.format is None:
        other_tools.refuse_foreign_datasets(listing.root, listing.kept)
    if listing.is_folder:
        completeness.check_pulled(listing, named.split)
    found = FoundData(passed_over=[listing], roots=[listing.root])
    if dataset := _own_dataset(listing, named.split):
        return replace(found, indexes=[store.load(dataset)])
    chooser = _Chooser(listing, named, by_extension)
    media = [path for path in listing.kept if file_names.is_media(path)]
    if named.format == FILES or (named.format is None and media and chooser.is_folder_of_media(media)):
        chooser.keep_files_that_are_records(media)
        found.listings = [listing]
    else:
        found.shards = chooser.keep_shards()
    if listing.is_folder:
        completeness.check_downloaded(listing, named.split)
    return found


def _own_dataset(listing: Listing, split: str | None) -> Location | None:
    """The one folder in a listing that streambatch wrote, if there is any."""
    root, own = listing.root, [path for path in listing.kept if "streambatch" in path and is_own_file(name_of(path))]
    shards = [path for path in own if file_names.is_own_shard(name_of(path))]
    if not shards:
        listing.pass_over(own, "an index")
        return None
    folders = set(map(folder_of, shards))
    finished = [path for path in own if name_of(path) == MANIFEST and folder_of(path) in folders - {""}]
    if not finished and not listing.is_folder:
        raise own_file_error(root / shards[0])
    if finished:
        listing.keep_only([*finished, *shards], "not a dataset that streambatch wrote")
        if listing.is_folder:
            splits.keep_named(listing, split)
    for path in shards:
        if path in listing.kept and f"{folder_of(path)}/{MANIFEST}" not in listing.kept:
            raise DataError(
                f"{(root / path).parent} is an unfinished dataset: it has streambatch's shards but no {MANIFEST}; "
                "wait for its writer to finish, commit its parts, or write it again with overwrite=True"
            )
    datasets = [(root / path).parent for path in finished if path in listing.kept]
    if split is None or len(datasets) > 1:
        names = listed(map(str, datasets), 5)
        raise ValueError(f"{root} holds the datasets {names}; name one of them, or several in a list")
    return datasets[0]


class _Chooser:
    """Narrows `listing.kept` down to exactly the data."""

    def __init__(self, listing: Listing, named: NamedData, by_extension: bool) -> None:
        self.listing, self._format, self._split, self._by_extension = listing, named.format, named.split, by_extension
        self._needs_split = listing.is_folder and not splits.keep_declared(listing, named.split)

    def is_folder_of_media(self, media: list[str]) -> bool:
        """Whether the media files are the data, rather than the shards beside them.

        A folder of shards may have a few figures, and a folder of media a few notes. If sizes and counts do not
        settle it, this raises, and the user must say.
        """
        listing, stems = self.listing, set(map(stem_of, media))
        not_media = (path for path in listing.kept if not file_names.is_media(path))
        found = self._recognise(path for path in not_media if not (stem_of(path) in stems and _is_label(path)))
        others = {path: file for path, file in found.items() if not is_json_document(file)}
        if not others:
            return True
        if sum(file.size for file in others.values()) > _FAR_LARGER * sum(listing.kept[path].size for path in media):
            return False
        with_rows = [path for path, file in others.items() if not recognize.is_plain_text(file.format)]
        if not with_rows and len(media) > len(others):
            return True
        if len(media) <= len(with_rows) and stems.isdisjoint(map(stem_of, with_rows)):
            return False
        media_folders.check_no_labels_apart(listing, [*media, *others])
        other = (with_rows or list(others))[0]
        kind = codecs.media_kind(codecs.codec_of(media[0])) or "array"
        whole_path = os.path.relpath(media[0], folder_of(other) or ".")
        around = whole_path.removesuffix(name_of(whole_path)) + "{that_column}" + os.path.splitext(whole_path)[1]
        raise ValueError(
            f"{listing.root} has {len(media):,} media file(s), such as {media[0]!r}, and also {other!r}, so either "
            f"could be the records. For the media, pass format='files' (--format files). For the rows of {other!r}, "
            f"name that file or pass format={others[other].format!r}. If a column has the paths of the media, add "
            f"files={{{kind!r}: 'that_column'}}, with what it lacks of them written around it, as in {around!r}"
        )

    def keep_files_that_are_records(self, media: list[str]) -> None:
        listing, stems = self.listing, set(map(stem_of, media))
        # A file that shares a media file's stem is its label, even if it is named like metadata, as "index.json" is.
        others = [path for path in listing.kept if stem_of(path) not in stems]
        if self._format is None and listing.is_folder:
            media_folders.check_no_other_media(listing, others, self._split)
        others = [path for path in others if not media_folders.is_other_media(path)]
        if self._format is None or (listing.is_folder and len(others) <= len(media)):
            listing.pass_over(others, "no image, sound, video or array has the same stem")
        self._require_data()
        if self._needs_split:
            splits.keep_named(listing, self._split, files_are_records=True)
        if listing.is_folder:
            completeness.check_no_copies(listing, files_are_records=True)
            media_folders.check_no_labels_apart(listing, listing.kept if self._format is None else ())

    def keep_shards(self) -> list[ShardFile]:
        listing = self.listing
        files = self._recognise(listing.kept)
        listing.keep_only(files, f"not {self._format}" if self._format else "not a shard of any known format")
        errors = listing.each(lambda file: completeness.pointer_at(file.location, file.size), list(files.values()))
        pointers = {path: error for path, error in zip(files, errors, strict=True) if error}
        self._pass_over_metadata({path: file for path, file in files.items() if path not in pointers})
        self._require_data()
        if self._needs_split:
            splits.keep_named(listing, self._split)
        for path, error in pointers.items():
            if path in listing.kept:
                raise error
        shards = [files[path] for path in listing.kept]
        if listing.is_folder and len({file.format for file in shards}) == 1:
            completeness.check_no_copies(listing)
            completeness.check_numbering(listing, shards[0].format)
        return shards

    def _recognise(self, paths: Iterable[str]) -> dict[str, ShardFile]:
        """The shards among some files. If none is named like the format that the user gave, all are taken for it."""
        listing, paths = self.listing, list(paths)

        def shard(path: str) -> ShardFile | None:
            location, (size, stamp) = listing.root / path, listing.kept[path]
            format = self._format or recognize.format_of(location, size, named=self._by_extension)
            return ShardFile(location, size, stamp, format) if format else None

        if self._format and not self._by_extension:
            named_alike = [path for path in paths if recognize.is_named_like(name_of(path), self._format)]
            paths = named_alike or [path for path in paths if not file_names.is_like_metadata(name_of(path))]
        return {path: file for path, file in zip(paths, listing.each(shard, paths), strict=True) if file}

    def _pass_over_metadata(self, files: dict[str, ShardFile]) -> None:
        listing = self.listing
        doubtful = [path for path in files if file_names.is_like_metadata(name_of(path))]
        certain = {path: file for path, file in files.items() if not file_names.is_like_metadata(name_of(path))}
        reasons = side_files(list(certain.values()), listing.each)
        for path, file in certain.items():
            if file in reasons:
                listing.pass_over([path], reasons[file])
        formats = {file.format for path, file in certain.items() if path in listing.kept}
        if formats:
            listing.pass_over((path for path in doubtful if files[path].format not in formats), "metadata")
        doubtful = [path for path in doubtful if path in listing.kept]
        are_documents = listing.each(is_json_document, [files[path] for path in doubtful])
        for path, is_document in zip(doubtful, are_documents, strict=True):
            if is_document:
                listing.pass_over([path], "metadata")
            elif formats and not self._by_extension:
                raise ValueError(
                    f"{listing.root / path} is named like metadata, but holds records as the files beside it do. If it "
                    f"is data, take it with a glob such as {listing.glob_like(path)!r}; if not, list the other files"
                )

    def _require_data(self) -> None:
        if not self.listing.kept:
            raise FileNotFoundError(
                f"{self.listing.root} has no shards and no media files, only {listed(self.listing.all, 5)}; if one of "
                'those is the data, name it, or say what they are with format= (such as "text", or "files" for a '
                "record per file)"
            )


def own_file_error(location: Location) -> ValueError:
    return ValueError(f"{location} is part of a dataset that streambatch wrote; name its folder, {location.parent}")


def _is_label(path: str) -> bool:
    """Whether a file that shares its stem with a media file is a field of the same record, rather than a shard."""
    return codecs.kind(name_of(path).lower()) != "bytes" or not recognize.is_named_like(name_of(path))
