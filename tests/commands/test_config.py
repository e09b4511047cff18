"""Config files: as people save them, and as `inspect` writes them."""

import inspect
import json
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import invoke, published, write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.commands.config import load_config
from h5convert.commands.config_out import save_config
from h5convert.commands.convert import OPTIONS

PLAIN = 'sources = ["raw/new", "bin/*.h5"]  # "é"\nout = "out"\nfields = ["x"]\nshard_size = "1MiB"\nskip_bad = true\n'
MEANING = {"sources": ["raw/new", "bin/*.h5"], "out": "out", "fields": ["x"], "shard_size": "1MiB", "skip_bad": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, file="job.toml"):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(file, OPTIONS)


def test_every_keyword_of_convert_can_be_set():
    assert set(OPTIONS) == set(inspect.signature(convert).parameters) - {"sources", "executor", "listener"}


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
    assert load_config("job.toml", OPTIONS) == tomllib.loads(Path("job.toml").read_text()) == expected


def test_inspect_writes_over_a_config_and_nothing_else():
    before = Path(write("a.h5", {"x": np.arange(6)})).read_bytes()
    for _ in range(2):
        invoke("inspect", "a.h5", "-j1", "--config-out", "job.toml")
    assert "is no config file" in invoke("inspect", "--config-out", "a.h5", "a.h5", code=2).stderr
    assert Path("a.h5").read_bytes() == before
