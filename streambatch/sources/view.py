"""The base of sources that have another source's records, one for one, with other fields or lengths."""

from streambatch.core.columns import Array, Ints, Table
from streambatch.core.stats import Meter
from streambatch.sources.base import Reader, Request, Source


class View(Source):
    """Passes everything on to `base`. A subclass overrides what it changes, such as `convert` or `lengths`."""

    def __init__(self, base: Source) -> None:
        self.base = base
        self.fields, self.blocks, self.fingerprint = base.fields, base.blocks, base.fingerprint
        self.is_remote, self.random_access = base.is_remote, base.random_access
        self.runs_user_code = base.runs_user_code

    def convert(self, table: Table, ids: Ints) -> Table:
        """Turn the base's columns for these records into this view's. It runs on the reading threads."""
        return table

    def open(self, meter: Meter) -> Reader:
        return _ViewReader(self, self.base.open(meter))

    def lengths(self, name: str, axis: int = 0) -> Array:
        return self.base.lengths(name, axis)

    def values(self, name: str) -> Array:
        return self.base.values(name)

    def describe(self, record_id: int) -> str:
        return self.base.describe(record_id)

    def sections(self) -> list[tuple[str, range]]:
        return self.base.sections()


class _ViewReader(Reader):
    def __init__(self, view: View, base: Reader) -> None:
        self._view, self._base = view, base

    def read(self, ids: Ints) -> Table:
        return self._view.convert(self._base.read(ids), ids)

    def request(self, ids: Ints) -> Request:
        request = self._base.request(ids)
        return Request(lambda: self._view.convert(request.result(), ids), request.cancel)

    def close(self) -> None:
        self._base.close()
