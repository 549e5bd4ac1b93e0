"""Just enough of the APIs of hosted stores for their real drivers to work, with the habits that trip clients up."""

import gzip
import json
import math
import re
import shutil
import time
import uuid
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from support.servers import BUCKET, FileServer, Server

REPOSITORY = "datasets/owner/name"


def as_json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def version(path):
    return f"{path.stat().st_mtime_ns}-{path.stat().st_size}"


def below(folder, prefix, delimited):
    """The objects and the common prefixes that an object store would list."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    rests = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    nested = {rest for rest in rests if delimited and "/" in rest}
    files = [prefix + rest for rest in rests if rest not in nested]
    return files, sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in nested})


class HubServer(FileServer):
    """Serves its folder as `main` of `hf://datasets/owner/name`. Meanwhile the Hub's client can reach nothing else.

    `/resolve/` redirects to a link on the server `downloads`, which is good until `expire_links`. `push` moves `main`
    to a new commit. After `use_up_limit`, requests get a 429 and are counted in `refused`.
    """

    def __init__(self, folder, **behaviour):
        super().__init__(folder, **behaviour)
        self.commit, self.older = uuid.uuid4().hex + "0" * 8, {}
        self.downloads = _Downloads(folder, self.older)
        self.limited_until = self.refused = 0

    def push(self):
        """Keep the files as they are under the present commit. Later changes belong to a new one."""
        self.older[self.commit] = f".history/{self.commit}"
        shutil.copytree(self.folder, self.folder / self.older[self.commit], ignore=shutil.ignore_patterns(".history"))
        self.commit = uuid.uuid4().hex + "0" * 8

    def expire_links(self):
        self.downloads.signature = uuid.uuid4().hex

    def use_up_limit(self, seconds):
        self.limited_until = time.monotonic() + seconds

    def count(self, word):
        return sum(word in target for _, target, _ in self.requests)

    def __enter__(self):
        from huggingface_hub import set_client_factory
        from huggingface_hub.utils._http import default_client_factory

        def only_here(request):
            assert str(request.url).startswith((f"{self.url}/", f"{self.downloads.url}/")), (
                f"{request.url} is not on the mock"
            )

        def client():
            # Offline mode stays on for the rest of the library; this client's hook takes the place of its check.
            with default_client_factory() as usual:
                return type(usual)(event_hooks={"request": [only_here]}, trust_env=False, timeout=None)

        set_client_factory(client)
        self.restore = lambda: set_client_factory(default_client_factory)
        self.downloads.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.restore()
        self.downloads.__exit__()
        super().__exit__()

    @property
    def options(self):
        return {"endpoint": self.url, "token": False}

    def answer(self, method, target, headers, body):
        if (left := self.limited_until - time.monotonic()) > 0:
            self.refused += 1
            return 429, {"RateLimit": f'"resolvers";r=0;t={math.floor(left)}'}, b""
        route = re.fullmatch(rf"(?:/api)?/{REPOSITORY}(?:/([\w-]+)/(\w+)/?(.*))?", unquote(urlsplit(target).path))
        if route is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, name = route.groups()
        if revision not in (None, "main", self.commit, *self.older):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = revision if revision in self.older else self.commit
        root = self.folder / self.older.get(commit, "")
        if action in (None, "revision"):
            return as_json({"id": "owner/name", "sha": commit})
        if action == "resolve" and (root / name).is_file():
            link = f"{self.downloads.url}/{commit}/{quote(name)}"
            return 302, {"Location": f"{link}?signature={self.downloads.signature}"}, b""
        if action == "tree" and (root / name).is_dir():
            return as_json([self.entry(root, child) for child in (root / name).iterdir()])
        if action == "paths-info":
            paths = [root / name for name in parse_qs(body.decode())["paths"]]
            return as_json([self.entry(root, path) for path in paths if path.exists()])
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def entry(self, root, path):
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": version(path)}


class _Downloads(FileServer):
    """Serves `/COMMIT/NAME` to those who have the present signature."""

    def __init__(self, folder, older):
        super().__init__(folder)
        self.older, self.signature = older, "first"

    def answer(self, method, target, headers, body):
        if not target.endswith(f"?signature={self.signature}"):
            return 403, {}, b"expired"
        _, commit, name = unquote(urlsplit(target).path).split("/", 2)
        return self.file(f"{self.older.get(commit, '')}/{name}", headers)


class AmazonServer(FileServer):
    """Serves its folder as S3 does, with subfolders as buckets, to requests that carry the session token `token`.

    A missing key is a 403 unless `may_list`. Directory buckets list only prefixes that end in a slash.
    """

    token, may_list = None, True

    @property
    def options(self):
        return {"endpoint_url": self.url}

    def answer(self, method, target, headers, body):
        parts = urlsplit(target)
        query, bucket = parse_qs(parts.query, keep_blank_values=True), parts.path.strip("/")
        if headers.get("X-Amz-Security-Token") != self.token:
            return self.error(400, "ExpiredToken")
        if "session" in query:
            keys = "<SessionToken>t</SessionToken><SecretAccessKey>s</SecretAccessKey><AccessKeyId>a</AccessKeyId>"
            keys += "<Expiration>2999-01-01T00:00:00Z</Expiration>"
            return 200, {}, f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>".encode()
        if "list-type" not in query:
            reply = super().answer(method, target, headers, body)
            return self.error(403, "AccessDenied") if reply[0] == 404 and not self.may_list else reply
        prefix = query.get("prefix", [""])[0]
        if not self.may_list:
            return self.error(403, "AccessDenied")
        if bucket.endswith("--x-s3") and prefix and not prefix.endswith("/"):
            return self.error(400, "InvalidRequest")
        root = self.folder / bucket
        entries = "".join(
            f"<Contents><Key>{name}</Key><Size>{(root / name).stat().st_size}</Size></Contents>"
            for name in reversed(below(root, prefix, "delimiter" in query)[0])
        )
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    def error(self, status, code):
        return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class CredentialServer(Server):
    """Hands out credentials with the session token "fresh", as a container's endpoint does."""

    def answer(self, method, target, headers, body):
        keys = {"AccessKeyId": "a", "SecretAccessKey": "s", "Token": "fresh", "Expiration": "2999-01-01T00:00:00Z"}
        return as_json(keys)


class GoogleServer(FileServer):
    """Serves its folder as `gs://bucket`, and by name. Files named *.encoded have `Content-Encoding: gzip`."""

    @property
    def options(self):
        return {"endpoint_url": self.url, "token": "anon", "project": "tests"}

    def answer(self, method, target, headers, body):
        parts = urlsplit(target)
        name = unquote(parts.path.partition(f"/b/{BUCKET}/o")[2]).lstrip("/")
        if "/storage/" not in parts.path:
            return self.download(parts.path.lstrip("/"), headers)
        if parts.path.startswith("/download/"):
            return self.download(name, headers)
        if name:
            return as_json(self.entry(name)) if (self.folder / name).is_file() else (404, {}, b"")
        prefix = parse_qs(parts.query).get("prefix", [""])[0]
        files, folders = below(self.folder, prefix, delimited=True)
        return as_json({"kind": "storage#objects", "items": [self.entry(name) for name in files], "prefixes": folders})

    def download(self, name, headers):
        if not name.endswith(".encoded"):
            return self.file(name, headers)
        stored = {"x-goog-stored-content-encoding": "gzip"}
        if "gzip" not in headers.get("Accept-Encoding", ""):
            return 200, stored, gzip.decompress((self.folder / name).read_bytes())
        status, reply, content = self.file(name, headers)
        return status, {**reply, **stored, "Content-Encoding": "gzip"}, content

    def entry(self, name):
        path = self.folder / name
        return {"kind": "storage#object", "name": name, "size": str(path.stat().st_size), "etag": version(path)}


class AzureServer(FileServer):
    """Serves its folder as `az://bucket`, and can write to it."""

    @property
    def options(self):
        return {"connection_string": f"AccountName=tests;AccountKey=dGVzdHM=;BlobEndpoint={self.url}/tests"}

    def answer(self, method, target, headers, body):
        parts = urlsplit(target)
        name = unquote(parts.path).removeprefix(f"/tests/{BUCKET}").lstrip("/")
        path = self.folder / name
        if not name:
            query = parse_qs(parts.query)
            return self.listing(query.get("prefix", [""])[0], "delimiter" in query)
        if method == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
            return 201, {}, b""
        if not path.is_file():
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        if method == "DELETE":
            path.unlink()
            return 202, {}, b""
        status, reply, content = self.file(name, {"Range": headers.get("x-ms-range", "")})
        return status, {**reply, "x-ms-blob-type": "BlockBlob"}, content

    def listing(self, prefix, delimited):
        files, folders = below(self.folder, prefix, delimited)
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        for name in files:
            path = self.folder / name
            details = f"<Etag>{version(path)}</Etag><Content-Length>{path.stat().st_size}</Content-Length>"
            details += "<BlobType>BlockBlob</BlobType>"
            entries.append(f"<Blob><Name>{escape(name)}</Name><Properties>{details}</Properties></Blob>")
        page = f"<Prefix>{escape(prefix)}</Prefix><Delimiter>/</Delimiter><Blobs>{''.join(entries)}</Blobs>"
        page = f'<EnumerationResults ContainerName="{BUCKET}">{page}<NextMarker/></EnumerationResults>'
        return 200, {"Content-Type": "application/xml"}, page.encode()
