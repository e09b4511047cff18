"""Recognises torch's datasets without importing torch."""

import sys


def is_torch(dataset: object, class_name: str) -> bool:
    """Whether it is exactly that class of torch.utils.data. A subclass may have its own idea of a sample."""
    module = sys.modules.get("torch.utils.data")
    return type(dataset) is getattr(module, class_name, None)
