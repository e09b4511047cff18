"""Orders that go by a field of the samples from which patches are cut."""

import tracemalloc

import h5py
import numpy as np
import pytest

from h5convert import (
    Balanced,
    Concat,
    H5ConvertError,
    Patches,
    ShardDataset,
    ShardLoader,
    ShardSampler,
    Weighted,
    convert,
)

LABELS = np.array([2, 0, 0, 1, 0, 2])
LENGTHS = np.array([9, 5, 30, 12, 2, 7])  # one is too short for a box of 4


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    with h5py.File(folder / "in.h5", "w") as file:
        file["image"] = np.zeros((6, 1000, 1000), np.uint8)
        file["label"] = LABELS
        file["name"] = [f"kind {label}" for label in LABELS]
        signals = file.create_dataset("signal", (6,), h5py.vlen_dtype(np.int16))
        for row, length in enumerate(LENGTHS):
            signals[row] = np.arange(length)
    convert(folder / "in.h5", folder / "out", jobs=1)
    return folder / "out"


@pytest.fixture(scope="module")
def uneven(out):
    with pytest.warns(UserWarning, match="no patch"):
        return Patches(ShardDataset(out, fields=["signal", "label", "name"]), (4,))


@pytest.mark.parametrize("field", ["label", "name"])
def test_balanced_by_a_field_is_the_order_of_its_value_for_each_patch(out, uneven, field):
    labels = np.repeat(LABELS, np.maximum(LENGTHS - 3, 0))
    whole = ShardDataset(out, fields=["signal", "label", "name"], transform=dict)
    for data, values in ((uneven, labels), (uneven + whole + uneven, np.concatenate([labels, LABELS, labels]))):
        assert list(ShardSampler(data, Balanced(field))) == list(ShardSampler(data, Balanced(values)))


def test_each_patch_is_drawn_by_the_weight_of_its_sample(uneven):
    weights = np.repeat(LABELS, np.maximum(LENGTHS - 3, 0))
    drawn = np.bincount(list(ShardSampler(uneven, Weighted("label"), epoch_size=20_000)), minlength=len(weights))
    np.testing.assert_allclose(drawn, 20_000 * weights / weights.sum(), rtol=0.15)


@pytest.mark.parametrize("order", [Balanced, Weighted])
def test_an_order_of_patches_takes_no_memory_for_each(out, order):
    patches = Patches(ShardDataset(out, fields=["image", "label"]), (8, 8))
    tracemalloc.start()
    try:
        batch = next(iter(ShardLoader(patches + patches, 64, order("label"), epoch_size=64, output="numpy")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(patches)
    assert set(batch["label"].tolist()) == ({0, 1, 2} if order is Balanced else {1, 2})


def test_parts_are_balanced_under_any_label(uneven):
    both = Concat([uneven, Concat([uneven, uneven], label=None)], label="origin")
    origins = np.repeat([0, 1], [len(uneven), 2 * len(uneven)])
    assert list(ShardSampler(both, Balanced("origin"))) == list(ShardSampler(both, Balanced(origins)))


def test_an_unknown_field_is_refused(uneven):
    with pytest.raises(H5ConvertError, match="Did you mean 'label'"):
        ShardSampler(uneven, Balanced("lable"))
