"""ShardLoader's back ends give the same batches, and its worker processes fail and end cleanly."""

import functools
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import traceback

import h5py
import numpy as np
import psutil
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, ShardLoader, Windows, convert, pad_collate

pytestmark = pytest.mark.slow

N = 60


numpy_loader = functools.partial(ShardLoader, output="numpy")  # for the tests that run without torch too


def forked(workers):
    """Workers that inherit closures, patches and limits, and that start quickly."""
    return {"workers": workers, "multiprocessing_context": "fork"}


BACK_ENDS = [{"threads": 0}, {"threads": 2}, forked(2)]
in_every_back_end = pytest.mark.parametrize("back_end", BACK_ENDS, ids=str)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    datasets = {
        "y": np.arange(N),
        "x": np.add.outer(np.arange(N), np.zeros(8192)).astype("f4"),
        "text": np.array([f"é{n}" for n in range(N)], h5py.string_dtype()),
        "runs": np.array([np.full(n % 4, n) for n in range(N)], h5py.vlen_dtype("i8")),
    }
    convert([write(folder / "a.h5", datasets)], folder / "out")
    return folder / "out"


def plain(batch):
    """The types, shapes and values of a batch, in a form that compares with ==."""
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(value) for value in batch]
    if hasattr(batch, "shape"):
        return type(batch).__name__, str(batch.dtype), tuple(batch.shape), np.asarray(batch).tobytes()
    return batch


def augment(sample, rng):
    return sample | {"x": sample["x"][::-2] + rng.random(), "more": {"noise": rng.normal(size=2), "one": 1}}


def mix_up(batch, rng):
    return batch | {"x": batch["x"][:, ::-1], "share": rng.random(1)}


def loaders(shards, **options):
    """One for each way in which a batch can be made."""
    stored, augmented = ShardDataset(shards), ShardDataset(shards, transform=augment)
    padding = functools.partial(pad_collate, value=-1, mask={"runs": "real"})
    yield ShardLoader(stored, 7, **options)
    yield ShardLoader(augmented, 7, **options)
    yield ShardLoader(stored, 7, batch_transform=mix_up, **options)
    yield ShardLoader(stored, 7, collate_fn=padding, **options)
    yield ShardLoader(augmented, 7, collate_fn=padding, **options)
    yield ShardLoader(augmented, 7, collate_fn=list, **options)
    yield ShardLoader(Windows(ShardDataset(shards, as_tuple=True), 2, pad="zero"), 7, **options)


def two_epochs(loader):
    return [*loader, *loader]  # all are kept until the end


@pytest.mark.torch
def test_workers_give_the_batches_that_threads_give_and_kept_ones_stay_right(shards, tuning):
    in_threads = loaders(shards, threads=2)
    in_workers = loaders(shards, **forked(2))
    for threads, workers in zip(in_threads, in_workers, strict=True):
        assert plain(two_epochs(workers)) == plain(two_epochs(threads))


@in_every_back_end
def test_the_values_of_a_transformed_batch(shards, back_end, tuning):
    def double(sample):
        return sample | {"x": sample["x"][::-2] * 2}

    def shift(batch):
        assert type(batch["x"]) is np.ndarray
        return batch | {"x": batch["x"][::-1] + 1}

    ds = ShardDataset(shards, transform=double)
    for batch in ShardLoader(ds, 16, batch_transform=shift, output="numpy", **back_end):
        y = batch["y"].tolist()
        assert np.array_equal(batch["x"], np.broadcast_to(2 * batch["y"][::-1, None] + 1, (len(y), 4096)))
        assert batch["text"] == [f"é{n}" for n in y]
        assert [run.tolist() for run in batch["runs"]] == [[n] * (n % 4) for n in y]
        batch["x"] += 1  # it may be written to


def test_arrays_whose_shape_or_type_changes_within_a_batch(shards, tuning):
    def vary(sample):
        y = int(sample["y"])
        return {"cut": sample["x"][: 8000 + y // 3], "cast": sample["x"].astype("f8" if y == 2 else "i2") + y % 2}

    first, second, *_ = ShardLoader(ShardDataset(shards, transform=vary), 5, shuffle=False, output="numpy")
    assert [(len(row), row[0]) for row in first["cut"]] == [(8000, 0), (8000, 1), (8000, 2), (8001, 3), (8001, 4)]
    assert (first["cast"].dtype, second["cast"].dtype) == ("f8", "i2")
    assert first["cast"][:, -1].tolist() == [0, 2, 2, 4, 4]


def test_tensors_from_a_transform_or_a_collate_fn(shards):
    torch = pytest.importorskip("torch")

    def tensors(sample):
        x = torch.from_numpy(sample["x"])
        return {"x": x.flip(0), "half": x.bfloat16(), "y": int(sample["y"])}

    for collate_fn in (None, torch.utils.data.default_collate):
        for batch in list(ShardLoader(ShardDataset(shards, transform=tensors), 16, collate_fn=collate_fn, **forked(1))):
            assert (batch["x"].dtype, batch["half"].dtype) == (torch.float32, torch.bfloat16)
            assert (batch["x"] == batch["y"][:, None]).all()
            assert (batch["half"] == batch["x"]).all()


def test_workers_last_and_recycle_their_buffers_even_if_labels_are_kept(shards):
    ds = ShardDataset(shards, transform=lambda sample: sample | {"pid": os.getpid()})
    loader = ShardLoader(ds, 4, output="numpy", **forked(2))
    kept = [(batch["pid"], batch["x"].ctypes.data) for _ in range(4) for batch in loader]
    pids = set(np.concatenate([pids for pids, _ in kept]).tolist())
    assert len(pids - {os.getpid()}) == 2
    assert len({address for _, address in kept}) <= 10 < len(kept)

    batch = next(iter(loader))
    del loader
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))
    assert (batch["x"] == batch["y"][:, None]).all()


def test_a_new_transform_reaches_the_workers(shards):
    ds = ShardDataset(shards, fields=["y"])
    loader = numpy_loader(ds, N, shuffle=False, **forked(1))
    assert next(iter(loader))["y"][-1] == N - 1
    ds.transform = lambda sample: {"y": -sample["y"]}
    assert next(iter(loader))["y"][-1] == 1 - N


def test_abandoned_passes_and_two_at_once(shards, tuning):
    ds = ShardDataset(shards, transform=augment)
    in_this_thread = numpy_loader(ds, 4, threads=0)
    epochs = [plain(list(in_this_thread)) for _ in range(5)]
    loader = numpy_loader(ds, 4, **forked(2))
    for epoch, steps in enumerate((1, 3, 2)):
        assert plain(list(itertools.islice(loader, steps))) == epochs[epoch][:steps]
    assert plain(list(zip(loader, loader, strict=True))) == list(map(list, zip(*epochs[3:], strict=True)))


def test_the_global_generators_are_seeded_for_each_batch(shards):
    torch = pytest.importorskip("torch")
    ds = ShardDataset(shards, "y", lambda _: {"draws": np.array([random.random(), np.random.rand(), torch.rand(1)[0]])})

    def draws(loader):
        return np.concatenate([batch["draws"] for batch in loader]).ravel().tolist()

    one, three = ShardLoader(ds, 4, **forked(1)), ShardLoader(ds, 4, **forked(3))
    first = draws(one)
    assert draws(three) == first
    other_rank = ShardLoader(ds, 4, seed=1, rank=1, world_size=2, **forked(1))
    everything = first + draws(one) + draws(other_rank)
    assert len(set(everything)) == len(everything)


def test_an_rng_can_spawn_and_be_kept(shards):
    kept = []

    def spawning(sample, rng):
        kept.append(rng)
        return {"draws": np.array([child.random() for child in (*rng.spawn(2), *rng.spawn(1))])}

    ds = ShardDataset(shards, "y", spawning)
    first, again = (next(iter(numpy_loader(ds, N, threads=0)))["draws"].ravel().tolist() for _ in range(2))
    assert first == again
    assert len({*first, *(rng.random() for rng in kept[:N])}) == 4 * N


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("error", "arrives"),
    [
        (KeyError("lost"), KeyError),
        (KeyError("lost", threading.Lock()), H5ConvertError),  # it cannot be pickled
        (KeyError("lost", Unloadable()), H5ConvertError),
    ],
)
def test_an_exception_reaches_the_loop_in_its_turn_with_its_traceback(shards, error, arrives):
    def the_transform_that_fails(sample):
        if sample["y"] == 25:
            raise error
        return sample

    loader = numpy_loader(ShardDataset(shards, "y", the_transform_that_fails), 10, shuffle=False, **forked(2))
    for _ in range(2):
        with pytest.raises(arrives, match="lost") as caught:
            list(loader)
        assert "in the_transform_that_fails" in "".join(traceback.format_exception(caught.value))
        assert loader.state_dict()["consumed"] == 20


@in_every_back_end
@pytest.mark.parametrize("place", ["transform", "collate_fn", "batch_transform"])
def test_stop_iteration_from_a_users_function_is_an_error(shards, back_end, place):
    def exhausted(_):
        return next(iter([]))

    ds = ShardDataset(shards, "y", exhausted if place == "transform" else None)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(numpy_loader(ds, 10, **back_end, **({} if place == "transform" else {place: exhausted})))


@pytest.mark.parametrize(
    ("end", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"), (lambda: os._exit(7), "code 7")],
)
def test_a_dead_worker_is_an_error_and_the_next_pass_has_new_ones(shards, tmp_path, end, message):
    def dies_once(sample):
        if sample["y"] == 25 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            end()
        return sample

    loader = numpy_loader(ShardDataset(shards, "y", dies_once), 5, shuffle=False, **forked(2))
    with pytest.raises(H5ConvertError, match=message):
        list(loader)
    assert [y for batch in loader for y in batch["y"].tolist()] == list(range(N))


@pytest.mark.parametrize("back_end", BACK_ENDS[1:], ids=str)
def test_a_forked_child_cannot_go_on_with_a_pass_but_can_begin_one(shards, back_end):
    loader = numpy_loader(ShardDataset(shards, transform=dict), 4, shuffle=False, **back_end)
    batches = iter(loader)
    next(batches)

    def child():
        with pytest.raises(H5ConvertError, match="fork"):
            next(batches)
        assert [y for batch in loader for y in batch["y"].tolist()] == list(range(N))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert [y for batch in batches for y in batch["y"].tolist()] == list(range(4, N))


def test_a_loader_with_running_workers_can_be_pickled(shards):
    loader = numpy_loader(ShardDataset(shards), 8, **forked(1))
    list(loader)
    assert plain(list(pickle.loads(pickle.dumps(loader)))) == plain(list(loader))


def test_shared_memory_without_memfd(shards, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    ds = ShardDataset(shards)
    assert plain(list(numpy_loader(ds, 8, **forked(1)))) == plain(list(numpy_loader(ds, 8)))


def test_a_lambda_under_spawn_is_refused_with_the_remedy(shards):
    ds = ShardDataset(shards, transform=lambda sample: sample)
    with pytest.raises(H5ConvertError, match="top level of a module"):
        list(numpy_loader(ds, 8, workers=1, multiprocessing_context="spawn"))


WITHOUT_TORCH = """
import functools, json, multiprocessing, sys, time
sys.modules["torch"] = None
from h5convert import *

def slow(sample, rng):
    time.sleep(600 if sample["y"] >= 16 else 0)
    return sample | {"x": sample["x"] + rng.random()}

def described(batch):
    return {name: [getattr(value, "tolist", value.__str__)() for value in batch[name]] for name in ds.fields}

if __name__ == "__main__":
    ds = ShardDataset(sys.argv[1], transform=slow)
    try:
        ShardLoader(ds, 4)
    except H5ConvertError as error:
        found = {"refusal": str(error)}
    found["order"] = list(ShardSampler(ds, seed=3))
    padded = ShardLoader(ds, 3, False, threads=0, collate_fn=pad_collate, output="numpy")
    found["padded"] = next(iter(padded))["runs"].tolist()
    expected = [described(batch) for batch in ShardLoader(ds, 8, False, output="numpy", epoch_size=16)]
    passes = []
    for method in ("spawn", "forkserver", "fork"):
        multiprocessing.set_start_method(method, force=True)
        passes.append(iter(ShardLoader(ds, 8, False, workers=1, output="numpy")))
        found[method] = [described(next(passes[-1])) for _ in expected] == expected
    print(json.dumps(found), flush=True)
    time.sleep(600)
"""


def test_without_torch_under_every_start_method_and_a_killed_parent_leaves_nothing(shards, tmp_path):
    """One program for all of it, since starting Python is what takes the time. It is killed while its workers work."""
    from h5convert import ShardSampler

    (tmp_path / "train.py").write_text(WITHOUT_TORCH)
    with psutil.Popen([sys.executable, tmp_path / "train.py", shards], stdout=subprocess.PIPE) as parent:
        try:
            found = json.loads(parent.stdout.readline())
            children = parent.children(recursive=True)
            files = [each.path for process in (parent, *children) for each in process.memory_maps()]
        finally:
            parent.kill()
    assert 'output="numpy"' in found["refusal"]
    assert found["order"] == list(ShardSampler(range(N), seed=3))
    assert found["padded"] == [[0, 0], [1, 0], [2, 2]]
    assert found["spawn"] and found["forkserver"] and found["fork"]
    assert [file for file in files if file.startswith("/dev/shm")] == []
    assert len(children) >= 3
    for _ in range(300):
        _, children = psutil.wait_procs(children, 0.1)
        children = [child for child in children if is_running(child)]
        if not children:
            break
    assert children == []


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE  # in a container there may be nobody to reap it
    except psutil.NoSuchProcess:
        return False
