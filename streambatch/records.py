"""`Records`: a dataset, or a view of one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, overload

import numpy as np

from streambatch.core.arguments import listed, whole_number
from streambatch.core.columns import KEY, Array, Ints
from streambatch.core.default_device import on_cpu
from streambatch.core.schema import Field
from streambatch.core.spawning import holds_user_code
from streambatch.formats.decoding import Decoding
from streambatch.index.base import Index
from streambatch.index.discover import discover
from streambatch.index.names import NamedData
from streambatch.sources import splitting
from streambatch.sources.alternatives import with_alternatives
from streambatch.sources.base import Source
from streambatch.sources.decoded import decoded
from streambatch.sources.decoders import Decoders
from streambatch.sources.grouped import Grouped
from streambatch.sources.lengths import with_lengths
from streambatch.sources.linked_files import with_files
from streambatch.sources.objects import is_path, source_of_object
from streambatch.sources.opening import shards_behind, source_of
from streambatch.sources.renamed import renamed, with_names, with_only
from streambatch.sources.single_records import SingleRecords
from streambatch.sources.subset import Subset
from streambatch.sources.windows import windows
from streambatch.storage import BlockCache


class Records:
    """The records of a dataset, read where they are. Slices, filters and other views are `Records` again.

    Args:
        source: A folder, file, glob or brace pattern, or a list of them, each a path or an fsspec URL. Or any
            map-style dataset, DataFrame, Arrow table, or dict of arrays.
        split: Which split of a folder, Hub repository or `DatasetDict` to read.
        format: The files' format, where their names do not tell it: a name such as `"files"`, or a `TokenFile`.
        fields: The fields to read. `"__key__"` is the record's key, in tars and other data that has one.
        names: Names for the values of records that are tuples, which makes dicts of them.
        files: For rows that point to files: the fields to add, each with the column that has its path or URL.
        decode: `False` leaves media and a tar's members as bytes. A dict gives fields decoders of their own.
        unpickle: The fields that may be unpickled. That runs code from the data, so name only fields you trust.
        lengths: Lengths by name: an array with one for each record, or a function of a record.
        storage_options: Passed to the fsspec driver.
        cache: Keeps fetched blocks on disk: `True`, a folder, or a folder and a size such as `("/scratch", "50GB")`.
    """

    subset: Subset
    """The source and the selected ids, for the package's own use."""

    _single_records: SingleRecords | None = None

    @on_cpu()
    def __init__(
        self,
        source: Any,
        *,
        split: str | None = None,
        format: Any = None,
        fields: Iterable[str] | None = None,
        names: Sequence[str] | None = None,
        files: Mapping[str, str] | None = None,
        decode: Any = True,
        unpickle: Iterable[str] = (),
        lengths: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
    ) -> None:
        if isinstance(source, Records):
            raise TypeError("these are Records already; pass fields=, lengths= and the like where they are opened")
        decoders, block_cache, in_files = Decoders(decode, unpickle), BlockCache.of(cache), is_path(source)
        if in_files:
            _refuse_unused("files and folders", names=names)
            named = NamedData.of(source, storage_options, format, split)
        else:
            unused = {} if files else {"storage_options": storage_options, "cache": cache}
            _refuse_unused(f"a {type(source).__name__}", format=format, **unused)

        def rows(decoding: Decoding) -> Source:
            if in_files:
                return source_of(discover(named), named, decoding, block_cache)
            return with_only(with_names(source_of_object(source, split), names), decoding)

        def opened(wanted: Iterable[str] | None) -> Source:
            decoding = decoders.decoding(wanted)
            found = rows(decoding if files is None else replace(decoding, fields=None, unpickle=()))
            if files and KEY in (decoding.fields or ()) and KEY not in found.fields:  # it comes only when named
                found = rows(replace(decoding, fields=(KEY, *found.fields), unpickle=()))
            found = with_files(found, files, decoding=decoding, cache=block_cache, storage_options=storage_options)
            return decoded(found, decoders, decoding.fields)

        # `streambatch index` can take over measuring large data only if it would see the same records.
        as_the_command_reads = in_files and decode is True and not (unpickle or files or format or split)
        measured = with_lengths(
            opened(fields),
            lengths,
            all_fields=None if fields is None else partial(opened, None),
            names=named.locations if as_the_command_reads and lengths else None,
        )
        if in_files and not lengths:
            choices = decoders.by_name, decoders.by_type, decoders.default, decoders.unpickle
            options = list(measured.fields), dict(files or {}), block_cache is None
            # The fingerprint alone is not enough: for loose files it covers only their names and sizes.
            measured.opened_as = (named, measured.fingerprint, *choices, *options)
        self.subset = Subset.whole(measured)

    def __getstate__(self) -> dict[str, Any]:
        return {"subset": self.subset}

    @property
    def index(self) -> Index:
        """The index of the shards that these records lie in."""
        if (shards := shards_behind(self.subset.source)) is None:
            raise AttributeError("these records do not lie in indexed shards, so they have no index")
        return shards.index

    @property
    def fields(self) -> dict[str, Field]:
        """The kind, dtype and shape of each field."""
        return self.subset.fields

    def __len__(self) -> int:
        return len(self.subset)

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} with fields {listed(self.fields)}>"

    @overload
    def __getitem__(self, positions: int) -> Any: ...
    @overload
    def __getitem__(self, positions: slice | Sequence[int] | Array) -> Self: ...
    def __getitem__(self, positions: Any) -> Any:
        """One record, or the subset for a slice, for positions in any order, or for an array of bools."""
        if isinstance(positions, slice):
            return with_subset(self, self.subset.narrowed(positions))
        if isinstance(positions, str):
            raise TypeError(f"records are numbered; for a field's values, use records.column({positions!r})")
        if np.ndim(positions):
            array = np.asarray(positions)
            return (
                self.filter(array)
                if array.dtype == bool
                else with_subset(self, self.subset.narrowed(self._checked(array)))
            )
        position = self._checked(np.array([whole_number("a record's position", positions, least=None)]))
        if self._single_records is None or self._single_records.process != os.getpid():
            self._single_records = SingleRecords(self.subset.source)
        return self._single_records.record(self.subset.ids(position).item())

    def __iter__(self) -> Iterator[Any]:
        single = SingleRecords(self.subset.source)
        return (single.record(self.subset.ids(np.array([position])).item()) for position in range(len(self)))

    def column(self, name: str) -> Array:
        """Every record's value of a number, a bool or a short text, from the index."""
        return Indexed(self.subset)[name]

    def filter(self, keep: Callable[["Indexed"], Any] | Array) -> Self:
        """Keep the records for which `keep` is true: an array of bools, or a function that computes one.

        The function is called once, with the indexed values of all records:
        `records.filter(lambda r: (r.length("tokens") <= 2048) & (r["lang"] == "en"))`.
        """
        mask = np.asarray(keep(Indexed(self.subset)) if callable(keep) else keep)
        if mask.dtype != bool or mask.shape != (len(self),):
            raise ValueError(
                f"a filter must give one bool for each of the {len(self):,} records, not {mask.dtype} of shape "
                f'{mask.shape}; write it on whole columns, as in lambda r: r.length("tokens") <= 2048'
            )
        return with_subset(self, self.subset.narrowed(np.flatnonzero(mask)))

    def split(self, fractions: Sequence[float], seed: int = 0, *, by: str | int | Array | None = None) -> list[Self]:
        """Deal the records at random into parts that do not overlap, by fractions that sum to 1 or by counts.

        `by` is a field, or an array with a key for each record. Records with the same key go into the same part, so
        the parts' sizes are only as near to the fractions as whole groups allow.
        """
        seed = whole_number("seed", seed, least=None)
        by = str(by) if isinstance(by, int) else by  # The fields of a tuple are named by position.
        if by is None:
            parts = splitting.split_records(len(self), fractions, seed)
        else:
            keys = self.column(by) if isinstance(by, str) else np.asarray(by)
            if keys.shape != (len(self),):
                raise ValueError(f"by= must be a field, or a key for each of {len(self):,} records, not {keys.shape}")
            groups = splitting.group_numbers(keys, repr(by) if isinstance(by, str) else "key")
            parts = splitting.split_groups(groups, fractions, seed)
        return [with_subset(self, self.subset.narrowed(positions)) for positions in parts]

    def rename(self, names: Mapping[str, str] | None = None, /, **more_names: str) -> Self:
        """Give fields other names, as in `rename(content="text")` or `rename({"tokens.npy": "tokens"})`."""
        pairs = {**(names or {}), **more_names}
        source = with_alternatives(self.subset.source, map(str, [*pairs, *pairs.values()]))
        return with_subset(self, Subset(renamed(source, pairs), self.subset.selection))

    def group(self, key: str | None = None) -> Self:
        """Make one record of the rows that share a key, or without a key, of all rows.

        Numbers and arrays of one shape become arrays with a row for each, and other fields become lists.
        """
        return with_subset(self, Subset.whole(Grouped(self.subset, key)))

    def windows(self, field: str | tuple[str, int] | list[Any], size: int, stride: int = 1) -> Self:
        """Sliding windows of `size` steps, `stride` apart, along a field's first axis or along `(field, axis)`.

        Fields that are as long as it in every record are cut alike, and the others are repeated. A list of fields
        says exactly which to cut.
        """
        return with_subset(self, Subset.whole(windows(self.subset, field, size, stride)))

    def _checked(self, positions: Array) -> Ints:
        if positions.ndim != 1 or (positions.dtype.kind not in "iu" and len(positions)):
            raise TypeError(
                f"positions must be a list of whole numbers, not {positions.dtype} of shape {positions.shape}"
            )
        if (outside := (positions < -len(self)) | (positions >= len(self))).any():
            raise IndexError(f"record {positions[outside][0]} is out of range for {len(self):,} records")
        return positions.astype(np.int64) % max(1, len(self))


R = TypeVar("R", bound=Records)


def with_subset(records: R, subset: Subset) -> R:
    """Records of the same class, for another subset."""
    made = object.__new__(type(records))
    made.subset = subset
    return made


class Indexed:
    """What `Records.filter` selects on: each lookup gives an array with one entry per record."""

    def __init__(self, subset: Subset) -> None:
        self._subset = subset

    def __getitem__(self, name: str) -> Array:
        """The values of a number, bool or short text."""
        return _widened(self._subset.values(str(name)))

    def length(self, name: str, axis: int = 0) -> Array:
        return _widened(self._subset.lengths(str(name), axis))


def _widened(column: Array) -> Array:
    """The index keeps narrow integers, on which a user's sums and differences would wrap around."""
    return column.astype(np.int64) if column.dtype.kind in "iu" and column.itemsize < 8 else column


def _refuse_unused(what: str, **options: Any) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"{name}= has no effect on {what}; leave it out")


holds_user_code(Records)
