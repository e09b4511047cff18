"""Weighted, Balanced, Bucketed, "stream" and epoch_size; and what every order promises on ranks and resuming."""

import hashlib
import itertools
import json
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest
from support import write
from torch.utils.data import ConcatDataset, Subset

from h5convert import (
    Balanced,
    Bucketed,
    Concat,
    H5ConvertError,
    H5ConvertWarning,
    ShardDataset,
    ShardLoader,
    ShardSampler,
    Weighted,
    Windows,
    convert,
)

N = 101
LABELS = np.repeat([0, 1, 2], [80, 15, 6])
LENGTHS = np.arange(N) * 37 % 23
ORDERS = {
    "stored": False,
    "shuffled": True,
    "block": "block",
    "segment": "segment",
    "stream": "stream",
    "weighted": Weighted("weight"),
    "balanced": Balanced("label"),
    "bucketed": Bucketed("tokens"),
    "bucketed by steps": Bucketed("tokens", step=6),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    datasets = {
        "y": np.arange(N),
        "label": LABELS.astype(h5py.enum_dtype({"cat": 0, "dog": 1, "owl": 2}, "i1")),
        "name": np.array([["a", "b", "é"][label] for label in LABELS], h5py.string_dtype()),
        "weight": np.arange(N) % 4 / 2,
        "tokens": np.array([np.full(length, y) for y, length in enumerate(LENGTHS)], h5py.vlen_dtype("i4")),
        "at": np.cumsum([0, 7, 0, 1, 30, 12, 51]),
    }
    convert([write(folder / "a.h5", datasets)], folder / "out", segments="offsets:at")
    return folder / "out"


@pytest.fixture
def ds(shards):
    return ShardDataset(shards, fields=["y"])


def order(data, shuffle, epoch=0, **options):
    sampler = ShardSampler(data, shuffle, **options)
    sampler.set_epoch(epoch)
    return np.array(list(sampler), int)


def draw(sample, rng):
    return {"y": sample["y"], "draw": rng.integers(2**62)}


def pairs(batches):
    return [pair for batch in batches for pair in zip(batch["y"].tolist(), batch["draw"].tolist(), strict=True)]


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_resumes_anywhere_on_any_ranks_threads_or_workers_with_the_same_draws(shards, name, tuning):
    ds = ShardDataset(shards, fields=["y"], transform=draw)
    rng = np.random.default_rng(list(ORDERS).index(name))
    for epoch_size in (None, 60, 250):
        same = {"shuffle": ORDERS[name], "seed": int(rng.integers(99)), "block_size": 2, "epoch_size": epoch_size}
        whole = ShardLoader(ds, 64, threads=0, **same)
        whole.set_epoch(3)
        expected = pairs(whole)
        assert [y for y, _ in expected] == order(ds, epoch=3, **same).tolist()
        assert len({number for _, number in expected}) == len(expected) == (epoch_size or N)

        seen, state = [], None
        back_ends = [{"threads": 0}, {"threads": 2}, {"threads": 1}]
        if epoch_size is None:  # a fork takes the most time here
            back_ends[-1] = {"workers": int(rng.integers(1, 3)), "multiprocessing_context": "fork"}
        for steps, back_end in zip((*rng.integers(1, 3, size=2), None), rng.permutation(back_ends), strict=True):
            world, size = int(rng.integers(1, 3 if "workers" in back_end else 6)), int(rng.integers(1, 5))
            shares = []
            for rank in range(world):
                loader = ShardLoader(ds, size, rank=rank, world_size=world, even=False, **back_end, **same)
                if state:
                    loader.load_state_dict(state)
                loader.set_epoch(3)
                shares.append(pairs(itertools.islice(loader, steps)))
            seen += [pair for step in itertools.zip_longest(*shares) for pair in step if pair]
            state = json.loads(json.dumps(loader.state_dict()))
        assert seen == expected


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_of_nothing_and_of_one_sample(ds, name):
    assert order(ds.select(rows=[]), ORDERS[name]).tolist() == []
    assert order(ds.select(rows=[5]), ORDERS[name], rank=1, world_size=2, even=True).tolist() == [0]


@pytest.mark.parametrize("name", list(ORDERS)[1:])
def test_an_order_changes_with_seed_and_epoch_and_survives_pickling(ds, name):
    assert len({tuple(order(ds, ORDERS[name], epoch, seed=seed)) for seed in range(3) for epoch in range(3)}) == 9
    copy = pickle.loads(pickle.dumps(ShardSampler(ds, ORDERS[name])))
    assert list(copy) == order(ds, ORDERS[name]).tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stream", [70, 58, 46, 93, 13, 74, 28, 77, 31, 9]),
        ("weighted", [51, 55, 59, 19, 31, 70, 39, 46, 85, 55]),
        ("balanced", [96, 100, 90, 97, 94, 80, 88, 21, 75, 90]),
        ("bucketed", [2, 1, 82, 60, 10, 98, 3, 37, 74, 40]),
        ("bucketed by steps", [86, 20, 76, 52, 5, 12, 86, 33, 80, 77]),
    ],
)
def test_the_later_orders_never_change(ds, name, expected):
    """Checkpoints rely on them, across releases and numpy versions."""
    assert order(ds, ORDERS[name], 2, seed=7, block_size=2, epoch_size=2 * N)[::21].tolist() == expected


def test_long_orders_never_change():
    lengths = np.arange(200_000) * 7919 % 1000
    assert order(range(200_000), Bucketed(lengths))[::40_000].tolist() == [74158, 126980, 31808, 5861, 144890]
    assert order(range(200_000), "stream", block_size=16)[::40_000].tolist() == [182195, 211, 73370, 17285, 7663]


def test_draws_never_change(shards):
    loader = ShardLoader(ShardDataset(shards, fields=["y"], transform=draw), 2, seed=7)
    assert next(iter(loader))["draw"].tolist() == [3613612444880125027, 479220146835232435]


def test_a_state_is_refused_for_an_order_with_other_parameters(ds):
    variants = [{"shuffle": shuffle} for shuffle in ORDERS.values()]
    variants += [{"shuffle": Weighted(np.ones(N))}, {"shuffle": Balanced("label", {0: 1, 1: 1, 2: 2})}]
    variants += [{"shuffle": Balanced(LABELS[::-1])}, {"shuffle": Bucketed(LABELS)}, {"epoch_size": 5}]
    loaders = [ShardLoader(ds, 4, **variant) for variant in variants]
    for saved, loaded in itertools.permutations(loaders, 2):
        with pytest.raises(H5ConvertError, match=r"saved with (shuffle|epoch_size)="):
            loaded.load_state_dict(saved.state_dict())


def test_a_short_epoch_is_the_start_of_the_order_and_a_long_one_goes_round_in_new_orders(ds):
    assert order(ds, True, 4, epoch_size=30).tolist() == order(ds, True, 4)[:30].tolist()
    laps = order(ds, True, 4, epoch_size=3 * N).reshape(3, N)
    assert (np.sort(laps) == np.arange(N)).all()
    assert len({*map(tuple, laps), tuple(order(ds, True, 5))}) == 4
    assert len(ShardLoader(ds, 8, epoch_size=33, rank=1, world_size=2)) == 3


def test_weighted_draws_each_sample_as_often_as_its_weight(ds):
    weights = np.arange(N) % 4
    counts = np.bincount(order(ds, Weighted("weight"), epoch_size=30_000), minlength=N)
    expected = 30_000 * weights / weights.sum()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
    assert order(ds, Weighted(weights.tolist())).tolist() == order(ds, Weighted("weight")).tolist()


@pytest.mark.parametrize(
    ("shuffle", "shares"),
    [
        (Balanced("label"), [1, 1, 1]),
        (Balanced("name"), [1, 1, 1]),
        (Balanced("label", {0: 1, 1: 3, 2: 0}), [1, 3, 0]),
        (Balanced("label", {"cat": 0.1, "dog": 0.2, "owl": 0.7}), [1, 2, 7]),
        (Balanced("name", {"a": 0, "b": 1, "é": 1, "absent": 0}), [0, 1, 1]),
    ],
)
def test_balanced_gives_each_value_its_share_and_each_of_its_samples_their_turn(ds, shuffle, shares):
    for epoch in range(3):
        counts = np.bincount(order(ds, shuffle, epoch), minlength=N)
        assert np.abs(np.bincount(LABELS, counts) - N * np.array(shares) / sum(shares)).max() < 1
        assert max(np.ptp(counts[label == LABELS]) for label in range(3)) <= 1


def test_balanced_reaches_every_sample_of_a_common_value_and_a_share_below_one_sample(ds):
    assert set(order(ds, Balanced("label"), epoch_size=30 * N)) == set(range(N))
    rare = LABELS[order(ds, Balanced("label", {0: 300, 1: 0, 2: 1}), epoch_size=300 * N)] == 2
    assert 70 < rare.sum() < 130


def test_balanced_warns_of_a_value_that_has_no_share(ds):
    with pytest.warns(H5ConvertWarning, match="no share for 2"):
        assert set(LABELS[order(ds, Balanced("label", {0: 1, 1: 1}))]) == {0, 1}


def test_more_blocks_than_memory_can_hold_are_refused():
    with pytest.raises(H5ConvertError, match="larger block_size"):
        next(iter(ShardSampler(range(10**13), "stream")))


def test_the_block_order_mixes_16_whole_blocks_at_a_time_and_never_changes():
    orders = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        size, block_size = int(rng.integers(1, 5000)), int(rng.integers(1, 80))
        whole = order(range(size), "block", seed=seed, block_size=block_size)
        assert sorted(whole) == list(range(size))
        blocks, sizes = whole // block_size, np.bincount(whole // block_size)
        while len(blocks):
            mixed = list(dict.fromkeys(blocks.tolist()))[:16]
            window, blocks = np.split(blocks, [sizes[mixed].sum()])
            assert set(window) == set(mixed)
        ranks = {"rank": size // 7, "world_size": size // 3 + 1, "even": False}  # a few positions that lie far apart
        scattered = order(range(size), "block", seed=seed, block_size=block_size, **ranks)
        assert scattered.tolist() == whole[size // 7 :: size // 3 + 1].tolist()
        orders.append(whole.tolist())
    assert hashlib.sha256(json.dumps(orders).encode()).hexdigest()[:16] == "a9cb134091e4df58"


def test_fields_are_read_through_views_and_wrappers(ds):
    rows = np.arange(N)[::-2]
    expected = order(rows, Balanced(LABELS[rows])).tolist()
    halves = [ds.select(rows=rows[:9]), ds.select(rows=rows[9:])]
    for data in (ds.select(rows=rows), Subset(ds, rows.tolist()), Concat(halves), ConcatDataset(halves)):
        assert order(data, Balanced("label")).tolist() == expected
        assert order(data, Bucketed("tokens")).tolist() == order(rows, Bucketed(LENGTHS[rows])).tolist()


def test_balanced_mixes_the_parts_of_a_concat(ds):
    both = ds.select(rows=slice(0, 95)) + ds.select(rows=slice(96, None))
    batch = next(iter(ShardLoader(both, 100, Balanced("_dataset", {0: 3, 1: 1}))))
    assert batch["_dataset"].sum() == (batch["y"] > 95).sum() == 25


def fill(lengths, indices, step):
    steps = np.split(lengths[indices], range(step, len(indices), step))
    return lengths.sum() / sum(len(each) * each.max() for each in steps)


@pytest.mark.parametrize(("samples", "sigma", "steps"), [(20_000, 0.7, (32, 50, 128)), (200_000, 1, (100, 256))])
def test_bucketed_fills_its_steps_with_other_batches_in_each_epoch(samples, sigma, steps):
    lengths = np.random.default_rng(0).lognormal(5, sigma, samples).astype(int)
    first, second = (order(lengths, Bucketed(lengths), epoch) for epoch in range(2))
    assert (np.sort(first) == np.arange(samples)).all()
    assert min(fill(lengths, first, step) for step in steps) >= 0.9
    batch_in_first = np.argsort(first) // 32
    together_again = [Counter(batch).most_common(1)[0][1] for batch in batch_in_first[second].reshape(-1, 32)]
    assert np.mean(together_again) < 16


def test_bucketed_with_a_step_gives_the_steps_at_random(limits):
    limits(sorted_samples=10_000)
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 35_001).astype(int)
    indices = order(lengths, Bucketed(lengths, step=48))
    assert (np.sort(indices) == np.arange(len(lengths))).all()
    assert fill(lengths, indices, 48) >= 0.9
    longest = np.log(lengths[indices[:34_992]].reshape(-1, 48).max(axis=1))
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.15


def fetches(runs, room):
    """How often a cache that holds the `room` runs that were used last has to fetch one."""
    cache, count = {}, 0
    for run in runs.tolist():
        count += cache.pop(run, None) is None
        cache[run] = True
        if len(cache) > room:
            del cache[next(iter(cache))]
    return count


@pytest.mark.parametrize(("samples", "run"), [(16_000, 32), (9_973, 40), (40_000, 8)])
@pytest.mark.parametrize("nodes", [1, 4])
def test_stream_fetches_each_run_about_once_through_a_cache_of_a_quarter(samples, run, nodes):
    shares = [order(range(samples), "stream", block_size=run, rank=rank, world_size=nodes) for rank in range(nodes)]
    assert set(np.concatenate(shares)) == set(range(samples))
    assert sum(fetches(share // run, samples // run // 4) for share in shares) < 1.05 * samples / run


def test_stream_is_a_permutation_of_any_size_that_mixes_sorted_classes():
    for size in (*range(1, 90, 7), 479, 961, 2_000):
        assert sorted(order(range(size), "stream", block_size=1 + size % 3)) == list(range(size))
    classes = order(range(16_000), "stream", block_size=32)[:15_872].reshape(-1, 256) // 160
    assert np.mean([len(set(batch)) for batch in classes]) > 35


def test_stream_goes_by_stored_rows_in_views_windows_and_concats(tmp_path):
    convert([write(tmp_path / "a.h5", {"x": np.zeros((2_000, 8_192), "u1")})], tmp_path / "out")
    ds = ShardDataset(tmp_path / "out", fields=["_index"])
    scattered = ds.select(rows=np.random.default_rng(0).permutation(2_000)[:1_500])
    for data in (ds, scattered, Windows(ds, 1, stride=3), Concat([ds.split([0.5, 0.5])[0], ds])):
        indices = order(data, "stream")
        assert sorted(indices) == list(range(len(data)))
        found = data.take(indices)
        runs = found["_index"].reshape(-1) // 32 + 1000 * found.get("_dataset", 0)
        assert fetches(runs, len(set(runs)) // 4) < 1.1 * len(set(runs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": Weighted([1, 2])}, "each of the 101 samples"),
        ({"shuffle": Weighted(-np.ones(N))}, "negative"),
        ({"shuffle": Weighted(np.full(N, np.nan))}, "finite"),
        ({"shuffle": Weighted(np.zeros(N))}, "all 0"),
        ({"shuffle": Weighted("name")}, "real numbers"),
        ({"shuffle": Weighted("wieght")}, "weight"),
        ({"shuffle": Balanced("tokens")}, "ragged"),
        ({"shuffle": Balanced("label", {0: 1, 1: 1, 2: 1, 7: 1})}, "share for 7"),
        ({"shuffle": Bucketed("label")}, "length"),
        ({"shuffle": Bucketed(np.ones(N) / 2)}, "integers"),
        ({"shuffle": Balanced}, "shuffle must be"),
        ({"shuffle": np.ones(N)}, "shuffle must be"),
        ({"epoch_size": 0}, "epoch_size"),
    ],
)
def test_refusals(ds, options, message):
    with pytest.raises(H5ConvertError, match=message):
        ShardSampler(ds, **options)
