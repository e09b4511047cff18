"""The `zarr.json` files of an output, made through zarr."""

import json
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import zarr

from h5convert.common.shared_state import without_needless_warnings
from h5convert.format.codecs import codec
from h5convert.format.kinds.tiles import grid_of
from h5convert.format.names import ZARR_METADATA
from h5convert.format.shards import ArraySpec

# The calling program may have configured zarr for its own ends, which must not change the output.
_SETTINGS = {"default_zarr_format": 3, "array.order": "C"}


class ZarrArray(NamedTuple):
    """One Zarr array of an output, for which metadata is to be written."""

    path: str
    spec: ArraySpec
    rows: int
    row_shape: tuple[int, ...]  # that of `spec`, unless the rows of `spec` are tiles
    dimension: str  # the name of the first axis
    attrs: dict[str, Any]


def documents(arrays: Iterable[ZarrArray], attrs: dict[str, Any]) -> dict[str, bytes]:
    """Return the content of each `zarr.json` by its path. That of the root group comes last."""
    store: dict[str, Any] = {}  # zarr takes a dict for a store in memory
    with zarr.config.set(_SETTINGS), without_needless_warnings():
        zarr.create_group(store, attributes=_attributes(attrs), zarr_format=3)
        for array in arrays:
            _create_array(store, array)
        zarr.consolidate_metadata(store, zarr_format=3)
    paths = sorted(store.keys() - {ZARR_METADATA})
    return {path: _canonical(store[path].to_bytes()) for path in [*paths, ZARR_METADATA]}


def _create_array(store: dict[str, Any], array: ZarrArray) -> None:
    spec = array.spec
    row_shape = array.row_shape
    chunk_shape = tuple(max(length, 1) for length in spec.shape)  # of one row. Zarr has no empty chunks
    grid = [max(tiles, 1) for tiles in grid_of(row_shape, chunk_shape)]
    shard_rows = spec.chunks_per_shard(array.rows) * spec.chunk_rows // math.prod(grid)
    compressors: Any = codec(str(spec.codec), spec.dtype.itemsize).metadata
    # xarray takes axes of one name to have one length, so all but the first are named after their array.
    stem = array.path.replace("/", ".")
    row_axes = [f"{stem}:{axis}" for axis in range(1, len(spec.shape) + 1)]
    zarr.create_array(
        store,
        name=array.path,
        shape=(array.rows, *row_shape),
        dtype=np.dtype("int64") if spec.dtype.kind in "mM" else spec.dtype,  # tensorstore has no times
        chunks=(spec.chunk_rows, *chunk_shape),
        shards=(shard_rows, *map(operator.mul, grid, chunk_shape)),
        compressors=compressors or None,
        dimension_names=[array.dimension, *row_axes],
        attributes=_attributes(array.attrs),
        zarr_format=3,
    )


def _canonical(document: bytes) -> bytes:
    """Rewrite a JSON document so that its bytes do not depend on the release of zarr."""
    return json.dumps(json.loads(document), sort_keys=True).encode()


def _attributes(attrs: dict[str, Any]) -> dict[str, Any]:
    """Return HDF5 attributes as Zarr attributes.

    They are nested under `hdf5`, because xarray acts on netCDF's names. Lone surrogates are replaced, because
    tensorstore rejects them.
    """
    text = json.dumps(attrs, ensure_ascii=False).encode("utf-8", "replace")
    return {"hdf5": json.loads(text)} if attrs else {}
