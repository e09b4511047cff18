"""What a file's convention declares is applied, whatever the selection. A file with none is stored as it is."""

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pynwb
import pytest
import scipy.sparse
import tables
import xarray as xr
from layout_support import converted, equal, refusal, run
from support import write
from writers import GENES, category_names, h5ad, naming, netcdf, nwb, set_attrs, stations, voltages

from h5convert import ShardDataset, convert

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "error::h5convert.H5ConvertWarning"),
]


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def stored(path, name):
    with h5py.File(path) as file:
        return file[name][()]


# netCDF


def weather():
    """Packed temperatures, rain with a fill value, each with one gap, and pressure that needs no arithmetic."""
    dataset = stations()
    dataset["t2m"], dataset["pressure"] = 270.637 + dataset["rain"], 990 + dataset["rain"]
    dataset["t2m"][1, 2] = dataset["rain"][2, 1] = np.nan
    packing = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 270.0, "_FillValue": -32767}
    return netcdf("a.nc", dataset, encoding={"t2m": packing, "rain": {"_FillValue": 1e20}})


WEATHER = ["-f", "t2m", "-f", "rain", "-f", "time"]


@pytest.mark.parametrize("options", [[], WEATHER, ["--root", "/"], ["--link"], ["--format", "zarr"]], ids=" ".join)
def test_packing_fill_values_and_times_come_as_xarray_gives_them(options):
    ds, _ = converted(weather(), *options)
    theirs = xr.load_dataset("a.nc")
    for name in ("t2m", "rain", "time"):
        equal(ds.column(name), theirs[name].values, strict=True)


def test_a_field_that_is_renamed_cropped_and_cast_is_unpacked_first():
    ds, _ = converted(weather(), "-f", "kelvin=t2m[1:, 1:]:float32")
    equal(ds.column("kelvin"), xr.load_dataset("a.nc")["t2m"].values[1:, 1:].astype("f4"), strict=True)


def test_a_packed_side_array_is_unpacked():
    dataset = stations().assign(height=("station", [10.5, np.nan, 30.0]))
    netcdf("a.nc", dataset, encoding={"height": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}})
    equal(converted("a.nc")[0].arrays["height"][:], xr.load_dataset("a.nc")["height"])


def test_fill_values_stay_out_of_the_statistics():
    ds, printed = converted(weather(), "--stats", "rain", "--stats", "t2m")
    for name in ("rain", "t2m"):
        assert ds.stats[name]["mean"] == pytest.approx(xr.load_dataset("a.nc")[name].mean().item())
        assert ds.stats[name]["nan_count"] == 1
    assert "warning" not in printed


def test_an_unpacked_field_no_longer_claims_to_be_packed():
    assert not {"scale_factor", "add_offset"} & set(converted(weather())[0].field_attrs["t2m"])


def test_only_the_fields_that_need_arithmetic_are_copied_in_place_of_linked():
    report = convert(weather(), "shards", link=True)
    assert "pressure" in report.linked
    assert {"t2m", "rain"} <= set(report.copied)
    equal(ShardDataset("shards").column("pressure"), xr.load_dataset("a.nc")["pressure"])


@pytest.mark.parametrize("options", [[], WEATHER, ["--link"]], ids=" ".join)
def test_no_decode_gives_the_stored_numbers(options):
    ds, _ = converted(weather(), "--no-decode", *options)
    for name in ("t2m", "rain", "time"):
        equal(ds.column(name), stored("a.nc", name), strict=True)


def test_an_output_without_decoding_stays_so_when_it_is_made_again():
    convert(weather(), "shards", decode=False)
    run("convert", "-o", "shards", "--force")
    equal(ShardDataset("shards").column("t2m"), stored("a.nc", "t2m"), strict=True)


@pytest.mark.parametrize("options", [[], ["-f", "rain", "-f", "snow"], ["--link"]], ids=" ".join)
@pytest.mark.parametrize(("dtype", "fill"), [("f4", -999), ("f4", None), ("i2", -999)])
def test_a_variable_with_fewer_records_is_a_field_that_ends_in_nan(dtype, fill, options):
    netcdf("a.nc", stations(steps=6), unlimited_dims=["time"])
    with netCDF4.Dataset("a.nc", "a") as file:
        file.createVariable("snow", dtype, ("time", "station"), fill_value=fill)[:4] = np.arange(12).reshape(4, 3)
    assert len(stored("a.nc", "snow")) == 4
    ds, _ = converted("a.nc", *options)
    with netCDF4.Dataset("a.nc") as theirs:
        equal(ds.column("snow"), theirs["snow"][:].astype(float).filled(np.nan))
        equal(ds.column("rain"), theirs["rain"][:])


@pytest.mark.parametrize("options", [[], ["-f", "rain", "-f", "time_bnds"]], ids=" ".join)
@pytest.mark.parametrize("own", [{}, {"units": "days since 2000-01-01"}], ids=["no units", "own units"])
@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_time_bounds_take_the_calendar_of_their_coordinate(calendar, own, options):
    days = np.arange(2000.0, 2004)
    clock = {"units": "days since 2000-01-01", "calendar": calendar, "bounds": "time_bnds"}
    dataset = stations().assign_coords(time=("time", days, clock))
    netcdf("a.nc", dataset.assign(time_bnds=(("time", "side"), days[:, None] + [0, 1])))
    with netCDF4.Dataset("a.nc", "a") as file:
        file["time_bnds"].setncatts(own)
    ds, _ = converted("a.nc", *options)
    attrs = ds.field_attrs["time_bnds"]
    ours = netCDF4.num2date(ds.column("time_bnds"), attrs["units"], attrs["calendar"])
    equal(ours, xr.load_dataset("a.nc")["time_bnds"].values)


# NWB

PROBE = "acquisition/probe/data"
SCALES = [
    {"conversion": 0.195e-6},
    {"conversion": 1e-3, "offset": -0.5},
    {"channel_conversion": [1.0, 2.0, 5.0]},
    {"conversion": 1e-3, "offset": 0.25, "channel_conversion": [1.0, 2.0, 5.0]},
]


def in_units(path, name="probe"):
    with pynwb.NWBHDF5IO(path) as io:
        return io.read().acquisition[name].get_data_in_units()


@pytest.mark.parametrize("scales", SCALES, ids=" ".join)
def test_a_recording_comes_in_its_units_as_pynwb_gives_it(scales):
    ds, _ = converted(nwb("a.nwb", voltages(**scales)))
    close(ds.column(PROBE), in_units("a.nwb"))


@pytest.mark.parametrize(
    ("options", "channels"),
    [
        (["-f", f"v={PROBE}"], np.s_[:]),
        (["-f", f"v={PROBE}", "--link"], np.s_[:]),
        (["--root", "acquisition/probe", "-f", "v=data"], np.s_[:]),
        (["-f", f"v={PROBE}[:, 1:]"], np.s_[1:]),
        (["-f", f"v={PROBE}[:, 2]"], 2),
    ],
    ids=["field", "linked", "root", "some channels", "one channel"],
)
def test_each_selected_channel_gets_its_own_factor(options, channels):
    ds, _ = converted(nwb("a.nwb", voltages(**SCALES[-1])), *options)
    close(ds.column("v"), in_units("a.nwb")[:, channels])


def test_any_time_series_gets_its_factor_and_offset():
    series = pynwb.TimeSeries(name="speed", data=np.arange(50), unit="m/s", rate=10.0, conversion=0.01, offset=2.0)
    ds, _ = converted(nwb("a.nwb", lambda session: session.add_acquisition(series)))
    close(ds.column("acquisition/speed/data"), in_units("a.nwb", "speed"))


@pytest.mark.parametrize(("scales", "options"), [({}, []), (SCALES[-1], ["--no-decode"])], ids=["none", "--no-decode"])
def test_a_recording_with_no_factor_to_apply_keeps_its_integers(scales, options):
    ds, _ = converted(nwb("a.nwb", voltages(**scales)), *options)
    equal(ds.column(PROBE), stored("a.nwb", PROBE), strict=True)


# pandas

TIMES = pd.to_datetime(["2021-03-01 12:00", None, "1969-12-31 23:59"])
KINDS_OF_TIME = {
    "nanoseconds": TIMES,
    "seconds": TIMES.as_unit("s"),
    "durations": TIMES - TIMES[0],
    "zoned": TIMES.tz_localize("Asia/Tokyo"),
}


@pytest.mark.parametrize("kind", KINDS_OF_TIME)
@pytest.mark.parametrize(("format", "field"), [("fixed", "df/block0_values"), ("table", "df/table/values_block_0")])
def test_a_column_of_times_comes_as_pandas_gives_it_with_nat(format, field, kind):
    pd.DataFrame({"at": KINDS_OF_TIME[kind]}).to_hdf("a.h5", key="df", format=format)
    ours, theirs = converted("a.h5")[0].column(field).ravel(), KINDS_OF_TIME[kind].values  # zoned ones in UTC
    assert ours.dtype.kind == theirs.dtype.kind
    equal(ours, theirs)


@pytest.mark.parametrize("is_named", [False, True], ids=["no option", "-f"])
@pytest.mark.parametrize(("format", "field"), [("fixed", "df/axis1"), ("table", "df/table/index")])
def test_an_index_of_times_comes_as_pandas_gives_it(format, field, is_named):
    stations()["rain"].to_pandas().to_hdf("a.h5", key="df", format=format)
    ds, _ = converted("a.h5", *["-f", field] * is_named)
    equal(ds.column(field), pd.read_hdf("a.h5").index.values, strict=True)


def towns(names, index=None, **options):
    frame = pd.DataFrame({"town": names, "remark": names[::-1]}, index)
    frame.to_hdf("a.h5", key="df", format="table", data_columns=["town"], **options)
    return "a.h5"


def town_and_remark(ds):
    return [[sample["df/table/town"], *sample["df/table/values_block_0"]] for sample in ds]


@pytest.mark.parametrize("options", [[], ["-f", "df/table/town", "-f", "df/table/values_block_0"]], ids=" ".join)
@pytest.mark.parametrize(("town", "marker"), [("Nantes", {}), ("nan", {"nan_rep": "?"})], ids=["usual", "own marker"])
def test_missing_text_is_empty(town, marker, options):
    ds, _ = converted(towns(["Oslo", None, town], **marker), *options)
    assert town_and_remark(ds) == pd.read_hdf("a.h5").fillna("").values.tolist()


def test_no_decode_gives_the_integers_and_markers_that_pandas_stored():
    ds, _ = converted(towns(["Oslo", None], pd.date_range("2021-03-01", periods=2)), "--no-decode")
    equal(ds.column("df/table/index"), stored("a.h5", "df/table")["index"], strict=True)
    assert list(ds.column("df/table/town")) == ["Oslo", "nan"]


def as_pandas_3_1(path, **markers):
    """Each text column has its own marker, or none if nothing is missing. For an index, none is the empty text."""
    with tables.open_file(path, "a") as file:
        frame = file.root.df
        frame._v_attrs.nan_rep, frame._v_attrs.data_col_nan_rep, frame._v_attrs.mi_level_nan_rep = None, True, False
        for column, marker in markers.items():
            frame.table.attrs[f"{column}_nan_rep"] = marker
    return path


@pytest.mark.parametrize("options", [[], ["-f", "df/table/town", "-f", "df/table/values_block_0"]], ids=" ".join)
@pytest.mark.parametrize(
    ("markers", "theirs"),
    [
        ({"town": "_nan_", "values_block_0": "nan"}, [["Oslo", ""], ["", "_nan_"], ["nan", "Oslo"]]),
        ({}, [["Oslo", "nan"], ["_nan_", "_nan_"], ["nan", "Oslo"]]),
    ],
    ids=["markers", "nothing missing"],
)
def test_missing_text_is_known_by_the_marker_of_its_own_column(markers, theirs, options):
    ds, _ = converted(as_pandas_3_1(towns(["Oslo", "_nan_", "nan"]), **markers), *options)
    assert town_and_remark(ds) == theirs


@pytest.mark.parametrize(("marker", "theirs"), [("_nan_", ["a", "", "nan"]), ("", ["a", "_nan_", "nan"])])
def test_an_index_of_text_has_a_marker_of_its_own(marker, theirs):
    ds, printed = converted(as_pandas_3_1(towns(["Oslo", "Bern", "Graz"], ["a", "_nan_", "nan"]), index=marker))
    assert list(ds.column("df/table/index")) == theirs
    assert "warning" not in printed


def test_an_index_of_text_in_the_fixed_format_has_a_marker_of_its_own():
    pd.DataFrame({"rain": [1.0, 2.0, 3.0]}, ["a", "_nan_", "nan"]).to_hdf("a.h5", key="df")
    with tables.open_file("a.h5", "a") as file:
        file.root.df.axis1.attrs.nan_rep = "_nan_"
        file.root.df.axis0.attrs.nan_rep = file.root.df.block0_items.attrs.nan_rep = ""
    assert list(converted("a.h5")[0].column("df/axis1")) == ["a", "", "nan"]


def test_frames_whose_markers_differ_are_joined_with_no_option():
    files = {"1.h5": (["Oslo", "nan"], "nan"), "2.h5": (["nan", "_nan_"], "_nan_")}
    for path, (names, marker) in files.items():
        pd.DataFrame({"town": names}, ["a", marker]).to_hdf(path, key="df", format="table", data_columns=["town"])
        as_pandas_3_1(path, town=marker, index=marker)
    ds, printed = converted(*files)
    assert list(ds.column("df/table/town")) == ["Oslo", "", "nan", ""]
    assert "warning" not in printed


# AnnData


def their_column(name, *files):
    return pd.concat([anndata.read_h5ad(file).obs[name] for file in files])


@pytest.mark.parametrize("options", [[], ["-f", "X", "-f", "obs/age"], ["--link"]], ids=" ".join)
@pytest.mark.parametrize(
    "age", [pd.array([0, None, 2**24 + 1], "Int32"), pd.array([True, None, False])], ids=["integers", "booleans"]
)
def test_a_nullable_column_is_one_field_with_nan(age, options):
    ds, _ = converted(h5ad("a.h5ad", age=age), *options)
    assert [name for name in ds.fields if "age" in name] == ["obs/age"]
    equal(ds.column("obs/age"), their_column("age", "a.h5ad").to_numpy(float, na_value=np.nan))


def test_a_nullable_column_of_text_is_one_field_with_empty_text():
    with anndata.settings.override(allow_write_nullable_strings=True), h5py.File(h5ad("a.h5ad", n=[1, 2]), "a") as file:
        anndata.io.write_elem(file, "obs", pd.DataFrame({"donor": pd.array(["Ada", None], "string")}, ["c0", "c1"]))
    assert list(converted("a.h5ad")[0].column("obs/donor")) == list(their_column("donor", "a.h5ad").fillna(""))


def test_a_column_that_is_nullable_in_only_one_file_is_one_field():
    files = [h5ad("a.h5ad", age=[30, 40]), h5ad("b.h5ad", age=pd.array([None, 50]))]
    equal(converted(*files)[0].column("obs/age"), their_column("age", *files).to_numpy(float, na_value=np.nan))


def test_no_decode_gives_the_values_and_the_mask_of_a_nullable_column():
    ds, _ = converted(h5ad("a.h5ad", age=pd.array([30, None])), "--no-decode")
    for name in ("obs/age/values", "obs/age/mask"):
        equal(ds.column(name), stored("a.h5ad", name), strict=True)


def encode(member, kind, version, **attrs):
    member.attrs.update({"encoding-type": kind, "encoding-version": version} | attrs)


def as_anndata_0_13(path):
    """On pandas 3, each index is nullable text."""
    with h5py.File(path, "a") as file:
        for frame in (file["obs"], file["var"]):
            frame.move("_index", "values")
            index = frame.create_group("_index")
            frame.move("values", "_index/values")
            anndata.io.write_elem(index, "mask", np.zeros(len(index["values"]), bool))
            encode(index, "nullable-string-array", "0.1.0", **{"na-value": "NaN"})
    return path


def as_anndata_0_14(path):
    """With `compat="0.14"`, the members of frames and dicts are numbered, and an array beside them has their names."""

    def number(group, members, prefix, listing, names):
        for at, member in enumerate(members):
            group.move(member, f"{prefix}_{at}")
        anndata.io.write_elem(group, listing, np.array(names, object))

    with h5py.File(path, "a") as file:
        for frame in (file["obs"], file["var"]):
            index, columns = frame.attrs.pop("_index"), list(frame.attrs.pop("column-order"))
            shape = [len(frame[index]), 1 + len(columns)]
            number(frame, [index, *columns], "column", "columns", ["", *columns])
            encode(frame, "dataframe", "0.3.0", **{"df:index": 0, "df:shape": shape})
        for name in ("layers", "obsm", "obsp", "uns", "varm", "varp"):
            number(file[name], list(file[name]), "item", "keys", list(file[name]))
            encode(file[name], "dict", "0.2.0")
    return path


newer_anndata = pytest.mark.parametrize("rewrite", [as_anndata_0_13, as_anndata_0_14])
COUNTS = np.arange(15, dtype="f4").reshape(3, 5)


def donor(path, genes=GENES, columns=("age", "depth", "kind"), **more):
    """Returns what anndata reads from the file."""
    values = {"age": [30, 40, 50], "depth": [7, 8, 9], "kind": pd.Categorical(["T", "B", "T"])}
    obs = pd.DataFrame(values, [f"{path}-{number}" for number in range(3)])[list(columns)]
    parts = {"layers": {"spliced": scipy.sparse.csr_matrix(COUNTS * 2)}, "obsm": {"X_pca": COUNTS[:, :2]}} | more
    anndata.AnnData(COUNTS, obs, pd.DataFrame(index=list(genes)), **parts).write_h5ad(path)
    return anndata.read_h5ad(path)


@newer_anndata
@pytest.mark.parametrize("files", [["new.h5ad"], ["old.h5ad", "new.h5ad"], ["new.h5ad", "old.h5ad"]], ids=" ".join)
def test_a_file_of_a_newer_anndata_gives_the_fields_of_an_older_one(files, rewrite):
    theirs = anndata.concat([donor(file) for file in files])
    rewrite("new.h5ad")
    ds, printed = converted(*files)
    names = {"X", "layers/spliced", "obsm/X_pca", "obs/_index", "obs/age", "obs/depth", "obs/kind/codes"}
    assert set(ds.fields) == names
    assert list(ds.column("obs/_index")) == list(theirs.obs_names)
    assert list(ds.arrays["var/_index"][:]) == list(theirs.var_names)
    assert category_names(ds, "obs/kind/codes") == list(theirs.obs["kind"])
    equal(ds.column("layers/spliced"), theirs.layers["spliced"].toarray())
    assert "warning" not in printed


@newer_anndata
@pytest.mark.parametrize("options", [[], ["-f", "X"]], ids=" ".join)
@pytest.mark.parametrize("genes", [GENES[::-1], (*GENES[1:], "g9")], ids=["another order", "other genes"])
def test_other_genes_in_files_of_a_newer_anndata_are_refused(genes, options, rewrite):
    donor("a.h5ad")
    donor("b.h5ad", genes)
    assert "--genes" in refusal(rewrite("a.h5ad"), rewrite("b.h5ad"), *options)


@newer_anndata
def test_genes_of_a_newer_anndata_are_aligned_by_name(rewrite):
    theirs = anndata.concat([donor("a.h5ad"), donor("b.h5ad", GENES[::-1])])
    ds, _ = converted("a.h5ad", rewrite("b.h5ad"), "-f", "X", "--genes", "intersection")
    equal(ds.column("X"), theirs[:, list(GENES)].X)


@pytest.mark.parametrize("options", [[], ["-f", "X", "-f", "obs/age"]], ids=" ".join)
def test_numbered_columns_are_matched_by_their_names(options):
    theirs = anndata.concat([donor("a.h5ad"), donor("b.h5ad", columns=("depth", "age", "kind"))])
    ds, _ = converted(as_anndata_0_14("a.h5ad"), as_anndata_0_14("b.h5ad"), *options)
    equal(ds.column("obs/age"), theirs.obs["age"])


def test_logarithms_are_noticed_in_a_dict_of_numbered_members():
    donor("a.h5ad", uns={"colours": {"T": "red"}})
    donor("b.h5ad", uns={"log1p": {"base": 2}})
    assert naming([refusal(as_anndata_0_14("a.h5ad"), as_anndata_0_14("b.h5ad"), "-f", "X")], "log1p", "--accept")


@pytest.mark.parametrize(
    ("member", "options"),
    [("var", []), ("var", ["-f", "X"]), ("obs", []), ("layers", []), ("obs/kind", []), ("layers/spliced", [])],
    ids=str,
)
def test_an_unknown_encoding_version_is_refused_by_name(member, options):
    donor("a.h5ad")
    set_attrs("a.h5ad", member, **{"encoding-version": "9.1.0"})
    assert naming([refusal("a.h5ad", *options)], member, "9.1.0")


# Files that declare nothing

SPEEDS = np.arange(600, 720, dtype="u2").reshape(40, 3)


def wind(**attrs):
    return set_attrs(write("wind.h5", {"speed": SPEEDS}), "speed", **attrs)


@pytest.mark.parametrize("options", [[], ["-f", "speed"], ["--link"], ["--stats", "speed"]], ids=" ".join)
@pytest.mark.parametrize(
    "attrs",
    [
        {"scale_factor": 100.0, "units": "m s-1"},
        {"add_offset": 5.0, "_FillValue": np.uint16(600)},
        {"units": "days since 2000-01-01"},
        {"conversion": 0.01, "offset": 2.0},
    ],
    ids=" ".join,
)
def test_a_plain_file_is_stored_as_it_is_and_decoding_is_not_advised(attrs, options):
    ds, printed = converted(wind(**attrs), *options)
    equal(ds.column("speed"), SPEEDS, strict=True)
    assert ds.field_attrs["speed"] == attrs
    assert "--decode" not in printed


def test_inspect_does_not_advise_decoding_a_plain_file():
    assert "--decode" not in run("inspect", wind(scale_factor=100.0)).output


def test_plain_files_whose_scale_differs_are_refused_with_no_advice_to_decode():
    other = set_attrs(write("other.h5", {"speed": SPEEDS}), "speed", scale_factor=10.0)
    message = refusal(wind(scale_factor=100.0), other)
    assert "--accept speed" in message
    assert "--decode" not in message


def test_decode_still_applies_the_attributes_of_a_plain_file():
    ds, _ = converted(wind(scale_factor=0.01, add_offset=5.0), "--decode")
    close(ds.column("speed"), SPEEDS * 0.01 + 5)
