"""The conventions by which files declare their structure. A new one is a module here, and a line in the list."""

from h5convert.layouts.conventions import anndata, loom, matlab, mudata, netcdf, nwb, pandas, pytables, tenx
from h5convert.layouts.conventions.base import Convention

# The first that claims a file reads it. PyTables comes after pandas and 10x, which are written through it.
CONVENTIONS: tuple[Convention, ...] = (
    mudata,
    anndata,
    tenx,
    loom,
    nwb,
    matlab,
    netcdf,
    pandas,
    pytables,
)
