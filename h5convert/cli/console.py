"""Prints results, messages and progress.

All text passes through here, so that names from a file cannot control a terminal.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from h5convert.cli import render
from h5convert.common.words import format_size, printable
from h5convert.errors import Failed, H5ConvertError
from h5convert.events import Listener, Report
from h5convert.limits import LIMITS
from h5convert.storage.machine import discard_output

# As a shell reports them: 128 and the signal's number.
_INTERRUPTED = 130
_TERMINATED = 143


class Terminated(KeyboardInterrupt):
    """SIGTERM, handled like Ctrl-C."""


class Console(Listener):
    """The listener of a command. Results go to stdout, and progress, warnings and errors to stderr."""

    def __init__(self, as_json: bool, quiet: bool) -> None:
        self._as_json = as_json
        self._quiet = quiet
        self._stdout = sys.stdout
        self._progress: Progress | None = None

    def begin(self, step: str, total: int, unit: str) -> None:
        self._hide_progress()
        if not self._quiet:
            self._progress = Progress(step, total, unit, self.note)

    def advance(self, amount: int) -> None:
        if self._progress:
            self._progress.advance(amount)

    def planned(self, report: Report) -> None:
        if not self._quiet:
            self._print(render.roles(vars(report)), sys.stderr if self._as_json else sys.stdout)

    def note(self, message: str) -> None:
        if not self._quiet:
            self._print([message], sys.stderr)

    def warn(self, message: str) -> None:
        said, gap, command = message.rpartition("\n  h5convert ")  # a command to run stands on a line of its own
        self._print([f"warning: {said}", gap[1:] + command] if gap else [f"warning: {message}"], sys.stderr)

    def error(self, message: str) -> None:
        self._print(f"error: {message}".split("\n"), sys.stderr)

    def result(self, data: dict[str, Any], lines: Iterable[str]) -> None:
        """Print `data` as JSON if `--json` was given, and otherwise `lines`."""
        self._hide_progress()
        if self._as_json:
            _print_json(data, self._stdout)
        elif not self._quiet:
            self._print(lines, sys.stdout)

    def _hide_progress(self) -> None:
        if self._progress:
            self._progress.hide()

    def _print(self, lines: Iterable[str], stream: TextIO) -> None:
        self._hide_progress()
        text = "".join(printable(line) + "\n" for line in lines)
        encoding = stream.encoding or "utf-8"
        _write(text.encode(encoding, "backslashreplace").decode(encoding), stream)


@contextlib.contextmanager
def console(as_json: bool, quiet: bool, debug: bool) -> Iterator[Console]:
    """Provide the console of one command. Any error inside becomes a message and an exit code."""
    terminal = Console(as_json, quiet)
    try:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):  # a transform may print
            yield terminal
    except (Exception, KeyboardInterrupt) as error:
        if debug and isinstance(error, Exception):
            import traceback

            traceback.print_exc()
        message = _message_of(error)
        terminal.error(message)
        if as_json:
            print_json_error(message, exit_code_of(error))
        sys.exit(exit_code_of(error))


def exit_code_of(error: BaseException) -> int:
    if isinstance(error, Terminated):
        return _TERMINATED
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    return error.exit_code if isinstance(error, H5ConvertError) else Failed.exit_code


def _message_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. Run the command again to resume."
    if isinstance(error, H5ConvertError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}. Run with --debug to see where."


def print_json_error(message: str, exit_code: int) -> None:
    _print_json({"error": message, "exit_code": exit_code}, sys.stdout)


def _print_json(data: dict[str, Any], stream: TextIO) -> None:
    _write(json.dumps(data, allow_nan=False) + "\n", stream)


def _write(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:  # nobody reads it any more; the work and the exit code still count
        discard_output(stream)


class Progress:
    """The progress of one step, on stderr: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, step: str, total: int, unit: str, print_line: Callable[[str], None]) -> None:
        """`unit` is "B" or a noun."""
        self._step = step
        self._total = total
        self._unit = unit
        self._print_line = print_line
        self._done = 0
        self._on_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (LIMITS.progress_bar if self._on_terminal else LIMITS.progress_line)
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
