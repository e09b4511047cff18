"""Each convention's values come as its own library gives them, and an odd file converts or is refused by name."""

import datetime

import cftime
import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import writers
import xarray as xr
from layout_support import as_suggested, converted, equal, inspected, refusal
from support import write
from writers import category_names, intervals, naming, netcdf, nwb, with_warnings

from h5convert import H5ConvertWarning

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "error::h5convert.H5ConvertWarning")


# NWB


@pytest.mark.parametrize("positions", [[9, 4, 6], [1, 2, 3]], ids=["any numbers", "like the ends of rows"])
def test_an_nwb_column_that_is_only_named_like_an_index_is_a_field(positions):
    columns = {"picture": [0.5, 1.5, 2.5], "picture_index": positions, "cues": [[1, 2], [3], [4, 5, 6]]}
    ds, _ = converted(nwb("a.nwb", intervals(**columns, ragged=["cues"])))
    assert {field.rpartition("/")[2] for field in ds.fields} == {"id", "start_time", "stop_time", *columns}
    for name in columns:
        for sample, theirs in zip(ds, writers.nwb_column("a.nwb", name), strict=True):
            equal(sample[f"intervals/trials/{name}"], theirs, strict=True)


# pandas

ENCODINGS = {"latin-1": ["Málaga", "Köln", "Oslo"], "cp1252": ["5 €", "œuvre", "Köln"], "UTF-8": ["Łódź", "Köln", "x"]}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_and_categories_of_a_table_come_in_its_encoding(encoding):
    words = ENCODINGS[encoding]
    frame = pd.DataFrame({"town": words, "remark": words[::-1], "kind": pd.Categorical(words)}, index=words)
    frame.to_hdf("a.h5", key="df", format="table", data_columns=["town", "kind"], encoding=encoding)
    ds, _ = converted("a.h5")
    theirs = pd.read_hdf("a.h5")
    assert list(ds.column("df/table/index")) == list(theirs.index)
    assert list(ds.column("df/table/town")) == list(theirs["town"])
    assert [list(sample["df/table/values_block_0"]) for sample in ds] == theirs[["remark"]].to_numpy().tolist()
    assert category_names(ds, "df/table/kind") == list(theirs["kind"])


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("format", ["fixed", "table"])
def test_column_names_and_an_index_come_in_the_encoding_of_their_frame(format, encoding):
    words = ENCODINGS[encoding]
    pd.DataFrame(np.eye(3)[:2], words[:2], words).to_hdf("a.h5", key="df", format=format, encoding=encoding)
    ds, printed = converted("a.h5")
    theirs = pd.read_hdf("a.h5")
    assert f"holds {', '.join(theirs.columns)}" in printed
    assert list(ds.column("df/axis1" if format == "fixed" else "df/table/index")) == list(theirs.index)
    if format == "fixed":
        assert list(ds.arrays["df/block0_items"][:]) == list(theirs.columns)


@pytest.mark.parametrize(("format", "field"), [("fixed", "df/axis1"), ("table", "df/table/index")])
def test_an_index_of_dates_comes_as_dates(format, field):
    dates = [datetime.date(1969, 12, 31), datetime.date(2020, 2, 29), datetime.date(2021, 3, 1)]
    pd.DataFrame({"rain": [1.0, 2.0, 3.0]}, dates).to_hdf("a.h5", key="df", format=format)
    ds, _ = converted("a.h5")
    equal(ds.column(field), np.array(dates, "M8[D]"))
    (rain,) = set(ds.fields) - {field}
    equal(ds.column(rain), pd.read_hdf("a.h5"))


# netCDF


@pytest.mark.parametrize(
    "units",
    [
        "days since 1999-12-31 0600",
        "days since 1999-12-31 1830",
        "days since 1999-12-31 063015",
        "days since 1999-12-31T0600",
        "days since 19991231T063000",
        "days since 19991231",
        "days since 1999-12-31 06",
        "days since 1999-1-2 6:5:4",
        "days since 1999-12",
        "days since 1999/12/31",
        "hours since 1999-12-31T06:00:00Z",
        "hours since 1999-12-31 06:00:00 UTC",
        "hours since 1999-12-31 06:00:00 +05:30",
        "hours since 1999-12-31 06:00:00-0800",
        "hours since 1900-01-01 00:00:0.0",
        "Hours since 1999-12-31",
        "hour since 1999-12-31",
        "hrs since 1999-12-31",
        "d since 1999-12-31",
        "minutes since 1999-12-31 23:59:59.5",
        "seconds since 1970-01-01",
        "milliseconds since 1999-12-31",
        "microseconds since 1999-12-31",
    ],
)
def test_decoded_times_equal_xarrays_however_their_units_are_spelled(units):
    netcdf("a.nc", xr.Dataset({"rain": ("time", np.ones(3))}, {"time": ("time", [0.0, 2.0, 45.0], {"units": units})}))
    theirs = xr.load_dataset("a.nc")["time"].values
    equal(with_warnings("a.nc")[0].column("time"), theirs.astype("M8[ns]"), strict=True)


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (np.array(["Łódź", "", "Köln"], object), {"dtype": "S1"}),
        (np.array(["Málaga", "", "Köln"], object), {"dtype": "S1", "_Encoding": "latin-1"}),
        (np.array([b"Oslo", b"", b"Bergen"]), {}),
    ],
    ids=["utf-8", "latin-1", "no _Encoding"],
)
def test_decoded_characters_are_text(words, encoding):
    netcdf("a.nc", writers.stations(steps=3).assign(town=("time", words)), encoding={"town": encoding})
    ds, _ = converted("a.nc")
    theirs = xr.load_dataset("a.nc")["town"].values.tolist()
    assert [sample["town"] for sample in ds] == [each.decode() if isinstance(each, bytes) else each for each in theirs]


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "all_leap", "julian"])
def test_times_of_a_model_calendar_are_decoded_to_one_axis(calendar):
    for year, unit in {1899: "days", 1900: "hours", 1904: "days"}.items():
        times = xr.date_range(f"{year}-02-27 06:00", periods=5, freq="30h", calendar=calendar, use_cftime=True)
        dataset = writers.stations(steps=5).assign_coords(time=times)
        netcdf(f"{year}.nc", dataset, encoding={"time": {"units": f"{unit} since {year}-01-01", "dtype": "f8"}})

    ds, printed = converted("*.nc")

    theirs = xr.concat([xr.load_dataset(segment.file) for segment in ds.segments], "time")
    ours, attrs = ds.column("time"), ds.field_attrs["time"]
    assert (len(ours), ours.dtype) == (15, np.int64)
    assert (np.diff(ours) > 0).all()
    assert list(cftime.num2date(ours, attrs["units"], attrs["calendar"])) == list(theirs["time"].values)
    equal(ds.column("rain"), theirs["rain"])
    assert "warning" not in printed


FILLS = [{"_FillValue": 1e20}, {"_FillValue": -999, "dtype": "i2"}, {"missing_value": -999.0, "_FillValue": None}]


def rain_with(encoding, gap):
    dataset = writers.stations()
    if gap:
        dataset["rain"][2, 1] = np.nan
    return netcdf("a.nc", dataset, encoding={"rain": encoding})


@pytest.mark.parametrize("encoding", FILLS, ids=str)
@pytest.mark.parametrize("stats", ["rain", "rain:0"])
def test_statistics_of_stored_values_that_take_in_a_fill_value_say_so(stats, encoding):
    assert naming(
        with_warnings(rain_with(encoding, gap=True), stats=stats, decode=False)[1], "rain", "_FillValue|missing_value"
    )


@pytest.mark.parametrize("encoding", FILLS, ids=str)
def test_statistics_of_the_reader_that_take_in_a_fill_value_say_so(encoding):
    ds, _ = with_warnings(rain_with(encoding, gap=True), decode=False)
    with pytest.warns(H5ConvertWarning, match="_FillValue|missing_value"):
        ds.compute_stats("rain")


@pytest.mark.parametrize(
    ("encoding", "gap", "decode"),
    [(FILLS[0], False, False), (FILLS[1], False, False), (FILLS[0], True, None), ({}, True, False)],
    ids=["no gap", "no gap in integers", "decoded", "filled with NaN"],
)
def test_statistics_without_a_fill_value_are_xarrays_and_give_no_warning(encoding, gap, decode):
    ds, warnings = with_warnings(rain_with(encoding, gap), stats="rain", decode=decode)
    theirs = pytest.approx(xr.load_dataset("a.nc")["rain"].mean().item())
    assert (ds.stats["rain"]["mean"], ds.compute_stats("rain")["mean"], warnings) == (theirs, theirs, [])


def test_an_empty_unlimited_dimension_leaves_the_variables_that_hold_data():
    variables = {"depth": (("row", "column"), np.arange(18.0).reshape(6, 3)), "alarms": (("row", "n"), np.ones((6, 0)))}
    netcdf("a.nc", xr.Dataset(variables), unlimited_dims=["n"])
    theirs = xr.load_dataset("a.nc")["depth"]
    equal(converted("a.nc", out="plain")[0].column("depth"), theirs)
    equal(as_suggested(inspected("a.nc")).column("depth"), theirs)


# MATLAB


@pytest.mark.parametrize("arrange", [np.asarray, np.transpose], ids=["rows", "columns"])
@pytest.mark.parametrize("vectors", [["mu", "sd"], ["mu", "sd", "low", "high"]], ids=len)
def test_vectors_with_a_value_for_each_feature_do_not_outvote_the_labels(vectors, arrange):
    rng = np.random.default_rng(0)
    shapes = {"X": (100, 4), "y": (100, 1)} | dict.fromkeys(vectors, (1, 4))
    ds, _ = converted(writers.matlab("a.mat", **{name: arrange(rng.random(shape)) for name, shape in shapes.items()}))
    theirs = hdf5storage.loadmat("a.mat")
    assert (len(ds), list(ds.fields), set(ds.arrays)) == (100, ["X", "y"], set(vectors))
    for name in ds.fields:
        equal(ds.column(name), arrange(theirs[name]))


# Files that a guess or a convention gets wrong


def test_a_guess_that_cannot_be_followed_does_not_block_flat_rows():
    detector = np.arange(148 * 60, dtype="i4").reshape(148, 60)
    groups = {"data": detector, "monitor1": np.ones(90, "i4"), "monitor2": np.ones(40, "i4")}
    datasets = {}
    for name, values in groups.items():
        datasets[f"entry/{name}/data"] = values
        datasets[f"entry/{name}/time_of_flight"] = np.arange(values.shape[-1] + 1.0)
    write("scan.nxs", datasets)
    equal(converted("scan.nxs")[0].column("entry/data/data"), detector)
    assert inspected("scan.nxs")["samples"] == 148


@pytest.mark.parametrize("part", ["indptr", "indices", "data"])
@pytest.mark.parametrize("options", [[], ["-f", "X"]], ids=str)
@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "after a whole one"])
def test_the_part_that_a_sparse_matrix_lacks_is_named(part, options, is_alone):
    counts = scipy.sparse.csr_matrix(np.eye(8, 5, dtype="f4"))
    files = [writers.h5ad(name, counts, depth=range(8)) for name in ("a.h5ad", "b.h5ad")[is_alone:]]
    with h5py.File("b.h5ad", "a") as file:
        del file["X"][part]
    message = refusal(*files, *options)
    assert naming([message], "b.h5ad", "X", part)
    assert "crop" not in message.lower()
