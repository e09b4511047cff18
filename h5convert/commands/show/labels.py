"""The names of a field's values: those that the output records, or else a list of class names beside it."""

import re

import numpy as np

from h5convert.events import Listener
from h5convert.reader.dataset import view_of
from h5convert.reader.datasets.shards import ShardDataset

Names = dict[int, str]

_LABEL = re.compile(r"(.*_)?(labels?|class(es)?|targets?|category|y)")
_NAME_LIST = re.compile(r"(list_)?(class|label|target|category)(e?s|_?names)|categories")
_MOST_CLASSES = 100_000
_LABELS_CHECKED = 10_000  # at each end


def value_names(dataset: ShardDataset, listener: Listener) -> dict[str, Names]:
    """By field. A list that is only taken to belong to a field is named in a note."""
    names = {field: {value: name for name, value in enum.items()} for field, enum in dataset.enums.items()}
    lists = _name_lists(dataset)
    labels = [field for field in _integer_fields(dataset) if _LABEL.fullmatch(_last_level(field))]
    for field in dataset.fields:
        if field in names or field not in labels:
            continue
        own = [name for name in lists if name in (f"{field}_names", f"{field.removesuffix('s')}_names")]
        if not own and len(labels) == 1:  # with two, a list of "classes" could be of either
            own = [name for name in lists if _NAME_LIST.fullmatch(_last_level(name))]
        if len(own) == 1 and _counts_from_zero(dataset, field, len(lists[own[0]])):
            names[field] = dict(enumerate(lists[own[0]]))
            listener.note(f"the values of {field} are named after {own[0]}")
    return names


def _last_level(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _integer_fields(dataset: ShardDataset) -> list[str]:
    """Those with one integer for a sample, whether they are shown or not."""
    return [
        name
        for name, column in view_of(dataset).stores[0].manifest.fields.items()
        if column.encoding.uniform
        and column.encoding.shape in ((), (1,))
        and np.dtype(column.encoding.dtype).kind in "iu"
    ]


def _name_lists(dataset: ShardDataset) -> dict[str, list[str]]:
    """The side arrays and attributes that hold a list of texts, and are called like one of names."""

    def is_called_so(name: str) -> bool:
        return name.endswith("_names") or bool(_NAME_LIST.fullmatch(_last_level(name)))

    candidates = {name: value for name, value in dataset.attrs.items() if is_called_so(name)}
    for name, array in dataset.arrays.items():
        if is_called_so(name) and len(array.shape) == 1 and array.shape[0] <= _MOST_CLASSES:
            candidates[name] = list(array[:])
    return {
        name: value
        for name, value in candidates.items()
        if isinstance(value, list) and all(isinstance(item, str) for item in value)
    }


def _counts_from_zero(dataset: ShardDataset, field: str, classes: int) -> bool:
    """Labels that count from 1, as MATLAB's do, would each get the name of the next class."""
    labels = ShardDataset(view_of(dataset).stores[0].path, field, cache=False, split="all")
    if not len(labels):
        return False
    ends = (slice(_LABELS_CHECKED), slice(-_LABELS_CHECKED, None))  # both, since data is often sorted by class
    seen = np.concatenate([labels.select(rows=end).column(field) for end in ends])
    return bool((seen == 0).any() and seen.max() < classes)
