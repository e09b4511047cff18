"""Fields by lookup and by `--fold`, with every way of storing them. The expected values are numpy's."""

import io
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image
from support import cli_json, invoke, published, write

from h5convert import Concat, H5ConvertError, H5ConvertWarning, Patches, ShardDataset, ShardLoader, Windows, convert

equal = np.testing.assert_array_equal
FIELDS = ["label", "picture=table[ids]", "coarse=quarters[_row // 4]", "eeg[:, *]", "breath"]
FOLDS = {"eeg": 10, "breath": 2}
STORED = {
    "npy": {},
    "small shards": {"shard_size": 256},
    "zarr": {"format": "zarr", "chunk_size": 200},
    "lz4": {"format": "zarr", "codec": "blosc-lz4"},
    "linked": {"link": True},
    "shuffled": {"shuffle": True, "shard_size": 256},
    "shuffled zarr": {"shuffle": True, "format": "zarr"},
    "two jobs": {"jobs": 2},
}


def source(folder, number, samples):
    """Write one file, and return the fields of its samples."""
    rng = np.random.default_rng(number)
    found = {
        "label": np.arange(samples) + 100 * number,
        "table": rng.integers(0, 255, (5 + number, 6, 4), "u1"),
        "ids": rng.integers(0, 5, samples),
        "quarters": rng.normal(size=(samples // 4, 3)).astype("f4"),
        "eeg": rng.normal(size=(3, samples * 10)).astype("f4"),
        "breath": rng.normal(size=samples * 2),
    }
    write(folder / "raw" / f"{number}.h5", found, compression="gzip")
    return {
        "label": found["label"],
        "picture": found["table"][found["ids"]],
        "coarse": found["quarters"].repeat(4, axis=0),
        "eeg": found["eeg"].T.reshape(samples, 10, 3),
        "breath": found["breath"].reshape(samples, 2),
    }


def joined(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@pytest.fixture
def expected(tmp_path):
    return joined(source(tmp_path, 0, 12), source(tmp_path, 1, 20))


def converted(folder, **options):
    convert(folder / "raw", folder / "out", **{"fields": FIELDS, "fold": FOLDS, **options})
    return ShardDataset(folder / "out")


def assert_holds(ds, expected):
    places = expected["label"].searchsorted(ds.column("label"))
    equal(np.sort(places), np.arange(len(expected["label"])))
    rows = np.random.default_rng(0).integers(0, len(ds), 50)
    batch = pickle.loads(pickle.dumps(ds)).take(rows)
    for name, values in expected.items():
        equal(ds.column(name), values[places], strict=True)
        equal(batch[name], values[places][rows], strict=True)
        equal(ds[3][name], values[places[3]])


@pytest.mark.parametrize("name", STORED)
def test_every_way_of_storing_gives_the_same_samples_and_their_statistics(tmp_path, expected, name):
    ds = converted(tmp_path, stats=["picture", "coarse", "eeg"], **STORED[name])
    assert_holds(ds, expected)
    assert cli_json("verify", tmp_path / "out", "--source")["ok"]
    for field in ("picture", "coarse", "eeg"):  # of the samples, and not of the table
        np.testing.assert_allclose(ds.stats[field]["mean"], expected[field].mean(dtype="f8"), rtol=1e-5)
    assert "picture" in invoke("show", tmp_path / "out").stdout


@pytest.mark.parametrize("name", ["npy", "zarr", "linked", "shuffled"])
def test_an_update_equals_a_fresh_conversion(tmp_path, expected, name):
    converted(tmp_path, **STORED[name])
    added = source(tmp_path, 2, 8)
    assert_holds(converted(tmp_path, **STORED[name]), joined(expected, added))
    (tmp_path / "raw" / "0.h5").unlink()
    assert_holds(converted(tmp_path, **STORED[name]), joined(source(tmp_path / "again", 1, 20), added))
    assert cli_json("verify", tmp_path / "out", "--source")["ok"]
    convert(tmp_path / "raw", tmp_path / "fresh", fields=FIELDS, fold=FOLDS, **STORED[name])
    assert published(tmp_path / "out") == published(tmp_path / "fresh")


def summed(sample):
    return {"label": sample["label"], "sum": sample["picture"].sum() + sample["eeg"][:, 0].argmax()}


def test_a_transform_gets_each_samples_own_row(tmp_path, expected):
    ds = converted(tmp_path, transform="test_lookups_and_folds:summed")
    equal(ds.column("sum"), expected["picture"].sum((1, 2)) + expected["eeg"][:, :, 0].argmax(1))


@pytest.mark.parametrize("back_end", [{"threads": 2}, {"workers": 2, "multiprocessing_context": "spawn"}], ids=str)
@pytest.mark.slow
def test_ranks_and_a_resumed_loader_get_the_rows_of_their_samples(tmp_path, expected, back_end):
    ds = converted(tmp_path, format="zarr")
    first = ShardLoader(ds, 4, output="numpy")
    batches = [next(iter(first))]
    for rank in range(2):
        loader = ShardLoader(ds, 5, rank=rank, world_size=2, output="numpy", **(back_end if rank else {}))
        loader.load_state_dict(first.state_dict())
        batches += loader
    found = joined(*batches)
    for name, values in expected.items():
        equal(found[name][found["label"].argsort()], values)


def test_views_take_them_as_any_other_field(tmp_path, expected):
    ds = converted(tmp_path)
    equal(Windows(ds, 3)[11]["picture"], expected["picture"][13:16])
    equal(Windows(ds, 3)[0]["eeg"], expected["eeg"][:3])
    patches = Patches(ShardDataset(tmp_path / "out", fields=["picture"]), (3, 4), stride=3)
    equal(patches.take(range(64))["picture"].reshape(32, 6, 4), expected["picture"])
    equal(Concat([ds, ds.select(rows=[7, 2])]).take([33, 1])["picture"], expected["picture"][[2, 1]])
    part = ds.select(rows=[0, 1, 2, 30])
    np.testing.assert_allclose(part.compute_stats("picture")["mean"], expected["picture"][[0, 1, 2, 30]].mean())


def test_where_keeps_each_sample_with_its_row(tmp_path, expected):
    assert_holds(converted(tmp_path, where="label[0] > 5"), {name: values[12:] for name, values in expected.items()})


def test_a_table_is_stored_once_even_if_many_groups_point_into_it(tmp_path):
    table = np.random.default_rng(0).integers(0, 255, (4, 100, 100), "u1")
    ids = np.arange(300) % 4
    write(tmp_path / "a.h5", {"table": table, "a/ids": ids + 1, "b/ids": ids[::-1] + 1})
    convert(tmp_path / "a.h5", tmp_path / "out", root="[ab]", fields=["picture=/table[ids - 1]"])
    equal(ShardDataset(tmp_path / "out").column("picture"), table[np.append(ids, ids[::-1])])
    assert sum(map(len, published(tmp_path / "out").values())) < 1.5 * table.nbytes


def test_a_lookup_alone_can_be_shuffled(tmp_path, expected):
    ds = converted(tmp_path, fields=["picture=table[ids]"], fold={}, shuffle=True)
    assert (ds.column("_source_index") != np.arange(32)).any()
    equal(ds.column("picture"), expected["picture"][ds.column("_source_index")])


def test_a_table_of_texts_ragged_rows_or_images(out, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 255, (3, 8, 5, 3), "u1")
    files = np.empty(3, h5py.vlen_dtype("u1"))
    tokens = np.empty(3, h5py.vlen_dtype("i4"))
    for row in range(3):
        Image.fromarray(pixels[row]).save(file := io.BytesIO(), "png")
        files[row], tokens[row] = np.frombuffer(file.getvalue(), "u1"), np.arange(row + 1)
    ids, names = [2, 0, 2, 2, 1, 0], ["a", "é", ""]
    write(tmp_path / "a.h5", {"ids": ids, "files": files, "tokens": tokens, "names": names})
    convert(tmp_path / "a.h5", out, fields=["picture=files[ids]:image", "tokens[ids]", "names[ids]"])
    batch = ShardDataset(out).take(range(6))
    equal(batch["picture"], pixels[ids])
    assert batch["names"] == [names[row] for row in ids]
    assert [row.tolist() for row in batch["tokens"]] == [list(range(row + 1)) for row in ids]
    batch["tokens"][0][:] = -1
    assert batch["tokens"][2].tolist() == [0, 1, 2]
    assert cli_json("verify", out, "--source")["ok"]


@pytest.mark.parametrize(
    ("field", "ids", "message"),
    [
        ("table[ids]", [0, 1, 3], r"a\.h5.*ids.*row 2.* 3"),
        ("table[ids]", [0, -1, 2], r"a\.h5.*ids.*row 1.*-1"),
        ("table[ids - 1]", [0, 1, 2], r"a\.h5.*ids.*row 0"),
        ("table[ids]", [0, 0.5, 2], r"a\.h5.*ids.*row 1"),
        ("table[ids]", ["a", "b", "c"], "one integer for each sample"),
        ("table[ids]", [[0, 1], [1, 2]], "one integer for each sample"),
        ("table[idz]", [0, 1, 2], "idz"),
        ("table[_row // 2]", range(7), r"a\.h5.*table"),
        ("table[_row % 2]", range(6), "takes only //"),
        ("table[_row // 0]", range(6), "_row // 0"),
        ("table[__import__('os').getpid()]", [0, 1, 2], "import"),
    ],
)
def test_a_bad_index_is_refused_with_its_row(tmp_path, field, ids, message):
    write(tmp_path / "a.h5", {"table": np.ones((3, 2)), "ids": list(ids)})
    with pytest.raises(H5ConvertError, match=message):
        convert(tmp_path / "a.h5", tmp_path / "out", fields=[field, "ids"])
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_remainder_is_refused_with_the_crop_that_drops_it(tmp_path):
    eeg = np.arange(2 * 33.0).reshape(33, 2)
    write(tmp_path / "a.h5", {"eeg": eeg, "stage": [1, 2, 3]})
    with pytest.raises(H5ConvertError, match=r"3 rows over.*-f 'eeg\[:30\]'"):
        convert(tmp_path / "a.h5", tmp_path / "out", fields=["eeg", "stage"], fold="eeg=10")
    convert(tmp_path / "a.h5", tmp_path / "out", fields=["eeg[:30]", "stage"], fold="eeg=10")
    equal(ShardDataset(tmp_path / "out").column("eeg"), eeg[:30].reshape(3, 10, 2))
    with pytest.warns(H5ConvertWarning, match="3 rows over"):
        convert(tmp_path / "a.h5", tmp_path / "cut", fields=["eeg", "stage"], fold="eeg=10", skip_incomplete=True)
    equal(ShardDataset(tmp_path / "cut").column("eeg"), eeg[:30].reshape(3, 10, 2))


@pytest.mark.parametrize(
    ("fold", "message"),
    [
        ("eg=10", "no such field.*eeg"),
        ("eeg=0", "from 1 on"),
        ("eeg", "eeg=3000"),
        ("eeg=5", "stage"),
        (["eeg=10"] * 2, "twice"),
    ],
)
def test_a_bad_fold_is_refused(tmp_path, fold, message):
    write(tmp_path / "a.h5", {"eeg": np.ones((30, 2)), "stage": [1, 2, 3]})
    with pytest.raises(H5ConvertError, match=message):
        convert(tmp_path / "a.h5", tmp_path / "out", fields=["eeg", "stage"], fold=fold)


def test_a_damaged_row_number_is_an_error(tmp_path, expected):
    converted(tmp_path)
    (path,) = (path for path in (tmp_path / "out").rglob("*.npy") if "lookups" in path.parts and "picture" in str(path))
    np.load(path, mmap_mode="r+")[2] = 99
    with pytest.raises(H5ConvertError, match="damaged"):
        ShardDataset(tmp_path / "out").take([2])


def test_an_index_may_be_another_field(tmp_path):
    table, pairs = np.arange(12.0).reshape(4, 3), np.array([[0, 3], [2, 1], [3, 3]])
    write(tmp_path / "a.h5", {"table": table, "pairs": pairs})
    fields = ["i=pairs[1:, 0]", "j=pairs[1:, 1]:int8", "a=table[i]", "b=table[j, :2]"]
    convert(tmp_path / "a.h5", tmp_path / "out", fields=fields)
    ds = ShardDataset(tmp_path / "out")
    equal(ds.column("a"), table[pairs[1:, 0]])
    equal(ds.column("b"), table[pairs[1:, 1], :2])
    assert cli_json("verify", tmp_path / "out", "--source")["ok"]


def test_no_crop_is_offered_that_would_cut_a_longer_file_short(tmp_path):
    for rows in (107, 503):
        write(tmp_path / f"raw/{rows}.h5", {"eeg": np.ones((rows, 2))})
    with pytest.raises(H5ConvertError, match=r"7 rows over\. --skip-incomplete"):
        convert(tmp_path / "raw", tmp_path / "out", fields="eeg", fold="eeg=100")
