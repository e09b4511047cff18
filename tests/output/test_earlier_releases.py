"""Outputs that each earlier release writes here and now, from its code in the repository's history."""

import contextlib
import inspect
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import REPOSITORY, cli_json, write
from writers import h5ad, netcdf, nwb, set_attrs, stations, voltages

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::h5convert.H5ConvertWarning", "ignore:numpy.ndarray size changed", "ignore:.*pickle"
    ),
]

COMMITS = {"0.1": "aa518d7", "0.2": "32850a9", "0.3": "d1ddace"}
X = np.arange(1.0, 61).reshape(20, 3)
IMAGES = np.arange(100, dtype="u1")[:, None, None, None] * np.ones((3, 64, 64), "u1")
PEOPLE = pd.DataFrame({"age": [30, 40], "born": pd.to_datetime(["1990-05-01", "1980-01-02"])})
ONE_CLOCK = {"time": {"units": "days since 2000-01-01"}}

# The first release that could write each output, and its options.
CASES = {
    "packed": ("0.1", {"sources": "packed.nc"}),
    "decoded": ("0.2", {"sources": "packed.nc", "decode": True}),
    "months": ("0.1", {"sources": "months"}),
    "nwb": ("0.1", {"sources": "probe.nwb", "fields": ["acquisition/probe/data"]}),
    "whole_nwb": ("0.2", {"sources": "probe.nwb"}),
    "pandas": ("0.1", {"sources": "people.h5"}),
    "pandas_decoded": ("0.2", {"sources": "people.h5", "decode": True}),
    "nullable": ("0.1", {"sources": "cells.h5ad"}),
    "nullable_decoded": ("0.2", {"sources": "cells.h5ad", "decode": True}),
    "units": ("0.1", {"sources": "units"}),
    "unwritten": ("0.1", {"sources": "unwritten.h5"}),
    "splits": ("0.1", {"sources": "splits"}),
    "flat": ("0.1", {"sources": "pictures"}),
    "virtual": ("0.1", {"sources": "virtual"}),
    "attributes": ("0.1", {"sources": "raw", "fields": ["x"]}),
    "another_file": ("0.1", {"sources": "raw/0.h5", "fields": ["x", "y=labels/0.h5::y"]}),
    "partners": ("0.2", {"sources": "raw", "fields": ["x", "y=labels/*.h5::y"]}),
    "linked": ("0.3", {"sources": "raw", "link": True}),
    "shuffled": ("0.2", {"sources": "raw", "shuffle": True, "seed": 3, "shard_size": 400}),
    "transformed": ("0.2", {"sources": "raw", "transform": "steps.py:doubled"}),
    "zarr": ("0.1", {"sources": "raw", "format": "zarr", "shard_size": 400, "stats": "x:0", "fingerprint": "content"}),
}
OTHERS = {"growing": {"sources": "growing"}, "statistics": {"sources": "images.h5", "stats": ["x", "y"]}}
ANEW = {f"{name}_anew": CASES[name][1] for name in ("packed", "months", "units", "splits", "attributes")}


def write_conventions():
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 270.0, "_FillValue": -1}
    netcdf("packed.nc", stations(steps=6), encoding={"rain": packing})
    Path("months").mkdir()
    for name, start in {"apr": "2021-04-01", "mar": "2021-03-01"}.items():
        netcdf(f"months/{name}.nc", stations(start, steps=6), encoding=ONE_CLOCK)
    nwb("probe.nwb", voltages(conversion=0.25, offset=1.0, channel_conversion=[1.0, 2.0, 3.0]))
    PEOPLE.to_hdf("people.h5", key="df", format="table", data_columns=True, index=False)
    h5ad("cells.h5ad", age=pd.array([30, None, 50], "Int64"))


def write_plain_sources():
    for number, units in enumerate(["mV", "V"]):
        set_attrs(write(f"units/{number}.h5", {"x": X + number}), "x", units=units)
        set_attrs(write(f"growing/{number}.h5", {"x": X + number, "y": X[:, 0]}), "x", units=units)
        write(f"raw/{number}.h5", {"x": X + 100 * number, "k": [1, 2]}, {"patient": "Ann", "visit": number})
        write(f"labels/{number}.h5", {"y": np.arange(20) + 100 * number})
    with h5py.File("unwritten.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=(4, 3))[:12] = X[:12]
    write("splits/train.h5", {"x": X})
    write("splits/test.h5", {"x": -X[:5]})
    for number in range(12):
        write(f"pictures/{number}.h5", {"image": np.full((16, 16, 3), number, "u1")})
    write("virtual/part.h5", {"x": X})
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "x", X.shape)
    with h5py.File("virtual/all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    write("images.h5", {"x": IMAGES, "y": np.arange(100)})
    Path("steps.py").write_text("def doubled(sample):\n    return {'x': 2 * sample['x']}\n")


def contents(out):
    """All that a reader sees. Each release runs this too."""
    ds = ShardDataset(out)

    def own(attrs):  # only 0.1 stored netCDF's note of its version
        return {name: value for name, value in attrs.items() if name != "_NCProperties"}

    return {
        "fields": [(name, str(field.dtype), field.shape) for name, field in ds.fields.items()],
        "samples": [dict(ds[row]) for row in range(len(ds))],
        "segments": [(each.file, each.path, own(each.attrs)) for each in ds.segments],
        "places": [ds.column("_segment"), ds.column("_row")],
        "own arrays": [{name: array[()] for name, array in each.arrays.items()} for each in ds.segments],
        "arrays": {name: array[()] for name, array in ds.arrays.items()},
        "attrs": own(ds.attrs),
        "enums": ds.enums,
    }


SCRIPT = f"""
import json, pickle, sys
import h5convert
from h5convert import ShardDataset, convert
assert "/code/" in h5convert.__file__
{inspect.getsource(contents)}
for name, options in json.loads(sys.argv[1]).items():
    convert(out=name + ".out", jobs=1, **options)
    with open(name + ".pickle", "wb") as file:
        pickle.dump(contents(name + ".out"), file)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder for each release, with the sources, its outputs, and what it read from them."""
    folder = tmp_path_factory.mktemp("released")
    (folder / "sources").mkdir()
    with contextlib.chdir(folder / "sources"):
        write_conventions()
        write_plain_sources()
    for release, commit in COMMITS.items():
        archive = subprocess.run(["git", "archive", commit, "h5convert"], cwd=REPOSITORY, capture_output=True)
        if archive.returncode:
            pytest.skip("needs the repository's history")
        own = shutil.copytree(folder / "sources", folder / release)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(own / "code", filter="data")
        cases = {name: options for name, (first, options) in CASES.items() if first <= release} | OTHERS | ANEW
        command = [sys.executable, "-W", "ignore", "-c", SCRIPT, json.dumps(cases)]
        assert subprocess.call(command, cwd=own, env=os.environ | {"PYTHONPATH": str(own / "code")}) == 0
    return folder


@pytest.fixture(autouse=True)
def in_its_folder(released, release, monkeypatch):
    monkeypatch.chdir(released / release)


def assert_as_made(name):
    np.testing.assert_equal(contents(f"{name}.out"), pickle.loads(Path(f"{name}.pickle").read_bytes()))
    assert ShardDataset(f"{name}.out").splits == {}


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in COMMITS for name in CASES if CASES[name][0] <= release]
)
def test_an_output_opens_whole_and_keeps_its_meaning_when_it_is_made_again(name):
    out, transform = f"{name}.out", CASES[name][1].get("transform")
    verify = ["verify", out, "--source", *(["--transform", transform] if transform else [])]
    assert_as_made(name)
    assert cli_json(*verify)["ok"]

    assert not convert(out=out, transform=transform).up_to_date

    assert_as_made(name)
    assert convert(out=out, transform=transform).up_to_date
    assert cli_json(*verify)["ok"]


@pytest.mark.parametrize("release", ["0.2", "0.3"])  # 0.1 recorded the files, and not their folder
def test_only_the_disagreement_that_an_output_was_made_with_is_accepted():
    convert(out="growing.out")
    set_attrs(write("growing/2.h5", {"x": X, "y": X[:, 0]}), "y", scale_factor=10)

    with pytest.raises(H5ConvertError, match=r"'y'.*2\.h5.*scale_factor.*add --accept y$"):
        convert(out="growing.out")

    assert_as_made("growing")


@pytest.mark.parametrize("release", COMMITS)
def test_naming_the_sources_takes_the_present_defaults():
    def anew(name, **choice):
        convert(out=f"{name}_anew.out", **CASES[name][1])
        return ShardDataset(f"{name}_anew.out", **choice)

    np.testing.assert_array_equal(anew("packed").column("rain"), xr.load_dataset("packed.nc")["rain"])
    times = [xr.load_dataset(f"months/{name}.nc")["time"] for name in ("mar", "apr")]
    np.testing.assert_array_equal(anew("months").column("time"), np.concatenate(times))
    assert anew("splits", split="all").splits == {"train": 20, "test": 5}
    assert anew("attributes").attrs == {}
    with pytest.raises(H5ConvertError, match=r'"mV".*"V".*--accept x'):
        anew("units")
    assert_as_made("units_anew")


@pytest.mark.parametrize("release", ["0.1"])
def test_miscounted_statistics_are_dropped_until_the_output_is_made_again():
    assert json.loads(Path("statistics.out/manifest.json").read_text())["stats"]["x"]["count"] != IMAGES.size
    assert list(ShardDataset("statistics.out").stats) == list(cli_json("info", "statistics.out")["stats"]) == ["y"]

    convert(out="statistics.out")

    stats = ShardDataset("statistics.out").stats["x"]
    assert (stats["count"], stats["mean"]) == (IMAGES.size, pytest.approx(IMAGES.mean()))
