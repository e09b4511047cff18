"""Summarizes a manifest for the reports of `convert`, `info` and `inspect`."""

from typing import Any

from h5convert.format.encoding import type_name
from h5convert.format.manifest import Column, Manifest, SideArray


def summarize(manifest: Manifest) -> dict[str, Any]:
    linked = [name for name, column in manifest.fields.items() if column.link]
    return {
        **({"linked": linked, "copied": manifest.links.copied} if manifest.links else {}),
        **({"filtered": manifest.filtered} if manifest.filtered else {}),
        **({"splits": manifest.splits} if manifest.splits else {}),
        "format": manifest.format,
        "samples": manifest.samples,
        "segments": manifest.segments,
        "sources": manifest.sources,
        "fields": {name: _field(column) for name, column in manifest.fields.items()},
        "arrays": {name: _array(array) for name, array in manifest.arrays.items()},
        "skipped": manifest.skipped,
    }


def _field(column: Column) -> dict[str, Any]:
    encoding = column.encoding
    dtype = type_name(encoding.element, encoding.dtype)
    field: dict[str, Any] = {"dtype": dtype, "shape": list(encoding.shape), "per": column.per, **column.kind.summary()}
    if column.worst_psnr is not None:
        field["worst_psnr"] = column.worst_psnr
    return field


def _array(array: SideArray) -> dict[str, Any]:
    first = _field(array.columns[0])
    shape = [None, *first["shape"]] if array.shape is None else array.shape
    return {"dtype": first["dtype"], "shape": shape, "per": "root" if array.spans else "output"}
