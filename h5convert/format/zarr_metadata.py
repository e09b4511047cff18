"""The `zarr.json` files of an output, made through zarr."""

import json
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import zarr

from h5convert.format.base import ArraySpec
from h5convert.format.codecs import codec
from h5convert.format.names import ZARR_METADATA


class ZarrArray(NamedTuple):
    path: str
    spec: ArraySpec
    rows: int
    dimension: str  # the name of the first axis
    attrs: dict[str, Any]


def documents(arrays: Iterable[ZarrArray], attrs: dict[str, Any]) -> dict[str, bytes]:
    """Each metadata file by its path, that of the root group last."""
    store: dict[str, Any] = {}
    zarr.create_group(store, attributes=_attributes(attrs))
    for array in arrays:
        spec = array.spec
        row = tuple(max(size, 1) for size in spec.shape)
        stem = array.path.replace("/", ".")
        compressors: Any = codec(str(spec.codec), spec.dtype.itemsize).metadata
        zarr.create_array(
            store,
            name=array.path,
            shape=(array.rows, *spec.shape),
            dtype=np.dtype("int64") if spec.dtype.kind in "mM" else spec.dtype,  # tensorstore has no times
            chunks=(spec.chunk_rows, *row),
            shards=(spec.chunks_per_shard(array.rows) * spec.chunk_rows, *row),
            compressors=compressors or None,
            dimension_names=[array.dimension, *(f"{stem}:{axis + 1}" for axis in range(len(row)))],
            attributes=_attributes(array.attrs),
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # the specification allows it
        zarr.consolidate_metadata(store)
    paths = sorted(store, key=lambda path: (path == ZARR_METADATA, path))
    return {path: json.dumps(json.loads(store[path].to_bytes()), sort_keys=True).encode() for path in paths}


def _attributes(attrs: dict[str, Any]) -> dict[str, Any]:
    """Nested, because xarray acts on netCDF's names. Without lone surrogates, which tensorstore rejects."""
    text = json.dumps(attrs, ensure_ascii=False).encode("utf-8", "replace")
    return {"hdf5": json.loads(text)} if attrs else {}
