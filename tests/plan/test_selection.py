"""The selection options, alone and together, and what they refuse."""

import zlib

import h5py
import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert

equal = np.testing.assert_array_equal
X = np.arange(18).reshape(6, 3)
CUBE = np.arange(24).reshape(2, 4, 3)


@pytest.fixture
def made(out, monkeypatch):
    """Converts one file for each dict of datasets."""
    monkeypatch.chdir(out.parent)

    def made(*files, **options):
        convert([write(f"{n}.h5", datasets) for n, datasets in enumerate(files)], out, **options)
        return ShardDataset(out)

    return made


def plain(values):
    return [plain(value) for value in values] if isinstance(values, list) else np.asarray(values).tolist()


def columns(ds):
    return {name: plain(ds.column(name)) for name in ds.fields}


def bounds(ds):
    return [(segment.start, segment.stop) for segment in ds.segments]


# The sources, the options, and every field's values.
SELECTIONS = {
    "the largest sets the rows": ([{"x": X, "y": X[:, 0], "names": [1, 2], "n": 1}], {}, {"x": X, "y": X[:, 0]}),
    "exclude": ([{"x": X, "g/a": X, "g/b": X, "big": np.zeros(99)}], {"exclude": ["g/*", "big"]}, {"x": X}),
    "exclude a group": ([{"x": X, "g/a": X}], {"exclude": ["g"]}, {"x": X}),
    "keep beats length": ([{"x": X, "grid": np.zeros((6, 9))}], {"keep": ["grid"]}, {"x": X}),
    "a path twice": ([{"o": X}], {"fields": ["o[:-1]", "next=o[1:]"]}, {"o": X[:-1], "next": X[1:]}),
    "escapes": ([{"a:b=c@[d]": X}], {"fields": [r"a\:b\=c\@\[d\][:, 0]"]}, {"a:b=c@[d]": X[:, 0]}),
    "a member": ([{"t": np.array([(1, 2)], "i4,i2")}], {"fields": ["t/f1"]}, {"t/f1": [2]}),
    "roots keep their order": ([{"a/x": [1], "b/x": [2]}], {"root": ["b", "a"]}, {"x": [2, 1]}),
    "globs sort naturally": ([{"e10/x": [1], "e2/x": [2]}], {"root": "e*"}, {"x": [2, 1]}),
    "a dataset as root": ([{"a": [1, 2], "b": [3]}], {"root": "*"}, {"data": [1, 2, 3]}),
    "a dot": ([{"a": [1, 2], "b": [3]}], {"root": "*", "fields": ["."]}, {"data": [1, 2, 3]}),
    "from the top": ([{"a/x": [1, 2], "n": 7}], {"root": "a", "fields": ["x", "/n"]}, {"x": [1, 2], "n": [7, 7]}),
    "a file per sample": ([{"x": X, "y": 1}, {"x": -X, "y": 2}], {"sample": "segment"}, {"x": [X, -X], "y": [1, 2]}),
    "only scalars": ([{"x": 1}, {"x": 2}], {}, {"x": [1, 2]}),
    "ragged samples": ([{"x": X}, {"x": X[:0]}], {"sample": "segment", "ragged": True}, {"x": [X, []]}),
    "ragged rows": ([{"x": X[:1]}, {"x": X[:1, :2]}], {"ragged": True}, {"x": [[0, 1, 2], [0, 1]]}),
    "an empty file": ([{"x": np.empty(0)}, {"x": X}], {}, {"x": X}),
    "axis": ([{"x": X, "y": [7, 8, 9], "z": X[:, 0]}], {"axis": 1}, {"x": X.T, "y": [7, 8, 9]}),
    "the last axis": ([{"x": CUBE}], {"axis": -1}, {"x": np.moveaxis(CUBE, 2, 0)}),
    "a star": ([{"x": X, "y": X.T}], {"fields": ["x", "y[:, *]"]}, {"x": X, "y": X}),
    "whole values": (
        [{"x": [1, 2], "m": [5, 6], "s": "a"}, {"x": [3], "m": [7, 8], "s": "b"}],
        {"fields": ["x", "m[None]", "s"]},
        {"x": [1, 2, 3], "m": [[5, 6], [5, 6], [7, 8]], "s": ["a", "a", "b"]},
    ),
    "a value per episode": (
        [{"x": X, "at": [0, 2, 2, 6], "won": [7, 8, 9]}],
        {"segments": "offsets:at", "fields": ["x", "won"]},
        {"x": X, "won": [7, 7, 9, 9, 9, 9]},
    ),
    "per row, if both fit": (
        [{"x": [1, 2], "at": [0, 2, 2], "y": [7, 8]}],
        {"segments": "offsets:at", "fields": ["x", "y"]},
        {"x": [1, 2], "y": [7, 8]},
    ),
    "episodes as samples": (
        [{"x": X, "at": [0, 2, 2, 6], "won": [7, 8, 9], "n": 4}],
        {"segments": "offsets:at", "sample": "segment", "ragged": True, "fields": ["x", "won", "n"]},
        {"x": [X[:2], [], X[2:]], "won": [7, 8, 9], "n": [4, 4, 4]},
    ),
    "flagged episodes as samples": (
        [{"x": X, "done": [0, 0, 1, 0, 0, 0]}],
        {"segments": "ends:done", "sample": "segment"},
        {"x": [X[:3], X[3:]], "done": [[0, 0, 1], [0, 0, 0]]},
    ),
    "episodes along axis 1 as samples": (
        [{"x": X.T, "at": [0, 3, 6]}],
        {"segments": "offsets:at", "sample": "segment", "axis": 1, "fields": ["x"]},
        {"x": [X[:3].T, X[3:].T]},
    ),
    "stacked episodes": (
        [{"x": CUBE, "won": [7, 8]}],
        {"segments": "axis"},
        {"x": CUBE.reshape(8, 3), "won": [7] * 4 + [8] * 4},
    ),
    "stacked and cropped": (
        [{"x": CUBE}],
        {"segments": "axis", "fields": ["x[::-1, 1:, 0]"]},
        {"x": CUBE[::-1, 1:, 0].ravel()},
    ),
    "stacked with a star": (
        [{"x": CUBE}],
        {"segments": "axis", "fields": ["x[:, :, *]"]},
        {"x": CUBE.transpose(0, 2, 1).reshape(6, 4)},
    ),
    "stacked episodes as samples": (
        [{"x": CUBE, "won": [7, 8]}],
        {"segments": "axis", "sample": "segment"},
        {"x": CUBE, "won": [7, 8]},
    ),
}


@pytest.mark.parametrize(("files", "options", "expected"), SELECTIONS.values(), ids=SELECTIONS)
def test_selects(made, files, options, expected):
    assert columns(made(*files, **options)) == {name: plain(values) for name, values in expected.items()}


@pytest.mark.parametrize(
    ("marks", "rule", "expected"),
    [
        ({"a": [0, 1, 0, 0, 0, 1]}, "ends:a", [(0, 2), (2, 6)]),
        ({"a": [1, 1, 0, 0, 0, 0], "b": [[0], [1], [0], [1], [0], [0]]}, "ends:a,b", [(0, 1), (1, 2), (2, 4), (4, 6)]),
        ({"a": [0, 0, 4, 6, 6]}, "offsets:a", [(0, 0), (0, 4), (4, 6), (6, 6)]),
        ({"a": [[0, 1], [1, 1], [1, 6]]}, "offsets:a", [(0, 1), (1, 1), (1, 6)]),
    ],
)
def test_episodes_in_each_of_two_files(made, marks, rule, expected):
    ds = made({"x": X, **marks}, {"x": X, **marks}, segments=rule)
    assert bounds(ds) == expected + [(start + 6, stop + 6) for start, stop in expected]
    assert [segment.file for segment in ds.segments] == ["0.h5"] * len(expected) + ["1.h5"] * len(expected)


def test_a_star_stays_within_one_level_and_the_rest_is_reported(made):
    with pytest.warns(H5ConvertWarning, match="outside --root: /g"):
        assert columns(made({"e1/x": [1], "g/e2/x": [2]}, root="*e*")) == {"x": [1]}


def test_rows_outside_every_episode_are_reported(made):
    with pytest.warns(H5ConvertWarning, match="2 of the 6 rows"):
        ds = made({"x": X, "at": [[1, 3], [4, 6]]}, segments="offsets:at")
    assert bounds(ds) == [(0, 2), (2, 4)]
    equal(ds.column("x"), X[[1, 2, 4, 5]])


SHORT_LABELS = [{"x": X, "y": X[:, 0]}, {"x": X, "y": X[:4, 0]}]
NO_TARGETS = [{"x": X, "y": X}, {"x": X}]

# The sources, the options, and what the message must say.
REFUSALS = {
    "no such field": ([{"image": X}], {"fields": ["imgae"]}, r"0.h5.*imgae.*image"),
    "no such root": ([{"x": X}], {"root": "demo_*"}, r"demo_\*"),
    "no such attribute": ([{"x": X}], {"fields": ["x", "@label"]}, r"0.h5.*label"),
    "nothing to keep": ([{"x": X}], {"keep": ["typo"]}, "typo"),
    "no such flags": ([{"x": X}], {"segments": "ends:done"}, r"0.h5.*done"),
    "no datasets": ([{}], {}, "no data"),
    "no rows": ([{"x": X[:0]}], {}, "no data"),
    "all excluded": ([{"x": X}], {"exclude": ["*"]}, "no data"),
    "only scalars, as rows": ([{"x": 1}], {"root": "/"}, "--sample segment"),
    "a name twice": ([{"x": X, "y": X}], {"fields": ["a=x", "a=y"]}, "'a'"),
    "unequal rows": ([{"x": X, "y": X[:4]}], {"fields": ["x", "y"]}, r"x has 6 rows.*y has 4"),
    "unequal rows later": (SHORT_LABELS, {"root": "/"}, r"1.h5.*y has 4.*--keep y"),
    "unequal rows later, with no option": (SHORT_LABELS, {}, r"\by\b"),
    "a dataset is missing": (NO_TARGETS, {"root": "/"}, r"0.h5.*'y'.*1.h5"),
    "a dataset is missing, with no option": (NO_TARGETS, {}, r"\by\b"),
    "shapes differ": ([{"x": X}, {"x": X[:, :2]}], {}, r"\(3,?\).*0.h5.*\(2,?\).*1.h5.*--ragged"),
    "ranks differ": ([{"x": X}, {"x": CUBE}], {"ragged": True}, "number of axes"),
    "dtypes differ": ([{"x": X}, {"x": X / 2}], {}, "-f x:float64"),
    "no such axis": ([{"x": X}], {"axis": 2}, "axis 2"),
    "an index outside": ([{"x": X}], {"fields": ["x[:, 3]"]}, "index 3"),
    "too many indices": ([{"x": X}], {"fields": ["x[:, :, 0]"]}, "3 axes"),
    "two stars": ([{"x": X}], {"fields": ["x[*, *]"]}, "not a crop"),
    "a zero step": ([{"x": X}], {"fields": ["x[::0]"]}, "not a crop"),
    "not a dtype": ([{"x": X}], {"fields": ["x:in64"]}, "not a dtype"),
    "not a rule": ([{"x": X}], {"segments": "starts:x"}, "ends:PATH"),
    "not a sample": ([{"x": X}], {"sample": "file"}, "row or segment"),
    "offsets decrease": ([{"x": X, "at": [0, 4, 2, 6]}], {"segments": "offsets:at"}, "2 in row 2"),
    "ranges overlap": ([{"x": X, "at": [[0, 4], [3, 6]]}], {"segments": "offsets:at"}, "overlap"),
    "a negative offset": ([{"x": X, "at": [-1, 6]}], {"segments": "offsets:at"}, "negative"),
    "offsets leave": ([{"x": X, "at": [0, 7]}], {"segments": "offsets:at"}, "7 leaves"),
    "a fractional offset": ([{"x": X, "at": [0, 2.5, 6]}], {"segments": "offsets:at"}, r"at.*2\.5"),
    "too few flags": ([{"x": X, "done": [0, 1]}], {"segments": "ends:done"}, "2 flags for 6 rows"),
    "uneven episodes": ([{"x": X, "at": [0, 2, 6]}], {"segments": "offsets:at", "sample": "segment"}, "--ragged"),
    "another file, two sources": ([{"x": X}] * 3, {"fields": ["x", "y=0.h5::x"]}, "source"),
    "another file is missing": ([{"x": X}], {"fields": ["x", "y=labels.h5::y"]}, "labels.h5"),
}


@pytest.mark.parametrize(("files", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refuses(tmp_path, monkeypatch, files, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(H5ConvertError, match=f"(?s){message}") as refusal:
        convert([write(f"{n}.h5", datasets) for n, datasets in enumerate(files)], "out", **options)
    assert refusal.value.exit_code == 2
    assert not (tmp_path / "out/manifest.json").exists()


def test_values_of_a_segment_or_an_episode_are_stored_once(made, out):
    wide = np.random.default_rng(0).random((2, 20_000))
    source = {"x": np.zeros(500, "u1"), "at": [0, 200, 500], "goal": wide}
    ds = made(source, segments="offsets:at", fields=["x", "goal", "both=goal[None]"])
    equal(ds.take([199, 200])["goal"], wide)
    equal(ds[499]["both"], wide)
    assert sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) < 4 * wide.nbytes


def test_side_arrays_are_shared_unless_they_differ(made):
    names = np.array([b"cat", b"dog"])
    files = (
        {"x": X, "names": names, "gain": [1, 2], "rate": 5, "grid": [1.0]},
        {"x": X, "names": names, "gain": [1, 3], "rate": 6, "grid": [[2, 3]]},
    )
    with pytest.raises(H5ConvertError, match=r"add --accept gain --accept rate$"):
        made(*files, root="/")
    ds = made(*files, root="/", accept=["gain", "rate"])
    assert list(ds.arrays) == ["names"]
    assert list(ds.arrays["names"]) == ["cat", "dog"]
    assert [{name: array[()].tolist() for name, array in each.arrays.items()} for each in ds.segments] == [
        {"gain": [1, 2], "rate": 5, "grid": [1.0]},
        {"gain": [1, 3], "rate": 6, "grid": [[2, 3]]},
    ]


def test_a_side_array_is_indexed_like_numpy(made):
    table = np.arange(60).reshape(5, 4, 3)
    lazy = made({"x": X, "table": table}, keep=["table"], shard_size=200).arrays["table"]
    assert (lazy.shape, lazy.dtype, lazy.ndim, len(lazy)) == (table.shape, table.dtype, 3, 5)
    s, mask = np.s_, table[:, 0, 0] % 24 == 0
    keys = [-1, (), ..., None, [], [4, 0, 0], [[0, 1], [2, 3]], mask, table > 7, s[::-2], s[3:1], s[1, 2, 0], s[..., 1]]
    for key in [*keys, s[[0, 4], [1, 2]], s[[0, 4], :, [1, 2]], s[1:, [0, 2]], s[2, :, [0, 2]], s[mask, 1]]:
        equal(lazy[key], table[key], strict=True, err_msg=str(key))
    equal(np.asarray(lazy), table)
    with pytest.raises(IndexError):
        lazy[5]


def test_attributes_can_be_fields_and_are_kept_on_request(tmp_path, out):
    for number in range(2):
        with h5py.File(write(tmp_path / f"{number}.h5", {"data/e/x": [1, 2]}, {"v": 3, "n": number}), "a") as file:
            file["data"].attrs["task"] = f"task {number}"
            file["data/e"].attrs.update(label=number, goal=[number, 9])
            file["data/e/x"].attrs["unit"] = "m"
    fields = ["x", "@label:float32", "task=/data@task", "g=@goal[1]", "@goal", "u=x@unit"]
    sources = [tmp_path / "0.h5", tmp_path / "1.h5"]
    convert(sources, out, root="data/e", fields=fields)
    ds = ShardDataset(out)
    sample = {name: plain(value) for name, value in ds[2].items()}
    assert sample == {"x": 1, "label": 1.0, "task": "task 1", "g": 9, "goal": [1, 9], "u": "m"}
    assert (ds.attrs, ds.segments[1].attrs, ds.field_attrs["x"]) == ({}, {}, {"unit": "m"})

    convert(sources, out, root="data/e", fields=fields, keep="@*")
    ds = ShardDataset(out)
    assert ds.attrs == {"v": 3}
    assert ds.segments[1].attrs == {"label": 1, "goal": [1, 9]}
    assert ds.field_attrs["x"] == {"unit": "m"}


def random_crop(rng, shape):
    """The text of a crop, its numpy index, and the sample axis of the result."""

    def any_slice(size):
        start, stop = (rng.choice([None, None, *range(-size - 1, size + 2, 2)]) for _ in range(2))
        return slice(start, stop, rng.choice([None, 1, 2, 3, -1, -2]))

    def word(item):
        if isinstance(item, slice):
            return ":".join("" if part is None else str(part) for part in (item.start, item.stop, item.step))
        return "..." if item is ... else str(item)

    items = [int(rng.integers(-size, size)) if rng.random() < 0.25 else any_slice(size) for size in shape]
    along, starred = rng.integers(len(shape)), rng.random() < 0.5
    star = items[along if starred else 0] = slice(None) if starred else any_slice(shape[0])
    if rng.random() < 0.3:
        items.insert(rng.integers(1, len(items) + 1), None)
    axis = [item is star for item in items if not isinstance(item, int)].index(True)
    if items[-1] is not star and items[-1] is not None and rng.random() < 0.4:
        items[-1] = ...
    return ", ".join("*" if starred and item is star else word(item) for item in items), tuple(items), axis


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 3, 2)}, {"chunks": (3, 2, 4), "compression": "gzip"}], ids=str)
def test_crops_agree_with_numpy(tmp_path, out, storage):
    rng = np.random.default_rng(zlib.crc32(f"{storage}{out.name}".encode()))
    values = np.arange(210, dtype="i2").reshape(7, 6, 5)
    by_rows = {}
    for _ in range(50):
        text, key, axis = random_crop(rng, values.shape)
        expected = np.moveaxis(values[key], axis, 0)
        by_rows.setdefault(len(expected), {})[text] = expected
    by_rows.pop(0, None)
    source = write(tmp_path / "a.h5", {"x": values}, **storage)
    for crops in by_rows.values():
        convert([source], out, fields=[f"f{n}=x[{text}]" for n, text in enumerate(crops)])
        ds = ShardDataset(out)
        for n, (text, expected) in enumerate(crops.items()):
            equal(ds.column(f"f{n}"), expected, strict=True, err_msg=text)


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_crop_reads_only_the_chunks_that_it_touches(tmp_path, out, compression):
    values = np.arange(144).reshape(12, 12)
    source = write(tmp_path / "a.h5", {"x": values}, chunks=(2, 2), compression=compression, fletcher32=True)
    with h5py.File(source, "a") as file:
        for row, column in np.ndindex(6, 6):
            if row not in (0, 2, 4) or column not in (1, 4):
                file["x"].id.write_direct_chunk((2 * row, 2 * column), b"not a chunk")
    convert([source], out, fields=["x[1::4, 9:1:-6]"])
    equal(ShardDataset(out).column("x"), values[1::4, 9:1:-6])


def test_the_cast_for_signed_and_unsigned_ids_does_not_round(made):
    files = {"id": np.array([2**60 + 1])}, {"id": np.array([2**60 + 3], "u8")}
    with pytest.raises(H5ConvertError, match="-f id:int64"):
        made(*files)
    assert columns(made(*files, fields="id:int64")) == {"id": [2**60 + 1, 2**60 + 3]}


def test_stacked_lengths_that_are_off_by_one_are_pointed_out(made):
    with pytest.warns(H5ConvertWarning, match="/reward does not always have as many rows as 'obs'") as caught:
        made({"obs": CUBE, "reward": np.zeros((2, 3))}, segments="axis")
    assert caught[0].filename == __file__


def test_only_a_leading_none_adds_no_axis(made):
    ds = made({"x": X}, sample="segment", fields=["a=x[0, None]", "b=x[None, 0]"])
    assert columns(ds) == {"a": [[[0, 1, 2]]], "b": [[0, 1, 2]]}


def test_an_axis_that_nothing_has_is_refused(made):
    with pytest.raises(H5ConvertError, match="has an axis 5"):
        made({"x": np.arange(3)}, axis=5)
