"""The process's own standard streams."""

import os
from typing import TextIO


def discard_output(stream: TextIO) -> None:
    """Send all that is still written to this stream nowhere, the flush at exit included."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)
