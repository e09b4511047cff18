"""--stats, against numpy in float64."""

import json
import warnings

import h5py
import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.events import Listener


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def stats_of(sources, out, stats="x", **options):
    convert(sources, out, stats=stats, **{"shard_size": 2000, "jobs": 1} | options)
    return ShardDataset(out).stats


def assert_like_numpy(stats, values, axis=None):
    """`axis` is the one of `values` that is kept."""
    values = np.asarray(values, np.float64)
    over = None if axis is None else tuple(set(range(values.ndim)) - {axis})
    exact = {
        "count": (~np.isnan(values)).sum(over),
        "nan_count": np.isnan(values).sum(over),
    }
    with warnings.catch_warnings(action="ignore"):  # of slices that are all NaN
        exact |= {"min": np.nanmin(values, over), "max": np.nanmax(values, over)}
        close = {"mean": np.nanmean(values, over), "std": np.nanstd(values, over)}
    assert stats.keys() == exact.keys() | close.keys()
    for name, expected in (exact | close).items():
        assert np.shape(stats[name]) == np.shape(expected), name
        np.testing.assert_allclose(stats[name], expected, rtol=1e-9 * (name in close), err_msg=name)


VALUES = {
    "float64": noise(100, 3, 4),
    "float16 whose sum overflows": (noise(100, 20) * 100 + 60000).astype("f2"),
    "big-endian": noise(100, 5).astype(">f4"),
    "uint8": np.arange(3000).reshape(100, 30).astype("u1"),
    "int64 whose sum overflows": np.arange(500) * 2**54,
    "bool": noise(5000) > 1,
    "far from zero": noise(1000) + 1e6,
    "constant": np.full(1000, 0.5),
    "one value": np.array([3.0]),
    "large samples": noise(2, 300, 500),
    "some NaN": np.where(noise(100, 9) > 1, np.nan, noise(100, 9, seed=1)),
    "shards of NaN": np.r_[np.full(600, np.nan), noise(300), np.full(600, np.nan)],
    "all NaN": np.full(10, np.nan),
    "infinite": np.r_[noise(600), np.inf, noise(600)],
    "infinite both ways": np.r_[-np.inf, noise(600), np.inf],
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_whole_field(tmp_path, out, kind):
    stats = stats_of(write(tmp_path / "a.h5", {"x": VALUES[kind]}), out)
    assert_like_numpy(stats["x"], VALUES[kind])
    json.loads((out / "manifest.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_each_index_of_an_axis(tmp_path, out, axis):
    values = noise(50, 3, 4, 1) + np.arange(4)[:, None]
    values[:, 1], values[7, 2, 3] = np.nan, np.nan
    stats = stats_of(write(tmp_path / "a.h5", {"x": values}), out, f"x:{axis}")
    assert_like_numpy(stats["x"], values, axis % 3 + 1)


def test_statistics_are_of_the_field_as_it_is_stored(tmp_path, out):
    values = noise(40, 6)
    source = write(tmp_path / "a.h5", {"x": values, "y": np.arange(40)})
    stats = stats_of(source, out, ["in/half", "y"], fields=["in/half=x[:, 2:]:float16", "y", "x"])
    assert list(stats) == ["in/half", "y"]
    assert_like_numpy(stats["in/half"], values[:, 2:].astype("f2"))
    assert_like_numpy(stats["y"], np.arange(40))


def test_a_ragged_field(tmp_path, out):
    parts = [noise(20, 3, width, seed=width) for width in (2, 9, 5)]
    sources = [write(tmp_path / f"{number}.h5", {"x": part}) for number, part in enumerate(parts)]
    joined = np.concatenate(parts, axis=2)
    assert_like_numpy(stats_of(sources, out, ragged=True)["x"], joined)
    assert_like_numpy(stats_of(sources, out, "x:0", ragged=True)["x"], joined, 1)
    with pytest.raises(H5ConvertError, match="--stats"):
        stats_of(sources, out, "x:1", ragged=True)


def test_variable_length_rows(tmp_path, out):
    rows = [noise(length, seed=length) for length in (0, 300, 0, 0, 7, 500, 0)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.array(rows, object), dtype=h5py.vlen_dtype("f8"))
    assert_like_numpy(stats_of(tmp_path / "a.h5", out)["x"], np.concatenate(rows))


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        write(tmp_path / "raw" / f"{number}.h5", {"x": noise(70, 8, seed=number)}, chunks=(9, 8))
    return tmp_path / "raw"


def test_no_bit_depends_on_jobs_or_memory(raw, out):
    expected = stats_of(raw, out, "x:0")
    assert stats_of(raw, out, "x:0", jobs=3, force=True) == expected
    assert stats_of(raw, out, "x:0", memory="32MiB", force=True) == expected


@pytest.mark.parametrize("moment", ["converting", "statistics"])
def test_no_bit_depends_on_an_interruption(raw, out, moment):
    class Interrupt(Listener):
        def begin(self, step, total, unit):
            self.step = step

        def advance(self, amount):
            if self.step == moment:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stats_of(raw, out, listener=Interrupt())
    assert stats_of(raw, out) == stats_of(raw, out, force=True)


def test_no_bit_depends_on_updates(raw, out):
    before = stats_of(raw, out)
    write(raw / "1.h5", {"x": noise(70, 8, seed=9)})
    write(raw / "3.h5", {"x": noise(5, 8)})
    assert before != stats_of(raw, out) == stats_of(raw, out, force=True)


def test_asking_later_writes_no_shard(raw, out):
    for stats in (None, "x", "x:0", None):
        report = convert(raw, out, stats=stats, jobs=1)
        assert report.shards_written == (report.reasons == ["there is no output yet"])
        dataset = ShardDataset(out)
        if stats:
            assert_like_numpy(dataset.stats["x"], dataset.column("x"), None if stats == "x" else 1)
        else:
            assert dataset.stats == {}


@pytest.mark.parametrize(
    ("stats", "message"),
    [
        ("imgae", "Did you mean 'image'"),
        ("image:1", "one of its axes"),
        ("image:-2", "one of its axes"),
        ("image:first", "--stats"),
        (["image", "image:0"], "twice"),
        ("name", "name"),
        ("wave", "wave"),
    ],
)
def test_refusals(tmp_path, stats, message):
    source = write(tmp_path / "a.h5", {"image": noise(2, 30), "name": ["a", "b"], "wave": noise(2) * 1j})
    with pytest.raises(H5ConvertError, match=message):
        stats_of(source, tmp_path / "out", stats)
    assert not (tmp_path / "out").exists()
