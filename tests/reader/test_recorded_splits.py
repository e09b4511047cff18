"""Sources that are named for train, val and test stay apart, unless the reader asks for them together."""

import pickle

import numpy as np
import pytest
from support import cli_json, invoke, write
from torch.utils.data import DataLoader

from h5convert import H5ConvertError, ShardDataset, ShardLoader, Windows, convert, open_hdf5

TRAIN, VAL, TEST, OTHER = list(range(60)), list(range(100, 110)), list(range(200, 220)), list(range(300, 305))
ALL = TRAIN + VAL + TEST + OTHER
COUNTS = {"train": 60, "val": 10, "test": 20, "other": 5}


def files(folder, contents):
    for name, values in contents.items():
        write(folder / "raw" / name, {"y": values, "x": np.outer(values, np.ones(3))})
    return folder / "raw"


def members(ds):
    return sorted(ds.column("y").tolist())


def by_split(out):
    return {name: members(ShardDataset(out, split=name)) for name in ShardDataset(out, split="all").splits}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    contents = {"train.h5": TRAIN, "val.h5": VAL, "test.h5": TEST, "extra.h5": OTHER}
    return files(tmp_path_factory.mktemp("splits"), contents)


@pytest.fixture(scope="module")
def shards(raw):
    convert(raw, raw.parent / "out")
    return raw.parent / "out"


def test_an_output_with_splits_opens_only_with_a_choice_and_lists_them(shards):
    with pytest.raises(H5ConvertError, match="split=") as refusal:
        ShardDataset(shards)
    message = str(refusal.value).replace(str(shards), "")
    assert all(name in message for name in COUNTS)


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train", TRAIN), ("val", VAL), ("test", TEST), ("other", OTHER), (["val", "train"], TRAIN + VAL), ("all", ALL)],
)
def test_a_choice_gives_just_its_samples_and_the_counts_of_the_whole_output(shards, split, expected):
    ds = ShardDataset(shards, split=split)
    assert members(ds) == members(pickle.loads(pickle.dumps(ds))) == expected
    assert sorted(int(ds[at]["y"]) for at in range(len(ds))) == expected
    assert ds.splits == ds.select(slice(2)).splits == COUNTS


def test_all_has_the_fields_and_the_order_of_the_sources(shards):
    ds = ShardDataset(shards, split="all")
    assert set(ds.fields) == set(ds[0]) == {"x", "y"}
    assert ds.column("y").tolist() == OTHER + TEST + TRAIN + VAL


def test_nothing_that_is_made_of_the_training_set_holds_another_sample(shards):
    ds = ShardDataset(shards, split="train")
    for loader in (ShardLoader(ds, 8), ShardLoader(ds, 8, "segment"), DataLoader(ds, 8, shuffle=True)):
        assert sorted(y for batch in loader for y in batch["y"].tolist()) == TRAIN
    assert sorted(y for part in ds.split([0.5, 0.5]) for y in members(part)) == TRAIN
    assert Windows(ds, 2, cross_segments=True).column("y").tolist() == [[y, y + 1] for y in TRAIN[:-1]]
    assert ds.compute_stats("y")["mean"] == pytest.approx(np.mean(TRAIN))


@pytest.mark.parametrize("split", ["val", "trian", ["train", "val"]])
def test_a_split_that_the_output_lacks_is_refused_with_those_that_it_has(tmp_path, split):
    convert(files(tmp_path, {"train.h5": TRAIN, "test.h5": TEST}), tmp_path / "out")
    with pytest.raises(H5ConvertError) as refusal:
        ShardDataset(tmp_path / "out", split=split)
    assert "test" in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "names",
    [
        ("train_0.h5", "train_1.h5", "valid_0.h5", "test_0.h5"),
        ("mnistTrain1.h5", "mnistTrain2.h5", "mnistValidation.h5", "mnistTest.h5"),
        ("train/a.h5", "train/b.h5", "val/a.h5", "test/a.h5"),
        ("training/cats/a.h5", "training/dogs/a.h5", "validation/cats/a.h5", "testing/cats/a.h5"),
    ],
    ids=["files", "camel case", "folders", "folders further up"],
)
def test_the_names_of_files_and_folders_tell_the_split(tmp_path, out, names):
    convert(files(tmp_path, dict(zip(names, [TRAIN[:25], TRAIN[25:], VAL, TEST], strict=True))), out)
    assert by_split(out) == {"train": TRAIN, "val": VAL, "test": TEST}


@pytest.mark.parametrize(
    ("datasets", "options"),
    [
        ({"train/y": TRAIN, "test/y": TEST}, {}),
        ({"train/y": TRAIN, "test/y": TEST}, {"root": ["train", "test"]}),
        ({"train/ep0/y": TRAIN[:25], "train/ep1/y": TRAIN[25:], "test/ep0/y": TEST}, {"root": "*/ep*"}),
        ({"y_train": TRAIN, "y_test": TEST}, {"root": "y_*", "fields": ["y=."]}),
    ],
    ids=["with no option", "groups", "groups above the roots", "datasets"],
)
def test_the_names_of_roots_tell_the_split(tmp_path, datasets, options):
    convert(write(tmp_path / "a.h5", datasets), tmp_path / "out", **options)
    assert by_split(tmp_path / "out") == {"train": TRAIN, "test": TEST}


def test_folders_that_are_given_one_by_one_tell_the_split(tmp_path):
    raw = files(tmp_path, {"train/a.h5": TRAIN, "test/a.h5": TEST})
    convert([raw / "train", raw / "test"], tmp_path / "out")
    assert by_split(tmp_path / "out") == {"train": TRAIN, "test": TEST}


def keep_y(sample):
    return {"y": sample["y"]}


@pytest.mark.parametrize(
    "options",
    [
        {"fields": ["y"]},
        {"root": "/"},
        {"segments": "axis", "fields": ["y=x[:, :1]"]},
        {"link": True},
        {"shuffle": True},
        {"transform": keep_y},
        {"transform": keep_y, "shuffle": True},
    ],
    ids="+".join,
)
def test_splits_are_recorded_whatever_the_options(raw, tmp_path, options):
    convert(raw, tmp_path / "out", **options)
    assert by_split(tmp_path / "out") == {"train": TRAIN, "val": VAL, "test": TEST, "other": OTHER}
    assert ShardDataset(tmp_path / "out", split="val").splits == COUNTS
    with pytest.raises(H5ConvertError, match="split="):
        ShardDataset(tmp_path / "out")


def test_splits_count_samples_and_not_the_rows_of_the_sources(tmp_path):
    raw = files(tmp_path, {"train/a.h5": TEST, "train/b.h5": TEST, "test/a.h5": TEST})
    convert(raw, tmp_path / "out", sample="segment")
    assert ShardDataset(tmp_path / "out", split="all").splits == {"train": 2, "test": 1}


@pytest.mark.parametrize(
    "names",
    [("a.h5", "b.h5"), ("train_0.h5", "train_1.h5"), ("train.h5", "extra.h5"), ("interval.h5", "latest.h5")],
    ids=["no split", "one split", "one split and another name", "within other words"],
)
def test_names_of_fewer_than_two_splits_need_no_choice(tmp_path, names):
    convert(files(tmp_path, dict(zip(names, [TRAIN, TEST], strict=True))), tmp_path / "out")
    ds = ShardDataset(tmp_path / "out")
    assert members(ds) == TRAIN + TEST
    assert ds.splits == {}
    assert members(ShardDataset(tmp_path / "out", split="all")) == TRAIN + TEST


def test_an_output_without_splits_does_not_pass_for_a_test_set(tmp_path):
    convert(files(tmp_path, {"a.h5": TRAIN, "b.h5": TEST}), tmp_path / "out")
    with pytest.raises(H5ConvertError):
        ShardDataset(tmp_path / "out", split="test")


def test_an_update_that_adds_a_test_set_records_the_splits(tmp_path):
    convert(files(tmp_path, {"train.h5": TRAIN}), tmp_path / "out")
    convert(files(tmp_path, {"test.h5": TEST}), tmp_path / "out")
    with pytest.raises(H5ConvertError, match="split="):
        ShardDataset(tmp_path / "out")
    assert by_split(tmp_path / "out") == {"train": TRAIN, "test": TEST}


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
def test_a_renamed_folder_changes_the_split(tmp_path, fingerprint):
    raw = files(tmp_path, {"train/a.h5": TRAIN, "val/b.h5": VAL})
    convert(raw, tmp_path / "out", fingerprint=fingerprint)
    (raw / "train").rename(raw / "test")
    convert(raw, tmp_path / "out", fingerprint=fingerprint)
    assert by_split(tmp_path / "out") == {"test": TRAIN, "val": VAL}


@pytest.mark.parametrize("name", ["split", "part"])
def test_a_field_of_the_users_own_for_the_split_needs_no_choice(tmp_path, name):
    convert(files(tmp_path, {"train.h5": TRAIN, "test.h5": TEST}), tmp_path / "out", fields=["y", f"{name}=@@split"])
    ds = ShardDataset(tmp_path / "out")
    assert list(ds.fields) == ["y", name]
    assert members(ds) == TRAIN + TEST
    assert members(ds.select(ds.column(name) == ds.enums[name]["test"])) == TEST


def test_a_dataset_that_happens_to_be_called_split_keeps_its_values(tmp_path):
    for name, values in {"train": TRAIN, "test": TEST}.items():
        write(tmp_path / f"raw/{name}.h5", {"y": values, "split": np.negative(values)})
    convert(tmp_path / "raw", tmp_path / "out")
    assert ShardDataset(tmp_path / "out", split="test").column("split").tolist() == [-y for y in TEST]


def test_open_hdf5_takes_the_same_choice(raw):
    with pytest.raises(H5ConvertError, match="split="):
        open_hdf5(raw)
    assert members(open_hdf5(raw, split="train")) == TRAIN
    assert members(open_hdf5(raw, split=["val", "test"], fields=["y"])) == VAL + TEST
    assert open_hdf5(raw, split="all").splits == COUNTS


def test_a_state_of_one_split_is_refused_for_another(shards):
    state = ShardLoader(ShardDataset(shards, split="val"), 2).state_dict()
    with pytest.raises(H5ConvertError, match="other data"):
        ShardLoader(ShardDataset(shards, split="test"), 2).load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"stats": ["x"]}], ids=["plain", "shuffled", "stats"])
def test_info_show_and_verify_need_no_choice(raw, tmp_path, options):
    convert(raw, tmp_path / "out", **options)
    assert cli_json("info", tmp_path / "out")["samples"] == len(ALL)
    shown = invoke("show", tmp_path / "out", "-n", len(ALL), "-f", "y").stdout
    assert all(str(y) in shown for y in VAL + TEST + OTHER)
    invoke("verify", tmp_path / "out", "--source")


def test_bench_needs_no_choice(shards):
    invoke("bench", shards, "--seconds", 0.01, "--workers", 0)
