"""Many small operations at once. In a bucket each waits for a reply, so they run side by side."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from h5convert import storage as storages
from h5convert.storage.base import Stamp

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 16


def map_requests(function: Callable[[T], R], items: Iterable[T], is_local: bool) -> list[R]:
    """The results, in order."""
    items = list(items)
    if is_local or len(items) < 2:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def stamps_of(locations: Iterable[str]) -> dict[str, Stamp | None]:
    locations = list(locations)
    is_local = not any(map(storages.is_url, locations))
    return dict(zip(locations, map_requests(storages.stamp, locations, is_local), strict=True))
