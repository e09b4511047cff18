"""However a conversion ends, the output is whole or plainly absent, and the same command finishes it."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import killing
import numpy as np
import psutil
import pytest
from support import cli, published, write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.events import Listener

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and signals"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
SHARD = 8000  # ten rows of x


def source(path, seed, rows=20):
    return write(path, {"x": np.random.default_rng(seed).random((rows, 100))})


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        source(tmp_path / "raw" / f"{number}.h5", number)
    return tmp_path / "raw"


def build(raw, out, **options):
    return convert(raw, out, **{"shard_size": SHARD, "jobs": 1} | options)


def arguments(raw, out):
    return ["convert", str(raw), "-o", str(out), "--shard-size", str(SHARD)]


def fresh(raw, out):
    """What an undisturbed run publishes."""
    build(raw, other := raw.with_name("fresh" + out.suffix))
    return published(other)


def killed_at(step, raw, out):
    return killing.killed_at(step, lambda: build(raw, out))


def assert_whole_or_absent(out, *versions):
    now = published(out)
    if "manifest.json" in now:
        assert now in versions
        return
    with pytest.raises(H5ConvertError, match="has not finished"):
        ShardDataset(out)
    if "x/zarr.json" in now:  # Zarr knows no manifest, and would read a missing shard as zeros
        assert field(now) in map(field, versions)


def field(files):
    return {name: data for name, data in files.items() if name.startswith("x/")}


@pytest.mark.parametrize("updating", [False, True], ids=["fresh", "update"])
def test_a_kill_at_every_step(raw, out, tmp_path, updating):
    old = tmp_path / "old"
    old.mkdir()
    if updating:  # one source is replaced, one moves forward, and the last shard goes
        source(raw / "3.h5", 3, rows=10)
        build(raw, out)
        out.rename(old)
        (raw / "0.h5").unlink()
        source(raw / "2.h5", 20, rows=30)
    before, after, written = published(old), fresh(raw, out), []
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out)
        if not killed_at(step, raw, out):
            break
        assert_whole_or_absent(out, before, after)
        if build(raw, out, check=True).up_to_date:
            assert published(out) == after
        written.append(build(raw, out).shards_written)
        assert published(out) == after
        assert not list((out / ".h5convert/staged").iterdir())
    assert len(written) >= 20
    assert written == sorted(written, reverse=True)
    assert set(written) == set(range(4 if updating else 7))  # each finished shard is one less to write


def test_a_run_that_is_killed_again_and_again_gets_there(raw, out):
    after = fresh(raw, out)
    for _ in range(40):
        if not killed_at(7, raw, out):
            break
        assert_whole_or_absent(out, after)
    assert published(out) == after


def test_sources_may_change_after_a_kill(raw, out):
    for step in range(1, 30, 4):
        killed_at(step, raw, out)
        source(raw / "1.h5", 100 + step, rows=step)
        build(raw, out)
        assert published(out) == fresh(raw, out)
        source(raw / "0.h5", 200 + step)


def test_every_file_is_synced_before_the_manifest_appears(raw, out, monkeypatch):
    synced, fsync = set(), os.fsync

    def record(fd):
        if not (out / "manifest.json").exists():
            synced.add(os.fstat(fd).st_ino)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record)
    build(raw, out)
    paths = [out, *(path for path in out.rglob("*") if ".h5convert" not in path.parts)]
    assert [path for path in paths if path.stat().st_ino not in synced] == []


def test_a_file_size_limit(raw, out):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    build(raw, out)
    before = published(out)
    source(raw / "3.h5", 3)
    done = cli(*arguments(raw, out), "-j", 2, code=3, preexec_fn=limit)
    assert "File too large" in done.stderr
    assert str(out) in done.stderr
    assert published(out) == before
    assert build(raw, out).shards_written == 2
    assert published(out) == fresh(raw, out)


@pytest.fixture
def small_disk(tmp_path):
    """1 MiB, mounted in a namespace that ends with the test."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("a tmpfs cannot be mounted here")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


class Midway(Listener):
    """Does something once, when the first shard is finished."""

    def __init__(self, action):
        self.actions, self.step = [action], None

    def begin(self, step, total, unit):
        self.step = step

    def advance(self, amount):
        if self.step == "converting" and self.actions:
            self.actions.pop()()


def test_a_disk_that_fills_up(raw, out, small_disk):
    out, ballast = small_disk / out.name, small_disk / "ballast"
    build(raw, out)
    before = published(out)
    source(raw / "3.h5", 3, rows=40)
    filler = Midway(lambda: ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free)))
    with pytest.raises(H5ConvertError, match="No space left") as failure:
        build(raw, out, listener=filler)
    assert failure.value.exit_code == 3
    assert published(out) == before
    ballast.unlink()
    assert 0 < build(raw, out).shards_written < 4
    assert published(out) == fresh(raw, out)


def test_a_disk_that_is_too_small_is_refused_before_writing(raw, small_disk):
    source(raw / "3.h5", 3, rows=2000)
    with pytest.raises(H5ConvertError, match="not enough disk space") as failure:
        build(raw, small_disk / "out")
    assert failure.value.exit_code == 2
    assert not list(small_disk.iterdir())


@pytest.mark.parametrize("name", ["0.h5", "2.h5"], ids=["already read", "still to read"])
def test_a_source_that_changes_fails_the_run(raw, out, name):
    with pytest.raises(H5ConvertError, match=f"{name}: it changed while") as failure:
        build(raw, out, listener=Midway(lambda: source(raw / name, 50)))
    assert failure.value.exit_code == 3
    assert not (out / "manifest.json").exists()
    build(raw, out)
    assert published(out) == fresh(raw, out)


def test_a_source_that_vanishes_fails_the_run_even_with_skip_bad(raw, out):
    with pytest.raises(H5ConvertError, match=r"2\.h5: it changed while"):
        build(raw, out, skip_bad=True, listener=Midway((raw / "2.h5").unlink))


def test_a_source_that_arrives_during_the_run_leaves_the_manifest_older(raw, out):
    with pytest.warns(match="during the run"):
        build(raw, out, listener=Midway(lambda: source(raw / "3.h5", 3)))
    assert (out / "manifest.json").stat().st_mtime < raw.stat().st_mtime
    assert build(raw, out).samples == 80


STALLING = """
import os, signal, time
from h5convert.cli import main

def fsync(fd, calls=[]):
    calls.append(fd)
    if len(calls) == 2:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)

os.fsync = fsync
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
main()
"""


@contextlib.contextmanager
def stalled(raw, out, jobs):
    """The real command, once each job has finished one shard and hangs in its second. Also gives the jobs."""
    command = [sys.executable, "-c", STALLING, *arguments(raw, out), "-q", "-j", str(jobs)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process, [psutil.Process(int(process.stdout.readline())) for _ in range(jobs)]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_resumes(raw, out, finished):
    assert not (out / "manifest.json").exists()
    assert build(raw, out).shards_reused == finished
    assert published(out) == fresh(raw, out)


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)],
    ids=["Ctrl-C", "kill", "kill the group"],
)
def test_a_signal_stops_everything_at_once(raw, tmp_path, send, number, jobs):
    with stalled(raw, tmp_path / "out", jobs) as (process, workers):
        send(process.pid, number)
        assert process.wait(2) == 128 + number
        assert not any(map(alive, workers))
        assert process.stderr.read() == "error: interrupted. Run the command again to resume.\n"
    assert_resumes(raw, tmp_path / "out", jobs)


def test_ctrl_c_does_not_wait_for_a_content_fingerprint(raw, tmp_path):
    os.truncate(huge := raw / "1.h5", 1 << 40)  # sparse
    command = [sys.executable, "-c", STALLING, *arguments(raw, tmp_path / "out"), "--fingerprint", "content"]
    with psutil.Popen(command) as process:
        try:
            while not any(file.path == str(huge) for file in process.open_files()) or process.num_threads() < 2:
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(2) == 130
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            huge.unlink()


def test_workers_die_with_their_coordinator(raw, tmp_path):
    with stalled(raw, tmp_path / "out", 2) as (process, workers):
        process.kill()
        deadline = time.monotonic() + 10
        while any(map(alive, workers)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert_resumes(raw, tmp_path / "out", 2)


def test_a_killed_worker_fails_the_run(raw, tmp_path):
    with stalled(raw, tmp_path / "out", 2) as (process, workers):
        workers[0].kill()
        assert process.wait(10) == 3
        assert not any(map(alive, workers))
        assert process.stderr.read().startswith("error: a worker was lost")
    assert_resumes(raw, tmp_path / "out", 2)


def test_a_second_conversion_is_told_and_disturbs_nothing(raw, out):
    def second():
        assert "another conversion is running" in cli(*arguments(raw, out), "--force", code=2).stderr
        with pytest.raises(H5ConvertError, match="another conversion is running"):
            build(raw, out)
        assert not build(raw, out, check=True).up_to_date

    assert build(raw, out, listener=Midway(second)).shards_written == 6
    assert published(out) == fresh(raw, out)
