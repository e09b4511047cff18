"""`inspect` works out the command, and plain `convert` gives the same samples or refuses with that command."""

import os
import shlex
import string
import subprocess

import h5py
import numpy as np
import pytest
from support import COMMAND, cli_json, invoke, write
from writers import set_attrs

from h5convert import ShardDataset


def inspected(*arguments):
    return cli_json("inspect", *arguments)


def in_a_shell(line):
    """Runs a line as it was printed. The shell splits it; the words then go to the command in this process."""
    words = subprocess.check_output(["sh", "-c", f"h5convert() {{ printf '%s\\0' \"$@\"; }}; {line}"], text=True)
    invoke(*words.split("\0")[:-1])
    return ShardDataset("shards", split="all")


def rows(count, *shape, first=0):
    """Each row is full of its own number."""
    return np.add.outer(np.arange(first, first + count), np.zeros(shape))


def groups(lengths, **shapes):
    firsts = np.cumsum([0, *lengths.values()])
    return {
        f"{group}/{name}": rows(count, *shape, first=first)
        for (group, count), first in zip(lengths.items(), firsts, strict=False)
        for name, shape in shapes.items()
    }


def numbers(ds, field):
    return [int(np.ravel(value)[0]) for value in ds.column(field)]


def lengths(ds):
    return [segment.stop - segment.start for segment in ds.segments]


# The datasets, a field whose samples must count up from 0, and the lengths of the segments.
NOT_FLAT = {
    "a group per episode": (
        groups({f"data/demo_{n}": 2 + n % 2 for n in range(11)}, obs=(4,), action=()) | {"mask/train": [b"demo_0"]},
        "obs",
        [2, 3] * 5 + [2],
    ),
    "equally long episodes": (groups({"episode_0": 4, "episode_1": 4}, obs=(4,), action=()), "obs", [4, 4]),
    "episodes with names": (groups({"ann": 3, "bob": 5, "cy": 4}, obs=(4,), action=()), "obs", [3, 5, 4]),
    "names a shell would mangle": (groups({f"it's $a [b]*/ep {n}": 3 + n for n in range(3)}, x=(2,)), "x", [3, 4, 5]),
    "a dataset per sample": ({f"data/trace{n}": np.full((6, 3), n) for n in range(12)}, "data", [1] * 12),
    "samples of many sizes": ({f"img_{n}": np.full((2 + n, 3), n) for n in range(9)}, "data", [1] * 9),
    "a group per sample": (
        {f"case{n}/{name}": value for n in range(9) for name, value in {"x": np.full((4, 4), n), "y": n}.items()},
        "y",
        [1] * 9,
    ),
    "a group per split": (groups({"train": 8, "test": 3}, x=(4,), y=()), "y", [8, 3]),
    "splits beside a larger table": (
        groups({"train": 8, "validation": 2, "test": 3}, x=(4,), y=()) | {"pixel_values": rows(5, 99)},
        "y",
        [8, 2, 3],
    ),
    "episodes inside splits": (
        groups({"train/ep0": 3, "train/ep1": 4, "test/ep0": 2, "test/ep1": 5}, x=(4,), y=()),
        "y",
        [3, 4, 2, 5],
    ),
    "lengths off by one": ({"obs": rows(8, 4), "action": rows(7)}, "obs", [7]),
    "episodes with lengths off by one": (
        {f"episode_{n}/obs": rows(5, 4, first=4 * n) for n in range(3)}
        | {f"episode_{n}/action": rows(4) for n in range(3)},
        "obs",
        [4, 4, 4],
    ),
}
WITH_MARKS = {
    "flags": ({"x": rows(9, 4), "terminals": np.arange(9) == 2, "timeouts": np.arange(9) == 6}, "x", [3, 4, 2]),
    "offsets": ({"x": rows(9, 4), "episodes": [0, 4, 9]}, "x", [4, 5]),
    "stops": ({"x": rows(9, 4), "meta/episode_ends": [4, 9]}, "x", [4, 5]),
    "lengths": ({"x": rows(9, 4), "episode_lengths": [4, 2, 3]}, "x", [4, 2, 3]),
    "ranges": ({"x": rows(9, 4), "where": [[0, 2], [2, 9]]}, "x", [2, 7]),
    "loom": ({"matrix": rows(5, 30).T, "col_attrs/id": rows(5), "row_attrs/gene": rows(30)}, "matrix", [5]),
}
FLAT = {
    "rows": {"x": rows(9, 4), "y": rows(9), "classes": [b"cat", b"dog"]},
    "channels": {"x": rows(9, 4, 4)} | {f"Chn{n}": rows(9, 3) for n in range(1, 13)},
    "channels alone": {"x": rows(9)} | {f"ch{n}": rows(9, 30) for n in range(12)},
    "cameras": {"x": rows(9, 7)} | {f"images/cam_{name}": rows(9, 4, 4) for name in ("high", "low", "left", "right")},
    "a group per camera": groups(dict.fromkeys(["camera0", "camera1", "camera2"], 9), rgb=(4, 4)) | {"x": rows(9)},
    "observations now and next": groups({"obs": 9, "next_obs": 9}, a=(4,), b=()) | {"x": rows(9)},
    "a wide table": {"x": rows(9)} | {f"{a}{b}": rows(9) for a in "abcdefg" for b in "abcdefg"},
    "numbered columns": {"x": rows(9)} | {f"V{n}": rows(9) for n in range(1, 29)},
    "lookup tables": {"x": rows(9, 40)} | {f"table{n}": rows(n) for n in range(2, 7)},
    "a grid of bin edges": {"x": rows(9, 20), "edges": rows(21)},
}
LAYOUTS = NOT_FLAT | WITH_MARKS


@pytest.mark.parametrize(("datasets", "field", "segments"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_last_line_converts_the_layout(datasets, field, segments):
    ds = in_a_shell(invoke("inspect", write("my data.h5", datasets)).stdout.splitlines()[-1])
    assert numbers(ds, field) == list(range(sum(segments)))
    assert lengths(ds) == segments


def test_the_last_line_runs_with_the_real_command():
    write("-it's.h5", NOT_FLAT["names a shell would mangle"][0])
    line = invoke("inspect", "--", "-it's.h5").stdout.splitlines()[-1]
    subprocess.run(["sh", "-c", f'h5convert() {{ {shlex.join(COMMAND)} "$@"; }}; {line}'], check=True)
    assert numbers(ShardDataset("shards"), "x") == list(range(12))


IN_DOUBT = ["names a shell would mangle", "ranges"]
SETTLED = {name: layout for name, layout in LAYOUTS.items() if name not in IN_DOUBT}


@pytest.mark.parametrize(("datasets", "field", "segments"), SETTLED.values(), ids=SETTLED)
def test_plain_convert_gives_the_same_samples_and_segments(datasets, field, segments):
    invoke("convert", write("a.h5", datasets), "-o", "shards")
    ds = ShardDataset("shards", split="all")
    assert numbers(ds, field) == list(range(sum(segments)))
    assert lengths(ds) == segments


@pytest.mark.parametrize("name", IN_DOUBT)
def test_in_doubt_plain_convert_refuses_with_the_same_command(name):
    refusal = invoke("convert", write("a.h5", LAYOUTS[name][0]), "-o", "shards", code=2).stderr
    assert not os.path.exists("shards/manifest.json")
    assert invoke("inspect", "a.h5").stdout.splitlines()[-1] in map(str.strip, refusal.splitlines())


def test_a_selection_option_overrides_the_reading():
    invoke("convert", write("a.h5", groups({"train": 8, "test": 3}, x=(4,))), "--root", "/", "-o", "shards")
    ds = ShardDataset("shards")
    assert (list(ds.fields), list(ds.arrays)) == (["train/x"], ["test/x"])


@pytest.mark.parametrize("datasets", FLAT.values(), ids=FLAT)
def test_flat_rows_that_look_like_something_else(datasets):
    assert inspected(write("a.h5", datasets))["command"] == ["convert", "a.h5"]
    invoke("convert", "a.h5", "-o", "shards")
    assert numbers(ShardDataset("shards"), "x") == list(range(9))


@pytest.mark.parametrize(
    "marks", [{"episode_ends": [5, 12, 20]}, {"episode_starts": [0, 5, 12]}, {"episode_lengths": [5, 7, 8]}], ids=str
)
def test_the_suggestion_keeps_every_row(marks):
    assert inspected(write("a.h5", {"obs": rows(20, 3), **marks}))["samples"] == 20


def test_attributes_of_samples_become_labels():
    with h5py.File("a.h5", "w") as file:
        for number in range(9):
            file.create_dataset(f"item{number}", data=rows(3, 2)).attrs["label"] = number
    assert numbers(in_a_shell(invoke("inspect", "a.h5").stdout.splitlines()[-1]), "label") == list(range(9))


def test_differences_between_files_are_shown_and_mended():
    write("raw/1.h5", {"x": rows(2, 9), "y": np.arange(2, dtype="u1"), "extra": [1]})
    write("raw/2.h5", {"x": rows(3, 8, first=2), "y": np.arange(2, 5, dtype="f4")})
    with open("raw/3.h5", "w") as file:
        file.write("not HDF5")
    text = invoke("inspect", "raw", "--all").stdout
    assert all(part in text for part in ("/y is uint8", "float32", "/extra is missing", "3.h5"))
    ds = in_a_shell(text.splitlines()[-1])
    assert numbers(ds, "x") == numbers(ds, "y") == list(range(5))


def test_it_shows_the_alternatives_with_options_that_choose_them():
    for number in range(3):
        write(f"raw/{number}.h5", {"image": rows(8, 8), "label": number})
    found = inspected("raw")
    commands = [found["command"], *(each["command"] for each in found["alternatives"])]
    assert commands == [["convert", "raw", "--sample", "segment"], ["convert", "raw", "--root", "/"]]
    assert "h5convert convert raw --sample segment -o shards" in invoke("inspect", "raw").stdout


def made_ahead():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (100, 3), "f4", chunks=(10, 3))[:60] = 1
    return ["a.h5"]


def in_two_units():
    return [set_attrs(write(f"{units}.h5", {"x": rows(100, 3)}), "x", units=units) for units in ("mV", "V")]


@pytest.mark.parametrize("sources", [made_ahead, in_two_units])
def test_it_warns_of_what_convert_will_refuse(sources):
    files = sources()
    cause = invoke("convert", *files, "-o", "shards", code=2).stderr.partition("error: ")[2].strip()
    assert "--accept x" in cause
    assert any(cause in warning for warning in inspected(*files)["warnings"])


def test_selection_options_are_checked_and_repeated():
    write("a.h5", {"x": rows(9, 4), "y": rows(9)})
    found = inspected("a.h5", "-f", "x[::2]:float32")
    assert (found["command"], found["samples"], found["bytes"]) == (["convert", "a.h5", "-f", "x[::2]:float32"], 5, 80)
    assert "/z does not exist" in invoke("inspect", "a.h5", "-f", "z", code=2).stderr


@pytest.mark.parametrize("name", ["data/trace_{n}", "data/{word}.NC_{n}_EV", "{word}/x"])
def test_thousands_of_datasets_stay_on_one_screen(name):
    words = ["".join(chr(97 + int(digit)) for digit in str(n)) for n in range(1200)]
    write("a.h5", {name.format(n=n, word=word): rows(4, 3) for n, word in enumerate(words)})
    lines = invoke("inspect", "a.h5").stdout.splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 120
    assert "1,200" in "".join(lines)


@pytest.mark.parametrize(
    ("storage", "options", "diagnosis"),
    [
        ({"chunks": (250, 16), "compression": "gzip"}, [], "one random sample decompresses 250 times its size"),
        ({"chunks": (1, 16), "compression": "gzip"}, [], "decompressed again in each epoch"),
        ({"chunks": (100, 2)}, [], "8 chunks"),
        ({}, ["--axis", "1"], "500 places"),
        ({}, [], "the layout is fine"),
    ],
)
def test_the_diagnosis(storage, options, diagnosis):
    assert diagnosis in invoke("inspect", write("a.h5", {"x": rows(500, 16)}, **storage), *options).stdout


def test_the_tree_has_shapes_types_chunks_and_filters():
    write("a.h5", groups({"ep0": 3, "ep1": 9, "ep2": 4}, x=(4,)), chunks=(2, 4), compression="gzip", shuffle=True)
    tree = " ".join(invoke("inspect", "a.h5").stdout.split())
    assert "ep*/ (x3) x float64 (3..9, 4) chunks (2, 4) shuffle deflate 512 B" in tree


def test_the_report_fits_a_screen_and_ends_with_the_command_and_all_shows_the_rest():
    for number in range(3):
        write(
            f"raw/{number}.h5", {f"sensor_{name}": np.ones((50, 2 + n)) for n, name in enumerate(string.ascii_letters)}
        )
    lines = invoke("inspect", "raw").stdout.splitlines()
    assert sum(1 + len(line) // 101 for line in lines) <= 36
    assert lines[-1].startswith("h5convert convert raw")
    assert "sensor_z" not in invoke("inspect", "raw", "--root", "/").stdout
    assert "sensor_z" in invoke("inspect", "raw", "--root", "/", "--all").stdout
