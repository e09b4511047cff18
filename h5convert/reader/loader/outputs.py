"""The values of `output`. A new one is a subclass of `Output`, and a line in `OUTPUTS`."""

from collections.abc import Callable
from typing import Any

from h5convert.common.memory import Allocator
from h5convert.errors import InvalidArgument, Refused
from h5convert.reader.loader.base import Output


class NumpyOutput(Output):
    def __init__(self, allocate: Allocator, pin_memory: bool) -> None:
        if pin_memory:
            raise InvalidArgument('pin_memory=True needs output="torch".')
        self.allocate = allocate

    def convert(self, batch: Any) -> Any:
        return batch


def _torch_output(allocate: Allocator, pin_memory: bool) -> Output:
    try:
        from h5convert.reader.torch.output import TorchOutput
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("torch"):
            raise
        raise TorchMissing(
            'ShardLoader gives tensors by default, and torch is not installed. Install it, or pass output="numpy".'
        ) from None
    return TorchOutput(allocate, pin_memory)


class TorchMissing(Refused, ImportError):
    """Something needs torch, and it is not installed."""


OUTPUTS: dict[str, Callable[[Allocator, bool], Output]] = {"torch": _torch_output, "numpy": NumpyOutput}


def output_named(name: str, allocate: Allocator, pin_memory: bool) -> Output:
    if name not in OUTPUTS:
        names = " or ".join(f'"{each}"' for each in OUTPUTS)
        raise InvalidArgument(f"output must be {names}, not {name!r}.")
    return OUTPUTS[name](allocate, pin_memory)
