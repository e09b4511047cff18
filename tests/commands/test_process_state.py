"""Conversions leave their process as they found it, and common slips are told what to do."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from buckets import KEY, SECRET
from support import write

from h5convert import H5ConvertError, Listener, ShardDataset, convert, storage

X = np.arange(12).reshape(6, 2)


class Held(Listener):
    """Holds its conversion at the first step of that name, until it may go on."""

    def __init__(self, step):
        self.step = step
        self.arrived, self.may_go_on = threading.Event(), threading.Event()

    def begin(self, step, total, unit):
        if step == self.step:
            self.arrived.set()
            assert self.may_go_on.wait(60)


def overlap(step, sources, outs, **options):
    """The first conversion begins, then the second; the first ends, then the second."""
    listeners, runs = [Held(step), Held(step)], []
    with ThreadPoolExecutor(2) as pool:
        try:
            for source, out, listener in zip(sources, outs, listeners, strict=True):
                runs.append(pool.submit(convert, source, out, listener=listener, jobs=1, **options))
                runs[-1].add_done_callback(lambda _, listener=listener: listener.arrived.set())
                assert listener.arrived.wait(60)
                assert not runs[-1].done(), runs[-1].result()
            for run, listener in zip(runs, listeners, strict=True):
                listener.may_go_on.set()
                run.result(60)
        finally:
            for listener in listeners:
                listener.may_go_on.set()


def state():
    return gc.get_threshold(), gc.isenabled(), storage.registered()


@pytest.fixture
def sources(tmp_path):
    """Two files. The collector has settings of the user's, which are undone afterwards."""
    thresholds = gc.get_threshold()
    gc.set_threshold(900, 11, 12)
    yield [write(tmp_path / f"{number}.h5", {"x": X + number}) for number in range(2)]
    gc.set_threshold(*thresholds)
    gc.enable()


@pytest.mark.parametrize("collecting", [gc.enable, gc.disable])
@pytest.mark.parametrize(("step", "factor"), [("scanning", 1), ("converting", 1), ("scanning", 2), ("transforming", 2)])
def test_conversions_that_overlap_leave_the_collector_as_it_was(sources, tmp_path, collecting, step, factor):
    (tmp_path / "prep.py").write_text("def double(sample):\n    return {'x': sample['x'] * 2}\n")
    outs = [tmp_path / "first", tmp_path / "second"]
    collecting()
    before = state()
    overlap(step, sources, outs, transform=f"{tmp_path}/prep.py:double" if factor == 2 else None)
    assert state() == before
    for number, out in enumerate(outs):
        np.testing.assert_array_equal(ShardDataset(out).column("x"), (X + number) * factor)


@pytest.mark.parametrize("earlier", [None, {"region": "us-east-1"}], ids=["none before", "others before"])
def test_conversions_that_overlap_leave_no_credentials_behind(sources, s3, bucket, tmp_path, earlier):
    urls = [f"{bucket}/{source.name}" for source in sources]
    for url, source in zip(urls, sources, strict=True):
        s3.put(url, source.read_bytes())
    if earlier:
        storage.register(bucket, earlier)
    before = state()
    outs = [tmp_path / "first", tmp_path / "second"]
    overlap("scanning", urls, outs, storage_options={"access_key_id": KEY, "secret_access_key": SECRET})
    assert state() == before
    np.testing.assert_array_equal(ShardDataset(outs[1]).column("x"), X + 1)


@pytest.mark.parametrize("name", ["train.h5", "train.dat"])
def test_a_source_in_the_place_of_an_output_is_told_to_be_converted_first(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(H5ConvertError, match=r"(?is)HDF5.*\bconvert") as caught:
        ShardDataset(write(name, {"x": X}))
    assert name in str(caught.value)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(("owner", "field"), [("/", "s=@absent"), ("x", "s=@absent"), ("x", "s=x@absent")])
def test_an_absent_attribute_is_told_those_that_exist(tmp_path, owner, field):
    with h5py.File(write(tmp_path / "a.h5", {"x": X}), "r+") as file:
        file[owner].attrs.update({"subject": 7, "gain": 0.5})
    with pytest.raises(H5ConvertError, match="absent") as caught:
        convert(tmp_path / "a.h5", tmp_path / "out", fields=["x", field])
    assert "subject" in str(caught.value)
    assert "gain" in str(caught.value)
