"""Sources are joined in the right order, each sample once, and only where their numbers mean the same."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest
import xarray as xr
from layout_support import accepted, converted, equal, refusal, run
from support import write
from writers import cells, naming, netcdf, nwb, set_attrs, stations, voltages

from h5convert import Concat, H5ConvertError, ShardDataset, Windows, convert

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "error::h5convert.H5ConvertWarning"),
]
X = np.arange(1.0, 301).reshape(100, 3)
MARCH, APRIL, MAY = "2021-03-01", "2021-04-01", "2021-05-01"


# Sources that disagree. Each function writes the first or the second of two files.


def field_attribute(name, *values):
    return lambda path, at: set_attrs(write(path, {"x": X}), "x", **{name: values[at]})


def file_attribute(name, *values):
    return lambda path, at: write(path, {"x": X}, {name: values[at]})


def side_array(name, *values):
    return lambda path, at: write(path, {"x": X, "label": np.arange(100) % 2, name: np.array(values[at], "S")})


def rain_units(path, at):
    dataset = stations([MARCH, APRIL][at])
    dataset["rain"].attrs["units"] = ["mm", "inch"][at]
    return netcdf(path, dataset)


def latitudes(*values):
    return lambda path, at: netcdf(path, stations([MARCH, APRIL][at], station=values[at]).rename(station="lat"))


def recording_rate(path, at):
    return nwb(path, voltages(rate=[100.0, 256.0][at]))


def frame_columns(path, at):
    pd.DataFrame(X[:, :2], columns=[["height", "weight"], ["weight", "height"]][at]).to_hdf(path, key="df")
    return path


def logarithms(path, at):
    data = cells(np.log1p(X[:, :2]) if at else X[:, :2], ("g0", "g1"))
    data.uns.update({"log1p": {"base": None}} if at else {})
    data.write_h5ad(path)
    return path


DISAGREEMENTS = {  # how to write them, the selection, and what the refusal must speak of
    "units": (field_attribute("units", "mV", "V"), ["x"], "mV"),
    "rate of a field": (field_attribute("sampling_rate", 100, 256), ["x"], "256"),
    "rate of a file": (file_attribute("fs", 100, 256), ["x"], "256"),
    "columns in an attribute": (field_attribute("columns", ["u", "v", "w"], ["w", "v", "u"]), ["x"], "columns"),
    "class names": (side_array("class_names", ["cat", "dog"], ["dog", "cat"]), ["x", "label"], "class_names"),
    "channel names": (side_array("channels", ["Fz", "Cz", "Pz"], ["Fz", "Cz", "Oz"]), ["x"], "channels"),
    "units in netCDF": (rain_units, ["rain"], "inch"),
    "other latitudes": (latitudes([10.0, 20.0, 30.0], [40.0, 50.0, 60.0]), ["rain"], "lat"),
    "latitudes in reverse": (latitudes([10.0, 20.0, 30.0], [30.0, 20.0, 10.0]), ["rain"], "lat"),
    "rate in NWB": (recording_rate, ["acquisition/probe/data"], "rate"),
    "columns of a frame": (frame_columns, ["df/block0_values"], "weight"),
    "logarithms": (logarithms, ["X"], "log1p"),
}


def two_files(writer):
    return [writer(path, at) for at, path in enumerate(["a.h5", "b.h5"])]


def accepting(message):
    """The options that a refusal offers."""
    return [f"--accept={name}" for name in accepted(message)]


@pytest.mark.parametrize("is_named", [False, True], ids=["no option", "-f"])
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_sources_that_disagree_are_refused_with_the_option_that_joins_them(kind, is_named):
    writer, fields, subject = DISAGREEMENTS[kind]
    arguments = [*two_files(writer), *[f"--field={field}" for field in fields] * is_named]
    message = refusal(*arguments)
    assert naming([message], subject, "a.h5", "b.h5")
    assert not Path("shards/manifest.json").exists()
    ds, _ = converted(*arguments, *accepting(message))
    assert len(ds.segments) == 2


@pytest.mark.parametrize("options", [["--link"], ["--root", "/"], ["--dry-run"], ["--force"]], ids=" ".join)
def test_no_other_option_joins_sources_that_disagree(options):
    assert "--accept x" in refusal(*two_files(DISAGREEMENTS["units"][0]), *options)


def test_groups_of_one_file_that_disagree_are_refused():
    write("a.h5", {"run1/x": X, "run2/x": X})
    set_attrs(set_attrs("a.h5", "run1/x", units="mV"), "run2/x", units="V")
    assert "--accept x" in refusal("a.h5", "--root", "run*")


def test_accepting_one_field_does_not_accept_another():
    for path, units in {"a.h5": "mV", "b.h5": "V"}.items():
        set_attrs(set_attrs(write(path, {"x": X, "z": X}), "x", units=units), "z", units=units)
    assert "--accept z" in refusal("a.h5", "b.h5", "--accept", "x")
    assert convert(["a.h5", "b.h5"], "shards", accept=["x", "z"]).samples == 200
    run("convert", "-o", "shards", "--force")


def test_a_field_that_is_left_out_may_disagree():
    for path, units in {"a.h5": "mV", "b.h5": "V"}.items():
        set_attrs(write(path, {"x": X, "z": X}), "z", units=units)
    assert len(converted("a.h5", "b.h5", "-f", "x")[0]) == 200


def test_an_added_file_that_disagrees_leaves_the_output_as_it_was():
    writer = DISAGREEMENTS["units"][0]
    writer("raw/a.h5", 0)
    converted("raw")
    writer("raw/b.h5", 1)
    assert "--accept x" in refusal("raw")
    equal(ShardDataset("shards").column("x"), X)


def packed_rain(path, at):
    packing = {"dtype": "i2", "scale_factor": [0.5, 0.25][at], "add_offset": 10.0 * at, "_FillValue": -999}
    return netcdf(path, stations([MARCH, APRIL][at]), encoding={"rain": packing})


def test_files_of_another_packing_and_origin_of_time_come_on_one_scale():
    files = two_files(packed_rain)
    ds, printed = converted(*files)
    theirs = xr.concat([xr.load_dataset(file) for file in files], "time")
    equal(ds.column("rain"), theirs["rain"])
    equal(ds.column("time"), theirs["time"])
    assert "warning" not in printed


def test_another_packing_is_refused_if_it_is_not_applied():
    assert "--accept rain" in refusal(*two_files(packed_rain), "-f", "rain", "--no-decode")


def test_recordings_with_other_factors_come_on_one_scale():
    scales = [{}, {"conversion": 1e-3, "channel_conversion": [1.0, 2.0, 5.0]}]
    files = two_files(lambda path, at: nwb(path, voltages(**scales[at])))
    ds, printed = converted(*files)
    for file, ours in zip(files, np.split(ds.column("acquisition/probe/data"), 2), strict=True):
        with pynwb.NWBHDF5IO(file) as io:
            np.testing.assert_allclose(ours, io.read().acquisition["probe"].get_data_in_units(), rtol=1e-6)
    assert "warning" not in printed


@pytest.mark.parametrize("is_netcdf", [False, True], ids=["plain", "netCDF"])
def test_fifty_files_whose_histories_differ_need_no_option(is_netcdf):
    Path("raw").mkdir()
    for number, start in enumerate(pd.date_range(MARCH, periods=50, freq="4D")):
        attrs = {"history": f"{start}: part {number}", "date_created": str(start), "host": f"node{number}"}
        dataset = stations(start).assign_attrs(attrs)
        dataset["rain"].attrs = attrs | {"units": "mm", "actual_range": [0, number], "processed_by": f"job {number}"}
        if is_netcdf:
            netcdf(f"raw/{number}.nc", dataset)
        else:
            set_attrs(write(f"raw/{number}.h5", {"rain": X}, attrs), "rain", **dataset["rain"].attrs)
    assert len(converted("raw")[0]) == 50 * (4 if is_netcdf else 100)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("units", "x"), ("rate of a field", "x"), ("class names", "class_names"), ("other latitudes", "lat")],
)
def test_outputs_that_disagree_are_added_only_if_that_is_accepted(kind, name):
    a, b = (converted(file, out=f"{file}.out")[0] for file in two_files(DISAGREEMENTS[kind][0]))
    with pytest.raises(H5ConvertError) as refused:
        a + b
    assert naming([str(refused.value)], name, "accept")
    assert len(Concat([a, b], accept=[name])) == len(a + a)


# The order of time


def months(clock=None, **starts):
    Path("raw").mkdir(exist_ok=True)
    for name, start in starts.items():
        dataset = stations(start)
        netcdf(f"raw/{name}.nc", dataset + pd.Timestamp(start).month, encoding={"time": clock or {}})


def file_names(ds):
    return [Path(segment.file).stem for segment in ds.segments]


@pytest.mark.parametrize("clock", [None, {"units": "days since 2000-01-01"}], ids=["own origins", "one origin"])
@pytest.mark.parametrize("arguments", [["raw"], ["raw/*.nc"], ["raw", "-f", "rain"], ["raw", "--link"]], ids=" ".join)
def test_files_that_are_found_go_in_the_order_of_their_times(arguments, clock):
    months(clock, apr=APRIL, mar=MARCH, may=MAY)
    ds, printed = converted(*arguments)
    theirs = xr.combine_by_coords([xr.load_dataset(path) for path in Path("raw").iterdir()])
    equal(ds.column("rain"), theirs["rain"])
    assert "warning" not in printed


def test_an_added_file_takes_its_place_in_time():
    months(apr=APRIL, may=MAY)
    converted("raw")
    months(mar=MARCH)
    assert file_names(converted("raw")[0]) == ["mar", "apr", "may"]


def test_files_of_one_step_go_in_the_order_of_their_times():
    for name, start in {"apr": APRIL, "mar": MARCH}.items():
        netcdf(f"{name}.nc", xr.Dataset({"rain": (("lat", "lon"), np.ones((3, 3)))}, {"time": pd.Timestamp(start)}))
    assert file_names(converted("*.nc")[0]) == ["mar", "apr"]


@pytest.mark.parametrize("format", ["fixed", "table"])
def test_frames_go_in_the_order_of_their_index_of_times(format):
    for name, start in {"apr": APRIL, "mar": MARCH}.items():
        stations(start)["rain"].to_pandas().to_hdf(f"{name}.h5", key="df", format=format)
    assert file_names(converted("*.h5")[0]) == ["mar", "apr"]


def test_files_that_are_named_one_by_one_keep_that_order():
    months(apr=APRIL, mar=MARCH)
    assert file_names(converted("raw/apr.nc", "raw/mar.nc")[0]) == ["apr", "mar"]


def test_files_that_start_together_go_in_the_order_of_their_names():
    months(member10=MARCH, member2=MARCH, member1=MARCH)
    assert file_names(converted("raw")[0]) == ["member1", "member2", "member10"]


# Samples that were never written


def made_ahead(path="a.h5", chunk=10, **written):
    """Datasets of 100 rows, of which only those in each one's slice were written."""
    with h5py.File(path, "w") as file:
        for name, rows in written.items():
            file.create_dataset(name, X.shape, X.dtype, chunks=(chunk, 3))[rows] = X[rows]
    return path


@pytest.mark.parametrize("options", [[], ["-f", "x"], ["--link"]], ids=" ".join)
@pytest.mark.parametrize("chunk", [1, 10, 16], ids="chunks of {}".format)
def test_rows_that_were_never_written_are_refused_with_the_crop_that_leaves_them_out(chunk, options):
    message = refusal(made_ahead(chunk=chunk, x=np.s_[:60]), *options)
    assert "[:60]" in message
    assert "--accept x" in message


def test_the_crop_leaves_the_rows_that_were_written():
    ds, printed = converted(made_ahead(x=np.s_[:60]), "-f", "x[:60]")
    equal(ds.column("x"), X[:60])
    assert "warning" not in printed


def test_rows_that_were_never_written_come_as_h5py_gives_them_if_accepted():
    ds, _ = converted(made_ahead(x=np.s_[:60]), "--accept", "x")
    with h5py.File("a.h5") as file:
        equal(ds.column("x"), file["x"])


def test_the_crop_keeps_each_row_of_which_any_field_was_written():
    assert "[:70]" in refusal(made_ahead(x=np.s_[:60], y=np.s_[:70]))


@pytest.mark.parametrize("y", [np.s_[:], np.s_[60:]], ids=["all", "the rest"])
def test_a_sample_of_which_any_field_was_written_is_kept(y):
    assert len(converted(made_ahead(x=np.s_[:60], y=y))[0]) == 100


@pytest.mark.parametrize("rows", [np.r_[:30, 60:100], np.s_[:0]], ids=["a gap", "nothing"])
def test_the_file_with_rows_that_were_never_written_is_named(rows):
    assert naming([refusal(made_ahead(x=np.s_[:]), made_ahead("b.h5", x=rows))], "b.h5", "--accept x")


def test_zeros_that_were_written_are_samples():
    values = np.concatenate([X[:60], np.zeros((40, 3))])
    equal(converted(write("a.h5", {"x": values}, chunks=(10, 3)))[0].column("x"), values)


# A file that stands for others


def virtual(path, *parts):
    """The rows of X, in equal parts behind one virtual dataset."""
    layout, rows = h5py.VirtualLayout(X.shape, X.dtype), len(X) // len(parts)
    for start, part in zip(range(0, len(X), rows), parts, strict=True):
        write(Path(path).parent / part, {"x": X[start : start + rows]})
        layout[start : start + rows] = h5py.VirtualSource(part, "x", (rows, 3))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("arguments", [["raw"], ["raw/**/*.h5"], ["raw", "-f", "x"], ["raw", "--link"]], ids=" ".join)
@pytest.mark.parametrize(("whole", "folder"), [("all", ""), ("whole", "parts/")])
def test_the_files_behind_a_virtual_dataset_give_each_sample_once(whole, folder, arguments):
    virtual(f"raw/{whole}.h5", f"{folder}part0.h5", f"{folder}part1.h5")
    equal(converted(*arguments)[0].column("x"), X)


def test_a_file_that_is_not_behind_the_virtual_dataset_is_kept():
    virtual("raw/all.h5", "part0.h5", "part1.h5")
    write("raw/part2.h5", {"x": -X})
    equal(converted("raw")[0].column("x"), np.concatenate([X, -X]))


def test_the_file_behind_an_external_link_gives_each_sample_once():
    write("raw/data.h5", {"x": X})
    with h5py.File("raw/master.h5", "w") as file:
        file["x"] = h5py.ExternalLink("data.h5", "x")
    equal(converted("raw")[0].column("x"), X)


def test_the_files_behind_a_virtual_dataset_convert_without_it():
    virtual("raw/all.h5", "part0.h5", "part1.h5")
    equal(converted("raw/part*.h5")[0].column("x"), X)


# The best reading, with no option

PICTURES = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), "u1")
LABELS = np.arange(40) % 4


def has_columns(ds, *columns):
    return all(any(np.array_equal(ds.column(field), column) for field in ds.fields) for column in columns)


@pytest.mark.parametrize("targets", [LABELS, 255 - PICTURES], ids=["labels", "pictures"])
@pytest.mark.parametrize("names", [("x", "y"), ("data", "data")], ids="-".join)
def test_a_file_of_targets_is_paired_with_its_inputs(names, targets):
    write("raw/x_train.h5", {names[0]: PICTURES})
    write("raw/y_train.h5", {names[1]: targets})
    assert has_columns(converted("raw")[0], PICTURES, targets)


def test_inputs_and_targets_are_paired_within_each_split():
    splits = {"train": np.s_[:30], "test": np.s_[30:]}
    for split, rows in splits.items():
        write(f"raw/x_{split}.h5", {"data": PICTURES[rows]})
        write(f"raw/y_{split}.h5", {"data": 255 - PICTURES[rows]})
    assert convert("raw", "shards").samples == 40
    for split, rows in splits.items():
        assert has_columns(ShardDataset("shards", split=split), PICTURES[rows], 255 - PICTURES[rows])


def pictures_with_masks(shape):
    pictures = np.random.default_rng(0).random((12, *shape), "f4")
    masks = np.random.default_rng(1).integers(0, 2, (12, *shape[:2]), "u1")
    for number in range(12):
        write(f"raw/{number}.h5", {"image": pictures[number], "mask": masks[number]})
    return pictures, masks


@pytest.mark.parametrize("options", [[], ["--link"]], ids=" ".join)
@pytest.mark.parametrize("shape", [(64, 64), (48, 64, 3)], ids=str)
def test_a_file_with_a_picture_and_its_mask_is_one_sample(shape, options):
    pictures, masks = pictures_with_masks(shape)
    ds, printed = converted("raw", *options)
    equal(ds.column("image"), pictures)
    equal(ds.column("mask"), masks)
    assert "--sample segment" in printed


def test_root_still_takes_pictures_as_flat_rows():
    pictures, _ = pictures_with_masks((64, 64))
    equal(converted("raw", "--root", "/")[0].column("image"), np.concatenate(pictures))


@pytest.mark.parametrize(
    "ends", [{"terminals": [19, 49, 99]}, {"terminals": [19, 99], "timeouts": [49]}, {"dones": [19, 49]}], ids=" ".join
)
def test_windows_stay_within_the_episodes_of_a_replay_buffer(ends):
    flags = {name: np.isin(np.arange(100), rows) for name, rows in ends.items()}
    ds, _ = converted(write("a.h5", {"observations": X, "actions": X[:, :2], "rewards": X[:, 0]} | flags))
    assert [segment.stop for segment in ds.segments] == [20, 50, 100]
    assert len(Windows(ds, 5)) == 100 - 3 * 4
