"""Telling shards from whatever else lies beside them."""

import re

from streambatch.formats.recognize import extension
from streambatch.index.manifest import is_own_file

_SIDE_FOLDER = re.compile(r"\..*|_temporary|_spark_metadata|__MACOSX|__pycache__")
_SIDE_FILE = re.compile(
    r"\..*|_(success|metadata|common_metadata)|_(started|committed)_.*|makefile"
    r"|(readme|licen[cs]e|copying|notice)([-_.][a-z]{2})?(\.(txt|md|rst))?"
    r"|((?-i:CHANGELOG|CITATION|AUTHORS)|requirements|checksums?|(md5|sha\d+)(sums?)?)(\.txt)?"
    r"|(dataset_(infos?|dict)|state|index|info|meta|metadata|manifest|config|schema|sizes|stats|shardindex|wids-meta"
    r"|wdinfo|_.*|.*[-_.](stats|index|sizes))\.json",
    re.IGNORECASE | re.DOTALL,
)


def is_side_file(path: str) -> bool:
    """Whether a path below a folder is hidden, or has a name that people and tools give to notes and indexes."""
    *folders, name = path.split("/")
    return bool(_SIDE_FILE.fullmatch(name)) or any(map(_SIDE_FOLDER.fullmatch, folders))


def is_own_shard(name: str) -> bool:
    return is_own_file(name) and extension(name) == "tar"
