"""The orders of ShardSampler: exact over ranks, resumable, fair and fixed for good."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from support import write
from torch.utils.data import ConcatDataset, DistributedSampler, Subset

from h5convert import H5ConvertError, ShardDataset, ShardSampler, Windows, convert

MODES = [False, True, "block", "segment"]
LENGTHS = [7, 0, 1, 30, 12, 51]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampler")
    source = write(folder / "a.h5", {"x": np.arange(101), "at": np.cumsum([0, *LENGTHS])})
    convert([source], folder / "out", fields=["x"], segments="offsets:at")
    return ShardDataset(folder / "out", fields=["x", "_segment"])


@pytest.fixture(params=["whole", "scattered", "tiny", "empty", "windows"])
def data(request, ds):
    return {
        "whole": ds,
        "scattered": ds.select(rows=np.random.default_rng(0).permutation(101)[:60]),
        "tiny": ds.select(rows=slice(6, 8)),
        "empty": ds.select(rows=[]),
        "windows": Windows(ds, 4, stride=2),
    }[request.param]


def order(data, shuffle=True, epoch=0, consumed=0, block_size=3, **options):
    sampler = ShardSampler(data, shuffle, block_size=block_size, **options)
    sampler.set_epoch(epoch, consumed)
    length = len(sampler)
    indices = list(sampler)
    assert len(indices) == length
    return indices


def interleaved(shares):
    return [index for step in itertools.zip_longest(*shares) for index in step if index is not None]


@pytest.mark.parametrize("shuffle", MODES)
def test_any_number_of_ranks_takes_each_sample_once_from_anywhere_on(data, shuffle):
    rng = np.random.default_rng(0)
    for world, consumed in zip([1, 2, 3, 5, 4], [0, 0, *rng.integers(len(data) + 1, size=2), len(data)], strict=True):
        options = {"seed": rng.integers(99), "epoch": rng.integers(99)}
        whole = order(data, shuffle, **options)
        assert sorted(whole) == list(range(len(data)))
        options |= {"consumed": consumed, "world_size": world}
        exact, even = (
            [order(data, shuffle, rank=rank, even=even, **options) for rank in range(world)] for even in (False, True)
        )
        left = whole[consumed:]
        assert interleaved(exact) == interleaved(even)[: len(left)] == left
        assert {len(share) for share in even} == {-(-len(left) // world)}
        assert set(interleaved(even)) <= set(whole)


def test_the_default_is_even_only_when_shuffling(ds):
    assert [len(order(ds, shuffle, rank=1, world_size=2)) for shuffle in MODES] == [50, 51, 51, 51]


@pytest.mark.parametrize("shuffle", MODES[1:])
def test_seed_and_epoch_each_change_the_order(ds, shuffle):
    orders = {tuple(order(ds, shuffle, seed=seed, epoch=epoch)) for seed in (-1, 0, 1, 2**70 + 2) for epoch in range(3)}
    assert len(orders) == 12


def test_the_segment_shuffle_finishes_a_segment_before_the_next(data):
    segments = data.take(order(data, "segment"))["_segment"]
    visits = [segment for segment, _ in itertools.groupby(np.ravel(each)[0] for each in segments)]
    assert len(visits) == len(set(visits))


def test_the_block_shuffle_mixes_a_few_blocks_at_a_time():
    blocks = np.array(order(range(10_240), "block", block_size=32)).reshape(-1, 16 * 32) // 32
    assert {len(set(window)) for window in blocks} == {16}
    assert np.mean(np.diff(blocks) == 0) < 0.1
    assert abs(np.corrcoef(blocks.mean(axis=1), range(len(blocks)))[0, 1]) < 0.6


def chi_squared(counts):
    """How many standard deviations the counts are from an even spread."""
    counts = np.ravel(counts)
    return (((counts - counts.mean()) ** 2 / counts.mean()).sum() - counts.size) / np.sqrt(2 * counts.size)


def test_every_order_of_a_few_samples_is_as_likely():
    seen = Counter(tuple(order(range(4), epoch=epoch)) for epoch in range(720))
    assert len(seen) == 24
    assert chi_squared(list(seen.values())) < 4


@pytest.mark.parametrize("size", [17, 100])
def test_a_sample_is_as_likely_anywhere_and_behind_any_other(size):
    orders = np.array([order(range(size), epoch=epoch) for epoch in range(600)])
    assert chi_squared([np.bincount(place, minlength=size) for place in orders.T]) < 4
    assert chi_squared(np.bincount((np.diff(orders) % size).ravel())[1:]) < 4


def test_a_long_order_has_no_pattern():
    indices = np.array(order(range(100_000)))
    for other in (np.arange(100_000), np.roll(indices, 1), np.roll(indices, 256), order(range(100_000), epoch=1)):
        assert chi_squared(np.histogram2d(indices, other, 20)[0]) < 4
        assert chi_squared(np.histogram2d(indices % 16, np.array(other) % 16, 16)[0]) < 4


@pytest.mark.parametrize(
    ("shuffle", "expected"),
    [
        (True, [97, 51, 22, 55, 83, 64, 76, 75, 30, 1, 41, 61]),
        ("block", [33, 58, 18, 32, 28, 36, 84, 4, 24, 88, 80, 93]),
        ("segment", [7, 40, 46, 88, 89, 70, 51, 84, 13, 31, 11, 15]),
    ],
)
def test_orders_never_change(ds, shuffle, expected, tuning):
    """Checkpoints rely on them, across releases and numpy versions."""
    assert order(ds, shuffle, seed=7, epoch=2)[::9] == expected


@pytest.mark.parametrize(
    ("kind", "shuffle", "block_size", "identity", "start"),
    [
        ("whole", False, None, "44ee4bd6f59e586056d58ef1cd2e5f8e", [0, 1, 2, 3, 4, 5]),
        ("whole", "block", 262144, "44ee4bd6f59e586056d58ef1cd2e5f8e", [92, 62, 88, 12, 63, 69]),
        ("view", True, None, "5a4fcc171ebef55aac53dbe74a3adb5b", [12, 25, 7, 6, 17, 24]),
        ("view", "segment", None, "5a4fcc171ebef55aac53dbe74a3adb5b", [31, 32, 33, 18, 19, 20]),
        ("windows", "block", 262144, "4d5eb01ec04e1a0846cd59f85ac55d8f", [11, 39, 44, 26, 3, 28]),
        ("windows", "segment", None, "4d5eb01ec04e1a0846cd59f85ac55d8f", [0, 1, 17, 18, 19, 20]),
        ("subset", True, None, "abb4396456cad5d3168d1b46da79c75c", [1, 0, 2]),
        ("concat", "block", 1024, "57855e73c12b32077f789eba5caca022", [98, 72, 83, 151, 40, 95]),
    ],
)
def test_states_are_those_of_the_first_release(ds, kind, shuffle, block_size, identity, start):
    data = {
        "whole": ds,
        "view": ds.select(rows=np.arange(101)[::-3]),
        "windows": Windows(ds, 4, stride=2),
        "subset": Subset(ds, [5, 3, 9]),
        "concat": ConcatDataset([ds, ds]),
    }[kind]
    state = {"epoch": 2, "consumed": 2, "data": identity, "shuffle": shuffle, "seed": 7, "block_size": block_size}
    indices = iter(ShardSampler(data, shuffle, seed=7))
    indices.load_state_dict(state)
    assert indices.state_dict() == state
    assert list(itertools.islice(indices, 4)) == start[2:]


def test_it_is_a_distributed_sampler_with_the_same_attributes():
    ours, theirs = ShardSampler(range(11), rank=1, world_size=2), DistributedSampler(range(11), 2, 1)
    assert isinstance(ours, DistributedSampler)
    assert vars(theirs).items() <= vars(ours).items()


def test_a_huge_epoch_starts_without_a_list_of_its_indices():
    tracemalloc.start()
    first = list(itertools.islice(ShardSampler(range(10**12)), 3))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert first == [92130158319, 635643247359, 975320440594]
    assert peak < 20 << 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "blocks"}, '"block"'),
        ({"shuffle": "segment"}, "ShardDataset"),
        ({"shuffle": "block", "block_size": 0}, "block_size"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"world_size": 2}, "rank"),
        ({"rank": 1}, "world_size"),
        ({"consumed": 11}, "consumed"),
        ({"consumed": -1}, "consumed"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(H5ConvertError, match=message):
        order(range(10), **options)
