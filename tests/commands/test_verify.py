"""verify: the checksums, and every value against its source."""

import os
import shutil

import h5py
import numpy as np
import pytest
from support import cli, cli_json, published, write

from h5convert import convert
from h5convert.commands.verify import verify
from h5convert.events import Silent
from h5convert.execute.workers import LocalWorkers


def problems(out, source=False, jobs=1):
    with LocalWorkers(jobs) as workers:
        verdict = verify(str(out), source, workers, 1 << 30, Silent())
    assert verdict.ok == (not verdict.problems)
    return verdict.problems


def build(raw, out, **options):
    return convert(raw, out, shard_size=640, jobs=1, listener=Silent(), **options)


@pytest.fixture
def raw(tmp_path):
    for number in range(2):
        x = np.arange(160.0).reshape(20, 8) * number
        x[0, 1] = np.nan
        datasets = {"x": x, "word": [f"é{row}" for row in range(20)], "grid": np.arange(3), "own": [number] * 2}
        with h5py.File(write(tmp_path / "raw" / f"{number}.h5", datasets, {"label": number}, chunks=True), "r+") as f:
            rows = np.array([np.arange(row) for row in range(20)], object)
            f.create_dataset("spikes", data=rows, dtype=h5py.vlen_dtype("i8"))
    return tmp_path / "raw"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample": "segment"},
        {"fields": ["next=x[1:, ::2]:float16", "word[:-1]:bytes", "label=@label"], "stats": "next"},
        {"fields": ["x"], "axis": 1},
    ],
    ids=["rows", "segments", "crops and casts", "columns"],
)
def test_a_whole_output_passes_and_stays_as_it_is(raw, out, options):
    build(raw, out, **options)
    before = published(out)
    assert problems(out) == problems(out, source=True) == problems(out, source=True, jobs=2) == []
    assert published(out) == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": os.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "too long": lambda path: os.truncate(path, path.stat().st_size + 1),
    "damaged": flip,
}


@pytest.mark.parametrize("state", DAMAGE)
def test_every_damaged_file_is_named(raw, out, state):
    build(raw, out)
    files = [out / name for name in published(out) if name != "manifest.json"]
    for path in files:
        DAMAGE[state](path)
    found = [problem.split(": ")[:2] for problem in problems(out)]
    assert sorted(found) == sorted([str(path), f"it is {state}"] for path in files)


@pytest.mark.parametrize("damage", [os.unlink, flip, lambda path: os.truncate(path, 50)])
def test_a_damaged_manifest(raw, out, damage):
    build(raw, out)
    damage(out / "manifest.json")
    [problem] = problems(out)
    assert "manifest.json" in problem


@pytest.mark.parametrize(
    ("path", "index", "value", "row"),
    [
        ("x", (13, 7), 0.5, "x: row 33"),
        ("x", (0, 0), -0.0, "x: row 20"),
        ("x", (0, 1), 1, "x: row 20"),
        ("word", 19, "e19", "word: row 39"),
        ("spikes", 3, [0, 1, 3], "spikes: row 23"),
        ("spikes", 3, [0, 1], "spikes: row 23"),
        ("own", 1, 9, "own"),
    ],
)
def test_one_value_that_differs_from_its_source(raw, out, path, index, value, row):
    build(raw, out)
    with h5py.File(raw / "1.h5", "r+") as file:
        file[path][index] = value
    assert problems(out) == []
    [problem] = problems(out, source=True)
    assert row in problem
    assert str(raw / "1.h5") in problem


def test_a_shared_side_array_that_differs_in_one_source(raw, out):
    build(raw, out)
    with h5py.File(raw / "1.h5", "r+") as file:
        file["grid"][0] = 9
    assert "grid" in problems(out, source=True)[0]


@pytest.mark.parametrize("owner", ["/", "x"])
def test_an_attribute_that_differs_from_its_source(tmp_path, out, owner):
    source = write(tmp_path / "a.h5", {"x": np.arange(3)})
    for scale in (1, 2):
        with h5py.File(source, "r+") as file:
            file[owner].attrs["scale"] = scale
        if scale == 1:
            build(source, out)
    assert problems(out, source=True)


def test_a_source_of_another_length(tmp_path, out):
    build(write(tmp_path / "a.h5", {"x": np.arange(30)}), out)
    write(tmp_path / "a.h5", {"x": np.arange(31)})
    [problem] = problems(out, source=True)
    assert problem.startswith("x: the output has 30 rows")
    assert "the sources 31 rows" in problem


def test_checksums_need_no_sources(raw, out):
    build(raw, out)
    (raw / "1.h5").unlink()
    assert problems(out) == []
    assert "1.h5" in problems(out, source=True)[0]
    shutil.rmtree(out / ".h5convert")
    assert problems(out) == []
    assert "record of its sources is lost" in problems(out, source=True)[0]


def test_sources_are_found_after_a_move(raw, out, tmp_path):
    build(raw, out)
    (moved := tmp_path / "moved").mkdir()
    out = out.rename(moved / out.name)
    assert problems(out, source=True) == []
    raw.rename(moved / "raw")
    assert problems(out, source=True) == []


def test_skipped_sources_stay_out(raw, out):
    (raw / "0a.h5").write_text("no HDF5")
    build(raw, out, skip_bad=True)
    assert problems(out, source=True) == []


def test_a_field_from_another_file(tmp_path, out):
    labels = write(tmp_path / "y.h5", {"y": np.arange(5)})
    build(write(tmp_path / "x.h5", {"x": np.ones(5)}), out, fields=["x", "y=y.h5::y"])
    assert problems(out, source=True) == []
    write(labels, {"y": np.arange(5) % 4})
    assert problems(out, source=True)[0].startswith(f"y: row 4 differs from {labels}")


def test_a_virtual_source_that_is_gone_does_not_pass_for_zeros(tmp_path, out):
    part = write(tmp_path / "part.h5", {"x": np.zeros(5)})
    layout = h5py.VirtualLayout((5,), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "x", (5,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    build(tmp_path / "a.h5", out)
    part.unlink()
    assert "part.h5" in problems(out, source=True)[0]


def test_the_command(raw, tmp_path):
    build(raw, out := tmp_path / "out")
    assert "every value equals its source" in cli("verify", out, "--source").stdout
    flip(shard := out / "x/00000001.npy")
    done = cli("verify", out, code=1)
    assert (done.stdout, str(shard) in done.stderr) == ("", True)
    verdict = cli_json("verify", out, code=1)
    assert (verdict["ok"], len(verdict["problems"])) == (False, 1)
    assert "no output here" in cli("verify", tmp_path / "absent", code=2).stderr
