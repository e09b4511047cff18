"""Where memory maps are unavailable, scarce or unsafe, the reader gives the same values or an error."""

import errno
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.storage import maps

X = np.arange(4000).reshape(40, 100)
WORDS = [f"word {row}" * row for row in range(40)]
ROWS = [39, 0, 17, 17, 25]


def build(out, values=X):
    source = write(out.parent / "a.h5", {"x": values, "word": WORDS})
    convert(source, out, shard_size=8000, chunk_size=800, codec="none", jobs=1)


@pytest.fixture
def built(out, limits):
    """An uncompressed output, whose files the reader looks at before every batch."""
    limits(map_check_seconds=0)
    build(out)
    return out


def assert_right(dataset):
    batch = dataset.take(ROWS)
    np.testing.assert_array_equal(batch["x"], X[ROWS])
    assert batch["word"] == [WORDS[row] for row in ROWS]
    np.testing.assert_array_equal(dataset[31]["x"], X[31])


@pytest.mark.parametrize("successes", range(6))
def test_files_that_cannot_be_mapped_are_read(built, monkeypatch, successes):
    libc, calls = maps._libc(), []

    def mmap(address, size, protection, flags, fd, offset):
        """The kernel refuses a map of /dev/null with ENODEV, as it does on a FUSE mount with direct_io."""
        calls.append(fd)
        with open(os.devnull) as unmappable:
            return libc.mmap(
                address, size, protection, flags, fd if len(calls) <= successes else unmappable.fileno(), 0
            )

    monkeypatch.setattr(maps, "_libc", lambda: libc._replace(mmap=mmap))
    dataset = ShardDataset(built)
    assert_right(dataset)
    assert_right(dataset)
    assert len(calls) > successes


def test_maps_are_counted_and_given_back(built, monkeypatch, limits):
    def mapped_files():
        with open("/proc/self/maps") as lines:
            return sum(str(built) in line for line in lines)

    monkeypatch.setattr(maps, "_reserved_maps", {})
    limits(maps=6)
    for _ in range(2):
        first, second = ShardDataset(built, "x"), ShardDataset(built, "x")
        for dataset in (first, second):
            np.testing.assert_array_equal(dataset.take(slice(None))["x"], X)
        assert mapped_files() == 4
        del first, second, dataset
        gc.collect()
        assert mapped_files() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_addresses_are_reserved_under_a_limit(tmp_path):
    images = np.arange(3, dtype="u1").repeat(299 * 299 * 3).reshape(3, 299, 299, 3)
    convert(write(tmp_path / "a.h5", {"x": images}), tmp_path / "out", shard_size="300K", jobs=1)
    script = """
import resource, sys
import numpy as np
from h5convert import ShardDataset

def addresses():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

before = addresses()
resource.setrlimit(resource.RLIMIT_AS, (before + (4 << 30),) * 2)
dataset = ShardDataset(sys.argv[1])
assert dataset.take([2, 0, 1])["x"].mean(axis=(1, 2, 3)).tolist() == [2, 0, 1]
assert addresses() - before < 50 << 20
np.empty(3 << 30, "u1")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=True, timeout=100)


def stale(real, is_stale):
    def call(target, *arguments, **options):
        if is_stale(target):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(target, *arguments, **options)

    return call


def test_a_mapped_file_that_has_gone_stale_is_an_error(built, monkeypatch):
    dataset = ShardDataset(built)
    assert_right(dataset)
    monkeypatch.setattr(os, "stat", stale(os.stat, lambda path: f"{built}/x/" in str(path)))
    with pytest.raises(H5ConvertError, match=f"{built}/x/.*Stale.*open it again"):
        dataset.take(ROWS)


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_an_open_file_that_has_gone_stale_is_an_error(tmp_path, monkeypatch, limits, codec):
    limits(maps=0)
    convert(write(tmp_path / "a.h5", {"x": X}), tmp_path / "out.zarr", codec=codec, chunk_size=800, jobs=1)
    dataset = ShardDataset(tmp_path / "out.zarr")
    dataset.take([0])
    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, stale(getattr(os, name), lambda fd: True))
    for read in (lambda: dataset.take(ROWS), lambda: dataset[20], lambda: dataset.column("x")):
        with pytest.raises(H5ConvertError, match=r"x/c/0/0.*Stale"):
            read()


def test_on_a_shared_file_system_the_map_of_a_replaced_file_is_not_touched(built, monkeypatch):
    monkeypatch.setattr(maps, "keeps_deleted_files", lambda device: False)
    dataset = ShardDataset(built)
    assert_right(dataset)
    convert(built.parent / "a.h5", built, shard_size=8000, chunk_size=800, codec="none", jobs=1, force=True)
    assert_right(dataset)
    build(built, -X)
    for _ in range(2):
        with pytest.raises(H5ConvertError, match="updated"):
            dataset.take(ROWS)


@pytest.mark.parametrize(("kind", "keeps"), [("ext4", True), ("overlay", True), ("nfs4", False), ("fuse.s3fs", False)])
def test_shared_file_systems_are_known_by_their_type(monkeypatch, kind, keeps):
    mounts = f"21 1 8:1 / / rw - xfs /dev/sda1 rw\n36 21 0:52 / /data rw shared:1 - {kind} host:/export rw\n"
    monkeypatch.setattr(maps.Path, "read_text", lambda path, errors: mounts)
    assert maps.keeps_deleted_files.__wrapped__(os.makedev(0, 52)) is keeps
