"""Each new pass is the next epoch, of this rank's samples, and a run repeats or resumes exactly."""

import contextlib
import itertools
import json
import random
import time
import warnings

import numpy as np
import pytest
import torch
from support import write
from torch.utils.data import DataLoader

from h5convert import H5ConvertError, ShardDataset, ShardLoader, ShardSampler, convert

SAMPLES = 24
QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    convert(write(folder / "a.h5", {"y": np.arange(SAMPLES)}), folder / "out")
    return folder / "out"


@pytest.fixture
def ds(shards):
    return ShardDataset(shards)


def order(epoch):
    sampler = ShardSampler(range(SAMPLES), rank=0, world_size=1)
    sampler.set_epoch(epoch)
    return list(sampler)


def rows(loader, steps=None):
    """Those of one pass, which is left after these steps."""
    return [row for batch in itertools.islice(loader, steps) for row in batch["y"].reshape(-1).tolist()]


def stock(ds, **options):
    return DataLoader(ds, 4, sampler=ShardSampler(ds), **options)


def stateful(ds, **options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    with warnings.catch_warnings(action="ignore"):
        return loaders.StatefulDataLoader(ds, 4, sampler=ShardSampler(ds), **options)


def through_fabric(ds):
    return pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1).setup_dataloaders(stock(ds))


def through_accelerate(ds):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(stock(ds))


LOADERS = {
    "threads": lambda ds: ShardLoader(ds, 4),
    "no threads": lambda ds: ShardLoader(ds, 4, threads=0),
    "workers": lambda ds: ShardLoader(ds, 4, workers=1),
    "DataLoader": stock,
    "DataLoader with workers": lambda ds: stock(ds, num_workers=1),
    "DataLoader with lasting workers": lambda ds: stock(ds, num_workers=1, persistent_workers=True),
    "StatefulDataLoader": stateful,
    "StatefulDataLoader with workers": lambda ds: stateful(ds, num_workers=1),
    "Fabric": through_fabric,
    "Accelerate": through_accelerate,
}


def some(*names):
    return pytest.mark.parametrize("make", [LOADERS[name] for name in names], ids=names)


@some(*LOADERS)
@pytest.mark.filterwarnings("error::h5convert.H5ConvertWarning")
@pytest.mark.slow
def test_each_pass_is_the_next_epoch_whether_or_not_the_last_was_finished(ds, make):
    loader = make(ds)
    for epoch, steps in enumerate([2, 2, None, 6, None, 1, 1]):
        assert len(loader) == 6
        assert rows(loader, steps) == order(epoch)[: steps and 4 * steps]


def test_a_data_loader_that_asks_twice_for_an_iterator_skips_no_epoch(ds):
    loader = DataLoader(ds, batch_size=None, sampler=ShardSampler(ds), num_workers=1)
    assert [rows(loader, 3) for _ in range(3)] == [order(epoch)[:3] for epoch in range(3)]


def test_a_pass_that_is_still_open_does_not_hold_back_or_disturb_the_next(ds):
    loader = ShardLoader(ds, 4)
    first = iter(loader)
    assert rows(first, 1) == order(0)[:4]
    assert rows(loader, 1) == order(1)[:4]
    del first
    assert rows(loader) == order(2)


def test_ranks_that_leave_a_pass_early_stay_in_one_epoch(ds):
    ranks = [ShardLoader(ds, 4, rank=rank, world_size=2) for rank in range(2)]
    for epoch in range(3):
        for rank, loader in enumerate(ranks):
            assert rows(loader, 2 + rank) == order(epoch)[rank::2][: 8 + 4 * rank]


def test_an_unshuffled_pass_starts_from_the_top_with_new_random_draws(ds):
    ds.transform = lambda sample, rng: sample | {"draw": rng.random()}
    loader = ShardLoader(ds, 4, shuffle=False)
    first, second = (next(iter(loader)) for _ in range(2))
    assert first["y"].tolist() == second["y"].tolist() == [0, 1, 2, 3]
    assert not set(first["draw"].tolist()) & set(second["draw"].tolist())


@some("threads", "DataLoader")
def test_set_epoch_decides_the_next_pass_and_later_ones_go_on_from_there(ds, make):
    loader = make(ds)
    rows(loader, 1)
    loader.sampler.set_epoch(5)
    assert [rows(loader, 2), rows(loader), rows(loader)] == [order(5)[:8], order(6), order(7)]


@some("threads", "DataLoader")
@pytest.mark.parametrize("epochs", [[0, 0, 0], [3, 3, 3], [0, 1, 2], [4, 2, 2]], ids=str)
def test_set_epoch_before_each_pass_gives_just_those_epochs(ds, make, epochs):
    loader = make(ds)
    for epoch, steps in zip(epochs, [2, None, 2], strict=True):
        loader.sampler.set_epoch(epoch)
        assert rows(loader, steps) == order(epoch)[: steps and 4 * steps]


@pytest.mark.parametrize("taken", [3, None], ids=["left early", "finished"])
def test_consumed_holds_for_one_pass(ds, taken):
    sampler = ShardSampler(ds)
    sampler.set_epoch(2, consumed=10)
    assert len(sampler) == SAMPLES - 10
    assert list(itertools.islice(sampler, taken)) == order(2)[10:][:taken]
    assert list(sampler) == order(3)
    assert len(sampler) == SAMPLES


@some("threads", "StatefulDataLoader", "StatefulDataLoader with workers")
@pytest.mark.parametrize("steps", [1, None], ids=["left early", "finished"])
def test_a_state_decides_the_next_pass_and_later_ones_go_on_from_there(ds, make, steps):
    loader = make(ds)
    rows(loader, 1), rows(loader)
    third = iter(loader)
    rows(third, 2)

    resumed = make(ds)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed, steps) == order(2)[8:][: steps and 4]
    assert [rows(resumed, 1), rows(resumed)] == [order(3)[:4], order(4)]


@some("threads", "StatefulDataLoader", "StatefulDataLoader with workers")
def test_a_state_from_between_two_epochs_goes_on_with_the_next(ds, make):
    loader = make(ds)
    rows(loader), rows(loader)

    resumed = make(ds)
    resumed.load_state_dict(loader.state_dict())
    assert [rows(resumed), rows(resumed)] == [order(2), order(3)]


def test_a_state_is_plain_json_and_taking_it_changes_nothing(ds):
    loader, seen = ShardLoader(ds, 4), []
    for _ in range(2):
        loader.state_dict()
        for batch in itertools.islice(loader, 2):
            seen += batch["y"].tolist()
            state = loader.state_dict()
            assert json.loads(json.dumps(state)) == state
    assert seen == order(0)[:8] + order(1)[:8]


def fit(loaders, checkpoint=None, **trainer):
    """For each step under Lightning, the rows from each loader."""
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batches):
            seen.append([batch["y"].tolist() for batch in batches])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer["enable_checkpointing"] = "callbacks" in trainer
    lightning.Trainer(accelerator="cpu", max_epochs=3, **QUIET, **trainer).fit(Model(), loaders, ckpt_path=checkpoint)
    return seen


@pytest.mark.filterwarnings("ignore")
@some("threads", "DataLoader", "DataLoader with workers")
def test_lightning_takes_a_new_order_after_a_limited_number_of_steps(ds, make):
    seen = fit([make(ds)], limit_train_batches=2)
    assert [row for (batch,) in seen for row in batch] == order(0)[:8] + order(1)[:8] + order(2)[:8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("batch_sizes", "options"),
    [((5, 12), {}), ((6, 8), {}), ((6,), {"limit_train_batches": 3})],
    ids=["two and a half passes", "a pass and one step", "one loader with a limit"],
)
def test_lightning_resumes_exactly_at_any_step_of_a_loader_that_it_cycles(ds, tmp_path, batch_sizes, options):
    saver = pytest.importorskip("lightning.pytorch.callbacks").ModelCheckpoint

    def loaders():
        return [ShardLoader(ds, size, seed=size) for size in batch_sizes]

    whole = fit(loaders(), callbacks=[saver(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)], **options)
    steps = range(1, len(whole) * 2 // 3 + 1)
    assert [step for step in steps if fit(loaders(), tmp_path / f"step={step}.ckpt", **options) != whole[step:]] == []


@contextlib.contextmanager
def process_group(rank):
    """Of two ranks, with no second process."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=fake.FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@some("threads", "workers", "DataLoader")
@pytest.mark.parametrize("passes_before", [0, 1])
def test_a_loader_made_before_the_process_group_takes_its_share_or_refuses(ds, make, passes_before):
    loader = make(ds)
    for _ in range(passes_before):
        rows(loader)
    with process_group(rank=1):
        try:
            seen = rows(loader)
        except H5ConvertError as refusal:
            assert "rank=" in str(refusal)
        else:
            assert seen == order(passes_before)[1::2]


@pytest.mark.parametrize(("rank", "world_size"), [(1, 2), (0, 1)])
def test_ranks_that_were_given_hold_in_a_later_process_group(ds, rank, world_size):
    ranks = {"rank": rank, "world_size": world_size}
    loader, sampler = ShardLoader(ds, 4, **ranks), ShardSampler(ds, **ranks)
    with process_group(rank=1):
        assert rows(loader) == list(sampler) == order(0)[rank::world_size]


GENERATORS = {
    "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
    "numpy": (np.random.seed, np.random.rand),
    "random": (random.seed, random.random),
}


@pytest.mark.parametrize(("seed", "draw"), GENERATORS.values(), ids=GENERATORS)
@pytest.mark.parametrize("where", ["transform", "batch_transform"])
def test_seeded_draws_in_a_transform_repeat_or_the_remedy_is_named(shards, seed, draw, where):
    def run(delay):
        """The delay stands for whatever else the machine is doing."""

        def jitter(values):
            time.sleep(delay if 0 in np.ravel(values["y"]) else 0)
            return values | {"draw": np.full(np.shape(values["y"]), draw())}

        ds = ShardDataset(shards, transform=jitter if where == "transform" else None)
        loader = ShardLoader(ds, 4, shuffle=False, batch_transform=None if where == "transform" else jitter)
        seed(0)
        return [(batch["draw"].tolist(), draw()) for batch in loader]  # the loop draws too, as dropout does

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            repeats, said = run(0) == run(0.05), " ".join(str(each.message) for each in warned)
        except H5ConvertError as refusal:
            repeats, said = False, str(refusal)
    assert repeats or ("rng" in said and "workers" in said)


@pytest.mark.filterwarnings("error::h5convert.H5ConvertWarning")
@pytest.mark.parametrize(
    "transform", [lambda sample: sample, lambda sample, rng: sample | {"draw": rng.random()}], ids=["no draws", "rng"]
)
def test_a_loop_that_draws_is_not_blamed_on_the_transform(ds, transform):
    ds.transform = transform
    for _ in ShardLoader(ds, 4):
        torch.rand(()), np.random.rand(), random.random()
