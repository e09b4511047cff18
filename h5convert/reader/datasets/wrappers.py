"""torch's Subset and ConcatDataset around our datasets."""

import contextlib
import sys
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.errors import InvalidArgument
from h5convert.reader.datasets.base import BatchDataset
from h5convert.reader.datasets.concat import Concat
from h5convert.reader.datasets.shards import ShardDataset


def is_torch(dataset: object, class_name: str) -> bool:
    """Whether it is exactly that class of torch.utils.data. A subclass may have its own idea of a sample."""
    module = sys.modules.get("torch.utils.data")
    return type(dataset) is getattr(module, class_name, None)


def as_ours(dataset: Any) -> BatchDataset | None:
    """A dataset of ours that has the same samples, and so can gather a batch in one pass. None if there is none."""
    if issubclass(type(dataset), BatchDataset):  # a proxy may pass for one in isinstance()
        ours: BatchDataset = dataset
        return ours
    if is_torch(dataset, "Subset") and type(dataset.dataset) is ShardDataset:
        return dataset.dataset.select(rows=dataset.indices)
    if is_torch(dataset, "ConcatDataset"):
        parts = [part for part in map(as_ours, dataset.datasets) if part is not None]
        if len(parts) == len(dataset.datasets):
            with contextlib.suppress(InvalidArgument):  # parts whose fields differ
                return Concat(parts, label=None)
    return None


def identity_of(dataset: Any) -> str:
    """Differs between datasets whose positions mean different data, as far as we can tell."""
    if isinstance(dataset, BatchDataset):
        return digest(dataset.identity())
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        indices = np.asarray(dataset.indices, np.int64)
        return digest(indices.tobytes() + identity_of(dataset.dataset).encode())
    parts = [identity_of(part) for part in getattr(dataset, "datasets", ())]
    return digest(" ".join([str(len(dataset)), *parts]))
