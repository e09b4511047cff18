"""AnnData (.h5ad): a matrix of cells by genes, with annotations along each axis.

Since 0.8 each element names its `encoding-type`. In 0.7 only groups do, and a categorical is a dataset of codes that
refers to its categories. Before that, `obs` and `var` were compound datasets.
"""

from collections.abc import Iterator

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import FieldOption, Reading, below_root, filled, widenable
from h5convert.model.labels import Genes, Labels

NAME = "AnnData"

_PER_CELL = ("X", "layers", "obs", "obsm", "raw/X", "raw.X")
_SAME_CATEGORIES = "Read and write them with a newer anndata, whose categories are unified; or --exclude that column."


def claims(root: Item) -> bool:
    if root.text("encoding-type") == "anndata":
        return True
    obs = root.get("obs")
    var = root.get("var")
    if not obs or not var:
        return False
    if obs.is_group:
        return obs.text("encoding-type") == "dataframe"
    return root.holds("X") and all({"index", "_index"} & set(each.dtype.names or ()) for each in (obs, var))


def read(root: Item) -> Reading | None:
    """`root` may also be a modality of MuData."""
    here = root.path.rstrip("/")
    fields: list[FieldOption] = []
    side_arrays = filled(member for member in root.members() if member.name not in (*_PER_CELL, "raw"))
    if raw := root.get("raw"):
        side_arrays += filled(member for member in raw.members() if member.name != "X")
    unusual = []
    for element in _elements(filter(None, map(root.get, _PER_CELL))):
        path = below_root(element)
        encoding = element.text("encoding-type")
        if element.name == "__categories":
            side_arrays.append(element.path)
        elif not element.is_group:
            fields.append(FieldOption(path, dtype="" if element.has("categories") else widenable(element)))
        elif _is_sparse(element):
            values = element.get("data")
            fields.append(FieldOption(path, dtype=widenable(values) if values else ""))
        elif encoding == "categorical":
            fields.append(FieldOption(f"{path}/codes"))
            side_arrays.append(f"{element.path}/categories")
        elif encoding.startswith("nullable-"):
            fields += [FieldOption(f"{path}/mask"), FieldOption(f"{path}/values")]
        else:
            unusual.append(f"{path} ({encoding})")
            side_arrays.append(element.path)
    if not fields:
        return None
    genes = dict(_genes(root, here))
    return Reading(
        "a cell",
        tuple(fields),
        main=f"{here}/X"[1:] if root.holds("X") else "",
        side_arrays=tuple(side_arrays),
        labels=(*(each.labels(what) for what, each in genes.items()), *_labels(root, here)),
        genes=tuple(genes.values()),
        warnings=(f"kept as side arrays, and in no sample: {some(unusual)}",) if unusual else (),
    )


def _elements(items: Iterator[Item], depth: int = 0) -> Iterator[Item]:
    """The arrays, matrices and columns at or below these items. A data frame in `obsm` is the deepest container."""
    for item in items:
        encoding = item.text("encoding-type")
        is_container = item.is_group and encoding in ("", "dict", "dataframe") and not _is_sparse(item)
        if is_container and item.name != "__categories" and depth < 3:
            yield from _elements(iter(item.members()), depth + 1)
        elif encoding != "null":
            yield item


def _is_sparse(group: Item) -> bool:
    return group.text("encoding-type") in ("csr_matrix", "csc_matrix") or group.has("h5sparse_format")


def _genes(root: Item, here: str) -> Iterator[tuple[str, Genes]]:
    def below(*names: str) -> list[str]:
        return [f"{here}/{name}" for name in names]

    if var := root.get("var"):
        yield (
            f"genes of {root.name}" if here else "genes",
            Genes.of(below("X", "layers"), 1, below("var", "varm"), _index(var)),
        )
    if var := root.get("raw/var") or root.get("raw.var"):
        annotations = below("raw/var", "raw/varm", "raw.var")
        yield f"genes of {here}/raw".replace(" /", " "), Genes.of(below("raw/X", "raw.X"), 1, annotations, _index(var))


def _labels(root: Item, here: str) -> Iterator[Labels]:
    if (ids := root.get("var/gene_ids")) and not ids.is_group:
        yield Labels.of("values of gene_ids", (f"{here}/X", f"{here}/layers"), ids.values())
    yield Labels.of_settings("notes of scanpy on X", [f"{here}/X"], ["uns/log1p"] if root.holds("uns/log1p") else [])
    obs = root.get("obs")
    for codes in obs.members() if obs else ():  # one numbering of them all need not keep their order
        if codes.is_group and codes.number("ordered") and (categories := codes.get("categories")):
            yield Labels.of_settings(f"ordered categories of {codes.name}", [codes.path], _values(categories))
    for column in (obs.dtype.names or ()) if obs else ():
        if categories := root.get(f"uns/{column}_categories"):
            yield Labels.of(f"categories of {column}", [f"/obs/{column}"], categories.values(), _SAME_CATEGORIES)


def _index(frame: Item) -> Array:
    """The names of a data frame's rows."""
    if frame.dtype.names:
        return frame.values(frame.dtype.names[0])
    index = frame.get(frame.text("_index") or "_index")
    if not index:
        return np.empty(0)
    codes = index.get("codes")
    categories = index.get("categories")
    if codes and categories:
        names = dict(enumerate(categories.values()))
        return np.array([names.get(code, "") for code in codes.values().tolist()], object)
    return _values(index)


def _values(column: Item) -> Array:
    """Of a plain or a nullable column."""
    return (column.get("values") or column).values()
