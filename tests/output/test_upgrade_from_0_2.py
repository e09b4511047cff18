"""Outputs that release 0.2 writes here and now, from its code in the repository's history."""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import anndata
import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import writers
import xarray as xr
from support import REPOSITORY, published, write
from writers import category_names, h5ad, intervals, naming, netcdf, nwb, stations, voltages

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "ignore:Observation names are not unique")
RELEASE = "32850a9"
ONE_CLOCK = {"time": {"units": "days since 2000-01-01"}}
RIGHT = {
    "plain": {"sources": "raw", "shard_size": 400},
    "zarr": {"sources": "raw", "shard_size": 400, "format": "zarr", "stats": "x:0"},
    "netcdf": {"sources": "rain?.nc", "decode": True},
    "anndata": {"sources": "donor?.h5ad"},
    "pandas": {"sources": "people?.h5"},
    "shuffled": {"sources": "raw", "shuffle": True, "seed": 3},
    "transformed": {"sources": "raw", "transform": "steps.py:root"},
}
CASES = RIGHT | {
    "float_categories": {"sources": "doses?.h5ad"},
    "enum": {"sources": "choices?.nwb"},
    "named_like_an_index": {"sources": "pictures.nwb"},
    "latin": {"sources": "latin.h5"},
    "origin": {"sources": "origin.nc", "decode": True},
    "characters": {"sources": "characters.nc", "decode": True},
    "matlab": {"sources": "features.mat"},
    "site": {"sources": "sites?.nc"},
    "step": {"sources": "steps?.nc"},
    "channel_conversion": {"sources": "probe?.nwb"},
}


def write_right_sources():
    for number in range(2):
        write(f"raw/{number}.h5", {"x": np.arange(100.0).reshape(20, 5), "word": ["é" * n for n in range(20)]})
        dataset = stations(f"2021-0{number + 1}-01", site=("station", list("abc"))).assign_attrs(history=str(number))
        netcdf(f"rain{number}.nc", dataset, encoding={"rain": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}})
        kinds = pd.Categorical(["B", "T", "NK"][number : number + 2])
        h5ad(f"donor{number}.h5ad", scipy.sparse.csr_matrix(np.eye(2, 5, dtype="f4")), kind=kinds)
        people = pd.DataFrame({"age": [30, 40 + number], "town": ["Oslo", "Köln"], "kind": kinds})
        people.to_hdf(f"people{number}.h5", key="df", format="table", data_columns=["town", "kind"])
    Path("steps.py").write_text("import numpy as np\n\n\ndef root(sample):\n    return {'x': np.sqrt(sample['x'])}\n")


def write_misread_sources():
    for number, (doses, kinds) in enumerate([([5, 10], ["left", "right"]), ([10, None, 5], ["right", "left"])]):
        h5ad(f"doses{number}.h5ad", dose=pd.Series(doses).astype("category").array)
        nwb(f"choices{number}.nwb", intervals(kind=kinds, enums=["kind"]))
    nwb("pictures.nwb", intervals(picture=["cat", "dog"], picture_index=[9, 4]))
    towns = pd.DataFrame({"town": ["Málaga", "Köln"]})
    towns.to_hdf("latin.h5", key="df", format="table", data_columns=True, encoding="latin-1")
    netcdf("origin.nc", stations().assign_coords(time=("time", range(4), {"units": "days since 1999-12-31 0600"})))
    netcdf("characters.nc", stations(steps=2).assign(town=("time", towns["town"])), encoding={"town": {"dtype": "S1"}})
    features = np.arange(400.0).reshape(100, 4)
    writers.matlab("features.mat", X=features, y=features[:, :1], mu=features[:1], sd=features[1:2])


def write_sources_that_disagree():
    for number, (sites, unit) in enumerate([("abc", "D"), ("cab", "h")]):
        dataset = stations(f"2021-0{number + 1}-01")
        netcdf(f"sites{number}.nc", dataset.assign_coords(site=("station", list(sites))), encoding=ONE_CLOCK)
        forecast = dataset.rename(station="step").assign_coords(step=pd.to_timedelta([0, 1, 2], unit))
        netcdf(f"steps{number}.nc", forecast, encoding=ONE_CLOCK)
        nwb(f"probe{number}.nwb", voltages(channel_conversion=[1.0, 2.0, 3.0 + number]))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "h5convert"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "code", filter="data")
    with contextlib.chdir(folder):
        write_right_sources()
        write_misread_sources()
        write_sources_that_disagree()
    script = (
        f"from h5convert import convert\nfor name, case in {CASES}.items(): convert(out=name + '.out', jobs=1, **case)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=os.environ | {"PYTHONPATH": "code"}, check=True)
    return folder


@pytest.fixture
def rerun(released, monkeypatch):
    monkeypatch.chdir(released)
    return lambda name, **more: convert(out=f"{name}.out", listener=writers.Quiet(), **CASES[name] | more)


def read_through(name):
    ds = ShardDataset(f"{name}.out")
    assert len(list(ds)) == len(ds) > 0
    return ds


def files_of(name):
    """Each one's bytes and inode. Times are left out, since a rerun touches the manifest for Make."""
    out = Path(f"{name}.out")
    return {path: (content, (out / path).stat().st_ino) for path, content in published(out).items()}


def assert_stale(rerun, name):
    before = files_of(name)
    report = rerun(name, check=True)
    assert not report.up_to_date
    assert report.reasons
    assert files_of(name) == before


@pytest.mark.parametrize("name", RIGHT)
def test_an_output_that_was_right_stays_up_to_date_and_untouched(rerun, name):
    read_through(name)
    before = files_of(name)
    for check in (True, False, True):
        report = rerun(name, check=check)
        assert (report.up_to_date, report.reasons, report.warnings) == (True, [], [])
    assert files_of(name) == before


def doses(ds):
    theirs = anndata.concat([anndata.read_h5ad(f"doses{number}.h5ad") for number in range(2)]).obs["dose"]
    return len(ds.enums["obs/dose/codes"]), theirs.nunique()


def choices(ds):
    theirs = [kind for number in range(2) for kind in writers.nwb_column(f"choices{number}.nwb", "kind")]
    return category_names(ds, "intervals/trials/kind"), theirs


MENDED = {  # what an output holds, and what the library reads
    "float_categories": doses,
    "enum": choices,
    "named_like_an_index": lambda ds: (
        ds.column("intervals/trials/picture_index"),
        writers.nwb_column("pictures.nwb", "picture_index"),
    ),
    "latin": lambda ds: (list(ds.column("df/table/town")), list(pd.read_hdf("latin.h5")["town"])),
    "origin": lambda ds: (ds.column("time"), xr.load_dataset("origin.nc")["time"].values),
    "characters": lambda ds: ([each["town"] for each in ds], list(xr.load_dataset("characters.nc")["town"].values)),
    "matlab": lambda ds: (ds.column("X"), hdf5storage.loadmat("features.mat")["X"]),
}


@pytest.mark.parametrize("name", MENDED)
def test_an_output_whose_values_were_wrong_is_stale_and_then_mended(rerun, name):
    read_through(name)
    assert_stale(rerun, name)
    assert not rerun(name).up_to_date
    np.testing.assert_equal(*MENDED[name](read_through(name)))
    assert rerun(name, check=True).up_to_date
    assert rerun(name).up_to_date


@pytest.mark.parametrize("name", ["step", "channel_conversion"])
def test_an_output_whose_sources_disagree_is_stale_until_a_rerun_has_warned(rerun, name):
    samples = len(read_through(name))
    assert_stale(rerun, name)
    assert naming(rerun(name).warnings, name)
    assert len(read_through(name)) == samples
    assert rerun(name, check=True).up_to_date
    assert rerun(name).up_to_date


def test_an_output_whose_sources_are_now_refused_stays_stale_and_whole(rerun):
    before = files_of("site")
    assert_stale(rerun, "site")
    with pytest.raises(H5ConvertError, match=r"\bsite\b.*another order"):
        rerun("site")
    assert_stale(rerun, "site")
    assert files_of("site") == before
    assert len(read_through("site")) == 8
