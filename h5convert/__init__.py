"""Stream HDF5 datasets into npy or Zarr shards, and load them fast for PyTorch, JAX and the rest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from h5convert.errors import H5ConvertError, H5ConvertWarning
from h5convert.events import Listener, Report

if TYPE_CHECKING:
    from h5convert.commands.convert import convert
    from h5convert.commands.open_hdf5 import open_hdf5
    from h5convert.reader.datasets.concat import Concat
    from h5convert.reader.datasets.patches import Patches
    from h5convert.reader.datasets.shards import ShardDataset
    from h5convert.reader.datasets.windows import Windows
    from h5convert.reader.loader import ShardLoader
    from h5convert.reader.orders.bucketed import Bucketed
    from h5convert.reader.orders.foreground import Foreground
    from h5convert.reader.orders.grouped import Grouped
    from h5convert.reader.orders.weighted import Balanced, Weighted
    from h5convert.reader.pad_collate import pad_collate
    from h5convert.reader.torch.sampler import ShardSampler

__version__ = "0.4.0"
__all__ = [
    "Balanced",
    "Bucketed",
    "Concat",
    "Foreground",
    "Grouped",
    "H5ConvertError",
    "H5ConvertWarning",
    "Listener",
    "Patches",
    "Report",
    "ShardDataset",
    "ShardLoader",
    "ShardSampler",
    "Weighted",
    "Windows",
    "convert",
    "open_hdf5",
    "pad_collate",
]

# Loaded on first use: converting needs no torch, and training needs no h5py.
_HOMES = {
    "Balanced": "reader.orders",
    "Bucketed": "reader.orders",
    "Concat": "reader.datasets.concat",
    "Foreground": "reader.orders",
    "Grouped": "reader.orders",
    "Patches": "reader.datasets.patches",
    "Weighted": "reader.orders",
    "ShardDataset": "reader.datasets.shards",
    "ShardLoader": "reader.loader",
    "ShardSampler": "reader.torch.sampler",
    "Windows": "reader.datasets.windows",
    "convert": "commands.convert",
    "open_hdf5": "commands.open_hdf5",
    "pad_collate": "reader.pad_collate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'h5convert' has no attribute {name!r}")
    if name == "ShardSampler" and not _has_torch():
        return import_module("h5convert.reader.sampler").PlainSampler
    return getattr(import_module(f"h5convert.{_HOMES[name]}"), name)


def _has_torch() -> bool:
    try:
        import_module("torch")
    except ImportError:
        return False
    return True


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
