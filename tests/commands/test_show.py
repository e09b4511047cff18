"""show: samples in words, and on a contact sheet."""

import io
import json
import sys

import h5py
import numpy as np
import pytest
from PIL import Image
from support import invoke, write

from h5convert import convert
from h5convert.commands.show.panels import panel_of
from h5convert.events import Silent

RED, BLUE = (230, 20, 20), (20, 20, 230)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def show(datasets, *arguments, code=0, **options):
    convert(write("a.h5", datasets), "out", jobs=1, listener=Silent(), **options)
    return invoke("show", "out", *arguments, code=code)


def summaries(done, field):
    return [sample["fields"][field]["summary"] for sample in json.loads(done.stdout)["shown"]]


def flag():
    """Red above blue, with its channels last."""
    picture = np.empty((12, 16, 3), np.uint8)
    picture[:6], picture[6:] = RED, BLUE
    return picture


def test_the_first_samples_are_printed():
    datasets = {
        "image": np.arange(6 * 20, dtype="u1").reshape(6, 4, 5),
        "kind": np.array([1, 0] * 3, h5py.enum_dtype({"wild": 0, "tame": 1}, "i1")),
        "note": [f"é\x1b[2J{row}" for row in range(6)],
        "point": np.full((6, 2), 0.25),
    }
    lines = [" ".join(line.split()) for line in show(datasets, "-n", "2").stdout.splitlines()]
    assert lines[0] == "out: 2 of 6 samples"
    assert lines[-5:] == [
        "sample 1, from a.h5, row 1",
        "image uint8 (4, 5) 20 to 39, mean 29.5",
        "kind int8 wild (0)",
        'note str "é\\x1b[2J1"',
        "point float64 (2) [0.25, 0.25]",
    ]


def test_spread_takes_samples_from_all_over_and_f_chooses_fields():
    done = show({"x": np.arange(100), "y": np.ones(100)}, "--spread", "-f", "x", "--json")
    assert summaries(done, "x") == ["0", "25", "50", "75"]
    assert list(json.loads(done.stdout)["shown"][0]["fields"]) == ["x"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"label": [1, 0, 1]}, ["dog (1)", "cat (0)", "dog (1)"]),
        ({"label": [1, 1, 2]}, ["1", "1", "2"]),
        ({"label": [1, 0, 1], "coarse_label": [0, 0, 1]}, ["1", "0", "1"]),
    ],
    ids=["one label", "counted from 1", "two labels"],
)
def test_a_list_of_class_names_is_used_only_where_it_plainly_fits(labels, expected):
    done = show({"x": np.ones((3, 9)), "class_names": ["cat", "dog"], **labels}, "--json")
    assert summaries(done, "label") == expected


@pytest.mark.parametrize("stored", ["channels last", "channels first", "floats", "a video", "encoded"])
def test_a_picture_is_drawn_upright_in_its_colours(stored):
    encoded = io.BytesIO()
    Image.fromarray(flag()).save(encoded, "PNG")
    sample = {
        "channels last": flag(),
        "channels first": flag().transpose(2, 0, 1),
        "floats": (flag() + 0.25) / 255,
        "a video": np.stack([flag() * (frame == 3) for frame in range(7)]),
        "encoded": np.frombuffer(encoded.getvalue(), np.uint8),
    }[stored]
    show({"image": sample[None]}, "--png", "sheet.png")
    pixels = np.asarray(Image.open("sheet.png").convert("RGB"))
    red_rows, blue_rows = ((pixels == colour).all(axis=2).nonzero()[0] for colour in (RED, BLUE))
    assert len(red_rows) == pytest.approx(len(blue_rows), rel=0.05)
    assert len(red_rows) > 10_000
    assert red_rows.max() < blue_rows.min()


@pytest.mark.parametrize(
    ("shape", "part"),
    [
        ((9, 20, 20), np.s_[4, :, :]),
        ((20, 20, 9), np.s_[:, :, 4]),
        ((40, 10, 10), np.s_[20, :, :]),
        ((2, 9, 20, 20), np.s_[0, 4, :, :]),
        ((1, 20, 9, 30), np.s_[0, :, 4, :]),
    ],
)
def test_a_volume_is_drawn_by_a_middle_slice(shape, part):
    volume = np.random.default_rng(0).random(shape)
    panel = panel_of(volume)
    np.testing.assert_array_equal(panel.values, volume[part])
    assert panel.part == "[" + ", ".join(str(at) if isinstance(at, int) else ":" for at in part) + "]"


@pytest.mark.parametrize("shape", [(50_000,), (50_000, 3), (12, 50_000)])
def test_a_long_signal_is_drawn_as_lines_that_keep_its_spikes(shape):
    signal = np.zeros(shape)
    signal.flat[12_345], signal.flat[40_001] = 7, -3
    panel = panel_of(signal)
    assert (panel.style, panel.length, panel.values.shape[1]) == ("lines", 50_000, signal.size // 50_000)
    assert (panel.values.max(), panel.values.min()) == (7, -3)


def test_odd_values_are_drawn_and_printed():
    datasets = {
        "a": np.full((2, 10, 10), np.nan),
        "b": np.full((2, 30), np.inf, "f2"),
        "c": np.ones((2, 10, 12)) * 1j,
        "mask$_{": np.ones((2, 10, 10), bool),
        "many": np.ones((2, 10, 10), "g"),
        "text": ["$\\frac{ 中文", ""],
        "texts": [["a", "b"], ["c", ""]],
        "empty": np.zeros((2, 0)),
        "broken": np.frombuffer(b"\xff\xd8\xff and no picture" * 2, "u1").reshape(2, -1),
    }
    done = show(datasets, "--png", "sheet.png", "--json")
    assert summaries(done, "a") == ["all NaN"] * 2
    assert summaries(done, "texts") == ['["a", "b"]', '["c", ""]']
    assert "no room for" in done.stderr
    assert Image.open("sheet.png").format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "0"], "at least 1"),
        (["-f", "lable"], "Did you mean 'label'"),
        (["--png", "a.h5"], "must end in .png"),
        (["--png", "absent/sheet.png"], "absent/sheet.png: it cannot be written"),
        (["--png", "sheet.png", "-n", "400"], "at most"),
    ],
)
def test_refusals(arguments, message):
    assert message in show({"label": np.arange(400)}, *arguments, code=2).stderr


def test_a_missing_matplotlib_is_named_and_printing_needs_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "h5convert[plot]" in show({"x": np.arange(3)}, "--png", "sheet.png", code=2).stderr
    assert "3 of 3 samples" in show({"x": np.arange(3)}).stdout
