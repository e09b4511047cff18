"""Systems that lack some of Linux's calls get the same bytes and values."""

import errno
import json
import os
import stat
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import published, write

from h5convert import ShardDataset, convert
from h5convert.storage.machine import usable_cpus

pytestmark = pytest.mark.slow

X = np.arange(60 * 512, dtype="f4").reshape(60, 512)
WORDS = [f"é{row}" for row in range(60)]
OPTIONS = {"fields": ["x", "copy=x", "plain", "word"], "shard_size": 32768, "stats": ["x"]}

# Spawned workers import the main module again, so they lack the same things.
SCRIPT = """
import json, mmap, os, sys

{remove}

if __name__ == "__main__":
    from h5convert import ShardDataset, convert
    from h5convert.events import Silent
    from h5convert.execute import pools
    from h5convert.commands.verify import verify_output as verify

    if not hasattr(os, "fork"):
        pools.START_METHOD = "spawn"
    values = []
    for out, jobs in (("out", 2), ("out.zarr", None if hasattr(os, "fork") else 1)):
        convert("raw", out, jobs=jobs, **{options})
        assert convert("raw", out, **{options}).up_to_date
        assert verify(out, True, pools.LocalWorkers(1), 1 << 30, Silent()).ok
        dataset = ShardDataset(out)
        batch = dataset.take([59, 0, 31, 31])
        values.append([batch["x"].tolist(), batch["word"], dataset[17]["copy"].tolist()])
        values[-1].append(dataset.column("plain").tolist())
    print(json.dumps(values))
"""
LACKING = {
    "macOS": "del os.posix_fadvise, os.posix_fallocate, os.sched_getaffinity, os.fdatasync, os.copy_file_range",
    "no preadv, no links": "del os.preadv, os.link",
    "Windows": """
import multiprocessing.resource_tracker, multiprocessing.popen_spawn_posix, subprocess
del os.posix_fadvise, os.posix_fallocate, os.sched_getaffinity, os.fdatasync, os.copy_file_range
del os.pread, os.preadv, os.pwrite, os.pwritev, os.writev, os.fork, mmap.MAP_SHARED, mmap.MAP_PRIVATE
sys.modules["fcntl"] = sys.modules["resource"] = None
""",
}


@pytest.mark.skipif(sys.platform != "linux", reason="takes away what Linux has")
@pytest.mark.parametrize("system", LACKING)
def test_converting_and_reading(tmp_path, system):
    for number, rows in enumerate((slice(0, 25), slice(25, 60))):
        path = write(tmp_path / "raw" / f"{number}.h5", {"x": X[rows], "word": WORDS[rows]}, compression="gzip")
        with h5py.File(path, "r+") as file:
            file["plain"] = X[rows, 0]
    (tmp_path / "main.py").write_text(SCRIPT.format(remove=LACKING[system], options=OPTIONS))
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert ("has no locks" in done.stderr) == (system == "Windows")
    rows = [59, 0, 31, 31]
    assert (
        json.loads(done.stdout)
        == [[X[rows].tolist(), [WORDS[row] for row in rows], X[17].tolist(), X[:, 0].tolist()]] * 2
    )
    for name in ("out", "out.zarr"):
        convert(tmp_path / "raw", tmp_path / "here" / name, jobs=1, **OPTIONS)
        assert published(tmp_path / name) == published(tmp_path / "here" / name)


def test_a_file_system_without_links_or_folder_syncs(tmp_path, out, monkeypatch):
    def link(*paths):
        raise PermissionError(errno.EPERM, "no hard links here")

    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "folders cannot be synced here")

    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(os, "fsync", fsync)
    source = write(tmp_path / "a.h5", {"x": X})
    convert(source, out, jobs=1)
    assert convert(source, out, fields="renamed=x", jobs=1).shards_written == 0
    np.testing.assert_array_equal(ShardDataset(out).column("renamed"), X)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/", {"cpu.max": "nonsense"}, 8),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "400000 100000"}, 2),
        ("0::/pod/job", {"pod/other/cpu.max": "100000 100000"}, 8),
        ("0::/seen/from/the/host", {"cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "150000", "cpu/job/cpu.cfs_period_us": "50000"}, 3),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cpu_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(("cpus", "expected"), [(6, 6), (None, 1)])
def test_cpus_without_affinity(tmp_path, monkeypatch, cpus, expected):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected
