"""Any other store that fsspec has a driver for."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from streambatch.core.errors import StorageError
from streambatch.storage import failures, patterns, replies
from streambatch.storage.address import Address
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short, temporary_name

T = TypeVar("T")

_STAMPS = ("etag", "blob_id", "xet_hash", "mtime", "lastmodified", "last_modified", "updated", "modify", "created")
LISTING_BYTES = 20_000_000
"""A folder's listing is one call however many pages it has, so it gets the time of a download of this size."""


class GenericStore(RemoteStore):
    """Asynchronous drivers run on the event loop, and the others on a thread for each call."""

    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        # Asynchronous drivers are those of object stores: one instance serves all calls, and uploads are atomic.
        self.is_object_store = bool(driver.async_impl)
        self._connecting = asyncio.Lock()
        self._filesystems: list[Any] = []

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
            self.expect(LISTING_BYTES)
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

    async def put(self, file: Address, path: str, size: int) -> None:
        target = file if self.is_object_store else file.parent.child(temporary_name())
        await self.call("put_file", path, self.path(target))
        if target is not file:
            await self.call("mv", self.path(target), self.path(file))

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
            filesystem = self._filesystems.pop() if self._filesystems else await in_thread(self._connect)
            result = await in_thread(lambda: getattr(filesystem, method)(*arguments, **options))
            self._filesystems.append(filesystem)
            return result
        filesystem = await self.shared_filesystem()
        if self.driver.async_impl:
            return await getattr(filesystem, f"_{method}")(*arguments, **options)
        return await in_thread(lambda: getattr(filesystem, method)(*arguments, **options))

    async def shared_filesystem(self) -> Any:
        async with self._connecting:
            if not self._filesystems:
                self._filesystems.append(await in_thread(self._connect))
        return self._filesystems[0]

    def _connect(self, **changes: Any) -> Any:
        return self.driver(**{**self.options, **changes, "use_listings_cache": False, "skip_instance_cache": True})


class GoogleStore(GenericStore):
    """Google Cloud Storage, read as it is stored.

    An object that was uploaded with `Content-Encoding: gzip` is unpacked by the server, which then ignores byte
    ranges, unless the request accepts gzip. In that case it is unpacked by aiohttp, unless that is switched off.
    """

    async def cat(self, file: Address, start: int, end: int, whole: bool) -> Any:
        filesystem = await self.shared_filesystem()
        headers = {"Accept-Encoding": "gzip", **({} if whole else replies.range_header(start, end))}
        return (await filesystem._call("GET", filesystem.url(self.path(file)), headers=headers))[1]

    def _connect(self, **changes: Any) -> Any:
        session: dict[str, Any] = {**(self.options.get("session_kwargs") or {}), "auto_decompress": False}
        session["headers"] = {**session.get("headers", {}), "Accept-Encoding": "identity"}
        return super()._connect(session_kwargs=session)


def _stat(info: Mapping[str, Any]) -> Stat:
    details = {name.lower(): value for name, value in info.items()}
    stamp: Any = next((details[name] for name in _STAMPS if details.get(name)), "")
    # Some drivers give a time as a number in a listing and as a datetime otherwise.
    stamp = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    return Stat(int(info["size"]), str(stamp).strip('"'))


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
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
