"""S3 and its look-alikes.

s3fs holds the credentials and the client. Each request is made here, so that each has one layer of retries and a long
listing or upload does not start again when one of its requests fails.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from streambatch.core.errors import StorageError
from streambatch.storage import failures, open_files, patterns, replies
from streambatch.storage.address import Address
from streambatch.storage.remote import RemoteStore
from streambatch.storage.store import Listing, Stat, cut_short

PART_SIZE = 16 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000

_loaders: dict[str | None, Any] = {}


def _session(options: Mapping[str, Any]) -> Any:
    """A new session with the descriptions of services that are already parsed. A forked worker inherits those."""
    from aiobotocore.session import AioSession  # Needs an extra.

    session = AioSession(**options)
    loader = _loaders.setdefault(session.get_config_variable("data_path"), session.get_component("data_loader"))
    session.register_component("data_loader", loader)
    session.register("before-parse.s3.GetObject", _hide_headers)
    return session


def _hide_headers(response_dict: dict[str, Any], **_: Any) -> None:
    """Botocore would spend a fifth of a read's time on parsing them. `get` takes what it needs from the raw reply."""
    if response_dict["status_code"] in (200, 206):
        response_dict["headers"] = {}


class S3Store(RemoteStore):
    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        config = {
            "max_pool_connections": open_files.share(),
            "retries": {"total_max_attempts": 1},
            "connect_timeout": timeout,
            "read_timeout": timeout,
            **(options.get("config_kwargs") or {}),
        }
        self._filesystem = driver(**{**options, "config_kwargs": config, "skip_instance_cache": True})
        self._filesystem.retries = 1
        if self._filesystem.session is None:
            with suppress(Exception):  # then s3fs tries, and the first request reports the bad option
                self._filesystem.session = _session(self._filesystem.kwargs)

    async def get(self, file: Address, start: int, end: int | None) -> bytes:
        try:
            reply = await self._call("get_object", **self._object(file), **replies.range_header(start, end))
        except OSError as error:
            if failures.status_of(error) != 416:
                raise
            if end is None and start == (await self.head(file)).size:
                return b""
            raise cut_short(file, end or start) from None
        stream = getattr(reply["Body"], "raw_stream", reply["Body"])  # Older aiobotocores have a proxy instead.
        try:
            if stream.headers.get("ETag") == '""' and not stream.content_length:
                raise FileNotFoundError  # SeaweedFS serves a folder as an empty object without a tag.
            return await replies.body(stream, file, start, end, self.expect)
        finally:
            stream.release()

    async def head(self, file: Address) -> Stat:
        reply = await self._call("head_object", **self._object(file))
        return Stat(reply["ContentLength"], reply.get("ETag", "").strip('"'))

    async def delete(self, file: Address) -> None:
        await self._call("delete_object", **self._object(file))

    async def listing(self, folder: Address, pattern: str) -> Listing:
        bucket, key = self._split(folder)
        root = f"{key}/" if key else ""
        query = {"Bucket": bucket, "Prefix": root + re.split(r"[*?\[]", pattern)[0]}
        if not patterns.descend(pattern)[1]:
            query["Delimiter"] = "/"
        found = []
        while True:
            page = await self._retry(folder, "list_objects_v2", **query)
            for entry in page.get("Contents", ()):
                found.append((entry["Key"][len(root) :], Stat(entry["Size"], entry.get("ETag", "").strip('"'))))
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def upload(self, file: Address, content: BinaryIO, size: int) -> None:
        try:
            if size <= PART_SIZE:
                await self._retry(file, "put_object", Body=os.pread(content.fileno(), size, 0), **self._object(file))
            else:
                await self._upload_in_parts(file, content, size)
        except FileNotFoundError:
            raise FileNotFoundError(f"cannot write {file}: its bucket does not exist; create it first") from None

    async def _upload_in_parts(self, file: Address, content: BinaryIO, size: int) -> None:
        target = self._object(file)
        target["UploadId"] = (await self._retry(file, "create_multipart_upload", **target))["UploadId"]
        part_size = max(PART_SIZE, -(-size // _MOST_PARTS))
        waiting = enumerate(range(0, size, part_size), 1)
        tags = {}

        async def send() -> None:
            for number, start in waiting:
                part = {"PartNumber": number, "Body": os.pread(content.fileno(), part_size, start)}
                tags[number] = (await self._retry(file, "upload_part", **target, **part))["ETag"]

        senders = [asyncio.create_task(send()) for _ in range(_PARTS_AT_ONCE)]
        try:
            await asyncio.gather(*senders)
            parts = [{"PartNumber": number, "ETag": tags[number]} for number in sorted(tags)]
            await self._retry(file, "complete_multipart_upload", MultipartUpload={"Parts": parts}, **target)
        except BaseException:
            for sender in senders:
                sender.cancel()
            with suppress(Exception):
                await asyncio.wait_for(self._call("abort_multipart_upload", **target), self.timeout)
            raise

    async def _retry(self, file: Address, method: str, **arguments: Any) -> Any:
        async def request() -> Any:
            self.expect(len(arguments.get("Body", b"")))
            return await self._call(method, **arguments)

        return await self.retried(file, request)

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._filesystem._call_s3(method, **arguments)

    def _object(self, file: Address) -> dict[str, Any]:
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
