"""--shuffle stores a uniformly random permutation, whatever the jobs, the memory and the interruptions."""

import itertools
import shutil
from collections import Counter

import deflate
import numpy as np
import pytest
from killing import killed_at
from prepared import SELECTION, assert_same, fields_of, reshape, write_episodes
from support import cli_json, published, write

from h5convert import H5ConvertError, Listener, ShardDataset, Windows, convert

POSITIONS = ["_source_index", "_segment", "_row"]


@pytest.mark.parametrize(("seed", "transform"), [(0, None), (1, reshape)])
def test_the_output_is_a_permutation(tmp_path, out, tuning, seed, transform):
    samples = write_episodes(tmp_path / "raw", seed)
    sizes = {"shard_size": [400, 1000][seed], "chunk_size": 40, "jobs": 1 + seed}
    convert(tmp_path / "raw", out, shuffle=True, seed=seed, transform=transform, **SELECTION, **sizes)
    ds, positions = ShardDataset(out), ShardDataset(out, POSITIONS).take(slice(None))
    before = positions["_source_index"].tolist()
    assert sorted(before) == list(range(len(samples))) != before
    for found, index in zip(ds, before, strict=True):
        assert_same(found, (transform or fields_of)(samples[index]))
    for name in ("_segment", "_row"):
        assert positions[name].tolist() == [samples[index][name] for index in before]
    chosen = ShardDataset(out, POSITIONS).select(file="1.h5").column("_source_index")
    assert sorted(chosen) == [index for index, sample in enumerate(samples) if sample["_file"] == "1.h5"]
    with pytest.raises(H5ConvertError, match="shuffle"):
        Windows(ds, 2)


def test_the_bytes_depend_on_the_seed_alone(tmp_path, out, request):
    def converted(name, **options):
        target = out.with_name(name + out.suffix)
        convert(tmp_path / "raw", target, shuffle=True, shard_size=500, **SELECTION, **options)
        return published(target)

    write_episodes(tmp_path / "raw", 3, files=3)
    first = converted("first", jobs=1)
    assert converted("other", jobs=1, seed=1) != first
    request.getfixturevalue("tiny_tuning")
    assert converted("again", jobs=2, memory="64M") == first


def test_the_order_is_pinned_and_uniform(tmp_path):
    def destinations(samples, seed):
        source = write(tmp_path / f"{samples}.h5", {"x": np.arange(samples)})
        convert(source, tmp_path / "out", shuffle=True, seed=seed, force=True)
        return ShardDataset(tmp_path / "out").column("x").argsort()

    assert destinations(10, 0).tolist() == [4, 8, 2, 5, 6, 1, 3, 0, 7, 9]
    trials = 90
    counts = Counter(tuple(destinations(3, seed).tolist()) for seed in range(trials))
    assert len(counts) == 6
    assert sum((count - trials / 6) ** 2 / (trials / 6) for count in counts.values()) < 20.5  # chi-squared, p = 0.001

    places = destinations(100_000, 0)
    assert abs(np.corrcoef(places, np.arange(100_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.01


def test_each_chunk_is_decoded_about_once(tmp_path, monkeypatch):
    calls, inflate = [], deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", lambda *given: calls.append(1) or inflate(*given))
    x = np.arange(400_000).reshape(-1, 8)
    source = write(tmp_path / "a.h5", {"x": x}, chunks=(700, 4), compression="gzip")
    convert(source, tmp_path / "out", shuffle=True, jobs=1, shard_size="64k")
    assert 144 <= len(calls) <= 144 * 1.1
    ds = ShardDataset(tmp_path / "out", ["x", "_source_index"])
    np.testing.assert_array_equal(ds.column("x"), x[ds.column("_source_index")])


def test_sparse_rows_are_shuffled_as_they_are(tmp_path, tuning):
    import h5py
    import scipy.sparse

    matrix = scipy.sparse.random(60, 30, 0.1, "csc", "f4", 0)
    path = write(tmp_path / "a.h5", {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
    with h5py.File(path, "r+") as file:
        file["X"].attrs.update({"encoding-type": "csc_matrix", "shape": matrix.shape})
    convert(path, tmp_path / "out", fields="X", shuffle=True, shard_size=200)
    ds = ShardDataset(tmp_path / "out", ["X", "_source_index"])
    np.testing.assert_array_equal(ds.column("X"), matrix.toarray()[ds.column("_source_index")])


def test_verify_compares_with_the_sources(tmp_path):
    import h5py

    write_episodes(tmp_path / "raw", 1)
    convert(tmp_path / "raw", tmp_path / "out", shuffle=True, **SELECTION)
    assert cli_json("verify", tmp_path / "out", "--source")["ok"]
    with h5py.File(tmp_path / "raw/1.h5", "r+") as file:
        file["episode_1/image"][0, 0, 0] += 1
    (problem,) = cli_json("verify", tmp_path / "out", "--source", code=1)["problems"]
    assert problem.startswith("image: row")
    assert problem.endswith("1.h5: /episode_1: row 0")


def halve(sample):
    return {"x": sample["x"][::2]}


class StepNames(Listener):
    def __init__(self):
        self.totals = {}

    def begin(self, step, total, unit):
        self.totals[step] = total


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "how", [{"shuffle": True}, {"transform": halve}, {"shuffle": True, "transform": halve}], ids="+".join
)
@pytest.mark.slow
def test_a_rerun_after_a_kill_gives_the_same_bytes(tmp_path, how):
    source, out = write(tmp_path / "a.h5", {"x": np.arange(256.0).reshape(64, 4)}), tmp_path / "out"
    options = how | {"shard_size": 512, "jobs": 1}
    convert(source, tmp_path / "fresh", **options)
    read_again = []
    for step in itertools.count(0, 5):
        shutil.rmtree(out, ignore_errors=True)
        if not killed_at(step, lambda: convert(source, out, **options)):
            break
        spills = sorted(out.glob(".h5convert/staged/*.spill"))
        if step % 2 and spills:  # as a power cut may leave it
            spills[0].write_bytes(bytes(spills[0].stat().st_size))
        convert(source, out, listener=(listener := StepNames()), **options)
        assert published(out) == published(tmp_path / "fresh")
        assert not list((out / ".h5convert/staged").iterdir())
        read_again.append(listener.totals.get("reading", 0) + listener.totals.get("transforming", 0))
    assert read_again[0] == 2048
    assert read_again[-1] == 0
    assert any(0 < nbytes < 2048 for nbytes in read_again)


def test_scratch_space_is_checked_first(tmp_path, monkeypatch):
    source = write(tmp_path / "a.h5", {"x": np.zeros((100, 100))})
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=120_000))
    with pytest.raises(H5ConvertError, match=r"not enough disk space.* of scratch files"):
        convert(source, tmp_path / "out", shuffle=True)
    assert not (tmp_path / "out").exists()
    assert convert(source, tmp_path / "out").samples == 100


def test_a_seed_alone_is_refused(tmp_path):
    with pytest.raises(H5ConvertError, match="Add --shuffle"):
        convert(write(tmp_path / "a.h5", {"x": [1]}), tmp_path / "out", seed=3)
