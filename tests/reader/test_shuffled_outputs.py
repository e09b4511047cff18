"""Reading an output that was written with --shuffle, against the same one without."""

import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, ShardLoader, Windows, convert

FIELDS = ["y", "goal", "gain", "_segment", "_row", "_file", "_source_index"]


@pytest.fixture(scope="module", params=["npy", "zarr"])
def outputs(request, tmp_path_factory):
    """Three files of two roots, each with three episodes. `goal` is per episode, and `gain` per root."""
    folder = tmp_path_factory.mktemp("shuffled")
    for number in range(3):
        datasets = {}
        for group in range(2):
            root = 2 * number + group
            datasets[f"g{group}/y"] = np.arange(20) + 20 * root
            datasets[f"g{group}/at"] = [0, 4, 13, 20]
            datasets[f"g{group}/goal"] = np.arange(3) + 3 * root + 100
            datasets[f"g{group}/gain"] = root / 2
        write(folder / f"raw/{number}.h5", datasets)
    options = {"root": "g*", "fields": FIELDS[:3], "segments": "offsets:at", "format": request.param, "jobs": 1}
    convert(folder / "raw", folder / "plain", **options)
    convert(folder / "raw", folder / "shuffled", shuffle=True, seed=1, shard_size=256, **options)
    return ShardDataset(folder / "plain", FIELDS), ShardDataset(folder / "shuffled", FIELDS)


def members(view):
    return sorted(view.column("y").tolist())


def test_each_sample_keeps_its_origin(outputs, tuning):
    plain, shuffled = outputs
    order = shuffled.column("y")
    assert order.tolist() != members(shuffled) == list(range(120))
    assert shuffled.column("_index").tolist() == list(range(120))
    assert shuffled[7] == plain[order[7]]
    np.testing.assert_equal(shuffled.take(slice(None)), plain.take(order))
    assert shuffled.compute_stats("goal") == pytest.approx(plain.compute_stats("goal"))


@pytest.mark.parametrize(
    "views",
    [
        lambda ds: [ds.select(file="1.h5"), ds.select(file="[02].h5").select(path="g1")],
        lambda ds: ds.split([0.7, 0.3], seed=3, by="segment", stable=False),
        lambda ds: ds.split([0.5, 0.5], by="segment", stratify="_file"),
        lambda ds: ds.split([0.5, 0.5], by="segment", stable=False, stratify="_file"),
        lambda ds: ds.split([0.7, 0.3], by="row"),
        lambda ds: ds.split([0.7, 0.3], by="row", stratify="_file"),
        lambda ds: ds.select(path="g0").split([0.7, 0.3], by="segment"),
    ],
)
def test_selections_and_splits_have_the_same_samples(outputs, tuning, views):
    plain, shuffled = ([members(view) for view in views(ds)] for ds in outputs)
    assert all(plain)
    assert shuffled == plain


def test_views_keep_the_stored_order(outputs):
    shuffled = outputs[1]
    first_half = shuffled.column("y")[:60]
    view = shuffled.select(rows=slice(60), file="0.h5")
    assert view.column("y").tolist() == first_half[first_half < 40].tolist()
    train, test = shuffled.split([0.9, 0.1], by="row")
    assert sorted(members(train) + members(test)) == list(range(120))


def test_the_segment_order_still_takes_one_segment_at_a_time(outputs):
    (batch,) = ShardLoader(outputs[1], 120, shuffle="segment", output="numpy")
    assert np.count_nonzero(np.diff(batch["_segment"])) == 17


def test_what_needs_consecutive_rows_is_refused(outputs):
    shuffled = outputs[1]
    assert repr(shuffled.segments[4]) == "Segment(file='0.h5', path='/g1')"
    with pytest.raises(H5ConvertError, match="shuffled output"):
        _ = shuffled.segments[0].start
    with pytest.raises(H5ConvertError, match="without --shuffle"):
        Windows(shuffled, 2, cross_segments=True)
