"""What the coordinator needs to hand out work."""

from collections.abc import Mapping
from typing import NamedTuple

from h5convert.events import Listener
from h5convert.execute.workers import Workers
from h5convert.output.fingerprints import Stamps
from h5convert.output.workspace import Workspace

InputStamps = Mapping[str, Stamps]
"""For each file that the scan opened: its stamp, and those of the files that it leads to."""


class Context(NamedTuple):
    workspace: Workspace
    workers: Workers
    memory: int
    listener: Listener
