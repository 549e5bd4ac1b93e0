"""Where the results of length functions are kept: in the user's cache, or with an index that others share.

Results go by the name of a source's section, so they outlive changes to other sections, and by the function's digest.
"""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from streambatch.core.columns import Array
from streambatch.index import store, work
from streambatch.index.columns import ColumnName, narrowest
from streambatch.index.split import shard_indexes
from streambatch.index.stored import StoredIndex
from streambatch.storage import Location, cache_folder

Sections: TypeAlias = Sequence[tuple[str, range]]
Results: TypeAlias = Mapping[str, Array]
"""One function's lengths, by the name of the section."""

_FOLDER = "lengths-1"
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)


def narrowed(lengths: Array) -> Array:
    """Whole numbers in the smallest dtype that holds them, others as float64."""
    if lengths.dtype.kind == "f" and (lengths % 1 != 0).any():
        return lengths.astype(np.float64)
    return lengths.astype(narrowest(0, int(lengths.max(initial=0))) or np.float64)


def joined(results: Results, sections: Sections) -> Array:
    return narrowed(np.concatenate([results[name] for name, _ in sections]))


def cache_file(digest: str, sections: Sections) -> Path:
    name = xxhash.xxh3_128_hexdigest(" ".join(name for name, _ in sections).encode())
    return cache_folder(_FOLDER, digest, f"{name}.npz")


def published_file(digest: str, fingerprint: str) -> Path:
    """Where the `index` command puts results. The fingerprint finds them however the records are decoded."""
    return cache_folder(_FOLDER, digest, f"{fingerprint}.npz")


def save(file: Path, results: Results, sections: Sections) -> None:
    out = io.BytesIO()
    names, counts = [name for name, _ in sections], [len(ids) for _, ids in sections]
    np.savez(out, keys=names, counts=counts, values=joined(results, sections))
    Location(file).write(out.getvalue())
    work.remove_unused(file.parent)


def load(file: Path) -> list[tuple[str, Array]]:
    """Each section's name and lengths, or nothing if the file is missing or fails the checksums that a zip file has."""
    with suppress(*_UNREADABLE), file.open("rb") as stream, np.load(stream) as arrays:
        parts = np.split(arrays["values"], arrays["counts"].cumsum()[:-1])
        work.mark_used(file)
        return list(zip(arrays["keys"].tolist(), parts, strict=True))
    return []


def recent(folder: Path) -> Iterator[Results]:
    """The latest results in one function's folder, which may have sections in common with another source."""
    return (dict(load(file)) for file in work.last_used(folder, "*.npz"))


def published(fingerprint: str) -> dict[str, Path]:
    """The lengths that the `index` command has left in the cache for a dataset, by name."""
    with suppress(*_UNREADABLE):
        digests = json.loads(_names_file(fingerprint).read_bytes())
        files = {name: published_file(digest, fingerprint) for name, digest in digests.items()}
        work.mark_used(*files.values())
        return {name: file for name, file in files.items() if file.exists()}
    return {}


def publish(fingerprint: str, files: Mapping[str, Path]) -> None:
    digests = {name: file.parent.name for name, file in {**published(fingerprint), **files}.items()}
    Location(_names_file(fingerprint)).write(json.dumps(digests).encode())


def _names_file(fingerprint: str) -> Path:
    return cache_folder(_FOLDER, f"{fingerprint}.json")


def digests_in(index: StoredIndex) -> dict[str, str]:
    """The digest of each function whose results an index holds, by the name of the length."""
    digests = index.manifest.notes.get("lengths")
    return digests if isinstance(digests, dict) else {}


def load_from_index(index: StoredIndex, name: str, sections: Sections) -> Results:
    """`sections` are the index's own. Shards that were appended after the function had run have no results."""
    if not index.manifest.columns.get(ColumnName((name,), "given")):
        return {}
    lengths = index.column(ColumnName((name,), "given"))
    parts = {section: lengths[ids.start : ids.stop] for section, ids in sections}
    return {section: part for section, part in parts.items() if np.isfinite(part).all()}


def save_in_index(
    folder: Location, index: StoredIndex, lengths: Mapping[str, Results], sections: Sections, notes: Mapping[str, Any]
) -> StoredIndex:
    """Save an index again, with these lengths. Each of its shards is one of `sections`."""
    shards = (
        replace(shard, given={**shard.given, **{name: results[section] for name, results in lengths.items()}})
        for shard, (section, _) in zip(shard_indexes(index), sections, strict=True)
    )
    return store.save(folder, index.format, shards, notes=notes)
