"""What programs written against release 0.1 rely on. Add freely; any other change needs a row in the changelog."""

import importlib
import inspect
import json
import os
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import typer
from support import write
from typer.testing import CliRunner

import h5convert
from h5convert.cli.app import app
from h5convert.cli.console import Terminated

NEEDED = inspect.Parameter.empty
RANKS = {"rank": None, "world_size": None, "even": None}
POSITIONAL = {
    "convert": {"sources": NEEDED, "out": NEEDED},
    "pad_collate": {"samples": NEEDED},
    "ShardDataset": {"path": NEEDED, "fields": None, "transform": None, "as_tuple": False},
    "ShardDataset.take": {"indices": NEEDED},
    "ShardDataset.column": {"name": NEEDED},
    "ShardDataset.select": {"rows": None, "file": None, "path": None},
    "ShardDataset.split": {"fractions": NEEDED, "seed": 0, "by": None},
    "Windows": {"dataset": NEEDED, "window": NEEDED, "stride": 1, "pad": None, "transform": None},
    "Windows.take": {"indices": NEEDED},
    "ShardSampler": {"dataset": NEEDED, "shuffle": True, "seed": 0, **RANKS, "block_size": None},
    "ShardSampler.set_epoch": {"epoch": NEEDED, "consumed": 0},
    "ShardLoader": {"dataset": NEEDED, "batch_size": NEEDED, "shuffle": True, "seed": 0, "drop_last": False, **RANKS}
    | {"threads": None, "pin_memory": False, "block_size": None, "collate_fn": None},
    "ShardLoader.set_epoch": {"epoch": NEEDED},
    "ShardLoader.state_dict": {},
    "ShardLoader.load_state_dict": {"state": NEEDED},
}
KEYWORDS_OF_CONVERT = (
    "fields keep exclude root sample segments axis ragged format codec shard_size chunk_size stats jobs memory check "
    "dry_run force fingerprint depfile skip_bad scheduler executor listener"
)

# A flag stands alone, "=" marks an option with a value, and "*" one that may be repeated.
EVERYWHERE = "--json -q --quiet --debug"
SELECTION = "-f* --field* --keep* --exclude* --root* --sample= --segments= --axis= --ragged -j= --jobs="
OPTIONS = {
    "convert": f"{SELECTION} -o= --out= --output= --format= --codec= --shard-size= --chunk-size= --stats* --memory= "
    "--check --dry-run --force --fingerprint= --depfile= --skip-bad --scheduler=",
    "inspect": SELECTION,
    "info": "",
    "verify": "--source -j= --jobs= --memory= --scheduler=",
    "bench": "--batch-size= --workers* --seconds=",
}

REPORT = (
    "out format samples segments sources ignored_files fields arrays bytes shards shards_written shards_reused "
    "shards_to_write up_to_date reasons skipped warnings"
)
ROLES = {"fields.x": "dtype shape per", "arrays.names": "dtype shape per", "skipped.0": "file path reason"}
JSON_KEYS = {
    "convert a.h5 -o new -j1": {"": REPORT, **ROLES},
    "inspect a.h5 -j1": {
        "": "files ignored_files tree differences bad layout skipped format samples segments sources fields arrays "
        "bytes shards warnings diagnosis problem command alternatives",
        "tree.0": "path name depth count dtype shape storage chunks filters datasets bytes stored_bytes",
        "alternatives.0": "layout command",
        **ROLES,
    },
    "info out": {
        "": "out format_version id format samples segments sources fields arrays skipped shards bytes stored_bytes "
        "options attrs stats source_files",
        "fields.x": "dtype shape per shards bytes stored_bytes folder enum attrs",
        "arrays.names": "dtype shape per shards bytes stored_bytes",
        "skipped.0": "file path reason",
        "options": "fields keep exclude root sample segments axis ragged format codec shard_size chunk_size stats "
        "skip_bad",
        "stats.x": "count nan_count min max mean std",
    },
    "verify out --source -j1": {"": "out ok files samples source problems"},
    "bench out --seconds 0.01 --workers 0": {
        "": "out batch_size cache results warnings speedup conclusion loader",
        "results.0": "loader workers samples_per_second memory_bytes cache error",
    },
    "info absent": {"": "error exit_code"},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets = {"x": np.ones((20, 4)), "terminals": np.arange(20) % 5 == 4, "names": ["a", "b"]}
    with h5py.File(write("a.h5", datasets, {"rate": 30}), "r+") as file:
        file["gone"] = h5py.SoftLink("/nowhere")
    with pytest.warns(h5convert.H5ConvertWarning):
        return h5convert.convert("a.h5", "out", stats="x", jobs=1)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_imports():
    exported = {name.partition(".")[0] for name in POSITIONAL} | {"H5ConvertError", "H5ConvertWarning"}
    assert exported <= set(h5convert.__all__)
    assert issubclass(h5convert.H5ConvertError, Exception)
    assert issubclass(h5convert.H5ConvertWarning, UserWarning)


@pytest.mark.parametrize("name", POSITIONAL)
def test_arguments_keep_their_places_and_defaults(name):
    function = h5convert
    for part in name.split("."):
        function = getattr(function, part)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    promised = POSITIONAL[name]
    assert [each.name for each in parameters[: len(promised)]] == list(promised)
    for each in parameters[: len(promised)]:
        assert each.kind is each.POSITIONAL_OR_KEYWORD
        assert promised[each.name] in (NEEDED, each.default), each.name
    assert [each.name for each in parameters[len(promised) :] if each.default is NEEDED] == []


def test_keywords_of_convert():
    assert set(KEYWORDS_OF_CONVERT.split()) <= set(inspect.signature(h5convert.convert).parameters)


def test_members_of_a_report_and_a_dataset(project):
    assert set(REPORT.split()) <= set(vars(project))
    with pytest.warns(h5convert.H5ConvertWarning):
        h5convert.convert("a.h5", "out", root="/", stats="x", jobs=1)
    dataset = h5convert.ShardDataset("out", ["x", "_index", "_segment", "_row"])
    assert (dataset.fields["x"].dtype, dataset.fields["x"].shape) == (np.float64, (4,))
    assert (dataset.attrs, dataset.field_attrs["x"], dataset.enums) == ({"rate": 30}, {}, {})
    assert (dataset.stats["x"]["mean"], list(dataset.arrays["names"][:])) == (1, ["a", "b"])
    assert [dataset[7][name] for name in ("_index", "_segment", "_row")] == [7, 0, 7]
    segment = dataset.segments[0]
    assert (segment.file, segment.path, segment.start, segment.stop) == ("a.h5", "/", 0, 20)
    assert (segment.attrs, segment.attrs_of("x"), dict(segment.arrays)) == ({"rate": 30}, {}, {})
    assert h5convert.Windows(dataset, 2, pad="edge")[19]["_mask"]["x"].tolist() == [True, False]
    state = h5convert.ShardLoader(dataset, 2, output="numpy").state_dict()
    assert {"epoch", "consumed", "data", "shuffle", "seed", "block_size"} <= set(state)


@pytest.mark.parametrize("name", OPTIONS)
def test_options_of_a_command(name):
    command = typer.main.get_command(app).get_command(None, name)
    present = set()
    for option in command.params:
        if option.param_type_name == "option":
            mark = "" if option.is_flag else "*" if option.multiple else "="
            present.update(spelling + mark for spelling in option.opts)
            if option.multiple:  # it may still be given once
                present.update(f"{spelling}=" for spelling in option.opts)
    assert set(f"{OPTIONS[name]} {EVERYWHERE}".split()) <= present


@pytest.mark.parametrize("command", JSON_KEYS)
@pytest.mark.torch
def test_json_keys(project, command):
    printed = json.loads(run(f"{command} --json").stdout)
    for path, keys in JSON_KEYS[command].items():
        part = printed
        for step in filter(None, path.split(".")):
            part = part[int(step) if step.isdigit() else step]
        assert set(keys.split()) <= set(part), path


def test_exit_codes(project):
    assert run("convert a.h5 -o out --stats x").exit_code == 0
    assert run("convert a.h5 -o out --stats x --check").exit_code == 0
    assert run("convert a.h5 -o out --check").exit_code == 1
    assert run("convert a.h5 -o out -f absent").exit_code == 2
    assert run("convert a.h5 -o out --absent").exit_code == 2
    assert run("verify out -j1").exit_code == 0
    Path("out/x/00000000.npy").unlink()
    assert run("verify out -j1").exit_code == 1


@pytest.mark.parametrize(
    ("failure", "code"),
    [(OSError(28, "No space left on device"), 3), (KeyboardInterrupt(), 130), (Terminated(), 128 + signal.SIGTERM)],
)
def test_exit_codes_of_a_conversion_that_is_cut_short(project, monkeypatch, failure, code):
    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    assert run("convert a.h5 -o new -j1").exit_code == code


def test_the_module_is_the_same_program():
    assert importlib.import_module("h5convert.__main__").main is importlib.import_module("h5convert.cli").main
