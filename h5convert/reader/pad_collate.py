"""pad_collate, which works with torch and without."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from h5convert.reader.padding import Padding, PadValue
from h5convert.reader.samples import Collated


def pad_collate(samples: Sequence[Any], value: PadValue = 0, mask: Mapping[str, str] | None = None) -> Any:
    """A `collate_fn` that pads ragged fields, and gives their true shapes in `batch["_shape"][field]`.

    `value` is the number to pad with, or a mapping of field to number. `mask={"input_ids": "attention_mask"}` adds
    that entry: booleans of the padded field's shape, true where a value is real. Set both with `functools.partial`.

    An array that a transform has made is padded too, unless it has the name and the shape of a stored field. For
    tuples, the dict of shapes comes last, keyed by position. The batch holds tensors, or without torch numpy arrays.
    """
    if isinstance(samples[0], Collated):
        return samples[0].batch
    padding = Padding(value, mask)
    try:
        from h5convert.reader.torch.tensors import pad_to_tensors
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        return padding.collate(samples)
    return pad_to_tensors(samples, padding)


def padding_of(collate_fn: Any) -> Padding | None:
    """The options of `pad_collate` or of a partial of it. None for any other function."""
    if collate_fn is pad_collate:
        return Padding()
    if type(collate_fn) is functools.partial and collate_fn.func is pad_collate and not collate_fn.args:
        return Padding(**collate_fn.keywords)
    return None
