"""One call of `convert()`, checked."""

from typing import NamedTuple

from h5convert.model.options import Options, Resources
from h5convert.model.transform import Transform


class Request(NamedTuple):
    arguments: list[str]  # the sources, as they were typed
    start: str  # the folder that they are relative to
    target: str  # the output, as messages and the depfile name it
    out: str  # its location
    options: Options
    transform: Transform | None
    depends: list[str]  # what the transform reads, as it was typed
    resources: Resources
    by_content: bool  # whether sources are compared by their content, rather than by their stamps
    depfile: str | None
    check: bool
    dry_run: bool
    force: bool
    wait: bool
