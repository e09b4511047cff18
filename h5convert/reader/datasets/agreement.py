"""Checks whether datasets may be concatenated: their fields must fit, and their numbers must mean the same."""

import functools
import math
import posixpath
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import format_shape, some
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.encoding import Field
from h5convert.model.settings import (
    differences,
    labels_an_axis,
    must_agree,
    same,
)
from h5convert.reader.dataset import BatchDataset, is_plain, iter_samples, view_of
from h5convert.reader.side_arrays import LazyArray
from h5convert.reader.store import Store
from h5convert.reader.views import View, read_batch

ValueNames = dict[str, int]

_MOST_NAMES = 1 << 20  # a longer side array is data, and no list of names or coordinates
_PROBED = 64  # samples that show whether a transform changes a field
_REMEDY = "Convert the sources into one output, or give the datasets transforms that make their samples alike."


def common_fields(parts: Sequence[View], ignored: str | None) -> dict[str, Field]:
    """Return the fields that all parts have in compatible types, each in a type that holds the values of all."""
    by_part = [part.fields for part in parts]
    common = {}
    for name in by_part[0]:
        if name != ignored and all(name in fields for fields in by_part):
            field = unified([fields[name] for fields in by_part])
            if field is not None:
                common[name] = field
    return common


def unified(fields: Sequence[Field]) -> Field | None:
    """Return one type that holds the values of all these fields unchanged, or None if there is none."""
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
    """Return the reason why the stored samples of these parts cannot share a batch, or None if they can."""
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
        entries = [
            name
            for name in read_batch(view_of(part).locate(view_of(part).names, np.empty(0, np.int64)))
            if name != ignored
        ]
        forms.add(f"tuples of {entries}" if part.as_tuple else f"dicts of {sorted(entries)}")
    if len(forms) > 1:
        return f"some of these datasets give {' and some '.join(sorted(forms)[:2])}. Make them all in the same way."
    return None


def _described(field: Field) -> str:
    kind = {"U": "text", "S": "bytes"}.get(field.dtype.kind, field.dtype.name)
    return f"{kind} {format_shape(field.shape)}"


def _where(part: BatchDataset) -> str:
    return some([store.path for store in view_of(part).stores], 2)


def common_enums(parts: Sequence[BatchDataset], names: Sequence[str], accept: Collection[str]) -> dict[str, ValueNames]:
    """Merge the names of each field's values over all parts.

    Two numberings are refused, unless a transform renumbers.
    """
    enums = {}
    for name in names:
        named = [part for part in parts if name in part.enums]
        if not named:
            continue
        if len(named) < len(parts) and name not in accept:
            message = (
                f"the values of {name!r} have names only in {_where(named[0])}. Check that the others mean the same."
            )
            warnings.warn(message, H5ConvertWarning, stacklevel=4)
        clashes = [(pair, clash) for pair in combinations(named, 2) if (clash := _clash(pair, name))]
        if not clashes:
            enums[name] = {label: value for part in named for label, value in part.enums[name].items()}
        for (one, other), clash in clashes if name not in accept else ():
            if one.transform is other.transform is not None or not (_is_changed(one, name) or _is_changed(other, name)):
                raise InvalidArgument(f"{clash} {_REMEDY} {_accepting(name)}")
    return enums


def _is_changed(part: BatchDataset, name: str) -> bool:
    """Return whether a dataset's transforms change or drop a field. Handing it on under another name is no change."""
    if is_plain(part) or not len(part):
        return False
    at = np.unique(np.linspace(0, len(part) - 1, _PROBED).astype(np.int64))
    for sample, stored in zip(iter_samples(part, at), view_of(part).values(name, at), strict=True):
        if isinstance(sample, Mapping):
            values = [sample[name]] if name in sample else list(sample.values())
        else:
            values = list(sample) if isinstance(sample, tuple | list) else [sample]
        if not any(np.array_equal(value, stored) for value in values):
            return True
    return False


def _accepting(name: str) -> str:
    return f"To join them as they are, use Concat([...], accept=[{name!r}])."


def _clash(parts: Sequence[BatchDataset], name: str) -> str | None:
    """Return a sentence on how two parts number a field's values differently, or None if they agree."""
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


def refuse_other_meanings(stores: Sequence[Store], names: Sequence[str], accept: Collection[str]) -> None:
    """Refuse outputs that differ in units, rates or packing, or in the names of classes, columns or coordinates."""
    for other in stores[1:]:
        for subjects, cause in _contradictions(stores[0], other, names):
            if not set(subjects) & set(accept):
                raise InvalidArgument(f"{cause}. Convert their sources into one output. {_accepting(subjects[0])}")


def _contradictions(first: Store, other: Store, names: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """Yield each way in which two outputs differ in meaning, with the fields or side arrays that it concerns."""
    pair, both = (first, other), f"{first.path} and {other.path}"
    stored = [name for name in names if all(name in store.manifest.fields for store in pair)]
    is_setting = functools.partial(must_agree, of_one_sample=first.manifest.options.get("sample") == "segment")
    for name in stored:
        stated = ((store.path, store.manifest.fields[name].attrs) for store in pair)
        if found := differences(stated, functools.partial(is_setting, of_a_field=True))[0]:
            yield [name], f"the numbers of {name!r} do not mean the same: {found}"
        our_bits, their_bits = (_image_bits(store, name) for store in pair)
        if our_bits and their_bits and our_bits != their_bits:
            yield [name], f"{name!r} has images of {our_bits} and of {their_bits} bits in {both}, so its scale differs"
    of_files = ((store.path, store.manifest.attrs) for store in pair)
    if stored and (found := differences(of_files, is_setting)[0]):
        yield stored, f"the settings of the sources differ: {found}"
    is_logarithm = [any(name.startswith("uns/log1p") for name in store.manifest.arrays) for store in pair]
    if "X" in stored and is_logarithm[0] != is_logarithm[1]:
        yield ["X"], f"only {pair[is_logarithm[1]].path} has uns/log1p, so its X holds logarithms"
    for name in first.manifest.arrays:
        ours, theirs = (_small_array(store, name) for store in pair)
        if ours is None or theirs is None:
            continue
        along = [field for field in stored if ours.size in first.manifest.fields[field].encoding.shape]
        is_label = along and labels_an_axis(ours) and labels_an_axis(theirs)
        is_legend = is_setting(posixpath.basename(name))
        if (is_label or is_legend) and not same(ours.tolist(), theirs.tolist()):
            yield (
                [name, *(along or stored)],
                f"the side array {name!r}, which says what the numbers mean, differs in {both}",
            )


def _image_bits(store: Store, name: str) -> int | None:
    column = store.manifest.fields.get(name)
    return 8 * np.dtype(column.encoding.dtype).itemsize if column and "images" in column.kind.features else None


def _small_array(store: Store, name: str) -> Array | None:
    """Read a side array if it is one vector or one value that all segments share, and otherwise return None."""
    array = store.manifest.arrays.get(name)
    if array is None or array.shape is None or len(array.shape) > 1 or math.prod(array.shape) > _MOST_NAMES:
        return None
    if array.columns[0].kind.field.shape or array.columns[0].kind.field.dtype.kind == "S":
        return None
    return np.ravel(LazyArray(store, array.columns[0], 0, tuple(array.shape))[...])
