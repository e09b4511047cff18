"""Views and splits: their members, their memory, and their statistics."""

import hashlib
import json
import pickle
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash
from observing import assert_goes_by_segment, identity, order
from support import write

from h5convert import H5ConvertError, ShardDataset, Windows, convert

EDGES = [0, 40, 41, 41, 300, 310, 700, 1000]
ROWS = np.arange(1000)
EPISODE = np.repeat(np.arange(7), np.diff(EDGES))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """`bulk` makes a sample 4 KiB, so that the order "stream" has runs of 64 rows."""
    folder = tmp_path_factory.mktemp("views")
    for number, (start, stop) in enumerate(pairwise(EDGES)):
        write(folder / f"raw/{number}.h5", {"y": ROWS[start:stop], "bulk": np.zeros((stop - start, 4088), "u1")})
    convert(folder / "raw", folder / "out", jobs=1)
    return folder / "out"


@pytest.fixture(scope="module")
def episodes(shards):
    return ShardDataset(shards, "y")


def members(view):
    return view.column("y").tolist()


VIEWS = {
    "whole": lambda ds: [ds, ds.select(), ds.select(rows=slice(None))],
    "slices": lambda ds: [ds.select(rows=part) for part in np.s_[5:900, 9:3, 1::7, ::-1, 800:20:-3, 5:5:2]],
    "lists": lambda ds: [ds.select(rows=rows) for rows in ([7, -1, 7, 500], [], range(3, 90), ROWS % 3 == 0)],
    "files": lambda ds: [ds.select(file="[035].h5"), ds.select(file="2.h5"), ds.select(slice(0, 800, 2), "[13].h5")],
    "nested": lambda ds: [
        ds.select(file="[035].h5").select(rows=slice(45, 200)),
        ds.select(rows=slice(None, None, 3)).select(rows=slice(4, 90)),
        ds.select(rows=slice(None, None, -2)).select(rows=slice(None, None, -5)).select(rows=[3, 1]),
    ],
    "by row": lambda ds: [
        *ds.split([0.9, 0.1], stable=False),
        *ds.split([0.2, 0.5, 0.3], seed=7, stable=False),
        *ds.split([0, 999, 1], seed=-2),
    ],
    "by segment": lambda ds: [*ds.split([0.7, 0.3], by="segment", stable=False), *ds.split([1, 2, 3], 5, "segment")],
    "splits of views": lambda ds: [
        *ds.split([0.9, 0.1], stable=False)[0].split([0.5, 0.5], 1, stable=False),
        *ds.select(rows=slice(None, None, -3)).split([0.25, 0.75], 2, stable=False),
        *ds.split([0.5, 0.5], stable=False)[1].split([0.5, 0.5], 3, "segment", stable=False),
    ],
    "windows": lambda ds: [
        Windows(ds, 4),
        Windows(ds.select(rows=slice(20, 705)), {"y": [-2, 5]}, stride=3),
        Windows(ds.split([0.5, 0.5], by="segment", stable=False)[0], 2, pad="edge"),
    ],
}


def fingerprint(view):
    """Its members, and the orders that go by its segments and by its stored rows."""
    return [view.take(slice(None))["y"].tolist(), order(view, "segment"), order(view, "stream")]


def hashed(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


# Saved loader states rely on these. The members and the identities are those of release 0.1.
RELEASED = {
    "whole": "57f37a9e2bc88867",
    "slices": "88544289407f17b9",
    "lists": "4d4ca4f5f01eaa72",
    "files": "a146216f149c93ac",
    "nested": "7b0dbb65797121b1",
    "by row": "1271c7ebacc35305",
    "by segment": "deeab71ca9e35ac2",
    "splits of views": "ec900c9ae3591866",
    "windows": "8942a4813b1b80b8",
}
IDENTITIES = json.loads(Path(__file__).with_name("view_identities.json").read_text())


@pytest.mark.parametrize("kind", VIEWS)
def test_views_have_the_members_the_orders_and_the_identity_that_the_release_gave(shards, episodes, tuning, kind):
    views = VIEWS[kind](episodes)
    assert hashed(list(map(fingerprint, views))) == RELEASED[kind]
    output = json.loads((shards / "manifest.json").read_text())["id"]
    assert list(map(identity, views)) == [
        xxhash.xxh3_128_hexdigest(f"{output} {each}".encode()) for each in IDENTITIES[kind]
    ]


def most_open(labels):
    """The most labels that have begun and not yet ended, at any one place."""
    spans = [np.flatnonzero(labels == label)[[0, -1]] for label in set(labels)]
    return max((sum(first <= start <= last for first, last in spans) for start, _ in spans), default=0)


def test_any_chain_of_selections_agrees_with_numpy(episodes, tuning):
    rng = np.random.default_rng(0)
    for _ in range(40):
        view, expected = episodes, ROWS
        for _ in range(4):
            size = len(expected)
            start, stop = rng.integers(-5, size + 5, 2).tolist()
            choices = [
                slice(min(start, stop), None),
                slice(start, stop, int(rng.choice([1, 2, 5])) * (1 if start < stop else -1)),
                rng.random(size) < 0.8,
                rng.permutation(size)[: size // 2],
            ]
            rows = choices[rng.integers(4)]
            view, expected = view.select(rows=rows), expected[rows]
            if rng.random() < 0.3:
                view, expected = view.select(file="[0356].h5"), expected[np.isin(EPISODE[expected], [0, 3, 5, 6])]
        assert members(pickle.loads(pickle.dumps(view))) == expected.tolist()
        assert_goes_by_segment(view, EPISODE[expected])
        streamed = expected[order(view, "stream")]
        assert sorted(streamed) == sorted(expected)
        assert most_open(streamed // 64) <= 4  # it mixes that many runs at a time


def test_a_split_takes_a_few_bytes_a_row_and_a_stepped_slice_none(tmp_path):
    size = 8_000_000
    convert(write(tmp_path / "a.h5", {"y": np.zeros(size, "u1")}), tmp_path / "out", jobs=1)
    ds = ShardDataset(tmp_path / "out")

    def peak(make):
        tracemalloc.start()
        try:
            make()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(lambda: ds.split([0.9, 0.1], stable=False)) < 2 * size
    assert peak(lambda: ds.split([0.9, 0.1])) < 4 * size
    assert peak(lambda: ds.select(rows=slice(0, None, 10))) < 20_000


def origins(view):
    return set(zip(view.column("name"), view.column("y").tolist(), strict=True))


def write_sessions(folder, names):
    """Files of 4 groups, each with 3 episodes of 10 rows."""
    for name in names:
        datasets = {}
        for group in range(4):
            datasets[f"g{group}/y"] = np.arange(30) + 30 * group
            datasets[f"g{group}/name"] = [name] * 30
            datasets[f"g{group}/at"] = [0, 10, 20, 30]
        write(folder / f"{name}.h5", datasets)


SESSIONS = {"root": "g*", "fields": ["y", "name"], "segments": "offsets:at", "jobs": 1}


@pytest.mark.parametrize("by", ["row", "segment"])
@pytest.mark.parametrize(
    ("first", "added"),
    [
        (["b", "d", "e", "g"], ["a", "c"]),
        (["may/a", "may/b", "may/c", "may/d"], ["june/e"]),
        (["b/0", "b/1", "c/0", "c/2"], ["a/0", "b/2"]),
    ],
    ids=["in one folder", "in a new folder", "of the same name"],
)
def test_added_files_move_no_sample_of_a_stable_split(tmp_path, by, first, added):
    def parts(names):
        write_sessions(tmp_path / "raw", names)
        convert(tmp_path / "raw", tmp_path / "out", **SESSIONS)
        return [origins(part) for part in ShardDataset(tmp_path / "out").split([0.7, 0.3], by=by, stable=True)]

    before, after = parts(first), parts(added)
    assert sum(map(len, before)) == len(before[0] | before[1]) == 480
    assert 0.1 < len(before[1]) / 480 < 0.5
    assert [{each for each in part if each[0] in first} for part in after] == before
    if by == "segment":
        assert set(Counter((name, y // 10) for name, y in before[1]).values()) == {10}


def test_a_stable_split_with_an_empty_part_is_refused_with_a_remedy_that_works(episodes):
    with pytest.raises(H5ConvertError, match=r"part 1 of this split would be empty.*stable=False"):
        episodes.split([0.999, 0.001], by="segment")
    assert all(episodes.split([0.999, 0.001], by="segment", stable=False))


def test_a_stable_split_goes_by_its_seed_and_not_by_the_view(episodes, tuning):
    parts = [members(part) for part in episodes.split([0.6, 0.3, 0.1], stable=True)]
    assert [len(part) for part in parts] == pytest.approx([600, 300, 100], abs=45)
    assert hashed(parts) == "d67f36c450b135e5"
    assert members(episodes.split([0.6, 0.4], seed=1, stable=True)[0]) != parts[0]
    of_view = episodes.select(rows=slice(1, None, 2)).split([0.6, 0.3, 0.1], stable=True)
    assert [members(part) for part in of_view] == [[row for row in part if row % 2] for part in parts]


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    """600 rows in 60 episodes. The classes are very unequal, and `rare` has hundreds of them."""
    folder = tmp_path_factory.mktemp("classes")
    rng = np.random.default_rng(0)
    label = rng.choice(5, 600, p=[0.7, 0.2, 0.06, 0.03, 0.01])
    datasets = {
        "y": np.arange(600),
        "label": label,
        "word": [f"w{each}" for each in label],
        "rare": rng.integers(400, size=600),
        "pair": np.zeros((600, 2)),
        "task": np.repeat([0, 1, 2], [40, 10, 10]),
    }
    source = write(folder / "a.h5", datasets | {"at": np.arange(0, 601, 10)})
    convert(source, folder / "out", fields=list(datasets), segments="offsets:at", jobs=1)
    return ShardDataset(folder / "out")


@pytest.mark.parametrize("name", ["label", "word", "rare"])
@pytest.mark.parametrize(("fractions", "sizes"), [([0.9, 0.1], [540, 60]), ([417, 122, 61], [417, 122, 61])])
def test_an_exact_stratified_split_divides_each_value_as_the_whole(classes, name, fractions, sizes):
    options = {"by": "row", "stable": False, "stratify": name}
    parts = classes.split(fractions, **options)
    assert [len(part) for part in parts] == sizes
    assert sorted(row for part in parts for row in members(part)) == list(range(600))
    for part in parts:
        own = Counter(list(part.column(name)))
        for value, count in Counter(list(classes.column(name))).items():
            assert abs(own[value] - count * len(part) / 600) <= 1
    assert members(parts[1]) != members(classes.split(fractions, seed=1, **options)[1])


@pytest.mark.parametrize("name", ["label", "word", "rare"])
def test_a_stable_stratified_split_divides_each_value_of_a_file_as_the_whole(classes, name):
    train, test = classes.split([0.9, 0.1], by="row", stratify=name)
    assert sorted(members(train) + members(test)) == list(range(600))
    own = Counter(list(test.column(name)))
    assert all(abs(own[value] - count / 10) < 1 for value, count in Counter(list(classes.column(name))).items())


def test_a_stable_stratified_split_gives_each_part_each_class_or_is_refused(tmp_path):
    for number in range(12):
        write(tmp_path / f"raw/{number}.h5", {"label": np.full(5, number % 3)})
    convert(tmp_path / "raw", tmp_path / "out", root="/")
    ds = ShardDataset(tmp_path / "out")

    def classes_of_parts(**options):
        parts = ds.split([0.75, 0.25], by="segment", stratify="label", **options)
        return [set(part.column("label").tolist()) for part in parts]

    refused = 0
    for seed in range(12):
        try:
            assert classes_of_parts(seed=seed) == [{0, 1, 2}] * 2
        except H5ConvertError as refusal:
            assert "stratify" in str(refusal) and "stable=False" in str(refusal)
            assert classes_of_parts(seed=seed, stable=False) == [{0, 1, 2}] * 2
            refused += 1
    assert 0 < refused < 12


@pytest.mark.parametrize("stable", [True, False])
def test_segments_are_stratified_whole(classes, stable):
    train, test = classes.split([0.8, 0.2], by="segment", stable=stable, stratify="task")
    assert Counter(test.column("task").tolist()) == {0: 80, 1: 20, 2: 20}
    assert not set(train.column("_segment")) & set(test.column("_segment"))


def test_exact_stratified_splits_have_the_members_that_the_release_gave(classes):
    tests = [
        classes.split([0.8, 0.2], by=by, stable=False, stratify=name)[1]
        for by, name in (("segment", "task"), ("row", "label"))
    ]
    assert hashed(list(map(members, tests))) == "0a13b8361d8ccc4c"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": [500, 100], "stable": True}, "no exact counts"),
        ({"by": "rows"}, '"row" or "segment"'),
        ({"stratify": "pair"}, "one number or text"),
        ({"stratify": "lable"}, "label"),
        ({"stratify": "label", "by": "segment"}, "a.h5.*several values"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(classes, options, message):
    with pytest.raises(H5ConvertError, match=message):
        classes.split(**{"fractions": [0.5, 0.5], "by": "row"} | options)


def numpy_stats(values, axis=None):
    """Of an array with the samples on its first axis."""
    values = np.asarray(values, np.float64)
    over = None if axis is None else tuple(each for each in range(values.ndim) if each != axis + 1)
    functions = {"min": np.nanmin, "max": np.nanmax, "mean": np.nanmean, "std": np.nanstd}
    counts = {"count": (~np.isnan(values)).sum(over), "nan_count": np.isnan(values).sum(over)}
    return counts | {key: function(values, over) for key, function in functions.items()}


def assert_stats(got, expected):
    assert list(got) == list(expected)
    for key in expected:
        np.testing.assert_allclose(got[key], expected[key], rtol=1e-12, atol=1e-12, err_msg=key)


def test_the_statistics_and_lengths_of_a_view_are_numpys(tmp_path, out, tuning):
    rng = np.random.default_rng(0)
    points = [rng.normal(size=(2, size, 3)) for size in rng.integers(1, 6, 12)]
    images = rng.integers(0, 256, (12, 3, 4, 5), np.uint8)
    gaps = np.where(rng.random((12, 4)) < 0.2, np.nan, rng.normal(size=(12, 4)))
    datasets = {}
    for row in range(12):
        datasets |= {f"s{row}/points": points[row], f"s{row}/image": images[row], f"s{row}/gaps": gaps[row]}
    convert(write(tmp_path / "a.h5", datasets), out, root="s*", sample="segment", ragged=True, shard_size=400, jobs=1)
    rows = [9, 2, 3, 3, 11, 0]
    view = ShardDataset(out, fields="gaps").select(rows=rows)

    for axis in (None, 0, 1, 2):
        assert_stats(view.compute_stats("image", axis), numpy_stats(images[rows], axis))
    assert_stats(view.compute_stats("gaps", axis=-1), numpy_stats(gaps[rows], 0))
    joined = np.concatenate([points[row] for row in rows], axis=1)[None]
    for axis in (None, 0, 2):
        assert_stats(view.compute_stats("points", axis), numpy_stats(joined, axis))
    assert view.select(rows=[]).compute_stats("gaps")["count"] == 0
    assert view.lengths("points").tolist() == [points[row].shape[1] for row in rows]
    assert view.lengths("image").tolist() == [3] * 6
    with pytest.raises(H5ConvertError, match=r"\(2, \?, 3\).*fixed"):
        view.compute_stats("points", axis=1)


def test_what_has_no_statistics_or_length_is_refused(classes):
    with pytest.raises(H5ConvertError, match="'word' is text"):
        classes.compute_stats("word")
    with pytest.raises(H5ConvertError, match="no length"):
        classes.lengths("label")


def test_lengths_read_no_values(tmp_path):
    runs = np.array([np.arange(size) for size in (3, 0, 5)], h5py.vlen_dtype("i8"))
    convert(write(tmp_path / "a.h5", {"runs": runs, "text": ["é", "", "abc"]}), tmp_path / "out", jobs=1)
    ds = ShardDataset(tmp_path / "out")
    for shard in (tmp_path / "out").glob("*/values/*.npy"):
        shard.unlink()
    assert (ds.lengths("runs").tolist(), ds.lengths("text").tolist()) == ([3, 0, 5], [2, 0, 3])


def test_statistics_that_counted_values_twice_are_left_out(tmp_path):
    images, out = np.random.default_rng(0).integers(0, 256, (10, 3, 4), np.uint8), tmp_path / "out"
    convert(write(tmp_path / "a.h5", {"x": images, "y": np.arange(10)}), out, stats=["x:0", "y"], jobs=1)
    spoiled = json.loads((out / "manifest.json").read_text())
    del spoiled["id"]
    spoiled["stats"]["x"] |= {"count": [90, 90, 90], "mean": [66.0, 66.0, 66.0]}
    body = json.dumps(spoiled, separators=(",", ":"))
    (out / "manifest.json").write_text(f'{body[:-1]},"id":"{xxhash.xxh3_128_hexdigest(body.encode())}"}}\n')
    ds = ShardDataset(out)
    assert list(ds.stats) == ["y"]
    assert_stats(ds.stats["y"], numpy_stats(np.arange(10)))
    assert_stats(ds.compute_stats("x", 0), numpy_stats(images, 0))


@pytest.mark.parametrize("table", ["segments", "roots/values", "sources/offsets"])
def test_a_flipped_bit_in_a_table_names_its_shard(tmp_path, table):
    write_sessions(tmp_path / "raw", ["a", "b"])
    convert(tmp_path / "raw", tmp_path / "out", **SESSIONS)
    shard = tmp_path / f"out/_segments/{table}/00000000.npy"
    data = bytearray(shard.read_bytes())
    data[-24] ^= 1
    shard.write_bytes(data)
    with pytest.raises(H5ConvertError, match=f"{table}/00000000.npy"):
        repr(ShardDataset(tmp_path / "out").segments[-1])
