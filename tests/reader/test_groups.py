"""Groups: `split(by=FIELD)`, `Windows(by=FIELD)`, `Grouped`, and `Balanced` on several labels."""

import itertools
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from support import write
from torch.utils.data import DataLoader, Subset

from h5convert import (
    Balanced,
    Concat,
    Grouped,
    H5ConvertError,
    Patches,
    ShardDataset,
    ShardLoader,
    ShardSampler,
    Windows,
    convert,
)

equal = np.testing.assert_array_equal


def table_of(number):
    """The rows of one file. Its patients are scattered over it, and some are in the next file too."""
    rng = np.random.default_rng(number)
    size = 150 + 10 * number
    patient = rng.integers(30 * number, 30 * number + 40, size)
    return pd.DataFrame(
        {
            "y": 1000 * number + np.arange(size),
            "patient": patient,
            "name": [f"é{each}" for each in patient],
            "site": np.where(patient % 7, patient / 2, np.nan),
            "is_ill": patient % 5 == 0,
            "engine": np.cumsum(rng.random(size) < 0.08) % 6,
            "file": number,
        }
    )


def write_file(folder, number):
    table = table_of(number)
    columns = {name: table[name].tolist() for name in table if name != "file"}
    tags = (table.y.to_numpy()[:, None] % [2, 9, 50] == 0).astype("u1")
    others = {
        "tags": tags,
        "one_hot": np.eye(2, dtype="f4")[table.is_ill.to_numpy() * 1],
        "x": np.ones((len(table), 4)),
    }
    write(folder / "raw" / f"{number}.h5", columns | others, {"scanner": number % 2})


def converted(folder, name="out", **options):
    fields = ["y", "patient", "name", "site", "is_ill", "engine", "tags", "one_hot", "x", "scanner=@scanner"]
    convert(folder / "raw", folder / name, fields=fields, **options)
    return ShardDataset(folder / name, fields=["y"])


TABLE = pd.concat(map(table_of, range(4))).assign(scanner=lambda table: table.file % 2).set_index("y", drop=False)
COLUMNS = {"_file": "file", "_segment": "file"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    for number in range(4):
        write_file(folder, number)
    converted(folder)
    return folder


@pytest.fixture
def ds(folder):
    return ShardDataset(folder / "out", fields=["y"])


def rows_of(view):
    return TABLE.loc[view.column("y")]


def groups_of(view, by="patient"):
    return set(rows_of(view)[COLUMNS.get(by, by)].fillna(-1))


@pytest.mark.parametrize("by", ["patient", "name", "site", "_file", "_segment", "scanner"])
def test_no_group_is_on_both_sides_and_no_sample_is_lost(ds, by, tuning):
    for options in ({"stable": False}, {}) if by in ("patient", "name", "site") else ({"stable": False},):
        train, val = ds.split([0.7, 0.3], by=by, **options)
        assert not groups_of(train, by) & groups_of(val, by)
        equal(np.sort(np.append(train.column("y"), val.column("y"))), TABLE.y)
        assert (np.diff(train.column("y")) > 0).all()
        equal(pickle.loads(pickle.dumps(val)).column("y"), val.column("y"))


def test_shares_and_counts_are_of_groups(ds):
    total = TABLE.patient.nunique()
    assert [len(groups_of(part)) for part in ds.split([total - 9, 9], by="patient")] == [total - 9, 9]
    shares = [len(groups_of(ds.split([0.8, 0.2], by="patient", seed=seed)[1])) / total for seed in range(40)]
    assert abs(np.mean(shares) - 0.2) < 0.02
    assert len(set(shares)) > 5
    train, _ = ds.split([0.8, 0.2], by="patient")
    assert 0.1 < len(groups_of(train.split([0.75, 0.25], by="patient")[1])) / len(groups_of(train)) < 0.4


@pytest.mark.parametrize("stratify", [None, "is_ill"])
def test_no_group_moves_when_files_are_added_or_the_output_is_shuffled(ds, tmp_path, stratify):
    for number in range(3):
        write_file(tmp_path, number)
    now = groups_of(ds.split([0.7, 0.3], by="patient", stratify=stratify)[1])
    for earlier in converted(tmp_path), converted(tmp_path, "shuffled", shuffle=True):
        assert groups_of(earlier.split([0.7, 0.3], by="patient", stratify=stratify)[1]) == now & groups_of(earlier)


@pytest.mark.parametrize("stable", [True, False])
def test_stratified_groups_divide_each_label_as_the_whole(ds, stable):
    for seed in range(5):
        _, val = ds.split([0.75, 0.25], by="patient", stratify="is_ill", seed=seed, stable=stable)
        counts = rows_of(val).groupby("is_ill").patient.nunique() - TABLE.groupby("is_ill").patient.nunique() / 4
        assert counts.abs().max() <= (4 if stable else 1)  # a stable split rounds within each file


def test_the_members_of_a_split_by_group_never_change(ds):
    assert sorted(groups_of(ds.split([0.95, 0.05], by="patient")[1])) == [5, 10, 16, 20, 31, 42, 48, 68, 94]
    assert sorted(groups_of(ds.split([0.95, 0.05], by="patient", stable=False)[1])) == [3, 14, 20, 26, 31, 42]
    assert sorted(groups_of(ds.split([0.95, 0.05], by="patient", stratify="is_ill")[1])) == [
        5,
        16,
        31,
        42,
        85,
        94,
        108,
        125,
    ]


def test_a_joined_field_and_a_category_name_groups(ds, tmp_path):
    families = {"patient": np.arange(200), "family": np.arange(200) // 4}
    parts = ds.join(families, on="patient").split([0.5, 0.5], by="family")
    train, val = ({patient // 4 for patient in groups_of(part)} for part in parts)
    assert train and val and not train & val

    names = [f"p{number}" for number in range(30)]
    sides = []
    for number, order in enumerate((names, names[::-1])):  # the same patients, numbered in another way
        codes = np.array(
            [order.index(name) for name in names], h5py.enum_dtype({name: n for n, name in enumerate(order)}, "i1")
        )
        convert(write(tmp_path / f"{number}.h5", {"who": codes, "y": np.arange(30)}), tmp_path / str(number), root="/")
        sides.append(ShardDataset(tmp_path / str(number)).split([0.5, 0.5], by="who")[0].column("y").tolist())
    assert sides[0] == sides[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.split([0.5, 0.5], by="patent"), "patient"),
        (lambda ds: ds.split([0.5, 0.5], by="x"), "one value for each sample"),
        (lambda ds: ds.split([0.5, 0.5], by=TABLE.patient), "ds.join"),
        (lambda ds: ds.split([0.4, 0.3, 0.3], by="scanner"), "too few values of 'scanner'"),
        (lambda ds: Windows(ds, 3, by="x"), "one value for each sample"),
        (lambda ds: Windows(ds, 3, by="patient"), "do not follow one another"),
        (lambda ds: Windows(ds, 3, by="engine", cross_segments=True), "cross_segments"),
        (lambda ds: Windows(ds.split([0.5, 0.5])[0], 3, by="engine"), 'by="engine"'),
        (lambda ds: ShardLoader(ds, 4, shuffle=Grouped("patent")), "patient"),
        (lambda ds: ShardLoader(ds, 4, shuffle=Grouped([1, 2])), "2"),
        (lambda ds: ShardLoader(ds, 4, shuffle=Grouped("_file"), drop_last=True), "drop_last"),
        (lambda ds: ShardLoader(ds, 4, shuffle=Grouped("_file"), epoch_size=9), "epoch_size"),
        (lambda ds: ShardLoader(ds, 4, shuffle=Grouped("_file"), rank=0, world_size=5), "only 4"),
        (lambda ds: ShardLoader(ds, 4, shuffle=Balanced(np.full((len(ds), 3), 0.4))), "soft labels"),
    ],
)
def test_bad_input_is_refused(ds, call, message):
    with pytest.raises(H5ConvertError, match=message):
        call(ds)


@pytest.mark.filterwarnings("ignore:.*give no window")
def test_windows_stay_within_each_run_of_one_value(ds, tuning):
    runs = TABLE.groupby((TABLE.engine.diff() != 0).cumsum().to_numpy()).y
    expected = [run.to_numpy()[start : start + 4] for _, run in runs for start in range(len(run) - 3)]
    windows = Windows(ds, 4, by="engine")
    equal(pickle.loads(pickle.dumps(windows)).column("y"), expected)
    padded = Windows(ds, {"y": [-1, 0]}, by="engine", pad="edge")
    equal(padded.column("y")[:, 0], runs.shift().fillna(TABLE.y))
    in_files = TABLE.groupby([(TABLE.engine.diff() != 0).cumsum().to_numpy(), TABLE.file]).size()
    assert len(Windows(ds, 4, by=["_file", "engine"])) == (in_files - 3).clip(0).sum()
    state = ShardLoader(windows, 4).state_dict()
    with pytest.raises(H5ConvertError):
        ShardLoader(Windows(ds, 4, by="scanner"), 4).load_state_dict(state)


def batches_of(data, order, size=4, epoch=0, **options):
    loader = ShardLoader(data, size, shuffle=order, **options)
    loader.set_epoch(epoch)
    batches = [batch["y"].tolist() for batch in loader]
    assert len(batches) == len(loader)
    return batches


@pytest.mark.parametrize("by", ["patient", "_file"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_for_evaluation_each_group_is_whole_and_in_order_on_one_rank(ds, by, ranks, tuning):
    groups = TABLE[COLUMNS.get(by, by)]
    seen, loads = [], []
    for rank in range(ranks):
        batches = batches_of(ds, Grouped(by, shuffle=False), rank=rank, world_size=ranks)
        assert all(groups[batch].nunique() == 1 for batch in batches)
        for group, own in itertools.groupby(batches, lambda batch: groups[batch[0]]):
            members = groups.index[groups == group].tolist()
            assert list(own) == [members[start : start + 4] for start in range(0, len(members), 4)]
            seen.append(group)
        loads.append(sum(map(len, batches)))
    assert sorted(seen) == sorted(set(groups))
    assert np.ptp(loads) <= groups.value_counts().max()


def test_shuffled_ranks_take_as_many_steps_and_see_every_sample(ds):
    epochs = []
    for epoch in range(3):
        ranks = [batches_of(ds, Grouped("patient"), epoch=epoch, rank=rank, world_size=3) for rank in range(3)]
        assert len(set(map(len, ranks))) == 1
        patients = [set(TABLE.patient[list(itertools.chain(*batches))]) for batches in ranks]
        assert sum(map(len, patients)) == TABLE.patient.nunique()
        assert {y for batches in ranks for batch in batches for y in batch} == set(TABLE.y)
        assert all(TABLE.patient[batch].nunique() == 1 for batches in ranks for batch in batches)
        epochs.append(frozenset(patients[0]))
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("back_end", [{"threads": 0}, {"threads": 2}, {"workers": 1}], ids=str)
def test_grouped_resumes_on_as_many_ranks_and_refuses_others(ds, shuffle, back_end):
    order, ranks = Grouped("patient", shuffle), {"rank": 1, "world_size": 2}
    whole = batches_of(ds, order, epoch=2, **ranks)
    saver = ShardLoader(ds, 4, shuffle=order, rank=0, world_size=2)  # the state of one rank serves all
    saver.set_epoch(2)
    list(itertools.islice(saver, 7))
    state = json.loads(json.dumps(saver.state_dict()))
    loader = pickle.loads(pickle.dumps(ShardLoader(ds, 4, shuffle=order, **ranks, **back_end)))
    loader.load_state_dict(state)
    assert [batch["y"].tolist() for batch in loader] == whole[7:]
    with pytest.raises(H5ConvertError, match="saved with world_size=2"):
        ShardLoader(ds, 4, shuffle=order, rank=0, world_size=3).load_state_dict(state)


def test_the_grouped_order_never_changes(ds):
    assert [
        batch[0] for batch in batches_of(ds, Grouped("patient"), epoch=2, seed=7, rank=1, world_size=2)[:60:10]
    ] == [2014, 2001, 3026, 1068, 1154, 2065]


def test_groups_of_a_shuffled_output_come_in_the_order_of_their_sources(folder):
    mixed = converted(folder, "mixed", shuffle=True)
    order, expected = Grouped("patient", shuffle=False), TABLE.groupby("patient").y.agg(list).tolist()
    assert sorted(batches_of(mixed, order, 1000)) == sorted(expected)
    assert sorted(batches_of(mixed + mixed, order, 1000)) == sorted(each * 2 for each in expected)


def test_grouped_through_views_wrappers_and_a_sampler(ds, folder):
    order = Grouped("_file", shuffle=False)
    windows = batches_of(Windows(ds, 3), order, 1000)
    assert [len(batch) for batch in windows] == (TABLE.groupby("file").size() - 2).tolist()
    patches = Patches(ShardDataset(folder / "out", fields=["x", "y"]), [2], stride=2)
    assert [len(batch) for batch in batches_of(patches, order, 1000)] == (2 * TABLE.groupby("file").size()).tolist()
    assert len(batches_of(Concat([ds, ds]), Grouped("patient", shuffle=False), 1000)) == TABLE.patient.nunique()
    assert len(batches_of(Concat([ds, ds]), Grouped("_dataset", shuffle=False), 1000)) == 2
    by_array = batches_of(ds, Grouped(TABLE.patient.to_numpy()), seed=3)
    assert batches_of(ds, Grouped("patient"), seed=3) == by_array
    assert batches_of(Subset(ds, range(len(ds))), Grouped("patient"), seed=3) == by_array
    sampler = ShardSampler(ds, order, rank=1, world_size=2)
    own = np.concatenate([batch["y"] for batch in DataLoader(ds, 32, sampler=sampler)])
    assert len(own) == len(sampler)
    equal(own, TABLE.y[TABLE.file.isin(TABLE.file[own])])
    assert batches_of(ds.select(rows=[]), Grouped("patient")) == []
    assert batches_of(ds.select(rows=[1]), order, rank=1, world_size=2) == []


def test_balanced_draws_a_class_evenly_and_then_one_of_its_samples(ds, tuning):
    tags = TABLE.y.to_numpy()[:, None] % [2, 9, 50] == 0
    classes = np.column_stack([tags, ~tags.any(axis=1)])  # those with no label are one more
    expected = 100 * len(ds) * (classes / classes.sum(axis=0)).mean(axis=1)
    drawn = list(ShardSampler(ds, Balanced("tags"), epoch_size=100 * len(ds)))
    assert (np.abs(np.bincount(drawn, minlength=len(ds)) - expected) <= 4.5 * np.sqrt(expected)).all()
    assert list(ShardSampler(ds, Balanced(tags))) == drawn[: len(ds)]
    only_rare = list(ShardSampler(ds, Balanced("tags", {0: 0, 1: 0, 2: 1, None: 0})))
    assert set(only_rare) == set(np.flatnonzero(tags[:, 2]))
    assert list(ShardSampler(ds, Balanced("one_hot"))) == list(ShardSampler(ds, Balanced("is_ill")))
