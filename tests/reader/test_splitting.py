"""ds.split leaks nothing into validation: not after an update, not within an episode, and not through statistics."""

import pickle
import warnings

import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, convert


def add(folder, name, number, rows=200):
    """A file whose samples are known by their `id` in any output."""
    ids = 1000 * number + np.arange(rows)
    write(folder / "raw" / name, {"id": ids, "label": ids % 4 // 3, "kind": np.full(rows, number % 2)})


def converted(folder, **options):
    convert(folder / "raw", folder / "out", root="/", **options)
    return ShardDataset(folder / "out")


def dataset(folder, names, rows=200, **options):
    for number, name in enumerate(names):
        add(folder, name, number, rows)
    return converted(folder, **options)


def ids(view):
    return sorted(view.column("id").tolist())


def parts_by_id(views):
    return {each: part for part, view in enumerate(views) for each in ids(view)}


def shares(views):
    return np.array([len(view) for view in views]) / sum(map(len, views))


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("splitting"), ["a.h5", "b.h5", "c.h5", "d.h5"], rows=1000)


def twice(ds):
    train, test = ds.split([0.8, 0.2])
    return [*train.split([0.75, 0.25]), test]


SPLITS = {
    "rows": lambda ds: ds.split([0.8, 0.2]),
    "three parts": lambda ds: ds.split([0.6, 0.2, 0.2], seed=7),
    "stratified": lambda ds: ds.split([0.8, 0.2], stratify="label"),
    "segments": lambda ds: ds.split([0.5, 0.5], by="segment"),
    "stratified segments": lambda ds: ds.split([0.5, 0.5], by="segment", stratify="kind"),
    "a part of a part": twice,
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_no_sample_moves_when_files_are_added_or_removed(tmp_path, split):
    before = parts_by_id(split(dataset(tmp_path, [f"b{number}.h5" for number in range(12)], rows=30)))

    add(tmp_path, "a.h5", 20, rows=37)
    add(tmp_path, "c.h5", 21, rows=11)
    grown = parts_by_id(split(converted(tmp_path)))
    assert before.items() < grown.items()

    (tmp_path / "raw/b3.h5").unlink()
    assert parts_by_id(split(converted(tmp_path))).items() < grown.items()


@pytest.mark.parametrize("options", [{}, {"stable": True}], ids=["by default", "stable"])
@pytest.mark.parametrize(
    ("names", "added"),
    [
        (["a.h5", "b.h5"], "more/a.h5"),
        (["a.h5", "more/b.h5"], "more/a.h5"),
        (["2020/a.h5", "2020/b.h5"], "2021/a.h5"),
        (["2020/a.h5", "2021/b.h5"], "2022/a.h5"),
        (["north/1/a.h5", "north/2/a.h5"], "south/1/a.h5"),
    ],
    ids=["in a new folder", "in an old folder", "beside the only folder", "beside several", "further up"],
)
def test_no_sample_moves_when_a_namesake_comes_and_goes(tmp_path, names, added, options):
    before = parts_by_id(dataset(tmp_path, names).split([0.8, 0.2], **options))

    add(tmp_path, added, 9)
    assert before.items() < parts_by_id(converted(tmp_path).split([0.8, 0.2], **options)).items()

    (tmp_path / "raw" / added).unlink()
    assert before == parts_by_id(converted(tmp_path).split([0.8, 0.2], **options))


def test_files_of_one_name_in_a_folder_each_are_divided(tmp_path):
    ds = dataset(tmp_path, [f"case{number}/scan.h5" for number in range(40)], rows=2)
    assert shares(ds.split([0.5, 0.5], by="segment")) == pytest.approx([0.5, 0.5], abs=0.25)


@pytest.mark.parametrize("options", [{}, {"stable": True}], ids=["by default", "stable"])
def test_files_in_one_folder_have_the_members_of_the_stable_split_of_0_3(tmp_path, options):
    ds = dataset(tmp_path, [f"{name}.h5" for name in "abcdef"], rows=6)
    assert ids(ds.split([0.8, 0.2], **options)[1]) == [4, 1002, 1004, 2005, 3004, 4000, 5001, 5002, 5005]
    assert [ids(part) for part in ds.split([0.7, 0.15, 0.15], seed=5, **options)[1:]] == [
        [1, 1000, 1001, 2001, 2004, 3005, 4003],
        [4],
    ]
    assert sorted(set(ds.split([0.5, 0.5], by="segment", **options)[1].column("_file"))) == [
        "a.h5",
        "b.h5",
        "c.h5",
        "e.h5",
    ]


def test_a_split_that_is_not_stable_has_the_members_of_the_plain_split_of_0_3(tmp_path):
    ds = dataset(tmp_path, [f"{name}.h5" for name in "abcdef"], rows=6)
    assert ids(ds.split([0.8, 0.2], stable=False)[1]) == [1, 3, 1001, 1002, 4003, 5000, 5004]
    assert ids(ds.split([0.8, 0.2], stable=False, stratify="label")[1]) == [1, 1001, 1002, 4000, 4003, 5000, 5004]


def test_a_selection_and_a_shuffled_output_are_split_as_the_whole_is(tmp_path):
    ds = dataset(tmp_path, ["a.h5", "b.h5"])
    whole = parts_by_id(ds.split([0.8, 0.2]))
    assert parts_by_id(ds.select(file="b.h5").split([0.8, 0.2])).items() < whole.items()
    assert parts_by_id(converted(tmp_path, shuffle=True).split([0.8, 0.2])) == whole


@pytest.mark.parametrize("options", [{}, {"stable": True}, {"stratify": "label"}], ids=["plain", "stable", "strata"])
@pytest.mark.parametrize("part", [0, 1])
def test_a_part_that_is_split_again_with_the_same_seed_gets_its_shares(ds, part, options):
    view = ds.split([0.6, 0.4], **options)[part]
    for each in (view, view.select(slice(1, None)), pickle.loads(pickle.dumps(view))):
        parts = each.split([0.75, 0.25], **options)
        assert shares(parts) == pytest.approx([0.75, 0.25], abs=0.04)
        assert sorted(ids(parts[0]) + ids(parts[1])) == ids(each)
    assert shares(parts[0].split([0.75, 0.25], **options)) == pytest.approx([0.75, 0.25], abs=0.05)


def test_a_part_of_whole_segments_that_is_split_again_gets_its_shares(tmp_path):
    convert(write(tmp_path / "a.h5", {"id": np.arange(2000).reshape(1000, 2)}), tmp_path / "out", segments="axis")
    train, _ = ShardDataset(tmp_path / "out").split([0.6, 0.4], by="segment", stable=True)
    assert shares(train.split([0.75, 0.25], by="segment", stable=True)) == pytest.approx([0.75, 0.25], abs=0.07)


@pytest.mark.parametrize("options", [{}, {"stable": True}], ids=["by default", "stable"])
def test_a_stratified_split_divides_each_rare_class_better_than_chance(tmp_path, options):
    convert(write(tmp_path / "a.h5", {"label": np.arange(400) % 40}), tmp_path / "out")
    _, val = ShardDataset(tmp_path / "out").split([0.8, 0.2], stratify="label", **options)
    assert set(np.bincount(val.column("label"), minlength=40).tolist()) <= {1, 2, 3}


@pytest.mark.parametrize(
    ("fractions", "options"),
    [([1 - 1e-9, 1e-9], {}), ([1 - 1e-9, 1e-9], {"stable": True}), ([0.2] * 5, {"by": "segment"})],
    ids=["rows", "stable", "more parts than segments"],
)
def test_an_empty_part_is_refused(ds, fractions, options):
    with pytest.raises(H5ConvertError, match=r"empty|no samples"):
        ds.split(fractions, **options)


def test_a_part_may_ask_for_nothing(ds):
    assert [len(part) for part in ds.split([1.0, 0.0])] == [len(ds), 0]


def test_counts_are_exact(ds):
    assert [len(part) for part in ds.split([3000, 999, 1])] == [3000, 999, 1]
    assert [len(part) for part in ds.split([3, 1], by="segment")] == [3000, 1000]
    assert [np.bincount(part.column("label")).tolist() for part in ds.split([3600, 400], stratify="label")] == [
        [2700, 900],
        [300, 100],
    ]


STEPS = np.arange(200).reshape(20, 10)
EPISODES = {
    "groups": ({f"data/demo_{n}/id": steps for n, steps in enumerate(STEPS)}, {"root": "data/demo_*"}),
    "flags": ({"id": STEPS.ravel(), "done": STEPS.ravel() % 10 == 9}, {"segments": "ends:done"}),
    "lengths": ({"id": STEPS.ravel(), "n": np.full(20, 10)}, {"segments": "lengths:n", "fields": ["id"]}),
    "axis": ({"id": STEPS}, {"segments": "axis"}),
    "shuffled": ({"id": STEPS}, {"segments": "axis", "shuffle": True}),
}


@pytest.mark.parametrize(("datasets", "options"), EPISODES.values(), ids=EPISODES)
def test_episodes_are_split_only_when_it_is_said_by_what(tmp_path, datasets, options):
    convert(write(tmp_path / "a.h5", datasets), tmp_path / "out", **options)
    ds = ShardDataset(tmp_path / "out")

    def on_both_sides(by):
        train, val = ds.split([0.5, 0.5], by=by)
        assert sorted(ids(train) + ids(val)) == ids(ds)
        return set(train.column("id") // 10) & set(val.column("id") // 10)

    assert on_both_sides("row")
    assert not on_both_sides("segment")
    for split in (
        lambda: ds.split([0.5, 0.5]),
        lambda: ds.split([150, 50]),
        lambda: ds.split([0.5, 0.5], stable=False),
        lambda: ds.select(slice(100)).split([0.5, 0.5]),
    ):
        with pytest.raises(H5ConvertError, match=r"by=.segment"):
            split()


@pytest.mark.parametrize(
    ("datasets", "options"),
    [
        (EPISODES["groups"][0], {"root": "data/demo_*", "sample": "segment"}),
        ({"data/id": np.arange(200)}, {"root": "data"}),
    ],
    ids=["each group is one sample", "one group holds all"],
)
def test_groups_that_are_no_episodes_need_no_by(tmp_path, datasets, options):
    convert(write(tmp_path / "a.h5", datasets), tmp_path / "out", **options)
    ds = ShardDataset(tmp_path / "out")
    assert sum(map(len, ds.split([0.5, 0.5]))) == len(ds)


def test_a_group_that_is_the_training_set_needs_no_by(tmp_path):
    source = write(tmp_path / "a.h5", {"train/id": np.arange(100), "test/id": np.arange(100, 120)})
    convert(source, tmp_path / "out", root=["train", "test"])
    assert sorted(parts_by_id(ShardDataset(tmp_path / "out", split="train").split([0.8, 0.2]))) == list(range(100))


def assert_stats(stats, values, axis=None):
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats[name], getattr(np, f"nan{name}")(values, axis), err_msg=name)
    np.testing.assert_array_equal(stats["count"], (~np.isnan(values)).sum(axis))


def with_stats(folder, names):
    x = np.random.default_rng(0).normal(np.arange(120).reshape(40, 3))
    x[3, 1] = np.nan
    for name, values in zip(names, np.split(x, 2), strict=True):
        write(folder / "raw" / name, {"x": values, "channels": values})
    convert(folder / "raw", folder / "out", root="/", stats=["x", "channels:0"])
    return x


@pytest.mark.parametrize(
    "view_of",
    [
        lambda ds: ds.split([0.5, 0.5])[0],
        lambda ds: ds.select(file="b.h5"),
        lambda ds: ds.select([0, 0, 3, 30]),
        lambda ds: ds.select(slice(30)).select(slice(10, None)),
        lambda ds: ds.join({"_file": ["a"], "y": [1]}, on="_file", missing="drop"),
    ],
    ids=["split", "file", "repeated rows", "view of a view", "join"],
)
def test_the_stats_of_a_view_are_of_its_own_samples(tmp_path, view_of):
    x = with_stats(tmp_path, ["a.h5", "b.h5"])
    ds = ShardDataset(tmp_path / "out")
    assert_stats(ds.stats["x"], x)

    view = view_of(ds)
    with warnings.catch_warnings(action="error"):
        stats = view.stats

    assert set(stats) == {"x", "channels"}
    assert_stats(stats["x"], x[view.column("_index")])
    assert_stats(stats["channels"], x[view.column("_index")], axis=0)
    assert_stats(ds.stats["x"], x)


def test_the_stats_of_a_recorded_split_are_of_its_own_samples(tmp_path):
    x = with_stats(tmp_path, ["train.h5", "test.h5"])
    for split, values in {"train": x[:20], "test": x[20:], "all": x}.items():
        assert_stats(ShardDataset(tmp_path / "out", split=split).stats["channels"], values, axis=0)
