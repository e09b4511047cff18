"""Copies batches to a device ahead of the loop. On an accelerator, the copies run on a stream of their own."""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from h5convert.errors import InvalidArgument

_AHEAD = 2  # batches that are on the device, or on their way, while the loop works on another


class Device:
    """A torch device that batches go to."""

    def __init__(self, given: Any) -> None:
        try:
            self.device = torch.device(given)
        except (RuntimeError, TypeError) as error:
            raise InvalidArgument(f"device={given!r} is no torch device: {error}") from None
        module, index = self._module, self.device.index or 0
        is_real = self.device.type not in ("cpu", "meta") and hasattr(module, "is_available")
        if is_real and not (module.is_available() and index < module.device_count()):
            raise InvalidArgument(f"device={given!r} is not available to torch here. Choose another, or leave it out.")
        self.has_streams = is_real and hasattr(module, "Stream")

    @property
    def _module(self) -> Any:
        """`torch.cuda`, `torch.xpu` or their like, which all have the same functions for streams."""
        return getattr(torch, self.device.type, None)

    def ahead_of_the_loop(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch on the device, once the copies of the next ones have been started."""
        device = self.device
        if self.has_streams and device.index is None:
            device = torch.device(device.type, self._module.current_device())
        under_way: deque[tuple[Any, Any]] = deque()
        failure = None
        while True:
            while not failure and len(under_way) <= _AHEAD:
                try:
                    under_way.append(self._send(next(batches), device))
                except Exception as error:  # the end too. The loop gets the batches before it first
                    failure = error
            if not under_way:
                break
            yield self._receive(*under_way.popleft(), device)
        if failure and not isinstance(failure, StopIteration):
            raise failure

    def _send(self, batch: Any, device: torch.device) -> tuple[Any, Any]:
        """Start copying the tensors of a batch. Return the copy, and an event for its end if it takes time."""
        if not self.has_streams:
            return _mapped(batch, lambda leaf: leaf.to(device) if _buffers(leaf) else leaf), None
        stream = _copy_stream(self._module, device)
        with self._module.stream(stream):
            sent = _mapped(batch, lambda leaf: leaf.to(device, non_blocking=True) if _buffers(leaf) else leaf)
        return sent, stream.record_event()

    def _receive(self, batch: Any, arrival: Any, device: torch.device) -> Any:
        """Make the loop's stream wait for a batch, and hand its memory over to that stream."""
        stream = None
        if arrival is not None:
            stream = self._module.current_stream(device)
            stream.wait_event(arrival)

        def handed_over(leaf: Any) -> Any:
            buffers = _buffers(leaf)
            if stream is not None:
                for buffer in buffers:
                    buffer.record_stream(stream)  # or the next copy could reuse it while the model still reads it
            # We cannot find the tensors in an object of a collate_fn, so it moves itself, on the loop's stream.
            return leaf.to(device) if not buffers and hasattr(leaf, "to") else leaf

        return _mapped(batch, handed_over)


@functools.cache
def _copy_stream(module: Any, device: torch.device) -> Any:
    """Return the one stream on which we copy to a device. torch keeps a pool of memory for each stream."""
    return module.Stream(device)


def _buffers(leaf: Any) -> list[torch.Tensor]:
    """Return the dense tensors that hold a tensor's memory. For anything else, the list is empty."""
    if not isinstance(leaf, torch.Tensor) or leaf.is_nested:
        return []
    if leaf.layout == torch.sparse_csr:
        return [leaf.crow_indices(), leaf.col_indices(), leaf.values()]
    return [leaf] if leaf.layout == torch.strided else []


def _mapped(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Return a batch of the same structure, with the function applied to each thing in it that is no container."""
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: _mapped(value, function) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return items
        same_kind = copy.copy(batch)
        same_kind.update(items)
        return same_kind
    if isinstance(batch, list | tuple):
        values = [_mapped(value, function) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        same_class = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(same_class, field.name, _mapped(getattr(batch, field.name), function))
        return same_class
    return batch
