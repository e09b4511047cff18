"""Outputs of the first release open, whole. Those in outputs/1 were written by it: never regenerate them."""

import shutil

import h5py
import numpy as np
import pytest
from support import REPOSITORY, cli_json

from h5convert import ShardDataset, convert

OUTPUTS = sorted((REPOSITORY / "tests/outputs/1").glob("*/manifest.json"))
LENGTHS = [3, 2, 4, 1]  # of the episodes, two in each file
OPTIONS = {
    "root": "episode_*",
    "fields": ["obs/image", "label", "points", "spikes", "caption", "raw=caption:bytes", "task=@task"],
    "keep": ["/classes", "offset"],
    "ragged": True,
    "stats": ["label"],
    "shard_size": 64,
    "chunk_size": 24,
}


def sample(row, episode):
    return {
        "obs/image": np.arange(6, dtype="u2").reshape(2, 3) + 1000 * row,
        "label": np.int8(row % 2),
        "points": np.full((episode + 1, 2), row / 4, "f4"),
        "spikes": np.arange(row % 3, dtype="i4") - row,
        "caption": "é" * row,
        "raw": "é".encode() * row,
        "task": np.int64(10 + episode),
    }


def write_sources(folder):
    """What the outputs were converted from, with OPTIONS."""
    folder.mkdir()
    for episode, length in enumerate(LENGTHS):
        rows = [sample(sum(LENGTHS[:episode]) + row, episode) for row in range(length)]
        with h5py.File(folder / f"{episode // 2}.h5", "a") as file:
            file.attrs["rate"] = 30
            file.require_dataset("classes", (2,), "S3")[:] = [b"cat", b"dog"]
            group = file.create_group(f"episode_{episode}")
            group.attrs["task"], group["offset"] = rows[0]["task"], np.arange(episode + 1.0)
            for name in ("obs/image", "points", "caption"):
                group[name] = [row[name] for row in rows]
            group.create_dataset(
                "label", data=[row["label"] for row in rows], dtype=h5py.enum_dtype({"A": 0, "B": 1}, "i1")
            )
            spikes = group.create_dataset("spikes", (length,), h5py.vlen_dtype("i4"))
            for at, row in enumerate(rows):
                spikes[at] = row["spikes"]


@pytest.fixture(params=OUTPUTS, ids=lambda path: "-".join(path.parts[-3:-1]))
def old(request):
    return request.param.parent


def test_each_format_and_codec_is_there():
    assert [path.parent.name for path in OUTPUTS] == ["blosc-lz4", "none", "npy", "zstd"]


def assert_whole(out):
    ds = ShardDataset(out)
    episodes = np.repeat(range(4), LENGTHS).tolist()
    assert len(ds) == len(episodes)
    for row, episode in enumerate(episodes):
        assert list(ds[row]) == list(sample(row, episode))
        for name, value in sample(row, episode).items():
            np.testing.assert_array_equal(ds[row][name], value, strict=True)
    assert [(each.file, each.path, each.stop - each.start, each.attrs) for each in ds.segments] == [
        (f"{n // 2}.h5", f"/episode_{n}", LENGTHS[n], {"task": 10 + n}) for n in range(4)
    ]
    assert [each.arrays["offset"][:].tolist() for each in ds.segments] == [list(range(n + 1)) for n in range(4)]
    assert ds.arrays["classes"][:].tolist() == ["cat", "dog"]
    assert (ds.attrs, ds.enums, ds.stats["label"]["mean"]) == ({"rate": 30}, {"label": {"A": 0, "B": 1}}, 0.5)


def test_it_reads_whole_and_verifies(old):
    assert_whole(old)
    assert cli_json("verify", old)["ok"]


def test_it_can_be_converted_over(old, tmp_path):
    write_sources(tmp_path / "raw")
    out = shutil.copytree(old, tmp_path / "out")
    convert(tmp_path / "raw", out, **OPTIONS | {"keep": [*OPTIONS["keep"], "@*"]})
    assert_whole(out)
    assert not list(out.rglob("zarr.json"))
