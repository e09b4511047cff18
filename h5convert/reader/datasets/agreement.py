"""Whether datasets may be joined: their fields must fit, and their numbers must mean the same."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5convert.common.words import format_shape, some
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.reader.datasets.base import BatchDataset
from h5convert.reader.store.fields import Field
from h5convert.reader.store.side_arrays import LazyArray
from h5convert.reader.store.store import Store

Enum = dict[str, int]

_MEANINGS = ("units", "scale_factor", "add_offset")  # attributes that say what a stored number stands for
_MOST_NAMES = 1 << 20  # a longer side array of text is data, not a list of names
_REMEDY = "Convert the sources into one output, or give the datasets transforms that make their samples alike."


def common_fields(parts: Sequence[BatchDataset], ignored: str | None) -> dict[str, Field]:
    """The fields in which all parts agree, in a type that holds the values of each."""
    by_part = [part.fields for part in parts]
    common = {}
    for name in by_part[0]:
        if name != ignored and all(name in fields for fields in by_part):
            field = unified([fields[name] for fields in by_part])
            if field is not None:
                common[name] = field
    return common


def unified(fields: Sequence[Field]) -> Field | None:
    """One type for all of these, if no value changes in it."""
    dtype = _lossless_dtype([field.dtype for field in fields])
    if dtype is None or len({len(field.shape) for field in fields}) > 1:
        return None
    shape: list[int | None] = []
    for sizes in zip(*(field.shape for field in fields), strict=True):
        if None in sizes:
            shape.append(None)
        elif len(set(sizes)) == 1:
            shape.append(sizes[0])
        else:
            return None
    return Field(dtype, tuple(shape))


def _lossless_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any] | None:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    # Integers beside floats are more often another scale, as with pixels, than the same numbers.
    for kinds in ("iu", "f", "c"):
        if all(dtype.kind in kinds for dtype in dtypes):
            widest = np.result_type(*dtypes)
            return widest if widest.kind in kinds else None
    return None


def misfit(parts: Sequence[BatchDataset], common: dict[str, Field], ignored: str | None) -> str | None:
    """Why the stored samples of these parts cannot share a batch, if they cannot."""
    by_part = [part.fields for part in parts]
    for number, fields in enumerate(by_part):
        for name in fields:
            if name in common or name == ignored:
                continue
            lacking = [other for other, theirs in enumerate(by_part) if name not in theirs]
            if lacking:
                return (
                    f"dataset {number} ({_where(parts[number])}) has the field {name!r}, and dataset {lacking[0]} "
                    f"({_where(parts[lacking[0]])}) lacks it. Name the same `fields` in each."
                )
            types = (
                f"{_described(theirs[name])} in {_where(part)}" for part, theirs in zip(parts, by_part, strict=True)
            )
            return f"the field {name!r} is {some(list(dict.fromkeys(types)))}. {_REMEDY}"

    # Beside their fields, windows may have a mask. Tuples also need them in one order.
    forms = set()
    for part in parts:
        entries = [name for name in part.gather(np.empty(0, np.int64)) if name != ignored]
        forms.add(f"tuples of {entries}" if part.as_tuple else f"dicts of {sorted(entries)}")
    if len(forms) > 1:
        return f"some of these datasets give {' and some '.join(sorted(forms)[:2])}. Make them all in the same way."
    return None


def _described(field: Field) -> str:
    kind = {"U": "text", "S": "bytes"}.get(field.dtype.kind, field.dtype.name)
    return f"{kind} {format_shape(field.shape)}"


def _where(part: BatchDataset) -> str:
    return some([store.path for store in part.stores], 2)


def common_enums(parts: Sequence[BatchDataset], names: Sequence[str]) -> dict[str, Enum]:
    """The names of each field's values over all parts. Two numberings are refused, unless a transform may mend them."""
    enums = {}
    for name in names:
        named = [part for part in parts if name in part.enums]
        if not named:
            continue
        if len(named) < len(parts):
            _warn(f"the values of {name!r} have names only in {_where(named[0])}. Check that the others mean the same.")
        clash = _clash(named, name)
        if clash is None:
            enums[name] = {label: value for part in named for label, value in part.enums[name].items()}
        elif all(part.is_plain for part in named):
            raise InvalidArgument(f"{clash} {_REMEDY}")
        else:
            _warn(f"{clash} Check that the transforms renumber them.")
    return enums


def _clash(parts: Sequence[BatchDataset], name: str) -> str | None:
    """How two of the parts number a field's values differently, if they do."""
    values: dict[str, tuple[int, BatchDataset]] = {}
    labels: dict[int, tuple[str, BatchDataset]] = {}
    for part in parts:
        enum = part.enums[name]
        for label, value in enum.items():
            their_value, other = values.setdefault(label, (value, part))
            if their_value != value:
                return f"in {name!r}, {label!r} is {their_value} in {_where(other)} and {value} in {_where(part)}."
            their_label, other = labels.setdefault(value, (label, part))
            if enum.get(their_label) != value:
                return f"in {name!r}, {value} is {their_label!r} in {_where(other)} and {label!r} in {_where(part)}."
    return None


def warn_of_other_meanings(stores: Sequence[Store], names: Sequence[str]) -> None:
    """Of units and packing that differ, and of differing lists of names, such as those of classes or genes."""
    first = stores[0]
    for other in stores[1:]:
        both = f"{first.path} and {other.path}"
        for name in names:
            for key in _MEANINGS:
                ours, theirs = (_attribute(store, name, key) for store in (first, other))
                if ours != theirs:
                    _warn(
                        f"{name!r} has the {key} {ours!r} and {theirs!r} in {both}, so its numbers differ in meaning."
                    )
            our_bits, their_bits = (_image_bits(store, name) for store in (first, other))
            if our_bits and their_bits and our_bits != their_bits:
                _warn(f"{name!r} has images of {our_bits} and of {their_bits} bits in {both}, so its scale differs.")
        for name in first.manifest.arrays:
            our_names, their_names = (_names_in(store, name) for store in (first, other))
            if our_names is not None and their_names is not None and our_names != their_names:
                _warn(f"the side array {name!r} differs between {both}. If it names labels or columns, so do those.")


def _attribute(store: Store, name: str, key: str) -> Any:
    column = store.manifest.fields.get(name)
    return column.attrs.get(key) if column else None


def _image_bits(store: Store, name: str) -> int | None:
    column = store.manifest.fields.get(name)
    return 8 * np.dtype(column.encoding.dtype).itemsize if column and column.encoding.image else None


def _names_in(store: Store, name: str) -> list[Any] | None:
    """A side array, if it is one list of texts for all segments."""
    array = store.manifest.arrays.get(name)
    if array is None or array.shape is None or len(array.shape) != 1 or array.shape[0] > _MOST_NAMES:
        return None
    if array.columns[0].encoding.element != "text":
        return None
    return list(LazyArray(store, array.columns[0], 0, tuple(array.shape))[:])


def _warn(message: str) -> None:
    warnings.warn(message, H5ConvertWarning, stacklevel=4)  # the line that calls Concat
