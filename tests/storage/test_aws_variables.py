"""Empty variables, and keys that soon expire, mean what they mean to boto3. All against a stand-in on loopback."""

import json
import re
from datetime import UTC, datetime, timedelta

import boto3
import numpy as np
import pytest
from support import write
from test_aws_settings import server  # noqa: F401

from h5convert import convert

pytestmark = pytest.mark.slow


@pytest.fixture
def stand_in(server, tmp_path, monkeypatch):  # noqa: F811
    server.objects["a.h5"] = write(tmp_path / "a.h5", {"x": np.arange(3)}).read_bytes()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    return server


def signers(stand_in):
    """The key, the region and the token of each request since the last call."""
    found = set()
    while stand_in.requests:
        headers = stand_in.requests.pop()[1]
        key, _, region = re.search("Credential=(.*?)/s3/", headers["Authorization"])[1].split("/")
        found.add((key, region, headers["X-Amz-Security-Token"]))
    return found


def assert_signed_alike(stand_in, client, out):
    assert client.meta.endpoint_url == stand_in.endpoint
    client.head_object(Bucket="bucket", Key="a.h5")
    expected = signers(stand_in)
    convert("s3://bucket/a.h5", out, jobs=1)
    assert signers(stand_in) == expected


@pytest.mark.parametrize("has_a_config_file", [False, True])
@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_SESSION_TOKEN": ""},
        {"AWS_REGION": ""},
        {"AWS_REGION": "", "AWS_DEFAULT_REGION": "eu-west-1"},
        {"AWS_SKIP_SIGNATURE": "", "AWS_REQUEST_PAYER": ""},
    ],
    ids=repr,
)
def test_an_empty_variable_counts_as_unset(stand_in, tmp_path, monkeypatch, variables, has_a_config_file):
    if has_a_config_file:
        (tmp_path / "config").write_text("[default]\n")
    for name, value in ({"AWS_ACCESS_KEY_ID": "fake-key", "AWS_SECRET_ACCESS_KEY": "fake-secret"} | variables).items():
        monkeypatch.setenv(name, value)
    assert_signed_alike(stand_in, boto3.Session().client("s3"), tmp_path / "out")


def test_keys_that_expire_within_minutes_are_renewed(stand_in, tmp_path, monkeypatch):
    def issue(key):
        ending = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "fake-secret", "Expiration": ending}
        (tmp_path / "keys.json").write_text(json.dumps(keys))

    (tmp_path / "config").write_text(f"[profile brief]\ncredential_process = cat {tmp_path}/keys.json\n")
    monkeypatch.setenv("AWS_PROFILE", "brief")
    issue("fake-first")
    client = boto3.Session().client("s3")
    assert_signed_alike(stand_in, client, tmp_path / "first")
    issue("fake-second")
    assert_signed_alike(stand_in, client, tmp_path / "second")
