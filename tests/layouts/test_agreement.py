"""Sources whose numbers mean different things are reconciled or refused, be they files or the groups of one file."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest
import scipy.sparse
import tables
import writers
import xarray as xr
from layout_support import accepted, as_suggested, converted, equal, inspected
from support import write
from writers import category_names, h5ad, intervals, naming, netcdf, nwb, set_attrs, stations, voltages, with_warnings

from h5convert import H5ConvertError, ShardDataset, Windows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "ignore:Observation names are not unique"),
]
PLACES = ("run1", "run2")  # two files, or two groups
EARLIER, LATER = "2021-03-01", "2021-04-01"
JOINS = ["files", "groups"]


def as_netcdf(join, *datasets, **options):
    if join == "files":
        return [netcdf(f"{place}.nc", each, **options) for place, each in zip(PLACES, datasets, strict=True)]
    for place, each in zip(PLACES, datasets, strict=True):
        netcdf("all.nc", each, group=place, **options)
    return "all.nc"


def as_pandas(join, format, *frames):
    for place, frame in zip(PLACES, frames, strict=True):
        path, key = (f"{place}.h5", "df") if join == "files" else ("all.h5", place)
        frame.to_hdf(path, key=key, format=format)
    return [f"{place}.h5" for place in PLACES] if join == "files" else "all.h5"


def refused(sources, out="shards", **options):
    """The refusal of sources that disagree. With the names that it offers, they are joined."""
    with pytest.raises(H5ConvertError) as refusal:
        with_warnings(sources, out, **options)
    ds, _ = with_warnings(sources, out, accept=accepted(str(refusal.value)), **options)
    assert len(ds.segments) == 2
    return [str(refusal.value)]


def warned(sources, out="shards", **options):
    return with_warnings(sources, out, **options)[1]


def as_plain(join, name, values, holder="x", outcome=warned, **options):
    """The messages for two places in which one attribute has these values. None leaves it out."""
    for place, value in zip(PLACES, values, strict=True):
        with h5py.File(f"{place}.h5" if join == "files" else "all.h5", "a") as file:
            group = file if join == "files" else file.create_group(place)
            group["x"] = np.ones((10, 3))
            if value is not None:
                group[holder].attrs[name] = value
    if join == "files":
        return outcome([f"{place}.h5" for place in PLACES], **options)
    return outcome("all.h5", root="run*", **options)


# Categories

WHOLE, WITH_A_GAP = (pd.Series(doses).astype("category").array for doses in ([5, 10, 5], [10, None, 2.5, 5]))


def as_numbers(names):
    return [np.nan if name is None else float(name) for name in names]


@pytest.mark.parametrize("options", [[], ["-f", "obs/dose/codes"], ["--root", "/", "-f", "obs/dose/codes"]], ids=str)
@pytest.mark.parametrize(
    ("doses", "names"), [((WHOLE, WITH_A_GAP), ["5", "10", "2.5"]), ((WITH_A_GAP, WHOLE), ["2.5", "5.0", "10.0"])]
)
def test_a_category_is_one_class_as_an_integer_and_as_a_float(doses, names, options):
    files = [h5ad(f"{place}.h5ad", dose=dose) for place, dose in zip(PLACES, doses, strict=True)]
    ds, printed = converted(*files, *options)
    theirs = anndata.concat([anndata.read_h5ad(file) for file in files]).obs["dose"]
    assert list(ds.enums["obs/dose/codes"]) == names
    equal(as_numbers(category_names(ds, "obs/dose/codes")), theirs.astype(float))
    assert "warning" not in printed


def test_groups_number_integer_and_float_categories_alike():
    with h5py.File("all.h5", "w") as file:
        for place, dose in zip(PLACES, (WHOLE, WITH_A_GAP), strict=True):
            anndata.io.write_elem(file, place, writers.cells(dose=dose))
    ds, _ = converted("all.h5", "--root", "run*", "-f", "obs/dose/codes")
    assert list(ds.enums["obs/dose/codes"]) == ["5", "10", "2.5"]
    equal(as_numbers(category_names(ds, "obs/dose/codes")), [*WHOLE, *WITH_A_GAP])


def test_frames_number_integer_and_float_categories_alike():
    for place, dose in zip(PLACES, (WHOLE, WITH_A_GAP), strict=True):
        pd.DataFrame({"dose": dose, "x": 1.0}).to_hdf(f"{place}.h5", key="df", format="table", data_columns=["dose"])
    ds, _ = converted("run1.h5", "run2.h5")
    theirs = [dose for place in PLACES for dose in pd.read_hdf(f"{place}.h5")["dose"]]
    assert list(ds.enums["df/table/dose"]) == ["5", "10", "2.5"]
    equal(as_numbers(category_names(ds, "df/table/dose")), theirs)


def test_texts_that_spell_one_number_stay_two_classes():
    files = [h5ad(f"{name}.h5ad", version=pd.Categorical([name] * 2)) for name in ("1", "1.0")]
    assert set(converted(*files)[0].enums["obs/version/codes"]) == {"1", "1.0"}


CHOICES = (["left", "right", "none"], ["none", "left", "both", "left"])


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ([], "intervals/trials/kind"),
        (["-f", "intervals/trials/kind"], "intervals/trials/kind"),
        (["--root", "intervals/trials", "-f", "kind"], "kind"),
    ],
    ids=["declared", "fields", "root"],
)
def test_an_nwb_enum_has_one_numbering(options, field):
    files = [nwb(f"{number}.nwb", intervals(kind=kinds, enums=["kind"])) for number, kinds in enumerate(CHOICES)]
    ds, printed = converted(*files, *options)
    assert category_names(ds, field) == [kind for file in files for kind in writers.nwb_column(file, "kind")]
    assert len(ds.enums[field]) == 4
    assert "warning" not in printed


def test_the_elements_of_an_nwb_enum_are_no_field():
    ds, _ = converted(nwb("a.nwb", intervals(kind=CHOICES[0], enums=["kind"])))  # as many as there are rows
    assert {field.rpartition("/")[2] for field in ds.fields} == {"id", "kind", "start_time", "stop_time"}


def test_the_enums_of_two_nwb_tables_have_one_numbering():
    nwb("a.nwb", *(intervals(place, kind=kinds, enums=["kind"]) for place, kinds in zip(PLACES, CHOICES, strict=True)))
    ds, _ = converted("a.nwb", "--root", "intervals/*", "-f", "kind")
    theirs = [kind for place in PLACES for kind in writers.nwb_column("a.nwb", "kind", place)]
    assert category_names(ds, "kind") == theirs


@pytest.mark.parametrize(
    ("join", "options"),
    [("files", {}), ("files", {"fields": "df/axis1_label0"}), ("groups", {}), ("groups", {"root": "run*"})],
    ids=str,
)
def test_levels_of_a_multiindex_that_differ_are_refused(join, options):
    indexes = [pd.MultiIndex.from_product([subjects, ["am", "pm"]]) for subjects in ([3, 4], [4, 5])]
    sources = as_pandas(join, "fixed", *(pd.DataFrame({"pulse": np.arange(4.0)}, index) for index in indexes))
    message = refused(sources, **options)
    assert naming(message, "axis1_(label|level)0", *PLACES)
    assert not naming(message, "axis1_(label|level)1")


# Coordinates and dimensions


def sites(start, names):
    return stations(start, site=("station", names))


def grid(start, *dimensions):
    return xr.Dataset({"rain": (("time", *dimensions), np.ones((4, 3, 3)))}, {"time": pd.date_range(start, periods=4)})


def forecast(start, unit):
    return stations(start).rename(station="step").assign_coords(step=pd.to_timedelta([0, 1, 2], unit))


def measured_in(start, units):
    dataset = stations(start)
    dataset["rain"].attrs["units"] = units
    return dataset


REORDERED = {
    "site": (sites(EARLIER, ["Oslo", "Bern", "Graz"]), sites(LATER, ["Graz", "Oslo", "Bern"])),
    "station": (stations(station=[11, 12, 13]), stations(LATER, station=[13, 12, 11])),
    "dimensions": (grid(EARLIER, "lat", "lon"), grid(LATER, "lon", "lat")),
}
DIFFERENT = {
    "site": (sites(EARLIER, ["Oslo", "Bern", "Graz"]), sites(LATER, ["Oslo", "Bern", "Linz"])),
    "station": (stations(station=[11, 12, 13]), stations(LATER, station=[11, 12, 14])),
    "step": (forecast(EARLIER, "D"), forecast(LATER, "h")),
    "level": (stations(level=500), stations(LATER, level=850)),
    "units": (measured_in(EARLIER, "mm"), measured_in(LATER, "inch")),
}
ONE_CLOCK = {"encoding": {"time": {"units": "days since 2000-01-01"}}}


@pytest.mark.parametrize("thing", REORDERED)
@pytest.mark.parametrize(
    ("join", "options"),
    [
        ("files", {}),
        ("files", {"fields": "rain"}),
        ("files", {"root": "/", "fields": "rain"}),
        ("groups", {}),
        ("groups", {"root": "run*", "fields": "rain"}),
    ],
    ids=str,
)
def test_another_order_is_refused(thing, join, options):
    message = refused(as_netcdf(join, *REORDERED[thing], **ONE_CLOCK), **options)
    assert naming(message, thing, "another order", *PLACES)


@pytest.mark.parametrize("thing", DIFFERENT)
@pytest.mark.parametrize(
    ("join", "options"),
    [
        ("files", {}),
        ("files", {"decode": False}),
        ("files", {"fields": "rain"}),
        ("groups", {}),
        ("groups", {"root": "run*", "fields": "rain"}),
    ],
    ids=str,
)
def test_what_differs_in_netcdf_is_refused_with_both_places(thing, join, options):
    assert naming(refused(as_netcdf(join, *DIFFERENT[thing], **ONE_CLOCK), **options), thing, *PLACES)


def test_a_coordinate_of_no_converted_field_may_differ():
    assert with_warnings(as_netcdf("files", *REORDERED["site"], **ONE_CLOCK), fields="time")[1] == []


# The order of time


@pytest.mark.parametrize("clocks", [{}, ONE_CLOCK], ids=["own origins", "one origin"])
@pytest.mark.parametrize("options", [{}, {"fields": ["rain", "time"]}], ids=str)
def test_time_that_goes_back_between_files_that_are_named_one_by_one_is_named(clocks, options):
    files = [
        netcdf(f"{month}.nc", stations(start), **clocks) for month, start in {"apr": LATER, "mar": EARLIER}.items()
    ]
    assert naming(warned(files, **options), "time goes back", *files)
    assert warned(files[::-1], "in_order", **options) == warned("*.nc", "found", **options) == []


@pytest.mark.parametrize("options", [{}, {"root": "run*", "fields": ["rain", "time"]}], ids=str)
def test_time_that_goes_back_between_groups_is_named(options):
    _, warnings = with_warnings(as_netcdf("groups", stations(LATER), stations()), **options)
    assert naming(warnings, "time goes back", *PLACES)


def test_time_that_goes_back_between_files_of_one_step_is_named():
    steps = [grid(start, "lat", "lon").isel(time=0) for start in (LATER, EARLIER)]
    assert naming(with_warnings(as_netcdf("files", *steps))[1], "time goes back", *PLACES)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("decode", [False, None])
@pytest.mark.parametrize("second", [LATER, EARLIER], ids=["rising", "ensemble"])
def test_times_that_rise_or_start_together_give_no_warning(second, decode, join):
    assert with_warnings(as_netcdf(join, stations(), stations(second), **ONE_CLOCK), decode=decode)[1] == []


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("format", ["fixed", "table"])
@pytest.mark.parametrize("second", ["2021-02-01", EARLIER, LATER])
def test_a_date_index_is_named_only_if_it_goes_back(second, format, join):
    frames = [stations(start)["rain"].to_pandas() for start in (EARLIER, second)]
    _, warnings = with_warnings(as_pandas(join, format, *frames))
    assert warnings == naming(warnings, "time goes back", *PLACES)
    assert len(warnings) == (second < EARLIER)


# Scales and rates of NWB

RECORDINGS = {
    "channel_conversion": [{"channel_conversion": [1.0, 2.0, 2.0]}, {"channel_conversion": [1.0, 2.0, 5.0]}],
    "conversion": [{"conversion": 1e-6}, {"conversion": 1e-3}],
    "rate": [{"rate": 1000.0}, {"rate": 2500.0}],
}


def assert_in_volts(ours, *series):
    """`series` are pairs of a file and a name."""
    for (file, name), part in zip(series, np.split(ours, len(series)), strict=True):
        with pynwb.NWBHDF5IO(file) as io:
            np.testing.assert_allclose(part, io.read().acquisition[name].get_data_in_units(), rtol=1e-6)


@pytest.mark.parametrize("thing", RECORDINGS)
def test_recordings_come_on_one_scale_or_are_refused(thing):
    files = [nwb(f"{place}.nwb", voltages(**how)) for place, how in zip(PLACES, RECORDINGS[thing], strict=True)]
    selections = [{}, {"fields": "acquisition/probe/data"}, {"root": "acquisition/probe", "fields": "data"}]
    for number, options in enumerate(selections):
        decode = None if thing == "rate" else False
        assert naming(refused(files, f"raw{number}", decode=decode, **options), thing, *PLACES), options
        if thing != "rate":
            ds, warnings = with_warnings(files, f"out{number}", **options)
            assert_in_volts(ds.column(*ds.fields), *((file, "probe") for file in files))
            assert warnings == []


@pytest.mark.parametrize("thing", RECORDINGS)
def test_the_series_of_a_session_come_on_one_scale_or_are_refused(thing):
    nwb("a.nwb", *(voltages(place, **how) for place, how in zip(PLACES, RECORDINGS[thing], strict=True)))
    options = {"root": "acquisition/*", "fields": "data"}
    assert naming(refused("a.nwb", "raw", decode=None if thing == "rate" else False, **options), thing, *PLACES)
    if thing != "rate":
        assert_in_volts(with_warnings("a.nwb", **options)[0].column("data"), *(("a.nwb", place) for place in PLACES))


# Attributes and side arrays, in any file


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("units", ["mV", "uV"]),
        ("gain", [1.0, 20.0]),
        ("gain", [None, 20.0]),
        ("class_ids", [[3, 7], [7, 3]]),
        ("param_id", [130, 157]),
        ("colour_space", ["RGB", "BGR"]),
        ("is_normalised", [True, False]),
    ],
    ids=str,
)
def test_a_setting_of_a_field_that_differs_is_refused(name, values, join):
    assert naming(as_plain(join, name, values, outcome=refused), name, *PLACES)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("units", [None, "mV"]),
        ("mean", [0.0, 50.0]),
        ("black_level", [[0, 0, 0], [0, 16, 0]]),
    ],
    ids=str,
)
def test_any_other_attribute_of_a_field_that_differs_is_named(name, values, join):
    assert naming(as_plain(join, name, values), name, *PLACES)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    "name", ["history", "creation_date", "date_created", "id", "uuid", "comment", "actual_range", "seed", "n_samples"]
)
def test_bookkeeping_may_differ(name, join):
    assert as_plain(join, name, [[0, 1], [0, 2]] if name == "actual_range" else ["first", "second"]) == []


@pytest.mark.parametrize(
    "values", [[np.nan, np.nan], [np.float32(2), np.int64(2)], ["mV", np.bytes_("mV")], [[1.0, np.nan]] * 2], ids=str
)
def test_equal_attributes_agree_however_they_are_stored(values):
    assert as_plain("files", "level", values) == []


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("sample", [None, "segment"])
def test_an_attribute_that_is_taken_as_a_field_may_differ(sample, join):
    assert as_plain(join, "gain", [1.0, 20.0], fields=["x", "g=x@gain"], sample=sample) == []
    assert set(ShardDataset("shards").column("g")) == {1.0, 20.0}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("where", [{"sample": "segment"}, {"holder": "."}], ids=["of a sample", "of a segment"])
@pytest.mark.parametrize(
    ("name", "values", "is_refused"),
    [
        ("units", ["mV", "uV"], True),
        ("scale", [1.0, 0.5], True),
        ("gain", [1.0, 20.0], True),
        ("sampling_rate", [100, 250], True),
        ("classes", [["cat", "dog"], ["dog", "cat"]], True),
        ("channel_order", ["ZNE", "ENZ"], True),
        ("class_to_idx", ['{"cat": 0}', '{"cat": 1}'], True),
        ("magnitude", [2.5, 4.0], False),
        ("operator", ["Ada", "Bo"], False),
    ],
    ids=str,
)
def test_attributes_of_one_sample_or_segment_are_compared_if_they_say_how_to_read(
    name, values, is_refused, where, join
):
    if is_refused:
        assert naming(as_plain(join, name, values, outcome=refused, **where), name, *PLACES)
    else:
        assert as_plain(join, name, values, **where) == []


@pytest.mark.parametrize("join", JOINS)
def test_rows_must_have_one_spacing(join):
    assert naming(as_plain(join, "element_size_um", [0.5, 2.0], ".", refused), "element_size_um", *PLACES)


@pytest.mark.parametrize("join", JOINS)
def test_a_scan_that_is_one_sample_may_have_its_own_spacing(join):
    assert as_plain(join, "element_size_um", [0.5, 2.0], sample="segment") == []


@pytest.mark.parametrize(
    ("name", "values", "is_refused"),
    [
        ("channel_names", [[b"Fz", b"Cz", b"Pz"], [b"Fz", b"Cz", b"Oz"]], True),
        ("wavelengths", [[450.0, 550.0, 650.0], [450.0, 550.0, 850.0]], True),
        ("class_names", [[b"cat", b"dog"], [b"cat", b"fox"]], True),
        ("sampling_rate", [100.0, 250.0], True),
        ("wavelengths", [[450.0, 550.0, 650.0]] * 2, False),
        ("label_list", [[b"cat", b"dog"], [b"dog", b"cat"]], True),
        ("init_state", [[0.5, 0.25, 1.0], [0.75, 0.5, 0.0]], False),
        ("seed", [1, 2], False),
        ("losses", [[0.5, 0.25], [0.75, 0.5]], False),
    ],
    ids=str,
)
def test_a_side_array_that_differs_is_refused_if_it_says_how_to_read(name, values, is_refused):
    files = [write(f"{at}.h5", {"x": np.ones((10, 3)), name: value}) for at, value in zip(PLACES, values, strict=True)]
    assert naming(refused(files), name, *PLACES) if is_refused else warned(files) == []


def test_settings_in_a_group_of_their_own_are_compared():
    files = [set_attrs(write(f"{at}.h5", {"x": np.ones((9, 3)), "meta/n": 1}), "meta", fs=fs) for at, fs in RATES]
    assert naming(refused(files), "fs", *PLACES)


RATES = list(zip(PLACES, (100, 500), strict=True))


@pytest.mark.parametrize("parallel", [70.0, 30.0])
def test_a_projection_that_differs_is_refused(parallel):
    datasets = [stations(EARLIER), stations(LATER)]
    for dataset, own in zip(datasets, (70.0, parallel), strict=True):
        dataset["crs"] = xr.DataArray(0, attrs={"grid_mapping_name": "polar_stereographic", "standard_parallel": own})
        dataset["rain"].attrs["grid_mapping"] = "crs"
    files = as_netcdf("files", *datasets, **ONE_CLOCK)
    assert naming(refused(files), "crs", *PLACES) if parallel != 70 else warned(files) == []


def test_a_constant_variable_in_another_order_is_only_a_warning():
    heights = {EARLIER: [10.0, 30.0, 20.0], LATER: [10.0, 20.0, 30.0]}
    datasets = [stations(start).assign(height=("station", each)) for start, each in heights.items()]
    assert naming(with_warnings(as_netcdf("files", *datasets, **ONE_CLOCK))[1], "height", *PLACES)


@pytest.mark.parametrize("format", ["fixed", "table"])
@pytest.mark.parametrize("second", ["M", "D"])
def test_periods_of_another_length_are_refused(second, format):
    frames = [pd.DataFrame({"v": 1.0}, pd.period_range("2020-01", periods=4, freq=each)) for each in ("M", second)]
    files = as_pandas("files", format, *frames)
    assert naming(refused(files), "periods", "MonthEnd", "Day") if second == "D" else warned(files) == []


def test_times_with_and_without_a_zone_are_refused():
    frames = [pd.DataFrame({"at": pd.date_range(EARLIER, periods=4, tz=zone)}) for zone in (None, "Asia/Tokyo")]
    assert naming(refused(as_pandas("files", "table", *frames)), "zones", *PLACES)


def test_ordered_categories_that_differ_are_refused():
    grades = [pd.Categorical(["lo", "hi"], names, ordered=True) for names in (["lo", "hi"], ["lo", "mid", "hi"])]
    files = [h5ad(f"{place}.h5ad", grade=grade) for place, grade in zip(PLACES, grades, strict=True)]
    assert naming(refused(files), "ordered categories", *PLACES)
    frames = [pd.DataFrame({"grade": grade, "x": 1.0}) for grade in grades]
    assert naming(refused(as_pandas("files", "table", *frames), "frames"), "ordered categories", *PLACES)


def test_cells_of_which_only_some_are_logarithms_are_refused():
    files = [h5ad(f"{place}.h5ad", n=[1, 2]) for place in PLACES]
    with h5py.File(files[1], "a") as file:
        anndata.io.write_elem(file["uns"], "log1p", {"base": 2})
    assert naming(refused(files), "log1p", *PLACES)


@pytest.mark.parametrize("second", [100.2, 500])
def test_timestamps_of_another_rate_are_refused(second):
    def series(rate):
        made = pynwb.TimeSeries(name="speed", data=np.ones(50), unit="m/s", timestamps=np.arange(50) / rate)
        return lambda session: session.add_acquisition(made)

    files = [nwb(f"{at}.nwb", series(rate)) for at, rate in zip(PLACES, (100, second), strict=True)]
    assert naming(refused(files), "timestamps", *PLACES) if second == 500 else warned(files) == []


@pytest.mark.parametrize("format", ["fixed", "table"])
def test_windows_end_at_a_gap_in_a_date_index(format):
    frames = [stations(start, 20)["rain"].to_pandas() for start in (EARLIER, "2022-03-01")]
    ds, _ = with_warnings(as_pandas("files", format, *frames))
    assert len(Windows(ds, 4, cross_segments=True)) == 2 * (20 - 3)
    assert len(Windows(ds, 4, cross_segments=True, spacing=False)) == 40 - 3


# Inputs and targets

INPUTS = np.arange(1.0, 13)[:, None, None] * np.ones((4, 4))


def plain_and_suggested(source):
    return converted(source, out="plain", split="all")[0], as_suggested(inspected(source))


def assert_side_by_side(ds, inputs):
    """One field has the inputs, and another their negatives."""
    assert len(ds) == len(inputs)
    columns = [ds.column(field) for field in ds.fields]
    (ours,) = (each for each in columns if np.array_equal(np.sort(each, axis=0), inputs))
    assert any(np.array_equal(each, -ours) for each in columns)


@pytest.mark.parametrize(
    "parts",
    [
        {("x_train.h5", "y_train.h5"): INPUTS},
        {("x_train.h5", "y_train.h5"): INPUTS[:8], ("x_test.h5", "y_test.h5"): INPUTS[8:]},
        {("images/0.h5", "masks/0.h5"): INPUTS[:7], ("images/1.h5", "masks/1.h5"): INPUTS[7:]},
    ],
    ids=["one pair", "splits", "folders"],
)
@pytest.mark.parametrize("folder", ["raw", "my data"])
def test_targets_that_follow_their_inputs_are_paired_with_them(parts, folder):
    for (inputs, targets), values in parts.items():
        write(f"{folder}/{inputs}", {"data": values})
        write(f"{folder}/{targets}", {"data": -values})
    for ds in plain_and_suggested(folder):
        assert_side_by_side(ds, INPUTS)


@pytest.mark.parametrize("format", ["fixed", "table"])
def test_series_of_inputs_and_targets_are_paired(format):
    inputs = pd.Series([1.5, 2.5, 4.5, 8.5], [20, 21, 22, 23])
    inputs.to_hdf("a.h5", key="X", format=format)
    (-inputs).to_hdf("a.h5", key="y", format=format)
    for ds in plain_and_suggested("a.h5"):
        assert_side_by_side(ds, pd.read_hdf("a.h5", "X").to_numpy())


@pytest.mark.parametrize("names", [("part_a", "part_b"), ("x_1", "x_2"), ("monday/0", "tuesday/0")], ids=str)
def test_files_of_one_kind_are_not_taken_for_inputs_and_targets(names):
    ds, warnings = with_warnings([write(f"{name}.h5", {"data": INPUTS}) for name in names])
    assert (len(ds), list(ds.fields), warnings) == (2 * len(INPUTS), ["data"], [])


# Files that agree


def test_fifty_files_whose_history_differs_give_no_warning():
    for number, start in enumerate(pd.date_range("2021-01-01", periods=50, freq="4D")):
        dataset = sites(start, ["Oslo", "Bern", "Graz"]).assign_attrs(history=f"{start}: merged part {number}")
        dataset["rain"].attrs = {"units": "mm", "history": f"{start}: regridded"}
        netcdf(f"{number}.nc", dataset, **ONE_CLOCK)
    for decode in (False, None):
        ds, warnings = with_warnings("*.nc", f"out_{decode}", decode=decode)
        assert (len(ds), warnings) == (200, [])


def counts(words):
    return np.arange(5 * len(words), dtype="i4").reshape(-1, 5) % 3


def table(path, words):
    with tables.open_file(path, "w") as file:
        rows = np.rec.fromarrays([np.array(words, "S"), np.arange(len(words))], names="word,count")
        file.create_table("/", "events", rows).attrs.units = "mm"
    return path


def frame(format, text):
    def save(path, words):
        index = pd.date_range("2021-01-01", periods=len(words)) + pd.Timedelta(days=20 * len(words))
        columns = {"count": range(len(words)), "height": 1.5}
        pd.DataFrame(columns | text(words), index).to_hdf(path, key="df", format=format, data_columns=["word"])
        return path

    return save


def labelled_rain(path, words):
    dataset = stations(f"2021-{len(words):02}-01", len(words), site=("station", ["Oslo", "Bern", "Graz"]))
    return netcdf(path, dataset.assign(word=("time", words)), **ONE_CLOCK)


AGREEING = {
    "plain": lambda path, words: set_attrs(
        write(path, {"x": counts(words), "word": np.array(words, "S")}), "x", gain=2
    ),
    "AnnData": lambda path, words: h5ad(
        path, scipy.sparse.csr_matrix(counts(words)), word=words, kind=pd.Categorical(words)
    ),
    "10x": lambda path, words: writers.ten_x(path, counts(words), barcode=words[-1]),
    "Loom": lambda path, words: writers.loom(path, counts(words), barcode=words[-1]),
    "netCDF": labelled_rain,
    "MATLAB": lambda path, words: writers.matlab(path, x=counts(words), word=writers.cell_array(words), rate=30.0),
    "pandas fixed": frame("fixed", lambda words: {}),
    "pandas table": frame("table", lambda words: {"word": words, "remark": words, "kind": pd.Categorical(words)}),
    "PyTables": table,
    "NWB table": lambda path, words: nwb(path, intervals(word=words, cues=[[1, 2]] * len(words), ragged=["cues"])),
    "NWB series": lambda path, words: nwb(
        path, voltages(steps=50 * len(words), conversion=1e-6, channel_conversion=[1.0, 2.0, 2.0])
    ),
}


@pytest.mark.parametrize("convention", AGREEING)
def test_files_that_differ_only_in_rows_and_text_widths_give_no_warning(convention):
    suffix = ".mat" if convention == "MATLAB" else ".nwb" if "NWB" in convention else ".h5"
    files = [AGREEING[convention](f"{rows}{suffix}", ["w" * (1 + row) for row in range(rows)]) for rows in (7, 11)]
    ds, warnings = with_warnings(files)
    assert (len(ds.segments), warnings) == (2, [])
