"""Outputs that release 0.1 writes here and now, from its code in the repository's history."""

import io
import json
import os
import subprocess
import sys
import tarfile
import warnings

import h5py
import numpy as np
import pytest
from support import REPOSITORY, published, write

from h5convert import ShardDataset, convert

RELEASE = "aa518d7"
IMAGES = np.arange(100, dtype="u1")[:, None, None, None] * np.ones((3, 64, 64), "u1")
CASES = {
    "plain": {"sources": "raw", "shard_size": 400},
    "zarr": {"sources": "raw", "shard_size": 400, "format": "zarr", "fingerprint": "content", "stats": "x:0"},
    "growing": {"sources": "growing", "shard_size": 400},
    "statistics": {"sources": "images.h5", "stats": "x"},
    "user_block": {"sources": "user_block.h5"},
    "categories": {"sources": "cells", "fields": ["obs/kind/codes"]},
    "links": {"sources": "linked/main.h5"},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "h5convert"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "code", filter="data")

    for name in ("raw/0.h5", "raw/1.h5", "growing/0.h5"):
        write(folder / name, {"x": np.arange(100.0).reshape(20, 5), "word": ["é" * n for n in range(20)], "k": [1, 2]})
    for name, kinds in {"a": [b"B", b"T"], "b": [b"T", b"NK"]}.items():
        path = write(folder / f"cells/{name}.h5", {"obs/kind/codes": np.int8([0, 1]), "obs/kind/categories": kinds})
        with h5py.File(path, "r+") as file:
            file["obs/kind"].attrs["encoding-type"] = "categorical"
    write(folder / "images.h5", {"x": IMAGES})
    with h5py.File(folder / "user_block.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", data=np.arange(40), chunks=(4,))
    write(folder / "store/parts/a.h5", {"x": [1, 2, 3]})  # the file that HDF5 opens
    write(folder / "parts/a.h5", {"x": [7, 8, 9]})  # the one that `linked/..` seems to lead to
    with h5py.File(write(folder / "store/linked/main.h5", {}), "r+") as file:
        file["x"] = h5py.ExternalLink("../parts/a.h5", "x")
    (folder / "linked").symlink_to("store/linked")

    script = f"from h5convert import convert\nfor name, case in {CASES}.items(): convert(out=name + '.out', **case)"
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=os.environ | {"PYTHONPATH": "code"}, check=True)
    return folder


@pytest.fixture
def rerun(released, monkeypatch):
    monkeypatch.chdir(released)
    return lambda name, **more: convert(out=f"{name}.out", **CASES[name] | more)


def inodes(out):
    return {path: path.stat().st_ino for path in out.rglob("*.npy")}


@pytest.mark.parametrize("name", ["plain", "zarr"])
def test_it_is_current_and_has_the_bytes_of_today(rerun, released, name):
    assert rerun(name).up_to_date
    assert convert(out=f"{name}.out").up_to_date
    convert(out=f"{name}.today", **CASES[name])
    assert published(f"{name}.out") == published(f"{name}.today")


def test_its_shards_keep_their_keys(rerun, released):
    write("growing/1.h5", {"x": np.zeros((20, 5)), "word": ["a"] * 20, "k": [1, 2]})
    before = json.loads((released / "growing.out/.h5convert/build.json").read_text())["shards"]
    rerun("growing")
    after = json.loads((released / "growing.out/.h5convert/build.json").read_text())["shards"]
    whole = {key for key, (_, names) in before.items() if names["values"].startswith(("x/", "_arrays/k/"))}
    assert len(whole) == 3
    assert whole <= after.keys()


def test_false_statistics_are_mended_without_rewriting_a_shard(rerun, released):
    out = released / "statistics.out"
    assert json.loads((out / "manifest.json").read_text())["stats"]["x"]["count"] != IMAGES.size
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert ShardDataset(out).stats["x"]["mean"] == pytest.approx(49.5)
    before = inodes(out)
    assert "statistics" in rerun("statistics", check=True).reasons[0]
    assert rerun("statistics").shards_written == 0
    stored = json.loads((out / "manifest.json").read_text())["stats"]["x"]
    assert (stored["count"], stored["mean"]) == (IMAGES.size, pytest.approx(49.5))
    assert inodes(out) == before
    assert rerun("statistics").up_to_date


def test_a_source_with_a_user_block_is_read_again(rerun, released):
    before = inodes(released / "user_block.out")
    assert "user block" in rerun("user_block", check=True).reasons[0]
    assert rerun("user_block", dry_run=True).shards_to_write == 1
    assert rerun("user_block").shards_written == 0  # it comes out the same
    assert inodes(released / "user_block.out") == before
    assert rerun("user_block").up_to_date


def test_values_from_the_wrong_file_are_replaced(rerun):
    assert ShardDataset("links.out").column("x").tolist() == [7, 8, 9]
    assert not rerun("links").up_to_date
    assert ShardDataset("links.out").column("x").tolist() == [1, 2, 3]
    assert rerun("links").up_to_date


def test_categories_that_were_joined_get_one_numbering(rerun):
    assert ShardDataset("categories.out").column("obs/kind/codes").tolist() == [0, 1, 0, 1]
    rerun("categories")
    assert ShardDataset("categories.out").column("obs/kind/codes").tolist() == [0, 1, 1, 2]
