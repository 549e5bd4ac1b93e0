"""The folder that a dataset is written to: what may be in it, and the steps of a commit.

Nothing that a manifest refers to is ever changed. New files get new names, the manifest is replaced in one step, and
only then are the files that it no longer needs removed. So a crash leaves the old dataset or the new one.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from streambatch import formats
from streambatch.core.arguments import listed, one_of
from streambatch.core.errors import DataError, StorageError
from streambatch.core.main_script import before_writing
from streambatch.core.schema import Field
from streambatch.index import appended, store
from streambatch.index.manifest import MANIFEST, is_own_file
from streambatch.index.store import IndexBuilder
from streambatch.index.stored import StoredIndex
from streambatch.index.unmerge import shard_indexes
from streambatch.storage import Location, Stat

Append: TypeAlias = bool | Literal["again"]

_WRITTEN = "written"


class Output:
    """A folder as it was when writing began. `previous` is the dataset that is being appended to."""

    def __init__(self, folder: Location, overwrite: bool, append: Append) -> None:
        before_writing()
        check_mode(overwrite, append)
        if folder.is_web:
            raise StorageError(f"cannot write {folder}, because HTTP is read-only; write to a folder or a bucket")
        self.folder, self.may_repeat = folder, append == "again"
        self.files = self._list()
        others = [name for name in self.files if not is_own_file(name) and not name.startswith(".")]
        if MANIFEST in self.files and not (overwrite or append):
            raise already_exists(folder)
        if MANIFEST not in self.files and others and not overwrite:
            raise FileExistsError(
                f"{folder} is not empty (it has {listed(others, 3)}); choose another folder, "
                "or pass overwrite=True to write beside those files"
            )
        self.previous = store.load(folder) if append and MANIFEST in self.files else None
        if self.previous and not formats.is_own(self.previous.format):
            raise ValueError(f"{folder} holds an index of {self.previous.format} files, which cannot be appended to")
        self.committed_shards = set(self.previous.shards.names if self.previous else ())
        self._written: list[str] = self.previous.manifest.notes.get(_WRITTEN, []) if self.previous else []

    def first_repeat(self, checksums: Mapping[str, str]) -> str | None:
        """The name of the first checksum that an earlier commit has recorded, unless repeats were asked for."""
        written = set() if self.may_repeat else set(self._written)
        return next((name for name, checksum in checksums.items() if checksum in written), None)

    def previous_fields(self) -> dict[str, Field]:
        return self.previous.provisional_fields() if self.previous else {}

    def start_index(self) -> IndexBuilder:
        builder = IndexBuilder(self.folder, formats.OWN)
        for one in shard_indexes(self.previous) if self.previous else ():
            builder.add(one)
        return builder

    def prepare_commit(self, shards: Collection[str], checksums: Mapping[str, str]) -> dict[str, Any]:
        """Make sure that there is something new to commit and that nobody has interfered. Returns the manifest's notes.

        `checksums` are those by which a repeat is recognised, each under the words that name it in an error.
        """
        if not shards and not self.previous:
            raise ValueError(f"no records were written to {self.folder}, so nothing was committed; check the input")
        if repeated := self.first_repeat(checksums):
            raise FileExistsError(
                f"{self.folder} already has {repeated}, so nothing was added. If this append was run again after a "
                'crash, it is complete; to add the same records once more, pass append="again"'
            )
        files = self._list()
        if files.get(MANIFEST) != self.files.get(MANIFEST):
            raise FileExistsError(
                f"another writer has committed to {self.folder} meanwhile, so this one committed nothing; "
                "to write from several processes, give each a part="
            )
        if missing := [name for name in shards if name not in files]:
            raise DataError(f"the new shards {listed(missing, 3)} have gone from {self.folder}; write them again")
        notes = appended.notes_after_append(self.previous) if self.previous else {}
        return {**notes, _WRITTEN: list(dict.fromkeys([*self._written, *checksums.values()]))}

    def sweep(self, *keep: StoredIndex, also: Collection[str] = ()) -> None:
        """Remove the files that streambatch had left here before, except for those of `keep` and `also`."""
        needed = {MANIFEST, *also, *(name for index in keep for name in (index.file.name, *index.shards.names))}
        # Parts go first, so that none outlives its shards.
        for name in sorted(self.files, key=lambda name: not name.endswith(".json")):
            if is_own_file(name) and name not in needed:
                with suppress(OSError):  # The commit stands, and the next one will try again.
                    (self.folder / name).remove()

    def _list(self) -> dict[str, Stat]:
        if self.folder.is_local:
            with suppress(FileNotFoundError):
                self.folder.stat()
                raise FileExistsError(f"{self.folder} is a file, but a dataset is a folder; choose another name")
        start = len(str(self.folder).rstrip("/")) + 1
        return {str(file)[start:]: stat for file, stat in self.folder.files()}


def check_mode(overwrite: bool, append: Append) -> None:
    one_of("overwrite", overwrite, (False, True))
    one_of("append", append, (False, True, "again"))
    if overwrite and append:
        raise ValueError(f"overwrite=True and append={append!r} contradict each other; choose one")


def already_exists(folder: Location) -> FileExistsError:
    return FileExistsError(
        f"{folder} already holds a dataset; pass overwrite=True to replace it, or append=True to add to it"
    )
