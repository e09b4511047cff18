"""Tells a dataset that streams which samples come next, so that they download while earlier ones are used."""

import warnings
from typing import Any, NamedTuple

from h5convert.common.words import format_size
from h5convert.errors import H5ConvertWarning

MOST_BYTES_AHEAD = 512 << 20
MOST_SAMPLES_AHEAD = 1 << 20
MOST_SAMPLES_AT_ONCE = 4096
_CACHE_PER_BYTE_AHEAD = 4  # the rest of the cache is for the runs in use, and for what a sample shares a run with
_CALLS_PER_DISTANCE = 4  # so that the lead never shrinks by more than a quarter


class Lookahead(NamedTuple):
    """How one rank prefetches."""

    dataset: Any
    distance: int  # in samples

    @property
    def stride(self) -> int:
        """The samples that are announced in one call."""
        return max(1, min(MOST_SAMPLES_AT_ONCE, self.distance // _CALLS_PER_DISTANCE))


def lookahead_for(dataset: Any, world_size: int) -> Lookahead | None:
    """None unless the dataset reads through a cache. All ranks may be sharing that cache."""
    sizes = [store.cache_size for store in _streaming_stores(dataset)]
    if not sizes:
        return None
    room = min(MOST_BYTES_AHEAD, min(sizes) // (_CACHE_PER_BYTE_AHEAD * world_size))
    samples = room // max(1, dataset.sample_bytes())
    return Lookahead(dataset, max(1, min(MOST_SAMPLES_AHEAD, samples)))


def warn_if_cache_is_outgrown(dataset: Any) -> None:
    """For an order that reads at random."""
    stores = _streaming_stores(dataset)
    if not stores:
        return
    cache_size = min(store.cache_size for store in stores)
    names = getattr(dataset, "fields", None)
    columns = [
        column for store in stores for name, column in store.manifest.fields.items() if names is None or name in names
    ]
    data_size = sum(record["bytes"] for column in columns for _, record in column.files())
    if data_size > cache_size:
        warnings.warn(
            f"the data ({format_size(data_size)}) outgrows the cache ({format_size(cache_size)}), so this order "
            'downloads it many times over in each epoch. Use shuffle="stream", or a larger cache_size.',
            H5ConvertWarning,
            stacklevel=4,
        )


def _streaming_stores(dataset: Any) -> list[Any]:
    if not getattr(dataset, "streams", False):
        return []
    return [store for store in getattr(dataset, "stores", None) or [dataset.store] if store.streams]
