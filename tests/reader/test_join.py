"""ds.join is pandas.merge."""

import io
import pickle

import h5py
import numpy as np
import pytest
from support import write
from torch.utils.data import DataLoader

from h5convert import Balanced, H5ConvertError, H5ConvertWarning, Patches, ShardDataset, ShardLoader, Windows, convert

pd = pytest.importorskip("pandas")

FILES = ["north/a1.h5", "north/b2.h5", "south/c3.h5"]
KEYS = ["_file", "_path", "_row", "_segment", "id", "level", "word", "site"]


def make(folder, **options):
    rng = np.random.default_rng(0)
    for file in FILES:
        (folder / "raw" / file).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / "raw" / file, "w") as source:
            for number in range(3):
                group = source.create_group(f"data/ep{number}")
                group["image"] = rng.random((6, 4, 4))
                group["id"] = 2**60 + rng.integers(20, size=6)
                group["level"] = (rng.integers(-5, 5, size=6) / 10).astype("f4")
                group["word"] = rng.choice(["é", "cat", "dog"], 6).tolist()
                group.attrs["site"] = str(rng.choice(["Oslo", "Lima"]))
    fields = ["image", "id", "level", "word", "site=@site", "side=@@folder"]
    convert(folder / "raw", folder / "out", root="data/*", fields=fields, shard_size=2000, **options)
    return ShardDataset(folder / "out", ["image", "_index"])


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make(tmp_path_factory.mktemp("join"))


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    return make(tmp_path_factory.mktemp("join"), shuffle=True)


def by_file(view):
    return dict(zip(view.column("_file"), np.asarray(view.column("y")).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(24))
def test_it_equals_a_merge(ds, shuffled, seed, tuning):
    rng = np.random.default_rng(seed)
    view = (shuffled if seed % 3 == 0 else ds).select(rows=rng.integers(len(ds), size=70) if seed % 2 else None)
    keys = [KEYS[seed % len(KEYS)], *rng.choice(KEYS, rng.integers(3)).tolist()]
    keys = list(dict.fromkeys(keys))
    samples = pd.DataFrame({name: view.column(name) for name in [*keys, "_index"]})
    table = samples[keys].drop_duplicates().sample(frac=0.8, random_state=seed)
    table = table.assign(y=rng.integers(99, size=len(table)), note=[f"n{number}" for number in range(len(table))])
    expected = samples.merge(table, on=keys, how="left").dropna()

    joined = view.join(table, on=keys, missing="drop")

    for each in (joined, pickle.loads(pickle.dumps(joined))):
        batch = each.take(slice(None))
        assert list(batch) == ["image", "_index", "y", "note"]
        for name in ("_index", "y", "note"):
            assert list(batch[name]) == expected[name].tolist()
        assert (each[-1]["y"], each[-1]["note"]) == tuple(expected.iloc[-1][["y", "note"]])


def test_many_keys_that_share_buckets(tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.integers(-(2**62), 2**62, 70_000)
    picks = rng.integers(len(ids), size=200_000)
    convert(write(tmp_path / "a.h5", {"id": ids[picks]}), tmp_path / "out")

    joined = ShardDataset(tmp_path / "out").join({"id": ids[100:], "y": np.arange(100, len(ids))}, "id", "drop")

    np.testing.assert_array_equal(joined.column("y"), picks[picks >= 100])


@pytest.mark.parametrize(
    "keys",
    [
        FILES,
        ["a1.h5", "b2.h5", "c3.h5"],
        ["a1", " b2 ", "south/c3"],
        ["../raw/north/a1.h5", "./north/b2.h5", "raw\\south\\c3.h5"],
    ],
)
def test_a_file_goes_by_its_path_name_or_stem(ds, keys):
    assert by_file(ds.join({"file": keys, "y": [5, 6, 7]}, on={"_file": "file"})) == dict(
        zip(FILES, [5, 6, 7], strict=True)
    )


def test_a_name_that_fits_two_files_is_refused_unless_the_view_has_one(tmp_path):
    for folder in ("a", "b"):
        write(tmp_path / f"raw/{folder}/7.h5", {"x": [1, 2]})
    convert(tmp_path / "raw", tmp_path / "out")
    ds, table = ShardDataset(tmp_path / "out"), {"_file": ["7"], "y": [1]}

    with pytest.raises(H5ConvertError, match=r"'7' fits a/7\.h5, b/7\.h5"):
        ds.join(table, on="_file")
    assert by_file(ds.select(file="b/*").join(table, on="_file")) == {"b/7.h5": 1}


def test_a_table_as_people_save_it(ds):
    text = "\ufeffcase,y,fold,ok,seen\r\na1,0.5,train,True,2020-01-02\r\n,,,,\r\n"
    text += "b2,,val,False,\r\nc3,2,,True,2021-03-04\r\n"
    table = pd.read_csv(io.BytesIO(text.encode()), parse_dates=["seen"], dtype={"fold": "category"})

    batch = ds.join(table, on={"_file": "case"}).take([0, 18, 36])

    np.testing.assert_array_equal(batch["y"], [0.5, np.nan, 2])
    np.testing.assert_array_equal(batch["ok"], [True, False, True], strict=True)
    np.testing.assert_array_equal(batch["seen"], np.array(["2020-01-02", "NaT", "2021-03-04"], "M8[D]"))
    assert batch["fold"] == ["train", "val", ""]


def test_keys_of_other_types_that_mean_the_same(ds):
    ids = np.unique(ds.column("id"))
    nullable = pd.DataFrame({"id": pd.array([*ids, None], "Int64"), "y": [*(ids - 2**60), 0]})
    np.testing.assert_array_equal(ds.join(nullable, on="id").column("y"), ds.column("id") - 2**60)

    levels = np.arange(-5, 5) / 10
    np.testing.assert_allclose(ds.join({"level": levels, "y": levels}, "level").column("y"), ds.column("level"), 1e-6)
    assert len(ds.join({"_row": [1.0, 2.5], "y": [0, 0]}, on="_row", missing="drop")) == 9
    assert list(by_file(ds.join({"side": ["south", "north"], "y": [1, 2]}, on="side")).values()) == [2, 2, 1]
    assert set(ds.join({"_path": ["ep1"], "y": [0]}, on="_path", missing="drop").column("_path")) == {"/data/ep1"}


def test_times_are_keys(tmp_path):
    xarray = pytest.importorskip("xarray")
    times = pd.date_range("2020-01-01", periods=5, freq="6h")
    xarray.Dataset({"rain": ("time", np.arange(5.0))}, {"time": times}).to_netcdf(tmp_path / "a.nc")
    convert(tmp_path / "a.nc", tmp_path / "out", decode=True)
    table = pd.DataFrame({"time": times.tz_localize("UTC").tz_convert("Asia/Tokyo"), "y": range(5)})[::-1]

    assert ShardDataset(tmp_path / "out").join(table, on="time").column("y").tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("table", "on", "message"),
    [
        ({"_file": ["a1", "b2"], "y": [1, 2]}, "_file", r"18 of 54 samples have no row.*south/c3\.h5.*drop"),
        ({"_file": ["a1", "a1.h5", "b2", "c3"]}, "_file", r"two rows or more for _file='north/a1\.h5'"),
        ({"_file": ["A1", "b2", "c3"]}, "_file", "'A1', which differs from 'north/a1.h5' in letter case"),
        ({"_file": [1, 2, 3]}, "_file", "differ in type: the field '_file' is text.*is a number, such as 1"),
        ({"_row": ["0", "1"]}, "_row", "differ in type: the field '_row' is a number, such as 0.*text, such as '0'"),
        ({"_row": [0, "1"]}, "_row", "holds int and str"),
        ({"file": FILES}, "_file", "no column '_file'. Did you mean 'file'"),
        ({"_file": FILES, "word": FILES}, "_file", "a field 'word' already"),
        ({"_file": FILES, "y": [1]}, "_file", "one length"),
        ({"image": [1]}, "image", "a key is one number"),
        ({"idd": [1]}, "idd", "Did you mean 'id'"),
        ("labels.csv", "_file", "read_csv"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(ds, table, on, message):
    with pytest.raises(H5ConvertError, match=message):
        ds.join(table, on=on)


def test_dropping_names_a_near_miss_and_never_drops_all(ds):
    with pytest.warns(H5ConvertWarning, match="letter case"):
        assert len(ds.join({"_file": ["A1", "b2"], "y": [1, 2]}, on="_file", missing="drop")) == 18
    with pytest.raises(H5ConvertError, match="54 of 54 samples have no row"):
        ds.join({"_file": ["z"], "y": [1]}, on="_file", missing="drop")


def test_joined_fields_serve_wherever_stored_ones_do(ds):
    table = {"_file": FILES, "y": [0, 0, 1], "name": ["x", "x", "z"], "grid": np.arange(12.0).reshape(3, 2, 2)}
    joined = ds.join(table, on="_file").join({"name": ["z", "x"], "weight": [2.0, 3.0]}, on="name")
    y = np.repeat([0, 0, 1], 18)

    assert list(ds.fields) == ["image", "_index"]
    assert joined.fields["grid"] == (np.float64, (2, 2))
    assert joined.compute_stats("weight", quantiles=[0.5])["quantiles"] == [3.0]
    assert [part.column("y").sum() for part in joined.split([0.5, 0.5], by="row", stratify="name")] == [9, 9]
    assert Windows(joined, {"y": 3, "name": [0]}, pad="zero")[-1]["y"].tolist() == [1, 0, 0]
    assert Patches(joined, (2, 2))[-1]["grid"].tolist() == [[8, 9], [10, 11]]
    assert (joined + joined).column("y").tolist() == [*y, *y]
    (batch,) = ShardLoader(joined, 54, shuffle=Balanced("name"))
    assert batch["y"].sum() == 27
    for loader in (
        DataLoader(joined, 9, shuffle=True, num_workers=1),
        ShardLoader(joined, 9, workers=1, multiprocessing_context="spawn"),
    ):
        for batch in loader:
            assert batch["weight"].tolist() == (3.0 - y[batch["_index"]]).tolist()
            assert batch["name"] == ["xz"[each] for each in y[batch["_index"]]]


def test_it_pickles_small(tmp_path):
    convert(write(tmp_path / "a.h5", {"id": np.arange(300_000) // 1000}), tmp_path / "out")

    joined = ShardDataset(tmp_path / "out").join({"id": range(5, 300), "y": range(295)}, on="id", missing="drop")

    assert len(pickle.dumps(joined)) < 12_000
