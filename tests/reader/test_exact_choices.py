"""Windows, selections and joins take exactly the rows that are meant, or refuse."""

import contextlib
import warnings

import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, Windows, convert

pd = pytest.importorskip("pandas")

DAY = np.timedelta64(1, "D")


def dataset(folder, **datasets):
    convert(write(folder / "a.h5", datasets), folder / "out", root="/")
    return ShardDataset(folder / "out")


def weather(folder, *files, **options):
    """A netCDF file for each array of times."""
    xarray = pytest.importorskip("xarray")
    (folder / "raw").mkdir()
    for number, times in enumerate(files):
        variables = {"rain": ("time", np.ones(len(times)))}
        xarray.Dataset(variables, {"time": np.array(times, "M8[ns]")}).to_netcdf(folder / f"raw/{number}.nc")
    convert(folder / "raw", folder / "out", **options)
    return ShardDataset(folder / "out", ["rain", "_index"])


def runs(first, *lengths):
    return [np.datetime64(start) + np.arange(length) for start, length in zip(first.split(), lengths, strict=True)]


def windows_within(lengths, size):
    """The rows of each window that lies within one of the runs of these lengths."""
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [window.tolist() for run in rows for window in np.lib.stride_tricks.sliding_window_view(run, size)]


def rows_of(windows):
    return windows.column("_index").tolist()


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    "first",
    ["2020-01-01 2020-06-01", "2020-01-01 2020-01-12", "2020-01-01T00 2020-01-01T13", "2020-01 2021-03"],
    ids=["months of days", "one day", "hours", "monthly"],
)
def test_windows_never_step_over_a_gap_in_regular_times(tmp_path, first, decode):
    ds = weather(tmp_path, np.concatenate(runs(first, 10, 8)), decode=decode)
    assert rows_of(Windows(ds, 3)) == windows_within([10, 8], 3)


def test_windows_go_from_file_to_file_only_where_time_does(tmp_path):
    ds = weather(tmp_path, *runs("2020-01-01 2020-01-11 2020-06-01", 10, 5, 8))
    assert rows_of(Windows(ds, 3, cross_segments=True)) == windows_within([15, 8], 3)


def test_offsets_and_padding_end_at_a_gap(tmp_path):
    ds = weather(tmp_path, np.concatenate(runs("2020-01-01 2020-06-01", 10, 8)))
    assert rows_of(Windows(ds, {"_index": [-1, 2]})) == [[rows[0], rows[3]] for rows in windows_within([10, 8], 4)]

    padded = Windows(ds, {"_index": [0, 1]}, pad="edge")
    assert rows_of(padded)[8:11] == [[8, 9], [9, 9], [10, 11]]
    assert padded[9]["_mask"]["_index"].tolist() == [True, False]


def test_windows_never_step_over_a_gap_in_the_index_of_a_data_frame(tmp_path):
    pytest.importorskip("tables")
    index = pd.DatetimeIndex(np.concatenate(runs("2020-01-01 2020-06-01", 10, 8)))
    pd.DataFrame({"rain": np.ones(18)}, index).to_hdf(tmp_path / "a.h5", key="df", format="table")
    convert(tmp_path / "a.h5", tmp_path / "out")
    assert rows_of(Windows(ShardDataset(tmp_path / "out", ["_index"]), 3)) == windows_within([10, 8], 3)


def test_windows_that_fit_between_no_two_gaps_are_refused_with_remedies_that_work(tmp_path):
    ds = weather(tmp_path, pd.bdate_range("2024-01-01", periods=20))
    assert rows_of(Windows(ds, 5)) == windows_within([5] * 4, 5)
    with pytest.raises(H5ConvertError, match=r"no window of 6 rows.*gaps.*spacing=False.*spacing=\{"):
        Windows(ds, 6)
    for spacing in (False, {"time": (DAY, 3 * DAY)}):
        assert rows_of(Windows(ds, 6, spacing=spacing)) == windows_within([20], 6)


def test_without_spacing_windows_step_over_gaps_in_silence(tmp_path):
    ds = weather(tmp_path, np.concatenate(runs("2020-01-01 2020-06-01", 10, 8)))
    with warnings.catch_warnings(action="error"):
        assert rows_of(Windows(ds, 3, spacing=False)) == windows_within([18], 3)


@pytest.mark.parametrize(
    "times",
    [
        np.datetime64("2020-01") + np.arange(18),
        np.datetime64("2020-01-01T00:00:00") + 600 * np.arange(18) + np.arange(18) % 3,
        np.datetime64("2020-01-01T00:00:00") + np.cumsum(2 ** (np.arange(18) * 7 % 18)),
    ],
    ids=["months", "jitter", "events"],
)
def test_uneven_times_without_a_gap_lose_no_window(tmp_path, times):
    assert rows_of(Windows(weather(tmp_path, times), 3)) == windows_within([18], 3)


@pytest.mark.parametrize("dtype", ["i8", "f8", "f4"])
@pytest.mark.parametrize("most", [8, 1e9, np.inf])
def test_a_step_below_the_least_is_left_out_however_large_the_most(tmp_path, dtype, most):
    times = np.array([0, 5, 11, 12, 17, 17, 25, 29, 34], dtype)
    steps = np.diff(times)
    windows = Windows(dataset(tmp_path, t=times), {"_index": 2}, spacing={"t": (5, most)})
    assert windows.column("_index")[:, 0].tolist() == np.flatnonzero(steps >= 5).tolist()


def test_a_step_just_above_a_large_most_is_left_out(tmp_path):
    ds = dataset(tmp_path, t=np.cumsum([0, 5, 10**9, 10**9 + 1, 5]))
    assert rows_of(Windows(ds, {"_index": 2}, spacing={"t": (5, 10**9)})) == [[0, 1], [1, 2], [3, 4]]


def test_a_duration_below_the_least_is_left_out_however_large_the_most(tmp_path):
    second = np.timedelta64(1, "s")
    ds = weather(tmp_path, np.datetime64("2020-01-01") + second * np.array([0, 5, 6, 11, 99]), decode=True)
    assert rows_of(Windows(ds, 2, spacing={"time": (5 * second, 365 * DAY)})) == [[0, 1], [2, 3], [3, 4]]


GOOD = np.array([0, 1, 1, 0, 1, 1])


@pytest.mark.parametrize(
    "flags",
    [GOOD, GOOD.astype("u1"), GOOD.tolist(), pd.Series(GOOD), np.ones(6, int), np.zeros(6, int)],
    ids=["int64", "uint8", "list", "Series", "all ones", "all zeros"],
)
def test_a_0_or_1_for_each_sample_is_no_mask(tmp_path, flags):
    ds = dataset(tmp_path, good=GOOD)
    with pytest.raises(H5ConvertError, match="bool"):
        ds.select(flags)


def test_a_0_or_1_for_each_sample_of_a_view_is_no_mask(tmp_path):
    view = dataset(tmp_path, good=GOOD).select(slice(4))
    with pytest.raises(H5ConvertError, match="bool"):
        view.select(view.column("good"))


def test_masks_and_true_indices_select_as_in_numpy(tmp_path):
    ds = dataset(tmp_path, good=GOOD)
    for rows in (GOOD.astype(bool), [0, 1], [1, 1, 0], [0, 1, 1, 0, 1, 2]):
        assert ds.select(rows).column("_index").tolist() == np.arange(6)[rows].tolist()
    assert ds.select(slice(2)).select([1, 0]).column("_index").tolist() == [1, 0]


def files(folder, *names):
    for name in names:
        write(folder / "raw" / name, {"x": [1, 2]})
    convert(folder / "raw", folder / "out", root="/")
    return ShardDataset(folder / "out")


@pytest.mark.parametrize(
    ("sources", "keys"),
    [
        (["val/a.h5"], ["train/a.h5"]),
        (["val/a.h5", "val/b.h5"], ["train/a.h5", "val/b.h5"]),
        (["val/a.h5", "val/b.h5"], ["/data/train/a.h5", "/data/train/b.h5"]),
        (["val/a.h5", "val/b.h5"], ["train\\a.h5", "train\\b.h5"]),
        (["2021/north/a.h5", "2021/south/a.h5"], ["2020/north/a.h5", "2020/south/a.h5"]),
    ],
    ids=["one file", "one of two", "absolute", "backslashes", "further up"],
)
def test_a_file_does_not_take_the_row_of_its_namesake_in_another_folder(tmp_path, sources, keys):
    ds = files(tmp_path, *sources)
    with pytest.raises(H5ConvertError, match=r"a\.h5"):
        ds.join({"_file": keys, "y": range(len(keys))}, on="_file")


@pytest.mark.parametrize("above", ["", "raw/", "{}/raw/"], ids=["its folder", "two folders", "absolute"])
def test_a_file_takes_its_own_row_of_a_table_that_also_has_its_namesakes(tmp_path, above):
    ds = files(tmp_path, "val/a.h5", "val/b.h5")
    keys = [above.format(tmp_path) + key for key in ("train/a.h5", "val/a.h5", "val/b.h5", "train/b.h5")]
    assert ds.join({"_file": keys, "y": [1, 2, 3, 4]}, on="_file").column("y").tolist() == [2, 2, 3, 3]


@pytest.mark.filterwarnings("ignore")
def test_a_file_with_only_a_namesake_in_the_table_is_dropped(tmp_path):
    ds = files(tmp_path, "val/a.h5", "val/b.h5")
    joined = ds.join({"_file": ["train/a.h5", "val/b.h5"], "y": [1, 2]}, on="_file", missing="drop")
    assert joined.column("y").tolist() == [2, 2]


LONG, HUGE = 2**53 + 1, 2**63 + 1


@pytest.mark.parametrize(
    "values",
    [
        [LONG, None],
        [-LONG, float("nan")],
        pd.array([LONG, None], "Int64"),
        pd.array([HUGE, None], "UInt64"),
        [LONG, 0.5],
        [HUGE, 1],
        [HUGE, -1],
    ],
    ids=["None", "NaN", "Int64", "UInt64", "a fraction", "above int64", "above int64 and below 0"],
)
def test_a_long_integer_in_a_table_is_exact_or_refused(tmp_path, values):
    ds = dataset(tmp_path, id=[0, 1])
    try:
        joined = ds.join({"id": [0, 1], "serial": values}, on="id")
    except H5ConvertError as refusal:
        assert "serial" in str(refusal)
    else:
        assert int(joined.column("serial")[0]) == int(values[0])


def test_short_integers_beside_a_missing_value_need_no_remedy(tmp_path):
    table = pd.DataFrame({"id": [0, 1], "age": pd.array([41, None], "Int64")})
    np.testing.assert_array_equal(dataset(tmp_path, id=[0, 1]).join(table, on="id").column("age"), [41, np.nan])


@pytest.mark.parametrize(
    ("stored", "keys"),
    [
        (np.array([HUGE - 1, HUGE, 7], "u8"), [HUGE, 7]),
        (np.array([HUGE - 1, HUGE, 7], "u8"), [HUGE, 7, -1]),
        (np.array([HUGE - 1, HUGE, 7], "u8"), pd.array([HUGE, 7, None], "UInt64")),
        (np.array([HUGE - 1, HUGE, 7], "u8"), np.array([HUGE, 7], "u8")),
        (np.array([2**64 - 1, 7], "u8"), np.array([-1, 7])),
        (np.array([-1, 7]), np.array([2**64 - 1, 7], "u8")),
        (np.array([LONG - 1, LONG, 7]), [LONG, 7, None]),
        (np.array([LONG - 1, LONG, 7]), [LONG, 7.0]),
    ],
    ids=["list", "below 0", "UInt64", "uint64", "wraps up", "wraps down", "None", "a float"],
)
def test_a_long_key_never_takes_the_row_of_its_neighbour(tmp_path, stored, keys):
    ds = dataset(tmp_path, id=stored)
    rows = {int(key): row for row, key in enumerate(keys) if not pd.isna(key)}
    with contextlib.suppress(H5ConvertError):
        joined = ds.join({"id": keys, "row": range(len(keys))}, on="id", missing="drop")
        found = dict(zip(joined.column("id").tolist(), joined.column("row").tolist(), strict=True))
        assert found == {key: rows[key] for key in stored.tolist() if key in rows}
