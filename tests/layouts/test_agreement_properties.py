"""One of several files differs in one thing. The result is what their library joins, or a refusal names the thing.

Each convention lists its changes: those that are `reconciled`; and, with a pattern for the name of what changed, those
that are `refused`, and those that are only `odd` and get a warning.
"""

from collections.abc import Callable
from typing import NamedTuple

import anndata
import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pynwb
import pytest
import scipy.sparse
import tables
import writers
import xarray as xr
from layout_support import equal
from writers import GENES, category_names, naming, with_warnings

from h5convert import H5ConvertError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "ignore:Observation names are not unique"),
]
KINDS = ["cat", "dog", "émeu"]


class Part(NamedTuple):
    """One file to write."""

    path: str
    number: int
    rows: int
    change: str | None
    rng: np.random.Generator

    def pick(self, usual, **changed):
        return changed.get(self.change, usual)

    def start(self):
        return pd.Timestamp("2021-01-01") + pd.Timedelta(days=30 * self.number)

    def genes(self):
        return self.pick(GENES, gene_order=GENES[2:] + GENES[:2], other_gene=(*GENES[1:], "g9"))

    def counts(self):
        return self.pick(np.int16(1), wide_counts=np.int32(100_000)) * self.rng.integers(0, 4, (self.rows, 5), "i2")

    def categorical(self, categories):
        """Each category occurs, and at first in this order."""
        return pd.Categorical.from_codes(np.arange(self.rows) % len(categories), categories)

    def kinds(self):
        return self.categorical(self.pick(KINDS, category_order=KINDS[::-1], new_category=["ant", *KINDS]))

    def doses(self):
        return self.categorical(self.pick([1, 2, 4], float_categories=[1.0, 2.0, 4.0]))


class Convention(NamedTuple):
    write: Callable
    compare: Callable  # an output, with what the library makes of its files
    reconciled: list
    refused: dict
    suffix: str = ".h5"
    odd: dict | None = None


def write_anndata(part):
    form = part.pick(scipy.sparse.csr_matrix, dense=np.asarray, by_column=scipy.sparse.csc_matrix)
    writers.h5ad(part.path, form(part.counts()), part.genes(), kind=part.kinds(), dose=part.doses())


def compare_anndata(ds, files):
    theirs = anndata.concat([anndata.read_h5ad(file) for file in files])
    equal(ds.column("X"), theirs.to_df())
    assert category_names(ds, "obs/kind/codes") == list(theirs.obs["kind"])
    assert list(map(float, category_names(ds, "obs/dose/codes"))) == list(theirs.obs["dose"])
    assert len(ds.enums["obs/dose/codes"]) == theirs.obs["dose"].nunique()


def compare_counts(read):
    def compare(ds, files):
        frames = []
        for path in files:
            with h5py.File(path) as file:
                counts, genes = read(file)
                frames.append(pd.DataFrame(counts.T, columns=genes[:]))
        equal(ds.column("matrix"), pd.concat(frames))

    return compare


def read_ten_x(file):
    data, indices, indptr, shape = (file["matrix"][part][:] for part in ("data", "indices", "indptr", "shape"))
    return scipy.sparse.csc_matrix((data, indices, indptr), shape).toarray(), file["matrix/features/id"]


def write_loom(part):
    writers.loom(part.path, part.counts(), part.genes())
    writers.set_attrs(part.path, "matrix", units=part.pick("UMI", units="CPM"))


def write_netcdf(part):
    rain = part.rng.uniform(0, 20, (part.rows, 3, 3))
    rain[0, 0, 0] = np.nan
    attrs = {"units": part.pick("mm", units="inch"), "cell_methods": part.pick("time: sum", method="time: maximum")}
    coordinates = {
        "time": pd.date_range(part.start(), periods=part.rows),
        "lat": part.pick([10.0, 20, 30], lat_order=[30.0, 20, 10], other_lat=[10.0, 20, 40]),
        "site": ("station", part.pick(list("abc"), site_order=list("cab"), other_site=list("abd"))),
        "height": ((), part.pick(2.0, height=10.0), {"units": part.pick("m", height_units="ft")}),
    }
    dataset = xr.Dataset({"rain": (("time", "lat", "station"), rain, attrs)}, coordinates)
    packing = {"scale_factor": part.pick(0.01, scale=0.002), "add_offset": part.pick(0.0, offset=10.0)}
    encoding = {
        "rain": {"dtype": "i2", "_FillValue": part.pick(-9999, fill=32767), **packing},
        "time": {"units": part.pick("days since 2000-01-01", clock="hours since 2021-01-01")},
    }
    dimensions = part.pick(("lat", "station"), dimension_order=("station", "lat"))
    writers.netcdf(part.path, dataset.transpose("time", *dimensions), encoding=encoding)


def compare_netcdf(ds, files):
    theirs = xr.concat([xr.load_dataset(file) for file in files], "time", join="outer")
    equal(ds.column("rain"), theirs["rain"])
    equal(ds.column("time"), theirs["time"])


def write_matlab(part):
    x = part.rng.random((part.rows, 4)).astype(part.pick("f8", single="f4"))
    y = part.rng.integers(0, 3, (part.rows, 1)).astype(part.pick("f8", integers="i4"))
    names = writers.cell_array(part.pick(KINDS, class_order=KINDS[::-1]))
    x = part.pick(x, transposed=x.T)
    writers.matlab(part.path, x=x, y=y, class_names=names, sampling_rate=part.pick(100.0, rate=250.0))


def compare_matlab(ds, files):
    theirs = [hdf5storage.loadmat(file) for file in files]
    rows = [each["x"] if len(each["x"]) == len(each["y"]) else each["x"].T for each in theirs]
    equal(ds.column("x"), np.concatenate(rows))
    equal(ds.column("y"), np.concatenate([each["y"] for each in theirs]))


def measurements(part):
    index = pd.date_range(part.start(), periods=part.rows, unit=part.pick("ns", seconds="s"))
    columns = part.pick(["height", "weight"], column_order=["weight", "height"], other_column=["height", "girth"])
    frame = pd.DataFrame(part.rng.random((part.rows, 2)), index, columns)
    return frame.assign(age=part.rng.integers(0, 80, part.rows).astype(part.pick("i8", floats="f8")))


def compare_measurements(ds, files, index, floats, integers):
    theirs = pd.concat(map(pd.read_hdf, files))
    equal(ds.column(index), theirs.index.values)
    equal(ds.column(floats), theirs[["height", "weight"]])
    equal(ds.column(integers), theirs[["age"]])
    return theirs


def write_pandas_table(part):
    frame = measurements(part).assign(kind=part.kinds(), dose=part.doses(), town="Málaga")
    encoding = part.pick("UTF-8", latin="latin-1")
    frame.to_hdf(part.path, key="df", format="table", data_columns=["kind", "dose", "town"], encoding=encoding)


def compare_pandas_table(ds, files):
    theirs = compare_measurements(ds, files, "df/table/index", "df/table/values_block_1", "df/table/values_block_0")
    assert category_names(ds, "df/table/kind") == list(theirs["kind"])
    assert list(map(float, category_names(ds, "df/table/dose"))) == list(theirs["dose"])
    assert len(ds.enums["df/table/dose"]) == theirs["dose"].nunique()
    assert list(ds.column("df/table/town")) == list(theirs["town"])


def write_pytables(part):
    states = tables.Enum(part.pick({"off": 0, "on": 1}, enum_order={"on": 0, "off": 1}))
    positions = part.pick((0, 1), column_order=(1, 0))
    columns = {
        "energy": part.pick(tables.Float64Col, single=tables.Float32Col)(pos=positions[0]),
        "depth": tables.Float64Col(pos=positions[1]),
        "state": tables.EnumCol(states, "off", "uint8", pos=2),
    }
    with tables.open_file(part.path, "w") as file:
        table = file.create_table("/", "events", columns)
        table.append([(*part.rng.random(2), row % 2) for row in range(part.rows)])
        table.attrs.units = part.pick("keV", units="MeV")
        table.attrs.threshold = part.pick(0.5, threshold=0.75)


def compare_pytables(ds, files):
    theirs = {"energy": [], "depth": [], "state": []}
    for path in files:
        with tables.open_file(path) as file:
            table = file.root.events
            for name, values in theirs.items():
                values += map(table.get_enum(name), table.col(name)) if name == "state" else list(table.col(name))
    equal(ds.column("events/energy"), theirs["energy"])
    equal(ds.column("events/depth"), theirs["depth"])
    assert category_names(ds, "events/state") == theirs["state"]


def write_nwb_series(part):
    scales = {
        "conversion": part.pick(1.0, conversion=1e-3),
        "offset": part.pick(0.0, offset=0.5),
        "channel_conversion": part.pick([1.0, 1.0, 1.0], channels=[1.0, 4.0, 1.0]),
    }
    writers.nwb(part.path, writers.voltages(steps=20 * part.rows, rate=part.pick(1000.0, rate=500.0), **scales))


def compare_nwb_series(ds, files):
    theirs = []
    for file in files:
        with pynwb.NWBHDF5IO(file) as io:
            theirs.append(io.read().acquisition["probe"].get_data_in_units())
    np.testing.assert_allclose(ds.column("acquisition/probe/data"), np.concatenate(theirs), rtol=1e-6)


def write_nwb_table(part):
    writers.nwb(part.path, writers.intervals(kind=list(part.kinds()), enums=part.pick(["kind"], no_enum=[])))


def compare_nwb_table(ds, files):
    theirs = [kind for file in files for kind in writers.nwb_column(file, "kind")]
    assert category_names(ds, "intervals/trials/kind") == theirs


CATEGORIES = ["category_order", "new_category"]
COLUMNS = {"floats": "columns|age", "other_column": "girth"}
OTHER_GENES = {"gene_order": "genes", "other_gene": "genes"}
CONVENTIONS = {
    "AnnData": Convention(
        write_anndata, compare_anndata, [*CATEGORIES, "float_categories", "dense", "by_column"], OTHER_GENES, ".h5ad"
    ),
    "10x": Convention(
        lambda part: writers.ten_x(part.path, part.counts(), part.genes()),
        compare_counts(read_ten_x),
        ["wide_counts"],
        OTHER_GENES,
    ),
    "Loom": Convention(
        write_loom,
        compare_counts(lambda file: (file["matrix"][:], file["row_attrs/Gene"])),
        ["wide_counts"],
        OTHER_GENES | {"units": "units"},
        ".loom",
    ),
    "netCDF": Convention(
        write_netcdf,
        compare_netcdf,
        ["scale", "offset", "fill", "clock"],
        {"lat_order": "lat", "other_lat": "lat", "site_order": "site", "other_site": "site"}
        | {"dimension_order": "dimensions", "units": "units", "height": "height", "height_units": "height"}
        | {"method": "cell_methods"},
        ".nc",
    ),
    "MATLAB": Convention(
        write_matlab,
        compare_matlab,
        [],
        {"single": "x", "integers": "y", "transposed": "x", "class_order": "class_names", "rate": "sampling_rate"},
        ".mat",
    ),
    "pandas fixed": Convention(
        lambda part: measurements(part).to_hdf(part.path, key="df"),
        lambda ds, files: compare_measurements(ds, files, "df/axis1", "df/block0_values", "df/block1_values"),
        ["seconds"],
        COLUMNS | {"column_order": "columns"},
    ),
    "pandas table": Convention(
        write_pandas_table,
        compare_pandas_table,
        [*CATEGORIES, "column_order", "seconds", "float_categories", "latin"],
        COLUMNS,
    ),
    "PyTables": Convention(
        write_pytables,
        compare_pytables,
        ["column_order"],
        {"single": "energy", "enum_order": "state", "units": "units"},
        odd={"threshold": "threshold"},
    ),
    "NWB series": Convention(
        write_nwb_series, compare_nwb_series, ["conversion", "offset", "channels"], {"rate": "rate"}, ".nwb"
    ),
    "NWB table": Convention(write_nwb_table, compare_nwb_table, CATEGORIES, {"no_enum": "kind"}, ".nwb"),
}


def cases(changes):
    return pytest.mark.parametrize(
        ("name", "change"), [(name, change) for name, each in CONVENTIONS.items() for change in changes(each)]
    )


def files_with(name, change):
    """Two to four files, of which one has the change; and the earliest that differs from the first."""
    rng = np.random.default_rng(list(f"{name} {change}".encode()))
    files = [f"part{number}{CONVENTIONS[name].suffix}" for number in range(rng.integers(2, 5))]
    odd = rng.integers(len(files))
    for number, file in enumerate(files):
        CONVENTIONS[name].write(Part(file, number, int(rng.integers(6, 20)), change if number == odd else None, rng))
    return files, files[max(odd, 1)]


@cases(lambda convention: ["nothing", *convention.reconciled])
def test_a_difference_is_reconciled_as_the_library_does(name, change):
    files, _ = files_with(name, change)
    ds, warnings = with_warnings(files)
    CONVENTIONS[name].compare(ds, files)
    assert warnings == []


@cases(lambda convention: convention.refused)
def test_a_difference_in_meaning_is_refused_with_a_file_that_differs(name, change):
    files, changed = files_with(name, change)
    with pytest.raises(H5ConvertError) as refusal:
        with_warnings(files)
    assert naming([str(refusal.value)], CONVENTIONS[name].refused[change], changed), refusal.value


@cases(lambda convention: convention.odd or ())
def test_a_difference_that_is_only_odd_is_joined_with_a_warning(name, change):
    files, changed = files_with(name, change)
    ds, warnings = with_warnings(files)
    CONVENTIONS[name].compare(ds, files)
    assert naming(warnings, CONVENTIONS[name].odd[change], changed)
