"""Fields from elsewhere: beside the root, in a paired file, or the name of where a sample comes from."""

import h5py
import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")


@pytest.mark.parametrize(
    ("root", "field", "lr", "hr"),
    [
        ("lr/*", "/hr/*", "lr/{}", "hr/{}"),
        ("lr/[0-9]*", "/hr/*", "lr/{}", "hr/{}"),
        ("x_*", "/y_*_big", "x_{}", "y_{}_big"),
        ("*/lr/*", "/*/hr/*", "s{0}/lr/{0}", "s{0}/hr/{0}"),
        ("lr/**/x", "/hr/*/y", "lr/a/{}/x", "hr/a/{}/y"),
    ],
)
def test_a_star_in_a_field_takes_what_the_roots_star_matched(tmp_path, root, field, lr, hr, tuning):
    numbers = [1, 2, 12, 21]
    datasets = {lr.format(n): [n] for n in numbers} | {hr.format(n): [-n] for n in numbers}

    convert(write(tmp_path / "a.h5", datasets), tmp_path / "out", root=root, fields=["lr=.", f"hr={field}"], jobs=1)

    ds = ShardDataset(tmp_path / "out")
    assert (ds.column("lr").tolist(), (-ds.column("hr")).tolist()) == (numbers, numbers)


def test_a_name_that_has_a_star_keeps_its_meaning(tmp_path):
    source = write(tmp_path / "a.h5", {"ep1/Q*": [1], "ep1/Q1": [2]})

    convert(source, tmp_path / "out", root="ep*", fields="Q*", jobs=1)

    assert ShardDataset(tmp_path / "out").column("Q*").tolist() == [1]


def test_a_missing_partner_is_refused_by_name_or_left_out(tmp_path):
    source = write(tmp_path / "a.h5", {"lr/1": [1], "lr/2": [2], "hr/2": [20]})
    options = {"root": "lr/*", "fields": ["lr=.", "hr=/hr/*"], "jobs": 1}
    with pytest.raises(H5ConvertError, match="/hr/1 does not exist"):
        convert(source, tmp_path / "out", **options)

    report = convert(source, tmp_path / "out", skip_incomplete=True, **options)

    assert ShardDataset(tmp_path / "out").column("hr").tolist() == [20]
    assert report.skipped == [{"file": "a.h5", "path": "/lr/1", "reason": "incomplete: it lacks 'hr'"}]


@pytest.mark.parametrize("fields", [None, ["x", "y"]])
def test_incomplete_segments_are_left_out_and_recorded(tmp_path, fields, tuning):
    whole = {f"{group}/{name}": [n, n] for n, group in enumerate("bcd") for name in "xy"}
    write(tmp_path / "1.h5", {"a/x": [9, 9], **whole})
    write(tmp_path / "2.h5", {"e/y": [9, 9]})

    report = convert(tmp_path, tmp_path / "out", root="*", fields=fields, skip_incomplete=True, jobs=1)

    assert ShardDataset(tmp_path / "out").column("x").tolist() == [0, 0, 1, 1, 2, 2]
    assert [tuple(item.values()) for item in report.skipped] == [
        ("1.h5", "/a", "incomplete: it lacks 'y'"),
        ("2.h5", "/e", "incomplete: it lacks 'x'"),
    ]


def test_a_mistyped_field_does_not_make_every_segment_incomplete(tmp_path):
    with pytest.raises(H5ConvertError, match="Did you mean 'label'"):
        convert(write(tmp_path / "a.h5", {"label": [1]}), tmp_path / "out", fields="lable", skip_incomplete=True)


def test_a_glob_pairs_files_in_order_and_each_keeps_its_attributes(tmp_path):
    for day in (1, 2, 10):
        for name, factor in (("t", 1.0), ("z", 100.0)):
            with h5py.File(write(tmp_path / name / f"{day}.nc", {"v": [day, day]}), "a") as file:
                file["v"].attrs.update(scale_factor=factor, long_name=name)
    options = {"fields": ["t=v", f"z={tmp_path}/z/*.nc::v"], "decode": True, "jobs": 1}

    convert(tmp_path / "t", tmp_path / "out", **options)

    ds = ShardDataset(tmp_path / "out")
    assert ds.column("z").tolist() == [100, 100, 200, 200, 1000, 1000]
    assert [attrs["long_name"] for attrs in ds.field_attrs.values()] == ["t", "z"]
    write(tmp_path / "z" / "2.nc", {"v": [1.0]})
    with pytest.raises(H5ConvertError, match=r"t/2\.nc: /v has 2 rows, but .*z/2\.nc: /v has 1"):
        convert(tmp_path / "t", tmp_path / "out", **options)


def test_the_folder_the_file_and_the_root_are_labels(tmp_path):
    write(tmp_path / "raw/dog/a.h5", {"test/x": [1], "train/x": [2, 3]})
    write(tmp_path / "raw/fox/a.h5", {"train/x": [4]})
    fields = ["x", "label=@@folder", "@@root:uint8", "@@file:str"]

    convert(tmp_path / "raw", tmp_path / "out", root="*", fields=fields, jobs=1)

    ds = ShardDataset(tmp_path / "out", split="all")
    assert ds.column("label").tolist() == [0, 0, 0, 1]
    np.testing.assert_array_equal(ds.column("root"), np.array([0, 1, 1, 1], "u1"), strict=True)
    assert ds.column("file") == ["a"] * 4
    assert ds.enums == {"label": {"dog": 0, "fox": 1}, "root": {"test": 0, "train": 1}}

    write(tmp_path / "raw/cat/b.h5", {"train/x": [0]})
    convert(tmp_path / "raw", tmp_path / "out", root="*", fields=fields, shard_size=8, jobs=1)
    assert ShardDataset(tmp_path / "out", split="all").column("label").tolist() == [0, 1, 1, 1, 2]


@pytest.mark.parametrize("glob", ["", ".", "/", "**", "/**"])
def test_excluding_everything_is_refused_with_the_cause(tmp_path, glob):
    with pytest.raises(H5ConvertError, match="would leave out everything") as refusal:
        convert(write(tmp_path / "a.h5", {"x": [1]}), tmp_path / "out", exclude=glob)

    assert refusal.value.exit_code == 2


def test_a_dry_run_gives_the_true_size_of_variable_length_rows(tmp_path):
    source = write(tmp_path / "a.h5", {"text": np.array([b"x" * 1000] * 50, h5py.string_dtype())})

    assert convert(source, tmp_path / "out", dry_run=True).bytes == 50 * (1000 + 8)
