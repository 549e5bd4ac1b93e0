"""HTTP servers.

The session and its options are fsspec's, but the requests are ours: fsspec's driver takes a whole file for a range,
reports a busy server as a missing file, and unpacks files served with a Content-Encoding.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from streambatch.core.errors import StorageError
from streambatch.storage import replies, sockets
from streambatch.storage.address import Address
from streambatch.storage.failures import BadReply
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short


class WebStore(RemoteStore):
    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        self._filesystem = driver(**{"get_client": self._session, **options, "skip_instance_cache": True})
        self._unpacking_hosts: set[URL] = set()

    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        async with self._request(file, start, end) as reply:
            if reply.status != 416:
                return await replies.body(reply, file, start, end, self.expect)
        if end is None and start == (await self.head(file)).size:
            return b""
        raise cut_short(file, end or start)

    async def head(self, file: Address) -> Stat:
        # A GET of one byte, because a signed URL is good for one method only.
        async with self._request(file, 0, 1) as reply:
            size = 0 if reply.status == 416 else replies.content_range(reply)[1]
            if size is None:
                raise StorageError(f"the server of {file} does not tell its size; copy the data to a local folder")
            if reply.status == 206:
                await reply.content.read(1)  # Frees the connection for the next request.
            return Stat(size, reply.headers.get("ETag") or reply.headers.get("Last-Modified", ""))

    async def delete(self, file: Address) -> None:
        raise _read_only(file)

    async def put(self, file: Address, path: str, size: int) -> None:
        raise _read_only(file)

    async def listing(self, folder: Address, pattern: str) -> Listing:
        raise StorageError(
            f"{folder} cannot be listed, because HTTP has no listings; name the files in a list or a brace pattern "
            "such as shard-{000..127}.tar, or give the folder of a dataset that streambatch wrote"
        )

    async def _session(self, **options: Any) -> aiohttp.ClientSession:
        defaults = {
            "timeout": aiohttp.ClientTimeout(sock_read=self.timeout),
            "requote_redirect_url": False,
            "read_bufsize": 1 << 20,
        }
        connector = options.pop("connector", None) or aiohttp.TCPConnector(
            limit=0, socket_factory=sockets.counted_socket
        )
        return aiohttp.ClientSession(connector=connector, **{**defaults, **options, "auto_decompress": False})

    @asynccontextmanager
    async def _request(self, file: Address, start: int, end: int | None) -> AsyncIterator[aiohttp.ClientResponse]:
        session = await self._filesystem.set_session()
        options = self._filesystem.kwargs
        url = URL(quote(file.url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)  # Requoting would break a signature.
        encoding = "gzip" if url.origin() in self._unpacking_hosts else "identity"
        headers = {**options.get("headers", {}), "Accept-Encoding": encoding, **replies.range_header(start, end)}
        async with session.get(url, **{**options, "headers": headers | sockets.connection_header()}) as reply:
            if reply.status not in (200, 203, 206, 416):
                raise BadReply(reply.status, reply.headers)
            if reply.status != 416 and _was_unpacked(reply):
                self._unpacking_hosts.add(url.origin())
                raise ConnectionError("the server unpacked the file instead of sending it as it is stored")
            yield reply


def _was_unpacked(reply: aiohttp.ClientResponse) -> bool:
    """Google Cloud Storage does that, and ignores the range, unless the request accepts gzip."""
    return reply.headers.get("x-goog-stored-content-encoding") == "gzip" and "Content-Encoding" not in reply.headers


def _read_only(file: Address) -> StorageError:
    return StorageError(f"cannot write {file}, because HTTP is read-only; write to a folder or a bucket")
