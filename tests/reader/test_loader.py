"""ShardLoader: its order, its state, its threads and its buffers."""

import functools
import itertools
import json
import threading
import warnings

import h5py
import numpy as np
import pytest
import torch
from observing import calls_made, watch_reads
from support import write
from torch.utils.data import ConcatDataset, Subset

from h5convert import (
    H5ConvertError,
    H5ConvertWarning,
    ShardDataset,
    ShardLoader,
    ShardSampler,
    Windows,
    convert,
    pad_collate,
)

MODES = [False, True, "block", "segment"]
Y = np.arange(101)
NOISE = np.random.default_rng(0).integers(256, size=1024, dtype="u1")


@pytest.fixture(scope="module", params=["npy", "zarr"])
def shards(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    datasets = {
        "y": Y,
        "x": np.add.outer(Y, np.zeros(8192, "f4")).astype("f4"),
        "text": np.array(list(map(str, Y)), h5py.string_dtype()),
        "runs": np.array([np.full(n % 3, n) for n in Y], h5py.vlen_dtype("i8")),
        "at": [0, 7, 7, 40, 101],
    }
    source = write(folder / "a.h5", datasets)
    convert([source], folder / "out", format=request.param, segments="offsets:at", shard_size="1MiB")
    return folder / "out"


@pytest.fixture
def ds(shards):
    return ShardDataset(shards, fields=["y"])


def rows(batches):
    return [row for batch in batches for row in batch["y"].tolist()]


def sampled(ds, shuffle=True, epoch=0, **options):
    sampler = ShardSampler(ds, shuffle, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def loading_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ShardLoader")}


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("shuffle", MODES)
def test_epoch_after_epoch_in_the_order_of_the_sampler(ds, shuffle, threads):
    options = {"seed": 5, "rank": 2, "world_size": 3, "block_size": 4}
    for data in (ds, ds.select(rows=Y[::-2]), Windows(ds, 3)):
        loader = ShardLoader(data, 8, shuffle, threads=threads, **options)
        for epoch in range(2):
            assert rows(loader) == data.take(sampled(data, shuffle, epoch, **options))["y"].tolist()


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [40, 40, 21]), (True, [40, 40])])
def test_the_last_batch(ds, drop_last, sizes):
    loader = ShardLoader(ds, 40, drop_last=drop_last)
    assert len(loader) == len(sizes)
    assert [len(batch["y"]) for batch in loader] == sizes
    assert list(ShardLoader(ds.select(rows=[]), 40, drop_last=drop_last)) == []


@pytest.mark.parametrize("shuffle", MODES)
def test_stopping_anywhere_and_going_on_with_other_ranks_loses_and_repeats_nothing(ds, shuffle):
    rng = np.random.default_rng(0)
    for seed in range(6):
        seen, state = [], None
        for steps in (*rng.integers(1, 4, size=2), None):
            world, size = int(rng.integers(1, 5)), int(rng.integers(1, 5))
            for rank in range(world):
                loader = ShardLoader(ds, size, shuffle, seed, rank=rank, world_size=world, even=False, block_size=4)
                if state:
                    loader.load_state_dict(state)
                loader.set_epoch(3)
                seen += rows(itertools.islice(loader, steps))
            state = json.loads(json.dumps(loader.state_dict()))
        assert sorted(seen) == list(Y)
        assert (state["epoch"], state["consumed"]) == (4, 0)


def test_a_break_keeps_the_state_but_a_new_pass_is_the_next_epoch(ds):
    loader = ShardLoader(ds, 10)
    for step, _ in enumerate(loader):
        if step == 2:
            break
    state = loader.state_dict()
    assert rows(loader) == sampled(ds, epoch=1)
    loader.load_state_dict(state)
    assert len(loader) == 11, "frameworks ask once, and use the answer for every epoch"
    assert rows(loader) == sampled(ds)[30:]
    assert rows(loader) == sampled(ds, epoch=1)


def test_a_pass_is_full_once_its_last_batch_is_taken(ds):
    """Lightning, for one, knows the length and asks for no more."""
    loader = ShardLoader(ds, 10)
    for epoch in range(2):
        assert rows(itertools.islice(loader, len(loader))) == sampled(ds, epoch=epoch)


def test_a_state_from_the_last_batch_repeats_nothing(ds):
    loader, resumed = ShardLoader(ds, 60), ShardLoader(ds, 60)
    _, state = (loader.state_dict() for _ in loader)
    resumed.load_state_dict(state)
    assert [rows(resumed), rows(resumed)] == [[], sampled(ds, epoch=1)]


def test_a_state_is_refused_on_other_data_or_another_order(ds, tmp_path):
    convert([write(tmp_path / "a.h5", {"y": -Y})], tmp_path / "out")
    state = ShardLoader(ds, 4).state_dict()
    for data in (ShardDataset(tmp_path / "out"), ds.select(rows=Y[::-1]), Windows(ds, 2, pad="edge"), Subset(ds, Y)):
        with pytest.raises(H5ConvertError, match="other data"):
            ShardLoader(data, 4).load_state_dict(state)
    for name, value in {"seed": 1, "shuffle": "block"}.items():
        with pytest.raises(H5ConvertError, match=name):
            ShardLoader(ds, 4, **{name: value}).load_state_dict(state)
    with pytest.raises(H5ConvertError, match="state_dict"):
        ShardLoader(ds, 4).load_state_dict({"epoch": 0})


@pytest.mark.parametrize("transform", [None, dict])
def test_batches_that_are_kept_stay_right(shards, transform):
    loader = ShardLoader(ShardDataset(shards, transform=transform), 16, threads=2)
    batches = list(loader)
    fragments = [(batch["x"][-1, 5:].numpy(), batch["y"][-1].item()) for _ in range(3) for batch in loader]
    assert all((x == y).all() for x, y in fragments)
    for batch in batches:
        y = batch["y"].tolist()
        assert (batch["x"] == batch["y"][:, None]).all()
        assert batch["text"] == list(map(str, y))
        assert [run.tolist() for run in batch["runs"]] == [[n] * (n % 3) for n in y]


def test_buffers_are_recycled_once_they_are_dropped(shards, limits):
    limits(job_batches=1)
    ds = ShardDataset(shards, fields=["x"]).select(rows=np.tile(Y, 40))
    loader = ShardLoader(ds, 128, threads=0, drop_last=True)
    assert len({batch["x"].data_ptr() for batch in loader}) <= 4 < len(loader)


def test_tuples_collate_fn_and_datasets_of_torch(shards, ds):
    tuples = ShardDataset(shards, fields=["text", "y"], as_tuple=True)
    text, y = next(iter(ShardLoader(tuples, 2, shuffle=False)))
    assert (text, y.tolist()) == (["0", "1"], [0, 1])
    padded = next(iter(ShardLoader(ShardDataset(shards), 3, shuffle=False, collate_fn=pad_collate)))
    assert padded["runs"].tolist() == [[0, 0], [1, 0], [2, 2]]
    assert sorted(rows(ShardLoader(ConcatDataset([ds, Subset(ds, [5])]), 50))) == sorted([*Y, 5])
    assert rows(ShardLoader(Subset(ds, [5, 3]), 50, shuffle=False)) == [5, 3]


def test_torchs_wrappers_of_our_datasets_are_gathered_in_one_pass(shards):
    ds = ShardDataset(shards)
    (batch,) = ShardLoader(ConcatDataset([ds, Subset(ds, [5, 3])]), 200, shuffle=False)
    assert list(batch) == list(ds.fields)
    assert batch["y"].tolist() == list(map(int, batch["text"])) == [*Y, 5, 3]

    ds = ShardDataset(shards, "y")
    loader = ShardLoader(ConcatDataset([ds, Subset(ds, [5, 3] * 2500)]), 6000, shuffle=False, threads=0)
    assert rows(loader) == [*Y, *[5, 3] * 2500]
    assert calls_made(lambda: list(loader)) < 5000


def test_a_full_shuffle_of_data_that_outgrows_its_cache_warns_and_names_stream(tmp_path):
    convert([write(tmp_path / "a.h5", {"x": np.zeros((600, 1 << 16), "u1")})], tmp_path / "out")
    small, large = (ShardDataset(tmp_path / "out", cache=tmp_path / size, cache_size=size) for size in ("32M", "1G"))
    for make in (ShardSampler, functools.partial(ShardLoader, batch_size=4)):
        with pytest.warns(H5ConvertWarning, match='shuffle="stream"'):
            make(small)
        with warnings.catch_warnings(action="error"):
            make(large)
            make(small, shuffle="stream")
            make(small, shuffle=False)


def test_an_error_reaches_the_caller_in_its_turn_and_stops_the_threads(shards):
    before, seen = loading_threads(), []
    ds = ShardDataset(shards, fields=["y"], transform=lambda sample: {"y": 1 // (int(sample["y"]) - 25)})
    loader = ShardLoader(ds, 10, shuffle=False, threads=2)
    with pytest.raises(ZeroDivisionError):
        for batch in loader:
            seen.append(batch)
    assert (len(seen), loader.state_dict()["consumed"]) == (2, 20)
    assert loading_threads() <= before


def test_a_break_stops_the_threads(ds):
    before = loading_threads()
    for _ in ShardLoader(ds, 1, threads=2):
        assert loading_threads() - before
        break
    assert loading_threads() <= before


@pytest.mark.parametrize(("threads", "world"), [(0, 1), (1, 2), (2, 1)])
def test_the_block_shuffle_decodes_each_chunk_about_once(tmp_path, monkeypatch, limits, threads, world):
    convert([write(tmp_path / "a.h5", {"x": np.tile(NOISE, (49_152, 1))})], tmp_path / "out.zarr")
    reads = watch_reads(monkeypatch, limits)  # a chunk is read each time that it is decoded
    loader = ShardLoader(ShardDataset(tmp_path / "out.zarr"), 256, "block", threads=threads, rank=0, world_size=world)
    assert sum(len(batch["x"]) for batch in loader) == 49_152 // world
    # Two threads that want a chunk at the same moment may each decode it.
    stored = sum(path.stat().st_size for path in (tmp_path / "out.zarr/x/c").rglob("*") if path.is_file())
    assert 0.99 < sum(size for _, size in reads) / stored < 1.01 * max(1, threads)


@pytest.mark.parametrize("transform", [None, dict])
def test_pinned_batches_come_from_the_allocator_of_torch(shards, monkeypatch, transform):
    pinned, empty = [], torch.empty

    def pinning(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        pinned.extend([tensor] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", pinning)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: pinned.append(self) or self)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    batches = list(ShardLoader(ShardDataset(shards, transform=transform), 16, shuffle=False, pin_memory=True))
    assert rows(batches) == list(Y)
    # It tracks copies in flight by storage, so a second storage over the same memory would not do.
    storages = {tensor.untyped_storage()._cdata for tensor in pinned}
    for batch in batches:
        for tensor in (batch["x"], batch["y"], *filter(len, batch["runs"])):
            assert tensor.untyped_storage()._cdata in storages


def test_pinning_without_an_accelerator_warns(ds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(H5ConvertWarning, match="pin_memory"):
        assert rows(ShardLoader(ds, 50, shuffle=False, pin_memory=True)) == list(Y)


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"threads": -1}, {"workers": -1}])
def test_refusals(ds, options):
    with pytest.raises(H5ConvertError, match="batch_size"):
        ShardLoader(ds, **{"batch_size": 1} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "jax"}, '"numpy"'),
        ({"output": "numpy", "pin_memory": True}, 'output="torch"'),
        ({"multiprocessing_context": "threads"}, "spawn"),
        ({"batch_transform": lambda batch: None}, "return the batch"),
    ],
)
def test_a_refusal_names_what_would_do(ds, options, message):
    with pytest.raises(H5ConvertError, match=message):
        list(ShardLoader(ds, 1, **options))
