"""Views, orders and loaders say what they leave out, and name the transform that misbehaves."""

import contextlib
import itertools
import re
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from support import write
from torch.utils.data import DataLoader

from h5convert import (
    Balanced,
    Concat,
    H5ConvertError,
    H5ConvertWarning,
    Patches,
    ShardDataset,
    ShardLoader,
    ShardSampler,
    Weighted,
    Windows,
    convert,
    pad_collate,
)

SAMPLES = 50
ODD = 37  # in the middle of a batch of 8
IMAGES = np.random.default_rng(0).integers(0, 200, (SAMPLES, 64, 64), np.uint8)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warnings")
    datasets = {"image": IMAGES, "action": np.ones((SAMPLES, 6), "f4"), "y": np.arange(SAMPLES)}
    convert(write(folder / "a.h5", datasets), folder / "out")
    return folder / "out"


def converted(folder, *files, **options):
    sources = [write(folder / f"{number}.h5", datasets) for number, datasets in enumerate(files)]
    convert(sources, folder / "out", fields=list(files[0]), **options)
    return ShardDataset(folder / "out")


def told(action):
    """Our warnings during a call, as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return "\n".join(str(each.message) for each in caught if issubclass(each.category, H5ConvertWarning))


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def covered_percent(extents, box, stride):
    masks = [np.zeros(extent, bool) for extent in extents]
    for mask in masks:
        stops = np.subtract(mask.shape, box) + 1
        for corner in itertools.product(*map(range, [0] * len(box), stops, np.broadcast_to(stride, len(box)))):
            mask[tuple(map(slice, corner, np.add(corner, box)))] = True
    return 100 * sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)


def volumes(folder, extents):
    return converted(folder, *({"raw": np.zeros((1, *extent), "u1")} for extent in extents), ragged=len(extents) > 1)


@pytest.mark.parametrize(
    ("extents", "box", "stride"),
    [
        ([(150, 150, 150)], (96, 96, 96), 96),
        ([(20, 31)], (8, 8), (7, 6)),
        ([(20, 20)], (2, 4), (6, 8)),
        ([(8, 8, 8), (15, 23, 12), (9, 30, 15)], (8, 8, 8), 8),
    ],
    ids=["one box", "overlapping", "with room between", "ragged"],
)
def test_patches_name_the_share_that_they_cover(tmp_path, extents, box, stride):
    ds = volumes(tmp_path, extents)
    message = told(lambda: Patches(ds, box, stride=stride))
    shares = list(map(float, re.findall(r"([\d.]+)%", message)))
    assert pytest.approx(covered_percent(extents, box, stride), abs=1) in shares, message


@pytest.mark.parametrize(
    ("extents", "stride"), [([(13, 21)], 1), ([(16, 24)], 8), ([(14, 20)], 6), ([(8, 16), (24, 8)], 8)]
)
def test_patches_that_cover_everything_are_quiet(tmp_path, extents, stride):
    ds = volumes(tmp_path, extents)
    assert covered_percent(extents, (8, 8), stride) == 100
    assert not told(lambda: Patches(ds, (8, 8), stride=stride))


def test_windows_count_the_segments_that_are_too_short(tmp_path):
    ds = converted(tmp_path, *({"x": np.arange(length)} for length in (20, 4, 9, 8, 5, 30, 7)))
    assert re.search(r"\b4\b.*segments", told(lambda: Windows(ds, 9)))
    assert not told(lambda: Windows(ds, 4))
    assert not told(lambda: Windows(ds, 9, pad="edge"))
    assert not told(lambda: Windows(ds, 9, cross_segments=True))


@pytest.fixture(params=[True, False], ids=["decoded", "days since"])
def weather(request, tmp_path):
    """Makes a dataset of netCDF files, one for each array of dates."""
    xarray = pytest.importorskip("xarray")

    def make(*files):
        for number, dates in enumerate(files):
            data = xarray.Dataset(
                {"rain": (("time", "site"), np.ones((len(dates), 3)))}, {"time": dates.astype("M8[ns]")}
            )
            data.to_netcdf(tmp_path / f"{number}.nc", encoding={"time": {"units": "days since 2000-01-01"}})
        convert(tmp_path / "*.nc", tmp_path / "out", decode=request.param)
        return ShardDataset(tmp_path / "out")

    return make


def days(*gaps):
    """Runs of ten days. Each begins that long after the last day of the one before."""
    firsts = np.datetime64("2001-01-01") + np.cumsum([0, *np.add(gaps, 9)])
    return [first + np.arange(10) for first in firsts]


def test_windows_count_the_runs_between_gaps_that_are_too_short(weather):
    ds = weather(*days(18, 1, 709))
    assert not told(lambda: Windows(ds, 10, cross_segments=True))
    assert "2 of 3 runs between gaps" in told(lambda: Windows(ds, 11, cross_segments=True))
    assert "1 of 2 runs between gaps" in told(lambda: Windows(ds.select(rows=slice(30)), 11, cross_segments=True))
    assert not told(lambda: Windows(ds.select(rows=slice(10, 30)), 11, cross_segments=True))


@pytest.mark.parametrize("unit", ["D", "M"], ids=["daily", "monthly"])
def test_windows_over_regular_times_are_quiet(weather, unit):
    ds = weather(*np.split(np.datetime64("2003-01", unit) + np.arange(36), 3))
    assert not told(lambda: Windows(ds, 4, cross_segments=True))


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: ShardSampler(Patches(ds, (60, 60)), Balanced("image")),
        lambda ds: ShardSampler(Patches(ds, (60, 60)), Weighted("image")),
        lambda ds: ShardSampler(Patches(ds, (60, 60)) + Patches(ds, (60, 60)), Balanced("image")),
        lambda ds: ds.split([0.5, 0.5], stratify="image"),
    ],
    ids=["Balanced", "Weighted", "Concat", "stratify"],
)
def test_a_field_of_arrays_is_refused_as_a_label_before_it_is_read(shards, use):
    ds = ShardDataset(shards)
    for limit in (np.inf, IMAGES.nbytes // 4):  # the first round pays for the imports
        with allocating_under(limit), pytest.raises(H5ConvertError, match="'image'"):
            use(ds)


def test_blocks_of_billions_of_patches_take_little_memory(tmp_path):
    image = np.random.default_rng(1).integers(0, 256, (8, 1000, 1000), np.uint8)
    patches = Patches(converted(tmp_path, {"image": image}), (8, 8))
    for copies in (1, 300):  # millions first, so that a table of blocks fails the test and not the machine
        many = Concat([patches] * copies)
        with allocating_under(16 << 20):
            batch = next(iter(ShardLoader(many, 16, "block", output="numpy")))
            sampler = ShardSampler(many, "block")
            sampler.set_epoch(1, consumed=len(many) - 100)
            last = list(sampler)
            sampler.set_epoch(1, consumed=len(many) - 40)
            assert list(sampler) == last[60:]
        assert batch["image"].shape == (16, 8, 8)
        assert len(set(last)) == 100
        assert 0 <= min(last) < max(last) < len(many)
    assert len(many) > 2**31


def test_a_transform_of_rows_that_reads_more_than_the_window_names_the_better_way(shards):
    offsets, handed = {"image": [-1, 0], "action": range(16)}, []

    def brighten(sample):
        handed.append(sample["image"].shape)
        return sample | {"image": sample["image"] + 1}

    by_row = ShardDataset(shards, transform=brighten)
    assert "Windows(..., transform=" in told(lambda: Windows(by_row, offsets)[0])
    assert not told(lambda: Windows(by_row, 4)[0])
    handed.clear()
    assert not told(lambda: Windows(ShardDataset(shards), offsets, transform=brighten)[0])
    assert handed == [(2, 64, 64)]
    window = Windows(ShardDataset(shards), offsets, transform=brighten)[3]
    np.testing.assert_array_equal(window["image"], IMAGES[3:5] + 1)


def order(epoch):
    sampler = ShardSampler(range(SAMPLES))
    sampler.set_epoch(epoch)
    return list(sampler)


def rows(batches):
    return [row for batch in batches for row in batch["y"].tolist()]


@pytest.mark.parametrize("set_first", [True, False], ids=["before the setup", "after it"])
def test_fabric_resumes_exactly_and_goes_on_to_the_next_epoch(shards, set_first):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1)
    ds = ShardDataset(shards, "y")
    sampler = ShardSampler(ds)
    if set_first:
        sampler.set_epoch(3, consumed=12)
    loader = fabric.setup_dataloaders(DataLoader(ds, 4, sampler=sampler))
    if not set_first:
        sampler.set_epoch(3, consumed=12)
    assert [rows(loader) for _ in range(3)] == [order(3)[12:], order(4), order(5)]
    sampler.set_epoch(9)
    assert rows(loader) == order(9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [lambda ds: ShardLoader(ds, 4), lambda ds: DataLoader(ds, 4, sampler=ShardSampler(ds))],
    ids=["ShardLoader", "DataLoader"],
)
def test_lightning_overfits_the_same_batches_in_each_epoch(shards, make):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            seen.append(batch["y"].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, overfit_batches=2, **quiet)
    trainer.fit(Model(), make(ShardDataset(shards, "y")))
    assert len(set(seen[0] + seen[1])) == 8
    assert seen == seen[:2] * 3


def forgetful(sample):
    return None if sample["y"] == ODD else sample


def trimming(sample):
    return sample | {"action": sample["action"][: 4 if sample["y"] == ODD else 6]}


def widening(sample):
    return sample | {"action": sample["action"].astype("f8" if sample["y"] == ODD else "f4")}


def with_workers(ds, **options):
    with contextlib.closing(ShardLoader(ds, 8, shuffle=False, workers=2, **options)) as loader:
        return [len(batch) for batch in loader]


PASSES = {
    "threads": lambda ds, **options: list(ShardLoader(ds, 8, shuffle=False, **options)),
    "shuffled": lambda ds, **options: list(ShardLoader(ds, 10, **options)),
    "workers": with_workers,
    "stock": lambda ds, **options: list(DataLoader(ds, 8, **options)),
}


@pytest.mark.parametrize("read", [lambda ds: ds[ODD], *PASSES.values()], ids=["one sample", *PASSES])
def test_a_transform_that_returns_none_is_named_with_the_sample(shards, read):
    with pytest.raises(H5ConvertError, match="None") as caught:
        read(ShardDataset(shards, ["action", "y"], transform=forgetful))
    assert "forgetful" in str(caught.value)
    assert re.search(rf"\b{ODD}\b", str(caught.value))


@pytest.mark.parametrize("read", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("transform", [trimming, widening])
def test_an_odd_shape_or_dtype_is_named_with_the_transform_and_the_sample(shards, read, transform):
    message = told(lambda: read(ShardDataset(shards, ["action", "y"], transform=transform)))
    assert transform.__name__ in message
    assert "action" in message
    assert re.search(rf"\b{ODD}\b", message)


@pytest.mark.parametrize("read", PASSES.values(), ids=PASSES)
def test_shapes_that_are_padded_or_agree_are_no_cause_for_a_warning(shards, read):
    assert not told(lambda: read(ShardDataset(shards, ["action", "y"], transform=trimming), collate_fn=pad_collate))
    assert not told(lambda: read(ShardDataset(shards, ["action", "y"], transform=dict)))
