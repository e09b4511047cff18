"""Windows at anchors, between gaps in time, and over views that are made of runs."""

import pickle
from datetime import timedelta

import numpy as np
import pytest
from observing import assert_goes_by_segment, identity
from support import write

from h5convert import Balanced, H5ConvertError, H5ConvertWarning, ShardDataset, ShardLoader, Windows, convert

quiet = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")


def dataset(folder, *times):
    """A file for each array of times."""
    for number, each in enumerate(times):
        write(folder / f"raw/{number}.h5", {"t": each})
    convert(folder / "raw", folder / "out")
    return ShardDataset(folder / "out", ["t", "_index", "_segment"])


def by_numpy(breaks, offsets, stride, pad, anchors):
    """The positions that each window has, and where they are real. A run ends after each true of `breaks`."""
    windows = []
    for run in np.split(np.arange(len(breaks) + 1), np.flatnonzero(breaks) + 1):
        fitting = [row for row in run if pad or all(row + offset in run for offset in offsets)]
        for anchor in fitting[::stride]:
            if anchors[anchor]:
                wanted = anchor + np.array(offsets)
                windows.append((anchor, wanted.clip(run[0], run[-1]), np.isin(wanted, run)))
    return windows


@quiet
@pytest.mark.parametrize("seed", range(20))
def test_windows_are_those_of_a_plain_loop(tmp_path, seed, tuning):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.choice([6, 12, 7, -6], 120, p=[0.88, 0.06, 0.03, 0.03]))
    whole = dataset(tmp_path, *np.split(times, [30, 31, 80]))
    rows = np.flatnonzero(rng.random(120) < rng.choice([0.85, 1]))
    ds = whole.select(rows=rows)
    offsets = rng.integers(-2, 4, rng.integers(1, 4)).tolist()
    stride, cross, spaced, pad = rng.integers(1, 4), *(rng.random(3) < [0.5, 0.7, 0.4])
    mask = rng.random(len(ds)) < rng.choice([0.5, 1])
    anchors = [mask, rng.permutation(np.flatnonzero(mask))][seed % 2]
    breaks = (np.diff(rows) != 1) | (spaced & (np.diff(times[rows]) != 6))
    breaks |= ~cross & (np.diff(ds.column("_segment")) != 0)
    expected = by_numpy(breaks, offsets, stride, pad, mask)

    options = {"pad": "edge" if pad else None, "spacing": {"t": 6} if spaced else None}
    windows = Windows(ds, offsets, stride, cross_segments=cross, anchors=anchors, **options)

    batch = pickle.loads(pickle.dumps(windows)).take(slice(None))
    assert batch["_index"].tolist() == [rows[at].tolist() for _, at, _ in expected]
    if pad:
        assert batch["_mask"]["t"].tolist() == [real.tolist() for _, _, real in expected]
    assert_goes_by_segment(windows, ds.column("_segment")[[each[0] for each in expected]])
    for order in (True, "block", "segment", "stream"):
        seen = [
            row for each in ShardLoader(windows, 7, shuffle=order, output="numpy") for row in each["_index"].tolist()
        ]
        assert sorted(seen) == sorted(batch["_index"].tolist())


@quiet
@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize("step", [np.timedelta64(8, "h"), timedelta(hours=8)], ids=str)
def test_a_duration_serves_for_decoded_times_and_for_their_numbers(tmp_path, decode, step):
    xarray = pytest.importorskip("xarray")
    times = np.datetime64("2020-01-01", "ns") + np.timedelta64(8, "h") * np.array([0, 1, 2, 6, 7, 8, 9])
    encoding = {"time": {"units": "days since 1900-01-01", "dtype": "f8"}}
    xarray.Dataset({"rain": ("time", np.arange(7))}, {"time": times}).to_netcdf(tmp_path / "a.nc", encoding=encoding)
    convert(tmp_path / "a.nc", tmp_path / "out", decode=decode)

    windows = Windows(ShardDataset(tmp_path / "out"), 3, spacing={"time": step})

    assert windows.column("rain").tolist() == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]


@quiet
def test_months_rounded_floats_jitter_and_missing_times(tmp_path):
    ds = dataset(tmp_path, np.array([100.1, 100.2, 100.3, 100.5, 100.61, np.nan, 100.8], "f4"))
    months = np.array(
        ["2020-01-31", "2020-02-29", "2020-03-31", "2020-05-31", "NaT", "2020-07-31", "2020-08-31"], "M8[D]"
    )
    ds = ds.join({"_index": range(7), "month": months}, on="_index")

    def firsts(**spacing):
        return Windows(ds, 2, spacing=spacing).column("_index")[:, 0].tolist()

    assert firsts(t=0.1) == [0, 1]
    assert firsts(t=(0.08, 0.12)) == [0, 1, 3]
    assert firsts(month=np.timedelta64(1, "M")) == [0, 1, 5]
    assert firsts(month=np.timedelta64(1, "M"), t=(0.08, 0.12)) == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": {"t": 6}}, "no two rows are 6 apart in 't', which advances by about 2"),
        ({"spacing": {"t": np.timedelta64(2, "h")}}, "a number for numbers"),
        ({"spacing": {"tt": 2}}, "Did you mean 't'"),
        ({"spacing": 2}, "spacing must be like"),
        ({"anchors": [True, False]}, "a mask of 10 booleans"),
        ({"anchors": [10]}, "out of range"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, options, message):
    with pytest.raises(H5ConvertError, match=message):
        Windows(dataset(tmp_path, np.arange(0, 20, 2)), 2, **options)


def test_anchors_without_a_window_are_counted(tmp_path):
    with pytest.warns(H5ConvertWarning, match="1 of 3 anchors give no window"):
        assert len(Windows(dataset(tmp_path, np.arange(10)), 3, anchors=[0, 4, 8])) == 2


@quiet
def test_a_state_tells_other_anchors_and_gaps_apart(tmp_path):
    ds = dataset(tmp_path, [0, 1, 3, 4, 6])
    options = [{"anchors": [0, 1]}, {"anchors": [0, 2]}, {"spacing": {"t": 1}}, {"spacing": {"t": 2}}]

    assert len({identity(Windows(ds, 2, **each)) for each in options}) == 4


@pytest.mark.parametrize(
    ("options", "message", "windows"),
    [
        ({"anchors": [1, 2, 3], "stride": 2}, "2 of 3 anchors give no window.*stride", 1),
        ({"anchors": np.zeros(10, bool)}, "names no row", 0),
        ({"spacing": {"t": 4}, "pad": "edge"}, "only 1 of 9 pairs of rows are 4 apart", 10),
    ],
)
def test_a_choice_that_leaves_little_is_named(tmp_path, options, message, windows):
    ds = dataset(tmp_path, np.delete(np.arange(0, 22, 2), 5))
    with pytest.warns(H5ConvertWarning, match=message):
        assert len(Windows(ds, 2, **options)) == windows


def test_flags_that_are_no_booleans_are_not_taken_for_indices_in_silence(tmp_path):
    ds = dataset(tmp_path, np.arange(6))
    flags = np.array([0, 1, 1, 0, 1, 1], "u1")
    with pytest.raises(H5ConvertError, match=r"astype\(bool\)"):
        Windows(ds, 2, anchors=flags)
    with pytest.raises(H5ConvertError, match=r"astype\(bool\)"):
        ds.select(flags)


def test_habits_from_other_libraries_get_their_remedy(tmp_path):
    ds = dataset(tmp_path, np.arange(6))
    with pytest.raises(IndexError, match=r"not False.*np\.array"):
        ds.select(ds.column("_file") == "0.h5")
    with pytest.raises(H5ConvertError, match=r"ds\.join"):
        ds.split([0.5, 0.5], stratify=np.arange(6) % 2)
    with pytest.raises(TypeError, match="ShardSampler"):
        iter(Balanced("t"))
    for window in (2, {"_index": 2}):
        with pytest.raises(H5ConvertError, match=r": \[0\]}"):
            ShardLoader(Windows(ds, window), 2, shuffle=Balanced("t"), output="numpy")
