"""Whether the reads of an array come from the page cache.

To announce a batch lets the disk work on all of it at once, but is wasted on data that is in the cache already.
"""

from collections.abc import Callable

_WARM_AFTER = 4  # batches in a row from the cache
_MISS_COST = 24  # to wait for one page costs about as much as to announce this many reads
WATCH_EVERY = 8  # batches, while warm. Watching takes two system calls, which a batch of small rows would feel


class Warmth:
    """Threads may share it: a lost update only moves the moment at which announcing starts or stops."""

    def __init__(self, slow_reads: Callable[[], int]) -> None:
        """`slow_reads` counts the pages that this thread has had to wait for."""
        self._slow_reads = slow_reads
        self.is_cold = True
        self._cold_batches = 1  # to come, unless one of them misses the cache
        self._batches = 0

    def before_batch(self) -> int | None:
        """What `after_batch` has to be given."""
        self._batches += 1
        if self.is_cold or self._batches % WATCH_EVERY == 0:
            return self._slow_reads()
        return None

    def after_batch(self, before: int | None, reads: int) -> None:
        """`reads` is the number of rows, runs or boxes in the batch."""
        if before is None:
            return
        pages_missed = self._slow_reads() - before
        if pages_missed * _MISS_COST > reads:
            self._cold_batches = _WARM_AFTER
        else:
            self._cold_batches = max(self._cold_batches - 1, 0)
        self.is_cold = self._cold_batches > 0
