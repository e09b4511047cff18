"""How samples become batches: wrappers, a user's collate_fn, padding, and the generator that a transform gets."""

import functools
import operator
import subprocess
import sys
import weakref
from dataclasses import dataclass

import h5py
import numpy as np
import pytest
import torch
from observing import calls_made
from support import write
from torch.utils.data import DataLoader, StackDataset, Subset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from h5convert import H5ConvertError, ShardDataset, ShardLoader, Windows, convert, pad_collate

Y = np.arange(8)
TOKENS = [list(range(1, size + 1)) for size in (2, 2, 1, 3, 0, 0, 4, 2)]  # some pairs are equally long


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    tokens = np.array([np.array(each, "u2") for each in TOKENS], h5py.vlen_dtype("u2"))
    convert(write(folder / "a.h5", {"y": Y, "x": np.ones((8, 2)), "tokens": tokens}), folder / "out", jobs=1)
    return folder / "out"


def whole(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=len(dataset), **options)))


def loaded(dataset, **options):
    """All samples as one batch of a ShardLoader."""
    (batch,) = ShardLoader(dataset, len(dataset), shuffle=False, output="numpy", **options)
    return batch


class Negating:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {"y": -self.inner[index]["y"]}


class ThroughHelper(Negating):
    def _forward(self, name):
        return getattr(self.inner, name)

    def __getattr__(self, name):
        return self._forward(name)


class ThroughLambda(Negating):
    __getattr__ = lambda self, name: getattr(self.inner, name)  # noqa: E731


class ThroughAttrgetter(Negating):
    def __getattr__(self, name):
        return operator.attrgetter(name)(self.inner)


class ThroughGetattribute(Negating):
    def __getattribute__(self, name):
        inner = object.__getattribute__(self, "inner")
        return inner if name == "inner" else getattr(inner, name)


class WithoutAFrame(Negating):
    """As proxies that are written in C forward."""

    __getattr__ = property(lambda self: functools.partial(getattr, self.inner))


@pytest.mark.parametrize(
    "wrapper", [ThroughHelper, ThroughLambda, ThroughAttrgetter, ThroughGetattribute, WithoutAFrame]
)
def test_a_wrapper_is_not_bypassed_however_it_forwards(shards, wrapper):
    ds = ShardDataset(shards)
    assert whole(wrapper(ds))["y"].tolist() == list(-Y)
    assert whole(Subset(wrapper(ds), [3, 1]))["y"].tolist() == [-3, -1]
    assert whole(wrapper(Subset(ds, [3, 1])))["y"].tolist() == [-3, -1]
    assert whole(StackDataset(wrapper(ds)))[0]["y"].tolist() == list(-Y)
    assert loaded(Subset(wrapper(ds), [3, 1]))["y"].tolist() == [-3, -1]


def test_a_subclass_of_subset_is_not_bypassed(shards):
    class Negated(Subset):
        def __init__(self, dataset, indices):  # as torch 2.3 has it, with no check
            self.dataset, self.indices = dataset, indices

        def __getitem__(self, index):
            return {"y": -super().__getitem__(index)["y"]}

    assert whole(Negated(ShardDataset(shards), [3, 1]))["y"].tolist() == [-3, -1]


def test_a_wrapper_that_asks_for_a_batch_gets_its_samples(shards):
    class Doubling(Negating):
        def __getitems__(self, indices):
            return [{"y": 2 * sample["y"]} for sample in self.inner.__getitems__(indices)]

    class Subclass(ShardDataset):
        def __getitems__(self, indices):
            return super().__getitems__(indices)[::-1]

    ds = ShardDataset(shards)
    assert whole(Doubling(ds))["y"].tolist() == list(2 * Y)
    assert whole(Subclass(shards))["y"].tolist() == list(Y[::-1])
    assert whole(weakref.proxy(ds))["y"].tolist() == list(Y)


@pytest.mark.parametrize("view", [lambda ds: ds, lambda ds: Subset(ds, range(8)), lambda ds: Windows(ds, 1)])
def test_a_collate_fn_gets_a_real_list(shards, view):
    samples = whole(view(ShardDataset(shards)), collate_fn=lambda samples: samples)
    assert type(samples) is list
    assert [sample["y"].item() for sample in samples] == list(Y)


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("collate", [None, pad_collate, functools.partial(pad_collate, value=9)])
def test_known_collation_makes_no_samples(shards, loader, collate):
    ds = Subset(Subset(ShardDataset(shards, ["x", "y"]), range(1, 8)), [2, 0] * 500)
    batches = iter(loader(ds, batch_size=500, collate_fn=collate))
    assert next(batches)["y"].tolist() == [3, 1] * 250
    assert calls_made(lambda: next(batches)) < 500
    ragged = Subset(Subset(ShardDataset(shards), range(1, 8)), [2, 0])
    assert next(iter(loader(ragged, batch_size=2, collate_fn=collate)))["y"].tolist() == [3, 1]


def test_a_stop_iteration_in_a_transform_does_not_end_the_epoch(shards):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(ShardDataset(shards, transform=lambda sample: next(iter([]))), batch_size=2))


def in_place(sample):
    sample["tokens"] = sample["tokens"].astype("i8")
    return sample


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (None, "tokens"),
        (in_place, "tokens"),
        (lambda sample: {"ids": sample["tokens"].astype("i8"), "x": sample["x"] / 2}, "ids"),
        (lambda sample: {"ids": torch.from_numpy(sample["tokens"].astype("i8")), "y": int(sample["y"])}, "ids"),
    ],
)
def test_every_padded_batch_has_the_same_keys(shards, transform, name):
    loader = DataLoader(ShardDataset(shards, transform=transform), batch_size=2, collate_fn=pad_collate)
    shapes = [{key: value.tolist() for key, value in batch["_shape"].items()} for batch in loader]
    assert shapes == [{name: [[len(TOKENS[row])], [len(TOKENS[row + 1])]]} for row in range(0, 8, 2)]


class Resizing(ShardDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample.update(tokens=np.resize(sample["tokens"], 2))
        return sample


def test_a_ragged_value_stays_a_list_under_any_name_and_its_replacement_is_stacked(shards):
    def first_two(dataset):
        return next(iter(DataLoader(dataset, batch_size=2)))

    assert type(first_two(ShardDataset(shards, transform=lambda sample: {"ids": sample["tokens"]}))["ids"]) is list
    x, tokens = first_two(ShardDataset(shards, transform=lambda sample: (sample["x"], sample["tokens"])))
    assert (x.shape, type(tokens)) == ((2, 2), list)
    assert first_two(ShardDataset(shards, transform=in_place))["tokens"].shape == (2, 2)
    assert first_two(Resizing(shards))["tokens"].shape == (2, 2)


@pytest.mark.parametrize(("workers", "transform"), [(0, None), (1, None), (0, dict)])
@pytest.mark.parametrize("value", [7, {"tokens": 7}])
def test_padding_takes_a_value_and_adds_a_mask(shards, workers, transform, value):
    collate = functools.partial(pad_collate, value=value, mask={"tokens": "real"})
    batch = whole(ShardDataset(shards, transform=transform), collate_fn=collate, num_workers=workers)
    assert list(batch) == ["tokens", "x", "y", "real", "_shape"]
    assert batch["tokens"].tolist() == [[*each, 7, 7, 7, 7][:4] for each in TOKENS]
    assert batch["real"].tolist() == [[place < len(each) for place in range(4)] for each in TOKENS]


def test_any_number_of_sequences_in_a_sample_is_padded(tmp_path):
    groups = [[[1], [2, 3]], [[4], []], [[5, 6, 7]]]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, runs in enumerate(groups):
            stored = file.create_dataset(f"g{number}/runs", (len(runs),), h5py.vlen_dtype("i4"))
            for place, run in enumerate(runs):
                stored[place] = np.array(run, "i4")
    convert(tmp_path / "a.h5", tmp_path / "out", root="g*", sample="segment", ragged=True, jobs=1)
    alike, unlike = DataLoader(ShardDataset(tmp_path / "out"), batch_sampler=[[0, 1], [2, 0]], collate_fn=pad_collate)
    assert alike["_shape"]["runs"].tolist() == [[[1], [2]], [[1], [0]]]
    assert unlike["_shape"]["runs"].tolist() == [[[3], [0]], [[1], [2]]]
    assert unlike["runs"].tolist() == [[[5, 6, 7], [0, 0, 0]], [[1, 0, 0], [2, 3, 0]]]


def test_a_mask_covers_every_axis():
    batch = pad_collate([{"a": np.ones((1, 2))}, {"a": np.ones((2, 1))}], value=np.nan, mask={"a": "real"})
    assert batch["real"].tolist() == [[[True, True], [False, False]], [[True, False], [True, False]]]
    assert torch.equal(batch["real"], ~batch["a"].isnan())


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": -100}, "'tokens' is uint16.*-100"),
        ({"value": 0.5}, "0.5"),
        ({"value": {"token": 1}}, "Did you mean 'tokens'"),
        ({"mask": {"token": "real"}}, "Did you mean 'tokens'"),
        ({"mask": {"tokens": "y"}}, "'y' has a name"),
        ({"mask": "tokens"}, "attention_mask"),
    ],
)
def test_padding_that_would_be_wrong_is_refused(shards, transform, options, message):
    with pytest.raises(H5ConvertError, match=message):
        whole(ShardDataset(shards, transform=transform), collate_fn=functools.partial(pad_collate, **options))


def test_stacking_in_numpy_agrees_with_torch():
    samples = [
        {"a": (n, n / 2, n > 0), "b": {"c": torch.full((2,), n)}, "d": [np.int8(n), np.ones(2)], "e": str(n)}
        for n in range(3)
    ]
    ours, theirs = loaded(samples), default_collate(samples)
    assert ours.pop("e") == theirs.pop("e")
    arrays = [*ours["a"], ours["b"]["c"], *ours["d"]]
    for array, tensor in zip(arrays, [*theirs["a"], theirs["b"]["c"], *theirs["d"]], strict=True):
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)
    with pytest.raises(H5ConvertError, match="same entries"):
        loaded([{"a": 1}, {"b": 1}])


def draw(sample, rng):
    return {"y": sample["y"], "draw": rng.random()}


@dataclass
class Drawing:  # which has no hash
    def __call__(self, sample, *, rng):
        return draw(sample, rng)


@pytest.mark.parametrize(("workers", "transform"), [(0, Drawing()), (2, draw)])
def test_rng_follows_the_seed_of_torch(shards, workers, transform):
    loader = DataLoader(ShardDataset(shards, transform=transform), batch_size=2, num_workers=workers)

    def epoch():
        return torch.cat([batch["draw"] for batch in loader]).tolist()

    torch.manual_seed(0)
    first, second = epoch(), epoch()
    torch.manual_seed(0)
    assert epoch() == first
    assert len({*first, *second}) == 16


def test_each_sample_has_its_own_generator_through_windows_sums_and_wrappers(shards):
    class Plain(Negating):
        def __getitem__(self, index):
            return self.inner[index]

    def draws(dataset):
        return [np.ravel(sample["draw"]).tolist() for sample in loaded(dataset, collate_fn=list)]

    thrice = ShardDataset(shards, transform=lambda sample, rng: {"draw": rng.random(3)})
    expected = draws(Subset(thrice, [0, 1, 2]))
    assert len(set(np.ravel(expected))) == 9
    ds = ShardDataset(shards, transform=draw)
    for dataset in (ds, Subset(ds, range(8)), Plain(ds), ds.select(rows=[0, 1]) + ds):
        assert draws(Subset(dataset, [5, 0, 5])) == [each[:1] for each in expected]
    windows = Windows(ds, 2, transform=lambda window, rng: {"draw": [*window["draw"], rng.random()]})
    assert draws(Subset(windows, [3, 4, 3])) == expected


def test_padding_and_rng_need_no_torch(shards):
    script = f"""
import sys
sys.modules["torch"] = None
from h5convert import ShardDataset, pad_collate
ds = ShardDataset({str(shards)!r}, transform=lambda sample, rng: sample | {{"draw": rng.random()}})
batch = pad_collate([ds[2], ds[3]])
print(type(batch["tokens"]).__name__, batch["tokens"].tolist(), len(set(batch["draw"])))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "ndarray [[1, 0, 0], [1, 2, 3]] 2\n"
