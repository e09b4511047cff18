"""A real S3 server on loopback with fake keys, and a proxy that misbehaves. A pytest plugin; benchmarks use it too."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest

KEY = "fake-key-id"
SECRET = "fake-secret-0123456789"
BUCKET = "tests"


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=Path(__file__).parent.parent / ".venv/minio/bin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def variables(endpoint):
    """An environment that reaches this endpoint, and nothing else."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    """MinIO, or moto where that is missing. `client` is boto3's, so that tests look at a bucket without our code."""

    def __init__(self, folder):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.is_minio = find_minio() is not None
        if self.is_minio:
            command = [find_minio(), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", f"{folder}/data"]
            command += ["--certs-dir", f"{folder}/certs"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if shutil.which("setpriv"):  # so that it ends with a test process that is killed
            command = ["setpriv", "--pdeathsig", "KILL", *command]
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.client = self._connect()

    def _connect(self):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        config = Config(signature_version="s3v4", proxies={}, retries={"max_attempts": 0}, defaults_mode="legacy")
        client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=config
        )
        deadline = time.monotonic() + 90
        while True:
            try:
                client.create_bucket(Bucket=BUCKET)
                return client
            except (BotoCoreError, ClientError):
                if time.monotonic() > deadline or self.process.poll() is not None:
                    self.stop()
                    raise
                time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def put(self, url, data):
        bucket, key = _split(url)
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def get(self, url):
        bucket, key = _split(url)
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def names(self, url):
        """The names of the objects below a prefix, sorted."""
        bucket, key = _split(url)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{key}/")
        return sorted(entry["Key"][len(key) + 1 :] for page in pages for entry in page.get("Contents", ()))

    def objects(self, url):
        """The bytes of every object below a prefix, by name."""
        return {name: self.get(f"{url}/{name}") for name in self.names(url)}

    def upload(self, folder, url):
        """Copy a folder to a prefix, and give that prefix."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return url

    def signed(self, url):
        """A presigned http:// URL for reading an object."""
        bucket, key = _split(url)
        return self.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})


def _split(url):
    return url.removeprefix("s3://").split("/", 1)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a loopback port, and counts them and the bytes of their replies.

    `delay` is added to each request. `fault(request)` says what to do with one: None passes it on, a number refuses
    it with that status, "reset" hangs up at once, "lose" hangs up once the server has acted, "cut" hangs up in the
    middle of the reply, "stall" goes silent there, and "flip" changes a bit of the reply.
    """

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.delay = 0.0
        self.fault = lambda request: None
        self.requests = []
        self.sent = []  # for each reply, its request and the bytes of its body
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def bytes_sent(self, containing=""):
        return sum(size for request, size in self.sent if containing in request.path)

    def reset_counts(self):
        self.requests.clear()
        self.sent.clear()

    def fail_next(self, *faults, method=None, containing=""):
        """Have the next matching requests meet these faults, in turn."""
        waiting = list(faults)

        def fault(request):
            if method in (None, request.method) and containing in request.path:
                with contextlib.suppress(IndexError):
                    return waiting.pop(0)
            return None

        self.fault = fault
        return waiting

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError | http.client.HTTPException):  # clients get killed
            super().handle_error(request, client_address)


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as self.upstream:
            super().handle()

    def relay(self):
        if self.server.stopped.is_set():
            self.close_connection = True
            return
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        time.sleep(self.server.delay)
        if isinstance(fault, int):
            self.send_response(fault)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        self.close_connection = fault in ("reset", "lose", "cut", "stall") or len(body) < length
        if fault == "reset" or len(body) < length:
            return
        self.upstream.request(self.command, self.path, body or None, request.headers)
        reply = self.upstream.getresponse()
        if fault != "lose":
            self.answer(request, reply, fault)

    def answer(self, request, reply, fault):
        body = reply.read()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        if headers.pop("transfer-encoding", None):
            headers["content-length"] = str(len(body))
        if fault in ("cut", "stall"):
            body = body[: len(body) // 2]
        if fault == "flip" and body:
            body = bytearray(body)
            body[len(body) // 2] ^= 1
        self.server.sent.append((request, len(body)))
        if body or fault not in ("cut", "stall"):
            self.send_response_only(reply.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
        if fault == "stall":
            self.server.stopped.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server of this test process."""
    server = Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path_factory):
    """A fresh s3:// prefix. This process and its children reach it, and have a cache folder of their own."""
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for name, value in variables(s3.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("h5convert.storage._registered", {})  # a command that ran in this process has left its options
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    """Puts a `Proxy` between h5convert and `bucket`."""
    relay = Proxy(s3.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    yield relay
    relay.stop()
