"""An output publishes only what was selected, to those who may read its sources, and an update loses no only copy."""

import os
import shutil
import stat
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import invoke, published, write

from h5convert import H5ConvertError, ShardDataset, convert

equal = np.testing.assert_array_equal
X = np.arange(60.0).reshape(20, 3)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sources(folder, files=4, first=0):
    return [Path(write(f"{folder}/{number}.h5", {"x": X + 100 * number})) for number in range(first, first + files)]


def refusal(*arguments):
    return invoke("convert", *arguments, code=2).stderr


# The only copy


@pytest.mark.parametrize("first", [10, 0], ids=["other names", "the same names"])
def test_an_output_whose_sources_are_gone_is_replaced_only_with_force(first, out):
    sources("old")
    convert("old", out)
    before = published(out)
    shutil.rmtree("old")
    for number in range(first, first + 4):
        write(f"new/{number}.h5", {"x": -X})

    assert "--force" in refusal("new", "-o", out)
    assert published(out) == before

    invoke("convert", "new", "-o", out, "--force")
    equal(ShardDataset(out).column("x"), np.tile(-X, (4, 1)))


@pytest.mark.parametrize("arguments", [["raw"], [], ["raw", "--shuffle"]], ids=["folder", "as it was made", "shuffled"])
def test_an_update_after_most_sources_were_deleted_is_refused(arguments):
    files = sources("raw")
    convert("raw", "out")
    before = published("out")
    for file in files[1:]:
        file.unlink()
    assert "--force" in refusal(*arguments, "-o", "out")
    assert published("out") == before


def test_it_is_samples_that_count_and_not_files():
    sources("raw")
    large = Path(write("raw/large.h5", {"x": np.tile(X, (20, 1))}))
    convert("raw", "out")
    large.unlink()
    with pytest.raises(H5ConvertError, match="force"):
        convert("raw", "out")


def test_an_update_drops_a_few_deleted_sources():
    files = sources("raw")
    convert("raw", "out")
    files[0].unlink()
    assert convert("raw", "out").samples == 60


def test_an_output_whose_sources_are_still_there_is_replaced():
    sources("old")
    convert("old", "out")
    sources("new", files=1, first=10)
    assert convert("new", "out").samples == 20


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
def test_sources_that_only_moved_need_no_force(fingerprint):
    sources("old")
    convert("old", "out", fingerprint=fingerprint)
    os.rename("old", "new")
    sources("new", files=1, first=4)
    assert convert("new", "out", fingerprint=fingerprint).samples == 100


# Permissions


@pytest.fixture
def usual_umask():
    if os.name != "posix":
        pytest.skip("needs POSIX permissions")
    before = os.umask(0o022)
    yield
    os.umask(before)


def readers(path):
    """Which of "group" and "others" can read anything at or below this path."""
    mode = Path(path).stat().st_mode
    if stat.S_ISDIR(mode):
        inside = set().union(*map(readers, Path(path).iterdir()))
        return inside & {who for who, bit in {"group": stat.S_IXGRP, "others": stat.S_IXOTH}.items() if mode & bit}
    return {who for who, bit in {"group": stat.S_IRGRP, "others": stat.S_IROTH}.items() if mode & bit}


@pytest.mark.usefixtures("usual_umask")
@pytest.mark.parametrize("options", [{}, {"link": True}, {"shuffle": True}], ids=str)
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_an_output_has_the_readers_of_its_most_private_source(mode, options, out):
    private = sources("raw")[2]
    private.chmod(mode)
    convert("raw", out, **options)
    assert readers(out) == readers(private)


@pytest.mark.usefixtures("usual_umask")
def test_a_source_in_a_private_folder_gives_a_private_output():
    sources("raw")
    os.chmod("raw", 0o700)
    convert("raw", "out")
    assert not readers("out")


@pytest.mark.usefixtures("usual_umask")
def test_a_private_file_of_labels_gives_a_private_output():
    os.chmod(write("labels.h5", {"y": np.arange(20)}), 0o600)
    convert(sources("raw", files=1), "out", fields=["x", "y=labels.h5::y"])
    assert not readers("out")


@pytest.mark.usefixtures("usual_umask")
def test_an_update_with_a_private_source_makes_the_output_private(out):
    sources("raw")
    convert("raw", out)
    sources("raw", files=1, first=4)[0].chmod(0o600)
    convert("raw", out)
    assert not readers(out)


@pytest.mark.usefixtures("usual_umask")
def test_an_output_of_read_only_sources_stays_writable_to_its_owner():
    sources("raw", files=1)[0].chmod(0o444)
    convert("raw", "out")
    assert all(path.stat().st_mode & stat.S_IWUSR for path in [Path("out"), *Path("out").rglob("*")] if path.is_dir())


# Attributes and paths


def scan(path="scan.h5", patient="Ada Lovelace"):
    write(path, {"scan/x": X, "scan/patient_id": np.arange(20)}, {"patient": patient, "scanner": "Prisma"})
    with h5py.File(path, "a") as file:
        file["scan"].attrs["born"] = "1815-12-10"
        file["scan/x"].attrs["units"] = "HU"
        file["scan/patient_id"].attrs["register"] = "St Mary"
    return path


def disclosed(out, *words):
    """Those of the words that a reader finds, in the files or, since tables may be compressed, through the dataset."""
    ds = ShardDataset(out)
    segments = [(each.file, each.attrs, each.attrs_of("/"), each.attrs_of("/scan")) for each in ds.segments]
    everything = b"".join([*published(out).values(), repr([ds.attrs, ds.field_attrs, segments]).encode()])
    return {word for word in words if word.encode() in everything}


ATTRIBUTES = ("Lovelace", "Prisma", "1815-12-10", "St Mary")


@pytest.mark.parametrize(
    "options",
    [{"fields": "x=scan/x"}, {"fields": "x=scan/x", "link": True}, {"root": "scan", "fields": "x"}],
    ids=["field", "linked", "root"],
)
@pytest.mark.parametrize("others", [[], ["Alan Turing"]], ids=["one file", "two files"])
def test_a_named_field_brings_its_own_attributes_and_no_others(others, options, out):
    convert([scan(), *(scan("other.h5", patient) for patient in others)], out, **options)
    assert not disclosed(out, *ATTRIBUTES, "Turing")
    assert ShardDataset(out).field_attrs["x"] == {"units": "HU"}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["-f", "scan/x", "--keep", "@*"], {"Lovelace", "Prisma", "1815-12-10"}),
        (["-f", "scan/x", "--keep", "@scanner"], {"Prisma"}),
        (["-f", "scan/x", "--keep", "@born"], {"1815-12-10"}),
        (["-f", "scan/x", "--keep", "@*", "--exclude", "@patient"], {"Prisma", "1815-12-10"}),
        (["-f", "scan/x", "-f", "scanner=@scanner"], {"Prisma"}),
        (["--exclude", "@patient"], {"Prisma", "1815-12-10", "St Mary"}),
        (["--exclude", "scan/patient_id"], {"Lovelace", "Prisma", "1815-12-10"}),
        ([], set(ATTRIBUTES)),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_attributes_are_kept_and_left_out_by_name(options, kept):
    invoke("convert", scan(), "-o", "out", *options)
    assert disclosed("out", *ATTRIBUTES) == kept


@pytest.mark.parametrize(
    "arguments",
    [
        ["{}/raw"],
        ["{}/raw", "--link"],
        ["{}/raw/0.h5", "-f", "x", "-f", "y={}/labels/0.h5::y"],
        ["{}/raw", "-f", "x", "-f", "y={}/labels/*.h5::y"],
        ["{}/raw", "-f", "x", "-f", "y={}/labels/*.h5::y", "--link"],
        ["{}/raw", "--transform", "{}/prep.py:same", "--depends", "{}/labels"],
    ],
    ids=" ".join,
)
def test_no_file_of_a_reader_holds_an_absolute_path(arguments, out, tmp_path):
    for file in sources("raw", files=2):
        write(f"labels/{file.name}", {"y": np.arange(20)})
    Path("prep.py").write_text("def same(sample):\n    return sample\n")
    invoke("convert", *(each.format(tmp_path) for each in arguments), "-o", out)
    assert not disclosed(out, tmp_path.name)
    if "--transform" not in arguments:
        invoke("verify", out, "--source")
        invoke("convert", "-o", out, "--check")


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        (["--exclude", "scan/pateint_id"], "patient_id"),
        (["--exclude", "*pateint_id"], "patient_id"),
        (["--exclude", "scan/x", "--exclude", "scan/Patient_ID"], "patient_id"),
        (["--exclude", "@pateint"], "patient"),
        (["-f", "scan/x", "--keep", "scan/pateint_id"], "patient_id"),
        (["-f", "scan/x", "--keep", "@scaner"], "scanner"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_pattern_that_matches_nothing_is_refused_with_the_nearest_name(options, nearest):
    message = refusal(scan(), "-o", "out", *options)
    assert options[-1] in message
    assert nearest in message
    assert not published("out")


def test_a_pattern_needs_a_match_in_only_one_file():
    files = [write("a.h5", {"scan/x": X}), scan()]
    assert list(convert(files, "out", exclude="scan/patient_id").fields) == ["scan/x"]


# Fields that come from names


@pytest.mark.parametrize("fingerprint", ["content", "stat"])
@pytest.mark.parametrize(
    ("field", "before", "after"),
    [
        ("@@split", "train/a.h5", "val/a.h5"),
        ("@@split", "train.h5", "val.h5"),
        ("@@folder", "train/a.h5", "val/a.h5"),
        ("@@file", "train.h5", "val.h5"),
    ],
)
def test_a_field_that_comes_from_a_name_follows_a_renaming(field, before, after, fingerprint):
    options = {"fields": ["x", f"name={field}"], "fingerprint": fingerprint}
    convert(write(before, {"x": X}), "out", **options)
    os.renames(before, after)
    assert not convert(after, "out", check=True, **options).up_to_date
    convert(after, "out", **options)
    ds = ShardDataset("out")
    assert set(ds.column("name")) == {ds.enums["name"]["val"]}


def test_the_recorded_splits_follow_a_renaming():
    sources("raw/train", files=2)
    sources("raw/test", files=1, first=2)
    convert("raw", "out", fingerprint="content")
    os.rename("raw/train", "raw/val")
    convert("raw", "out", fingerprint="content")
    assert ShardDataset("out", split="all").splits == {"val": 40, "test": 20}


def test_a_move_that_keeps_the_split_leaves_the_output_up_to_date():
    options = {"fields": ["x", "split=@@split"], "fingerprint": "content"}
    sources("here/train")
    convert("here/train", "out", **options)
    os.rename("here", "there")
    assert convert("there/train", "out", **options).up_to_date
