"""Reports progress from inside a task, so that the bar moves while a large shard is being written."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from h5convert.events import Listener
from h5convert.limits import LIMITS

SendProgress = Callable[[int], None]


class _Tally(threading.local):
    """The progress that the task in this thread has made, and has not yet reported."""

    report: SendProgress | None = None
    amount = 0
    due = 0.0


_tally = _Tally()


def count(amount: int) -> None:
    """Add to the progress of the running task. This costs nothing where nobody listens, as on a cluster."""
    if _tally.report is None:
        return
    _tally.amount += amount
    if time.monotonic() >= _tally.due:
        amount, _tally.amount = _tally.amount, 0
        _tally.due = time.monotonic() + LIMITS.progress_report
        _tally.report(amount)


@contextlib.contextmanager
def reporting_to(report: SendProgress | None) -> Iterator[None]:
    """Send the progress that is counted inside this block to `report`."""
    _tally.report = report
    _tally.amount = 0
    _tally.due = time.monotonic() + LIMITS.progress_report
    try:
        yield
    finally:
        _tally.report = None


class Meter:
    """Adds up the progress of tasks with known sizes. A task never counts for more than its size."""

    def __init__(self, listener: Listener, sizes: list[int]) -> None:
        self._listener = listener
        self._left = list(sizes)

    def advance(self, task: int, amount: int) -> None:
        amount = min(amount, self._left[task])
        if amount:
            self._left[task] -= amount
            self._listener.advance(amount)

    def finish(self, task: int) -> None:
        amount, self._left[task] = self._left[task], 0
        self._listener.advance(amount)
