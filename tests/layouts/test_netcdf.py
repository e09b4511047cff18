"""netCDF-4 files give steps of their record dimension, and are compared with what xarray reads back."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from layout_support import accepted, as_suggested, converted, equal, inspected, refusal, run
from support import write

from h5convert import ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
GRID = ("time", "lat", "lon")


def weather(name="t", shape=(4, 3, 5), day=1, dimensions=GRID):
    values = 250 + 50 * np.random.default_rng([day, *name.encode()]).random(shape)
    sizes = dict(zip(dimensions, shape, strict=True))
    coordinates = {each: np.arange(size) * 1.5 for each, size in sizes.items()}
    coordinates["time"] = pd.date_range(f"2020-01-{day:02}", periods=sizes["time"], freq="h")
    return xr.Dataset({name: (dimensions, values, {"units": "K"})}, coordinates)


def save(dataset, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.to_netcdf(path, engine="netcdf4", **options)
    return path


@pytest.mark.parametrize("seed", range(4))
def test_decoded_steps_equal_what_xarray_reads(seed, tuning):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 6))  # of every axis, so that lengths say nothing
    dimensions = GRID if seed % 2 else ("lat", "time", "lon")
    files = []
    for day in range(1, 2 + seed % 3):
        dataset = weather(shape=(size,) * 3, day=day, dimensions=dimensions)
        dataset["t"] = dataset["t"].where(rng.random((size,) * 3) < 0.8)
        dataset["height"] = (("lat", "lon"), np.eye(size))
        dataset["members"] = (("time", "member"), rng.integers(0, 9, (size, size)))
        packing = {"scale_factor": rng.uniform(0.002, 0.01), "add_offset": rng.uniform(260, 290), "_FillValue": -32768}
        encoding = {"t": {"dtype": "i2", "zlib": bool(rng.integers(2)), **packing}}
        files.append(save(dataset, f"{day}.nc", encoding=encoding, unlimited_dims=["time"] if seed < 2 else []))

    ds, printed = converted(*files, "--shard-size", "256")

    theirs = [xr.load_dataset(file).transpose("time", ...) for file in files]
    assert set(ds.fields) == {"t", "members", "time"}
    for field in ds.fields:
        equal(ds.column(field), np.concatenate([each[field].values for each in theirs]))
    assert set(ds.arrays) == {"height", "lat", "lon"}
    assert "warning" not in printed


@pytest.mark.parametrize("shape", [(6, 6, 8), (6, 7, 8)])
def test_roles_come_from_dimensions_and_not_from_lengths(shape):
    ds, printed = converted(save(weather(shape=shape), "a.nc"))
    assert (len(ds), list(ds.fields), list(ds.arrays)) == (6, ["t", "time"], ["lat", "lon"])
    assert "warning" not in printed


def test_packing_that_differs_needs_no_option_from_inspect():
    for day, offset in {1: 260.0, 2: 295.0}.items():
        packing = {"dtype": "i2", "scale_factor": 0.002, "add_offset": offset, "_FillValue": -32768}
        save(weather(day=day), f"raw/{day}.nc", encoding={"t": packing})
    found = inspected("raw")
    assert (found["command"], found["warnings"]) == (["convert", "raw"], [])
    kelvins = np.concatenate([weather(day=day)["t"].values for day in (1, 2)])
    np.testing.assert_allclose(as_suggested(found).column("t"), kelvins, atol=0.0011)


@pytest.mark.parametrize("pattern", ["raw/{name}/{day}.nc", "raw/{day}/{name}.nc", "raw/era5_{name}_2020{day:02}.nc"])
def test_files_for_each_variable_are_paired(pattern):
    days = (2, 9, 10)
    for name in "tz":
        for day in days:
            save(weather(name, day=day), pattern.format(name=name, day=day))
    ds, _ = converted("raw")
    assert set(ds.fields) == {"t", "time", "z"}
    for name in ("t", "z"):
        equal(ds.column(name), np.concatenate([weather(name, day=day)[name].values for day in days]))
    equal(ds.column("time"), np.concatenate([weather(day=day)["time"].values for day in days]))
    assert inspected("raw")["samples"] == 12

    run("convert", "raw", "-o", "shards", "--check")
    changed = weather("z", day=9) * 0
    save(changed, pattern.format(name="z", day=9))
    equal(converted("raw")[0].column("z")[4:8], changed["z"].values)


def test_paired_files_outside_the_working_folder_leave_no_absolute_path(tmp_path, monkeypatch):
    for name in "tz":
        for day in (1, 2):
            save(weather(name, day=day), f"raw/{day}/{name}.nc")
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    equal(converted(tmp_path / "raw")[0].column("z")[4:], weather("z", day=2)["z"].values)
    assert "z=../*/z.nc::z" in inspected(tmp_path / "raw")["selection"]


def test_paired_files_are_found_again_from_another_folder(tmp_path, monkeypatch):
    for day in (1, 2):
        for name in "tz":
            save(weather(name, day=day), tmp_path / f"raw/{name}/{day}.nc")
        if day == 1:
            convert("raw", "shards")
    monkeypatch.chdir("raw/t")
    assert convert(out="../../shards").samples == 8
    equal(ShardDataset("../../shards").column("z")[4:], weather("z", day=2)["z"].values)


def test_variables_in_a_bucket_are_paired(s3, bucket):
    for name in "tz":
        for day in (1, 2):
            s3.put(f"{bucket}/{name}/{day}.nc", Path(save(weather(name, day=day), "a.nc")).read_bytes())
    equal(converted(bucket)[0].column("z")[4:], weather("z", day=2)["z"].values)


def test_variables_of_different_days_are_not_paired():
    message = refusal(save(weather("t", day=1), "t/1.nc"), save(weather("z", day=2), "z/2.nc"))
    assert all(word in message for word in ("t/1.nc", "z/2.nc", "same steps"))


def test_a_day_that_lacks_a_variable_is_refused():
    files = [save(weather(name, day=day), f"{name}/{day}.nc") for name, day in [("t", 1), ("t", 2), ("z", 1)]]
    assert "t/1.nc has t, and z/1.nc does not" in refusal(*files)


def test_grids_in_another_order_are_not_joined():
    square = weather(shape=(4, 3, 3))
    save(square, "a.nc")
    assert "dimensions of t are in another order" in refusal(
        "a.nc", save(square.transpose("time", "lon", "lat"), "b.nc")
    )
    assert "coordinates of lat are in another order" in refusal("a.nc", save(square.isel(lat=[2, 1, 0]), "b.nc"))
    assert "coordinates of lat differ" in refusal("a.nc", save(square.assign_coords(lat=[7, 8, 9]), "b.nc"))


def test_examples_before_time_stay_the_samples():
    save(weather(shape=(7, 4, 3), dimensions=("example", "time", "feature")), "a.nc")
    found = inspected("a.nc")
    assert [(each["samples"], list(each["fields"])) for each in (found, *found["alternatives"])] == [
        (7, ["example", "t"]),
        (4, ["t", "time"]),
    ]


def test_groups_with_their_own_record_dimensions_are_segments():
    for day, steps in {1: 3, 2: 5}.items():
        save(weather(shape=(steps, 3, 3), day=day), "a.nc", group=f"runs/run{day}", mode="w" if day == 1 else "a")
    ds, _ = converted("a.nc")
    assert [(segment.path, segment.stop) for segment in ds.segments] == [("/runs/run1", 3), ("/runs/run2", 8)]
    assert list(ds.fields) == ["t", "time"]


@pytest.mark.parametrize("constants", [0, 30], ids="{} constants".format)
def test_a_map_without_time_is_refused_with_the_commands_for_its_lines_and_for_the_whole(constants):
    image = xr.Dataset({"height": (("y", "x"), np.eye(4)), "when": ("time", [1, 2])})
    image = image.assign({f"nominal_setting_of_the_scanner_{number}": number for number in range(constants)})
    message, found = refusal(save(image, "a.nc")), inspected("a.nc")
    assert "no record dimension" in message
    assert sorted(each["samples"] for each in found["readings"]) == [1, 4]
    for reading in found["readings"]:
        assert reading["command_line"] in message
        equal(as_suggested(reading).column("height").squeeze(), np.eye(4))


def test_tiles_with_bands_and_maps_are_one_sample_each():
    rng = np.random.default_rng(0)
    for number in range(3):
        maps = {name: (("y", "x"), rng.random((20, 20))) for name in ("elevation", "mask")}
        save(xr.Dataset({"reflectance": (("band", "y", "x"), rng.random((6, 20, 20))), **maps}), f"raw/{number}.nc")
    ds, _ = converted("raw")
    theirs = xr.concat([xr.load_dataset(f"raw/{number}.nc") for number in range(3)], "tile")
    assert set(ds.fields) == set(theirs)
    for name in ds.fields:
        equal(ds.column(name), theirs[name].values, strict=True)


def test_a_dataset_without_scales_goes_by_its_length():
    write("a.h5", {"x": np.eye(5), "shot": np.arange(5), "wavelength": np.arange(5.0), "y": np.arange(5)})
    with h5py.File("a.h5", "a") as file:
        for axis, name in enumerate(["shot", "wavelength"]):
            file[name].make_scale(name)
            file["x"].dims[axis].attach_scale(file[name])
    assert list(converted("a.h5")[0].fields) == ["shot", "x", "y"]


def test_files_with_a_scalar_time_are_one_step_each():
    whole = weather()
    files = [save(whole.isel(time=step), f"{step}.nc") for step in range(4)]
    ds, _ = converted(*files)
    equal(ds.column("t"), whole["t"].values)
    equal(ds.column("time"), whole["time"].values)
    assert set(ds.arrays) == {"lat", "lon"}


def test_files_at_different_scalar_levels_are_refused():
    files = [save(weather().assign_coords(level=level), f"{level}.nc") for level in (500, 850)]
    assert "500.nc has 500, and 850.nc has 850" in refusal(*files)


def test_a_file_of_constants_is_left_out_as_the_refusal_advises():
    save(weather("height").isel(time=0, drop=True), "era/constants.nc")
    save(weather(day=1), "era/t1.nc")
    save(weather(day=2), "era/t2.nc")
    assert "--skip-incomplete" in refusal("era")
    ds, printed = converted("era", "--skip-incomplete")
    equal(ds.column("t"), np.concatenate([weather(day=day)["t"].values for day in (1, 2)]))
    assert "constants.nc" in printed


def test_variables_that_the_largest_group_lacks_and_those_outside_the_groups_are_side_arrays():
    first, second = weather(shape=(5, 3, 3)), weather(shape=(3, 3, 3), day=2).assign(gust=("time", [7.0, 8.0, 9.0]))
    constants = xr.Dataset({"height": ("mast", np.arange(5.0))})
    save(constants, "a.nc")
    save(first, "a.nc", group="run1", mode="a")
    save(second, "a.nc", group="run2", mode="a")
    ds, _ = converted("a.nc")
    assert list(ds.fields) == ["t", "time"]
    equal(ds.column("t"), np.concatenate([first["t"].values, second["t"].values]))
    equal(ds.segments[1].arrays["gust"][:], second["gust"].values)
    equal(ds.arrays["height"][:], constants["height"].values)


def test_a_group_that_lacks_a_field_is_named_and_can_be_left_out():
    first = weather(shape=(5, 3, 3)).assign(gust=("time", np.arange(5.0)))
    save(first, "a.nc", group="run1")
    save(weather(shape=(3, 3, 3), day=2), "a.nc", group="run2", mode="a")
    ds, printed = converted("a.nc", "--skip-incomplete")
    equal(ds.column("gust"), first["gust"].values)
    assert any("/run2" in line and "gust" in line for line in printed.splitlines())


def test_a_file_of_another_kind_is_read_like_the_first_only_if_that_is_accepted():
    first, second = weather(), weather(day=2)
    plain = write("b.h5", {name: second[name].values for name in ("t", "lat", "lon")} | {"time": np.arange(4, 8)})
    message = refusal(save(first, "a.nc"), plain, "--exclude", "time")
    assert "b.h5 does not follow its convention" in message
    ds, _ = converted("a.nc", plain, "--exclude", "time", *(f"--accept={name}" for name in accepted(message)))
    equal(ds.column("t"), np.concatenate([first["t"].values, second["t"].values]))


def test_a_group_within_another_is_a_segment_too():
    outer, inner = weather(shape=(3, 3, 3)), weather(shape=(5, 3, 3), day=2)
    save(outer, "a.nc", group="run")
    save(inner, "a.nc", group="run/more", mode="a")
    ds, _ = converted("a.nc")
    for path, group in {"/run": outer, "/run/more": inner}.items():
        equal(ds.select(path=[path]).column("t"), group["t"].values)


def test_steps_are_compared_by_their_grids_also_beside_a_file_without_a_time():
    step = weather().isel(time=0)
    files = [step, step.isel(lat=slice(None, None, -1)), step.drop_vars("time")]
    message = refusal(*(save(each, f"{n}.nc") for n, each in enumerate(files)), "--sample", "segment", "-f", "t")
    assert "coordinates of lat are in another order" in message


def test_inspect_sorts_the_files_of_a_folder_by_time_as_convert_does():
    Path("months").mkdir()
    for name, month in {"jan": "2021-01", "nov": "2020-11"}.items():
        times = pd.date_range(month, periods=4, freq="D")
        xr.Dataset({"t": (("time", "x"), np.ones((4, 3)))}, {"time": times}).to_netcdf(f"months/{name}.nc")
    assert inspected("months")["warnings"] == []
