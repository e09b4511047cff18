"""--stats, against numpy in float64."""

import json
import warnings

import h5py
import numpy as np
import pytest
import scipy.sparse
from support import write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.common import statistics as moments
from h5convert.events import Listener, Silent


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def stats_of(sources, out, stats="x", **options):
    convert(sources, out, stats=stats, **{"shard_size": 2000, "jobs": 1} | options)
    return ShardDataset(out).stats


@pytest.fixture
def blocks(tuning, request, limits):
    """`tuning`, and with them the blocks of statistics."""
    if "tiny" in request.node.callspec.params.values():
        limits(summed_values=13)
        limits(exactly_summed_values=40)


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


def test_images_over_many_blocks(tmp_path, out):
    images = np.broadcast_to(np.arange(100, dtype="u1")[:, None, None, None], (100, 3, 64, 64))
    source = write(tmp_path / "a.h5", {"x": images})
    stats = stats_of(source, out, shard_size=None)["x"]
    assert (stats["count"], stats["mean"]) == (1_228_800, 49.5)
    assert_like_numpy(stats, images)
    assert_like_numpy(stats_of(source, out, "x:0", shard_size=None)["x"], images, 1)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "?"])
def test_small_integers_near_their_limits_are_summed_exactly(dtype):
    limits = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for usual, odd in (limits, limits[::-1]):
        values = np.full(300_001, usual, dtype)
        values[7] = odd
        accumulator = moments.Accumulator()
        accumulator.add(values)
        assert accumulator.stats()["mean"] == (usual * 300_000 + odd) / 300_001
        assert accumulator.stats()["std"] == pytest.approx(abs(usual - odd) * 300_000**0.5 / 300_001, rel=1e-15)


def random_values(rng, dtype, shape):
    values = (rng.random(shape) * 100 + 20) * (rng.random(shape) < 0.7)
    if np.dtype(dtype).kind == "f":
        values[rng.random(shape) < 0.1] = np.nan
    return values.astype(dtype)


@pytest.mark.parametrize("seed", range(8))
def test_every_kind_of_field_on_every_axis(tmp_path, blocks, seed):
    rng = np.random.default_rng(seed)
    dtype = ["u1", "f4", "i2", "?", "f8", "i8", "u2", "f2"][seed]
    shape = tuple(rng.integers(1, 6, 3).tolist())
    dense, ragged, sequences, constants = [], [], [], []
    for number in range(3):
        rows = int(rng.integers(5, 12))
        dense.append(random_values(rng, dtype, (rows, *shape)))
        ragged.append(random_values(rng, dtype, (rows, shape[0], 2 * number, shape[2])))
        constants.append(random_values(rng, dtype, (1, *shape)))
        datasets = {"dense": dense[-1], "ragged": ragged[-1], "constant": constants[-1][0]}
        with h5py.File(write(tmp_path / f"raw/{number}.h5", datasets), "r+") as file:
            stored = file.create_dataset("sequence", (rows,), h5py.vlen_dtype("i2"))
            for row in range(rows):
                sequences.append(random_values(rng, "i2", rng.integers(2, 30)))
                stored[row] = sequences[-1]

    axes = {"": None, "0": 0, "1": 1, "2": 2}
    joined = np.concatenate([np.moveaxis(part, 2, 1).reshape(-1, shape[0], shape[2]) for part in ragged])
    expected = {"sequence": (np.concatenate(sequences), None)}
    fields = ["sequence"]
    stats = ["sequence"]
    for suffix, axis in axes.items():
        kept = None if axis is None else axis + 1
        cases = {"dense": (np.concatenate(dense), kept), "constant": (np.concatenate(constants), kept)}
        if axis != 1:
            cases["ragged"] = (joined, kept and min(kept, 2))
        for path, case in cases.items():
            expected[path + suffix] = case
            fields.append(f"{path}{suffix}={path}" + ("[None]" if path == "constant" else ""))
            stats.append(path if axis is None else f"{path}{suffix}:{axis}")
    out = tmp_path / ("out.zarr" if seed % 2 else "out")
    found = stats_of(tmp_path / "raw", out, stats, fields=fields, ragged=True, chunk_size=100, listener=Silent())
    for name, (values, axis) in expected.items():
        assert_like_numpy(found[name], values, axis)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_the_zeros_of_a_sparse_field_count(tmp_path, out, blocks, dtype):
    values = random_values(np.random.default_rng(0), dtype, (60, 9))
    values[:, 2], values[:, 3], values[10:50] = 0, 5, 0
    if dtype == "f4":
        values[:, 4], values[:, 5] = -1, np.nan
    matrix = scipy.sparse.csr_matrix(values)
    parts = {f"X/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")}
    with h5py.File(write(tmp_path / "a.h5", parts), "r+") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": values.shape})
    stats = stats_of(tmp_path / "a.h5", out, ["all", "each:0"], fields=["all=X", "each=X"], shard_size=300)
    assert_like_numpy(stats["all"], values)
    assert_like_numpy(stats["each"], values, 1)


def test_small_data_has_the_bits_of_the_first_release(tmp_path, out):
    values = (np.arange(1200) ** 2 % 251).astype("u1").reshape(100, 3, 4)
    stats = stats_of(write(tmp_path / "a.h5", {"x": values}), out, shard_size=600, chunk_size=12)["x"]
    assert (stats["mean"].hex(), stats["std"].hex()) == ("0x1.da6147ae147aep+6", "0x1.1fd54de014228p+6")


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
