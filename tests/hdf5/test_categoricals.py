"""A code means one name, whichever file it came from."""

import h5py
import numpy as np
import pytest
from support import invoke, write

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")


def write_kinds(path, names, codes, old=False):
    categories = np.array(names, "S") if isinstance(names[0], str) else np.array(names)
    with h5py.File(path, "w") as file:
        if old:
            file["obs/kind"] = np.array(codes, "i1")
            file["obs/__categories/kind"] = categories
            file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        else:
            file["obs/kind/codes"] = np.array(codes, "i1")
            file["obs/kind/categories"] = categories
            file["obs/kind"].attrs["encoding-type"] = "categorical"
    return path


@pytest.mark.parametrize(
    ("old", "options", "field", "array"),
    [
        (False, {"fields": "obs/kind/codes", "keep": "obs/kind/categories"}, "obs/kind/codes", "obs/kind/categories"),
        (False, {"fields": "kind=obs/kind", "keep": "/obs/kind/c*s"}, "kind", "obs/kind/categories"),
        (False, {"fields": "obs", "keep": "*categories"}, "obs/kind/codes", "obs/kind/categories"),
        (False, {"root": "/"}, "obs/kind/codes", "obs/kind/categories"),
        (True, {"fields": "obs", "keep": "obs/__categories"}, "obs/kind", "obs/__categories/kind"),
    ],
)
def test_names_are_numbered_as_they_first_appear(tmp_path, old, options, field, array):
    write_kinds(tmp_path / "a.h5", ["B", "NK", "T"], [0, 2, -1], old)
    write_kinds(tmp_path / "b.h5", ["T", "DC", "B"], [0, 1, 2, -1], old)

    report = convert(tmp_path, tmp_path / "out", jobs=1, **options)

    ds = ShardDataset(tmp_path / "out")
    assert ds.column(field).tolist() == [0, 2, -1, 2, 3, 0, -1]
    assert ds.enums[field] == {"B": 0, "NK": 1, "T": 2, "DC": 3}
    assert list(ds.arrays[array][:]) == ["B", "NK", "T", "DC"]
    assert report.skipped == []


def test_codes_widen_when_the_names_outgrow_them(tmp_path, tuning):
    write_kinds(tmp_path / "a.h5", list(range(100)), [99, -1])
    write_kinds(tmp_path / "b.h5", list(range(500, 600)), [99, -1, 0])

    convert(tmp_path, tmp_path / "out", root="/", jobs=1)

    ds = ShardDataset(tmp_path / "out")
    codes = ds.column("obs/kind/codes")
    assert (codes.dtype, codes.tolist()) == (np.int16, [99, -1, 199, -1, 100])
    assert ds.arrays["obs/kind/categories"][199] == 599


def test_shards_follow_the_numbering_when_sources_are_added(tmp_path):
    def update():
        report = convert(tmp_path, tmp_path / "out", fields="kind=obs/kind", shard_size=2, jobs=1)
        return report.shards_reused, ShardDataset(tmp_path / "out").column("kind").tolist()

    write_kinds(tmp_path / "b.h5", ["x", "y"], [0, 1])
    assert update() == (0, [0, 1])
    write_kinds(tmp_path / "c.h5", ["z", "x"], [0, 1])
    assert update() == (1, [0, 1, 2, 0])
    write_kinds(tmp_path / "a.h5", ["z", "y"], [0, 0])
    assert update() == (0, [0, 0, 2, 1, 0, 2])
    invoke("verify", tmp_path / "out", "--source")


def test_a_code_without_a_name_is_refused(tmp_path):
    with pytest.raises(H5ConvertError, match=r"a\.h5.*obs/kind/codes.*code 2"):
        convert(write_kinds(tmp_path / "a.h5", ["x", "y"], [0, 2]), tmp_path / "out", fields="obs/kind", jobs=1)


def test_bare_numbers_are_not_joined_with_codes(tmp_path):
    write_kinds(tmp_path / "a.h5", ["x", "y"], [0, 1])
    write(tmp_path / "b.h5", {"obs/kind": np.array([0, 1], "i1")})

    with pytest.raises(H5ConvertError, match=r"categorical in .*a\.h5.* but not in .*b\.h5"):
        convert(tmp_path, tmp_path / "out", fields="obs/kind", jobs=1)


def test_the_categoricals_of_a_pandas_table_are_numbered_too(tmp_path):
    for name, names in (("a", [b"x", b"y"]), ("b", [b"y", b"z"])):
        table = np.array([(0, 1), (1, 0), (2, -1)], [("index", "i8"), ("kind", "i1")])
        meta = np.array(list(enumerate(names)), [("index", "i8"), ("values", "S1")])
        with h5py.File(write(tmp_path / f"{name}.h5", {"df/table": table, "df/meta/kind/meta/table": meta}), "a") as f:
            f["df/table"].attrs["kind_meta"] = np.bytes_("category")

    convert(tmp_path, tmp_path / "out", fields="kind=df/table/kind", jobs=1)

    ds = ShardDataset(tmp_path / "out")
    assert ds.column("kind").tolist() == [1, 0, -1, 2, 1, -1]
    assert ds.enums["kind"] == {"x": 0, "y": 1, "z": 2}


@pytest.mark.parametrize("field", ["n", "n/values"])
@pytest.mark.parametrize("masked", [0, 2])
def test_masked_values_are_nan(tmp_path, masked, field, tuning):
    values, mask = np.arange(8), np.arange(8) >= 8 - masked
    source = write(tmp_path / "a.h5", {"n/values": values, "n/mask": mask})
    with h5py.File(source, "a") as file:
        file["n"].attrs["encoding-type"] = "nullable-integer"

    assert convert(source, tmp_path / "out", fields=field, jobs=1).warnings == []

    expected = np.ma.array(values, "f8", mask=mask).filled(np.nan)
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column(field), expected, strict=True)
