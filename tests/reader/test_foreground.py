"""shuffle=Foreground: which patches it draws, and the voxels that it keeps."""

import numpy as np
import pytest
from observing import watch_reads
from support import write

from h5convert import Foreground, H5ConvertError, Patches, ShardDataset, ShardLoader, ShardSampler, Windows, convert

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")
STORED = {"npy": {}, "tiles": {"format": "zarr", "chunk_shape": {"label": (4, 4, 4)}}, "linked": {"link": True}}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def dataset(folder, labels, **options):
    for number, label in enumerate(labels):
        write(folder / f"raw/{number}.h5", {"label": label})
    convert(folder / "raw", folder / "out", sample="segment", ragged=True, **options)
    return ShardDataset(folder / "out", ["label", "_index"])


def scans(rng, shapes):
    """Each has a rare class and a common one, but the last has nothing."""
    labels = [np.zeros(shape, "u1") for shape in shapes]
    for label in labels[:-1]:
        label.flat[rng.choice(label.size, 6, replace=False)] = [1, 1, 1, 1, 1, 7]
    return labels


def draws(patches, order, count, **options):
    return np.array(list(ShardSampler(patches, order, epoch_size=count, **options)))


@pytest.mark.parametrize("stored", STORED)
def test_the_draws_have_the_distribution_that_numpy_gives(tmp_path, stored, tuning):
    labels = scans(np.random.default_rng(len(stored)), [(6, 7, 8), (3, 9, 6), (7, 6, 6)])
    box = np.array([4, 3, 5])
    patches = Patches(dataset(tmp_path, labels, **STORED[stored]), box, pad="zero")
    chances = []
    for label in labels:
        room = np.maximum(label.shape - box, 0)
        classes = np.unique(label)[1:]
        chance = np.full(room + 1, (0.6 if len(classes) else 1) / np.prod(room + 1))
        for each in classes:
            found = np.argwhere(label == each)
            np.add.at(chance, tuple((found - box // 2).clip(0, room).T), 0.4 / len(classes) / len(found))
        chances.append(chance.ravel() / len(labels))
    expected = np.concatenate(chances) * 60_000

    counts = np.bincount(draws(patches, Foreground("label", 0.4), 60_000), minlength=len(patches))

    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_patch_holds_its_voxel_at_any_stride(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ds = dataset(tmp_path, scans(rng, [(2, 31, 40), (2, 5, 33), (2, 9, 9)])).select(rows=[1, 0])
    box = rng.integers(1, 8, 2)
    patches = Patches(ds, box, stride=rng.integers(1, box + 1), cover=True, pad="edge")

    batch = (patches + patches).take(draws(patches + patches, Foreground("label", 1), 300))

    assert batch["label"].any(axis=(1, 2, 3)).all()
    assert set(zip(batch["_dataset"], batch["_index"], strict=True)) == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_windows_of_png_masks(tmp_path):
    masks = np.zeros((6, 20, 20), "u1")
    masks[:, 15, 3] = 9
    convert(write(tmp_path / "a.h5", {"label": masks}), tmp_path / "out", codec={"label": "png"})

    for box in [(4, 4), (2, 4, 4)]:
        patches = Patches(Windows(ShardDataset(tmp_path / "out"), 3), box)
        assert (patches.take(draws(patches, Foreground("label", 1), 20))["label"][:, :, 2, 2] == 9).all()


def test_ranks_and_a_resume(tmp_path):
    patches = Patches(dataset(tmp_path, scans(np.random.default_rng(0), [(9, 9)] * 3)), (3, 3))
    order = Foreground("label")

    def loader(shuffle=order):
        return ShardLoader(patches, 4, shuffle=shuffle, epoch_size=40, output="numpy")

    by_rank = [draws(patches, order, 40, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(np.concatenate(by_rank)) == sorted(draws(patches, order, 40))
    first, resumed = loader(), loader()
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(state := first.state_dict())
    np.testing.assert_equal(list(resumed), list(batches))
    with pytest.raises(H5ConvertError, match="shuffle"):
        loader(Foreground("label", 0.5)).load_state_dict(state)


def test_the_order_never_changes(tmp_path, tuning):
    label = (np.arange(120 * 130).reshape(120, 130) % 3).astype("u1")
    patches = Patches(dataset(tmp_path, [label]), (8, 8))

    assert draws(patches, Foreground("label", 0.5), 6).tolist() == [2932, 12157, 12635, 3266, 12942, 10927]


def test_the_voxels_are_found_once_for_each_content(tmp_path, cache, monkeypatch, limits):
    reads, searches = watch_reads(monkeypatch, limits), []
    label = np.zeros((9, 9), "u1")
    label[2, 2] = 1

    def corners(ds, side):
        patches = Patches(ds, (side, side))
        reads.clear()
        drawn = draws(patches, Foreground("label", 1), 9)
        if any(path.is_relative_to(tmp_path / "out/label") for path, _ in reads):
            searches.append(side)
        return np.unique(patches.take(drawn)["_corner"]).tolist()

    ds = dataset(tmp_path, [label])
    assert (corners(ds, 1), corners(ds, 3), len(searches)) == ([2], [1], 1)
    (file,) = cache.rglob("*.npz")
    file.write_bytes(file.read_bytes()[:-99])
    assert (corners(ds, 1), corners(ds, 1), len(searches)) == ([2], [2], 2)
    assert corners(dataset(tmp_path, [label[::-1, ::-1]]), 1) == [6]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # which is no folder
    assert corners(ShardDataset(tmp_path / "out"), 1) == [6]


def test_few_voxels_are_kept_of_many_and_they_lie_all_over(tmp_path, limits):
    limits(kept_voxels=2000)
    label = np.ones((256, 256), "u1")
    label[7, 7] = 2

    drawn = np.unique(draws(Patches(dataset(tmp_path, [label] * 2), (1, 1)), Foreground("label", 1), 40_000))

    samples, places = np.divmod(drawn, label.size)
    assert np.bincount(2 * samples + label.flat[places] - 1).tolist() == [500, 1, 500, 1]
    assert np.histogram2d(*np.divmod(places, 256), bins=4)[0].min() > 35


@pytest.mark.parametrize(
    ("label", "use", "message"),
    [
        (np.zeros((4, 4)), lambda ds: ShardSampler(Patches(ds, (2, 2)), Foreground("label")), "0 everywhere"),
        (np.eye(4) / 2, lambda ds: ShardSampler(Patches(ds, (2, 2)), Foreground("label")), "has 0.5 in sample 0"),
        (np.eye(4), lambda ds: ShardSampler(Patches(ds, (2, 2)), Foreground("lable")), "Did you mean 'label'"),
        (np.eye(4), lambda ds: ShardSampler(ds, Foreground("label")), "an order for Patches"),
        (np.eye(4), lambda ds: Foreground("label", 33), "from 0 to 1"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, label, use, message):
    with pytest.raises(H5ConvertError, match=message):
        use(dataset(tmp_path, [label]))
