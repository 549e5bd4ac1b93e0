"""Any other store that fsspec has a driver for."""

import asyncio
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, BinaryIO, TypeVar

from streambatch.errors import StorageError
from streambatch.storage import failures, patterns
from streambatch.storage.address import Address
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short

T = TypeVar("T")

_STAMPS = ("etag", "blob_id", "md5hash", "mtime", "lastmodified", "last_modified", "updated", "modify", "created")
_LISTING_BYTES = 20_000_000
"""A listing is one call however many pages it has, so it gets the time of a download of this size."""


class GenericStore(RemoteStore):
    """Asynchronous drivers run on the event loop, and the others on a thread for each call."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        self._connecting = asyncio.Lock()
        self._shared: Any = None
        self._idle: list[Any] = []

    def spool(self) -> Any:
        return tempfile.NamedTemporaryFile(prefix="streambatch-")  # Drivers upload by name.

    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        stop = (await self.head(file)).size if end is None else end
        if start >= stop:
            if start > stop:
                raise cut_short(file, start)
            return b""
        self.expect(stop - start)
        try:
            # A whole file is asked for as such, so that one replaced since `head` is not taken in part.
            data = await (self._cat(file, None, None) if (start, end) == (0, None) else self._cat(file, start, stop))
        except Exception as error:
            if failures.status_of(error) == 416:
                raise cut_short(file, stop) from None
            raise
        if len(data) == stop - start:
            return data
        if end is not None and len(data) > end - start:
            raise StorageError(f"the store of {file} ignores byte ranges; copy the data to a local folder")
        if end is not None and (await self.head(file)).size < end:
            raise cut_short(file, end)
        raise ConnectionError(f"{len(data):,} bytes came instead of {stop - start:,}")

    async def head(self, file: Address) -> Stat:
        info = await self._call("info", self._path(file))
        if info["type"] == "directory":
            raise FileNotFoundError
        return _stat(info)

    async def delete(self, file: Address) -> None:
        await self._call("rm_file", self._path(file))

    async def listing(self, folder: Address, pattern: str) -> Listing:
        async def request() -> Listing:
            self.expect(_LISTING_BYTES)
            path = self._path(folder)
            found = await self._call("find", path, maxdepth=patterns.depth(pattern), detail=True)
            root = path.rstrip("/") + "/"
            return [(name[len(root) :], _stat(info)) for name, info in found.items() if name.startswith(root)]

        return await self.retried(folder, request)

    async def upload(self, file: Address, content: BinaryIO, size: int) -> None:
        path = self._path(file)

        def send(filesystem: Any) -> None:
            filesystem.put_file(content.name, path)

        async def request() -> None:
            self.expect(size)
            await self._on_thread(send)

        await self.retried(file, request)

    async def _cat(self, file: Address, start: int | None, end: int | None) -> bytes:
        return bytes(await self._call("cat_file", self._path(file), start=start, end=end))

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if not self.driver.async_impl:
            return await self._on_thread(lambda filesystem: getattr(filesystem, method)(*arguments, **options))
        async with self._connecting:
            if self._shared is None:
                self._shared = await _in_thread(self._connect)
        return await getattr(self._shared, f"_{method}")(*arguments, **options)

    async def _on_thread(self, work: Callable[[Any], T]) -> T:
        """Drivers such as FTP's serve one call at a time, so each call borrows a filesystem. A failed one is dropped."""
        filesystem = self._idle.pop() if self._idle else await _in_thread(self._connect)
        result = await _in_thread(lambda: work(filesystem))
        self._idle.append(filesystem)
        return result

    def _connect(self) -> Any:
        return self.driver(**{**self.options, "use_listings_cache": False, "skip_instance_cache": True})

    def _path(self, file: Address) -> str:
        return str(self.driver._strip_protocol(file.url))


def _stat(info: Mapping[str, Any]) -> Stat:
    details = {name.lower(): value for name, value in info.items()}
    stamp = next((details[name] for name in _STAMPS if details.get(name)), "")
    # Some drivers give a time as a number in a listing and as a datetime otherwise.
    stamp = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    return Stat(int(info["size"]), str(stamp).strip('"'))


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """A daemon thread of its own: a call that never returns must neither fill a pool nor keep Python from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="streambatch-request", daemon=True).start()
    return asyncio.wrap_future(future)
