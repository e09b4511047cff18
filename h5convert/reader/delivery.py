"""The last step of a batch in ShardLoader: into the arrays of the loop's library, and into the memory that it wants."""

from collections.abc import Iterator
from typing import Any

from h5convert.common.memory import Allocator


class NumpyOutput:
    """Turns batches of numpy arrays into what the training loop gets. This base class leaves them as they are."""

    def __init__(self, allocate: Allocator) -> None:
        self.allocate = allocate
        """Where batches are best made, in the loop's own process."""

    def convert(self, batch: Any) -> Any:
        """Convert a batch that we have stacked into the arrays of the output's library."""
        return batch

    def place(self, batch: Any) -> Any:
        """Move a finished batch into memory such as `allocate` gives, if that matters."""
        return batch

    def deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Return the batches of a pass as the loop is to get them."""
        return batches
