"""What a later run may trust, and what it must not."""

import fcntl
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import h5py
import killing
import numpy as np
import pytest
from support import cli_json, invoke, published, write

from h5convert import H5ConvertError, H5ConvertWarning, Listener, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def source(path, value=0):
    return write(path, {"x": np.full((20, 100), float(value))})


def values(out="out"):
    return ShardDataset(out).column("x")[::20, 0].tolist()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for number in range(3):
        source(f"raw/{number}.h5", number)


@pytest.mark.parametrize("victim", ["*.values", "*.json"])
def test_a_staged_shard_that_was_damaged_is_written_again(out, victim):
    options = {"shard_size": 8000, "jobs": 1}
    assert killing.killed_at(8, lambda: convert("raw", out, **options))
    staged = sorted(out.glob(f".h5convert/staged/{victim}"))
    data = bytearray(staged[0].read_bytes())
    at = data.index(b"10") if victim == "*.json" else len(data) // 2
    data[at : at + 2] = b"11"
    staged[0].write_bytes(data)
    assert convert("raw", out, **options).shards_written == 6 - len(staged) + 1
    convert("raw", fresh := out.with_name("fresh" + out.suffix), **options)
    assert published(out) == published(fresh)


def test_a_copied_project_is_verified_against_its_own_sources(monkeypatch):
    convert("raw", "out")
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("../copy")
    assert cli_json("verify", "out", "--source")["ok"]
    source("raw/1.h5", 7)
    assert "differs" in cli_json("verify", "out", "--source", code=1)["problems"][0]
    convert(out="out")
    assert (values(), values("../project/out")) == ([0, 7, 2], [0, 1, 2])


@pytest.mark.parametrize(
    "url", ["ftp://host/out", "hdfs://host/out", Path("s3://bucket/out"), "http://127.0.0.1:1/out"]
)
def test_a_url_never_becomes_a_local_folder(url):
    with pytest.raises(H5ConvertError) as refusal:
        convert("raw", url)
    assert refusal.value.exit_code == 2
    assert os.listdir() == ["raw"]


def test_a_source_that_was_skipped_for_a_passing_cause_is_tried_again():
    script = "import h5py, sys; file = h5py.File('raw/1.h5', 'r+'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.warns(H5ConvertWarning, match="open for writing"):
            convert("raw", "out", skip_bad=True)
        writer.kill()
    assert os.stat("out/manifest.json").st_mtime_ns < os.stat("raw/1.h5").st_mtime_ns  # so Make tries again too
    assert convert("raw", "out", skip_bad=True).reasons == ["raw/1.h5 was skipped, and may be readable now"]
    assert values() == [0, 1, 2]
    assert convert("raw", "out", skip_bad=True).up_to_date


def test_a_run_with_nothing_to_do_takes_no_lock(monkeypatch):
    convert("raw", "out")
    monkeypatch.setattr(fcntl, "flock", lambda *_: pytest.fail("it took a lock"))
    assert convert("raw", "out").up_to_date
    assert convert(os.path.abspath("raw"), "out").up_to_date


def test_a_run_with_nothing_to_do_works_on_a_read_only_output(monkeypatch):
    def as_another_user():
        if os.geteuid() == 0:  # who may write anywhere
            os.setuid(65534)
        sys.exit(not convert("raw", "out", fingerprint="content", depfile="out.d").up_to_date)

    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        os.chmod(folder, 0o777)
        monkeypatch.chdir(folder)
        convert(source("raw/1.h5"), "out", fingerprint="content")
        os.utime("raw/1.h5")  # which a writable record would take note of
        for path in [Path("out"), *Path("out").rglob("*")]:
            path.chmod(0o555)
        process = multiprocessing.get_context("fork").Process(target=as_another_user)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert "raw/1.h5" in Path("out.d").read_text()


def test_every_rank_may_call_convert_if_it_waits():
    first_is_at_work, others_wait = threading.Event(), threading.Semaphore(0)

    class First(Listener):
        def planned(self, report):
            first_is_at_work.set()
            assert others_wait.acquire(timeout=60) and others_wait.acquire(timeout=60)

    class Other(Listener):
        def note(self, message):
            others_wait.release()

    reports = []

    def rank(listener):
        reports.append(convert("raw", "out", wait=True, jobs=1, listener=listener))

    ranks = [threading.Thread(target=rank, args=[listener]) for listener in (First(), Other(), Other())]
    ranks[0].start()
    assert first_is_at_work.wait(60)
    with pytest.raises(H5ConvertError, match=r"another conversion.*--wait"):
        convert("raw", "out")
    for each in ranks[1:]:
        each.start()
    for each in ranks:
        each.join()
    assert sorted((report.up_to_date, report.shards_written) for report in reports) == [
        (False, 1),
        (True, 0),
        (True, 0),
    ]


def test_with_no_source_it_is_made_as_before(monkeypatch):
    options = {"fields": "y=x[:, :2]", "format": "zarr", "codec": "blosc-lz4", "shard_size": 160, "stats": "y"}
    convert("raw/*.h5", "out", fingerprint="content", **options)
    source("raw/3.h5", 3)
    monkeypatch.chdir("..")
    assert cli_json("convert", "-o", "project/out")["reasons"] == ["project/raw/3.h5 was added"]
    convert("project/raw", "fresh", **options)
    assert published("project/out") == published("fresh")
    os.utime("project/raw/0.h5")
    assert convert(out="project/out").up_to_date
    assert convert(out="project/out", format="npy").format == "npy"
    assert "no record" in invoke("convert", "-o", "nowhere", code=2).stderr


def test_a_config_file_lies_under_the_keywords(monkeypatch):
    Path("job.toml").write_text('sources = "raw"\nout = "out"\nshuffle = true\nseed = 5\nfields = ["y=x"]\n')
    monkeypatch.chdir("..")
    convert(config="project/job.toml", seed=0)
    convert("project/raw", "fresh", shuffle=True, fields="y=x")
    assert published("project/out") == published("fresh")


def test_dropping_most_sources_is_warned_of():
    convert("raw", "out")
    with pytest.warns(H5ConvertWarning, match=r"drops 3 of the 3 sources.*To add a file"):
        convert(source("new.h5"), "out")
    assert convert(["new.h5", "raw"], "out").warnings == []
    assert convert("raw", "out").warnings == []


def test_an_unknown_feature_is_refused_by_name_and_an_unknown_key_is_not():
    import json

    import xxhash

    def rewrite(**more):
        content = {name: value for name, value in original.items() if name != "id"} | more
        content["id"] = xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())
        Path("out/manifest.json").write_text(json.dumps(content))

    convert("raw", "out")
    original = json.loads(Path("out/manifest.json").read_text())
    assert (original["format_version"], "features" in original) == (1, False)
    rewrite(remark="from a later release")
    assert values() == [0, 1, 2]
    rewrite(format_version=2, features=["sparse", "holograms"])
    for attempt in (values, lambda: convert("raw", "out")):
        with pytest.raises(H5ConvertError, match=r"needs 'holograms'\. Upgrade"):
            attempt()
    assert "damaged" not in invoke("verify", "out", code=2).stderr


def test_an_output_is_stale_when_a_folder_that_it_names_is_renamed():
    options = {"fields": ["x", "label=@@folder"], "fingerprint": "content"}
    convert("raw", "out", **options)
    os.rename("raw", "cats")
    convert("cats", "out", **options)
    assert ShardDataset("out").enums == {"label": {"cats": 0}}


def test_a_link_that_arrives_makes_it_stale():
    with h5py.File("raw/0.h5", "r+") as file:
        file["more"] = h5py.ExternalLink("../later.h5", "x")
    with pytest.warns(H5ConvertWarning, match="dangling"):
        convert("raw/0.h5", "out")
    assert convert("raw/0.h5", "out").up_to_date
    source("later.h5", 9)
    assert list(convert("raw/0.h5", "out").fields) == ["more", "x"]
