"""ShardLoader's batches as tensors, and what its worker processes have to do for torch."""

import warnings
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory as pin

from h5convert.common.memory import Allocator
from h5convert.errors import H5ConvertWarning
from h5convert.reader.batching.output import NumpyOutput
from h5convert.reader.torch import collate


class TorchOutput(NumpyOutput):
    def __init__(self, allocate: Allocator, pin_memory: bool) -> None:
        self._pins = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pins:
            warnings.warn("pin_memory=True has no effect: there is no accelerator.", H5ConvertWarning, stacklevel=5)
        super().__init__(collate.pinned if self._pins else allocate)

    def convert(self, batch: Any) -> Any:
        return collate.to_tensors(batch, allocate=self.allocate)

    def place(self, batch: Any) -> Any:
        return pin(batch) if self._pins else batch  # type: ignore[no-untyped-call]


def use_one_thread() -> None:
    """The workers share out the cores. Besides, torch's pool of threads does not survive a fork."""
    torch.set_num_threads(1)


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)  # torch.manual_seed would reach for the accelerators too


def reduce_tensor(value: object) -> Any:
    """How to pickle a plain tensor as its array, which can then travel in shared memory; else NotImplemented."""
    if type(value) is not torch.Tensor:
        return NotImplemented
    try:
        return torch.from_numpy, (value.contiguous().numpy(),)
    except (TypeError, RuntimeError):  # bfloat16, sparse, or part of a graph
        return NotImplemented
