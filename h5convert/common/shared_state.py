"""Changes to settings of the whole process, made for a while by calls that may overlap in threads."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

_NEEDLESS_WARNINGS = (
    "Consolidated metadata",  # zarr's. The specification allows it
    ".*multi-threaded.*fork",  # Python's. h5py guards its lock across a fork
    "Unable to decode time axis|Ambiguous reference date|this date/calendar/year zero",  # xarray's and cftime's
)


def while_any_is_inside(
    change: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Wrap a context manager so that overlapping callers share it: the first enters it, and the last leaves it."""
    lock = threading.Lock()
    entered = contextlib.ExitStack()
    callers = 0

    @contextlib.contextmanager
    def shared() -> Iterator[None]:
        nonlocal callers
        with lock:
            if not callers:
                entered.enter_context(change())
            callers += 1
        try:
            yield
        finally:
            with lock:
                callers -= 1
                if not callers:
                    entered.close()

    shared.__doc__ = change.__doc__
    return shared


@while_any_is_inside
@contextlib.contextmanager
def without_needless_warnings() -> Iterator[None]:
    """Silence the warnings of libraries that do not concern our users.

    This is the only `catch_warnings` of a conversion, because two that overlap in threads leave their filters behind.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(_NEEDLESS_WARNINGS))
        yield
