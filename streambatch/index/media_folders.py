"""Folders of media in which a record per stem would leave files out, or take labels for records."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from streambatch.index import splits
from streambatch.index.listing import Listing, folder_of, name_of

_OTHER_MEDIA = re.compile(r"\.(hei[cf]|jxl|dng|cr[23]|nef|arw|dcm|exr|tga|m4[ab]|aac|wma|amr|caf|3gp|m2?ts)$", re.I)
_LABELS = re.compile(r"(?i)(?<![a-z])(masks?|labels?|annotations?|gt|ground_?truth|segmentation[a-z]*)(?![a-z])")


def is_other_media(path: str) -> bool:
    """Whether a file is an image, sound or video of a kind that has no default decoder."""
    return bool(_OTHER_MEDIA.search(path))


def check_no_other_media(listing: Listing, paths: Iterable[str], split: str | None) -> None:
    if found := [path for path in paths if is_other_media(path) and splits.may_be_in(path, split)]:
        raise ValueError(
            f"{listing.root} has {len(found):,} media file(s) that no default decoder reads, such as {found[0]!r}. "
            "Convert them, or pass format='files' with a function of bytes for them in decode=, or leave them out "
            "by naming the others with a glob"
        )


def check_no_labels_apart(listing: Listing, paths: Iterable[str]) -> None:
    """Refuse "images/1.jpg" beside "masks/1.png", which are one record and would be read as two."""
    paths = list(paths)
    labelled = {folder for folder in set(map(folder_of, paths)) if _LABELS.search(folder)}
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths if labelled else ():
        name, extension = os.path.splitext(name_of(path))
        names[folder_of(path)][name] = extension
    for labels in sorted(labelled):
        for inputs in sorted(names.keys() - labelled):
            # Classes such as "mask" and "no_mask" both have the word, so neither is taken for the other's input.
            if names[labels].keys() <= names[inputs].keys() and labels.count("/") == inputs.count("/"):
                name = next(iter(names[labels]))
                files = {
                    field: f"{listing.root / folder}/{{name}}{names[folder][name]}"
                    for field, folder in (("input", inputs), ("label", labels))
                }
                raise ValueError(
                    f"the files in {labels!r} look like the labels of those in {inputs or '.'!r}, in {listing.root}. "
                    f"To pair them, list their names without the extension, and open "
                    f"sb.Records({{'name': names}}, files={files}). For a record per file, pass format='files'"
                )
