"""Concat, against its parts."""

import pickle

import h5py
import numpy as np
import pytest
from observing import assert_goes_by_segment, identity, order
from support import write
from torch.utils.data import ConcatDataset, DataLoader, Subset

from h5convert import Concat, H5ConvertError, H5ConvertWarning, Patches, ShardDataset, Windows, convert, pad_collate


def values(first, count, dtype):
    rows = range(first, first + count)
    runs = np.array([np.arange(row % 3, dtype=dtype) + row for row in rows], h5py.vlen_dtype(dtype))
    return {"x": np.array([[row, -row] for row in rows], dtype), "text": [f"t{row}" for row in rows], "runs": runs}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Nine samples of int16 as npy, and six of int32 as Zarr."""
    folder = tmp_path_factory.mktemp("concat")
    convert(write(folder / "a.h5", values(0, 9, "i2")), folder / "a", shard_size=16, jobs=1)
    convert(write(folder / "b.h5", values(70_000, 6, "i4")), folder / "b.zarr", jobs=1)
    return folder / "a", folder / "b.zarr"


def converted(folder, name, datasets, **options):
    convert(write(folder / f"{name}.h5", datasets), folder / name, jobs=1, **options)
    return ShardDataset(folder / name)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else np.asarray(value).tolist()


def stacked(samples):
    if isinstance(samples[0], dict):
        return {name: stacked([sample[name] for sample in samples]) for name in samples[0]}
    return samples


PARTS = {
    "datasets": lambda a, b: [ShardDataset(a), ShardDataset(b, fields=["text", "x", "runs"])],
    "views": lambda a, b: [ShardDataset(b).select([4, 1]), ShardDataset(a).select([]), *ShardDataset(a).split([4, 5])],
    "windows": lambda a, b: [Windows(ShardDataset(path), 3, pad="zero") for path in (a, b)],
    "transforms": lambda a, b: [ShardDataset(a, transform=lambda each: each | {"x": each["x"] * 2}), ShardDataset(b)],
    "nested": lambda a, b: [ShardDataset(a) + ShardDataset(b), ShardDataset(a)],
}


@pytest.mark.parametrize("kind", PARTS)
def test_batches_are_the_samples_of_the_parts(pair, tuning, kind):
    parts = PARTS[kind](*pair)
    expected = [plain(sample) | {"_dataset": number} for number, part in enumerate(parts) for sample in part]
    both = Concat(parts)
    assert [plain(sample) for sample in both] == expected
    assert both.column("_dataset").tolist() == [sample["_dataset"] for sample in expected]
    orders = [np.random.default_rng(0).integers(len(both), size=40).tolist(), [0], [-1, -2]]
    for picked, batch in zip(orders, DataLoader(both, batch_sampler=orders), strict=True):
        assert plain(batch) == stacked([expected[at] for at in picked])


def test_narrow_types_are_widened_in_every_batch(pair):
    both = ShardDataset(pair[0]) + ShardDataset(pair[1])
    assert both.fields["x"] == ("i4", (2,))
    assert (both[0]["x"].dtype, both[1]["runs"].dtype, both.take([])["x"].shape) == ("i4", "i4", (0, 2))
    (batch,) = DataLoader(both, batch_sampler=[[2, 10, 0]], collate_fn=pad_collate, num_workers=1)
    assert batch["runs"].tolist() == [[2, 3], [70_001, 70_002], [0, 0]]


def test_whole_fields_and_runs(pair):
    a, b = (ShardDataset(path, fields="x") for path in pair)
    three = a + b + a.select(rows=[5])
    rows = [*range(9), *range(70_000, 70_006), 5]
    assert three.column("_dataset").tolist() == [0] * 9 + [1] * 6 + [2]
    assert three.column("text") == [f"t{row}" for row in rows]
    assert three.lengths("runs").tolist() == [row % 3 for row in rows]
    assert three.compute_stats("x", axis=0)["mean"] == pytest.approx([np.mean(rows), -np.mean(rows)])
    assert_goes_by_segment(three, three.column("_dataset"))
    assert identity(a + b) == identity(pickle.loads(pickle.dumps(a + b))) != identity(b + a)


def test_the_orders_by_segment_and_by_run_never_change(tmp_path):
    a, b = (converted(tmp_path, str(rows), {"x": np.zeros((rows, 1 << 15), "u1")}) for rows in (17, 6))  # runs of 8
    three = a + b + a.select(rows=[5])
    by_segment = [18, 19, 22, 17, 21, 20, 12, 11, 10, 13, 14, 8, 9, 16, 7, 5, 3, 2, 0, 4, 1, 15, 6, 23]
    by_run = [9, 21, 22, 8, 17, 11, 23, 12, 16, 20, 15, 13, 19, 14, 10, 18, 2, 3, 1, 6, 4, 7, 5, 0]
    assert (order(three, "segment"), order(three, "stream")) == (by_segment, by_run)


def test_tuples_and_unlabelled_samples_are_those_of_torch(pair):
    for options in ({"as_tuple": True}, {}):
        parts = [ShardDataset(path, **options) for path in pair]
        both = Concat(parts) if options else Concat(parts, label=None)
        ours, theirs = (next(iter(DataLoader(each, batch_size=15))) for each in (both, ConcatDataset(parts)))
        assert plain(ours) == plain(theirs)


def test_a_field_of_one_length_joins_a_ragged_one(pair, tmp_path):
    fixed = converted(tmp_path, "fixed", {"runs": np.array([[7, 8, 9]], "i2")})
    both = fixed + ShardDataset(pair[0], fields="runs")
    assert both.fields["runs"].shape == (None,)
    assert plain(both.take([3, 0])["runs"]) == [[2, 3], [7, 8, 9]]


def test_transforms_may_make_unlike_datasets_alike(pair, tmp_path):
    other = converted(tmp_path, "other", {"picture": np.arange(6).reshape(2, 3)})
    other.transform = lambda sample: {"x": sample["picture"][:2]}
    both = Concat([ShardDataset(pair[0], fields="x"), other], transform=lambda each: each["x"] + each["_dataset"])
    assert plain(next(iter(DataLoader(both, batch_sampler=[[10, 1]])))) == [[4, 5], [1, -1]]
    with pytest.raises(H5ConvertError, match="only after their transforms"):
        both.take([0])


def test_transformed_rows_are_never_cast_back_to_their_stored_type(pair):
    halved = Windows(ShardDataset(pair[0], "x", lambda row: {"x": row["x"] / 2}), 2)
    both = halved + halved
    assert plain(next(iter(DataLoader(both, batch_sampler=[[0, 8]])))["x"]) == [[[0, 0], [0.5, -0.5]]] * 2
    np.testing.assert_array_equal(both.take([0, 8])["x"], np.array([[[0, 0], [1, -1]]] * 2, "i2"), strict=True)


@pytest.mark.filterwarnings("ignore:.*each patch decodes")
def test_patches_join(pair):
    both = Patches(ShardDataset(pair[0], "x"), 1) + Patches(ShardDataset(pair[1], "x"), 1)
    assert plain(both.take([19, 2])) == {"x": [[-70_000], [1]], "_corner": [[1], [0]], "_dataset": [1, 0]}


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"x": np.zeros((2, 3), "i2")}, r"'x' is int16 \(2\) in .*a, int16 \(3\) in .*other"),
        ({"x": np.zeros((2, 2), "f4")}, "float32"),
        ({"x": np.zeros((2, 2), "u8")}, "uint64"),
        ({"x": np.zeros((2, 2), "i2"), "y": [1, 2]}, "dataset 1 .* has the field 'y'"),
        ({"x": np.zeros((2, 2), "i2"), "_dataset": [1, 2]}, "another `label`"),
    ],
)
def test_fields_that_do_not_fit_are_refused(pair, tmp_path, theirs, message):
    with pytest.raises(H5ConvertError, match=message):
        ShardDataset(pair[0], fields="x") + converted(tmp_path, "other", theirs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: Concat([]), "at least one"),
        (lambda a: Concat(ShardDataset(a)), "a list"),
        (lambda a: Concat([Subset(ShardDataset(a), [0])]), "select"),
        (lambda a: ShardDataset(a) + ShardDataset(a, as_tuple=True), "dicts of.*tuples of"),
        (lambda a: Windows(ShardDataset(a), 2) + Windows(ShardDataset(a), 2, pad="edge"), "_mask"),
        (lambda a: (ShardDataset(a) + ShardDataset(a)).column("txet"), "text"),
    ],
)
def test_mistakes_are_named(pair, make, message):
    with pytest.raises(H5ConvertError, match=message):
        make(pair[0])


def labelled(folder, name, *classes):
    """A sample of each class, numbered in this order."""
    enum = h5py.enum_dtype({label: number for number, label in enumerate(classes)}, "i1")
    return converted(folder, name, {"x": np.ones(len(classes)), "label": np.arange(len(classes)).astype(enum)})


def test_enums_are_joined_only_if_they_number_alike(tmp_path):
    pets = labelled(tmp_path, "pets", "cat", "dog")
    more = labelled(tmp_path, "more", "cat", "dog", "eel")
    assert (pets + more).enums == {"label": {"cat": 0, "dog": 1, "eel": 2}}
    with pytest.raises(H5ConvertError, match=r"'dog' is 1 in .*pets and 0 in .*swapped|0 is 'cat' in .*pets"):
        pets + labelled(tmp_path, "swapped", "dog", "cat")
    cars = labelled(tmp_path, "cars", "bus", "van")
    with pytest.raises(H5ConvertError, match=r"0 is 'cat' in .*pets and 'bus' in .*cars.*accept=\['label'\]"):
        pets + cars
    assert Concat([pets, cars], accept=["label"]).enums == {}
    with pytest.warns(H5ConvertWarning, match="names only in .*pets"):
        pets + converted(tmp_path, "bare", {"x": np.ones(2), "label": np.array([0, 1], "i1")})


def flipped(sample):
    return sample | {"label": 1 - sample["label"]}


@pytest.mark.filterwarnings("error::h5convert.H5ConvertWarning")
def test_enums_that_a_transform_renumbers_are_joined(tmp_path):
    pets, swapped = labelled(tmp_path, "pets", "cat", "dog"), labelled(tmp_path, "swapped", "dog", "cat")
    swapped.transform = flipped
    both = pets + swapped
    assert ([sample["label"] for sample in both], both.enums) == ([0, 1, 1, 0], {})


NO_RENUMBERING = {
    "another field": lambda sample: sample | {"x": sample["x"] * 2},
    "a cast": lambda sample: sample | {"label": np.int64(sample["label"])},
    "a tuple": lambda sample: (sample["x"], sample["label"]),
    "another name": lambda sample: {"x": sample["x"], "labels": sample["label"]},
    "one-hot": lambda sample: sample | {"label": np.eye(2)[sample["label"]]},
}


@pytest.mark.parametrize("transform", NO_RENUMBERING.values(), ids=NO_RENUMBERING)
def test_a_transform_that_both_datasets_share_does_not_excuse_other_numberings(tmp_path, transform):
    pets, swapped = labelled(tmp_path, "pets", "cat", "dog"), labelled(tmp_path, "swapped", "dog", "cat")
    pets.transform = swapped.transform = transform
    with pytest.raises(H5ConvertError, match="accept"):
        pets + swapped


def test_renumbering_one_dataset_does_not_excuse_another(tmp_path):
    pets = labelled(tmp_path, "pets", "cat", "dog")
    mended, forgotten = (labelled(tmp_path, name, "dog", "cat") for name in ("mended", "forgotten"))
    mended.transform = flipped
    with pytest.raises(H5ConvertError, match="accept"):
        Concat([pets, mended, forgotten])


def test_other_units_and_other_class_names_are_refused_unless_accepted(tmp_path):
    def measured(name, units, classes):
        with h5py.File(write(tmp_path / f"{name}.h5", {"t": np.zeros((5, 9)), "classes": classes}), "a") as file:
            file["t"].attrs["units"] = units
        convert(tmp_path / f"{name}.h5", tmp_path / name, jobs=1)
        return ShardDataset(tmp_path / name)

    parts = [measured("a", "K", ["cat", "dog"]), measured("b", "degC", ["dog", "cat"])]
    with pytest.raises(H5ConvertError, match=r"""units "K".*units "degC".*accept=\['t'\]"""):
        Concat(parts, accept="classes")
    with pytest.raises(H5ConvertError, match=r"'classes'.*differs.*accept=\['classes'\]"):
        parts[0] + measured("c", "K", ["dog", "cat"])
    assert len(Concat(parts, accept=["t", "classes"])) == 10
