"""The progress of one step, on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable
from typing import Any

from h5convert.common.words import format_size
from h5convert.limits import LIMITS

BAR_AFTER = 0.3  # seconds; a quicker step shows nothing, and does not load tqdm


class Progress:
    def __init__(self, step: str, total: int, unit: str, print_line: Callable[[str], None]) -> None:
        """`unit` is "B" or a noun."""
        self._step = step
        self._total = total
        self._unit = unit
        self._print_line = print_line
        self._done = 0
        self._on_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (BAR_AFTER if self._on_terminal else LIMITS.progress_line)
        self._bar: Any = None

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
            return
        if time.monotonic() < self._due or self._done >= self._total:
            return
        if self._on_terminal:
            self._bar = self._new_bar()
        else:
            self._due = time.monotonic() + LIMITS.progress_line
            self._print_line(self._line())

    def hide(self) -> None:
        """Make way for a message. The bar comes back with the next advance."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _new_bar(self) -> Any:
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # or it starts a thread, and workers are forked
        return tqdm(
            desc=self._step,
            total=self._total,
            initial=self._done,
            unit=self._unit,
            unit_scale=self._unit == "B",
            unit_divisor=1024,
            leave=False,
        )

    def _line(self) -> str:
        total = format_size(self._total) if self._unit == "B" else f"{self._total:,} {self._unit}s"
        return f"{self._step}: {self._done / self._total:.0%} of {total}"
