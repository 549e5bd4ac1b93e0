"""The Hugging Face Hub, which counts each user's listings and `/resolve/` requests, and allows few.

What a commit holds never changes. So at a commit each folder is listed once, and each file is resolved once to the
signed link that serves its bytes. Requests go through huggingface_hub's client, for its token, proxy and offline mode.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin

from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streambatch.storage import failures, replies
from streambatch.storage.address import Address
from streambatch.storage.generic import LISTING_BYTES, GenericStore, in_thread

T = TypeVar("T")

_PATH = re.compile(
    r"(?:(dataset|space|model|bucket)s/)?([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)
_AT_A_COMMIT = re.compile(r"@[0-9a-f]{40}(/|$)")
_REMEMBERED = 16_384
_MOST_REDIRECTS = 5


class _Path(NamedTuple):
    kind: str
    repository: str
    revision: str
    inside: str

    @classmethod
    def of(cls, file: Address) -> "_Path":
        match = _PATH.fullmatch(file.path)
        if match is None:
            raise FileNotFoundError(f"{file} names no repository; write hf://datasets/OWNER/NAME/PATH")
        return cls(match[1] or "model", match[2], file.commit or unquote(match[3] or "main"), match[4] or "")

    @property
    def root(self) -> str:
        return self.repository if self.kind == "model" else f"{self.kind}s/{self.repository}"


class HubStore(GenericStore):
    def __init__(self, driver: Any, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(driver, options, timeout)
        self.is_object_store = True
        self._api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._links: dict[str, asyncio.Future[str]] = {}
        self._listings: dict[str, asyncio.Future[dict[str, Any]]] = {}

    def pin(self, file: Address, commits: dict[str, str]) -> Address:
        path = _Path.of(file)
        if file.commit or path.kind == "bucket":
            return file
        if (name := f"{path.root}@{path.revision}") not in commits:

            def commit() -> str:
                return str(self._api.repo_info(path.repository, revision=path.revision, repo_type=path.kind).sha)

            commits[name] = self.wait_for(self.retried(file, lambda: in_thread(commit)))
        return replace(file, commit=commits[name])

    def path(self, file: Address) -> str:
        if not file.commit:
            return super().path(file)
        path = _Path.of(file)
        return f"{path.root}@{file.commit}/{path.inside}".rstrip("/")

    async def ls(self, path: str) -> Any:
        if not _AT_A_COMMIT.search(path):
            return await self.call("ls", path, detail=True, refresh=True)
        return list((await self._entries(path)).values())

    async def info(self, path: str) -> Any:
        if not _AT_A_COMMIT.search(path):
            return await self.call("info", path, refresh=True, expand_info=True)
        folder = path.rpartition("/")[0]
        entry = (await self._entries(folder)).get(path) if _AT_A_COMMIT.search(folder) else {"type": "directory"}
        if entry is None:
            raise FileNotFoundError
        return entry

    async def _entries(self, folder: str) -> dict[str, Any]:
        async def listed() -> dict[str, Any]:
            return {entry["name"]: entry for entry in await self.call("ls", folder, detail=True)}

        self.expect(LISTING_BYTES)
        return await _once(self._listings, folder, listed)

    async def cat(self, file: Address, start: int, end: int, whole: bool) -> Any:
        path = _Path.of(file)
        revision = "" if path.kind == "bucket" else f"{quote(path.revision, safe='')}/"
        url = f"{self._api.endpoint}/{path.root}/resolve/{revision}{quote(path.inside)}"
        if not _AT_A_COMMIT.search(self.path(file)):
            return (await self._send("GET", url, start, end)).content
        link = await _once(self._links, url, lambda: self._resolve(url))
        remembered = self._links.get(url)
        try:
            return (await self._send("GET", link, start, end)).content
        except failures.BadReply as refusal:
            if refusal.status not in (400, 401, 403, 404, 410):
                raise
        # The link has probably expired. Of the requests that find that out together, only the first drops it.
        if self._links.get(url) is remembered:
            self._links.pop(url, None)
        link = await _once(self._links, url, lambda: self._resolve(url))
        return (await self._send("GET", link, start, end)).content

    async def _resolve(self, url: str) -> str:
        """Where a file's bytes are. A redirect to a bare path, as for a renamed repository, stays on the Hub."""
        for _ in range(_MOST_REDIRECTS):
            target = (await self._send("HEAD", url)).headers.get("Location", "")
            url = urljoin(url, target)
            if not target.startswith("/"):
                break
        return url

    async def _send(self, method: str, url: str, start: int = 0, end: int | None = None) -> Any:
        def send() -> Any:
            on_the_hub = url.startswith(f"{self._api.endpoint}/")  # The token goes nowhere else.
            headers = build_hf_headers(token=self._api.token) if on_the_hub else {}
            headers |= {"Accept-Encoding": "identity", **replies.range_header(start, end)}
            return get_session().request(
                method, url, headers=headers, follow_redirects=method == "GET", timeout=self.timeout
            )

        reply = await in_thread(send)
        if reply.status_code >= 400:
            raise failures.BadReply(reply.status_code, reply.headers)
        return reply


async def _once(answers: dict[str, asyncio.Future[T]], key: str, ask: Callable[[], Awaitable[T]]) -> T:
    """The answer to a request that is made once for all who need it. One that fails or stalls is forgotten."""
    if key not in answers:
        if len(answers) >= _REMEMBERED:
            del answers[next(iter(answers))]
        answers[key] = asyncio.ensure_future(ask())
    answer = answers[key]
    try:
        return await asyncio.shield(answer)
    except BaseException:
        if answers.get(key) is answer:
            del answers[key]
        raise
