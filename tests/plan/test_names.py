"""Any name of a dataset or a file is safe on disk, comes back as it was, and prints as text."""

import os
import unicodedata

import h5py
import numpy as np
import pytest
from support import cli, published, write

from h5convert import H5ConvertError, ShardDataset, convert

ESCAPE = "\x1b[31mred\x07"
NAMES = [
    *("..", "...", "up/../../../x", ".hidden", ".h5convert", "back\\..\\slash", "~", "%2E%2E"),
    *("zarr.json", "manifest.json", "Manifest.JSON", "group/zarr.json", "_arrays", "_segments/segments", "__x"),
    *("a:b", "a=b", "a@b", "a[0]", "a,b", "*", "?", "-f", " ", "dot.", "CON", "nul.txt"),
    *("x", "X", "Case/a", "case/a", "CASE", "\u00e9", "e\u0301", "温度"),
    *("caf\udce9", "caf\udce8", ESCAPE, "new\nline", "long" * 100, "long" * 100 + "er", "🙂" * 100),
]


def write_named(path, names, shape=(3,)):
    """Each dataset holds its position among the names."""
    with h5py.File(path, "w") as file:
        for number, name in enumerate(names):
            *groups, last = name.encode("utf-8", "surrogateescape").split(b"/")
            parent = file.require_group(b"/".join(groups) or "/")
            parent[last] = np.full(shape, number)
    return path


def test_fields_come_back_under_their_own_names(tmp_path, out):
    convert(write_named(tmp_path / "a.h5", NAMES), out, root="/")
    assert ShardDataset(out)[2] == {name: number for number, name in enumerate(NAMES)}
    assert set(tmp_path.iterdir()) == {tmp_path / "a.h5", out}


def test_side_arrays_come_back_under_their_own_names(tmp_path, out):
    with h5py.File(write_named(tmp_path / "a.h5", NAMES), "a") as file:
        file["rows"] = np.arange(50)
    convert(tmp_path / "a.h5", out, root="/")
    assert {name: array[0] for name, array in ShardDataset(out).arrays.items()} == {n: i for i, n in enumerate(NAMES)}
    assert set(tmp_path.iterdir()) == {tmp_path / "a.h5", out}


def test_the_output_can_be_copied_to_any_file_system(tmp_path, out):
    convert(write_named(tmp_path / "a.h5", NAMES), out, root="/")
    paths = [path.relative_to(out) for path in out.rglob("*")]
    assert len({unicodedata.normalize("NFC", str(path)).casefold() for path in paths}) == len(paths)
    for part in {part for path in paths for part in path.parts}:
        assert part.isprintable() and not set(part) & set('\\:*?"<>|') and not part.endswith((".", " "))
        assert part.lower().partition(".")[0] not in ("con", "nul")


def test_zarr_lists_and_reads_every_field(tmp_path):
    zarr = pytest.importorskip("zarr")
    convert(write_named(tmp_path / "a.h5", NAMES), tmp_path / "out.zarr", root="/")
    members = zarr.open_group(tmp_path / "out.zarr", mode="r").members(max_depth=None)
    assert sorted(node[0] for _, node in members if isinstance(node, zarr.Array)) == list(range(len(NAMES)))


def test_names_are_printed_as_text(tmp_path):
    source = write_named(tmp_path / f"{ESCAPE}.h5", [ESCAPE, "caf\udce9", "温度"])
    with h5py.File(source, "a") as file:
        file[ESCAPE + "link"] = h5py.SoftLink(ESCAPE + "gone")
        file.attrs[ESCAPE] = ESCAPE
    commands = [
        ["inspect", source],
        ["convert", source, "-o", tmp_path / "out"],
        ["info", tmp_path / "out"],
        ["convert", source, "-o", tmp_path / "refused", "-f", "absent"],
    ]
    for command, encoding in zip(commands, ["utf-8", "ascii"] * 2, strict=True):
        done = cli(*command, code=2 * ("absent" in command), env=os.environ | {"PYTHONIOENCODING": encoding})
        printed = done.stdout + done.stderr
        assert "[31mred" in printed and "caf" in printed
        assert not set(printed) & set("\x1b\x07\ufffd")


@pytest.mark.parametrize(
    ("name", "typed"),
    [("a:b", r"a\:b"), ("a=b", r"a\=b"), ("a@b", r"a\@b"), ("a[0]", r"a\[0\]"), ("a\\b", r"a\\b"), ("..", "..")],
)
def test_a_backslash_makes_any_character_part_of_a_name(tmp_path, name, typed):
    convert(write_named(tmp_path / "a.h5", ["a", name]), tmp_path / "out", fields=f"{typed}[1:]:float32")
    assert ShardDataset(tmp_path / "out").column(name).tolist() == [1.0, 1.0]


@pytest.mark.parametrize("names", [("a", "a/b"), ("a/b", "a"), ("text", "text/values"), ("../x", "/abs")], ids=str)
def test_new_names_that_would_collide_or_escape(tmp_path, out, names):
    write(tmp_path / "a.h5", {"words": ["p", "q"], "x": [1, 2]})
    convert(tmp_path / "a.h5", out, fields=[f"{names[0]}=words", f"{names[1]}=x"])
    assert list(ShardDataset(out)[1].values()) == ["q", 2]
    assert set(tmp_path.iterdir()) == {tmp_path / "a.h5", out}


def test_members_that_are_named_like_paths(tmp_path, out):
    table = np.array([(1, 2, 3, 4)], [("km/h", "i4"), ("km", "i4"), ("..", "i4"), ("/", "i4")])
    convert(write(tmp_path / "a.h5", {"t": table}), out)
    assert ShardDataset(out)[0] == {"t/km/h": 1, "t/km": 2, "t/..": 3, "t//": 4}


def test_a_member_is_not_lost_to_another_of_the_same_path(tmp_path):
    table = np.array([(1, (2,))], [("a/b", "i4"), ("a", [("b", "i4")])])
    try:
        convert(write(tmp_path / "a.h5", {"t": table}), tmp_path / "out")
    except H5ConvertError as error:
        assert "a/b" in str(error)
    else:
        assert sorted(ShardDataset(tmp_path / "out")[0].values()) == [1, 2]


@pytest.mark.parametrize("name", ["with space.h5", "données.HDF5", "run[1].h5", "no-suffix", "caf\udce9.h5"], ids=ascii)
def test_any_file_name(tmp_path, out, name):
    source = write(tmp_path / "raw [é]" / name, {"x": [1, 2]}, compression="lzf")
    convert(source, out)
    by_file = published(out)
    convert(source.parent, out, force=True)
    assert published(out) == by_file
    assert ShardDataset(out).segments[0].file == name
    assert ShardDataset(out).column("x").tolist() == [1, 2]
