"""Tiled fields equal their sources, for our reader and for Zarr's own, and a box costs only its tiles."""

import functools
import json
import os
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import xarray
import zarr
from support import cli, cli_json, published, write

from h5convert import (
    H5ConvertError,
    H5ConvertWarning,
    Patches,
    ShardDataset,
    ShardLoader,
    Windows,
    convert,
    pad_collate,
)

pytestmark = pytest.mark.filterwarnings("ignore:the indexes of the Zarr shards")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def problems(out):
    return cli_json("verify", out, "--source", "--jobs", 1)["problems"]


@pytest.mark.parametrize("seed", range(8))
def test_any_box_equals_the_source(tmp_path, out, tuning, seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    is_ragged = seed % 2
    dtype = rng.choice(["u1", "i2", ">i4", "f2", "f8", "c8", "?"])
    shapes = rng.integers(1, 12, (5, rank))
    shapes[:, (rng.random(rank) < 0.4) | (not is_ragged)] = rng.integers(1, 12)
    values = [(rng.random(shape) * 200).astype(int).astype(dtype) for shape in shapes]
    tile = rng.integers(1, 8, rng.integers(1, rank + 1)).tolist()
    if is_ragged:
        source = write(tmp_path / "a.h5", {f"{at}/x": each for at, each in enumerate(values)}, compression="gzip")
        options = {"root": "*", "sample": "segment", "ragged": True}
    else:
        axis = int(rng.integers(rank + 1))
        source, options = write(tmp_path / "a.h5", {"x": np.stack(values, axis)}), {"axis": axis}
    options |= {
        "codec": rng.choice([None, "zstd", "none"]),
        "shuffle": seed % 3 == 0,
        "stats": None if dtype == "c8" else "x",
    }
    convert(source, out, chunk_shape={"x": tile}, shard_size=int(rng.integers(50, 5000)), jobs=1, **options)

    dataset = ShardDataset(out, ["x", "_source_index"])
    for sample in dataset:
        np.testing.assert_array_equal(sample["x"], values[sample["_source_index"]])
    box = [int(rng.integers(1, size + 1)) for size in shapes.min(0)[rng.integers(rank) :]]
    patches = Patches(dataset, box, "x")
    batch = patches.take(rng.integers(len(patches), size=20))
    for patch, at, corner in zip(batch["x"], batch["_source_index"], batch["_corner"], strict=True):
        np.testing.assert_array_equal(patch, values[at][(..., *map(slice, corner, corner + box))])
    if options["stats"]:
        assert dataset.stats["x"]["mean"] == pytest.approx(np.concatenate(values, axis=None).astype(float).mean())
    if dataset.fields["x"].shape == values[0].shape:
        np.testing.assert_array_equal(zarr.open_array(out / "x")[:], np.stack(values)[dataset.column("_source_index")])
    assert not problems(out)


@pytest.fixture
def volumes(tmp_path, out):
    values = np.random.default_rng(0).integers(1000, size=(5, 2, 20, 30, 17), dtype="i2")
    source = write(tmp_path / "a.h5", {"x": values, "label": np.arange(5)})
    cli("convert", source, "-o", out, "--chunk-shape", "x=8,8,8", "--shard-size", "100k", "--stats", "x:0")
    return values


@pytest.mark.slow
def test_other_libraries_read_dense_tiles(out, volumes):
    assert zarr.open_array(out / "x").chunks == (1, 2, 8, 8, 8)
    np.testing.assert_array_equal(xarray.open_zarr(out)["x"], volumes)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(out / "x")}}
    code = (
        f"import tensorstore, sys; sys.stdout.buffer.write(tensorstore.open({spec}).result().read().result().tobytes())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == volumes.tobytes()
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["features"] == ["tiles"]
    assert [column["encoding"]["codec"] for column in manifest["fields"].values()] == ["zstd:1", "blosc-lz4:5"]
    np.testing.assert_allclose(ShardDataset(out).stats["x"]["std"], volumes.std((0, 2, 3, 4)))
    assert convert(out=out).up_to_date


def test_only_the_tiles_that_a_box_touches_are_read(tmp_path, out, monkeypatch, limits):
    volumes = np.random.default_rng(0).integers(1000, size=(5, 2, 20, 30, 17), dtype="i2")
    convert(write(tmp_path / "a.h5", {"x": volumes}), out, chunk_shape="x=8,8,8", codec="none")
    tile_bytes = volumes[0, :, :8, :8, :8].nbytes
    limits(maps=0, gap_bytes=0)
    dataset = ShardDataset(out)
    Patches(dataset, (1, 1, 1))[-1]  # reads the shard's index
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(preadv(*given)) or sizes[-1])
    np.testing.assert_array_equal(Patches(dataset, (8, 8, 8))[1]["x"], volumes[0, :, :8, :8, 1:9])
    assert sum(sizes) // tile_bytes == 2
    np.testing.assert_array_equal(Patches(Windows(dataset, 3), (8, 8, 8))[0]["x"], volumes[:3, :, :8, :8, :8])
    assert sum(sizes) // tile_bytes == 5  # a tile that has no codec is not kept


def test_verify_finds_a_changed_voxel(tmp_path, out, volumes):
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"][3, 1, 19, 29, 16] += 1
    assert "x: row 3 differs" in cli_json("verify", out, "--source", code=1)["problems"][0]


def test_ragged_tiles_are_padded_and_may_be_empty(tmp_path, out):
    values = [np.arange(1, 1 + height * 5).reshape(height, 5) for height in (7, 0, 3)]
    source = write(tmp_path / "a.h5", {f"{at}/x": each for at, each in enumerate(values)})
    convert(source, out, root="*", sample="segment", ragged=True, chunk_shape="x=2x2")
    (batch,) = ShardLoader(
        ShardDataset(out), 3, shuffle=False, collate_fn=functools.partial(pad_collate, value=-1), output="numpy"
    )
    np.testing.assert_array_equal(
        batch["x"], [np.pad(each, [(0, 7 - len(each)), (0, 0)], constant_values=-1) for each in values]
    )


def test_whole_episodes_and_crops_are_cut_into_tiles(tmp_path, out, tuning):
    values = np.random.default_rng(0).random((40, 9, 3, 11))
    source = write(tmp_path / "a.h5", {"x": values, "n": [25, 15]})
    convert(
        source,
        out,
        fields="x[:, ::-2, 1, None]:float32",
        segments="lengths:n",
        sample="segment",
        ragged=True,
        chunk_shape="x=4,2,1,4",
        jobs=1,
    )
    for stored, rows in zip(ShardDataset(out).column("x"), np.split(values, [25]), strict=True):
        np.testing.assert_array_equal(stored, rows[:, ::-2, 1, None].astype("f4"))


@pytest.mark.slow
def test_a_sample_larger_than_memory(tmp_path, out):
    values = np.random.default_rng(0).integers(200, size=(100, 700, 700), dtype="u1")
    source = write(tmp_path / "a.h5", {"x": values})
    options = {"sample": "segment", "chunk_shape": "x=32,32,32", "jobs": 1}
    convert(source, tmp_path / "roomy.zarr", **options)
    tracemalloc.start()
    report = convert(source, out, memory="32MiB", **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 << 20 < values.nbytes and not report.warnings
    assert published(out) == published(tmp_path / "roomy.zarr")
    np.testing.assert_array_equal(ShardDataset(out)[0]["x"], values)


def test_patches_stream_from_a_bucket(s3, bucket, tmp_path, out, volumes):
    patches = Patches(ShardDataset(s3.upload(out, f"{bucket}/out"), cache=tmp_path), (9, 9, 9), "x")
    for batch in ShardLoader(patches, 4, epoch_size=12):
        for patch, at, corner in zip(batch["x"], batch["label"], batch["_corner"].numpy(), strict=True):
            np.testing.assert_array_equal(patch, volumes[at][(..., *map(slice, corner, corner + 9))])


@pytest.mark.parametrize("second", [(40, 40), (41, 40)])
def test_patches_on_untiled_zarr_name_the_option(tmp_path, out, second):
    source = write(tmp_path / "a.h5", {"a/x": np.zeros((40, 40)), "b/x": np.zeros(second)})
    convert(source, out, root="*", sample="segment", ragged=True)
    with pytest.warns(H5ConvertWarning, match="--chunk-shape x=4,4"):
        Patches(ShardDataset(out), (8, 8))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"chunk_shape": "4,4"}, "takes a field"),
        ({"chunk_shape": "x=4,0"}, "from 1 on"),
        ({"chunk_shape": "y=4"}, "no such field"),
        ({"chunk_shape": "x=4,4,4"}, "--sample segment"),
        ({"chunk_shape": "name=4"}, "only arrays of numbers"),
        ({"chunk_shape": "x=4,4", "format": "npy"}, "--format zarr"),
    ],
)
def test_tiles_that_cannot_be_are_refused(tmp_path, out, options, message):
    with pytest.raises(H5ConvertError, match=message):
        convert(write(tmp_path / "a.h5", {"x": np.zeros((2, 8, 8)), "name": ["a", "b"]}), out, **options)


def test_a_config_file_may_have_tables_by_field(tmp_path, out):
    write(tmp_path / "a.h5", {"x": np.zeros((2, 8, 8)), "y": np.zeros((2, 8, 8), "u1")})
    config = 'sources = "a.h5"\nout = "out.zarr"\ncodec = { y = "png", x = "zstd:3" }\nchunk-shape = { x = [4, 4] }\n'
    (tmp_path / "job.toml").write_text(config)
    fields = convert(config=tmp_path / "job.toml").fields
    assert (fields["x"]["tile"], fields["y"]["image"]) == ([4, 4], "png")
