"""Small files of each convention, written by its own library or to its specification, and what converting them says."""

import datetime
import re
import warnings
from pathlib import Path

import anndata
import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pynwb
import scipy.sparse
import xarray as xr
from support import write

from h5convert import Listener, ShardDataset, convert

GENES = ("g0", "g1", "g2", "g3", "g4")


class Quiet(Listener):
    def warn(self, message):
        pass


def with_warnings(sources, out="shards", **options):
    """The output, and the warnings of its conversion."""
    report = convert(sources, out, listener=Quiet(), **options)
    return ShardDataset(out), report.warnings


def naming(messages, *patterns):
    """Those messages that have each pattern as whole words."""
    return [each for each in messages if all(re.search(rf"(?<!\w)({word})(?!\w)", each) for word in patterns)]


def category_names(ds, field):
    """Each sample's category, or None where it is missing."""
    names = {code: name for name, code in ds.enums[field].items()}
    return [names.get(code) for code in ds.column(field).ravel().tolist()]


def set_attrs(path, member, **attrs):
    with h5py.File(path, "a") as file:
        file[member].attrs.update(attrs)
    return path


def netcdf(path, dataset, **options):
    """Adds to the file if it exists."""
    dataset.to_netcdf(path, mode="a" if Path(path).exists() else "w", engine="netcdf4", **options)
    return path


def stations(start="2021-03-01", steps=4, **coordinates):
    """Daily rain at three stations."""
    rain = np.arange(steps * 3.0).reshape(steps, 3)
    return xr.Dataset(
        {"rain": (("time", "station"), rain)}, {"time": pd.date_range(start, periods=steps)} | coordinates
    )


def cells(counts=None, genes=GENES, **columns):
    obs = pd.DataFrame(columns)
    counts = np.ones((len(obs), len(genes)), "f4") if counts is None else counts
    obs.index = [f"cell{number}" for number in range(counts.shape[0])]
    return anndata.AnnData(counts, obs=obs, var=pd.DataFrame(index=list(genes)))


def h5ad(path, counts=None, genes=GENES, **columns):
    cells(counts, genes, **columns).write_h5ad(path)
    return path


def ten_x(path, counts, genes=GENES, barcode="AAAC"):
    """As Cell Ranger 3 writes it. `counts` is cells by genes."""
    matrix = scipy.sparse.csc_matrix(counts.T)
    parts = {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
    parts["barcodes"] = np.array([f"{barcode}-{number}" for number in range(len(counts))], "S")
    parts["features/id"] = parts["features/name"] = np.array(genes, "S")
    parts["features/feature_type"] = np.array(["Gene Expression"] * len(genes), "S")
    attrs = {"filetype": "matrix", "version": 2, "library_ids": np.array([path], "S")}
    return write(path, {f"matrix/{part}": values for part, values in parts.items()}, attrs)


def loom(path, counts, genes=GENES, barcode="AAAC"):
    """Loom 3, in which each member has the time of its last change. `counts` is cells by genes."""
    barcodes = np.array([f"{barcode}-{number}" for number in range(len(counts))], "S")
    members = {"matrix": counts.T, "row_attrs/Gene": np.array(genes, "S"), "col_attrs/CellID": barcodes}
    write(path, members | {"attrs/LOOM_SPEC_VERSION": "3.0.0"})
    with h5py.File(path, "a") as file:
        for group in ("layers", "row_graphs", "col_graphs"):
            file.create_group(group)
        for member in ("/", *members):
            file[member].attrs["last_modified"] = f"20210301T1200{len(counts):02}.000000Z"
    return path


def matlab(path, **variables):
    hdf5storage.savemat(path, variables, store_python_metadata=False, truncate_existing=True)
    return path


def cell_array(items):
    return np.array(list(items), object)


def nwb(path, *fills):
    """A session, to which each of `fills` adds something."""
    session = pynwb.NWBFile(f"the session {path}", path, datetime.datetime(2021, 3, 1, tzinfo=datetime.UTC))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "EnumData is experimental")
        for fill in fills:
            fill(session)
        with pynwb.NWBHDF5IO(path, "w") as io:
            io.write(session)
    return path


def intervals(name="trials", enums=(), ragged=(), **columns):
    def fill(session):
        table = session.create_time_intervals(name, "what the animal did")
        for column in columns:
            table.add_column(column, "a column", enum=column in enums, index=column in ragged)
        for start, row in enumerate(zip(*columns.values(), strict=True)):
            table.add_row(start_time=float(start), stop_time=start + 0.5, **dict(zip(columns, row, strict=True)))

    return fill


def voltages(name="probe", steps=200, rate=1000.0, **scales):
    def fill(session):
        if session.electrodes is None:
            shank = session.create_electrode_group("shank", "a shank", "CA1", session.create_device("amplifier"))
            for _ in range(3):
                session.add_electrode(group=shank, location="CA1")
        region = session.create_electrode_table_region([0, 1, 2], "every electrode")
        data = np.arange(steps * 3, dtype="i2").reshape(steps, 3)
        session.add_acquisition(
            pynwb.ecephys.ElectricalSeries(name=name, data=data, electrodes=region, rate=rate, **scales)
        )

    return fill


def nwb_column(path, column, table="trials"):
    """As pynwb reads it."""
    with warnings.catch_warnings(), pynwb.NWBHDF5IO(path) as io:
        warnings.filterwarnings("ignore", "EnumData is experimental")
        return list(io.read().intervals[table][column][:])
