"""Tells by their names which attributes and side arrays say what a field's numbers mean, and compares those.

Both `convert` and `Concat` go by these rules, so the same sources are refused whichever of the two joins them.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import some
from h5convert.model.catalog import Attrs, single


class Topic(Enum):
    """What an attribute or a small dataset is about."""

    VALUES = auto()  # units, factors, rates, or the names of columns and classes
    GEOMETRY = auto()  # the grid on which the values lie
    PROVENANCE = auto()  # when, how and by whom it was written
    IDENTITY = auto()  # which file, run or period this is
    STORAGE = auto()  # how the values are stored, and what can be computed from them
    UNKNOWN = auto()


# Each matches whole names, as `in_snake_case` spells them. The first that matches decides.
_FACTOR = r"(.*_)?(scale(_factor)?|gain|conversion|calibration|sensitivity)"
_OFFSET = r"(add_)?offset"
_FILL = r"fill_value|missing_value"
_TOPICS = {
    Topic.VALUES: re.compile(
        # Lists such as bad_channels are notes on one recording.
        rf"(?!(bad|excluded|rejected|missing)_channels)(?:{_FACTOR}|{_OFFSET}|{_FILL}|unsigned|rate|id2label|label2id"
        r"|(.*_)?(units?|calendar|fs|sr|sfreq|srate|fps|hz|freq(uency)?|dt|wavelengths?"
        r"|(sampl(e|ing)|frame|control)_?(rate|interval|period)|classes|categories|channels|columns|bands|genes|param_id"
        r"|cell_methods|colou?r_?space|is_normali[sz]ed"
        r"|(class|label|category|feature|column|ch|channel|band|joint|axis|dim(ension)?|component|gene)"
        r"_(names|labels|map|order|list|ids|to_(id|idx|index))))"
    ),
    Topic.GEOMETRY: re.compile(r"(.*_)?(crs|projection|orientation|spacing|(pixel|voxel|element)_size(_.m)?)"),
    Topic.PROVENANCE: re.compile(
        r"(.*_)?(history|comments?|notes?|dates?|datetime|timestamp|created|creation|modified|updated|uuid|guid"
        r"|checksum|(md5|sha\d*)(sum)?|hash|author|creator|contact|software|host(name)?|user(name)?|files?|file(name|path)"
        r"|path|by)|(date|creation|created|modified|modification|processing|production|history)(_.*)?"
    ),
    Topic.IDENTITY: re.compile(
        r"(.*_)?(ids?|uid|serial|seed|index|idx|number|time|version)|source|episode|run|job|part|shard|chunk|name|description"
        r"|(start|end|stop|begin)(_?time)?|time_coverage_(start|end)"
    ),
    Topic.STORAGE: re.compile(
        # A mean is not among these, since it may rather be how the values were normalised.
        r"actual_(range|min|max)|(data_)?(min|max)(imum)?|n(um)?_?(rows|samples|frames|steps)|length|count|shape"
        r"|chunk_?sizes|coordinates|flavor|title|extdim|field_\d+_(name|fill)"
        r"|encoding_(type|version)|h5sparse_.*|matlab_.*|python_.*|h5_?path|namespace"
    ),
}
_LISTS_OF_NAMES = ("labels", "features", "names")
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])")
_LONGEST_SYMBOL = 3  # letters. In a symbol such as mV the case counts, and in a word such as Kelvin it does not
_TOLERANCE = 1e-4  # of floats: a calibrated rate differs by less, and so does one in single precision
_FEW = 4  # values
_MOST_TOLD = 4  # attributes in one message
_LONGEST_VALUE = 60  # characters


@functools.lru_cache(4096)
def in_snake_case(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


@functools.lru_cache(4096)
def topic_of(name: str) -> Topic:
    """Guess from its name what an attribute or a small dataset is about."""
    if name in ("column-order", "CLASS"):  # AnnData's columns are matched by their names, and PyTables marks its kinds
        return Topic.STORAGE
    return next((topic for topic, names in _TOPICS.items() if names.fullmatch(in_snake_case(name))), Topic.UNKNOWN)


def must_agree(name: str, of_one_sample: bool, of_a_field: bool = False) -> bool:
    """Return whether sources are refused if they differ in a setting of this name.

    `of_one_sample` says that it describes a single sample, such as a whole scan, which may have its own grid.
    `of_a_field` says that it is an attribute of the field itself.
    """
    if name == "offset":  # which is mostly a place in a longer series, unless it is an attribute of the field itself
        return of_a_field
    if topic_of(name) is Topic.GEOMETRY or in_snake_case(name) in _LISTS_OF_NAMES:
        return not of_one_sample
    return topic_of(name) is Topic.VALUES


def labels_an_axis(values: Array) -> bool:
    """Return whether a vector that is as long as an axis looks like that axis's names or coordinates, and not like
    data.
    """
    values = values.reshape(-1)
    if values.dtype.kind not in "iufM":
        return values.dtype.kind in "OSU"
    if len(values) < 3 or not (np.all(values[1:] > values[:-1]) or np.all(values[1:] < values[:-1])):
        return False
    # A few fractions, such as the means of three colours, are often in order by chance.
    return len(values) > _FEW or values.dtype.kind != "f" or bool(np.all(2 * values == np.rint(2 * values)))


def differences(stated: Iterable[tuple[str, Attrs]], matters: Callable[[str], bool]) -> tuple[str, str]:
    """Compare the attributes that matter, in each of these places with those in the first.

    Returns two texts, either of which may be empty: the values that contradict each other, and those that only some
    places state. An absent factor or offset counts as a contradiction, since it says that the numbers are not scaled.
    """
    variants = ((place, _telling(attrs, matters)) for place, attrs in stated)
    first_place, first = next(variants)
    told: set[str] = set()
    contrasts: dict[bool, list[str]] = {True: [], False: []}  # by whether it is a contradiction
    for place, attrs in variants:
        if attrs == first:
            continue
        by_kind: dict[bool, list[str]] = {}
        for key in first | attrs:
            ours, theirs = (each[key][1] if key in each else _implied(key) for each in (first, attrs))
            if key not in told and not same(ours, theirs):
                is_in_both = key in first and key in attrs
                contradicts = is_in_both or bool(re.fullmatch(f"{_FACTOR}|{_OFFSET}", key))
                by_kind.setdefault(contradicts, []).append(key)
        for contradicts, keys in by_kind.items():
            told.update(keys if contradicts else ())
            ours, theirs = (_spelled(each, keys) for each in (first, attrs))
            contrasts[contradicts].append(f"{first_place} has {ours}, but {place} has {theirs}")
    return "; ".join(contrasts[True][:_MOST_TOLD]), "".join(contrasts[False][:1])


def _telling(attrs: Attrs, matters: Callable[[str], bool]) -> dict[str, tuple[str, Any]]:
    """Return the name and the value of each attribute that matters, by its name in snake case."""
    return {in_snake_case(name) or name: (name, single(value)) for name, value in attrs.items() if matters(name)}


def _implied(key: str) -> object:
    """Return the value that an attribute has in effect where it is absent, such as 1 for a factor."""
    neutrals = ((_FACTOR, 1), (_OFFSET, 0), (_FILL, "NaN"))
    return next((neutral for names, neutral in neutrals if re.fullmatch(names, key)), None)


def same(one: Any, other: Any) -> bool:
    """Return whether two JSON values state the same setting."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, str) and isinstance(other, str):
        one, other = one.strip(), other.strip()
        return one == other or (len(one) > _LONGEST_SYMBOL and one.casefold() == other.casefold())
    if {type(one), type(other)} in ({float}, {float, int}):
        return math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _spelled(attrs: dict[str, tuple[str, Any]], keys: Sequence[str]) -> str:
    pairs = [f"{attrs[key][0]} {_shortened(attrs[key][1])}" if key in attrs else f"no {key}" for key in keys]
    return some(pairs, _MOST_TOLD)


def _shortened(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
