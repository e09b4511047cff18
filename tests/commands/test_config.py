"""Config files: as people save them, and as `inspect` writes them."""

import inspect
import json
import os
import shutil
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import invoke, published, write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.commands.config import KEYS, load_config, save_config

PLAIN = 'sources = ["raw/new", "bin/*.h5"]  # "é"\nout = "out"\nfields = ["x"]\nshard_size = "1MiB"\nskip_bad = true\n'
MEANING = {"sources": ["raw/new", "bin/*.h5"], "out": "out", "fields": ["x"], "shard_size": "1MiB", "skip_bad": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, file="job.toml"):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(file)


def test_every_keyword_of_convert_can_be_set():
    assert set(KEYS) == set(inspect.signature(convert).parameters) - {"config", "executor", "listener"}


SAVED_AS = {
    "plain": PLAIN,
    "a BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "backslashes that look like escapes": PLAIN.replace("/", "\\"),
    "escaped backslashes": PLAIN.replace("/", "\\\\"),
    "backslashes in single quotes": PLAIN.replace("/", "\\").replace('"', "'"),
    "a backslash before the closing quote": PLAIN.replace('new"', 'new\\"').replace('"out"', '".\\out\\"'),
    "no-break spaces": PLAIN.replace(" ", "\xa0"),
    "dashes": PLAIN.replace("_", "-"),
    "as on the command line": PLAIN.replace("fields", "--field").replace("out =", "-o =").replace("sources", "SRC"),
    "one text for a list": PLAIN.replace('["x"]', '"x"'),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_config_as_people_save_it(variant):
    assert load(SAVED_AS[variant]) == MEANING


def test_backslashes_in_a_field_stay():
    fields = load(r"""fields = ["a\:b", "c\\:d", 'e\:f', "say \"g\"", "\u00e9"]""")["fields"]
    assert fields == ["a\\:b", "c\\:d", "e\\:f", 'say "g"', "é"]


def test_paths_are_relative_to_the_config():
    text = """
    sources = ["a.h5", "../raw/*.h5", "/data/b.h5", "s3://bucket/c", "~/d.h5"]
    out = "shards"
    depfile = "../shards.d"
    transform = "lib\\prep.py:resize"
    fields = ["y=labels.h5::y"]
    """
    assert load(text, "conf/job.toml") == {
        "sources": ["conf/a.h5", "raw/*.h5", "/data/b.h5", "s3://bucket/c", os.path.expanduser("~/d.h5")],
        "out": "conf/shards",
        "depfile": "shards.d",
        "transform": "conf/lib/prep.py:resize",
        "fields": ["y=labels.h5::y"],
    }
    assert load('transform = "package.prep:resize"', "conf/job.toml") == {"transform": "package.prep:resize"}


@pytest.mark.parametrize(
    "text",
    ['[storage_options]\nregion = "x"', 'storage-options = { region = "x" }', 'storage_option = ["region=x"]'],
)
def test_storage_options(text):
    assert load(text) == {"storage_options": {"region": "x"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('shard_sise = "1M"', "'shard_sise' is not an option of convert. Did you mean 'shard_size'"),
        ('[convert]\nout = "x"', "under no \\[heading\\]"),
        ('[storage_options]\nout = "x"', "Move it above"),
        ("quiet = true", "Give --quiet to the command"),
        ('field = "x"\nfields = "y"', "fields is set twice"),
        ('jobs = "2"', "jobs takes a whole number, without quotes, not the text '2'"),
        ("jobs = true", "not true"),
        ('shuffle = "false"', "shuffle takes true or false"),
        ("memory = 1.5", "memory takes a size.*not the number 1.5"),
        ('fields = ["x", 3]', "not a list with the number 3"),
        ('out = ["a"]', "out takes text in quotes, not a list"),
        ("jobs = 2\nout = shards", "not valid TOML.*line 2"),
        ('jobs = 2\nout = "é"'.encode("cp1252"), "line 2 is not UTF-8"),
        ('out = "C:\\shards"', "a path on Windows"),
    ],
)
def test_mistakes_in_a_config_are_named(content, message):
    with pytest.raises(H5ConvertError, match=f"job.toml: .*{message}"):
        load(content)


def test_a_missing_config():
    assert "absent.toml: the config file cannot be read" in invoke("convert", "--config", "absent.toml", code=2).stderr


def test_converting_by_a_config_in_a_folder_with_brackets():
    write("job [1]/raw/a.h5", {"x": np.arange(6), "y": np.ones(6)})
    load('sources = "raw/*.h5"\nout = "out"\nfields = "x"\njobs = 1', "job [1]/job.toml")
    invoke("convert", "--config", "job [1]/job.toml")
    assert ShardDataset("job [1]/out")[4] == {"x": 4}
    invoke("convert", "--config", "job [1]/job.toml", "-f", "y", "-o", "other")
    assert ShardDataset("other")[4] == {"y": 1}


def by_keywords(sources, line):
    keywords = {key.replace("-", "_"): value for key, value in tomllib.loads(line).items()}
    convert(sources, "out", **keywords)
    return ShardDataset("out")


def by_config(sources, line):
    Path("job.toml").write_text(f'sources = {json.dumps(sources)}\nout = "out"\n{line}')
    invoke("convert", "--config", "job.toml")
    return ShardDataset("out")


in_both_ways = pytest.mark.parametrize("converted", [by_keywords, by_config])


@pytest.fixture
def packed():
    """A netCDF file that stores 1.5 and 2.5 as 3 and 5."""
    weather = pytest.importorskip("xarray").Dataset({"rain": ("time", [1.5, 2.5])})
    weather.to_netcdf("a.nc", encoding={"rain": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}})
    return "a.nc"


@in_both_ways
@pytest.mark.parametrize(
    ("line", "rain"),
    [
        ("decode = false", [3, 5]),
        ("no-decode = true", [3, 5]),
        ("no_decode = false", [1.5, 2.5]),
        ("decode = true", [1.5, 2.5]),
    ],
)
def test_decoding_is_turned_off_in_either_spelling(packed, converted, line, rain):
    assert converted(packed, line).column("rain").tolist() == rain


@pytest.mark.parametrize(
    ("line", "flag", "rain"), [("decode = true", "--no-decode", [3, 5]), ("no-decode = true", "--decode", [1.5, 2.5])]
)
def test_the_command_overrules_the_config_on_decoding(packed, line, flag, rain):
    load(line)
    invoke("convert", packed, "-o", "out", "--config", "job.toml", flag)
    assert ShardDataset("out").column("rain").tolist() == rain


def test_decode_beside_no_decode_is_refused(packed):
    message = "--decode and --no-decode contradict"
    assert message in invoke("convert", packed, "-o", "out", "--decode", "--no-decode", code=2).stderr
    load("decode = true\nno-decode = true")
    assert message in invoke("convert", packed, "-o", "out", "--config", "job.toml", code=2).stderr
    with pytest.raises(H5ConvertError, match=message):
        convert(packed, "out", decode=True, no_decode=True)
    assert not Path("out").exists()


@in_both_ways
@pytest.mark.parametrize("line", ['accept = "volts"', 'accept = ["volts"]'])
def test_accept_joins_sources_that_disagree(converted, line):
    for name, units in {"a.h5": "V", "b.h5": "mV"}.items():
        with h5py.File(write(name, {"volts": np.arange(3)}), "a") as file:
            file["volts"].attrs["units"] = units
    assert "--accept volts" in invoke("convert", "a.h5", "b.h5", "-o", "out", code=2).stderr
    assert converted(["a.h5", "b.h5"], line).column("volts").tolist() == [0, 1, 2, 0, 1, 2]


@in_both_ways
@pytest.mark.parametrize(
    ("line", "kept"), [("", []), ('keep = "@scanner"', ["scanner"]), ('keep = ["@*"]', ["patient", "scanner"])]
)
def test_keep_names_the_attributes_that_are_stored(converted, line, kept):
    attrs = {"patient": "Lovelace", "scanner": "Prisma"}
    write("a.h5", {"x": np.arange(6)}, attrs)
    assert converted("a.h5", f'fields = "x"\n{line}').attrs == {name: attrs[name] for name in kept}


def test_check_in_a_config_decides_the_exit_code():
    write("a.h5", {"x": np.arange(6)})
    load('sources = "a.h5"\nout = "out"\ncheck = true')
    assert "out of date" in invoke("convert", "--config", "job.toml", code=1).stdout


def test_the_config_of_inspect_does_what_its_command_does_wherever_the_project_moves():
    episodes = {f"data/demo_{n}/{name}": np.full((5 + n, 2), n) for n in range(3) for name in ("obs", "actions")}
    write("project/raw/demos.h5", episodes)
    found = json.loads(
        invoke("inspect", "project/raw", "-j1", "--config-out", "project/conf/job.toml", "--json").stdout
    )
    assert tomllib.loads(Path("project/conf/job.toml").read_text())["sources"] == ["../raw"]
    invoke(*found["command"], "-o", "expected", "-j1")
    shutil.move("project", "moved")
    invoke("convert", "--config", "moved/conf/job.toml", "-j1")
    assert published("moved/conf/shards") == published("expected") != {}


def test_any_name_survives_a_saved_config():
    names = ["a\\:b", 'say "x"', "ends\\", "tab\tand\nline", "# é '", "-x", *map(str, range(40))]
    fields = [word for name in names for word in ("-f", name)]
    save_config(["convert", "./-a.h5", "--axis", "-1", "--sample", "row", *fields, "--skip-bad"], "job.toml")
    expected = {"sources": ["-a.h5"], "out": "shards", "axis": -1, "sample": "row", "fields": names, "skip_bad": True}
    assert load_config("job.toml") == tomllib.loads(Path("job.toml").read_text()) == expected


def test_inspect_writes_over_a_config_and_nothing_else():
    before = Path(write("a.h5", {"x": np.arange(6)})).read_bytes()
    for _ in range(2):
        invoke("inspect", "a.h5", "-j1", "--config-out", "job.toml")
    assert "is no config file" in invoke("inspect", "--config-out", "a.h5", "a.h5", code=2).stderr
    assert Path("a.h5").read_bytes() == before
