"""How a conversion reports its progress and its result. Only the command line prints."""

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
    """The result of `convert()`. `convert --json` prints the same names.

    Attributes:
        out: The output's folder or URL.
        format: "npy" or "zarr".
        samples: The number of samples. `segments` and `sources` count the segments and the files that they come from.
        ignored_files: How many files in the source folders were not HDF5.
        fields: The `dtype` and the `shape` of each field, by name. Each also has `per`, and where they apply `image`,
            `worst_psnr` and `tile`. `arrays` has the same for the side arrays.
        bytes: The size of the data before compression.
        shards: The number of shards, of which `shards_written` were written now and `shards_reused` existed.
        shards_to_write: For a dry run, the shards that a real run would write.
        up_to_date: Whether the output was current before this run. If not, `reasons` says why.
        skipped: What was left out, each as a dict of `file`, `path` and `reason`.
        warnings: The text of each warning.
        linked: With `link`, the fields that stay in the sources. `copied` says for each other field why it does not.
        filtered: The number of segments that `where` has left out.
        splits: The number of samples in each split, if the names of the sources give several.
    """

    out: str
    format: str = "npy"
    samples: int = 0
    segments: int = 0
    sources: int = 0
    ignored_files: int = 0
    fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    bytes: int = 0
    shards: int = 0
    shards_written: int = 0
    shards_reused: int = 0
    shards_to_write: int = 0
    up_to_date: bool = False
    reasons: list[str] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)
    copied: dict[str, str] = field(default_factory=dict)
    filtered: int = 0
    splits: dict[str, int] = field(default_factory=dict)

    def skipped_as_warnings(self) -> list[str]:
        return [f"skipped {': '.join(filter(None, item.values()))}" for item in self.skipped]


class Listener:
    """Receives the progress of `convert`. Subclass it, and pass an instance as `listener=`.

    This base class ignores progress and notes, and turns warnings into `H5ConvertWarning`.
    """

    def begin(self, step: str, total: int, unit: str) -> None:
        """Called when a step starts. `total` is its amount of work, and `unit` is "B" for bytes or else a noun."""

    def advance(self, amount: int) -> None:
        """Called when `amount` more units of the current step are done."""

    def planned(self, report: Report) -> None:
        """Called once the fields and side arrays are known, before anything is written."""

    def note(self, message: str) -> None:
        """Called with a remark on what is being done, such as which reading of the files was chosen."""

    def warn(self, message: str) -> None:
        """Called with each warning."""
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda name: name.startswith("h5convert."), frames))
        warnings.warn(message, H5ConvertWarning, stacklevel=ours + 1)


class Silent(Listener):
    """A listener that ignores warnings too."""

    def warn(self, message: str) -> None:
        pass


def warn_of_all(listener: Listener, messages: Sequence[str]) -> None:
    """Pass the first few warnings on to a listener, and say how many more there are."""
    for message in messages[:_MOST_WARNINGS]:
        listener.warn(message)
    if len(messages) > _MOST_WARNINGS:
        listener.warn(f"... and {len(messages) - _MOST_WARNINGS:,} more like these; --json lists them all")
