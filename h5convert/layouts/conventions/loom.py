"""Loom: a dense `matrix` of genes by cells, with `layers` like it, and attributes of its rows and of its columns."""

from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import FieldOption, Reading, below_root, filled, widenable
from h5convert.model.labels import Genes

NAME = "Loom"

# Loom prescribes no name for the genes. These are the usual ones, the most exact first.
_GENE_NAMES = ("Accession", "ensembl_id", "ensembl_ids", "gene_ids", "Gene", "var_names", "gene_names", "gene")


def claims(root: Item) -> bool:
    matrix = root.get("matrix")
    return bool(matrix and len(matrix.shape) == 2 and root.holds("col_attrs"))


def read(root: Item) -> Reading:
    fields = []
    side_arrays = []
    for member in root.members():
        if member.name == "col_attrs":
            fields += [FieldOption.along(below_root(each), 0, widenable(each)) for each in member.members()]
        elif member.name in ("layers", "matrix"):
            matrices = member.members() if member.is_group else [member]
            fields += [FieldOption.along(below_root(each), 1, widenable(each)) for each in matrices]
        else:
            side_arrays += filled([member])
    names = _genes(root)
    genes = (Genes.of(("/matrix", "/layers"), 0, ["/row_attrs"], names.values()),) if names else ()
    return Reading(
        "a cell",
        tuple(fields),
        main="matrix",
        side_arrays=tuple(side_arrays),
        labels=tuple(each.labels() for each in genes),
        genes=genes,
    )


def _genes(root: Item) -> Item | None:
    attributes = root.get("row_attrs")
    if not attributes:
        return None
    named = filter(None, map(attributes.get, _GENE_NAMES))
    texts = (each for each in attributes.members() if each.dtype.kind in "SO")
    return next(named, None) or next(texts, None)
