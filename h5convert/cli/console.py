"""Everything that reaches the terminal passes through here, and is made printable."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from h5convert.cli import render
from h5convert.common.words import format_size, printable
from h5convert.errors import Failed, H5ConvertError
from h5convert.events import Listener, Report

_BAR_AFTER = 0.3  # seconds
_LINE_EVERY = 10.0


class Terminated(KeyboardInterrupt):
    """SIGTERM, handled like Ctrl-C."""


class Console(Listener):
    """Results go to stdout. Progress, warnings and errors go to stderr."""

    def __init__(self, as_json: bool, quiet: bool) -> None:
        self.as_json, self.quiet = as_json, quiet
        self._step, self._total, self._unit, self._done, self._due = "", 0, "", 0, 0.0
        self._bar: Any = None

    def begin(self, step: str, total: int, unit: str) -> None:
        self._close_bar()
        self._step, self._total, self._unit, self._done = step, total, unit, 0
        self._due = time.monotonic() + (_BAR_AFTER if sys.stderr.isatty() else _LINE_EVERY)

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._bar:
            self._bar.update(amount)
        elif self.quiet or time.monotonic() < self._due or self._done >= self._total:
            pass
        elif sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            sizes: dict[str, Any] = {"unit_scale": True, "unit_divisor": 1024} if self._unit == "B" else {}
            self._bar = tqdm(
                desc=self._step, total=self._total, initial=self._done, unit=self._unit, leave=False, **sizes
            )
        else:
            self._due = time.monotonic() + _LINE_EVERY
            total = format_size(self._total) if self._unit == "B" else f"{self._total:,} {self._unit}s"
            self.note(f"{self._step}: {self._done / self._total:.0%} of {total}")

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None

    def _print(self, lines: Iterable[str], stream: TextIO) -> None:
        self._close_bar()
        text = "".join(printable(line) + "\n" for line in lines)
        encoding = stream.encoding or "utf-8"
        _write(text.encode(encoding, "backslashreplace").decode(encoding), stream)

    def planned(self, report: Report) -> None:
        if not self.quiet:
            self._print(render.roles(vars(report)), sys.stderr if self.as_json else sys.stdout)

    def note(self, message: str) -> None:
        if not self.quiet:
            self._print([message], sys.stderr)

    def warn(self, message: str) -> None:
        self._print([f"warning: {message}"], sys.stderr)

    def error(self, message: str) -> None:
        self._print(f"error: {message}".split("\n"), sys.stderr)

    def result(self, data: dict[str, Any], lines: Iterable[str]) -> None:
        self._close_bar()
        if self.as_json:
            _write(json.dumps(data, allow_nan=False) + "\n", sys.stdout)
        elif not self.quiet:
            self._print(lines, sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:  # nobody reads it any more; the work and the exit code still count
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def console(as_json: bool, quiet: bool, debug: bool) -> Iterator[Console]:
    """A console for one command. Whatever goes wrong becomes a message and an exit code."""
    own = Console(as_json, quiet)
    try:
        yield own
        return
    except KeyboardInterrupt as interrupt:
        message, code = (
            "interrupted. Run the command again to resume.",
            143 if isinstance(interrupt, Terminated) else 130,
        )
    except Exception as error:
        if debug:
            import traceback

            traceback.print_exc()
        message, code = str(error), error.exit_code if isinstance(error, H5ConvertError) else Failed.exit_code
        if not isinstance(error, H5ConvertError):
            message = f"unexpected {type(error).__name__}: {error}. Run with --debug to see where."
    own.error(message)
    own.result({"error": message, "exit_code": code}, [])
    sys.exit(code)
