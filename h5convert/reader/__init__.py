"""Reads an output. Imports neither h5py, zarr nor typer, and torch only in `torch/`."""
