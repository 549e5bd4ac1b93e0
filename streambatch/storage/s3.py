"""S3 and its look-alikes.

s3fs holds the credentials and the client, and uploads. The other requests are made here, so that each has one layer
of retries and a long listing does not start again when one of its pages fails.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from aiobotocore.session import AioSession
from botocore.awsrequest import AWSRequest

from streambatch.core.errors import StorageError
from streambatch.storage import failures, open_files, patterns, replies, sockets
from streambatch.storage.address import Address
from streambatch.storage.prepared import PreparedGet
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short

PART_SIZE = 16 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000
_READ_ONCE = ("shared-credentials-file", "config-file", "env")
"""The sources of credentials that botocore does not look at again by itself."""
_SIGNATURE_SECONDS = 5
"""How long a signature is used again. Botocore renews temporary credentials at least 10 seconds before they expire."""

_loaders: dict[str | None, Any] = {}


class _Route(NamedTuple):
    """How botocore made a read from a bucket: its URL up to the key, its headers, and what its signer was told.

    Working that out is most of the cost of a read, and it is the same for every key. So later reads copy it.
    """

    url: str
    headers: dict[str, str]
    context: dict[str, Any]


def _session(options: Mapping[str, Any]) -> Any:
    """A new session with the descriptions of services that are already parsed. A forked worker inherits those."""
    session = AioSession(**options)
    loader = _loaders.setdefault(session.get_config_variable("data_path"), session.get_component("data_loader"))
    session.register_component("data_loader", loader)
    session.register("after-call.s3.GetObject", lambda parsed, context, **_: parsed.update(Context=context))
    session.register("before-send.s3", lambda request, **_: request.headers.update(sockets.connection_header()))
    return session


class S3Store(RemoteStore):
    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        config = {
            "max_pool_connections": open_files.at_once(),
            "connector_args": {"socket_factory": sockets.counted_socket},
            "retries": {"total_max_attempts": 1},
            "connect_timeout": timeout,
            "read_timeout": timeout,
            **(options.get("config_kwargs") or {}),
        }
        self._filesystem = driver(**{**options, "config_kwargs": config, "skip_instance_cache": True})
        self._filesystem.retries = 1
        if self._filesystem.session is None:
            with suppress(Exception):  # Then s3fs tries, and the first request reports the bad option.
                self._filesystem.session = _session(self._filesystem.kwargs)
        self._routes: dict[str, _Route] = {}
        self._signed: dict[Address, PreparedGet] = {}
        self._signed_until = self._renewed_at = 0.0

    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        wanted = replies.range_header(start, end)
        try:
            reply = await self._get_by_route(file, wanted) or await self._get_by_botocore(self._object(file), wanted)
        except Exception as error:
            if failures.status_of(error) != 416:
                raise
            if end is None and start == (await self.head(file)).size:
                return b""
            raise cut_short(file, end or start) from None
        try:
            if reply.headers.get("ETag") == '""' and not reply.content_length:
                raise FileNotFoundError  # SeaweedFS serves a folder as an empty object without a tag.
            return await replies.body(reply, file, start, end, self.expect)
        finally:
            reply.release()

    async def _get_by_botocore(self, target: dict[str, str], wanted: dict[str, str]) -> Any:
        """Returns aiohttp's reply, and notes the route."""
        parsed = await self._call("get_object", **target, **wanted)
        reply = getattr(parsed["Body"], "raw_stream", parsed["Body"])  # Older aiobotocores have a proxy instead.
        url, sent, key = str(reply.request_info.url), reply.request_info.headers, quote(target["Key"])
        # Signatures older than version 4 depend on more than a route holds.
        if "Context" in parsed and url.endswith(f"/{key}") and sent.get("Authorization", "AWS4").startswith("AWS4"):
            headers = {name: value for name, value in sent.items() if name.lower().startswith(("x-amz-", "user-"))}
            self._routes[target["Bucket"]] = _Route(url.removesuffix(key), headers, parsed["Context"])
        return reply

    async def _get_by_route(self, file: Address, wanted: dict[str, str]) -> Any:
        """Returns aiohttp's reply, or None if botocore must make the request, to follow or to explain the answer."""
        if time.monotonic() > self._signed_until:
            self._signed, self._signed_until = {}, time.monotonic() + _SIGNATURE_SECONDS
        if not (request := self._signed.get(file)):
            target = self._object(file)
            if target["Bucket"] not in self._routes or "VersionId" in target:
                return None
            request = self._signed[file] = await self._sign(target["Bucket"], target["Key"])
        reply = await request.send(wanted | sockets.connection_header())
        if reply.status < 300:
            return reply
        reply.release()
        if reply.status <= 400:
            self._signed.clear()  # The route or the credentials may be about to change.
            return None
        raise failures.BadReply(reply.status, reply.headers)

    async def _sign(self, bucket: str, key: str) -> PreparedGet:
        """The signature need not cover the range, so one serves every read of a file."""
        route, client = self._routes[bucket], await self._filesystem.get_s3(bucket)
        request = AWSRequest("GET", route.url + quote(key), route.headers)
        request.context = dict(route.context)
        # Botocore's own connections, with its proxies and certificates, but without its work for each request.
        http = client._endpoint.http_session
        proxy = http._proxy_config.proxy_url_for(request.url)
        session = await http._get_session(proxy)
        await client._request_signer.sign("GetObject", request)
        proxy_headers = http._proxy_config.proxy_headers_for(request.url) if proxy else None
        # Each attempt has a deadline already, so the cost of another timer is paid only for the user's own time-out.
        read_timeout = (self.options.get("config_kwargs") or {}).get("read_timeout")
        return PreparedGet(session, request.url, dict(request.headers.items()), proxy, proxy_headers, read_timeout)

    async def head(self, file: Address) -> Stat:
        reply = await self._call("head_object", **self._object(file))
        return Stat(reply["ContentLength"], reply.get("ETag", "").strip('"'))

    async def delete(self, file: Address) -> None:
        await self._call("delete_object", **self._object(file))

    async def put(self, file: Address, path: str, size: int) -> None:
        self._object(file)  # It refuses a login in the URL, and a bucket without a key.
        part_size = max(PART_SIZE, -(-size // _MOST_PARTS))
        try:
            await self._filesystem._put_file(path, file.path, chunksize=part_size, max_concurrency=_PARTS_AT_ONCE)
        except FileNotFoundError as error:
            # After a lost reply to the last request, the driver aborts an upload that is gone, and reports only that.
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "NoSuchUpload":
                raise ConnectionError("the store no longer has the upload") from None
            raise

    async def listing(self, folder: Address, pattern: str) -> Listing:
        bucket, key = self._split(folder)
        root = f"{key}/" if key else ""
        fixed = re.split(r"[*?\[]", pattern)[0]
        if bucket.endswith("--x-s3"):  # A directory bucket lists only prefixes that end in a slash.
            fixed = fixed[: fixed.rfind("/") + 1]
        query = {"Bucket": bucket, "Prefix": root + fixed}
        if not patterns.descend(pattern)[1]:
            query["Delimiter"] = "/"
        found = []
        while True:
            page = await self.retried(folder, lambda: self._call("list_objects_v2", **query))
            for entry in page.get("Contents", ()):
                found.append((entry["Key"][len(root) :], Stat(entry["Size"], entry.get("ETag", "").strip('"'))))
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def has_new_credentials(self, since: float) -> bool:
        """Look at the credentials file again, because a tool may have replaced an expired token in it."""
        client = self._filesystem._s3
        held = client and client._get_credentials()
        if held and held.method in _READ_ONCE and self._renewed_at < since:
            with suppress(Exception):  # The refusal says more than a file that cannot be read.
                found = await AioSession(**self._filesystem.kwargs).get_credentials()
                latest = await found.get_frozen_credentials()
                if found.method == held.method and latest != await held.get_frozen_credentials():
                    held.access_key, held.secret_key, held.token = latest[:3]
                    self._renewed_at = time.monotonic()
                    self._signed.clear()
        return self._renewed_at >= since

    async def _call(self, method: str, **arguments: Any) -> Any:
        # `req_kw` has `requester_pays`, which not every s3fs adds by itself.
        return await self._filesystem._call_s3(method, **self._filesystem.req_kw, **arguments)

    def _object(self, file: Address) -> dict[str, str]:
        bucket, key = self._split(file)
        if not key:
            raise FileNotFoundError(f"{file} is a bucket, not a file")
        version = re.search(r"[?&]versionId=([^&]+)", file.query)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version[1]} if version else {})}

    def _split(self, file: Address) -> tuple[str, str]:
        if file.login:
            raise StorageError(f'{file} was given with a login; pass storage_options={{"key": ..., "secret": ...}}')
        bucket, key, _ = self._filesystem.split_path(file.path)
        return bucket, key
