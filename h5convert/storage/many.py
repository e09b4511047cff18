"""Many small operations at once. In a bucket each waits for a reply, so they run side by side."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from h5convert import storage as storages
from h5convert.limits import LIMITS
from h5convert.storage.base import Stamp

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
R = TypeVar("R")


def map_requests(function: Callable[[T], R], items: Iterable[T], is_local: bool) -> list[R]:
    """The results, in order."""
    items = list(items)
    if is_local or len(items) < 2:
        return [function(item) for item in items]
    with thread_pool(LIMITS.requests_at_once) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def thread_pool(threads: int) -> Iterator["Executor"]:
    """After an error or Ctrl-C, it starts nothing more."""
    from concurrent.futures import ThreadPoolExecutor  # a run with nothing to do starts sooner without it

    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def stamps_of(locations: Iterable[str]) -> dict[str, Stamp | None]:
    locations = list(locations)
    is_local = not any(map(storages.is_url, locations))
    return dict(zip(locations, map_requests(storages.stamp, locations, is_local), strict=True))
