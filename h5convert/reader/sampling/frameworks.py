"""What a training framework means by a call. They use the same methods as users do, so only the stack tells."""

import sys
from collections.abc import Iterator
from types import FrameType

_LOADER_WRAPPERS = ("accelerate.data_loader", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
_FRAMEWORKS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def is_starting_a_pass() -> bool:
    """Whether the caller's caller is the `__iter__` of a loader that Accelerate or Fabric has wrapped.

    Those pass their own count of passes to `set_epoch`. It starts at 0 after a resume, and Accelerate's leaves out
    the passes that were cut short. The sampler counts for itself.
    """
    return any(frame.f_code.co_name == "__iter__" and _module(frame) in _LOADER_WRAPPERS for frame in _callers())


def is_asking_to_overfit() -> bool:
    """Whether the caller's caller is Lightning, about to rebuild each DataLoader for `overfit_batches`."""
    return any(frame.f_code.co_name == "_resolve_overfit_batches" for frame in _callers())


def _callers() -> Iterator[FrameType]:
    """The frames that led here, from the nearest one that is not ours, as long as they are a framework's."""
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame).startswith(("h5convert.", *_FRAMEWORKS)):
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
