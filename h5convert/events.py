"""How the work reports on itself. Only the command line prints."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from h5convert.errors import H5ConvertWarning

_MOST_WARNINGS = 20  # told one by one; the report has them all


@dataclass
class Report:
    """The result of `convert()`. `convert --json` prints the same names."""

    out: str
    format: str = "npy"
    samples: int = 0
    segments: int = 0
    sources: int = 0
    ignored_files: int = 0
    fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    bytes: int = 0  # before compression
    shards: int = 0
    shards_written: int = 0
    shards_reused: int = 0
    shards_to_write: int = 0  # of a dry run
    up_to_date: bool = False  # before this run
    reasons: list[str] = field(default_factory=list)  # why not
    skipped: list[dict[str, str]] = field(default_factory=list)  # each: file, path, reason
    warnings: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)  # with `link`, the fields that stay in the sources
    copied: dict[str, str] = field(default_factory=dict)  # and for each other field, why it does not
    filtered: int = 0  # the segments that `where` has left out
    splits: dict[str, int] = field(default_factory=dict)  # the samples in each, if the sources' names give several

    def skipped_as_warnings(self) -> list[str]:
        return [f"skipped {': '.join(filter(None, item.values()))}" for item in self.skipped]


class Listener:
    """Ignores progress, and turns warnings into Python's."""

    def begin(self, step: str, total: int, unit: str) -> None:
        """A step starts. Its unit is "B" or a noun."""

    def advance(self, amount: int) -> None:
        """That much of the current step is done."""

    def planned(self, report: Report) -> None:
        """The roles are decided, and nothing is written yet."""

    def note(self, message: str) -> None:
        """What is being done, or why."""

    def warn(self, message: str) -> None:
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda name: name.startswith("h5convert."), frames))
        warnings.warn(message, H5ConvertWarning, stacklevel=ours + 1)


class Silent(Listener):
    def warn(self, message: str) -> None:
        pass


def warn_of_all(listener: Listener, messages: Sequence[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        listener.warn(message)
    if len(messages) > _MOST_WARNINGS:
        listener.warn(f"... and {len(messages) - _MOST_WARNINGS:,} more like these; --json lists them all")
