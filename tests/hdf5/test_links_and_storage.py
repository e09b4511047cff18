"""Links, filters, layouts, and data that is stored in other files."""

import resource
import warnings

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from support import cli, invoke, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

VALUES = np.arange(1, 61, dtype="i4").reshape(12, 5)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.h5"


def assert_converts_to(source, expected, out=None, **options):
    out = out or source.with_name("out")
    convert(source, out, jobs=1, **options)
    np.testing.assert_array_equal(ShardDataset(out).column("x"), expected, strict=True)


def assert_refused(source, message):
    with pytest.raises(H5ConvertError, match=message):
        convert(source, source.with_name("refused"), jobs=1)
    assert not list(source.with_name("refused").rglob("*.npy"))


def write_virtual(path, shape, mappings):
    """`mappings` pairs each region of the virtual dataset `x` with the file whose `x` fills it."""
    layout = h5py.VirtualLayout(shape, "i4")
    for region, name in mappings:
        layout[region] = h5py.VirtualSource(name, "x", np.empty(shape)[region].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)


@pytest.fixture
def virtual(source):
    """VALUES, with six rows in each of two other files."""
    write(source.with_name("top.h5"), {"x": VALUES[:6]})
    write(source.with_name("bottom.h5"), {"x": VALUES[6:].astype(">i2")}, compression="gzip")
    write_virtual(source, VALUES.shape, [(np.s_[:6], "top.h5"), (np.s_[6:], "bottom.h5")])
    return source


@pytest.fixture
def external(source):
    """VALUES, in two raw files that are named relative to the HDF5 file."""
    source.with_name("1.bin").write_bytes(b"header" + VALUES.tobytes()[:102])
    source.with_name("2.bin").write_bytes(VALUES.tobytes()[102:])
    with h5py.File(source, "w") as file:
        file.create_dataset("x", VALUES.shape, "i4", external=[("1.bin", 6, 102), ("2.bin", 0, h5py.h5f.UNLIMITED)])
    return source


def test_every_valid_name_is_found_and_the_others_are_listed(source, out):
    write(source.with_name("other.h5"), {"group/far": VALUES + 1})
    with h5py.File(write(source, {"group/x": VALUES}), "a") as file:
        file["hard"], file["soft"] = file["group/x"], h5py.SoftLink("/group/x")
        file["group/relative"], file["alias"] = h5py.SoftLink("x"), h5py.SoftLink("/group")
        file["outside"] = h5py.ExternalLink("other.h5", "/group")
        file["group/cycle"] = file["/"]
        file["loop"], file["nowhere"] = h5py.SoftLink("/loop"), h5py.SoftLink("/gone")
        file["no_file"], file["no_path"] = h5py.ExternalLink("gone.h5", "/x"), h5py.ExternalLink("other.h5", "/gone")

    reasons = {item["path"]: item["reason"] for item in convert(source, out, root="/").skipped}

    same = dict.fromkeys(["group/x", "group/relative", "alias/x", "alias/relative", "hard", "soft"], VALUES)
    np.testing.assert_equal(ShardDataset(out).take(range(12)), same | {"outside/far": VALUES + 1})
    assert reasons.keys() == {"/group/cycle", "/alias/cycle", "/loop", "/nowhere", "/no_file", "/no_path"}
    assert "/gone" in reasons["/nowhere"] and "gone.h5" in reasons["/no_file"]


def test_a_cycle_through_two_files_ends(source):
    for path, name, other in [(source, "x", "b.h5"), (source.with_name("b.h5"), "y", "a.h5")]:
        with h5py.File(write(path, {name: VALUES}), "a") as file:
            file["other"] = h5py.ExternalLink(other, "/")
    report = convert(source, source.with_name("out"))
    assert report.fields.keys() == {"x", "other/y"}
    assert [item["path"] for item in report.skipped] == ["/other/other"]


def test_a_dangling_link_that_is_asked_for_is_refused(source, out):
    with h5py.File(write(source, {"x": VALUES}), "a") as file:
        file["y"] = h5py.SoftLink("/gone")
    with pytest.raises(H5ConvertError, match=r"/y .*dangling link to /gone"):
        convert(source, out, fields=["x", "y"])


def test_an_external_link_to_a_damaged_file_is_refused(source):
    source.with_name("other.h5").write_bytes(write(source, {"x": VALUES}).read_bytes()[:1000])
    with h5py.File(source, "a") as file:
        file["y"] = h5py.ExternalLink("other.h5", "/x")
    assert_refused(source, r"/y: .*other\.h5.*truncated")


def test_a_dead_absolute_link_that_finds_a_namesake_is_reported(source, tmp_path):
    write(tmp_path / "other.h5", {"x": VALUES})
    with h5py.File(source, "w") as file:
        file["x"] = h5py.ExternalLink(str(tmp_path / "moved/other.h5"), "/x")
    with pytest.warns(H5ConvertWarning, match=r"moved/other\.h5, which is gone"):
        assert_converts_to(source, VALUES)


def test_a_virtual_dataset(virtual, out):
    assert_converts_to(virtual, VALUES, out, shard_size=100)


def test_a_virtual_dataset_of_virtual_datasets(virtual):
    write_virtual(virtual.with_name("outer.h5"), (12, 10), [(np.s_[:, ::2], "a.h5"), (np.s_[:, 1::2], "a.h5")])
    assert_converts_to(virtual.with_name("outer.h5"), VALUES.repeat(2, axis=1))
    virtual.with_name("top.h5").unlink()
    assert_refused(virtual.with_name("outer.h5"), r"top\.h5.* is missing")


def test_a_virtual_dataset_that_maps_itself_is_refused(source):
    write_virtual(source, (4,), [(np.s_[:], ".")])
    assert_refused(source, "in a circle")


def test_rows_without_a_virtual_source_are_refused_unless_cropped_or_accepted(virtual):
    write_virtual(virtual, (8, 5), [(np.s_[:6], "top.h5")])
    assert_refused(virtual, r"/x: 2 samples from row 6 on were never written.*-f 'x\[:6\]'.*--accept x")
    assert_converts_to(virtual, VALUES[:6], fields="x[:6]")
    assert_converts_to(virtual, np.vstack([VALUES[:6], np.full((2, 5), -1, "i4")]), accept="x")


def test_columns_without_a_virtual_source_are_fill_with_a_warning(virtual):
    write_virtual(virtual, (6, 7), [(np.s_[:, :5], "top.h5")])
    with pytest.warns(H5ConvertWarning, match="/x: some of its values were never written"):
        assert_converts_to(virtual, np.hstack([VALUES[:6], np.full((6, 2), -1, "i4")]))


def write_numbered(path, rows):
    """A virtual dataset that takes one row from each of the files 0.h5, 1.h5, ..."""
    for number, row in enumerate(rows):
        write(path.with_name(f"{number}.h5"), {"x": row})
    plist, space = h5p.create(h5p.DATASET_CREATE), h5s.create_simple((0, len(row)), (h5s.UNLIMITED, len(row)))
    space.select_hyperslab((0, 0), (h5s.UNLIMITED, 1), (1, 1), (1, len(row)))
    plist.set_virtual(space, b"%b.h5", b"x", h5s.create_simple(row.shape))
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", h5t.NATIVE_INT32, space, plist)


def write_by_rows(path, rows):
    for number, row in enumerate(rows):
        write(path.with_name(f"{number}.h5"), {"x": row})
    write_virtual(path, rows.shape, [(np.s_[n], f"{n}.h5") for n in range(len(rows))])


def write_by_columns(path, rows):
    for number, columns in enumerate(np.hsplit(rows, 128)):
        write(path.with_name(f"{number}.h5"), {"x": columns})
    write_virtual(path, rows.shape, [(np.s_[:, 64 * n : 64 * n + 64], f"{n}.h5") for n in range(128)])


def write_nested(path, rows):
    write_by_rows(path.with_name("inner.h5"), rows)
    write_virtual(path, rows.shape, [(np.s_[:], "inner.h5")])


@pytest.mark.parametrize("arrange", [write_by_rows, write_by_columns, write_numbered, write_nested])
@pytest.mark.slow
def test_more_virtual_sources_than_open_files(source, arrange):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    values = np.arange(128 * 8192, dtype="i4").reshape(128, 8192)
    arrange(source, values)
    cli("convert", source, "-o", source.with_name("out"), "--jobs", 1, preexec_fn=few_files)
    np.testing.assert_array_equal(ShardDataset(source.with_name("out")).column("x"), values)


def assert_not_silent(source, word):
    """The conversion is refused or warns, and either way says this word."""
    with pytest.raises((H5ConvertError, H5ConvertWarning), match=word), warnings.catch_warnings():
        warnings.simplefilter("error", H5ConvertWarning)
        convert(source, source.with_name("out"), jobs=1)


def test_a_gap_among_numbered_sources_does_not_end_the_data_in_silence(source):
    write_numbered(source, VALUES)
    source.with_name("7.h5").unlink()
    assert_not_silent(source, r"7\.h5")


def test_a_growing_virtual_source_that_lags_is_not_filled_in_silence(source):
    layout, endless = h5py.VirtualLayout((12, 2), "i4", maxshape=(None, 2)), np.s_[: h5s.UNLIMITED]
    for column, (name, rows) in enumerate({"long.h5": 12, "short.h5": 7}.items()):
        write(source.with_name(name), {"x": VALUES[:rows, 0]}, maxshape=(None,))
        layout[endless, column] = h5py.VirtualSource(name, "x", (12,), maxshape=(None,))[endless]
    with h5py.File(source, "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_not_silent(source, r"short\.h5|fill value")


def test_a_virtual_dataset_does_not_clip_a_wider_source_in_silence(source):
    write(source.with_name("wide.h5"), {"x": [1, 2**40]})
    write_virtual(source, (2,), [(np.s_[:], "wide.h5")])
    assert_not_silent(source, r"wide\.h5")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        pytest.param(lambda path: path.unlink(), "is missing", id="no-file"),
        pytest.param(lambda path: write(path, {"y": VALUES[6:]}), "no such dataset", id="no-dataset"),
        pytest.param(lambda path: write(path, {"x": VALUES[7:]}), "does not fit", id="short"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated", id="truncated"),
    ],
)
def test_a_bad_virtual_source_is_refused(virtual, spoil, cause):
    spoil(virtual.with_name("bottom.h5"))
    assert_refused(virtual, rf"a\.h5: /x: .*bottom\.h5.*{cause}")


def test_external_storage_is_found_beside_the_file(external, out, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/1.bin").write_bytes(bytes(500))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_converts_to(external, VALUES, out, shard_size=100)


def test_a_short_or_missing_raw_file_is_refused(external):
    external.with_name("2.bin").write_bytes(VALUES.tobytes()[102:-1])
    assert_refused(external, r"a\.h5: /x: .*2\.bin, which is too short")
    external.with_name("2.bin").unlink()
    assert_refused(external, r"a\.h5: /x: .*2\.bin, which is missing")


@pytest.mark.parametrize(("kind", "part"), [("virtual", "top.h5"), ("external", "2.bin")])
def test_verify_is_not_fooled_by_a_loss_that_reads_as_the_same_values(request, kind, part, tmp_path):
    source = request.getfixturevalue(kind)
    write(tmp_path / "top.h5", {"x": np.full((6, 5), -1, "i4")})
    (tmp_path / "2.bin").write_bytes(bytes(138))
    convert(source, tmp_path / "out")
    (tmp_path / part).write_bytes(b"")
    assert part in invoke("verify", tmp_path / "out", "--source", code=1).stderr


def test_compact_storage(source):
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_layout(h5d.COMPACT)
    assert_converts_to(write(source, {"x": VALUES}, dcpl=plist), VALUES)


FILTERS = {
    "lzf": {"compression": "lzf", "shuffle": True},
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 0, "compression": "gzip"},
    **{name: getattr(hdf5plugin, name)() for name in ("Bitshuffle", "Blosc", "Blosc2", "BZip2", "LZ4", "Zstd")},
}


@pytest.mark.parametrize("name", FILTERS)
def test_other_filters(source, name):
    values = np.arange(3000, dtype="i4").reshape(100, 30)
    values[40:80] = np.random.default_rng(0).integers(1 << 30, size=(40, 30))  # some filters skip such chunks
    assert_converts_to(write(source, {"x": values}, chunks=(40, 16), **FILTERS[name]), values, shard_size=3000)


def test_blosc_needs_no_import_by_the_user(source):
    values, out = np.arange(3000).reshape(100, 30), source.with_name("out")
    write(source, {"x": values}, chunks=(10, 30), **hdf5plugin.Blosc())
    cli("convert", source, "-o", out, "--shard-size", "4kb", "--jobs", 2)
    np.testing.assert_array_equal(ShardDataset(out).column("x"), values)


def test_a_filter_that_nobody_has_is_refused_before_writing(source):
    with h5py.File(write(source, {"good": VALUES}), "a") as file:
        dataset = file.create_dataset("x", (12,), "i4", chunks=(12,), compression=499, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"secret")
    assert_refused(source, r"a\.h5: /x: .*filter.*499.*not installed.*--exclude /x")
    assert convert(source, source.with_name("out"), exclude="/x").fields.keys() == {"good"}
