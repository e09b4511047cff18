"""--decode gives the values and the dtypes that xarray gives."""

import sys
import warnings

import h5py
import numpy as np
import pytest
import xarray

from h5convert import H5ConvertError, Listener, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")

f4, f8 = np.float32, np.float64
SMALL = [-128, -1, 0, 1, 7, 127]
VARIABLES = [
    ("i2", SMALL, {"scale_factor": f4(0.1), "add_offset": f4(273.15)}),
    (">i2", SMALL, {"scale_factor": f8(0.1), "add_offset": f8(273.15), "_FillValue": np.int16(-1)}),
    ("i4", SMALL, {"scale_factor": f4(0.1), "add_offset": f4(273.15)}),
    ("i4", SMALL, {"scale_factor": f4(0.1)}),
    ("i2", SMALL, {"scale_factor": f4(0.1), "add_offset": f8(3)}),
    ("i2", SMALL, {"add_offset": f4(0.3), "missing_value": np.array([0, 7], "i2")}),
    ("i1", SMALL, {"_Unsigned": "true"}),
    ("i1", SMALL, {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": f4(0.5), "add_offset": f4(1)}),
    ("u1", [0, 1, 7, 127, 128, 255], {"_Unsigned": "false"}),
    ("i2", SMALL, {"_FillValue": np.int16(7)}),
    ("i8", SMALL, {"_FillValue": 7, "missing_value": 0}),
    ("f4", SMALL, {"_FillValue": f4(7)}),
    ("f4", SMALL, {"_FillValue": f4("nan")}),
    ("f4", SMALL, {"_FillValue": f4("nan"), "scale_factor": f8(0.1)}),
    ("i1", [0, 1, 1, 0, 0, 1], {"dtype": "bool"}),
    ("i4", SMALL, {"units": "hours since 2020-01-02"}),
    ("i4", SMALL, {"units": "days since 2020-1-2 3:04:05.25", "_FillValue": np.int32(7)}),
    ("i8", SMALL, {"units": "seconds since 1970-01-01T00:00:00Z", "calendar": "proleptic_gregorian"}),
    ("i8", SMALL, {"units": "minutes since 1992-10-08 15:15:42 -06:00"}),
    ("i2", SMALL, {"units": "hours since 1900-01-01 00:00:00.0", "scale_factor": f8(0.25), "calendar": "gregorian"}),
    ("f8", [0.1, 1 / 3, np.nan, -2.7, 40000.123, 9], {"units": "days since 1950-01-01"}),
    ("f4", [0.1, 1 / 3, 0, -2.7, 40000.123, 9], {"units": "milliseconds since 2000-01-01"}),
    ("f8", 17_700_000 + np.arange(6) / 3, {"units": "hours since 1-1-1 00:00:0.0"}),
    ("i4", 730_000 + np.arange(6), {"units": "days since 0001-01-01", "calendar": "proleptic_gregorian"}),
    ("i8", SMALL, {"units": "hours", "dtype": "timedelta64[ns]"}),
]


def write_variables(path, variables):
    with h5py.File(path, "w") as file:
        for name, (values, attrs) in variables.items():
            file.create_dataset(name, data=values, chunks=True).attrs.update(attrs)
    return path


def test_values_and_dtypes_are_xarrays(tmp_path, tuning):
    variables = {f"v{n}": (np.array(values, dtype), attrs) for n, (dtype, values, attrs) in enumerate(VARIABLES)}
    variables["time"] = (np.arange(6), {"units": "days since 2000-02-27", "bounds": "edges"})
    variables["edges"] = (np.arange(12.0).reshape(6, 2), {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stored = {name: (("t", "nv")[: values.ndim], values, attrs) for name, (values, attrs) in variables.items()}
        expected = xarray.decode_cf(xarray.Dataset(stored)).load()

    convert(write_variables(tmp_path / "a.nc", variables), tmp_path / "out", root="/", decode=True, jobs=1)

    ds = ShardDataset(tmp_path / "out")
    for name, (_, attrs) in variables.items():
        np.testing.assert_array_equal(ds.column(name), expected[name].values, str(attrs), strict=True)


class Notes(Listener):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


def two_days(folder):
    for day, offset in ((1, 260.0), (2, 295.0)):
        packing = {"scale_factor": 0.5, "add_offset": offset, "units": "K"}
        time = (np.arange(2), {"units": f"hours since 2020-01-0{day}"})
        write_variables(folder / f"{day}.nc", {"t": (np.array([2, 4], "i2"), packing), "time": time})


def test_plain_files_that_are_packed_differently_are_refused(tmp_path):
    two_days(tmp_path)

    with pytest.raises(H5ConvertError, match=r"(?s)1\.nc.*add_offset.*2\.nc.*--accept t --accept time"):
        convert(tmp_path, tmp_path / "out", root="/", jobs=1)


def test_files_that_are_packed_differently_stay_packed_if_accepted(tmp_path):
    two_days(tmp_path)

    convert(tmp_path, tmp_path / "out", root="/", accept=["t", "time"], jobs=1)

    assert ShardDataset(tmp_path / "out").column("t").tolist() == [2, 4, 2, 4]


def test_a_plain_file_is_stored_as_it_is_and_decoding_is_not_advised(tmp_path):
    two_days(tmp_path)
    listener = Notes()

    convert(tmp_path / "1.nc", tmp_path / "out", root="/", listener=listener, jobs=1)

    assert ShardDataset(tmp_path / "out").column("t").tolist() == [2, 4]
    assert not any("--decode" in note for note in listener.notes)


def test_each_file_is_decoded_by_its_own_attributes(tmp_path):
    two_days(tmp_path)
    convert(tmp_path, tmp_path / "out", fields=["t:float64", "time"], accept=["t", "time"], jobs=1)

    report = convert(tmp_path, tmp_path / "out", fields=["t:float64", "time"], decode=True, jobs=1)

    ds = ShardDataset(tmp_path / "out")
    assert ds.column("t").tolist() == [261, 262, 296, 297]
    assert ds.column("time")[2] == np.datetime64("2020-01-02")
    assert ds.field_attrs["t"] == {"units": "K"}
    assert report.warnings == []


def test_decoding_does_not_hide_units_that_differ(tmp_path):
    for name, units in (("a", "K"), ("b", "degC")):
        write_variables(tmp_path / f"{name}.nc", {"t": (np.arange(2), {"units": units, "scale_factor": 2.0})})

    with pytest.raises(H5ConvertError, match=r'a\.nc.*"K".*b\.nc.*"degC".*--accept t$'):
        convert(tmp_path, tmp_path / "out", fields="t", decode=True, jobs=1)


@pytest.mark.parametrize(
    ("attrs", "cause"),
    [
        ({"units": "days since 2000-01-01", "calendar": "lunar"}, "no times in .* the calendar 'lunar'"),
        ({"units": "months since 2000-01-01"}, "no times in 'months since"),
        ({"units": "days since yesterday"}, "no times in 'days since yesterday'"),
        ({"units": "days since 2000-02-30"}, "no date"),
        ({"units": "days since 2500-01-01"}, "outside the years"),
        ({"scale_factor": "two"}, "not one number"),
    ],
)
def test_what_cannot_be_decoded_is_refused(tmp_path, attrs, cause):
    source = write_variables(tmp_path / "a.nc", {"time": (np.arange(3), attrs)})

    with pytest.raises(H5ConvertError, match=f"a.nc.*/time.*{cause}"):
        convert(source, tmp_path / "out", fields="time", decode=True, jobs=1)


def test_a_cast_keeps_the_numbers_of_another_calendar(tmp_path):
    attrs = {"units": "days since 2000-01-01", "calendar": "360_day"}
    source = write_variables(tmp_path / "a.nc", {"time": (np.arange(3), attrs)})

    convert(source, tmp_path / "out", fields="time:float64", decode=True, jobs=1)

    assert ShardDataset(tmp_path / "out").column("time").tolist() == [0, 1, 2]


def test_the_bookkeeping_of_dimension_scales_goes_without_a_word(tmp_path):
    source = write_variables(tmp_path / "a.nc", {"t": (np.arange(3), {"_Netcdf4Dimid": 0}), "x": (np.arange(3), {})})
    with h5py.File(source, "a") as file:
        file["x"].make_scale("x")
        file["t"].dims[0].attach_scale(file["x"])

    report = convert(source, tmp_path / "out", root="/", jobs=1)

    assert (report.warnings, report.skipped) == ([], [])
    assert list(ShardDataset(tmp_path / "out").field_attrs.values()) == [{}, {}]


def test_only_unusual_times_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    usual = write_variables(tmp_path / "a.nc", {"time": (np.arange(3), {"units": "hours since 1971-1-1 0:00:00.0"})})
    odd = write_variables(tmp_path / "b.nc", {"time": (np.arange(3), {"units": "hours since 1971-1-1 00:00 -06:00"})})

    convert(usual, tmp_path / "out", fields="time", decode=True)
    assert ShardDataset(tmp_path / "out")[2]["time"] == np.datetime64("1971-01-01T02")
    for field in ("time", "time:int64"):
        with pytest.raises(H5ConvertError, match=r"b\.nc.*/time.*h5convert\[times\]"):
            convert(odd, tmp_path / "out", fields=field, decode=True)
