"""Loopback servers for tests: a file server that injects faults, and two S3 servers.

Each is a context manager. `FileServer` serves a folder over HTTP, and `FaultyProxy` puts the same faults, delay and
counters in front of another server. `moto_s3` and `seaweed_s3` yield storage options; their bucket is `BUCKET`.
"""

import http.client
import json
import os
import random
import re
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

BUCKET = "bucket"
FAULTS = (429, 500, 502, 503, "reset", "short")
"""What `failure_rate` draws from. "stall" (before the reply), "stall-body" and "trickle" each cost a time-out."""


def eventually(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


class Server(ThreadingHTTPServer):
    """An HTTP/1.1 server whose attributes can be changed while it runs.

    `script` holds faults (or None) for the next requests; after those, `failure_rate` of them get one of `faults`.
    `latency` is in seconds. Requests wait at `gate` if it is a barrier. `requests` has each one's method, path and
    headers; `bytes_sent` counts bodies; `most_in_flight` is the most requests that were open at once.
    """

    request_queue_size = 512
    tls = None

    def __init__(self, *, latency=0.0, failure_rate=0.0, faults=FAULTS, seed=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency, self.failure_rate, self.faults = latency, failure_rate, faults
        self.script = deque()
        self.gate = None
        self.lock = threading.Lock()
        self.random = random.Random(seed)
        self.in_flight = 0
        self.open_sockets = set()
        self.reset_counters()

    def reset_counters(self):
        self.requests = []
        self.bytes_sent = self.faults_injected = self.most_in_flight = self.connections = 0

    def use_new_certificate(self, path):
        """Speak TLS on later connections, with a self-signed certificate that is saved at `path`."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={path.stem}")
        draft = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2000, 1, 1), datetime(2999, 1, 1))
        draft = draft.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(draft.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
        self.tls, self.url = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.url.replace("http:", "https:")
        self.tls.load_cert_chain(path)

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def wait_until_idle(self):
        """A stalled request ends only when its client hangs up."""
        eventually(lambda: self.in_flight == 0)

    def answer(self, method, target, headers, body):
        """Return a status, headers and a body."""
        raise NotImplementedError

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Clients may hang up.
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in list(self.open_sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class FileServer(Server):
    """Serves `folder` at `url`, without listings. `ranges=False` ignores Range; `headers` go into every reply."""

    def __init__(self, folder, *, ranges=True, headers=None, **behaviour):
        super().__init__(**behaviour)
        self.folder, self.ranges, self.headers = Path(folder), ranges, headers or {}

    def answer(self, method, target, headers, body):
        return self.file(unquote(urlsplit(target).path), headers)

    def file(self, name, headers):
        path = self.folder / name.lstrip("/")
        if ".." in path.parts or not path.is_file():
            return 404, {}, b"not found"
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size, reply = status.st_size, {"ETag": f'"{status.st_mtime_ns}-{status.st_size}"', **self.headers}
            wanted = self.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))
            if not wanted:
                return 200, reply, file.read()
            start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            if start >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            file.seek(start)
            return 206, {"Content-Range": f"bytes {start}-{end - 1}/{size}", **reply}, file.read(end - start)


class FaultyProxy(Server):
    """Passes requests to the S3 server that `options` lead to. Its own `options` lead through the proxy."""

    def __init__(self, options, **behaviour):
        super().__init__(**behaviour)
        self.port = urlsplit(options["endpoint_url"]).port
        self.options = {**options, "endpoint_url": self.url}

    def answer(self, method, target, headers, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            upstream.request(method, target, body, {k: v for k, v in headers.items() if k.lower() != "expect"})
            reply = upstream.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() not in ("connection", "transfer-encoding")}
            return reply.status, kept, reply.read()
        finally:
            upstream.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
            self.server.open_sockets.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.open_sockets.discard(self.connection)

    def serve(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.requests.append((self.command, self.path, self.headers))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
            drawn = server.random.choice(server.faults) if server.random.random() < server.failure_rate else None
            fault = server.script.popleft() if server.script else drawn
            server.faults_injected += fault is not None
        try:
            if server.gate:
                server.gate.wait()
            if server.latency:
                time.sleep(server.latency)
            self.respond(fault, body)
        finally:
            with server.lock:
                server.in_flight -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def respond(self, fault, body):
        if isinstance(fault, int):
            self.send(fault, {}, b"")
            return
        if fault != "stall":
            status, headers, content = self.server.answer(self.command, self.path, self.headers, body)
            if fault is None:
                self.send(status, headers, content)
                return
            if fault == "trickle":
                self.send(status, {"Content-Length": len(content), **headers}, b"")
                for byte in content:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.01)
            elif fault != "reset" and content:
                self.send(status, {"Content-Length": len(content), **headers}, content[: len(content) // 2])
        self.close_connection = True
        if fault.startswith("stall"):
            self.connection.recv(1)  # Until the client gives up.
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def send(self, status, headers, content):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if headers.get("Content-Length", 0) is None:
            self.close_connection = True
        if self.command != "HEAD":
            with self.server.lock:
                self.server.bytes_sent += len(content)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def moto_s3():
    (port,) = _free_ports(1)
    # The S3 service alone: the whole server first loads every other one, which takes seconds.
    program = (
        "from moto.server import create_backend_app\n"
        "from werkzeug.serving import run_simple\n"
        f"run_simple('127.0.0.1', {port}, create_backend_app('s3'), threaded=True)"
    )
    with _running([sys.executable, "-c", program]) as process:
        yield _ready(process, {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": "moto-secret"})


@contextmanager
def seaweed_s3(folder):
    """SeaweedFS, which checks signatures. Skips the test unless STREAMBATCH_WEED is the path of its `weed` program."""
    if not os.environ.get("STREAMBATCH_WEED"):
        pytest.skip("set STREAMBATCH_WEED to the path of SeaweedFS's weed program")
    keys = {"accessKey": "streambatch", "secretKey": "seaweed-secret"}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    Path(folder, "keys.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *(os.environ["STREAMBATCH_WEED"], "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-s3", "-s3.port.iceberg=0"),
        f"-s3.config={Path(folder, 'keys.json')}",
        *(f"-{name}={port}" for name, port in ports.items()),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with _running(command, cwd=folder) as process:
        yield _ready(process, {"endpoint_url": endpoint, "key": keys["accessKey"], "secret": keys["secretKey"]})


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


@contextmanager
def _running(command, cwd=None):
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def _ready(process, options):
    """Wait until the server has made the bucket and takes objects."""
    import boto3
    from botocore.config import Config

    client = boto3.client(
        "s3",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
        config=Config(retries={"total_max_attempts": 1}),
    )
    give_up = time.monotonic() + 120
    while True:
        try:
            with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
                client.create_bucket(Bucket=BUCKET)
            for _ in range(2):  # A new SeaweedFS holds its second write for many seconds.
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(300_000))
            return options
        except Exception:
            if process.poll() is not None or time.monotonic() > give_up:
                raise
            time.sleep(0.1)
