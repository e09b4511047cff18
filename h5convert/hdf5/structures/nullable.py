"""AnnData's nullable columns: `values`, and a `mask` that is true where they mean nothing."""

import numpy as np

from h5convert.hdf5.file.datasets import Datasets
from h5convert.model.catalog import Node

MASK_BLOCK = 1 << 22  # rows


def warn_of_masked(datasets: Datasets, node: Node) -> None:
    """Both datasets are converted as they are, so say when some of these values are only placeholders."""
    if not node.path.endswith("/values"):
        return
    if not str(datasets.attribute_of_group(node.path, "encoding-type")).startswith("nullable-"):
        return
    mask = datasets.plain(node.path.removesuffix("values") + "mask")
    if not mask or not mask.shape:
        return
    rows, *others = map(range, mask.shape)
    masked = 0
    for start in range(0, len(rows), MASK_BLOCK):
        masked += int(np.count_nonzero(datasets.values(mask, (rows[start : start + MASK_BLOCK], *others))))
    if masked:
        datasets.tree.warn(
            node.path,
            f"{masked:,} of its values are missing, and hold a placeholder that looks like data. "
            f"Use it together with {mask.path}, which is true for those",
        )
