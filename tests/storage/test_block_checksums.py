"""Each block that the cache fetches is checked before any of it is served."""

import gc
import os
import re
import shutil
import warnings

import numpy as np
import pytest
from support import invoke, published, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, ShardLoader, convert

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).integers(0, 256, (1900, 5000), np.uint8)  # over 8 MiB; rows straddle blocks
CHECKSUMS = "_segments/checksums"
OUTPUTS = {  # how each is converted, and the size of its cache
    "a large shard": ({}, "1GB"),
    "a large Zarr shard": ({"format": "zarr", "codec": "none"}, "1GB"),
    "a small cache": ({"shard_size": "2MB"}, X.nbytes // 4),
    "compressed, with a small cache": ({"format": "zarr", "shard_size": "2MB"}, X.nbytes // 4),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checksums")
    source = write(folder / "a.h5", {"x": X})
    for name, (options, _) in OUTPUTS.items():
        convert(source, folder / name, **options)
    return folder


@pytest.fixture(params=["folder", "bucket"])
def publish(request):
    """Gives the location at which a folder is read."""
    if request.param == "folder":
        return lambda folder: folder
    s3, bucket = map(request.getfixturevalue, ["s3", "bucket"])
    return lambda folder: s3.upload(folder, bucket)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes(data)


def largest(paths):
    return max(sorted(path for path in paths if path.is_file()), key=lambda path: path.stat().st_size)


def read_all(location, name, cache):
    """Each batch is compared as it comes, so an error after a wrong one is too late."""
    ds = ShardDataset(location, cache=cache, cache_size=OUTPUTS[name][1])
    for start in range(0, len(X), 100):
        assert np.array_equal(ds.take(range(start, start + 100))["x"], X[start : start + 100]), f"rows from {start}"


def convert_small(tmp_path, out):
    """Several shards of x that are over 16 KiB, and a field that is not."""
    source = tmp_path / "small.h5"
    if not source.exists():
        write(source, {"x": X[:49], "label": np.arange(49)})
    return convert(source, out, shard_size=16 * 5000)


def test_each_shard_file_over_16_kib_has_a_file_of_checksums(tmp_path, out):
    convert_small(tmp_path, out)
    files = published(out)
    side_files = [name for name in files if name.startswith(f"{CHECKSUMS}/") and not name.endswith("zarr.json")]
    assert len(side_files) == sum(len(data) > 16 << 10 for data in files.values()) >= 3


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_byte_that_changed_in_the_stored_shard_is_never_served(outputs, tmp_path, publish, name):
    copy = shutil.copytree(outputs / name, tmp_path / "out")
    shard = largest((copy / "x").rglob("*"))
    flip(shard)
    location = publish(copy)
    for _ in range(2):  # nor is it left in the cache for the next reader
        with pytest.raises(H5ConvertError, match=re.escape(shard.relative_to(copy).as_posix())):
            read_all(location, name, tmp_path / "cache")
    flip(shard)
    read_all(publish(copy), name, tmp_path / "cache")


@pytest.mark.parametrize(
    ("name", "folder"), [*((name, "x") for name in OUTPUTS), ("a large shard", CHECKSUMS), ("a small cache", CHECKSUMS)]
)
def test_a_byte_that_changed_on_its_way_is_fetched_again(outputs, tmp_path, s3, bucket, proxy, name, folder):
    s3.upload(outputs / name, bucket)
    waiting = proxy.fail_next("flip", method="GET", containing=f"{bucket.removeprefix('s3:/')}/{folder}/")
    read_all(bucket, name, tmp_path)
    assert not waiting


@pytest.mark.parametrize("name", ["a large shard", "compressed, with a small cache"])
def test_an_output_without_the_checksums_is_read(outputs, tmp_path, publish, name):
    copy = shutil.copytree(outputs / name, tmp_path / "out")
    shutil.rmtree(copy / CHECKSUMS)
    read_all(publish(copy), name, tmp_path / "cache")
    assert np.array_equal(ShardDataset(copy).column("x"), X)


def test_verify_reports_a_damaged_file_of_checksums(tmp_path):
    convert_small(tmp_path, tmp_path / "out")
    side_file = largest((tmp_path / "out" / CHECKSUMS).rglob("*"))
    flip(side_file)
    done = invoke("verify", tmp_path / "out", "-j", 1, code=1)
    assert side_file.relative_to(tmp_path / "out").as_posix() in done.stdout + done.stderr


@pytest.mark.parametrize("harm", [flip, os.unlink])
def test_converting_again_restores_a_file_of_checksums(tmp_path, out, harm):
    convert_small(tmp_path, out)
    whole = published(out)
    side_file = largest(path for path in (out / CHECKSUMS).rglob("*") if path.name != "zarr.json")
    harm(side_file)
    if side_file.exists():
        os.utime(side_file, (side_file.stat().st_mtime + 1,) * 2)  # file times advance in ticks
    assert not convert_small(tmp_path, out).up_to_date
    assert published(out) == whole
    assert convert_small(tmp_path, out).up_to_date


@pytest.mark.parametrize("cache_size", ["1GB", X.nbytes // 4], ids=["fits", "a quarter"])
def test_a_cached_zarr_block_that_rots_unnoticed_is_fetched_again(outputs, tmp_path, publish, cache_size):
    location = publish(outputs / "compressed, with a small cache")

    def read():
        assert np.array_equal(
            ShardDataset(location, cache=tmp_path, cache_size=cache_size).take(range(150))["x"], X[:150]
        )
        gc.collect()

    read()
    blocks = list(tmp_path.rglob("*.block"))
    assert blocks
    for block in blocks:
        before = block.stat()
        flip(block)
        os.utime(block, ns=(before.st_atime_ns, before.st_mtime_ns))
    read()


def test_streaming_through_too_small_a_cache_names_the_size_that_it_needs(outputs, tmp_path, publish):
    location = publish(outputs / "a small cache")

    def first_batch(cache_size):
        ds = ShardDataset(location, cache=tmp_path, cache_size=cache_size)
        return next(iter(ShardLoader(ds, 16, shuffle="stream", output="numpy")))

    with pytest.warns(H5ConvertWarning, match=r"(?s)(?=.*cache_size).*\d ?[kKMG]i?B"):
        first_batch(X.nbytes // 15)
    with warnings.catch_warnings():
        warnings.simplefilter("error", H5ConvertWarning)
        first_batch(X.nbytes // 4)
