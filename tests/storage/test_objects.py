"""The storage of buckets and web servers, against a real server."""

import errno
import functools
import http.server
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from buckets import KEY, SECRET, free_port

from h5convert import H5ConvertError, storage
from h5convert.errors import Failed, Refused
from h5convert.storage.base import Entry

DATA = np.random.default_rng(0).bytes(300_000)


@pytest.fixture
def hurry(limits):
    limits(first_pause=0.001, stall=0.3, quick_retries=0)


@pytest.fixture
def serve():
    """Starts a web server on loopback."""
    servers = []

    def start(handler):
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        servers[-1].handle_error = lambda request, address: None  # a client hangs up on a body that it does not want
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def minio(s3):
    if not s3.is_minio:
        pytest.skip("moto checks no credentials")


def test_files_and_folders(s3, bucket):
    objects = pickle.loads(pickle.dumps(storage.of(bucket)))
    odd = "sub/x %20?#é*[1].h5"
    assert objects.stamp(f"{bucket}/a") is None
    assert not objects.is_folder(bucket)
    assert objects.children(bucket) == []
    objects.put(f"{bucket}/a", DATA)
    objects.put(f"{bucket}/empty", b"")
    objects.copy(f"{bucket}/a", f"{bucket}/b")
    objects.move(f"{bucket}/b", f"{bucket}/{odd}")
    s3.put(f"{bucket}-sibling/a", b"not below")
    assert s3.objects(bucket) == {"a": DATA, "empty": b"", odd: DATA}
    s3.put(f"{bucket}/sub/", b"")  # a console's marker of a folder
    assert objects.is_folder(f"{bucket}/sub")
    assert not objects.is_folder(f"{bucket}/a")
    assert sorted(objects.children(bucket)) == [Entry("a", False), Entry("empty", False), Entry("sub", True)]
    assert objects.files_below(bucket) == {name: objects.stamp(f"{bucket}/{name}") for name in ("a", "empty", odd)}
    assert objects.read(f"{bucket}/{odd}") == DATA
    objects.delete(f"{bucket}/{name}" for name in ("a", "absent", odd))
    assert s3.names(bucket) == ["empty", "sub/"]
    with pytest.raises(FileNotFoundError):
        objects.read(f"{bucket}/a")


@pytest.mark.parametrize("replacement", [DATA[::-1], b"short", None], ids=["same size", "shorter", "removed"])
def test_reads_never_mix_two_versions(s3, bucket, replacement):
    location = f"{bucket}/a"
    s3.put(location, DATA)
    file = storage.open_file(location)
    assert file.read(1000, 50) == DATA[1000:1050]
    assert file.read(7, 0) == b""
    with pytest.raises(EOFError):
        file.read(len(DATA) - 1, 2)
    if replacement:
        s3.put(location, replacement)
    else:
        storage.of(bucket).delete([location])
    with pytest.raises(OSError, match="replaced") as raised:
        file.read(1000, 50)
    assert raised.value.errno == errno.ESTALE


def test_a_large_file_goes_up_in_parts_and_is_copied_even_if_the_server_will_not(s3, bucket, proxy):
    objects, data = storage.of(bucket), DATA * 31
    path = os.path.join(objects.temporary_folder(bucket), "shard")
    with open(path, "wb") as file:
        file.write(data)
    proxy.fail_next(503, "reset", containing="partNumber")
    objects.move_in(path, f"{bucket}/a")
    os.rmdir(os.path.dirname(path))  # so the original is gone
    assert any("partNumber=2" in request.path for request in proxy.requests)
    proxy.fault = lambda request: 400 if "x-amz-copy-source" in request.headers else None
    objects.copy(f"{bucket}/a", f"{bucket}/b")
    assert s3.objects(bucket) == {"a": data, "b": data}


def test_a_bad_spell_is_outlasted(s3, bucket, proxy, hurry):
    objects = storage.of(bucket)
    for action, expected in [
        (lambda: objects.put(f"{bucket}/a", DATA), None),
        (lambda: objects.read(f"{bucket}/a"), DATA),
        (lambda: list(objects.files_below(bucket)), ["a"]),
    ]:
        waiting = proxy.fail_next(429, 500, 503, "reset", "lose", "cut", "stall")
        assert action() == expected
        assert not waiting


def test_an_outage_ends_with_the_url_and_a_remedy(bucket, proxy, hurry, limits):
    limits(patience=0.2)
    limits(first_contact=0.05)
    proxy.fault = lambda request: 503
    with pytest.raises(Failed, match=rf"{bucket}/a: gave up .*503.*run it again"):
        storage.stamp(f"{bucket}/a")
    limits(patience=600)
    with pytest.raises(Failed, match=r"127\.0\.0\.1.*no connection"):
        storage.of(bucket, {"endpoint": f"http://127.0.0.1:{free_port()}"}).stamp(f"{bucket}/a")


@pytest.mark.parametrize("method", ["stamp", "is_folder", "files_below", "read", "try_lock"])
def test_refusals_are_plain_and_never_an_absent_file(bucket, minio, monkeypatch, method):
    def message(location, options=None):
        with pytest.raises(Refused) as raised:
            getattr(storage.of(location, options), method)(f"{location}/a")
        return "".join(traceback.format_exception(raised.value, limit=0))

    assert "no bucket 'absent'" in message("s3://absent")
    assert "'colour' is not a storage option" in message(bucket, {"colour": "red"})
    denied = message(bucket, {"secret_access_key": "wrong-secret"})
    assert "permission denied (403" in denied
    assert "wrong-secret" not in denied
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert "no credentials" in message(bucket)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(H5ConvertError, match=r"h5convert\[cloud\]"):
        storage.of("s3://never-connected/a")


def test_the_machine_is_asked_for_keys_only_after_a_refusal_and_if_allowed(s3, bucket, minio, serve, monkeypatch):
    asked = []

    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
            body = json.dumps(keys).encode() if self.path.endswith("/role") else b"role"
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_GET

    s3.put(f"{bucket}/private", b"private")
    s3.put(f"{bucket}/public", b"public")
    allowed = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::tests/*/public"}
    s3.client.put_bucket_policy(Bucket="tests", Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", serve(Metadata))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Refused, match="no credentials"):
        storage.of(bucket).read(f"{bucket}/private")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert storage.of(bucket).read(f"{bucket}/public") == b"public"
    assert not asked
    assert storage.of(bucket).read(f"{bucket}/private") == b"private"
    assert asked
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Refused, match="no credentials"):
        storage.of(bucket).read(f"{bucket}/private")


def test_profiles(s3, bucket, tmp_path, monkeypatch):
    s3.put(f"{bucket}/a", b"a")
    (tmp_path / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    (tmp_path / "credentials").write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    (tmp_path / "config").write_text(f"[profile program]\ncredential_process=cat {tmp_path}/keys.json\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for name in ("lab", "program"):
        monkeypatch.setenv("AWS_PROFILE", name)
        assert storage.of(bucket).read(f"{bucket}/a") == b"a"
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(Refused, match="no AWS profile 'typo'"):
        storage.of(bucket)


def test_the_query_of_a_signed_url_stays_out_of_locations_and_messages(s3, bucket, minio):
    s3.put(f"{bucket}/a b", DATA)
    url = s3.signed(f"{bucket}/a b")
    location = storage.location_of(url)
    assert location == url.partition("?")[0]
    storage.register(location, {"region": "meant-for-the-output"})
    assert storage.open_file(location).read(5, 10) == DATA[5:15]
    storage.location_of(url + "0")
    with pytest.raises(Refused, match="expired") as raised:
        storage.stamp(location)
    assert "X-Amz" not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(Refused, match=r"^(?!.*hidden)"):
        storage.location_of("az://container/a?sv=1&sig=hidden")


def test_a_web_server_without_ranges_or_etags(tmp_path, serve):
    (tmp_path / "a").write_bytes(DATA)
    url = serve(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))
    web = storage.of(url)
    assert web.stamp(f"{url}/absent") is None
    assert web.open(f"{url}/a").read(0, len(DATA)) == DATA
    with pytest.raises(Refused, match="byte ranges"):
        web.open(f"{url}/a").read(1, 2)
    with pytest.raises(Refused, match="cannot be listed"):
        web.files_below(url)
    with pytest.raises(Refused, match="only be read"):
        web.put(f"{url}/b", b"")


def test_one_of_many_claimants_gets_the_lease(s3, bucket, minio):
    leases = []
    threads = [
        threading.Thread(target=lambda: leases.append(storage.of(bucket).try_lock(f"{bucket}/lock"))) for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert leases.count(None) == 5
    next(filter(None, leases)).release()
    assert s3.names(bucket) == []


def test_a_lease_lasts_while_it_is_renewed_and_its_loss_is_noticed(s3, bucket, proxy, limits):
    objects, location = storage.of(bucket), f"{bucket}/lock"
    limits(lease_lifetime=1)
    limits(lease_renewal=0.1)
    proxy.fail_next("lose", method="PUT")
    renewed = objects.try_lock(location)
    time.sleep(0.2)
    limits(lease_renewal=600)
    silent = objects.try_lock(f"{bucket}/silent")
    for _ in range(4):
        time.sleep(0.55)
        renewed.check()
    assert objects.try_lock(location) is None
    limits(lease_renewal=0.1)
    objects.try_lock(f"{bucket}/silent").release()
    with pytest.raises(OSError, match="lost"):
        silent.check()
    renewed.release()
    assert s3.names(bucket) == []


def test_the_lease_of_a_dead_process_of_this_machine_ends_at_once(bucket):
    script = "import sys; from h5convert import storage; assert storage.of(sys.argv[1]).try_lock(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, f"{bucket}/lock"], check=True, timeout=60)
    taken = storage.of(bucket).try_lock(f"{bucket}/lock")
    taken.check()
    taken.release()


FORKS = """
import os, sys, time, obstore, psutil
from concurrent.futures import ThreadPoolExecutor

url = sys.argv[1]
store = obstore.store.S3Store("tests", client_options={"allow_http": True})
data = bytes(obstore.get(store, url.split("/", 3)[3]).bytes())

def work():
    from h5convert import storage
    file = storage.open_file(url)
    with ThreadPoolExecutor(4) as threads:
        assert b"".join(threads.map(lambda at: file.read(at, 30_000), range(0, len(data), 30_000))) == data
    assert storage.stamp(url + "-absent") is None

def in_a_child(function):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        function()
        os.write(writing, str(psutil.Process().children()[0].pid).encode())
        os.kill(os.getpid(), 9)
    os.close(writing)
    helper = int(os.read(reading, 20))
    os.waitpid(pid, 0)
    try:
        while psutil.Process(helper).status() != "zombie":
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass

def with_a_grandchild():
    work()
    in_a_child(work)
    psutil.Process().children()[0].kill()
    work()

in_a_child(work)  # h5convert is first imported after the fork
work()
in_a_child(with_a_grandchild)
work()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_work_after_use_in_the_parent_and_leave_no_helper(s3, bucket):
    s3.put(f"{bucket}/a", DATA)
    done = subprocess.run([sys.executable, "-c", FORKS, f"{bucket}/a"], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
