"""What the parts of the loader hand to one another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from h5convert.common.memory import Allocator, Indices
from h5convert.errors import Failed


class LoaderError(Failed, RuntimeError):
    """The loader cannot go on with this pass."""


class Job(NamedTuple):
    """The samples of one batch, or of a few small ones."""

    seed: int
    epoch: int
    positions: range  # in the epoch's order
    indices: Indices  # in the dataset


Promise = Callable[[], list[Any]]
"""Waits for the batches of a job, and gives them or raises what making them raised. It is called at most once."""


class BackEnd(ABC):
    """Where jobs are done."""

    ahead: int
    """How many jobs to submit beyond the one whose batches the loop is waiting for."""

    @abstractmethod
    def submit(self, job: Job) -> Promise: ...

    def end_pass(self) -> None:
        """No more jobs of this pass will come, and its open promises will not be called."""


class Output(ABC):
    """Turns batches of numpy arrays into what the training loop wants."""

    allocate: Allocator
    """Where batches are best made, in the loop's own process."""

    @abstractmethod
    def convert(self, batch: Any) -> Any:
        """A batch that we have stacked."""

    def place(self, batch: Any) -> Any:
        """Move a finished batch that was not made by `allocate` to such memory, if that matters."""
        return batch
