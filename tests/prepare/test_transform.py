"""--transform stores what the function returns for each sample."""

import argparse
import functools
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from prepared import SELECTION, assert_same, reshape, write_episodes
from support import COMMAND, cli, cli_json, invoke, published, write

from h5convert import H5ConvertError, Listener, ShardDataset, convert

X = np.arange(600, dtype="i4").reshape(100, 6)
HALVE = "def halve(sample):\n    return {'x': sample['x'][::2], 'y': sample['y']}\n"


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        rows = slice(50 * number, 50 * number + 50)
        write(tmp_path / f"raw/{number}.h5", {"x": X[rows], "y": np.arange(100)[rows]})
    (tmp_path / "prep.py").write_text(HALVE)
    return "raw"


@pytest.mark.parametrize("seed", range(2))
def test_the_output_equals_the_function_applied_to_each_sample(tmp_path, out, tuning, seed):
    samples = write_episodes(tmp_path / "raw", seed)
    sizes = {"shard_size": [10**6, 400][seed], "chunk_size": 40}
    convert(tmp_path / "raw", out, transform=reshape, jobs=1 + seed % 2, stats="small:0", **SELECTION, **sizes)
    ds, expected = ShardDataset(out), list(map(reshape, samples))
    assert len(ds) == len(expected)
    for found, sample in zip(ds, expected, strict=True):
        assert_same(found, sample)
    assert ds.fields["small"].shape == (3, 2)
    assert ds.arrays["classes"][:].tolist() == ["cat", "dog"]
    assert ShardDataset(out, "_segment").column("_segment").tolist() == [sample["_segment"] for sample in samples]
    means = np.mean([sample["small"] for sample in expected], axis=(0, 2), dtype="f8")
    np.testing.assert_allclose(ds.stats["small"]["mean"], means)


def test_the_function_gets_what_a_dataset_gives(tmp_path):
    write_episodes(tmp_path / "raw", 5)
    seen = []
    convert(tmp_path / "raw", tmp_path / "plain", **SELECTION)
    convert(tmp_path / "raw", tmp_path / "out", jobs=1, transform=lambda s: seen.append(dict(s)) or s, **SELECTION)
    plain, same = ShardDataset(tmp_path / "plain"), ShardDataset(tmp_path / "out")
    for given, stored, expected in zip(seen[1:], same, plain, strict=True):  # the first sample is tried beforehand
        assert_same(given, expected)
        assert_same(stored, expected)
        assert list(map(type, given.values())) == list(map(type, expected.values()))
        assert given["image"].flags.writeable
    assert (same.enums, same.field_attrs["image"]) == ({"label": {"A": 0, "B": 1}}, {"unit": "K"})


def test_names_and_units_go_when_the_numbers_change(tmp_path):
    def change(sample):
        sample["image"] += sample["_index"] == 3
        return sample | {"label": 1 - sample["label"]}

    write_episodes(tmp_path / "raw", 0)
    convert(tmp_path / "raw", tmp_path / "out", transform=change, **SELECTION)
    ds = ShardDataset(tmp_path / "out")
    assert (ds.enums, ds.field_attrs["image"]) == ({}, {})


@pytest.mark.torch
def test_python_values_tensors_and_nested_dicts(raw):
    import torch

    def odd(sample):
        y = int(sample["y"])
        vectors = [np.arange(y % 2 + 1), np.arange(3)]
        return {"a": {"flag": y > 3, "half": y / 2}, "t": torch.ones(2) * y, "ids": [7] * (2 - y % 3), "v": vectors}

    convert(raw, "out", transform=odd, ragged=True)
    sample = ShardDataset("out")[5]
    assert [each.tolist() for each in sample.pop("v")] == [[0, 1], [0, 1, 2]]
    assert_same(sample, {"a/flag": np.True_, "a/half": 2.5, "t": np.full(2, 5, "f4"), "ids": np.zeros(0, "i8")})


def noisy(sample, rng):
    return {"noise": rng.random(2)}


def test_rng_follows_the_seed_and_the_sample_alone(raw):
    convert(raw, "one", transform=noisy, jobs=1)
    convert(raw, "two", transform=noisy, jobs=2)
    convert(raw, "other", transform=noisy, seed=1)
    assert published("one") == published("two")
    drawn = np.concatenate([ShardDataset(name).column("noise") for name in ("one", "other")])
    assert len(np.unique(drawn)) == 400


def test_it_runs_in_all_jobs_however_small_the_data(raw):
    def slow(sample):
        time.sleep(0.005)
        return {"pid": os.getpid()}

    convert(raw, "out", transform=slow, jobs=2)
    assert len(set(ShardDataset("out").column("pid").tolist()) - {os.getpid()}) == 2


def test_spawned_workers_run_a_file(raw):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        convert(raw, "out", transform="prep.py:halve", executor=pool)
    np.testing.assert_array_equal(ShardDataset("out").column("x"), X[:, ::2])


def test_the_life_of_a_transformed_output(raw, tmp_path):
    options = ["--transform", "prep.py:halve", "--depfile", "out.d"]
    planned = cli_json("convert", raw, "-o", "out", *options, "--dry-run")
    assert (planned["fields"]["x"]["shape"], planned["bytes"]) == ([3], 100 * (12 + 8))
    assert not os.path.exists("out")
    cli("convert", raw, "-o", "out", *options)
    assert "prep.py" in (tmp_path / "out.d").read_text().split()

    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "convert", raw, "-o", "out", *options]
    rerun = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "up to date" in rerun.stdout
    assert " numpy" not in rerun.stderr

    (tmp_path / "prep.py").write_text(HALVE.replace("::2", "::3"))
    assert convert(raw, "out", transform="prep.py:halve", check=True).reasons == ["the transform halve changed"]
    assert "differs" in cli("verify", "out", "--source", "--transform", "prep.py:halve", code=1).stderr
    convert(out="out", transform="prep.py:halve")
    np.testing.assert_array_equal(ShardDataset("out").column("x"), X[:, ::3])
    assert cli_json("verify", "out", "--source", "--transform", "prep.py:halve")["ok"]


def test_nothing_that_an_output_records_is_run(raw, tmp_path):
    convert(raw, "out", transform="prep.py:halve")
    (tmp_path / "prep.py").write_text("open('ran', 'w')\n" + HALVE)
    with pytest.raises(H5ConvertError, match="Give it again, with --transform"):
        convert(out="out")
    assert "--transform" in cli("verify", "out", "--source", code=2).stderr
    assert len(ShardDataset("out")) == 100
    assert not os.path.exists("ran")
    assert str(tmp_path) not in (tmp_path / "out/manifest.json").read_text()


def test_a_module_by_its_name(raw, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy("prep.py", "a_module_of_transforms.py")
    convert(raw, "out", transform="a_module_of_transforms:halve")
    assert convert(raw, "out", transform="a_module_of_transforms:halve").up_to_date
    np.testing.assert_array_equal(ShardDataset("out").column("x"), X[:, ::2])


CALLS = []


def scaled(sample, by=1):
    CALLS.append(int(sample["y"]))
    return {"x": sample["x"] * by, "y": sample["y"]}


def test_an_added_source_is_all_that_is_transformed(raw, tmp_path):
    options = {"transform": scaled, "shard_size": 16 * 24, "jobs": 1}
    convert(raw, "out", **options)
    write(tmp_path / "raw/2.h5", {"x": X[:20], "y": np.arange(100, 120)})
    CALLS.clear()
    report = convert(raw, "out", **options)
    assert sorted(CALLS) == [0, *range(96, 120)]
    assert (report.shards_reused, report.shards_written) == (12, 4)

    CALLS.clear()
    assert convert(raw, "out", stats="x", **options).shards_written == 0
    assert CALLS == [0]
    convert(raw, "fresh", stats="x", **options)
    assert published("out") == published("fresh")


def test_which_functions_count_as_unchanged(raw):
    def rerun(first, second):
        convert(raw, "out", transform=first, jobs=1)
        return convert(raw, "out", transform=second, jobs=1)

    twice = functools.partial(scaled, by=2)
    assert rerun(twice, functools.partial(scaled, by=2)).up_to_date
    assert not rerun(twice, functools.partial(scaled, by=3)).up_to_date
    np.testing.assert_array_equal(ShardDataset("out").column("x"), X * 3)

    factor = [4]
    function = lambda sample: {"x": sample["x"] * factor[0]}  # noqa: E731
    convert(raw, "out", transform=function)
    factor[0] = 5
    assert "no source file" in convert(raw, "out", transform=function).reasons[0]
    np.testing.assert_array_equal(ShardDataset("out").column("x"), X * 5)


def unseeded(sample):
    drawn = np.random.default_rng().random()
    return {"a": drawn, "b": drawn}


def test_the_fields_of_a_random_transform_stay_together_after_a_repair(raw, tmp_path):
    convert(raw, "out", transform=unseeded, shard_size=128)
    (tmp_path / "out/a/00000002.npy").unlink()
    assert convert(raw, "out", transform=unseeded, shard_size=128).shards_written == 2
    np.testing.assert_array_equal(ShardDataset("out").column("a"), ShardDataset("out").column("b"))


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    "error", ["KeyError('boom')", "StopIteration('boom')", "OSError('boom')", "SystemExit('boom')"]
)
def test_an_exception_names_the_row_and_shows_the_users_traceback(raw, tmp_path, jobs, error):
    (tmp_path / "bad.py").write_text(
        f"def bad(sample):\n    if sample['y'] == 67:\n        raise {error}\n    return sample\n"
    )
    with pytest.raises(
        H5ConvertError, match=r"(?s)1\.h5: row 17: the transform bad.*bad\.py\", line 3.*boom"
    ) as caught:
        convert(raw, "out", transform="bad.py:bad", jobs=jobs, skip_bad=True)
    assert "h5convert/prepare" not in str(caught.value)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (
            {"v": np.zeros(3)},
            r"'v' as float64 of the shape \(2\) for 0.h5: row 0, but .* \(3\) for 1.h5: row 17.*--ragged",
        ),
        ({"v": np.zeros(2, "f4")}, r"float64 .* for 0.h5: row 0, but as float32 .* for 1.h5: row 17"),
        ({"v": "text"}, "but as text"),
        ({"v": [[1.0], [1.0, 2.0]]}, "Pad them"),
        ({"w": np.zeros(2)}, "'v', 'w' for only one of 0.h5: row 0 and 1.h5: row 17"),
        (None, "1.h5: row 17: .* returned None"),
        ((1, 2), "returned a tuple"),
        ({"v": None}, "returned 'v' as None"),
        ({"v": object()}, "returned 'v' as a object"),
        ({"v": ["a", 1]}, "not all text"),
        ({"v": np.ma.zeros(2)}, "mask"),
        ({}, "no field"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(raw, late, message):
    with pytest.raises(H5ConvertError, match=message):
        convert(raw, "out", transform=lambda sample: late if sample["y"] == 67 else {"v": np.zeros(2)}, jobs=1)
    assert not os.path.exists("out/manifest.json")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("prep.py", "not of the form"),
        ("prep.py:half", "Did you mean 'halve'"),
        ("absent.py:f", "absent.py cannot be read"),
        ("no_such_module:f", "no module"),
        ("broken.py:f", "(?s)cannot be imported.*SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_had(raw, tmp_path, name, message):
    (tmp_path / "broken.py").write_text("def f(:\n")
    with pytest.raises(H5ConvertError, match=message):
        convert(raw, "out", transform=name, jobs=1)
    assert not os.path.exists("out")


def test_a_sparse_field_stays_sparse_unless_the_transform_fills_it(tmp_path):
    import h5py
    import scipy.sparse

    matrix = scipy.sparse.random(40, 300, 0.05, "csr", "f4", 0)
    path = write(tmp_path / "a.h5", {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
    with h5py.File(path, "r+") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    for function, features in ((np.log1p, ["sparse"]), (np.exp, None)):
        convert(path, tmp_path / "out", fields="X", transform=lambda sample, f=function: {"X": f(sample["X"])})
        np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("X"), function(matrix.toarray()))
        assert json.loads((tmp_path / "out/manifest.json").read_text()).get("features") == features


@pytest.mark.parametrize("jobs", [1, 2])
def test_progress_moves_within_a_task(raw, limits, jobs):
    class Steps(Listener):
        def __init__(self):
            self.steps = {}

        def begin(self, step, total, unit):
            self.amounts = self.steps[step, total] = []

        def advance(self, amount):
            self.amounts.append(amount)

    limits(progress_report=0.001)
    listener = Steps()
    convert(raw, "out", transform=lambda s: time.sleep(0.002) or s, stats="x", jobs=jobs, listener=listener)
    assert all(sum(amounts) == total for (_, total), amounts in listener.steps.items())
    moves = {step: len(amounts) for (step, _), amounts in listener.steps.items()}
    assert moves["transforming"] > 50
    assert moves["statistics"]


@pytest.mark.parametrize("first_filled", [0, 60])
def test_an_empty_list_takes_the_type_of_the_other_values(raw, tmp_path, out, first_filled):
    (tmp_path / "lists.py").write_text(
        "def lists(sample):\n"
        f"    n = (sample['y'] + 1) % 3 if sample['y'] >= {first_filled} else 0\n"
        "    return {'ids': [7] * n, 'words': ['a'] * n, 'boxes': [[1, 2, 3, 4]] * n, 'never': []}\n"
    )
    convert(raw, out, transform="lists.py:lists", ragged=True, jobs=1, shard_size=300)
    ds = ShardDataset(out)
    assert (ds.fields["ids"].dtype, ds.fields["boxes"].shape) == (np.int64, (None, 4))
    for row, sample in enumerate(ds):
        n = (row + 1) % 3 if row >= first_filled else 0
        assert sample["ids"].tolist() == [7] * n
        assert sample["words"] == ["a"] * n
        assert sample["boxes"].tolist() == [[1, 2, 3, 4]] * n
    invoke("verify", out, "--source", "--transform", "lists.py:lists", "-j", 1)


def test_a_mistyped_field_is_told_the_real_ones(raw):
    with pytest.raises(H5ConvertError, match="KeyError: 'z'\nThe sample has the fields 'x', 'y'") as caught:
        convert(raw, "out", transform=lambda sample: {"z": sample["z"]}, jobs=1)
    assert "__missing__" not in str(caught.value)


def test_what_a_transform_prints_stays_out_of_the_json(raw, tmp_path):
    (tmp_path / "loud.py").write_text("print('loading')\ndef loud(sample):\n    print('seen')\n    return sample\n")
    done = cli("convert", raw, "-o", "out", "--transform", "loud.py:loud", "--ragged", "--json", "-j", 2)
    assert json.loads(done.stdout)["samples"] == 100
    assert "seen" in done.stderr
    assert "judged from the first sample" in done.stderr


@pytest.mark.parametrize(
    ("made", "read"),
    [
        (lambda k: argparse.Namespace(scale=k), "setting.scale"),
        (lambda k: {"scale": [k]}, "setting['scale'][0]"),
        (lambda k: np.array([k]), "setting[0]"),
        (lambda k: k, "setting"),
    ],
)
def test_a_changed_setting_that_a_helper_reads_is_noticed(raw, tmp_path, made, read):
    script = tmp_path / "script.py"
    script.write_text(f"def helper():\n    return {read}\ndef scaled(sample):\n    return {{'v': helper()}}\n")
    for scale, up_to_date in [(1, False), (2, False), (2, True)]:
        function = runpy.run_path(str(script), {"setting": made(scale)})["scaled"]
        assert convert(raw, "out", transform=function, jobs=1).up_to_date == up_to_date
        assert ShardDataset("out")[0]["v"] == scale
