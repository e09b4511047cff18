"""`h5convert bench` measures every loader, and ends with a line that runs. No test depends on a speed."""

import json
import os
import shutil
import time

import h5py
import numpy as np
import pytest
from support import invoke, write
from torch.utils.data import DataLoader

from h5convert import ShardDataset, ShardLoader, ShardSampler, convert
from h5convert.commands import bench
from h5convert.commands.bench.baseline import H5Dataset
from h5convert.commands.bench.results import Result, conclude

Y = np.arange(40)


@pytest.fixture
def shards(tmp_path):
    convert([write(tmp_path / "a.h5", {"x": np.ones((40, 1024), ">f4"), "y": Y}, compression="gzip")], tmp_path / "out")
    return tmp_path / "out"


def run(out, *options, code=0):
    return invoke("bench", out, "--seconds", "0.05", *options, code=code)


def measured(out, *options):
    return json.loads(run(out, "--json", *options).stdout)


def loaders(found):
    assert [each["error"] for each in found["results"] if not each["samples_per_second"] > 0] == []
    return [(each["loader"], each["workers"]) for each in found["results"]]


def test_every_loader_is_measured_also_on_text_and_ragged_data(tmp_path, out):
    for n in range(2):
        datasets = {"x": np.ones((9, 3 + n), ">f4"), "text": np.array(["é"] * 9, h5py.string_dtype()), "label": n}
        write(tmp_path / f"raw/{n}.h5", datasets)
    convert([tmp_path / "raw"], out, fields=["x", "text", "label"], ragged=True)
    found = measured(out, "--workers", "0", "--workers", "1", "--batch-size", "4")
    assert loaders(found) == [
        *((f"{data} + DataLoader", workers) for data in ("h5py", "shards") for workers in (0, 1)),
        ("ShardLoader", 0),
        ("ShardLoader", 1),
    ]
    advice = " ".join(found["advice"])
    assert all(option in advice for option in ("workers=", 'output="numpy"', "pad_collate", "Bucketed('x')"))
    assert ('shuffle="block"' in advice) == (out.suffix == ".zarr")
    assert found["batch_size"] == 4
    assert found["speedup"] > 0
    assert found["cache"] in ("warm", "cold", "partly warm", "unknown")


def test_the_last_line_is_a_loader_to_paste(shards):
    text = run(shards, "--workers", "0").stdout
    assert all(word in text for word in ("samples/s", "memory", "cache", "h5py"))
    names = {"ShardDataset": ShardDataset, "ShardLoader": ShardLoader, "DataLoader": DataLoader}
    exec(text.splitlines()[-1], names)
    assert sorted(y for batch in names["loader"] for y in batch["y"].tolist()) == list(Y)


@pytest.mark.parametrize("shuffle", [True, "stream"])
@pytest.mark.parametrize("fastest", ["ShardLoader", "shards + DataLoader"])
def test_every_line_that_it_can_advise_runs(shards, fastest, shuffle):
    line = conclude([Result(fastest, 1, 5.0, None, "warm", None)], str(shards), 8, shuffle)["loader"]
    names = {kind.__name__: kind for kind in (ShardDataset, ShardLoader, ShardSampler, DataLoader)}
    exec(line, names)
    assert "workers=1" in line
    assert sorted(y for batch in names["loader"] for y in batch["y"].tolist()) == list(Y)


def test_the_baseline_reads_the_same_samples(tmp_path):
    for n in range(2):
        write(tmp_path / f"raw/{n}.h5", {"x": np.arange(24.0).reshape(2, 4, 3) + 100 * n})
    convert([tmp_path / "raw"], tmp_path / "out", fields=["x[:, 1:, ::-1]:int16"], segments="axis")
    ds = ShardDataset(tmp_path / "out")
    baseline = bench._baseline(ds, [])
    assert [set(baseline[row]["x"].flat) for row in range(len(baseline))] == list(map(set, ds.column("x")))


def test_it_says_so_when_conversion_did_not_help(shards, monkeypatch, limits):
    monkeypatch.setattr(H5Dataset, "__getitem__", lambda self, index: {"y": np.int64(index)})
    limits(maps=0)
    clock, preadv, reads = time.perf_counter, os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or preadv(*arguments))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * len(reads))  # each read of a shard is slow
    assert "did not help" in run(shards, "--workers", "0", "--batch-size", "40").stdout


def test_without_the_sources_it_measures_the_shards_alone(shards):
    (shards.parent / "a.h5").unlink()
    found = measured(shards, "--workers", "0")
    assert loaders(found) == [("shards + DataLoader", 0), ("ShardLoader", 0)]
    assert found["speedup"] is None
    assert "a.h5" in found["warnings"][0]


def test_it_warns_of_too_little_shared_memory(shards, monkeypatch):
    usage = shutil.disk_usage(shards)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    done = run(shards, "--workers", "2", "--json")
    assert "warning: /dev/shm" in done.stderr
    assert [each for each in loaders(json.loads(done.stdout)) if each[1]] == [("ShardLoader", 2)]


def test_in_a_bucket_it_measures_and_advises_the_stream_order(shards, bucket):
    convert([shards.parent / "a.h5"], f"{bucket}/out")
    found = measured(f"{bucket}/out", "--workers", "0")
    assert loaders(found)[-2:] == [("shards + DataLoader", 0), ("ShardLoader", 0)]
    assert "'stream'" in found["loader"]
    assert f"{bucket}/out" in found["loader"]


def test_shards_of_a_transform_are_not_compared_with_their_sources(shards):
    convert([shards.parent / "a.h5"], shards.parent / "small", transform=first_values, jobs=1)
    found = measured(shards.parent / "small", "--workers", "0")
    assert found["speedup"] is None
    assert "transform" in found["warnings"][0]


def first_values(sample):
    return {"x": sample["x"][:2]}


def test_refusals(shards):
    assert "--batch-size" in run(shards, "--batch-size", "0", code=2).stderr
    assert "manifest.json" in run(shards.parent, code=2).stderr


def test_it_says_how_long_it_takes_and_reads_few_samples_from_slow_sources(tmp_path, monkeypatch):
    """Each read by h5py is slowed to 5 ms. One batch of 1,024 for each step of a measurement would be 3,072 reads."""
    reads, read = [], h5py.Dataset.__getitem__

    def slowly(*arguments, **options):
        reads.append(time.sleep(0.005))
        return read(*arguments, **options)

    convert(write(tmp_path / "slow.h5", {"x": np.ones((4000, 8))}), tmp_path / "slow")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", slowly)
    done = invoke("bench", tmp_path / "slow", "--seconds", "1", "--workers", "0")
    assert "3 loaders, for about 1 s in all" in done.stderr
    assert 0 < len(reads) < 200
