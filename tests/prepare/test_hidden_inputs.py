"""The files that a transform opens are its dependencies, and its random numbers depend on the seed and the sample."""

import importlib
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from killing import killed_at
from support import invoke, write

from h5convert import ShardDataset, convert

pytestmark = pytest.mark.slow

equal = np.testing.assert_array_equal
X = np.arange(1.0, 401)
TRANSFORM = "prep.py:apply"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder, with four sources, whose module `prep` is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number, part in enumerate(np.split(X, 4)):
        write(f"raw/{number}.h5", {"x": part})
    yield
    sys.modules.pop("prep", None)


def save_prep(result, top=""):
    """prep.py, whose `apply` stores the expression `result` as y."""
    imports = "import functools, pathlib, random\nimport h5py, numpy as np\n"
    Path("prep.py").write_text(
        f"{imports}{top}\ndef apply(sample):\n    x = sample['x']\n    return {{'y': {result}}}\n"
    )
    importlib.invalidate_caches()


def run(out="out", transform=TRANSFORM, **options):
    return convert("raw", out, transform=transform, **{"jobs": 1, "shard_size": 512} | options)


def stored(out="out"):
    return ShardDataset(out).column("y")


# Files


def save_scale(factor):
    np.save("scale.npy", float(factor))
    Path("scale.txt").write_text(str(factor))
    write("scale.h5", {"factor": float(factor)})


READS = {  # the factor, and what stands at the top of the module
    "np.load": ("np.load('scale.npy')", ""),
    "np.loadtxt": ("np.loadtxt('scale.txt')", ""),
    "pathlib": ("float(pathlib.Path(__file__).with_name('scale.txt').read_text())", ""),
    "h5py": ("factor()", "def factor():\n    with h5py.File('scale.h5') as file:\n        return file['factor'][()]"),
    "on import": ("FACTOR", "FACTOR = np.load('scale.npy')"),
    "cached": ("factor()", "factor = functools.cache(lambda: np.load('scale.npy'))"),
}


@pytest.mark.parametrize("how", READS)
def test_a_change_to_a_file_that_the_transform_opens_rebuilds_the_output(how):
    factor, top = READS[how]
    save_prep(f"x * {factor}", top)
    for factor in (2, 30):
        save_scale(factor)
        assert not run().up_to_date
        equal(stored(), X * factor)
        assert run().up_to_date


@pytest.mark.parametrize("options", [{}, {"jobs": 2}, {"shuffle": True}, {"fingerprint": "content"}], ids=str)
def test_a_file_that_only_a_late_sample_opens_is_watched(options):
    save_prep("x * np.load('scale.npy') if x == 400 else x")
    for factor in (2, 30):
        save_scale(factor)
        run(**options)
        assert stored().max() == 400 * factor
    assert run(**options).up_to_date


def test_the_files_of_a_function_that_was_imported_are_watched():
    save_prep("x * np.load('scale.npy')")
    for factor in (2, 30):
        save_scale(factor)
        run(transform=importlib.import_module("prep").apply)
        equal(stored(), X * factor)


def test_a_file_stays_watched_after_an_update_that_did_not_open_it():
    save_prep("x * np.load('scale.npy') if x == 100 else x")
    save_scale(2)
    run()
    write("raw/4.h5", {"x": -X})
    assert run().shards_reused
    save_scale(30)
    run()
    assert stored()[99] == 3000


@pytest.mark.parametrize("first_source", [X[:100], -X[:100]], ids=["alone", "with a source"])
def test_a_killed_run_whose_opened_file_changes_ends_as_a_fresh_one(first_source):
    save_prep("x * factor()", READS["cached"][1])
    expected = np.append(first_source, X[100:])
    for step in itertools.count(2, 6):
        out = f"out{step}"
        save_scale(2)
        write("raw/0.h5", {"x": X[:100]})
        if not killed_at(step, lambda out=out: run(out)):
            break
        save_scale(30)
        if first_source[0] != X[0]:
            write("raw/0.h5", {"x": first_source})
        run(out)
        equal(stored(out), expected * 30, f"killed at step {step}")
    assert step > 20


def test_check_and_the_depfile_name_the_file_that_the_transform_opened():
    save_prep("x * np.load('scale.npy')")
    save_scale(2)
    run(depfile="out.d")
    assert "scale.npy" in Path("out.d").read_text()
    assert "numpy" not in Path("out.d").read_text()
    save_scale(30)
    assert "scale.npy" in invoke("convert", "raw", "-o", "out", "--transform", TRANSFORM, "--check", code=1).output


def test_files_that_the_transform_only_writes_or_never_opens_are_not_watched():
    save_prep(
        "log(x)", "def log(x):\n    with open('log.txt', 'a') as file:\n        print(x, file=file)\n    return x"
    )
    save_scale(2)
    run()
    save_scale(30)
    Path("log.txt").unlink()
    assert run().up_to_date


# Random numbers

DRAWS = {
    "numpy": ("np.random.rand()", ""),
    "random": ("random.random()", ""),
    "torch": ("torch.rand((), dtype=torch.float64).item()", "import torch"),
    "seeded on import": ("np.random.rand()", "np.random.seed(0)"),
}


@pytest.mark.parametrize("library", DRAWS)
@pytest.mark.torch
def test_no_two_samples_get_the_same_draw_and_jobs_change_nothing(library):
    save_prep(*DRAWS[library])
    run("two", jobs=2)
    assert len(set(stored("two"))) == len(X)
    run("one", shard_size=2048)
    equal(stored("one"), stored("two"))


def test_the_generators_do_not_repeat_one_another():
    Path("prep.py").write_text(
        "import random, numpy as np\n"
        "def apply(sample, rng):\n    return {'y': np.array([random.random(), np.random.rand(), rng.random()])}\n"
    )
    run()
    assert len(np.unique(stored())) == 3 * len(X)


def test_another_seed_gives_other_draws_for_every_sample():
    save_prep("np.random.rand()")
    run("first", seed=0)
    run("second", seed=1)
    assert not set(stored("first")) & set(stored("second"))


def test_an_update_draws_what_a_fresh_run_would_and_verify_agrees():
    save_prep("x + np.random.rand() + random.random()")
    run()
    write("raw/4.h5", {"x": -X})
    run()
    run("fresh")
    equal(stored(), stored("fresh"))
    invoke("verify", "out", "--source", "--transform", TRANSFORM)


def test_the_generators_of_the_calling_program_are_left_as_they_were():
    save_prep("np.random.rand() + random.random()")
    before = random.getstate(), np.random.get_state()
    run()
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
