"""Any other store that fsspec has a driver for."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, TypeVar

from streambatch.core.errors import StorageError
from streambatch.storage import failures, patterns
from streambatch.storage.address import Address
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short, temporary_name

T = TypeVar("T")

_STAMPS = ("etag", "blob_id", "xet_hash", "mtime", "lastmodified", "last_modified", "updated", "modify", "created")
_LISTING_BYTES = 20_000_000
"""A folder's listing is one call however many pages it has, so it gets the time of a download of this size."""


class GenericStore(RemoteStore):
    """Asynchronous drivers run on the event loop, and the others on a thread for each call."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        # Asynchronous drivers are those of object stores: one instance serves all calls, and uploads are atomic.
        self.is_object_store = bool(driver.async_impl)
        self._connecting = asyncio.Lock()
        self._filesystems: list[Any] = []

    def spool(self) -> Any:
        return tempfile.NamedTemporaryFile(prefix="streambatch-")  # Drivers upload by name.

    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        stop = (await self.head(file)).size if end is None else end
        if start > stop:
            raise cut_short(file, start)
        self.expect(stop - start)
        try:
            data = bytes(await self.cat(file, start, stop, whole=(start, end) == (0, None))) if start < stop else b""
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
        info = await self.info(self.path(file))
        if info["type"] == "directory":
            raise FileNotFoundError
        return _stat(info)

    async def delete(self, file: Address) -> None:
        await self.call("rm_file", self.path(file))

    async def listing(self, folder: Address, pattern: str) -> Listing:
        """Folder by folder, because fsspec's `find` passes over a folder that it fails to list."""
        root = self.path(folder).strip("/")

        async def request() -> list[Any]:
            self.expect(_LISTING_BYTES)
            entries = await self.ls(self.path(folder))
            return [{**await self.info(e["name"]), "name": e["name"]} if e["type"] == "link" else e for e in entries]

        found, below = [], []
        first, rest = patterns.descend(pattern)
        for entry in await self.retried(folder, request):
            parent, _, name = entry["name"].strip("/").rpartition("/")
            if parent != root or name in ("", ".", ".."):
                continue
            if entry["type"] != "directory":
                found.append((name, _stat(entry)))
            elif rest and fnmatchcase(name, first):
                below.append(name)
        listings = await asyncio.gather(*(self._listing_if_there(folder.child(name), rest) for name in below))
        for name, listing in zip(below, listings, strict=True):
            found += [(f"{name}/{inner}", stat) for inner, stat in listing]
        return found

    async def _listing_if_there(self, folder: Address, pattern: str) -> Listing:
        with suppress(FileNotFoundError):
            return await self.listing(folder, pattern)
        return []

    async def upload(self, file: Address, content: BinaryIO, size: int) -> None:
        async def request() -> None:
            self.expect(size)
            target = file if self.is_object_store else file.parent.child(temporary_name())
            await self.call("put_file", os.fspath(content.name), self.path(target))
            if target is not file:
                await self.call("mv", self.path(target), self.path(file))

        await self.retried(file, request)

    async def cat(self, file: Address, start: int, end: int, whole: bool) -> Any:
        # A whole file is asked for as such, so that one replaced since its size was read is not taken in part.
        return await self.call("cat_file", self.path(file), **({} if whole else {"start": start, "end": end}))

    async def info(self, path: str) -> Any:
        return await self.call("info", path)

    async def ls(self, path: str) -> Any:
        return await self.call("ls", path, detail=True)

    def path(self, file: Address) -> str:
        return str(self.driver._strip_protocol(file.url))

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if not self.is_object_store:
            # Drivers such as FTP's serve one call at a time, so a call borrows an instance. One that fails is dropped.
            filesystem = self._filesystems.pop() if self._filesystems else await _in_thread(self._connect)
            result = await _in_thread(lambda: getattr(filesystem, method)(*arguments, **options))
            self._filesystems.append(filesystem)
            return result
        async with self._connecting:
            if not self._filesystems:
                self._filesystems.append(await _in_thread(self._connect))
        if self.driver.async_impl:
            return await getattr(self._filesystems[0], f"_{method}")(*arguments, **options)
        return await _in_thread(lambda: getattr(self._filesystems[0], method)(*arguments, **options))

    def _connect(self) -> Any:
        return self.driver(**{**self.options, "use_listings_cache": False, "skip_instance_cache": True})


class HubStore(GenericStore):
    """The Hugging Face Hub, whose driver always keeps listings, and which limits how often they may be fetched."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        self.is_object_store = True
        self._first_read = asyncio.Lock()
        self._folders_read: set[Address] = set()

    async def cat(self, file: Address, start: int, end: int, whole: bool) -> Any:
        # The driver lists a folder before it reads from it. Let it do so once, not once for each request in flight.
        async with self._first_read:
            if file.parent not in self._folders_read:
                await self.call("isdir", self.path(file))
                self._folders_read.add(file.parent)
        return await self.call("cat_file", self.path(file), start=start, end=end, size=end, cache_type="none")

    async def info(self, path: str) -> Any:
        return await self.call("info", path, refresh=True, expand_info=True)

    async def ls(self, path: str) -> Any:
        return await self.call("ls", path, detail=True, refresh=True)


def _stat(info: Mapping[str, Any]) -> Stat:
    details = {name.lower(): value for name, value in info.items()}
    stamp: Any = next((details[name] for name in _STAMPS if details.get(name)), "")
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
