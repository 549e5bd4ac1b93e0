"""Just enough of the APIs of the Hugging Face Hub, Google Cloud Storage and Azure for their real drivers to work."""

import json
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from support.servers import BUCKET, FileServer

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
    """Serves its folder as `hf://datasets/owner/name`. Meanwhile the Hub's client can reach nothing else."""

    def __enter__(self):
        from huggingface_hub import set_client_factory
        from huggingface_hub.utils._http import default_client_factory

        def only_here(request):
            assert str(request.url).startswith(f"{self.url}/"), f"{request.url} is not on the mock"

        def client():
            # Offline mode stays on for the rest of the library; this client's hook takes the place of its check.
            with default_client_factory() as usual:
                return type(usual)(event_hooks={"request": [only_here]}, trust_env=False, timeout=None)

        set_client_factory(client)
        self.restore = lambda: set_client_factory(default_client_factory)
        return super().__enter__()

    def __exit__(self, *_):
        self.restore()
        super().__exit__()

    @property
    def options(self):
        return {"endpoint": self.url, "token": False}

    def answer(self, method, target, headers, body):
        path = unquote(urlsplit(target).path)
        missing = 404, {"X-Error-Code": "EntryNotFound"}, b""
        if path.startswith(prefix := f"/{REPOSITORY}/resolve/main/"):
            reply = self.file(path.removeprefix(prefix), headers)
            return missing if reply[0] == 404 else reply
        if path.startswith(prefix := f"/api/{REPOSITORY}/tree/main"):
            folder = self.folder / path.removeprefix(prefix).lstrip("/")
            return as_json([self.entry(child) for child in folder.iterdir()]) if folder.is_dir() else missing
        if path == f"/api/{REPOSITORY}/paths-info/main":
            paths = [self.folder / name for name in parse_qs(body.decode())["paths"]]
            return as_json([self.entry(path) for path in paths if path.exists()])
        if path in (f"/api/{REPOSITORY}", f"/api/{REPOSITORY}/revision/main"):
            return as_json({"id": "owner/name"})
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def entry(self, path):
        kind = "file" if path.is_file() else "directory"
        name = str(path.relative_to(self.folder))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": version(path)}


class GoogleServer(FileServer):
    """Serves its folder as `gs://bucket`."""

    @property
    def options(self):
        return {"endpoint_url": self.url, "token": "anon", "project": "tests"}

    def answer(self, method, target, headers, body):
        parts = urlsplit(target)
        name = unquote(parts.path.partition(f"/b/{BUCKET}/o")[2]).lstrip("/")
        if parts.path.startswith("/download/"):
            return self.file(name, headers)
        if name:
            return as_json(self.entry(name)) if (self.folder / name).is_file() else (404, {}, b"")
        prefix = parse_qs(parts.query).get("prefix", [""])[0]
        files, folders = below(self.folder, prefix, delimited=True)
        return as_json({"kind": "storage#objects", "items": [self.entry(name) for name in files], "prefixes": folders})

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
