"""A linked output as a build step, and what happens when its sources do not stay as they were."""

import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import cli, cli_json, published, write

from h5convert import H5ConvertError, Patches, ShardDataset, ShardLoader, convert, open_hdf5

equal = np.testing.assert_array_equal
VALUES = np.random.default_rng(0).integers(1 << 20, size=(3, 40, 30, 20), dtype="i4")
ROWS = VALUES.reshape(-1, 30, 20)


@pytest.fixture(params=[{}, {"chunks": (1, 30, 20), "compression": 1}], ids=["contiguous", "gzip"])
def raw(request, tmp_path):
    for number, values in enumerate(VALUES):
        write(tmp_path / f"job/raw/{number}.h5", {"x": values}, **request.param)
    return tmp_path / "job/raw"


@pytest.fixture
def linked(raw):
    assert convert(raw, raw.parent / "out", link=True).linked == ["x"]
    return raw.parent / "out"


def change(path):
    with h5py.File(path, "r+") as file:
        file["x"][0] = 0


def replace_keeping_the_time(path):
    shutil.copy2(path, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


FAULTS = {
    "has changed": change,
    "or been replaced": replace_keeping_the_time,
    "cut short": lambda path: os.truncate(path, 3000),
    "is missing": os.remove,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_source_that_is_not_as_it_was_gives_no_values(raw, linked, cause):
    read, unread = ShardDataset(linked), ShardDataset(linked)
    read.column("x")
    FAULTS[cause](raw / "1.h5")
    attempts = [
        lambda: ShardDataset(linked),
        lambda: read[50],
        lambda: read.take([0, 79]),
        lambda: unread[50],
        lambda: pickle.loads(pickle.dumps(unread))[50],
        lambda: Patches(read, (30, 20))[50],
        lambda: list(ShardLoader(read, 8, workers=1, output="numpy")),
    ]
    for attempt in attempts:
        with pytest.raises(H5ConvertError, match=rf"1\.h5: this source .*{cause}.*h5convert convert -o"):
            attempt()


def test_verify_and_a_rerun_see_a_change(raw, linked):
    assert convert(out=linked).up_to_date
    change(raw / "1.h5")
    assert "1.h5" in cli_json("verify", linked, code=1)["problems"][0]
    write(raw / "3.h5", {"x": VALUES[0]})
    cli("convert", "-o", linked, "--depfile", linked.parent / "out.d")
    assert (linked.parent / "out.d").read_text().count("raw/1.h5")
    expected = np.concatenate([ROWS, VALUES[0]])
    expected[40] = 0
    equal(ShardDataset(linked).column("x"), expected)
    assert convert(out=linked).linked == ["x"]


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
def test_a_rerun_mends_a_source_that_was_only_touched(raw, fingerprint):
    out = raw.parent / "out"
    convert(raw, out, link=True, fingerprint=fingerprint)
    for touch in (lambda path: os.utime(path, (5, 5)), lambda path: path.chmod(0o444), replace_keeping_the_time):
        touch(raw / "1.h5")
        convert(raw, out, link=True, fingerprint=fingerprint)
        equal(ShardDataset(out).column("x"), ROWS)


def test_without_link_it_stands_alone_and_nothing_was_written_beside_the_sources(raw, linked):
    assert sorted(os.listdir(raw)) == ["0.h5", "1.h5", "2.h5"]
    assert sum(map(len, published(linked).values())) < ROWS.nbytes / 20
    assert convert(raw, linked).linked == []
    convert(raw, raw.parent / "fresh")
    assert published(linked) == published(raw.parent / "fresh")
    shutil.rmtree(raw)
    equal(ShardDataset(linked).column("x"), ROWS)


def test_the_output_and_its_sources_may_move_together(tmp_path, linked):
    shutil.copytree(tmp_path / "job", tmp_path / "copy")
    shutil.rmtree(tmp_path / "job")
    equal(ShardDataset(tmp_path / "copy/out").column("x"), ROWS)


def test_sources_says_where_they_lie_now(tmp_path, raw, linked):
    raw.rename(tmp_path / "moved")
    with pytest.raises(H5ConvertError, match="sources=FOLDER"):
        ShardDataset(linked)
    dataset = ShardDataset(linked, sources=tmp_path / "moved")
    equal(pickle.loads(pickle.dumps(dataset)).column("x"), ROWS)
    change(tmp_path / "moved/2.h5")
    with pytest.raises(H5ConvertError, match=r"moved/2\.h5"):
        dataset.column("x")


def test_a_moved_output_is_linked_anew(tmp_path, raw, linked):
    linked.rename(tmp_path / "out")
    convert(raw, tmp_path / "out", link=True)
    equal(ShardDataset(tmp_path / "out").column("x"), ROWS)


def test_sources_are_read_through_a_cache(tmp_path, linked, tuning):
    dataset = ShardDataset(linked, ["x", "_index"], cache=tmp_path / "cache")
    for batch in ShardLoader(dataset, 16, shuffle="stream", output="numpy"):
        equal(batch["x"], ROWS[batch["_index"]])
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) > ROWS.nbytes / 2


@pytest.mark.parametrize("is_out_remote", [False, True])
def test_sources_in_a_bucket(s3, bucket, tmp_path, raw, is_out_remote):
    s3.upload(raw, f"{bucket}/raw")
    out = f"{bucket}/out" if is_out_remote else tmp_path / "out"
    assert convert(f"{bucket}/raw", out, link=True).linked == ["x"]
    assert convert(f"{bucket}/raw", out, link=True).up_to_date
    for batch in ShardLoader(ShardDataset(out, ["x", "_index"]), 16, shuffle="stream", workers=1, output="numpy"):
        equal(batch["x"], ROWS[batch["_index"]])
    uncached = ShardDataset(out, cache=False)
    equal(uncached.take([5, 100])["x"], ROWS[[5, 100]])
    s3.put(f"{bucket}/raw/1.h5", (raw / "0.h5").read_bytes())
    for attempt in (lambda: ShardDataset(out), lambda: uncached[50]):
        with pytest.raises(H5ConvertError, match=r"raw/1\.h5"):
            attempt()


def test_open_hdf5_takes_the_keywords_of_both(tmp_path, raw, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dataset = open_hdf5(raw, fields="y=x[:, 0]", transform=lambda sample: -sample["y"])
    equal(dataset[50], -ROWS[50, 0])
    equal(open_hdf5(raw, sample="segment", as_tuple=True)[1][0], VALUES[1])
    equal(dataset[50], -ROWS[50, 0])
    change(raw / "1.h5")
    equal(open_hdf5(raw)[40]["x"], 0)
    with pytest.raises(TypeError, match="feilds"):
        open_hdf5(raw, feilds="x")


@pytest.mark.slow
def test_every_rank_may_call_open_hdf5(tmp_path, raw):
    code = "import sys, h5convert; print(h5convert.open_hdf5(sys.argv[1]).column('x').sum())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, raw], env=environment, stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert [int(rank.communicate()[0]) for rank in ranks] == [ROWS.sum()] * 3


def test_other_sources_leave_nothing_in_the_cache_for_the_true_ones(tmp_path):
    for name, value in {"true": 1, "other": 7}.items():
        os.utime(write(tmp_path / name / "a.h5", {"x": np.full((4, 3), value)}), (1e9, 1e9))
    convert(tmp_path / "true", tmp_path / "out", link=True)
    assert ShardDataset(tmp_path / "out", sources=tmp_path / "other", cache=tmp_path / "cache")[0]["x"][0] == 7
    assert ShardDataset(tmp_path / "out", cache=tmp_path / "cache")[0]["x"][0] == 1


def test_a_renamed_project_converts_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("old/raw/a.h5", {"x": np.arange(4)})
    convert("old/raw", "old/out", link=True)
    os.rename("old", "new")
    write("new/raw/b.h5", {"x": np.arange(4, 6)})
    convert(out="new/out")
    np.testing.assert_array_equal(ShardDataset("new/out").column("x"), range(6))
