"""compute_stats(quantiles=) is np.nanquantile."""

import tracemalloc

import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, Windows, convert

QUANTILES = [0, 0.001, 0.01, 0.37, 0.5, 0.99, 1]
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")


def dataset(folder, datasets, **options):
    convert(write(folder / "a.h5", datasets), folder / "out", shard_size=4000, **options)
    return ShardDataset(folder / "out")


def assert_quantiles(ds, name, values, axis=None):
    others = None if axis is None else tuple(set(range(values.ndim)) - {axis % (values.ndim - 1) + 1})
    expected = np.nanquantile(values.astype("f8"), QUANTILES, axis=others)
    np.testing.assert_allclose(ds.compute_stats(name, axis, QUANTILES)["quantiles"], expected, rtol=1e-9, strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u4", "i8", "u8", "f2", "f4", "f8", "g"])
@pytest.mark.slow
def test_any_type_on_a_heavy_tail(tmp_path, dtype, tuning):
    rng = np.random.default_rng(sum(dtype.encode()))
    values = rng.standard_cauchy((rng.integers(1, 150), 3, 2)).clip(-6000, 6000) * 10
    if np.dtype(dtype).kind == "f":
        values[rng.random(values.shape) < 0.1] = np.nan
        values[:, 1] = np.nan
    values = (
        values > 0 if dtype == "?" else (values if np.dtype(dtype).kind == "f" else values.astype("i8")).astype(dtype)
    )
    ds = dataset(tmp_path, {"x": values})
    rows = rng.integers(len(values), size=40)

    for axis in (None, 0, -1):
        assert_quantiles(ds, "x", values, axis)
    assert_quantiles(ds.select(rows=rows) + ds, "x", np.concatenate([values[rows], values]), 1)


def test_sparse_rows_count_their_zeros(tmp_path, tuning):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(60, 9)) * (rng.random((60, 9)) < 0.4)).astype("f4")
    anndata.AnnData(sparse.csr_matrix(values)).write_h5ad(tmp_path / "a.h5ad")
    convert(tmp_path / "a.h5ad", tmp_path / "out")

    for axis in (None, 0):
        assert_quantiles(ShardDataset(tmp_path / "out"), "X", values, axis)


def test_ragged_samples_and_windows(tmp_path):
    rng = np.random.default_rng(0)
    clouds = [rng.normal(size=(length, 3)) for length in (5, 0, 9, 2)]
    ds = dataset(tmp_path, {f"s{n}/x": each for n, each in enumerate(clouds)}, root="s*", sample="segment", ragged=True)
    rows = dataset(tmp_path / "rows", {"x": clouds[2]})

    assert_quantiles(ds, "x", np.concatenate(clouds))
    assert_quantiles(ds, "x", np.concatenate(clouds), -1)
    assert_quantiles(Windows(rows, 2), "x", np.stack([clouds[2][:-1], clouds[2][1:]], 1), 0)
    assert np.isnan(ds.select(rows=[]).compute_stats("x", quantiles=[0.5])["quantiles"]).all()


def test_infinities_and_the_other_keys(tmp_path):
    ds = dataset(tmp_path, {"x": [-np.inf, 1, 2, np.inf, np.inf]})

    stats = ds.compute_stats("x", quantiles=[0.1, 0.375, 1])

    assert stats.pop("quantiles") == [-np.inf, 1.5, np.inf]
    np.testing.assert_equal(stats, ds.compute_stats("x"))


@pytest.mark.slow
def test_memory_is_far_below_the_size_of_the_field(tmp_path):
    values = np.random.default_rng(0).standard_cauchy((5000, 4000)).astype("f4")
    convert(write(tmp_path / "a.h5", {"x": values}), tmp_path / "out")

    tracemalloc.start()
    (median,) = ShardDataset(tmp_path / "out").compute_stats("x", quantiles=[0.5])["quantiles"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert median == pytest.approx(np.median(values))
    assert peak < values.nbytes / 3


@pytest.mark.parametrize("quantiles", [[1, 99], [-0.1], [np.nan], [], "median"])
def test_what_is_no_quantile_is_refused(tmp_path, quantiles):
    with pytest.raises(H5ConvertError, match="from 0 to 1"):
        dataset(tmp_path, {"x": [1, 2]}).compute_stats("x", quantiles=quantiles)
