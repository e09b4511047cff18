"""`device=` and `loader.stats()`. No GPU is needed: the CPU plays one, with streams that record their use."""

import contextlib
import dataclasses
import itertools
import time
import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import write

from h5convert import Grouped, H5ConvertError, H5ConvertWarning, ShardDataset, ShardLoader, convert

X = np.arange(40 * 3, dtype="f4").reshape(40, 3)
Pair = namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Boxed:
    x: torch.Tensor


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    write(folder / "a.h5", {"x": X, "name": [f"n{row}" for row in range(40)], "group": np.arange(40) // 7})
    convert(folder / "a.h5", folder / "out")
    return folder / "out"


@pytest.fixture
def ds(shards):
    return ShardDataset(shards)


@pytest.mark.parametrize("back_end", [{"threads": 0}, {"threads": 2}, {"workers": 1}], ids=str)
def test_batches_that_are_kept_stay_valid_and_resume_where_the_loop_stood(ds, back_end):
    loader = ShardLoader(ds, 4, shuffle=False, device="cpu", **back_end)
    batches = list(itertools.islice(loader, 3))
    resumed = ShardLoader(ds, 4, shuffle=False, device=torch.device("cpu"), **back_end)
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal(torch.cat([batch["x"] for batch in [*batches, *resumed]]), X)


def nested(batch):
    x = torch.as_tensor(batch["x"])
    return {"pair": Pair(x, batch["name"]), "more": [Boxed(x), (Graph(x), 3)]}


def test_every_tensor_moves_and_text_stays_text(ds):
    batch = next(iter(ShardLoader(ds, 4, shuffle=False, device="meta", batch_transform=nested)))
    boxed, (graph, three) = batch["more"]
    assert [(x.device.type, x.shape) for x in (batch["pair"].x, boxed.x, graph.x)] == [("meta", (4, 3))] * 3
    assert (batch["pair"].names, three) == (["n0", "n1", "n2", "n3"], 3)


def fails_at_12(batch):
    if batch["name"][0] == "n12":
        raise ValueError("twelve")
    return batch


def test_an_error_comes_after_the_batches_before_it(ds):
    batches = iter(ShardLoader(ds, 4, shuffle=False, device="meta", threads=0, batch_transform=fails_at_12))
    assert [next(batches)["name"][0] for _ in range(3)] == ["n0", "n4", "n8"]
    with pytest.raises(ValueError, match="twelve"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "no torch device"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "cpu", "output": "numpy"}, 'output="torch"'),
    ],
)
def test_a_device_that_cannot_be_used_is_refused_at_once(ds, options, message):
    with pytest.raises(H5ConvertError, match=message):
        ShardLoader(ds, 4, **options)


def test_on_an_accelerator_pinned_batches_are_copied_ahead_on_their_own_stream(shards, monkeypatch):
    log, streams, pinned, empty = [], ["model"], set(), torch.empty

    class Stream:
        def __init__(self, device):
            assert device == torch.device("xpu", 1)

        def record_event(self):
            return len(log)

        def wait_event(self, event):
            log.append(("wait", self is model_stream, log[event - 1][-1]))

    @contextlib.contextmanager
    def on(stream):
        streams.append("model" if stream is model_stream else "copy")
        yield
        streams.pop()

    def allocate(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        pinned.update([tensor.untyped_storage().data_ptr()] * pin_memory)
        return tensor

    def to(tensor, device, non_blocking=False):
        is_pinned = tensor.untyped_storage().data_ptr() in pinned
        log.append(("copy", streams[-1], non_blocking, is_pinned, tensor[0, 0].item()))
        return tensor.clone()

    model_stream = Stream(torch.device("xpu", 1))
    functions = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": lambda: 1}
    functions |= {"Stream": Stream, "stream": on, "current_stream": lambda _: model_stream}
    monkeypatch.setattr(torch, "xpu", type("xpu", (), functions))
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, s: log.append(("keep", s is model_stream, x[0, 0].item()))
    )

    batches = iter(ShardLoader(ShardDataset(shards, fields=["x"]), 4, shuffle=False, threads=0, device="xpu"))
    next(batches)
    copies = [("copy", "copy", True, True, first) for first in (0, 12, 24, 36)]
    assert log == [*copies[:3], ("wait", True, 0), ("keep", True, 0)]
    next(batches)
    assert log[5:] == [copies[3], ("wait", True, 12), ("keep", True, 12)]


def slowly(batch):
    time.sleep(0.02)
    return batch


def test_stats_count_the_current_pass_and_then_keep_the_last(ds):
    loader = ShardLoader(ds, 6, shuffle=Grouped("group", shuffle=False), device="meta")
    assert loader.stats() == {"batches": 0, "samples": 0, "seconds": 0, "waiting": 0}
    for _ in range(2):
        samples = 0
        for number, batch in enumerate(loader, 1):
            samples += len(batch["x"])
            assert (loader.stats()["batches"], loader.stats()["samples"]) == (number, samples)
    last = loader.stats()
    assert (last["samples"], last) == (40, loader.stats())


def test_waiting_is_the_time_that_the_loop_spent_asking(ds):
    loader = ShardLoader(ds, 8, threads=0, batch_transform=slowly)
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats()
    assert stats["waiting"] * stats["seconds"] >= 5 * 0.02  # sleeps are never shorter than asked, so these hold
    assert (1 - stats["waiting"]) * stats["seconds"] >= 5 * 0.01


def test_a_transform_that_takes_the_time_of_the_loop_gets_a_warning(ds, monkeypatch):
    """The clocks are played, since real ones would show how busy the machine is."""
    now = itertools.count()
    monkeypatch.setattr(
        "h5convert.reader.stopwatch.time",
        SimpleNamespace(perf_counter=lambda: next(now) + 100 * steps, thread_time=lambda: next(cpu)),
    )
    for seconds, expected in (
        (100, pytest.warns(H5ConvertWarning, match="workers=")),
        (10, warnings.catch_warnings(action="error")),
    ):
        steps, cpu = 0, itertools.count(0, seconds)
        loader = ShardLoader(ds, 4, threads=1, batch_transform=dict)
        for steps, _ in enumerate(loader, 1):  # noqa: B007 (the clock reads it)
            pass
        with expected:
            assert loader.stats()["waiting"] < 0.1
