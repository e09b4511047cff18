"""On Windows no relative path leads from one drive to another. Two folders play the drives."""

import os
import shutil

import numpy as np
import pytest
from support import cli_json, write

from h5convert import ShardDataset, convert

X = np.arange(24).reshape(6, 4)


@pytest.fixture
def drives(tmp_path, monkeypatch):
    relpath, commonpath = os.path.relpath, os.path.commonpath
    drives = [tmp_path / "C", tmp_path / "D"]

    def check(paths):
        if all(any(os.path.abspath(path).startswith(str(drive)) for path in paths) for drive in drives):
            raise ValueError("the paths are on different drives")

    monkeypatch.setattr(os.path, "relpath", lambda path, start=".": check([path, start]) or relpath(path, start))
    monkeypatch.setattr(os.path, "commonpath", lambda paths: check(paths) or commonpath(paths))
    for drive in drives:
        drive.mkdir()
    monkeypatch.chdir(drives[0])
    return drives


@pytest.mark.parametrize("link", [False, True])
def test_an_output_on_another_drive_reads_and_can_be_renamed(drives, link):
    c, d = drives
    convert(write(c / "raw/a.h5", {"x": X}), d / "out", link=link)
    np.testing.assert_array_equal(ShardDataset(d / "out").column("x"), X)
    (d / "out").rename(d / "renamed")
    assert convert(out=d / "renamed").shards_written == 0
    assert cli_json("verify", d / "renamed", "--source")["ok"]
    np.testing.assert_array_equal(ShardDataset(d / "renamed").column("x"), X)


def test_a_project_moves_and_its_labels_stay_on_another_drive(drives):
    c, d = drives
    write(c / "old/raw/a.h5", {"x": X})
    labels = write(d / "labels.h5", {"y": X[:, 0]})
    convert(c / "old/raw", c / "old/out", fields=["x", f"y={labels}::y"])
    shutil.move(c / "old", c / "new")
    assert cli_json("verify", c / "new/out", "--source")["ok"]
    convert(out=c / "new/out")
    np.testing.assert_array_equal(ShardDataset(c / "new/out").column("y"), X[:, 0])
