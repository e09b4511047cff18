"""Windows, against a plain loop."""

import h5py
import numpy as np
import pytest
from observing import assert_goes_by_segment, identity, order, watch_reads
from support import write
from torch.utils.data import DataLoader, Subset

from h5convert import H5ConvertError, ShardDataset, Windows, convert, pad_collate

OFFSETS = [0, 9, 10, 10, 14, 30, 32]
ROWS = np.arange(32)
EPISODE = np.repeat(np.arange(6), np.diff(OFFSETS))
VALUES = {
    "x": [[row + 1, -row] for row in ROWS],
    "text": [f"row {row}" for row in ROWS],
    "runs": [[row] * (row % 3) for row in ROWS],
    "goal": list(EPISODE + 50),
}
ZERO = {"x": [0, 0], "text": "", "runs": [], "goal": 0}


@pytest.fixture(scope="module", params=["npy", "zarr"])
def shards(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    datasets = {
        "x": VALUES["x"],
        "text": np.array(VALUES["text"], h5py.string_dtype()),
        "runs": np.array([np.array(run, "i4") for run in VALUES["runs"]], h5py.vlen_dtype("i4")),
        "goal": np.arange(6) + 50,
        "at": OFFSETS,
    }
    options = {"fields": list(VALUES), "segments": "offsets:at", "shard_size": 112, "chunk_size": 32}
    convert([write(folder / "a.h5", datasets)], folder / "out", format=request.param, **options)
    return folder / "out"


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else np.asarray(value).tolist()


def stacked(samples):
    if isinstance(samples[0], dict):
        return {name: stacked([sample[name] for sample in samples]) for name in samples[0]}
    return samples


def by_loop(kept, offsets, stride, pad):
    for episode in dict.fromkeys(EPISODE[kept]):
        rows = [row for row in kept if EPISODE[row] == episode]
        inside = range(len(rows))
        anchors = [at for at in inside if pad or all(at + step in inside for each in offsets.values() for step in each)]
        for anchor in anchors[::stride]:
            window, masks = {}, {}
            for name, steps in offsets.items():
                masks[name] = [anchor + step in inside for step in steps]
                window[name] = [
                    VALUES[name][rows[np.clip(anchor + step, 0, len(rows) - 1)]]
                    if real or pad == "edge"
                    else ZERO[name]
                    for step, real in zip(steps, masks[name], strict=True)
                ]
            yield window | {"_mask": masks} if pad else window


@pytest.mark.parametrize("pad", [None, "edge", "zero"])
@pytest.mark.parametrize("transform", [None, dict])
def test_windows_agree_with_a_plain_loop(shards, pad, transform):
    ds, rng = ShardDataset(shards, transform=transform), np.random.default_rng(0)
    for seed in range(16):
        part = slice(rng.integers(12), rng.integers(12, 33))
        view = [ds, ds.select(rows=part), ds.select(rows=ROWS[part]), ds.split([3, 2], seed, "segment")[0]][seed % 4]
        names = rng.choice(list(VALUES), rng.integers(1, 4), replace=False).tolist()
        offsets = {name: rng.integers(-3, 5, rng.integers(1, 4)).tolist() for name in names}
        stride = int(rng.integers(1, 4))
        windows = Windows(view, offsets, stride, pad)
        expected = list(by_loop(view.column("_index"), offsets, stride, pad))
        assert [plain(window) for window in windows] == expected, (seed, offsets, stride)
        if picked := rng.permutation(len(expected)).tolist():
            (batch,) = DataLoader(windows, batch_sampler=[picked])
            assert plain(batch) == plain(windows.take(picked)) == stacked([expected[at] for at in picked])


def test_a_length_means_every_field(shards):
    windows = Windows(ShardDataset(shards), 9, stride=4)
    assert [plain(window) for window in windows] == list(by_loop(ROWS, dict.fromkeys(VALUES, range(9)), 4, None))
    assert len(Windows(ShardDataset(shards), 17)) == 0


def test_only_the_rows_asked_for_are_read_and_in_one_pass(tmp_path, monkeypatch, limits):
    convert(write(tmp_path / "a.h5", {"x": ROWS, "other": -ROWS}), tmp_path / "out")
    reads = watch_reads(monkeypatch, limits)
    windows = Windows(ShardDataset(tmp_path / "out"), {"x": [0, 8]})
    windows[0]  # opens the shard
    reads.clear()
    (batch,) = DataLoader(windows, batch_sampler=[[2, 0, 1]])
    assert batch["x"].tolist() == [[2, 10], [0, 8], [1, 9]]
    assert [(path.parent.name, size) for path, size in reads] == [("x", 3 * ROWS.itemsize)] * 2


def test_the_transform_of_the_dataset_sees_rows_and_that_of_windows_sees_windows(shards):
    ds = ShardDataset(shards, fields=["x"], transform=lambda row: {"x": row["x"].sum(), "first": row["x"][0]})
    assert plain(Windows(ds, 3)[1]) == {"x": [1, 1, 1], "first": [2, 3, 4]}
    assert plain(Windows(ds, 3, transform=lambda window: window["first"].sum())[1]) == 9


def test_tuples_and_padding_through_workers(shards):
    windows = Windows(ShardDataset(shards, fields=["goal", "runs"], as_tuple=True), 2, pad="zero")
    loader = DataLoader(windows, batch_sampler=[[1, 8]], num_workers=1, collate_fn=pad_collate)
    ((goal, runs, masks, shapes),) = loader
    assert plain([goal, runs]) == [[[50, 50], [50, 0]], [[[1, 0], [2, 2]], [[8, 8], [0, 0]]]]
    assert plain(masks["runs"]) == [[True, True], [True, False]]
    assert plain(shapes) == {1: [[[1], [2]], [[2], [0]]]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ds: Windows(ds.split([0.5, 0.5])[0], 2), 'by="segment"'),
        (lambda ds: Windows(ds.select(rows=[2, 1, 0]), 2), 'by="segment"'),
        (lambda ds: Windows(ds.select(rows=slice(0, 8, 2)), 2), 'by="segment"'),
        (lambda ds: Windows(Subset(ds, [0, 1]), 2), 'by="segment"'),
        (lambda ds: Windows(ds, 0), "at least one row"),
        (lambda ds: Windows(ds, {}), "at least one field"),
        (lambda ds: Windows(ds, {"gaol": [0]}), "goal"),
        (lambda ds: Windows(ds, 2, stride=0), "stride"),
        (lambda ds: Windows(ds, 2, pad="wrap"), "edge"),
    ],
)
def test_refusals(shards, make, message):
    with pytest.raises(H5ConvertError, match=message):
        make(ShardDataset(shards))


@pytest.mark.parametrize("pad", [None, "edge"])
def test_windows_cross_segments_but_not_the_gaps_of_a_view(shards, pad):
    ds = ShardDataset(shards, fields=["_index", "goal"])
    for kept in ([ROWS], [ROWS[3:10], ROWS[14:]]):
        windows = Windows(ds.select(rows=np.concatenate(kept)), [-1, 0, 2], stride=2, pad=pad, cross_segments=True)
        anchors = [(run, at) for run in kept for at in (run[::2] if pad else run[1:-2:2])]
        expected = np.array([np.clip([at - 1, at, at + 2], run[0], run[-1]) for run, at in anchors])
        assert plain(windows.column("_index")) == plain(expected)
        assert plain(windows.take(slice(None))["goal"]) == plain(EPISODE[expected] + 50)
        assert_goes_by_segment(windows, EPISODE[expected[:, 1]])
    assert identity(Windows(ds, 2, cross_segments=True)) != identity(Windows(ds, 2))


@pytest.mark.parametrize("pad", [None, "edge"])
def test_windows_stream_as_their_anchors_do(tmp_path, pad):
    source = write(tmp_path / "a.h5", {"x": np.zeros((32, 1 << 16), "u1"), "at": OFFSETS})  # 4 rows make a run
    convert(source, tmp_path / "out", fields="x", segments="offsets:at")
    ds = ShardDataset(tmp_path / "out", "_index")
    for view in (ds, ds.select(rows=np.r_[3:10, 14:32])):
        windows = Windows(view, [-1, 0, 2], stride=2, pad=pad, cross_segments=True)
        anchors = ds.select(rows=windows.column("_index")[:, 1])
        assert order(windows, "stream") == order(anchors, "stream") != order(range(len(anchors)), "stream")


def test_windows_have_fields_lengths_and_statistics(shards):
    windows = Windows(ShardDataset(shards), {"runs": 2, "x": [0, 1, 2]})
    batch = windows.take(slice(None))
    assert {name: field.shape for name, field in windows.fields.items()} == {"runs": (2, None), "x": (3, 2)}
    assert plain(windows.lengths("runs")) == [max(map(len, runs)) for runs in batch["runs"]]
    assert windows.compute_stats("x", axis=1)["std"] == pytest.approx(batch["x"].std(axis=(0, 1)))
    assert windows.compute_stats("runs")["count"] == sum(len(run) for runs in batch["runs"] for run in runs)
