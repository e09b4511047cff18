"""The conventions by which files declare their structure. A new one is a function here, and a line in the table."""

from collections.abc import Callable

from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions import anndata, counts, matlab, netcdf, nwb, pandas, pytables
from h5convert.layouts.conventions.base import FileLayout

# Each gives None for a file that is not its own, and must do so quickly whatever the file's size. The first that
# gives a reading wins. PyTables comes after pandas and 10x, which are written through it.
CONVENTIONS: dict[str, Callable[[Item], FileLayout | None]] = {
    "MuData": anndata.read_mudata,
    "AnnData": anndata.read,
    "10x Genomics": counts.read_10x,
    "Loom": counts.read_loom,
    "NWB": nwb.read,
    "MATLAB 7.3": matlab.read,
    "netCDF-4": netcdf.read,
    "pandas": pandas.read,
    "PyTables": pytables.read,
}
