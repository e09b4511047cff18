"""Nothing of the user's is lost, and the sources are the files that a person would expect."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import published, write

from h5convert import H5ConvertError, ShardDataset, convert


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sources(*paths):
    """Each holds one sample: its place in this call."""
    for number, path in enumerate(paths):
        write(path, {"x": np.array([number])})


def note(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("mine")
    return Path(path)


def build(arguments="raw", out="out", **options):
    return convert(arguments, out, jobs=1, **options)


def order(arguments):
    build(arguments)
    return ShardDataset("out").column("x").tolist()


@pytest.mark.parametrize("options", [{}, {"force": True}, {"check": True}, {"dry_run": True}], ids=str)
@pytest.mark.parametrize("name", ["thesis.tex", ".hidden", "manifest.json", "zarr.json", "x/00000000.npy"])
def test_a_foreign_folder_is_refused(name, options):
    sources("raw/a.h5")
    note(f"out/{name}")
    with pytest.raises(H5ConvertError, match=r"not empty.*h5convert did not write it"):
        build(**options)
    assert published("out") == {name: b"mine"}
    assert not os.path.exists("out/.h5convert")


@pytest.mark.parametrize("out", ["raw", "raw/a.h5", "raw/a.h5/out", ".", ""])
def test_a_source_is_no_place_for_the_output(out):
    sources("raw/a.h5")
    before = published(".")
    with pytest.raises(H5ConvertError, match="-o") as refusal:
        build(out=out, force=True)
    assert refusal.value.exit_code == 2
    assert published(".") == before


def test_the_output_may_be_empty_new_or_behind_a_link():
    sources("raw/a.h5")
    os.mkdir("empty")
    os.makedirs("volume/lost+found")
    os.symlink("volume", "link")
    for out in ("empty", "deep/down/out", "link"):
        build(out=out)
        assert len(ShardDataset(out)) == 1
    assert os.path.islink("link")


def test_a_refusal_leaves_no_trace():
    sources("raw/a.h5")
    os.mkdir("empty")
    for out in ("empty", "deep/down/out"):
        with pytest.raises(H5ConvertError):
            build(out=out, fields="absent")
    assert (sorted(os.listdir()), os.listdir("empty")) == (["empty", "raw"], [])


def test_a_refused_update_leaves_the_old_output(out):
    sources("raw/a.h5")
    build(out=out)
    before = published(out)
    write("raw/b.h5", {"x": np.array([300])})
    with pytest.raises(H5ConvertError, match="uint8"):
        build(out=out, fields="x:uint8", force=True)
    assert published(out) == before


@pytest.mark.parametrize("lose_record", [False, True])
def test_the_users_files_in_the_output_are_kept(out, lose_record):
    sources("raw/a.h5", "raw/b.h5")
    build(out=out)
    notes = [note(out / name) for name in ("README", "x/notes.txt", "x/00000009.npy", "x/c/9", "plots/loss.png")]
    for options in ({"force": True}, {"format": "zarr"}, {"format": "npy"}, {"fields": "y=x"}):
        if lose_record:
            shutil.rmtree(out / ".h5convert")
        build(out=out, **options)
        assert [path.read_text() for path in notes] == ["mine"] * 5
    assert ShardDataset(out).column("y").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("format", "name"), [("npy", "y"), ("npy", "y/00000000.npy"), ("zarr", "y/zarr.json"), ("zarr", "y/c/0/notes")]
)
def test_a_users_file_in_the_way_is_not_overwritten(format, name):
    sources("raw/a.h5")
    build(format=format)
    mine = note(f"out/{name}")
    before = published("out")
    with pytest.raises(H5ConvertError, match=f"{name}: h5convert has no record of this file"):
        build(format=format, fields=["x", "y=x"], force=True)
    assert published("out") == before
    mine.unlink()
    build(format=format, fields=["x", "y=x"])
    assert ShardDataset("out")[0] == {"x": 0, "y": 0}


def test_a_depfile_never_replaces_a_source():
    sources("raw/a.h5")
    before = published("raw")
    with pytest.raises(H5ConvertError, match="--depfile"):
        build(depfile="raw/a.h5")
    assert published("raw") == before


def test_sources_are_untouched(out):
    write("raw/a.h5", {"x": np.arange(100)}, compression="gzip")
    before = published("raw"), os.stat("raw/a.h5").st_ctime_ns, os.stat("raw").st_mtime_ns
    build(out=out, fingerprint="content", stats="x")
    assert (published("raw"), os.stat("raw/a.h5").st_ctime_ns, os.stat("raw").st_mtime_ns) == before


@pytest.mark.parametrize("arguments", ["raw", "raw/*", "raw/**/*.h5", "raw/**"])
def test_an_output_inside_a_source_folder_is_no_source(arguments):
    sources("raw/a.h5")
    build(arguments, "raw/out")
    sources("raw/out/results.h5", "raw/out/runs/1.h5")
    assert build(arguments, "raw/out").up_to_date
    other = build(arguments, "raw/other")
    assert (other.sources, other.ignored_files) == (1, 0)


def test_a_folder_is_sorted_naturally():
    sources("raw/a/2.h5", "raw/a/10.h5", "raw/a2/1.h5", "raw/a10/1.h5", "raw/b9.h5", "raw/b010.h5")
    assert order("raw") == [0, 1, 2, 3, 4, 5]
    assert ShardDataset("out").segments[1].file == "a/10.h5"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("raw/*.h5", [0, 1]),
        ("raw/**/*.h5", [0, 1, 2]),
        ("raw/?.h5", [0]),
        ("raw/s[tu]b", [2]),
        ("~/raw/*.h5", [0, 1]),
        (["raw/sub", "raw/10.h5", Path("raw/2.h5")], [2, 1, 0]),
    ],
    ids=str,
)
def test_globs_and_the_order_of_arguments(arguments, expected, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    sources("raw/2.h5", "raw/10.h5", "raw/sub/1.h5")
    assert order(arguments) == expected


def test_hdf5_is_known_by_its_signature():
    sources("raw/a.dat", "raw/b", "raw/c.H5", "raw/d.HDF5")
    with h5py.File("raw/e.mat", "w", userblock_size=1024) as file:
        file["x"] = [4]
    note("raw/README.md")
    note("raw/._a.h5")
    os.mkfifo("raw/pipe")
    assert order("raw") == [0, 1, 2, 3, 4]
    assert build().ignored_files == 3


def test_every_bad_source_is_named_before_anything_is_written():
    sources("raw/a.h5")
    note("raw/b.h5")
    note("raw/c.HDF5")
    os.symlink("nowhere", "raw/d.h5")
    with pytest.raises(H5ConvertError, match=r"(?s)3 of 4 .*b\.h5.*c\.HDF5.*d\.h5.*--skip-bad"):
        build()
    assert not os.path.exists("out")


@pytest.mark.parametrize("name", ["two words", "données 数据", "run[1]", "a*b", "a:b", os.fsdecode(b"\xff")], ids=ascii)
def test_awkward_paths(name, out):
    sources(f"{name}/{name}.h5", "run1/run1.h5")
    out = out.with_name(f"out {name}{out.suffix}")
    assert build(name, out).samples == 1
    assert build(f"{name}/{name}.h5", out).up_to_date
    assert ShardDataset(out).segments[0].file == f"{name}.h5"


def test_a_file_that_is_named_twice_is_converted_once():
    sources("raw/a.h5", "raw/b.h5")
    os.symlink("a.h5", "raw/latest.h5")
    os.symlink(".", "raw/loop")
    with pytest.warns(match="converted once"):
        assert order(["raw/b.h5", "raw"]) == [1, 0]


def test_a_hidden_source_is_not_dropped_in_silence():
    sources("raw/a.h5", "raw/.b.h5")
    with pytest.warns(match=r"\.b\.h5 is hidden"):
        assert order("raw") == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("raw/trian.h5", "no such file or folder. Did you mean 'train.h5'"),
        (["raw", "docs"], "docs: no HDF5 file"),
        ("raw/*.hdf", "no HDF5 file"),
        ([], "no source"),
    ],
)
def test_arguments_that_match_nothing(arguments, message):
    sources("raw/train.h5")
    note("docs/README")
    with pytest.raises(H5ConvertError, match=message):
        build(arguments)


def test_a_source_folder_inside_the_output_is_refused_for_that_reason():
    sources("raw/a.h5")
    build()
    sources("out/more/b.h5")
    with pytest.raises(H5ConvertError, match=r"out/more.*output"):
        build("out/more")
