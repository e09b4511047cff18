"""Samples that were never written are refused, however they are stored and cut, and so are those that come twice."""

import re
import shlex
import warnings

import h5py
import numpy as np
import pytest
from support import invoke, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert

equal = np.testing.assert_array_equal
X = np.arange(1, 61).reshape(20, 3)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_ahead(path, written, values=X, chunks=(2, 3), **others):
    """`x` has room for `values`, and holds only those at `written`, or none."""
    with h5py.File(write(path, others), "a") as file:
        dataset = file.create_dataset("x", values.shape, values.dtype, chunks=chunks)
        if written is not None:
            dataset[written] = values[written]
    return path


def virtual(path, rows, *mappings):
    """Each mapping has rows of the virtual dataset, a file, and the rows of its `x` that fill them."""
    layout = h5py.VirtualLayout((rows, 3), X.dtype)
    for filled, name, taken in mappings:
        layout[filled] = h5py.VirtualSource(name, "x", X.shape)[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


def refusal(sources, **options):
    with pytest.raises(H5ConvertError) as error:
        convert(sources, "out", **options)
    assert error.value.exit_code == 2
    return str(error.value)


def column(sources, **options):
    assert convert(sources, "out", **options).warnings == []
    return ShardDataset("out").column("x")


def crops_in(message):
    return shlex.split(" ".join(re.findall(r"-f '[^']*'", message)))


def test_a_contiguous_dataset_that_was_never_written():
    sources = [write("a.h5", {"x": X}), made_ahead("b.h5", None, chunks=None)]
    assert re.search(r"b\.h5: /x: 20 samples .*never written.*Leave that source out.*--accept x", refusal(sources))
    equal(column(sources, accept="x"), np.concatenate([X, 0 * X]))


@pytest.mark.parametrize("labels", [12, 13])
def test_a_contiguous_field_counts_as_written_where_it_is_not_its_fill_value(labels):
    source = made_ahead("a.h5", np.s_[:12], y=np.where(np.arange(20) < labels, 7, 0))
    assert crops_in(refusal(source)) == ["-f", f"x[:{labels}]", "-f", f"y[:{labels}]"]


@pytest.mark.parametrize(
    ("values", "chunks", "written", "options", "expected"),
    [
        (X.T, (3, 2), np.s_[:, :12], ["--axis", "1"], X[:12]),
        (X, (2, 3), np.s_[8:], ["--root", "/"], X[8:]),
        (X.reshape(4, 5, 3), (1, 5, 3), np.s_[:2], ["--segments", "axis"], X[:10]),
    ],
    ids=["a later axis", "the first rows", "stacked episodes"],
)
def test_the_crop_that_is_offered_gives_the_written_samples(values, chunks, written, options, expected):
    source = made_ahead("a.h5", written, values, chunks)
    message = invoke("convert", source, "-o", "out", *options, code=2).stderr
    assert f"{len(X) - len(expected)} samples" in message

    invoke("convert", source, "-o", "out", *options, *crops_in(message))

    (field,) = ShardDataset("out").fields
    equal(ShardDataset("out").column(field), expected)


@pytest.mark.parametrize(("field", "cropped"), [("image=x", "image=x[:12]"), ("x[*]", "x[:12]")])
def test_fields_that_were_named_are_told_their_rows_or_skip_the_rest(field, cropped):
    source = made_ahead("a.h5", np.s_[:12])
    assert re.search(r"\[:12\].*--skip-incomplete", refusal(source, fields=field))
    assert convert(source, "out", fields=cropped).samples == 12
    with pytest.warns(H5ConvertWarning, match="8 of the 20 rows"):
        assert convert(source, "out", fields=field, skip_incomplete=True).samples == 12


@pytest.mark.parametrize("written", [[np.r_[:4, 8:20]], [np.s_[:], np.s_[:4]]], ids=["a gap", "a full file"])
def test_no_crop_is_offered_that_would_drop_written_samples(written):
    message = refusal([made_ahead(f"{number}.h5", rows) for number, rows in enumerate(written)], root="/")
    assert "never written" in message
    assert "-f 'x[:4]'" not in message


def test_a_whole_segment_that_was_never_written():
    sources = [write("a.h5", {"x": X}), made_ahead("b.h5", None)]
    assert re.search(r"b\.h5: /x was never written.*--accept x", refusal(sources, sample="segment"))
    equal(column(sources, sample="segment", accept="x"), [X, 0 * X])


def test_a_whole_segment_that_was_written_in_part_is_kept_with_a_warning():
    with pytest.warns(H5ConvertWarning, match=r"a\.h5: /x: some of its values were never written"):
        convert(made_ahead("a.h5", np.s_[:4]), "out", sample="segment")
    equal(ShardDataset("out").column("x"), [np.concatenate([X[:4], 0 * X[4:]])])


@pytest.mark.parametrize("sample", ["row", "segment"])
def test_an_episode_that_was_never_written(sample):
    source = made_ahead("a.h5", np.s_[:10], at=[0, 10, 20])
    assert re.search(r"/x.*never written.*--accept x", refusal(source, segments="offsets:at", sample=sample))


@pytest.mark.parametrize("sample", ["row", "segment"])
def test_unwritten_rows_outside_every_episode_do_not_matter(sample):
    with pytest.warns(H5ConvertWarning, match="no episode covers 8 of the 20 rows") as told:
        convert(made_ahead("a.h5", np.s_[:12], at=[0, 6, 12]), "out", segments="offsets:at", sample=sample)
    assert len(told) == 1
    equal(ShardDataset("out").column("x").reshape(-1, 3), X[:12])


def test_rows_between_the_parts_of_a_virtual_dataset():
    write("part.h5", {"x": X})
    source = virtual("a.h5", 20, (np.s_[:8], "part.h5", np.s_[:8]), (np.s_[12:], "part.h5", np.s_[12:]))
    assert "/x: 4 samples from row 8 on were never written" in refusal(source)
    with h5py.File(source) as file:
        equal(column(source, accept="x"), file["x"])


def test_rows_that_were_never_written_behind_a_virtual_dataset():
    source = virtual("a.h5", 20, (np.s_[:], made_ahead("part.h5", np.s_[:12]), np.s_[:]))
    assert "never written" in refusal(source)


def test_a_source_that_a_virtual_dataset_covers_in_part_is_refused():
    sources = [write("a.h5", {"x": X}), virtual("b.h5", 12, (np.s_[:], "a.h5", np.s_[:12]))]
    assert re.search(r"b\.h5 takes its data from a\.h5.*would come twice.*--accept x", refusal(sources))
    equal(column(sources, accept="x"), np.concatenate([X, X[:12]]))
    equal(column("b.h5"), X[:12])


def test_a_source_that_gives_a_virtual_dataset_a_few_of_its_rows_is_refused():
    write("other.h5", {"x": -X})
    whole = virtual("b.h5", 30, (np.s_[:10], "a.h5", np.s_[:10]), (np.s_[10:], "other.h5", np.s_[:]))
    assert "would come twice" in refusal([write("a.h5", {"x": X}), whole])


def test_a_source_is_not_dropped_because_half_of_it_is_mapped_twice():
    half = virtual("b.h5", 20, (np.s_[:10], "a.h5", np.s_[:10]), (np.s_[10:], "a.h5", np.s_[:10]))
    assert "would come twice" in refusal([write("a.h5", {"x": X}), half])


def test_accept_keeps_the_rows_that_skip_incomplete_would_drop(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (100, 4), "f4", chunks=(20, 4))[:60] = 1
    for accept, samples in (([], 60), (["x"], 100)):
        with warnings.catch_warnings(action="ignore"):
            report = convert(tmp_path / "a.h5", tmp_path / str(samples), skip_incomplete=True, accept=accept)
        assert report.samples == samples
