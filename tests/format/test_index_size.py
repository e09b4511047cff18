"""The index of a Zarr shard is in proportion to the data."""

import numpy as np
import pytest
import zarr
from support import published, write

from h5convert import ShardDataset, convert

X = np.random.default_rng(0).integers(0, 256, (80, 32, 32), "u1")
TILES = {"chunk_shape": "x=4,4"}


@pytest.mark.parametrize(
    "options",
    [
        TILES,
        TILES | {"shuffle": True},
        TILES | {"transform": "copy:copy"},
        {"shard_size": "8GiB"},
        {"chunk_size": 1024},
    ],
    ids=repr,
)
@pytest.mark.slow
def test_a_small_output_has_a_small_index(tmp_path, options):
    out = tmp_path / "out.zarr"
    convert(write(tmp_path / "a.h5", {"x": X}), out, **options)
    assert sum(map(len, published(out).values())) < 5 * X.nbytes
    order = ShardDataset(out, "_source_index").column("_source_index")
    np.testing.assert_array_equal(ShardDataset(out).column("x"), X[order])
    np.testing.assert_array_equal(zarr.open_group(out, mode="r")["x"], X[order])


@pytest.mark.slow
def test_tiles_grow_from_one_shard_to_several_and_then_keep_the_full_ones(tmp_path):
    out = tmp_path / "out.zarr"
    for number, (start, stop, reused) in enumerate([(0, 10, 0), (10, 70, 0), (70, 80, 2)]):
        write(tmp_path / "raw" / f"{number}.h5", {"x": X[start:stop]})
        assert convert(tmp_path / "raw", out, shard_size="32KiB", **TILES).shards_reused == reused
        np.testing.assert_array_equal(zarr.open_group(out, mode="r")["x"], X[:stop])
