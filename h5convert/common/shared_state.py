"""Settings of the whole process that are changed for a while, by calls that may overlap in threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


def while_any_is_inside(
    change: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Of a context manager, make one that the first caller enters and the last one leaves."""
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
