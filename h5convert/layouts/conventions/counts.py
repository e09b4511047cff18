"""Matrices of genes by cells: those of 10x Genomics, and Loom."""

import math
from dataclasses import replace

import numpy as np

from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import GLANCE, FieldOption, FileLayout, non_empty_paths
from h5convert.model.labels import Genes, Labels

_PARTS = ("barcodes", "data", "indices", "indptr", "shape")
_GLANCED_VALUES = 4096
# Loom prescribes no name for the genes. These are the usual ones, the most exact first.
_GENE_NAMES = ("Accession", "ensembl_id", "ensembl_ids", "gene_ids", "Gene", "var_names", "gene_names", "gene")


def whole_or_not(matrix: Item) -> Labels | None:
    """Return a label that tells counts from their logarithms, by the first values of a matrix.

    It is None if all are zero.
    """
    stored = matrix.get("data") or matrix
    if stored.dtype.kind not in "iuf" or not stored.shape or not all(stored.shape):
        return None
    values = stored.first_values(max(1, _GLANCED_VALUES // math.prod(stored.shape[1:])))
    values = values[np.isfinite(values) & (values != 0)]
    kind = "whole numbers, as counts are" if (values % 1 == 0).all() else "fractions, as logarithms are"
    return Labels.of_settings(f"values of {matrix.path[1:]}", [matrix.path], [kind]) if len(values) else None


def read_10x(root: Item) -> FileLayout | None:
    """Return the layout of Cell Ranger's files, where a group holds a sparse matrix with one column for each barcode.

    Since version 3 the group is named `matrix`, and has `features`. In version 2 each genome has one, with `genes`.
    """
    # Also one that lacks a single part, so that the refusal can name that.
    groups = (each for each in root.members(GLANCE) if each.holds("shape") or each.holds("features"))
    matrices = [each for each in groups if each.holds("barcodes") and sum(map(each.holds, _PARTS)) >= len(_PARTS) - 1]
    layouts = [_genome(root, matrix) for matrix in matrices]
    if len(layouts) < 2:
        return next(iter(layouts), None)
    refusal = f"it has a matrix for each genome ({some([matrix.name for matrix in matrices])})"
    return replace(layouts[0], alternatives=tuple(layouts[1:]), refusal=refusal)


def _genome(root: Item, matrix: Item) -> FileLayout:
    path = matrix.name
    if lacking := [part for part in _PARTS if not matrix.holds(part)]:
        return FileLayout("a cell", refusal=f"the sparse matrix {matrix.path} is damaged: it lacks {lacking[0]}")
    counts = FieldOption.of(matrix)._replace(name="" if path == "matrix" else "matrix")
    names = matrix.get("features/id") or matrix.get("genes")
    per_gene = [f"{matrix.path}/{name}" for name in ("features", "genes", "gene_names")]
    genes = (Genes.of([matrix.path], 1, per_gene, names.values()),) if names else ()
    annotations = [member for member in matrix.members() if member.name not in _PARTS]
    annotations += [member for member in root.members() if not member.holds(*_PARTS)]
    fields = (FieldOption(f"{path}/barcodes", name="barcodes"), counts)
    sample, labels = "a cell" if path == "matrix" else f"a cell of {path}", tuple(map(Genes.labels, genes))
    return FileLayout(sample, fields, path, non_empty_paths(annotations), labels=labels, genes=genes)


def read_loom(root: Item) -> FileLayout | None:
    """Return the layout of Loom: a dense `matrix` of genes by cells, `layers` like it, and attributes of its rows and
    columns.
    """
    matrix = root.get("matrix")
    if not (matrix and len(matrix.shape) == 2 and root.holds("col_attrs")):
        return None
    cell_axes = {"col_attrs": 0, "layers": 1, "matrix": 1}
    fields: list[FieldOption] = []
    for member in filter(None, map(root.get, cell_axes)):
        arrays = member.members() if member.is_group else [member]
        fields += [FieldOption.of(each, cell_axes[member.name]) for each in arrays]
    side_arrays = non_empty_paths(member for member in root.members() if member.name not in cell_axes)
    per_gene = group.members() if (group := root.get("row_attrs")) else []
    named = [each for name in _GENE_NAMES for each in per_gene if each.name == name]
    texts = (each for each in per_gene if each.dtype.kind in "SO")
    names = named or sorted(texts, key=lambda each: -len(set(each.values())))  # a chromosome tells few genes apart
    genes = (Genes.of(("/matrix", "/layers"), 0, ["/row_attrs"], names[0].values()),) if names else ()
    labels = (*map(Genes.labels, genes), *filter(None, [whole_or_not(matrix)]))
    return FileLayout("a cell", tuple(fields), "matrix", side_arrays, labels=labels, genes=genes)
