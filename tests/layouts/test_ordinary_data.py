"""Data as people really write it: what is ordinary converts in silence, and a remedy loses nothing."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import write

from h5convert import H5ConvertError, Patches, ShardDataset, Windows, convert

RNG = np.random.default_rng(0)


def made_ahead(path, written, **options):
    """400 rows, of which some are written. Returns those."""
    arrays = {"image": RNG.integers(1, 255, (written, 3, 16, 16), "u1"), "label": RNG.integers(0, 9, written)}
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, (400, *values.shape[1:]), values.dtype, **options)[:written] = values
    return arrays


@pytest.mark.parametrize("options", [{}, {"chunks": True}], ids=["contiguous", "chunked"])
def test_episodes_that_were_made_ahead_keep_every_written_row(tmp_path, options):
    episodes = [made_ahead(tmp_path / f"raw/{n}.h5", rows, **options) for n, rows in enumerate([400, 120, 250])]
    with pytest.raises(H5ConvertError, match=r"1\.h5.*280 samples.*--skip-incomplete.*would cut every segment"):
        convert(tmp_path / "raw", tmp_path / "out")
    report = convert(tmp_path / "raw", tmp_path / "out", skip_incomplete=True)
    assert len([each for each in report.warnings if "they are left out" in each]) == 2
    for name in ("image", "label"):
        expected = np.concatenate([episode[name] for episode in episodes])
        np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column(name), expected)


def test_the_slices_of_a_scan_may_end_in_background(tmp_path):
    z, y, x = np.ogrid[-40:80, -32:32, -32:32]
    ball = (z**2 + y**2 + x**2 < 30**2).astype("f4")
    assert convert(write(tmp_path / "a.h5", {"ball": ball}), tmp_path / "out", root="/").samples == len(ball)


def test_notes_on_each_recording_need_no_option(tmp_path):
    for n in range(3):
        path = write(tmp_path / f"raw/{n}.h5", {"x": np.ones((50 + n, 3)), "y": np.ones(50 + n)})
        with h5py.File(path, "a") as file:
            file.attrs["bad_channels"] = [n]
            file["x"].attrs["sensor_serial"] = f"AX{n}"
    assert convert(tmp_path / "raw", tmp_path / "out").warnings == []


def test_an_attribute_that_is_only_named_like_a_setting_can_be_excluded(tmp_path):
    for n in (1, 2):
        write(tmp_path / f"raw/{n}.h5", {"x": np.ones((50 + n, 3)), "y": np.ones(50 + n)}, {"pain_scale": n})
    with pytest.raises(H5ConvertError, match=r"pain_scale 1, but .* pain_scale 2.*--exclude @"):
        convert(tmp_path / "raw", tmp_path / "out")
    assert convert(tmp_path / "raw", tmp_path / "out", exclude="@pain_scale").samples == 103


def test_the_means_of_three_colours_are_no_coordinates(tmp_path):
    for name, mean in (("train", [0.491, 0.482, 0.447]), ("test", [0.494, 0.485, 0.45])):
        write(tmp_path / f"raw/{name}.h5", {"x": np.ones((40, 3, 8, 8)), "y": np.ones(40), "mean": mean})
    assert convert(tmp_path / "raw", tmp_path / "out").samples == 80


def test_stations_have_places_of_their_own(tmp_path):
    for n in range(3):
        coordinates = {"time": pd.date_range("2020", periods=9), "lat": 50.0 + n, "station_name": f"s{n}"}
        xr.Dataset({"temp": ("time", RNG.random(9))}, coordinates).to_netcdf(tmp_path / f"{n}.nc")
    assert convert(tmp_path / "*.nc", tmp_path / "out").warnings == []


def test_a_none_in_anndata_is_nothing_to_warn_of(tmp_path):
    anndata.AnnData(RNG.random((20, 50)), uns={"log1p": {"base": None}, "k": 15}).write_h5ad(tmp_path / "a.h5ad")
    assert convert(tmp_path / "a.h5ad", tmp_path / "out").warnings == []


def test_a_step_that_two_files_share_is_named(tmp_path):
    for month in (1, 2):
        times = pd.date_range(f"2020-{month}-1", f"2020-{month + 1}-1")
        xr.Dataset({"t": ("time", RNG.random(len(times)))}, {"time": times}).to_netcdf(tmp_path / f"{month}.nc")
    (warning,) = convert(tmp_path / "*.nc", tmp_path / "out").warnings
    assert "comes twice" in warning


@pytest.mark.filterwarnings("ignore:serializing objects")
@pytest.mark.parametrize("layout", ["table", "fixed"])
def test_frames_go_in_the_order_of_a_column_of_dates(tmp_path, layout):
    days = pd.date_range("2020-01-01", "2020-04-30")
    for month in range(1, 5):
        own = days[days.month == month]
        pd.DataFrame({"time": own, "load": own.day * 1.0}).to_hdf(tmp_path / f"{own[0]:%B}.h5", key="df", format=layout)
    convert(tmp_path / "*.h5", tmp_path / "out")
    ds = ShardDataset(tmp_path / "out")
    (name,) = (name for name, field in ds.fields.items() if field.dtype.kind == "M")
    np.testing.assert_array_equal(ds.column(name).ravel(), days.to_numpy())


def test_windows_end_at_a_gap_in_seconds(tmp_path):
    seconds = np.r_[0:50, 30_000:30_050] * 0.02
    with h5py.File(write(tmp_path / "a.h5", {"x": np.ones((100, 3)), "time": seconds}), "a") as file:
        file["time"].attrs["units"] = "s"
    convert(tmp_path / "a.h5", tmp_path / "out")
    windows = Windows(ShardDataset(tmp_path / "out"), 10).column("time")
    assert len(windows) == 2 * 41
    np.testing.assert_allclose(np.diff(windows), 0.02)


def test_patches_name_the_fields_that_can_be_cut_together(tmp_path):
    write(tmp_path / "a.h5", {"affine": np.ones((2, 4, 4)), "image": np.ones((2, 9, 9)), "label": np.ones((2, 9, 9))})
    convert(tmp_path / "a.h5", tmp_path / "out", root="/")
    with pytest.raises(H5ConvertError, match=r"fields=\['image', 'label'\]"):
        Patches(ShardDataset(tmp_path / "out"), (3, 3))
