"""The same bytes from a Dask cluster on this machine, and from any executor."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from support import cli, published, write

import h5convert
from h5convert import H5ConvertError, convert
from h5convert.limits import LIMITS

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

OPTIONS = {"shard_size": 8000, "stats": "x"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
WORKER = f"""
import asyncio, sys, distributed

async def work():
    options = dict({LOOPBACK}, nthreads=1, dashboard=False, memory_limit=0, local_directory=".")
    async with distributed.Worker(sys.argv[1], death_timeout=60, **options) as worker:
        await worker.finished()

asyncio.run(work())
"""


@pytest.fixture
def raw(tmp_path):
    for number in range(4):
        datasets = {"x": np.random.default_rng(number).random((25, 100)), "word": ["é" * row for row in range(25)]}
        write(tmp_path / "raw" / f"{number}.h5", datasets | {"grid": np.arange(3)})
    return tmp_path / "raw"


def assert_like_a_local_run(raw, out):
    convert(raw, local := out.with_name("local" + out.suffix), jobs=1, **OPTIONS)
    assert published(out) == published(local)


class Dask:
    """A scheduler in this process, and worker processes."""

    def __init__(self, client, folder):
        self.client, self.address, self.folder, self.processes = client, client.scheduler.address, folder, []

    def two_workers(self):
        self.processes = [process for process in self.processes if process.poll() is None]
        while len(self.processes) < 2:
            self.processes.append(
                subprocess.Popen(
                    [sys.executable, "-c", WORKER, self.address],
                    cwd=self.folder,
                    env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
                )
            )
        self.client.wait_for_workers(2, timeout=60)
        return sorted(self.client.nthreads())

    @contextlib.contextmanager
    def patched(self, worker, name, value):
        """Give `name` another value in one worker."""
        self.client.run(
            exec, f"import h5convert, os; old = {name}; {name} = {value}; os.old = old", {}, workers=[worker]
        )
        yield
        if worker in self.client.nthreads():
            self.client.run(exec, f"import h5convert, os; {name} = os.old", {}, workers=[worker])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    options = {"n_workers": 0, "scheduler_port": 0, "scheduler_kwargs": {"dashboard": False}} | LOOPBACK
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        dask = Dask(client, tmp_path_factory.mktemp("workers"))
        yield dask
        for process in dask.processes:
            process.kill()
            process.wait()


@pytest.fixture
def dask(running):
    running.workers = running.two_workers()
    return running


def test_a_cluster_gives_the_same_bytes(dask, raw, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(h5py, "File", None)  # the coordinator reads no source
        assert convert(raw, out, scheduler=dask.address, **OPTIONS).samples == 100
    assert_like_a_local_run(raw, out)
    write(raw / "3.h5", {"x": np.ones((30, 100)), "word": ["new"] * 30, "grid": np.arange(3)})
    assert convert(raw, out, scheduler=dask.address, **OPTIONS).shards_reused >= 7
    assert_like_a_local_run(raw, out)


def test_the_commands_on_a_cluster(dask, raw, tmp_path):
    on_cluster = ("--scheduler", dask.address)
    assert json.loads(cli("convert", "raw", "-o", "out", *on_cluster, "--json", cwd=tmp_path).stdout)["samples"] == 100
    with h5py.File(raw / "2.h5", "r+") as file:
        file["x"][3, 3] = 2
    verdict = json.loads(cli("verify", "out", "--source", *on_cluster, "--json", cwd=tmp_path, code=1).stdout)
    assert verdict["problems"] == [f"x: row 53 differs from {raw / '2.h5'}: /x"]


def test_a_refusal_on_a_worker_reaches_the_user(dask, raw, tmp_path):
    with pytest.raises(H5ConvertError, match=r"\.h5: /x.*uint8") as refusal:
        convert(raw, tmp_path / "out", fields="x:uint8", scheduler=dask.address)
    assert refusal.value.exit_code == 2


def test_a_worker_of_another_version(dask, raw, tmp_path):
    message = f"{dask.workers[1]} has h5convert version 0.0.1, not {h5convert.__version__}"
    with dask.patched(dask.workers[1], "h5convert.__version__", "'0.0.1'"), pytest.raises(H5ConvertError) as refusal:
        convert(raw, tmp_path / "out", scheduler=dask.address)
    assert message in str(refusal.value)
    assert dask.workers[0] not in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("unseen", ["raw", "out"])
def test_a_worker_that_cannot_see_the_paths(dask, raw, tmp_path, monkeypatch, unseen):
    monkeypatch.chdir(tmp_path)
    private = f"/proc/self/cwd/{unseen}"  # like a local disk, it is another folder for each worker
    paths = {"raw": raw, "out": tmp_path / "out"} | {unseen: private}
    with pytest.raises(H5ConvertError, match=f"cannot see {private}"):
        convert(*paths.values(), scheduler=dask.address)
    assert not (tmp_path / "out").exists()


def test_a_killed_coordinator_resumes(dask, raw, tmp_path):
    script = f"""
import os, signal, sys, h5convert, h5convert.events

class Deadly(h5convert.events.Listener):
    def begin(self, step, total, unit):
        self.step = step

    def advance(self, amount):
        if self.step == "converting":
            os.kill(os.getpid(), signal.SIGKILL)

h5convert.convert("raw", "out", scheduler=sys.argv[1], listener=Deadly(), **{OPTIONS})
"""
    assert subprocess.run([sys.executable, "-c", script, dask.address], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not (tmp_path / "out/manifest.json").exists()
    assert convert(raw, tmp_path / "out", scheduler=dask.address, **OPTIONS).shards_reused > 0
    assert_like_a_local_run(raw, tmp_path / "out")


def test_a_worker_that_is_killed_in_the_middle_of_a_shard(dask, raw, tmp_path):
    with dask.patched(dask.workers[0], "os.fsync", f"lambda fd: os.kill(os.getpid(), {int(signal.SIGKILL)})"):
        convert(raw, tmp_path / "out", scheduler=dask.address, **OPTIONS)
    assert dask.workers[0] not in dask.client.nthreads()
    assert_like_a_local_run(raw, tmp_path / "out")


def test_an_unreachable_scheduler(raw, tmp_path, limits):
    assert LIMITS.first_contact <= 10
    limits(first_contact=0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and nothing listens on it
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(H5ConvertError, match=f"{address} cannot be reached"):
            convert(raw, tmp_path / "out", scheduler=address)
    assert not (tmp_path / "out").exists()


class Twice(ThreadPoolExecutor):
    """Runs every task twice at once, as a cluster does when it wrongly takes a worker for lost."""

    def submit(self, *call):
        super().submit(*call)
        return super().submit(*call)


EXECUTORS = {
    "threads": lambda: ThreadPoolExecutor(3),
    "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    "twice": lambda: Twice(4),
}


@pytest.mark.parametrize("kind", EXECUTORS)
def test_any_executor_gives_the_same_bytes(raw, tmp_path, kind):
    outs = [tmp_path / "out", tmp_path / "out.zarr"]
    with EXECUTORS[kind]() as executor:
        for out in outs:
            convert(raw, out, executor=executor, **OPTIONS)
    for out in outs:
        assert_like_a_local_run(raw, out)


def test_tasks_that_run_again_after_the_commit_damage_nothing(raw, out):
    class Remembering(ThreadPoolExecutor):
        def submit(self, *call):
            calls.append(call)
            return super().submit(*call)

    calls = []
    with Remembering(2) as executor:
        convert(raw, out, executor=executor, **OPTIONS)
    for function, *arguments in calls:
        with contextlib.suppress(H5ConvertError):  # statistics find their staged shards gone
            function(*arguments)
    assert convert(raw, out, **OPTIONS).up_to_date
    assert_like_a_local_run(raw, out)


def test_tasks_in_flight_are_bounded(tmp_path):
    class Counting(ThreadPoolExecutor):
        def submit(self, *call):
            futures.append(super().submit(lambda: (time.sleep(0.01), call[0](*call[1:]))[1]))
            in_flight.append(sum(not future.done() for future in futures))
            return futures[-1]

    futures, in_flight = [], []
    source = write(tmp_path / "a.h5", {"x": np.zeros((40, 1000))})
    with Counting(2) as executor:
        convert(source, tmp_path / "out", executor=executor, **OPTIONS)
    assert len(futures) > 40
    assert 2 <= max(in_flight) <= 4


def test_a_broken_executor_is_a_failure_that_resumes(raw, tmp_path):
    with ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as executor, pytest.raises(H5ConvertError) as failure:
        convert(raw, tmp_path / "out", executor=executor)
    assert failure.value.exit_code == 3


def test_a_cluster_transforms_and_shuffles_to_the_same_bytes(raw, tmp_path, dask):
    (tmp_path / "prep.py").write_text(
        "def crop(sample, rng):\n    return sample | {'x': rng.permutation(sample['x'])[:9]}\n"
    )
    for number, transform in enumerate([f"{tmp_path}/prep.py:crop", lambda sample: {"x": -sample["x"]}]):
        options = OPTIONS | {"transform": transform, "shuffle": not number}
        convert(raw, tmp_path / "there", scheduler=dask.address, **options)
        convert(raw, tmp_path / "here", jobs=1, **options)
        assert published(tmp_path / "there") == published(tmp_path / "here")


def test_workers_need_only_the_bucket(raw, dask, bucket, s3):
    """They were started without its address or keys, and get them from the coordinator."""
    s3.upload(raw, f"{bucket}/raw")
    names = ("endpoint_url", "access_key_id", "secret_access_key")
    given = {name: os.environ[f"AWS_{name.upper()}"] for name in names}
    convert(f"{bucket}/raw", f"{bucket}/out", scheduler=dask.address, storage_options=given, shuffle=True, **OPTIONS)
    convert(raw, local := raw.with_name("local"), shuffle=True, **OPTIONS)
    assert published(local).items() <= s3.objects(f"{bucket}/out").items()
