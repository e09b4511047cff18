"""AnnData (.h5ad): a matrix of cells by genes, with annotations along each axis. MuData has several.

Since 0.8 each element names its `encoding-type`. In 0.7 only groups do, and a categorical is a dataset of codes that
refers to its categories. Before that, `obs` and `var` were compound datasets.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import some
from h5convert.hdf5.conventions.sparse import COMPRESSED_AXIS
from h5convert.hdf5.file.declared import Item
from h5convert.hdf5.file.encodings import INDEX
from h5convert.layouts.conventions.base import FieldOption, FileLayout, non_empty_paths
from h5convert.layouts.conventions.counts import whole_or_not
from h5convert.model.labels import Genes, Labels

_PER_CELL = ("X", "layers", "obs", "obsm", "raw/X", "raw.X")
_SAME_CATEGORIES = "Read and write them with a newer anndata, whose categories are unified; or --exclude that column"


def read(root: Item) -> FileLayout | None:
    obs, var = root.get("obs"), root.get("var")
    if root.text("encoding-type") == "anndata" or (obs and var and obs.text("encoding-type") == "dataframe"):
        return _cells(root)
    are_compounds = all(each and {"index", "_index"} & set(each.dtype.names or ()) for each in (obs, var))
    return _cells(root) if are_compounds and root.holds("X") else None


def read_mudata(root: Item) -> FileLayout | None:
    """Return the layout of MuData, which holds an AnnData for each modality.

    The scan brings their cells into one order.
    """
    group = root.get("mod") if root.text("encoding-type") == "MuData" else None
    modalities = group.members() if group else []
    own = [layout for layout in map(_cells, modalities) if layout]
    if not own:
        return None
    if root.number("axis") == 1 or not root.holds("obsmap"):
        refusal = "it does not say that its modalities have the same cells"
        return replace(own[0], alternatives=tuple(own[1:]), refusal=refusal)
    parts = [*own, *filter(None, [_cells(root)])]
    presence = {f"obsm/{each.name}" for each in modalities}  # true for every cell that is a sample
    return replace(
        own[0],
        fields=tuple(field for part in parts for field in part.fields if field.path not in presence),
        side_arrays=tuple(path for part in parts for path in part.side_arrays if path != "/mod"),
        labels=tuple(labels for part in parts for labels in part.labels or ()),
        genes=tuple(genes for part in own for genes in part.genes),
        warnings=tuple(warning for part in parts for warning in part.warnings),
    )


def _cells(root: Item) -> FileLayout | None:
    here = root.path.rstrip("/")
    fields: list[FieldOption] = []
    side_arrays = list(non_empty_paths(member for member in root.members() if member.name not in (*_PER_CELL, "raw")))
    if raw := root.get("raw"):
        side_arrays += non_empty_paths(member for member in raw.members() if member.name != "X")
    unusual = []
    for element in _elements(filter(None, map(root.get, _PER_CELL))):
        path, encoding = element.path[1:], element.text("encoding-type")
        if element.name == "__categories":
            side_arrays.append(element.path)
        elif not element.is_group or _is_sparse(element):
            fields.append(FieldOption(path) if element.has("categories") else FieldOption.of(element))
        elif encoding == "categorical":
            fields.append(FieldOption(f"{path}/codes"))
            side_arrays.append(f"{element.path}/categories")
        elif encoding.startswith("nullable-"):
            fields.append(FieldOption(path))
        else:
            unusual.append(f"{path} ({encoding})")
            side_arrays.append(element.path)
    if not fields:
        return None
    genes = tuple(_genes(root, here))
    return FileLayout(
        "a cell",
        tuple(fields),
        main=f"{here}/X"[1:] if root.holds("X") else "",
        side_arrays=tuple(side_arrays),
        labels=(*map(Genes.labels, genes), *_labels(root, here)),
        genes=genes,
        warnings=(f"kept as side arrays, and in no sample: {some(unusual)}",) if unusual else (),
    )


def _elements(items: Iterator[Item], depth: int = 0) -> Iterator[Item]:
    """Yield the arrays, matrices and columns at or below these items.

    A data frame in `obsm` is the deepest container.
    """
    for item in items:
        encoding = item.text("encoding-type")
        is_container = item.is_group and encoding in ("", "dict", "dataframe") and not _is_sparse(item)
        if is_container and item.name != "__categories" and depth < 3:
            yield from _elements(iter(item.members()), depth + 1)
        elif encoding != "null":
            yield item


def _is_sparse(group: Item) -> bool:
    return (group.text("encoding-type") or group.text("h5sparse_format")) in COMPRESSED_AXIS


def _genes(root: Item, here: str) -> Iterator[Genes]:
    if var := root.get("var"):
        what = f"genes of {root.name}" if here else "genes"
        yield Genes.of([f"{here}/X", f"{here}/layers"], 1, [f"{here}/var", f"{here}/varm"], _index(var), what)
    if var := root.get("raw/var") or root.get("raw.var"):
        raw = f"{here}/raw"
        annotations = [f"{raw}/var", f"{raw}/varm", f"{raw}.var"]
        yield Genes.of([f"{raw}/X", f"{raw}.X"], 1, annotations, _index(var), f"genes of {raw[1:]}")


def _labels(root: Item, here: str) -> Iterator[Labels]:
    if (ids := root.get("var/gene_ids")) and not ids.is_group:
        yield Labels.of("values of gene_ids", (f"{here}/X", f"{here}/layers"), ids.values())
    yield Labels.of_settings("notes of scanpy on X", [f"{here}/X"], ["uns/log1p"] if root.holds("uns/log1p") else [])
    yield from filter(None, map(whole_or_not, filter(None, map(root.get, ("X", "raw/X")))))
    obs = root.get("obs")
    for codes in obs.members() if obs else ():  # one numbering of them all need not keep their order
        if codes.is_group and codes.number("ordered") and (categories := codes.get("categories")):
            yield Labels.of_settings(f"ordered categories of {codes.name}", [codes.path], _values(categories))
    for column in (obs.dtype.names or ()) if obs else ():
        if categories := root.get(f"uns/{column}_categories"):
            yield Labels.of(f"categories of {column}", [f"/obs/{column}"], categories.values(), _SAME_CATEGORIES)


def _index(frame: Item) -> Array:
    """Return the names of a data frame's rows."""
    if frame.dtype.names:
        return frame.values(frame.dtype.names[0])
    position = frame.number("df:index")
    index = frame.get(frame.text("_index") or INDEX) if position is None else frame.member_number(int(position))
    if not index:
        return np.empty(0)
    if categories := index.get("categories") or frame.get(f"__categories/{index.name}"):
        names = dict(enumerate(categories.values()))
        return np.array([names.get(code, "") for code in (index.get("codes") or index).values().tolist()], object)
    return _values(index)


def _values(column: Item) -> Array:
    """Return the values of a plain or a nullable column."""
    return (column.get("values") or column).values()
