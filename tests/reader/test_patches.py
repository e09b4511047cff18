"""Patches are the slices that numpy gives, and nothing else is read for them."""

import itertools
import pickle

import numpy as np
import pytest
from observing import assert_goes_by_segment, identity, watch_reads
from support import write
from torch.utils.data import DataLoader

from h5convert import H5ConvertError, H5ConvertWarning, Patches, ShardDataset, ShardLoader, Windows, convert

FORMATS = {"npy": ("out", None), "zarr": ("out.zarr", "none"), "zstd": ("out.zarr", "zstd")}
ignore_cost = pytest.mark.filterwarnings("ignore:.*chunks of whole samples")


def build(folder, extents, kind="npy", rows=3):
    """A file for each of these extents. Gives the dataset, and its samples as numpy has them."""
    rng, samples = np.random.default_rng(0), []
    for number, extent in enumerate(extents):
        datasets = {
            "raw": rng.random((rows, 2, *extent), "f4"),
            "label": rng.integers(9, size=(rows, *extent), dtype="u1"),
            "pose": rng.random((rows, 7)),
            "name": [f"{number} {row}" for row in range(rows)],
        }
        write(folder / f"raw/{number}.h5", datasets)
        samples += [{name: values[row] for name, values in datasets.items()} for row in range(rows)]
    name, codec = FORMATS[kind]
    options = {"fields": list(datasets), "ragged": len(set(extents)) > 1, "shard_size": 2000, "chunk_size": 100}
    convert(folder / "raw", folder / name, codec=codec, jobs=1, **options)
    return ShardDataset(folder / name), samples


def by_numpy(samples, box, stride, cut):
    """Every patch of every sample."""
    patches = []
    for sample in samples:
        extent = np.shape(sample[cut[0]])[-len(box) :]
        for corner in itertools.product(*map(range, [0] * len(box), np.subtract(extent, box) + 1, stride)):
            window = (..., *map(slice, corner, np.add(corner, box)))
            patches.append(sample | {name: sample[name][window] for name in cut} | {"_corner": np.array(corner)})
    return patches


def assert_patches(patches, expected, rng):
    assert len(patches) == len(expected) > 0
    at = rng.permutation(len(expected))[:40]
    batch = patches.take(at)
    for name in expected[0].keys() - {"_mask"}:
        np.testing.assert_equal(list(batch[name]), [expected[position][name] for position in at])
    np.testing.assert_equal(dict(patches[-1]), expected[-1])
    assert len(patches.take([])["_corner"]) == 0


@ignore_cost
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("extents", [[(4, 5, 6)] * 2, [(4, 5, 6), (3, 7, 4)]], ids=["dense", "ragged"])
def test_every_patch_is_the_slice_of_numpy(tmp_path, kind, extents, tuning):
    ds, samples = build(tmp_path, extents, kind)
    rng = np.random.default_rng(1)
    for rank in (1, 2, 2, 3, 3, 3):
        box, stride = rng.integers(1, 4, (2, rank)).tolist()
        rows = rng.permutation(len(ds))[:4]
        cut = ["raw", "label"] if rng.random() < 0.7 else ["label"]
        patches = Patches(ds.select(rows=rows), box, cut, stride)
        assert_patches(patches, by_numpy([samples[row] for row in rows], box, stride, cut), rng)


@pytest.mark.parametrize("pad", [None, "edge", "zero"])
@pytest.mark.parametrize("extents", [[(5, 6)] * 2, [(5, 6), (4, 7)]], ids=["dense", "ragged"])
def test_patches_of_windows_cut_each_row_and_may_cut_the_window_too(tmp_path, extents, pad, tuning):
    ds, samples = build(tmp_path, extents, rows=4)
    names = ["label", "pose"]
    windows = []
    for first, anchor in itertools.product((0, 4), range(4) if pad else (1, 2)):
        wanted = anchor + np.arange(-1, 2)
        real = (wanted >= 0) & (wanted < 4)
        window = {name: np.stack([samples[first + row][name] for row in wanted.clip(0, 3)]) for name in names}
        if pad == "zero":
            for values in window.values():
                values[~real] = 0
        windows.append(window | ({"_mask": dict.fromkeys(names, real)} if pad else {}))

    source = Windows(ds, dict.fromkeys(names, range(-1, 2)), pad=pad)
    rng = np.random.default_rng(0)
    assert_patches(Patches(source, (2, 3), stride=2), by_numpy(windows, (2, 3), (2, 2), ["label"]), rng)
    expected = by_numpy(windows, (2, 4, 4), (1, 1, 1), ["label"])
    for patch in expected if pad else ():
        start = patch["_corner"][0]
        patch["_mask"] = patch["_mask"] | {"label": patch["_mask"]["label"][start : start + 2]}
    assert_patches(Patches(source, (2, 4, 4)), expected, rng)


def covering(sample, box, stride, fills):
    """Every patch of a sample with `cover`, padded by numpy. `fills` has the fields to cut, and None for "edge"."""
    extent = np.shape(sample[next(iter(fills))])[-len(box) :]
    room = np.maximum(np.subtract(extent, box), 0)
    lack = [(0, max(side - length, 0)) for side, length in zip(box, extent, strict=True)]
    for corner in itertools.product(
        *(sorted({*range(0, end, step), end}) for end, step in zip(room, stride, strict=True))
    ):
        window = (..., *map(slice, corner, np.add(corner, box)))
        patch = {
            "_corner": np.array(corner),
            "_mask": dict.fromkeys(fills, np.pad(np.ones(extent, bool), lack)[window]),
        }
        for name, fill in fills.items():
            widths = [(0, 0)] * (sample[name].ndim - len(box)) + lack
            patch[name] = np.pad(
                sample[name], widths, **({"mode": "edge"} if fill is None else {"constant_values": fill})
            )
            patch[name] = patch[name][window]
        yield sample | patch


@pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("extents", [[(4, 5, 6)], [(4, 5, 6), (2, 7, 1), (7, 2, 9)]], ids=["dense", "ragged"])
def test_cover_and_pad_are_numpys(tmp_path, kind, extents, tuning):
    ds, samples = build(tmp_path, extents, kind, rows=2)
    rng = np.random.default_rng(2)
    pads = [
        ("zero", 0, 0),
        ("edge", None, None),
        ({"raw": -1000}, -1000, 0),
        ({"raw": "edge", "label": 255}, None, 255),
    ]
    for rank, (pad, *fills) in itertools.product((2, 3), pads):
        box, stride = rng.integers(2, 7, (2, rank)).tolist()
        by_name = dict(zip(["raw", "label"], fills, strict=True))
        expected = [patch for sample in samples for patch in covering(sample, box, stride, by_name)]
        patches = Patches(ds, box, stride=stride, cover=True, pad=pad)
        assert_patches(patches, expected, rng)
        np.testing.assert_equal(list(patches.take(slice(None))["_mask"]["raw"]), [p["_mask"]["raw"] for p in expected])


@pytest.mark.parametrize("box", [(6, 3), (4, 6, 3)])
def test_padded_patches_of_padded_windows_have_one_mask(tmp_path, box):
    ds, _ = build(tmp_path, [(4, 5)])
    windows = Windows(ds, {"label": 3, "pose": 2}, pad="edge")

    patch = Patches(windows, box, "label", stride=3, cover=True, pad={"label": 99})[-1]

    rows = len(patch["label"])
    widths = [(0, rows - 3), (0, 2), (0, 0)]
    np.testing.assert_equal(patch["label"], np.pad(windows[-1]["label"][:, :, 2:], widths, constant_values=99))
    np.testing.assert_equal(patch["_mask"]["label"], np.pad(np.ones((1, 4, 3), bool), [(0, rows - 1), *widths[1:]]))
    assert patch["_mask"]["pose"].tolist() == [True, False]


@pytest.mark.filterwarnings("error")
def test_cover_is_quiet_unless_the_stride_leaves_holes(tmp_path):
    ds, _ = build(tmp_path, [(10, 7)])
    assert len(Patches(ds, (4, 4), stride=4, cover=True)) == 3 * 3 * 2
    with pytest.warns(H5ConvertWarning, match="cover 70%"):
        Patches(ds, (3, 7), stride=6, cover=True)


@pytest.mark.parametrize(
    ("pad", "message"), [("reflect", "pad must be"), ({"pose": 0}, "no field that is cut"), ({"label": -1}, "uint8")]
)
def test_a_pad_that_does_not_fit_is_refused(tmp_path, pad, message):
    with pytest.raises(H5ConvertError, match=message):
        Patches(build(tmp_path, [(4, 5)])[0], (6, 6), pad=pad)


def test_by_default_each_field_with_enough_axes_is_cut(tmp_path):
    ds, _ = build(tmp_path, [(4, 5)])
    patches = Patches(ds, (2, 3))
    shapes = {name: field.shape for name, field in patches.fields.items()}
    assert shapes == {"raw": (2, 2, 3), "label": (2, 3), "pose": (7,), "name": (), "_corner": (2,)}
    assert {name: np.shape(values) for name, values in patches[5].items()} == shapes


def test_loaders_give_each_patch_once_with_the_transform_applied(tmp_path):
    ds, samples = build(tmp_path, [(4, 5), (6, 3)])
    expected = by_numpy(samples, (2, 3), (1, 1), ["raw", "label"])
    sums = sorted(patch["raw"].sum(dtype="f8") for patch in expected)
    plain = pickle.loads(pickle.dumps(Patches(ds, (2, 3))))
    loaders = [ShardLoader(plain, 7, shuffle=order) for order in (True, "block", "segment", "stream")]
    for loader in (*loaders, DataLoader(plain, 7, shuffle=True), DataLoader(plain, 7, num_workers=1)):
        assert sorted(raw.sum(dtype="f8") for batch in loader for raw in batch["raw"].numpy()) == sums
    summed = Patches(ds, (2, 3), transform=lambda patch: {"sum": patch["raw"].sum(dtype="f8")})
    assert sorted(total for batch in ShardLoader(summed, 7) for total in batch["sum"].tolist()) == sums
    assert len({identity(plain), identity(Patches(ds, (3, 2))), identity(Patches(ds, (2, 3), stride=2))}) == 3


def test_patches_can_be_joined_and_read_through_a_cache(tmp_path):
    ds, samples = build(tmp_path, [(4, 5), (6, 3)])
    expected = by_numpy(samples, (2, 3), (1, 1), ["raw", "label"])
    cached = Patches(ShardDataset(tmp_path / "out", cache=tmp_path / "cache"), (2, 3))
    before = set(tmp_path.rglob("*.block"))
    joined = Patches(ds, (2, 3)) + cached
    batches = list(ShardLoader(joined, 7, shuffle=False, output="numpy"))
    for name in ("raw", "label", "_corner"):
        wanted = [patch[name] for patch in expected] * 2
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in batches]), wanted)
    assert set(tmp_path.rglob("*.block")) > before


@pytest.mark.parametrize(("codec", "most"), [("none", 1), ("zstd", 8)])
def test_little_more_than_the_box_is_read(tmp_path, monkeypatch, limits, codec, most):
    rng = np.random.default_rng(0)
    volumes = [rng.integers(256, size=(1, 40, 30, side), dtype="u1") for side in (400, 401)]
    sources = [write(tmp_path / f"{number}.h5", {"x": volume}) for number, volume in enumerate(volumes)]
    convert(sources, tmp_path / "out.zarr", ragged=True, codec=codec, chunk_size=256, jobs=1)
    reads = watch_reads(monkeypatch, limits)
    limits(gap_bytes=64)
    patches = Patches(ShardDataset(tmp_path / "out.zarr"), (4, 4, 100))
    patches[0]  # opens the files

    reads.clear()
    np.testing.assert_array_equal(patches[-1]["x"], volumes[1][0, -4:, -4:, -100:])
    assert 1600 <= sum(size for _, size in reads) <= most * 1600 + 100


def test_chunks_of_whole_samples_get_a_warning_with_the_remedy(tmp_path):
    ds, _ = build(tmp_path, [(8, 8)], "zstd")
    with pytest.warns(H5ConvertWarning, match="'label'.*16 times.*--format npy"):
        Patches(ds, (2, 2), "label")


def test_samples_that_are_smaller_than_the_box_are_counted_in_a_warning(tmp_path):
    ds, samples = build(tmp_path, [(4, 2), (4, 5), (1, 9)])
    with pytest.warns(H5ConvertWarning, match=r"6 of 9 samples.*\(4, 2\)"):
        patches = Patches(ds, (3, 3))
    assert_patches(patches, by_numpy(samples, (3, 3), (1, 1), ["raw", "label"]), np.random.default_rng(0))
    assert_goes_by_segment(patches, [1] * 18)


def test_patches_go_by_the_segments_of_their_samples(tmp_path):
    ds, _ = build(tmp_path, [(4, 2), (4, 5), (1, 9), (3, 4)])
    with pytest.warns(H5ConvertWarning, match="6 of 12 samples"):
        patches = Patches(ds, (3, 3))
    assert_goes_by_segment(patches, [1] * 18 + [3] * 6)


def test_what_cannot_be_cut_is_refused_with_a_remedy(tmp_path):
    ds, _ = build(tmp_path, [(4, 5)])
    refusals = {
        r"fits no sample.*\(4, 5\)": lambda: Patches(ds, (5, 5)),
        "no field is an array of 4 axes": lambda: Patches(ds, (1, 1, 1, 1)),
        r"'raw' and 'pose'.*fields=\['raw', 'label'\]": lambda: Patches(ds, 2),
        "'pose'.*comes whole": lambda: Patches(ds, (2, 2), "pose"),
        "'name'.*not an array": lambda: Patches(Windows(ds, 2), 2, "name"),
        "no field 'lable'": lambda: Patches(ds, (2, 2), "lable"),
        "box must be": lambda: Patches(ds, (2, 0)),
        "stride must be": lambda: Patches(ds, (2, 2), stride=1.5),
        "one for each axis of the box": lambda: Patches(ds, (2, 2), stride=(1, 1, 1)),
        r"Patches\(..., transform=\)": lambda: Patches(ShardDataset(tmp_path / "out", transform=dict), (2, 2)),
        "add up the Patches": lambda: Patches(ds + ds, (2, 2)),
    }
    for message, make in refusals.items():
        with pytest.raises(H5ConvertError, match=message):
            make()
    patches = Patches(ds, (2, 2))
    ds.transform = dict
    with pytest.raises(H5ConvertError, match="transform"):
        patches[0]


def test_a_box_that_forgets_the_colours_is_told_of_them(tmp_path):
    convert(write(tmp_path / "a.h5", {"image": np.zeros((2, 20, 30, 3), "u1")}), tmp_path / "out")
    with pytest.raises(H5ConvertError, match=r"colours a length too: \(8, 8, 3\)"):
        Patches(ShardDataset(tmp_path / "out"), (8, 8))
