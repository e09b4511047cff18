"""What the loader's batches are made of."""

from typing import Any

from h5convert.common.memory import Allocator


class NumpyOutput:
    """Turns batches of numpy arrays into what the training loop wants. Here that is themselves."""

    def __init__(self, allocate: Allocator) -> None:
        self.allocate = allocate
        """Where batches are best made, in the loop's own process."""

    def convert(self, batch: Any) -> Any:
        """A batch that we have stacked."""
        return batch

    def place(self, batch: Any) -> Any:
        """Move a finished batch that was not made by `allocate` to such memory, if that matters."""
        return batch
