"""torch's Subset and ConcatDataset around our datasets, recognised without importing torch."""

import sys
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.reader.batches import BatchDataset


def is_torch(dataset: object, class_name: str) -> bool:
    """Whether it is exactly that class of torch.utils.data. A subclass may have its own idea of a sample."""
    module = sys.modules.get("torch.utils.data")
    return type(dataset) is getattr(module, class_name, None)


def identity_of(dataset: Any) -> str:
    """Differs between datasets whose positions mean different data, as far as we can tell."""
    if isinstance(dataset, BatchDataset):
        return digest(dataset.identity())
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        indices = np.asarray(dataset.indices, np.int64)
        return digest(indices.tobytes() + identity_of(dataset.dataset).encode())
    parts = [identity_of(part) for part in getattr(dataset, "datasets", ())]
    return digest(" ".join([str(len(dataset)), *parts]))
