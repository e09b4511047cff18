"""pandas, PyTables and NWB files give rows, and are compared with what those libraries read back."""

import datetime
import pickle

import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest
import tables
from layout_support import as_suggested, converted, equal, inspected, refusal
from support import write

pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")


def people(rng, rows=None):
    rows = rows or int(rng.integers(1, 30))
    columns = {"age": rng.integers(0, 80, rows), "height": rng.random(rows), "hours": rng.integers(0, 60, rows)}
    return pd.DataFrame(columns, index=rng.permutation(rows) + 100)


def save(path, format="table", **frames):
    with pd.HDFStore(path, "w") as store:
        for key, frame in frames.items():
            store.put(key, frame, format=format)
    return path


@pytest.mark.parametrize("seed", [0, 2])
def test_rows_of_a_table_equal_what_pandas_reads(seed, tuning):
    rng = np.random.default_rng(seed)
    files = [f"{number}.h5" for number in range(1 + seed)]
    for file in files:
        frame = people(rng)
        frame["name"] = ["é" * length for length in rng.integers(1, 5, len(frame))]
        frame["seen"] = pd.to_datetime(rng.integers(0, 2**60, len(frame)))
        frame.to_hdf(file, key="df", format="table", data_columns=["name", "seen"], complevel=seed)

    ds, printed = converted(*files, "--shard-size", "256")

    theirs = pd.concat(map(pd.read_hdf, files))
    blocks = {"index": theirs.index, "values_block_0": theirs[["age", "hours"]], "values_block_1": theirs[["height"]]}
    blocks |= {"name": theirs["name"], "seen": theirs["seen"]}
    assert list(ds.fields) == [f"df/table/{name}" for name in blocks]
    for name, values in blocks.items():
        equal(ds.column(f"df/table/{name}"), values.to_numpy())
    assert not ds.arrays
    assert "values_block_0 holds age, hours" in printed


@pytest.mark.parametrize("seed", range(2))
def test_rows_of_the_fixed_format_equal_what_pandas_reads(seed):
    rng = np.random.default_rng(seed)
    files = [save(f"{number}.h5", "fixed", df=people(rng, 2 + number)) for number in range(1 + seed)]
    ds, _ = converted(*files)
    theirs = pd.concat(map(pd.read_hdf, files))
    assert list(ds.fields) == ["df/axis1", "df/block0_values", "df/block1_values"]
    equal(ds.column("df/axis1"), theirs.index)
    for block in ("df/block0", "df/block1"):
        equal(ds.column(f"{block}_values"), theirs[list(ds.arrays[f"{block}_items"][:])].to_numpy())


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def test_pickled_columns_are_refused_and_never_unpickled(rng, monkeypatch):
    frame = people(rng, 6).assign(income=["low", "high"] * 3)
    save("fixed.h5", "fixed", df=frame)
    save("table.h5", df=frame)
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    message = refusal("fixed.h5")
    assert all(word in message for word in ("income", 'format="table"', "--exclude df/block2_values"))
    ds, _ = converted("fixed.h5", "--exclude", "df/block2_values")
    assert (len(ds), list(ds.fields)) == (6, ["df/axis1", "df/block0_values", "df/block1_values"])
    assert "holds income" in converted("table.h5")[1]


@pytest.mark.parametrize("format", ["table", "fixed"])
def test_columns_in_another_order_are_refused_with_both_names(format, rng):
    frame = people(rng)
    message = refusal(save("a.h5", format, df=frame), save("b.h5", format, df=frame[["hours", "height", "age"]]))
    assert all(word in message for word in ("columns", "another order", "a.h5", "b.h5"))


@pytest.mark.parametrize("format", ["table", "fixed"])
def test_columns_of_a_multiindex_are_named_and_compared_by_all_levels(format, rng):
    frame = pd.DataFrame(rng.random((5, 4)), columns=pd.MultiIndex.from_product([["left", "right"], ["x", "y"]]))
    ds, printed = converted(save("a.h5", format, df=frame))
    equal(ds.column("df/table/values_block_0" if format == "table" else "df/block0_values"), frame.to_numpy())
    assert f"holds {', '.join(map('/'.join, frame.columns))}" in printed
    message = refusal("a.h5", save("b.h5", format, df=frame.iloc[:, [1, 0, 3, 2]]))
    assert all(word in message for word in ("columns", "another order", "a.h5", "b.h5"))


@pytest.mark.parametrize("format", ["table", "fixed"])
def test_keys_are_side_by_side_only_if_all_levels_of_their_index_agree(format, rng):
    index = pd.MultiIndex.from_product([[1, 2], [10, 20, 30]], names=["site", "day"])
    x, y = pd.DataFrame(rng.random((6, 2)), index, ["a", "b"]), pd.DataFrame({"c": rng.random(6)}, index)
    assert len(converted(save("a.h5", format, x=x, y=y))[0]) == 6
    assert "frames that differ" in refusal(save("b.h5", format, x=x, y=y[::-1]))


def test_targets_under_another_key_in_another_file_are_paired(rng):
    frames = {key: pd.DataFrame(rng.random((6, 3))) for key in "xy"}
    files = [save(f"{key}_train.h5", "fixed", **{key: frame}) for key, frame in frames.items()]
    for ds in (converted(*files, out="plain")[0], as_suggested(inspected(*files))):
        equal(ds.column("x/block0_values"), frames["x"].to_numpy())
        equal(ds.column("y/y/block0_values"), frames["y"].to_numpy())


def test_categories_that_differ_get_one_numbering(rng):
    kinds = {"a.h5": ["x", "y", "x"], "b.h5": ["z", "y", "y"]}
    for file, values in kinds.items():
        people(rng, 3).assign(kind=pd.Categorical(values)).to_hdf(file, key="df", format="table", data_columns=["kind"])
    ds, _ = converted(*kinds)
    assert ds.enums["df/table/kind"] == {"x": 0, "y": 1, "z": 2}
    equal(ds.column("df/table/kind"), [0, 1, 0, 2, 1, 1])


def test_keys_with_the_same_columns_are_segments(rng):
    frames = {f"day{number}": people(rng) for number in (1, 2, 10)}
    ds, _ = converted(save("a.h5", **frames))
    assert [segment.path for segment in ds.segments] == ["/day1", "/day2", "/day10"]
    equal(ds.column("table/index"), pd.concat(frames.values()).index)

    ds, _ = converted(*(save(f"{key}.h5", **{key: frame}) for key, frame in frames.items()))
    equal(ds.column("table/index"), pd.concat(frames.values()).index)


def test_keys_with_the_same_index_stand_side_by_side(rng, tuning):
    frame = people(rng, 9)
    ds, _ = converted(save("a.h5", "fixed", X=frame, y=frame["height"] * 2))
    equal(ds.column("y/values"), frame["height"] * 2)
    assert len(ds.fields) == 5

    message = refusal(save("b.h5", "fixed", X=frame, y=frame["height"].iloc[[0, 1, 2, 3, 4, 5, 6, 8, 7]]))
    assert "-f X/block0_values" in message and "-f y/values" in message


def test_an_empty_frame_gives_no_sample(rng):
    assert "empty" in refusal(save("a.h5", "fixed", df=people(rng)[:0]))


def test_the_indexes_and_pickles_of_pytables_are_not_data():
    with tables.open_file("a.h5", "w") as file:
        table = file.create_table("/", "events", np.array([(n, n / 2) for n in range(7)], "i4, f8"))
        table.cols.f0.create_csindex()
        file.create_vlarray("/", "settings", tables.ObjectAtom()).append({"gain": 2})
    ds, printed = converted("a.h5")
    assert (list(ds.fields), list(ds.arrays)) == (["events/f0", "events/f1"], [])
    equal(ds.column("events/f0"), range(7))
    assert "/settings" in printed
    assert inspected("a.h5")["command"] == ["convert", "a.h5"]


def test_an_array_of_pytables_gives_what_was_appended():
    values = np.arange(24.0).reshape(4, 6)
    with tables.open_file("a.h5", "w") as file:
        file.create_earray("/", "x", tables.Float64Atom(), (4, 0)).append(values)
    equal(converted("a.h5")[0].column("x"), values.T)


def session(path, rng, units=True):
    file = pynwb.NWBFile("a session", path, datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    for name in ("speed", "pupil"):
        file.add_acquisition(pynwb.TimeSeries(name=name, data=rng.random((40, 2)), unit="m", rate=10.0))
    file.add_acquisition(pynwb.TimeSeries(name="licks", data=rng.random(40), unit="m", rate=3.0))
    for trial in range(3):
        file.add_trial(start_time=float(trial), stop_time=trial + 0.5, tags=["go"] * (1 + trial))
    if units:
        group = file.create_electrode_group("shank", "", "CA1", file.create_device("probe"))
        file.add_unit_column("quality", "")
        for spikes in [0, *rng.integers(0, 30, rng.integers(1, 5))][::-1]:
            intervals = rng.random((rng.integers(1, 4), 2))
            quality = str(rng.choice(["good", "mua"]))
            file.add_unit(
                spike_times=rng.random(spikes), obs_intervals=intervals, quality=quality, electrode_group=group
            )
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    return path


@pytest.mark.parametrize("seed", range(2))
def test_units_equal_what_pynwb_reads(seed):
    rng = np.random.default_rng(seed)
    files = [session(f"{number}.nwb", rng) for number in range(1 + seed)]

    ds, printed = converted(*files, "--shard-size", "256")

    theirs = []
    for file in files:
        with pynwb.NWBHDF5IO(file) as io:
            theirs += [(number, row) for number, row in io.read().units.to_dataframe().iterrows()]
    assert len(ds) == len(theirs)
    for sample, (number, row) in zip(ds, theirs, strict=True):
        assert sample.pop("units/id") == number
        assert sample.keys() == {"units/obs_intervals", "units/quality", "units/spike_times"}
        for field, value in sample.items():
            equal(value, row[field.removeprefix("units/")])
    assert "intervals/trials/start_time" in ds.arrays
    assert "holds nothing of acquisition/" in printed


def test_without_units_the_largest_series_is_read_with_those_on_its_clock(rng):
    found = inspected(session("a.nwb", rng, units=False))
    assert (found["samples"], list(found["fields"])) == (40, ["acquisition/pupil/data", "acquisition/speed/data"])
    (trials,) = (each for each in found["alternatives"] if each["samples"] == 3)
    equal(as_suggested(trials).column("intervals/trials/stop_time"), [0.5, 1.5, 2.5])


def test_an_index_alone_declares_a_ragged_column():
    write("a.nwb", {"units/id": range(4), "units/spike_times": np.arange(9.0), "units/spike_times_index": [1, 1, 4, 9]})
    with h5py.File("a.nwb", "a") as file:
        file["units/spike_times_index"].attrs["neurodata_type"] = "VectorIndex"
    ds, _ = converted("a.nwb")
    assert [sample["units/spike_times"].tolist() for sample in ds] == [[0], [], [1, 2, 3], [4, 5, 6, 7, 8]]


def test_a_column_that_moved_to_another_block_is_refused():
    pd.DataFrame({"a": [1, 2], "b": [1.0, 2.0]}).to_hdf("1.h5", key="df")
    pd.DataFrame({"a": [1, np.nan], "b": [1.0, 2.0]}).to_hdf("2.h5", key="df")
    assert "1.h5 has a, and 2.h5 has a, b" in refusal("1.h5", "2.h5")
    assert inspected("1.h5", "2.h5")["command"] is None
