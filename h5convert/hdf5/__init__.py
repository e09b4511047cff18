"""Everything that reads HDF5.

`discover` lists the source files. `scan` finds the selected datasets in a file, as nodes, and `read` turns nodes into
blocks of values. Both build on `file`, which wraps one open file, and on `conventions`, which knows how libraries such
as AnnData and netCDF store their values.
"""
