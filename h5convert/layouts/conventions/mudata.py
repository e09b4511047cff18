"""MuData (.h5mu): an AnnData for each modality, under `mod`. The scan brings their cells into one order."""

from dataclasses import replace

from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions import anndata
from h5convert.layouts.conventions.base import Reading

NAME = "MuData"


def claims(root: Item) -> bool:
    return root.text("encoding-type") == "MuData" and root.holds("mod")


def read(root: Item) -> Reading | None:
    group = root.get("mod")
    modalities = group.members() if group else []
    own = [reading for reading in map(anndata.read, modalities) if reading]
    if not own:
        return None
    if root.number("axis") == 1 or not root.holds("obsmap"):
        refusal = "it does not say that its modalities have the same cells"
        return replace(own[0], alternatives=tuple(own[1:]), refusal=refusal)
    parts = [*own, *filter(None, [anndata.read(root)])]
    presence = {f"obsm/{each.name}" for each in modalities}  # true for every cell that is a sample
    return Reading(
        "a cell",
        tuple(field for part in parts for field in part.fields if field.path not in presence),
        main=own[0].main,
        side_arrays=tuple(path for part in parts for path in part.side_arrays if path != "/mod"),
        labels=tuple(labels for part in parts for labels in part.labels or ()),
        genes=tuple(genes for part in own for genes in part.genes),
        warnings=tuple(warning for part in parts for warning in part.warnings),
    )
