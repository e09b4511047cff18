"""An image field's type and shape. Only its files can tell them, so they follow from the shards that were written."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from h5convert.errors import Refused
from h5convert.format.manifest import Column
from h5convert.output.staging import Receipt

_KINDS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


def as_written(
    name: str, column: Column, receipts: Sequence[Receipt], place_of: Callable[[int], str]
) -> tuple[Column, list[str]]:
    """The column as its readers see it, and notes. `place_of` says where a row comes from."""
    encoding = column.encoding
    assert encoding.image
    shards = [receipt["images"] for receipt in receipts]
    firsts = np.cumsum([0, *(receipt["rows"] for receipt in receipts)]).tolist()
    pixels = sum(each["pixels"] for each in shards)
    if encoding.image.codec:
        channels = max((count for each in shards for count in each["channels"]), default=1)
        psnr = None if encoding.image.codec == "png" else min(each["psnr"] for each in shards)
        return replace(column, decoded_values=pixels * channels, worst_psnr=psnr), []

    itemsizes: set[int] = set()
    for first, facts in zip(firsts, shards, strict=False):
        itemsizes.update(facts["itemsizes"])
        if len(itemsizes) > 1:
            raise Refused(
                f"{place_of(first)}: the field {name!r} has images of 8 bits and of 16, whose values do not mean the "
                "same. Convert them apart, or keep the files with :bytes."
            )
        if facts["uneven_row"] is not None:
            raise Refused(
                f"{place_of(first + facts['uneven_row'])}: one sample of {name!r} holds images of several sizes, so it "
                "is no array. Make each image a sample or a field of its own, or keep the files with :bytes."
            )
    kinds = sorted({count for each in shards for count in each["channels"]}) or [1]
    channels = (3 if kinds[-1] >= 3 else 1) + any(count % 2 == 0 for count in kinds)
    height = _common([size for each in shards for size in each["heights"]])
    width = _common([size for each in shards for size in each["widths"]])
    encoding = replace(
        encoding,
        element="number",
        dtype=np.dtype(f"u{max(itemsizes, default=1)}").str,
        shape=(*encoding.shape, height, width, *([channels] if channels > 1 else [])),
        image=encoding.image._replace(axes="hwc" if channels > 1 else "hw"),
    )
    mixed = f"the images of {name!r} are {' and '.join(map(_KINDS.__getitem__, kinds))}; all read as {_KINDS[channels]}"
    return replace(column, encoding=encoding, decoded_values=pixels * channels), [mixed] if len(kinds) > 1 else []


def _common(sizes: Sequence[int]) -> int | None:
    return sizes[0] if len(set(sizes)) == 1 else None
