"""StatefulDataLoader, Lightning, Accelerate and transformers; and two real ranks under torch.distributed."""

import functools
import importlib.util
import itertools
import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from support import write
from torch.utils.data import DataLoader

from h5convert import Bucketed, H5ConvertError, ShardDataset, ShardLoader, ShardSampler, convert, pad_collate

pytestmark = pytest.mark.slow

SAMPLES = 23


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    convert([write(folder / "a.h5", {"y": np.arange(SAMPLES)})], folder / "out")
    return folder / "out"


def order(epoch, **options):
    sampler = ShardSampler(range(SAMPLES), **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def rows(batches):
    return [row for batch in batches for row in batch["y"].tolist()]


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 2])
class TestStatefulDataLoader:
    @pytest.fixture
    def make(self, shards, workers):
        stateful = pytest.importorskip("torchdata.stateful_dataloader")

        def make(state=None):
            ds = ShardDataset(shards)
            loader = stateful.StatefulDataLoader(ds, batch_size=4, sampler=ShardSampler(ds), num_workers=workers)
            if state:
                loader.load_state_dict(state)
            return loader

        return make

    def epoch(self, loader, number, steps=None):
        loader.sampler.set_epoch(number)
        return rows(itertools.islice(loader, steps))

    def test_resumes_twice_within_an_epoch(self, make):
        seen, state = [], None
        for steps in (2, 1, None):
            loader = make(state)
            seen += self.epoch(loader, 1, steps)
            state = loader.state_dict()
        assert seen == order(1)
        assert self.epoch(loader, 2) == order(2)

    def test_resumes_after_an_epoch(self, make):
        loader = make()
        self.epoch(loader, 1)
        assert self.epoch(make(loader.state_dict()), 2) == order(2)

    def test_resumes_at_the_last_batch(self, make):
        loader = make()
        self.epoch(loader, 1, steps=6)
        resumed = make(loader.state_dict())
        assert self.epoch(resumed, 1) == []
        assert self.epoch(resumed, 2) == order(2)


def with_plain_ddp(ds):
    errors = []
    for make in (lambda: ShardSampler(ds), lambda: ShardLoader(ds, 4)):
        with pytest.raises(H5ConvertError) as error:
            make()
        errors.append(str(error.value))
    ranks = {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    found = {"errors": errors, "exact": rows(ShardLoader(ds, 4, even=False, **ranks))}
    sampled = DataLoader(ds, batch_size=1, sampler=ShardSampler(ds, **ranks))
    for name, loader in {"sampler": sampled, "loader": ShardLoader(ds, 1, **ranks)}.items():
        found[name] = []
        for batch in loader:
            found[name] += batch["y"].tolist()
            torch.distributed.barrier()  # hangs unless the ranks take as many steps
    return found


def fit(make, trainer, **options):
    """The rows that Lightning trains on, from the loader that `make(rank=, world_size=)` gives."""
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def train_dataloader(self):
            return make(rank=self.trainer.global_rank, world_size=self.trainer.world_size)

        def training_step(self, batch):
            self.seen += batch["y"].tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, quiet = Model(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", **quiet, **trainer).fit(model, **options)
    return model.seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("checkpoint", "done"), [("step=5", 29), ("step=8", 46), ("epoch=1", 46)])
@pytest.mark.parametrize("kind", ["ShardLoader", "StatefulDataLoader"])
def test_lightning_resumes(shards, tmp_path, kind, checkpoint, done):
    saver = pytest.importorskip("lightning.pytorch.callbacks").ModelCheckpoint
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    ds = ShardDataset(shards)

    def make(**ranks):
        return ShardLoader(ds, 6) if kind == "ShardLoader" else stateful(ds, 6, sampler=ShardSampler(ds))

    savers = [saver(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1), saver(tmp_path, "{epoch}")]
    fit(make, {"max_epochs": 2, "callbacks": savers})
    seen = fit(make, {"max_epochs": 4, "enable_checkpointing": False}, ckpt_path=tmp_path / f"{checkpoint}.ckpt")
    assert seen == [row for epoch in range(4) for row in order(epoch)][done:]


LOADERS = {
    "threads": lambda ds, shuffle: ShardLoader(ds, 4, shuffle),
    "workers": lambda ds, shuffle: ShardLoader(ds, 4, shuffle, workers=1),
    "stock": lambda ds, shuffle: DataLoader(ds, 4, sampler=ShardSampler(ds, shuffle)),
    "lists": lambda ds, shuffle: DataLoader(ds, 4, sampler=ShardSampler(ds, shuffle), collate_fn=lambda batch: batch),
    "our lists": lambda ds, shuffle: ShardLoader(ds, 4, shuffle, collate_fn=lambda batch: batch),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_fits_with_validation_and_tests_and_predicts(shards, kind):
    lightning = pytest.importorskip("lightning")
    seen = {"train": [], "validation": [], "test": []}

    def note(stage, batch):
        found = [int(sample["y"]) for sample in batch] if "lists" in kind else batch["y"].tolist()
        seen.get(stage, []).extend(found)
        return found

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            note("train", batch)
            return self.weight.sum()

        def validation_step(self, batch):
            note("validation", batch)

        def test_step(self, batch):
            note("test", batch)

        def predict_step(self, batch):
            return note("predict", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    ds, model, every = ShardDataset(shards), Model(), list(range(SAMPLES))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **quiet)
    in_order = LOADERS[kind](ds, False)
    trainer.fit(model, LOADERS[kind](ds, True), in_order)
    trainer.test(model, in_order, verbose=False)
    predicted = trainer.predict(model, in_order)
    assert seen["train"] == order(0) + order(1)
    assert seen["validation"] == every[:8] + every + every, "two batches for the sanity check, then each epoch"
    assert seen["test"] == [y for batch in predicted for y in batch] == every


def resumed_with_accelerate(accelerator, ds):
    """What is seen in the rest of epoch 2, from its second step on, and in the first two steps of two more epochs."""

    def prepared():
        sampler = ShardSampler(ds, rank=0, world_size=1)
        return sampler, accelerator.prepare(DataLoader(ds, batch_size=4, sampler=sampler))

    sampler, loader = prepared()
    sampler.set_epoch(2, consumed=4 * accelerator.num_processes)
    through_the_sampler = [rows(loader)]
    for epoch in (3, 4):
        sampler.set_epoch(epoch)
        through_the_sampler.append(rows(itertools.islice(loader, 2)))

    _, loader = prepared()
    loader.set_epoch(2)
    through_the_loader = [rows(accelerator.skip_first_batches(loader, 1))]
    for epoch in (3, 4):
        loader.set_epoch(epoch)
        through_the_loader.append(rows(itertools.islice(loader, 2)))
    return [through_the_sampler, through_the_loader]


def test_accelerate_resumes_and_takes_a_new_order_after_a_fixed_number_of_steps(shards):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    expected = [order(2)[4:], order(3)[:8], order(4)[:8]]
    assert resumed_with_accelerate(accelerator, ShardDataset(shards)) == [expected, expected]


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """Sentence n repeats the token n + 1."""
    folder = tmp_path_factory.mktemp("sentences")
    tokens = np.array([np.full(1 + n * 5 % 7, n + 1) for n in range(SAMPLES)], h5py.vlen_dtype("i8"))
    convert([write(folder / "a.h5", {"input_ids": tokens, "labels": np.arange(SAMPLES) % 2})], folder / "out")
    return folder / "out"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collator", ["with padding", "language modelling", "pad_collate", "ShardLoader"])
def test_the_trainer_of_transformers(sentences, tmp_path, collator):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(n): n for n in range(32)}, "31")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="0")
    padding = functools.partial(pad_collate, mask={"input_ids": "attention_mask"})
    sizes = {"vocab_size": 32, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.BertConfig(num_attention_heads=1, **sizes)
    if collator == "language modelling":
        ds, model = ShardDataset(sentences, "input_ids"), transformers.BertForMaskedLM(config)
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        ds, model = ShardDataset(sentences), transformers.BertForSequenceClassification(config)
        collate = transformers.DataCollatorWithPadding(tokenizer) if collator == "with padding" else padding

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            if collator == "ShardLoader":
                return ShardLoader(ds, 4, Bucketed("input_ids"), collate_fn=padding)
            return super().get_train_dataloader()

    seen = []

    def note(module, positional, inputs):
        assert (inputs["attention_mask"].bool() == (inputs["input_ids"] > 0)).all()
        seen.extend(row[row > 0].tolist() for row in inputs["input_ids"])

    model.register_forward_pre_hook(note, with_kwargs=True)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=2, **quiet)
    trainer = Trainer(model, arguments, collate, ds)
    trainer.train()
    trainer.evaluate(ds)
    stored = [[n + 1] * (1 + n * 5 % 7) for n in range(SAMPLES)]
    first, second, evaluated = seen[:SAMPLES], seen[SAMPLES : 2 * SAMPLES], seen[2 * SAMPLES :]
    assert sorted(first) == sorted(second) == evaluated == stored
    assert first != second


def with_lightning(ds):
    trainer = {"devices": 2, "strategy": "ddp", "max_epochs": 2, "enable_checkpointing": False}
    return {
        "sampler": fit(lambda **ranks: DataLoader(ds, batch_size=4, sampler=ShardSampler(ds, **ranks)), trainer),
        "loader": fit(lambda **ranks: ShardLoader(ds, 4, **ranks), trainer),
    }


def with_accelerate(ds):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(DataLoader(ds, batch_size=4, sampler=ShardSampler(ds, rank=0, world_size=1)))
    own = ShardLoader(ds, 4, rank=accelerator.process_index, world_size=accelerator.num_processes)
    found = {"sampler": [rows(prepared) for _ in range(2)], "loader": rows(own) + rows(own)}
    return found | {"resumed": resumed_with_accelerate(accelerator, ds)}


def as_a_rank(shards):
    rank, ds = int(os.environ["RANK"]), ShardDataset(shards)
    torch.distributed.init_process_group("gloo", f"file://{shards}.ranks", rank=rank, world_size=2)
    found = {"torch": with_plain_ddp(ds)}
    for name, train in {"accelerate": with_accelerate, "lightning": with_lightning}.items():
        if importlib.util.find_spec(name):
            found[name] = train(ds)
    with open(f"{shards}.{rank}.json", "w") as file:
        json.dump(found, file)


@pytest.fixture(scope="module")
def two_ranks(shards):
    """What each rank saw, by framework. One pair of processes tries them all, because starting them is slow."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, shards],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=shards.parent,
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    found = [json.loads(shards.with_suffix(f".{rank}.json").read_text()) for rank in "01"]
    return lambda name: [each.get(name) or pytest.skip(f"{name} is not installed") for each in found]


def test_two_ranks(two_ranks):
    """One test, so that no second xdist worker starts the ranks again."""
    for rank, seen in enumerate(two_ranks("torch")):
        assert all(name in error for error in seen["errors"] for name in ("DDP", "Lightning", "Accelerate"))
        assert seen["exact"] == order(0)[rank::2]
        assert seen["sampler"] == seen["loader"] == (order(0) * 2)[rank:24:2]

    two_epochs = [order(0, rank=rank, world_size=2) + order(1, rank=rank, world_size=2) for rank in range(2)]
    for rank, seen in enumerate(two_ranks("lightning")):
        assert seen["sampler"] == seen["loader"] == two_epochs[rank]

    for rank, seen in enumerate(two_ranks("accelerate")):
        assert seen["loader"] == two_epochs[rank]
        dealt = [np.resize(order(epoch), (3, 2, 4))[:, rank].ravel().tolist() for epoch in range(5)]
        assert seen["sampler"] == dealt[:2]
        for rest, *later in seen["resumed"]:
            assert rest[:7] == dealt[2][4:11]  # the very last sample only fills up the step
            assert later == [dealt[3][:8], dealt[4][:8]]


if __name__ == "__main__":
    as_a_rank(sys.argv[1])
