"""AWS profiles mean what they mean to boto3, and an odd key is no bad network. All against a stand-in on loopback."""

import http.server
import json
import os
import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import numpy as np
import pytest
from buckets import variables
from support import write

from h5convert import H5ConvertError, ShardDataset, convert, storage
from h5convert.storage.objects import settings


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves and lists `server.objects` as the bucket "bucket". MinIO would refuse a key with two slashes in a row."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        self.server.requests.append((self.path, self.headers))
        if "list-type" in query:
            return self.reply(200, self.listing(query.get("prefix", ""), query.get("delimiter")).encode())
        if key not in self.server.objects:
            return self.reply(404, b"")
        data = self.server.objects[key]
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, data)
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        return self.reply(206, data[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    do_HEAD = do_GET

    def listing(self, prefix, delimiter):
        entries = {}
        for key, data in sorted(self.server.objects.items()):
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and delimiter and slash:
                entries[first] = f"<CommonPrefixes><Prefix>{prefix}{first}/</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                stamp = f'<Size>{len(data)}</Size><LastModified>2020-01-01T00:00:00Z</LastModified><ETag>"1"</ETag>'
                entries[key] = f"<Contents><Key>{key}</Key>{stamp}</Contents>"
        return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries.values())}</ListBucketResult>"

    def reply(self, status, body, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The stand-in, in an environment with no AWS settings but the two files in `tmp_path`."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects, server.requests = {"a": b"a"}, []
    server.endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "BOTO_CONFIG": tmp_path / "boto",
        "XDG_CACHE_HOME": tmp_path / "cache",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("h5convert.storage._registered", {})
    yield server
    server.shutdown()
    server.server_close()


def keys(name):
    return f"aws_access_key_id = fake-{name}\naws_secret_access_key = fake-secret\n"


ENDPOINT = "endpoint_url = {endpoint}\n"
ELSEWHERE = "endpoint_url = {endpoint}/elsewhere\n"
SERVICES = "services = local\n[services local]\ns3 =\n  endpoint_url = {endpoint}\n"
STRAY_TOKEN = {"AWS_SESSION_TOKEN": "fake-stray-token"}
OTHER_KEYS = {"AWS_ACCESS_KEY_ID": "fake-variable", "AWS_SECRET_ACCESS_KEY": "fake-secret"} | STRAY_TOKEN
LAB = {"AWS_PROFILE": "lab"}
SETUPS = {  # the config file, the credentials file, variables, and storage options
    "a services section": (f"[profile lab]\n{SERVICES}", f"[lab]\n{keys('lab')}", LAB, {}),
    "services win over the profile's endpoint": (f"[default]\n{keys('own')}{ELSEWHERE}{SERVICES}", "", {}, {}),
    "AWS_DEFAULT_PROFILE": (
        f"[default]\n{ELSEWHERE}[profile lab]\n{ENDPOINT}",
        f"[default]\n{keys('default')}[lab]\n{keys('lab')}",
        {"AWS_DEFAULT_PROFILE": "lab"},
        {},
    ),
    "[profile default]": (f"[profile default]\n{ENDPOINT}{keys('default')}", "", {}, {}),
    "a profile's keys and a stray token": (f"[profile lab]\n{ENDPOINT}{keys('lab')}", "", LAB | STRAY_TOKEN, {}),
    "a profile's token and a stray one": (
        f"[profile lab]\n{ENDPOINT}",
        f"[lab]\n{keys('lab')}aws_session_token = fake-lab-token\n",
        LAB | STRAY_TOKEN,
        {},
    ),
    "a profile as an option": (f"[profile lab]\n{ENDPOINT}{keys('lab')}", "", OTHER_KEYS, {"profile": "lab"}),
    "variables win over AWS_PROFILE": (f"[profile lab]\n{ENDPOINT}{keys('lab')}", "", LAB | OTHER_KEYS, {}),
    "keys as options and a stray token": (
        f"[default]\n{ENDPOINT}",
        "",
        OTHER_KEYS,
        {"access_key_id": "fake-option", "secret_access_key": "fake-secret"},
    ),
    "credential_process and a stray token": (
        f"[profile lab]\n{ENDPOINT}credential_process = cat {{folder}}/keys.json\n",
        "",
        LAB | STRAY_TOKEN,
        {},
    ),
}


def identity(request):
    """The path, the access key and the token of a request."""
    path, headers = request
    signed = re.search("Credential=([^/]+)/", headers.get("Authorization", ""))
    return path, signed and signed[1], headers.get("X-Amz-Security-Token")


@pytest.mark.parametrize(("config", "credentials", "environment", "options"), SETUPS.values(), ids=SETUPS)
@pytest.mark.slow
def test_the_endpoint_key_and_token_are_those_of_boto3(
    server, tmp_path, monkeypatch, config, credentials, environment, options
):
    (tmp_path / "config").write_text(config.format(endpoint=server.endpoint, folder=tmp_path))
    (tmp_path / "credentials").write_text(credentials)
    (tmp_path / "keys.json").write_text(
        json.dumps({"Version": 1, "AccessKeyId": "fake-program", "SecretAccessKey": "fake-secret"})
    )
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    given = options.get("access_key_id"), options.get("secret_access_key")
    client = boto3.Session(*given, profile_name=options.get("profile")).client("s3")

    # Before any request: with the endpoint lost, one would go to AWS itself.
    assert client.meta.endpoint_url == server.endpoint
    assert settings.resolve("s3://bucket", options).endpoint == server.endpoint

    assert client.get_object(Bucket="bucket", Key="a")["Body"].read() == b"a"
    expected = identity(server.requests.pop())
    assert storage.of("s3://bucket", options).read("s3://bucket/a") == b"a"
    assert set(map(identity, server.requests)) == {expected}


@pytest.mark.parametrize("sources", ["s3://bucket/raw", "s3://bucket/raw/*.h5"])
def test_a_key_with_two_slashes_in_a_row_is_passed_over_or_named_at_once(
    server, tmp_path, monkeypatch, limits, sources
):
    for name, value in variables(server.endpoint).items():
        if name not in os.environ:
            monkeypatch.setenv(name, value)
    limits(patience=0.5)  # so that retries fail the test soon
    assert settings.resolve("s3://bucket", {}).endpoint == server.endpoint
    x = np.arange(10)
    server.objects = {"raw/a.h5": write(tmp_path / "a.h5", {"x": x}).read_bytes(), "raw/logs//x.txt": b"a log"}
    try:
        convert(sources, tmp_path / "out")
    except H5ConvertError as error:
        assert error.exit_code == 2, error
        assert "logs//x.txt" in str(error)
        assert sum("list-type" in path for path, _ in server.requests) <= 4
    else:
        np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("x"), x)
