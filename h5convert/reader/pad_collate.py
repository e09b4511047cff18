"""pad_collate, which works with torch and without."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from h5convert.reader.padding import Padding, PadValue
from h5convert.reader.samples import Collated


def pad_collate(samples: Sequence[Any], value: PadValue = 0, mask: Mapping[str, str] | None = None) -> Any:
    """Stack samples into a batch, and pad ragged fields to the largest of the batch. Use it as a loader's `collate_fn`.

    An array that a transform has made is padded too, unless it has the name and the shape of a stored field.

    Args:
        samples: A list of dicts or of tuples.
        value: The number to pad with, or a dict from field to number. One that a field cannot hold is refused.
        mask: A dict from a field to the name of a further entry, which has the padded field's shape and is true where
            a value is real.

    Returns:
        A batch of tensors, or without torch of numpy arrays. `batch["_shape"][field]` has the true shape of each
        sample. For tuples, that dict comes last, keyed by position.

    Example:
        collate = functools.partial(pad_collate, value=-1, mask={"input_ids": "attention_mask"})
        loader = DataLoader(ds, batch_size=32, collate_fn=collate)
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
    """Return the options of `pad_collate` or of a `functools.partial` of it, and None for any other function."""
    if collate_fn is pad_collate:
        return Padding()
    if type(collate_fn) is functools.partial and collate_fn.func is pad_collate and not collate_fn.args:
        return Padding(**collate_fn.keywords)
    return None
