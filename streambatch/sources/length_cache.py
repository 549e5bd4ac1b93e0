"""The results of length functions in the user's cache.

Each function has a folder, named by its digest. A file there holds lengths by the names of a source's ranges, so the
lengths of one range outlive changes to the others.
"""

import io
import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from streambatch.core.columns import Array
from streambatch.index import cache_files
from streambatch.index.indexing import Indexing
from streambatch.sources.base import Source
from streambatch.sources.length_function import LengthFunction, NamedRanges, Results, covers, joined
from streambatch.storage import Location, cache_folder, taking_turns

_FOLDER = "lengths-1"
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)


def cached_lengths(source: Source, function: LengthFunction, indexing: Indexing, file: Path | None = None) -> Array:
    """Every record's length. Only the ranges that the cache lacks are measured, and then saved."""
    ranges = source.named_ranges()
    file = file or _file(function.digest, xxhash.xxh3_128_hexdigest(" ".join(name for name, _ in ranges).encode()))

    def kept_in(files: Iterable[Path]) -> Results:
        return {} if indexing.force else function.reusable(source, ranges, (dict(load(one)) for one in files))

    if not covers(results := kept_in([file]), ranges):
        with taking_turns(file.parent):
            if not covers(results := kept_in([file]), ranges):  # Another rank may have done the work meanwhile.
                results = function.measure(
                    source, ranges, kept_in(cache_files.last_used(file.parent, "*.npz")), indexing
                )
                _save(file, results, ranges)
    return joined(results, ranges)


def load(file: Path) -> list[tuple[str, Array]]:
    """Each range's name and lengths, or nothing if the file is missing or fails the checksums that a zip file has."""
    with suppress(*_UNREADABLE), file.open("rb") as stream, np.load(stream) as arrays:
        parts = np.split(arrays["values"], arrays["counts"].cumsum()[:-1])
        cache_files.mark_used(file)
        return list(zip(arrays["keys"].tolist(), parts, strict=True))
    return []


def _save(file: Path, results: Results, ranges: NamedRanges) -> None:
    out = io.BytesIO()
    names, counts = [name for name, _ in ranges], [len(ids) for _, ids in ranges]
    np.savez(out, keys=names, counts=counts, values=joined(results, ranges))
    Location(file).write(out.getvalue())
    cache_files.remove_unused(file.parent)


def publish(source: Source, functions: list[LengthFunction], indexing: Indexing) -> None:
    """Measure lengths and note them under the source's fingerprint, where `Records` finds them by itself."""
    if not functions:
        return
    for function in functions:
        cached_lengths(source, function, indexing, _file(function.digest, source.fingerprint))
    digests = {name: file.parent.name for name, file in published(source.fingerprint).items()}
    digests |= {function.name: function.digest for function in functions}
    Location(_published_names(source.fingerprint)).write(json.dumps(digests).encode())


def published(fingerprint: str) -> dict[str, Path]:
    """The files of the lengths that `publish` has noted for a dataset, by name."""
    with suppress(*_UNREADABLE):
        digests = json.loads(_published_names(fingerprint).read_bytes())
        files = {name: _file(digest, fingerprint) for name, digest in digests.items()}
        cache_files.mark_used(*files.values())
        return {name: file for name, file in files.items() if file.exists()}
    return {}


def _file(digest: str, name: str) -> Path:
    return cache_folder(_FOLDER, digest, f"{name}.npz")


def _published_names(fingerprint: str) -> Path:
    return cache_folder(_FOLDER, f"{fingerprint}.json")
