"""MuData: each modality has its cells in an order of its own, and `obsmap` says where each of the file's is in it."""

import re
from dataclasses import replace

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.words import count, some
from h5convert.hdf5.file.datasets import Datasets
from h5convert.model.catalog import Mistake, Node
from h5convert.model.selector import Selector
from h5convert.model.structures import picked

_PER_CELL = re.compile(r"(?:/mod/(?P<modality>[^/]+))?/(X|layers|obs|obsm|raw/X)(/.*)?(?<!/categories)")


def is_mudata(attrs: str) -> bool:
    """By the JSON of a file's attributes."""
    return '"encoding-type":"MuData"' in attrs


def aligned(datasets: Datasets, nodes: dict[str, Node], selector: Selector) -> dict[str, Node]:
    """The same fields, each with a row for each of the file's cells. Those of one modality alone stay as they are."""
    owners = {name: match["modality"] for name, node in nodes.items() if (match := _PER_CELL.fullmatch(node.path))}
    if len(set(owners.values())) < 2:
        return nodes
    rows: dict[str | None, Indices] = {}
    for name, modality in owners.items():
        if modality is None or modality in rows:
            continue
        places = datasets.plain(f"/obsmap/{modality}")
        own = datasets.values(places).reshape(-1).astype(np.int64) - 1 if places else np.array([-2])
        is_as_long = all(len(own) == len(other) for other in rows.values())
        if not is_as_long or ((own < -1) | (own >= nodes[name].shape[0])).any():
            datasets.refuse(f"/mod/{modality}", "its obsmap is missing, or does not fit it. Write it again with mudata")
            return nodes
        rows[modality] = own

    is_complete = np.all([own >= 0 for own in rows.values()], axis=0)
    if not is_complete.all():
        lacking = some([str(modality) for modality, own in rows.items() if (own < 0).any()])
        cause = f"{lacking} lacks {count(int((~is_complete).sum()), 'cell')} of {len(is_complete):,}"
        if selector.skip_incomplete:
            datasets.tree.skip("/obs", f"incomplete: {cause}")
        else:
            message = f"{cause}. Leave those out with --skip-incomplete, or name one modality's fields with -f."
            datasets.tree.scan.mistakes.append(
                Mistake(datasets.tree.file, message, replace(selector, skip_incomplete=True))
            )
    rows[None] = np.arange(len(is_complete))
    return nodes | {name: picked([nodes[name]], 0, rows[owner][is_complete]) for name, owner in owners.items()}
