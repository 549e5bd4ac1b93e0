"""The base of sources that have another source's records, one for one, with other fields or lengths."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

from streambatch.core.columns import Array, Ints, Table
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.stats import Meter
from streambatch.formats.chains import Copying
from streambatch.sources.base import BlockMap, Reader, Request, Source

Convert = Callable[[Table], Table]


class View(Source):
    """Passes everything on to `base`. A subclass overrides what it changes, such as `convert` or `lengths`.

    One that sets `blocks` of its own has no `pages`.
    """

    def __init__(self, base: Source) -> None:
        self.base = base
        self.fields, self.pages, self.fingerprint = base.fields, base.pages, base.fingerprint
        self.is_remote, self.random_access = base.is_remote, base.random_access
        self.runs_user_code = base.runs_user_code

    def __len__(self) -> int:
        return len(self.base)

    @cached_property
    def blocks(self) -> BlockMap:  # type: ignore[override]
        return self.base.blocks

    def blocks_near(self, ids: Ints) -> BlockMap:
        return self.blocks if self.pages is None else self.base.blocks_near(ids)

    def convert(self, table: Table, ids: Ints) -> Table:
        """Turn the base's columns for these records into this view's. It runs on the reading threads."""
        return table

    def open(self, meter: Meter) -> Reader:
        return ConvertingReader(self.base.open(meter), lambda ids: (ids, partial(self.convert, ids=ids)))

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.base.lengths(name, axis)

    def name_in_base(self, length: str) -> str | None:
        """What `base` calls a length, if this view is known to leave it as it is."""
        return None

    def paged_lengths(self, name: str, axis: int = 0) -> PagedLengths | None:
        in_base = self.name_in_base(name)
        return None if in_base is None else self.base.paged_lengths(in_base, axis)

    def values(self, name: str) -> Array:
        return self.base.values(name)

    def describe(self, record_id: int) -> str:
        return self.base.describe(record_id)

    def file_and_row(self, record_id: int) -> tuple[str, int] | None:
        return self.base.file_and_row(record_id)

    def earlier_fingerprints(self, records: int) -> Iterator[str]:
        return self.base.earlier_fingerprints(records) if self.fingerprint == self.base.fingerprint else iter(())

    def named_ranges(self) -> list[tuple[str, range]]:
        return self.base.named_ranges()


class ConvertingReader(Reader):
    """Makes records out of another reader's. `made_from` gives the ids to read there, and the function to apply."""

    def __init__(self, base: Reader, made_from: Callable[[Ints], tuple[Ints, Convert]]) -> None:
        self._base, self._made_from = base, made_from

    def read(self, ids: Ints) -> Table:
        base_ids, convert = self._made_from(ids)
        return convert(self._base.read(base_ids))

    def request(self, ids: Ints) -> Request:
        base_ids, convert = self._made_from(ids)
        request = self._base.request(base_ids)
        return Request(lambda: convert(request.result()), request.cancel)

    def use_copies(self, copying: Copying | None) -> None:
        self._base.use_copies(copying)

    def close(self) -> None:
        self._base.close()
