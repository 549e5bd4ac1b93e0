"""What a file's name says that it is."""

import re
from functools import lru_cache

from streambatch.formats import codecs, recognize
from streambatch.index.manifest import is_own_file

UNFINISHED = "an unfinished download"

_SIDE_FOLDER = re.compile(r"(^|/)(\.[^/]*|_temporary|_spark_metadata|__MACOSX|__pycache__)(/|$)")
_SIDE_FILE = re.compile(
    r"_(success|metadata|common_metadata)|_(started|committed)_.*|makefile|thumbs\.db|desktop\.ini"
    r"|(readme|licen[cs]e|copying|notice)([-_.][a-z]{2})?(\.(txt|md|rst))?"
    r"|((?-i:CHANGELOG|CITATION|AUTHORS)|requirements|checksums?|(md5|sha\d+)(sums?)?)(\.txt)?"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_SPARE_FILE = re.compile(r".*(~|\.bak|\.orig|:Zone\.Identifier)|~\$.*|cache-[0-9a-f]{16}.*\.arrow", re.DOTALL)
_LIKE_METADATA = re.compile(
    r"(state|index|info|meta|metadata|manifest|config|schema|sizes|stats|shardindex|wids-meta|wdinfo"
    r"|_.*|.*[-_.](stats|index|sizes))\.json",
    re.IGNORECASE | re.DOTALL,
)
_UNFINISHED_ENDING = re.compile(
    r"(\.(part|partial|filepart|crdownload|download|incomplete|inprogress|tmp|aria2|_COPYING_)|_?\.gstmp)$"
)


def why_not_data(path: str) -> str | None:
    """The reason, if a path below a folder is hidden or has a name that people and tools never give to data."""
    folder, _, name = path.rpartition("/")
    if name.startswith(".") or _is_side_folder(folder):
        return "hidden or temporary"
    if _SIDE_FILE.fullmatch(name):
        return "notes or metadata"
    if _SPARE_FILE.fullmatch(name):
        return "a backup or a cache"
    return UNFINISHED if _UNFINISHED_ENDING.search(name) else None


@lru_cache(1024)
def _is_side_folder(folder: str) -> bool:
    return bool(_SIDE_FOLDER.search(folder))


def finished_name(path: str) -> str:
    """What an unfinished download will be called. Any other path stays as it is."""
    return _UNFINISHED_ENDING.sub("", path)


def is_like_metadata(name: str) -> bool:
    """Whether tools give this name to their notes. Data may have such a name too, so the caller checks the content."""
    return bool(_LIKE_METADATA.fullmatch(name))


def is_media(path: str) -> bool:
    """Whether a file is one image, sound, video or array, and so a record and not a shard."""
    return _is_media_extension(path.removesuffix(".gz").rpartition(".")[2].lower())


@lru_cache(1024)
def _is_media_extension(extension: str) -> bool:
    return extension in ("npy", "npz") or codecs.media_kind(extension) is not None


def is_like_data(path: str) -> bool:
    return is_media(path) or recognize.is_named_like(path)


def is_own_shard(name: str) -> bool:
    return is_own_file(name) and ".tar" in name
